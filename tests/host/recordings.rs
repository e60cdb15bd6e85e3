//! Recordings as they are written, cut short, passed on and damaged.

use std::fs;

use crate::support::*;

/// The report on what `script` makes of the fixture, which it has as `$whole` and, decompressed, as `plain`.
fn after(script: &str) -> Result<Value, String> {
    let scratch = tempfile::tempdir().unwrap();
    shell(&format!(
        "cd {}; whole={VERSION_1}; zstd -qdo plain $whole; {{ {script}; }} >changed",
        scratch.path().display()
    ));
    let output =
        pgmemtrace(["report", "--format", "json"]).arg(scratch.path().join("changed")).output().unwrap();
    serde_json::from_slice(&output.stdout).map_err(|_| String::from_utf8(output.stderr).unwrap())
}

#[test]
fn format_version_1_opens_whole() {
    let report = report(VERSION_1.as_ref());
    assert_eq!(report.list("damaged_after"), [] as [Value; 0]);
    insta::assert_snapshot!(run(&mut pgmemtrace(["report", VERSION_1])));
}

#[test]
fn a_recording_gives_the_same_report_however_it_was_passed_on() {
    let truth = report(VERSION_1.as_ref());
    for script in [
        "cat $whole",
        "cat plain",
        "zstd -c -9 --long=27 plain",
        "zstd -c --no-check <plain",
        "sed 's/$/\\r/' plain",
        "printf '\\xef\\xbb\\xbf'; cat plain",
        "{ printf '\\xef\\xbb\\xbf'; sed 's/$/\\r/' plain; } | zstd -c",
        "sed G plain",
        "head -c -1 plain",
        "jq -cS . plain",
        "jq -S . plain",
        "jq --tab . plain | sed 's/$/\\r/'",
        "jq -cS . plain | zstd -c",
    ] {
        assert!(after(script).as_ref() == Ok(&truth), "{script}: {:?}", after(script).err());
    }
    let piped = shell(&format!("zstd -dc {VERSION_1} | {} report - --format json", binary().display()));
    assert_eq!(serde_json::from_str::<Value>(&piped).unwrap(), truth);
}

