//! The screen, on a real terminal.

use std::{fs, path::Path};

use crate::support::*;

const LEAVE_ALTERNATE_SCREEN: &[u8] = b"\x1b[?1049l";

/// Without what says whether it is live.
fn body(screen: &str) -> String {
    let lines: Vec<&str> = screen.lines().collect();
    lines[..lines.len() - 1]
        .join("\n")
        .replace("‖ paused", "")
        .replace("‖ replay", "")
        .replace("● live  ", "")
}

#[test]
fn a_replay_draws_what_the_live_screen_drew() {
    let cluster = Cluster::start(&[]);
    let (mut session, path) = (cluster.session(), cluster.path("live.jsonl.zst"));
    let mut live = Terminal::open(cluster.tool(&["--interval", "500ms", "--record"]).arg(&path), 200, 50);
    live.wait_for("checkpointer");
    session.sql(&retain(80));
    live.wait_for("is kept by the allocator");
    let mut screens = Vec::new();
    for view in ["1", "2", "3", "4", "5", "6", "7", "1\r"] {
        live.press(view);
        screens.push((view, body(&live.settled())));
    }
    assert!(live.press("q").exit_status().success());

    let ticks = zstd::decode_all(fs::File::open(&path).unwrap())
        .unwrap()
        .iter()
        .filter(|byte| **byte == b'\n')
        .count();
    let mut replay = Terminal::open(pgmemtrace(["replay"]).arg(&path), 200, 50);
    replay.wait_for("q quit");
    // The screens were taken in order, so going back through the ticks has to meet each of them.
    let mut steps = 0;
    for (view, screen) in screens.iter().rev() {
        while body(&replay.press(view).settled()) != *screen {
            steps += 1;
            assert!(steps < ticks, "no tick of the replay shows view {view:?} as:\n{screen}");
            replay.press("T");
        }
    }
}

#[test]
fn it_pauses_rewinds_traces_and_saves_while_live() {
    let cluster = Cluster::start(&[]);
    let mut session = cluster.session();
    session.sql(&retain(20));
    let mut live = Terminal::open(&cluster.tool(&["--interval", "200ms"]), 80, 24);
    live.wait_for("DO $$").press(" ").wait_for("paused");
    session.sql("SELECT 1 c4242");
    pause(600);
    assert!(!live.settled().contains("4242"));
    live.press(" ").wait_for("c4242").press(&"T".repeat(60)).wait_for("DO $$").press(" ").wait_for("live");
    live.press("a")
        .wait_for(&format!("Every malloc call in backend {}", session.pid))
        .press("a")
        .wait_for("stopped");
    live.press("w").wait_for("Saved").press("q");
    assert!(live.exit_status().success());

    let saved = fs::read_dir(cluster.home.path())
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .find(|path| path.extension().is_some_and(|end| end == "zst"))
        .unwrap();
    assert!(String::from_utf8_lossy(&live.bytes).contains(saved.to_str().unwrap()));
    assert_eq!(report(&saved).backend(session.pid)["query"], "SELECT ? c4242;");
}

#[test]
fn the_terminal_is_restored_on_any_exit_and_a_dropped_one_ends_it() {
    let cluster = Cluster::start(&[]);
    for signal in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGQUIT] {
        let mut live = Terminal::open(&cluster.tool(&[]), 80, 24);
        kill(live.wait_for("q quit").child.0.id(), signal);
        assert!(live.exit_status().success());
        assert!(
            live.bytes.ends_with(LEAVE_ALTERNATE_SCREEN) && !live.screen.screen().hide_cursor(),
            "{signal}"
        );
    }
    let path = cluster.path("dropped.jsonl.zst");
    let mut live = Terminal::open(cluster.tool(&["--record"]).arg(&path), 80, 24);
    live.wait_for("q quit").hang_up();
    assert!(live.exit_status().success());
    zstd::decode_all(fs::File::open(path).unwrap()).unwrap();
}

#[test]
fn a_pipe_gets_plain_text_and_may_close() {
    let cluster = Cluster::start(&[]);
    let text = shell(&format!(
        "set -o pipefail; {} -D {} --interval 100ms | head -n 40",
        binary().display(),
        cluster.data.display()
    ));
    assert!(text.matches("checkpointer").count() > 1 && !text.contains('\x1b'));
}

