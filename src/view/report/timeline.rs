//! A recording in a few hundred equal steps of time: who held what in each, and when each statement ran.

use std::{cmp::Reverse, collections::BTreeMap, ops::RangeInclusive, time::Duration};

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::{
    domain::{
        records::{Pid, Session, Statement, StatementGroup, Tick},
        text::Text,
        units::{Gain, MB, Time},
    },
    explain::model::{ClusterLedger, Model},
};

const STEPS: usize = 360;
/// A statement's runs are told apart in so many steps.
pub const RUN_STEPS: usize = 60;
const MOST_HOLDERS: usize = 5;
/// Beyond this many statements, the runs of those that the model no longer lists are forgotten.
const MOST_FOLLOWED: usize = 2000;

/// A backend with its own memory, or a statement with its peak.
pub struct Holder {
    pub pid: Pid,
    pub bytes: u64,
    pub session: Session,
    pub is_running: bool,
    pub query: Option<Text>,
}

/// One step, at the tick when PostgreSQL had the most.
#[derive(Default)]
pub struct Step {
    pub at: Time,
    pub ledger: ClusterLedger,
    /// The largest at that tick.
    pub backends: Vec<Holder>,
    /// The largest of the whole step, each with the key of its group.
    pub statements: Vec<(Holder, Text)>,
}

#[derive(Clone, Copy, Default)]
pub struct Runs {
    pub count: u64,
    pub peak_bytes: u64,
}

#[derive(Default)]
pub struct Timeline {
    pub start: Time,
    pub length: Duration,
    /// Only the steps that have a tick.
    pub steps: BTreeMap<usize, Step>,
    /// By the key of a statement's group, and then by step.
    runs: FxHashMap<Text, BTreeMap<usize, Runs>>,
}

impl Step {
    fn add_statement(&mut self, run: &Statement, key: impl FnOnce() -> Text) {
        let least = self.statements.get(MOST_HOLDERS - 1).map_or(MB, |(holder, _)| holder.bytes);
        if run.peak_bytes <= least {
            return;
        }
        let holder = Holder {
            pid: run.pid,
            bytes: run.peak_bytes,
            session: run.session.clone(),
            is_running: true,
            query: run.query.clone(),
        };
        self.statements.push((holder, key()));
        self.statements.sort_by_key(|(holder, _)| Reverse(holder.bytes));
        let distinct = std::mem::take(&mut self.statements).into_iter().unique_by(|(_, key)| key.clone());
        self.statements = distinct.take(MOST_HOLDERS).collect();
    }
}

impl Timeline {
    pub fn new(range: RangeInclusive<Time>) -> Self {
        Self { start: *range.start(), length: range.end().since(*range.start()), ..Self::default() }
    }

    /// How far along `time` is, from 0 to 1.
    pub fn share(&self, time: Time) -> f64 {
        (time.since(self.start).as_secs_f64() / self.length.as_secs_f64().max(1e-3)).min(1.0)
    }

    fn step_of(&self, time: Time, steps: usize) -> usize {
        ((self.share(time) * steps as f64) as usize).min(steps - 1)
    }

    pub fn step_length(&self) -> Duration {
        self.length / STEPS as u32
    }

    pub fn add_runs(&mut self, group: &StatementGroup, at: Time) {
        let (step, key) = (self.step_of(at, RUN_STEPS), group.key());
        if let Some(step) = self.steps.get_mut(&self.step_of(at, STEPS)).filter(|_| !group.is_mixed()) {
            step.add_statement(&group.worst, || key.clone());
        }
        let runs = self.runs.entry(key).or_default().entry(step).or_default();
        runs.count.gain(group.runs);
        runs.peak_bytes = runs.peak_bytes.max(group.worst.peak_bytes);
    }

    /// The model has taken `tick` in.
    pub fn add_tick(&mut self, model: &Model, tick: &Tick) {
        let ledger = model.highest;
        let step = self.steps.entry(self.step_of(tick.at, STEPS)).or_default();
        if ledger.total() > step.ledger.total() || step.at == Time::default() {
            let backends =
                model.state.backends.values().filter(|backend| !backend.session.is(Session::POSTMASTER));
            let largest = backends.k_largest_by_key(MOST_HOLDERS, |backend| model.ledger.own_bytes(backend));
            let holders = largest.map(|backend| Holder {
                pid: backend.pid,
                bytes: model.ledger.own_bytes(backend),
                session: backend.session.clone(),
                is_running: backend.activity.is_active(),
                query: backend.activity.query.clone(),
            });
            (step.at, step.ledger, step.backends) =
                (tick.at, ledger, holders.filter(|holder| holder.bytes > 0).collect());
            model
                .state
                .running
                .values()
                .for_each(|run| step.add_statement(run, || StatementGroup::of(run).key()));
        }
        for run in tick.statements.iter().filter(|run| run.ended.is_some()) {
            self.add_runs(&StatementGroup::of(run), tick.at);
        }
        tick.more_statements.iter().for_each(|group| self.add_runs(group, tick.at));
        if self.runs.len() > MOST_FOLLOWED {
            let listed = model.statement_groups().iter().map(StatementGroup::key).collect_vec();
            self.runs.retain(|key, _| listed.contains(key));
        }
    }

    /// The start of each step in which runs of the group ended, with those runs.
    pub fn runs_of(&self, group: &StatementGroup) -> impl Iterator<Item = (Time, Runs)> {
        let steps = self.runs.get(&group.key()).filter(|_| !group.is_mixed()).into_iter().flatten();
        steps.map(|(step, runs)| (self.start + self.length / RUN_STEPS as u32 * *step as u32, *runs))
    }

    /// The highest peak of the group in each of `count` steps, which has to divide `RUN_STEPS`.
    pub fn peaks_of(&self, group: &StatementGroup, count: usize) -> Vec<Option<u64>> {
        let mut peaks = vec![None; count];
        for (step, runs) in self.runs.get(&group.key()).filter(|_| !group.is_mixed()).into_iter().flatten() {
            let peak = &mut peaks[step * count / RUN_STEPS];
            *peak = Some(runs.peak_bytes).max(*peak);
        }
        peaks
    }

    /// Whether nothing was recorded for a while between two steps that follow each other.
    pub fn is_gap(&self, earlier: &Step, later: &Step) -> bool {
        // A thinned recording has a tick each minute, and one with a long interval has few of them throughout.
        let usual = self.length / self.steps.len().max(1) as u32;
        later.at.since(earlier.at)
            > (self.step_length() * 3)
                .max(Duration::from_secs(150))
                .max(usual.min(Duration::from_secs(3600)) * 2)
    }

    /// PostgreSQL's highest total in each of `count` steps.
    pub fn totals(&self, count: usize) -> Vec<Option<u64>> {
        let mut totals = vec![None; count];
        let next = self.steps.values().skip(1).map(Some).chain([None]);
        for (step, next) in self.steps.values().zip(next) {
            let first = self.step_of(step.at, count);
            let end =
                next.filter(|next| !self.is_gap(step, next)).map_or(0, |next| self.step_of(next.at, count));
            totals[first..end.max(first + 1)]
                .iter_mut()
                .for_each(|total| *total = Some(step.ledger.total()).max(*total));
        }
        totals
    }
}
