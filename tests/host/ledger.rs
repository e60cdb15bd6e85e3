//! Contexts, malloc's books and the ledger, against PostgreSQL's and glibc's own figures.

use std::{collections::BTreeMap, process::Command};

use crate::support::*;

/// One context of each type that PostgreSQL has, with several blocks and some chunks freed.
fn make_every_context_type(major: u32) -> Vec<String> {
    let (top, name) = ("*(long *) &TopMemoryContext", |name: &str| format!("(long) \"{name}\""));
    let mut types = vec![call("SlabContextCreate", &[top, &name("a slab"), "8192", "1000"])];
    types.push(match major {
        ..15 => call("GenerationContextCreate", &[top, &name("a generation"), "8192"]),
        _ => call("GenerationContextCreate", &[top, &name("a generation"), "0", "8192", "8192"]),
    });
    types.extend(
        (major >= 17).then(|| call("BumpContextCreate", &[top, &name("a bump"), "0", "8192", "8192"])),
    );
    let fill = |(at, create): (usize, &String)| {
        let chunks = (0..20).map(|chunk| {
            format!("set $chunk{chunk} = {}", call("MemoryContextAlloc", &["$context", "1000"]))
        });
        let frees = (0..if at < 2 { 10 } else { 0 })
            .map(|chunk| format!("call {}", call("pfree", &[&format!("$chunk{chunk}")])));
        [format!("set $context = {create}")].into_iter().chain(chunks).chain(frees).collect::<Vec<_>>()
    };
    types.iter().enumerate().flat_map(fill).collect()
}

#[test]
fn contexts_and_the_heap_equal_their_owners_figures_on_every_major() {
    for postgres in Postgres::all() {
        let cluster = Cluster::start_with(&postgres, &[]);
        let mut session = cluster.session();
        session.sql("DO $$ BEGIN FOR i IN 1..300 LOOP EXECUTE format('PREPARE s%s AS SELECT * FROM pg_class', i); END LOOP; END $$");
        session.sql("SET work_mem = '7MB'; SET hash_mem_multiplier = 3.5; SET temp_buffers = '9MB'; SET maintenance_work_mem = '33MB'");
        session.sql(&retain(80));
        gdb(&cluster, session.pid, &make_every_context_type(postgres.major));

        let (top, all) = ("*(long *) &TopMemoryContext", "1000000");
        let arguments = if postgres.major >= 17 { vec![top, all, all, "1"] } else { vec![top, all, "1"] };
        let dump = gdb(
            &cluster,
            session.pid,
            &[call("MemoryContextStatsDetail", &arguments), call("malloc_stats", &["0"])]
                .map(|call| format!("call {call}")),
        );
        let snapshot = cluster.snapshot();
        let backend = snapshot.backend(session.pid);

        let mut truth: BTreeMap<&str, [u64; 3]> = BTreeMap::new();
        for (name, figures) in dump
            .lines()
            .filter(|line| line.contains(" total in "))
            .filter_map(|line| line.trim().split_once(": "))
        {
            let before = |word: &str| {
                figures.split(word).next().unwrap().rsplit(' ').next().unwrap().parse::<u64>().unwrap()
            };
            let sum = truth.entry(name).or_default();
            *sum = [sum[0] + 1, sum[1] + before(" total"), sum[2] + before(" free")];
        }
        let found = backend.list("contexts").iter().map(|total| {
            (total.text("name"), ["count", "total_bytes", "free_bytes"].map(|name| total.number(name)))
        });
        assert!(truth.contains_key("a slab") && truth["CachedPlanSource"][0] >= 300, "{dump}");
        assert_eq!(found.collect::<BTreeMap<_, _>>(), truth, "on {}", postgres.major);

        let ledger = &backend["ledger"];
        let stats = |label: &str| {
            dump.lines()
                .rfind(|line| line.starts_with(label))
                .unwrap()
                .rsplit(' ')
                .next()
                .unwrap()
                .parse::<u64>()
                .unwrap()
        };
        assert_eq!(
            [ledger["malloc"].number("held_bytes"), ledger["malloc"].number("in_use_bytes")],
            [stats("system bytes"), stats("in use bytes")]
        );
        let parts: u64 = ["inherited_bytes", "in_contexts_bytes", "retained_bytes", "other_bytes"]
            .map(|part| ledger.number(part))
            .iter()
            .sum();
        assert_eq!(parts, ledger.number("total_bytes"));
        assert_near("total", parts, session.private(), MB / 2);
        assert!(ledger["malloc"]["pinned_by"].is_string() && ledger.number("retained_bytes") > 70 * MB);

        let before = session.private();
        gdb(&cluster, session.pid, &[format!("call {}", call("malloc_trim", &["0"]))]);
        assert_near("reclaimable", ledger.number("reclaimable_bytes"), before - session.private(), MB);
        // It is as free as it was, and no longer resident.
        assert!(cluster.snapshot().backend(session.pid)["ledger"].number("retained_bytes") < 2 * MB);

        let settings = serde_json::json!({
            "work_mem": 7 * MB, "hash_mem_multiplier": 3.5, "maintenance_work_mem": 33 * MB,
            "autovacuum_work_mem": 33 * MB, "temp_buffers": 9 * MB, "logical_decoding_work_mem": 64 * MB,
        });
        assert_eq!(backend["settings"], settings);
    }
}

