//! Reads the entries of a recording one after another, across its files.

use std::ops::Range;

use anyhow::{Result, anyhow, ensure};
use serde::de::{DeserializeOwned, IgnoredAny};

use super::{
    FORMAT_VERSION,
    lines::{Lines, parse_header},
    reader::Part,
    sequence::{Entry, Line, Sequence},
};
use crate::domain::units::Time;

/// The lines of one part after another.
pub(super) struct Source {
    /// The parts that are left to read, the current one last.
    parts: Vec<Part>,
    total_bytes: u64,
    /// Of the parts that have been read.
    passed_bytes: u64,
    lines: Lines,
    last_was_header: bool,
}

impl Source {
    /// Replaces `line` with the next one. Returns false at the end.
    pub fn next(&mut self, line: &mut Line) -> Result<bool> {
        self.read(line).map_err(|error| {
            anyhow!("cannot read {}: {error}", self.parts.last().map_or("the recording", |part| &part.name))
        })
    }

    fn read(&mut self, line: &mut Line) -> Result<bool> {
        line.starts_part = false;
        loop {
            if !self.lines.next(&mut line.bytes)? {
                let [.., next, passed] = &self.parts[..] else { return Ok(false) };
                self.lines = Lines::new(&next.store, next.compressed, next.offset);
                self.passed_bytes += passed.store.len();
                self.parts.pop();
                line.starts_part = true;
            } else if !line.bytes.trim_ascii().is_empty() {
                line.header = parse_header(&line.bytes);
                let version = line.header.map_or(FORMAT_VERSION, |header| header.version);
                ensure!(
                    version <= FORMAT_VERSION,
                    "it has format version {version}, and this pgmemtrace reads up to {FORMAT_VERSION}: upgrade pgmemtrace"
                );
                line.follows_header = std::mem::replace(&mut self.last_was_header, line.header.is_some());
                return Ok(true);
            }
        }
    }

    /// The share that has been read, from 0 to 1.
    pub fn progress(&self) -> f64 {
        (self.passed_bytes.saturating_add(self.lines.offset()) as f64 / self.total_bytes.max(1) as f64)
            .min(1.0)
    }
}

pub struct Cursor {
    pub(super) source: Source,
    pub(super) sequence: Sequence,
    line: Line,
    /// The time of the segment that it began at.
    pub(super) start: Time,
}

impl Cursor {
    /// Starts at the segment at `offset` in the first of `parts`. `start` is that segment's time.
    pub(super) fn new(parts: &[Part], offset: u64, start: Time) -> Self {
        let first = &parts[0];
        let source = Source {
            lines: Lines::new(&first.store, first.compressed, offset),
            parts: parts.iter().rev().cloned().collect(),
            total_bytes: parts.iter().map(|part| part.store.len()).sum(),
            passed_bytes: 0,
            last_was_header: false,
        };
        let sequence = Sequence::new(start, offset == first.offset && first.follows_damage);
        Self { source, sequence, line: Line::default(), start }
    }

    /// The times after which damage made ticks unreadable.
    pub fn gaps(&self) -> &[Time] {
        &self.sequence.gaps
    }

    pub fn next<S: DeserializeOwned>(&mut self) -> Result<Option<Entry<S>>> {
        self.next_entry(b"")
    }

    /// The first tick strictly within `times` that has events. Most others are not even parsed.
    pub fn next_event(mut self, times: Range<Time>) -> Result<Option<Time>> {
        loop {
            match self.next_entry::<IgnoredAny>(br#""events""#)? {
                Some(Entry::Tick(tick)) if tick.at >= times.end => return Ok(None),
                Some(Entry::Tick(tick)) if tick.at > times.start && !tick.events.is_empty() => {
                    return Ok(Some(tick.at));
                }
                Some(_) => {}
                None => return Ok(None),
            }
        }
    }

    /// Passes over the ticks that do not have the text `containing`.
    fn next_entry<S: DeserializeOwned>(&mut self, containing: &[u8]) -> Result<Option<Entry<S>>> {
        let line = &mut self.line;
        while self.source.next(line)? {
            let is_wanted = !line.may_be_tick() || memchr::memmem::find(&line.bytes, containing).is_some();
            if is_wanted && let Some(entry) = self.sequence.entry(line, || line.parse()) {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }
}
