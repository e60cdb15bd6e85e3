//! pgmemtrace: an eBPF memory tracer for PostgreSQL. docs/architecture.md is the map.

mod archive;
mod calls;
mod cli;
mod collect;
mod commands;
mod export;
mod findings;
mod heap;
mod kernel;
mod live;
mod logging;
mod model;
mod outlet;
mod postgres;
mod present;
mod process;
mod recording;
mod report;
mod sql;
mod stacks;
mod target;
#[cfg(test)]
mod testing;
mod text;
mod tui;
mod units;

use std::{
    io,
    process::ExitCode,
    sync::{Mutex, MutexGuard, PoisonError},
};

use tokio::time::Instant;

/// Each thread that waits for several things has a small runtime of its own.
fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

/// Without a deadline, for ever.
async fn sleep_until_any(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

/// A thread that panicked while it held the lock does not take the others with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    let from_csv = |error: &csv::Error| {
        if let csv::ErrorKind::Io(error) = error.kind() { Some(error.kind()) } else { None }
    };
    let kinds = [
        error.downcast_ref().map(io::Error::kind),
        error.downcast_ref().and_then(serde_json::Error::io_error_kind),
        error.downcast_ref().and_then(from_csv),
    ];
    kinds.contains(&Some(io::ErrorKind::BrokenPipe))
}

fn main() -> ExitCode {
    let cli = cli::Cli::from_arguments();
    let Ok(_logging) = logging::start(cli.verbose).inspect_err(|error| eprintln!("pgmemtrace: {error}"))
    else {
        return ExitCode::FAILURE;
    };
    match commands::run(cli) {
        Err(error) if !is_broken_pipe(&error) => {
            log::error!("pgmemtrace: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
