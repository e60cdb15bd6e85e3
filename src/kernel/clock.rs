//! The clocks that the collector runs on.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

use crate::units::Time;

fn read(clock: ClockId) -> Duration {
    clock_gettime(clock).expect("Linux has this clock").into()
}

/// The CPU time of this whole process, or of the calling thread.
pub fn cpu_time(whole_process: bool) -> Duration {
    read(if whole_process { ClockId::CLOCK_PROCESS_CPUTIME_ID } else { ClockId::CLOCK_THREAD_CPUTIME_ID })
}

/// Wall time counted from boot, as BPF counts it. Setting the date cannot put ticks out of order.
#[derive(Clone, Copy)]
pub struct Clock {
    booted: Time,
}

impl Clock {
    pub fn new() -> Self {
        Self { booted: Time::now() - read(ClockId::CLOCK_BOOTTIME) }
    }

    pub fn exactly_at(self, nanoseconds_since_boot: u64) -> Time {
        self.booted + Duration::from_nanos(nanoseconds_since_boot)
    }

    /// As it is recorded.
    pub fn at(self, nanoseconds_since_boot: u64) -> Time {
        self.exactly_at(nanoseconds_since_boot).whole_milliseconds()
    }

    pub fn nanoseconds() -> u64 {
        read(ClockId::CLOCK_BOOTTIME).as_nanos() as u64
    }

    pub fn now(self) -> Time {
        self.at(Self::nanoseconds())
    }
}
