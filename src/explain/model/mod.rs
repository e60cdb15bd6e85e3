//! Ticks, folded into the state of the cluster at one time. Live and replay share all of this.

mod flame;
mod history;
mod holder;
mod huge_pages;
mod ledger;
mod owners;
mod past;
mod post_mortem;
mod totals;
mod trend;

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

pub use self::{
    flame::{Flame, innermost_callers, telling_frames},
    history::{ClusterSample, History, Inspected, MOST_FOLLOWED, WINDOW},
    holder::{holder_of, outside_contexts},
    ledger::ClusterLedger,
    owners::Owners,
    past::Past,
    post_mortem::PostMortem,
    trend::Trend,
};
use crate::domain::{
    records::{
        Backend, ClockSteps, Cluster, Execution, Host, LimitKind, Pid, Shared, Statement, StatementGroup,
        Tick, Update, is_default,
    },
    units::Time,
};

/// A forecast looks at most this many times as far ahead as its trend has lasted.
const FURTHEST_FORECAST: u32 = 5;

/// What opens each segment of a recording, and so a part of its format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    pub at: Time,
    #[serde(skip_serializing_if = "is_default")]
    pub clock_steps: ClockSteps,
    pub cluster: Cluster,
    pub host: Host,
    pub shared: Shared,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dynamic_shared: Option<u64>,
    pub backends: BTreeMap<Pid, Backend>,
    /// The statements that have grown memory and not ended, by leader.
    pub running: BTreeMap<Pid, Statement>,
    /// A summary of the earlier ticks, so that opening a recording late need not read them.
    pub past: Past,
}

impl State {
    /// How long it is since the first tick, however the clock has been set.
    pub fn age(&self) -> Duration {
        self.past.start().map_or(Duration::ZERO, |start| self.at.since(start))
    }
}

#[derive(Default)]
pub struct Model {
    pub state: State,
    pub ledger: ClusterLedger,
    /// The ledger at its highest since the tick before.
    pub highest: ClusterLedger,
    pub history: History,
}

impl Model {
    /// Starts again from `state`, where the ticks do not follow on. Returns the backends that it lacks.
    pub fn restore(&mut self, mut state: State, at: Time) -> Vec<Backend> {
        if self.state.past.since.is_some() {
            self.state.past.forget_what_is_unknown_in(&state.past);
            state.past = std::mem::take(&mut self.state.past);
        }
        let before = std::mem::replace(&mut self.state, state).backends;
        self.ledger = ClusterLedger::of(&self.state);
        self.history = History::starting_from(&self.state, at);
        before
            .into_values()
            .filter(|old| self.state.backends.get(&old.pid).is_none_or(|new| new.born != old.born))
            .collect()
    }

    /// Returns the backends that exited, as they were last seen.
    pub fn apply(&mut self, tick: &Tick) -> Vec<Backend> {
        if tick.clock_steps != self.state.clock_steps {
            self.follow_clock(tick);
        }
        let elapsed = self.state.past.since.map_or(Duration::ZERO, |_| tick.at.since(self.state.at));
        let state = &mut self.state;
        state.at = tick.at;
        state.dynamic_shared = tick.dynamic_shared;
        state.past.since.get_or_insert(tick.at);
        tick.cluster.iter().for_each(|cluster| state.cluster.clone_from(cluster));
        tick.host.iter().for_each(|host| state.host.clone_from(host));
        tick.shared.iter().for_each(|shared| state.shared.clone_from(shared));

        let departed = Vec::from_iter(tick.backends.iter().filter_map(|update| self.apply_update(update)));
        let state = &mut self.state;
        for statement in &tick.statements {
            if statement.ended.is_none() {
                state.running.insert(statement.pid, statement.clone());
            } else if state
                .running
                .get(&statement.pid)
                .is_some_and(|running| running.started <= statement.started)
            {
                state.running.remove(&statement.pid);
            }
        }
        let before = std::mem::replace(&mut self.ledger, ClusterLedger::of(state));
        // A cluster that has died since still had its shared memory at the spike.
        let has_died = !state.cluster.up && tick.spike.is_some();
        self.highest = if has_died { self.ledger.sharing_as(&before) } else { self.ledger }.at_spike(tick);
        self.history.add_tick(state, &self.ledger, tick);
        state.past.add_tick(tick, elapsed, &self.ledger, self.highest, &self.history, &departed);
        departed
    }

