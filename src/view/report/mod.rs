//! What a recording comes to, read from end to end.

mod baseline;
mod contents;
pub mod html;
mod incidents;
pub mod json;
mod json_blame;
pub mod json_guard;
mod json_summary;
mod room;
#[cfg(test)]
mod tests;
pub mod text;
mod timeline;

use std::cmp::Reverse;

use anyhow::Result;

pub use self::baseline::Comparison;
use self::{incidents::Incident, timeline::Timeline};
use crate::{
    domain::{
        records::{Backend, Death, Event, EventKind, Statement, StatementGroup, Tick},
        units::{Time, sum},
    },
    explain::{
        findings::{self, Finding, Tense},
        model::{Model, Owners, Past, PostMortem},
    },
    view::playback::Reading,
};

/// Findings are looked for at every tick at first, and less often as the ticks mount up.
const TICKS_BEFORE_STRIDING: u64 = 2000;
const LONGEST_STRIDE: u64 = 30;
const MOST_POST_MORTEMS: usize = 1000;
/// What a report for people keeps of the backends that have gone.
const MOST_DEPARTED: usize = 100;

#[derive(Default)]
pub struct Report {
    /// The model at the end. Its past begins where the report does.
    pub model: Model,
    /// The backends that exited, as last seen and with the time. Without `keep_all`, only the largest are kept.
    departed: Vec<(Backend, Time)>,
    departures: u64,
    pub statements: Vec<Statement>,
    pub events: Vec<Event>,
    /// The latest of every crash, oldest first. The model keeps only a few.
    post_mortems: Vec<PostMortem>,
    /// In order of time.
    incidents: Vec<Incident>,
    /// Each distinct cause at its worst, the incidents' too.
    pub findings: Vec<Finding>,
    timeline: Timeline,
    owners: Owners,
    /// The times after which damage made ticks unreadable.
    pub gaps: Vec<Time>,
    ticks: u64,
}

impl Report {
    /// With `keep_all`, it lists every backend and statement, and grows with the recording.
    pub fn read(reading: &Reading, keep_all: bool) -> Result<Self> {
        let mut report = Self { timeline: Timeline::new(reading.range()), ..Self::default() };
        let (model, gaps) = reading.fold(|model, tick, departed| {
            report.add(model, tick, departed, keep_all);
            Ok(())
        })?;
        for run in model.state.running.values() {
            report.statements.push(run.clone());
            report.owners.add_runs(run, 1);
            report.timeline.add_runs(&StatementGroup::of(run), model.state.at);
        }
        report.statements.sort_by_key(|statement| Reverse(statement.peak_bytes));
        // What only describes the whole recording is taken from its end.
        report.findings.retain(|finding| finding.id != "autovacuum" || !model.state.cluster.up);
        let states = findings::merge(findings::find_states(&model, Tense::Present), report.findings);
        report.incidents = Incident::all(&report.events, &report.post_mortems);
        report.findings =
            findings::conclude(states, report.incidents.iter().map(|incident| incident.finding.clone()));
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
        self.departed.extend(departed.into_iter().map(|backend| {
            let exit =
                tick.backends.iter().find_map(|update| update.exited.filter(|_| update.pid == backend.pid));
            (backend, exit.unwrap_or(tick.at))
        }));
        if keep_all {
            self.statements
                .extend(tick.statements.iter().filter(|statement| statement.ended.is_some()).cloned());
        } else if self.departed.len() > 2 * MOST_DEPARTED {
            self.departed.sort_by_key(|(backend, _)| Reverse(backend.counters.peak_private));
            self.departed.truncate(MOST_DEPARTED);
        }
        if !tick.events.is_empty() {
            self.events.extend(tick.events.iter().cloned());
            self.keep_post_mortems(&model.state.past);
        }
        self.timeline.add_tick(model, tick);
        self.owners.add_tick(model, tick);

        let is_peak = model.state.past.peak.at == tick.at;
        if is_peak
            || !tick.events.is_empty()
            || self.ticks.is_multiple_of((1 + self.ticks / TICKS_BEFORE_STRIDING).min(LONGEST_STRIDE))
        {
            self.findings = findings::merge(
                findings::find_states(model, Tense::Past),
                std::mem::take(&mut self.findings),
            );
        }
        self.ticks += 1;
    }

    /// Takes over the model's post-mortems, which gain further deaths and the time of recovery after they begin.
    fn keep_post_mortems(&mut self, past: &Past) {
        let is_renewed = |old: &PostMortem| PostMortem::of(&past.post_mortems, old.at, &old.death).is_some();
        let renewed = self.post_mortems.iter().rev().take_while(|old| is_renewed(old)).count();
        self.post_mortems.truncate(self.post_mortems.len() - renewed);
        self.post_mortems.extend(past.post_mortems.iter().cloned());
        self.post_mortems.drain(..self.post_mortems.len().saturating_sub(MOST_POST_MORTEMS));
    }

    pub fn past(&self) -> &Past {
        &self.model.state.past
    }

    /// The backends that are alive, and those that are kept with the time of their end. The highest peak first.
    fn backends(&self) -> Vec<(&Backend, Option<Time>)> {
        let alive = self.model.state.backends.values().map(|backend| (backend, None));
        let mut backends =
            Vec::from_iter(alive.chain(self.departed.iter().map(|(backend, at)| (backend, Some(*at)))));
        backends.sort_by_key(|(backend, _)| (Reverse(backend.counters.peak_private), backend.pid));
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
