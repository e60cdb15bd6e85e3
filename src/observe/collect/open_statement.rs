//! One statement that has not been recorded as ended: each process's share of it, and their sum.

use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{parallel_plan::add_worker, tracked::NOTABLE_SPARE};
use crate::{
    domain::{
        records::{
            ContextGrowth, ContextTotal, Execution, Lifetime, Pid, Plan, Profiler, Statement, Task, Work,
        },
        text::Text,
        units::{MB, Time, Total, sum, totals_by_key},
    },
    observe::{inspect::Sight, kernel::bpf},
};

const MOST_CONTEXTS: usize = 12;
const MOST_GROWN_NAMES: usize = 8;
/// A smaller statement is recorded without the code that grew it.
const WORTH_A_PROFILE: u64 = 4 * MB;

/// One process's share of a statement.
#[derive(Default)]
pub(super) struct ProcessShare {
    pub(super) pid: Pid,
    pub(super) joined: Time,
    pub(super) left: Option<Time>,
    pub(super) base: u64,
    /// The part of `base` that was not spare.
    pub(super) lasting: u64,
    /// How far above `base` page faults have taken it.
    pub(super) faulted: u64,
    /// The most that a look has found it to have in use.
    pub(super) held: u64,
    pub(super) task: Option<Task>,
    /// Its fullest reading, with `held` and `faulted` as they were then; and its latest.
    pub(super) fullest: Option<(Arc<Execution>, u64, u64)>,
    pub(super) latest: Option<Arc<Execution>>,
    /// Its size when the functions that `fullest` lists were read.
    pub(super) size_at_calls: u64,
    pub(super) dsm: u64,
    pub(super) is_vacuum: bool,
    pub(super) work_at_start: Option<Work>,
    pub(super) work: Work,
    /// Its contexts, from the walk at which they added up to the most.
    pub(super) contexts: Vec<ContextTotal>,
    /// How much it had grown by then, if they were all of its contexts.
    pub(super) grown_at_contexts: u64,
    /// Its contexts from before the statement began.
    pub(super) baseline: Option<Vec<ContextTotal>>,
}

/// Gives each node the furthest that it has got in either reading. One that spills goes on after it is full.
fn add_progress(reading: &mut Execution, other: &Execution) {
    for plan in &mut reading.plans {
        let is_same = |known: &&Plan| (&known.query, &known.cursor) == (&plan.query, &plan.cursor);
        let nodes = other.plans.iter().find(is_same).into_iter().flat_map(|known| &known.nodes);
        for theirs in nodes.filter(|node| node.allowed.is_some()) {
            if let Some(ours) =
                plan.nodes.iter_mut().find(|ours| (ours.id, &ours.node) == (theirs.id, &theirs.node))
            {
                ours.seen_rows = ours.seen_rows.max(theirs.seen_rows);
                ours.allowed = ours.allowed.or(theirs.allowed);
                ours.add_progress(theirs);
            }
        }
    }
}

impl ProcessShare {
    pub(super) fn note_figures(&mut self, figures: &bpf::statement) {
        self.base = figures.base;
        self.faulted = self.faulted.max(figures.peak.saturating_sub(figures.base));
        self.dsm = self.dsm.max(figures.dsm_peak);
        self.is_vacuum |= figures.is_vacuum != 0;
        self.work.index_passes = self.work.index_passes.max(figures.index_passes.into());
    }

    /// Its peak. Contexts count pages that were never touched, so `held` is believed only as far as there was
    /// spare memory to reuse.
    fn grown(&self) -> u64 {
        let spare = self.base.saturating_sub(self.lasting);
        if spare < NOTABLE_SPARE { self.faulted } else { self.held.clamp(self.faulted, self.faulted + spare) }
    }

