//! The ways that people write a time.

use std::{collections::BTreeSet, ops::RangeInclusive, str::FromStr, time::Duration};

use anyhow::ensure;
use jiff::{
    Timestamp,
    civil::{self, Date},
    tz::{Offset, TimeZone},
};

use super::{Time, parse_duration};

const EXPECTED: &str =
    "expected a time such as 14:03, yesterday 14:03 UTC, 10m ago or 2026-05-01 14:03:22 UTC";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TypedTime {
    At(Time),
    /// Which day it means depends on the recording. Without an offset, it is local.
    Clock(civil::Time, Option<Offset>),
    /// A whole day, by its first and its last instant.
    Day(Time, Time),
}

fn zone_of(offset: Option<Offset>) -> TimeZone {
    offset.map_or_else(TimeZone::system, TimeZone::fixed)
}

impl TypedTime {
    /// Where it starts. A clock time is its last occurrence within `range`, or else the nearest one.
    pub fn within(self, range: &RangeInclusive<Time>) -> Time {
        let (clock, zone) = match self {
            Self::At(time) | Self::Day(time, _) => return time,
            Self::Clock(clock, offset) => (clock, zone_of(offset)),
        };
        let last_day = zone.to_datetime(range.end().0).date();
        [Ok(last_day), last_day.yesterday()]
            .into_iter()
            .filter_map(|day| zone.to_timestamp(day.ok()?.to_datetime(clock)).ok())
            .map(Time)
            .min_by_key(|time| range.start().since(*time) + time.since(*range.end()))
            .unwrap_or(*range.end())
    }

    /// The times from `from` to `to`, with all of a day that is named. An end that is not given is open.
    pub fn between(
        from: Option<Self>,
        to: Option<Self>,
        range: &RangeInclusive<Time>,
    ) -> anyhow::Result<RangeInclusive<Time>> {
        let end =
            to.map_or(Time::MAX, |to| if let Self::Day(_, last) = to { last } else { to.within(range) });
        let start = match from {
            // A clock time is its last occurrence before the end.
            Some(from) => {
                from.within(&(*range.start()..=end.clamp(*range.start(), *range.end().max(range.start()))))
            }
            None => Time::MIN,
        };
        ensure!(start <= end, "--from ({start}) is after --to ({end})");
        Ok(start..=end)
    }

    /// Like `within`, but a time outside the range is an error. A minute's grace allows for a time typed
    /// without seconds.
    pub fn inside(self, range: &RangeInclusive<Time>) -> anyhow::Result<Time> {
        let (start, end, grace) = (*range.start(), *range.end(), Duration::from_secs(60));
        let time =
            if let Self::Day(first, last) = self { start.max(first).min(last) } else { self.within(range) };
        ensure!(
            (start - grace..=end + grace).contains(&time),
            "{time} is outside the recording, which runs from {start} to {end}"
        );
        Ok(time)
    }
}

/// PostgreSQL's log gives a zone's abbreviation, which several zones may share. It is looked up at each of `times`.
fn offset_called(abbreviation: &str, times: &[civil::DateTime]) -> Result<Offset, String> {
    let matching = |zone: TimeZone| {
        times.iter().find_map(|time| {
            let rule = zone.to_offset_info(zone.to_timestamp(*time).ok()?);
            rule.abbreviation().eq_ignore_ascii_case(abbreviation).then(|| rule.offset())
        })
    };
    if let Some(offset) = matching(TimeZone::system()).or_else(|| matching(TimeZone::UTC)) {
        return Ok(offset);
    }
    let zones = jiff::tz::db().available().filter_map(|name| TimeZone::get(name.as_str()).ok());
    match Vec::from_iter(zones.filter_map(matching).collect::<BTreeSet<_>>())[..] {
        [offset] => Ok(offset),
        [] => Err(format!("the time zone {abbreviation} is unknown: write its offset, such as +02")),
        _ => Err(format!("{abbreviation} names several time zones: write its offset, such as +02")),
    }
}

/// The offset that `zone` means: a number such as `+02`, or an abbreviation.
fn parse_offset(zone: &str, time: Option<civil::DateTime>) -> Result<Offset, String> {
    if let Ok(instant) = format!("1970-01-01T00:00:00{zone}").parse::<Timestamp>() {
        return Offset::from_seconds(-instant.as_second() as i32).map_err(|error| error.to_string());
    }
    // With no day, the zone may be that of either half of the year.
    let year = TimeZone::UTC.to_datetime(Timestamp::now()).year();
    let halves = [1, 7].map(|month| civil::date(year, month, 15).at(0, 0, 0, 0));
    offset_called(zone, if time.is_some() { time.as_slice() } else { &halves })
}

