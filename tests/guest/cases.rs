//! Generated incidents: each mixes a cause, a limit and a speed, by its seed.

use proptest::{
    prelude::RngExt,
    test_runner::{RngAlgorithm, TestRng},
};

use super::{kernel_log::Report, *};

const HOST_MEGABYTES: u64 = 900;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Culprit {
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
    /// It never checks for interrupts.
    Cast,
    /// One copy of it takes the statement from well below the limit to beyond it.
    LargeValue,
    /// A small statement takes the last of the room.
    IdleHoarder,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bound {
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
    /// The host, where a file in memory leaves only so much.
    CrowdedHost,
}

#[derive(Debug)]
pub struct Case {
    pub seed: u64,
    pub culprit: Culprit,
    pub bound: Bound,
    megabytes: u64,
    /// Growth takes several ticks, and not one.
    is_slow: bool,
    /// A backend that sleeps on a sixth of the limit is the OOM killer's first choice.
    has_decoy: bool,
}

/// Keeps all that a case has started until its end.
#[derive(Default)]
pub struct Actors {
    pub sessions: Vec<Session>,
    pub programs: Vec<Guard>,
}

impl Case {
    /// Consecutive seeds go through every culprit.
    pub fn among(culprits: &[Culprit], seed: u64) -> Self {
        use {Bound::*, Culprit::*};
        let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed.to_le_bytes(); 4].concat());
        let culprit = culprits[seed as usize % culprits.len()];
        let bounds: &[Bound] = match culprit {
            Array | OneProgram | Cast | LargeValue => &[Cgroup, Parent, Group, Swapping, HugePages, Host],
            Aggregate | EqualSorts | ParallelJoin => &[Cgroup, Parent, Group, Swapping, HugePages],
            SmallPrograms => &[Cgroup, Parent, Group, HugePages, Host],
            _ => &[Cgroup, Parent, Group],
        };
        let bound = bounds[random.random_range(0..bounds.len())];
        let megabytes = match (bound, culprit) {
            (Host, _) => HOST_MEGABYTES,
            // The descriptors of its buffers alone take 70 MB.
            (_, PageTables) => random.random_range(230..280),
            _ => random.random_range(130..220),
        };
        let is_outside = [SmallPrograms, OneProgram, Files].contains(&culprit);
        let has_decoy =
            is_outside || ![SharedBuffers, PageTables].contains(&culprit) && random.random_bool(0.4);
        Self { seed, culprit, bound, megabytes, is_slow: random.random_bool(0.5), has_decoy }
    }

    /// With no limit but the machine's, and no decoy.
    pub fn filling_the_host(culprit: Culprit, is_slow: bool, seed: u64) -> Self {
        Self { seed, culprit, bound: Bound::CrowdedHost, megabytes: 300, is_slow, has_decoy: false }
    }

    /// Of its cgroup. Those are never removed, and two tests may play one seed.
    pub fn name(&self) -> String {
        format!("{}-{}", std::thread::current().name().unwrap().replace("::", "-"), self.seed)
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
            Culprit::Cast => each(1, &format!("SELECT pg_column_size(('[' || repeat('1,', {room} * 25000) || '1]')::jsonb)"), false),
            Culprit::LargeValue => each(1, &format!("SELECT length(v || v) FROM (SELECT repeat('x', {room} * 400000 + random()::int) v OFFSET 0) s"), false),
            Culprit::IdleHoarder => {
                let taken = if self.has_decoy { room / 6 } else { 0 } + 65;
                each(1, &retain(room - taken), true);
                // It is not one of the actors, so the guard has to spare it.
                // The host lasts some 60 MB longer than it says.
                let last = if self.bound == Bound::CrowdedHost { 170 } else { 60 };
                let _ = cluster.session().attempt(&hold_array(last, "PERFORM pg_sleep(1)"));
            }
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

    /// Sets up its limit and its cluster. With `options`, that is recorded.
    pub fn stage(&self, options: Option<&[&str]>) -> Stage {
        let name = self.name();
        let top = if [Bound::Host, Bound::CrowdedHost].contains(&self.bound) {
            Cgroup::unlimited(&name)
        } else {
            Cgroup::new(&name, self.megabytes)
        };
        let [own, others] = ["own", "others"].map(|child| match self.bound {
            Bound::Parent | Bound::Host | Bound::CrowdedHost => Cgroup::unlimited(&format!("{name}/{child}")),
            _ => Cgroup(top.0.clone()),
        });
        top.set("memory.oom.group", (self.bound == Bound::Group).into());
        top.set("memory.swap.max", 40 * MB);
        let swap = (self.bound == Bound::Swapping).then(Swap::on);
        let pool = (self.bound == Bound::HugePages).then(|| huge_pages(260));
        let overcommit = Sysctl::set("overcommit_memory", 1);

        let cluster = own.cluster(&self.settings());
        let (recorder, code) = (options.map(|options| cluster.record(options)), pin_code(cluster.pid));
        let decoy = self.has_decoy.then(|| {
            let mut decoy = cluster.session();
            cluster.hold(&mut decoy, self.megabytes.min(200) / 6);
            prefer_as_victim(decoy.pid);
            decoy
        });
        let ballast = (self.bound == Bound::CrowdedHost).then(|| Ballast::leaving(self.megabytes));
        let _scenery = Box::new((ballast, decoy, code, overcommit, pool, swap, own, top));
        Stage { recorder, actors: Actors::default(), cluster, others, _scenery }
    }
}

/// A case that is ready to start.
pub struct Stage {
    pub recorder: Option<Recorder>,
    pub actors: Actors,
    pub cluster: Cluster,
    /// The cgroup for other programs.
    others: Cgroup,
    _scenery: Box<dyn std::any::Any>,
}

impl Stage {
    pub fn start(&mut self, case: &Case) {
        Report::clear();
        case.start(&self.cluster, &self.others, &mut self.actors);
    }

    /// Waits until each statement that `start` left running has ended.
    pub fn wait_for_runaways(&mut self, case: &Case) {
        if ![Culprit::PreparedStatements, Culprit::IdleHoarder].contains(&case.culprit) {
            self.actors.sessions.iter_mut().for_each(|session| drop(session.receive()));
        }
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        (self.recorder, self.actors) = (None, Actors::default());
        self.cluster.stop(Signal::SIGQUIT);
        remove_leftover_segments();
    }
}
