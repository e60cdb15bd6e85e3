//! Passes what the hooks saw on to whichever part of the collector follows it.

use super::Collector;
use crate::{
    domain::{
        records::{ContainerStop, Event, EventKind, LastState, Pid},
        units::Time,
    },
    observe::{
        kernel::{KernelEvent, bpf, read_kubelets_view},
        postgres::Status,
    },
};

impl Collector {
    pub(super) fn handle_kernel_events(&mut self) {
        self.follow_clock();
        for event in self.sampler.events() {
            match event {
                KernelEvent::Growth(capture) => self.on_growth(&capture),
                KernelEvent::Creep(header) => self.on_creep(&header),
                KernelEvent::Pressure => self.guard.wake(),
                KernelEvent::LastLook(capture) => self.on_last_look(&capture),
                KernelEvent::FatalSignal(capture) => {
                    self.last_state(&capture)
                        .into_iter()
                        .for_each(|state| self.deaths.note_last_state(state));
                }
                KernelEvent::FailedAllocation(capture) => self.on_failed_allocation(&capture),
                KernelEvent::StatementEnd(end) => self.on_statement_end(&end),
                KernelEvent::Stack(head, bytes) => self.on_stack(&head, &bytes),
                KernelEvent::Kill(kill) => {
                    // A victim may be younger than the last tick.
                    self.processes.observe(&kill.process, kill.header.at);
                    self.deaths.note_kill(&kill);
                }
                KernelEvent::Stop(header) => self.on_stop(&header),
                KernelEvent::OomVictim(header) => self.deaths.note_victim(header.pid),
                KernelEvent::Resident(resident) => self.on_resident(&resident),
                KernelEvent::Segment(segment) => self.deaths.counting.add_segment(&segment),
                KernelEvent::CensusEnd(header) => self.deaths.note_census(header.pid),
                KernelEvent::Exit(exit) => {
                    self.tick.events.extend(self.failures.settle_one(&exit.process));
                    self.processes.observe(&exit.process, exit.header.at);
                    if self.processes.is_current(&exit.process) {
                        self.statements.note_progress(exit.header.pid, &exit.process.statement, None);
                        self.on_exit(exit.header.pid, Some(exit.header.detail as i32), exit.header.at);
                    }
                }
            }
        }
    }

    /// Passes on what a capture says of its process, and returns its status entry.
    fn note_capture(&mut self, capture: &bpf::capture) -> Option<Status> {
        let attachment = &self.run.as_ref()?.attachment;
        let status = attachment.status_in(capture);
        self.processes.note_capture(
            capture,
            status.as_ref(),
            attachment.server().settings_from(capture.settings),
        );
        status
    }

    fn on_growth(&mut self, capture: &bpf::capture) {
        let Some((status, run)) = self.note_capture(capture).zip(self.run.as_ref()) else { return };
        let Some(process) = self.processes.get_mut(capture.header.pid) else { return };
        let contexts = run.attachment.contexts_in(capture);
        self.statements.note_growth(process, capture, &status, contexts, self.clock.at(capture.header.at));
        self.statements
            .note_settings(capture.header.pid, run.attachment.server().settings_from(capture.settings));
        if capture.is_worth_a_look() {
            // A worker's memory is added to its leader's plan.
            let pids = [Some(capture.header.pid), process.now.session.leader];
            pids.into_iter().flatten().for_each(|pid| self.watch.note_growth(pid));
            self.watch.set_blind(capture.header.pid, process.is_blind());
        }
        if capture.walk_was_cut_short() {
            self.schedule.inspect_now(&run.attachment.inspector, process, capture.process.private());
        }
    }

    fn on_creep(&mut self, header: &bpf::header) {
        if let Some((process, run)) = self.processes.at(header.pid, header.at).zip(self.run.as_ref()) {
            self.schedule.inspect_now(&run.attachment.inspector, process, header.detail);
        }
    }

    fn on_last_look(&mut self, capture: &bpf::capture) {
        let (pid, status) = (capture.header.pid, self.note_capture(capture));
        self.statements.note_progress(pid, &capture.process.statement, Some(capture.usage.work()));
        if let Some(status) = status.filter(|status| !status.activity.is_active()) {
            let ended = status.settled.unwrap_or(self.clock.at(capture.header.at));
            self.statements.leave(pid, Some(capture.process.private()), ended);
        }
    }

