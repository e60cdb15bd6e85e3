//! Each command, from its arguments to its output. Only this layer joins a collector to a view.

pub mod cli;
mod demo;
mod doctor;
mod fleet;
mod guard_flags;
mod live;
mod offline;
mod record;
mod recorder;
mod recording_flags;
mod trace;
mod watch;

use std::{
    fs,
    future::Future,
    io::{self, BufWriter, IsTerminal, Write},
    path::Path,
    time::Duration,
};

use anyhow::{Result, bail};
use clap::{CommandFactory, ValueEnum};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::{
    commands::cli::{Cli, Command, SnapshotFormat, Source, Watch},
    domain::threads::{runtime, sleep_until_any},
    observe::{
        calls::trial,
        collect::{Collector, Options},
        guard::keeper,
        kernel::privileges,
        stacks::lines,
        target::Target,
    },
    view::{
        present::Document,
        report::{self, Report},
    },
};

/// The width of text that goes to a file or a pipe.
const PAGE_WIDTH: usize = 132;
/// How long attaching may go on after a signal.
const ATTACH_PATIENCE: Duration = Duration::from_secs(5);

pub fn run(cli: Cli) -> Result<()> {
    match cli.command {
        None => {
            let Watch { record, sampling } = cli.watch;
            watch::run(sampling.options(), sampling.guard.on_alert, record.as_deref(), sampling.duration)
        }
        Some(Command::Snapshot { source, format }) => snapshot(&source, format),
        Some(Command::Record(arguments)) => record::run(&arguments),
        Some(Command::Trace(arguments)) => trace::run(&arguments),
        Some(Command::Replay { recording, at }) => offline::replay(&recording, at),
        Some(Command::Report { range, format, baseline }) => {
            offline::report(&range, format, baseline.as_deref())
        }
        Some(Command::Size(arguments)) => offline::size(arguments),
        Some(Command::Export { range, format, weight, rows }) => {
            offline::export(&range, format, weight, rows)
        }
        Some(Command::Doctor { target }) => doctor::run(&target.target()),
        Some(Command::Demo { duration }) => demo::run(duration),
        Some(Command::Manual { directory }) => manual(&directory),
        Some(Command::ProbeTrial { seccomp }) => trial::child(seccomp),
        Some(Command::SourceLines { file, common }) => lines::child(&file, common.as_deref()),
        Some(Command::KeepRations { postmaster }) => keeper::keep(postmaster),
    }
}

fn block_on<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = runtime()?;
    let outcome = tokio::task::LocalSet::new().block_on(&runtime, future);
    // A thread that is blocked in a target's file system must not keep the process from ending.
    runtime.shutdown_background();
    outcome
}

fn to_stdout(write: impl FnOnce(&mut BufWriter<io::StdoutLock>) -> Result<()>) -> Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    write(&mut out)?;
    Ok(out.flush()?)
}

fn print(document: &Document) -> Result<()> {
    let columns = io::stdout().is_terminal().then(ratatui::crossterm::terminal::size).and_then(Result::ok);
    let width = columns.map_or(PAGE_WIDTH, |(columns, _)| usize::from(columns).max(60));
    to_stdout(|out| Ok(document.write(out, width)?))
}

/// SIGINT and SIGTERM, from the moment that this is made.
struct Interrupts {
    interrupt: Signal,
    terminate: Signal,
}

impl Interrupts {
    fn catch() -> io::Result<Self> {
        Ok(Self { interrupt: signal(SignalKind::interrupt())?, terminate: signal(SignalKind::terminate())? })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }

    async fn next_or_until(&mut self, until: Option<tokio::time::Instant>) {
        tokio::select! {
            () = self.next() => {}
            () = sleep_until_any(until) => {}
        }
    }
}

/// Attaching reads a target's files, and their file system may hang. A signal still ends the program.
async fn unless_blocked_and_interrupted<T>(attaching: impl Future<Output = T>) -> Result<T> {
    let mut interrupts = Interrupts::catch()?;
    let given_up = async {
        interrupts.next().await;
        tokio::time::sleep(ATTACH_PATIENCE).await;
    };
    tokio::select! {
        attached = attaching => Ok(attached),
        () = given_up => bail!("interrupted while attaching was blocked: --verbose shows at which step"),
    }
}

fn snapshot(source: &Source, format: SnapshotFormat) -> Result<()> {
    privileges::require()?;
    let options = source.options();
    let target = Target::Pid(options.target.find_running()?.pid);
    let report = Report::of_tick(&Collector::new(Options { target, ..options })?.snapshot()?);
    match format {
        SnapshotFormat::Text => print(&report::text::snapshot(&report)),
        SnapshotFormat::Json => to_stdout(|out| report::json::write(&report, true, None, out)),
    }
}

fn manual(directory: &Path) -> Result<()> {
    fs::create_dir_all(directory)?;
    clap_mangen::generate_to(Cli::command(), directory)?;
    for shell in clap_complete::Shell::value_variants() {
        clap_complete::generate_to(*shell, &mut Cli::command(), "pgmemtrace", directory)?;
    }
    Ok(())
}
