//! Moves a model to any time in a recording.

use std::{ops::RangeInclusive, time::Duration};

use anyhow::Result;

use crate::{
    domain::units::Time,
    explain::model::{Model, State, WINDOW},
    store::recording::{ClockPeriod, Cursor, Entry, Recording},
};

pub struct Player {
    periods: Vec<ClockPeriod>,
    /// The index of the period that the model is in.
    period: usize,
    cursor: Cursor,
    /// Read, and not yet applied: a tick, and before it any state that it starts from.
    ahead: Vec<Entry<State>>,
    pub model: Model,
}

/// The nearest to `time`. Where the clock was set back a time comes twice, and this picks the later.
fn period_at(periods: &[ClockPeriod], time: Time) -> usize {
    let distance =
        |period: &ClockPeriod| period.range.start().since(time).max(time.since(*period.range.end()));
    let nearest = (0..periods.len()).rev().min_by_key(|at| distance(&periods[*at]));
    if time == Time::MAX { periods.len() - 1 } else { nearest.unwrap_or(0) }
}

impl Player {
    /// Opens at the last tick that is no later than `time`, or else at the first. `Time::MAX` is the end.
    pub fn open(
        recording: Recording,
        time: impl FnOnce(&RangeInclusive<Time>) -> Result<Time>,
    ) -> Result<Self> {
        let periods = recording.periods()?;
        let time = time(&ClockPeriod::span(&periods))?;
        Self::within(period_at(&periods, time), periods, time)
    }

    fn within(period: usize, periods: Vec<ClockPeriod>, time: Time) -> Result<Self> {
        let range = &periods[period].range;
        let time = time.clamp(*range.start(), *range.end().max(range.start()));
        let cursor = periods[period].recording.at(time - WINDOW)?;
        let mut player = Self { periods, period, cursor, ahead: Vec::new(), model: Model::default() };
        player.apply_next()?;
        while player.peek_in_period()?.is_some_and(|next| next <= time) {
            player.apply_next()?;
        }
        Ok(player)
    }

    fn go_to(&mut self, period: usize, time: Time) -> Result<()> {
        *self = Self::within(period, self.periods.clone(), time)?;
        Ok(())
    }

    pub fn range(&self) -> RangeInclusive<Time> {
        ClockPeriod::span(&self.periods)
    }

    pub fn seek(&mut self, time: Time) -> Result<()> {
        self.go_to(period_at(&self.periods, time), time)
    }

    fn peek_in_period(&mut self) -> Result<Option<Time>> {
        loop {
            if let Some(Entry::Tick(tick)) = self.ahead.last() {
                return Ok(Some(tick.at));
            }
            let Some(entry) = self.cursor.next()? else { return Ok(None) };
            self.ahead.push(entry);
        }
    }

    /// The time of the next tick.
    pub fn peek(&mut self) -> Result<Option<Time>> {
        Ok(self.peek_in_period()?.or(self.periods.get(self.period + 1).map(|next| *next.range.start())))
    }

    fn apply_next(&mut self) -> Result<bool> {
        if self.peek_in_period()?.is_none() {
            return Ok(false);
        }
        for entry in self.ahead.drain(..) {
            match entry {
                Entry::State(header, state) => {
                    // Each state has its own summary of the past, and a replay shows that.
                    self.model = Model::default();
                    self.model.restore(state, header.at);
                }
                Entry::Tick(tick) => drop(self.model.apply(&tick)),
            }
        }
        Ok(true)
    }

    /// Moves on by one tick. Returns false at the end.
    pub fn step(&mut self) -> Result<bool> {
        if self.apply_next()? {
            return Ok(true);
        }
        let has_next = self.period + 1 < self.periods.len();
        if has_next {
            self.go_to(self.period + 1, Time::MIN)?;
        }
        Ok(has_next)
    }

    pub fn step_back(&mut self) -> Result<()> {
        let now = self.model.state.at;
        if self.period > 0 && now <= *self.periods[self.period].range.start() {
            self.go_to(self.period - 1, Time::MAX)
        } else {
            self.go_to(self.period, now - Duration::from_nanos(1))
        }
    }

    /// Returns false if there is none.
    pub fn go_to_next_event(&mut self) -> Result<bool> {
        for period in self.period..self.periods.len() {
            let after = if period == self.period { self.model.state.at } else { Time::MIN };
            if let Some(time) = self.periods[period].recording.at(after)?.next_event(after..Time::MAX)? {
                return self.go_to(period, time).map(|()| true);
            }
        }
        Ok(false)
    }

    /// Returns false if there is none.
    pub fn go_to_previous_event(&mut self) -> Result<bool> {
        let State { at: now, past, .. } = &self.model.state;
        let known =
            past.events.iter().map(|event| event.at).chain(past.post_mortems.iter().map(|death| death.at));
        // An event is in the first tick after it, or a little later. The search starts a safe way back.
        let known = known.filter(|at| now.since(*at) > Duration::from_secs(5)).max();
        let near = known.map_or(Time::MIN, |known| known - Duration::from_millis(1))..*now;
        for period in (0..=self.period).rev() {
            let mut times = if period == self.period { near.clone() } else { Time::MIN..Time::MAX };
            let mut found = None;
            while let Some(time) =
                self.periods[period].recording.at(times.start)?.next_event(times.clone())?
            {
                (found, times.start) = (Some(time), time);
            }
            if let Some(time) = found {
                return self.go_to(period, time).map(|()| true);
            }
        }
        Ok(false)
    }

    pub fn gaps(&self) -> &[Time] {
        self.cursor.gaps()
    }
}
