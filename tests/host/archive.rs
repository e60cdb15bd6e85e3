//! Directories of recordings: rotation, thinning, and what is deleted.

use std::{fs, path::Path};

use crate::support::*;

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
    let mut recorder = Recorder::start(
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
    assert!(recorder.running.wait_for_line("Deleted").contains(own));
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

#[test]
fn thinning_keeps_the_totals() {
    let cluster = Cluster::start(&[]);
    let (directory, mut session) = (cluster.path("archive"), cluster.session());
    let recorder = cluster.record(&["--interval", "50ms"]);
    // A minute with an event stays whole, and attaching is one.
    let script = "if .events then del(.events) else . end";
    for _ in 0..40 {
        cluster.sql("SELECT 1");
        session.sql("SELECT length(repeat(version(), 400000))");
    }
    let (recorded, whole) = (recorder.stop(), cluster.path("whole.jsonl"));
    let thinned = directory.join("recording-20200101T000000.000Z.thin.jsonl.zst");
    shell(&format!(
        "zstdcat {} | jq -c '{script}' >{1}; mkdir {2}; cp {1} {2}/recording-20200101T000000.000Z.jsonl.zst",
        recorded.display(),
        whole.display(),
        directory.display()
    ));
    run(cluster.tool(&["record", "--duration", "100ms", "--max-size", "100kB", "--dir"]).arg(&directory));

    let compared = json(pgmemtrace(["report"]).arg(&thinned).arg("--baseline").arg(&whole));
    for measure in compared["baseline"].list("measures") {
        if ["CPU time", "minor faults", "read"].contains(&measure.text("name")) {
            assert_eq!(measure["current"], measure["baseline"], "{measure}");
        }
    }
    let before = report(&whole);
    let left_out = &compared["left_out"];
    for kind in ["statements", "backends"] {
        assert!(left_out.number(kind) > 0, "{left_out}");
        assert_eq!(compared.list(kind).len() as u64 + left_out.number(kind), before.list(kind).len() as u64);
    }
    // A thinned minute has one time for all its runs.
    let groups = |report: &Value| {
        let mut groups = report.list("statement_groups").to_vec();
        for group in &mut groups {
            group["over_time"] =
                group.list("over_time").iter().map(|step| step.number("runs")).sum::<u64>().into();
        }
        groups
    };
    assert_eq!(groups(&compared), groups(&before));
    let grown = |path: &Path| {
        let folded = run(pgmemtrace(["export", "--format", "folded"]).arg(path));
        folded.lines().map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum::<u64>()
    };
    assert_eq!(grown(&thinned), grown(&whole));
}

/// Puts `count` thinned recordings into `directory`, last written at `modified`.
fn plant(directory: &Path, count: u32, modified: &str) {
    shell(&format!(
        "mkdir -p {0}; cd {0}; for n in $(seq -w 10 {1}); do cp {VERSION_1} recording-20200101T0000$n.000Z.thin.jsonl.zst; done
         touch -d '{modified}' *",
        directory.display(),
        9 + count
    ));
}

#[test]
fn an_age_that_could_mean_seconds_or_months_is_refused_before_anything_is_deleted() {
    let cluster = Cluster::start(&[]);
    let directory = cluster.path("archive");
    plant(&directory, 2, "1 hour ago");
    for (age, advice) in
        [("7", "7d"), ("3M", "minutes or months"), ("3m", "minutes or months"), ("3mo", "write days")]
    {
        let message =
            refusal(cluster.tool(&["record", "--duration", "100ms", "--keep", age, "--dir"]).arg(&directory));
        assert!(message.contains(advice) && names_in(&directory).len() == 2, "{message}");
    }
}

#[test]
fn the_recordings_of_clusters_that_are_gone_expire_and_all_share_one_size() {
    let ((_namespace, first), scratch) = (empty_namespace(), tempfile::tempdir().unwrap());
    let path = |name: &str| scratch.path().join(name);
    for (name, count, modified) in [
        ("5432-1", 2, "8 days ago"),
        ("5432-2", 12, "now"),
        ("5433-3", 2, "1 day ago"),
        ("mine", 1, "1 year ago"),
    ] {
        plant(&path(name), count, modified);
    }
    let each = fs::metadata(VERSION_1).unwrap().len();
    let mut record = inside(first, &["record", "--all", "--max-size", &(8 * each).to_string(), "--dir"]);
    let mut recorder = Running::start(record.arg(scratch.path()), "recording");
    assert!(recorder.wait_for_line("older than --keep").contains("5432-1/recording-"));
    assert!(recorder.wait_for_line("over --max-size").contains("5432-2/recording-20200101T000010"));
    recorder.wait_for_line("its cluster is gone");
    recorder.stop_inside();
    assert_eq!(names_in(scratch.path()), ["5432-2", "5433-3", "mine"]);
    assert_eq!(["5432-2", "5433-3", "mine"].map(|name| names_in(&path(name)).len()), [5, 2, 1]);
}

#[test]
fn a_file_that_cannot_be_deleted_is_reported_and_holds_up_no_other() {
    let ((_namespace, first), cluster) = (empty_namespace(), Cluster::create(&Postgres::usual(), &[]));
    let directory = cluster.path("archive");
    plant(&directory, 3, "1 day ago");
    let stuck = directory.join(&names_in(&directory)[0]);
    // A mount point cannot be deleted. This one is in the test's own mount namespace.
    run(within(first, "mount").arg("--bind").args([&stuck, &stuck]));
    let mut record = inside(first, &["record", "--keep", "16s", "--dir"]);
    let mut recorder = Running::start(record.arg(&directory), "recording");
    assert!(recorder.wait_for_line("Cannot delete").contains(stuck.to_str().unwrap()));
    assert_eq!(names_in(&directory).iter().filter(|name| name.starts_with("recording-2020")).count(), 1);

    run(within(first, "umount").arg(&stuck));
    recorder.wait_for_line(&format!("Deleted {}", stuck.display()));
    recorder.stop_inside();
}