    pub(super) fn note_sight(&mut self, sight: Sight, held: u64) {
        self.held = self.held.max(held);
        // A look leaves out the caches, which keep the figures that they had.
        let is_seen = |name| sight.contexts.iter().any(|context| context.name == name);
        let was_there = |name| self.baseline.iter().flatten().any(|context| context.name == name);
        let caches = self
            .contexts
            .iter()
            .filter(|known| !is_seen(known.name.clone()) && was_there(known.name.clone()));
        let contexts = ContextTotal::by_name(sight.contexts.iter().chain(caches).cloned());
        self.note_contexts(contexts, None);

        let Some(execution) = sight.execution.map(Arc::new) else { return };
        if let Some(baseline) = &mut self.baseline {
            baseline.retain(|context| execution.lifetime_of(&context.name) != Some(Lifetime::Statement));
        }
        // Where a library grows, the contexts stay as they are and only the faults go on.
        let is_fullest = self.fullest.as_ref().is_none_or(|(known, held_then, faulted_then)| {
            let has_lost_plan = execution.plans.is_empty() && !known.plans.is_empty() && held < 2 * held_then;
            !has_lost_plan
                && (held > *held_then || self.faulted > *faulted_then && held + held / 8 + MB >= *held_then)
        });
        if is_fullest {
            let (mut fullest, size) = (execution.clone(), held.max(self.faulted));
            // A function that has moved on since it grew keeps the line that it grew at.
            match &self.fullest {
                Some((known, ..))
                    if !known.inside.is_empty() && size < self.size_at_calls + self.size_at_calls / 8 =>
                {
                    Arc::make_mut(&mut fullest).inside.clone_from(&known.inside);
                }
                _ => self.size_at_calls = size,
            }
            self.fullest.iter().for_each(|(known, ..)| add_progress(Arc::make_mut(&mut fullest), known));
            self.fullest = Some((fullest, held, self.faulted));
        } else if let Some((fullest, ..)) = &mut self.fullest {
            add_progress(Arc::make_mut(fullest), &execution);
        }
        self.latest = Some(execution);
    }

    pub(super) fn note_work(&mut self, running_totals: Work) {
        let done =
            running_totals.combine(self.work_at_start.get_or_insert(running_totals), u64::saturating_sub);
        self.work = self.work.combine(&done, u64::max);
    }

    /// `private` is what the process had at the time, if the walk was whole.
    pub(super) fn note_contexts(&mut self, contexts: Vec<ContextTotal>, private: Option<u64>) {
        if contexts.is_empty() {
            return;
        }
        // Without an earlier inspection, the first walk serves as the baseline. A context that is larger than
        // the whole backend was at the start must be new, and is left out of it.
        self.baseline.get_or_insert_with(|| {
            contexts.iter().filter(|context| context.total_bytes < self.base).cloned().collect()
        });
        if ContextTotal::sum(&contexts) >= ContextTotal::sum(&self.contexts) {
            self.contexts = contexts;
        }
        self.grown_at_contexts = self.grown_at_contexts.max(private.unwrap_or(0).saturating_sub(self.base));
    }

    fn context_growth(&self) -> impl Iterator<Item = (&Text, u64)> {
        self.contexts.iter().map(|context| {
            let before = self.baseline.iter().flatten().find(|before| before.name == context.name);
            (&context.name, context.total_bytes.saturating_sub(before.map_or(0, |before| before.total_bytes)))
        })
    }
}

#[derive(Default)]
pub(super) struct OpenStatement {
    pub(super) record: Statement,
    pub(super) parts: Vec<ProcessShare>,
    pub(super) libraries: FxHashMap<Text, u64>,
    pub(super) profiler: Profiler,
    pub(super) recorded: Option<Statement>,
}

fn context_growth(parts: &[&ProcessShare]) -> ContextGrowth {
    let by_name = totals_by_key(parts.iter().flat_map(|part| part.context_growth()));
    let grown = by_name.iter().take(MOST_GROWN_NAMES).filter(|(_, bytes)| *bytes > 0);
    ContextGrowth {
        by_name: grown.map(|(name, bytes)| ((*name).clone(), *bytes)).collect(),
        total: by_name.iter().map(|(_, bytes)| *bytes).total(),
        private: parts.iter().map(|part| part.grown_at_contexts).total(),
    }
}

/// The leader's fullest reading, with its workers' added.
fn execution(parts: &[&ProcessShare], leader: Pid) -> Option<Arc<Execution>> {
    let leader_first = parts.iter().sorted_by_key(|part| part.pid != leader);
    let mut readings = leader_first.filter_map(|part| Some(&part.fullest.as_ref()?.0));
    let mut execution = readings.next()?.clone();
    readings.for_each(|worker| add_worker(Arc::make_mut(&mut execution), worker));
    Some(execution)
}

impl OpenStatement {
    pub(super) fn part_of(&self, pid: Pid) -> Option<&ProcessShare> {
        self.parts.iter().rfind(|part| part.pid == pid)
    }

