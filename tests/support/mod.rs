//! Real clusters, real sessions and the real binary, for the tests and the benchmarks.
#![allow(dead_code, unused_imports, reason = "each of the three programs uses a part")]

mod browser;
mod cluster;
mod gdb;
mod namespace;
mod postgres;
mod reproducer;
mod terminal;
mod tool;
mod workloads;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Child, Command},
    thread,
    time::{Duration, Instant},
};

pub use browser::*;
pub use cluster::*;
pub use gdb::*;
pub use namespace::*;
pub use nix::sys::signal::Signal;
use nix::{sys::signal, unistd::Pid};
pub use postgres::*;
pub use reproducer::*;
pub use serde_json::Value;
pub use terminal::*;
pub use tool::*;
pub use workloads::*;

pub const MB: u64 = 1 << 20;
pub const NOBODY: u32 = 65534;
/// It was made by the first release, and every later one has to open it whole.
pub const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/recordings/version-1.jsonl.zst");

/// Where the scripts keep what they download.
pub fn cache() -> PathBuf {
    env::var_os("PGMEMTRACE_CACHE")
        .map_or_else(|| format!("/var/tmp/pgmemtrace-{}", nix::unistd::getuid()).into(), PathBuf::from)
}

pub fn unpacked(program: &str) -> PathBuf {
    let places =
        ["usr/bin", "usr/sbin"].map(|directory| cache().join("unpacked").join(directory).join(program));
    places
        .into_iter()
        .find(|path| path.exists())
        .unwrap_or_else(|| panic!("{program} is missing: run scripts/test"))
}

pub fn pause(milliseconds: u64) {
    thread::sleep(Duration::from_millis(milliseconds));
}

/// The limit is only there to end a test that would hang.
pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(180);
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        pause(50);
    }
}

pub fn kill(pid: u32, signal: Signal) {
    let _ = signal::kill(Pid::from_raw(pid as i32), signal);
}

/// Its standard output. It has to succeed.
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(
        output.status.success(),
        "{command:?}: {}\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into_owned()
}

pub fn shell(script: &str) -> String {
    run(Command::new("bash").args(["-ec", script]))
}

/// The body of a response, if there is one.
pub fn get(url: &str, query: Option<&str>) -> Option<String> {
    let mut curl = Command::new("curl");
    curl.args(["-sfG", "--max-time", "60", "--noproxy", "*", url])
        .args(query.iter().flat_map(|query| ["--data-urlencode".to_owned(), format!("query={query}")]));
    Some(curl.output().unwrap())
        .filter(|output| output.status.success())
        .map(|output| String::from_utf8(output.stdout).unwrap())
}

pub fn names_in(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

/// A child that does not outlive the test.
pub struct Guard(pub Child);

impl Guard {
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")))
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// A figure in kB from a file such as /proc/PID/status, in bytes.
pub fn try_proc_bytes(pid: u32, file: &str, name: &str) -> Option<u64> {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

pub fn proc_bytes(pid: u32, file: &str, name: &str) -> u64 {
    try_proc_bytes(pid, file, name).unwrap_or_else(|| panic!("no {name} in /proc/{pid}/{file}"))
}

pub trait Json {
    fn number(&self, name: &str) -> u64;
    fn text(&self, name: &str) -> &str;
    fn list(&self, name: &str) -> &[Value];
    fn backend(&self, pid: u32) -> &Value;
    /// The one with the highest peak whose text has `words`.
    fn statement(&self, words: &str) -> &Value;
    fn finding(&self, id: &str) -> Option<&Value>;
    fn warnings(&self) -> Vec<&str>;
}

impl Json for Value {
    fn number(&self, name: &str) -> u64 {
        self[name].as_u64().unwrap_or_else(|| panic!("no number {name} in {self:#}"))
    }

    fn text(&self, name: &str) -> &str {
        self[name].as_str().unwrap_or_default()
    }

    fn list(&self, name: &str) -> &[Value] {
        self[name].as_array().unwrap_or_else(|| panic!("no list {name} in {self:#}"))
    }

    fn backend(&self, pid: u32) -> &Value {
        self.list("backends")
            .iter()
            .find(|backend| backend["pid"] == pid)
            .unwrap_or_else(|| panic!("no backend {pid}"))
    }

    fn statement(&self, words: &str) -> &Value {
        let found = self.list("statements").iter().find(|statement| statement.text("query").contains(words));
        found.unwrap_or_else(|| panic!("no statement with {words:?} in {:#}", self["statements"]))
    }

    fn finding(&self, id: &str) -> Option<&Value> {
        self.list("findings").iter().find(|finding| finding["id"] == id)
    }

    fn warnings(&self) -> Vec<&str> {
        self.list("findings")
            .iter()
            .filter(|finding| finding["severity"] != "info")
            .map(|finding| finding.text("id"))
            .collect()
    }
}

#[track_caller]
pub fn assert_near(what: &str, found: u64, truth: u64, tolerance: u64) {
    assert!(found.abs_diff(truth) <= tolerance, "{what}: {found} is more than {tolerance} from {truth}");
}
