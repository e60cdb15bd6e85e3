//! Call tracing.

use std::{cell::RefCell, collections::BTreeMap, fs, os::unix::fs::FileExt};

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed, TestRunner},
};

use crate::support::*;

/// Makes a known number of each call.
const WORKLOAD: &str = r#"
    MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "known", ALLOCSET_DEFAULT_SIZES);
    MemoryContext before = MemoryContextSwitchTo(context);
    for (int i = 0; i < PG_GETARG_INT32(0); i++) {
        void *aligned;
        free(realloc(malloc(100), 3000));
        free(calloc(7, 100));
        free(NULL);
        if (posix_memalign(&aligned, 64, 200) == 0) free(aligned);
        if (PG_GETARG_BOOL(1)) malloc(1234);
        pfree(repalloc(palloc(50), 500));
        pfree(palloc0(20));
        MemoryContextReset(context);
    }
    MemoryContextSwitchTo(before);
"#;

fn with_workload(postgres: &Postgres) -> (Cluster, Session) {
    let cluster = Cluster::start_with(postgres, &[]);
    cluster.c_function("known_calls", "int, bool", WORKLOAD);
    let mut session = cluster.session();
    // Within a transaction, no statistics are flushed between statements.
    session.sql("BEGIN; SELECT known_calls(1, false); SELECT known_calls(1, false)");
    (cluster, session)
}

pub fn outstanding(trace: &Value) -> u64 {
    trace.list("stacks").iter().map(|stack| stack.number("outstanding_bytes")).sum()
}

#[test]
fn call_counts_equal_a_known_workloads_on_every_major() {
    for postgres in Postgres::all() {
        let (_cluster, mut session) = with_workload(&postgres);
        for (level, expected) in [
            (
                "malloc",
                &[("malloc", 1), ("calloc", 1), ("realloc", 1), ("posix_memalign", 1), ("free", 3)][..],
            ),
            (
                "palloc",
                &[("palloc", 1), ("palloc0", 1), ("repalloc", 1), ("pfree", 2), ("MemoryContextReset", 1)],
            ),
        ] {
            // The statement around the function makes the same calls both times.
            let [few, many] = [1000, 3000].map(|rounds| {
                trace_calls(session.pid, level, || {
                    drop(session.sql(&format!("SELECT known_calls({rounds}, false)")))
                })
            });
            for (name, each) in expected {
                assert_eq!(
                    many["calls"].number(name) - few["calls"].number(name),
                    2000 * each,
                    "{name} on {}",
                    postgres.major
                );
            }
            assert_eq!(
                many.number("bytes") - few.number("bytes"),
                2000 * if level == "malloc" { 4000 } else { 570 },
                "{level} on {}",
                postgres.major
            );
            assert!(
                many["stacks"][0].list("frames").contains(&"known_calls".into())
                    && many["stacks"][0].list("frames").contains(&"PostgresMain".into())
            );
            if level == "malloc" {
                assert_eq!(outstanding(&many), 0);
            } else {
                assert_eq!(
                    many["contexts"][0],
                    serde_json::json!({ "name": "known", "calls": 9000, "bytes": 3000 * 570 })
                );
            }
        }
        let leaky = trace_calls(session.pid, "malloc", || drop(session.sql("SELECT known_calls(500, true)")));
        assert_eq!(
            (outstanding(&leaky), leaky["stacks"][0].number("outstanding_bytes")),
            (500 * 1234, 500 * 1234)
        );
        assert_eq!(leaky["stacks"][0].list("frames").last().unwrap(), "malloc");
    }
}

#[test]
fn every_one_of_many_leaked_blocks_is_outstanding() {
    let cluster = Cluster::start(&[]);
    cluster.c_function("leak", "", "free(malloc(4000)); malloc(500);");
    let mut session = cluster.session();
    session.sql("BEGIN; SELECT count(leak()) FROM generate_series(1, 2)");
    for calls in [10_000, 100_000] {
        let leak = format!("SELECT count(leak()) FROM generate_series(1, {calls})");
        assert_eq!(
            outstanding(&trace_calls(session.pid, "malloc", || drop(session.sql(&leak)))),
            500 * calls
        );
    }
}

