//! One figure of one backend: how it adds up over a group, sorts, and is written in each format.

use std::cmp::Ordering;

use super::sparkline::sparkline;
use crate::domain::{
    text::Text,
    units::{KB, quantity, signed_size, size, sum},
};

/// A rate of fewer bytes per second than this is shown as a blank.
const NOISE: u64 = 16 * KB;

#[derive(Clone, Debug, PartialEq, PartialOrd)]
pub enum Value {
    Unknown,
    Id(u64),
    Count(u64),
    Bytes(u64),
    /// Private memory. The inherited pages are the same in every backend, so a sum counts them once.
    Private {
        own: u64,
        inherited: u64,
    },
    /// A size whose sum over backends would mean nothing. A group shows the largest.
    Largest(u64),
    /// A size that was worked out by difference, or is from an inspection that is out of date.
    Estimate(u64),
    BytesPerSecond(i64),
    PerSecond(u64),
    Text(Text),
    /// A text that the backend does not have, with what a table shows in its place.
    Absent(Text),
    Steps(Vec<Option<u64>>),
}

impl Value {
    pub fn of_text(text: Option<&Text>) -> Self {
        text.cloned().map_or_else(|| Self::Absent(Text::default()), Self::Text)
    }

    /// For a group of backends: figures add up, and a text stays only if all share it.
    pub fn merge(self, other: Self) -> Self {
        use Value::*;
        match (self, other) {
            (Bytes(a), Bytes(b)) => Bytes(sum([a, b])),
            (Private { own, inherited }, Private { own: more, inherited: same }) => {
                Private { own: sum([own, more]), inherited: inherited.max(same) }
            }
            (Largest(a), Largest(b)) => Largest(a.max(b)),
            (Bytes(a) | Estimate(a), Bytes(b) | Estimate(b)) => Estimate(sum([a, b])),
            (Bytes(a) | Estimate(a), Unknown) | (Unknown, Bytes(a) | Estimate(a)) => Estimate(a),
            (BytesPerSecond(a), BytesPerSecond(b)) => BytesPerSecond(a.saturating_add(b)),
            (Count(a), Count(b)) => Count(sum([a, b])),
            (PerSecond(a), PerSecond(b)) => PerSecond(sum([a, b])),
            (Steps(a), Steps(b)) => Steps(
                a.into_iter()
                    .zip(b)
                    .map(|(a, b)| a.into_iter().chain(b).reduce(u64::saturating_add))
                    .collect(),
            ),
            (a, b) if a == b => a,
            _ => Text("".into()),
        }
    }

    pub fn number(&self) -> Option<i64> {
        let number = match *self {
            Self::Id(number)
            | Self::Count(number)
            | Self::Bytes(number)
            | Self::Largest(number)
            | Self::Estimate(number)
            | Self::PerSecond(number) => number,
            Self::Private { own, inherited } => sum([own, inherited]),
            Self::BytesPerSecond(rate) => return Some(rate),
            Self::Unknown | Self::Text(_) | Self::Absent(_) | Self::Steps(_) => return None,
        };
        Some(number.try_into().unwrap_or(i64::MAX))
    }

    /// The largest figure first, and texts in order.
    pub fn rank(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Id(a), Self::Id(b)) => a.cmp(b),
            (Self::Text(a) | Self::Absent(a), Self::Text(b) | Self::Absent(b)) => {
                (a.is_empty(), a).cmp(&(b.is_empty(), b))
            }
            _ => other.number().cmp(&self.number()),
        }
    }

    pub fn json(&self) -> serde_json::Value {
        match self {
            Self::Text(text) => (**text).into(),
            other => other.number().into(),
        }
    }

    pub fn show(&self) -> String {
        match self {
            Self::Unknown => "?".to_owned(),
            Self::Id(number) | Self::Count(number) => number.to_string(),
            Self::Bytes(0) | Self::Largest(0) | Self::PerSecond(0) => String::new(),
            Self::Bytes(bytes) | Self::Largest(bytes) => size(*bytes),
            Self::Private { own, inherited } => Self::Bytes(sum([*own, *inherited])).show(),
            Self::Estimate(bytes) => format!("~{}", size(*bytes)),
            Self::BytesPerSecond(rate) if rate.unsigned_abs() < NOISE => String::new(),
            Self::BytesPerSecond(rate) => format!("{}/s", signed_size(*rate).replace(' ', "")),
            Self::PerSecond(rate) => quantity(*rate as f64),
            Self::Text(text) | Self::Absent(text) => text.to_string(),
            Self::Steps(steps) => sparkline(steps),
        }
    }
}
