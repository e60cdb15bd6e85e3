//! The process that lowers a backend's `RLIMIT_DATA` on request. It raises it again even if pgmemtrace is killed.

use std::{
    collections::hash_map::Entry,
    ffi::CString,
    io,
    os::fd::AsFd,
    sync::LazyLock,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nix::{
    poll::{PollFd, PollFlags, poll},
    sys::prctl,
    unistd::{Gid, Uid, setgid, setuid},
};
use procfs::process::{LimitValue, Process};
use rustc_hash::FxHashMap;
use rustix::process::{self, Resource, Rlimit};
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    domain::{records::Pid, threads::runtime, units::KB},
    observe::process::PAGE_SIZE,
};

pub const COMMAND: &str = "keep-rations";
/// A limit is lifted if it has not been renewed for this long.
const LONGEST: Duration = Duration::from_secs(10);
const MILLISECONDS_BETWEEN_CHECKS: u16 = 1000;
/// The bytes beyond a whole page by which our limit is told from anyone else's.
const MARK: u64 = 1751;

/// What the keeper reads from its standard input.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub pid: Pid,
    /// How much more the backend may map than it has now.
    pub allowance: u64,
}

impl Request {
    pub const LIFT: u64 = 0;

    pub fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.pid) << 64 | u128::from(self.allowance)).to_ne_bytes()
    }

    fn from_bytes(bytes: [u8; 16]) -> Self {
        let both = u128::from_ne_bytes(bytes);
        Self { pid: (both >> 64) as Pid, allowance: both as u64 }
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

pub(super) fn is_rationed(pid: Pid) -> bool {
    Process::new(pid as i32).and_then(|process| data_limit(&process)).is_ok_and(|limit| is_ours(&limit))
}

/// A backend that gets its usual limit back when this is dropped.
struct Rationed {
    /// Once the backend has gone, reading through this fails, whoever has its pid then.
    backend: Process,
    usual: Rlimit,
    renewed: Instant,
}

impl Rationed {
    fn open(pid: Pid, postmaster: &Process) -> Result<Self> {
        let backend = Process::new(pid as i32)?;
        ensure!(backend.stat()?.ppid == postmaster.pid, "it is not the postmaster's child");
        let found = data_limit(&backend)?;
        let current = if is_ours(&found) { data_limit(postmaster)?.current } else { found.current };
        Ok(Self { backend, usual: Rlimit { current, ..found }, renewed: Instant::now() })
    }

    fn set(&self, current: Option<u64>) {
        let (pid, limit) = (self.backend.pid, Rlimit { current, ..self.usual });
        if let Err(error) = process::prlimit(process::Pid::from_raw(pid), Resource::Data, limit) {
            log::warn!("Cannot change the limit on the memory of backend {pid}: {error}");
        }
    }

    fn allow(&mut self, allowance: u64) {
        let Some(mapped) = self.backend.status().ok().and_then(|status| status.vmdata) else { return };
        let allowed = (mapped * KB + allowance) / *PAGE_SIZE * *PAGE_SIZE + MARK;
        self.set(Some(self.usual.current.map_or(allowed, |usual| usual.min(allowed))));
        self.renewed = Instant::now();
    }
}

impl Drop for Rationed {
    fn drop(&mut self) {
        if self.backend.stat().is_ok() {
            self.set(self.usual.current);
        }
    }
}

/// Returns nothing if no request has come for a while, and fails once no more can come.
fn next_request() -> io::Result<Option<Request>> {
    let (input, mut bytes) = (io::stdin(), [0; 16]);
    if poll(&mut [PollFd::new(input.as_fd(), PollFlags::POLLIN)], MILLISECONDS_BETWEEN_CHECKS)? == 0 {
        return Ok(None);
    }
    let is_whole = rustix::io::read(&input, &mut bytes)? == bytes.len();
    if is_whole { Ok(Some(Request::from_bytes(bytes))) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

/// The keeper's whole life, which ends when its standard input is closed.
pub fn keep(postmaster: Pid) -> Result<()> {
    // systemd sends SIGTERM to what is left of a service. Once it is caught, it only ends the loop below.
    runtime()?.block_on(async { signal(SignalKind::terminate()).map(drop) })?;
    // Otherwise `top` and the kernel's reports call it "exe".
    prctl::set_name(&CString::new(COMMAND)?)?;
    let Ok(postmaster) = Process::new(postmaster as i32) else { return Ok(()) };
    let status = postmaster.status()?;
    // Before Linux 6.4 this is read from /proc/self/auxv, which closes once the user changes.
    LazyLock::force(&PAGE_SIZE);
    // A backend's own user may change its limits, where root would need CAP_SYS_RESOURCE.
    if setgid(Gid::from_raw(status.rgid)).and_then(|()| setuid(Uid::from_raw(status.ruid))).is_err() {
        log::warn!("The guard needs CAP_SETUID and CAP_SETGID to stop a statement that ignores its cancel.");
    }

    let mut rationed = FxHashMap::<Pid, Rationed>::default();
    while let Ok(request) = next_request() {
        rationed.retain(|_, backend| backend.renewed.elapsed() < LONGEST);
        let Some(Request { pid, allowance }) = request else { continue };
        let mut backend = match rationed.entry(pid) {
            Entry::Occupied(known) => known,
            Entry::Vacant(place) => match Rationed::open(pid, &postmaster) {
                Ok(backend) => place.insert_entry(backend),
                Err(_) => continue,
            },
        };
        match allowance {
            Request::LIFT => drop(backend.remove()),
            _ => backend.get_mut().allow(allowance),
        }
    }
    Ok(())
}
