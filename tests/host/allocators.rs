//! jemalloc and tcmalloc, against their own counters and what they give back when asked.

use crate::support::*;

/// What a test needs to know of an allocator. The C prints or does something inside an idle backend.
pub struct Allocator {
    name: &'static str,
    pub library: &'static str,
    declarations: &'static str,
    print_held_and_in_use: &'static str,
    release_free_pages: &'static str,
}

pub const JEMALLOC: Allocator = Allocator {
    name: "jemalloc",
    library: "libjemalloc.so.2",
    declarations: "int mallctl(const char *, void *, size_t *, void *, size_t);",
    // Its count of allocated bytes leaves out the page that pads each large allocation.
    print_held_and_in_use: r#"
        #define STAT(name) ({ size_t value = 0, size = 8; mallctl(name, &value, &size, NULL, 0L); value; })
        #define ALL(name) STAT("stats.arenas.4096." name)
        long epoch = 1; mallctl("epoch", NULL, NULL, &epoch, 8L);
        print(STAT("arenas.page") * (ALL("pactive") + ALL("pdirty") + ALL("pmuzzy")),
              STAT("stats.allocated") + STAT("arenas.page") * (ALL("large.nmalloc") - ALL("large.ndalloc")));"#,
    release_free_pages: r#"mallctl("arena.4096.purge", NULL, NULL, NULL, 0L);"#,
};

pub const TCMALLOC: Allocator = Allocator {
    name: "tcmalloc",
    library: "libtcmalloc_minimal.so.4",
    declarations: "int MallocExtension_GetNumericProperty(const char *, size_t *);
                   void MallocExtension_ReleaseFreeMemory();",
    print_held_and_in_use: r#"
        #define STAT(name) ({ size_t value; MallocExtension_GetNumericProperty(name, &value); value; })
        print(STAT("generic.heap_size") - STAT("tcmalloc.pageheap_unmapped_bytes"),
              STAT("generic.current_allocated_bytes"));"#,
    release_free_pages: "MallocExtension_ReleaseFreeMemory();",
};

