//! What a recording says of who took memory: statements, stacks and allocator calls.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{ContextTotal, Execution, Pid, Profile, QueryId, Session, Settings, Tags, Task};
use crate::domain::{
    text::Text,
    units::{Time, Total},
};

/// A statement that grew memory, with its parallel workers; or an autovacuum run.
/// It is recorded again whenever it changes, until it has ended.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Statement {
    pub pid: Pid,
    pub started: Time,
    pub ended: Option<Time>,
    pub session: Session,
    pub query: Option<Text>,
    #[serde(rename = "queryid", alias = "query_id")]
    pub query_id: Option<QueryId>,
    #[serde(default, skip_serializing_if = "Tags::is_empty")]
    pub tags: Tags,
    /// Private memory above where it started, plus dynamic shared memory.
    pub peak_bytes: u64,
    pub left_bytes: Option<u64>,
    pub dsm_bytes: u64,
    pub workers: u32,
    /// How its contexts grew. Its holder is derived from this.
    pub context_growth: Option<ContextGrowth>,
    /// Releases up to 0.2.0 recorded this conclusion, and not the growth that it was drawn from.
    #[serde(rename = "holder")]
    pub recorded_holder: Option<Holder>,
    /// The largest contexts at the statement's peak.
    pub contexts: Vec<ContextTotal>,
    /// Growth by the shared library whose code caused it.
    pub libraries: Vec<(Text, u64)>,
    /// The command whose progress it reported as it grew.
    pub task: Option<Task>,
    /// What it was running at its fullest reading, with its workers' memory added to the plan.
    pub execution: Option<Arc<Execution>>,
    pub profile: Option<Profile>,
    pub settings: Option<Settings>,
    pub work: Work,
}

/// How much more a statement's contexts had, at the fullest walk, than before it began.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ContextGrowth {
    /// The names that grew the most, largest first.
    pub by_name: Vec<(Text, u64)>,
    /// The growth of all contexts together.
    pub total: u64,
    /// How much its private memory had grown by the last walk that reached every context.
    pub private: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Work {
    pub temp_bytes: u64,
    pub buffers_read: u64,
    pub buffers_dirtied: u64,
    pub wal_bytes: u64,
    pub full_page_images: u64,
    pub index_passes: u64,
}

impl Work {
    pub fn combine(&self, other: &Self, with: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            temp_bytes: with(self.temp_bytes, other.temp_bytes),
            buffers_read: with(self.buffers_read, other.buffers_read),
            buffers_dirtied: with(self.buffers_dirtied, other.buffers_dirtied),
            wal_bytes: with(self.wal_bytes, other.wal_bytes),
            full_page_images: with(self.full_page_images, other.full_page_images),
            index_passes: with(self.index_passes, other.index_passes),
        }
    }
}

/// Where most of a statement's growth went.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub kind: HolderKind,
    pub name: Text,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HolderKind {
    Context,
    Library,
    DynamicSharedMemory,
    /// Memory outside contexts that the stacks tie to no library.
    #[serde(other)]
    Other,
}

/// How the names start of the functions that only hand out or copy memory, or pass a call on.
const PLUMBING: [&str; 12] = [
    "AllocSet",
    "MemoryContext",
    "Generation",
    "Bump",
    "Slab",
    "palloc",
    "repalloc",
    "FunctionCall",
    "DirectFunctionCall",
    "ExecInterp",
    "mem",
    "__",
];

/// Whether a function says nothing of why memory was taken.
pub fn is_plumbing(function: &str) -> bool {
    PLUMBING.iter().any(|start| function.starts_with(start))
}

/// The one frame of the stack that stands for all those that are not listed.
pub const OTHER_STACKS: &str = "[other stacks]";

/// The growth that is attributed to one stack.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Growth {
    pub pid: Pid,
    /// Outermost first.
    pub frames: Vec<Text>,
    pub bytes: u64,
}

impl Growth {
    /// The `most` heaviest of `stacks`, heaviest first, and then one that stands for the rest.
    pub fn heaviest(mut stacks: Vec<Self>, most: usize) -> Vec<Self> {
        let is_rest = |stack: &Self| matches!(&stack.frames[..], [only] if &**only == OTHER_STACKS);
        stacks.sort_by_key(|stack| (is_rest(stack), Reverse(stack.bytes)));
        if stacks.len() > most {
            let kept = most.min(stacks.partition_point(|stack| !is_rest(stack)));
            let bytes = stacks.drain(kept..).map(|stack| stack.bytes).total();
            stacks.push(Self { pid: 0, frames: vec![OTHER_STACKS.into()], bytes });
        }
        stacks
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// malloc, calloc, realloc, free and the aligned forms
    Malloc,
    /// The palloc family, repalloc, pfree, and context reset and delete
    Palloc,
    /// What is taken and kept, through malloc or palloc, by line. It costs the least
    Leaks,
}

/// One window of call tracing, from its start until now.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    pub level: Level,
    pub pids: Vec<Pid>,
    pub started: Time,
    pub covered_seconds: f64,
    /// Why the window closed.
    pub ended: Option<Text>,
    pub calls: BTreeMap<Text, u64>,
    pub bytes: u64,
    /// Allocations by size: each entry is a power of two, and the calls for at most that much.
    pub sizes: Vec<(u64, u64)>,
    pub contexts: Vec<TracedContext>,
    pub stacks: Vec<TracedStack>,
    pub notes: Vec<Text>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TracedContext {
    pub name: Text,
    pub calls: u64,
    pub bytes: u64,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TracedStack {
    /// Outermost first.
    pub frames: Vec<Text>,
    /// Where each frame makes its call: `file.c:42`; without debug information, `+0x1a`; or blank.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub places: Vec<Text>,
    /// The function that asked for the memory, with its place.
    pub line: Option<Text>,
    pub calls: u64,
    pub bytes: u64,
    /// Allocated within the window and not freed. Unknown at the palloc level.
    pub outstanding_bytes: Option<u64>,
    /// In a leak hunt, the context that has most of that, and whether it will be freed soon.
    pub context: Option<Text>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ends_with_transaction: bool,
    pub oldest_seconds: Option<f64>,
}

impl TracedStack {
    pub fn lasting_bytes(&self) -> u64 {
        self.outstanding_bytes.filter(|_| !self.ends_with_transaction).unwrap_or(0)
    }
}
