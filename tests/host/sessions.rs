//! Every backend's figures and identity.

use std::{collections::BTreeMap, fs, process::Command};

use crate::support::*;

/// Each figure's name in JSON, and in /proc/PID/status.
const FIGURES: [(&str, &str); 8] = [
    ("rss_bytes", "VmRSS"),
    ("anon_bytes", "RssAnon"),
    ("file_bytes", "RssFile"),
    ("shmem_bytes", "RssShmem"),
    ("virtual_bytes", "VmSize"),
    ("swap_bytes", "VmSwap"),
    ("hugetlb_bytes", "HugetlbPages"),
    ("page_table_bytes", "VmPTE"),
];

#[test]
fn figures_and_identity_agree_with_proc_and_pg_stat_activity() {
    for postgres in Postgres::all() {
        let query_ids = if postgres.major >= 14 { "compute_query_id = on" } else { "" };
        let settings = ["autovacuum = on", "listen_addresses = ''", "cluster_name = 'a: b'", query_ids];
        let cluster = Cluster::start_with(&postgres, &settings);
        cluster.sql("CREATE ROLE \"älice\" LOGIN SUPERUSER");
        cluster.sql("CREATE TABLE t AS SELECT generate_series(1, 1000) AS n");
        let mut psql = cluster.psql();
        psql.args(["-U", "älice", "-d", "template1"]).env("PGAPPNAME", "billing");
        let (mut idle, mut in_transaction, mut parallel) =
            (Session::open(psql), cluster.session(), cluster.session());
        idle.sql("CREATE TEMP TABLE big AS SELECT generate_series(1, 100000); SELECT 1,\n  2");
        in_transaction.sql("BEGIN; SELECT count(*) FROM t");
        let forced = if postgres.major >= 16 { "debug_parallel_query" } else { "force_parallel_mode" };
        parallel.sql(&format!("SET {forced} = on"));
        parallel.send("SELECT count(*) FROM t WHERE pg_sleep(600 + n) IS NULL");
        cluster.wait_until_true(&format!(
            "count(*) = 2 FROM pg_stat_activity WHERE wait_event IS NOT NULL AND {} IN (pid, leader_pid)",
            parallel.pid
        ));

        let figures = |pid| FIGURES.map(|(_, name)| try_proc_bytes(pid, "status", name).unwrap_or(0));
        let before = BTreeMap::from_iter(children(cluster.pid).into_iter().map(|pid| (pid, figures(pid))));
        let snapshot = cluster.snapshot();
        let query_id = if postgres.major >= 14 { "query_id::text" } else { "NULL" };
        let truth = cluster.sql(&format!(
            "SELECT json_agg(a) FROM (SELECT pid, backend_type AS kind, usename AS user, datname AS database, state, leader_pid,
               application_name AS application, regexp_replace(nullif(query, ''), '\\m\\d+', '?', 'g') AS query, {query_id} AS query_id
             FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND backend_type <> 'autovacuum worker') a"
        ));
        let truth: Vec<serde_json::Map<String, Value>> = serde_json::from_str(&truth).unwrap();
        assert!(truth.iter().any(|row| row["leader_pid"] == parallel.pid));
        for row in truth {
            let pid = row["pid"].as_u64().unwrap() as u32;
            let backend = snapshot.backend(pid);
            for (name, value) in row.iter().filter(|(_, value)| **value != pid) {
                assert_eq!(&backend[name], value, "{name} on {}: {row:?}", postgres.major);
            }
            // A background process may have run in between.
            for (ours, (before, after)) in FIGURES.iter().zip(before[&pid].into_iter().zip(figures(pid))) {
                let found = backend.number(ours.0);
                assert_near(ours.0, found, found.clamp(before.min(after), before.max(after)), MB);
            }
        }
        assert_eq!(snapshot.backend(idle.pid)["client"], "[local]");
        assert_eq!(snapshot.backend(cluster.pid)["kind"], "postmaster");
        assert!(cluster.sql("SHOW server_version").starts_with(snapshot["cluster"].text("version")));
        assert_eq!(snapshot["cluster"]["cluster_name"], "a: b");
        assert_eq!(snapshot["cluster"]["missing"], serde_json::json!([]));
    }
}

#[test]
fn five_hundred_short_connections_are_all_recorded() {
    assert_short_connections_are_recorded("10s");
}

