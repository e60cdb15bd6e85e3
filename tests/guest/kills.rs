//! Real OOM kills, and who gets the blame.

use super::*;

/// Grows until it is killed. Returns its pid.
fn run_away(cluster: &Cluster) -> u32 {
    only_in_a_guest();
    let mut session = cluster.session();
    session.attempt(&hold_array(100_000, "NULL")).unwrap_err();
    session.pid
}

#[track_caller]
fn assert_caught(death: &Value, pid: u32, at_least: u64) {
    assert_eq!((death.number("pid"), death.text("cause")), (pid.into(), "oom_kill"), "{death:#}");
    assert!(
        death.text("query").contains("held[i] := line") && death.number("private_bytes") > at_least,
        "{death:#}"
    );
    assert_eq!(death["contexts"][0]["name"], "expanded array");
    assert_near(
        "contexts",
        death["contexts"][0].number("total_bytes"),
        death.number("private_bytes"),
        death.number("private_bytes") / 5,
    );
}

#[test]
fn every_cgroup_kill_is_captured() {
    let kills = number_from("PGMEMTRACE_KILLS", 2) as usize;
    let mut cluster = Cgroup::new("kills", 120).cluster(&[]);
    let recorder = cluster.record(&[]);
    let victims = Vec::from_iter((1..=kills).map(|kill| {
        let victim = run_away(&cluster);
        recorder.wait_for_events("recovered", kill);
        cluster.wait_until_ready();
        victim
    }));
    let path = recorder.path.clone();
    let report = recorder.finish();
    assert_eq!(report.list("deaths").len(), kills);
    for (death, victim) in report.list("deaths").iter().zip(victims) {
        assert_caught(death, victim, 60 * MB);
        assert_eq!((death.text("limit_cgroup"), &death["sender"]["name"]), ("/kills", &"postgres".into()));
    }
    let last = &report["deaths"][kills - 1];
    assert!(
        last["blame"]["pid"] == last["pid"]
            && last["fastest_grower_pid"] == last["pid"]
            && last["recovered"].is_string(),
        "{last:#}"
    );
    assert_eq!(
        (report["findings"][0].text("id"), report["cluster"].number("limit_bytes")),
        ("oom-kill", 120 * MB)
    );
    assert!(run(pgmemtrace(["report"]).arg(path)).contains("cgroup /kills, of 120 MB"));
    println!(
        "{kills} of {kills} kills captured, {} with a whole walk at the instant",
        report.list("deaths").iter().filter(|death| death["contexts_from"].is_null()).count()
    );
}

#[test]
fn a_host_wide_kill_is_saved_by_the_live_screen() {
    let cluster = Cluster::start(&[]);
    let _code = pin_code(cluster.pid);
    let mut live = Terminal::open(&cluster.tool(&[]), 200, 50);
    let tracer = live.wait_for("q quit").child.0.id();
    assert!(
        fs::read_to_string(format!("/proc/{tracer}/oom_score_adj")).unwrap() == "-999\n"
            && proc_bytes(tracer, "status", "VmLck") > 0
    );
    let victim = std::thread::scope(|scope| {
        let victim = scope.spawn(|| run_away(&cluster));
        live.wait_for("Saved /tmp/");
        victim.join().unwrap()
    });
    live.press("6/OOM\r\r").wait_for("It was the cause").wait_for("the host's memory").press("q");
    assert!(live.exit_status().success());

    let saved = shell(&format!("ls {}/pgmemtrace-oom-*", cluster.home.path().display()));
    let death = &report(saved.trim().as_ref())["deaths"][0];
    assert_caught(death, victim, 400 * MB);
    assert!(death["limit_cgroup"].is_null());
}

