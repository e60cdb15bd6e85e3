//! The last few minutes in detail, for charts and rates.
//!
//! Whatever is asked of it depends on those minutes alone, so a replay that starts just before them
//! answers as the live run did.

use std::{collections::VecDeque, time::Duration};

use rustc_hash::FxHashMap;

use super::{ClusterLedger, State};
use crate::domain::{
    records::{Backend, Birth, ContextTotal, Counters, Growth, Pid, Tick, Update},
    text::Text,
    units::{KB, MB, Time, sum},
};

pub const WINDOW: Duration = Duration::from_secs(180);
/// Rates are over this long, or up to twice that.
const RATE_PERIOD: Duration = Duration::from_secs(5);
/// A post-mortem is put together within this time of the death.
const AFTERLIFE: Duration = Duration::from_secs(5);
/// Smaller contexts are not followed over time.
const SMALLEST_FOLLOWED: u64 = 256 * KB;
/// Only the largest contexts of each process are followed.
pub const MOST_FOLLOWED: usize = 12;
/// A process that lives less than a tick gets a history only if it grew this large.
const SMALLEST_BRIEF_PROCESS: u64 = 16 * MB;
/// Fewer bytes per second than this are not called growth.
pub const SLOWEST_GROWTH: u64 = 64 * KB;
const MOST_STACKS: usize = 4096;

/// A value over time, kept as the times at which it changed.
pub struct Series<T>(VecDeque<(Time, T)>);

impl<T> Default for Series<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T: PartialEq> Series<T> {
    fn push(&mut self, at: Time, value: T) {
        if self.0.back().is_none_or(|(_, last)| *last != value) {
            self.0.push_back((at, value));
        }
        while self.0.get(1).is_some_and(|(second, _)| at.since(*second) >= WINDOW) {
            self.0.pop_front();
        }
    }

    pub fn at(&self, time: Time) -> Option<&T> {
        let latest = self.0.partition_point(|(at, _)| *at <= time).checked_sub(1)?;
        self.0.get(latest).map(|(_, value)| value)
    }

    /// The value at `time`, or else the first after it, with the time that it is for.
    pub fn from(&self, time: Time) -> Option<(Time, &T)> {
        self.at(time).map(|value| (time, value)).or(self.0.front().map(|(at, value)| (*at, value)))
    }

    /// The highest `figure` in each of `count` equal steps through the `span` before `end`.
    pub fn steps(
        &self,
        end: Time,
        span: Duration,
        count: usize,
        figure: impl Fn(&T) -> u64,
    ) -> Vec<Option<u64>> {
        let edge = |step: usize| end - span + span.mul_f64(step as f64 / count as f64);
        let highest = |step| {
            let after = |time: Time| self.0.partition_point(|(at, _)| *at <= time);
            let within = self.0.range(after(edge(step))..after(edge(step + 1))).map(|(_, value)| value);
            within.chain(self.at(edge(step + 1))).map(&figure).max()
        };
        (0..count).map(highest).collect()
    }
}

#[derive(Default, PartialEq)]
pub struct Inspected {
    pub in_contexts: u64,
    pub retained: u64,
    pub largest: Vec<(Text, u64)>,
}

#[derive(Default)]
pub struct ProcessHistory {
    pub private: Series<u64>,
    pub inspected: Series<Inspected>,
    /// The counters at the start of each of the last two rate periods in which they changed.
    marks: [Option<(Time, Counters)>; 2],
    pub exited: Option<Time>,
}

/// What the cluster and its host were at one tick.
#[derive(Clone, Copy, PartialEq)]
pub struct ClusterSample {
    pub ledger: ClusterLedger,
    /// What cannot be reclaimed, with what has gone to swap.
    pub used: u64,
    pub committed: u64,
    /// This and the next three are running totals.
    pub swapped_in: u64,
    pub swapped_out: u64,
    pub refaulted: u64,
    pub cost_us: u64,
}