    /// The parts that ran at the same time and added up to the most.
    pub(super) fn at_peak(&self) -> Vec<&ProcessShare> {
        let alongside = |part: &ProcessShare| {
            let overlaps = |other: &&ProcessShare| {
                // A leader is there from the start, however late it was first seen.
                (other.joined <= part.joined || other.pid == self.record.pid)
                    && other.left.is_none_or(|left| left >= part.joined)
            };
            self.parts.iter().filter(overlaps).collect_vec()
        };
        let groups = self.parts.iter().map(alongside);
        groups.max_by_key(|parts| parts.iter().map(|part| part.grown()).sum::<u64>()).unwrap_or_default()
    }

    pub(super) fn sum_up(&mut self) {
        self.record.libraries = totals_by_key(self.libraries.clone());
        self.record.dsm_bytes = self.parts.iter().map(|part| part.dsm).max().unwrap_or(0);

        let parts = self.at_peak();
        let grown = parts.iter().map(|part| part.grown()).sum();
        let (leader, workers): (Vec<&ProcessShare>, Vec<&ProcessShare>) =
            self.parts.iter().partition(|part| part.pid == self.record.pid);
        let work_of = |parts: &[&ProcessShare]| {
            parts.iter().fold(Work::default(), |sum, part| sum.combine(&part.work, u64::saturating_add))
        };
        let mut contexts = ContextTotal::by_name(parts.iter().flat_map(|part| part.contexts.iter().cloned()));
        ContextTotal::keep_largest(&mut contexts, MOST_CONTEXTS);
        self.record = Statement {
            peak_bytes: sum([grown, self.record.dsm_bytes]),
            workers: parts.iter().filter(|part| part.pid != self.record.pid).count() as u32,
            context_growth: Some(context_growth(&parts)),
            contexts,
            task: leader.iter().find_map(|part| part.task),
            execution: execution(&parts, self.record.pid),
            profile: if grown >= WORTH_A_PROFILE { self.profiler.profile() } else { None },
            // A leader takes its workers' work into its own totals as they finish.
            work: work_of(&leader).combine(&work_of(&workers), u64::max),
            ..self.record.clone()
        };
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_statements_peak_adds_up_only_the_processes_that_ran_together() {
        // For each process, the leader first: when it joined and left, and how much it grew.
        for (shares, peak_and_workers) in [
            (&[(0, 9, 10)][..], (10, 0)),
            (&[(0, 9, 10), (1, 8, 20), (2, 8, 30)], (60, 2)),
            // The plan started its workers twice.
            (&[(0, 9, 10), (1, 3, 20), (1, 3, 20), (5, 8, 50)], (60, 1)),
            (&[(0, 9, 10), (1, 3, 40), (1, 3, 40), (5, 8, 50)], (90, 2)),
        ] {
            let time = |seconds| Time::default() + Duration::from_secs(seconds);
            let parts = (0..).zip(shares).map(|(pid, (joined, left, grown))| ProcessShare {
                pid,
                joined: time(*joined),
                left: Some(time(*left)),
                faulted: *grown,
                ..ProcessShare::default()
            });
            let mut open = OpenStatement { parts: parts.collect(), ..OpenStatement::default() };
            open.sum_up();
            assert_eq!((open.record.peak_bytes, open.record.workers), peak_and_workers, "{shares:?}");
        }
    }

    #[test]
    fn only_what_a_context_gained_in_the_statement_is_its_growth() {
        let walk = |[cache, sort]: [u64; 2]| {
            let total = |name: &str, total_bytes| ContextTotal {
                name: name.into(),
                count: 1,
                total_bytes,
                free_bytes: None,
            };
            vec![total("cache", cache), total("sort", sort)]
        };
        // The backend had 50 bytes when the statement began.
        for (walks, expected) in [
            (&[[40, 2], [40, 30]][..], [0, 28]),
            // A context that is larger than the backend was must be new.
            (&[[40, 70]], [0, 70]),
            // The fullest walk counts, though it was not the last.
            (&[[40, 2], [45, 90], [45, 2]], [5, 88]),
        ] {
            let mut share = ProcessShare { base: 50, ..ProcessShare::default() };
            walks.iter().for_each(|sizes| share.note_contexts(walk(*sizes), None));
            assert_eq!(Vec::from_iter(share.context_growth().map(|(_, bytes)| bytes)), expected, "{walks:?}");
        }
    }
}
