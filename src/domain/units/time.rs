//! Instants, and the ways that people write them.

use std::{
    collections::BTreeSet,
    fmt,
    ops::{Add, RangeInclusive, Sub},
    str::FromStr,
    time::{Duration, SystemTime},
};

use jiff::{Timestamp, ZonedDateTime, civil, tz::TimeZone};
use serde::{Deserialize, Serialize};

/// An instant. It is RFC 3339 in JSON, and shown in the local time zone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time(Timestamp);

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
        self.0.duration_since(earlier.0).try_into().unwrap_or_default()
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
        self.local().strftime("%H:%M:%S").to_string()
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

/// A time as typed. Which day a bare clock time means depends on the recording.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TypedTime {
    At(Time),
    Clock(civil::Time),
}

impl TypedTime {
    /// A clock time is its last occurrence within `range`, or else the nearest one.
    pub fn within(self, range: &RangeInclusive<Time>) -> Time {
        let clock = match self {
            Self::At(time) => return time,
            Self::Clock(clock) => clock,
        };
        let last_day = range.end().local().date();
        [Ok(last_day), last_day.yesterday()]
            .into_iter()
            .filter_map(|day| TimeZone::system().to_timestamp(day.ok()?.to_datetime(clock)).ok())
            .map(Time)
            .min_by_key(|time| range.start().since(*time) + time.since(*range.end()))
            .unwrap_or(*range.end())
    }

    /// The times from `from` to `to`. An end that is not given is open.
    pub fn between(
        from: Option<Self>,
        to: Option<Self>,
        range: &RangeInclusive<Time>,
    ) -> anyhow::Result<RangeInclusive<Time>> {
        let times =
            from.map_or(Time::MIN, |from| from.within(range))..=to.map_or(Time::MAX, |to| to.within(range));
        anyhow::ensure!(!times.is_empty(), "--from ({}) is after --to ({})", times.start(), times.end());
        Ok(times)
    }

    /// Like `within`, but a time outside the range is an error. A minute's grace allows for a time typed
    /// without seconds.
    pub fn inside(self, range: &RangeInclusive<Time>) -> anyhow::Result<Time> {
        let (time, grace) = (self.within(range), Duration::from_secs(60));
        let (start, end) = (*range.start(), *range.end());
        anyhow::ensure!(
            (start - grace..=end + grace).contains(&time),
            "{time} is outside the recording, which runs from {start} to {end}"
        );
        Ok(time)
    }
}

/// PostgreSQL's log gives a zone's abbreviation, which several zones may share.
fn in_zone_called(abbreviation: &str, civil: civil::DateTime) -> Result<Time, String> {
    let matching = |zone: TimeZone| {
        let instant = zone.to_timestamp(civil).ok()?;
        zone.to_offset_info(instant).abbreviation().eq_ignore_ascii_case(abbreviation).then_some(instant)
    };
    if let Some(instant) = matching(TimeZone::system()).or_else(|| matching(TimeZone::UTC)) {
        return Ok(Time(instant));
    }
    let zones = jiff::tz::db().available().filter_map(|name| TimeZone::get(name.as_str()).ok());
    match Vec::from_iter(zones.filter_map(matching).collect::<BTreeSet<_>>())[..] {
        [instant] => Ok(Time(instant)),
        [] => Err(format!("the time zone {abbreviation} is unknown: write its offset, such as +02")),
        _ => Err(format!("{abbreviation} names several time zones: write its offset, such as +02")),
    }
}

impl FromStr for TypedTime {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.eq_ignore_ascii_case("now") {
            return Ok(Self::At(Time::now()));
        }
        if let Some(duration) = text.strip_suffix("ago") {
            return Ok(Self::At(Time::now() - super::parse_duration(duration)?));
        }
        // A line pasted from the log may go on after its time zone.
        let words: Vec<&str> = text.split_whitespace().take(3).collect();
        let stamp = words[..words.len().min(2)].join(" ");
        let zone = words.get(2).copied().unwrap_or_default();
        if let Ok(instant) = format!("{stamp}{zone}").parse().or_else(|_| stamp.parse()) {
            return Ok(Self::At(Time(instant)));
        }
        if let Ok(civil) = stamp.parse::<civil::DateTime>() {
            return if zone.starts_with(char::is_alphabetic) {
                in_zone_called(zone, civil).map(Self::At)
            } else {
                let local = TimeZone::system().to_timestamp(civil);
                local.map(|instant| Self::At(Time(instant))).map_err(|error| error.to_string())
            };
        }
        ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p", "%I %p"]
            .iter()
            .find_map(|format| civil::Time::strptime(format, text).ok())
            .map(Self::Clock)
            .ok_or_else(|| "expected a time such as 14:03, 10m ago or 2026-05-01 14:03:22 UTC".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timestamps_from_the_log() {
        let expected = TypedTime::At(Time("2026-01-05T13:03:22.5Z".parse().unwrap()));
        for typed in [
            "2026-01-05 13:03:22.500 UTC",
            "2026-01-05 14:03:22.500 CET [812] LOG:  server process was terminated",
            "2026-01-05 16:03:22.5 +03",
            "2026-01-05 16:03:22.5+03",
            "2026-01-05T13:03:22.5Z",
        ] {
            assert_eq!(typed.parse(), Ok(expected), "{typed}");
        }
        assert!("2026-01-05 13:03:22 XYZ".parse::<TypedTime>().unwrap_err().contains("XYZ is unknown"));
        for typed in ["4pm", "4 PM", "4:00pm", "04:00:00 pm"] {
            assert_eq!(typed.parse::<TypedTime>(), "16:00".parse(), "{typed}");
        }
        assert!("teatime".parse::<TypedTime>().is_err());
    }

    #[test]
    fn a_clock_time_falls_within_a_recording_that_spans_midnight() {
        let at = |text: &str| text.parse::<TypedTime>().unwrap().within(&(Time::MIN..=Time::MAX));
        let range = at("2026-01-05 23:00")..=at("2026-01-06 01:00");
        assert_eq!("23:30".parse::<TypedTime>().unwrap().within(&range), at("2026-01-05 23:30"));
        assert_eq!("0:30".parse::<TypedTime>().unwrap().within(&range), at("2026-01-06 00:30"));
    }
}
