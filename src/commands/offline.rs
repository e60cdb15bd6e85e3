//! The commands that read a recording. They need no root, and touch no process.

use std::{
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::{
    block_on, print,
    recording_flags::{RecordingChoice, RecordingRange},
    to_stdout,
};
use crate::{
    commands::cli::{ExportFormat, ReportFormat, Size, SnapshotFormat},
    domain::units::{Time, TypedTime},
    explain::{findings, sizing::Scenario},
    store::recording::Recording,
    view::{
        export::{self, Weight, csv::Rows},
        overview::{self, RecordedCluster},
        playback::{Player, Reading},
        report::{self, Comparison, Report},
        sizing, tui,
    },
};

fn list_clusters(
    root: &Path,
    directories: &[PathBuf],
    from: Option<TypedTime>,
    to: Option<TypedTime>,
    format: ReportFormat,
) -> Result<()> {
    // One cluster's damaged files must not hide the others.
    let (clusters, mut errors): (Vec<_>, Vec<_>) =
        directories.iter().map(|directory| RecordedCluster::read(directory, from, to)).partition_result();
    if clusters.is_empty() {
        return Err(errors.remove(0));
    }
    errors.iter().for_each(|error| log::warn!("pgmemtrace: {error:#}"));
    let document = overview::document(root, &clusters);
    match format {
        ReportFormat::Text => print(&document),
        ReportFormat::Json => to_stdout(|out| Ok(writeln!(out, "{:#}", overview::json(&clusters))?)),
        ReportFormat::Html => {
            to_stdout(|out| Ok(out.write_all(report::html::plain_page("Recordings", &document).as_bytes())?))
        }
    }
}

pub fn replay(choice: &RecordingChoice, at: Option<TypedTime>) -> Result<()> {
    if let Some(directories) = choice.undecided()? {
        return list_clusters(&choice.path, &directories, None, None, ReportFormat::Text);
    }
    let player = Player::open(choice.open()?, |range| at.map_or(Ok(Time::MAX), |at| at.inside(range)))?;
    if io::stdout().is_terminal() {
        return block_on(tui::replay(player));
    }
    player.gaps().iter().for_each(|gap| log::info!("pgmemtrace: the recording is damaged after {gap}"));
    print(&report::text::tick(&player.model, None, &findings::find(&player.model, findings::Tense::Present)))
}

pub fn report(range: &RecordingRange, format: ReportFormat, baseline: Option<&Path>) -> Result<()> {
    if let Some(directories) = range.recording.undecided()? {
        return list_clusters(&range.recording.path, &directories, range.from, range.to, format);
    }
    let reading = range.reading()?;
    let baseline = baseline
        .map(|path| Report::read(&Reading::open(&Recording::open(path)?, None, None)?, false))
        .transpose()?;
    let report = Report::read(&reading, format == ReportFormat::Json)?;
    let comparison = baseline.map(|baseline| Comparison::new(&baseline, &report));
    let comparison = comparison.as_ref();
    match format {
        ReportFormat::Text => print(&report::text::report(&report, comparison)),
        ReportFormat::Json => to_stdout(|out| report::json::write(&report, false, comparison, out)),
        ReportFormat::Html => {
            to_stdout(|out| Ok(out.write_all(report::html::page(&report, comparison).as_bytes())?))
        }
    }
}

pub fn size(Size { range, memory, connections, settings, format }: Size) -> Result<()> {
    let workload = sizing::read(&range.reading()?)?;
    let scenario = Scenario { settings, connections, memory };
    let answer = workload.size(&scenario);
    match format {
        SnapshotFormat::Text => print(&sizing::document(&answer)),
        SnapshotFormat::Json => {
            to_stdout(|out| Ok(writeln!(out, "{:#}", sizing::json(&answer, workload.limit(&scenario)))?))
        }
    }
}

pub fn export(
    range: &RecordingRange,
    format: ExportFormat,
    weight: Weight,
    rows: Option<Rows>,
) -> Result<()> {
    ensure!(rows.is_none() || matches!(format, ExportFormat::Csv), "--rows is for --format csv");
    let reading = range.reading()?;
    to_stdout(|out| match format {
        ExportFormat::Csv => export::csv::write(&reading, rows.unwrap_or_default(), out),
        ExportFormat::Folded => export::write_folded(&export::stacks(&reading, weight)?, out),
        ExportFormat::Pprof => {
            ensure!(!io::stdout().is_terminal(), "a pprof profile is not text: redirect it to a file");
            export::pprof::write(&export::stacks(&reading, weight)?, out)
        }
    })
}
