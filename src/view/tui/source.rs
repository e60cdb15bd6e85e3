//! What the live screen needs from whatever supplies its ticks.

use std::{pin::Pin, time::Duration};

use anyhow::Result;

use crate::{
    domain::{
        records::{Level, Pid, Tick},
        units::Time,
    },
    explain::model::Model,
};

/// A session as it was shown, with the start of its statement unless it was idle.
#[derive(Clone, Copy, PartialEq)]
pub struct Stop {
    pub pid: Pid,
    pub born: Time,
    pub statement: Option<Time>,
}

impl Stop {
    /// The session that this backend works for.
    pub(super) fn of(model: &Model, pid: Pid) -> Option<Self> {
        let backends = &model.state.backends;
        let backend = backends.get(&backends.get(&pid)?.session.leader.unwrap_or(pid))?;
        Some(Self { pid: backend.pid, born: backend.born.at, statement: backend.activity.running_since() })
    }
}

pub trait LiveSource {
    /// The state after the last tick.
    fn model(&self) -> &Model;

    /// Waits for the next tick and applies it to the model. Cancelling the wait must not lose a tick.
    fn next_tick(&mut self) -> Pin<Box<dyn Future<Output = Result<Tick>> + '_>>;

    /// Whether more ticks are waiting, so that the last one is not worth drawing.
    fn is_behind(&self) -> bool;

    /// The last minutes, as the bytes of a recording.
    fn last_minutes(&mut self) -> Vec<u8>;

    /// Starts saving the last minutes to a file. The log says how it went.
    fn save_last_minutes(&mut self) -> Result<()>;

    /// Says which backend is selected, so that its hardware events are counted.
    fn select(&self, backend: Option<Pid>);

    /// Cancels the statement, or terminates the idle session, if the guard's rules allow. An event says how it went.
    fn stop(&self, stop: Stop);

    /// Starts tracing a backend's calls, or stops the trace that is under way.
    fn toggle_trace(&self, level: Level, backend: Pid, longest: Duration) -> Result<()>;
}
