//! One recording's file, which docs/recording.md describes.

mod cursor;
mod file;
mod lines;
mod parallel;
mod reader;
mod recent_ticks;
mod reformatted;
mod sequence;
mod writer;

use serde::{Deserialize, Serialize};

pub use self::{
    cursor::Cursor,
    file::{create_private, create_private_directory, is_compressed},
    reader::{ClockPeriod, Recording},
    recent_ticks::RecentTicks,
    sequence::Entry,
    writer::Writer,
};
use crate::domain::{
    records::{ClockSteps, is_default},
    units::Time,
};

pub const FORMAT_VERSION: u32 = 1;

/// Opens a segment: the state at `at` follows, then the ticks after it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Header {
    #[serde(rename = "pgmemtrace")]
    pub version: u32,
    pub at: Time,
    /// The recorder started or resumed here, so nothing carries over from an earlier segment.
    #[serde(default, skip_serializing_if = "is_default")]
    pub first: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub clock_steps: ClockSteps,
}
