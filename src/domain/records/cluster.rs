//! What a recording says of the cluster as a whole and of its host. Sizes are bytes.

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{Pid, Pod, PodScope, Settings, WorkingSet, describe_cgroup, is_default};
use crate::domain::text::Text;

/// The values of `Cluster::allocator` for the allocators whose books can be read.
pub const GLIBC: &str = "glibc";
pub const JEMALLOC: &str = "jemalloc";
pub const TCMALLOC: &str = "tcmalloc";

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cluster {
    /// The postmaster's pid. While the cluster is down, it is the last one's.
    pub pid: Option<Pid>,
    pub up: bool,
    /// Why it cannot be attached to, though it may be running.
    pub unreadable: Option<Text>,
    pub version: Option<Text>,
    pub data_directory: Option<Text>,
    pub port: Option<u16>,
    pub name: Option<Text>,
    pub container: Option<Text>,
    pub pod: Option<Pod>,
    pub allocator: Option<Text>,
    pub configuration: Option<Configuration>,
    /// What cannot be measured here, each with its reason.
    pub missing: Vec<Text>,
    /// Why there are no hardware counters.
    pub no_hardware: Option<Text>,
    /// Whether the figures that only BPF's hooks give are there: peaks, mappings and TLB flushes.
    pub hooked: bool,
    pub counts_tlb_flushes: bool,
}

impl Cluster {
    /// The postmaster's pid, while it is up.
    pub fn running_pid(&self) -> Option<Pid> {
        if self.up { self.pid } else { None }
    }
}

/// The server's settings, as the postmaster has them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Configuration {
    pub defaults: Settings,
    pub shared_buffers: u64,
    pub max_connections: u32,
    pub max_parallel_workers: u32,
    pub autovacuum_max_workers: u32,
    /// `huge_pages` is `on` or `try`.
    pub wants_huge_pages: bool,
    /// Whether `shared_memory_type` is `sysv`, which cannot use huge pages.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub has_sysv_memory: Option<bool>,
    /// Whether `dynamic_shared_memory_type` is `posix`, which puts the segments in /dev/shm.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uses_dev_shm: Option<bool>,
    /// `huge_page_size`, if it picks a pool other than the default one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub huge_page_size: Option<u64>,
}

/// The main shared memory segment.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Shared {
    pub size: u64,
    /// The part that has been touched, and so takes memory or swap.
    pub allocated: u64,
    pub huge_pages: bool,
    /// The segment's size by purpose, largest first.
    pub parts: Vec<(Text, u64)>,
    pub buffers: Option<Buffers>,
}

/// A sample of the buffer descriptors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Buffers {
    pub unused: u32,
    pub dirty: u32,
    /// The buffers in use, by usage count.
    pub by_usage: [u32; 6],
}

impl Buffers {
    pub fn sampled(&self) -> u64 {
        self.by_usage.into_iter().chain([self.unused]).map(u64::from).sum()
    }

    /// The sum of `counts`, as a percentage of the buffers that were sampled.
    pub fn percent(&self, counts: &[u32]) -> u64 {
        100 * counts.iter().copied().map(u64::from).sum::<u64>() / self.sampled().max(1)
    }
}

/// What happens at a limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LimitKind {
    /// Processes are slowed down, and never killed: a cgroup's `memory.high`.
    Throttle,
    /// Allocations fail: the commit limit, under `vm.overcommit_memory = 2`.
    Commit,
    #[default]
    #[serde(other)]
    Kill,
}

/// A limit on the cluster's memory: a cgroup's, or else the host's.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limit {
    pub cgroup: Option<Text>,
    #[serde(skip_serializing_if = "is_default")]
    pub kind: LimitKind,
    /// The same cgroup's `memory.max`, where `memory.high` is nearer.
    pub kill_at: Option<u64>,
    pub bytes: u64,
    /// What cannot be reclaimed, by anyone under the limit.
    pub used: u64,
    pub cache: u64,
    pub swap_used: u64,
    /// The free swap that the cluster's pages can go to.
    pub swap_room: u64,
    /// The huge pages in a cgroup's `used`. Unless it is mounted to count them, it leaves them out.
    pub huge_pages: Option<u64>,
    /// File pages read again soon after eviction, as a running total of bytes.
    pub refaulted: Option<u64>,
    /// The percentage of the last ten seconds in which some task waited for memory.
    pub pressure: Option<f32>,
}

impl Limit {
    /// How much more can be taken before it is reached.
    pub fn headroom(&self) -> u64 {
        self.bytes.saturating_sub(self.used).saturating_add(self.swap_room)
    }

    pub fn name(&self) -> &'static str {
        self.cgroup.as_ref().map_or("host", |cgroup| PodScope::of(cgroup).map_or("cgroup", PodScope::name))
    }

    /// "the host's memory", or "memory.high of cgroup /db".
    pub fn describe(&self) -> String {
        match (&self.cgroup, self.kind) {
            (_, LimitKind::Commit) => "the host's commit limit".to_owned(),
            (Some(name), LimitKind::Throttle) => format!("memory.high of cgroup {name}"),
            (Some(name), _) => describe_cgroup(name),
            (None, _) => "the host's memory".to_owned(),
        }
    }

    /// Whether huge pages count against it.
    pub fn counts_huge_pages(&self) -> bool {
        self.cgroup.is_none() || self.huge_pages.is_some()
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Host {
    /// The nearest limit on memory that is touched.
    pub limit: Limit,
    pub total: u64,
    pub available: u64,
    pub swap_total: u64,
    /// This and the next are running totals since boot.
    pub swapped_in: u64,
    pub swapped_out: u64,
    pub committed: u64,
    pub commit_limit: u64,
    /// `vm.overcommit_memory` is 2.
    #[serde(skip_serializing_if = "is_default")]
    pub strict_commit: bool,
    pub page_size: u64,
    pub huge_page_size: Option<u64>,
    /// Explicit huge pages. The reserved ones are promised, and still count as free.
    pub huge_total: u64,
    pub huge_free: u64,
    pub huge_reserved: u64,
    pub transparent_anon: u64,
    pub transparent_shmem: u64,
    /// The cluster's own /dev/shm.
    pub dev_shm_size: Option<u64>,
    pub dev_shm_free: Option<u64>,
    /// That of the cluster's container, if it is in a pod.
    pub working_set: Option<WorkingSet>,
}

impl Host {
    /// The limit with the least room left. The commit limit counts what is mapped, touched or not.
    pub fn nearest_limit(&self) -> Limit {
        let commit = Limit {
            kind: LimitKind::Commit,
            bytes: self.commit_limit,
            used: self.committed,
            ..Limit::default()
        };
        if self.strict_commit && commit.headroom() < self.limit.headroom() {
            commit
        } else {
            self.limit.clone()
        }
    }

    /// The limit at which the kernel kills. `memory.high` only throttles, so that is the next one beyond it.
    pub fn killing_limit(&self) -> Limit {
        match (self.limit.kind, self.limit.kill_at) {
            (LimitKind::Throttle, Some(bytes)) => {
                Limit { kind: LimitKind::Kill, bytes, ..self.limit.clone() }
            }
            (LimitKind::Throttle, None) => Limit {
                bytes: self.total,
                used: self.total.saturating_sub(self.available),
                swap_room: self.limit.swap_room,
                ..Limit::default()
            },
            _ => self.limit.clone(),
        }
    }

    /// The page tables that it takes to map `bytes`, at 8 bytes for each page.
    pub fn page_tables_for(&self, bytes: u64) -> u64 {
        bytes / (self.page_size / 8).max(1)
    }
}
