//! Processes, files and links that are not what they claim to be.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    process::Command,
};

use crate::support::*;

/// Does all that a postmaster can be seen to do from outside.
const LOOK_ALIKE: &str = r#"
#include <signal.h>
#include <stdio.h>
#include <unistd.h>
static void ignore(int signal) {}
int main(int count, char **arguments) {
    int caught[] = { SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGCHLD };
    for (int i = 0; i < 7; i++) signal(caught[i], ignore);
    chdir(arguments[1]);
    FILE *file = fopen("postmaster.pid", "wx");
    if (file) fprintf(file, "%d\n%s\n0\n5432\n", getpid(), arguments[1]), fclose(file);
    fclose(fopen("ready", "w"));
    for (;;) pause();
}"#;

const ROOTS_OWN: &str = "for root's eyes only";

/// Makes `path` something that must not be read, or not read whole.
fn booby_trap(path: &Path, kind: &str) {
    let secret = path.with_file_name("secret");
    fs::write(&secret, ROOTS_OWN).unwrap();
    fs::set_permissions(&secret, fs::Permissions::from_mode(0o600)).unwrap();
    let _ = fs::remove_file(path);
    match kind {
        "link" => symlink(&secret, path).unwrap(),
        "device" => symlink("/dev/zero", path).unwrap(),
        "fifo" => nix::unistd::mkfifo(path, nix::sys::stat::Mode::all()).unwrap(),
        _ => fs::File::create(path).unwrap().set_len(1 << 40).unwrap(),
    }
}

const TRAPS: [&str; 4] = ["link", "device", "fifo", "sparse"];

/// So that a tool which reads without end fails the test, and does not harm the machine.
fn bounded(mut prlimit: Command, arguments: &[&str]) -> Command {
    prlimit
        .args(["--data=1000000000", "timeout", "--foreground", "-k1", "150"])
        .arg(binary())
        .args(arguments);
    prlimit
}

#[test]
fn look_alikes_are_passed_over_and_their_files_are_not_read() {
    let (_namespace, first) = empty_namespace();
    let real = cluster_within(first, &[]).started();
    let program = real.compile("postgres", LOOK_ALIKE, &[]);
    let mut fakes = Vec::new();
    for (file, kind) in
        ["PG_VERSION", "postmaster.pid"].into_iter().flat_map(|file| TRAPS.map(|kind| (file, kind)))
    {
        let directory = real.path(&format!("{file}-{kind}"));
        shell(&format!("install -d -o nobody {}", directory.display()));
        booby_trap(&directory.join(file), kind);
        fakes.push(Guard::spawn(within(first, "setpriv").arg("--reuid=65534").args([&program, &directory])));
        wait_for("the look-alike", || directory.join("ready").exists().then_some(()));
    }

    let tool = |arguments: &[&str]| bounded(within(first, "prlimit"), arguments);
    let snapshot = json(&mut tool(&["snapshot"]));
    assert_eq!(snapshot["cluster"].text("data_directory"), real.data.to_str().unwrap());
    let named = refusal(tool(&["snapshot", "-D"]).arg(real.path("PG_VERSION-link")));
    assert!(named.contains("its binary is not PostgreSQL"), "{named}");

    let directory = real.path("all");
    let all = tool(&["record", "--all", "--duration", "1s", "--dir"]).arg(&directory).output().unwrap();
    let log = String::from_utf8(all.stderr).unwrap();
    assert!(
        all.status.success() && log.contains("1 cluster,") && log.matches("is not recorded").count() == 4,
        "{log}"
    );
    assert_eq!(names_in(&directory).len(), 1);
    assert!(!(log + &shell(&format!("zstdcat {}/*/*", directory.display()))).contains(ROOTS_OWN));
}

#[test]
fn a_real_servers_version_file_is_read_only_if_it_is_a_small_file_of_its_own() {
    // Without its banner, the version has to come from the data directory.
    let cluster = Cluster::create(&Postgres::usual(), &[]).on_own_binary("postgres");
    cluster.misspell_in_binary(|bytes| memchr::memmem::find(bytes, b"postgres (PostgreSQL) "));
    let cluster = cluster.started();
    let snapshot =
        || json(&mut bounded(Command::new("prlimit"), &["snapshot", "--pid", &cluster.pid.to_string()]));
    assert_eq!(snapshot()["cluster"]["version"], cluster.postgres.major.to_string());
    for kind in TRAPS {
        booby_trap(&cluster.data.join("PG_VERSION"), kind);
        assert_eq!(snapshot()["cluster"]["version"], Value::Null, "{kind}");
    }
}

