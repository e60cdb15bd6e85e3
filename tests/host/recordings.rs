//! Recordings as they are written, cut short, passed on and damaged.

use std::{fs, path::Path};

use crate::support::*;

/// It was made by the first release, and every later one has to open it whole.
const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/recordings/version-1.jsonl.zst");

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
    ] {
        assert!(after(script).as_ref() == Ok(&truth), "{script}: {:?}", after(script).err());
    }
    let piped = shell(&format!("zstd -dc {VERSION_1} | {} report - --format json", binary().display()));
    assert_eq!(serde_json::from_str::<Value>(&piped).unwrap(), truth);
}

#[test]
fn what_is_no_recording_is_refused_with_its_cause() {
    for (script, cause) in [
        ("true", "is empty"),
        ("cat /etc/passwd", "is not a pgmemtrace recording"),
        ("jq -cS . plain", "reformatted by another program"),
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
        session.sql("SELECT 77");
        let has_it = |report: &Value| (report.backend(session.pid)["query"] == "SELECT 77;").then_some(());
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

fn names_in(directory: &Path) -> Vec<String> {
    let mut names: Vec<String> = fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

#[test]
fn a_directory_rotates_reads_as_one_and_loses_only_its_own_old_files() {
    let cluster = Cluster::start(&[]);
    let directory = cluster.path("archive");
    fs::create_dir(&directory).unwrap();
    let (own, impostor) =
        ("recording-20200101T000000.000Z.jsonl.zst", "recording-20200102T000000.000Z.jsonl.zst");
    shell(&format!(
        "cd {}; cp {VERSION_1} {own}; echo notes | tee notes.txt >{impostor}; touch -d 2020-01-03 *",
        directory.display()
    ));
    let recorder = Recorder::start(
        cluster.tool(&["record", "--interval", "100ms", "--keep", "1min", "--dir"]).arg(&directory),
        &directory,
    );
    assert!(
        refusal(cluster.tool(&["record", "--dir"]).arg(&directory))
            .contains("another pgmemtrace is recording")
    );
    for megabytes in [20, 30] {
        let files = names_in(&directory).len();
        cluster.sql(&hold_array(megabytes, "NULL"));
        wait_for("another file", || (names_in(&directory).len() > files).then_some(()));
    }
    let report = recorder.finish();
    let names = names_in(&directory);
    assert!(
        !names.contains(&own.to_owned())
            && names.contains(&impostor.to_owned())
            && names.contains(&"notes.txt".to_owned()),
        "{names:?}"
    );
    assert_eq!(
        report.list("statements").iter().filter(|statement| statement.text("query").contains("held")).count(),
        2
    );
    assert_eq!(report.list("backends").iter().filter(|backend| backend["kind"] == "checkpointer").count(), 1);
}

#[test]
fn thinning_keeps_peaks_and_deaths() {
    let cluster = Cluster::start(&[]);
    let directory = cluster.path("archive");
    let plain = zstd::decode_all(fs::File::open(VERSION_1).unwrap()).unwrap();
    fs::create_dir(&directory).unwrap();
    let (whole, thinned) = (
        directory.join("recording-20200101T000000.000Z.jsonl.zst"),
        directory.join("recording-20200101T000000.000Z.thin.jsonl.zst"),
    );
    fs::write(&whole, &plain).unwrap();
    run(cluster
        .tool(&["record", "--duration", "100ms", "--max-size", &(plain.len() / 2).to_string(), "--dir"])
        .arg(&directory));

    let (before, after) = (report(VERSION_1.as_ref()), report(&thinned));
    assert!(!whole.exists());
    let lines = |bytes: &[u8]| bytes.iter().filter(|byte| **byte == b'\n').count();
    assert!(lines(&zstd::decode_all(fs::File::open(&thinned).unwrap()).unwrap()) < lines(&plain));
    for kept in ["/cluster/peak", "/cluster/ledger", "/deaths", "/statements/0", "/events", "/at"] {
        assert_eq!(after.pointer(kept), before.pointer(kept), "{kept}");
    }
}
