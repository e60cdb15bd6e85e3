//! Outputs that stall, and what goes on meanwhile.

use std::{
    fs,
    io::{Read, Write},
    path::Path,
    process::Stdio,
};

use nix::{
    fcntl::{FcntlArg, fcntl},
    sys::termios::{FlowArg, tcflow},
};

use crate::support::*;

/// Lets more ticks pass than any queue holds, then kills a backend and waits for that to be in `recording`.
fn assert_a_death_is_recorded(cluster: &Cluster, recording: &Path) {
    let ticks = || fs::read_to_string(recording).map_or(0, |text| text.lines().count());
    let before = ticks();
    wait_for("more ticks", || (ticks() > before + 100).then_some(()));
    let session = cluster.session();
    kill(session.pid, Signal::SIGKILL);
    wait_for("the death", || {
        report(recording).list("deaths").iter().any(|death| death["pid"] == session.pid).then_some(())
    });
}

/// A pipe that has no room for another byte, and its reading end.
fn full_pipe() -> (std::io::PipeReader, std::io::PipeWriter) {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(&vec![b'\n'; fcntl(&writer, FcntlArg::F_GETPIPE_SZ).unwrap() as usize]).unwrap();
    (reader, writer)
}

#[test]
fn a_stalled_terminal_holds_up_neither_the_recording_nor_the_end() {
    let cluster = Cluster::start(&[]);
    let path = cluster.path("live.jsonl");
    let mut live = Terminal::open(cluster.tool(&["--interval", "20ms", "--record"]).arg(&path), 120, 40);
    let pid = live.wait_for("q quit").child.0.id();
    let terminal = fs::File::open(format!("/proc/{pid}/fd/1")).unwrap();
    tcflow(&terminal, FlowArg::TCOOFF).unwrap();
    assert_a_death_is_recorded(&cluster, &path);
    tcflow(&terminal, FlowArg::TCOON).unwrap();
    live.wait_for("SIGKILL");

    tcflow(&terminal, FlowArg::TCOOFF).unwrap();
    kill(pid, Signal::SIGTERM);
    assert!(live.exit_status().success());
}

#[test]
fn stuck_readers_of_the_text_and_of_the_log_hold_up_neither_the_recording_nor_the_end() {
    for arguments in [&["--verbose", "--record"][..], &["record", "-o"]] {
        let (cluster, (_reader, writer)) = (Cluster::start(&[]), full_pipe());
        let path = cluster.path("live.jsonl");
        let mut tool = cluster.tool(arguments);
        tool.arg(&path).args(["--interval", "20ms"]).stdout(writer.try_clone().unwrap()).stderr(writer);
        let mut child = Guard::spawn(&mut tool);
        assert_a_death_is_recorded(&cluster, &path);
        kill(child.0.id(), Signal::SIGTERM);
        wait_for("the end", || child.0.try_wait().unwrap());
    }
}

#[test]
fn a_stuck_reader_of_the_recording_holds_up_neither_the_metrics_nor_the_end() {
    let cluster = Cluster::start(&[]);
    let record = |more: &[&str]| {
        let mut tool = cluster.tool(&["record", "-o", "-", "--interval", "10ms", "--listen", "0"]);
        let running = Running::start(tool.args(more), "recording");
        // The least that a pipe can hold, if it has not yet taken more.
        let _ = fcntl(running.child.0.stdout.as_ref().unwrap(), FcntlArg::F_SETPIPE_SZ(4096));
        running
    };
    let (mut endless, mut timed) = (record(&[]), record(&["--duration", "4s"]));
    assert!(!timed.exit_status().success());
    timed.wait_for_line("could not be written");

    kill(cluster.session().pid, Signal::SIGKILL);
    let metrics = format!("http://{}/metrics", endless.address());
    wait_for("the death", || get(&metrics, None).filter(|text| text.contains("cause=\"killed\"} 1")));
    kill(endless.pid(), Signal::SIGTERM);
    assert!(!endless.exit_status().success());
}

#[test]
fn ticks_that_find_no_room_are_counted_and_their_events_kept() {
    let mut cluster = Cluster::start(&["track_activity_query_size = 8kB"]);
    let mut tool = cluster.tool(&["record", "-o", "-", "--interval", "10ms"]);
    let mut running = Running::start(tool.stdin(Stdio::null()), "recording");
    let load = cluster.load(20, &format!("SELECT 1 AS \"{}\"", "x".repeat(4000)), &["-R", "2000"]);
    running.wait_for_line("ticks are left out");
    drop(load);
    let victim = cluster.session();
    kill(victim.pid, Signal::SIGKILL);
    running.wait_for_line("open again");
    cluster.wait_until_ready();
    let survivor = cluster.session();

    let (mut pipe, path) = (running.child.0.stdout.take().unwrap(), cluster.path("piped.jsonl"));
    let reader = std::thread::spawn(move || {
        let mut bytes = Vec::new();
        pipe.read_to_end(&mut bytes).map(|_| bytes).unwrap()
    });
    let left_out: u64 = running.wait_for_line("left out of").split(' ').next().unwrap().parse().unwrap();
    kill(running.pid(), Signal::SIGTERM);
    fs::write(&path, reader.join().unwrap()).unwrap();
    assert!(!running.exit_status().success());

    let report = report(&path);
    assert_eq!((report["left_out"].number("ticks"), report.list("damaged_after").len()), (left_out, 0));
    assert!(report.list("deaths").len() == 1 && report["deaths"][0]["pid"] == victim.pid);
    let mut replay = Terminal::open(pgmemtrace(["replay"]).arg(&path), 160, 40);
    let backends = replay.wait_for("q quit").settled();
    assert!(backends.contains(&survivor.pid.to_string()) && !backends.contains("xxxx"), "{backends}");
    assert_eq!(replay.press("6/SIGKILL\r").settled().matches("which held").count(), 1);
}