#[test]
fn shared_memory_agrees_with_the_server() {
    for postgres in Postgres::all() {
        let cluster =
            Cluster::start_with(&postgres, &["max_prepared_transactions = 50", "wal_buffers = 2MB"]);
        cluster.sql("CREATE EXTENSION pg_buffercache; CREATE TABLE t AS SELECT generate_series(1, 200000)");
        let count = |condition: &str| {
            cluster.sql(&format!("SELECT count(*) FROM pg_buffercache WHERE {condition}")).parse().unwrap()
        };
        count("true");
        let snapshot = cluster.snapshot();
        let shared = &snapshot["cluster"]["shared_memory"];
        let part = |name: &str| {
            shared
                .list("parts")
                .iter()
                .find(|part| part[0] == name)
                .unwrap_or_else(|| panic!("no {name} in {shared}"))[1]
                .as_u64()
                .unwrap()
        };
        assert_near(
            "size",
            shared.number("size"),
            cluster.sql("SELECT sum(allocated_size) FROM pg_shmem_allocations").parse().unwrap(),
            8192,
        );
        assert_near("buffers", part("buffers"), 32 * MB, 8192);
        assert_near("WAL", part("WAL"), 2 * MB, MB / 8);
        assert!(part("locks") > MB && part("SLRUs") > MB / 4 && part("prepared transactions") > 10_000);
        assert_near("unused", shared["buffers"].number("unused"), count("usagecount IS NULL"), 30);
        assert_near("dirty", shared["buffers"].number("dirty"), count("isdirty"), 30);
        assert_near("hot", shared["buffers"]["by_usage"][5].as_u64().unwrap(), count("usagecount = 5"), 30);
    }
}

#[test]
fn five_hundred_backends_add_up_to_their_proportional_size_and_looking_adds_nothing() {
    let cluster = Cluster::start(&["max_connections = 520"]);
    let _idle = cluster.idle_connections(500, "SELECT count(*) FROM pg_tables");
    let pids = Vec::from_iter(children(cluster.pid).into_iter().chain([cluster.pid]));
    let measure = |pid: &u32| {
        let cpu_time = || {
            procfs::process::Process::new(*pid as i32)
                .and_then(|process| process.schedstat())
                .ok()
                .map(|times| times.sum_exec_runtime)
        };
        Some((
            cpu_time()?,
            proc_bytes(*pid, "smaps_rollup", "Pss_Anon"),
            proc_bytes(*pid, "smaps_rollup", "Rss"),
            cpu_time()?,
        ))
    };
    // An idle backend stirs once more, after ten seconds, to flush its statistics.
    pause(12_000);
    let before = Vec::from_iter(pids.iter().map(measure));
    let snapshot = cluster.snapshot();
    assert!(snapshot.list("backends").iter().all(|backend| backend["ledger"].is_object()));
    let truth: u64 = before.iter().flatten().map(|figures| figures.1).sum();
    assert_near("private", snapshot["cluster"].number("private_bytes"), truth, truth / 20);

    // Looking never runs a process, so one that has run may have grown by itself.
    let pairs =
        before.into_iter().zip(pids.iter().map(measure)).filter_map(|(before, after)| before.zip(after));
    let still = Vec::from_iter(pairs.filter(|(before, after)| before.0 == after.3));
    let added: u64 = still.iter().map(|(before, after)| after.1.saturating_sub(before.1)).sum();
    assert!(
        still.len() > 250 && added < MB && still.iter().all(|(before, after)| after.2 <= before.2),
        "{added}: {still:?}"
    );
    println!(
        "private {} against Pss_Anon {truth}; looking added {added}",
        snapshot["cluster"]["private_bytes"]
    );
}

