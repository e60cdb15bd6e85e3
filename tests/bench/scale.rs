//! What pgmemtrace itself takes on large servers.

use std::{
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
};

use super::*;

const BUSY: &str = "\\set id random(1, 100000)\nSELECT abalance FROM pgbench_accounts WHERE aid = :id;\n";

pub fn cluster(connections: u32, settings: &[&str]) -> Cluster {
    nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE, 16384, 16384).unwrap();
    let cluster = Cluster::start(
        &[&[&format!("max_connections = {}", connections + 150), "shared_buffers = 128MB"], settings]
            .concat(),
    );
    run(cluster.client("pgbench").arg("-iq"));
    cluster
}

/// Each sends five statements a second, so that all of them have changed at every tick.
pub fn busy(cluster: &Cluster, clients: u32) -> Guard {
    cluster.load(clients, BUSY, &["-R", &(5 * clients).to_string()])
}

pub fn timed(runs: usize, mut command: impl FnMut() -> Command) -> Spread {
    Spread::of((0..runs).map(|_| milliseconds(|| run(command().stdout(Stdio::null())))))
}

/// The command that reads `recording`, given its other arguments with spaces between them.
pub fn reading(arguments: &str, recording: &Path) -> Command {
    let mut command = pgmemtrace(arguments.split(' '));
    command.arg(recording);
    command
}

/// `findings` is some text of that view.
pub fn views(terminal: &mut Terminal, findings: &str) {
    let steps = [
        ("2", "STATEMENT"),
        ("3", "3 MINUTES"),
        ("4", "Growth of private"),
        ("5", "cluster's ledger"),
        ("6", "EVENT"),
        ("7", findings),
        ("1", "PRIVATE"),
        ("g", "COUNT"),
        ("gggg", " PID "),
        ("\r", "Session"),
    ];
    let times = steps.map(|(keys, text)| {
        format!("{keys:?} {:.0}", milliseconds(|| _ = terminal.press(keys).wait_for(text)))
    });
    println!("each view, in ms after its key: {}", times.join(", "));
}

/// From a recording's first tick until backends with nine tenths of the private memory have been inspected.
fn seconds_to_ledgers(recording: &Path) -> f64 {
    let (mut uninspected, mut first) = (std::collections::BTreeMap::new(), None);
    // It is still being written, so its last frame ends in an error.
    let lines = BufReader::new(zstd::Decoder::new(fs::File::open(recording).unwrap()).unwrap()).lines();
    for line in lines.map_while(Result::ok).skip(2) {
        let tick: Value = serde_json::from_str(&line).unwrap();
        let (at, updates) =
            (tick.text("at").parse::<jiff::Timestamp>().unwrap(), tick["backends"].as_array());
        for update in updates.into_iter().flatten().filter(|_| first.is_none()) {
            uninspected.insert(update.number("pid"), update["counters"]["anon"].as_u64().unwrap_or(0));
        }
        let (began, all) = *first.get_or_insert((at, uninspected.values().sum::<u64>()));
        for update in updates.into_iter().flatten().filter(|update| update["ledger"].is_object()) {
            uninspected.remove(&update.number("pid"));
        }
        if uninspected.values().sum::<u64>() <= all / 10 {
            return at.duration_since(began).as_secs_f64();
        }
    }
    f64::INFINITY
}

pub fn backends(count: u32) {
    let cluster = cluster(count, &[]);
    let _idle = cluster.idle_connections(count - 100, "SELECT count(*) FROM pgbench_branches");
    for state in ["idle", "100 busy"] {
        let _load =
            if state == "idle" { cluster.idle_connections(100, "SELECT 1") } else { busy(&cluster, 100) };
        pause(2000);
        let recorder = cluster.record(&[]);
        let raw_log = cluster.path("atop.raw");
        let _atop =
            Guard::spawn(Command::new(unpacked("atop")).env("ATOPACCT", "").arg("-w").arg(&raw_log).arg("1"));
        let top = Guard::spawn(Command::new("top").args(["-b", "-d", "1"]).stdout(Stdio::null()));
        // Every backend is inspected once at the start, which is not what a tick costs.
        let is_inspected =
            |backend: &Value| backend["ledger"].is_object() || backend["application"] != "pgbench";
        pause(3000);
        while !report(&recorder.path).list("backends").iter().all(is_inspected) {
            pause(5000);
        }
        println!(
            "{state}: nine tenths of the private memory had a ledger after {:.1} s",
            seconds_to_ledgers(&recorder.path)
        );
        let figures =
            || [cpu_time(recorder.running.pid()), cpu_time(top.0.id()), size(&recorder.path), size(&raw_log)];
        let periods: Vec<[f64; 4]> = (0..if count > 1000 { 2 } else { 3 })
            .map(|_| {
                let before = figures();
                pause(10_000);
                let after = figures();
                std::array::from_fn(|at| (after[at] - before[at]) / 10.0)
            })
            .collect();
        let mean = |at: usize| periods.iter().map(|period| period[at]).sum::<f64>() / periods.len() as f64;
        let spread = |at: usize| Spread::of(periods.iter().map(|period| period[at]));
        println!(
            "{state}: a tick takes {:.2} ms of CPU, and a pass of top {}: {:.2} of it",
            spread(0),
            spread(1),
            mean(0) / mean(1)
        );
        println!(
            "{state}: {:.0} bytes a tick, and atop {:.0}: {:.3} of it",
            mean(2),
            mean(3),
            mean(2) / mean(3)
        );
        println!("{state}: memory {:.0} MB with BPF maps", memory(recorder.running.pid()));
        fs::remove_file(raw_log).unwrap();
    }

    let _busy = busy(&cluster, 100);
    let first_screen = || {
        let mut terminal = Terminal::open(&cluster.tool(&[]), 200, 50);
        terminal.wait_for("q quit");
        terminal
    };
    println!("start to the first screen: {:.0} ms", Spread::of((0..5).map(|_| milliseconds(first_screen))));
    let mut terminal = first_screen();
    (0..8 * count / 1000).for_each(|_| (pause(1000), terminal.read(0)).0);
    views(&mut terminal, "Remedy");
    println!("the live screen's memory: {:.0} MB with BPF maps", memory(terminal.child.0.id()));
    drop(terminal);
    println!("snapshot: {:.0} ms", timed(3, || cluster.tool(&["snapshot", "--format", "json"])));
    println!("doctor: {:.0} ms", timed(1, || cluster.tool(&["doctor"])));
}

