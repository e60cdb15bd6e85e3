//! Generated kills: each mixes a cause, a limit and a speed, by its seed.

use proptest::{
    prelude::RngExt,
    test_runner::{RngAlgorithm, TestRng},
};

use super::{kernel_log::Report, *};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Culprit {
    Array,
    Aggregate,
    ParallelJoin,
    EqualSorts,
    PreparedStatements,
    RetainedMemory,
    SharedBuffers,
    PageTables,
    SmallPrograms,
    OneProgram,
    Files,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Bound {
    Cgroup,
    /// The limit is on the parent, and other programs are in a sibling.
    Parent,
    /// With memory.oom.group.
    Group,
    /// With some swap.
    Swapping,
    /// Shared memory is larger than the limit, in huge pages that the cgroup does not count.
    HugePages,
    Host,
}

#[derive(Debug)]
struct Case {
    seed: u64,
    culprit: Culprit,
    bound: Bound,
    megabytes: u64,
    /// Growth takes several ticks, and not one.
    is_slow: bool,
    /// A backend that sleeps on a sixth of the limit is the OOM killer's first choice.
    has_decoy: bool,
}

/// Keeps all that a case has started until its end.
#[derive(Default)]
struct Actors {
    sessions: Vec<Session>,
    programs: Vec<Guard>,
}

impl Case {
    /// Consecutive seeds go through every culprit.
    fn new(seed: u64) -> Self {
        use {Bound::*, Culprit::*};
        let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed.to_le_bytes(); 4].concat());
        let culprits = [
            ParallelJoin,
            SmallPrograms,
            EqualSorts,
            PreparedStatements,
            Array,
            SharedBuffers,
            Files,
            Aggregate,
            RetainedMemory,
            OneProgram,
            PageTables,
        ];
        let culprit = culprits[seed as usize % culprits.len()];
        let bounds: &[Bound] = match culprit {
            Array | OneProgram => &[Cgroup, Parent, Group, Swapping, HugePages, Host],
            Aggregate | EqualSorts | ParallelJoin => &[Cgroup, Parent, Group, Swapping, HugePages],
            SmallPrograms => &[Cgroup, Parent, Group, HugePages, Host],
            _ => &[Cgroup, Parent, Group],
        };
        let bound = bounds[random.random_range(0..bounds.len())];
        let megabytes = match (bound, culprit) {
            (Host, _) => 900,
            // The descriptors of its buffers alone take 70 MB.
            (_, PageTables) => random.random_range(230..280),
            _ => random.random_range(130..220),
        };
        let is_outside = [SmallPrograms, OneProgram, Files].contains(&culprit);
        let has_decoy =
            is_outside || ![SharedBuffers, PageTables].contains(&culprit) && random.random_bool(0.4);
        Self { seed, culprit, bound, megabytes, is_slow: random.random_bool(0.5), has_decoy }
    }

    fn settings(&self) -> Vec<&'static str> {
        let mut settings =
            vec!["work_mem = 1GB", "enable_mergejoin = off", "max_wal_size = 16MB", "min_wal_size = 8MB"];
        settings.extend(match (self.culprit, self.bound) {
            (_, Bound::HugePages) => &["shared_buffers = 230MB", "huge_pages = on"][..],
            (Culprit::SharedBuffers, _) => &["shared_buffers = 300MB"],
            (Culprit::PageTables, _) => &["shared_buffers = 3GB"],
            _ => &[],
        });
        settings
    }

    /// Starts what will fill the limit. `others` is the cgroup for other programs.
    fn start(&self, cluster: &Cluster, others: &Cgroup, actors: &mut Actors) {
        let (room, rest) = (self.megabytes, if self.is_slow { 0.3 } else { 0.0 });
        let mut each = |count: u64, sql: &str, waits: bool| {
            let first = actors.sessions.len();
            actors.sessions.extend((0..count).map(|_| cluster.session()));
            for session in &mut actors.sessions[first..] {
                session.send(sql);
                if waits && session.receive().is_err() {
                    break;
                }
                pause((rest * 1000.0) as u64);
            }
        };
        let pausing = format!("(g % 2000 <> 0 OR pg_sleep({rest}) IS NOT NULL)");
        let wide_rows = format!(
            "SELECT g, lpad(g::text, 4000) AS pad FROM (SELECT generate_series(1, 900000) g) s WHERE {pausing}"
        );
        match self.culprit {
            Culprit::Array => each(
                1,
                &format!("DO $$ DECLARE held text[]; line text := repeat('x', 12000); BEGIN FOR g IN 1..999999 LOOP
                          held[g] := line; IF g % 2000 = 0 THEN PERFORM pg_sleep({rest}); END IF; END LOOP; END $$"),
                false,
            ),
            Culprit::Aggregate => each(1, &format!("SET enable_sort = off; SELECT count(*) FROM (SELECT pad FROM ({wide_rows}) s GROUP BY pad) s"), false),
            Culprit::EqualSorts => each(12, &format!("SELECT count(*) FROM ({wide_rows} ORDER BY g OFFSET 0) s"), false),
            Culprit::ParallelJoin => each(
                1,
                PARALLEL_JOIN,
                false,
            ),
            Culprit::PreparedStatements => each(
                16,
                "DO $$ BEGIN FOR i IN 1..500 LOOP EXECUTE format('PREPARE s%s AS SELECT %L', i, repeat('x', 7000)); END LOOP; END $$",
                true,
            ),
            Culprit::RetainedMemory => each(16, &(retain(room / 11) + "; SELECT pg_sleep(1.5)"), true),
            Culprit::SharedBuffers => {
                cluster.c_function("fill", "", "extern char *BufferBlocks; for (long at = 0; at < 300 << 20; at += 4096) ((volatile char *) BufferBlocks)[at];");
                each(1, "SELECT fill()", false);
            }
            Culprit::PageTables => {
                cluster.c_function("skim", "", "extern char *BufferBlocks; for (long at = 0; at < 3L << 30; at += 2 << 20) ((volatile char *) BufferBlocks)[at];");
                each((room - 50) / 7, "SELECT skim()", true);
            }
            Culprit::SmallPrograms => {
                for _ in 0..50 {
                    actors.programs.push(others.spawn(&hold_outside(room / 40)));
                    pause((rest * 200.0) as u64);
                }
            }
            Culprit::OneProgram => actors.programs.push(others.spawn(&hold_outside(room + 100))),
            Culprit::Files => actors.programs.push(others.spawn("exec cat /dev/zero >/dev/shm/filler")),
        }
    }

    /// The kind of blame, the kind of its largest part, and the cause or words that name that.
    fn expected(&self) -> [&'static str; 3] {
        match self.culprit {
            Culprit::Array => ["backend", "statements", "function-variables"],
            Culprit::Aggregate => ["backend", "statements", "hash-aggregate"],
            Culprit::ParallelJoin => ["backend", "statements", "parallel-hash-join"],
            Culprit::EqualSorts => ["many_backends", "statements", "sort"],
            Culprit::PreparedStatements => ["many_backends", "idle_sessions", "prepared-statements"],
            Culprit::RetainedMemory => ["many_backends", "idle_sessions", "freed memory"],
            Culprit::SharedBuffers => ["shared_memory", "shared_memory", "shared memory"],
            Culprit::PageTables => ["page_tables", "page_tables", "page tables"],
            Culprit::SmallPrograms => ["other_program", "program", "processes called dd"],
            Culprit::OneProgram => ["other_program", "program", "dd (pid"],
            Culprit::Files => ["other_program", "tmpfs", "files in tmpfs"],
        }
    }

    /// Returns the report, and the most that a backend can have inherited.
    fn play(&self) -> (Value, u64) {
        let name = format!("case{}", self.seed);
        let top = if self.bound == Bound::Host {
            Cgroup::unlimited(&name)
        } else {
            Cgroup::new(&name, self.megabytes)
        };
        let [own, others] = ["own", "others"].map(|child| match self.bound {
            Bound::Parent | Bound::Host => Cgroup::unlimited(&format!("{name}/{child}")),
            _ => Cgroup(top.0.clone()),
        });
        top.set("memory.oom.group", (self.bound == Bound::Group).into());
        top.set("memory.swap.max", 40 * MB);
        let _swap = (self.bound == Bound::Swapping).then(Swap::on);
        let _pool = (self.bound == Bound::HugePages).then(|| huge_pages(260));
        let _overcommit = Sysctl::set("overcommit_memory", 1);

        let cluster = own.cluster(&self.settings());
        let (recorder, mut actors) = (cluster.record(&[]), Actors::default());
        let _code = pin_code(cluster.pid);
        let inherited = proc_bytes(cluster.pid, "status", "RssAnon");
        if self.has_decoy {
            let mut decoy = cluster.session();
            cluster.hold(&mut decoy, self.megabytes.min(200) / 6);
            prefer_as_victim(decoy.pid);
            actors.sessions.push(decoy);
        }
        Report::clear();
        self.start(&cluster, &others, &mut actors);
        wait_for("the kill", || shell("dmesg -t").contains("(postgres) total-vm").then_some(()));
        actors.programs.clear();
        recorder.wait_for_events("death", 1);
        shell("rm -f /dev/shm/filler");
        let report = recorder.finish();
        drop((actors, cluster));
        remove_leftover_segments();
        (report, inherited)
    }

    /// Returns the largest difference from the kernel's figures, as a share of each.
    fn check(&self) -> f64 {
        let (report, inherited) = self.play();
        let (death, [kind, part_kind, words]) = (&report["deaths"][0], self.expected());
        let (blame, parts) = (&death["blame"], death["blame"].list("parts"));
        let context = format!("{self:?}: {:#}", serde_json::json!([blame["summary"], blame["cause"], parts]));
        println!("{self:?}\n    {}", report["findings"][0].text("summary"));
        assert_eq!((blame.text("kind"), parts[0].text("kind")), (kind, part_kind), "{context}");
        assert!(
            blame["cause"] == words || blame["cause"].is_null() && blame.text("summary").contains(words),
            "{context}"
        );
        assert_eq!(
            death["limit_cgroup"].as_str(),
            (self.bound != Bound::Host).then_some(&*format!("/case{}", self.seed))
        );
        assert_eq!(report["findings"][0]["id"], "oom-kill");
        for later in report.list("deaths").iter().filter(|later| later["blame"].is_object()) {
            assert_eq!(later["blame"]["kind"], kind, "{:#} after {context}", later["blame"]);
        }
        assert!(self.bound != Bound::Group || report.list("deaths").len() == 1, "{context}");

        let kernel = Report::of(death.number("pid") as u32);
        let (tasks, [anon, shmem, swap]) = (kernel.tasks(), kernel.totals());
        let of = |kinds: &[&str], figure: &str| -> u64 {
            parts
                .iter()
                .filter(|part| kinds.contains(&part.text("kind")))
                .map(|part| part.number(figure))
                .sum()
        };
        let tables = |is_ours| {
            tasks
                .iter()
                .filter(|task| (task.name == "postgres") == is_ours)
                .map(|task| task.page_tables)
                .sum::<u64>()
        };
        let dynamic = of(&["statements"], "dynamic_shared_bytes");
        let private = of(&["statements", "idle_sessions", "small_processes", "program"], "bytes")
            - dynamic
            - tables(false);
        let shared = of(&["tmpfs", "shared_memory"], "bytes") + dynamic;
        let whole = parts.iter().map(|part| part.number("bytes")).sum();
        // Each figure, and the range that the kernel's give it.
        let mut figures = vec![
            ("the whole", whole, [blame.number("limit_bytes") + swap; 2]),
            ("private memory", private, [anon, anon + swap]),
            ("shared memory", shared, [shmem, shmem + swap]),
            ("page tables", of(&["page_tables"], "bytes"), [tables(true); 2]),
        ];
        let is_in_first = |task: &&kernel_log::Task| match part_kind {
            "program" => task.name == "dd",
            _ => parts[0].list("pids").contains(&task.pid.into()),
        };
        let listed: Option<Vec<u64>> = tasks.iter().filter(is_in_first).map(|task| task.private).collect();
        if let Some(listed) = listed.filter(|listed| !listed.is_empty() && dynamic == 0) {
            let (all, shares) =
                (listed.iter().sum::<u64>(), if part_kind == "program" { 0 } else { inherited });
            figures.push((
                "the culprit",
                parts[0].number("bytes"),
                [all.saturating_sub(shares * listed.len() as u64), all],
            ));
        }
        assert!(self.culprit != Culprit::ParallelJoin || of(&["tmpfs"], "bytes") < 16 * MB, "{context}");
        let differences = figures.into_iter().map(|(what, found, [least, most])| {
            let truth = found.clamp(least, most);
            assert_near(&format!("{what} in {context}"), found, truth, truth / 20);
            found.abs_diff(truth) as f64 / truth.max(1) as f64
        });
        differences.fold(0.0, f64::max)
    }
}

#[test]
fn generated_kills_are_blamed_rightly() {
    let (first, count) = (number_from("PGMEMTRACE_SEED", 0), number_from("PGMEMTRACE_BLAMES", 4));
    let outcomes = Vec::from_iter(
        (first..first + count).map(|seed| std::panic::catch_unwind(|| Case::new(seed).check())),
    );
    let right = Vec::from_iter(outcomes.into_iter().flatten());
    let worst = right.iter().copied().fold(0.0, f64::max);
    println!(
        "{} of {count} kills blamed rightly; the parts were within {:.1}% of the kernel's",
        right.len(),
        100.0 * worst
    );
    assert_eq!(right.len() as u64, count);
}