/// Takes steps of three numbers: a call, a slot and a size. What the slots held before is forgotten.
const REPLAY: &str = r#"
    static void *slots[4096];
    ArrayType *array = PG_GETARG_ARRAYTYPE_P(0);
    int *step = (int *) ARR_DATA_PTR(array), *end = step + ARR_DIMS(array)[0];
    memset(slots, 0, sizeof(slots));
    for (; step < end; step += 3) {
        void **slot = &slots[step[1]];
        switch (step[0]) {
        case 0: *slot = malloc(step[2]); break;
        case 1: *slot = calloc(step[2], 1); break;
        case 2: posix_memalign(slot, 64, step[2]); break;
        case 3: *slot = realloc(*slot, step[2]); break;
        case 4: if (malloc(1UL << 60) || realloc(*slot, 1UL << 60)) abort(); break;
        default: free(*slot); *slot = NULL;
        }
    }
"#;

/// What `REPLAY` leaves allocated.
fn outstanding_by_model(steps: &[(u32, u32, u64)], round: fn(u64) -> u64) -> u64 {
    let (mut slots, mut leaked) = (BTreeMap::new(), 0);
    for (call, slot, size) in steps {
        match call {
            0..=2 => leaked += slots.insert(slot, round(*size)).unwrap_or(0),
            3 => drop(slots.insert(slot, round(*size))),
            4 => {}
            _ => drop(slots.remove(slot)),
        }
    }
    leaked + slots.values().sum::<u64>()
}

#[test]
fn what_is_outstanding_equals_a_models_after_any_calls() {
    let cluster = Cluster::start(&[]);
    cluster.c_function("replay", "int[]", REPLAY);
    let session = RefCell::new(cluster.session());
    let sizes = prop_oneof![1 => Just(0), 20 => 1..600u64, 5 => 600..9000u64, 1 => 130_000..300_000u64];
    let steps = prop::sample::select(vec![2, 40, 4096u32])
        .prop_flat_map(move |slots| prop::collection::vec((0..8u32, 0..slots, sizes.clone()), 1..8000));
    let config = Config {
        cases: 12,
        rng_seed: RngSeed::Fixed(11),
        failure_persistence: None,
        max_shrink_iters: 20,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&steps, |steps| {
        let numbers = Vec::from_iter(steps.iter().map(|(call, slot, size)| format!("{call},{slot},{size}")));
        let mut session = session.borrow_mut();
        let replay = format!("SELECT replay('{{{}}}')", numbers.join(","));
        let called_by_it = |stack: &&Value| {
            stack.list("frames").iter().rev().nth(1).is_some_and(|caller| caller == "replay")
        };
        let [exact, hunted] = ["malloc", "leaks"].map(|level| {
            let trace = trace_calls(session.pid, level, || drop(session.sql(&replay)));
            trace
                .list("stacks")
                .iter()
                .filter(called_by_it)
                .map(|stack| stack.number("outstanding_bytes"))
                .sum::<u64>()
        });
        prop_assert_eq!(exact, outstanding_by_model(&steps, |size| size));
        // A hunt has a block from malloc as glibc rounds it up: to 16 bytes, or if it is mapped, to a page.
        let rounded = outstanding_by_model(&steps, |size| size + if size < 130_000 { 40 } else { 4096 + 16 });
        prop_assert!((exact..=rounded).contains(&hunted), "{hunted} is not from {exact} to {rounded}");
        Ok(())
    });
    assert!(outcome.is_ok(), "{:.300}", outcome.unwrap_err().to_string());
}

#[test]
fn the_screen_does_not_probe_the_postmaster() {
    let cluster = Cluster::start(&[]);
    let mut live = Terminal::open(&cluster.tool(&["--interval", "100ms"]), 160, 24);
    live.wait_for("q quit").press("/postmaster\r");
    for (key, file) in [("a", "libc.so.6"), ("A", "/postgres")] {
        live.settled();
        live.press(key).wait_for("is the postmaster");
        let session = cluster.session();
        assert!(!has_breakpoints(cluster.pid, file) && !has_breakpoints(session.pid, file));
    }
}

