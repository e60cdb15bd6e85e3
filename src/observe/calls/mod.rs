//! Call tracing: one window in which uprobes count every call to an allocator.

mod leaks;
mod methods;
mod placement;
mod plan;
mod results;
mod summary;
pub mod trial;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use libbpf_rs::Link;
use procfs::process::Process;
use rustc_hash::FxHashMap;

use self::{leaks::Hunt, plan::Plan};
use crate::{
    domain::{
        records::{Level, Pid, Trace},
        text::Text,
        units::{MB, Time, size},
    },
    observe::{
        heap::Books,
        inspect::Inspector,
        kernel::{Cgroups, Clock, read_host, uprobes::Uprobes},
        process::{Maps, read_stat},
        stacks::{Stack, Stacks},
    },
};

/// Each attachment holds up every `fork` on the host for a moment, so a window makes only so many.
pub const MOST_BACKENDS: usize = 64;
/// The time that tracing may always cost a backend, on top of its budget's share of the elapsed time.
const ALLOWANCE: Duration = Duration::from_secs(1);
/// The probes go on costing while they are being removed.
const TIME_TO_CLOSE: Duration = Duration::from_millis(50);
/// A leak hunt waits this long at its end, so that what was only in passing use has been freed.
const TIME_TO_SETTLE: Duration = Duration::from_millis(300);
const LONGEST_WAIT: Duration = Duration::from_millis(100);
/// How often a leak hunt looks whether the probes' table is filling.
const BETWEEN_COLLECTIONS: Duration = Duration::from_millis(20);

const NO_RETURN_PROBES: &str = "on this kernel, return probes kill processes under seccomp";

#[derive(Clone, Copy, Debug)]
pub struct TraceOptions {
    pub level: Level,
    pub duration: Option<Duration>,
    /// The share of the elapsed time that tracing may cost a backend.
    pub budget: Option<f64>,
}

impl TraceOptions {
    pub const DEFAULT_BUDGET: f64 = 0.1;
}

pub struct Window {
    options: TraceOptions,
    postmaster: Pid,
    inspector: Arc<Inspector>,
    plan: Plan,
    /// This field comes before `uprobes`, so that the probes are removed before their programs.
    links: Vec<Link>,
    uprobes: Uprobes,
    stacks: Stacks,
    /// The stack of each call path, by the path's id.
    paths: FxHashMap<u64, Stack>,
    hunt: Option<Hunt>,
    /// The names of contexts, by the name's address.
    context_names: FxHashMap<u64, Text>,
    opened: Instant,
    trace: Trace,
}

/// Attaching locks every process that maps the file, and one that waits for memory keeps the rest waiting.
fn check_pressure(postmaster: Pid) -> Result<()> {
    let limit = read_host(&Cgroups::of(postmaster), None).limit;
    let stalled = limit.pressure.unwrap_or(0.0);
    ensure!(
        stalled < 10.0 && limit.headroom() > (limit.bytes / 20).min(256 * MB),
        "the {} is under memory pressure ({} left, stalled {stalled:.0}% of the time), and attaching probes \
         could stall it further: try again once it has eased",
        limit.name(),
        size(limit.headroom()),
    );
    Ok(())
}

/// A child inherits its parent's breakpoints, and then pays for them outside any budget.
pub fn check_traceable(pid: Pid, postmaster: Pid) -> Result<()> {
    ensure!(
        pid != postmaster,
        "{pid} is the postmaster, whose probes every new backend would inherit: choose a backend"
    );
    let is_backend = read_stat(pid).is_some_and(|stat| stat.ppid as Pid == postmaster);
    ensure!(is_backend, "backend {pid} has exited");
    Ok(())
}

