use std::{
    env, fs,
    io::{BufRead, BufReader, Write},
    os::unix::{
        fs::{PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{ChildStdin, ChildStdout, Command, Stdio},
};

use tempfile::TempDir;

use super::*;

pub struct Cluster {
    pub postgres: Postgres,
    pub home: TempDir,
    pub data: PathBuf,
    /// A shell command that ends by running its arguments.
    pub wrapper: String,
    pub binary: PathBuf,
    server: Option<Guard>,
    /// As the host sees it.
    pub pid: u32,
}

/// Its own PID and mount namespaces, as in a container.
pub const CONTAINER: &str = r#"exec unshare --pid --fork --kill-child --mount-proc "$@""#;

impl Cluster {
    /// Not yet started.
    pub fn create(postgres: &Postgres, settings: &[&str]) -> Self {
        assert!(nix::unistd::geteuid().is_root(), "these tests load BPF, which takes root: run scripts/test");
        Self::unpack(postgres, &postgres.template(), settings)
    }

    /// Not yet started, with the data of an archive that `pack` made.
    pub fn unpack(postgres: &Postgres, archive: &Path, settings: &[&str]) -> Self {
        let home = tempfile::Builder::new().prefix("pgmemtrace-test-").tempdir_in("/tmp").unwrap();
        fs::set_permissions(home.path(), fs::Permissions::from_mode(0o755)).unwrap();
        chown(home.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        let data = home.path().join("data");
        fs::create_dir(&data).unwrap();
        run(Command::new("tar").args(["-b1024", "-mxf"]).arg(archive).arg("-C").arg(&data));
        let socket = format!("unix_socket_directories = '{}'", home.path().display());
        let usual = [
            "listen_addresses = ''",
            "port = 5432",
            "fsync = off",
            "autovacuum = off",
            "jit = off",
            "shared_buffers = 32MB",
            &socket,
        ];
        fs::write(data.join("postgresql.auto.conf"), [&usual, settings].concat().join("\n")).unwrap();
        let wrapper = r#"exec "$@""#.to_owned();
        Self {
            postgres: postgres.clone(),
            binary: postgres.bin.join("postgres"),
            home,
            data,
            wrapper,
            server: None,
            pid: 0,
        }
    }

    pub fn start_with(postgres: &Postgres, settings: &[&str]) -> Self {
        Self::create(postgres, settings).started()
    }

    pub fn start(settings: &[&str]) -> Self {
        Self::start_with(&Postgres::usual(), settings)
    }

    pub fn wrapped(mut self, wrapper: &str) -> Self {
        self.wrapper = wrapper.to_owned();
        self
    }

    /// Changes the letter that `find` points to. The cluster has to be on its own binary.
    pub fn misspell_in_binary(&self, find: impl FnOnce(&[u8]) -> Option<usize>) {
        let mut bytes = fs::read(&self.binary).unwrap();
        let letter = find(&bytes).unwrap();
        bytes[letter] = b'P';
        fs::write(&self.binary, bytes).unwrap();
    }

    /// Runs on a copy of the binary, in a tree that still leads it to its other files.
    pub fn on_own_binary(mut self, name: &str) -> Self {
        let (root, bin) = (self.path("root"), &self.postgres.bin);
        let own_bin = root.join(bin.strip_prefix("/").unwrap());
        fs::create_dir_all(&own_bin).unwrap();
        for wanted in ["sharedir", "pkglibdir", "libdir"] {
            let directory =
                PathBuf::from(run(Command::new(bin.join("pg_config")).arg(format!("--{wanted}"))).trim());
            let link = root.join(directory.strip_prefix("/").unwrap());
            fs::create_dir_all(link.parent().unwrap()).unwrap();
            let _ = std::os::unix::fs::symlink(&directory, link);
        }
        self.binary = own_bin.join(name);
        fs::copy(bin.join("postgres"), &self.binary).unwrap();
        self
    }

    /// Runs on a copy of the C library, at `path("lib/libc.so.6")`.
    pub fn on_own_libc(self) -> Self {
        let lib = self.path("lib");
        shell(&format!("mkdir {0} && cp /lib/*-linux-gnu/libc.so.6 {0}", lib.display()));
        let wrapper = format!("export LD_LIBRARY_PATH={}; {}", lib.display(), self.wrapper);
        self.wrapped(&wrapper)
    }

    pub fn started(mut self) -> Self {
        self.launch();
        self
    }

    pub fn launch(&mut self) {
        let log = fs::File::options().create(true).append(true).open(self.path("log")).unwrap();
        let mut command = Command::new("bash");
        command.args([
            "-ec",
            &self.wrapper,
            "-",
            "setpriv",
            "--reuid=65534",
            "--regid=65534",
            "--clear-groups",
        ]);
        command
            .arg(&self.binary)
            .arg("-D")
            .arg(&self.data)
            .current_dir("/")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log);
        let server = Guard::spawn(&mut command);
        self.pid = server.0.id();
        self.server = Some(server);
        self.wait_until_ready();
        if self.wrapper.contains("--fork") {
            self.pid = children(self.pid)[0];
        }
    }

    pub fn wait_until_ready(&mut self) {
        wait_for("the server", || {
            assert!(
                self.server.as_mut().unwrap().0.try_wait().unwrap().is_none(),
                "the server stopped:\n{}",
                self.log()
            );
            self.client("pg_isready").arg("-q").status().unwrap().success().then_some(())
        });
    }

    pub fn stop(&mut self, signal: Signal) {
        if let Some(mut server) = self.server.take().filter(|_| self.pid != 0) {
            if server.0.try_wait().unwrap().is_none() {
                kill(self.pid, signal);
            }
            server.0.wait().unwrap();
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// Builds C against this server's headers, into `path(name)`.
    pub fn compile(&self, name: &str, source: &str, options: &[&str]) -> PathBuf {
        let (file, built) = (self.path(&format!("{name}.c")), self.path(name));
        fs::write(&file, source).unwrap();
        fs::write(self.path("xlocale.h"), "").unwrap();
        let headers = run(Command::new(self.postgres.bin.join("pg_config")).arg("--includedir-server"));
        let mut cc = Command::new("cc");
        cc.args(["-std=gnu23", "-fno-builtin", "-w", "-I", headers.trim(), "-I"]).arg(self.home.path());
        run(cc.arg("-o").args([&built, &file]).args(options));
        built
    }

    /// Builds C into a library that the server loads at its next launch.
    pub fn preload(&mut self, source: &str) {
        let library = self.compile("preloaded.so", source, &["-shared", "-fPIC"]);
        self.wrapper = format!(r#"exec "$@" -c shared_preload_libraries={}"#, library.display());
    }

    /// Creates a C function from its body, and returns its library.
    pub fn c_function(&self, name: &str, arguments: &str, body: &str) -> PathBuf {
        let source = format!(
            "#include \"postgres.h\"\n#include \"fmgr.h\"\n#include \"utils/array.h\"\n#include \"utils/memutils.h\"
             #include <unistd.h>
             PG_MODULE_MAGIC; PG_FUNCTION_INFO_V1({name}); Datum {name}(PG_FUNCTION_ARGS) {{ {body} PG_RETURN_VOID(); }}"
        );
        let library = self.compile(&format!("{name}.so"), &source, &["-shared", "-fPIC"]);
        self.sql(&format!(
            "CREATE FUNCTION {name}({arguments}) RETURNS void LANGUAGE c AS '{}'",
            library.display()
        ));
        library
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("log")).unwrap()).into_owned()
    }

    pub fn client(&self, program: &str) -> Command {
        let mut command = Command::new(self.postgres.bin.join(program));
        command.env_clear().env("PATH", format!("{}:/usr/bin:/bin", self.postgres.bin.display()));
        command
            .env("PGHOST", self.home.path())
            .env("PGPORT", "5432")
            .env("PGUSER", "postgres")
            .env("PGDATABASE", "postgres");
        command
    }

    pub fn psql(&self) -> Command {
        let mut command = self.client("psql");
        command.args(["-XAtq"]);
        command
    }

    pub fn sql(&self, sql: &str) -> String {
        run(self.psql().args(["-c", sql])).trim().to_owned()
    }

    pub fn session(&self) -> Session {
        Session::open(self.psql())
    }

    /// Keeps `clients` connections running `script` until it is dropped.
    pub fn load(&self, clients: u32, script: &str, options: &[&str]) -> Guard {
        let file = tempfile::NamedTempFile::new_in(self.home.path()).unwrap().keep().unwrap().1;
        fs::write(&file, script).unwrap();
        let mut pgbench = self.client("pgbench");
        pgbench.args(["-n", "-T", "7200", "-c", &clients.to_string(), "-f"]).arg(file).args(options);
        Guard::spawn(
            pgbench.stdout(Stdio::null()).stderr(
                fs::File::options().create(true).append(true).open(self.path("pgbench.log")).unwrap(),
            ),
        )
    }

    /// Connections that have each run `first`, and then do nothing.
    pub fn idle_connections(&self, count: u32, first: &str) -> Guard {
        let idle = || {
            self.sql("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench' AND state = 'idle' AND query <> ''").parse::<u32>().unwrap()
        };
        let (before, load) = (idle(), self.load(count, &format!("{first};\n\\sleep 2000 s\n"), &[]));
        wait_for("idle connections", || (idle() >= before + count).then_some(()));
        load
    }

    /// Has `session` hold `megabytes` in a statement that goes on, and waits until it does.
    pub fn hold(&self, session: &mut Session, megabytes: u64) {
        session.send(hold_array(megabytes, "PERFORM pg_sleep(3600)"));
        self.wait_until_true(&format!(
            "count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND pid = {}",
            session.pid
        ));
    }

    pub fn wait_until_true(&self, condition: &str) {
        wait_for(condition, || (self.sql(&format!("SELECT {condition}")) == "t").then_some(()));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.stop(Signal::SIGQUIT);
    }
}

pub fn children(parent: u32) -> Vec<u32> {
    let stats = procfs::process::all_processes().unwrap().filter_map(|process| process.ok()?.stat().ok());
    stats.filter(|stat| stat.ppid == parent as i32).map(|stat| stat.pid as u32).collect()
}

/// One psql that stays connected.
pub struct Session {
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    /// As the server knows it.
    pub pid: u32,
    _psql: Guard,
}

impl Session {
    pub fn open(mut psql: Command) -> Self {
        let mut psql = Guard::spawn(psql.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()));
        let (input, output) = (psql.0.stdin.take().unwrap(), BufReader::new(psql.0.stdout.take().unwrap()));
        let mut session = Self { input, output, pid: 0, _psql: psql };
        session.pid = session.sql("SELECT pg_backend_pid()").parse().unwrap();
        session
    }

    /// Does not wait.
    pub fn send(&mut self, sql: impl AsRef<[u8]>) {
        // If the server has gone, `receive` says so.
        let _ = self.input.write_all(&[sql.as_ref(), b";\n\\echo @@ :ERROR :LAST_ERROR_MESSAGE\n"].concat());
    }

    /// The output of what was sent, or its error.
    pub fn receive(&mut self) -> Result<String, String> {
        let mut output = String::new();
        for line in
            (&mut self.output).split(b'\n').map(|line| String::from_utf8_lossy(&line.unwrap()).into_owned())
        {
            match line.strip_prefix("@@ ") {
                Some(status) if status.starts_with("true") => return Err(status.to_owned()),
                Some(_) => return Ok(output.trim().to_owned()),
                None => output += &(line + "\n"),
            }
        }
        Err("the connection was lost".to_owned())
    }

    pub fn attempt(&mut self, sql: &str) -> Result<String, String> {
        self.send(sql);
        self.receive()
    }

    #[track_caller]
    pub fn sql(&mut self, sql: &str) -> String {
        self.attempt(sql).unwrap_or_else(|error| panic!("{sql}: {error}"))
    }

    pub fn private(&self) -> u64 {
        proc_bytes(self.pid, "status", "RssAnon") + proc_bytes(self.pid, "status", "VmSwap")
    }
}

/// Holds `megabytes` in the context "expanded array" while it runs `then`.
pub fn hold_array(megabytes: u64, then: &str) -> String {
    let elements = megabytes * MB / 12_100;
    format!(
        "DO $$ DECLARE held text[] := '{{}}'; line text := repeat('x', 12000); BEGIN FOR i IN 1..{elements} LOOP held[i] := line; END LOOP; {then}; END $$"
    )
}

/// Leaves `megabytes` free in the heap, under the first use of some catalogs.
pub fn retain(megabytes: u64) -> String {
    hold_array(megabytes, "PERFORM count(*) FROM information_schema.columns")
}

pub fn incident(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/incidents/{name}.sql"))
}
