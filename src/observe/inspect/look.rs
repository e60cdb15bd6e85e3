//! One quick look at a backend that runs a statement: how much the statement has in use, and for what.

use std::{sync::atomic::Ordering, time::Duration};

use super::Inspector;
use crate::{
    domain::{
        records::{ContextTotal, Execution, Pid, Settings, Work},
        text::Text,
    },
    observe::{
        kernel::{Clock, cpu_time},
        postgres::{Status, Survey},
        process::{Fault, Remote},
    },
};

pub struct Look {
    pub pid: Pid,
    /// When it began, in nanoseconds since boot.
    pub began: u64,
    pub cost: Duration,
    /// The backend's running totals.
    pub work: Option<Work>,
    pub sight: Result<Sight, Fault>,
}

/// What was seen of one statement, which ran from before the look until after it.
pub struct Sight {
    pub status: Status,
    pub role: Option<Text>,
    pub settings: Option<Settings>,
    pub contexts: Vec<ContextTotal>,
    /// What is in use in the contexts that end with the statement, and in the others.
    pub working_bytes: u64,
    pub lasting_bytes: u64,
    pub execution: Option<Execution>,
}

impl Inspector {
    /// The plans are read only if the contexts have at least `worth_reading` in use.
    pub fn look(&self, pid: Pid, worth_reading: u64) -> Look {
        let (began, cpu_before, mut work) = (Clock::nanoseconds(), cpu_time(false), None);
        let sight = Remote::open(pid).and_then(|mut memory| {
            work = self.server.work(&mut memory).ok();
            let (sight, has_lasted) = self.see(&mut memory, worth_reading)?;
            Fault::unless(has_lasted, "a statement outlasts the look at it").map(|()| sight)
        });
        Look { pid, began, cost: cpu_time(false) - cpu_before, work, sight }
    }

    /// What a backend is running. Of one that moves from statement to statement meanwhile, only what outlasts
    /// them is known: how long each context lasts, and its cursors.
    pub(super) fn execution(&self, memory: &mut Remote) -> Option<Execution> {
        let (sight, has_lasted) = self.see(memory, 0).ok()?;
        let seen = sight.execution?;
        if has_lasted {
            return Some(seen);
        }
        let Execution { cursors, contexts, working_bytes, .. } = seen;
        Some(Execution { cursors, contexts, working_bytes, ..Execution::default() })
    }

    /// Also returns whether the backend did one thing throughout.
    fn see(&self, memory: &mut Remote, worth_reading: u64) -> Result<(Sight, bool), Fault> {
        let (server, array) = (&self.server, self.status_array.load(Ordering::Relaxed));
        // An auxiliary process has no entry that can be found this way, and runs no statement.
        let status_now = |memory: &mut Remote| {
            Status::read_own(server, memory, array, &self.disclosure).unwrap_or_default()
        };
        let (status, settings) = (status_now(memory), server.settings(memory));
        let survey = Survey::take(server, self.disclosure.literals, memory)?;
        let (working_bytes, lasting_bytes) = (survey.working_bytes(), survey.lasting_bytes());
        let is_active = status.activity.is_active();
        let execution = (working_bytes.saturating_add(lasting_bytes) >= worth_reading).then(|| Execution {
            statement: status.activity.running_since(),
            ..survey.execution(memory, settings, is_active, status.task)
        });
        let role = server.role(memory);
        let (has_lasted, contexts) = (status_now(memory).activity == status.activity, survey.totals());
        Ok((Sight { status, role, settings, contexts, working_bytes, lasting_bytes, execution }, has_lasted))
    }
}
