//! Watches one cluster, and turns all that it learns into the stream of ticks.

mod budget;
mod caps;
mod census;
mod crash;
mod deaths;
mod failures;
mod growth;
mod guarding;
mod hardware_watch;
mod hooks;
mod looks;
mod open_statement;
mod parallel_plan;
mod pressure;
mod processes;
mod runner;
mod sampling;
mod schedule;
mod search;
mod statements;
mod tracing;
mod tracked;
mod watch;
mod worker;

use std::time::{Duration, Instant};

use anyhow::Result;
use itertools::Itertools;

pub use self::runner::{Command, Feed};
use self::{
    census::Surroundings, deaths::Deaths, failures::Failures, growth::GrowthByStack, guarding::Guarding,
    hardware_watch::HardwareWatch, processes::Processes, schedule::Schedule, statements::Statements,
    tracing::Tracing, watch::Watch,
};
use crate::{
    domain::{
        guard::{Policy, Rules},
        records::{ClockSteps, Cluster, Event, EventKind, Host, Shared, Tick},
        sql::Disclosure,
        text::Text,
        units::{MB, Total, span},
    },
    observe::{
        calls::TraceOptions,
        inspect::Attachment,
        kernel::{Cgroups, Clock, CounterSet, Polling, Sampler, Tracer, cpu_time, read_host},
        stacks::Stacks,
        target::{POD_LOGS, Target},
    },
};

/// How often the slower facts are read again, and every process whether or not it seems changed.
const BETWEEN_SURVEYS: Duration = Duration::from_secs(10);
/// How long a tick waits for its inspections. Those that take longer go into a later one.
const PATIENCE: Duration = Duration::from_millis(40);
/// A snapshot waits for every inspection. Each of those has a time limit of its own.
const SNAPSHOT_PATIENCE: Duration = Duration::from_secs(3600);

/// A smaller rise and fall between two ticks is not recorded.
const NOTABLE_SPIKE: u64 = 4 * MB;

#[derive(Clone, Debug)]
pub struct Options {
    pub target: Target,
    pub disclosure: Disclosure,
    pub interval: Duration,
    pub use_bpf: bool,
    pub counters: CounterSet,
    /// Traces the whole cluster from the start.
    pub trace: Option<TraceOptions>,
    pub guard: Rules,
    /// Makes what chooses for the guard.
    pub policy: fn(Rules) -> Box<dyn Policy>,
}

/// One run of a postmaster.
struct PostmasterRun {
    attachment: Attachment,
    stacks: Stacks,
    cgroups: Cgroups,
}

pub struct Collector {
    options: Options,
    clock: Clock,
    clock_steps: ClockSteps,
    sampler: Box<dyn Sampler>,
    /// It is kept after the postmaster has exited, because its backends' exits are still to be handled.
    run: Option<PostmasterRun>,
    /// Since when every attempt to attach has failed.
    failing_since: Option<Instant>,
    search_cost: Duration,
    /// Since when the cluster has been up without status entries.
    starting_since: Option<Instant>,
    processes: Processes,
    schedule: Schedule,
    watch: Watch,
    statements: Statements,
    growth: GrowthByStack,
    deaths: Deaths,
    failures: Failures,
    guard: Guarding,
    hardware_watch: HardwareWatch,
    tracing: Option<Tracing>,
    /// What cannot be measured on this host, whichever cluster is attached.
    missing: Vec<Text>,
    cluster: Cluster,
    shared: Option<Shared>,
    surveyed: Option<Instant>,
    /// The next tick, as far as it has been filled.
    tick: Tick,
    /// The cluster and its shared memory as they were last recorded.
    recorded: (Cluster, Option<Shared>),
    lost_events: u64,
    cpu_time: Duration,
}

