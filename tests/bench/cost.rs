//! What tracing costs the traced server. Client, backend and tracer share one CPU, and runs alternate.

use std::{
    io::{BufRead, BufReader, Read, Write},
    os::unix::net::UnixStream,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};

use super::*;

const POINT_SELECT: &str = "SELECT abalance FROM pgbench_accounts WHERE aid = :id";
const SORT: &str =
    "SELECT count(*) FROM (SELECT filler FROM pgbench_accounts ORDER BY hashint4(aid) OFFSET 0) s";
/// The rows are in order already, so this does little but take memory and free it.
const PRESORTED: &str =
    "SELECT count(*) FROM (SELECT filler FROM pgbench_accounts ORDER BY aid + 0 OFFSET 0) s";
const PARALLEL: &str = "SET max_parallel_workers_per_gather = 8; SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0;
    SET min_parallel_table_scan_size = 0; SELECT filler FROM pgbench_accounts ORDER BY hashint4(aid) OFFSET 100000";
const MD5: &str = "SELECT count(md5(g::text)) FROM generate_series(1, 20000) g";

/// Keeps this process, and those that it starts, on one CPU.
struct Pinned(CpuSet);

impl Pinned {
    fn new() -> Self {
        let (before, mut one) = (sched_getaffinity(Pid::from_raw(0)).unwrap(), CpuSet::new());
        one.set((0..CpuSet::count()).rfind(|cpu| before.is_set(*cpu).unwrap()).unwrap()).unwrap();
        sched_setaffinity(Pid::from_raw(0), &one).unwrap();
        Self(before)
    }

    /// Takes in a process that is running already.
    fn with(pid: u32) -> Self {
        let pinned = Self::new();
        sched_setaffinity(Pid::from_raw(pid as i32), &sched_getaffinity(Pid::from_raw(0)).unwrap()).unwrap();
        pinned
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        sched_setaffinity(Pid::from_raw(0), &self.0).unwrap();
    }
}

/// On its own copies of libc and postgres: this bpftrace would probe every process that maps them.
fn cluster(postgres: &Postgres) -> Cluster {
    let cluster = Cluster::create(
        postgres,
        &["shared_buffers = 128MB", "work_mem = 64MB", "max_parallel_workers_per_gather = 0"],
    );
    let cluster = cluster.on_own_binary("postgres").on_own_libc().started();
    run(cluster.client("pgbench").args(["-iq"]));
    cluster
}

#[derive(Default)]
struct Runs {
    count: u32,
    microseconds: f64,
}

impl Runs {
    fn each(&self) -> f64 {
        self.microseconds / f64::from(self.count)
    }
}

/// Just enough of the protocol to send simple queries, so that the client adds next to nothing.
struct Client {
    stream: BufReader<UnixStream>,
    pid: u32,
}

impl Client {
    fn connect(cluster: &Cluster) -> Self {
        let mut client = Self {
            stream: BufReader::new(UnixStream::connect(cluster.path(".s.PGSQL.5432")).unwrap()),
            pid: 0,
        };
        client.exchange(b"", b"\0\x03\0\0user\0postgres\0\0");
        client
    }

    /// Runs `sql` for at least `seconds`.
    fn add_runs(&mut self, sql: &str, seconds: f64, runs: &mut Runs) {
        let began = Instant::now();
        while began.elapsed() < Duration::from_secs_f64(seconds) {
            let id = runs.count.wrapping_mul(7919) % 100_000;
            self.exchange(b"Q", (sql.replace(":id", &id.to_string()) + "\0").as_bytes());
            runs.count += 1;
        }
        runs.microseconds += began.elapsed().as_secs_f64() * 1e6;
    }

    /// Microseconds for each run.
    fn repeat(&mut self, sql: &str, seconds: f64) -> f64 {
        let mut runs = Runs::default();
        self.add_runs(sql, seconds, &mut runs);
        runs.each()
    }