    /// Moves the times that later ones are compared with, so that a step is not taken for time passing.
    fn follow_clock(&mut self, tick: &Tick) {
        let state = &mut self.state;
        let before = std::mem::replace(&mut state.clock_steps, tick.clock_steps);
        let step = tick.clock_steps.milliseconds.saturating_sub(before.milliseconds);
        state.at = state.at.shifted(step);
        state.past.follow_clock(step);
        self.history = History::starting_from(state, tick.at);
    }

    fn apply_update(&mut self, update: &Update) -> Option<Backend> {
        let State { backends, past, at, .. } = &mut self.state;
        let backend = backends.entry(update.pid).or_default();
        if update.born.is_some() {
            *backend = Backend::default();
        }
        let (counters, hardware) = (backend.counters, backend.hardware);
        self.history.before_update(backend, update, *at);
        backend.apply(update);
        self.history.after_update(backend, update, *at);
        past.add_update(backend, update, &counters, hardware.as_ref());
        update.exited.and_then(|_| backends.remove(&update.pid))
    }

    /// Every statement that has grown memory, ended or not, grouped. The highest peak first.
    pub fn statement_groups(&self) -> Vec<StatementGroup> {
        let mut groups = self.state.past.statements.clone();
        self.state.running.values().for_each(|statement| groups.add(statement));
        groups.by_peak()
    }

    /// What a backend is running: the fuller of its last inspection and the looks at its statement.
    pub fn execution_of<'a>(&'a self, backend: &'a Backend) -> Option<&'a Execution> {
        let statement =
            self.state.running.get(&backend.pid).filter(|run| Some(run.started) == backend.activity.started);
        let readings =
            backend.current_execution().into_iter().chain(statement.and_then(|run| run.execution.as_ref()));
        readings.max_by_key(|reading| reading.working_bytes).map(|reading| &**reading)
    }

    /// What counts against the nearest limit, and is not in the cluster's ledger.
    pub fn besides_cluster(&self) -> u64 {
        let limit = self.state.host.nearest_limit();
        match limit.kind {
            LimitKind::Commit => limit.used.saturating_sub(self.ledger.total()),
            _ => self.ledger.not_ours,
        }
    }

    /// How fast the nearest limit is being used up, in bytes per second, and for how long that has gone on.
    pub fn steady_growth(&self) -> Option<(u64, Duration)> {
        match self.state.host.nearest_limit().kind {
            LimitKind::Commit => self.history.steady_growth(|sample| sample.committed),
            _ => self.history.steady_growth(|sample| sample.used),
        }
    }

    /// How long the headroom lasts at that rate, if the trend has lasted long enough to say.
    pub fn time_to_limit(&self) -> Option<Duration> {
        let (rate, lasted) = self.steady_growth()?;
        let left = Duration::from_secs(self.state.host.nearest_limit().headroom() / rate);
        (left <= lasted * FURTHEST_FORECAST).then_some(left)
    }

    /// The process of the cluster that the OOM killer would choose now.
    pub fn next_victim(&self) -> Option<&Backend> {
        let limit = self.state.host.limit.bytes;
        let killable = self.state.backends.values().filter(|backend| backend.details.oom_score_adj > -1000);
        killable.max_by_key(|backend| {
            post_mortem::oom_points(backend.counters.oom_weight(), backend.details.oom_score_adj, limit)
        })
    }
}