/// The clock time that `text` starts with, and the rest of it.
fn split_clock(text: &str) -> Option<(civil::Time, &str)> {
    let formats = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p", "%I %p"];
    let ends = (1..=text.len().min(20)).rev().filter(|end| text.is_char_boundary(*end));
    ends.map(|end| text.split_at(end)).find_map(|(clock, rest)| {
        let clock = formats.iter().find_map(|format| civil::Time::strptime(format, clock.trim_end()).ok())?;
        (!rest.starts_with(|c: char| c.is_ascii_digit() || c == ':')).then_some((clock, rest))
    })
}

impl FromStr for TypedTime {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_uppercase();
        if text == "NOW" {
            return Ok(Self::At(Time::now()));
        }
        if let Some(duration) = text.strip_suffix("AGO") {
            return Ok(Self::At(Time::now() - parse_duration(&duration.to_lowercase())?));
        }
        if let Ok(instant) = text.parse() {
            return Ok(Self::At(Time(instant)));
        }
        let mut words = Vec::from_iter(
            text.split([' ', '\t', '\u{a0}', '\u{202f}']).filter(|word| !word.is_empty() && *word != "AT"),
        );
        let is_yesterday = words
            .extract_if(.., |word| ["TODAY", "YESTERDAY"].contains(word))
            .last()
            .map(|word| word == "YESTERDAY");
        let text = words.join(" ");
        let date = text.get(..10).and_then(|date| Date::strptime("%Y-%m-%d", date).ok());
        let rest = text[if date.is_some() { 10 } else { 0 }..].trim_start_matches([' ', 'T']);
        let (clock, rest) = split_clock(rest).map_or((None, rest), |(clock, rest)| (Some(clock), rest));
        // A line pasted from the log may go on after its time zone.
        let zone = rest.split_whitespace().next();
        let is_zone = |zone: &&str| zone.starts_with(['+', '-']) || zone.chars().all(char::is_alphabetic);
        let is_pasted = date.is_some() && clock.is_some() && zone.is_some_and(|word| word.starts_with('['));
        if date.is_none() && clock.is_none() && is_yesterday.is_none()
            || zone.is_some_and(|zone| !is_zone(&zone)) && !is_pasted
        {
            return Err(EXPECTED.to_owned());
        }
        let known = date.map(|date| date.to_datetime(clock.unwrap_or_default()));
        let offset = zone.filter(is_zone).map(|zone| parse_offset(zone, known)).transpose()?;

        let zone = zone_of(offset);
        let today = zone.to_datetime(Timestamp::now()).date();
        let day =
            date.or(is_yesterday.and_then(|is_so| if is_so { today.yesterday().ok() } else { Some(today) }));
        let instant = |day: Date, clock| {
            zone.to_timestamp(day.to_datetime(clock)).map(Time).map_err(|error| error.to_string())
        };
        match (day, clock) {
            (Some(day), Some(clock)) => instant(day, clock).map(Self::At),
            (Some(day), None) => {
                Ok(Self::Day(instant(day, civil::Time::MIN)?, instant(day, civil::Time::MAX)?))
            }
            (None, clock) => Ok(Self::Clock(clock.ok_or(EXPECTED)?, offset)),
        }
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

    #[test]
    fn times_as_people_type_them() {
        let exact = |text: &str| Time(text.parse().unwrap());
        let range = exact("2026-07-05T01:00Z")..=exact("2026-07-05T23:00Z");
        for typed in [
            "14:57 UTC",
            "14:57z",
            "2:57pm utc",
            "16:57 CEST",
            "16:57+02:00",
            "09:57 -0500",
            "2026-07-05 2:57 PM UTC",
            "2026-07-05T14:57 UTC",
        ] {
            assert_eq!(
                typed.parse::<TypedTime>().map(|time| time.within(&range)),
                Ok(exact("2026-07-05T14:57Z")),
                "{typed}"
            );
        }
        let yesterday = TimeZone::UTC.to_datetime(Timestamp::now()).date().yesterday().unwrap();
        for typed in ["yesterday 14:57 UTC", "Yesterday at 2:57pm UTC", "14:57 UTC yesterday"] {
            assert_eq!(typed.parse(), Ok(TypedTime::At(exact(&format!("{yesterday}T14:57Z")))), "{typed}");
        }
        let day = "2026-07-05 UTC".parse().ok();
        assert_eq!(
            TypedTime::between(day, day, &range).unwrap(),
            exact("2026-07-05T00:00Z")..=exact("2026-07-05T23:59:59.999999999Z")
        );
        assert_eq!(day.unwrap().inside(&range).unwrap(), *range.start());
        for typed in [
            "",
            "25:00",
            "14:57:99",
            "14:575",
            "2026-13-01",
            "2026-07-05 25:00",
            "yesterday 14.57",
            "14:57 UTC+2",
            "14",
        ] {
            assert!(typed.parse::<TypedTime>().is_err(), "{typed}");
        }
    }
}
