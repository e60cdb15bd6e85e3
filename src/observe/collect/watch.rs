//! Looks at running statements between ticks, within a CPU budget.
//!
//! Page faults show that a statement grows, and a look adds what for. A backend with memory to spare grows
//! without faults, and one that spills may not grow at all: only looks see those.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{
    budget::Budget,
    worker::{Ending, Worker},
};
use crate::{
    domain::{
        records::Pid,
        units::{MB, Time},
    },
    observe::{
        inspect::{Inspector, Look},
        process::CpuProgress,
    },
};

/// How often the status entries of the watched backends are read.
const BETWEEN_POLLS: Duration = Duration::from_millis(20);
/// How soon the looks that are under way are collected.
const BETWEEN_COLLECTIONS: Duration = Duration::from_millis(3);
/// A statement that no fault has announced is looked at once it is this old.
const LEAST_AGE: Duration = Duration::from_millis(10);
/// Looks are this fraction of the statement's age apart, so that steady growth is caught close to its peak.
const LOOKS_PER_AGE: u32 = 24;
/// At most this far apart where faults may not show growth, and where they do.
const LONGEST_BLIND: Duration = Duration::from_millis(40);
const LONGEST_SIGHTED: Duration = Duration::from_secs(2);
/// A backend is left alone for this many times as long as its last look took.
const REST: u32 = 8;
/// Or for this many, and this long at least, while it sleeps: as on a lock, or on its client.
const REST_ASLEEP: u32 = 200;
const LEAST_REST_ASLEEP: Duration = Duration::from_millis(250);
const BUDGET: Budget = Budget::new(0.05, 0.5);
/// Until it is this old, a statement that no fault has announced may be one of a great many. Such looks have a
/// small budget of their own, and while that is spent the polls are half as frequent.
const BRIEF: Duration = Duration::from_millis(50);
const BUDGET_FOR_BRIEF: Budget = Budget::new(0.0005, 0.03);
const MOST_OUTSTANDING: usize = 16;
/// A backend that has been idle for this long with nothing to spare is forgotten.
const LINGERING: Duration = Duration::from_secs(10);
/// A statement that has less in use than this needs no plan, unless faults show it to be larger.
const WORTH_A_PLAN: u64 = 3 * MB;

#[derive(Clone)]
struct Job {
    inspector: Arc<Inspector>,
    pid: Pid,
    worth_reading: u64,
    is_brief: bool,
}

/// What the looks at one statement have shown so far.
#[derive(Clone, Copy)]
pub struct Followed {
    pub started: Time,
    /// The backend's running total of temporary bytes, and what its lasting contexts had, before it.
    pub temp_bytes_before: u64,
    pub lasting_bytes_before: u64,
    /// The most that was in use when its plans were read.
    most_read: u64,
    /// What it had spilled by then, and whether it has since spilled enough to read them again.
    spilled_when_read: u64,
    has_spilled_more: bool,
}

/// One backend that is watched.
struct Watched {
    /// Its faults may not show what its statements take.
    is_blind: bool,
    /// A fault has announced growth since the last look.
    has_grown: bool,
    is_being_looked_at: bool,
    /// The statement that it ran at the last look.
    statement: Option<Followed>,
    last_look: Instant,
    cost: Duration,
    /// How much it had run when that look was started.
    progress: Option<CpuProgress>,
    /// Its running total of temporary bytes at the last look.
    temp_bytes: Option<u64>,
}

/// A look that has ended.
pub struct Seen {
    pub look: Look,
    /// The statement that the backend ran at the look before, and the one that it ran at this one.
    pub before: Option<Followed>,
    pub now: Option<Followed>,
}

pub struct Watch {
    worker: Worker<Job, Look>,
    backends: FxHashMap<Pid, Watched>,
    budget: Budget,
    budget_for_brief: Budget,
    polled: Instant,
}

impl Watched {
    fn note_look(&mut self, look: &Look) {
        let temp_bytes = look.work.map(|work| work.temp_bytes);
        // What was spilled since a look at another statement is counted with that one.
        let before = if self.statement.is_none() { self.temp_bytes.or(temp_bytes) } else { temp_bytes };
        self.temp_bytes = temp_bytes;
        self.statement = look.sight.as_ref().ok().and_then(|sight| {
            let started = sight.status.activity.running_since()?;
            let mut followed = self.statement.filter(|known| known.started == started).unwrap_or(Followed {
                started,
                temp_bytes_before: before.unwrap_or(0),
                lasting_bytes_before: sight.lasting_bytes,
                most_read: 0,
                spilled_when_read: 0,
                has_spilled_more: false,
            });
            let spilled = temp_bytes.unwrap_or(0).saturating_sub(followed.temp_bytes_before);
            // A look that finds more spilled is followed by one that reads the plans. So the last spill is too.
            followed.has_spilled_more = spilled > followed.spilled_when_read.saturating_add(spilled / 16);
            if sight.execution.is_some() {
                followed.most_read = followed.most_read.max(sight.working_bytes + sight.lasting_bytes);
                followed.spilled_when_read = spilled;
            }
            Some(followed)
        });
    }

    fn may_have_news(&self) -> bool {
        self.statement.is_some_and(|followed| followed.has_spilled_more)
            || self.progress.as_ref().is_none_or(|progress| progress.has_slept_since() != Ok(true))
    }

