//! Whether a process may have changed its memory while it was read, and waiting until it has gone on.

use std::{thread, time::Duration};

use nix::time::ClockId;

use super::{Fault, read_stat};
use crate::domain::records::Pid;

/// Enough CPU time to free many megabytes.
const A_WHILE: Duration = Duration::from_millis(2);
const MOST_WAITS: u32 = 50;

/// How much a process had run by some moment.
pub struct CpuProgress {
    pid: Pid,
    cpu_time: Duration,
}

impl CpuProgress {
    pub fn of(pid: Pid) -> Result<Self, Fault> {
        let time = ClockId::pid_cpu_clock_id(nix::unistd::Pid::from_raw(pid as i32)).and_then(ClockId::now);
        Ok(Self { pid, cpu_time: time.map_err(|_| Fault::Gone)?.into() })
    }

    /// A process that waits for a CPU, or for a lock in the kernel, does not count as asleep: it may be in
    /// the middle of changing its memory.
    fn is_asleep(&self) -> Result<bool, Fault> {
        Ok(!matches!(read_stat(self.pid).ok_or(Fault::Gone)?.state, 'R' | 'D'))
    }

    fn since(&self) -> Result<Duration, Fault> {
        Ok(Self::of(self.pid)?.cpu_time.saturating_sub(self.cpu_time))
    }

    /// The clock is read first because that is cheap, and again because it lags while a process runs.
    pub fn has_slept_since(&self) -> Result<bool, Fault> {
        Ok(self.since()?.is_zero() && self.is_asleep()? && self.since()?.is_zero())
    }

    /// Waits until it has run for a while more, or gone to sleep.
    pub fn wait_for_more(&self) -> Result<(), Fault> {
        for _ in 0..MOST_WAITS {
            if self.is_asleep()? || self.since()? >= A_WHILE {
                return Ok(());
            }
            thread::sleep(A_WHILE);
        }
        Err(Fault::Torn("a running process gets some CPU time"))
    }
}
