//! Limits how much more memory a backend may map, by asking the keeper to.

use std::{
    cell::RefCell,
    io::{self, Write},
    os::unix::process::CommandExt,
    process::{ChildStdin, Command, Stdio},
    rc::Rc,
    thread,
};

use rustix::io::ioctl_fionbio;

use super::keeper::{self, COMMAND, Request};
use crate::domain::{records::Pid, units::KB};

/// The keeper of one cluster's rations. It is started ahead of need, since a runaway does not wait for an exec.
pub struct Keeper {
    pub postmaster: Pid,
    input: RefCell<ChildStdin>,
}

fn spawn(postmaster: Pid) -> io::Result<ChildStdin> {
    let mut command = Command::new("/proc/self/exe");
    // Under another name and in a group of its own, it escapes most ways of killing pgmemtrace.
    command.arg0(COMMAND).args([COMMAND, &postmaster.to_string()]).env_clear().process_group(0);
    let mut keeper = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
    let input = keeper.stdin.take().ok_or(io::ErrorKind::BrokenPipe)?;
    thread::Builder::new().name("keeper".to_owned()).spawn(move || keeper.wait())?;
    // The cluster's user can stop the keeper, which must not hold pgmemtrace up.
    ioctl_fionbio(&input, true)?;
    Ok(input)
}

impl Keeper {
    pub fn start(postmaster: Pid) -> io::Result<Rc<Self>> {
        Ok(Rc::new(Self { postmaster, input: RefCell::new(spawn(postmaster)?) }))
    }

    /// Starts another keeper if this one has been killed.
    fn send(&self, request: Request) -> io::Result<()> {
        let mut input = self.input.borrow_mut();
        match input.write_all(&request.to_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                *input = spawn(self.postmaster)?;
                input.write_all(&request.to_bytes())
            }
            outcome => outcome,
        }
    }

    /// There is no limit until `allow` sets one.
    pub fn ration(self: &Rc<Self>, pid: Pid) -> Ration {
        Ration { keeper: self.clone(), pid }
    }

    /// Lifts a limit whose keeper was killed too.
    pub fn lift_if_left(self: &Rc<Self>, pid: Pid) {
        if keeper::is_rationed(pid) {
            drop(self.ration(pid));
        }
    }
}

/// The limit stands until this is dropped.
pub struct Ration {
    keeper: Rc<Keeper>,
    pub pid: Pid,
}

impl Ration {
    /// The allowance that makes a statement fail soon. A context makes do with a block of 1 MB before it fails, so a
    /// little less than that is left over for reporting the error and aborting.
    pub const LEAST: u64 = 960 * KB;

    /// Lets the backend map this much more than it has now.
    pub fn allow(&self, bytes: u64) -> io::Result<()> {
        self.keeper.send(Request { pid: self.pid, allowance: bytes })
    }
}

impl Drop for Ration {
    fn drop(&mut self) {
        if let Err(error) = self.allow(Request::LIFT) {
            log::warn!("Cannot lift the limit on the memory of backend {}: {error}", self.pid);
        }
    }
}
