//! Takes one cluster's ticks as they come, and passes them to the metrics and the log.

use anyhow::Result;

use crate::{
    commands::live::Live,
    domain::{
        records::{EventKind, Tick},
        text::counted,
    },
    view::{alerts::Alerts, export::metrics::Metrics, present::events::Item},
};

/// One cluster's recording, with its metrics and its lines in the log.
pub struct Recorder {
    pub live: Live,
    metrics: Option<Metrics>,
    /// The cluster's label, when several are recorded.
    name: Option<String>,
}

fn log_for(cluster: Option<&str>, line: &str) {
    match cluster {
        Some(name) => log::info!("{name}: {line}"),
        None => log::info!("{line}"),
    }
}

impl Recorder {
    pub fn new(live: Live, first: &Tick, metrics: Option<Metrics>, name: Option<String>) -> Self {
        let recorder = Self { live, metrics, name };
        recorder.live.model.state.cluster.missing.iter().for_each(|gap| recorder.log(&format!("{gap}.")));
        // The caller has just logged what it attached to, so that event is not logged again.
        let is_news = |what: &EventKind| !matches!(what, EventKind::Attached { .. });
        recorder.take(first, is_news);
        recorder
    }

    fn label(&self) -> &str {
        self.name.as_deref().unwrap_or("main")
    }

    fn log(&self, line: &str) {
        log_for(self.name.as_deref(), line);
    }

    fn take(&self, tick: &Tick, is_news: impl Fn(&EventKind) -> bool) {
        let model = &self.live.model;
        self.metrics.iter().for_each(|metrics| metrics.update(self.label(), model, tick));
        // The kernel has logged earlier kills already.
        let is_listed = |what: &EventKind| {
            is_news(what)
                && !Alerts::covers(what)
                && !matches!(what, EventKind::EarlierKill(_) | EventKind::Freed { .. })
        };
        let events = tick.events.iter().filter(|event| is_listed(&event.what));
        events.for_each(|event| self.log(&Item::Event(event).summary()));
        self.live.latest_alerts.iter().for_each(|alert| self.log(&alert.line));
        if tick.lost_events > 0 {
            self.log(&format!("{} lost: the ring buffer was full", counted(tick.lost_events, "event")));
        }
    }

    /// Records until `stop` comes, or `goes_on` says no after a tick.
    pub async fn run(
        mut self,
        stop: impl Future<Output = ()>,
        mut goes_on: impl FnMut(&Live) -> bool,
    ) -> Result<()> {
        let recording = async {
            while goes_on(&self.live) {
                let tick = self.live.advance().await?;
                self.take(&tick, |_| true);
            }
            Ok(())
        };
        let outcome: Result<()> = tokio::select! {
            outcome = recording => outcome,
            () = stop => Ok(()),
        };
        self.metrics.iter().for_each(|metrics| metrics.forget(self.label()));
        outcome.and(self.live.finish(|alert| log_for(self.name.as_deref(), &alert.line)).await)
    }
}
