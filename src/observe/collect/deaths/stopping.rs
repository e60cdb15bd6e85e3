//! Follows a container runtime's signals, which ask first and kill after a grace period.

use std::time::Duration;

use crate::domain::{records::ContainerStop, units::Time};

/// The longest from a runtime's SIGKILL to the kernel's, which follows once the container's first process has exited.
const LONGEST_EXIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Stopping {
    asked: Option<ContainerStop>,
    killed: Option<ContainerStop>,
}

impl Stopping {
    /// Returns whether it is the first request. A SIGKILL alone is no news: it also ends a probe that takes too long.
    pub fn note(&mut self, stop: ContainerStop) -> bool {
        if stop.signal == libc::SIGKILL {
            self.killed = Some(stop);
            return false;
        }
        let is_first = self.asked.is_none();
        self.asked.get_or_insert(stop);
        is_first
    }

    /// How the stop began, if the runtime's SIGKILL is what ended the container at this time.
    pub fn behind_kill_at(&self, at: Time) -> Option<ContainerStop> {
        let killed = self.killed.filter(|killed| at.since(killed.at) < LONGEST_EXIT)?;
        Some(self.asked.unwrap_or(killed))
    }
}