    /// Whether to look now. `running` is the start of the statement that it runs.
    fn is_due(&self, running: Option<Time>, now: Time) -> bool {
        let waited = self.last_look.elapsed();
        if self.is_being_looked_at || waited < self.cost * REST {
            return false;
        }
        let looked_at = self.statement.map(|followed| followed.started);
        match running {
            _ if self.has_grown => true,
            Some(started) if looked_at == running => {
                let longest = if self.is_blind { LONGEST_BLIND } else { LONGEST_SIGHTED };
                waited >= (now.since(started) / LOOKS_PER_AGE).min(longest)
                    && (waited >= LEAST_REST_ASLEEP.max(self.cost * REST_ASLEEP) || self.may_have_news())
            }
            Some(started) if self.is_blind && now.since(started) >= LEAST_AGE => true,
            // One more look settles the totals of the statement that has ended.
            _ => looked_at.is_some(),
        }
    }
}

impl Watch {
    pub fn start() -> Self {
        Self {
            worker: Worker::new("watcher", |job: &Job| job.inspector.look(job.pid, job.worth_reading)),
            backends: FxHashMap::default(),
            budget: BUDGET,
            budget_for_brief: BUDGET_FOR_BRIEF,
            polled: Instant::now(),
        }
    }

    fn watch(&mut self, pid: Pid) -> &mut Watched {
        self.backends.entry(pid).or_insert_with(|| Watched {
            is_blind: false,
            has_grown: false,
            is_being_looked_at: false,
            statement: None,
            last_look: Instant::now(),
            cost: Duration::ZERO,
            progress: None,
            temp_bytes: None,
        })
    }

    pub fn note_growth(&mut self, pid: Pid) {
        self.watch(pid).has_grown = true;
    }

    pub fn set_blind(&mut self, pid: Pid, is_blind: bool) {
        if is_blind || self.backends.contains_key(&pid) {
            self.watch(pid).is_blind = is_blind;
        }
    }

    pub fn forget(&mut self, pid: Pid) {
        self.backends.remove(&pid);
    }

    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        self.backends.keys().copied()
    }

    fn between_polls(&self) -> Duration {
        if self.budget_for_brief.has_any() { BETWEEN_POLLS } else { 2 * BETWEEN_POLLS }
    }

    /// When `Collector::keep_watch` has to be called next.
    pub fn next_step(&self) -> Option<Instant> {
        if self.worker.outstanding() > 0 && self.polled.elapsed() < BETWEEN_POLLS {
            return Some(Instant::now() + BETWEEN_COLLECTIONS);
        }
        (!self.backends.is_empty()).then(|| self.polled + self.between_polls())
    }

    pub fn is_time_to_poll(&self) -> bool {
        !self.backends.is_empty() && self.polled.elapsed() >= self.between_polls()
            || self.backends.values().any(|watched| watched.has_grown && watched.is_due(None, Time::MIN))
    }

    /// Starts the looks that are due. `running` has the start of each statement that a watched backend runs.
    pub fn start_looks(&mut self, inspector: &Arc<Inspector>, running: &FxHashMap<Pid, Time>, now: Time) {
        let elapsed = std::mem::replace(&mut self.polled, Instant::now()).elapsed();
        self.budget.earn(elapsed);
        self.budget_for_brief.earn(elapsed);
        self.backends.retain(|_, watched| {
            watched.is_blind
                || watched.has_grown
                || watched.statement.is_some()
                || watched.last_look.elapsed() < LINGERING
        });
        let room = if self.budget.has_any() {
            MOST_OUTSTANDING.saturating_sub(self.worker.outstanding())
        } else {
            0
        };
        let is_brief = |pid: &Pid, watched: &Watched| {
            !watched.has_grown && running.get(pid).is_some_and(|started| now.since(*started) < BRIEF)
        };
        let due = self.backends.iter_mut().filter(|(pid, watched)| {
            watched.is_due(running.get(pid).copied(), now)
                && (self.budget_for_brief.has_any() || !is_brief(pid, watched))
        });
        for (pid, watched) in
            due.k_smallest_by_key(room, |(_, watched)| (!watched.has_grown, watched.last_look))
        {
            let followed = watched.statement.filter(|followed| running.get(pid) == Some(&followed.started));
            let worth_reading = match followed {
                _ if watched.has_grown => 0,
                Some(Followed { has_spilled_more: true, .. }) => 0,
                Some(Followed { most_read, .. }) => WORTH_A_PLAN.max(most_read + most_read / 64),
                None => WORTH_A_PLAN,
            };
            let is_brief = is_brief(pid, watched);
            (watched.has_grown, watched.is_being_looked_at, watched.last_look) =
                (false, true, Instant::now());
            watched.progress = CpuProgress::of(*pid).ok();
            self.worker.send(Job { inspector: inspector.clone(), pid: *pid, worth_reading, is_brief });
        }
    }

    /// The next look that has ended. A backend whose look panicked or blocked is not looked at again.
    pub fn next_seen(&mut self) -> Option<Seen> {
        loop {
            let (job, ending) = self.worker.next(Instant::now())?;
            let (Ending::Done(look), Some(watched)) = (ending, self.backends.get_mut(&job.pid)) else {
                continue;
            };
            if job.is_brief { &mut self.budget_for_brief } else { &mut self.budget }.spend(look.cost);
            (watched.is_being_looked_at, watched.cost) = (false, look.cost);
            let before = watched.statement;
            watched.note_look(&look);
            return Some(Seen { look, before, now: watched.statement });
        }
    }
}
