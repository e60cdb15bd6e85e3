//! The host's memory, and the limit that is nearest to the cluster.

use std::{fs, path::Path};

use super::Cgroups;
use crate::{
    domain::{
        records::{Host, Limit, Pid},
        units::KB,
    },
    observe::process::{Handle, PAGE_SIZE},
};

/// A file of lines that each hold a name and a number, such as /proc/meminfo or memory.stat.
pub(super) struct Figures(String);

impl Figures {
    pub fn read(path: impl AsRef<Path>) -> Self {
        Self(fs::read_to_string(path).unwrap_or_default())
    }

    pub fn get(&self, name: &str) -> Option<u64> {
        let rest = self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix([':', ' ']))?;
        rest.split_whitespace().next()?.parse().ok()
    }

    /// The number in a file that holds nothing else. `max` gives `None`.
    pub fn alone(&self) -> Option<u64> {
        self.0.trim().parse().ok()
    }

    /// The share of time stalled, from a pressure file, whose first line starts `some avg10=`.
    pub fn pressure(&self) -> Option<f32> {
        self.0.split(['=', ' ']).nth(2)?.parse().ok()
    }
}

pub fn read_host(cgroups: &Cgroups, postmaster: Option<Pid>) -> Host {
    let (meminfo, vmstat) = (Figures::read("/proc/meminfo"), Figures::read("/proc/vmstat"));
    let bytes = |name| meminfo.get(name).unwrap_or(0) * KB;
    let pages = |name| vmstat.get(name).map(|count| count * *PAGE_SIZE);
    let huge_page_size = meminfo.get("Hugepagesize").map(|size| size * KB);
    let huge = |name| meminfo.get(name).zip(huge_page_size).map_or(0, |(count, size)| count * size);
    let (total, available) = (bytes("MemTotal"), bytes("MemAvailable"));
    let whole_host = Limit {
        bytes: total,
        used: total.saturating_sub(available),
        cache: available.min(bytes("Active(file)") + bytes("Inactive(file)")),
        swap_used: bytes("SwapTotal").saturating_sub(bytes("SwapFree")),
        swap_room: bytes("SwapFree"),
        refaulted: pages("workingset_refault_file"),
        pressure: Figures::read("/proc/pressure/memory").pressure(),
        ..Limit::default()
    };
    let dev_shm = postmaster.and_then(|pid| Handle::in_root_of(pid, "/dev/shm").ok()?.space().ok());
    Host {
        limit: cgroups.nearest_limit(whole_host),
        total,
        available,
        swap_total: bytes("SwapTotal"),
        swapped_in: pages("pswpin").unwrap_or(0),
        swapped_out: pages("pswpout").unwrap_or(0),
        committed: bytes("Committed_AS"),
        commit_limit: bytes("CommitLimit"),
        strict_commit: Figures::read("/proc/sys/vm/overcommit_memory").alone() == Some(2),
        page_size: *PAGE_SIZE,
        huge_page_size,
        huge_total: huge("HugePages_Total"),
        huge_free: huge("HugePages_Free"),
        huge_reserved: huge("HugePages_Rsvd"),
        transparent_anon: bytes("AnonHugePages"),
        transparent_shmem: bytes("ShmemHugePages"),
        dev_shm_size: dev_shm.map(|fs| fs.blocks().saturating_mul(fs.fragment_size())),
        dev_shm_free: dev_shm.map(|fs| fs.blocks_available().saturating_mul(fs.fragment_size())),
        working_set: cgroups.working_set(),
    }
}

/// The host's memory, and how much of it a kubelet takes to be available.
pub fn read_kubelets_view() -> (u64, u64) {
    let meminfo = Figures::read("/proc/meminfo");
    let bytes = |name| meminfo.get(name).unwrap_or(0) * KB;
    (bytes("MemTotal"), bytes("MemFree") + bytes("Inactive(file)"))
}
