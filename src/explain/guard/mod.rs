//! The guard's choice: whether a kill is in sight, who is the cause, and what to do now.

mod course;
#[cfg(test)]
mod tests;

use std::time::Duration;

use itertools::Itertools;

use self::course::Course;
use crate::domain::{
    guard::{Attempt, Decision, Holder, Order, Outlook, Policy, Pressure, Rules},
    records::{Action, Pid, Reason, Restraint},
    units::{MB, Total},
};

/// How long a signal gets to free memory before the next session is chosen.
const PATIENCE: Duration = Duration::from_secs(1);
/// A statement that still runs this long after its cancel may have caught the error.
const CAUGHT_AFTER: Duration = Duration::from_secs(2);
/// A statement that checks for interrupts does not grow this much after its cancel.
const UNHEEDING_GROWTH: u64 = 4 * MB;
/// A large value's next form can be this many times its size.
const NEXT_FORM: u64 = 4;
/// Reporting an error and aborting can take this much, and they must not fail.
const LEAST_ALLOWANCE: u64 = MB;
/// The pause after an alarm doubles with each that follows soon, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub struct Guard {
    rules: Rules,
    course: Course,
    /// What the last alarm said, until the danger has passed.
    announced: Option<Outlook>,
    /// The time of the last alarm, and the pause after it.
    last_alarm: Option<(Duration, Duration)>,
}

impl Holder {
    /// The last attempt, if what it was meant to end is still there.
    fn open_attempt(&self) -> Option<Attempt> {
        self.attempt
            .filter(|attempt| attempt.action == Action::Terminate || attempt.statement == self.statement)
    }

    /// What would make it let go, at the time `now`.
    fn plan(&self, now: Duration) -> Result<Action, Restraint> {
        if let Some(restraint) = self.restraint {
            return Err(restraint);
        }
        let is_kept = self.attempt.is_some() && self.kept >= self.bytes / 4 * 3;
        match self.open_attempt() {
            Some(open) if open.action != Action::Terminate && now >= open.at + CAUGHT_AFTER => {
                Ok(Action::Terminate)
            }
            Some(_) => Err(Restraint::BeingStopped),
            None if self.statement.is_none() || is_kept => Ok(Action::Terminate),
            None => Ok(Action::Cancel),
        }
    }

    fn order(&self, action: Action, reason: Reason) -> Order {
        let is_kept = action == Action::Terminate && self.attempt.is_some();
        Order { pid: self.pid, action, reason: if is_kept { Reason::KeptAfterCancel } else { reason } }
    }
}

fn bytes_of<'a>(holders: impl IntoIterator<Item = &'a Holder>) -> u64 {
    holders.into_iter().map(|holder| holder.bytes).total()
}

impl Guard {
    pub fn with(rules: Rules) -> Box<dyn Policy> {
        Box::new(Self { rules, course: Course::default(), announced: None, last_alarm: None })
    }