#[test]
fn wide_foreign_and_huge_text_leaves_every_output_whole() {
    let cluster = Cluster::start(&["track_activity_query_size = 1MB"]);
    cluster.sql("CREATE ROLE \"=表😀e\u{301}<b>,\"\"\" LOGIN SUPERUSER");
    cluster.sql("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0");
    let recorder = cluster.record(&["--interval", "100ms"]);
    let [mut wide, mut latin] = [["-U", "=表😀e\u{301}<b>,\""], ["-d", "latin"]].map(|arguments| {
        let mut psql = cluster.psql();
        psql.args(arguments);
        Session::open(psql)
    });
    let columns = format!(", 1 AS \"{}\"{}", "表".repeat(20), " ".repeat(2000)).repeat(1000);
    wide.sql(&format!(
        "SELECT length(repeat(version(), 400000)) AS \"</td><script>alert(1)</script>שלום\"{columns}"
    ));
    latin.send(b"SET client_encoding = LATIN1; SELECT 1 AS \"caf\xe9\"");
    latin.receive().unwrap();
    let path = recorder.stop();

    assert_eq!(report(&path).backend(latin.pid)["query"], "SELECT ? AS \"caf\u{fffd}\";");
    let mut replay = Terminal::open(pgmemtrace(["replay"]).arg(&path), 80, 24);
    let screen = replay.wait_for("q quit").settled();
    let private_ends = |line: &str| unicode_width::UnicodeWidthStr::width(line.split(" MB").next().unwrap());
    let rows: Vec<&str> = screen.lines().filter(|line| line.contains(" idle ")).collect();
    assert!(
        rows.len() == 2 && private_ends(rows[0]) == private_ends(rows[1]) && screen.contains("=表😀"),
        "{screen}"
    );

    let csv = run(pgmemtrace(["export", "--format", "csv"]).arg(&path));
    let rows: Vec<csv::StringRecord> =
        csv::Reader::from_reader(csv.as_bytes()).records().map(Result::unwrap).collect();
    assert!(rows.iter().any(|row| &row[2] == "'=表😀e\u{301}<b>,\""));
}

#[test]
fn the_demo_shows_its_incidents_and_cleans_up() {
    let mut demo = Terminal::open(&pgmemtrace(["demo"]), 120, 40);
    demo.wait_for("q quit").press("7").wait_for("prepared statements");
    let postmaster = children(demo.child.0.id())
        .into_iter()
        .find(|pid| {
            !children(*pid).is_empty() && Path::new(&format!("/proc/{pid}/cwd/postmaster.pid")).exists()
        })
        .unwrap();
    let (data, processes) =
        (fs::read_link(format!("/proc/{postmaster}/cwd")).unwrap(), children(demo.child.0.id()));
    assert_eq!(procfs::process::Process::new(postmaster as i32).unwrap().uid().unwrap(), NOBODY);
    assert!(demo.press("q").exit_status().success());
    assert!(
        !data.parent().unwrap().exists()
            && processes.iter().all(|pid| !Path::new(&format!("/proc/{pid}")).exists())
    );
}

#[test]
fn a_group_counts_inherited_pages_once() {
    let cluster = Cluster::start(&[]);
    let _idle = cluster.idle_connections(40, "SELECT 1");
    let pids = cluster.sql("SELECT pid FROM pg_stat_activity WHERE application_name = 'pgbench'");
    let pids = Vec::from_iter(pids.lines().map(|pid| pid.parse::<u32>().unwrap()));
    let recorder = cluster.record(&["--interval", "200ms"]);
    let inspected = recorder.wait_for("every ledger", |report| {
        pids.iter().all(|pid| report.backend(*pid)["ledger"].is_object()).then(|| report.clone())
    });
    let mut replay = Terminal::open(pgmemtrace(["replay"]).arg(recorder.stop()), 100, 24);
    let screen = replay.wait_for("q quit").press("/pgbench\rg").settled();
    let row = screen.lines().find(|line| line.starts_with('▶')).unwrap();
    let shown: f64 = row.split(" MB").next().unwrap().rsplit(' ').next().unwrap().parse().unwrap();

    let own = |pid: u32| {
        let maps = procfs::process::Process::new(pid as i32).unwrap().smaps().unwrap();
        let private = maps.iter().filter(|map| map.perms.contains(procfs::process::MMPermissions::PRIVATE));
        private.map(|map| map.extension.map["Private_Dirty"]).sum::<u64>()
    };
    let (truth, postmaster) =
        (pids.iter().map(|pid| own(*pid)).sum::<u64>(), proc_bytes(cluster.pid, "status", "RssAnon"));
    assert_near(&screen, (shown * MB as f64) as u64, truth, postmaster + MB);
    assert_near("own", inspected.backend(pids[0]).number("own_bytes"), own(pids[0]), MB / 8);
}

#[test]
fn without_colour_the_selection_still_shows() {
    let mut replay = Terminal::open(pgmemtrace(["replay", VERSION_1]).env("NO_COLOR", "1"), 80, 24);
    replay.wait_for("q quit");
    let cells = || {
        (0..24)
            .flat_map(|row| (0..80).map(move |column| (row, column)))
            .map(|(row, column)| replay.screen.screen().cell(row, column).unwrap())
    };
    assert!(
        cells()
            .all(|cell| cell.fgcolor() == vt100::Color::Default && cell.bgcolor() == vt100::Color::Default)
    );
    assert!(cells().filter(|cell| cell.inverse()).count() > 80);
}
