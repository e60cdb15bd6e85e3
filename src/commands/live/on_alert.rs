//! Runs the user's command for each alert, one at a time, on a thread of its own.

use std::{
    fs,
    io::{self, IsTerminal},
    process::Stdio,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use tokio::{
    io::AsyncWriteExt,
    process::Command,
    sync::{mpsc, oneshot},
    time::timeout,
};

use crate::{
    domain::{threads::runtime, units::span},
    observe::process::proc_path,
    view::alerts::Alert,
};

const TIME_LIMIT: Duration = Duration::from_secs(10);
const MOST_WAITING: usize = 32;

pub struct OnAlert {
    queue: mpsc::Sender<String>,
    done: oneshot::Receiver<()>,
}

async fn run(script: &str, json: &str) -> Result<()> {
    // The screen may have the terminal.
    let errors = if io::stderr().is_terminal() { Stdio::null() } else { Stdio::inherit() };
    let mut command = Command::new("/bin/sh");
    command.args(["-c", script]).process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(errors);
    let mut child = command.spawn()?;
    let (pid, mut input) = child.id().zip(child.stdin.take()).context("it has no process")?;
    // It would inherit pgmemtrace's protection from the OOM killer.
    let _ = fs::write(proc_path(pid, "oom_score_adj"), "0");
    let whole_run = async {
        // A command need not read its input.
        let _ = input.write_all(json.as_bytes()).await;
        drop(input);
        child.wait().await
    };
    let Ok(status) = timeout(TIME_LIMIT, whole_run).await else {
        killpg(Pid::from_raw(pid as i32), Signal::SIGKILL)?;
        anyhow::bail!("it was killed after {}", span(TIME_LIMIT));
    };
    let status = status?;
    ensure!(status.success(), "{status}");
    Ok(())
}

impl OnAlert {
    pub fn start(script: String) -> io::Result<Self> {
        let ((queue, mut waiting), (finished, done)) =
            (mpsc::channel::<String>(MOST_WAITING), oneshot::channel());
        let runtime = runtime()?;
        let work = async move {
            while let Some(json) = waiting.recv().await {
                if let Err(error) = run(&script, &json).await {
                    log::warn!("The command of --on-alert failed: {error:#}");
                }
            }
            drop(finished);
        };
        thread::Builder::new().name("on-alert".to_owned()).spawn(move || runtime.block_on(work))?;
        Ok(Self { queue, done })
    }

    pub fn send(&self, alert: &Alert) {
        if self.queue.try_send(format!("{}\n", alert.json)).is_err() {
            log::warn!("The command of --on-alert misses an alert: {MOST_WAITING} are waiting for it");
        }
    }

    /// Gives the alerts that are waiting as long as one may take.
    pub async fn finish(self) {
        drop(self.queue);
        let _ = timeout(TIME_LIMIT + Duration::from_secs(1), self.done).await;
    }
}
