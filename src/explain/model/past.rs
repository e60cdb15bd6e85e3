//! A summary, of bounded size, of every tick so far.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    ClusterLedger, History, PostMortem,
    totals::{LeftOut, Totals},
    trend::{Trend, TrendPoint},
};
use crate::domain::{
    records::{
        Backend, Counters, Event, EventKind, Growth, Hardware, Pid, StatementGroups, Tick, Trace, Update,
        known_items, known_or_none,
    },
    units::{Gain, Time, sum},
};

const MOST_EVENTS: usize = 100;
const MOST_POST_MORTEMS: usize = 10;
const MOST_STACKS: usize = 200;
const TREND_CONTEXTS: usize = 4;

/// The ledger when its total was highest.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Peak {
    pub at: Time,
    pub ledger: ClusterLedger,
}

/// As an array, which is how the format has it.
impl Serialize for Peak {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.at, self.ledger).serialize(serializer)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Past {
    pub since: Option<Time>,
    /// How far the clock has been set since then.
    pub clock_step_ms: i64,
    pub totals: Totals,
    pub peak: Peak,
    pub most_active: u64,
    pub most_page_tables: u64,
    /// The latest, oldest first; deaths are in `post_mortems` instead.
    #[serde(deserialize_with = "known_items")]
    pub events: Vec<Event>,
    #[serde(deserialize_with = "known_items")]
    pub post_mortems: Vec<PostMortem>,
    pub statements: StatementGroups,
    /// The stacks that grew memory the most, over the whole cluster.
    pub stacks: Vec<Growth>,
    pub trends: BTreeMap<Pid, Trend>,
    #[serde(deserialize_with = "known_or_none")]
    pub trace: Option<Trace>,
}

fn keep_last<T>(items: &mut Vec<T>, most: usize) {
    items.drain(..items.len().saturating_sub(most));
}

impl Past {
    /// An empty summary, for a report that starts here. Only the trends of backends carry over.
    pub fn restarted(self) -> Self {
        let mut restarted = Self::default();
        restarted.forget_what_is_unknown_in(&self);
        Self { trends: self.trends, ..restarted }
    }

    /// A sum over several recordings is unknown if any of them lacks the figure.
    pub(super) fn forget_what_is_unknown_in(&mut self, other: &Self) {
        if !other.totals.statements_in_sum.is_known() {
            self.totals.statements_in_sum = LeftOut::unknown();
            self.totals.processes_in_sum = LeftOut::unknown();
        }
    }

    /// The time of the first tick, by the clock as it is set now.
    pub(super) fn start(&self) -> Option<Time> {
        Some(self.since?.shifted(self.clock_step_ms))
    }

    pub(super) fn follow_clock(&mut self, step_ms: i64) {
        if self.since.is_some() {
            self.clock_step_ms = self.clock_step_ms.saturating_add(step_ms);
        }
        for TrendPoint { at, .. } in self.trends.values_mut().flat_map(|trend| &mut trend.points) {
            *at = at.shifted(step_ms);
        }
    }

    pub fn is_tracing(&self) -> bool {
        self.trace.as_ref().is_some_and(|trace| trace.ended.is_none())
    }

    pub(super) fn add_update(
        &mut self,
        backend: &Backend,
        update: &Update,
        before: &Counters,
        counted: Option<&Hardware>,
    ) {
        // What a process did before the first tick is no part of this recording.
        let predates = update.born.is_some_and(|born| Some(born.at) < self.start());
        let totals = &mut self.totals;
        if !predates {
            totals.processes_started.gain(update.born.is_some().into());
            totals.add_counts(&backend.counters, before);
        }
        if let Some(now) = &update.hardware {
            let counted = counted.filter(|before| before.since == now.since);
            let add = |total: &mut Option<u64>, event: fn(&Hardware) -> Option<u64>| {
                let more = event(now).map(|count| count.saturating_sub(counted.and_then(event).unwrap_or(0)));
                *total = more.map(|more| sum([more, total.unwrap_or(0)])).or(*total);
            };
            add(&mut totals.dtlb_misses, |hardware| hardware.dtlb_misses);
            add(&mut totals.cache_misses, |hardware| hardware.cache_misses);
            add(&mut totals.instructions, |hardware| hardware.instructions);
        }

        if update.born.is_some() || update.exited.is_some() {
            self.trends.remove(&update.pid);
        }
        if let Some(ledger) = update.ledger.as_ref().filter(|ledger| ledger.idle && update.exited.is_none()) {
            let trend = self.trends.entry(update.pid).or_insert_with(|| {
                let largest = backend.context_totals().into_iter().take(TREND_CONTEXTS);
                Trend {
                    points: Vec::new(),
                    stacks: Vec::new(),
                    first: largest.map(|total| (total.name, total.total_bytes)).collect(),
                }
            });
            trend.add(ledger.at, ledger.live());
        }
    }