    fn exchange(&mut self, kind: &[u8], body: &[u8]) {
        self.stream
            .get_mut()
            .write_all(&[kind, &(body.len() as u32 + 4).to_be_bytes(), body].concat())
            .unwrap();
        let mut head = [0; 5];
        while head[0] != b'Z' {
            self.stream.read_exact(&mut head).unwrap();
            let mut body = vec![0; u32::from_be_bytes(head[1..].try_into().unwrap()) as usize - 4];
            self.stream.read_exact(&mut body).unwrap();
            assert!(head[0] != b'E', "{}", String::from_utf8_lossy(&body));
            if head[0] == b'K' {
                self.pid = u32::from_be_bytes(body[..4].try_into().unwrap());
            }
        }
    }
}

/// Work that makes no system call and takes no page fault, so that no hook can slow it. A shared machine's speed
/// drifts by more than is to be measured, and this shows how.
struct Yardstick(Vec<u32>);

impl Yardstick {
    fn add_runs(&mut self, seconds: f64, runs: &mut Runs) {
        let began = Instant::now();
        while began.elapsed() < Duration::from_secs_f64(seconds) {
            (0u32..).zip(&mut self.0).for_each(|(at, item)| *item = at.wrapping_mul(2_654_435_761));
            std::hint::black_box(&mut self.0).sort_unstable();
            runs.count += 1;
        }
        runs.microseconds += began.elapsed().as_secs_f64() * 1e6;
    }
}

/// The time that `script` takes, over the time that the yardstick takes, in slices that alternate.
/// All of the tracer's CPU time counts against the former.
fn relative_time(client: &mut Client, script: &str, tracer: Option<u32>, shares_cpu: bool) -> f64 {
    let tracers_time = || tracer.map_or(0.0, cpu_time) * 1e3;
    let (mut measured, mut reference, mut yardstick) =
        (Runs::default(), Runs::default(), Yardstick(vec![1; 50_000]));
    for _ in 0..40 {
        client.add_runs(script, 0.025, &mut measured);
        let before = tracers_time();
        yardstick.add_runs(0.025, &mut reference);
        let intruded = tracers_time() - before;
        measured.microseconds += intruded;
        reference.microseconds -= if shares_cpu { intruded } else { 0.0 };
    }
    measured.each() / reference.each()
}

/// Records with the mapping hook of this name, or the next that the kernel allows.
fn record_through(cluster: &Cluster, hook: &str) -> Recorder {
    let path = cluster.path("cost.jsonl.zst");
    let _ = fs::remove_file(&path);
    Recorder::start(cluster.tool(&["record", "-o"]).arg(&path).env("PGMEMTRACE_MAPPING_HOOK", hook), &path)
}

/// The mapping hooks that this kernel allows, the cheapest first.
fn mapping_hooks(cluster: &Cluster) -> Vec<&'static str> {
    let is_allowed = |hook: &&str| {
        run(cluster.tool(&["doctor"]).env("PGMEMTRACE_MAPPING_HOOK", hook))
            .contains(&format!("seen through {hook}"))
    };
    ["mmap_lock", "fentry", "kprobes", "sys_enter"].into_iter().filter(is_allowed).collect()
}

pub fn default_mode() {
    let cluster = cluster(&Postgres::usual());
    let hooks = mapping_hooks(&cluster);
    let selects = hooks.iter().map(|hook| ("point selects", POINT_SELECT, *hook, 21));
    let sorts =
        [("fault-heavy sort", SORT), ("the same, presorted", PRESORTED), ("a sort on every core", PARALLEL)];
    for (name, script, hook, pairs) in selects.chain(sorts.map(|(name, script)| (name, script, hooks[0], 13)))
    {
        // The same backend for all rounds: each new one has a speed of its own.
        let mut client = Client::connect(&cluster);
        let pinned = (script != PARALLEL).then(|| Pinned::with(client.pid));
        let mut round = |is_traced: bool| {
            let recorder = is_traced.then(|| record_through(&cluster, hook));
            // Long enough to spend what a backend has saved up for samples.
            client.repeat(script, if script == POINT_SELECT { 0.3 } else { 3.0 });
            relative_time(
                &mut client,
                script,
                recorder.as_ref().map(|recorder| recorder.running.pid()),
                pinned.is_some(),
            )
        };
        let ratios = Spread::of((0..pairs).map(|pair| match pair % 2 {
            0 => round(true) / round(false),
            _ => 1.0 / round(false) * round(true),
        }));
        println!("{name}, through {hook}: {ratios:.3} times the untraced time");
    }
}

