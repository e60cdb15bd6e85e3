//! Records one cluster, or every one on the host.

use std::path::Path;

use anyhow::Result;
use tokio::time::Instant;

use super::{Interrupts, block_on, fleet::Fleet, recorder::Recorder, unless_blocked_and_interrupted};
use crate::{
    commands::{
        cli::Record,
        live::{Live, Output},
    },
    domain::text::counted,
    observe::kernel::privileges,
    store::archive::{Archive, Retention, Tidier},
    view::{
        export::{metrics::Metrics, thinning},
        present::cluster::title,
    },
};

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
    let attaching =
        Live::start(arguments.sampling.options(), arguments.sampling.guard.on_alert.clone(), output, false);
    let (live, first) = unless_blocked_and_interrupted(attaching).await??;
    begin(title(&live.model))?;
    Recorder::new(live, &first, metrics, None).run(stop, |_| true).await
}

pub fn run(arguments: &Record) -> Result<()> {
    privileges::require()?;
    privileges::require_for(&arguments.sampling.guard.rules())?;
    privileges::protect_from_oom();
    let retention = Retention { age: arguments.keep, bytes: arguments.max_size };
    let opened =
        arguments.dir.as_deref().map(|root| Archive::open(root, retention, arguments.all, thinning::thin));
    let (archive, tidier) = opened.transpose()?.unzip();
    let outcome = block_on(record(arguments, archive.clone(), tidier));
    archive.into_iter().for_each(Archive::close);
    outcome
}
