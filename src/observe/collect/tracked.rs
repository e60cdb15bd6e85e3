//! One process as it is now, and how that differs from what was last recorded of it.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::schedule::LastInspection;
use crate::{
    domain::{
        records::{Backend, Birth, Contexts, Details, LastState, Ledger, Pid, Session, Update},
        text::Text,
        units::{MB, Time},
    },
    observe::{
        inspect::Inspection,
        kernel::bpf,
        postgres::{DynamicSegment, Names, Status},
        process::Fault,
    },
};

/// What a backend that has not been inspected is taken to need between statements.
const USUAL_LASTING: u64 = 4 * MB;
/// Less spare memory than this hides too little to matter.
pub const NOTABLE_SPARE: u64 = 4 * MB;
const MOST_NAMES: usize = 1 << 16;

pub struct TrackedProcess {
    pub now: Backend,
    recorded: Backend,
    touched: bool,
    /// When it started, which with the pid identifies the process. This and `seen` are nanoseconds since
    /// boot.
    pub started: u64,
    pub(super) seen: u64,
    pub(super) missed: u8,
    pub(super) cpu_ns: u64,
    /// What the hooks counted it for, when its counters were read.
    pub(super) counted: i64,
    /// The statement under which the hooks last saw its memory move.
    pub(super) statement: bpf::statement,
    pub(super) inner_pid: Pid,
    pub predates_us: bool,
    pub(super) status_entry: Option<u64>,
    pub(super) named: bool,
    pub last_inspection: Option<LastInspection>,
    /// When its contexts were last read.
    contexts_at: Option<Time>,
    /// Its last inspection between statements.
    pub at_rest: Option<(Arc<Ledger>, Arc<Contexts>)>,
    /// The private memory that it needs between statements. The rest is spare: a statement can use that
    /// without a page fault.
    pub lasting: u64,
    /// The segments that it may have had mapped since before the hooks began. Unknown until it is inspected.
    pub older_segments: Option<Vec<DynamicSegment>>,
    /// One of its statements has written temporary files.
    pub has_spilled: bool,
}

/// The names of users and databases by OID. Workers have only the OIDs, so the names are learned from
/// clients.
#[derive(Default)]
pub(super) struct Catalog {
    users: FxHashMap<u32, Text>,
    databases: FxHashMap<u32, Text>,
}

fn reconcile(known: &mut FxHashMap<u32, Text>, oid: u32, name: &mut Option<Text>) {
    match name {
        _ if oid == 0 => {}
        Some(name) if known.get(&oid) != Some(name) && known.len() < MOST_NAMES => {
            drop(known.insert(oid, name.clone()))
        }
        Some(_) => {}
        None => *name = known.get(&oid).cloned(),
    }
}

impl TrackedProcess {
    pub fn new(figures: &bpf::process, born: Time, predates_us: bool) -> Self {
        let pid = figures.pid;
        let inner_pid = Some(figures.inner_pid).filter(|inner| *inner != pid);
        Self {
            now: Backend { pid, born: Birth { at: born, inner_pid }, ..Backend::default() },
            recorded: Backend::default(),
            touched: true,
            started: figures.started,
            seen: 0,
            missed: 0,
            cpu_ns: u64::MAX,
            counted: 0,
            statement: figures.statement,
            inner_pid: figures.inner_pid,
            predates_us,
            status_entry: None,
            named: false,
            last_inspection: None,
            contexts_at: None,
            at_rest: None,
            lasting: USUAL_LASTING,
            older_segments: None,
            has_spilled: false,
        }
    }

    /// Takes in its CPU time at a tick. Returns whether it has run since the tick before.
    pub(super) fn note_cpu_time(&mut self, cpu_ns: u64) -> bool {
        let ran = std::mem::replace(&mut self.cpu_ns, cpu_ns) != cpu_ns;
        if let Some(last) = &mut self.last_inspection {
            last.ran |= ran;
        }
        ran
    }

    /// Whether its statements could take memory, or write temporary files, without a page fault.
    pub fn is_blind(&self) -> bool {
        let Backend { counters, activity, .. } = &self.now;
        let may_spill = self.has_spilled || counters.temp_files > 0;
        activity.started.is_some() && (may_spill || counters.private() >= self.lasting + NOTABLE_SPARE)
    }

    pub fn edit(&mut self) -> &mut Backend {
        self.touched = true;
        &mut self.now
    }

    /// The CPU time that it has used since it was last recorded.
    pub fn unrecorded_cpu_ms(&self) -> u64 {
        self.now.counters.cpu_ms.saturating_sub(self.recorded.counters.cpu_ms)
    }

