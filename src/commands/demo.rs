//! A throwaway cluster with a few incidents in it.

use std::{
    env,
    fs::{self, File},
    io::Write,
    os::unix::{fs::chown, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::Pid,
};
use tempfile::TempDir;

use super::{Interrupts, block_on, say, watch};
use crate::{cli::Source, collect::Options, kernel::privileges, target::Target, text::Text};

const NOBODY: u32 = 65534;

/// A role, the seconds that it waits first, its incident, and whether it then keeps repeating it.
const CAST: [(&str, u32, &str, bool); 4] = [
    ("app", 1, include_str!("../../tests/incidents/prepared-statement-pileup.sql"), false),
    ("batch", 4, include_str!("../../tests/incidents/glibc-retained-after-plpgsql.sql"), false),
    ("etl", 6, include_str!("../../tests/incidents/hash-join-skew.sql"), false),
    ("api", 12, include_str!("../../tests/incidents/json-agg-unbounded.sql"), true),
];

/// The first on the PATH, or else the newest where packages put them.
fn find_programs() -> Option<PathBuf> {
    let packaged = |parent: &str| {
        let entries =
            fs::read_dir(parent).into_iter().flatten().flatten().map(|entry| entry.path().join("bin"));
        entries.sorted().rev()
    };
    let path = env::var_os("PATH").unwrap_or_default();
    let mut places = env::split_paths(&path).chain(packaged("/usr/lib/postgresql")).chain(packaged("/usr"));
    places.find(|place| ["initdb", "postgres", "psql"].iter().all(|program| place.join(program).is_file()))
}

struct Demo {
    programs: PathBuf,
    postmaster: Option<Child>,
    clients: Vec<Child>,
    /// Last, so that it goes once the processes have.
    home: TempDir,
}

impl Demo {
    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.programs.join(program));
        command
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("PGHOST", self.home.path())
            .env("PGDATABASE", "postgres");
        command.uid(NOBODY).gid(NOBODY).process_group(0).current_dir(self.home.path());
        command.stdin(Stdio::null()).stdout(Stdio::null());
        command
    }

    fn data(&self) -> PathBuf {
        self.home.path().join("data")
    }

    fn start_server(&mut self) -> Result<()> {
        let initdb = self
            .command("initdb")
            .args(["-A", "trust", "-U", "postgres", "-N", "-D"])
            .arg(self.data())
            .output()?;
        ensure!(initdb.status.success(), "initdb failed: {}", Text::from_c(&initdb.stderr));
        let log = self.home.path().join("log");
        let mut postgres = self.command("postgres");
        postgres.arg("-D").arg(self.data()).arg("-k").arg(self.home.path());
        postgres
            .args(["-c", "listen_addresses=", "-c", "fsync=off", "-c", "cluster_name=demo"])
            .stderr(File::create(&log)?);
        self.postmaster = Some(postgres.spawn()?);

        let roles = CAST.map(|(role, ..)| format!("CREATE ROLE {role} LOGIN SUPERUSER;")).concat();
        for _ in 0..300 {
            if self
                .command("psql")
                .args(["-XU", "postgres", "-c", &roles])
                .stderr(Stdio::null())
                .status()?
                .success()
            {
                return Ok(());
            }
            thread::sleep(Duration::from_millis(100));
        }
        bail!("the demo's server did not start: {}", Text::from_c(&fs::read(log)?))
    }

    fn start_clients(&mut self) -> Result<()> {
        for (role, delay, incident, repeats) in CAST {
            let (work, _) = incident.split_once("\\echo @done").context("an incident has no end")?;
            let mut client = self
                .command("psql")
                .args(["-XU", role])
                .stdin(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()?;
            // Its input stays open, and so does its session.
            let script = format!("\\! sleep {delay}\n{work}{}", if repeats { "\\watch 10\n" } else { "" });
            client.stdin.as_mut().expect("it is piped").write_all(script.as_bytes())?;
            self.clients.push(client);
        }
        Ok(())
    }
}

impl Drop for Demo {
    fn drop(&mut self) {
        for client in &mut self.clients {
            let _ = (killpg(Pid::from_raw(client.id() as i32), Signal::SIGKILL), client.wait());
        }
        if let Some(postmaster) = &mut self.postmaster {
            let _ = (kill(Pid::from_raw(postmaster.id() as i32), Signal::SIGQUIT), postmaster.wait());
        }
    }
}

pub fn run(duration: Option<Duration>) -> Result<()> {
    privileges::require()?;
    let programs = find_programs()
        .context("the demo needs PostgreSQL's initdb, postgres and psql: install the postgresql package")?;
    say("Starting a throwaway cluster...");
    // A socket's path has to be short, and a user's own TMPDIR may be closed to others.
    let home = tempfile::Builder::new()
        .prefix("pgmemtrace-demo-")
        .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
        .tempdir_in(Path::new("/tmp"))?;
    chown(home.path(), Some(NOBODY), Some(NOBODY))?;
    let mut demo = Demo { programs, postmaster: None, clients: Vec::new(), home };
    let interrupted = block_on(async {
        let mut interrupts = Interrupts::catch()?;
        demo.start_server()?;
        demo.start_clients()?;
        Ok(tokio::time::timeout(Duration::from_millis(1), interrupts.next()).await.is_ok())
    })?;
    if interrupted {
        return Ok(());
    }
    watch::run(
        Options { target: Target::Directory(demo.data()), ..Source::default().options() },
        None,
        duration,
    )
}
