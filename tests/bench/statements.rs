//! Statements with very large plans or very deep calls, through each command.

use super::{
    scale::{cluster, reading, size, timed},
    *,
};

const FUNCTIONS: &str = "
    CREATE FUNCTION halt() RETURNS int LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(3600); RETURN 0; END';
    CREATE FUNCTION descend(levels int) RETURNS int LANGUAGE plpgsql AS $$
    DECLARE kept text := repeat('x', 40000);
    BEGIN RETURN (SELECT CASE levels WHEN 0 THEN halt() ELSE descend(levels - 1) END); END $$";

fn measure(cluster: &Cluster, name: &str, statement: &str) {
    let (recorder, mut session) = (cluster.record(&[]), cluster.session());
    session.send(statement);
    cluster.wait_until_true("count(*) > 0 FROM pg_stat_activity WHERE wait_event = 'PgSleep'");
    let (cpu, bytes) = (cpu_time(recorder.running.pid()), size(&recorder.path));
    pause(10_000);
    println!(
        "{name}, {} MB: recording takes {:.1}% of a CPU and {:.0} bytes a second",
        session.private() / MB,
        (cpu_time(recorder.running.pid()) - cpu) / 100.0,
        (size(&recorder.path) - bytes) / 10.0
    );
    let path = recorder.stop();
    for format in ["text", "json"] {
        println!(
            "snapshot as {format}: {:.0} ms",
            timed(3, || cluster.tool(&["snapshot", "--format", format]))
        );
    }
    for arguments in ["report", "report --format json", "report --format html", "size"] {
        let took = timed(3, || reading(arguments, &path));
        println!("{arguments}: {took:.0} ms");
    }
    let mut terminal = Terminal::open(pgmemtrace(["replay"]).arg(&path), 200, 50);
    println!("replay opens in {:.0} ms", milliseconds(|| _ = terminal.wait_for("q quit")));
    println!("the backend's page: {:.0} ms", milliseconds(|| _ = terminal.press("\r").wait_for("Session")));
    cluster.sql(&format!("SELECT pg_terminate_backend({}, 60000)", session.pid));
}

pub fn large() {
    let cluster = cluster(10, &["max_locks_per_transaction = 256", "max_stack_depth = 6MB"]);
    cluster.sql(FUNCTIONS);
    for (partitions, levels) in [(50, 5), (5000, 500)] {
        let table = format!("days_{partitions}");
        let mut session = cluster.session();
        session.sql(&format!("CREATE TABLE {table} (day int, level int) PARTITION BY LIST (day)"));
        for day in 0..partitions {
            session.sql(&format!("CREATE TABLE {table}_{day} PARTITION OF {table} FOR VALUES IN ({day})"));
        }
        session.sql(&format!(
            "INSERT INTO {table} SELECT g % {partitions}, g FROM generate_series(1, 100000) g"
        ));
        drop(session);
        let scan = format!("SELECT halt() FROM (SELECT * FROM {table} ORDER BY day, level OFFSET 0) s");
        measure(&cluster, &format!("{partitions} partitions"), &scan);
        measure(&cluster, &format!("{levels} levels"), &format!("SELECT descend({levels})"));
    }
}
