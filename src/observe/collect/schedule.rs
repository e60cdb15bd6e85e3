//! Decides which processes to inspect, within a CPU budget, and has another thread do it.

use std::{
    cmp::Reverse,
    sync::Arc,
    time::{Duration, Instant},
};

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{
    budget::Budget,
    tracked::TrackedProcess,
    worker::{Ending, Worker},
};
use crate::{
    domain::{
        records::{Activity, Backend, Pid},
        threads,
        units::{MB, Time},
    },
    observe::{
        inspect::{Inspection, Inspector},
        postgres::temp_files,
        process::Fault,
    },
};

/// What a process that has never been inspected is taken to cost.
const USUAL_COST: Duration = Duration::from_millis(1);
/// A process is left alone for this many times as long as its last inspection took.
const REST: u32 = 20;
/// Or for this many, once it has changed by an eighth.
const SHORT_REST: u32 = 4;
/// A process that wakes without running a statement changes little, so it is inspected only this often.
const BACKGROUND_PERIOD: Duration = Duration::from_secs(600);
/// What an inspection that panicked or blocked is taken to have cost, so that the next waits a little.
const ABANDONED_COST: Duration = Duration::from_millis(200);
/// A new process that is smaller than this waits its turn for a first inspection.
const LARGE_NEWCOMER: u64 = 8 * MB;
/// No inspection is started between ticks while this many are waiting.
const MOST_HURRIED: usize = 4;
const BETWEEN_TROUBLES: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
enum FoundState {
    /// Between statements, after the one that began at this time if it had run any.
    AtRest(Option<Time>),
    Changing,
}

impl FoundState {
    fn of(activity: &Activity) -> Self {
        // On an unknown major, a session has a statement but no state or time that would tell it from the next.
        let is_unknown = activity.state.is_none() && activity.query.is_some();
        if activity.is_active() || is_unknown { Self::Changing } else { Self::AtRest(activity.started) }
    }
}

/// What the schedule remembers of a process's last inspection.
#[derive(Clone, Copy)]
pub struct LastInspection {
    at: Instant,
    private: u64,
    virtual_size: u64,
    found: FoundState,
    pub cost: Duration,
    /// The process has used CPU time since.
    pub ran: bool,
}

impl LastInspection {
    fn is_large(&self, change: u64) -> bool {
        change >= MB.max(self.private / 50)
    }

    fn has_rested(&self, change: u64) -> bool {
        self.at.elapsed() >= self.cost * if change >= self.private / 8 { SHORT_REST } else { REST }
    }

    /// Asks for another, after an inspection that found things torn.
    pub fn repeat(&mut self) {
        (self.ran, self.found) = (true, FoundState::Changing);
    }
}

/// For the processes whose size has changed.
const BUDGET_FOR_CHANGES: Budget = Budget::new(0.05, 0.5);
/// For the first inspection of the processes that were there before the tracer. Until then, their memory is unexplained.
const BUDGET_FOR_CATCHING_UP: Budget = Budget::new(0.75, 0.75);
/// For those that have only run, which take turns.
const BUDGET_FOR_TURNS: Budget = Budget::new(0.002, 0.05);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum InspectionPriority {
    /// Its size has changed: the largest change first.
    Changed(Reverse<u64>),
    /// It was there before the tracer, and has not been inspected: the largest first.
    Unseen(Reverse<u64>),
    /// It has run without changing size. A leak can still be filling retained memory. The longest waiting
    /// goes first.
    Ran(Option<Instant>),
}

impl InspectionPriority {
    fn budget(self) -> usize {
        match self {
            Self::Changed(_) => 0,
            Self::Unseen(_) => 1,
            Self::Ran(_) => 2,
        }
    }
}

#[derive(Clone)]
enum Job {
    TempFiles(Pid),
    Inspect { inspector: Arc<Inspector>, pid: Pid, known_other: u64, priority: InspectionPriority },
}

pub enum Outcome {
    TempFiles(FxHashMap<Pid, u64>),
    Inspected(Box<Inspection>),
    /// A message for the user about a job that was given up.
    Trouble(String),
}

impl Job {
    fn run(&self) -> Outcome {
        match self {
            Self::TempFiles(postmaster) => Outcome::TempFiles(temp_files(*postmaster)),
            Self::Inspect { inspector, pid, known_other, .. } => {
                Outcome::Inspected(Box::new(inspector.inspect(*pid, *known_other)))
            }
        }
    }
}

