//! What a recording comes to, read from end to end.

mod baseline;
pub mod html;
pub mod json;
mod json_blame;
pub mod json_guard;
#[cfg(test)]
mod tests;
pub mod text;

use std::cmp::Reverse;

use anyhow::Result;

pub use self::baseline::Comparison;
use crate::{
    domain::{
        records::{Backend, Death, Event, EventKind, Statement, Tick},
        units::{Time, sum},
    },
    explain::{
        findings::{self, Finding, Tense},
        model::{ClusterLedger, Model, Past},
    },
    view::playback::Reading,
};

/// Findings are looked for at every tick at first, and less often as the ticks mount up.
const TICKS_BEFORE_STRIDING: u64 = 2000;
const LONGEST_STRIDE: u64 = 30;
const CHART_POINTS: usize = 400;
/// What a report for people keeps of the backends that have gone.
const MOST_DEPARTED: usize = 100;

#[derive(Default)]
pub struct Report {
    /// The model at the end. Its past begins where the report does.
    pub model: Model,
    /// The backends that exited, as last seen. Without `keep_all`, only the largest are kept.
    departed: Vec<Backend>,
    departures: u64,
    pub statements: Vec<Statement>,
    pub events: Vec<Event>,
    /// The worst finding of each kind at any time.
    pub findings: Vec<Finding>,
    /// The highest ledger in each of a few hundred equal runs of ticks.
    pub chart: Vec<(Time, ClusterLedger)>,
    /// The times after which damage made ticks unreadable.
    pub gaps: Vec<Time>,
    ticks: u64,
    ticks_per_point: u64,
}

impl Report {
    /// With `keep_all`, it lists every backend and statement, and grows with the recording.
    pub fn read(reading: &Reading, keep_all: bool) -> Result<Self> {
        let mut report = Self { ticks_per_point: 1, ..Self::default() };
        let (model, gaps) = reading.fold(|model, tick, departed| {
            report.add(model, tick, departed, keep_all);
            Ok(())
        })?;
        report.statements.extend(model.state.running.values().cloned());
        report.statements.sort_by_key(|statement| Reverse(statement.peak_bytes));
        // What only describes the whole recording is taken from its end.
        report.findings.retain(|finding| finding.id != "autovacuum" || !model.state.cluster.up);
        report.findings = findings::merge(findings::find(&model, Tense::Present), report.findings);
        Ok(Self { model, gaps, ..report })
    }

    /// A snapshot is a report of one tick.
    pub fn of_tick(tick: &Tick) -> Self {
        let mut model = Model::default();
        model.apply(tick);
        Self {
            findings: findings::find(&model, Tense::Present),
            events: tick.events.clone(),
            model,
            ..Self::default()
        }
    }

    fn add(&mut self, model: &Model, tick: &Tick, departed: Vec<Backend>, keep_all: bool) {
        self.departures += departed.len() as u64;
        self.departed.extend(departed);
        if keep_all {
            self.statements
                .extend(tick.statements.iter().filter(|statement| statement.ended.is_some()).cloned());
        } else if self.departed.len() > 2 * MOST_DEPARTED {
            self.departed.sort_by_key(|backend| Reverse(backend.counters.peak_private));
            self.departed.truncate(MOST_DEPARTED);
        }
        self.events.extend(tick.events.iter().cloned());

        let is_peak = model.state.past.peak.at == tick.at;
        if is_peak
            || !tick.events.is_empty()
            || self.ticks.is_multiple_of((1 + self.ticks / TICKS_BEFORE_STRIDING).min(LONGEST_STRIDE))
        {
            self.findings =
                findings::merge(findings::find(model, Tense::Past), std::mem::take(&mut self.findings));
        }
        let ledger = model.ledger.at_spike(tick);
        if self.ticks.is_multiple_of(self.ticks_per_point) {
            self.chart.push((tick.at, ledger));
        } else if let Some((at, highest)) = self.chart.last_mut()
            && ledger.total() > highest.total()
        {
            (*at, *highest) = (tick.at, ledger);
        }
        self.ticks += 1;
        if self.chart.len() >= 2 * CHART_POINTS && self.ticks.is_multiple_of(self.ticks_per_point) {
            self.chart = self
                .chart
                .chunks(2)
                .filter_map(|pair| pair.iter().max_by_key(|(_, ledger)| ledger.total()).copied())
                .collect();
            self.ticks_per_point *= 2;
        }
    }

    pub fn past(&self) -> &Past {
        &self.model.state.past
    }

    /// The backends that are alive and those that are kept, the highest peak first.
    pub fn backends(&self) -> Vec<&Backend> {
        let mut backends = Vec::from_iter(self.model.state.backends.values().chain(&self.departed));
        backends.sort_by_key(|backend| (Reverse(backend.counters.peak_private), backend.pid));
        backends
    }

    /// How many backends there were, including those that `backends` does not list.
    pub fn backend_count(&self) -> u64 {
        sum([
            self.model.state.backends.len() as u64,
            self.departures,
            self.past().totals.processes_in_sum.at_least(),
        ])
    }

    pub fn deaths(&self) -> impl Iterator<Item = (Time, &Death)> {
        self.events.iter().filter_map(|event| match &event.what {
            EventKind::Death(death) => Some((event.at, &**death)),
            _ => None,
        })
    }
}
