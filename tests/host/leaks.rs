//! Leaks traced to their line, in small C extensions among much larger harmless allocations.

use std::{fs, path::Path, process::Command};

use crate::{calls::outstanding, support::*};

const CALLS: u64 = 20_000;

/// Each function is one line, so that its number is known. `keep` is inlined, and `scratch` has a twin of its call.
const EXTENSION: &str = r#"#include "postgres.h"
#include "fmgr.h"
#include "utils/memutils.h"
PG_MODULE_MAGIC; PG_FUNCTION_INFO_V1(by_palloc); PG_FUNCTION_INFO_V1(by_malloc); void *volatile sink;
static inline __attribute__((always_inline)) void keep(int size) { sink = MemoryContextAlloc(TopMemoryContext, size); }
static __attribute__((noinline)) void scratch(int size) {
    free(memset(sink = malloc(100 * size), 1, size)); free(sink = malloc(size));
    sink = malloc(size);
    free(sink = calloc(size, 1)); sink = NULL; }
Datum by_palloc(PG_FUNCTION_ARGS) { int size = PG_GETARG_INT32(0);
    for (int i = 0; i < 50; i++) pfree(MemoryContextAlloc(TopMemoryContext, 2 * size)); sink = palloc(50 * size);
    keep(size);
    PG_RETURN_INT32(0); }
Datum by_malloc(PG_FUNCTION_ARGS) { scratch(PG_GETARG_INT32(0)); PG_RETURN_INT32(0); }
"#;

/// `finish` is a script that is run on the library, which is `$0`.
fn install(cluster: &Cluster, name: &str, finish: &str) -> Session {
    let library = cluster.compile(name, EXTENSION, &["-shared", "-fPIC", "-O2", "-g", "-Wl,--build-id"]);
    run(Command::new("sh").args(["-ec", finish]).arg(&library));
    for function in ["by_palloc", "by_malloc"] {
        cluster.sql(&format!(
            "CREATE OR REPLACE FUNCTION {function}(int) RETURNS int LANGUAGE c AS '{}'",
            library.display()
        ));
    }
    cluster.session()
}

fn hunt(session: &mut Session, function: &str, size: u64) -> Value {
    let statement = format!("SELECT count({function}({size})) FROM generate_series(1, {})", CALLS / 20);
    trace_calls(session.pid, "leaks", || (0..20).for_each(|_| drop(session.sql(&statement))))
}

/// The first line, if it has the bytes of the leak and all others together have next to nothing.
#[track_caller]
fn leaking_line(trace: &Value, size: u64) -> &str {
    let line = trace["stacks"][0].text("line");
    let of_it = trace.list("stacks").iter().filter(|stack| stack["line"] == line);
    let bytes = of_it.map(|stack| stack.number("outstanding_bytes")).sum();
    assert_near(&format!("{line} in {trace:#}"), bytes, CALLS * size, CALLS * size / 10);
    assert!(outstanding(trace) - bytes < MB, "{trace:#}");
    line
}

pub fn assert_finds_both(cluster: &Cluster) {
    // The library is first loaded while the backend is traced.
    let mut session = install(cluster, "leaky.so", "true");
    let trace = hunt(&mut session, "by_palloc", 1000);
    assert_eq!(leaking_line(&trace, 1000), "keep at leaky.so.c:5");
    let (stack, frames) = (&trace["stacks"][0], trace["stacks"][0].list("frames"));
    let caller = frames.iter().position(|frame| frame == "by_palloc").unwrap();
    assert_eq!((&frames[caller + 1], &stack["places"][caller]), (&"keep".into(), &"leaky.so.c:12".into()));
    assert_eq!(
        (stack.text("context"), trace["contexts"][0].text("name")),
        ("TopMemoryContext", "TopMemoryContext")
    );
    for size in [120, 3000] {
        assert_eq!(leaking_line(&hunt(&mut session, "by_malloc", size), size), "scratch at leaky.so.c:8");
    }
}

#[test]
fn the_leaking_line_comes_first_on_every_major() {
    Postgres::all().iter().for_each(|postgres| assert_finds_both(&Cluster::start_with(postgres, &[])));
}

