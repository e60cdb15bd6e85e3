//! The collector's own thread, and when it ticks.

use std::{future::pending, thread, time::Duration};

use anyhow::Result;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};

use super::{Collector, Options, TickKind, deaths};
use crate::{
    domain::{
        records::{Pid, Tick},
        threads::{runtime, sleep_until_any},
        units::{Time, span},
    },
    observe::calls::TraceOptions,
};

/// However long the interval, a tick is taken once this many statements and exits are waiting for one.
const MOST_WAITING: usize = 20_000;
/// A tick that is this much later than its interval means that the collector is stuck.
const LATE: Duration = Duration::from_secs(30);

pub enum Command {
    /// Counts hardware events in this backend too.
    Select(Option<Pid>),
    /// Starts tracing a backend's calls, or stops the trace that is under way.
    ToggleTrace(TraceOptions, Pid),
    /// Cancels the statement that began at `statement`, or without one terminates the idle session.
    Stop { pid: Pid, born: Time, statement: Option<Time> },
}

/// A running collector. Its last tick follows `stop`, or is an error.
pub struct Feed {
    ticks: mpsc::UnboundedReceiver<Result<Tick>>,
    commands: Option<mpsc::UnboundedSender<Command>>,
    interval: Duration,
    /// When to say that no tick has come. It is said once.
    overdue: Option<Instant>,
}

impl Feed {
    pub fn start(options: Options) -> Result<Self> {
        // Nothing holds the collector up. The reader keeps up because it never waits for an output.
        let (sender, ticks) = mpsc::unbounded_channel();
        let (commands, inbox) = mpsc::unbounded_channel();
        let interval = options.interval;
        thread::Builder::new().name("collector".to_owned()).spawn(move || {
            let run = || runtime()?.block_on(Collector::new(options)?.run(&sender, inbox));
            if let Err(error) = run() {
                let _ = sender.send(Err(error));
            }
        })?;
        Ok(Self { ticks, commands: Some(commands), interval, overdue: None })
    }

    pub async fn next(&mut self) -> Result<Option<Tick>> {
        let tick = loop {
            tokio::select! {
                biased;
                tick = self.ticks.recv() => break tick.transpose()?,
                () = sleep_until_any(self.overdue) => {
                    self.overdue = None;
                    log::warn!("A tick is {} late: the collector is blocked, or was stopped.", span(LATE));
                }
            }
        };
        anyhow::ensure!(tick.is_some() || self.commands.is_none(), "the collector stopped unexpectedly");
        self.overdue = Some(Instant::now() + self.interval + LATE);
        Ok(tick)
    }

    pub fn has_more(&self) -> bool {
        !self.ticks.is_empty()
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
    fn handle_command(&mut self, command: Command) {
        match (command, &mut self.tracing) {
            (Command::Select(pid), _) => self.hardware_watch.selected = pid,
            (Command::Stop { pid, born, statement }, _) => self.stop_on_request(pid, born, statement),
            (Command::ToggleTrace(..), Some(tracing)) => tracing.stop(),
            (Command::ToggleTrace(trace_options, pid), None) => self.start_trace(trace_options, Some(pid)),
        }
    }

    async fn run(
        mut self,
        ticks: &mpsc::UnboundedSender<Result<Tick>>,
        mut commands: mpsc::UnboundedReceiver<Command>,
    ) -> Result<()> {
        let urgent_events = self.sampler.urgent_events()?;
        let next_urgent_event = async || match &urgent_events {
            Some(urgent_events) => urgent_events.readable().await.map(|mut ready| ready.clear_ready()),
            None => pending().await,
        };
        let mut due = Instant::now();
        loop {
            let wake = self.until_search().map_or(due, |wait| due.min(Instant::now() + wait));
            let steps = self.watch.next_step().into_iter().chain(self.guard.next_look());
            let wake = steps.map(Instant::from).fold(wake, Instant::min);
            tokio::select! {
                () = sleep_until(wake) => {}
                ready = next_urgent_event() => {
                    ready?;
                    self.handle_inspections(std::time::Instant::now());
                    self.handle_kernel_events();
                }
                command = commands.recv() => match command {
                    Some(command) => self.handle_command(command),
                    None => break,
                },
            }
            self.keep_guard()?;
            self.keep_watch();
            let is_urgent = self.search()
                || self.guard.has_news
                || self.statements.waiting() + self.processes.departures() > MOST_WAITING;
            if is_urgent || Instant::now() >= due {
                if ticks.send(Ok(self.collect(TickKind::Usual)?)).is_err() {
                    return Ok(());
                }
                let next = due + self.options.interval;
                due = if is_urgent || next < Instant::now() {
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
        let _ = ticks.send(self.collect(TickKind::Last));
        Ok(())
    }
}
