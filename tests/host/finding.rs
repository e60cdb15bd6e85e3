//! Finding the cluster, and keeping up with it.

use std::{fs, os::unix::process::CommandExt, process::Command};

use nix::sys::{
    ptrace,
    wait::{WaitPidFlag, waitpid},
};

use crate::support::*;

#[test]
fn each_way_of_naming_a_cluster_finds_it_or_says_what_to_do() {
    let (_namespace, first) = empty_namespace();
    assert!(refusal(&mut inside(first, &["snapshot"])).contains("no PostgreSQL server is running"));

    let one = cluster_within(first, &["cluster_name = one"]).on_own_binary("renamed").started();
    let session = one.session();
    for target in [
        &[][..],
        &["--pid-of", "postmaster"],
        &["--pid-of", "renamed"],
        &["--pid", &session.pid.to_string()],
        &["-D", one.data.to_str().unwrap()],
    ] {
        let snapshot = json(inside(first, &["snapshot"]).args(target));
        assert_eq!(snapshot.backend(session.pid)["query"], "SELECT pg_backend_pid();", "{target:?}");
        assert_eq!(snapshot["cluster"]["missing"], serde_json::json!([]));
    }

    let two = cluster_within(first, &["cluster_name = two"]).started();
    let several = refusal(&mut inside(first, &["snapshot", "--pid-of", "postmaster"]));
    assert!(
        ["2 clusters", "--pid ", "cluster_name one", "cluster_name two", two.data.to_str().unwrap()]
            .iter()
            .all(|part| several.contains(part)),
        "{several}"
    );
    assert!(
        refusal(&mut inside(first, &["snapshot", "--pid", "1"]))
            .contains("process 1 (sleep) is not part of a PostgreSQL server")
    );
    assert!(refusal(&mut inside(first, &["snapshot", "--pid", "4000000"])).contains("there is no process"));
    assert!(
        refusal(&mut inside(first, &["snapshot", "-D", "/etc"])).contains("/etc is not a data directory")
    );
    let unmade = one.path("unmade.jsonl");
    refusal(inside(first, &["record", "-o"]).arg(&unmade));
    assert!(!unmade.exists());
}

#[test]
fn tracing_takes_root_and_reading_a_recording_does_not() {
    let cluster = Cluster::start(&[]);
    let (copy, path) = (cluster.path("pgmemtrace"), cluster.path("mine.jsonl"));
    run(Command::new("cp").arg(binary()).arg(&copy));
    run(cluster
        .tool(&["record", "--duration", "100ms", "-o"])
        .arg(&path)
        .env("SUDO_UID", "65534")
        .env("SUDO_GID", "65534"));
    assert_eq!(shell(&format!("stat -c '%a %u %g' {}", path.display())), "600 65534 65534\n");

    let as_nobody = |arguments: &[&str]| {
        let mut command = Command::new(&copy);
        command.uid(NOBODY).gid(NOBODY).args(arguments);
        command
    };
    assert_eq!(
        refusal(as_nobody(&["snapshot", "-D"]).arg(&cluster.data)),
        "pgmemtrace: tracing takes root: run it with sudo\n"
    );
    assert!(run(as_nobody(&["replay"]).arg(&path)).contains("checkpointer"));
}

#[test]
fn a_container_whose_binary_and_libc_were_deleted_shows_both_pids() {
    let cluster = Cluster::create(&Postgres::usual(), &[])
        .wrapped(CONTAINER)
        .on_own_binary("postgres")
        .on_own_libc()
        .started();
    fs::remove_file(&cluster.binary).unwrap();
    fs::remove_file(cluster.path("lib/libc.so.6")).unwrap();
    let mut session = cluster.session();
    let recorder = cluster.record(&[]);
    session.sql(&retain(40));

    let snapshot = cluster.snapshot();
    let backend =
        snapshot.list("backends").iter().find(|backend| backend["container_pid"] == session.pid).unwrap();
    let pid = backend.number("pid") as u32;
    assert!(children(cluster.pid).contains(&pid) && pid != session.pid);
    assert_eq!((backend.text("user"), &backend["ledger"]["estimated"]), ("postgres", &Value::Bool(false)));
    assert_eq!(recorder.finish().statement("held")["pid"], pid);
    assert!(
        trace_calls(pid, "malloc", || drop(session.sql(&hold_array(1, "NULL"))))["calls"].number("malloc")
            > 80
    );
    assert!(run(&mut cluster.tool(&["doctor"])).contains("(1 inside)"));
}

