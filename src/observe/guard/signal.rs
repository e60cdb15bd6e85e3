//! Signals a backend, if the kernel and its own state show at that instant that this is safe.

use std::os::fd::OwnedFd;

use rustix::{
    io::Errno,
    process::{self, PidfdFlags, Signal},
};

use crate::{
    domain::{
        records::{Action, Activity, Pid, Restraint, Session},
        units::{KB, Time},
    },
    observe::{
        inspect::Attachment,
        postgres::Status,
        process::{Fault, Memory, Remote, read_stat, read_status},
    },
};

/// To these, SIGINT is an error and SIGTERM the end of that one process. To others, they can mean a crash
/// restart, a stopped server or a disabled subscription.
const SAFE_KINDS: [&str; 3] = [Session::CLIENT, Session::AUTOVACUUM, "walsender"];

/// Why a process that is known to be like this must not be signalled.
pub fn restraint_for(kind: Option<&str>, activity: &Activity) -> Option<Restraint> {
    match (kind, activity.state.as_deref()) {
        (Some(kind), _) if !SAFE_KINDS.contains(&kind) => Some(Restraint::UnsafeKind),
        (None, _) | (_, None | Some("disabled" | "starting")) => Some(Restraint::UnknownState),
        _ => None,
    }
}

/// As it is at this instant.
pub fn private_bytes(pid: Pid) -> Option<u64> {
    let status = read_status(pid)?;
    Some((status.rssanon? + status.vmswap?) * KB)
}

/// Whether a backend has yet to act on its cancel. Any error that ends its statement clears that too.
pub fn is_cancel_pending(attachment: &Attachment, pid: Pid) -> bool {
    // During a long system call the signal waits in the kernel, and the backend's flag is not set yet.
    let is_undelivered =
        read_status(pid).is_some_and(|status| status.shdpnd >> (Signal::INT.as_raw() - 1) & 1 == 1);
    let flag = attachment.server().address("QueryCancelPending");
    is_undelivered || Remote::open(pid).and_then(|mut memory| memory.int(flag)).is_ok_and(|flag| flag != 0)
}

/// What must still be so when the signal is sent.
#[derive(Clone, Copy)]
pub enum Expected {
    /// It runs the statement that began at this time, or none.
    Statement(Option<Time>),
    /// It has most of this much private memory.
    Holding(u64),
}

/// A process that the kernel shows to be the postmaster's child. A signal cannot reach a later owner of its pid.
pub struct Child {
    pub pid: Pid,
    handle: OwnedFd,
}

impl Child {
    /// `started` is in nanoseconds since boot.
    pub fn open(pid: Pid, started: u64, postmaster: Pid) -> Result<Self, Restraint> {
        let id = process::Pid::from_raw(pid as i32);
        let handle = id.and_then(|id| process::pidfd_open(id, PidfdFlags::empty()).ok());
        let started = started / (1_000_000_000 / procfs::ticks_per_second());
        let is_it =
            read_stat(pid).is_some_and(|stat| stat.starttime == started && stat.ppid as Pid == postmaster);
        handle.filter(|_| is_it).map(|handle| Self { pid, handle }).ok_or(Restraint::MovedOn)
    }

    /// Succeeds if `action` is safe now. Whatever follows has to follow at once.
    pub fn check(
        &self,
        attachment: &Attachment,
        action: Action,
        expected: Expected,
    ) -> Result<(), Restraint> {
        let unreadable =
            |fault| if fault == Fault::Gone { Restraint::MovedOn } else { Restraint::UnknownState };
        let (server, mut memory) = (attachment.server(), Remote::open(self.pid).map_err(unreadable)?);
        let disclosure = &attachment.inspector.disclosure;
        let status = Status::read_own(server, &mut memory, attachment.status_address(), disclosure);
        let status = status.map_err(unreadable)?;
        restraint_for(status.kind, &status.activity).map_or(Ok(()), Err)?;
        if status.kind == Some(Session::AUTOVACUUM) && status.may_prevent_wraparound {
            return Err(Restraint::Wraparound);
        }
        let is_as_expected = match expected {
            Expected::Statement(started) => status.activity.running_since() == started,
            Expected::Holding(bytes) => {
                private_bytes(self.pid).is_some_and(|private| private >= bytes / 4 * 3)
            }
        };
        let is_cancelled = action == Action::Terminate
            && status.activity.is_active()
            && is_cancel_pending(attachment, self.pid);
        // A backend holds interrupts off throughout its commit, and so while it waits for a synchronous standby.
        // That wait looks at the signals itself, and would report a commit that the standby may not have.
        memory.refresh();
        let mut is_set =
            |variable| memory.int(server.address(variable)).map(|value| value != 0).map_err(unreadable);
        match action {
            _ if !is_as_expected => Err(Restraint::MovedOn),
            _ if is_set("InterruptHoldoffCount")? || is_set("CritSectionCount")? => {
                Err(Restraint::Committing)
            }
            // It would wait for the same check for interrupts, and then cost the session too.
            _ if is_cancelled => Err(Restraint::BeingStopped),
            _ => Ok(()),
        }
    }

    /// As `pg_terminate_backend` and `pg_cancel_backend` do, but to this process alone.
    pub fn signal(&self, action: Action) -> Result<(), Restraint> {
        let signal = if action == Action::Terminate { Signal::TERM } else { Signal::INT };
        let refusal = |error| if error == Errno::SRCH { Restraint::MovedOn } else { Restraint::NotPermitted };
        process::pidfd_send_signal(&self.handle, signal).map_err(refusal)
    }
}