#[test]
fn a_busy_backend_is_read_while_it_changes() {
    let cluster = Cluster::start(&[]);
    let _load =
        cluster.load(1, "SELECT count(*) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace", &[]);
    cluster.wait_until_true("count(*) = 1 FROM pg_stat_activity WHERE query LIKE '%relnamespace'");
    let snapshots = (0..10).map(|_| cluster.snapshot());
    let looks: Vec<Value> = snapshots
        .map(|snapshot| {
            snapshot
                .list("backends")
                .iter()
                .find(|backend| backend["application"] == "pgbench")
                .unwrap()
                .clone()
        })
        .collect();
    assert!(looks.iter().any(|look| look["ledger"].is_object()));
    for look in looks {
        assert!(look["ledger"].is_object() != look["unreadable"].is_string());
        let total: u64 = look.list("contexts").iter().map(|total| total.number("total_bytes")).sum();
        assert!(total == 0 || (MB / 2..8 * MB).contains(&total), "{total}");
    }
}

#[test]
fn memory_that_is_being_freed_is_not_taken_for_a_librarys() {
    let cluster = Cluster::start(&[
        "work_mem = 200MB",
        "enable_mergejoin = off",
        "max_parallel_workers_per_gather = 0",
    ]);
    cluster.sql("CREATE TABLE t AS SELECT n, lpad('', 1000) pad FROM generate_series(1, 40000) n; ANALYZE t");
    // A hash table is in many small blocks, so that much of the time goes on freeing it.
    let _load = cluster.load(2, "SELECT max(a.pad || b.pad) FROM t a JOIN t b USING (n)", &[]);
    let recorder = cluster.record(&["--interval", "20ms"]);
    pause(8000);
    let csv = run(pgmemtrace(["export", "--format", "csv"]).arg(recorder.stop()));
    let rows: Vec<BTreeMap<String, String>> =
        csv::Reader::from_reader(csv.as_bytes()).deserialize().map(Result::unwrap).collect();
    let most = |column: &str| rows.iter().filter_map(|row| row[column].parse::<u64>().ok()).max().unwrap();
    assert!(most("in_contexts_bytes") > 16 * MB);
    assert!(most("other_bytes") < 8 * MB, "{}", most("other_bytes"));
}

