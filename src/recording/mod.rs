//! The record stream and its file format, which docs/recording.md describes.
//!
//! Every type here is part of that format: a later release may add optional fields, and nothing else.

mod backend;
mod cluster;
mod contexts;
mod cursor;
mod event;
mod file;
mod groups;
mod growth;
mod lines;
mod reader;
mod spool;
mod writer;

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

pub use self::{
    backend::*,
    cluster::*,
    contexts::*,
    cursor::{Cursor, Entry},
    event::*,
    file::{create_private, create_private_directory, is_compressed},
    groups::{StatementGroup, StatementGroups},
    growth::*,
    reader::{Era, Recording},
    spool::Spool,
    writer::Writer,
};
use crate::units::Time;

pub const FORMAT_VERSION: u32 = 1;

/// How the host's clock has been set since the recorder started. Times are in order between two steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClockSteps {
    pub count: u32,
    /// All of them together. Forward is positive.
    pub milliseconds: i64,
}

impl ClockSteps {
    /// What the clock would have said at `time`, had it never been set.
    pub fn undo(self, time: Time) -> Time {
        time.shifted(self.milliseconds.saturating_neg())
    }
}

/// Processes that came and went, and are recorded only in sum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BriefProcesses {
    pub count: u64,
    pub counters: Counters,
}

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

/// All that changed since the tick before.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tick {
    pub at: Time,
    #[serde(default, skip_serializing_if = "is_default")]
    pub clock_steps: ClockSteps,
    pub cluster: Option<Cluster>,
    pub host: Option<Host>,
    pub shared: Option<Shared>,
    /// In order: a pid may exit and be born again within one tick.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub backends: Vec<Update>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub statements: Vec<Statement>,
    /// The runs that ended and are not among `statements`, in sum.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub more_statements: Vec<StatementGroup>,
    pub more_processes: Option<Box<BriefProcesses>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub growth: Vec<Growth>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<Event>,
    pub trace: Option<Trace>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub lost_events: u64,
    /// So many ticks before this one could not be written. It has their events, and nothing else.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lost_ticks: u64,
    /// The CPU time that pgmemtrace itself used.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cost_us: u64,
}

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
