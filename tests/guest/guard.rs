//! The guard under real limits: generated runaways, and servers that it must leave alone.

use super::{
    cases::{Bound, Case, Culprit, Stage},
    kernel_log::Report,
    *,
};

const RUNAWAYS: [Culprit; 8] = [
    Culprit::Cast,
    Culprit::EqualSorts,
    Culprit::ParallelJoin,
    Culprit::LargeValue,
    Culprit::IdleHoarder,
    Culprit::Array,
    Culprit::Aggregate,
    Culprit::PreparedStatements,
];

/// C that grows until it is refused memory, and never checks for interrupts.
const UNHEEDING: &str =
    "for (char *block; (block = malloc(1 << 20)); usleep(20000)) memset(block, 1, 1 << 20);";

fn has_data_limit(pid: u32) -> bool {
    let limits = fs::read_to_string(format!("/proc/{pid}/limits")).unwrap_or_default();
    limits.lines().any(|line| line.starts_with("Max data size") && line.matches("unlimited").count() < 2)
}

fn check(case: &Case) {
    let mut stage = case.stage(Some(&["--guard"]));
    let mut bystander = stage.cluster.session();
    bystander.sql("BEGIN; CREATE TABLE kept AS SELECT 1");
    stage.start(case);
    stage.wait_for_runaways(case);
    let Stage { recorder, cluster, actors, .. } = &mut stage;
    let report = recorder.take().unwrap().finish();
    let summaries = Vec::from_iter(report.list("events").iter().map(|event| event.text("summary")));
    let context = format!("{case:?}: {summaries:#?}");
    assert!(!has_killed(), "{context}\n{}", kernel_messages());
    assert_eq!(bystander.sql("COMMIT; TABLE kept"), "1", "{context}");

    let done = report.list("interventions");
    println!("{case:?}: {}", Vec::from_iter(done.iter().map(|done| done.text("action"))).join(" "));
    let is_of_runaway = |done: &Value| actors.sessions.iter().any(|session| done["pid"] == session.pid);
    assert!(!done.is_empty() && done.iter().all(is_of_runaway), "{context}");
    let has_warned = report.list("events").iter().any(|event| event["kind"] == "kill_in_sight");
    // One copy of a large value can come from nowhere near the limit.
    let is_sudden = case.culprit == Culprit::LargeValue && done[0]["reason"] == "would_not_fit";
    assert!(has_warned || is_sudden, "{context}");
    assert!(case.culprit != Culprit::Cast || done[0]["memory_refused"] == true, "{context}");
    wait_for("every limit to be lifted", || {
        (!children(cluster.pid).into_iter().any(has_data_limit)).then_some(())
    });
}

fn check_seeds(check: fn(&Case)) {
    let (first, count) = (number_from("PGMEMTRACE_SEED", 0), number_from("PGMEMTRACE_RUNAWAYS", 4));
    let failed = (first..first + count)
        .filter(|seed| std::panic::catch_unwind(|| check(&Case::among(&RUNAWAYS, *seed))).is_err());
    assert_eq!(Vec::from_iter(failed), [0u64; 0]);
}

#[test]
fn generated_runaways_end_in_no_kill() {
    check_seeds(check);
}

#[test]
fn alone_a_cast_that_uses_up_the_swap_ends_in_no_kill() {
    let case = Case::among(&[Culprit::Cast], 200);
    assert_eq!(case.bound, Bound::Swapping);
    check(&case);
}

fn check_without_the_guard(case: &Case) {
    let mut stage = case.stage(None);
    stage.start(case);
    wait_for(&format!("the kill of {case:?}"), || has_killed().then_some(()));
}

#[test]
fn alone_the_same_runaways_end_in_a_kill_without_the_guard() {
    check_seeds(check_without_the_guard);
}

#[test]
fn alone_the_guard_also_keeps_the_host_from_running_out() {
    let culprits = [Culprit::EqualSorts, Culprit::ParallelJoin, Culprit::Cast, Culprit::IdleHoarder];
    for (seed, culprit) in (0..).step_by(2).zip(culprits) {
        check(&Case::filling_the_host(culprit, false, seed));
        check_without_the_guard(&Case::filling_the_host(culprit, false, seed + 1));
    }
}

#[test]
fn a_kill_in_sight_is_logged_before_it_comes() {
    let cluster = Cgroup::new("guard-warned", 200).cluster(&[]);
    let (mut recorder, mut session) = (cluster.record(&[]), cluster.session());
    session.send(
        hold_array(100_000, "NULL")
            .replace("held[i] := line;", "held[i] := line; PERFORM pg_sleep(0.1) WHERE i % 300 = 0;"),
    );
    let line = recorder.running.wait_for_line("A kill is in sight");
    let words = [
        &format!("would cancel the statement of backend {}", session.pid),
        "expanded array",
        "Statement: DO",
    ];
    assert!(words.iter().all(|words| line.contains(words)), "{line}");
    assert!(recorder.running.wait_for_line("The OOM killer took").contains("It was the cause"));
}

