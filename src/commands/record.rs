//! Records one cluster, or every one on the host.

use std::{collections::HashMap, path::Path, time::Duration};

use anyhow::Result;
use tokio::{
    sync::watch,
    task::{JoinHandle, spawn_local},
    time::{Instant, sleep},
};

use super::{Interrupts, block_on, say};
use crate::{
    archive::{Archive, Retention},
    cli::Record,
    collect::Options,
    export::metrics::Metrics,
    kernel::privileges,
    live::{Live, Output},
    present::{cluster::title, events::Item},
    recording::{Happening, Tick, create_private_directory},
    sleep_until_any,
    target::{DataId, Postmaster, Target, postmasters},
    text::counted,
};

const BETWEEN_SEARCHES: Duration = Duration::from_secs(2);
/// With --all, a cluster that has been down this long is let go until it is seen again.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

struct Recorder {
    live: Live,
    metrics: Option<Metrics>,
    /// Its label in the metrics, where it is one of several.
    name: Option<String>,
}

impl Recorder {
    fn label(&self) -> &str {
        self.name.as_deref().unwrap_or("main")
    }

    /// Says what someone who reads the service's log would want to know.
    fn take(&mut self, tick: &Tick) {
        let model = &self.live.model;
        self.metrics.iter().for_each(|metrics| metrics.update(self.label(), model, tick));
        let deaths = tick
            .events
            .iter()
            .filter(|event| matches!(&event.what, Happening::Death(death) if death.others.is_some()));
        let deaths = model
            .state
            .past
            .post_mortems
            .iter()
            .filter(|first| deaths.clone().any(|event| event.at == first.at));
        let notices = tick.events.iter().filter(|event| matches!(event.what, Happening::Notice(_)));
        let mut lines: Vec<String> =
            deaths.map(Item::Death).chain(notices.map(Item::Event)).map(Item::summary).collect();
        lines.extend(
            (tick.lost_events > 0)
                .then(|| format!("{} lost: the ring buffer was full", counted(tick.lost_events, "event"))),
        );
        lines.extend(self.live.take_notices());
        lines.iter().for_each(|line| {
            say(&self.name.as_ref().map_or_else(|| line.clone(), |name| format!("{name}: {line}")))
        });
    }

    async fn run(mut self, first: &Tick, mut stop: watch::Receiver<()>) -> Result<()> {
        self.live.model.state.cluster.missing.iter().for_each(|gap| say(&format!("{gap}.")));
        self.take(first);
        let mut last_up = Instant::now();
        while self.name.is_none() || last_up.elapsed() < LONGEST_WAIT {
            tokio::select! {
                tick = self.live.advance() => self.take(&tick?),
                _ = stop.changed() => break,
            }
            if self.live.model.state.cluster.up {
                last_up = Instant::now();
            }
        }
        self.metrics.iter().for_each(|metrics| metrics.forget(self.label()));
        self.live.finish().await.map(drop)
    }
}

fn archive(arguments: &Record, directory: &Path) -> Result<Output> {
    Archive::open(directory, Retention { age: arguments.keep, bytes: arguments.max_size })
        .map(Output::Directory)
}

/// The port says the most to people, and the data directory's inode tells containers apart.
fn name_of(postmaster: &Postmaster) -> String {
    format!("{}-{}", postmaster.port.unwrap_or(0), postmaster.data_id.1)
}

type Running = JoinHandle<Result<()>>;

async fn start_new_clusters(
    arguments: &Record,
    metrics: Option<&Metrics>,
    stop: &watch::Sender<()>,
    running: &mut HashMap<DataId, Running>,
) {
    for (_, ended) in running.extract_if(|_, recorder| recorder.is_finished()).collect::<Vec<_>>() {
        if let Ok(Err(error)) = ended.await {
            say(&format!("pgmemtrace: {error:#}"));
        }
    }
    for postmaster in
        postmasters().filter(|postmaster| !running.contains_key(&postmaster.data_id)).collect::<Vec<_>>()
    {
        let (id, name) = (postmaster.data_id, name_of(&postmaster));
        let options = Options { target: Target::Known(id), ..arguments.sampling.options() };
        let started = async {
            let output = arguments
                .dir
                .as_ref()
                .map(|directory| archive(arguments, &directory.join(&name)))
                .transpose()?;
            Live::start(options, output, false).await
        };
        let (started, mut stop) = (started.await, stop.subscribe());
        let (metrics, name) = (metrics.cloned(), Some(name));
        let recorder = spawn_local(async move {
            match started {
                Ok((live, first)) => Recorder { live, metrics, name }.run(&first, stop).await,
                // One cluster's trouble is no reason to stop recording the others. It is tried again later.
                Err(error) => {
                    say(&format!("pgmemtrace: {}: {error:#}", postmaster.describe()));
                    drop(tokio::time::timeout(LONGEST_WAIT, stop.changed()).await);
                    Ok(())
                }
            }
        });
        running.insert(id, recorder);
    }
}

pub fn run(arguments: &Record) -> Result<()> {
    privileges::require()?;
    privileges::shelter();
    block_on(async {
        let mut interrupts = Interrupts::catch()?;
        let metrics = arguments.listen.map(|_| Metrics::default());
        let mut places = Vec::from_iter(
            arguments.output.iter().chain(&arguments.dir).map(|path| path.display().to_string()),
        );
        if let Some((metrics, address)) = metrics.as_ref().zip(arguments.listen) {
            places.push(format!("http://{}/metrics", metrics.serve(address).await?));
        }
        let (places, stop) = (places.join(" and "), watch::Sender::new(()));
        let mut running = HashMap::new();
        if arguments.all {
            arguments.dir.as_deref().map(create_private_directory).transpose()?;
            start_new_clusters(arguments, metrics.as_ref(), &stop, &mut running).await;
            say(&format!("recording to {places}: {}, and any that start", counted(running.len(), "cluster")));
        } else {
            let file = arguments.output.as_deref().map(|path| {
                if path == Path::new("-") { Output::standard_output() } else { Output::file(path) }
            });
            let output = file
                .or_else(|| arguments.dir.as_deref().map(|directory| archive(arguments, directory)))
                .transpose()?;
            let (live, first) = Live::start(arguments.sampling.options(), output, false).await?;
            say(&format!("recording to {places}: {}", title(&live.model)));
            let (recorder, stop) =
                (Recorder { live, metrics: metrics.clone(), name: None }, stop.subscribe());
            running.insert(DataId::default(), spawn_local(async move { recorder.run(&first, stop).await }));
        }

        let until = arguments.sampling.duration.map(|duration| Instant::now() + duration);
        while arguments.all || !running.values().any(JoinHandle::is_finished) {
            tokio::select! {
                () = interrupts.next() => break,
                () = sleep_until_any(until) => break,
                () = sleep(BETWEEN_SEARCHES) => if arguments.all {
                    start_new_clusters(arguments, metrics.as_ref(), &stop, &mut running).await;
                },
            }
        }
        drop(stop);
        let mut outcome = Ok(());
        for recorder in running.into_values() {
            outcome = outcome.and(recorder.await?);
        }
        outcome
    })
}
