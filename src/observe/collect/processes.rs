//! The set of the cluster's processes: who joins and leaves it, and who each is.

use rustc_hash::FxHashMap;

use super::tracked::{Catalog, TrackedProcess};
use crate::{
    domain::{
        records::{Pid, Session, Settings, Update},
        text::Text,
        units::Time,
    },
    observe::{
        inspect::{Attachment, Sight},
        kernel::{Clock, bpf},
        postgres::{Names, Status, role_in},
    },
};

/// Within this time of its start, a process may still be learning what it is.
const SETTLING_NANOSECONDS: u64 = 2_000_000_000;

pub struct Processes {
    clock: Clock,
    /// When the tracer started, in nanoseconds since boot.
    attached: u64,
    all: FxHashMap<Pid, TrackedProcess>,
    by_inner_pid: FxHashMap<Pid, Pid>,
    catalog: Catalog,
    /// The last updates of those that have exited.
    departures: Vec<Update>,
}

impl Processes {
    pub fn new(clock: Clock) -> Self {
        Self {
            clock,
            attached: Clock::nanoseconds(),
            all: FxHashMap::default(),
            by_inner_pid: FxHashMap::default(),
            catalog: Catalog::default(),
            departures: Vec::new(),
        }
    }

    pub fn get(&self, pid: Pid) -> Option<&TrackedProcess> {
        self.all.get(&pid)
    }

    pub fn get_mut(&mut self, pid: Pid) -> Option<&mut TrackedProcess> {
        self.all.get_mut(&pid)
    }

