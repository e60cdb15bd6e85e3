//! Runs the guard, at each tick and when growth wakes it: asks the policy, carries out its order, and follows up.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::{Collector, caps::Cap};
use crate::{
    domain::{
        guard::{Attempt, Holder, Order, Outlook, Policy, Pressure},
        records::{Action, Alarm, EventKind, Host, Intervention, Pid, Reason, Restraint},
        units::{MB, Time},
    },
    observe::{
        guard::{Child, Expected, Keeper, Ration, is_cancel_pending, private_bytes},
        kernel::cpu_time,
    },
};

/// After a signal or a refusal, the guard looks again this soon, and ever less often as that grows older.
const SOON: Duration = Duration::from_millis(2);
const LOOKS_PER_AGE: u32 = 4;
/// How often it looks while a kill is in sight or a cap stands, for changes that no hook sees; and always, where
/// there are no hooks.
const BETWEEN_POLLS: Duration = Duration::from_millis(100);
/// Some statements, such as an HNSW build, hold interrupts off nearly all the time. Near the limit, a gap has to be
/// found soon.
const BETWEEN_URGENT_TRIES: Duration = Duration::from_millis(10);
/// Between ticks, it rests this many times as long as its last look took: if it acts, and if it only warns.
const REST_IF_ACTING: u32 = 2;
const REST_IF_WARNING: u32 = 50;
/// One slow look, as when a library's symbols are read, must not be followed by a long blindness.
const LONGEST_REST_IF_ACTING: Duration = Duration::from_millis(20);
/// An attempt is remembered for this long after it is over, in case the session has kept the memory.
const REMEMBERED: Duration = Duration::from_secs(10);
/// A session that cannot be stopped for this long is worth a word.
const LASTING_REFUSAL: Duration = Duration::from_secs(1);

/// What the guard has done to one session.
struct Case {
    attempt: Attempt,
    /// When the process started, which tells it from a later one with its pid.
    started: u64,
    /// The most that the session has held since.
    most: u64,
    /// When the statement or the session was seen to have ended.
    ended: Option<Instant>,
    ration: Option<Ration>,
}

struct Refusal {
    restraint: Restraint,
    first: Instant,
    /// The session is passed over until then.
    until: Instant,
    is_told: bool,
}

pub struct Guarding {
    policy: Box<dyn Policy>,
    cases: FxHashMap<Pid, Case>,
    refusals: FxHashMap<Pid, Refusal>,
    pub(super) keeper: Option<Rc<Keeper>>,
    pub(super) caps: FxHashMap<Pid, Cap>,
    /// The next look, unless a tick comes first; and the earliest that one may be.
    due: Option<Instant>,
    rested: Instant,
    /// The limit and the headroom at the last look.
    pub(super) room: (u64, u64),
    /// It has recorded something that should not wait for the next tick.
    pub has_news: bool,
}

impl Guarding {
    pub fn new(policy: Box<dyn Policy>) -> Self {
        let (cases, refusals, keeper, caps) = Default::default();
        Self {
            policy,
            cases,
            refusals,
            keeper,
            caps,
            due: None,
            rested: Instant::now(),
            room: (0, 0),
            has_news: false,
        }
    }

    pub fn wake(&mut self) {
        self.due = Some(Instant::now());
    }

    pub fn next_look(&self) -> Option<Instant> {
        self.due.map(|due| due.max(self.rested))
    }

    /// Whether little enough room is left that the collector must not wait for anything.
    pub fn is_hurried(&self) -> bool {
        let (limit, headroom) = self.room;
        headroom < limit / 3 || !self.caps.is_empty() || self.cases.values().any(|case| case.ended.is_none())
    }

    pub(super) fn attempt(&self, pid: Pid) -> Option<Attempt> {
        self.cases.get(&pid).map(|case| case.attempt)
    }

    pub(super) fn is_rationed(&self, pid: Pid) -> bool {
        self.cases.values().filter_map(|case| case.ration.as_ref()).any(|ration| ration.pid == pid)
    }

    pub(super) fn refusal(&self, pid: Pid) -> Option<Restraint> {
        self.refusals
            .get(&pid)
            .filter(|refusal| Instant::now() < refusal.until)
            .map(|refusal| refusal.restraint)
    }

    /// The abort that may follow needs memory, so it is time to see whether a ration can go.
    pub fn note_failed_allocation(&mut self) {
        if !self.caps.is_empty() || self.cases.values().any(|case| case.ration.is_some()) {
            self.wake();
        }
    }

