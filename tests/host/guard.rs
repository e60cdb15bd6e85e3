//! The guard, through --guard-limit and the screen. The truth is what the clients and the server's log say.

use std::{fs, io::Write, process::Stdio};

use crate::support::*;

const LIMIT: [&str; 2] = ["--guard-limit", "60MB"];
const SORT: &str = "SET work_mem = '1GB';
    SELECT count(*) FROM (SELECT lpad(g::text, 900, 'hunter2') FROM (SELECT generate_series(1, 900000) g) s ORDER BY 1 OFFSET 0) s";
/// About 100 MB, which the session keeps.
const HOARD: &str = "DO $$ BEGIN FOR i IN 1..4000 LOOP EXECUTE format('PREPARE s%s AS SELECT %L', i, repeat('x', 7000)); END LOOP; END $$";

fn deeds(report: &Value) -> Vec<(u64, &str, &str)> {
    let interventions = report.list("interventions").iter();
    interventions.map(|done| (done.number("pid"), done.text("action"), done.text("reason"))).collect()
}

fn wait_until_freed(recorder: &Recorder, count: usize) {
    recorder.wait_for("what was freed", |report| {
        report.list("interventions").get(count - 1)?["freed_bytes"].as_u64()
    });
}

fn data_limit(pid: u32) -> String {
    shell(&format!("awk '/Max data size/ {{ printf $4 }}' /proc/{pid}/limits"))
}