    /// The sessions that are the cause, the largest first.
    fn culprits<'a>(&self, now: &'a Pressure) -> Result<Vec<&'a Holder>, Restraint> {
        let (calm, reserve, in_sessions) = (self.course.calm(now), now.reserve(), now.in_sessions());
        let (by_sessions, by_others) = now.growth_since(calm);
        let has_outgrown_others = by_sessions >= reserve && by_sessions > by_others;
        if now.outside > in_sessions.max(reserve) && !has_outgrown_others {
            // It may still be the cause, through many connections that each hold little.
            let is_ours = now.scattered + in_sessions > now.outside;
            return Err(if is_ours { Restraint::NothingToStop } else { Restraint::NotTheCause });
        }
        let Some(largest) = now.holders.first().filter(|_| in_sessions >= reserve) else {
            return Err(Restraint::NothingToStop);
        };
        // Many that grow together are the cause, rather than one that was there before and is larger than each.
        let has_grown =
            |holder: &&Holder| holder.bytes > calm.holder(holder.pid).map_or(0, |was| was.bytes) + MB;
        let growing = now.holders.iter().filter(has_grown).collect_vec();
        let mut culprits = if bytes_of(growing.iter().copied()) >= largest.bytes {
            growing
        } else {
            now.holders.iter().collect()
        };
        // Nobody is stopped in the place of a much larger session that cannot be.
        let least = culprits[0].bytes / 2;
        culprits.retain(|holder| holder.bytes >= least);
        Ok(culprits)
    }

    fn outlook(&self, now: &Pressure) -> Outlook {
        let culprits = match self.culprits(now) {
            Ok(culprits) => culprits,
            Err(restraint) => return Outlook { culprit: None, plan: Err(restraint) },
        };
        let chosen = culprits.iter().find(|holder| holder.plan(now.at).is_ok()).unwrap_or(&culprits[0]);
        Outlook { culprit: Some(chosen.pid), plan: chosen.plan(now.at) }
    }

    /// The last resort, for a statement that has been cancelled and is still running into the limit.
    fn refuse_memory(&self, now: &Pressure) -> Option<Order> {
        let is_unheeding = |holder: &&Holder| {
            holder.open_attempt().is_some_and(|open| {
                open.action == Action::Cancel && holder.bytes >= open.bytes + UNHEEDING_GROWTH
            })
        };
        let holder = now.holders.iter().filter(|holder| holder.restraint.is_none()).find(is_unheeding)?;
        (now.headroom <= self.course.margin(now))
            .then(|| holder.order(Action::RefuseMemory, Reason::GrewAfterCancel))
    }

    /// A statement that works on a large value copies it whole, and no signal interrupts a copy. Once the block
    /// for one has been granted, the kill is certain. So the block has to be refused. The same goes for a statement
    /// that has yet to heed its cancel.
    fn caps(&self, now: &Pressure) -> Vec<(Pid, u64)> {
        let needs_cap = |holder: &&Holder| {
            let value = holder.large_block.max(holder.aggregate_state);
            let filled = value.min(holder.bytes.saturating_sub(holder.kept));
            let is_cancelled = holder.open_attempt().is_some_and(|open| open.action == Action::Cancel);
            (is_cancelled || filled > now.headroom / NEXT_FORM) && holder.restraint.is_none()
        };
        let capped = now.holders.iter().filter(needs_cap).collect_vec();
        if !self.rules.acts_near_limit
            || capped.is_empty()
            || self.culprits(now).err() == Some(Restraint::NotTheCause)
        {
            return Vec::new();
        }
        let allowance = (now.headroom - now.headroom.min(now.reserve()) / 2).max(LEAST_ALLOWANCE);
        capped.iter().map(|holder| (holder.pid, allowance)).collect()
    }

    fn near_limit(&self, now: &Pressure) -> Option<Order> {
        // One at a time, unless the room has halved while the last one was awaited.
        let mut open = now.holders.iter().filter_map(Holder::open_attempt);
        let is_waiting = open.any(|open| now.at < open.at + PATIENCE && now.headroom >= open.headroom / 2);
        if !self.rules.acts_near_limit || is_waiting {
            return None;
        }
        let mut order = None;
        if now.headroom <= self.course.margin(now) {
            let Outlook { culprit, plan } = self.outlook(now);
            order = now.holder(culprit?).zip(plan.ok());
        } else if let Some(holder) = self.course.next_segment_would_not_fit(now) {
            order = holder.plan(now.at).ok().map(|action| (holder, action));
        }
        order.map(|(holder, action)| holder.order(action, Reason::NearLimit))
    }

    fn over_session_limit(&self, now: &Pressure) -> Option<Order> {
        let limit = self.rules.session_limit?;
        let mut over = now.holders.iter().filter(|holder| holder.bytes > limit);
        over.find_map(|holder| Some(holder.order(holder.plan(now.at).ok()?, Reason::OverGuardLimit)))
    }

    /// The outlook, if it has not been announced yet.
    fn news(&mut self, now: &Pressure) -> Option<Outlook> {
        if self.last_alarm.is_some_and(|(last, pause)| now.at < last + pause) {
            return None;
        }
        let outlook = self.outlook(now);
        // A session that is busy by turns is the same news, whether it would be cancelled or terminated.
        let gist = |outlook: Outlook| (outlook.culprit, outlook.plan.is_ok());
        if self.announced.map(gist) == Some(gist(outlook)) || outlook.plan == Err(Restraint::BeingStopped) {
            return None;
        }
        let pause = match self.last_alarm {
            Some((last, pause)) if now.at < last + 3 * pause => (2 * pause).min(LONGEST_PAUSE),
            _ => SHORTEST_PAUSE,
        };
        (self.announced, self.last_alarm) = (Some(outlook), Some((now.at, pause)));
        self.announced
    }
}

impl Policy for Guard {
    fn decide(&mut self, now: &Pressure) -> Decision {
        let is_kill_in_sight = self.course.is_kill_in_sight(now);
        if !is_kill_in_sight && now.is_out_of_danger() {
            self.announced = None;
        }
        let alarm = if is_kill_in_sight { self.news(now) } else { None };
        let order =
            self.refuse_memory(now).or_else(|| self.over_session_limit(now)).or_else(|| self.near_limit(now));
        let caps = self.caps(now);
        self.course.add(now);
        Decision { is_kill_in_sight, alarm, order, caps }
    }
}