pub fn size(path: &Path) -> f64 {
    fs::metadata(path).unwrap().len() as f64
}

pub fn churn() {
    let cluster = cluster(100, &[]);
    let recorder = cluster.record(&[]);
    let before = cpu_time(recorder.running.pid());
    let seconds =
        milliseconds(|| run(cluster.client("pgbench").args(["-nSC", "-c4", "-j4", "-t1250", "-R500"]))) / 1e3;
    let cost = (cpu_time(recorder.running.pid()) - before) / seconds / 10.0;
    let (bytes, report) = (size(&recorder.path), recorder.finish());
    let recorded =
        report.list("backends").iter().filter(|backend| backend.text("query").contains("abalance")).count();
    println!(
        "5000 connections at {:.0} a second: {recorded} recorded with their statement, {cost:.1}% of a CPU, {:.0} bytes each",
        5000.0 / seconds,
        bytes / 5000.0
    );
}

pub fn large_backends() {
    let cluster = cluster(10, &[]);
    let snapshot = || timed(5, || cluster.tool(&["snapshot", "--format", "json"]));
    println!("snapshot of an empty cluster: {:.0} ms", snapshot());
    for statements in [50_000, 500_000] {
        let mut session = cluster.session();
        session.sql(&format!("DO $$ BEGIN FOR i IN 1..{statements} LOOP EXECUTE format('PREPARE s%s AS SELECT 1', i); END LOOP; END $$"));
        let contexts: u64 = cluster
            .snapshot()
            .backend(session.pid)
            .list("contexts")
            .iter()
            .map(|total| total.number("count"))
            .sum();
        println!("snapshot with {contexts} contexts in {} MB: {:.0} ms", session.private() / MB, snapshot());
    }
    let mut session = cluster.session();
    session.send(hold_array(
        10 * 1024,
        "PERFORM count(*) FROM information_schema.columns; PERFORM pg_sleep(600)",
    ));
    cluster.wait_until_true("count(*) > 0 FROM pg_stat_activity WHERE wait_event = 'PgSleep'");
    let rollup = || milliseconds(|| fs::read(format!("/proc/{}/smaps_rollup", session.pid)).unwrap());
    let rollup = Spread::of((0..5).map(|_| rollup()));
    println!(
        "snapshot with a heap of {} MB, in use: {:.0} ms; its smaps_rollup: {rollup:.0} ms",
        session.private() / MB,
        snapshot()
    );
    cluster.sql(&format!("SELECT pg_cancel_backend({})", session.pid));
    session.receive().unwrap_err();
    println!("snapshot with a heap of {} MB, retained: {:.0} ms", session.private() / MB, snapshot());
}

/// Ordinary read-write pgbench with autovacuum, beside a stream of short connections.
pub fn soak(minutes: u32) {
    let cluster = cluster(50, &["autovacuum = on"]);
    let recorder = cluster.record(&[]);
    let pgbench = |options: &[&str]| {
        Guard::spawn(cluster.client("pgbench").args(["-n", "-T7200"]).args(options).stdout(Stdio::null()))
    };
    let _load = [pgbench(&["-c8", "-R300"]), pgbench(&["-SC", "-c2", "-R20"])];
    for minute in 1..=minutes {
        pause(60_000);
        if minute % 5 == 0 || minute == 1 {
            let descriptors = fs::read_dir(format!("/proc/{}/fd", recorder.running.pid())).unwrap().count();
            println!("minute {minute}: {:.1} MB, {descriptors} descriptors", memory(recorder.running.pid()));
        }
    }
    let report = recorder.finish();
    println!(
        "{} processes, {} lost events, warnings: {:?}",
        report.list("backends").len(),
        report["lost_events"],
        report.warnings()
    );
}
