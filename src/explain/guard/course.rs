//! How the room under the limit has been going, and so where the guard's lines lie.

use std::{collections::VecDeque, time::Duration};

use super::bytes_of;
use crate::domain::{
    guard::{Holder, Pressure},
    units::{GB, MB},
};

/// The guard acts when as much growth again as in the last such time would use up the reserve.
const ACTING_HORIZON: Duration = Duration::from_millis(100);
/// It warns when as much growth again as in the last such time would end in a kill.
const WARNING_HORIZON: Duration = Duration::from_secs(10);

impl Pressure {
    /// The room that is kept free however slow the growth is. A statement that ignores its cancel takes 4 MB to show
    /// that, and can still fill a block of 8 MB once it is refused more. The code that runs needs page cache too.
    pub(super) fn reserve(&self) -> u64 {
        (self.limit / 25).clamp(20 * MB, GB).min(self.limit / 5)
    }

    pub(super) fn is_out_of_danger(&self) -> bool {
        self.headroom > 3 * self.reserve()
    }

    pub(super) fn in_sessions(&self) -> u64 {
        bytes_of(&self.holders)
    }

    /// How much more the sessions have than at `before`, and how much more other programs have.
    pub(super) fn growth_since(&self, before: &Self) -> (u64, u64) {
        let in_sessions = self.in_sessions().saturating_sub(before.in_sessions());
        (in_sessions, self.outside.saturating_sub(before.outside))
    }
}

/// The readings before the one that is being judged.
#[derive(Default)]
pub(super) struct Course {
    /// The time and headroom of each, back to the last one that is older than `WARNING_HORIZON`.
    readings: VecDeque<(Duration, u64)>,
    last: Option<Pressure>,
    calm: Option<Pressure>,
}

impl Course {
    pub fn add(&mut self, now: &Pressure) {
        self.readings.push_back((now.at, now.headroom));
        while self.readings.get(1).is_some_and(|(at, _)| *at + WARNING_HORIZON <= now.at) {
            self.readings.pop_front();
        }
        let (by_sessions, by_others) = now.growth_since(self.calm(now));
        // What other programs took without bringing danger is no excuse for a runaway that comes later.
        let is_new_normal = by_others > by_sessions && now.is_out_of_danger();
        if is_new_normal || now.headroom >= self.calm(now).headroom.min(now.limit / 2) {
            self.calm = Some(now.clone());
        }
        self.last = Some(now.clone());
    }

    /// The reading from which growth is counted: the last with half of the limit free, or else the one with the most
    /// room; or a later one, up to which other programs did most of the growing.
    pub fn calm<'a>(&'a self, now: &'a Pressure) -> &'a Pressure {
        self.calm.as_ref().unwrap_or(now)
    }

    /// How much room has gone in the last `time`. Between two readings, it is taken to have gone evenly.
    fn lost_in(&self, time: Duration, now: &Pressure) -> u64 {
        let since = now.at.saturating_sub(time);
        let next = self.readings.partition_point(|(at, _)| *at <= since);
        let (until, after) = self.readings.get(next).copied().unwrap_or((now.at, now.headroom));
        let then = next.checked_sub(1).map_or(after as f64, |previous| {
            let (from, before) = self.readings[previous];
            before as f64 + (after as f64 - before as f64) * (since - from).div_duration_f64(until - from)
        });
        (then as u64).saturating_sub(now.headroom)
    }

    /// The headroom at which the guard acts.
    pub fn margin(&self, now: &Pressure) -> u64 {
        (now.reserve() + self.lost_in(ACTING_HORIZON, now)).min(now.limit / 4)
    }

    /// A parallel statement that has just taken more dynamic shared memory, and whose next segment would be the
    /// kill. PostgreSQL takes a segment at one stroke, with signals blocked, and it adds up to half as much again.
    pub fn next_segment_would_not_fit<'a>(&self, now: &'a Pressure) -> Option<&'a Holder> {
        now.holders.iter().find(|holder| {
            let before =
                self.last.as_ref().map(|last| last.holder(holder.pid).map_or(0, |was| was.dynamic_shared));
            before.is_some_and(|before| holder.dynamic_shared > before)
                && holder.dynamic_shared >= now.reserve()
                && holder.dynamic_shared / 2 + now.reserve() > now.headroom
        })
    }

    pub fn is_kill_in_sight(&self, now: &Pressure) -> bool {
        let is_closing_in = now.headroom <= self.lost_in(WARNING_HORIZON, now).min(now.limit / 4);
        is_closing_in
            || now.headroom <= self.margin(now).max(now.reserve() / 2 * 3)
            || self.next_segment_would_not_fit(now).is_some()
    }
}