#[test]
fn an_innocent_victim_is_cleared_and_the_culprit_named() {
    let cluster = Cgroup::new("innocent", 150).cluster(&[]);
    let (recorder, innocent) = (cluster.record(&[]), cluster.session());
    prefer_as_victim(innocent.pid);
    let mut culprit = cluster.session();
    culprit.attempt(&hold_array(100_000, "NULL")).unwrap_err();
    recorder.wait_for_events("death", 1);
    let report = recorder.finish();
    let death = &report["deaths"][0];
    assert_eq!(
        (death.number("pid"), death.text("cause"), death["blame"].number("pid")),
        (innocent.pid.into(), "oom_kill", culprit.pid.into())
    );
    assert!(
        report["findings"][0]
            .text("summary")
            .contains(&format!("not the cause: backend {} held", culprit.pid))
    );
    assert!(report["findings"][0].text("summary").contains("in expanded array"));
}

#[test]
fn another_program_gets_the_blame_that_it_deserves() {
    let cgroup = Cgroup::new("outsider", 150);
    let cluster = cgroup.cluster(&[]);
    let (recorder, innocent) = (cluster.record(&[]), cluster.session());
    prefer_as_victim(innocent.pid);
    let hog = cgroup.spawn("exec dd if=/dev/zero of=/dev/null bs=200M count=1 status=none");
    recorder.wait_for_events("death", 1);
    let death = &recorder.finish()["deaths"][0];
    assert_eq!(
        (death.number("pid"), death["blame"].text("kind"), &death["blame"]["pid"]),
        (innocent.pid.into(), "other_program", &hog.0.id().into())
    );
}

#[test]
fn many_small_backends_share_the_blame() {
    let cluster = Cgroup::new("many", 150).cluster(&[]);
    let (recorder, mut sessions) =
        (cluster.record(&["--interval", "300ms"]), Vec::from_iter((0..14).map(|_| cluster.session())));
    assert!(sessions.iter_mut().any(|session| session.attempt(&retain(10)).is_err()));
    recorder.wait_for_events("death", 1);
    assert_eq!(recorder.finish()["deaths"][0]["blame"]["kind"], "many_backends");
}

#[test]
fn a_crash_loop_that_takes_the_whole_cgroup_is_caught_from_while_it_is_down() {
    let cgroup = Cgroup::new("group", 120);
    cgroup.set("memory.oom.group", 1);
    let mut cluster = cgroup.cluster(&[]);
    let earlier = run_away(&cluster);
    cluster.stop(Signal::SIGKILL);

    let recorder = cluster.record(&[]);
    assert!(recorder.running.first_line.contains("waiting"));
    cluster.launch();
    let victim = run_away(&cluster);
    recorder.wait_for_events("postmaster_exited", 1);
    cluster.stop(Signal::SIGKILL);
    recorder.wait_for_events("death", 1);
    cluster.launch();
    recorder.wait_for_events("attached", 2);
    let report = recorder.finish();
    let [death] = report.list("deaths") else { panic!("{:#}", report["deaths"]) };
    assert_caught(death, victim, 60 * MB);
    assert!(death["blame"]["pid"] == victim && death.number("also_killed") >= 5, "{death:#}");
    let mut listed = report.list("events").iter().filter(|event| event["kind"] == "earlier_oom_kill");
    let ours = listed.rfind(|_| true).unwrap();
    assert!(ours.text("summary").contains(&format!("postgres {earlier},")), "{:#}", report["events"]);
}

#[test]
fn without_bpf_the_kernels_log_gives_the_blame() {
    let cgroup = Cgroup::new("polled", 150);
    let cluster = cgroup.cluster(&[]);
    let (mut session, recorder) = (cluster.session(), cluster.record(&["--no-bpf"]));
    prefer_as_victim(session.pid);
    cluster.hold(&mut session, 20);
    recorder.wait_for("the holder", |report| {
        (report.backend(session.pid).number("private_bytes") > 20 * MB).then_some(())
    });
    let _programs = Vec::from_iter((0..20).map(|_| cgroup.spawn(&hold_outside(8))));
    recorder.wait_for_events("death", 1);
    let blame = &report(&recorder.stop())["deaths"][0]["blame"];
    assert!(
        blame["kind"] == "other_program" && blame.text("summary").contains("processes called dd"),
        "{blame:#}"
    );
}

