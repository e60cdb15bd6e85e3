//! What a recording says of one process, and of how it changed.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{ContextTotal, Contexts, Execution, QueryId, is_default};
use crate::domain::{
    text::Text,
    units::{Gain, Time, sum},
};

pub type Pid = u32;

/// Declares `Counters`, and `CounterChanges` with the same fields, each optional.
macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// The kernel's figures for one process. Sizes are bytes, and counts run from its start.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        pub struct Counters {
            $($(#[$doc])* #[serde(skip_serializing_if = "is_default")] pub $name: u64,)*
        }

        #[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
        pub struct CounterChanges {
            $(#[serde(skip_serializing_if = "Option::is_none")] $name: Option<u64>,)*
        }

        impl Counters {
            fn changes_since(&self, old: &Self) -> CounterChanges {
                CounterChanges { $($name: (self.$name != old.$name).then_some(self.$name),)* }
            }

            pub fn add(&mut self, other: &Self) {
                $(self.$name.gain(other.$name);)*
            }

            fn apply(&mut self, changes: &CounterChanges) {
                $(self.$name = changes.$name.unwrap_or(self.$name);)*
            }
        }
    };
}

counters! {
    anon,
    file,
    shmem,
    swap,
    hugetlb,
    page_tables,
    virtual_size,
    /// Since the process started or tracing did, whichever is later; like the four mapping counts.
    peak_private,
    map_calls,
    unmap_calls,
    mapped,
    unmapped,
    cpu_ms,
    minor_faults,
    major_faults,
    tlb_flushes,
    /// Bytes that read calls returned, from the page cache or from storage.
    read,
    storage_read,
    storage_written,
    temp_files,
}

impl Counters {
    pub fn private(&self) -> u64 {
        sum([self.anon, self.swap])
    }

    pub fn rss(&self) -> u64 {
        sum([self.anon, self.file, self.shmem])
    }

    pub fn faults(&self) -> u64 {
        sum([self.minor_faults, self.major_faults])
    }

    /// What the OOM killer holds against the process, before its `oom_score_adj`.
    pub fn oom_weight(&self) -> u64 {
        sum([self.rss(), self.swap, self.page_tables])
    }
}

/// Who a process is.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Session {
    /// As `backend_type` in pg_stat_activity.
    pub kind: Option<Text>,
    pub user: Option<Text>,
    /// The role that it has taken with SET ROLE.
    pub role: Option<Text>,
    pub database: Option<Text>,
    pub application: Option<Text>,
    pub client: Option<Text>,
    /// Set for a parallel worker.
    pub leader: Option<Pid>,
}

impl Session {
    pub const POSTMASTER: &str = "postmaster";
    pub const CLIENT: &str = "client backend";
    pub const AUTOVACUUM: &str = "autovacuum worker";

    pub fn current_role(&self) -> Option<&Text> {
        self.role.as_ref().or(self.user.as_ref())
    }

    /// Who runs a statement with these tags: "role acme, application billing, route=/orders".
    pub fn describe(&self, tags: &Tags) -> String {
        let names = [("role", self.current_role()), ("application", self.application.as_ref())];
        let names = names
            .into_iter()
            .filter_map(|(label, name)| Some(format!("{label} {}", name.filter(|name| !name.is_empty())?)));
        itertools::join(names.chain(tags.iter().map(|(key, value)| format!("{key}={value}"))), ", ")
    }

    /// The same with its database, unless nothing is known of it.
    pub fn describe_with_database(&self, tags: &Tags) -> Option<String> {
        let database = self.database.as_ref().map(|name| format!("database {name}"));
        let names = [self.describe(tags)].into_iter().chain(database).filter(|names| !names.is_empty());
        Some(itertools::join(names, ", ")).filter(|names| !names.is_empty())
    }

    pub fn is(&self, kind: &str) -> bool {
        self.kind.as_deref() == Some(kind)
    }
}

/// The values of the keys that `--tag` named, from a statement's comments.
pub type Tags = BTreeMap<Text, Text>;

/// What a process is doing, or last did.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    pub state: Option<Text>,
    pub query: Option<Text>,
    #[serde(rename = "queryid", alias = "query_id")]
    pub query_id: Option<QueryId>,
    #[serde(default, skip_serializing_if = "Tags::is_empty")]
    pub tags: Tags,
    /// When the statement began.
    pub started: Option<Time>,
}

impl Activity {
    pub fn is_active(&self) -> bool {
        self.state.as_deref() == Some("active")
    }

    /// The start of the statement that is running.
    pub fn running_since(&self) -> Option<Time> {
        if self.is_active() { self.started } else { None }
    }
}

/// A process's own settings, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub work_mem: u64,
    pub hash_mem_multiplier: f64,
    pub maintenance_work_mem: u64,
    /// A setting of -1 is replaced by `maintenance_work_mem`.
    pub autovacuum_work_mem: u64,
    pub temp_buffers: u64,
    pub logical_decoding_work_mem: u64,
}

impl Settings {
    pub fn hash_mem(&self) -> u64 {
        (self.work_mem as f64 * self.hash_mem_multiplier) as u64
    }
}

/// One reading of a process's private memory, in parts that add up to `total`.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    pub at: Time,
    pub total: u64,
    pub inherited: u64,
    pub in_contexts: u64,
    pub retained: u64,
    pub other: u64,
    /// The process is a client's backend, and was between statements.
    #[serde(default, skip_serializing_if = "is_default")]
    pub idle: bool,
    /// The allocator's own books. Without them, `retained` is an estimate that includes `other`.
    pub heap: Option<Heap>,
}

impl Ledger {
    /// Without the allocator's books, nothing is known to be free.
    pub fn is_estimate(&self) -> bool {
        self.heap.is_none()
    }