#[derive(Default)]
pub struct History {
    pub cluster: Series<ClusterSample>,
    processes: FxHashMap<Pid, ProcessHistory>,
    departed: VecDeque<(Time, Pid)>,
    pub stacks: VecDeque<(Time, Growth)>,
    now: Time,
    /// When the period that rates are over began, and how far back in it the ticks reach.
    rate_start: Time,
    watched_since: Time,
}

fn period_start(time: Time) -> Time {
    time - Duration::from_nanos(time.unix_nanoseconds().rem_euclid(RATE_PERIOD.as_nanos() as i64) as u64)
}

impl History {
    pub(super) fn starting_from(state: &State, at: Time) -> Self {
        let mut history = Self::default();
        history.advance(at);
        for backend in state.backends.values() {
            let update = backend.update_since(&Backend::default()).unwrap_or_default();
            history.after_update(backend, &update, state.at);
        }
        history
    }

    pub(super) fn before_update(&mut self, backend: &Backend, update: &Update, at: Time) {
        if update.born.is_some() {
            self.processes.remove(&update.pid);
        } else if update.counters.is_some()
            && let Some(ProcessHistory { marks, .. }) = self.processes.get_mut(&update.pid)
            && marks[1].is_none_or(|(marked, _)| at.since(marked) >= RATE_PERIOD)
        {
            *marks = [marks[1], Some((period_start(at), backend.counters))];
        }
    }

    pub(super) fn after_update(&mut self, backend: &Backend, update: &Update, at: Time) {
        if update.born.is_some()
            && update.exited.is_some()
            && backend.counters.peak_private < SMALLEST_BRIEF_PROCESS
        {
            return;
        }
        // A tick is stamped after its sample, so a process that it lacks may be a little older than it.
        let is_new = |born: &Birth| born.at > self.now - RATE_PERIOD && self.cluster.at(at).is_some();
        let born = update.born.filter(is_new);
        let process = self.processes.entry(update.pid).or_default();
        if let Some(born) = born {
            process.private.push(born.at, 0);
            process.inspected.push(born.at, Inspected::default());
        }
        process.private.push(at, backend.counters.private());
        if (update.ledger.is_some() || update.contexts.is_some())
            && let Some(ledger) = &backend.ledger
        {
            let large = backend
                .contexts
                .iter()
                .flat_map(|contexts| &contexts.tree)
                .filter(|node| node.total_bytes >= SMALLEST_FOLLOWED / 8);
            let totals = ContextTotal::by_name(large.map(ContextTotal::from)).into_iter();
            let largest = totals
                .take_while(|total| total.total_bytes >= SMALLEST_FOLLOWED)
                .map(|total| (total.name, total.total_bytes));
            let inspected = Inspected {
                in_contexts: ledger.in_contexts,
                retained: ledger.retained,
                largest: largest.take(MOST_FOLLOWED).collect(),
            };
            process.inspected.push(at, inspected);
        }
        if update.exited.is_some() {
            process.exited = Some(at);
            self.departed.push_back((at, update.pid));
        }
    }

    pub(super) fn add_tick(&mut self, state: &State, ledger: &ClusterLedger, tick: &Tick) {
        let (host, at) = (&state.host, tick.at);
        let sample = ClusterSample {
            ledger: *ledger,
            used: sum([host.limit.used, host.limit.swap_used]),
            committed: host.committed,
            swapped_in: host.swapped_in,
            swapped_out: host.swapped_out,
            refaulted: host.limit.refaulted.unwrap_or(0),
            cost_us: sum([self.cluster.at(at).map_or(0, |last| last.cost_us), tick.cost_us]),
        };
        self.cluster.push(at, sample);
        self.advance(at);

        self.stacks
            .extend(tick.growth.iter().filter(|growth| growth.pid != 0).map(|growth| (at, growth.clone())));
        while self.stacks.len() > MOST_STACKS
            || self.stacks.front().is_some_and(|(then, _)| at.since(*then) >= WINDOW)
        {
            self.stacks.pop_front();
        }
        while let Some(&(then, pid)) =
            self.departed.front().filter(|(then, _)| at.since(*then) > AFTERLIFE && tick.events.is_empty())
        {
            self.departed.pop_front();
            if self.processes.get(&pid).is_some_and(|process| process.exited == Some(then)) {
                self.processes.remove(&pid);
            }
        }
    }