    fn last_state(&mut self, capture: &bpf::capture) -> Option<LastState> {
        self.note_capture(capture);
        let attachment = &self.run.as_ref()?.attachment;
        let (pid, figures) = (capture.header.pid, &capture.process.statement);
        let contexts = attachment.contexts_in(capture);
        self.statements.note_progress(pid, figures, Some(capture.usage.work()));
        self.statements.note_contexts(pid, figures.id, contexts.clone(), capture.private_if_walked());
        let state = self.processes.get(pid)?.last_state();
        let state = state.with_walk(capture, contexts, self.clock.at(capture.header.at));
        Some(self.statements.add_evidence(state, figures.id))
    }

    fn on_failed_allocation(&mut self, capture: &bpf::capture) {
        self.guard.note_failed_allocation();
        if let Some(state) = self.last_state(capture) {
            self.note_refused_block(capture.header.detail, &state);
            let what = EventKind::FailedAllocation { bytes: capture.header.detail, backend: Box::new(state) };
            let event = Event { at: self.clock.at(capture.header.at), what };
            self.tick.events.extend(self.failures.add(capture, event));
        }
    }

    fn on_stop(&mut self, header: &bpf::header) {
        let (host_total, host_available) = read_kubelets_view();
        let stop = ContainerStop {
            at: self.clock.at(header.at),
            signal: header.detail as i32,
            to_postmaster: Some(header.pid) == self.cluster.pid,
            in_pod: self.run.as_ref().is_some_and(|run| run.cgroups.pod_uid.is_some()),
            host_total,
            host_available,
        };
        if self.deaths.stopping.note(stop) {
            self.tick.events.push(Event { at: stop.at, what: EventKind::ContainerStop(stop) });
        }
    }

    fn on_resident(&mut self, resident: &bpf::resident) {
        let figures = &resident.process;
        if resident.is_member == 0 {
            return self.deaths.counting.add_outsider(resident);
        }
        self.processes.observe(figures, resident.header.at);
        let known = self.processes.get(figures.pid).map(|process| process.last_state());
        let known = known.unwrap_or(LastState { pid: figures.pid, ..LastState::default() });
        let state = LastState { counters: figures.update(&known.counters), ..known };
        let state = self.statements.add_evidence(state, figures.statement.id);
        let mapped = self
            .processes
            .get(figures.pid)
            .into_iter()
            .flat_map(|process| process.older_segments.iter().flatten());
        let older = mapped.filter(|segment| !self.sampler.knows_segment(segment.inode));
        self.deaths.counting.add_member(state, figures.statement.id, older);
    }

    fn on_statement_end(&mut self, end: &bpf::statement_end) {
        let pid = end.header.pid;
        if self.statements.current(pid) == Some(end.statement.id) {
            self.statements.note_progress(pid, &end.statement, Some(end.usage.work()));
            let ended = Time::from_postgres(end.ended as i64).unwrap_or(self.clock.at(end.header.at));
            self.statements.leave(pid, Some(end.header.detail), ended);
        }
    }

    fn on_stack(&mut self, head: &bpf::stack, bytes: &[u8]) {
        let Some(run) = &mut self.run else { return };
        let (pid, grown) = (head.header.pid, head.header.detail);
        let stack = run.stacks.resolve(pid, &head.registers, bytes);
        self.statements.note_stack(pid, head.statement, &stack, grown);
        self.growth.add(pid, stack.frames, grown);
    }

    /// `wait_status` is unknown where the process was only found to be gone.
    pub(super) fn on_exit(&mut self, pid: Pid, wait_status: Option<i32>, nanoseconds: u64) {
        let (postmaster, at) = (self.cluster.pid, self.clock.at(nanoseconds));
        self.statements.leave(pid, None, at);
        self.deaths.note_exit(pid, wait_status, nanoseconds, &self.processes, postmaster);
        self.processes.retire(pid, at);
        self.hardware_watch.forget(pid);
        self.watch.forget(pid);
        if let Some(run) = &mut self.run {
            run.stacks.forget(pid);
        }
        if Some(pid) == postmaster && std::mem::take(&mut self.cluster.up) {
            self.tick.events.push(Event { at, what: EventKind::PostmasterExited { postmaster: pid } });
        }
    }
}
