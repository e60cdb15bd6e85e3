//! Each of tests/incidents gets the answer that its README gives, and loses it with its cause.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    process::Stdio,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use crate::support::*;

struct Outcome {
    report: Value,
    pid: u32,
    /// Of that backend, at the end of its work.
    backend: Value,
    /// The most private and dynamic shared memory that polling saw above its start.
    peak: u64,
}

fn dynamic_shared(pid: u32) -> u64 {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let ranges = maps.lines().filter(|line| line.contains("/PostgreSQL.")).map(|line| {
        line.split([' ', '-']).take(2).map(|hex| u64::from_str_radix(hex, 16).unwrap()).collect::<Vec<_>>()
    });
    ranges.map(|range| range[1] - range[0]).sum()
}

/// Plays an incident as far as its `@done`, with each of `edits` made to it.
fn play(postgres: &Postgres, name: &str, settings: &[&str], edits: &[(&str, &str)]) -> Outcome {
    let cluster = Cluster::start_with(postgres, settings);
    let mut script = fs::read_to_string(incident(name)).unwrap();
    for (from, to) in edits {
        assert!(script.contains(from));
        script = script.replace(from, to);
    }
    let (setup, work) = script.split_once("\\echo @work :pid\n").unwrap();
    let mut psql = Guard::spawn(cluster.psql().stdin(Stdio::piped()).stdout(Stdio::piped()));
    let (mut input, mut lines) =
        (psql.0.stdin.take().unwrap(), BufReader::new(psql.0.stdout.take().unwrap()).lines());
    let mut run_until_mark = |sql: &str| {
        writeln!(input, "{sql}\\echo @mark :pid").unwrap();
        lines.find_map(|line| line.unwrap().strip_prefix("@mark ")?.parse::<u32>().ok()).unwrap()
    };
    let pid = run_until_mark(setup);
    let recorder = cluster.record(&[]);
    let held = || proc_bytes(pid, "status", "RssAnon") + dynamic_shared(pid);
    let (start, is_done) = (held(), AtomicBool::new(false));
    let peak = thread::scope(|scope| {
        let poll = scope.spawn(|| {
            std::iter::from_fn(|| (!is_done.load(Ordering::Relaxed)).then(|| (pause(2), held()).1)).max()
        });
        run_until_mark(work.split_once("\\echo @done").unwrap().0);
        is_done.store(true, Ordering::Relaxed);
        poll.join().unwrap().unwrap().max(held()).saturating_sub(start)
    });
    let backend = cluster.snapshot().backend(pid).clone();
    recorder.wait_for("a last inspection", |report| {
        let seen = &report.backend(pid)["ledger"];
        let is_like = |part: &str| {
            seen[part].as_u64().is_some_and(|bytes| bytes.abs_diff(backend["ledger"].number(part)) < 8 * MB)
        };
        (is_like("total_bytes") && is_like("retained_bytes")).then_some(())
    });
    Outcome { report: recorder.finish(), pid, backend, peak }
}

struct Answer<'a> {
    finding: &'a str,
    /// Words of the statement at fault, and what held its memory.
    statement: Option<(&'a str, &'a str)>,
    /// What takes the cause away.
    cure: (&'a str, &'a str),
}

fn check_on(majors: Vec<Postgres>, name: &str, settings: &[&str], answer: &Answer, more: impl Fn(&Outcome)) {
    for postgres in majors {
        let outcome = play(&postgres, name, settings, &[]);
        let first = &outcome.report["findings"][0];
        assert_eq!(
            (first.text("id"), first.text("severity")),
            (answer.finding, "warning"),
            "on {}: {:#}",
            postgres.major,
            outcome.report["findings"]
        );
        assert!(first.list("pids").contains(&outcome.pid.into()) || answer.finding == "page-tables");
        if let Some((words, holder)) = answer.statement {
            let statement = outcome.report.statement(words);
            assert_near("peak", statement.number("peak_bytes"), outcome.peak, outcome.peak / 10);
            assert!(statement["holder"].text("name").contains(holder), "{statement:#}");
            assert!(statement["holder"]["kind"] != "context" || statement["contexts"][0]["name"] == holder);
            println!(
                "{name} on {}: peak {} against {}",
                postgres.major, statement["peak_bytes"], outcome.peak
            );
        }
        more(&outcome);
    }
    let cured = play(&Postgres::usual(), name, settings, &[answer.cure]).report;
    assert!(!cured.warnings().contains(&answer.finding), "{:#}", cured["findings"]);
}

fn check(name: &str, answer: &Answer, more: impl Fn(&Outcome)) {
    check_on(Postgres::usual_and_newest(), name, &[], answer, more);
}

fn largest_context(outcome: &Outcome) -> (&str, u64) {
    let largest = &outcome.backend["contexts"][0];
    (largest.text("name"), largest.number("total_bytes") / MB)
}