/// bpftrace doing the same job: counts, sizes and stacks, and for malloc what is outstanding.
fn bpftrace(cluster: &Cluster, level: &str) -> Guard {
    let (libc, postgres) = (cluster.path("lib/libc.so.6"), &cluster.binary);
    let (libc, postgres) = (libc.display(), postgres.display());
    let program = match level {
        "malloc" | "leaks" => format!(
            "uprobe:{libc}:malloc {{ @size[tid] = arg0; }} uprobe:{libc}:calloc {{ @size[tid] = arg0 * arg1; }}
             uprobe:{libc}:realloc {{ @size[tid] = arg1; delete(@live[arg0]); }}
             uretprobe:{libc}:malloc, uretprobe:{libc}:calloc, uretprobe:{libc}:realloc
               {{ @live[retval] = @size[tid]; @sizes = hist(@size[tid]); @stacks[ustack] = sum(@size[tid]); }}
             uprobe:{libc}:free {{ @frees = count(); delete(@live[arg0]); }}"
        ),
        _ => {
            let on = |names: &[&str]| names.iter().map(|name| format!("uprobe:{postgres}:{name}")).collect::<Vec<_>>().join(",");
            let with_context = ["MemoryContextAlloc", "MemoryContextAllocZero", "MemoryContextAllocExtended", "repalloc", "MemoryContextAllocZeroAligned"];
            format!(
                "{} {{ @sizes = hist(arg0); @stacks[ustack] = sum(arg0); }} {} {{ @sizes = hist(arg1); @stacks[ustack] = sum(arg1); }} {} {{ @calls = count(); }}",
                on(&["palloc", "palloc0", "palloc_extended"]),
                on(&with_context[..if cluster.postgres.major < 17 { 5 } else { 4 }]),
                on(&["pfree", "MemoryContextReset", "MemoryContextDelete"]),
            )
        }
    };
    // An interval first fires once every probe is attached.
    let program = format!(r#"{program} interval:ms:100 /@said == 0/ {{ @said = 1; printf("attached\n"); }}"#);
    let mut peer = Guard::spawn(
        Command::new("bpftrace")
            .args(["-B", "line", "-e", &program])
            .stdout(Stdio::piped())
            .stderr(Stdio::null()),
    );
    let attached =
        BufReader::new(peer.0.stdout.as_mut().unwrap()).lines().any(|line| line.unwrap() == "attached");
    assert!(attached, "bpftrace did not start");
    peer
}

pub fn call_tracing() {
    let _pinned = Pinned::new();
    for (postgres, is_usual) in Postgres::usual_and_newest().iter().zip([true, false]) {
        let cluster = cluster(postgres);
        let cases = [
            ("leaks", "point selects", POINT_SELECT),
            ("leaks", "md5", MD5),
            ("malloc", "point selects", POINT_SELECT),
            ("malloc", "md5", MD5),
            ("palloc", "point selects", POINT_SELECT),
        ];
        for (level, name, script) in cases.into_iter().filter(|(level, ..)| is_usual || *level == "palloc") {
            let mut client = Client::connect(&cluster);
            let pid = client.pid;
            let mut time = |tracer: &dyn Fn() -> Option<Guard>| {
                let _tracer = tracer();
                client.repeat(script, 0.2);
                // These add so little that the machine's drift would hide it.
                match script == POINT_SELECT && level != "palloc" {
                    true => relative_time(&mut client, script, None, true),
                    false => client.repeat(script, 0.5),
                }
            };
            let ours =
                || Some(trace(pid, &["--level", level, "--budget", "none", "--duration", "1min"]).child);
            let rounds: Vec<[f64; 3]> = (0..if script == MD5 { 3 } else { 9 })
                .map(|_| [time(&|| None), time(&ours), time(&|| Some(bpftrace(&cluster, level)))])
                .collect();
            println!(
                "{level}, {name}, PostgreSQL {}: {:.2} times; bpftrace {:.2} times; {:.3} of its added time",
                postgres.major,
                Spread::of(rounds.iter().map(|[plain, ours, _]| ours / plain)),
                Spread::of(rounds.iter().map(|[plain, _, peer]| peer / plain)),
                Spread::of(rounds.iter().map(|[plain, ours, peer]| (ours - plain) / (peer - plain))),
            );
        }

        let mut client = Client::connect(&cluster);
        let plain = client.repeat(POINT_SELECT, 1.0);
        let (running, mut lost) = (trace(client.pid, &["--level", "palloc"]), 0.0);
        while !running.has_output() {
            let began = Instant::now();
            lost += (1.0 - plain / client.repeat(POINT_SELECT, 0.01)) * began.elapsed().as_secs_f64();
        }
        let covered =
            serde_json::from_str::<Value>(&running.output()).unwrap()["covered_seconds"].as_f64().unwrap();
        println!(
            "default budget, PostgreSQL {}: ended after {covered:.2} s, having cost {lost:.2} s of {:.2} s allowed",
            postgres.major,
            1.0 + covered / 10.0
        );
    }
}

/// In nanoseconds.
pub fn page_fault() -> f64 {
    let touch = |_| {
        memmap2::MmapMut::map_anon(1000 * 4096).unwrap().iter_mut().step_by(4096).for_each(|byte| *byte = 1)
    };
    milliseconds(|| (0..40).for_each(touch)) * 25.0
}

pub fn bystanders() {
    let cluster = Cluster::start(&["max_connections = 1100"]);
    let system_call =
        || milliseconds(|| (0..1_000_000).for_each(|_| _ = std::hint::black_box(nix::unistd::getppid())));
    let hooks = mapping_hooks(&cluster);
    let calls = hooks.iter().map(|hook| ("system call", &system_call as &dyn Fn() -> f64, *hook));
    for (name, nanoseconds, hook) in calls.chain([("page fault", &page_fault as &dyn Fn() -> f64, hooks[0])])
    {
        let traced = || {
            let _recorder = record_through(&cluster, hook);
            nanoseconds()
        };
        let pairs = Vec::from_iter((0..15).map(|_| (nanoseconds(), traced())));
        println!(
            "another program's {name}, with {hook}: {} ns, and {:.3} times that while recording",
            Spread::of(pairs.iter().map(|(without, _)| *without)),
            Spread::of(pairs.iter().map(|(without, with)| with / without))
        );
    }

    let (_idle, session) = (cluster.idle_connections(1000, "SELECT 1"), cluster.session());
    let connecting = |is_done: &dyn Fn(usize) -> bool| {
        let times: Vec<f64> = (0..)
            .take_while(|count| !is_done(*count))
            .map(|_| milliseconds(|| Client::connect(&cluster)))
            .collect();
        format!("{} ms, at worst {:.1}", Spread::of(times.clone()), times.iter().copied().fold(0.0, f64::max))
    };
    println!("connecting at 1,000 backends: {}", connecting(&|count| count == 500));
    for level in ["malloc", "palloc"] {
        let pid = session.pid;
        let traces = std::thread::spawn(move || {
            (0..5).for_each(|_| drop(trace(pid, &["--level", level, "--duration", "20ms"]).output()))
        });
        println!("the same while {level} traces start and end: {}", connecting(&|_| traces.is_finished()));
    }
}
