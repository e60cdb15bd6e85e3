//! A throwaway cluster with a few incidents in it.

use std::{
    env, fs,
    io::Write,
    os::unix::{
        fs::{FileExt, PermissionsExt, chown},
        process::CommandExt,
    },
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

use super::{Interrupts, block_on, watch};
use crate::{
    commands::cli::Source,
    domain::text::Text,
    observe::{collect::Options, kernel::privileges, target::Target},
};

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
    /// The cluster's home. It belongs to `nobody`, so root must not open anything in it.
    home: PathBuf,
    /// Root's own directory, which holds `home`. It is the last field, so that it is deleted after the
    /// processes have ended.
    _outer: TempDir,
}

impl Demo {
    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.programs.join(program));
        command
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("PGHOST", &self.home)
            .env("PGDATABASE", "postgres");
        command.uid(NOBODY).gid(NOBODY).process_group(0).current_dir(&self.home);
        command.stdin(Stdio::null()).stdout(Stdio::null());
        command
    }

    fn data(&self) -> PathBuf {
        self.home.join("data")
    }

    /// Returns the postmaster's pid.
    fn start_server(&mut self) -> Result<u32> {
        let initdb = self
            .command("initdb")
            .args(["-A", "trust", "-U", "postgres", "-N", "-D"])
            .arg(self.data())
            .output()?;
        ensure!(initdb.status.success(), "initdb failed: {}", Text::from_c(&initdb.stderr));
        let log = tempfile::tempfile()?;
        let mut postgres = self.command("postgres");
        postgres.arg("-D").arg(self.data()).arg("-k").arg(&self.home);
        postgres
            .args(["-c", "listen_addresses=", "-c", "fsync=off", "-c", "cluster_name=demo"])
            .stderr(log.try_clone()?);
        let pid = self.postmaster.insert(postgres.spawn()?).id();

        let roles = CAST.map(|(role, ..)| format!("CREATE ROLE {role} LOGIN SUPERUSER;")).concat();
        for _ in 0..300 {
            if self
                .command("psql")
                .args(["-XU", "postgres", "-c", &roles])
                .stderr(Stdio::null())
                .status()?
                .success()
            {
                return Ok(pid);
            }
            thread::sleep(Duration::from_millis(100));
        }
        let mut start_of_log = [0; 4096];
        let length = log.read_at(&mut start_of_log, 0)?;
        bail!("the demo's server did not start: {}", Text::from_c(&start_of_log[..length]))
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
    log::info!("Starting a throwaway cluster...");
    // A socket's path has to be short, and a user's own TMPDIR may be closed to others.
    let outer = tempfile::Builder::new()
        .prefix("pgmemtrace-demo-")
        .permissions(fs::Permissions::from_mode(0o700))
        .tempdir_in(Path::new("/tmp"))?;
    let home = outer.path().join("home");
    fs::create_dir(&home)?;
    fs::set_permissions(&home, fs::Permissions::from_mode(0o700))?;
    chown(&home, Some(NOBODY), Some(NOBODY))?;
    fs::set_permissions(outer.path(), fs::Permissions::from_mode(0o711))?;
    let mut demo = Demo { programs, postmaster: None, clients: Vec::new(), home, _outer: outer };
    let (postmaster, interrupted) = block_on(async {
        let mut interrupts = Interrupts::catch()?;
        let postmaster = demo.start_server()?;
        demo.start_clients()?;
        Ok((postmaster, tokio::time::timeout(Duration::from_millis(1), interrupts.next()).await.is_ok()))
    })?;
    if interrupted {
        return Ok(());
    }
    watch::run(
        Options { target: Target::Pid(postmaster), ..Source::default().options() },
        None,
        None,
        duration,
    )
}
