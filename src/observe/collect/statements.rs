//! Follows each statement that grows memory, with its parallel workers, until it ends.

use std::cmp::Reverse;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{
    open_statement::{OpenStatement, ProcessShare},
    tracked::{NOTABLE_SPARE, TrackedProcess},
    watch::Followed,
};
use crate::{
    domain::{
        records::{
            Activity, ContextTotal, Execution, LastState, Pid, Settings, Statement, StatementGroup,
            StatementGroups, Work,
        },
        units::{MB, Time},
    },
    observe::{inspect::Sight, kernel::bpf, postgres::Status, stacks::Stack},
};

/// Of the statements that began and ended within a tick, only this many are recorded one by one.
const MOST_PER_TICK: usize = 100;
/// An inspection between statements is a baseline unless the backend has since grown by this much.
const BASELINE_TOLERANCE: u64 = 4 * MB;
/// A plan can start its workers anew any number of times.
const MOST_PARTS: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct StatementKey {
    leader: Pid,
    /// The statement's start in PostgreSQL's clock, which its workers share.
    id: u64,
}

#[derive(Default)]
pub struct Statements {
    open: FxHashMap<StatementKey, OpenStatement>,
    /// The statement that each process is a part of.
    joined: FxHashMap<Pid, StatementKey>,
}

impl Statements {
    fn part(&mut self, pid: Pid, id: u64) -> Option<&mut ProcessShare> {
        let key = self.joined.get(&pid).filter(|key| key.id == id)?;
        self.open.get_mut(key)?.parts.iter_mut().rfind(|part| part.pid == pid)
    }

    /// The id of the statement that the process is a part of.
    pub fn current(&self, pid: Pid) -> Option<u64> {
        self.joined.get(&pid).map(|key| key.id)
    }

    fn join(
        &mut self,
        process: &TrackedProcess,
        id: u64,
        activity: &Activity,
        base: u64,
        at: Time,
    ) -> Option<&mut ProcessShare> {
        let (pid, session) = (process.now.pid, &process.now.session);
        if self.current(pid) != Some(id) {
            // What this statement starts from is what the one before left.
            self.leave(pid, Some(base), activity.started.unwrap_or(at));
            let key = StatementKey { leader: session.leader.unwrap_or(pid), id };
            let started = activity.started?;
            let open = self.open.entry(key).or_insert_with(|| OpenStatement {
                record: Statement {
                    pid: key.leader,
                    started,
                    session: session.clone(),
                    ..Statement::default()
                },
                ..OpenStatement::default()
            });
            if key.leader == pid || open.record.query.is_none() {
                (open.record.query, open.record.query_id) = (activity.query.clone(), activity.query_id);
                open.record.tags.clone_from(&activity.tags);
            }
            if open.parts.len() >= MOST_PARTS {
                let at_peak = Vec::from_iter(open.at_peak().iter().map(|part| (part.pid, part.joined)));
                open.parts.retain(|part| {
                    part.left.is_none()
                        || part.pid == key.leader
                        || at_peak.contains(&(part.pid, part.joined))
                });
            }
            let at_rest =
                process.at_rest.as_ref().filter(|(ledger, _)| ledger.total + BASELINE_TOLERANCE > base);
            let baseline = at_rest.map(|(_, contexts)| contexts.by_name());
            let lasting = process.lasting;
            open.parts.push(ProcessShare {
                pid,
                joined: at,
                base,
                lasting,
                baseline,
                ..ProcessShare::default()
            });
            self.joined.insert(pid, key);
        }
        self.part(pid, id)
    }

    fn record_of(&mut self, pid: Pid) -> Option<&mut OpenStatement> {
        self.open.get_mut(self.joined.get(&pid)?)
    }

    pub fn note_settings(&mut self, pid: Pid, settings: Option<Settings>) {
        if let Some(open) = self.record_of(pid) {
            open.record.settings = open.record.settings.or(settings);
        }
    }

