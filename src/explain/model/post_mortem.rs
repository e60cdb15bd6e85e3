//! A death, with what led up to it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{ClusterLedger, History, history::SLOWEST_GROWTH};
use crate::domain::{
    records::{Backend, Death, LastState, Pid},
    units::{Gain, Time},
};

const MOST_OTHERS: usize = 10;
const LEAD_UP: Duration = Duration::from_secs(60);
/// Growth has stalled if it is this many times slower than it was in the lead-up.
const STALLED: u64 = 10;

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
            last_minute: history.cluster.steps(at, LEAD_UP, 60, |sample| sample.used),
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

    /// At its limit a cluster may thrash for a long time before the kill. The growth that took it there then counts.
    fn find_fastest(&mut self, at: Time, history: &History) {
        let fastest = |rate: &dyn Fn(Pid, u64) -> u64| {
            let rates = self.processes().map(|state| (state.pid, rate(state.pid, state.counters.private())));
            rates.max_by_key(|(_, rate)| *rate).unwrap_or_default()
        };
        let last = fastest(&|pid, private| history.growth_until(pid, at, private).max(0) as u64);
        let earlier = fastest(&|pid, private| history.fastest_growth(pid, at, LEAD_UP, private));
        let (pid, rate) = if earlier.1 / STALLED > last.1 { earlier } else { last };
        self.fastest_grower = (rate >= SLOWEST_GROWTH).then_some((pid, rate));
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        domain::{
            records::{Birth, Counters, Tick},
            units::MB,
        },
        explain::model::Model,
    };

    /// The millisecond of a birth, and the megabytes that the process has from each of some seconds on.
    type Life<'a> = (u64, &'a [(u64, u64)]);

    /// Which of `lives` grew fastest, and by how many megabytes a second, if there is a kill at 100 s.
    fn fastest_of(lives: &[Life]) -> Option<(Pid, u64)> {
        let time = |milliseconds| Time::from_postgres(1).unwrap() + Duration::from_millis(milliseconds);
        let backends_at = |second: u64| {
            (0..).zip(lives).filter_map(move |(pid, (born, sizes))| {
                let (_, megabytes) = sizes.iter().rfind(|(from, _)| *from <= second)?;
                let born = Birth { at: time(*born), ..Birth::default() };
                let counters = Counters { anon: megabytes * MB, ..Counters::default() };
                Some(Backend { pid, born, counters, ..Backend::default() })
            })
        };
        let mut model = Model::default();
        for second in 1..100 {
            let updates = backends_at(second).filter_map(|backend| {
                backend.update_since(model.state.backends.get(&backend.pid).unwrap_or(&Backend::default()))
            });
            model.apply(&Tick { at: time(second * 1000), backends: updates.collect(), ..Tick::default() });
        }
        let mut states = backends_at(100).map(|Backend { pid, counters, .. }| LastState {
            pid,
            counters,
            ..LastState::default()
        });
        let death =
            Death { victim: states.next().unwrap(), others: Some(states.collect()), ..Death::default() };
        PostMortem::new(time(100_000), &death, &model.history)
            .fastest_grower
            .map(|(pid, rate)| (pid, rate / MB))
    }

    #[test]
    fn the_fastest_grower_is_that_of_the_last_seconds() {
        assert_eq!(fastest_of(&[(0, &[(0, 5), (60, 105)]), (0, &[(0, 5), (98, 55)])]), Some((1, 10)));
    }

    #[test]
    fn after_a_stall_the_fastest_grower_is_the_one_that_led_to_it() {
        let stalled: Life = (0, &[(0, 5), (78, 55), (80, 105)]);
        assert_eq!(fastest_of(&[stalled]), Some((0, 20)));
        assert_eq!(fastest_of(&[stalled, (0, &[(0, 5), (98, 7)])]), Some((0, 20)));
    }

    #[test]
    fn growth_that_is_old_or_was_given_back_does_not_count() {
        assert_eq!(fastest_of(&[(0, &[(0, 5), (30, 500)]), (0, &[(0, 5), (70, 500), (80, 5)])]), None);
    }

    #[test]
    fn a_process_grew_from_nothing_only_if_it_is_new() {
        // The tick at 97 s had taken its sample before this birth.
        assert_eq!(fastest_of(&[(96_990, &[(98, 91)])]), Some((0, 30)));
        assert_eq!(fastest_of(&[(0, &[(98, 91)])]), None);
    }
}