impl Collector {
    pub fn new(options: Options) -> Result<Self> {
        let clock = Clock::new();
        let found = options.target.find()?;
        let tracer = if options.use_bpf {
            Tracer::load().map_err(|error| format!("{error:#}"))
        } else {
            Err("--no-bpf".into())
        };
        let missing = tracer.as_ref().err().map(|reason| {
            format!(
                "Short-lived backends, peaks between ticks, stacks and the state at a death are missing \
                 without BPF: {reason}"
            )
        });
        let hardware_watch = HardwareWatch::new(options.counters, clock.now());
        let mut collector = Self {
            cluster: Cluster {
                no_hardware: hardware_watch.unavailable.clone(),
                hooked: tracer.is_ok(),
                counts_tlb_flushes: tracer.is_ok() && cfg!(target_arch = "x86_64"),
                ..Cluster::default()
            },
            sampler: match tracer {
                Ok(tracer) => Box::new(tracer),
                Err(_) => Box::new(Polling::default()),
            },
            guard: Guarding::new((options.policy)(options.guard.clone())),
            options,
            clock_steps: ClockSteps::default(),
            run: None,
            failing_since: None,
            search_cost: Duration::ZERO,
            starting_since: None,
            processes: Processes::new(clock.clone()),
            schedule: Schedule::start(),
            watch: Watch::start(),
            statements: Statements::default(),
            growth: GrowthByStack::default(),
            deaths: Deaths::new(clock.clone()),
            failures: Failures::default(),
            clock,
            hardware_watch,
            tracing: None,
            missing: missing.into_iter().map(Text::from).collect(),
            shared: None,
            surveyed: None,
            tick: Tick::default(),
            recorded: Default::default(),
            lost_events: 0,
            cpu_time: cpu_time(true),
        };
        if let Err(reason) = collector.deaths.open_log() {
            collector
                .missing
                .push(format!("The kernel's own account of an OOM kill is missing: {reason}").into());
        }
        if let Some(postmaster) = found {
            collector.attach(postmaster)?;
        }
        Ok(collector)
    }

    fn announce(&mut self, what: EventKind) {
        self.tick.events.push(Event { at: self.clock.now(), what });
    }

    fn notify(&mut self, message: String) {
        self.announce(EventKind::Notice(message.into()));
    }

    /// Follows a step of the clock at once, because PostgreSQL's own times and its log's do.
    fn follow_clock(&mut self) {
        let Some(step) = self.clock.follow_step() else { return };
        let ClockSteps { count, milliseconds } = self.clock_steps;
        self.clock_steps = ClockSteps { count: count + 1, milliseconds: milliseconds + step };
        self.hardware_watch.restart();
        let (direction, amount) =
            (if step < 0 { "back" } else { "forward" }, Duration::from_millis(step.unsigned_abs()));
        self.notify(format!("The clock was set {direction} by {}", span(amount)));
    }

    fn survey(&mut self, is_due: bool) {
        let (true, Some(PostmasterRun { attachment, cgroups, .. })) = (self.cluster.up, &self.run) else {
            self.cluster.missing.clone_from(&self.missing);
            self.shared = self.shared.take().map(|_| Shared::default());
            return;
        };
        if is_due {
            let gaps = [
                cgroups.is_hidden.then(|| {
                    "The limit of the cluster's cgroup is missing: mount the host's /sys/fs/cgroup".to_owned()
                }),
                (cgroups.pod_uid.is_some() && attachment.postmaster.pod.is_none())
                    .then(|| format!("The name of the pod is missing: mount the node's {POD_LOGS}")),
            ];
            let missing =
                self.missing.iter().cloned().chain(gaps.into_iter().flatten().map(Text::from)).collect();
            self.cluster = attachment.describe(Cluster { missing, ..self.cluster.clone() });
        }
        match &attachment.shared {
            Some(segment) if is_due || self.shared.as_ref().is_none_or(|shared| shared.size == 0) => {
                self.shared = segment.describe(&attachment.layout().offsets).or(self.shared.take());
            }
            _ => self.measure_shared_memory(),
        }
    }

    /// Reads how much of the main segment has been touched.
    fn measure_shared_memory(&mut self) {
        let segment = self.run.as_ref().and_then(|run| run.attachment.shared.as_ref());
        if let (true, Some(segment), Some(shared @ Shared { size: 1.., .. })) =
            (self.cluster.up, segment, &mut self.shared)
        {
            shared.allocated = segment.allocated().unwrap_or(shared.allocated);
        }
    }