#[test]
fn a_runaway_costs_one_client_one_error() {
    let contained = Cluster::create(&Postgres::usual(), &[]).wrapped(CONTAINER).started();
    let clusters = Postgres::all().into_iter().map(|postgres| Cluster::start_with(&postgres, &[]));
    for cluster in [contained].into_iter().chain(clusters) {
        let alerts = cluster.path("alerts");
        let command = format!("cat >>{}", alerts.display());
        let mut recorder = cluster.record(&[&LIMIT[..], &["--on-alert", &command, "--listen", "0"]].concat());
        let (mut bystander, mut runaway) = (cluster.session(), cluster.session());
        bystander.sql(&format!("BEGIN; CREATE TABLE kept (); {}", hold_array(30, "NULL")));
        assert!(runaway.attempt(SORT).unwrap_err().contains("canceling statement due to user request"));
        assert_eq!(runaway.sql("SELECT 1"), "1");
        bystander.sql("COMMIT; TABLE kept");

        let line = recorder.running.wait_for_line("The guard cancelled");
        assert!(line.contains("Statement: SELECT count(*)") && !line.contains("hunter2"), "{line}");
        let metrics = get(&format!("http://{}/metrics", recorder.running.address()), None).unwrap();
        assert!(
            metrics.contains(r#"pgmemtrace_interventions_total{cluster="main",action="cancel"} 1"#),
            "{metrics}"
        );
        wait_until_freed(&recorder, 1);
        let report = recorder.finish();
        let [done] = report.list("interventions") else { panic!("{:#}", report["interventions"]) };
        let backend = report.backend(done.number("pid") as u32);
        assert_eq!(backend["container_pid"].as_u64().or(backend["pid"].as_u64()), Some(runaway.pid.into()));
        assert_eq!(
            [done.text("action"), done.text("reason"), done.text("cause")],
            ["cancel", "over_guard_limit", "sort"]
        );
        assert!(done.number("private_bytes") > 60 * MB && done.number("freed_bytes") > 40 * MB, "{done:#}");
        assert_eq!(report.finding("intervention").unwrap()["pids"][0], done["pid"]);

        let alerts = fs::read_to_string(alerts).unwrap();
        let mut sent = alerts.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let sent = sent.find(|alert| alert["event"] == "intervention").unwrap();
        assert_eq!([&sent["pid"], &sent["query"]], [&done["pid"], &done["query"]]);
        assert!(!alerts.contains("hunter2"));
    }
}

#[test]
fn a_parallel_statement_counts_as_one_and_its_leader_is_cancelled() {
    let cluster = Cluster::start(&["work_mem = 1GB", "enable_mergejoin = off"]);
    let (recorder, mut session) = (cluster.record(&LIMIT), cluster.session());
    assert!(session.attempt(PARALLEL_JOIN).unwrap_err().contains("canceling statement"));
    let report = recorder.finish();
    assert_eq!(deeds(&report), [(session.pid.into(), "cancel", "over_guard_limit")]);
    let done = &report["interventions"][0];
    assert!(
        done.number("private_bytes") < 30 * MB && done.number("dynamic_shared_bytes") > 30 * MB,
        "{done:#}"
    );
}

#[test]
fn only_a_session_that_keeps_its_memory_is_terminated() {
    let cluster = Cluster::start(&[]);
    let [mut idle, mut busy, mut catching] = [(); 3].map(|()| cluster.session());
    idle.sql(HOARD);
    busy.sql(HOARD);
    busy.send("SELECT pg_sleep(3600)");
    catching.send(hold_array(
        100,
        "LOOP BEGIN PERFORM pg_sleep(3600); EXCEPTION WHEN query_canceled THEN END; END LOOP",
    ));
    cluster.wait_until_true("count(*) = 2 FROM pg_stat_activity WHERE wait_event = 'PgSleep'");

    let recorder = cluster.record(&LIMIT);
    wait_until_freed(&recorder, 5);
    cluster.wait_until_true("count(*) = 1 FROM pg_stat_activity WHERE backend_type = 'client backend'");
    let report = recorder.finish();
    let of = |session: &Session| {
        let own = deeds(&report).into_iter().filter(|(pid, ..)| *pid == u64::from(session.pid));
        Vec::from_iter(own.map(|(_, action, reason)| (action, reason)))
    };
    assert_eq!(of(&idle), [("terminate", "over_guard_limit")]);
    for session in [&busy, &catching] {
        assert_eq!(of(session), [("cancel", "over_guard_limit"), ("terminate", "kept_after_cancel")]);
    }
    assert!(!cluster.log().contains("terminating any other active server processes"));
}

#[test]
fn a_client_that_tries_again_at_once_keeps_its_session() {
    for options in [&LIMIT[..], &[&LIMIT[..], &["--no-bpf"]].concat()] {
        let cluster = Cluster::start(&[]);
        let (recorder, mut session) = (cluster.record(options), cluster.session());
        let statement = "SELECT pg_sleep(3600) FROM (SELECT array_fill(1, ARRAY[25000000]) OFFSET 0) s (held) WHERE held[1] = 1";
        (0..3).for_each(|_| session.send(statement));
        (0..3).for_each(|_| assert!(session.receive().unwrap_err().contains("canceling statement")));
        assert_eq!(session.sql("SELECT 1"), "1");
        assert_eq!(deeds(&report(&recorder.stop())), [(session.pid.into(), "cancel", "over_guard_limit"); 3]);
    }
}

#[test]
fn exempt_roles_and_applications_are_left_alone() {
    let cluster = Cluster::start(&[]);
    cluster.sql("CREATE ROLE night LOGIN");
    let exemptions = ["--exempt-role", "night", "--exempt-application", "the backup"];
    let recorder = cluster.record(&[&LIMIT[..], &exemptions].concat());
    let mut logged_in = Session::open({
        let mut psql = cluster.psql();
        psql.args(["-U", "night"]);
        psql
    });
    let [mut in_role, mut backup, mut other] = [(); 3].map(|()| cluster.session());
    in_role.sql("SET ROLE night");
    backup.sql("SET application_name = 'the backup'");
    [&mut logged_in, &mut in_role, &mut backup].into_iter().for_each(|session| cluster.hold(session, 100));
    other.attempt(SORT).unwrap_err();
    assert_eq!(deeds(&recorder.finish()), [(other.pid.into(), "cancel", "over_guard_limit")]);
    assert_eq!(cluster.sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"), "3");
}

#[test]
fn a_commit_that_waits_for_a_synchronous_standby_is_never_signalled() {
    for postgres in Postgres::all() {
        let primary = Cluster::start_with(&postgres, &["max_prepared_transactions = 2"]);
        let mut standby = Cluster::create(&postgres, &[]);
        let settings = fs::read_to_string(standby.data.join("postgresql.auto.conf")).unwrap();
        fs::remove_dir_all(&standby.data).unwrap();
        run(primary.client("pg_basebackup").args(["-N", "-c", "fast", "-D"]).arg(&standby.data));
        let upstream = format!("primary_conninfo = 'host={} user=postgres'", primary.home.path().display());
        let settings = [&settings, &upstream, "max_prepared_transactions = 2"].join("\n");
        fs::write(standby.data.join("postgresql.auto.conf"), settings).unwrap();
        shell(&format!("touch {0}/standby.signal; chown -R {NOBODY}:{NOBODY} {0}", standby.data.display()));
        primary.sql("CREATE TABLE written (n int)");
        primary.sql("ALTER SYSTEM SET synchronous_standby_names = '*'");
        primary.sql("SELECT pg_reload_conf()");
        wait_for("the setting", || (primary.sql("SHOW synchronous_standby_names") == "*").then_some(()));
        standby.launch();
        primary.wait_until_true("count(*) = 1 FROM pg_stat_replication WHERE sync_state = 'sync'");
        primary.sql("INSERT INTO written VALUES (0)");
        standby.stop(Signal::SIGINT);

        let endings = ["COMMIT", "PREPARE TRANSACTION 'p'"];
        let _waiting = endings.map(|ending| {
            let mut session = primary.session();
            session.send(format!("{HOARD}; BEGIN; INSERT INTO written VALUES (1); {ending}"));
            session
        });
        let are_waiting = "count(*) = 2 FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
        primary.wait_until_true(are_waiting);
        let mut recorder = primary.record(&LIMIT);
        endings.iter().for_each(|_| drop(recorder.running.wait_for_line("as during a commit")));
        assert_eq!(primary.sql(&format!("SELECT {are_waiting}")), "t");

        standby.launch();
        wait_until_freed(&recorder, 2);
        standby.wait_until_true("count(*) = 2 FROM written");
        assert!(!primary.log().contains("wait for synchronous replication"), "{}", primary.log());
    }
}

#[test]
fn an_autovacuum_is_cancelled_unless_it_prevents_wraparound() {
    let cluster = Cluster::start(&["autovacuum = on", "autovacuum_naptime = 1s"]);
    let mut session = cluster.session();
    let body = hold_array(100, "PERFORM pg_sleep(3600); RETURN $1").replace("DO ", "");
    session.sql(&format!(
        "CREATE FUNCTION greedy(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN $1; END';
         CREATE TABLE old WITH (autovacuum_enabled = off, autovacuum_freeze_max_age = 100000) AS SELECT generate_series(1, 999) n;
         CREATE TABLE usual WITH (autovacuum_enabled = off) AS TABLE old;
         CREATE INDEX ON old (greedy(n)); CREATE INDEX ON usual (greedy(n));
         CREATE OR REPLACE FUNCTION greedy(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS {body};
         SET synchronous_commit = off;
         DO $$ BEGIN FOR i IN 1..100100 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$"
    ));
    let protected = "FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND query LIKE '%wraparound)'";
    cluster.wait_until_true(&format!("count(*) = 1 {protected}"));
    let pid = cluster.sql(&format!("SELECT pid {protected}"));

    let mut recorder = cluster.record(&LIMIT);
    assert!(recorder.running.wait_for_line("wraparound").contains(&pid));
    session.sql("ALTER TABLE usual RESET (autovacuum_enabled)");
    assert!(recorder.running.wait_for_line("The guard cancelled").contains("usual"));
    assert_eq!(cluster.sql(&format!("SELECT pid {protected}")), pid);
}

#[test]
fn a_kind_of_process_that_is_not_listed_is_left_alone() {
    let cluster = Cluster::start(&["wal_level = logical"]);
    let mut session = cluster.session();
    session
        .sql("CREATE DATABASE copy; CREATE TABLE sent (n int); CREATE PUBLICATION everything FOR TABLE sent");
    session.sql("SELECT pg_create_logical_replication_slot('copy', 'pgoutput')");
    let body = hold_array(100, "PERFORM pg_sleep(3600)").replace("DO ", "");
    let subscribe = format!(
        "CREATE TABLE sent (n int); CREATE FUNCTION greedy() RETURNS trigger LANGUAGE plpgsql AS {body};
         CREATE TRIGGER greedy BEFORE INSERT ON sent FOR EACH ROW EXECUTE FUNCTION greedy();
         ALTER TABLE sent ENABLE ALWAYS TRIGGER greedy;
         CREATE SUBSCRIPTION copy CONNECTION 'host={} dbname=postgres user=postgres' PUBLICATION everything
         WITH (create_slot = false, copy_data = false)",
        cluster.home.path().display()
    );
    run(cluster.psql().args(["-d", "copy", "-c", &subscribe]));
    let recorder = cluster.record(&LIMIT);
    session.sql("INSERT INTO sent VALUES (1)");
    let is_applying = "count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    cluster.wait_until_true(is_applying);
    session.attempt(SORT).unwrap_err();
    assert_eq!(deeds(&recorder.finish()), [(session.pid.into(), "cancel", "over_guard_limit")]);
    assert_eq!(cluster.sql(&format!("SELECT {is_applying}")), "t");
}

#[test]
fn a_limit_on_memory_is_lifted_whatever_is_killed() {
    let cluster = Cluster::start(&[]);
    let mut session = cluster.session();
    let (pid, large) = (session.pid, "SELECT length(repeat('x', 20000000))");
    let wait_until_limited = |is_limited: bool| {
        wait_for("the limit", || ((data_limit(pid) != "unlimited") == is_limited).then_some(()))
    };
    for kills_keeper in [false, true] {
        let mut keeper =
            Guard::spawn(pgmemtrace(["keep-rations", &cluster.pid.to_string()]).stdin(Stdio::piped()));
        let request = u128::from(pid) << 64 | u128::from(MB);
        keeper.0.stdin.as_ref().unwrap().write_all(&request.to_ne_bytes()).unwrap();
        wait_until_limited(true);
        assert!(session.attempt(large).unwrap_err().contains("out of memory"));
        // As systemd does to what is left of a service. The keeper's input closes when pgmemtrace dies.
        kill(keeper.0.id(), if kills_keeper { Signal::SIGKILL } else { Signal::SIGTERM });
        drop(keeper.0.stdin.take());
        keeper.0.wait().unwrap();
        let _next_run = kills_keeper.then(|| cluster.record(&LIMIT));
        wait_until_limited(false);
        assert_eq!(session.sql(large), "20000000");
    }
}

#[test]
fn a_key_stops_the_selected_backend_once_that_is_confirmed() {
    let cluster = Cluster::start(&[]);
    let mut session = cluster.session();
    session.sql(HOARD);
    cluster.hold(&mut session, 30);
    let mut screen = Terminal::open(&cluster.tool(&[]), 120, 30);
    let question = format!("Cancel the statement of backend {}?", session.pid);
    screen.wait_for("active").press("x").wait_for(&question).press("n").wait_for("? help");
    assert_eq!(cluster.sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"), "1");
    screen.press("x").wait_for(&question).press("y").wait_for("A key on the screen cancelled");
    assert!(session.receive().unwrap_err().contains("canceling statement"));
    screen
        .wait_for(" idle ")
        .press("x")
        .wait_for("Terminate backend")
        .press("y")
        .wait_for("screen terminated");
    assert!(session.attempt("SELECT 1").is_err());
    screen.press("/checkpointer\r").press("x").wait_for("Terminate backend").press("y");
    screen.wait_for("cannot be signalled safely");
}

#[test]
fn a_new_warning_is_logged_and_a_command_that_hangs_holds_nothing_up() {
    let cluster = Cluster::start(&[]);
    let command = format!("cat >{}; sleep 3600", cluster.path("alert").display());
    let mut recorder = cluster.record(&["--on-alert", &command]);
    let mut session = cluster.session();
    session.sql(HOARD);
    let line = recorder.running.wait_for_line("Warning: ");
    assert!(line.contains(&session.pid.to_string()), "{line}");
    recorder.running.wait_for_line("--on-alert failed: it was killed");
    let alert: Value = serde_json::from_slice(&fs::read(cluster.path("alert")).unwrap()).unwrap();
    assert_eq!((alert.text("event"), alert.number("pid")), ("warning", session.pid.into()));
    assert_eq!(deeds(&recorder.finish()), []);
    assert_eq!(session.sql("SELECT 1"), "1");
}

#[test]
fn an_alert_from_the_last_moment_of_a_recording_is_logged() {
    let cluster = Cluster::start(&[]);
    let confine = "extern int setrlimit(int, void *); long most[2] = { 100 << 20, -1 }; setrlimit(2, most);";
    cluster.c_function("confine", "", confine);
    let (mut recorder, mut session) = (cluster.record(&["--interval", "1min"]), cluster.session());
    session.sql("SELECT confine()");
    assert!(session.attempt("SELECT repeat('x', 200000000)").unwrap_err().contains("out of memory"));
    kill(recorder.running.pid(), Signal::SIGINT);
    assert!(recorder.running.wait_for_line("was refused").contains(&session.pid.to_string()));
}

#[test]
fn a_guard_that_could_not_work_is_refused() {
    let cluster = Cluster::start(&[]);
    for size in ["100", "5MB"] {
        assert!(
            refusal(&mut cluster.tool(&["record", "-o", "-", "--guard-limit", size])).contains("expected")
        );
    }
    let mut command = std::process::Command::new("setpriv");
    command
        .arg("--bounding-set=-kill")
        .arg(binary())
        .args(["record", "--guard", "-o", "-", "-D"])
        .arg(&cluster.data);
    assert!(refusal(&mut command).contains("CAP_KILL"));
}
