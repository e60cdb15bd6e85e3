//! A death, with what led up to it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{ClusterLedger, History, history::SLOWEST_GROWTH};
use crate::domain::{
    records::{Backend, Death, LastState, Pid},
    units::{Gain, Time},
};

const MOST_OTHERS: usize = 10;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PostMortem {
    pub at: Time,
    /// The first death of the crash.
    pub death: Death,
    pub further_deaths: u64,
    /// The cluster's ledger at the last tick before the death.
    pub ledger: Option<ClusterLedger>,
    /// The memory under the limit that could not be reclaimed, in each second of the last minute.
    pub last_minute: Vec<Option<u64>>,
    /// The process that was growing fastest, and its bytes per second.
    pub fastest_grower: Option<(Pid, u64)>,
    pub recovered: Option<Time>,
}

/// The OOM killer's score, in bytes.
pub fn oom_points(weight: u64, adjustment: i32, limit: u64) -> i64 {
    i64::from(adjustment).saturating_mul((limit / 1000) as i64).saturating_add_unsigned(weight)
}

impl PostMortem {
    pub(super) fn new(at: Time, death: &Death, history: &History) -> Self {
        let mut post_mortem = Self {
            at,
            death: death.clone(),
            further_deaths: death.also_killed.unwrap_or(0),
            ledger: history.cluster.at(at).map(|sample| sample.ledger),
            last_minute: history.cluster.steps(at, Duration::from_secs(60), 60, |sample| sample.used),
            fastest_grower: None,
            recovered: None,
        };
        post_mortem.find_fastest(at, history);
        post_mortem
    }

    /// The one of `all` that is about this death. Only the first death of a crash has one.
    pub fn of<'a>(all: &'a [Self], at: Time, death: &Death) -> Option<&'a Self> {
        all.iter().find(|first| first.at == at && first.death.victim.pid == death.victim.pid)
    }

    pub(super) fn add_death(&mut self, at: Time, death: &Death, history: &History) {
        self.further_deaths.gain(death.also_killed.unwrap_or(0).saturating_add(1));
        let others = self.death.others.get_or_insert_default();
        others.push(death.victim.clone());
        others.sort_by_key(|state| std::cmp::Reverse(state.counters.private()));
        others.truncate(MOST_OTHERS);
        self.find_fastest(at, history);
    }

    /// Before 0.5, a last state was recorded without its ledger. The backend's own record has that.
    pub(super) fn add_ledgers(&mut self, departed: &[Backend]) {
        let states = [&mut self.death.victim].into_iter().chain(self.death.others.iter_mut().flatten());
        for state in states.filter(|state| state.ledger.is_none()) {
            let backend = departed.iter().find(|backend| backend.pid == state.pid);
            state.ledger = backend.and_then(|backend| backend.ledger.clone());
        }
    }

    fn find_fastest(&mut self, at: Time, history: &History) {
        let rates = self
            .processes()
            .map(|state| (state.pid, history.growth_until(state.pid, at, state.counters.private())));
        let fastest = rates.max_by_key(|(_, rate)| *rate).filter(|(_, rate)| *rate >= SLOWEST_GROWTH as i64);
        self.fastest_grower = fastest.map(|(pid, rate)| (pid, rate as u64));
    }

    /// The victim, and then the largest of the other processes.
    pub fn processes(&self) -> impl Iterator<Item = &LastState> {
        [&self.death.victim].into_iter().chain(self.death.others.iter().flatten())
    }

    pub fn largest(&self) -> &LastState {
        self.processes().max_by_key(|state| state.counters.private()).unwrap_or(&self.death.victim)
    }

    pub fn limit(&self) -> Option<u64> {
        let logged = self.death.kernel.as_ref().and_then(|report| report.limit);
        self.death
            .census
            .as_ref()
            .map(|census| census.limit)
            .or(logged)
            .or(self.ledger.map(|ledger| ledger.limit))
    }

    pub fn points(&self, state: &LastState) -> i64 {
        oom_points(state.counters.oom_weight(), state.oom_score_adj, self.limit().unwrap_or(0))
    }
}
