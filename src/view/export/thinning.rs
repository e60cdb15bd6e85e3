//! Rewrites a recording with a tick or two for each minute, keeping its peaks, events and totals.

use std::{cmp::Reverse, io::Write, time::Duration};

use anyhow::Result;
use itertools::Itertools;

use crate::{
    domain::{
        records::{Backend, Growth, StatementGroups, Tick, Update},
        units::{Gain, MB, Time},
    },
    explain::model::{Model, State},
    store::recording::{Entry, Recording, Writer},
};

const MINUTE: Duration = Duration::from_secs(60);
const MOST_STATEMENTS: usize = 10;
const MOST_STACKS: usize = 8;
/// A process that came and went between two kept ticks is kept if it grew this large.
const NOTABLE: u64 = 16 * MB;

/// A minute of ticks, each with the cluster's highest total since the one before.
type Minute = Vec<(Tick, u64)>;

struct Thinner<'a, W> {
    /// The state according to the ticks that have been read.
    input: Model,
    /// The state according to the ticks that have been written.
    output: Model,
    writer: &'a mut Writer<W>,
    /// What the ticks that were left out had, besides their changes of state.
    carried: Tick,
    departed: Vec<Backend>,
}

impl<W: Write> Thinner<'_, W> {
    fn take(&mut self, tick: Tick) {
        self.departed.extend(self.input.apply(&tick));
        let carried = &mut self.carried;
        carried.statements.extend(tick.statements.into_iter().filter(|statement| statement.ended.is_some()));
        carried.growth.extend(tick.growth);
        carried.events.extend(tick.events);
        carried.trace = tick.trace.or(carried.trace.take());
        carried.more_statements.extend(tick.more_statements);
        (carried.spike, carried.dynamic_shared) = (tick.spike, tick.dynamic_shared);
        carried.lost_events.gain(tick.lost_events);
        carried.lost_ticks.gain(tick.lost_ticks);
        carried.cost_us.gain(tick.cost_us);
    }

    fn write(&mut self) -> Result<()> {
        let (now, written) = (&self.input.state, &self.output.state);
        let unborn = Backend::default();
        let as_written =
            |backend: &Backend| written.backends.get(&backend.pid).filter(|old| old.born == backend.born);
        let mut tick = std::mem::take(&mut self.carried);
        let (departures, brief): (Vec<Backend>, Vec<Backend>) = (self.departed.drain(..))
            .partition(|backend| as_written(backend).is_some() || backend.counters.peak_private >= NOTABLE);
        for backend in brief {
            let sum = tick.more_processes.get_or_insert_default();
            sum.count.gain(1);
            sum.counters.add(&backend.counters);
        }
        let departures = departures.into_iter().map(|backend| {
            let update = backend.update_since(as_written(&backend).unwrap_or(&unborn)).unwrap_or_default();
            Update { pid: backend.pid, exited: Some(now.at), ..update }
        });
        let changes = now.backends.values().filter_map(|backend| {
            let old = as_written(backend).unwrap_or(&unborn);
            // Contexts are most of a recording's size, and those of small backends say little.
            let contexts =
                if backend.counters.private() >= NOTABLE { backend.contexts.clone() } else { None };
            Backend { contexts, ..backend.clone() }.update_since(old)
        });

        let was_running =
            |pid, started| written.running.get(&pid).is_some_and(|running| running.started == started);
        tick.statements.sort_by_key(|statement| {
            Reverse((was_running(statement.pid, statement.started), statement.peak_bytes))
        });
        let mut rest = StatementGroups::default();
        let listed = tick.statements.len().min(MOST_STATEMENTS + written.running.len());
        tick.statements.drain(listed..).for_each(|run| rest.add(&run));
        tick.more_statements.drain(..).for_each(|group| rest.merge(group));
        rest.condense(2 * MOST_STATEMENTS);
        tick.more_statements = rest.by_peak();
        tick.statements.extend(
            now.running
                .values()
                .filter(|running| written.running.get(&running.pid) != Some(running))
                .cloned(),
        );
        tick.growth = Growth::heaviest(tick.growth, MOST_STACKS);
        let tick = Tick {
            at: now.at,
            clock_steps: now.clock_steps,
            cluster: (now.cluster != written.cluster).then(|| now.cluster.clone()),
            host: Some(now.host.clone()),
            shared: (now.shared != written.shared).then(|| now.shared.clone()),
            backends: departures.chain(changes).collect(),
            ..tick
        };
        self.writer.write(&tick, &self.output.state)?;
        self.output.apply(&tick);
        Ok(())
    }

    /// A minute with an event, or before one, stays whole.
    fn write_minute(&mut self, minute: Minute, event_follows: bool) -> Result<()> {
        let stays_whole = event_follows || has_events(&minute);
        let totals = minute.iter().map(|(_, total)| *total).collect_vec();
        let last = totals.len().saturating_sub(1);
        // A peak that barely stands out from the end of the minute is not worth a tick.
        let stands_out = |peak: &usize| totals[*peak] > totals[last].saturating_add(totals[last] / 100);
        let peak = totals.iter().position_max().filter(stands_out);
        for (at, (tick, _)) in minute.into_iter().enumerate() {
            let is_first = self.output.history.cluster.at(Time::MAX).is_none();
            self.take(tick);
            if stays_whole || is_first || at == last || Some(at) == peak {
                self.write()?;
            }
        }
        Ok(())
    }
}

fn has_events(minute: &Minute) -> bool {
    minute.iter().any(|(tick, _)| !tick.events.is_empty())
}

pub fn thin<W: Write>(recording: &Recording, writer: &mut Writer<W>) -> Result<()> {
    let mut thinner = Thinner {
        input: Model::default(),
        output: Model::default(),
        writer,
        carried: Tick::default(),
        departed: Vec::new(),
    };
    // It runs up to two minutes ahead, to find the peaks.
    let mut scout = Model::default();
    let (mut earlier, mut later) = (Minute::new(), Minute::new());
    let mut cursor = recording.at(Time::MIN)?;
    loop {
        let entry = cursor.next::<State>()?;
        let follows_on = matches!(entry, Some(Entry::Tick(_)));
        let is_in_minute =
            |tick: &Tick| later.first().is_none_or(|(first, _)| tick.at.since(first.at) < MINUTE);
        if !matches!(&entry, Some(Entry::Tick(tick)) if is_in_minute(tick)) {
            let event_follows = has_events(&later);
            thinner
                .write_minute(std::mem::replace(&mut earlier, std::mem::take(&mut later)), event_follows)?;
        }
        if !follows_on {
            thinner.write_minute(std::mem::take(&mut earlier), false)?;
            thinner.writer.restart()?;
        }
        match entry {
            Some(Entry::State(header, state)) => {
                for model in [&mut scout, &mut thinner.input, &mut thinner.output] {
                    model.restore(state.clone(), header.at);
                }
            }
            Some(Entry::Tick(tick)) => {
                scout.apply(&tick);
                let highest = scout.highest.total();
                later.push((tick, highest));
            }
            None => return Ok(()),
        }
    }
}