#[test]
fn prepared_statement_pileup() {
    let cure = ("format('EXECUTE s%s', g)", "format('EXECUTE s%s', g), format('DEALLOCATE s%s', g)");
    check(
        "prepared-statement-pileup",
        &Answer { finding: "prepared-statements", statement: None, cure },
        |outcome| {
            let names: Vec<&str> =
                outcome.backend.list("contexts")[..3].iter().map(|total| total.text("name")).collect();
            assert!(
                names.iter().all(|name| name.starts_with("CachedPlan"))
                    && outcome.backend["contexts"][0].number("count") == 5000
            );
            assert!(outcome.backend["idents"][0].text("ident").starts_with("PREPARE s"));
        },
    );
}

#[test]
fn relcache_many_tables() {
    let cure = ("generate_series(1, 3000)", "generate_series(1, 30)");
    check("relcache-many-tables", &Answer { finding: "catalog-cache", statement: None, cure }, |outcome| {
        assert!(matches!(largest_context(outcome), ("CacheMemoryContext", 100..)));
    });
}

/// conda-forge's builds have no JIT.
#[test]
fn jit_many_partitions() {
    let answer = Answer {
        finding: "jit",
        statement: Some(("FROM readings", "LLVM")),
        cure: ("SET jit_above_cost = 0", "SET jit = off"),
    };
    check_on(vec![Postgres::usual()], "jit-many-partitions", &["jit = on"], &answer, |outcome| {
        let ledger = &outcome.backend["ledger"];
        assert!(
            ledger.number("retained_bytes") > 100 * MB
                && ledger.number("other_bytes") > 20 * MB
                && ledger.number("in_contexts_bytes") < 20 * MB
        );
    });
}

#[test]
fn hash_join_skew() {
    let cure = ("SET enable_mergejoin = off", "SET enable_hashjoin = off");
    check(
        "hash-join-skew",
        &Answer { finding: "hash-table", statement: Some(("JOIN build", "HashBatchContext")), cure },
        |outcome| {
            assert_near(
                "left",
                outcome.report.statement("JOIN build").number("left_bytes"),
                outcome.backend.number("private_bytes"),
                6 * MB,
            );
        },
    );
}

#[test]
fn json_agg_unbounded() {
    let cure = ("pg_column_size(json_agg(r))", "sum(pg_column_size(to_json(r)))");
    check(
        "json-agg-unbounded",
        &Answer { finding: "unbounded-aggregate", statement: Some(("json_agg", "ExprContext")), cure },
        |_| {},
    );
}

#[test]
fn temp_buffers_kept() {
    let answer = Answer {
        finding: "temp-buffers",
        statement: Some(("staging", "LocalBufferContext")),
        cure: ("'256MB'", "'8MB'"),
    };
    check("temp-buffers-kept", &answer, |outcome| {
        assert!(matches!(largest_context(outcome), ("LocalBufferContext", 255..=256)))
    });
}

#[test]
fn glibc_retained_after_plpgsql() {
    let answer = Answer {
        finding: "allocator-retained",
        statement: Some(("DECLARE lines", "expanded array")),
        cure: ("lines[i] :=", "lines[1] :="),
    };
    check("glibc-retained-after-plpgsql", &answer, |outcome| {
        assert_near("retained", outcome.backend["ledger"].number("retained_bytes"), 232 * MB, 6 * MB);
        assert!(outcome.backend["ledger"].number("in_contexts_bytes") < 5 * MB);
    });
}

#[test]
fn parallel_hash_dev_shm() {
    let cure = ("SET work_mem = '256MB'", "SET work_mem = '2MB'");
    let answer = Answer {
        finding: "dynamic-shared-memory",
        statement: Some(("wide a", "dynamic shared memory")),
        cure,
    };
    check("parallel-hash-dev-shm", &answer, |outcome| {
        assert!(outcome.backend.number("peak_private_bytes") < 20 * MB)
    });
}

#[test]
fn work_mem_per_node() {
    let answer = Answer {
        finding: "work-mem-multiplied",
        statement: Some(("FROM metrics", "Caller tuples")),
        cure: ("ORDER BY v ", "ORDER BY v + 0 "),
    };
    check("work-mem-per-node", &answer, |outcome| {
        // The last walk may have been up to a twelfth short of the peak.
        assert_near("sorts", outcome.report.statement("FROM metrics")["contexts"][0].number("count"), 31, 3)
    });
}

#[test]
fn page_tables_no_huge_pages() {
    let answer = Answer { finding: "page-tables", statement: None, cure: ("-c 80", "-c 4") };
    check_on(
        Postgres::usual_and_newest(),
        "page-tables-no-huge-pages",
        &["shared_buffers = 1GB"],
        &answer,
        |outcome| {
            assert_near("page tables", outcome.report["findings"][0].number("bytes"), 160 * MB, 25 * MB);
        },
    );
}