    pub fn note_growth(
        &mut self,
        process: &TrackedProcess,
        capture: &bpf::capture,
        status: &Status,
        contexts: Vec<ContextTotal>,
        at: Time,
    ) {
        let figures = &capture.process.statement;
        if let Some(part) = self.join(process, figures.id, &status.activity, figures.base, at) {
            // A look may have seen the statement before its first fault did.
            let at_fault = capture.usage_at_start.work();
            part.work_at_start =
                Some(part.work_at_start.map_or(at_fault, |at_look| at_look.combine(&at_fault, u64::min)));
            part.task = status.task.or(part.task);
            part.note_contexts(contexts, capture.private_if_walked());
        }
        self.note_progress(capture.header.pid, figures, Some(capture.usage.work()));
    }

    pub fn note_progress(&mut self, pid: Pid, figures: &bpf::statement, work: Option<Work>) {
        if let Some(part) = self.part(pid, figures.id) {
            part.note_figures(figures);
            work.into_iter().for_each(|work| part.note_work(work));
        }
    }

    /// Applies the running totals that a tick has read from the backend's memory.
    pub fn note_work(&mut self, pid: Pid, id: u64, running_totals: Option<Work>, index_passes: u64) {
        if let Some(part) = self.part(pid, id) {
            running_totals.into_iter().for_each(|work| part.note_work(work));
            part.work.index_passes =
                part.work.index_passes.max(if part.is_vacuum { index_passes } else { 0 });
        }
    }

    pub fn note_contexts(&mut self, pid: Pid, id: u64, contexts: Vec<ContextTotal>, private: Option<u64>) {
        if let Some(part) = self.part(pid, id) {
            part.note_contexts(contexts, private);
        }
    }

    /// Applies the contexts of an inspection that was made while the statement ran.
    pub fn note_inspection(&mut self, process: &TrackedProcess, id: u64) {
        let backend = &process.now;
        let ledger = if backend.details.unreadable.is_none() { backend.ledger.as_ref() } else { None };
        self.note_contexts(backend.pid, id, backend.context_totals(), ledger.map(|ledger| ledger.total));
    }

    /// Applies a look at a running statement. `work` is the backend's running totals.
    pub fn note_sight(
        &mut self,
        process: &TrackedProcess,
        followed: &Followed,
        sight: Sight,
        work: Work,
        at: Time,
    ) {
        let (pid, id, base) = (process.now.pid, sight.status.statement_id, process.now.counters.private());
        let held = sight.working_bytes + sight.lasting_bytes.saturating_sub(followed.lasting_bytes_before);
        let has_reused = held.min(base.saturating_sub(process.lasting)) >= NOTABLE_SPARE;
        let has_spilled = work.temp_bytes >= followed.temp_bytes_before.saturating_add(MB);
        let key = StatementKey { leader: process.now.session.leader.unwrap_or(pid), id };
        let parts = self.open.get(&key).map_or(&[][..], |open| &open.parts);
        // The hooks may have seen the end of this statement already, or the next one.
        let is_news = parts.iter().all(|part| part.pid != pid)
            && process.now.activity.started == Some(followed.started);
        if is_news && (has_reused || has_spilled || !parts.is_empty()) {
            self.join(process, id, &sight.status.activity, base, at);
        }
        let Some(open) = self.open.get_mut(&key) else { return };
        open.record.settings = open.record.settings.or(sight.settings);
        if let Some(part) = open.parts.iter_mut().rfind(|part| part.pid == pid) {
            part.work_at_start.get_or_insert(Work { temp_bytes: followed.temp_bytes_before, ..work });
            part.note_work(work);
            part.note_sight(sight, held);
        }
    }

    /// Applies a backend's running total of temporary bytes, from just after the statement or during it.
    pub fn note_temp_bytes(&mut self, pid: Pid, id: u64, temp_bytes: u64) {
        if let Some(part) = self.part(pid, id)
            && let Some(at_start) = part.work_at_start
        {
            part.note_work(Work { temp_bytes, ..at_start });
        }
    }

