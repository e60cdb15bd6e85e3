//! Whatever searches for clusters runs in a PID namespace of its own, where it sees no other test's server.

use super::*;

/// `program`, inside the namespaces of the process `pid`.
pub fn within(pid: u32, program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new("nsenter");
    command.args(["--pid", "--mount", "--target", &pid.to_string()]).arg(program);
    command
}

/// pgmemtrace, inside the namespaces of the process `pid`.
pub fn inside(pid: u32, arguments: &[&str]) -> Command {
    let mut command = within(pid, binary());
    command.args(arguments);
    command
}

/// A PID namespace with nothing in it, and the pid of its first process, which leaves no orphan a zombie.
pub fn empty_namespace() -> (Guard, u32) {
    let guard = Guard::spawn(Command::new("bash").args([
        "-c",
        CONTAINER,
        "-",
        "env",
        "--ignore-signal=CHLD",
        "sleep",
        "3600",
    ]));
    let first = wait_for("the namespace", || {
        children(guard.0.id())
            .pop()
            .filter(|pid| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap() == "sleep\n")
    });
    (guard, first)
}

pub fn cluster_within(first: u32, settings: &[&str]) -> Cluster {
    let wrapper = format!(r#"exec nsenter --pid --mount --target {first} "$@" # --fork"#);
    Cluster::create(&Postgres::usual(), settings).wrapped(&wrapper)
}

impl Running {
    /// For one that `inside` started, whose signals have to go to nsenter's child.
    pub fn stop_inside(self) -> String {
        kill(children(self.pid())[0], Signal::SIGTERM);
        self.output()
    }
}
