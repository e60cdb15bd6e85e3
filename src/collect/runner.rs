//! The collector's own thread, and when it ticks.

use std::{future::pending, thread, time::Duration};

use anyhow::Result;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};

use super::{Collector, Options, TickKind, deaths};
use crate::{
    calls::Terms,
    recording::{Pid, Tick},
};

/// How often a cluster that is down is looked for. A crash loop may leave it up for only a moment.
const BETWEEN_SEARCHES: Duration = Duration::from_millis(100);

pub enum Command {
    /// Counts hardware events in this backend too.
    Select(Option<Pid>),
    /// Starts tracing a backend's calls, or stops the trace that is under way.
    ToggleTrace(Terms, Pid),
}

/// A running collector. Its last tick follows `stop`, or is an error.
pub struct Feed {
    ticks: mpsc::Receiver<Result<Tick>>,
    commands: Option<mpsc::UnboundedSender<Command>>,
}

impl Feed {
    pub fn start(options: Options) -> Self {
        // A reader that falls behind holds the collector up, and what the hooks then lose is counted.
        let (sender, ticks) = mpsc::channel(16);
        let (commands, inbox) = mpsc::unbounded_channel();
        thread::spawn(move || {
            let run = || crate::runtime()?.block_on(Collector::new(options)?.run(&sender, inbox));
            if let Err(error) = run() {
                let _ = sender.blocking_send(Err(error));
            }
        });
        Self { ticks, commands: Some(commands) }
    }

    pub async fn next(&mut self) -> Result<Option<Tick>> {
        let tick = self.ticks.recv().await.transpose()?;
        anyhow::ensure!(tick.is_some() || self.commands.is_none(), "the collector stopped unexpectedly");
        Ok(tick)
    }

    pub fn send(&self, command: Command) {
        // If the collector has gone, `next` says why.
        let _ = self.commands.as_ref().map(|commands| commands.send(command));
    }

    pub fn stop(&mut self) {
        self.commands = None;
    }
}

impl Collector {
    fn obey(&mut self, command: Command) {
        match (command, &mut self.tracing) {
            (Command::Select(pid), _) => self.watched.selected = pid,
            (Command::ToggleTrace(..), Some(tracing)) => tracing.stop(),
            (Command::ToggleTrace(terms, pid), None) => self.start_trace(terms, Some(pid)),
        }
    }

    async fn run(
        mut self,
        ticks: &mpsc::Sender<Result<Tick>>,
        mut commands: mpsc::UnboundedReceiver<Command>,
    ) -> Result<()> {
        let doorbell = self.sampler.doorbell()?;
        let rung = async || match &doorbell {
            Some(doorbell) => doorbell.readable().await.map(|mut ready| ready.clear_ready()),
            None => pending().await,
        };
        let mut due = Instant::now();
        loop {
            let wake = if self.cluster.up { due } else { due.min(Instant::now() + BETWEEN_SEARCHES) };
            tokio::select! {
                () = sleep_until(wake) => {}
                rung = rung() => {
                    rung?;
                    self.take_inspections(std::time::Instant::now());
                    self.take_kernel_events();
                }
                command = commands.recv() => match command {
                    Some(command) => self.obey(command),
                    None => break,
                },
            }
            let has_come_up = !self.cluster.up && self.look_for_postmaster()?;
            if has_come_up || Instant::now() >= due {
                if ticks.send(Ok(self.collect(TickKind::Usual)?)).await.is_err() {
                    return Ok(());
                }
                let next = due + self.options.interval;
                due = if has_come_up || next < Instant::now() {
                    Instant::now() + self.options.interval
                } else {
                    next
                };
            }
            // However long the interval, a death is not kept waiting.
            if self.deaths.is_pending() {
                due = due.min(Instant::now() + deaths::SHORTEST_WAIT);
            }
        }
        let _ = ticks.send(self.collect(TickKind::Last)).await;
        Ok(())
    }
}
