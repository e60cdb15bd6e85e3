//! What a report makes of a night with several causes and several outages, as text, JSON and CSV.

use std::{fs, path::PathBuf, sync::LazyLock};

use crate::support::*;

pub const HOSTILE: &str = r#"</td><script>document.title='owned'</script><img src=x onerror=alert(1)>"#;
/// It is beyond the first 400 characters of its statement.
pub const LAST_WORD: &str = "end_of_the_long_statement";

pub struct Night {
    pub recording: PathBuf,
    /// The victims, in order.
    pub victims: Vec<u32>,
    /// The names in the statements that pg_stat_statements has, by joining it with the exported ones.
    joined: String,
    /// What the two sessions of the role etl had at once, by /proc.
    held_by_etl: u64,
}

fn join(name: &str, rows: u32) -> String {
    format!(
        "SELECT count(a.pad || b.pad) AS {name} FROM {name} a JOIN {name} b USING (id) WHERE a.id <= {rows} AND b.id <= {rows}"
    )
}

fn record_the_night() -> Night {
    let mut cluster = Cluster::start(&[
        "shared_preload_libraries = pg_stat_statements",
        "work_mem = 512MB",
        "max_parallel_workers_per_gather = 0",
        "enable_mergejoin = off",
    ]);
    cluster.sql(
        "CREATE EXTENSION pg_stat_statements; CREATE ROLE etl LOGIN SUPERUSER; CREATE ROLE web LOGIN SUPERUSER; CREATE ROLE acme SUPERUSER;
         CREATE TABLE orders AS SELECT g id, repeat('x', 1500) pad FROM generate_series(1, 60000) g;
         CREATE TABLE invoices AS TABLE orders; ANALYZE",
    );
    let connect = |cluster: &Cluster, user: &str, application: &str| {
        let mut psql = cluster.psql();
        psql.env("PGUSER", user).env("PGAPPNAME", application);
        Session::open(psql)
    };
    let recorder = cluster.record(&["--interval", "200ms"]);
    let slowly = |statement: String| statement.replacen("SELECT", "SELECT pg_sleep(0.5),", 1);
    for (table, rows) in [("orders", 60000), ("invoices", 55000), ("orders", 40000), ("orders", 30000)] {
        let mut session = connect(&cluster, "web", "shop");
        session.sql("SET ROLE acme");
        session.sql(&slowly(join(table, rows)));
    }
    let padding = Vec::from_iter((0..40).map(|at| format!("{at} AS column_{at}"))).join(", ");
    connect(&cluster, "web", "<b>=x</b>").sql(&format!(
        r#"SELECT length(repeat(version(), 300000)) AS "{}", 0 AS "{}", {padding}, 0 AS {LAST_WORD}"#,
        &HOSTILE[..45],
        &HOSTILE[45..]
    ));
    for small in 0..20 {
        cluster.sql(&format!(
            "SELECT length(repeat(version(), {0})) AS small_{small}{1}",
            30000 + 3000 * small,
            ", 0".repeat(small)
        ));
    }
    recorder.wait_for("the statements", |report| {
        report["statements"].to_string().contains("small_19").then_some(())
    });
    let exported = cluster.path("statements.csv");
    fs::write(
        &exported,
        run(pgmemtrace(["export", "--format", "csv", "--rows", "statements"]).arg(&recorder.path)),
    )
    .unwrap();
    let columns = fs::read_to_string(&exported).unwrap().lines().next().unwrap().replace(',', r#"" text, ""#);
    cluster.sql(&format!(
        r#"CREATE TABLE exported ("{columns}" text); COPY exported FROM '{}' CSV HEADER"#,
        exported.display()
    ));
    let joined = cluster.sql(
        r"SELECT substring(s.query, 'FROM (\w+) a'), count(*), max(calls) FROM exported e JOIN pg_stat_statements s ON queryid = query_id::bigint
          WHERE s.query LIKE '%USING (id)%' GROUP BY 1 ORDER BY 1",
    );

    let (mut victims, mut held_by_etl) = (Vec::new(), 0);
    for (outage, signal) in [Signal::SIGKILL, Signal::SIGSEGV, Signal::SIGKILL].into_iter().enumerate() {
        let mut sessions = [(); 2].map(|()| connect(&cluster, "etl", "nightly"));
        sessions.iter_mut().for_each(|session| cluster.hold(session, 60));
        held_by_etl = sessions.iter().map(Session::private).sum();
        pause(600);
        kill(sessions[0].pid, signal);
        victims.push(sessions[0].pid);
        recorder.wait_for("the recovery", |report| {
            report["deaths"][outage]["recovered"].is_string().then_some(())
        });
        cluster.wait_until_ready();
    }
    let recording = cache().join("night.jsonl.zst");
    fs::copy(recorder.stop(), &recording).unwrap();
    Night { recording, victims, joined, held_by_etl }
}

pub static NIGHT: LazyLock<Night> = LazyLock::new(record_the_night);

#[test]
fn a_report_opens_with_its_summary_and_then_has_each_outage_in_order() {
    let report = report(&NIGHT.recording);
    let (summary, incidents) = (&report["summary"], report.list("incidents"));
    assert_eq!(
        (summary.number("incidents"), &summary["peak_bytes"]),
        (3, &report["cluster"]["peak"]["ledger"]["total_bytes"])
    );
    let listed = incidents
        .iter()
        .map(|incident| (incident.number("pid") as u32, incident.text("id"), incident["repeat_of"].as_u64()));
    let [first, second, third] = NIGHT.victims[..] else { panic!() };
    assert_eq!(
        Vec::from_iter(listed),
        [(first, "killed", None), (second, "crash", None), (third, "killed", Some(1))]
    );
    assert_eq!(
        (summary["first"].text("id"), report.finding("killed").unwrap().number("repeats")),
        ("killed", 2)
    );

    let text = run(pgmemtrace(["report"]).arg(&NIGHT.recording));
    let words = [
        "3 incidents".to_owned(),
        "Do first".to_owned(),
        format!("backend {first}"),
        format!("backend {second}"),
        "As for 1".to_owned(),
        "\nFindings".to_owned(),
    ];
    assert!(words.iter().map(|words| text.find(words).unwrap()).is_sorted(), "{text}");
    assert!(!text.contains(" 0 B") && text.contains("Not listed"), "{text}");
    assert!(
        text.lines()
            .any(|line| line.trim_start().starts_with(&format!("{first} etl")) && line.contains("ended")),
        "{text}"
    );
    assert!(
        report.backend(first)["ended"].is_string()
            && report.backend(report["cluster"].number("pid") as u32)["ended"].is_null()
    );
}

#[test]
fn each_statement_of_one_cause_has_its_finding_and_its_repeats_are_grouped() {
    let report = report(&NIGHT.recording);
    let joins = report.list("findings").iter().filter(|finding| finding["cause"] == "hash-join");
    let joins = joins.map(|finding| {
        (finding["statements"][0].as_str().unwrap().contains("orders"), finding.number("repeats"))
    });
    assert_eq!(Vec::from_iter(joins), [(true, 3), (false, 1)], "{:#}", report["findings"]);
    let group =
        report.list("statement_groups").iter().find(|group| group.text("query").contains("orders")).unwrap();
    let over_time = group.list("over_time");
    assert_eq!(over_time.iter().map(|step| step.number("runs")).sum::<u64>(), 3);
    assert!(
        over_time.iter().map(|step| step.number("peak_bytes")).rev().is_sorted()
            && over_time[0]["peak_bytes"] == group["peak_bytes"]
    );
}

#[test]
fn totals_have_what_each_owner_held_at_once() {
    let report = report(&NIGHT.recording);
    let totals = &report["totals"];
    let owner = |grouping: &str, name: &str| {
        totals.list(grouping).iter().find(|owner| owner["name"] == name).unwrap()
    };
    for (grouping, name) in [("user", "etl"), ("role", "etl"), ("application", "nightly")] {
        assert_near(name, owner(grouping, name).number("peak_bytes"), NIGHT.held_by_etl, 8 * MB);
        assert_eq!((owner(grouping, name).number("statements"), totals[grouping][0].text("name")), (6, name));
    }
    assert_eq!([owner("user", "web"), owner("role", "acme")].map(|owner| owner.number("statements")), [5, 4]);
    assert!(owner("role", "acme").number("peak_bytes") >= report.statement("orders").number("peak_bytes"));
}

#[test]
fn query_ids_join_with_pg_stat_statements_from_every_format() {
    assert_eq!(NIGHT.joined, "invoices|1|1\norders|3|3");
    let (path, tool) = (NIGHT.recording.display(), binary());
    let report = report(&NIGHT.recording);
    let id = report.statement("invoices").text("query_id");
    assert!(id.parse::<i64>().is_ok() && run(pgmemtrace(["report"]).arg(&NIGHT.recording)).contains(id));
    let sorted = shell(&format!("zstdcat {path} | jq -S . | {} report - --format json", tool.display()));
    assert!(serde_json::from_str::<Value>(&sorted).unwrap() == report);
    assert!(
        refusal(&mut pgmemtrace(["export", VERSION_1, "--format", "folded", "--rows", "statements"]))
            .contains("--format csv")
    );
}

#[test]
fn a_narrow_terminal_gives_a_statement_room() {
    let mut terminal = Terminal::open(pgmemtrace(["report"]).arg(&NIGHT.recording), 80, 1000);
    terminal.exit_status();
    let statement = "SELECT pg_sleep(?), count(a.pad || b.pad) AS invoices FROM invoices";
    assert!(terminal.contents().contains(&format!("  └ {statement}")), "{}", terminal.contents());
    let mut replay = Terminal::open(pgmemtrace(["replay"]).arg(&NIGHT.recording), 80, 24);
    replay.wait_for("q quit").press("2/invoices\r").wait_for(statement);
}

#[test]
fn a_day_that_is_named_is_all_in_the_report() {
    let whole = report(VERSION_1.as_ref());
    let within = |flags: &[&str]| {
        json(pgmemtrace(["report", VERSION_1]).args(flags).env("TZ", "America/New_York"))["at"].clone()
    };
    assert_eq!(within(&["--from", "2027-01-02", "--to", "2027-01-02"]), whole["at"]);
    assert_eq!(within(&["--to", "15:11 UTC"]), within(&["--to", "10:11"]));
    assert_ne!(within(&["--to", "15:11 UTC"]), whole["at"]);
}

#[test]
fn the_peak_of_a_cluster_that_dies_whole_between_two_ticks_has_its_shared_memory() {
    let cluster = Cluster::start(&[]);
    let (mut session, shared) = (cluster.session(), cluster.snapshot()["cluster"].number("shared_bytes"));
    let recorder = cluster.record(&["--interval", "1h"]);
    cluster.hold(&mut session, 60);
    // While the recorder is stopped, it can make no tick between two of the deaths.
    kill(recorder.running.pid(), Signal::SIGSTOP);
    let processes = [vec![cluster.pid], children(cluster.pid)].concat();
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        processes.iter().for_each(|pid| kill(*pid, signal));
    }
    pause(500);
    kill(recorder.running.pid(), Signal::SIGCONT);
    let peak = report(&recorder.stop())["summary"].number("peak_bytes");
    assert_near("the peak", peak, shared + 64 * MB, 3 * MB);
}