#[test]
fn a_tick_during_a_backends_exit_does_not_lose_its_statement() {
    assert_short_connections_are_recorded("10ms");
}

fn assert_short_connections_are_recorded(interval: &str) {
    let cluster = Cluster::start(&["log_connections = on", "log_line_prefix = '%p '"]);
    fs::write(cluster.path("one.sql"), "SELECT 41 + 1").unwrap();
    let recorder = cluster.record(&["--interval", interval]);
    run(cluster.client("pgbench").args(["-nC", "-t500", "-f"]).arg(cluster.path("one.sql")));
    let report = recorder.finish();

    let log = cluster.log();
    let logins =
        log.lines().filter(|line| line.contains("connection authorized") && line.contains("pgbench"));
    let backends: Vec<&Value> =
        logins.map(|line| report.backend(line.split(' ').next().unwrap().parse().unwrap())).collect();
    assert!(backends.len() >= 500);
    assert!(
        backends
            .iter()
            .all(|backend| backend["user"] == "postgres" && backend.number("peak_private_bytes") > MB)
    );
    // Before 15, the next connection may take a status entry over before the last is seen to exit.
    let with_statement = backends.iter().filter(|backend| backend["query"] == "SELECT ? + ?").count();
    assert!(with_statement >= if cluster.postgres.major >= 15 { 500 } else { 250 }, "{with_statement}");
}

#[test]
fn a_backend_that_lives_between_two_ticks_keeps_its_peak() {
    let cluster = Cluster::start(&[]);
    let recorder = cluster.record(&["--interval", "1h"]);
    let mut session = cluster.session();
    let (pid, before) = (session.pid, session.private());
    session.sql("SELECT length(repeat(version(), 60 * 1024 * 1024 / length(version())))");
    drop(session);
    cluster.wait_until_true(&format!("count(*) = 0 FROM pg_stat_activity WHERE pid = {pid}"));
    let report = recorder.finish();
    assert_near("peak", report.backend(pid).number("peak_private_bytes"), before + 60 * MB, 2 * MB);
    assert!(
        report.backend(pid).number("mapped_bytes").min(report.backend(pid).number("unmapped_bytes"))
            >= 60 * MB
    );
}

#[test]
fn no_secret_or_control_sequence_gets_out_unless_literals_are_asked_for() {
    let cluster = Cluster::start(&[]);
    let recorder = cluster.record(&["--interval", "100ms"]);
    let mut sessions: Vec<Session> = (0..4).map(|_| cluster.session()).collect();
    sessions[0].sql("CREATE ROLE r PASSWORD 'hunter2'");
    sessions[1].sql(&format!(
        "SELECT /* hunter2 */ 1 AS \"\x1b[2J\u{9b}\", $a$hunter2{}$a$",
        "hunter2".repeat(300_000)
    ));
    sessions[2].sql(&hold_array(20, "PERFORM E'\\'hunter2' -- hunter2\n"));
    sessions[3].sql("DO $$ BEGIN FOR i IN 1..500 LOOP EXECUTE format('PREPARE p%s AS SELECT %L', i, 'hunter2'); END LOOP; END $$");

    let snapshot = cluster.snapshot();
    let recording = zstd::decode_all(fs::File::open(recorder.stop()).unwrap()).unwrap();
    assert_eq!(snapshot.backend(sessions[0].pid)["query"], "CREATE ROLE r PASSWORD '?';");
    assert!(
        snapshot.backend(sessions[2].pid).text("query").contains("line text := repeat('?', ?); BEGIN FOR")
    );
    assert!(
        snapshot
            .backend(sessions[3].pid)
            .list("idents")
            .iter()
            .any(|ident| ident.text("ident").contains("AS SELECT '?'"))
    );
    for output in
        [snapshot.to_string(), String::from_utf8(recording).unwrap(), run(&mut cluster.tool(&["snapshot"]))]
    {
        assert!(output.contains("CREATE ROLE") && !output.contains("hunter2"));
        assert!(!output.contains(['\x1b', '\u{9b}']) && !output.contains("\\u001b"));
    }
    let kept = json(&mut cluster.tool(&["snapshot", "--literals"]));
    assert_eq!(kept.backend(sessions[0].pid)["query"], "CREATE ROLE r PASSWORD 'hunter2';");
}

