//! Instants.

use std::{
    fmt,
    ops::{Add, Sub},
    time::{Duration, SystemTime},
};

use jiff::{Timestamp, ZonedDateTime, tz::TimeZone};
use serde::{Deserialize, Serialize};

/// An instant. It is RFC 3339 in JSON, and shown in the local time zone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time(pub(super) Timestamp);

/// 2000-01-01, from which PostgreSQL counts microseconds.
const POSTGRES_EPOCH: i64 = 946_684_800_000_000;

impl Time {
    pub const MIN: Self = Self(Timestamp::MIN);
    pub const MAX: Self = Self(Timestamp::MAX);

    pub fn now() -> Self {
        Self(Timestamp::now())
    }

    pub fn from_postgres(microseconds: i64) -> Option<Self> {
        if microseconds <= 0 {
            return None;
        }
        let unix = microseconds.checked_add(POSTGRES_EPOCH)?;
        Timestamp::from_microsecond(unix).ok().map(Self)
    }

    pub fn to_postgres(self) -> u64 {
        (self.0.as_microsecond() - POSTGRES_EPOCH) as u64
    }

    pub fn whole_milliseconds(self) -> Self {
        Timestamp::from_millisecond(self.0.as_millisecond()).map_or(self, Self)
    }

    /// The time that has passed since `earlier`, or zero if that is later.
    pub fn since(self, earlier: Self) -> Duration {
        self.0.duration_since(earlier.0.min(self.0)).unsigned_abs()
    }

    /// Negative if `other` is later.
    pub fn milliseconds_after(self, other: Self) -> i64 {
        self.0.as_millisecond() - other.0.as_millisecond()
    }

    pub fn shifted(self, milliseconds: i64) -> Self {
        let amount = Duration::from_millis(milliseconds.unsigned_abs());
        if milliseconds < 0 { self - amount } else { self + amount }
    }

    pub fn unix_nanoseconds(self) -> i64 {
        self.0.as_nanosecond() as i64
    }

    fn local(self) -> ZonedDateTime {
        self.0.to_zoned_datetime(TimeZone::system())
    }

    /// The local time of day: "14:03:22".
    pub fn clock(self) -> String {
        self.formatted("%H:%M:%S")
    }

    /// The local time, in a format of strftime.
    pub fn formatted(self, format: &str) -> String {
        self.local().strftime(format).to_string()
    }

    /// The local times from this one up to `end` that are whole multiples of `step`.
    pub fn round_times(self, end: Self, step: Duration) -> impl Iterator<Item = Self> {
        let local = self.0.as_millisecond() + i64::from(self.local().offset().seconds()) * 1000;
        let first = self.whole_milliseconds().shifted((-local).rem_euclid(step.as_millis() as i64));
        std::iter::successors(Some(first), move |time| Some(*time + step)).take_while(move |time| *time < end)
    }

    /// The time as it is written in file names, so that they sort by time.
    pub fn compact(self) -> String {
        self.0.strftime("%Y%m%dT%H%M%S%.3fZ").to_string()
    }

    pub fn from_compact(text: &str) -> Option<Self> {
        text.parse().ok().map(Self).filter(|time| time.compact() == text)
    }

    pub fn rfc3339(self) -> String {
        self.0.to_string()
    }
}

impl TryFrom<SystemTime> for Time {
    type Error = jiff::Error;

    fn try_from(time: SystemTime) -> Result<Self, jiff::Error> {
        time.try_into().map(Self)
    }
}

impl From<Time> for SystemTime {
    fn from(time: Time) -> Self {
        Self::UNIX_EPOCH + time.since(Time::default())
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.local().strftime("%Y-%m-%d %H:%M:%S %Z").fmt(f)
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        self.0.checked_add(duration).map_or(Self::MAX, Self)
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        self.0.checked_sub(duration).map_or(Self::MIN, Self)
    }
}