    /// All of its own memory that is not known to be free.
    pub fn live(&self) -> u64 {
        sum([self.in_contexts, self.other, if self.is_estimate() { self.retained } else { 0 }])
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Heap {
    pub arenas: u32,
    /// Taken from the system and not given back, as the allocator itself reports it.
    pub held: u64,
    pub free: u64,
    /// The part of `retained` that is in swap.
    pub swapped: u64,
    /// What `malloc_trim(0)`, or another allocator's call to release its free pages, would give back.
    pub reclaimable: u64,
    /// Free bytes by size of chunk: below each of `Heap::CLASSES`, and above the last.
    pub free_by_size: [u64; 5],
    /// The context with the highest block, if that lies above the largest free chunk. Only glibc has this.
    pub pinned_by: Option<Text>,
}

impl Heap {
    pub const CLASSES: [u64; 4] = [1 << 10, 8 << 10, 128 << 10, 8 << 20];
}

/// Hardware events since `since`, scaled for multiplexing. One that the CPU lacks is unknown.
#[skip_serializing_none]
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hardware {
    pub since: Time,
    pub until: Time,
    pub dtlb_misses: Option<u64>,
    pub cache_misses: Option<u64>,
    pub instructions: Option<u64>,
}

/// The facts about a process that rarely change.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Details {
    #[serde(skip_serializing_if = "is_default")]
    pub oom_score_adj: i32,
    /// The dynamic shared memory that it maps: each segment's handle and size.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub segments: Vec<(u32, u64)>,
    /// It has loaded the JIT compiler.
    #[serde(skip_serializing_if = "is_default")]
    pub has_jit: bool,
    pub settings: Option<Settings>,
    /// Why the last inspection failed. The ledger and contexts are then those from before.
    pub unreadable: Option<Text>,
}

#[skip_serializing_none]
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Birth {
    pub at: Time,
    /// The process's pid inside its container, if that differs from the host's.
    pub inner_pid: Option<Pid>,
}

/// One process of the cluster.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Backend {
    pub pid: Pid,
    pub born: Birth,
    pub session: Session,
    pub activity: Activity,
    pub counters: Counters,
    #[serde(rename = "traits")]
    pub details: Arc<Details>,
    pub ledger: Option<Arc<Ledger>>,
    pub contexts: Option<Arc<Contexts>>,
    pub hardware: Option<Hardware>,
}

/// The parts of a backend that changed in one tick.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Update {
    pub pid: Pid,
    /// Set on the first update of a process: whatever had this pid before is gone.
    pub born: Option<Birth>,
    /// Boxed, like each large part that seldom changes, because reading a recording copies every update.
    pub session: Option<Box<Session>>,
    pub activity: Option<Activity>,
    pub counters: Option<Box<CounterChanges>>,
    #[serde(rename = "traits")]
    pub details: Option<Arc<Details>>,
    pub ledger: Option<Arc<Ledger>>,
    pub contexts: Option<Arc<Contexts>>,
    pub hardware: Option<Box<Hardware>>,
    pub exited: Option<Time>,
}

fn changed<T: Clone + PartialEq>(new: &T, old: &T) -> Option<T> {
    (new != old).then(|| new.clone())
}

/// Returns `new` if it differs from `old`. Equal pointers spare the comparison.
fn replaced<T: PartialEq>(new: Option<&Arc<T>>, old: Option<&Arc<T>>) -> Option<Arc<T>> {
    new.filter(|new| !old.is_some_and(|old| Arc::ptr_eq(new, old) || *new == old)).cloned()
}

fn assign<T: Clone>(place: &mut T, change: Option<&T>) {
    if let Some(value) = change {
        place.clone_from(value);
    }
}

impl Backend {
    /// The update that turns `old` into this; for a new process, `old` is the default.
    pub fn update_since(&self, old: &Self) -> Option<Update> {
        let update = Update {
            pid: self.pid,
            born: changed(&self.born, &old.born),
            session: changed(&self.session, &old.session).map(Box::new),
            activity: changed(&self.activity, &old.activity),
            counters: (self.counters != old.counters)
                .then(|| Box::new(self.counters.changes_since(&old.counters))),
            details: replaced(Some(&self.details), Some(&old.details)),
            ledger: replaced(self.ledger.as_ref(), old.ledger.as_ref()),
            contexts: replaced(self.contexts.as_ref(), old.contexts.as_ref()),
            hardware: changed(&self.hardware, &old.hardware).flatten().map(Box::new),
            exited: None,
        };
        (update != Update { pid: self.pid, ..Update::default() }).then_some(update)
    }

    pub fn apply(&mut self, update: &Update) {
        self.pid = update.pid;
        assign(&mut self.born, update.born.as_ref());
        assign(&mut self.session, update.session.as_deref());
        assign(&mut self.activity, update.activity.as_ref());
        assign(&mut self.details, update.details.as_ref());
        if let Some(changes) = &update.counters {
            self.counters.apply(changes);
        }
        self.ledger = update.ledger.clone().or(self.ledger.take());
        self.contexts = update.contexts.clone().or(self.contexts.take());
        self.hardware = update.hardware.as_deref().copied().or(self.hardware);
    }

    /// What it was running when its contexts were read.
    pub fn execution(&self) -> Option<&Arc<Execution>> {
        self.contexts.as_ref()?.execution.as_ref()
    }

    /// The same, unless that was a statement which has since ended.
    pub fn current_execution(&self) -> Option<&Arc<Execution>> {
        self.execution().filter(|execution| execution.statement == self.activity.running_since())
    }

    pub fn context_totals(&self) -> Vec<ContextTotal> {
        self.contexts.as_ref().map_or_else(Vec::new, |contexts| contexts.by_name())
    }
}