pub struct Schedule {
    worker: Worker<Job, Outcome>,
    /// Outcomes that `next_outcome` has yet to return.
    pending: Vec<Outcome>,
    last_trouble: Option<Instant>,
    /// By `InspectionPriority::budget`.
    budgets: [Budget; 3],
    earned_until: Instant,
}

/// Returns nothing if the process needs no inspection now. `at_start` is set for one that predates the tracer.
fn priority_of(process: &TrackedProcess, at_start: bool) -> Option<InspectionPriority> {
    let counters = &process.now.counters;
    let Some(last) = process.last_inspection else {
        return Some(if at_start {
            InspectionPriority::Unseen(Reverse(counters.private()))
        } else if counters.private() > LARGE_NEWCOMER {
            InspectionPriority::Changed(Reverse(counters.private()))
        } else {
            InspectionPriority::Ran(None)
        });
    };
    // Dynamic shared memory shows only in the size of the address space.
    let change =
        last.private.abs_diff(counters.private()).max(last.virtual_size.abs_diff(counters.virtual_size));
    let changed = last.is_large(change);
    if !changed && !last.ran || !last.has_rested(change) {
        None
    } else if changed {
        Some(InspectionPriority::Changed(Reverse(change)))
    } else {
        let is_due = last.found != FoundState::AtRest(process.now.activity.started)
            || last.at.elapsed() > BACKGROUND_PERIOD;
        is_due.then_some(InspectionPriority::Ran(Some(last.at)))
    }
}

impl Schedule {
    pub fn start() -> Self {
        Self {
            worker: Worker::new("inspector", Job::run),
            pending: Vec::new(),
            last_trouble: None,
            budgets: [BUDGET_FOR_CHANGES, BUDGET_FOR_CATCHING_UP, BUDGET_FOR_TURNS],
            earned_until: Instant::now(),
        }
    }

    fn inspect(
        &mut self,
        inspector: &Arc<Inspector>,
        process: &mut TrackedProcess,
        priority: InspectionPriority,
    ) {
        if self.worker.blocked().any(|job| matches!(job, Job::Inspect { pid, .. } if *pid == process.now.pid))
        {
            return;
        }
        let Backend { pid, counters, activity, ledger, .. } = &process.now;
        let known_other = ledger.as_ref().map_or(0, |ledger| ledger.other);
        let cost = process.last_inspection.map_or(USUAL_COST, |last| last.cost);
        process.last_inspection = Some(LastInspection {
            at: Instant::now(),
            private: counters.private(),
            virtual_size: counters.virtual_size,
            found: FoundState::of(activity),
            cost,
            ran: false,
        });
        self.worker.send(Job::Inspect { inspector: inspector.clone(), pid: *pid, known_other, priority });
    }

    /// For a snapshot, where someone waits for every process to be inspected.
    pub fn use_more_cpus(&mut self) {
        self.worker.use_threads(threads::for_long_task());
    }

