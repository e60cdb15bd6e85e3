//! Records one cluster, or every one on the host.

use std::path::Path;

use anyhow::Result;
use tokio::time::Instant;

use super::{Interrupts, block_on, fleet::Fleet, unless_blocked_and_interrupted};
use crate::{
    archive::{Archive, Retention, Tidier},
    cli::Record,
    export::metrics::Metrics,
    kernel::privileges,
    live::{Live, Output},
    present::{cluster::title, events::Item},
    recording::{Happening, Tick},
    text::counted,
};

/// One cluster's recording, with its metrics and its lines in the log.
pub struct Recorder {
    pub live: Live,
    metrics: Option<Metrics>,
    /// Its label, where it is one of several.
    name: Option<String>,
}

impl Recorder {
    pub fn new(live: Live, first: &Tick, metrics: Option<Metrics>, name: Option<String>) -> Self {
        let recorder = Self { live, metrics, name };
        recorder.live.model.state.cluster.missing.iter().for_each(|gap| recorder.log(&format!("{gap}.")));
        // Whoever started it has just said what it is attached to.
        let is_news = |what: &Happening| !matches!(what, Happening::Attached { .. });
        recorder.take(first, is_news);
        recorder
    }

    fn label(&self) -> &str {
        self.name.as_deref().unwrap_or("main")
    }

    fn log(&self, line: &str) {
        match &self.name {
            Some(name) => log::info!("{name}: {line}"),
            None => log::info!("{line}"),
        }
    }

    fn take(&self, tick: &Tick, is_news: impl Fn(&Happening) -> bool) {
        let model = &self.live.model;
        self.metrics.iter().for_each(|metrics| metrics.update(self.label(), model, tick));
        for event in tick.events.iter().filter(|event| is_news(&event.what)) {
            // A crash has one post-mortem, which counts its further deaths.
            let item = match &event.what {
                Happening::Death(death) => model.state.past.post_mortem_of(event.at, death).map(Item::Death),
                // The kernel has logged these already.
                Happening::EarlierKill(_) => None,
                _ => Some(Item::Event(event)),
            };
            item.into_iter().for_each(|item| self.log(&item.summary()));
        }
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
        outcome.and(self.live.finish().await)
    }
}

async fn record(arguments: &Record, archive: Option<Archive>, tidier: Option<Tidier>) -> Result<()> {
    let mut interrupts = Interrupts::catch()?;
    let metrics = arguments.listen.map(|_| Metrics::default());
    let paths = arguments.output.iter().chain(&arguments.dir);
    let mut places = Vec::from_iter(paths.map(|path| path.display().to_string()));
    if let Some((metrics, address)) = metrics.as_ref().zip(arguments.listen) {
        places.push(format!("http://{}/metrics", metrics.serve(address).await?));
    }
    // Nothing is deleted by a recorder that fails to start.
    let begin = |what: String| {
        log::info!("recording to {}: {what}", places.join(" and "));
        tidier.map_or(Ok(()), Tidier::start)
    };
    let stop = async {
        let until = arguments.sampling.duration.and_then(|duration| Instant::now().checked_add(duration));
        interrupts.next_or_until(until).await;
    };

    if arguments.all {
        let mut fleet = Fleet::new(arguments, archive, metrics);
        let running = unless_blocked_and_interrupted(fleet.start()).await?;
        begin(format!("{}, and any that start", counted(running, "cluster")))?;
        return fleet.run(stop).await;
    }
    let output = match (arguments.output.as_deref(), archive) {
        (Some(path), _) if path == Path::new("-") => Some(Output::standard_output()?),
        (Some(path), _) => Some(Output::file(path)?),
        (None, archive) => archive.map(|archive| Output::directory(archive.rotation(None))).transpose()?,
    };
    let attaching = Live::start(arguments.sampling.options(), output, false);
    let (live, first) = unless_blocked_and_interrupted(attaching).await??;
    begin(title(&live.model))?;
    Recorder::new(live, &first, metrics, None).run(stop, |_| true).await
}

pub fn run(arguments: &Record) -> Result<()> {
    privileges::require()?;
    privileges::shelter();
    let retention = Retention { age: arguments.keep, bytes: arguments.max_size };
    let opened = arguments.dir.as_deref().map(|root| Archive::open(root, retention, arguments.all));
    let (archive, tidier) = opened.transpose()?.unzip();
    let outcome = block_on(record(arguments, archive.clone(), tidier));
    archive.into_iter().for_each(Archive::close);
    outcome
}