#[test]
fn the_leaking_line_comes_first_under_other_allocators() {
    for library in ["libjemalloc.so.2", "libtcmalloc_minimal.so.4"] {
        let cluster = Cluster::create(&Postgres::usual(), &[]);
        assert_finds_both(&cluster.wrapped(&format!(r#"LD_PRELOAD={library} exec "$@""#)).started());
    }
}

#[test]
fn lines_come_from_a_debug_file_and_calls_stay_apart_without_one() {
    let cluster = Cluster::start(&[]);
    let line = |name: &str, finish: &str| {
        leaking_line(&hunt(&mut install(&cluster, name, finish), "by_malloc", 500), 500).to_owned()
    };
    let bare = line("bare.so", "strip $0");
    assert!(bare.starts_with("bare.so+0x") && bare.matches("+0x").count() == 2, "{bare}");
    let mini = "objcopy -g --only-keep-debug $0 $0.mini; xz $0.mini; strip $0; objcopy --add-section .gnu_debugdata=$0.mini.xz $0";
    assert_eq!(line("mini.so", mini), format!("scratch+0x{}", bare.rsplit("+0x").next().unwrap()));
    let shared = "cp $0 $0.twin; dwz -m $0.common $0 $0.twin; readelf -S $0 | grep -q altlink";
    assert_eq!(line("dwz.so", shared), "scratch at dwz.so.c:8");
    let damaged = "head -c 3000 /bin/sh >$0.junk; objcopy --update-section .debug_info=$0.junk $0";
    assert!(line("damaged.so", damaged).starts_with("scratch+0x"));

    let packaged = r#"file=/usr/lib/debug/.build-id/$(readelf -n $0 | sed -nE 's|.*Build ID: (..)(.*)|\1/\2.debug|p')
        mkdir -p ${file%/*}; objcopy --only-keep-debug --compress-debug-sections $0 $file; strip $0; echo -n $file >$0.path"#;
    let found = line("packaged.so", packaged);
    fs::remove_file(Path::new(&fs::read_to_string(cluster.path("packaged.so.path")).unwrap())).unwrap();
    assert_eq!(found, "scratch at packaged.so.c:8");
    let doctor = run(&mut cluster.tool(&["doctor"]));
    assert!(doctor.contains(&format!("install postgresql-{}-dbgsym", cluster.postgres.major)), "{doctor}");
}

#[test]
fn a_running_statements_memory_comes_after_the_leak() {
    let cluster = Cluster::start(&["work_mem = 1GB"]);
    let mut session = install(&cluster, "leaky.so", "true");
    let running = Running::start(
        &mut pgmemtrace([
            "trace",
            "--level",
            "leaks",
            "--budget",
            "none",
            "--duration",
            "1h",
            "--backend",
            &session.pid.to_string(),
        ]),
        "tracing",
    );
    session.send("SELECT pg_sleep(600) FROM (SELECT repeat('x', 5000 + by_malloc(100)) t FROM generate_series(1, 9000) g ORDER BY -g, t) s");
    cluster.wait_until_true("count(*) > 0 FROM pg_stat_activity WHERE wait_event = 'PgSleep'");
    let text = running.interrupt();
    println!("{text}");
    let mut rows = text.lines().skip_while(|line| !line.contains("KEPT")).skip(1);
    assert!(rows.next().unwrap().contains("kB scratch at leaky.so.c:8"));
    assert!(rows.any(|row| row.contains(" MB ") && row.contains("until the transaction ends")));
}

#[test]
fn more_blocks_than_the_probes_table_holds_are_followed() {
    let cluster = Cluster::start(&[]);
    let body = "static void *held[200000]; for (int i = 0; i < 200000; i++) { held[i] = malloc(40); if (i % 2) malloc(24); }
        for (int i = 0; i < 200000; i++) free(held[i]);";
    cluster.c_function("many", "", body);
    let mut session = cluster.session();
    let trace = trace_calls(session.pid, "leaks", || drop(session.sql("SELECT many()")));
    // malloc hands out the whole of a free chunk that is a little too large.
    assert_near("the leak", trace["stacks"][0].number("outstanding_bytes"), 100_000 * 24, 500);
    assert_eq!(trace["notes"], serde_json::json!([]));
    assert!(outstanding(&trace) < 100_000 * 24 + 200_000);
}

#[test]
fn a_slow_leak_names_the_code_that_grew() {
    let cluster = Cluster::start(&[]);
    cluster.c_function("drip", "", "memset(malloc(60000), 1, 60000); memset(palloc(1000), 1, 1000);");
    let (recorder, mut session) = (cluster.record(&[]), cluster.session());
    let finding = recorder.wait_for("the leak", |report| {
        session.sql("SELECT count(drip()) FROM generate_series(1, 10)");
        report.finding("slow-leak").cloned()
    });
    let evidence = finding["evidence"].to_string();
    assert!(
        evidence.contains("first touched by drip < ") && evidence.contains("--level leaks"),
        "{evidence}"
    );
}

#[test]
fn a_session_that_has_ended_is_not_said_to_have_kept_nothing() {
    let cluster = Cluster::start(&[]);
    let session = cluster.session();
    let trace = trace(session.pid, &["--level", "leaks", "--duration", "1h"]);
    cluster.sql(&format!("SELECT pg_terminate_backend({})", session.pid));
    assert!(trace.output().contains("the session ended before the trace"));
}
