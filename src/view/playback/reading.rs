//! Reads a stretch of a recording from end to end.

use std::{
    io::{self, IsTerminal},
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};

use crate::{
    domain::{
        records::{Backend, Tick},
        units::{Time, TypedTime},
    },
    explain::model::{Model, State},
    store::recording::{ClockPeriod, Entry, Recording},
};

pub struct Reading {
    periods: Vec<ClockPeriod>,
    times: RangeInclusive<Time>,
}

/// Shows on standard error how far a long read has come, if someone is there to see it.
struct Progress {
    due: Option<Instant>,
    shown: bool,
}

impl Progress {
    fn new() -> Self {
        let due = io::stderr().is_terminal().then(|| Instant::now() + Duration::from_millis(500));
        Self { due, shown: false }
    }

    fn show(&mut self, share: f64) {
        if let Some(due) = self.due.as_mut().filter(|due| **due <= Instant::now()) {
            *due = Instant::now() + Duration::from_millis(200);
            self.shown = true;
            eprint!("\rreading {:.0}%", 100.0 * share);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.shown {
            eprint!("\r{:12}\r", "");
        }
    }
}

impl Reading {
    pub fn open(recording: &Recording, from: Option<TypedTime>, to: Option<TypedTime>) -> Result<Self> {
        let periods = recording.periods()?;
        let range = ClockPeriod::span(&periods);
        let times = TypedTime::between(from, to, &range)?;
        if times.start() > range.end() || times.end() < range.start() {
            bail!(
                "those times are outside the recording, which runs from {} to {}",
                range.start(),
                range.end()
            );
        }
        Ok(Self { periods, times })
    }

    /// The times that it covers.
    pub fn range(&self) -> RangeInclusive<Time> {
        let whole = ClockPeriod::span(&self.periods);
        *whole.start().max(self.times.start())..=*whole.end().min(self.times.end())
    }

    /// Calls `visit` after each tick, with the backends that went. Returns the model at the end, whose
    /// past is this stretch alone, and the times after which damage made ticks unreadable.
    pub fn fold(
        &self,
        mut visit: impl FnMut(&Model, &Tick, Vec<Backend>) -> Result<()>,
    ) -> Result<(Model, Vec<Time>)> {
        let (mut model, mut departed, mut has_begun) = (Model::default(), Vec::new(), false);
        let mut progress = Progress::new();
        let mut take = |entry: Entry<State, &Tick>, share| {
            progress.show(share);
            match entry {
                Entry::State(header, state) => departed.extend(model.restore(state, header.at)),
                Entry::Tick(tick) if tick.at < *self.times.start() => {
                    // After the clock was set back, such ticks can come in the middle of the stretch.
                    let past = has_begun.then(|| model.state.past.clone());
                    model.apply(tick);
                    past.into_iter().for_each(|past| model.state.past = past);
                }
                Entry::Tick(tick) => {
                    if !std::mem::replace(&mut has_begun, true) {
                        departed.clear();
                        // The key frame sums up what came before, which is no part of this report.
                        model.state.past = std::mem::take(&mut model.state.past).restarted();
                    }
                    departed.extend(model.apply(tick));
                    visit(&model, tick, std::mem::take(&mut departed))?;
                }
            }
            Ok(())
        };
        let mut gaps = Vec::new();
        for period in &self.periods {
            if period.range.start() <= self.times.end() && self.times.start() <= period.range.end() {
                let cursor = period.recording.at(*self.times.start())?;
                gaps.extend(cursor.read_until(*self.times.end(), &mut take)?);
            }
        }
        drop(progress);
        ensure!(has_begun, "the recording has no tick between those times");
        for gap in &gaps {
            log::warn!(
                "pgmemtrace: the recording is damaged after {gap}: the ticks up to its next key frame are \
                 left out"
            );
        }
        Ok((model, gaps))
    }
}