#[test]
fn the_first_statement_of_a_slow_starter_is_seen_however_long_the_interval() {
    let mut cluster = Cluster::create(&Postgres::usual(), &[]);
    let gate = cluster.path("gate");
    // A preloaded library runs after the pid file is written, and before shared memory is made.
    let source = format!(
        "#include \"postgres.h\"\n#include \"fmgr.h\"\n#include <unistd.h>
         PG_MODULE_MAGIC; void _PG_init(void) {{ while (access({gate:?}, F_OK)) usleep(10000); }}"
    );
    cluster.preload(&source);
    let recorder = cluster.record(&["--interval", "1h"]);
    let path = recorder.path.clone();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            wait_for("the attachment", || report(&path)["cluster"]["pid"].as_u64());
            fs::write(&gate, "").unwrap();
        });
        cluster.launch();
    });
    recorder.wait_for("the status entries", |report| is_fully_attached(report).then_some(()));
    cluster.sql("SELECT length(repeat(version(), 300000)) AS first_of_all");
    assert!(recorder.finish().statement("first_of_all").number("peak_bytes") > 20 * MB);
}

#[test]
fn it_waits_for_a_cluster_and_follows_it_through_crashes_and_restarts() {
    let mut cluster = Cluster::create(&Postgres::usual(), &[]);
    let recorder = cluster.record(&["--interval", "200ms"]);
    assert!(recorder.running.first_line.contains("waiting"));
    let seen = |pid: u32| {
        recorder.wait_for("a backend", |report| {
            report
                .list("backends")
                .iter()
                .any(|backend| backend["pid"] == pid && backend["state"] == "idle")
                .then_some(())
        })
    };
    let recovered = |count| {
        recorder.wait_for("recovery", |report| {
            (report.list("events").iter().filter(|event| event["kind"] == "recovered").count() == count)
                .then_some(())
        })
    };
    cluster.launch();

    let mut victims = Vec::new();
    for (signal, count) in [(Signal::SIGKILL, 1), (Signal::SIGSEGV, 2)] {
        let mut session = cluster.session();
        seen(session.pid);
        cluster.hold(&mut session, 30);
        kill(session.pid, signal);
        recovered(count);
        cluster.wait_until_ready();
        victims.push(session.pid);
    }
    cluster.stop(Signal::SIGINT);
    cluster.launch();
    let session = cluster.session();
    seen(session.pid);

    let report = recorder.finish();
    assert_eq!(report["cluster"]["pid"], cluster.pid);
    assert_eq!(report.list("deaths").len(), 2);
    for ((death, pid), cause) in report.list("deaths").iter().zip(victims).zip(["killed", "crash"]) {
        assert_eq!(
            (death.number("pid"), death.text("cause"), &death["sender"]["pid"]),
            (pid.into(), cause, &std::process::id().into())
        );
        assert!(death.text("query").contains("held") && death.number("private_bytes") > 30 * MB);
        assert_eq!(death["contexts"][0]["name"], "expanded array");
        assert!(!death["recovered"].is_null() && !death.list("others").is_empty());
    }
}

#[test]
fn a_reused_pid_is_another_backend() {
    let cluster = Cluster::create(&Postgres::usual(), &[]).wrapped(CONTAINER).started();
    let path = cluster.path("inside.jsonl");
    let recorder =
        Recorder::start(inside(cluster.pid, &["record", "--interval", "1h", "-o"]).arg(&path), &path);
    let mut first = cluster.session();
    let pid = first.pid;
    first.sql(&retain(30));
    let others = children(cluster.pid).len() - 1;
    drop(first);
    wait_for("the backend to exit", || (children(cluster.pid).len() <= others).then_some(()));
    // The counter is this test's own PID namespace's.
    shell(&format!(
        "nsenter --pid --mount --target {} --no-fork sh -c '/bin/echo {} >/proc/sys/kernel/ns_last_pid; true'",
        cluster.pid,
        pid - 1
    ));
    let second = cluster.session();
    assert_eq!(second.pid, pid);

    recorder.running.stop_inside();
    let report = report(&path);
    let peaks: Vec<u64> = report
        .list("backends")
        .iter()
        .filter(|backend| backend["pid"] == pid)
        .map(|backend| backend.number("peak_private_bytes"))
        .collect();
    assert!(matches!(peaks[..], [large, small] if large > 30 * MB && small < 10 * MB), "{peaks:?}");
}

#[test]
fn doctor_says_what_a_kernel_without_btf_needs() {
    let cluster = Cluster::start(&[]);
    // In a mount namespace of its own.
    let hidden = r#"mount -t tmpfs none /sys/kernel/btf; exec "$@""#;
    let mut doctor = Command::new("unshare");
    let output = doctor
        .args(["--mount", "sh", "-ec", hidden, "-"])
        .arg(binary())
        .args(["doctor", "-D"])
        .arg(&cluster.data)
        .output()
        .unwrap();
    assert!(
        !output.status.success() && String::from_utf8_lossy(&output.stdout).contains("CONFIG_DEBUG_INFO_BTF"),
        "{output:?}"
    );
}

fn has_backend(report: &Value, pid: u32) -> Option<()> {
    report.list("backends").iter().any(|backend| backend["pid"] == pid).then_some(())
}