/// Whether the process's code differs anywhere from the file's, as it does under a breakpoint.
fn has_breakpoints(pid: u32, file_name: &str) -> bool {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let fields: Vec<&str> = maps
        .lines()
        .find(|line| line.contains("r-xp") && line.ends_with(file_name))
        .unwrap()
        .split_whitespace()
        .collect();
    let hex = |digits| u64::from_str_radix(digits, 16).unwrap();
    let (start, end) = fields[0].split_once('-').map(|(start, end)| (hex(start), hex(end))).unwrap();
    let (mut loaded, mut stored) = (vec![0; (end - start) as usize], vec![0; (end - start) as usize]);
    fs::File::open(format!("/proc/{pid}/mem")).unwrap().read_exact_at(&mut loaded, start).unwrap();
    fs::File::open(fields[5]).unwrap().read_exact_at(&mut stored, hex(fields[2])).unwrap();
    loaded != stored
}

#[test]
fn no_other_process_gets_a_breakpoint_and_errors_unwind_safely() {
    let cluster = Cluster::start(&[]);
    let (mut traced, older) = (cluster.session(), cluster.session());
    for (level, file) in [("malloc", "libc.so.6"), ("leaks", "libc.so.6"), ("palloc", "/postgres")] {
        trace_calls(traced.pid, level, || {
            let newer = cluster.session();
            assert!(has_breakpoints(traced.pid, file));
            assert!(![older.pid, newer.pid, cluster.pid].iter().any(|pid| has_breakpoints(*pid, file)));
            for _ in 0..20 {
                assert!(
                    traced.attempt("SELECT n::text, 1 / (n - 50) FROM generate_series(1, 99) n").is_err()
                );
            }
            assert_eq!(traced.sql("SELECT 2"), "2");
        });
        assert!(!has_breakpoints(traced.pid, file));
    }
    assert!(
        refusal(&mut pgmemtrace(["trace", "--backend", &cluster.pid.to_string()]))
            .contains("is the postmaster")
    );
}

#[test]
fn a_backend_under_pgbench_survives_a_hundred_traces_and_their_tracers_deaths() {
    let cluster = Cluster::start(&[]);
    let mut load = cluster.load(1, "SELECT count(md5(relname)) FROM pg_class", &["-R", "200"]);
    let find = || {
        cluster.sql("SELECT pid FROM pg_stat_activity WHERE query LIKE '%FROM pg_class'").parse::<u32>().ok()
    };
    let pid = wait_for("pgbench", find);
    for round in 0..100 {
        let running = trace(
            pid,
            &["--level", ["malloc", "palloc", "leaks", "palloc"][round % 4], "--duration", "30ms"],
        );
        if round % 3 == 0 {
            pause(10);
            kill(running.pid(), Signal::SIGKILL);
        } else {
            assert!(running.output().contains("its duration was up"));
        }
    }
    assert_eq!((find(), load.0.try_wait().unwrap()), (Some(pid), None));
    assert!(
        !cluster.log().contains("ERROR")
            && !has_breakpoints(pid, "libc.so.6")
            && !has_breakpoints(pid, "/postgres")
    );
}

#[test]
fn a_trace_ends_when_its_budget_is_spent() {
    let cluster = Cluster::start(&[]);
    let mut session = cluster.session();
    session.send("SELECT count(md5(n::text)) FROM (SELECT generate_series(1, 10000000000) n) s");
    let trace: Value = serde_json::from_str(
        &trace(session.pid, &["--level", "palloc", "--duration", "1h", "--budget", "1%"]).output(),
    )
    .unwrap();
    assert_eq!(trace["ended"], "its budget was spent");
}

#[test]
fn a_whole_cluster_trace_takes_in_new_backends_and_is_recorded() {
    let cluster = Cluster::start(&[]);
    let (mut first, recorder) =
        (cluster.session(), cluster.record(&["--trace", "malloc", "--interval", "100ms"]));
    let mut later = cluster.session();
    recorder.wait_for("the new backend", |report| {
        report["trace"].list("pids").contains(&later.pid.into()).then_some(())
    });
    first.sql(&hold_array(12, "NULL"));
    later.sql(&hold_array(12, "NULL"));
    let path = recorder.stop();
    let trace = &report(&path)["trace"];
    assert_eq!(trace["contexts"][0]["name"], "expanded array");
    assert_near("blocks", trace["contexts"][0].number("calls"), 2 * 1040, 30);
    assert!(
        run(pgmemtrace(["export", "--format", "folded", "--weight", "allocated"]).arg(&path))
            .contains("array_set_element")
    );
}