impl Window {
    /// Attaches to `backends` and starts counting.
    pub fn open(
        options: TraceOptions,
        inspector: Arc<Inspector>,
        postmaster: Pid,
        backends: &[Pid],
    ) -> Result<Self> {
        if let [only] = backends {
            check_traceable(*only, postmaster)?;
        }
        check_pressure(postmaster)?;
        let server = &inspector.server;
        let status = Process::new(postmaster as i32)?.status()?;
        // malloc is called from deeper down in the code that matters than palloc is.
        let path_words = if options.level == Level::Palloc { 16 } else { 48 };
        let costs = trial::run(status.seccomp.is_some_and(|mode| mode != 0), path_words)?;

        let image = match options.level {
            Level::Malloc | Level::Leaks => {
                inspector.allocator.image.clone().context("the binary that defines malloc cannot be read")?
            }
            Level::Palloc => server.image.clone(),
        };
        let hunts_leaks = options.level == Level::Leaks;
        let reads_books = hunts_leaks && matches!(inspector.allocator.books, Some(Books::Glibc(_)));
        let plan = Plan::new(options.level, image, costs.returning.is_some(), reads_books)?;
        ensure!(!hunts_leaks || plan.sees_blocks(), "leaks cannot be traced here: {NO_RETURN_PROBES}");
        ensure!(!plan.probes.is_empty(), "none of the functions to trace is exported: try the other --level");
        let mut uprobes = Uprobes::load(&server.layout.offsets, |constants| {
            constants.hunts_leaks = hunts_leaks;
            constants.current_context = server.address("CurrentMemoryContext");
            constants.levels_below_tracer = status.nspid.map_or(0, |pids| pids.len() as u32 - 1);
            constants.path_words = path_words;
            if plan.probes.iter().any(|probe| probe.by_caller) {
                constants.resizer_start = plan.resizers.clone().map(|extent| extent.start);
                constants.resizer_size =
                    plan.resizers.clone().map(|extent| extent.end.wrapping_sub(extent.start));
            }
        })?;
        uprobes.define_sites(&plan.probes.iter().map(|probe| probe.site(costs.of(probe))).collect_vec())?;

        let notes = [
            (!plan.missing.is_empty())
                .then(|| format!("Not traced, for want of a symbol: {}", plan.missing.join(", "))),
            (costs.returning.is_none() && options.level != Level::Palloc).then(|| {
                let of_what = if hunts_leaks { " from other functions than malloc" } else { "" };
                format!("What is outstanding{of_what} is unknown: {NO_RETURN_PROBES}")
            }),
        ];
        let mut window = Self {
            options,
            postmaster,
            stacks: Stacks::new(postmaster, server.file_name.clone()),
            inspector,
            plan,
            links: Vec::new(),
            uprobes,
            paths: FxHashMap::default(),
            hunt: hunts_leaks.then(|| Hunt::new(reads_books)),
            context_names: FxHashMap::default(),
            opened: Instant::now(),
            trace: Trace {
                level: options.level,
                pids: Vec::new(),
                started: Time::now(),
                covered_seconds: 0.0,
                ended: None,
                calls: Default::default(),
                bytes: 0,
                sizes: Vec::new(),
                contexts: Vec::new(),
                stacks: Vec::new(),
                notes: notes.into_iter().flatten().map(Text::from).collect(),
            },
        };
        let failures = backends.iter().filter_map(|pid| window.add(*pid).err()).collect_vec();
        if window.trace.pids.is_empty()
            && let Some(error) = failures.into_iter().next()
        {
            return Err(error);
        }
        window.stacks.prepare();
        window.uprobes.globals().enabled = 1;
        (window.opened, window.trace.started) = (Instant::now(), Time::now().whole_milliseconds());
        Ok(window)
    }

    pub fn add(&mut self, pid: Pid) -> Result<()> {
        check_traceable(pid, self.postmaster)?;
        if self.trace.pids.len() >= MOST_BACKENDS {
            let note = Text::from(format!(
                "Only {MOST_BACKENDS} backends are traced in one window, the busiest first"
            ));
            if !self.trace.notes.contains(&note) {
                self.trace.notes.push(note);
            }
            return Ok(());
        }
        self.uprobes.mark_code(&Maps::read(pid).unwrap_or_default());
        // Return probes are attached first, so that every call that is seen to start is also seen to end.
        for at_return in [true, false] {
            let probes = self.plan.probes.iter().filter(|probe| probe.returns || !at_return);
            let addresses = probes.map(|probe| probe.address).collect_vec();
            let links = self.uprobes.attach(pid, &self.plan.image, &addresses, at_return);
            self.links.extend(links.with_context(|| format!("cannot attach probes to process {pid}"))?);
        }
        self.trace.pids.push(pid);
        Ok(())
    }