    fn advance(&mut self, now: Time) {
        let start = period_start(now) - RATE_PERIOD;
        (self.now, self.rate_start) = (now, start);
        self.watched_since = self.cluster.from(start).map_or(start, |(since, _)| since);
    }

    pub fn of_process(&self, pid: Pid) -> Option<&ProcessHistory> {
        self.processes.get(&pid)
    }

    /// How fast a backend's private memory has lately been changing, in bytes per second.
    pub fn growth(&self, backend: &Backend) -> i64 {
        self.growth_until(backend.pid, self.now, backend.counters.private())
    }

    pub(super) fn growth_until(&self, pid: Pid, end: Time, private: u64) -> i64 {
        let Some((since, then)) =
            self.of_process(pid).and_then(|process| process.private.from(end - RATE_PERIOD))
        else {
            return 0;
        };
        ((private as f64 - *then as f64) / end.since(since).as_secs_f64().max(1.0)) as i64
    }

    /// The highest rate over a whole period that ended in the `span` before `end`, in bytes per second.
    /// Only what is still a part of `private` counts.
    pub(super) fn fastest_growth(&self, pid: Pid, end: Time, span: Duration, private: u64) -> u64 {
        let Some(ProcessHistory { private: series, .. }) = self.of_process(pid) else { return 0 };
        let gains =
            series.0.iter().filter(|(at, _)| (end - span..=end).contains(at)).filter_map(|(at, held)| {
                let (_, before) = series.from(*at - RATE_PERIOD)?;
                private.min(*held).checked_sub(*before)
            });
        gains.max().unwrap_or(0) / RATE_PERIOD.as_secs()
    }

    /// How fast one of a backend's counts has lately been rising, per second.
    pub fn rate(&self, backend: &Backend, count: impl Fn(&Counters) -> u64) -> f64 {
        let marks =
            self.of_process(backend.pid).into_iter().flat_map(|process| process.marks.iter().flatten());
        let Some((_, then)) = marks.into_iter().find(|(marked, _)| *marked >= self.rate_start) else {
            return 0.0;
        };
        let watched_since = self.watched_since.max(backend.born.at);
        count(&backend.counters).saturating_sub(count(then)) as f64
            / self.now.since(watched_since).as_secs_f64().max(0.1)
    }

    /// How fast a figure of the cluster changed in the `span` before `end`, per second.
    fn slope(&self, end: Time, span: Duration, figure: impl Fn(&ClusterSample) -> u64) -> Option<f64> {
        let ((since, then), last) = self.cluster.from(end - span).zip(self.cluster.at(end))?;
        (since < end).then(|| (figure(last) as f64 - figure(then) as f64) / end.since(since).as_secs_f64())
    }

    pub fn cluster_rate(&self, figure: impl Fn(&ClusterSample) -> u64) -> Option<f64> {
        self.slope(self.now, 2 * RATE_PERIOD, figure)
    }

    /// How fast a figure is growing, in bytes per second, if it grew in both halves of the last ten seconds; and
    /// for how long it has grown at least a quarter as fast.
    pub(super) fn steady_growth(&self, figure: fn(&ClusterSample) -> u64) -> Option<(u64, Duration)> {
        let overall = self.cluster_rate(figure)?;
        let first = self.cluster.from(self.now - WINDOW)?.0;
        let half = self.now.since(first).min(2 * RATE_PERIOD) / 2;
        if half.as_secs() < 1 {
            return None;
        }
        let has_grown = |back: &u32| {
            let end = self.now - half * *back;
            end.since(first) >= half && self.slope(end, half, figure).is_some_and(|rate| rate > overall / 4.0)
        };
        let halves = (0..).take_while(has_grown).count() as u32;
        let is_steady = halves >= 2 && overall as u64 >= SLOWEST_GROWTH;
        is_steady.then_some((overall as u64, half * halves))
    }
}
