//! What each line of a recording is, given the lines before it and any damage among them.

use std::borrow::Borrow;

use serde::de::DeserializeOwned;

use super::Header;
use crate::domain::{records::Tick, units::Time};

pub enum Entry<S, T = Tick> {
    /// The whole state. It comes first, and again wherever the ticks do not follow on.
    State(Header, S),
    Tick(T),
}

/// A line that is not blank.
#[derive(Default)]
pub(super) struct Line {
    pub bytes: Vec<u8>,
    pub header: Option<Header>,
    pub follows_header: bool,
    /// It is the first of another file.
    pub starts_part: bool,
}

impl Line {
    pub fn may_be_tick(&self) -> bool {
        self.header.is_none() && !self.follows_header
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Option<T> {
        // Checking the whole line is faster than letting each of its strings be checked.
        serde_json::from_str(str::from_utf8(&self.bytes).ok()?).ok()
    }
}

#[derive(Clone, Copy)]
enum Expects {
    /// Nothing can be used until the next header.
    Header,
    State(Header),
    /// A state that the ticks so far already add up to.
    KnownState,
    Tick,
}

pub(super) struct Sequence {
    expects: Expects,
    last_tick: Time,
    /// The times after which damage made ticks unreadable.
    pub gaps: Vec<Time>,
}

impl Sequence {
    pub fn new(start: Time, follows_damage: bool) -> Self {
        let gaps = Vec::from_iter(follows_damage.then_some(start));
        Self { expects: Expects::Header, last_tick: start, gaps }
    }

    /// The entry that the next line makes, if any. `tick` parses that line as a tick.
    pub fn entry<S: DeserializeOwned, T: Borrow<Tick>>(
        &mut self,
        line: &Line,
        tick: impl FnOnce() -> Option<T>,
    ) -> Option<Entry<S, T>> {
        if line.starts_part {
            self.expects = Expects::Header;
        }
        if let Some(header) = line.header {
            let follows_on = matches!(self.expects, Expects::Tick) && !header.first;
            self.expects = if follows_on { Expects::KnownState } else { Expects::State(header) };
            return None;
        }
        let entry = match std::mem::replace(&mut self.expects, Expects::Tick) {
            Expects::KnownState if line.bytes.starts_with(b"{") => return None,
            Expects::Header | Expects::KnownState => None,
            Expects::State(header) => line.parse().map(|state| Entry::State(header, state)),
            Expects::Tick => tick().inspect(|tick| self.last_tick = tick.borrow().at).map(Entry::Tick),
        };
        if entry.is_none() {
            self.expects = Expects::Header;
            // A last line without its end is being written, or was when the recorder died.
            self.gaps.extend(line.bytes.ends_with(b"\n").then_some(self.last_tick));
            self.gaps.dedup();
        }
        entry
    }
}