    /// Returns whether the refusal has now lasted long enough to be told.
    fn note_refusal(&mut self, Order { pid, reason, .. }: Order, restraint: Restraint) -> bool {
        let now = Instant::now();
        let is_urgent = restraint == Restraint::Committing && reason != Reason::OverGuardLimit;
        let longest = if is_urgent { BETWEEN_URGENT_TRIES } else { BETWEEN_POLLS };
        let refusal =
            self.refusals.entry(pid).or_insert(Refusal { restraint, first: now, until: now, is_told: false });
        let age = now - refusal.first;
        (refusal.restraint, refusal.until) = (restraint, now + (age / LOOKS_PER_AGE).min(longest));
        age >= LASTING_REFUSAL && !std::mem::replace(&mut refusal.is_told, true)
    }
}

impl Collector {
    /// Takes a look between ticks, if one is due.
    pub(super) fn keep_guard(&mut self) -> Result<()> {
        if self.guard.next_look().is_none_or(|due| due > Instant::now()) {
            return Ok(());
        }
        let before = cpu_time(false);
        self.handle_kernel_events();
        self.sample_processes(false)?;
        // Shared memory that has been touched since the last tick would seem to be another program's.
        self.measure_shared_memory();
        self.consult_guard(&self.read_host());
        let took = cpu_time(false) - before;
        let rest = match self.options.guard.acts() {
            true => (took * REST_IF_ACTING).min(LONGEST_REST_IF_ACTING),
            false => took * REST_IF_WARNING,
        };
        self.guard.rested = Instant::now() + rest;
        Ok(())
    }

    /// The processes have to have been sampled just before.
    pub(super) fn consult_guard(&mut self, host: &Host) {
        self.guard.due = None;
        self.follow_cases();
        if !self.cluster.up {
            self.guard.caps.clear();
            return;
        }
        let pressure = self.pressure(host);
        self.guard.room = (pressure.limit, pressure.headroom);
        self.sampler.wake_after((pressure.headroom / 8).max(MB), self.options.guard.session_limit);
        let decision = self.guard.policy.decide(&pressure);
        self.set_caps(&decision.caps, &pressure);
        decision.alarm.into_iter().for_each(|outlook| self.raise_alarm(outlook, &pressure));
        if let Some(order) = decision.order
            && let Some(holder) = pressure.holder(order.pid)
            && let Err(restraint) = self.intervene(order, holder, &pressure)
            && self.guard.note_refusal(order, restraint)
        {
            self.notify(format!("The guard leaves backend {} alone: {}", order.pid, restraint.words()));
        }

        let now = Instant::now();
        let open = self.guard.cases.values().filter(|case| case.ended.is_none());
        let follow_ups = open.map(|case| now + pressure.at.saturating_sub(case.attempt.at) / LOOKS_PER_AGE);
        let retries = self.guard.refusals.values().map(|refusal| refusal.until).filter(|until| *until > now);
        let needs_polls = self.options.guard.acts()
            && (decision.is_kill_in_sight || !decision.caps.is_empty() || !self.cluster.hooked);
        let others = [decision.order.map(|_| now), needs_polls.then(|| now + BETWEEN_POLLS)];
        self.guard.due = follow_ups
            .chain(retries)
            .chain(others.into_iter().flatten())
            .min()
            .map(|due| due.max(now + SOON));
    }

    fn raise_alarm(&mut self, Outlook { culprit, plan }: Outlook, pressure: &Pressure) {
        let culprit = culprit.and_then(|pid| pressure.holder(pid)).map(|holder| self.team(holder));
        let (limit, headroom, is_guarded) =
            (pressure.limit, pressure.headroom, self.options.guard.acts_near_limit);
        let alarm = Alarm { limit, headroom, culprit, plan, is_guarded };
        self.announce_at_once(EventKind::Alarm(Box::new(alarm)));
    }

    /// Records an event, and brings the next tick forward so that it is told without delay.
    pub(super) fn announce_at_once(&mut self, what: EventKind) {
        self.announce(what);
        self.guard.has_news = true;
    }

