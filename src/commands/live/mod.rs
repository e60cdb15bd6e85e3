//! Joins a collector to the model, and to wherever its ticks are kept.
//!
//! This runs on the thread that also draws the screen and serves metrics, so nothing here waits for I/O.

mod on_alert;
mod output;

use std::{
    env, fs,
    io::Write,
    path::{Path, PathBuf},
    pin::Pin,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tokio::{
    task::{JoinSet, spawn_blocking},
    time::timeout,
};

use self::on_alert::OnAlert;
pub use self::output::Output;
use crate::{
    domain::{
        records::{Cause, EventKind, Level, Pid, Tick},
        units::Time,
    },
    explain::model::Model,
    observe::{
        calls::{TraceOptions, check_traceable},
        collect::{Command, Feed, Options},
    },
    store::recording::{RecentTicks, create_private},
    view::{
        alerts::{Alert, Alerts},
        tui::{LiveSource, Stop},
    },
};

/// In a crash loop, the last minutes are saved no more often than this.
const BETWEEN_SAVES: Duration = Duration::from_secs(300);
/// How long the start waits for its first tick to be written, so that the recording opens at once.
const FIRST_WRITE: Duration = Duration::from_secs(1);
/// How long the end waits for the collector's last tick, and for a save.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

pub struct Live {
    pub model: Model,
    /// Those of the last tick.
    pub latest_alerts: Vec<Alert>,
    alerts: Alerts,
    on_alert: Option<OnAlert>,
    feed: Feed,
    output: Option<Output>,
    recent_ticks: Option<RecentTicks>,
    saved: Option<Instant>,
    saves: JoinSet<()>,
}

fn save_in(directory: &Path, name: &str, bytes: &[u8]) -> Result<PathBuf> {
    let path = std::path::absolute(directory.join(format!("{name}-{}.jsonl.zst", Time::now().compact())))?;
    let mut file = create_private(&path)?;
    file.write_all(bytes).and_then(|()| file.sync_all()).inspect_err(|_| drop(fs::remove_file(&path)))?;
    Ok(path)
}

impl Live {
    /// Returns with the first tick, so the probes are attached by then.
    pub async fn start(
        options: Options,
        on_alert: Option<String>,
        output: Option<Output>,
        keeps_last_minutes: bool,
    ) -> Result<(Self, Tick)> {
        let mut live = Self {
            model: Model::default(),
            latest_alerts: Vec::new(),
            alerts: Alerts::default(),
            on_alert: on_alert.map(OnAlert::start).transpose()?,
            feed: Feed::start(options)?,
            output,
            recent_ticks: keeps_last_minutes.then(RecentTicks::new),
            saved: None,
            saves: JoinSet::new(),
        };
        let first = live.advance().await?;
        if let Some(output) = &live.output {
            let _ = timeout(FIRST_WRITE, output.outlet().drained()).await;
        }
        Ok((live, first))
    }

    /// Waits for the next tick and takes it in. It can be cancelled without losing one.
    pub async fn advance(&mut self) -> Result<Tick> {
        let tick = self.feed.next().await?.context("the collector has stopped")?;
        self.take(&tick)?;
        Ok(tick)
    }

    fn take(&mut self, tick: &Tick) -> Result<()> {
        let is_kept = self.output.as_ref().is_some_and(|output| output.outlet().backlog() == 0);
        self.output.iter_mut().try_for_each(|output| output.write(tick, &self.model.state))?;
        self.recent_ticks
            .iter_mut()
            .try_for_each(|recent_ticks| recent_ticks.write(tick, &self.model.state))?;
        self.model.apply(tick);
        self.latest_alerts = self.alerts.after(tick, &self.model);
        if let Some(on_alert) = &self.on_alert {
            self.latest_alerts.iter().for_each(|alert| on_alert.send(alert));
        }

        let is_oom_kill = tick
            .events
            .iter()
            .any(|event| matches!(&event.what, EventKind::Death(death) if death.cause == Cause::OomKill));
        if is_oom_kill && !is_kept && self.saved.is_none_or(|saved| saved.elapsed() > BETWEEN_SAVES) {
            self.saved = Some(Instant::now());
            self.save("pgmemtrace-oom")?;
        }
        Ok(())
    }

    /// Saves the last minutes in the working directory, or else the temporary one. The log says how it went.
    fn save(&mut self, name: &'static str) -> Result<()> {
        let Some(recent_ticks) = &mut self.recent_ticks else { return Ok(()) };
        recent_ticks.end_segment()?;
        let bytes = recent_ticks.bytes();
        self.saves.spawn_blocking(move || {
            match save_in(Path::new("."), name, &bytes).or_else(|_| save_in(&env::temp_dir(), name, &bytes)) {
                Ok(path) => log::info!("Saved {}", path.display()),
                Err(error) => log::warn!("The last minutes could not be saved: {error:#}"),
            }
        });
        Ok(())
    }

    async fn take_last_ticks(&mut self, tell: impl Fn(&Alert)) -> Result<()> {
        self.feed.stop();
        while let Some(tick) = self.feed.next().await? {
            self.take(&tick)?;
            self.latest_alerts.iter().for_each(&tell);
        }
        Ok(())
    }

    /// Takes a last tick, whose alerts go to `tell`. Then it closes the recording, whatever else has failed.
    pub async fn finish(mut self, tell: impl Fn(&Alert)) -> Result<()> {
        let last =
            timeout(LONGEST_WAIT, self.take_last_ticks(tell)).await.context("the collector is blocked");
        let Self { model, output, saves, on_alert, .. } = self;
        let closed =
            spawn_blocking(move || output.map_or(Ok(()), |output| output.finish(&model.state))).await?;
        let saved =
            timeout(LONGEST_WAIT, saves.join_all()).await.context("the last minutes could not be saved");
        if let Some(on_alert) = on_alert {
            on_alert.finish().await;
        }
        last?.and(closed).and(saved.map(drop))
    }
}

impl LiveSource for Live {
    fn model(&self) -> &Model {
        &self.model
    }

    fn next_tick(&mut self) -> Pin<Box<dyn Future<Output = Result<Tick>> + '_>> {
        Box::pin(self.advance())
    }

    fn is_behind(&self) -> bool {
        self.feed.has_more()
    }

    fn last_minutes(&mut self) -> Vec<u8> {
        self.recent_ticks.as_mut().map(RecentTicks::bytes).unwrap_or_default()
    }

    fn save_last_minutes(&mut self) -> Result<()> {
        self.save("pgmemtrace")
    }

    fn select(&self, backend: Option<Pid>) {
        self.feed.send(Command::Select(backend));
    }

    fn stop(&self, Stop { pid, born, statement }: Stop) {
        self.feed.send(Command::Stop { pid, born, statement });
    }

    fn toggle_trace(&self, level: Level, backend: Pid, longest: Duration) -> Result<()> {
        let state = &self.model.state;
        if !state.past.is_tracing() {
            check_traceable(backend, state.cluster.pid.unwrap_or(0))?;
        }
        let trace_options =
            TraceOptions { level, duration: Some(longest), budget: Some(TraceOptions::DEFAULT_BUDGET) };
        self.feed.send(Command::ToggleTrace(trace_options, backend));
        Ok(())
    }
}
