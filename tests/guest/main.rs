//! Tests that take a machine's memory away. scripts/test runs them in QEMU, one at a time.

mod clock;
mod kills;
mod limits;
#[path = "../support/mod.rs"]
mod support;
mod swap;

use std::{fs, path::PathBuf, process::Command};

use support::*;

fn only_in_a_guest() {
    assert!(
        std::env::var_os("PGMEMTRACE_GUEST").is_some(),
        "this would harm a real machine: run scripts/test"
    );
}

/// A kernel setting that goes back when the test ends.
struct Sysctl(String, String);

impl Sysctl {
    fn set(name: &str, value: impl ToString) -> Self {
        only_in_a_guest();
        let path = format!("/proc/sys/vm/{name}");
        let before = fs::read_to_string(&path).unwrap();
        fs::write(&path, value.to_string()).unwrap();
        Self(path, before)
    }
}

impl Drop for Sysctl {
    fn drop(&mut self) {
        fs::write(&self.0, &self.1).unwrap();
    }
}

struct Cgroup(PathBuf);

impl Cgroup {
    fn new(name: &str, megabytes: u64) -> Self {
        only_in_a_guest();
        fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory").unwrap();
        let cgroup = Self(format!("/sys/fs/cgroup/{name}").into());
        fs::create_dir(&cgroup.0).unwrap();
        cgroup.set("memory.max", megabytes * MB);
        cgroup
    }

    fn set(&self, file: &str, value: u64) {
        fs::write(self.0.join(file), value.to_string()).unwrap();
    }

    fn enter(&self) -> String {
        format!("echo $$ >{}/cgroup.procs", self.0.display())
    }

    fn cluster(&self, settings: &[&str]) -> Cluster {
        Cluster::create(&Postgres::usual(), settings)
            .wrapped(&format!(r#"{}; exec "$@""#, self.enter()))
            .started()
    }

    fn spawn(&self, script: &str) -> Guard {
        Guard::spawn(Command::new("bash").args(["-c", &format!("{}; {script}", self.enter())]))
    }
}

impl Recorder {
    fn wait_for_events(&self, kind: &str, count: usize) {
        self.wait_for(kind, |report| {
            (report.list("events").iter().filter(|event| event["kind"] == kind).count() >= count)
                .then_some(())
        });
    }
}