    fn unwind_new_paths(&mut self, patience: Duration) {
        let spaces_before = self.stacks.loads();
        for (head, bytes) in self.uprobes.take_stacks(patience) {
            self.paths
                .insert(head.header.detail, self.stacks.resolve(head.header.pid, &head.registers, &bytes));
        }
        // A stack has shown code that was not known, as when a backend loads a library.
        if self.stacks.loads() > spaces_before {
            for pid in &self.trace.pids {
                self.uprobes.mark_code(&Maps::read(*pid).unwrap_or_default());
            }
        }
    }

    fn pass_time(&mut self, time: Duration) {
        let until = Instant::now() + time;
        while let Some(patience) = until.checked_duration_since(Instant::now()) {
            self.unwind_new_paths(patience.clamp(Duration::from_millis(1), BETWEEN_COLLECTIONS));
            if let Some(Err(error)) = self.hunt.as_mut().map(|hunt| hunt.keep_up(&mut self.uprobes)) {
                log::debug!("the blocks of a leak hunt: {error:#}");
            }
        }
    }

    /// What the backend that has lost the most time may still lose.
    fn budget_left(&self) -> Option<Duration> {
        let allowed = ALLOWANCE + self.opened.elapsed().mul_f64(self.options.budget?);
        // A cost that cannot be read cannot be kept within a budget.
        let Ok(threads) = self.uprobes.threads() else { return Some(Duration::ZERO) };
        let by_backend = threads.into_iter().map(|thread| (thread.pid, thread.cost_ns));
        let worst = by_backend.into_grouping_map().sum().into_values().max().unwrap_or(0);
        let to_settle = if self.hunt.is_some() { TIME_TO_SETTLE } else { Duration::ZERO };
        Some(allowed.saturating_sub(Duration::from_nanos(worst) + to_settle + TIME_TO_CLOSE))
    }

    /// Lets a moment pass. Returns why the window has to close, if it has to.
    pub fn wait(&mut self) -> Option<&'static str> {
        let time_left = self.options.duration.map(|duration| duration.saturating_sub(self.opened.elapsed()));
        let mut wait = LONGEST_WAIT;
        // A backend cannot lose time faster than time passes, so it is safe to wait for as long as is left.
        for (left, reason) in
            [(time_left, "its duration was up"), (self.budget_left(), "its budget was spent")]
        {
            if left == Some(Duration::ZERO) {
                return Some(reason);
            }
            wait = wait.min(left.unwrap_or(wait));
        }
        self.pass_time(wait);
        None
    }

    fn covered_seconds(&self) -> f64 {
        self.opened.elapsed().as_millis() as f64 / 1e3
    }

    pub fn so_far(&mut self) -> Result<Trace> {
        self.trace.covered_seconds = self.covered_seconds();
        let settled = Clock::nanoseconds().saturating_sub(TIME_TO_SETTLE.as_nanos() as u64);
        let (kept, counts) = (self.kept(settled)?, self.counts()?);
        self.summarise(counts, kept, 50)
    }

    pub fn close(mut self, reason: &str) -> Result<Trace> {
        self.uprobes.globals().enabled = self.hunt.is_some().into();
        self.trace.covered_seconds = self.covered_seconds();
        self.trace.ended = Some(reason.into());
        let (end, counts) = (Clock::nanoseconds(), self.counts()?);
        // A hunt's probes stay until the heap has been read, to tell of blocks that are handed out again.
        let hunted = self.hunt.is_some().then(|| {
            self.pass_time(TIME_TO_SETTLE);
            self.kept(end)
        });
        // Entry probes go first, and side by side: each removal waits for every CPU.
        std::thread::scope(|scope| {
            let chunk = self.links.len().div_ceil(16).max(1);
            for links in &self.links.drain(..).rev().chunks(chunk) {
                let links = links.collect_vec();
                scope.spawn(move || drop(links));
            }
        });
        self.unwind_new_paths(Duration::ZERO);
        let kept = hunted.unwrap_or_else(|| self.kept(end))?;
        self.stacks.look_up_lines(self.paths.values());
        self.summarise(counts, kept, 500)
    }
}