pub fn preloading(postgres: &Postgres, library: &str, environment: &str) -> Cluster {
    Cluster::create(postgres, &[]).wrapped(&format!(r#"exec env {environment} LD_PRELOAD={library} "$@""#))
}

/// `setpriv` has to start without the library, which may need a newer glibc than this machine's.
pub fn linking(postgres: &Postgres, library: &str) -> Cluster {
    let cluster = Cluster::create(postgres, &[]).on_own_binary("postgres");
    shell(&format!("patchelf --add-needed {library} {}", cluster.binary.display()));
    cluster
}

pub fn assert_books_are_read(cluster: Cluster, allocator: &Allocator) {
    let cluster = cluster.started();
    let print = "#define print(held, in_use) fprintf(stderr, \"books %zu %zu\\n\", held, in_use)\n";
    let declarations = allocator.declarations;
    cluster.c_function(
        "print_books",
        "",
        &format!("{declarations}\n{print}{}", allocator.print_held_and_in_use),
    );
    cluster.c_function("release_pages", "", &format!("{declarations}{}", allocator.release_free_pages));
    // Of many sizes, so that the allocator's caches fill, and some extents stay partly used.
    let scatter = "static char *blocks[20000];
        for (int i = 0; i < 20000; i++) { size_t size = i % 9 ? 16 + i % 3000 : 3 * i; blocks[i] = memset(malloc(size), 1, size); }
        for (int i = 0; i < 20000; i++) if (i % 50) free(blocks[i]);";
    cluster.c_function("scatter", "", scatter);
    let mut session = cluster.session();
    // Within a transaction, an idle backend does not wake to flush its statistics.
    session.sql("BEGIN; SELECT print_books(), release_pages()");
    session.sql("SELECT scatter()");

    let printed = gdb(&cluster, session.pid, &[format!("call {}", call("print_books", &["0"]))]);
    let truth = Vec::from_iter(printed.split_whitespace().filter_map(|word| word.parse::<u64>().ok()));
    let snapshot = cluster.snapshot();
    let (ledger, what) = (&snapshot.backend(session.pid)["ledger"], cluster.binary.display());
    assert_eq!(
        (snapshot["cluster"].text("allocator"), snapshot["cluster"].list("missing")),
        (allocator.name, &[][..])
    );
    assert_eq!(
        truth,
        ["held_bytes", "in_use_bytes"].map(|name| ledger["malloc"].number(name)),
        "{what}: {ledger}"
    );
    assert_near("total", ledger.number("total_bytes"), session.private(), MB / 2);
    assert!(
        ledger.number("retained_bytes") > 40 * MB && ledger.number("other_bytes") < 10 * MB,
        "{what}: {ledger}"
    );
    assert!(
        snapshot.finding("allocator-retained").is_some() && snapshot.finding("outside-contexts").is_none()
    );

    let before = session.private();
    gdb(&cluster, session.pid, &[format!("call {}", call("release_pages", &["0"]))]);
    assert_near("reclaimable", ledger.number("reclaimable_bytes"), before - session.private(), MB);
}

#[test]
fn the_books_of_each_equal_its_own_counters_whether_preloaded_or_linked() {
    for allocator in [JEMALLOC, TCMALLOC] {
        assert_books_are_read(preloading(&Postgres::usual(), allocator.library, ""), &allocator);
        assert_books_are_read(linking(&Postgres::usual(), allocator.library), &allocator);
    }
}

#[test]
fn what_a_block_is_rounded_up_by_counts_as_its_contexts() {
    // Each is just above one of the allocators' size classes.
    for (allocator, length) in [JEMALLOC, TCMALLOC]
        .iter()
        .flat_map(|allocator| [8200, 16400, 33000, 263_000].map(|length| (allocator, length)))
    {
        let cluster = preloading(&Postgres::usual(), allocator.library, "").started();
        let fill = "MemoryContext kept = AllocSetContextCreate(TopMemoryContext, \"kept\", ALLOCSET_DEFAULT_SIZES);
            for (int size = PG_GETARG_INT32(0), i = 0; i < 150000000 / size; i++) memset(MemoryContextAlloc(kept, size), 1, size);";
        cluster.c_function("fill", "int", fill);
        let mut session = cluster.session();
        session.sql(&format!("SELECT fill({length})"));
        let snapshot = cluster.snapshot();
        let ledger = &snapshot.backend(session.pid)["ledger"];
        assert_eq!(
            snapshot.backend(session.pid)["unreadable"],
            Value::Null,
            "{} with {length}",
            allocator.name
        );
        assert!(
            ledger.number("in_contexts_bytes") > 149_000_000 && ledger.number("other_bytes") < 6 * MB,
            "{} with {length}: {ledger}",
            allocator.name
        );
    }
}

#[test]
fn the_bookkeeping_for_a_large_heap_is_not_taken_for_a_librarys() {
    for allocator in [JEMALLOC, TCMALLOC] {
        let cluster = preloading(&Postgres::usual(), allocator.library, "").started();
        let (mut holding, mut done) = (cluster.session(), cluster.session());
        cluster.hold(&mut holding, 1500);
        done.sql(&format!("BEGIN; {}", retain(1500)));
        let snapshot = cluster.snapshot();
        let [holding, done] = [&holding, &done].map(|session| {
            assert_eq!(snapshot.backend(session.pid)["unreadable"], Value::Null, "{}", allocator.name);
            &snapshot.backend(session.pid)["ledger"]
        });
        for bytes in
            [holding.number("other_bytes"), holding.number("retained_bytes"), done.number("other_bytes")]
        {
            assert!(bytes < 6 * MB, "{}: {holding}, {done}", allocator.name);
        }
    }
}

#[test]
fn a_leak_is_told_from_retention() {
    for allocator in [JEMALLOC, TCMALLOC] {
        let cluster = preloading(&Postgres::usual(), allocator.library, "").started();
        cluster.c_function("leak", "", "for (int i = 0; i < 40000; i++) memset(malloc(1024), 1, 1024);");
        let mut session = cluster.session();
        session.sql("SELECT leak()");
        let snapshot = cluster.snapshot();
        assert_near("leaked", snapshot.finding("outside-contexts").unwrap().number("bytes"), 41 * MB, 4 * MB);
        assert!(
            snapshot.finding("allocator-retained").is_none()
                && snapshot.finding("retained-or-leaked").is_none()
        );
    }
}

#[test]
fn the_setting_that_the_remedy_names_ends_the_retention() {
    for allocator in [JEMALLOC, TCMALLOC] {
        let retention = |environment: &str| {
            let cluster = preloading(&Postgres::usual(), allocator.library, environment).started();
            let mut session = cluster.session();
            session.sql(&format!("BEGIN; {}", retain(80)));
            (cluster.snapshot().finding("allocator-retained").cloned(), session.private())
        };
        let (Some(finding), before) = retention("") else { panic!("{} retained nothing", allocator.name) };
        let (remaining, after) =
            retention(finding.text("remedy").split(' ').find(|word| word.contains('=')).unwrap());
        assert_eq!(remaining, None);
        assert_near(
            "saved",
            before - after,
            finding.number("saves_bytes"),
            finding.number("saves_bytes") / 5,
        );
    }
}