    fn intervene(&mut self, order: Order, holder: &Holder, pressure: &Pressure) -> Result<(), Restraint> {
        let (Order { pid, action, reason }, members) = (order, self.members_of(order.pid));
        let (Some(run), Some(&leader)) = (&self.run, members.first()) else { return Err(Restraint::MovedOn) };
        let (team, started, postmaster) = (self.team(holder), leader.started, run.attachment.postmaster.pid);
        let backend = Child::open(pid, started, postmaster)?;
        // A statement that has caught its cancel does check for interrupts.
        let has_caught = action == Action::RefuseMemory && !is_cancel_pending(&run.attachment, pid);
        let action = if has_caught { Action::Terminate } else { action };
        let expected = match action {
            Action::Terminate if reason != Reason::Asked => Expected::Holding(leader.now.counters.private()),
            _ => Expected::Statement(holder.statement),
        };
        backend.check(&run.attachment, action, expected)?;
        let ration = if action == Action::RefuseMemory {
            let largest =
                members.iter().max_by_key(|member| member.now.counters.private()).unwrap_or(&leader);
            let largest = Child::open(largest.now.pid, largest.started, postmaster)?.pid;
            let keeper = self.guard.keeper.clone().ok_or(Restraint::NotPermitted)?;
            let ration =
                self.guard.caps.remove(&largest).map_or_else(|| keeper.ration(largest), |cap| cap.ration);
            ration.allow(Ration::LEAST).map_err(|_| Restraint::NotPermitted)?;
            Some(ration)
        } else {
            backend.signal(action)?;
            None
        };

        let (headroom, statement, bytes) = (pressure.headroom, holder.statement, holder.bytes);
        let attempt = Attempt { action, at: pressure.at, statement, bytes, headroom };
        self.guard.cases.insert(pid, Case { attempt, started, most: bytes, ended: None, ration });
        self.guard.refusals.remove(&pid);
        let session_limit = self.options.guard.session_limit.filter(|_| reason == Reason::OverGuardLimit);
        let limit = session_limit.unwrap_or(pressure.limit);
        let done = Intervention { action, reason, team, limit, headroom };
        self.announce_at_once(EventKind::Intervention(Box::new(done)));
        Ok(())
    }

    /// Records what each signal has freed, once that is known.
    fn follow_cases(&mut self) {
        for (pid, mut case) in std::mem::take(&mut self.guard.cases) {
            // A failed allocation is not yet an error: a context first tries smaller blocks.
            let is_pending = || self.run.as_ref().is_some_and(|run| is_cancel_pending(&run.attachment, pid));
            // A cap may have to follow without a gap: the error's entry in the log is a copy of the statement.
            if let Some(ration) = case.ration.take_if(|_| !is_pending()) {
                self.guard.caps.insert(ration.pid, Cap::after(ration));
            }
            let members = self.members_of(pid);
            let holder = members.split_first().filter(|(leader, _)| leader.started == case.started);
            let holder = holder.map(|(leader, workers)| self.holder(leader, workers));
            let has_moved_on = |holder: &Holder| {
                case.attempt.action != Action::Terminate && holder.statement != case.attempt.statement
            };
            if case.ended.is_none() && holder.as_ref().is_none_or(has_moved_on) {
                // The sample may be from just before the end that its status shows.
                let left = holder.as_ref().map_or(Some(0), |holder| match holder.statement {
                    Some(_) => Some(holder.kept),
                    None => private_bytes(pid),
                });
                self.announce(EventKind::Freed { pid, bytes: case.most.saturating_sub(left.unwrap_or(0)) });
                (case.ended, case.ration) = (Some(Instant::now()), None);
            }
            if let Some(holder) =
                holder.filter(|_| case.ended.is_none_or(|ended| ended.elapsed() < REMEMBERED))
            {
                case.most = case.most.max(holder.bytes);
                self.guard.cases.insert(pid, case);
            }
        }
        self.guard.refusals.retain(|_, refusal| refusal.until.elapsed() < LASTING_REFUSAL / 2);
    }

    /// Cancels the statement that began at `statement`, or without one terminates the idle session that was `born`.
    pub(super) fn stop_on_request(&mut self, pid: Pid, born: Time, statement: Option<Time>) {
        let (pressure, members) = (self.pressure(&self.read_host()), self.members_of(pid));
        let session = members.split_first().filter(|(leader, _)| leader.now.born.at == born);
        let holder = session.map(|(leader, workers)| Holder { statement, ..self.holder(leader, workers) });
        let action = if statement.is_some() { Action::Cancel } else { Action::Terminate };
        let outcome = holder.ok_or(Restraint::MovedOn).and_then(|holder| {
            holder.restraint.map_or(Ok(()), Err)?;
            self.intervene(Order { pid, action, reason: Reason::Asked }, &holder, &pressure)
        });
        if let Err(restraint) = outcome {
            self.notify(format!("Backend {pid} was left alone: {}", restraint.words()));
        }
        self.guard.wake();
        self.guard.has_news = true;
    }
}
