//! A backend's memory between statements, over its whole life, in a few points.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{innermost_callers, telling_frames};
use crate::domain::{
    records::Growth,
    text::Text,
    units::{Time, totals_by_key},
};

const TREND_POINTS: usize = 8;
const MOST_STACKS: usize = 6;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trend {
    /// Spread about evenly from the first to the latest.
    pub points: Vec<TrendPoint>,
    /// The backend's largest contexts at the first point.
    pub first: Vec<(Text, u64)>,
    /// The code that has touched the most new pages since then, each as its innermost functions. Heaviest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stacks: Vec<(Text, u64)>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct TrendPoint {
    pub at: Time,
    pub live: u64,
}

/// As an array, which is how the format has it.
impl Serialize for TrendPoint {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.at, self.live).serialize(serializer)
    }
}

impl Trend {
    /// From its first point to its last.
    pub fn age(&self) -> Duration {
        self.points
            .first()
            .zip(self.points.last())
            .map_or(Duration::ZERO, |(first, last)| last.at.since(first.at))
    }

    pub(super) fn add_growth(&mut self, growth: &Growth) {
        let callers = innermost_callers(&telling_frames(&growth.frames));
        self.stacks = totals_by_key(self.stacks.drain(..).chain([(callers.into(), growth.bytes)]));
        self.stacks.truncate(MOST_STACKS);
    }

    pub(super) fn add(&mut self, at: Time, live: u64) {
        self.points.push(TrendPoint { at, live });
        if self.points.len() > TREND_POINTS {
            let gap_without = |index: &usize| self.points[index + 1].at.since(self.points[index - 1].at);
            let most_crowded = (1..self.points.len() - 1).min_by_key(gap_without).unwrap_or(1);
            self.points.remove(most_crowded);
        }
    }
}