#[test]
fn an_unknown_major_keeps_what_passes_its_checks_and_says_what_does_not() {
    let newest = Postgres::usual_and_newest().pop().unwrap();
    let cluster = Cluster::create(&newest, &[]).on_own_binary("postgres");
    let mut bytes = fs::read(&cluster.binary).unwrap();
    let banner = memchr::memmem::find(&bytes, b"postgres (PostgreSQL) ").unwrap() + 22;
    bytes[banner..banner + 2].copy_from_slice(b"99");
    fs::write(&cluster.binary, bytes).unwrap();
    let cluster = cluster.started();
    let session = cluster.session();

    let snapshot = cluster.snapshot();
    let backend = snapshot.backend(session.pid);
    assert_near("anon", backend.number("anon_bytes"), session.private(), MB);
    assert_eq!(
        (backend.text("kind"), backend.text("query"), &backend["state"]),
        ("client backend", "SELECT pg_backend_pid();", &Value::Null)
    );
    assert!(backend["client"].is_null() && snapshot["cluster"]["shared_memory"]["buffers"].is_null());
    assert!(backend["user"].is_null() || backend["user"] == "postgres");
    assert!(backend.list("contexts").iter().any(|context| context["name"] == "CacheMemoryContext"));
    assert!(snapshot["cluster"]["missing"][0].as_str().unwrap().contains("not a stock PostgreSQL 13 to 19"));
}

#[test]
fn contexts_that_fail_their_checks_are_said_to_be_missing() {
    let cluster = Cluster::create(&Postgres::usual(), &[]).on_own_binary("postgres");
    cluster.misspell_in_binary(|bytes| memchr::memmem::rfind(bytes, b"TopMemoryContext\0"));
    let cluster = cluster.started();
    let session = cluster.session();
    let snapshot = cluster.snapshot();
    let missing = snapshot["cluster"]["missing"].to_string();
    assert!(
        missing.contains("Memory contexts and ledgers are missing") && missing.contains("the root is"),
        "{missing}"
    );
    assert_eq!(
        (snapshot.backend(session.pid).text("state"), &snapshot.backend(session.pid)["ledger"]),
        ("idle", &Value::Null)
    );
}

#[test]
fn without_bpf_it_goes_on_with_proc_and_says_what_is_missing() {
    let cluster = Cluster::start(&[]);
    let mut session = cluster.session();
    session.sql(&retain(50));
    // What a container gets with --cap-add SYS_PTRACE alone.
    let mut restricted = Command::new("setpriv");
    restricted.args(["--bounding-set=-sys_admin,-bpf,-perfmon,-checkpoint_restore,-syslog,-ipc_lock"]);
    let snapshot = json(restricted.arg(binary()).args(["snapshot", "--pid", &cluster.pid.to_string()]));

    let backend = snapshot.backend(session.pid);
    assert!(
        snapshot["cluster"]["missing"][0]
            .as_str()
            .unwrap()
            .contains("missing without BPF: the kernel refused")
    );
    assert_near("private", backend.number("private_bytes"), session.private(), MB);
    assert_near("retained", backend["ledger"].number("retained_bytes"), 50 * MB, 5 * MB);
    assert_eq!(
        (backend.text("state"), backend.text("user"), &backend["mapped_bytes"]),
        ("idle", "postgres", &Value::Null)
    );
}

#[test]
fn a_full_ring_buffer_is_counted_and_tracing_goes_on() {
    let cluster = Cluster::start(&[]);
    let (recorder, gone) = (cluster.record(&["--interval", "100ms"]), cluster.session());
    recorder.wait_for("a backend", |report| {
        report.list("backends").iter().any(|backend| backend["pid"] == gone.pid).then_some(())
    });
    kill(recorder.running.pid(), Signal::SIGSTOP);
    fs::write(cluster.path("one.sql"), "SELECT 1").unwrap();
    run(cluster.client("pgbench").args(["-nC", "-t2000", "-f"]).arg(cluster.path("one.sql")));
    drop(gone);
    let mut later = cluster.session();
    kill(recorder.running.pid(), Signal::SIGCONT);
    recorder.wait_for("the loss", |report| (report.number("lost_events") > 0).then_some(()));
    later.sql(&hold_array(20, "NULL"));
    let path = recorder.stop();
    assert_eq!(report(&path).statement("held")["pid"], later.pid);
    // The one whose exit was lost is not shown as alive for ever.
    assert_eq!(run(pgmemtrace(["replay"]).arg(&path)).matches(" idle ").count(), 1);
}
