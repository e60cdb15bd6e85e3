//! A secret in every place that SQL can carry one, and a search of every output for it.

use std::{fs, io::Read};

use crate::support::*;

const WORD: &str = "hunter2";
const CARD: &str = "4111111111111111";

/// Each has the secret at `@`, or the card's number at `#`. Many are errors, which the server shows all the same.
const PLANTED: &[&str] = &[
    "SELECT 'a @', 'b''@'",
    r"SELECT E'\'@', U&'@', N'@', B'1', X'#'",
    "SELECT $$@$$, $a$ $$ @ $a$",
    "SELECT 'a'\n'@'",
    "SELECT 1 /* @ /* @ */ @ */ -- @",
    "SELECT #, -#.5, .#, #e-3, ARRAY[#]",
    "SELECT * FROM t WHERE card IN (#, #) LIMIT #",
    "INSERT INTO t VALUES (#, '@')",
    "INSERT INTO t VALUES (1, 'O'Brien'), (2, '@')",
    "SELECT * FROM t WHERE note = ‘two @’",
    "SELECT * FROM t WHERE note = “@”",
    "SELECT * FROM t WHERE note = `@`",
    r"SELECT 'C:\', '@'",
    "SELECT 'unclosed @",
    "UPDATE t SET password = \"@\"",
    "CREATE ROLE a PASSWORD '@' VALID UNTIL '@'",
    "CREATE ROLE b PASSWORD @",
    "ALTER ROLE a WITH ENCRYPTED PASSWORD two @",
    "ALTER USER a PASSWORD ‘@’",
    "ALTER USER a PASSWORD \"@\"",
    "ALTER USER a PASSWORD #",
    "ALTER USER a PASWORD @",
    "CREATE USER c IDENTIFIED BY @",
    "SET app.key = @",
    "SET LOCAL app.key TO \"@\"",
    "BEGIN; SET SESSION app.key = a, @",
    "SET app.card = #",
    "SELECT set_config('app.key', '@', false)",
    "SELECT set_config('app.key', @, false)",
    "ALTER SYSTEM SET primary_conninfo = \"password=@\"",
    "ALTER ROLE postgres IN DATABASE template1 SET app.key = @",
    "ALTER DATABASE template1 SET app.key TO @",
    "CREATE FUNCTION f() RETURNS text LANGUAGE sql SET app.key = @ AS 'SELECT ''@'''",
    "CREATE USER MAPPING FOR a SERVER s OPTIONS (user a, password @)",
    "CREATE SERVER s FOREIGN DATA WRAPPER w OPTIONS (token \"@\")",
    "CREATE SUBSCRIPTION s CONNECTION \"password=@\" PUBLICATION p",
    "SELECT dblink_connect(\"password=@\")",
    "COPY missing FROM PROGRAM \"curl -u a:@\"",
    "COPY missing FROM stdin;\n1\t@\n",
    "COMMENT ON TABLE t IS '@'",
    "NOTIFY channel, '@'",
    "PREPARE p AS SELECT '@', #; EXECUTE p",
    "BEGIN; DECLARE c CURSOR FOR SELECT '@', #",
    "EXPLAIN SELECT '@', #",
    "DO $$ DECLARE card numeric := #; BEGIN SET app.key = @; RAISE NOTICE '@'; END $$",
    "DO 'BEGIN PERFORM ''@''; END'",
    "DO $$ connect(@) $$ LANGUAGE plperl",
    r"\connect postgresql://a:@",
    "postgresql://a:@",
    // These fill contexts that have idents.
    "DO $$ BEGIN FOR i IN 1..32 LOOP PERFORM 'x' ~ ('@' || repeat('(a|b)', 40) || i); END LOOP; END $$",
    "DO $$ BEGIN FOR i IN 1..300 LOOP EXECUTE format('PREPARE p%s AS SELECT %L, #', i, '@'); END LOOP; END $$",
    "DO $$ BEGIN FOR i IN 1..300 LOOP EXECUTE format('CREATE FUNCTION pg_temp.f%s() RETURNS void LANGUAGE plpgsql
        AS $f$ BEGIN SET app.key = @; END $f$; SELECT pg_temp.f%1$s()', i); END LOOP; END $$",
];

/// Has psql pass the text on as it is. After a COPY, it waits for the line that ends the data.
fn send_verbatim(session: &mut Session, sql: &str) {
    let _ = session.attempt(&format!("SELECT $verbatim${sql}$verbatim$ \\gexec\n\\.\n\\unset nothing "));
}

fn has_secret(text: &str) -> bool {
    text.contains(WORD) || text.contains(CARD)
}

