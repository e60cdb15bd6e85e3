use std::{
    ffi::OsStr,
    io::{BufRead, BufReader, Read},
    os::fd::AsFd,
    path::{Path, PathBuf},
    process::{ChildStderr, Command, Stdio},
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::*;

pub fn binary() -> PathBuf {
    env::var_os("PGMEMTRACE_BINARY").map_or_else(|| env!("CARGO_BIN_EXE_pgmemtrace").into(), PathBuf::from)
}

pub fn pgmemtrace<S: AsRef<OsStr>>(arguments: impl IntoIterator<Item = S>) -> Command {
    let mut command = Command::new(binary());
    command
        .args(arguments)
        .env("TZ", "UTC")
        .env_remove("SUDO_UID")
        .env_remove("SUDO_GID")
        .stdin(Stdio::null());
    command
}

pub fn json(command: &mut Command) -> Value {
    serde_json::from_str(&run(command.args(["--format", "json"]))).unwrap()
}

pub fn report(path: &Path) -> Value {
    json(pgmemtrace(["report"]).arg(path))
}

/// What it says as it fails.
#[track_caller]
pub fn refusal(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{command:?}: {}, {message}", output.status);
    message
}

#[track_caller]
fn assert_hooked(output: &Value) {
    let missing = output["cluster"].list("missing");
    assert!(
        !missing.iter().any(|gap| gap.as_str().unwrap().contains("without BPF")),
        "these tests need BPF: {missing:?}"
    );
}

impl Cluster {
    pub fn tool(&self, arguments: &[&str]) -> Command {
        let (subcommand, flags) =
            arguments.split_at(arguments.iter().take_while(|word| !word.starts_with('-')).count());
        let mut command = pgmemtrace(subcommand);
        command.arg("-D").arg(&self.data).args(flags).current_dir(self.home.path());
        command
    }

    pub fn snapshot(&self) -> Value {
        let snapshot = json(&mut self.tool(&["snapshot"]));
        assert_hooked(&snapshot);
        snapshot
    }

    pub fn record(&self, options: &[&str]) -> Recorder {
        let path = (0..)
            .map(|number| self.path(&format!("{number}.jsonl.zst")))
            .find(|path| !path.exists())
            .unwrap();
        Recorder::start(self.tool(&["record"]).args(options).arg("-o").arg(&path), &path)
    }
}

fn is_readable(pipe: impl AsFd, milliseconds: i32) -> bool {
    poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], PollTimeout::try_from(milliseconds).unwrap())
        == Ok(1)
}

/// A command that runs until it is told to stop.
pub struct Running {
    pub child: Guard,
    errors: BufReader<ChildStderr>,
    pub first_line: String,
}

impl Running {
    pub fn start(command: &mut Command, first_word: &str) -> Self {
        let mut child = Guard::spawn(command.stderr(Stdio::piped()).stdout(Stdio::piped()));
        let errors = BufReader::new(child.0.stderr.take().unwrap());
        let mut running = Self { child, errors, first_line: String::new() };
        running.first_line = running.next_line();
        assert!(running.first_line.starts_with(first_word), "{command:?} said: {}", running.first_line);
        running
    }

    pub fn pid(&self) -> u32 {
        self.child.0.id()
    }

    /// From standard error.
    pub fn next_line(&mut self) -> String {
        let mut line = String::new();
        self.errors.read_line(&mut line).unwrap();
        line
    }

    /// The next line on standard error that has `words`.
    #[track_caller]
    pub fn wait_for_line(&mut self, words: &str) -> String {
        let mut passed = String::new();
        loop {
            let has_more = !self.errors.buffer().is_empty() || is_readable(self.errors.get_ref(), 180_000);
            let line = if has_more { self.next_line() } else { String::new() };
            if line.contains(words) {
                return line;
            }
            assert!(!line.is_empty(), "no {words:?} in the log:\n{passed}");
            passed += &line;
        }
    }

    /// Where it serves metrics.
    pub fn address(&self) -> String {
        self.first_line.split("http://").nth(1).unwrap().split('/').next().unwrap().to_owned()
    }

    pub fn exit_status(&mut self) -> std::process::ExitStatus {
        wait_for("the program to exit", || self.child.0.try_wait().unwrap())
    }

    pub fn has_output(&self) -> bool {
        is_readable(self.child.0.stdout.as_ref().unwrap(), 0)
    }

    /// Waits for it to succeed, and returns its standard output.
    pub fn output(mut self) -> String {
        let (mut output, mut errors) = (String::new(), String::new());
        self.child.0.stdout.take().unwrap().read_to_string(&mut output).unwrap();
        self.errors.read_to_string(&mut errors).unwrap();
        let status = self.child.0.wait().unwrap();
        assert!(status.success(), "{status}: {errors}");
        output
    }

    pub fn interrupt(self) -> String {
        kill(self.pid(), Signal::SIGINT);
        self.output()
    }
}

/// Whether the hooks have what they need to see a statement of a server that has just started.
pub fn is_fully_attached(report: &Value) -> bool {
    let cluster = &report["cluster"];
    cluster["ledger"]["shared_bytes"].as_u64() > Some(0)
        && !cluster["missing"].to_string().contains("status array")
}

pub struct Recorder {
    pub running: Running,
    pub path: PathBuf,
}

impl Recorder {
    pub fn start(command: &mut Command, path: &Path) -> Self {
        Self { running: Running::start(command, "recording"), path: path.to_owned() }
    }

    /// Reads the recording as it is written, until `found` finds something.
    pub fn wait_for<T>(&self, what: &str, mut found: impl FnMut(&Value) -> Option<T>) -> T {
        wait_for(what, || {
            // Each reading takes a process of its own.
            pause(200);
            found(&report(&self.path))
        })
    }

    pub fn stop(self) -> PathBuf {
        self.running.interrupt();
        self.path
    }

    pub fn finish(self) -> Value {
        let report = report(&self.stop());
        assert_hooked(&report);
        assert_eq!(report["lost_events"], 0);
        report
    }
}

/// Returns once its probes are attached.
pub fn trace(pid: u32, options: &[&str]) -> Running {
    Running::start(
        pgmemtrace(["trace", "--backend", &pid.to_string(), "--format", "json"]).args(options),
        "tracing",
    )
}

/// Every call that `work` makes.
pub fn trace_calls(pid: u32, level: &str, work: impl FnOnce()) -> Value {
    let running = trace(pid, &["--level", level, "--duration", "10min", "--budget", "none"]);
    work();
    serde_json::from_str(&running.interrupt()).unwrap()
}
