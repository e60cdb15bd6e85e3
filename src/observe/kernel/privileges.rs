//! What pgmemtrace needs from the kernel, and asks of it in order to outlive an incident.

use std::fs;

use anyhow::{Result, ensure};
use nix::sys::{
    mman::{MlockAllFlags, mlockall},
    resource::{Resource, getrlimit, setrlimit},
};
use procfs::process::Process;

use crate::domain::guard::Rules;

const CAP_KILL: u32 = 5;
const CAP_SETGID: u32 = 6;
const CAP_SETUID: u32 = 7;
const CAP_IPC_LOCK: u32 = 14;
const CAP_SYS_PTRACE: u32 = 19;

fn has_capability(number: u32) -> bool {
    Process::myself()
        .and_then(|process| process.status())
        .is_ok_and(|status| status.capeff >> number & 1 == 1)
}

/// Reading another user's processes is the least that tracing takes.
pub fn require() -> Result<()> {
    if nix::unistd::Uid::effective().is_root() {
        let fix = "add it to the container or service, as with `docker run --cap-add SYS_PTRACE`";
        ensure!(has_capability(CAP_SYS_PTRACE), "tracing takes CAP_SYS_PTRACE, which root lacks here: {fix}");
    }
    ensure!(has_capability(CAP_SYS_PTRACE), "tracing takes root: run it with sudo");
    Ok(())
}

/// A guard that could not act must not seem to be on.
pub fn require_for(guard: &Rules) -> Result<()> {
    ensure!(
        !guard.acts() || [CAP_KILL, CAP_SETUID, CAP_SETGID].into_iter().all(has_capability),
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
    let locked =
        has_capability(CAP_IPC_LOCK) && mlockall(MlockAllFlags::MCL_CURRENT).and(mlockall(on_fault)).is_ok();
    // The service sets -999: at -1000, reaching its own memory limit would hang it and not restart it.
    let is_last_choice =
        Process::myself().and_then(|process| process.oom_score_adj()).is_ok_and(|score| score <= -999);
    let spared = is_last_choice || fs::write("/proc/self/oom_score_adj", "-1000").is_ok();
    log::debug!("memory locked: {locked}; spared by the OOM killer: {spared}");
    [
        (locked, "locking its memory takes CAP_IPC_LOCK"),
        (spared, "being spared by the OOM killer takes CAP_SYS_RESOURCE"),
    ]
    .into_iter()
    .filter_map(|(granted, refusal)| (!granted).then_some(refusal))
    .collect()
}