    pub(super) fn add_tick(
        &mut self,
        tick: &Tick,
        elapsed: Duration,
        ledger: &ClusterLedger,
        highest: ClusterLedger,
        history: &History,
        departed: &[Backend],
    ) {
        self.totals.lost_events.gain(tick.lost_events);
        self.totals.lost_ticks.gain(tick.lost_ticks);
        self.totals.active_ms.gain(ledger.active.saturating_mul(elapsed.as_millis() as u64));
        if let Some(brief) = &tick.more_processes {
            self.totals.processes_started.gain(brief.count);
            self.totals.processes_in_sum.gain(brief.count);
            self.totals.add_counts(&brief.counters, &Counters::default());
        }
        self.most_active = self.most_active.max(ledger.active);
        self.most_page_tables = self.most_page_tables.max(ledger.page_tables);
        if highest.total() > self.peak.ledger.total() {
            self.peak = Peak { at: tick.at, ledger: highest };
        } else if let Some(short) = self.peak.ledger.total().checked_sub(highest.total())
            && short <= self.peak.ledger.private() / 50
            && sum([highest.uninspected, short]) < self.peak.ledger.uninspected / 2
        {
            // An inspection has since explained the same memory.
            self.peak.ledger = ClusterLedger { uninspected: highest.uninspected + short, ..highest };
        }
        for statement in tick.statements.iter().filter(|statement| statement.ended.is_some()) {
            self.totals.temp_bytes.gain(statement.work.temp_bytes);
            self.statements.add(statement);
        }
        for group in &tick.more_statements {
            self.totals.temp_bytes.gain(group.work.temp_bytes);
            self.totals.statements_in_sum.gain(group.runs);
            self.statements.merge(group.clone());
        }
        for growth in &tick.growth {
            self.add_stack(growth);
            if let Some(trend) = self.trends.get_mut(&growth.pid) {
                trend.add_growth(growth);
            }
        }
        // The events of ticks that were left out are in the key frame's summary too, if that was read.
        let is_new = |event: &&Event| tick.lost_ticks == 0 || !self.knows(event);
        for event in Vec::from_iter(tick.events.iter().filter(is_new)) {
            self.add_event(event, history, departed);
        }
        if tick.trace.is_some() {
            self.trace.clone_from(&tick.trace);
        }
    }

    fn add_stack(&mut self, growth: &Growth) {
        // Frames are compared from the innermost, since that is where stacks differ.
        let is_same = |known: &&mut Growth| {
            known.frames.len() == growth.frames.len()
                && known.frames.iter().rev().eq(growth.frames.iter().rev())
        };
        match self.stacks.iter_mut().find(is_same) {
            Some(known) => known.bytes.gain(growth.bytes),
            None => self.stacks.push(Growth { pid: 0, ..growth.clone() }),
        }
        if self.stacks.len() > MOST_STACKS + MOST_STACKS / 2 {
            self.stacks = Growth::heaviest(std::mem::take(&mut self.stacks), MOST_STACKS);
        }
    }

    fn knows(&self, event: &Event) -> bool {
        let EventKind::Death(death) = &event.what else { return self.events.contains(event) };
        let victim = (death.victim.pid, death.victim.counters);
        let is_among =
            |crash: &PostMortem| crash.processes().any(|state| (state.pid, state.counters) == victim);
        self.post_mortems.iter().any(is_among)
    }

    fn add_event(&mut self, event: &Event, history: &History, departed: &[Backend]) {
        // A crash is listed once, however many processes it took.
        let is_listed = !matches!(&event.what, EventKind::Death(death) if death.others.is_none());
        self.totals.events.gain(is_listed.into());
        match &event.what {
            EventKind::Death(death) => {
                self.totals.deaths.gain(1);
                match self.post_mortems.last_mut() {
                    Some(first) if death.others.is_none() => first.add_death(event.at, death, history),
                    _ => self.post_mortems.push(PostMortem::new(event.at, death, history)),
                }
                self.post_mortems.last_mut().into_iter().for_each(|latest| latest.add_ledgers(departed));
                keep_last(&mut self.post_mortems, MOST_POST_MORTEMS);
                return;
            }
            EventKind::Recovered { since } => {
                let unrecovered = self.post_mortems.iter_mut().filter(|post_mortem| post_mortem.at >= *since);
                unrecovered.for_each(|post_mortem| _ = post_mortem.recovered.get_or_insert(event.at));
            }
            _ => {}
        }
        self.events.push(event.clone());
        keep_last(&mut self.events, MOST_EVENTS);
    }
}
