//! Turns the processes that one crash took into deaths, with the census if memory was the cause.

use std::{cmp::Reverse, time::Instant};

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::census::{Count, Surroundings};
use crate::{
    domain::{
        records::{Cause, ContainerStop, ContextTotal, Death, Event, EventKind, LastState, Pid},
        units::Time,
    },
    observe::kernel::{LoggedKill, bpf},
};

const MOST_OTHERS: usize = 10;
const MOST_CONTEXTS: usize = 12;

/// A process that a signal has ended.
pub struct Fallen {
    /// When the signal was sent, in nanoseconds since boot.
    pub signalled: u64,
    pub exited: Time,
    pub death: Death,
}

impl Fallen {
    /// The processes whose OOM kill would explain this death: itself and, for a SIGKILL from the kernel, the sender.
    /// That may be the container's first process, whose end takes all the others.
    pub fn killed_pids(&self) -> Vec<Pid> {
        let Death { cause, sender, victim, .. } = &self.death;
        let sender = sender.iter().filter(|sender| *cause == Cause::OomKill && !sender.is_oom_daemon);
        sender.map(|sender| sender.pid).chain([victim.pid]).collect()
    }
}

/// Deaths that are not yet recorded, because the kernel's report and the other exits are still to come.
pub struct Crash {
    /// When the first of its deaths was noticed, and when the latest.
    pub noticed: Instant,
    pub last_noticed: Instant,
    pub fallen: Vec<Fallen>,
    /// Every process that the cluster had.
    pub members: FxHashMap<Pid, LastState>,
    pub took_postmaster: bool,
    /// Set if a container runtime had just sent SIGKILL.
    pub stop: Option<ContainerStop>,
    /// It took only processes that were already being ended for an earlier crash, and so is a part of that one.
    pub is_aftermath: bool,
}

impl LastState {
    /// Puts in the contexts that BPF walked at the instant, if it got through them or there are no others.
    pub(super) fn with_walk(mut self, capture: &bpf::capture, walked: Vec<ContextTotal>, at: Time) -> Self {
        if capture.walked_all_contexts() {
            (self.contexts, self.contexts_from) = (walked, None);
        } else {
            self.add_contexts(walked, at);
        }
        ContextTotal::keep_largest(&mut self.contexts, MOST_CONTEXTS);
        self
    }

    /// Adds a reading from the time `at` that is older or was cut short, so that each figure is a lower bound.
    pub(super) fn add_contexts(&mut self, more: Vec<ContextTotal>, at: Time) {
        let named = std::mem::take(&mut self.contexts).into_iter().chain(more).filter(ContextTotal::is_named);
        let largest = named.into_grouping_map_by(|context| context.name.clone());
        self.contexts =
            ContextTotal::by_name(largest.max_by_key(|_, context| context.total_bytes).into_values());
        ContextTotal::keep_largest(&mut self.contexts, MOST_CONTEXTS);
        self.contexts_from = self.contexts_from.or(Some(at));
    }
}

pub(super) fn shorten(state: &mut LastState) {
    ContextTotal::keep_largest(&mut state.contexts, MOST_CONTEXTS);
}

impl Crash {
    /// Takes out the processes that one kill took, and returns one death for them all. Its victim is the one that
    /// the kernel has `chosen`. Where a whole cgroup was killed for no one of them, the largest stands for it.
    fn take_shared_fate(&mut self, chosen: Option<Pid>) -> Option<Fallen> {
        let together = self.fallen.extract_if(.., |Fallen { death, .. }| {
            death.cause == Cause::OomKill || self.took_postmaster && death.signal == Some(libc::SIGKILL)
        });
        let together = together.collect_vec();
        let also_killed = (together.len() > 1).then(|| together.len() as u64 - 1);
        let mut first = together.into_iter().min_by_key(|Fallen { death, signalled, .. }| {
            let is_chosen = Some(death.victim.pid) == chosen && !death.is_by_oom_daemon();
            let size = (death.cause == Cause::OomKill).then(|| death.victim.counters.private());
            (!is_chosen, Reverse(size), *signalled)
        })?;
        first.death.also_killed = also_killed;
        Some(first)
    }

    fn add_census(
        &self,
        death: &mut Death,
        count: Option<Count>,
        kill: Option<LoggedKill>,
        around: &Surroundings,
    ) {
        let mut count = count.unwrap_or_else(|| Count::from_log(self.members.clone(), kill.as_ref()));
        self.members.values().for_each(|state| count.refine(state));
        count.members.values_mut().for_each(shorten);
        count.members.get(&death.victim.pid).into_iter().for_each(|state| death.victim.clone_from(state));
        let ours: FxHashSet<Pid> = count.members.keys().chain(self.members.keys()).copied().collect();
        let census = count.into_census(around, kill.as_ref());
        death.kernel = kill.map(|LoggedKill { mut report, .. }| {
            report.cgroup.clone_from(&census.cgroup);
            report.limit = census.cgroup.as_ref().map(|_| census.limit);
            for task in report.tasks.iter_mut().chain([&mut report.victim]) {
                task.ours = ours.contains(&task.pid);
            }
            report
        });
        death.census = Some(Box::new(census));
    }

    /// One event for each death. `is_confirmed` says whether the kernel has called a process an OOM victim.
    /// `counted` is the hooks' census, with the victim that it was taken for.
    pub fn conclude(
        mut self,
        is_confirmed: impl Fn(Pid) -> bool,
        kill: Option<LoggedKill>,
        counted: Option<(Count, Pid)>,
        around: &Surroundings,
    ) -> Vec<Event> {
        for fallen in &mut self.fallen {
            let is_confirmed = fallen.killed_pids().into_iter().any(&is_confirmed);
            let death = &mut fallen.death;
            shorten(&mut death.victim);
            death.in_pod = around.in_pod;
            if death.cause == Cause::OomKill && !death.is_by_oom_daemon() && !is_confirmed {
                death.cause = Cause::Killed;
                death.ended_with_container = self.took_postmaster && death.sender.is_some();
            }
        }
        let (count, first_doomed) = counted.unzip();
        let chosen = kill.as_ref().map(|kill| kill.report.victim.pid).or(first_doomed);
        if let Some(mut first) = self.take_shared_fate(chosen) {
            if first.death.cause == Cause::OomKill && !self.is_aftermath {
                self.add_census(&mut first.death, count, kill, around);
            }
            let death = &mut first.death;
            match death.cause {
                Cause::OomKill => {
                    death.is_group_kill =
                        self.took_postmaster && around.kills_as_group && !death.is_by_oom_daemon()
                }
                _ => death.stop = self.stop,
            }
            self.fallen.push(first);
        }

        self.fallen.sort_by_key(|fallen| fallen.exited);
        self.fallen.iter().for_each(|fallen| drop(self.members.remove(&fallen.death.victim.pid)));
        let size = |state: &LastState| (state.counters.private(), Reverse(state.pid));
        let largest = self.members.into_values().k_largest_by_key(MOST_OTHERS, size);
        let mut others = (!self.is_aftermath).then(|| largest.update(shorten).collect());
        let event = |Fallen { exited, death, .. }| Event {
            at: exited,
            what: EventKind::Death(Box::new(Death { others: others.take(), ..death })),
        };
        self.fallen.into_iter().map(event).collect()
    }
}
