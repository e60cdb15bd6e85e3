//! Plays the scripts of tests/causes and tests/incidents, whose README gives their format.

use std::{
    fs,
    io::{BufRead, BufReader, Lines, Write},
    path::{Path, PathBuf},
    process::{ChildStdin, ChildStdout, Stdio},
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use super::*;

pub struct Reproducer {
    pub name: String,
    script: String,
}

pub struct Outcome {
    pub report: Value,
    pub pid: u32,
    /// Of that backend, at the end of its work.
    pub backend: Value,
    /// The most that /proc showed, of what the script says to measure.
    pub peak: u64,
}

/// One psql, which is given a script part by part.
pub struct Player {
    input: ChildStdin,
    lines: Lines<BufReader<ChildStdout>>,
    _psql: Guard,
}

impl Player {
    pub fn open(cluster: &Cluster, fix: Option<&str>) -> Self {
        let mut psql = cluster.psql();
        psql.args(fix.map(|value| format!("--set=fix={value}"))).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut psql = Guard::spawn(&mut psql);
        let (input, output) = (psql.0.stdin.take().unwrap(), psql.0.stdout.take().unwrap());
        Self { input, lines: BufReader::new(output).lines(), _psql: psql }
    }

    /// Returns the script's `:pid`, unless the part has failed.
    pub fn play(&mut self, part: &str) -> Option<u32> {
        writeln!(self.input, "{part}\\echo @mark :pid").unwrap();
        self.lines.find_map(|line| line.unwrap().strip_prefix("@mark ")?.parse().ok())
    }
}

fn dynamic_shared(pid: u32) -> u64 {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
    let ranges = maps.lines().filter(|line| line.contains("/PostgreSQL.")).map(|line| {
        line.split([' ', '-']).take(2).map(|hex| u64::from_str_radix(hex, 16).unwrap()).collect::<Vec<_>>()
    });
    ranges.map(|range| range[1] - range[0]).sum()
}

/// A lower bound that has the peaks which are too short for polling. Mapped files and shared buffers only grow.
fn anonymous_high_water(pid: u32) -> Option<u64> {
    let figure = |name| try_proc_bytes(pid, "status", name);
    figure("VmHWM")?.checked_sub(figure("RssFile")? + figure("RssShmem")?)
}

impl Reproducer {
    /// `name` is such as "causes/sort".
    pub fn named(name: &str) -> Self {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/{name}.sql"));
        Self { name: name.to_owned(), script: fs::read_to_string(path).unwrap() }
    }

    pub fn all() -> Vec<Self> {
        let files = ["incidents", "causes"].into_iter().flat_map(|directory| {
            let names = names_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(directory));
            names.into_iter().map(move |name| format!("{directory}/{name}"))
        });
        files.filter_map(|file| file.strip_suffix(".sql").map(Self::named)).collect()
    }

    pub fn setup_and_work(&self) -> (&str, &str) {
        let (setup, rest) = self.script.split_once("\\echo @work :pid\n").unwrap();
        (setup, rest.split_once("\\echo @done").unwrap().0)
    }

    /// The part of the setup that leaves only data behind, and the rest.
    fn data_and_session(&self) -> (&str, &str) {
        let setup = self.setup_and_work().0;
        let is_portable = |data: &str| !data.contains("\\gset") && !data.contains("unix_socket_directories");
        setup.rsplit_once("\\connect\n").filter(|(data, _)| is_portable(data)).unwrap_or(("", setup))
    }

    pub fn is_a_runaway(&self) -> bool {
        self.header("no runaway").is_none()
    }

    fn kept_data(&self) -> PathBuf {
        cache().join("reproducers").join(self.name.replace('/', "-") + ".tar")
    }

    /// Makes its data ahead of `resume`. An emulated guest would take minutes over that.
    pub fn keep_data(&self) {
        let mut cluster = Cluster::start(self.header("server").as_slice());
        let data = format!("\\set pid 0\n{}", self.data_and_session().0);
        Player::open(&cluster, None).play(&data).expect("the setup succeeds");
        cluster.stop(Signal::SIGINT);
        fs::create_dir_all(self.kept_data().parent().unwrap()).unwrap();
        pack(&cluster.data, &self.kept_data());
    }

    /// Starts a server on the kept data, through `wrapper`, and plays the rest of the setup.
    pub fn resume(&self, wrapper: &str) -> (Cluster, Player) {
        let cluster =
            Cluster::unpack(&Postgres::usual(), &self.kept_data(), self.header("server").as_slice());
        let (cluster, (data, session)) = (cluster.wrapped(wrapper).started(), self.data_and_session());
        let variables = String::from_iter(data.split_inclusive('\n').filter(|line| line.starts_with('\\')));
        let mut player = Player::open(&cluster, None);
        player.play(&format!("\\set VERBOSITY terse\n{variables}{session}")).expect("the setup succeeds");
        (cluster, player)
    }

    pub fn header(&self, key: &str) -> Option<&str> {
        self.script.lines().find_map(|line| line.strip_prefix("-- ")?.strip_prefix(key)?.strip_prefix(": "))
    }

    fn measure(&self, cluster: &Cluster) -> u64 {
        let listed = fs::read_to_string(format!("/proc/{0}/task/{0}/children", cluster.pid)).unwrap();
        let pids = listed.split_whitespace().map(|pid| pid.parse().unwrap());
        let figure = |pid, file, name| try_proc_bytes(pid, file, name).unwrap_or(0);
        match self.header("measure") {
            Some("page tables") => pids.map(|pid| figure(pid, "status", "VmPTE")).sum(),
            Some(_) => {
                pids.map(|pid| figure(pid, "smaps_rollup", "Pss_Anon") + figure(pid, "status", "VmPTE")).sum()
            }
            None => pids.map(|pid| figure(pid, "status", "RssAnon") + dynamic_shared(pid)).max().unwrap(),
        }
    }

    /// Plays it as far as its `@done`. With `fix` it plays the cure, and nothing is recorded.
    fn play(&self, postgres: &Postgres, fix: Option<&str>) -> Outcome {
        let cluster = Cluster::start_with(postgres, self.header("server").as_slice());
        let ((setup, work), mut player) = (self.setup_and_work(), Player::open(&cluster, fix));
        let pid = player.play(setup).expect("the setup succeeds");
        cluster.wait_until_true("count(*) = 2 FROM pg_stat_activity WHERE backend_type = 'client backend' AND application_name = 'psql'");
        let recorder = fix.is_none().then(|| cluster.record(&[]));
        // A backend that has just left pg_stat_activity may still have its memory.
        let start = match self.header("measure") {
            None => proc_bytes(pid, "status", "RssAnon") + dynamic_shared(pid),
            Some(_) => 0,
        };
        wait_for("the setup's backend to exit", || {
            (start == 0 || self.measure(&cluster) <= start + 2 * MB).then_some(())
        });
        // This resets the kernel's high-water mark.
        fs::write(format!("/proc/{pid}/clear_refs"), "5").unwrap();
        let is_done = AtomicBool::new(false);
        let (has_succeeded, polled) = thread::scope(|scope| {
            let sample = || (!is_done.load(Ordering::Relaxed)).then(|| (pause(2), self.measure(&cluster)).1);
            let poll = scope.spawn(move || std::iter::from_fn(sample).max());
            let mark = player.play(work);
            is_done.store(true, Ordering::Relaxed);
            (mark.is_some(), poll.join().unwrap().unwrap_or(0).max(self.measure(&cluster)))
        });
        assert!(has_succeeded, "{}", cluster.log());
        let high_water = anonymous_high_water(pid).filter(|_| self.header("measure").is_none());
        let peak = polled.max(high_water.unwrap_or(0)).saturating_sub(start);
        let Some(recorder) = recorder else {
            return Outcome { report: Value::Null, pid, backend: Value::Null, peak };
        };

        let backend = cluster.snapshot().backend(pid).clone();
        assert!(backend["ledger"].is_object(), "{}", backend["unreadable"]);
        recorder.wait_for("a last inspection", |report| {
            let seen = &report.backend(pid)["ledger"];
            let is_like = |part: &str| {
                seen[part]
                    .as_u64()
                    .is_some_and(|bytes| bytes.abs_diff(backend["ledger"].number(part)) < 8 * MB)
            };
            let has_all = self.header("measure") != Some("all sessions")
                || report["findings"][0]["bytes"].as_u64() >= Some(peak / 10 * 9);
            (is_like("total_bytes") && is_like("retained_bytes") && has_all).then_some(())
        });
        Outcome { report: recorder.finish(), pid, backend, peak }
    }

    /// Checks that the first finding has the script's cause and its size, and that its remedy works.
    pub fn check(&self, postgres: &Postgres) -> Option<Outcome> {
        if let Some(last) = self.header("until").filter(|last| postgres.major > last.parse().unwrap()) {
            eprintln!("{} is left out on {}: it happens only up to {last}", self.name, postgres.major);
            return None;
        }
        let outcome = self.play(postgres, None);
        let (first, cause) = (&outcome.report["findings"][0], self.header("cause").unwrap());
        let context = format!("{} on {}: {:#}", self.name, postgres.major, outcome.report["findings"]);
        assert_eq!(first["cause"].as_str().unwrap_or(first.text("id")), cause, "{context}");
        assert!(self.header("measure").is_some() || first.list("pids") == [outcome.pid], "{context}");
        assert_near(&context, first.number("bytes"), outcome.peak, outcome.peak / 10);

        let advised = first["advised_value"].as_str();
        let cured = self.play(postgres, advised.or(self.header("fix")).or(Some("1"))).peak;
        let (saved, promised) = (outcome.peak.saturating_sub(cured), first["saves_bytes"].as_u64());
        println!(
            "{} on {}: found {} of {}, saved {saved}, promised {promised:?}",
            self.name, postgres.major, first["bytes"], outcome.peak
        );
        match promised.filter(|_| advised.is_some() || cause == "idle-sessions") {
            Some(promised) => assert_near(&context, promised, saved, saved / 5),
            None => {
                assert!(saved >= outcome.peak / 3 * 2, "it saved {saved} of {} in {context}", outcome.peak)
            }
        }
        Some(outcome)
    }
}