#[test]
fn events_and_fields_from_a_later_release_are_skipped() {
    let truth = report(VERSION_1.as_ref());
    let event = |what: &str| format!(r#"{{at: "2027-01-01T00:00:00Z", what: {what}}}"#);
    let events = [event(r#"{guard: {pid: 1, action: "cancel"}}"#), event(r#""resumed""#)].join(", ");
    for change in [
        // Maps by pid or by text have no fields, and `what` has its kind as its only key.
        r#"walk(if type == "object" and (has("pid") or has("at") or has("bytes")) then .later = {a: [1]} else . end)"#,
        &format!(
            r#"if has("past") then .past.events += [{events}] elif has("pgmemtrace") then . else .events += [{events}] end"#
        ),
        r#"if has("host") and (has("past") | not) then .trace //= {level: "mmap"} else . end"#,
    ] {
        let changed = after(&format!("jq -c '{change}' plain")).unwrap();
        assert!(changed == truth, "{change}: damaged after {}", changed["damaged_after"]);
    }
    // An event of a known kind that lacks its fields is damage.
    let broken = format!(r#"if has("events") then .events += [{}] else . end"#, event("{death: {}}"));
    assert!(!after(&format!("jq -c '{broken}' plain")).unwrap().list("damaged_after").is_empty());
}

#[test]
fn what_an_older_release_did_not_count_is_unknown() {
    let left_out =
        |report: Value| [report["left_out"]["statements"].as_u64(), report["left_out"]["backends"].as_u64()];
    assert_eq!(left_out(report(VERSION_1.as_ref())), [None, None]);
    assert_eq!(left_out(Cluster::start(&[]).record(&[]).finish()), [Some(0), Some(0)]);
}

#[test]
fn what_is_no_recording_is_refused_with_its_cause() {
    for (script, cause) in [
        ("true", "is empty"),
        ("cat /etc/passwd", "is not a pgmemtrace recording"),
        ("gzip -c plain", "unpack it first"),
        ("iconv -t UTF-16 plain", "converted to UTF-16"),
        ("head -n 2 plain", "holds no intact tick"),
        ("sed 's/^{\"pgmemtrace\":1/{\"pgmemtrace\":2/' plain", "format version 2"),
        ("head -n 3 plain; head -c 140M /dev/zero | tr '\\0' x", "a line of more than 128 MB"),
        (
            "{ head -n 3 plain; head -c 1G /dev/zero | tr '\\0' '\\n'; } | zstd -c",
            "expands more than 1000 times",
        ),
    ] {
        let message = after(script).err().unwrap_or_default();
        assert!(message.contains(cause) && message.lines().count() == 1, "{script}: {message}");
    }
    assert!(refusal(&mut pgmemtrace(["replay", "/no/such/file"])).contains("cannot read /no/such/file"));
    assert!(
        refusal(&mut pgmemtrace(["replay", VERSION_1, "--at", "2001-01-01 10:00"]))
            .contains("outside the recording, which runs from")
    );
}

#[test]
fn damage_costs_only_its_own_segment_and_is_reported() {
    let truth = report(VERSION_1.as_ref());
    for script in [
        "head -c 3000 $whole; printf 'damage'; tail -c +3007 $whole",
        "sed '9s/[0-9]/x/g' plain",
        "head -n 8 plain; printf '[%.0s' {1..500}; echo; tail -n +9 plain",
    ] {
        let damaged = after(script).unwrap();
        assert_eq!((damaged.list("damaged_after").len(), &damaged["at"]), (1, &truth["at"]), "{script}");
        assert_eq!(damaged["cluster"]["ledger"], truth["cluster"]["ledger"]);
    }
    for script in ["head -c -2000 $whole", "head -c -5000 plain"] {
        let cut = after(script).unwrap();
        assert!(
            cut.list("damaged_after").is_empty()
                && cut.text("at") < truth.text("at")
                && cut["since"] == truth["since"],
            "{script}"
        );
    }
}

#[test]
fn from_and_to_narrow_a_report() {
    let whole = report(VERSION_1.as_ref());
    let death = whole["deaths"][0].text("at").replace('T', " ").replace('Z', " UTC");
    let [before, after] =
        ["--to", "--from"].map(|bound| json(&mut pgmemtrace(["report", VERSION_1, bound, &death])));
    assert_eq!((before.list("deaths").len(), after.list("deaths").len()), (0, 1));
    assert!(
        before["since"] == whole["since"]
            && after["at"] == whole["at"]
            && after.text("since") > before.text("at")
    );
}

#[test]
fn a_killed_recorder_leaves_all_that_it_had_seen_and_no_file_is_replaced() {
    let cluster = Cluster::start(&[]);
    for name in ["killed.jsonl", "killed.jsonl.zst"] {
        let (path, mut session) = (cluster.path(name), cluster.session());
        let recorder = Recorder::start(cluster.tool(&["record", "-o"]).arg(&path), &path);
        session.sql("SELECT 1 AS marker");
        let has_it =
            |report: &Value| (report.backend(session.pid)["query"] == "SELECT ? AS marker;").then_some(());
        recorder.wait_for("the statement, in a file that is still being written", has_it);
        kill(recorder.running.pid(), Signal::SIGKILL);
        drop(recorder);
        assert!(has_it(&report(&path)).is_some());

        let bytes = fs::read(&path).unwrap();
        assert!(refusal(cluster.tool(&["record", "-o"]).arg(&path)).contains("already exists"));
        assert_eq!(fs::read(&path).unwrap(), bytes);
    }
    let path = cluster.record(&["--duration", "300ms", "--interval", "100ms"]);
    path.running.output();
    assert_eq!(
        shell(&format!(
            "zstdcat {} | jq -s '.[0].pgmemtrace, (.[2].backends | length > 0), (.[-1].backends[0].born)'",
            path.path.display()
        )),
        "1\ntrue\nnull\n"
    );
}

#[test]
fn a_recording_goes_through_a_pipe_and_ends_with_its_reader() {
    let cluster = Cluster::start(&[]);
    let (tool, data) = (binary(), cluster.data.display());
    let record = format!("set -o pipefail; {} record -D {data} --interval 50ms -o -", tool.display());
    let piped = shell(&format!("{record} --duration 200ms | {} report - --format json", tool.display()));
    assert_eq!(serde_json::from_str::<Value>(&piped).unwrap()["cluster"]["pid"], cluster.pid);
    assert_eq!(shell(&format!("{record} | head -n 1 | jq .pgmemtrace")), "1\n");
    assert!(refusal(&mut cluster.tool(&["--record", "-"])).contains("only `record -o -`"));
    assert!(refusal(&mut cluster.tool(&["record", "-o", "."])).contains("is a directory"));
}

#[test]
fn a_key_frame_that_counts_no_runs_is_shown() {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("no-runs.jsonl");
    let spilled = "if .past then .past.statements[] |= (.runs = 0 | .work.temp_bytes = 100000000) else . end";
    shell(&format!(
        "zstd -dc {VERSION_1} | tac | sed '/^{{\"pgmemtrace\"/q' | tac | jq -c '{spilled}' >{}",
        path.display()
    ));
    let mut replay = Terminal::open(pgmemtrace(["replay"]).arg(&path), 200, 100);
    replay.wait_for("q quit").press("7").wait_for("to temporary files, in 0 runs");
}
