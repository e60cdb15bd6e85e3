//! Limits how much more memory a backend may map, by lowering its `RLIMIT_DATA`.
//!
//! A process of its own sets the limit and lifts it, so that it is lifted even if pgmemtrace is killed.

use std::{
    io::{self, Write},
    os::{fd::AsFd, unix::process::CommandExt},
    process::{ChildStdin, Command, Stdio},
    thread,
};

use anyhow::{Context, Result};
use nix::{
    poll::{PollFd, PollFlags, poll},
    unistd::{Gid, Uid, setgid, setuid},
};
use procfs::process::{LimitValue, Process};
use rustix::{
    io::ioctl_fionbio,
    process::{self, Resource, Rlimit},
};
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    domain::{records::Pid, threads::runtime, units::KB},
    observe::process::PAGE_SIZE,
};

pub const COMMAND: &str = "keep-ration";
/// The limit is lifted if it has not been renewed for this long.
const LONGEST_MILLISECONDS: u16 = 10_000;
/// The bytes beyond a whole page by which our limit is told from anyone else's.
const MARK: u64 = 1751;

/// The limit stands until this is dropped.
pub struct Ration {
    keeper: ChildStdin,
}

impl Ration {
    /// The allowance that makes a statement fail soon. A context makes do with a block of 1 MB before it fails, so a
    /// little less than that is left over for reporting the error and aborting.
    pub const LEAST: u64 = 960 * KB;

    /// There is no limit until `allow` sets one.
    pub fn start(pid: Pid) -> io::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        // Under another name and in a group of its own, it escapes most ways of killing pgmemtrace.
        command.arg0(COMMAND).args([COMMAND, &pid.to_string()]).env_clear().process_group(0);
        let mut keeper = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
        let input = keeper.stdin.take().ok_or(io::ErrorKind::BrokenPipe)?;
        thread::Builder::new().name("ration".to_owned()).spawn(move || keeper.wait())?;
        // The backend's user can stop the keeper, which must not hold pgmemtrace up.
        ioctl_fionbio(&input, true)?;
        Ok(Self { keeper: input })
    }

    /// Lets the backend map this much more than it has now.
    pub fn allow(&mut self, bytes: u64) -> io::Result<()> {
        self.keeper.write_all(&bytes.to_ne_bytes())
    }

    /// Lifts a limit whose keeper was killed too.
    pub fn lift_if_left(pid: Pid) -> io::Result<()> {
        let limit = Process::new(pid as i32).and_then(|process| data_limit(&process));
        if limit.is_ok_and(|limit| is_ours(&limit)) { Self::start(pid).map(drop) } else { Ok(()) }
    }
}

fn data_limit(process: &Process) -> procfs::ProcResult<Rlimit> {
    let bytes = |value| if let LimitValue::Value(bytes) = value { Some(bytes) } else { None };
    let limit = process.limits()?.max_data_size;
    Ok(Rlimit { current: bytes(limit.soft_limit), maximum: bytes(limit.hard_limit) })
}

fn is_ours(limit: &Rlimit) -> bool {
    limit.current.is_some_and(|bytes| bytes % *PAGE_SIZE == MARK)
}

/// Returns nothing once standard input is closed, or has been silent for too long.
fn next_allowance() -> Option<u64> {
    let (input, mut bytes) = (io::stdin(), [0; 8]);
    let mut waiting = [PollFd::new(input.as_fd(), PollFlags::POLLIN)];
    poll(&mut waiting, LONGEST_MILLISECONDS).ok()?;
    let has_one = waiting[0].revents() == Some(PollFlags::POLLIN)
        && rustix::io::read(&input, &mut bytes) == Ok(bytes.len());
    has_one.then(|| u64::from_ne_bytes(bytes))
}

/// The keeper's whole life. It sets each allowance that comes on its standard input, and then lifts the limit.
pub fn keep(pid: Pid) -> Result<()> {
    // systemd sends SIGTERM to what is left of a service. Once it is caught, it only ends the wait below.
    runtime()?.block_on(async { signal(SignalKind::terminate()).map(drop) })?;
    // Once the backend has gone, reading through this fails, whoever has its pid then.
    let Ok(backend) = Process::new(pid as i32) else { return Ok(()) };
    let (status, parent) = (backend.status()?, Process::new(backend.stat()?.ppid)?);
    let found = data_limit(&backend)?;
    let usual =
        if is_ours(&found) { Rlimit { current: data_limit(&parent)?.current, ..found } } else { found };
    // The backend's own user may change its limits, where root would need CAP_SYS_RESOURCE.
    setgid(Gid::from_raw(status.rgid))
        .and_then(|()| setuid(Uid::from_raw(status.ruid)))
        .context("refusing a backend memory takes CAP_SETUID and CAP_SETGID")?;
    let set = |limit| process::prlimit(process::Pid::from_raw(pid as i32), Resource::Data, limit);

    while let Some(allowance) = next_allowance()
        && let Some(mapped) = backend.status().ok().and_then(|status| status.vmdata)
    {
        let allowed = (mapped * KB + allowance) / *PAGE_SIZE * *PAGE_SIZE + MARK;
        let current = Some(usual.current.map_or(allowed, |usual| usual.min(allowed)));
        set(Rlimit { current, ..usual }).context("cannot refuse the backend memory")?;
    }
    if backend.stat().is_ok() {
        set(usual).context("cannot lift the backend's limit on memory")?;
    }
    Ok(())
}