#[test]
fn other_allocators_are_named_and_estimated() {
    let cluster = Cluster::create(&Postgres::usual(), &[])
        .wrapped(r#"exec env LD_PRELOAD=libmimalloc.so.2 "$@""#)
        .started();
    let mut session = cluster.session();
    cluster.hold(&mut session, 40);
    let snapshot = cluster.snapshot();
    let ledger = &snapshot.backend(session.pid)["ledger"];
    assert_eq!(
        (snapshot["cluster"].text("allocator"), &ledger["estimated"], &ledger["reclaimable_bytes"]),
        ("mimalloc", &Value::Bool(true), &Value::Null)
    );
    assert_near("in contexts", ledger.number("in_contexts_bytes"), 41 * MB, 4 * MB);
}

#[test]
fn a_leak_is_not_cleared_where_the_allocators_books_cannot_be_read() {
    for (library, name) in [
        ("libmimalloc.so.2", "mimalloc"),
        ("libtcmalloc_minimal.so.4", "an unknown allocator"),
        ("libjemalloc.so.2", "an unknown allocator"),
    ] {
        let cluster = Cluster::create(&Postgres::usual(), &[]);
        let copy = cluster.path(if library.contains(name) { library } else { "libhomemade.so" });
        shell(&format!("cp /usr/lib/*-linux-gnu/{library} {}", copy.display()));
        let cluster = cluster.wrapped(&format!(r#"exec env LD_PRELOAD={} "$@""#, copy.display())).started();
        cluster.c_function("leak", "", "for (int i = 0; i < 1000; i++) memset(malloc(1000), 1, 1000);");
        let (mut session, recorder) = (cluster.session(), cluster.record(&["--interval", "200ms"]));
        let report = recorder.wait_for("the leak", |report| {
            session.sql("SELECT leak()");
            (report.finding("slow-leak").is_some() && report.finding("retained-or-leaked").is_some())
                .then(|| report.clone())
        });
        assert_eq!(report["cluster"]["allocator"], name);
        assert_eq!(report.finding("slow-leak").unwrap()["pids"][0], session.pid);
        let findings = report["findings"].to_string();
        assert!(!findings.contains("no leak") && !findings.contains("freed by PostgreSQL"), "{findings}");
        let ledger = &report["cluster"]["ledger"];
        assert!(
            ledger["retained_bytes"] == 0 && ledger.number("retained_or_other_bytes") > 16 * MB,
            "{ledger}"
        );

        // The remedy's way of telling which it is.
        let trace = trace_calls(session.pid, "malloc", || drop(session.sql("SELECT leak()")));
        assert!(trace["stacks"][0].list("frames").contains(&"leak".into()), "{name}: {trace:#}");
        assert_eq!(trace["stacks"][0]["outstanding_bytes"], 1_000_000, "{name}");
    }
}

#[test]
fn every_arena_of_a_threaded_backend_is_counted() {
    let cluster = Cluster::start(&[]);
    let source = "#include <pthread.h>\n#include <stdlib.h>\n#include <string.h>\n#include <unistd.h>
        static pthread_barrier_t done;
        static void *work(void *none) {
            static char *blocks[2000];
            for (int i = 0; i < 2000; i++) blocks[i] = memset(malloc(10000), 1, 10000);
            for (int i = 0; i < 1999; i++) free(blocks[i]);
            pthread_barrier_wait(&done);
            for (;;) pause();
        }
        __attribute__((constructor)) static void start(void) {
            pthread_t thread;
            pthread_barrier_init(&done, 0, 2);
            pthread_create(&thread, 0, work, 0);
            pthread_barrier_wait(&done);
        }";
    let (file, library) = (cluster.path("threads.c"), cluster.path("threads.so"));
    std::fs::write(&file, source).unwrap();
    run(Command::new("cc").args(["-shared", "-fPIC", "-pthread", "-o"]).args([&library, &file]));
    let session = cluster.session();
    let load = format!("call {}", call("dlopen", &[&format!("(long) \"{}\"", library.display()), "2"]));
    let dump = gdb(&cluster, session.pid, &[load, format!("call {}", call("malloc_stats", &["0"]))]);

    let snapshot = cluster.snapshot();
    let ledger = &snapshot.backend(session.pid)["ledger"];
    let in_use =
        dump.lines().rfind(|line| line.starts_with("in use bytes")).unwrap().rsplit(' ').next().unwrap();
    assert_eq!(
        (ledger["malloc"].number("arenas"), ledger["malloc"].number("in_use_bytes")),
        (2, in_use.parse().unwrap())
    );
    assert_near("retained", ledger.number("retained_bytes"), 20_000_000, MB);
}

#[test]
fn pages_that_the_kernel_is_moving_are_not_taken_for_swap() {
    let cluster = Cluster::start(&[]);
    // To split a huge page, the kernel takes its pages out of the map as it does to move them.
    let split_for_ever = r#"
        enum { HUGE = 2 << 20, MADV_COLD = 20, MADV_COLLAPSE = 25 };
        int madvise(long, long, int);
        long last = 0;
        for (int i = 0; i < 1000; i++) last = (long) memset(palloc(12000), 1, 12000);
        for (long page = last / HUGE * HUGE - HUGE; madvise(page, HUGE, MADV_COLLAPSE) == 0 || errno == EAGAIN;)
            madvise(page, 4096, MADV_COLD);
        elog(ERROR, "no huge page: %m");"#;
    cluster.c_function("split_for_ever", "", split_for_ever);
    let mut session = cluster.session();
    session.send("SELECT split_for_ever()");
    wait_for("the blocks", || (session.private() > 13 * MB).then_some(()));
    for _ in 0..40 {
        let snapshot = json(&mut cluster.tool(&["snapshot", "--no-bpf"]));
        let backend = snapshot.backend(session.pid);
        assert_eq!(backend["unreadable"], Value::Null);
        assert_eq!(backend["state"], "active", "{}", cluster.log());
    }
}