#[test]
fn one_user_cannot_crowd_out_anothers_cluster() {
    let (_namespace, first) = empty_namespace();
    let greedy = [(); 3].map(|()| cluster_within(first, &[]).started());
    let directory = greedy[0].path("all");
    let mut record = inside(first, &["record", "--all", "--max-clusters", "2", "--dir"]);
    let mut recorder = Running::start(record.arg(&directory), "recording");
    assert!(recorder.first_line.contains("2 clusters"));
    recorder.wait_for_line("is not recorded: --max-clusters is 2");

    let real = cluster_within(first, &["cluster_name = real"]);
    shell(&format!("chown -R daemon {}", real.home.path().display()));
    let as_daemon = real.wrapper.replace(r#""$@""#, r#""${@/65534/$(id -u daemon)}""#);
    let _real = real.wrapped(&as_daemon).started();
    recorder.wait_for_line("to make room");
    recorder.wait_for_line("  real  ");
    recorder.stop_inside();
}

#[test]
fn a_library_that_is_overwritten_or_truncated_does_not_kill_the_recorder() {
    let cluster = Cluster::start(&[]);
    let grow = "memset(malloc(5000000), 1, 5000000);";
    let library = cluster.c_function("first", "", grow);
    let replacement = cluster.c_function("second", "", &format!("{} {grow}", "getpid();".repeat(3000)));
    let recorder = cluster.record(&["--interval", "100ms"]);
    let has_frame = |name: &str| {
        let frame = format!(";{name};");
        wait_for(name, || {
            run(pgmemtrace(["export", "--format", "folded"]).arg(&recorder.path))
                .contains(&frame)
                .then_some(())
        });
    };
    let mut session = cluster.session();
    session.sql("SELECT first()");
    has_frame("first");

    // The stacks of this call are unwound only after the file has lost its contents.
    kill(recorder.running.pid(), Signal::SIGSTOP);
    session.sql("SELECT first()");
    let mut other = cluster.session();
    other.sql("SELECT first()");
    fs::File::create(&library).unwrap();
    kill(recorder.running.pid(), Signal::SIGCONT);
    recorder.wait_for("the statements", |report| {
        (report.list("statements").iter().filter(|run| run.text("query").contains("first()")).count() == 3)
            .then_some(())
    });

    // Their code is gone, so they could not even exit cleanly.
    kill(session.pid, Signal::SIGKILL);
    recorder.wait_for("recovery", |report| {
        report.list("events").iter().any(|event| event["kind"] == "recovered").then_some(())
    });
    fs::copy(&replacement, &library).unwrap();
    let create =
        format!("CREATE FUNCTION again() RETURNS void LANGUAGE c AS '{}', 'second'", library.display());
    wait_for("the server", || {
        cluster.psql().args(["-c", &create]).output().unwrap().status.success().then_some(())
    });
    let mut session = cluster.session();
    session.sql("SELECT again()");
    has_frame("second");
    recorder.finish();
}

#[test]
fn the_demo_writes_through_no_link_that_its_server_made() {
    let cluster = Cluster::create(&Postgres::usual(), &[]);
    let (programs, victim) = (cluster.path("bin"), cluster.path("victim"));
    fs::write(&victim, ROOTS_OWN).unwrap();
    let (real, victim_name) = (cluster.postgres.bin.display(), victim.display());
    shell(&format!(
        "mkdir {0}; cd {0}; ln -s {real}/postgres {real}/psql .
         printf '#!/bin/sh\\nln -s {victim_name} log\\nexec {real}/initdb \"$@\"\\n' >initdb; chmod 755 initdb",
        programs.display()
    ));
    assert!(run(pgmemtrace(["demo", "--duration", "100ms"]).env("PATH", &programs)).contains("checkpointer"));
    assert_eq!(fs::read_to_string(&victim).unwrap(), ROOTS_OWN);
}