/// Every view, and the detail of each of its first rows.
fn look_at_everything(terminal: &mut Terminal, rows: usize) -> String {
    terminal.wait_for("q quit");
    let mut seen = String::new();
    for view in ["1", "2", "3", "4", "5", "6", "7"] {
        seen += &terminal.press(view).settled();
        for _ in 0..if "126".contains(view) { rows } else { 0 } {
            seen += &terminal.press("\r").settled();
            terminal.press("\x7fj");
        }
    }
    seen
}

#[test]
fn no_secret_is_in_any_output_on_any_major() {
    let planted = Vec::from_iter(PLANTED.iter().map(|sql| sql.replace('@', WORD).replace('#', CARD)));
    for postgres in Postgres::all() {
        let cluster = Cluster::start_with(&postgres, &[]);
        cluster.sql("CREATE TABLE t (card numeric, note text)");
        let (log, printed) = (cluster.path("verbose.log"), cluster.path("printed.txt"));
        let recorder = cluster.record(&["--interval", "200ms", "--listen", "0"]);
        let mut watch = cluster.tool(&["--verbose"]);
        let mut watch = Guard::spawn(
            watch.stdout(fs::File::create(&printed).unwrap()).stderr(fs::File::create(&log).unwrap()),
        );
        // Each is read three ways: by a tick, by BPF as memory grows, and by BPF as its backend exits.
        let sessions = Vec::from_iter(planted.iter().map(|sql| {
            let [mut stays, mut goes] = [cluster.session(), cluster.session()];
            send_verbatim(&mut stays, sql);
            send_verbatim(&mut goes, &format!("SELECT length(repeat(version(), 30000)); {sql}"));
            stays
        }));
        let in_clear = json(&mut cluster.tool(&["snapshot", "--literals"]));
        for (session, sql) in sessions.iter().zip(&planted) {
            assert!(
                has_secret(in_clear.backend(session.pid).text("query")),
                "{sql} did not reach the server"
            );
        }

        let snapshot = cluster.snapshot();
        let mut outputs = vec![
            ("snapshot as JSON", snapshot.to_string()),
            ("snapshot", run(&mut cluster.tool(&["snapshot"]))),
            ("doctor", run(&mut cluster.tool(&["doctor"]))),
            ("metrics", get(&format!("http://{}/metrics", recorder.running.address()), None).unwrap()),
            ("the live screen", look_at_everything(&mut Terminal::open(&cluster.tool(&[]), 250, 150), 3)),
        ];
        let mut traced = cluster.session();
        let pid = traced.pid;
        for level in ["malloc", "palloc"] {
            let work = || planted.iter().take(10).for_each(|sql| send_verbatim(&mut traced, sql));
            outputs.push(("a trace", trace_calls(pid, level, work).to_string()));
        }
        kill(sessions[0].pid, Signal::SIGKILL);
        recorder.wait_for("the death", |report| report.list("deaths").first().map(drop));
        let path = recorder.stop();
        kill(watch.0.id(), Signal::SIGTERM);
        assert!(watch.0.wait().unwrap().success());

        let mut profile = Vec::new();
        let gzipped = pgmemtrace(["export", "--format", "pprof"]).arg(&path).output().unwrap().stdout;
        flate2::read::GzDecoder::new(&gzipped[..]).read_to_end(&mut profile).unwrap();
        outputs.extend([
            ("the recording", shell(&format!("zstdcat {}", path.display()))),
            ("the log", fs::read_to_string(log).unwrap()),
            ("the plain text", fs::read_to_string(printed).unwrap()),
            ("pprof", String::from_utf8_lossy(&profile).into_owned()),
            (
                "the replay",
                look_at_everything(&mut Terminal::open(pgmemtrace(["replay"]).arg(&path), 250, 150), 2),
            ),
        ]);
        for (command, format) in [
            ("report", "text"),
            ("report", "json"),
            ("report", "html"),
            ("export", "csv"),
            ("export", "folded"),
        ] {
            outputs.push((format, run(pgmemtrace([command, "--format", format]).arg(&path))));
        }
        for (name, output) in outputs {
            let leak = [WORD, CARD].iter().find_map(|secret| output.find(secret));
            let around =
                leak.map(|at| String::from_utf8_lossy(&output.as_bytes()[at.saturating_sub(120)..at + 7]));
            assert!(!output.is_empty() && leak.is_none(), "{name} on {}: {around:?}", postgres.major);
        }

        // What is left is still recognisable.
        let shown = snapshot["backends"].to_string();
        for masked in [
            "CREATE ROLE b PASSWORD ?",
            "SET app.key = ?",
            "WHERE card IN (?, ?) LIMIT ?",
            "AS SELECT '?', ?\",\"bytes",
        ] {
            assert!(shown.contains(masked), "{masked} on {}", postgres.major);
        }
    }
}