    /// The hooks measure the segments that they saw being mapped. Older ones are known from inspections.
    fn in_older_segments(&self) -> u64 {
        let mapped = self
            .processes
            .iter()
            .flat_map(|process| process.older_segments.iter().flatten())
            .unique_by(|segment| segment.inode);
        mapped
            .filter(|segment| !self.sampler.knows_segment(segment.inode))
            .map(|segment| segment.bytes)
            .total()
    }

    fn read_host(&self) -> Host {
        let no_cgroups = Cgroups::default();
        read_host(self.run.as_ref().map_or(&no_cgroups, |run| &run.cgroups), self.cluster.running_pid())
    }

    fn collect(&mut self, kind: TickKind) -> Result<Tick> {
        let began = Instant::now();
        self.handle_kernel_events();
        let lost_events = self.sampler.lost_events();
        let survey_is_due = self.surveyed.is_none_or(|at| at.elapsed() >= BETWEEN_SURVEYS);
        if survey_is_due {
            self.surveyed = Some(began);
        }
        self.handle_inspections(began);
        self.sample_processes(
            survey_is_due || lost_events != self.lost_events || self.processes.any_unseen(),
        )?;
        let dynamic_shared = self.sampler.dynamic_shared();
        let spike = self.take_spike(dynamic_shared.unwrap_or(0));
        if self.cluster.up
            && let Some(PostmasterRun { attachment, .. }) = &self.run
        {
            let (inspector, postmaster) = (&attachment.inspector, attachment.postmaster.pid);
            self.schedule.start_round(
                inspector,
                postmaster,
                self.processes.iter_mut(),
                kind == TickKind::Complete,
            );
        }
        self.survey(survey_is_due);
        let host = self.read_host();
        if let Some((shared, run)) =
            self.shared.as_ref().filter(|shared| shared.size > 0).zip(self.run.as_ref())
        {
            self.deaths.note_surroundings(Surroundings::new(&host, shared, &run.cgroups));
        }
        if kind == TickKind::Usual {
            if self.options.guard.acts() && self.cluster.up {
                self.start_keeper();
            }
            self.consult_guard(&host);
        }
        self.hardware_watch.update(&mut self.processes, self.clock.now());
        let patience = match kind {
            TickKind::Complete => SNAPSHOT_PATIENCE,
            TickKind::Usual if self.options.guard.acts() && self.guard.is_hurried() => Duration::ZERO,
            _ => PATIENCE,
        };
        self.handle_inspections(Instant::now() + patience);
        self.guard.has_news = false;
        self.follow_trace(kind == TickKind::Last);

        let at = self.clock.now();
        let mut tick = std::mem::take(&mut self.tick);
        tick.events.extend(self.deaths.take_events(&self.processes, kind != TickKind::Usual));
        if kind != TickKind::Usual {
            tick.events.extend(self.failures.take_all());
        }
        tick.events.sort_by_key(|event| event.at);
        let (cluster, shared) =
            std::mem::replace(&mut self.recorded, (self.cluster.clone(), self.shared.clone()));
        let cpu_before = std::mem::replace(&mut self.cpu_time, cpu_time(true));
        let (statements, more_statements) = self.statements.take_records(|pid| self.processes.get(pid));
        Ok(Tick {
            at,
            clock_steps: self.clock_steps,
            cluster: (cluster != self.cluster).then(|| self.cluster.clone()),
            shared: if shared == self.shared { None } else { self.shared.clone() },
            host: Some(host),
            dynamic_shared: dynamic_shared.map(|bytes| bytes.saturating_add(self.in_older_segments())),
            spike: (spike >= NOTABLE_SPIKE).then_some(spike),
            statements,
            more_statements,
            backends: self.processes.take_updates(),
            growth: self.growth.take(),
            lost_events: lost_events - std::mem::replace(&mut self.lost_events, lost_events),
            cost_us: (self.cpu_time - cpu_before).as_micros() as u64,
            ..tick
        })
    }

    /// One tick for which every process has been inspected, however long that takes.
    pub fn snapshot(&mut self) -> Result<Tick> {
        self.schedule.use_more_cpus();
        self.collect(TickKind::Complete)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum TickKind {
    Usual,
    Complete,
    Last,
}