#[test]
fn a_data_directory_that_is_replaced_is_followed_however_the_cluster_was_named() {
    let mut cluster = Cluster::start(&[]);
    let (by_pid, pid) = (cluster.path("by-pid.jsonl"), cluster.pid.to_string());
    let mut recorders = [
        cluster.record(&["--interval", "200ms"]),
        Recorder::start(
            pgmemtrace(["record", "--interval", "200ms", "--pid", &pid, "-o"]).arg(&by_pid),
            &by_pid,
        ),
    ];
    for old in ["first", "second"] {
        cluster.stop(Signal::SIGINT);
        // The old one stays, so that its inode is not used again.
        fs::rename(&cluster.data, cluster.path(old)).unwrap();
        pause(300);
        run(Command::new("cp").arg("-a").arg(cluster.path(old)).arg(&cluster.data));
        cluster.launch();
        let session = cluster.session();
        for recorder in &mut recorders {
            recorder.wait_for("the new cluster", |report| has_backend(report, session.pid));
            recorder.running.wait_for_line("exited");
            recorder.running.wait_for_line(&format!("Attached to postmaster {}", cluster.pid));
        }
    }
}

#[test]
fn a_failed_attach_is_reported_and_tried_again() {
    let mut cluster = Cluster::create(&Postgres::usual(), &[]).on_own_binary("postgres").started();
    let mut recorder = cluster.record(&["--interval", "200ms"]);
    let whole = fs::read(&cluster.binary).unwrap();
    // Without its table of sections a binary still runs, and its symbols cannot be found.
    let without_sections = [&whole[..60], &[0; 4], &whole[64..]].concat();
    cluster.stop(Signal::SIGINT);
    fs::write(&cluster.binary, without_sections).unwrap();
    cluster.launch();
    assert!(recorder.running.wait_for_line("Cannot attach").contains("no table of sections"));
    let shown = run(pgmemtrace(["replay"]).arg(&recorder.path));
    assert!(shown.contains("Cannot attach") && !shown.contains("is down"), "{shown}");

    cluster.stop(Signal::SIGINT);
    fs::write(&cluster.binary, whole).unwrap();
    cluster.launch();
    let session = cluster.session();
    recorder.wait_for("the cluster", |report| has_backend(report, session.pid));
    assert!(recorder.finish()["cluster"]["unreadable"].is_null());
}

#[test]
fn a_blocked_inspector_is_reported_and_replaced() {
    let cluster = Cluster::start(&[]);
    let mut recorder = cluster.record(&["--interval", "10ms"]);
    let threads = procfs::process::Process::new(recorder.running.pid() as i32).unwrap().tasks().unwrap();
    let inspector = threads.flatten().find(|thread| thread.stat().unwrap().comm == "inspector").unwrap();
    let id = nix::unistd::Pid::from_raw(inspector.tid);
    // Held as it opens a file, which is where a file system that hangs would hold it.
    ptrace::seize(id, ptrace::Options::PTRACE_O_TRACESYSGOOD).and_then(|()| ptrace::interrupt(id)).unwrap();
    let call = format!("/proc/{}/task/{id}/syscall", recorder.running.pid());
    loop {
        waitpid(id, Some(WaitPidFlag::__WALL)).unwrap();
        if fs::read_to_string(&call).unwrap().starts_with(&format!("{} ", libc::SYS_openat)) {
            break;
        }
        ptrace::syscall(id, None).unwrap();
    }
    recorder.running.wait_for_line("is blocked");

    let mut session = cluster.session();
    session.sql(&retain(40));
    recorder.wait_for("a ledger", |report| {
        has_backend(report, session.pid)?;
        report.backend(session.pid)["ledger"]["retained_bytes"].as_u64().filter(|bytes| *bytes > 35 * MB)
    });
    ptrace::detach(id, None).unwrap();
    recorder.finish();
}

#[test]
fn verbose_logs_each_step_of_attaching_and_names_the_check_that_failed() {
    let cluster = Cluster::create(&Postgres::usual(), &[]).on_own_binary("postgres");
    // As in a fork that has renamed the root of its contexts.
    cluster.misspell_in_binary(|bytes| memchr::memmem::rfind(bytes, b"TopMemoryContext\0"));
    let cluster = cluster.started();
    let log = |before: &[&str], after: &[&str]| {
        let output =
            pgmemtrace(before).args(["snapshot", "-D"]).arg(&cluster.data).args(after).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    };
    assert_eq!(log(&[], &[]), "");
    for log in [log(&["--verbose"], &[]), log(&[], &["--verbose"])] {
        for step in [
            "loading the hooks",
            "is read with the layout of",
            "found its status entries",
            "which is glibc",
            "failed check: the root is TopMemoryContext",
            "attached",
        ] {
            assert!(log.contains(step), "{step}: {log}");
        }
    }
    assert!(refusal(&mut pgmemtrace(["--interval", "5s", "snapshot"])).contains("--interval comes before"));
}
