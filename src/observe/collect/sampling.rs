//! Passes each sample of the processes, and each inspection, on to the parts of the collector that follow them.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Collector, PostmasterRun, schedule::Outcome};
use crate::{
    domain::{records::Pid, units::Time},
    observe::{kernel::Clock, process::Remote},
};

impl Collector {
    /// Whether a time of PostgreSQL's comes after a reading that began at `began`.
    /// One that is still in the future is from before the clock was set back.
    fn is_after(clock: &Clock, time: Time, began: u64) -> bool {
        (clock.exactly_at(began)..clock.now() + Duration::from_secs(1)).contains(&time)
    }

    pub(super) fn sample_processes(&mut self, all: bool) -> Result<()> {
        let began = Clock::nanoseconds();
        let main_segment = self.run.as_ref().and_then(|run| run.attachment.shared.as_ref()?.handle());
        let sample = self.sampler.sample(all, main_segment)?;
        let mut ran = Vec::new();
        for figures in &sample.processes {
            self.statements.note_progress(figures.pid, &figures.statement, None);
            if let Some(process) = self.processes.observe(figures, began)
                && process.note_cpu_time(figures.cpu_ns)
            {
                self.watch.set_blind(figures.pid, process.is_blind());
                ran.push(figures.pid);
            }
        }
        self.tick.events.extend(self.failures.settle(&sample.processes, began));
        if sample.complete {
            // A process that is exiting leaves the sample before its exit hook runs, so with hooks it has to
            // be missed twice.
            for pid in self.processes.unseen_since(began, if self.cluster.hooked { 2 } else { 1 }) {
                self.on_exit(pid, None, began);
            }
        }

        if self.cluster.up {
            self.look_for_statuses();
            self.follow_sessions(&ran, began);
        }
        Ok(())
    }

    /// How far the cluster has been above the figures of this tick. The hooks' own sum would not do for those:
    /// it has moved on since, and no longer has a process that is exiting.
    pub(super) fn take_spike(&mut self, dynamic_shared: u64) -> u64 {
        let counted: i64 = self.processes.iter().map(|process| process.counted).sum();
        u64::try_from(self.sampler.take_most_held() - counted).unwrap_or(0).saturating_sub(dynamic_shared)
    }

    /// Reads the status of the processes that `ran`, and ends the statements that were over by `began`.
    fn follow_sessions(&mut self, ran: &[Pid], began: u64) {
        let Some(PostmasterRun { attachment, .. }) = &self.run else { return };
        for (pid, status) in self.processes.identify(ran, attachment) {
            let Some(id) = self.statements.current(pid) else { continue };
            let is_same = status.statement_id == id;
            if is_same {
                let work = Remote::open(pid).and_then(|mut memory| attachment.server().work(&mut memory));
                self.statements.note_work(pid, id, work.ok(), status.index_passes);
            }
            // If it ended after the sample was taken, the sample does not show what it left.
            let is_over = !is_same || !status.activity.is_active();
            if is_over
                && let Some(ended) = status.settled
                && !Self::is_after(&self.clock, ended, began)
            {
                let private = self.processes.get(pid).map(|process| process.now.counters.private());
                self.statements.leave(pid, private, ended);
            }
        }
    }

    pub(super) fn handle_inspections(&mut self, deadline: Instant) {
        while let Some(outcome) = self.schedule.next_outcome(deadline) {
            match outcome {
                Outcome::TempFiles(bytes) => self.processes.note_temp_files(&bytes),
                Outcome::Trouble(message) => self.notify(message),
                Outcome::Inspected(inspection) => {
                    let (began, at) = (inspection.began, self.clock.at(inspection.began));
                    let Some(process) = self.processes.at(inspection.pid, began) else { continue };
                    let is_news = inspection.contexts.is_some();
                    process.note_inspection(*inspection, at);
                    self.watch.set_blind(process.now.pid, process.is_blind());
                    let activity = &process.now.activity;
                    if let Some(started) = activity.started.filter(|started| {
                        is_news && activity.is_active() && !Self::is_after(&self.clock, *started, began)
                    }) {
                        self.statements.note_inspection(process, started.to_postgres());
                    }
                }
            }
        }
    }
}