    pub(super) fn edit_details(&mut self, change: impl FnOnce(&mut Details)) {
        let mut details = Details::clone(&self.now.details);
        change(&mut details);
        if details != *self.now.details {
            self.edit().details = Arc::new(details);
        }
    }

    pub(super) fn note_status(&mut self, status: &Status, catalog: &mut Catalog) {
        let Backend { session, activity, .. } = self.edit();
        let kind = status.kind;
        if session.kind.is_none() || kind.is_some_and(|kind| kind != "background worker" && !session.is(kind))
        {
            session.kind = kind.map(Text::from);
        }
        if session.application.as_ref() != Some(&status.application) {
            session.application = Some(status.application.clone());
        }
        session.client = session.client.take().or_else(|| status.client());
        reconcile(&mut catalog.users, status.user_oid, &mut session.user);
        reconcile(&mut catalog.databases, status.database_oid, &mut session.database);
        activity.clone_from(&status.activity);
    }

    pub(super) fn note_names(&mut self, names: Names, leader: Option<Pid>) {
        let own_pid = self.now.pid;
        let session = &mut self.edit().session;
        session.user = names.user.or(session.user.take());
        session.database = names.database.or(session.database.take());
        session.leader = leader.filter(|leader| *leader != own_pid).or(session.leader);
        session.kind = names.kind.or(session.kind.take());
        if session.leader.is_some() {
            session.kind = Some("parallel worker".into());
        }
    }

    fn note_segments(&mut self, mut segments: Vec<DynamicSegment>) {
        self.edit_details(|details| {
            details.segments = segments.iter().map(|one| (one.handle, one.bytes)).collect()
        });
        segments.retain(|segment| {
            self.older_segments.as_ref().map_or(self.predates_us, |older| older.contains(segment))
        });
        self.older_segments = Some(segments);
    }

    pub fn note_inspection(&mut self, inspection: Inspection, at: Time) {
        let fault = inspection.ledger.as_ref().err().filter(|fault| **fault != Fault::Gone);
        inspection.segments.into_iter().for_each(|segments| self.note_segments(segments));
        self.edit_details(|details| {
            details.has_jit |= inspection.has_jit;
            details.settings = inspection.settings.or(details.settings);
            details.unreadable = fault.map(|fault| fault.to_string().into());
        });
        if let Some(role) = inspection.role.filter(|role| *role != self.now.session.role) {
            self.edit().session.role = role;
        }
        if let Some(last) = &mut self.last_inspection {
            last.cost = inspection.cost;
            if matches!(fault, Some(Fault::Torn(_) | Fault::Abandoned)) {
                last.repeat();
            }
        }
        let Some(contexts) = inspection.contexts else { return };
        // Sharing what has not changed saves comparing it again, and keeping it twice.
        let contexts = self.now.contexts.clone().filter(|old| *old == contexts).unwrap_or(contexts);
        self.contexts_at = Some(at);
        self.edit().contexts = Some(contexts.clone());
        if let Ok(ledger) = inspection.ledger {
            let idle = ledger.idle && self.now.session.is(Session::CLIENT);
            let working = contexts.execution.as_ref().map(|execution| execution.working_bytes);
            if let Some(working) = working.or(ledger.idle.then_some(0)) {
                self.lasting =
                    (ledger.total - ledger.retained).saturating_sub(working.min(ledger.in_contexts));
            }
            let ledger = Arc::new(Ledger { at, idle, ..ledger });
            self.edit().ledger = Some(ledger.clone());
            if idle {
                self.at_rest = Some((ledger, contexts));
            }
        }
    }

    /// Its state as last known, with the contexts of its last inspection.
    pub fn last_state(&self) -> LastState {
        LastState {
            pid: self.now.pid,
            session: self.now.session.clone(),
            state: self.now.activity.state.clone(),
            query: self.now.activity.query.clone(),
            query_id: self.now.activity.query_id,
            counters: self.now.counters,
            oom_score_adj: self.now.details.oom_score_adj,
            contexts: self.now.context_totals(),
            contexts_from: self.contexts_at,
            ledger: self.now.ledger.clone(),
            tags: self.now.activity.tags.clone(),
            execution: self.now.current_execution().cloned(),
            profile: None,
            settings: self.now.details.settings,
        }
    }

    pub(super) fn update(&mut self) -> Option<Update> {
        let update = std::mem::take(&mut self.touched).then(|| self.now.update_since(&self.recorded))??;
        self.recorded.clone_from(&self.now);
        Some(update)
    }
}