#[test]
fn without_bpf_a_parallel_join_is_not_taken_for_another_program() {
    let cluster = Cgroup::new("polled-join", 150).cluster(&["work_mem = 1GB", "enable_mergejoin = off"]);
    let recorder = cluster.record(&["--no-bpf"]);
    cluster.session().attempt(PARALLEL_JOIN).unwrap_err();
    recorder.wait_for_events("death", 1);
    let blame = &report(&recorder.stop())["deaths"][0]["blame"];
    assert!(blame.text("summary").contains("a parallel statement's dynamic shared memory"), "{blame:#}");
    drop(cluster);
    remove_leftover_segments();
}

fn as_oom_daemon(cluster: &Cluster, script: &str) {
    let daemon = cluster.path("systemd-oomd");
    fs::copy("/bin/bash", &daemon).unwrap();
    run(Command::new(daemon).args(["-c", script]));
}

#[test]
fn a_kill_soon_after_another_shares_its_census_or_has_its_own() {
    for seconds in [0.05, 0.5, 0.85] {
        let cluster = Cluster::start(&[]);
        let (session, recorder) = (cluster.session(), cluster.record(&[]));
        as_oom_daemon(
            &cluster,
            &format!("kill -9 {}; sleep {seconds}; kill -9 {}", session.pid, cluster.pid),
        );
        recorder.wait_for("both kills", |report| {
            let kills =
                report.list("deaths").iter().map(|death| 1 + death["also_killed"].as_u64().unwrap_or(0));
            (kills.sum::<u64>() == 2).then_some(())
        });
        let lines = shell(&format!("zstdcat -f {}", recorder.stop().display()));
        assert!(lines.contains(r#""census":"#) && !lines.contains(r#""is_from_log":true"#), "{seconds} s");
    }
}

#[test]
fn a_kill_by_an_oom_daemon_has_a_post_mortem() {
    let cgroup = Cgroup::new("daemon", 300);
    let cluster = cgroup.cluster(&[]);
    let (mut session, recorder) = (cluster.session(), cluster.record(&[]));
    cluster.hold(&mut session, 80);
    // As systemd-oomd does: every process of the cgroup, the oldest first.
    as_oom_daemon(&cluster, &format!("kill -9 $(<{}/cgroup.procs) || true", cgroup.0.display()));
    recorder.wait_for_events("death", 1);
    let report = recorder.finish();
    let [death] = report.list("deaths") else { panic!("{:#}", report["deaths"]) };
    assert_eq!((death.text("cause"), death["sender"].text("name")), ("oom_kill", "systemd-oomd"));
    assert!(
        death["blame"]["pid"] == session.pid && death["blame"]["cause"] == "function-variables",
        "{death:#}"
    );
}

#[test]
fn an_allocation_that_fails_with_overcommit_off_is_no_death() {
    let cluster = Cluster::start(&[]);
    let (recorder, mut session) = (cluster.record(&[]), cluster.session());
    let committed = procfs::Current::current().map(|meminfo: procfs::Meminfo| meminfo.committed_as).unwrap();
    let error = {
        let (_ratio, _limit) = (
            Sysctl::set("overcommit_ratio", 50),
            Sysctl::set("overcommit_kbytes", (committed + 150 * MB) / 1024),
        );
        let _strict = Sysctl::set("overcommit_memory", 2);
        session.attempt(&hold_array(100_000, "NULL")).unwrap_err()
    };
    let report = recorder.finish();
    assert!(error.contains("out of memory") && report.list("deaths").is_empty());
    let backend =
        &report.list("events").iter().find(|event| event["kind"] == "failed_allocation").unwrap()["backend"];
    assert!(
        backend["pid"] == session.pid
            && backend["contexts"][0]["name"] == "expanded array"
            && backend["contexts"][0].number("total_bytes") > 50 * MB
    );
    assert!(report.warnings().contains(&"failed-allocation"));
}