    /// Starts a round, unless the last is still under way. With `everyone`, the budget is ignored.
    pub fn start_round<'a>(
        &mut self,
        inspector: &Arc<Inspector>,
        postmaster: Pid,
        processes: impl Iterator<Item = &'a mut TrackedProcess>,
        everyone: bool,
    ) {
        let elapsed = std::mem::replace(&mut self.earned_until, Instant::now()).elapsed();
        self.budgets.iter_mut().for_each(|budget| budget.earn(elapsed));
        if self.worker.outstanding() > 0 {
            return;
        }
        if !self.worker.blocked().any(|job| matches!(job, Job::TempFiles(_))) {
            self.worker.send(Job::TempFiles(postmaster));
        }
        let mut budgets = self.budgets;
        let waiting =
            processes.filter_map(|process| Some((priority_of(process, process.predates_us)?, process)));
        for (priority, process) in waiting.sorted_by_key(|(priority, _)| *priority) {
            let left = &mut budgets[priority.budget()];
            if left.has_any() || everyone {
                left.spend(process.last_inspection.map_or(USUAL_COST, |last| last.cost));
                self.inspect(inspector, process, priority);
            }
        }
    }

    /// Inspects a process between ticks, if `private` is news and there is budget for that.
    pub fn inspect_now(&mut self, inspector: &Arc<Inspector>, process: &mut TrackedProcess, private: u64) {
        let last = process.last_inspection;
        let change = private.abs_diff(last.map_or(0, |last| last.private));
        let priority = InspectionPriority::Changed(Reverse(change));
        if last.is_none_or(|last| last.is_large(change) && last.has_rested(change))
            && self.worker.outstanding() < MOST_HURRIED
            && self.budgets[priority.budget()].has_any()
        {
            self.inspect(inspector, process, priority);
            process.last_inspection.iter_mut().for_each(|last| last.private = private);
        }
    }

    fn give_up(&mut self, job: Job, how: &str) {
        let subject = match job {
            Job::TempFiles(_) => "Listing the temporary files".to_owned(),
            Job::Inspect { pid, .. } => {
                let failed = Inspection::without_findings(pid, Fault::Abandoned);
                self.pending
                    .push(Outcome::Inspected(Box::new(Inspection { cost: ABANDONED_COST, ..failed })));
                format!("Inspecting process {pid}")
            }
        };
        let message = format!("{subject} {how}. The other inspections go on");
        if self.last_trouble.is_none_or(|said| said.elapsed() > BETWEEN_TROUBLES) {
            self.last_trouble = Some(Instant::now());
            self.pending.push(Outcome::Trouble(message));
        } else {
            log::debug!("{message}");
        }
    }

    /// The next outcome, if one comes before `deadline`.
    pub fn next_outcome(&mut self, deadline: Instant) -> Option<Outcome> {
        while self.pending.is_empty() {
            match self.worker.next(deadline)? {
                (job, Ending::Done(outcome)) => {
                    if let (Job::Inspect { priority, .. }, Outcome::Inspected(inspection)) = (job, &outcome) {
                        self.budgets[priority.budget()].spend(inspection.cost);
                    }
                    return Some(outcome);
                }
                (job, Ending::Panicked) => self.give_up(job, "met a bug in pgmemtrace"),
                (job, Ending::Blocked) => self.give_up(job, "is blocked"),
            }
        }
        self.pending.pop()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::observe::kernel::bpf;

    #[test]
    fn a_process_is_inspected_once_it_has_changed_or_run_a_statement() {
        let (earlier, later) = (Some(Time::MIN), Some(Time::MAX));
        // It had 100 MB at its last inspection, which took a millisecond and followed the earlier statement.
        for (megabytes, mapped, ran, statement, expected) in [
            (100, 0, false, earlier, "no"),
            (101, 0, false, earlier, "no"),
            (103, 0, false, earlier, "changed by 3"),
            (40, 0, true, later, "changed by 60"),
            (100, 30, false, earlier, "changed by 30"),
            (100, 0, true, later, "in turn"),
            // It woke, and ran no statement.
            (100, 0, true, earlier, "no"),
        ] {
            let mut process = TrackedProcess::new(&bpf::process::default(), Time::MIN, false);
            process.now.counters.anon = megabytes * MB;
            process.now.counters.virtual_size = mapped * MB;
            process.now.activity.started = statement;
            process.last_inspection = Some(LastInspection {
                at: Instant::now() - Duration::from_secs(1),
                private: 100 * MB,
                virtual_size: 0,
                found: FoundState::AtRest(earlier),
                cost: Duration::from_millis(1),
                ran,
            });
            let described = |process: &TrackedProcess| match priority_of(process, false) {
                None => "no".to_owned(),
                Some(InspectionPriority::Changed(Reverse(bytes))) => format!("changed by {}", bytes / MB),
                Some(_) => "in turn".to_owned(),
            };
            assert_eq!(described(&process), expected, "{megabytes}, {mapped}, {ran}");
            // After a slow inspection it is left alone, whatever it does.
            process.last_inspection.as_mut().unwrap().cost = Duration::from_secs(3600);
            assert_eq!(described(&process), "no");
        }
    }

    #[test]
    fn only_a_process_that_is_known_to_run_no_statement_is_at_rest() {
        for (state, query, is_at_rest) in [
            (Some("idle"), Some("SELECT"), true),
            (Some("active"), Some("SELECT"), false),
            (None, None, true),
            (None, Some("SELECT"), false),
        ] {
            let activity = Activity {
                state: state.map(Into::into),
                query: query.map(Into::into),
                ..Activity::default()
            };
            assert_eq!(FoundState::of(&activity) != FoundState::Changing, is_at_rest, "{activity:?}");
        }
    }
}
