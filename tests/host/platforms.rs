//! Builds that differ in more than their major. `scripts/test --all` provides them, and runs the tests that
//! go through every major on most of them.

use std::fs;

use crate::{allocators::*, support::*};

#[test]
#[ignore = "scripts/test --all runs it"]
fn each_build_runs_on_the_glibc_that_it_stands_for_and_has_its_books_read() {
    for (build, glibc) in [
        ("glibc-2.28", "2.28"),
        ("debian-13", "2.31"),
        ("glibc-2.34", "2.34"),
        ("glibc-2.39", "2.39"),
        ("debian-17", "2.41"),
        ("debian-18", "2.43"),
    ] {
        let cluster = Cluster::start_with(&Postgres::fetched(build), &[]);
        let maps = fs::read_to_string(format!("/proc/{}/maps", cluster.pid)).unwrap();
        let libc = maps
            .split_whitespace()
            .find(|word| word.contains("/libc.so") || word.contains("/libc-2"))
            .unwrap();
        assert!(
            memchr::memmem::find(&fs::read(libc).unwrap(), format!("version {glibc}").as_bytes()).is_some(),
            "{libc}"
        );
        assert_eq!(cluster.snapshot()["cluster"]["missing"], serde_json::json!([]), "{build}");
    }
}

#[test]
#[ignore = "scripts/test --all runs it"]
fn older_and_newer_allocators_are_read_and_so_are_those_inside_the_binary() {
    for (allocator, inside) in [(JEMALLOC, "postgres-jemalloc"), (TCMALLOC, "postgres-tcmalloc")] {
        let older = cache().join("postgres/debian-13/usr/lib/x86_64-linux-gnu").join(allocator.library);
        assert_books_are_read(preloading(&Postgres::usual(), older.to_str().unwrap(), ""), &allocator);
        for build in ["debian-17", "debian-18"] {
            assert_books_are_read(linking(&Postgres::fetched(build), allocator.library), &allocator);
        }
        let mut cluster = Cluster::create(&Postgres::fetched("fork"), &[]);
        cluster.binary.set_file_name(inside);
        assert_books_are_read(cluster, &allocator);
    }
}

#[test]
#[ignore = "scripts/test --all runs it"]
fn a_fork_has_its_larger_contexts_and_blocks_found() {
    let cluster = Cluster::start_with(&Postgres::fetched("fork"), &["log_temp_files = 0"]);
    assert_eq!(cluster.sql("SHOW block_size"), "16384");
    let (mut session, recorder) = (cluster.session(), cluster.record(&["--interval", "1h"]));
    session.sql("SET temp_buffers = '12MB'");
    let plan = session
        .sql("EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT count(*) FROM generate_series(1, 2000000)");
    let blocks = serde_json::from_str::<Value>(&plan).unwrap()[0]["Plan"].number("Temp Written Blocks");
    cluster.hold(&mut session, 40);
    kill(session.pid, Signal::SIGKILL);
    assert!(session.receive().is_err());

    let report = recorder.finish();
    let spill = report.statement("EXPLAIN");
    assert_eq!(
        (spill.number("temp_bytes"), spill["settings"].number("temp_buffers")),
        (blocks * 16384, 12 * MB)
    );
    // Only BPF can have walked these: there was no tick.
    let death = &report["deaths"][0];
    assert_eq!(
        (death["contexts"][0].text("name"), &death["contexts_from"]),
        ("expanded array", &Value::Null)
    );
    assert_near("the array", death["contexts"][0].number("total_bytes"), 40 * MB, 2 * MB);
}

#[test]
#[ignore = "scripts/test --all runs it"]
fn on_musl_there_are_contexts_peaks_and_stacks_and_a_leak_is_noticed() {
    let cluster = Cluster::start_with(&Postgres::fetched("musl"), &[]);
    cluster.c_function("leak", "", "for (int i = 0; i < 1000; i++) memset(malloc(1000), 1, 1000);");
    let (mut session, recorder) = (cluster.session(), cluster.record(&["--interval", "200ms"]));
    session.sql("SELECT length(string_agg(repeat('x', 100000), '')) FROM generate_series(1, 400)");
    recorder.wait_for("the leak", |report| {
        session.sql("SELECT leak()");
        report.finding("slow-leak").and(report.finding("retained-or-leaked")).map(drop)
    });
    let truth = session
        .sql("BEGIN; SELECT total_bytes FROM pg_backend_memory_contexts WHERE name = 'GUCMemoryContext'");
    let snapshot = cluster.snapshot();
    let contexts = snapshot.backend(session.pid).list("contexts");
    assert_eq!(
        contexts.iter().find(|context| context["name"] == "GUCMemoryContext").unwrap()["total_bytes"]
            .to_string(),
        truth
    );

    let path = recorder.stop();
    let report = report(&path);
    let spike = report.statement("string_agg");
    assert_eq!((report["cluster"].text("allocator"), spike["holder"].text("name")), ("musl", "ExprContext"));
    assert_near("peak", spike.number("peak_bytes"), 80_000_000, 4 * MB);
    let stacks = run(pgmemtrace(["export", "--format", "folded"]).arg(&path));
    let bytes_under = |function: &str| -> u64 {
        let whole =
            stacks.lines().filter(|stack| stack.contains("PostgresMain;") && stack.contains(function));
        whole.map(|stack| stack.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    };
    assert!(bytes_under(";string_agg_transfn") > 30 * MB && bytes_under(";leak") > 8 * MB, "{stacks}");
}

#[test]
#[ignore = "scripts/test --all runs it"]
fn a_leak_is_traced_to_its_line_under_older_and_newer_glibc() {
    for build in ["glibc-2.28", "glibc-2.39", "debian-18"] {
        crate::leaks::assert_finds_both(&Cluster::start_with(&Postgres::fetched(build), &[]));
    }
}
