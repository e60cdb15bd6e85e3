//! What pgmemtrace needs from the kernel, and asks of it in order to outlive an incident.

use std::fs;

use anyhow::{Result, ensure};
use nix::sys::{
    mman::{MlockAllFlags, mlockall},
    resource::{Resource, getrlimit, setrlimit},
};
use procfs::process::Process;

use crate::domain::guard::Rules;

/// A capability, by its name and number, and what pgmemtrace needs it for.
pub struct Capability {
    pub name: &'static str,
    number: u32,
    pub purpose: &'static str,
}

const fn capability(name: &'static str, number: u32, purpose: &'static str) -> Capability {
    Capability { name, number, purpose }
}

const SYS_PTRACE: Capability = capability("SYS_PTRACE", 19, "reading backends");
const IPC_LOCK: Capability = capability("IPC_LOCK", 14, "staying in memory");
pub const FOR_RECORDING: [Capability; 8] = [
    SYS_PTRACE,
    capability("BPF", 39, "the hooks"),
    capability("PERFMON", 38, "the hooks"),
    capability("DAC_READ_SEARCH", 2, "finding data directories"),
    capability("CHECKPOINT_RESTORE", 40, "reading shared memory"),
    capability("SYSLOG", 34, "the kernel's reports of OOM kills"),
    IPC_LOCK,
    capability("SYS_RESOURCE", 24, "being spared by the OOM killer"),
];
const FOR_GUARD: [Capability; 3] = [
    capability("KILL", 5, "the guard's signals"),
    capability("SETGID", 6, "the guard's limits"),
    capability("SETUID", 7, "the guard's limits"),
];

impl Capability {
    pub fn is_held(&self) -> bool {
        let status = Process::myself().and_then(|process| process.status());
        status.is_ok_and(|status| status.capeff >> self.number & 1 == 1)
    }
}

/// Reading another user's processes is the least that tracing takes.
pub fn require() -> Result<()> {
    if nix::unistd::Uid::effective().is_root() {
        let fix = "add it to the container or service, as with `docker run --cap-add SYS_PTRACE`";
        ensure!(SYS_PTRACE.is_held(), "tracing takes CAP_SYS_PTRACE, which root lacks here: {fix}");
    }
    ensure!(SYS_PTRACE.is_held(), "tracing takes root: run it with sudo");
    Ok(())
}

/// A guard that could not act must not seem to be on.
pub fn require_for(guard: &Rules) -> Result<()> {
    ensure!(
        !guard.acts() || FOR_GUARD.iter().all(Capability::is_held),
        "the guard takes CAP_KILL, CAP_SETUID and CAP_SETGID: for the service, install its guard.conf"
    );
    Ok(())
}

/// Keeps this process in memory and out of the OOM killer's sight. Returns what was refused.
pub fn protect_from_oom() -> Vec<&'static str> {
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        // Older kernels take a descriptor for each probe in each backend.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    }
    // What is mapped now is the program itself, which is read in whole. Later mappings are locked
    // page by page as they are used. Without the capability, that would make allocations fail.
    let on_fault = MlockAllFlags::MCL_FUTURE | MlockAllFlags::from_bits_retain(libc::MCL_ONFAULT);
    let locked = IPC_LOCK.is_held() && mlockall(MlockAllFlags::MCL_CURRENT).and(mlockall(on_fault)).is_ok();
    // At -1000, reaching a memory limit of its own would hang it and not restart it.
    let is_last_choice =
        Process::myself().and_then(|process| process.oom_score_adj()).is_ok_and(|score| score <= -999);
    let spared = is_last_choice || fs::write("/proc/self/oom_score_adj", "-999").is_ok();
    log::debug!("memory locked: {locked}; spared by the OOM killer: {spared}");
    [
        (locked, "locking its memory takes CAP_IPC_LOCK"),
        (spared, "being spared by the OOM killer takes CAP_SYS_RESOURCE"),
    ]
    .into_iter()
    .filter_map(|(granted, refusal)| (!granted).then_some(refusal))
    .collect()
}
