//! Sizes, durations and times, as people read and type them.

mod sums;
mod time;
mod typed_time;

use std::time::Duration;

pub use sums::{Gain, Total, difference, sum, totals_by_key};
pub use time::Time;
pub use typed_time::TypedTime;

pub const KB: u64 = 1 << 10;
pub const MB: u64 = 1 << 20;
pub const GB: u64 = 1 << 30;

const UNITS: [&str; 5] = ["B", "kB", "MB", "GB", "TB"];

/// A size in at most seven cells: "410 MB", "2.9 GB".
pub fn size(bytes: u64) -> String {
    let mut value = bytes as f64;
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < UNITS.len() {
        value /= 1024.0;
        unit += 1;
    }
    let decimals = usize::from(unit >= 2 && value < 9.95 || unit >= 3 && value < 99.95);
    format!("{value:.decimals$} {}", UNITS[unit])
}

pub fn size_or_unknown(bytes: Option<u64>) -> String {
    bytes.map_or_else(|| "?".to_owned(), size)
}

pub fn signed_size(bytes: i64) -> String {
    format!("{}{}", if bytes < 0 { '-' } else { '+' }, size(bytes.unsigned_abs()))
}

/// A size as postgresql.conf spells it: "64MB".
pub fn setting(bytes: u64) -> String {
    match bytes {
        _ if bytes.is_multiple_of(GB) && bytes > 0 => format!("{}GB", bytes / GB),
        _ if bytes.is_multiple_of(MB) => format!("{}MB", bytes / MB),
        _ => format!("{}kB", bytes / KB),
    }
}

/// A count in a few cells: "950", "12k", "3.4M".
pub fn quantity(count: f64) -> String {
    match count {
        ..9_999.5 => format!("{count:.0}"),
        ..999_500.0 => format!("{:.0}k", count / 1e3),
        ..999_950_000.0 => format!("{:.1}M", count / 1e6),
        _ => format!("{:.1}G", count / 1e9),
    }
}

/// A duration in a few cells: "80ms", "4.5s", "2m10s", "3h05m", "2d4h".
pub fn span(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        1..10 => format!("{:.1}s", duration.as_secs_f64()),
        s @ 10..60 => format!("{s}s"),
        s @ 60..3600 => format!("{}m{:02}s", s / 60, s % 60),
        s @ 3600..86400 => format!("{}h{:02}m", s / 3600, s % 3600 / 60),
        s => format!("{}d{}h", s / 86400, s % 86400 / 3600),
    }
}

pub fn parse_size(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_lowercase();
    let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
    let power = match unit.trim_end_matches('b').trim_end_matches('i') {
        "" => Some(0),
        prefix => ["k", "m", "g", "t"].iter().position(|known| *known == prefix).map(|at| at + 1),
    };
    match (number.trim().parse::<f64>(), power) {
        (Ok(number), Some(power)) if number > 0.0 => Ok((number * 1024f64.powi(power as i32)) as u64),
        _ => Err("expected a size such as 500MB or 1.5GB".to_owned()),
    }
}

/// Takes "90s", "5min", "1h 30m", "7d", or a bare number of seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    if let Some(count) = text.trim().strip_suffix('M').filter(|count| count.trim().parse::<f64>().is_ok()) {
        return Err(format!("M may be minutes or months: write {}min, or a number of days", count.trim()));
    }
    let text = text.trim().to_lowercase();
    let spelled = if text.parse::<f64>().is_ok() { format!("{text}s") } else { text };
    spelled
        .parse::<jiff::Span>()
        .and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()))
        .ok()
        .and_then(|duration| Duration::try_from(duration).ok())
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "expected a duration such as 500ms, 90s, 5min or 7d".to_owned())
}

/// A duration beyond which data is deleted. Its unit has to be beyond doubt.
pub fn parse_age(text: &str) -> Result<Duration, String> {
    let words = Vec::from_iter(text.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty()));
    let has_clock_unit = words.iter().any(|word| word.starts_with(['h', 'H', 's', 'S']));
    let is_month = |word: &&str| ["mo", "y"].iter().any(|unit| word.to_lowercase().starts_with(unit));
    if words.is_empty() || text.trim().parse::<f64>().is_ok() {
        Err(format!("it needs a unit, such as {0}d for days or {0}h for hours", text.trim()))
    } else if words.iter().any(|word| word.eq_ignore_ascii_case("m")) && !has_clock_unit {
        Err("m may be minutes or months: write minutes as in 90min, and months as days, as in 90d".to_owned())
    } else if words.iter().any(is_month) {
        Err("months and years differ in length: write days, as in 90d".to_owned())
    } else {
        parse_duration(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_as_typed() {
        for typed in ["1GB", "1 gb", "1GiB", "1g", "1024 MB", " 1073741824 "] {
            assert_eq!(parse_size(typed), Ok(GB), "{typed}");
        }
        for typed in ["", "GB", "-1GB", "1,5GB", "1 parsec", "nan"] {
            assert!(parse_size(typed).is_err(), "{typed}");
        }
    }

    #[test]
    fn durations_as_typed() {
        for (typed, seconds) in
            [("90s", 90), ("5min", 300), ("5 Minutes", 300), ("1h30m", 5400), ("7d", 604_800), ("2", 2)]
        {
            assert_eq!(parse_duration(typed), Ok(Duration::from_secs(seconds)), "{typed}");
        }
        assert_eq!(parse_duration("0.25s"), Ok(Duration::from_millis(250)));
        for typed in ["", "0", "-5s", "soon", "5m ago", "3M"] {
            assert!(parse_duration(typed).is_err(), "{typed}");
        }
    }

    #[test]
    fn an_age_has_to_be_unambiguous() {
        for (typed, hours) in
            [("7d", 168), ("7 Days", 168), ("2w", 336), ("120min", 2), ("1h60m", 2), ("12H", 12)]
        {
            assert_eq!(parse_age(typed), Ok(Duration::from_secs(3600 * hours)), "{typed}");
        }
        for typed in [
            "7", " 30 ", "1.5", "1e3", "07:00:00", "3M", "3m", "3 M", "1d 3m", "3mo", "3 months", "1y", "P3M",
        ] {
            assert!(parse_age(typed).is_err(), "{typed}");
        }
    }

    #[test]
    fn sizes_as_shown() {
        let shown = [0, 999, 1000, 10 * KB, 1536 * KB, 410 * MB, 1000 * MB, 11 * GB + 200 * MB].map(size);
        assert_eq!(shown, ["0 B", "999 B", "1 kB", "10 kB", "1.5 MB", "410 MB", "1.0 GB", "11.2 GB"]);
    }
}
