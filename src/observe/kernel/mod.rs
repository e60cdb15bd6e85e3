//! What the kernel knows: BPF hooks, hardware counters, the host, cgroups and the kernel's log.

mod cgroup;
mod clock;
mod events;
pub mod features;
mod hardware;
mod host;
mod kernel_log;
mod oom_log;
mod polling;
pub mod privileges;
mod router;
mod tracer;
pub mod uprobes;

use std::{io, os::fd::OwnedFd};

use anyhow::Result;
use tokio::io::unix::AsyncFd;

pub use self::{
    cgroup::Cgroups,
    clock::{Clock, cpu_time},
    events::{KernelEvent, bpf},
    hardware::{CounterSet, HardwareCounters},
    host::{read_host, read_kubelets_view},
    kernel_log::KernelLog,
    oom_log::{LoggedKill, OomLog},
    polling::Polling,
    tracer::{MappingHook, Tracer},
};
use crate::{domain::records::Pid, observe::process::Handle};

pub struct Sample {
    pub processes: Vec<bpf::process>,
    /// If set, a process that is not listed has gone. Otherwise it has not changed.
    pub complete: bool,
}

/// A source of figures for the processes of one cluster.
pub trait Sampler {
    fn follow(&mut self, postmaster: Pid) -> Result<()>;

    /// `main_segment` is the file of the shared memory, which the hooks keep track of from then on.
    fn sample(&mut self, all: bool, main_segment: Option<Handle>) -> Result<Sample>;

    /// Tells the hooks where the cluster keeps things.
    fn configure(&mut self, _cluster: bpf::cluster) {}

    /// What the hooks saw since the last call.
    fn events(&mut self) -> Vec<KernelEvent> {
        Vec::new()
    }

    /// Becomes readable when events should not wait.
    fn urgent_events(&self) -> io::Result<Option<AsyncFd<OwnedFd>>> {
        Ok(None)
    }

    /// What the dynamic shared memory that was mapped since the hooks began had at the last sample.
    fn dynamic_shared(&self) -> Option<u64> {
        None
    }

    /// Whether that figure covers the segment with this inode number, if it is still there.
    fn knows_segment(&self, _inode: u64) -> bool {
        false
    }

    /// The most that there has been since the last call, of dynamic shared memory and of each process's `counted`.
    fn take_most_held(&mut self) -> i64 {
        0
    }

    /// Asks for an urgent event once the cluster has grown by `growth`, and as each process nears `session_limit`.
    fn wake_after(&mut self, _growth: u64, _session_limit: Option<u64>) {}

    /// How many events did not fit the ring buffer, since the start.
    fn lost_events(&self) -> u64 {
        0
    }
}
