//! Workloads to size, each run for real under several settings.

use super::*;

const TABLES: &str = "
    CREATE UNLOGGED TABLE notes AS SELECT g AS id, g % 997 AS tag, lpad(g::text, 300, md5(g::text)) AS note FROM generate_series(1, 60000) g;
    CREATE UNLOGGED TABLE pages (pad text) WITH (fillfactor = 10);
    CREATE EXTENSION pg_prewarm;
    VACUUM ANALYZE";
const SERIAL: &str = "max_parallel_workers_per_gather = 0";

/// It takes about 500 MB of dynamic shared memory, where work_mem allows that and merge joins are off.
pub const PARALLEL_JOIN: &str = "
    CREATE UNLOGGED TABLE keys AS SELECT generate_series(1, 120000) AS k; ANALYZE keys;
    SET parallel_setup_cost = 0; SET min_parallel_table_scan_size = 0; SET enable_nestloop = off;
    SELECT max(pad) FROM (TABLE keys UNION ALL TABLE keys) a
    LEFT JOIN (SELECT k, coalesce(lpad(k::text, 4000), '') AS pad FROM keys) b USING (k)";

pub struct Workload {
    pub name: &'static str,
    /// What it is recorded with, and what `work_mem` and the number of clients are changed to.
    pub work_mem: [&'static str; 2],
    pub clients: [u32; 2],
    settings: &'static [&'static str],
    setup: &'static str,
    script: &'static str,
}

pub const WORKLOADS: [Workload; 6] = [
    Workload {
        name: "sorts",
        work_mem: ["4MB", "64MB"],
        clients: [3, 6],
        settings: &[SERIAL],
        setup: "SELECT",
        script: "SELECT max(note) FROM (SELECT note || tag AS note FROM notes ORDER BY tag, id OFFSET 0) s",
    },
    Workload {
        name: "six hash joins",
        work_mem: ["1MB", "6MB"],
        clients: [2, 4],
        settings: &[SERIAL, "enable_mergejoin = off"],
        setup: "SELECT",
        script: "SELECT max(a.note), max(b.note), max(c.note), max(d.note), max(e.note), max(f.note), max(g.note)
                 FROM notes a JOIN notes b USING (id) JOIN notes c USING (id) JOIN notes d USING (id)
                 JOIN notes e USING (id) JOIN notes f USING (id) JOIN notes g USING (id)",
    },
    Workload {
        name: "hash aggregates",
        work_mem: ["64MB", "6MB"],
        clients: [4, 2],
        settings: &[SERIAL, "enable_sort = off"],
        setup: "SELECT",
        script: "SELECT max(total) FROM (SELECT note, sum(id::numeric) AS total FROM notes GROUP BY note) s",
    },
    Workload {
        name: "parallel hash joins",
        work_mem: ["1MB", "32MB"],
        clients: [2, 4],
        settings: &["enable_mergejoin = off", "parallel_setup_cost = 0", "max_parallel_workers_per_gather = 1"],
        setup: "SELECT",
        script: "SELECT max(a.note), max(b.note) FROM notes a JOIN notes b USING (id)",
    },
    Workload {
        name: "stored rows and a sort",
        work_mem: ["2MB", "16MB"],
        clients: [3, 5],
        settings: &[SERIAL],
        setup: "SELECT",
        script: "WITH kept AS MATERIALIZED (SELECT * FROM notes WHERE id <= 25000)
                 SELECT max(note), (SELECT count(*) FROM kept) FROM (SELECT note FROM kept UNION ALL TABLE pages ORDER BY 1) s",
    },
    Workload {
        name: "many readers",
        work_mem: ["4MB", "16MB"],
        clients: [12, 36],
        settings: &[SERIAL, "shared_buffers = 160MB"],
        setup: "INSERT INTO pages SELECT lpad('', 900) FROM generate_series(1, 16000)",
        script: "SELECT count(*) FROM pages TABLESAMPLE SYSTEM (3);\n\\sleep 100 ms",
    },
];

impl Workload {
    /// A cluster with its tables. `wrapper` is as for `Cluster::wrapped`.
    pub fn prepare(&self, wrapper: &str) -> Cluster {
        let mut cluster = Cluster::create(&Postgres::usual(), self.settings).wrapped(wrapper).started();
        let mut session = cluster.session();
        session.sql(TABLES);
        session.sql(self.setup);
        drop(session);
        cluster.stop(Signal::SIGINT);
        cluster
    }

    /// Starts the cluster with `settings` besides its own, and records the work. Returns the recording.
    pub fn run(&self, cluster: &mut Cluster, clients: u32, settings: &[String]) -> PathBuf {
        let file = cluster.data.join("postgresql.auto.conf");
        let own = fs::read_to_string(&file).unwrap();
        fs::write(&file, format!("{own}\n{}", settings.join("\n"))).unwrap();
        cluster.launch();
        // As on a server that has been up for a while. Otherwise the buffers in use depend on the machine's speed.
        cluster.sql("SELECT pg_prewarm('notes'), pg_prewarm('pages')");
        let recorder = cluster.record(&[]);
        let script = cluster.path("script");
        fs::write(&script, self.script).unwrap();
        run(cluster.client("pgbench").args(["-n", "-T6", "-c", &clients.to_string(), "-f"]).arg(script));
        let path = recorder.stop();
        cluster.stop(Signal::SIGINT);
        fs::write(&file, own).unwrap();
        path
    }

    /// Compares what `size` makes of `recording` with a real run after one change.
    pub fn check(
        &self,
        cluster: &mut Cluster,
        recording: &Path,
        clients: u32,
        change: Option<&str>,
    ) -> Result<(), String> {
        let mut size = pgmemtrace(["size", "--connections", &clients.to_string()]);
        let answer = json(size.arg(recording).args(change.iter().flat_map(|change| ["--set", change])));
        let settings =
            [format!("work_mem={}", self.work_mem[0])].into_iter().chain(change.map(str::to_owned));
        let real = report(&self.run(cluster, clients, &Vec::from_iter(settings)));
        let (predicted, peak) =
            (answer.number("predicted_peak_bytes"), real["cluster"]["peak"]["ledger"].number("total_bytes"));
        let ratio = predicted as f64 / peak as f64;
        let line = format!(
            "{}, {clients} clients, {change:?}: predicted {} MB, took {} MB, {ratio:.2}",
            self.name,
            predicted / MB,
            peak / MB
        );
        println!("{line}");
        match ratio {
            0.95..=1.2 => Ok(()),
            _ => Err(format!("{line}\n{}\n{}", answer["parts"], real["cluster"]["peak"]["ledger"])),
        }
    }

    /// Records it, and checks the predictions for another `work_mem` and another number of clients.
    pub fn check_work_mem_and_clients(&self, cluster: &mut Cluster) -> (PathBuf, Vec<String>) {
        let recording = self.run(cluster, self.clients[0], &[format!("work_mem={}", self.work_mem[0])]);
        let outcomes = [
            self.check(cluster, &recording, self.clients[0], Some(&format!("work_mem={}", self.work_mem[1]))),
            self.check(cluster, &recording, self.clients[1], None),
        ];
        (recording, outcomes.into_iter().filter_map(Result::err).collect())
    }
}
