//! The record stream and its file format, which docs/recording.md describes.
//!
//! Every type here is part of that format: a later release may add optional fields, and nothing else.

mod backend;
mod cluster;
mod contexts;
mod event;
mod file;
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
    event::*,
    file::{create_private, create_private_directory, is_compressed},
    growth::*,
    reader::{Cursor, Entry, Recording},
    spool::Spool,
    writer::Writer,
};
use crate::units::Time;

pub const FORMAT_VERSION: u32 = 1;

/// Opens a segment: the state at `at` follows, then the ticks after it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Header {
    #[serde(rename = "pgmemtrace")]
    pub version: u32,
    pub at: Time,
    /// The recorder started here, so nothing carries over from an earlier segment.
    #[serde(default, skip_serializing_if = "is_default")]
    pub first: bool,
}

/// All that changed since the tick before.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tick {
    pub at: Time,
    pub cluster: Option<Cluster>,
    pub host: Option<Host>,
    pub shared: Option<Shared>,
    /// In order: a pid may exit and be born again within one tick.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub backends: Vec<Update>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub statements: Vec<Statement>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub growth: Vec<Growth>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<Event>,
    pub trace: Option<Trace>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub lost_events: u64,
    /// The CPU time that pgmemtrace itself used.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cost_us: u64,
}

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
