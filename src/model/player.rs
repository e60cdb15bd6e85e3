//! Moves a model to any time in a recording.

use std::{ops::RangeInclusive, time::Duration};

use anyhow::Result;

use super::{Model, State, WINDOW};
use crate::{
    recording::{Cursor, Entry, Recording},
    units::Time,
};

pub struct Player {
    recording: Recording,
    pub range: RangeInclusive<Time>,
    cursor: Cursor,
    /// Read, and not yet applied: a tick, and before it any state that it starts from.
    ahead: Vec<Entry<State>>,
    pub model: Model,
}

impl Player {
    /// At the last tick that is no later than `time`, or else the first.
    pub fn open(
        recording: Recording,
        time: impl FnOnce(&RangeInclusive<Time>) -> Result<Time>,
    ) -> Result<Self> {
        let range = recording.range()?;
        let time = time(&range)?.clamp(*range.start(), *range.end().max(range.start()));
        let mut player = Self {
            cursor: recording.at(time - WINDOW)?,
            recording,
            range,
            ahead: Vec::new(),
            model: Model::default(),
        };
        player.step()?;
        player.play_until(time)?;
        Ok(player)
    }

    pub fn seek(&mut self, time: Time) -> Result<()> {
        *self = Self::open(self.recording.clone(), |_| Ok(time))?;
        Ok(())
    }

    /// The time of the next tick.
    pub fn peek(&mut self) -> Result<Option<Time>> {
        loop {
            if let Some(Entry::Tick(tick)) = self.ahead.last() {
                return Ok(Some(tick.at));
            }
            let Some(entry) = self.cursor.next()? else { return Ok(None) };
            self.ahead.push(entry);
        }
    }

    /// Returns false at the end.
    pub fn step(&mut self) -> Result<bool> {
        let has_next = self.peek()?.is_some();
        for entry in self.ahead.drain(..).filter(|_| has_next) {
            match entry {
                Entry::State(header, state) => {
                    // Each state has its own summary of the past, and a replay shows that.
                    self.model = Model::default();
                    self.model.restore(state, header.at);
                }
                Entry::Tick(tick) => drop(self.model.apply(&tick)),
            }
        }
        Ok(has_next)
    }

    fn play_until(&mut self, time: Time) -> Result<()> {
        while self.peek()?.is_some_and(|next| next <= time) {
            self.step()?;
        }
        Ok(())
    }

    pub fn step_back(&mut self) -> Result<()> {
        self.seek(self.model.state.at - Duration::from_nanos(1))
    }

    /// Returns false if there is none.
    pub fn go_to_next_event(&mut self) -> Result<bool> {
        let now = self.model.state.at;
        let found = self.recording.at(now)?.next_event(now..Time::MAX)?;
        found.map(|time| self.seek(time)).transpose().map(|moved| moved.is_some())
    }

    /// Returns false if there is none.
    pub fn go_to_previous_event(&mut self) -> Result<bool> {
        let State { at: now, past, .. } = &self.model.state;
        let known =
            past.events.iter().map(|event| event.at).chain(past.post_mortems.iter().map(|death| death.at));
        // An event is in the first tick after it, or a little later. The search starts a safe way back.
        let known = known.filter(|at| now.since(*at) > Duration::from_secs(5)).max();
        let mut after = known.unwrap_or(*self.range.start()) - Duration::from_millis(1);
        let mut found = None;
        while let Some(time) = self.recording.at(after)?.next_event(after..*now)? {
            (found, after) = (Some(time), time);
        }
        found.map(|time| self.seek(time)).transpose().map(|moved| moved.is_some())
    }

    pub fn gaps(&self) -> &[Time] {
        &self.cursor.gaps
    }
}