#[test]
fn no_limit_on_memory_outlasts_a_guard_that_is_killed() {
    let cluster = Cgroup::new("guard-killed", 200).cluster(&[]);
    cluster.c_function("grow_and_hang", "", &format!("{UNHEEDING} for (;;) sleep(1);"));
    let (mut recorder, mut session) = (cluster.record(&["--guard"]), cluster.session());
    Report::clear();
    session.send("SELECT grow_and_hang()");
    recorder.running.wait_for_line("was refused");
    wait_for("the limit", || has_data_limit(session.pid).then_some(()));
    kill(recorder.running.pid(), Signal::SIGKILL);
    wait_for("its end", || (!has_data_limit(session.pid)).then_some(()));
    assert!(session.private() > 100 * MB && !has_killed());
}

#[test]
fn a_cancel_that_waits_in_the_kernel_does_not_cost_the_session() {
    let cluster = Cgroup::new("guard-blocked", 200).cluster(&[]);
    let body = format!(
        r#"int sigblock(int), sigsetmask(int), mask = sigblock(2); {UNHEEDING} sigsetmask(mask); elog(ERROR, "refused");"#
    );
    cluster.c_function("grow_with_signals_blocked", "", &body);
    let (recorder, mut session) = (cluster.record(&["--guard"]), cluster.session());
    assert!(session.attempt("SELECT grow_with_signals_blocked()").unwrap_err().contains("refused"));
    let done = &recorder.finish()["interventions"][0];
    assert!(done["action"] == "cancel" && done["memory_refused"] == true, "{done:#}");
}

/// PostgreSQL copies a failed statement's text for its log, after it has forgotten the cancel.
#[test]
fn a_huge_statement_is_not_killed_as_its_error_is_logged() {
    let cluster = Cgroup::new("guard-logging", 200).cluster(&[]);
    let body = format!(
        r#"extern volatile int QueryCancelPending; {UNHEEDING} QueryCancelPending = 0; usleep(500000); elog(ERROR, "refused");"#
    );
    cluster.c_function("grow_and_fail", "", &body);
    let (recorder, mut session) = (cluster.record(&["--guard"]), cluster.session());
    Report::clear();
    session.attempt(&format!("SELECT grow_and_fail() /* {} */", "x".repeat(30_000_000))).unwrap_err();
    assert!(!has_killed());
    assert_eq!(session.sql("SELECT 1"), "1");
    assert_eq!(recorder.finish()["interventions"][0]["memory_refused"], true);
}

#[test]
fn nothing_is_stopped_for_another_program() {
    let cgroup = Cgroup::new("guard-crowded", 300);
    let cluster = cgroup.cluster(&[]);
    let (mut recorder, mut session) = (cluster.record(&["--guard"]), cluster.session());
    cluster.hold(&mut session, 40);
    let _program = cgroup.spawn(&hold_outside(300 - cgroup.get("memory.current") / MB - 10));
    assert!(recorder.running.wait_for_line("A kill is in sight").contains("PostgreSQL is not the cause"));
    recorder.wait_for("the guard's line", |report| {
        (report["cluster"].number("headroom_bytes") < 15 * MB).then_some(())
    });
    assert_eq!(recorder.finish()["interventions"], serde_json::json!([]));
}

#[test]
fn a_healthy_cgroup_that_is_full_of_page_cache_draws_no_intervention() {
    let (_disk, cgroup) = (Disk::mount(), Cgroup::new("guard-healthy", 400));
    let cluster = cgroup.cluster(&["max_wal_size = 16MB", "min_wal_size = 8MB"]);
    cluster.sql("CREATE TABLESPACE disk LOCATION '/run/disk/space'");
    run(cluster.client("pgbench").args([
        "-iq",
        "--unlogged-tables",
        "--tablespace=disk",
        "--index-tablespace=disk",
    ]));
    let mut pgbench = cluster.client("pgbench");
    let mut holders = [(); 3].map(|()| cluster.session());
    let each = (340 - 25 - cgroup.unreclaimable() / MB) / 3;
    holders.iter_mut().for_each(|session| cluster.hold(session, each));
    cgroup
        .spawn("exec dd if=/dev/zero of=/run/disk/cached bs=1M count=150 conv=fsync status=none")
        .0
        .wait()
        .unwrap();

    Report::clear();
    let recorder = cluster.record(&["--guard"]);
    let seconds = number_from("PGMEMTRACE_HEALTHY_SECONDS", 10).to_string();
    let summary = run(pgbench.args(["-n", "-c", "8", "-T", &seconds]));
    println!("{}", summary.lines().find(|line| line.contains("actually processed")).unwrap());
    let (report, in_all) = (recorder.finish(), cgroup.get("memory.current"));
    let headroom = report["cluster"].number("headroom_bytes");
    println!("{} MB of headroom, with {} MB in the cgroup", headroom / MB, in_all / MB);
    assert!(headroom < 90 * MB && in_all > 360 * MB && !has_killed());
    assert_eq!(report["interventions"], serde_json::json!([]));
}