    pub fn note_stack(&mut self, pid: Pid, id: u64, stack: &Stack, bytes: u64) {
        if self.current(pid) == Some(id)
            && let Some(open) = self.record_of(pid)
        {
            stack.library.iter().for_each(|name| *open.libraries.entry(name.clone()).or_default() += bytes);
            open.profiler.add(&stack.functions, &stack.libraries, bytes);
        }
    }

    /// Adds what is known of the statement that the process is a part of.
    pub fn add_evidence(&self, mut state: LastState, id: u64) -> LastState {
        if let Some(open) = self.joined_by(state.pid, id) {
            if let Some(part) = open.part_of(state.pid) {
                state.execution = part.latest.clone().or(state.execution);
                if !state.has_all_contexts() {
                    state.add_contexts(part.contexts.clone(), part.joined);
                }
            }
            state.profile = open.profiler.profile();
        }
        state
    }

    fn joined_by(&self, pid: Pid, id: u64) -> Option<&OpenStatement> {
        self.open.get(self.joined.get(&pid).filter(|key| key.id == id)?)
    }

    /// The last reading of a process's plans, if that was during the statement `id`.
    pub fn latest_execution(&self, pid: Pid, id: u64) -> Option<&Execution> {
        self.joined_by(pid, id)?.part_of(pid)?.latest.as_deref()
    }

    /// The process is done with its statement. `private` is what it has then, unless it has exited.
    pub fn leave(&mut self, pid: Pid, private: Option<u64>, at: Time) {
        let Some(open) = self.joined.remove(&pid).and_then(|key| self.open.get_mut(&key)) else { return };
        if let Some(part) = open.parts.iter_mut().rfind(|part| part.pid == pid) {
            part.left = Some(at.max(part.joined));
            if pid == open.record.pid {
                open.record.left_bytes = private.map(|private| private.saturating_sub(part.base));
            }
        }
    }

    pub fn waiting(&self) -> usize {
        self.open.len()
    }

    /// The statements that have changed, and the sums of those that there is no room for.
    /// `leader` gives a process if it is still there.
    pub fn take_records<'a>(
        &mut self,
        leader: impl Fn(Pid) -> Option<&'a TrackedProcess>,
    ) -> (Vec<Statement>, Vec<StatementGroup>) {
        let mut records = Vec::new();
        self.open.retain(|_, open| {
            open.sum_up();
            let record = &mut open.record;
            let leader = leader(record.pid).map(|leader| &leader.now);
            if record.session.leader.is_some()
                && let Some(leader) = leader
            {
                record.session = leader.session.clone();
            }
            let runs_on = leader.is_some_and(|leader| {
                leader.activity.is_active() && leader.activity.started == Some(record.started)
            });
            let all_left = open.parts.iter().map(|part| part.left).collect::<Option<Vec<Time>>>();
            record.ended = if runs_on { None } else { all_left.and_then(|times| times.into_iter().max()) };
            if open.recorded.as_ref() != Some(record) {
                // A running statement is always listed. Once it has been, its end has to be listed too.
                records.push((open.recorded.is_some() || record.ended.is_none(), record.clone()));
                open.recorded = Some(record.clone());
            }
            record.ended.is_none()
        });
        records.sort_by_key(|(known, record)| (Reverse(*known), Reverse(record.peak_bytes), record.pid));
        let keep = MOST_PER_TICK + records.iter().filter(|(known, _)| *known).count();
        let mut rest = StatementGroups::default();
        records.iter().skip(keep).for_each(|(_, record)| rest.add(record));
        let listed = records.into_iter().take(keep).map(|(_, record)| record);
        // A backend's next statement replaces its last, so those that have ended come first.
        (listed.sorted_by_key(|record| (record.ended.is_none(), record.started)).collect(), rest.by_peak())
    }
}