    pub fn iter(&self) -> impl Iterator<Item = &TrackedProcess> {
        self.all.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut TrackedProcess> {
        self.all.values_mut()
    }

    /// The process that had this pid at `began`, unless the pid has since gone to another.
    pub fn at(&mut self, pid: Pid, began: u64) -> Option<&mut TrackedProcess> {
        self.all.get_mut(&pid).filter(|process| process.started < began)
    }

    /// Takes in figures from the time `at`. Returns the process, unless newer figures are known already.
    pub fn observe(&mut self, figures: &bpf::process, at: u64) -> Option<&mut TrackedProcess> {
        let pid = figures.pid;
        if self.all.get(&pid).is_some_and(|known| known.started < figures.started) {
            self.retire(pid, self.clock.at(figures.started));
        }
        let process = self.all.entry(pid).or_insert_with(|| {
            self.by_inner_pid.insert(figures.inner_pid, pid);
            TrackedProcess::new(figures, self.clock.at(figures.started), figures.started < self.attached)
        });
        if process.started != figures.started || at < process.seen {
            return None;
        }
        (process.seen, process.counted, process.statement) = (at, figures.counted, figures.statement);
        process.edit().counters = figures.update(&process.now.counters);
        if figures.oom_score_adj != process.now.details.oom_score_adj {
            process.edit_details(|details| details.oom_score_adj = figures.oom_score_adj);
        }
        Some(process)
    }

    /// Applies a capture, which BPF made from inside the backend.
    pub fn note_capture(
        &mut self,
        capture: &bpf::capture,
        status: Option<&Status>,
        settings: Option<Settings>,
    ) {
        let leader = Some(capture.leader).filter(|leader| *leader != 0);
        // A process's last capture counts even if a tick has newer counters, because no tick can read its
        // status entry any more.
        let is_news = self.observe(&capture.process, capture.header.at).is_some()
            || capture.is_last() && self.is_current(&capture.process);
        if !is_news {
            return;
        }
        let Some(process) = self.all.get_mut(&capture.header.pid) else { return };
        // The next tick must read its status again, even if its CPU time is still what it was at this
        // capture.
        process.cpu_ns = u64::MAX;
        let [user, database] = [&capture.user, &capture.database].map(|name| Text::from_c(name).non_empty());
        process.note_names(Names { user, database, ..Names::default() }, leader);
        process.edit().session.role = role_in(&capture.role);
        process.edit_details(|details| details.settings = settings.or(details.settings));
        if let Some(status) = status {
            process.note_status(status, &mut self.catalog);
        }
    }

    /// Applies what a look that began at `began` saw, unless something newer is known.
    pub fn note_sight(&mut self, pid: Pid, began: u64, sight: &Sight) {
        if let Some(process) = self.all.get_mut(&pid).filter(|process| process.seen < began) {
            process.edit().session.role.clone_from(&sight.role);
            process.note_status(&sight.status, &mut self.catalog);
            // The next tick must read its status again.
            process.cpu_ns = u64::MAX;
        }
    }

    /// Reads who the given processes are and what they do. Returns the status of those that have one.
    pub fn identify(&mut self, pids: &[Pid], attachment: &Attachment) -> FxHashMap<Pid, Status> {
        for pid in pids {
            let Some(process) = self.all.get_mut(pid).filter(|process| !process.named) else { continue };
            let is_postmaster = *pid == attachment.postmaster.pid;
            let names = match is_postmaster {
                true => Names { kind: Some(Session::POSTMASTER.into()), ..Names::default() },
                false => attachment.names(*pid),
            };
            let leader = names.leader.and_then(|leader| self.by_inner_pid.get(&leader)).copied();
            let has_settled = process.seen.saturating_sub(process.started) > SETTLING_NANOSECONDS
                && names.kind.as_deref().is_some_and(|kind| kind != Session::CLIENT);
            process.named = names.user.is_some() || leader.is_some() || has_settled;
            process.note_names(names, leader);
        }

        let mut statuses = FxHashMap::default();
        let Some((array, mut segment)) = attachment.open_statuses() else { return statuses };
        let (layout, mut entries) = (attachment.layout(), None);
        for pid in pids.iter().filter(|pid| **pid != attachment.postmaster.pid) {
            let Some(process) = self.all.get_mut(pid) else { continue };
            if process.status_entry.is_none() && !process.now.session.is("logger") {
                let entries =
                    entries.get_or_insert_with(|| array.entries_by_pid(&mut segment, &layout.offsets));
                process.status_entry = entries.get(&process.inner_pid).copied();
            }
            let status = process
                .status_entry
                .and_then(|at| Status::read(&mut segment, layout, at, &attachment.inspector.disclosure).ok());
            if let Some(status) = status.filter(|status| status.pid == process.inner_pid) {
                process.note_status(&status, &mut self.catalog);
                statuses.insert(*pid, status);
            }
        }
        // Some were read before the client that could name their user or database.
        for (pid, status) in &statuses {
            if let Some(process) = self.all.get_mut(pid).filter(|process| process.now.session.user.is_none())
            {
                process.note_status(status, &mut self.catalog);
            }
        }
        statuses
    }

    pub fn note_temp_files(&mut self, by_inner_pid: &FxHashMap<Pid, u64>) {
        for process in self.all.values_mut() {
            let bytes = by_inner_pid.get(&process.inner_pid).copied().unwrap_or(0);
            if bytes != process.now.counters.temp_files {
                process.edit().counters.temp_files = bytes;
            }
        }
    }

    /// After a complete sample begun at `at`: the processes that `times` such samples in a row have missed.
    pub fn unseen_since(&mut self, at: u64, times: u8) -> Vec<Pid> {
        let gone = self.all.values_mut().filter_map(|process| {
            process.missed = if process.seen < at { process.missed + 1 } else { 0 };
            (process.missed >= times).then_some(process.now.pid)
        });
        gone.collect()
    }

    pub fn any_unseen(&self) -> bool {
        self.all.values().any(|process| process.missed > 0)
    }

    /// Whether these figures are of the process that has their pid now.
    pub fn is_current(&self, figures: &bpf::process) -> bool {
        self.all.get(&figures.pid).is_some_and(|process| process.started == figures.started)
    }

    pub fn retire(&mut self, pid: Pid, at: Time) {
        let Some(mut process) = self.all.remove(&pid) else { return };
        if self.by_inner_pid.get(&process.inner_pid) == Some(&pid) {
            self.by_inner_pid.remove(&process.inner_pid);
        }
        self.departures.push(Update { pid, exited: Some(at), ..process.update().unwrap_or_default() });
    }

    pub fn departures(&self) -> usize {
        self.departures.len()
    }

    pub fn take_updates(&mut self) -> Vec<Update> {
        let mut updates = std::mem::take(&mut self.departures);
        let departed = updates.len();
        updates.extend(self.all.values_mut().filter_map(TrackedProcess::update));
        updates[departed..].sort_unstable_by_key(|update| update.pid);
        updates
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stale_figures_are_dropped_and_a_reused_pid_is_another_process() {
        // For each report on one pid: the process's start, the time of the report, and its memory.
        for (reports, memory, departures) in [
            (&[(1, 10, 100), (1, 20, 200)][..], 200, 0),
            (&[(1, 20, 200), (1, 10, 100)], 200, 0),
            (&[(1, 10, 100), (15, 20, 5)], 5, 1),
            // An event of the pid's earlier owner comes late.
            (&[(15, 20, 5), (1, 30, 100)], 5, 0),
        ] {
            let mut processes = Processes::new(Clock::new());
            for &(started, at, anon) in reports {
                processes.observe(
                    &bpf::process { pid: 7, started, anon, has_memory: 1, ..Default::default() },
                    at,
                );
            }
            let found = (processes.get(7).unwrap().now.counters.anon, processes.departures());
            assert_eq!(found, (memory, departures), "{reports:?}");
        }
    }
}
