//! A cluster that Debian's Patroni runs, through a switchover and a reinit.

use std::{
    fs,
    net::TcpListener,
    os::unix::fs::{MetadataExt, chown},
    path::Path,
    process::{Command, Stdio},
};

use serde_json::json;

use crate::support::*;

const MEMBERS: [&str; 2] = ["first", "second"];

fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

/// One of Patroni's programs with a member's configuration, in the namespace of `init`.
fn patroni(init: u32, program: &str, home: &Path, member: &str) -> Command {
    let mut command = within(init, "setpriv");
    command
        .args(["--reuid=65534", "--regid=65534", "--clear-groups", "/usr/bin/python3"])
        .arg(unpacked(program));
    command.args((program == "patronictl").then_some("-c")).arg(home.join(format!("{member}.yml")));
    command.env_clear().env("PATH", "/usr/bin").env("HOME", home).env("LANG", "C.UTF-8");
    command.env("PYTHONPATH", cache().join("unpacked/usr/lib/python3/dist-packages"));
    command
}

#[test]
#[ignore = "scripts/test --all installs Patroni"]
fn a_switchover_and_a_reinit_are_followed() {
    let (directory, (_namespace, init)) = (tempfile::tempdir_in("/tmp").unwrap(), empty_namespace());
    let (home, postgres) = (directory.path(), Postgres::usual());
    chown(home, Some(NOBODY), Some(NOBODY)).unwrap();
    let [clients, peers] = [(); 2].map(|()| format!("http://{}", free_address()));
    let mut etcd = within(init, unpacked("etcd"));
    etcd.args(["--enable-v2", "--listen-client-urls", &clients, "--advertise-client-urls", &clients]);
    etcd.args(["--listen-peer-urls", &peers, "--data-dir"]).arg(home.join("etcd"));
    let _etcd = Guard::spawn(etcd.stderr(Stdio::null()));

    let archive = home.join("all");
    let recorder = Running::start(inside(init, &["record", "--all", "--dir"]).arg(&archive), "recording");
    let addresses = MEMBERS.map(|_| free_address());
    let psql = |member: usize| {
        let mut psql = Command::new(postgres.bin.join("psql"));
        psql.arg("-XAtq").arg(format!("postgresql://postgres@{}/postgres", addresses[member]));
        psql
    };
    let wait_until = |member: usize, condition: &str| {
        wait_for(condition, || {
            pause(500);
            (psql(member).args(["-c", &format!("SELECT {condition}")]).output().unwrap().stdout == b"t\n")
                .then_some(())
        })
    };
    let is_streaming = "count(*) = 1 FROM pg_stat_wal_receiver WHERE status = 'streaming'";
    let _members = [(0, "NOT pg_is_in_recovery()"), (1, is_streaming)].map(|(member, is_ready)| {
        let (name, address, api) = (MEMBERS[member], &addresses[member], free_address());
        let configuration = json!({
            "scope": "shop", "name": name,
            "etcd": { "url": clients },
            "restapi": { "listen": api, "connect_address": api },
            "bootstrap": {
                "dcs": { "loop_wait": 1, "postgresql": { "use_pg_rewind": true } },
                "initdb": ["no-sync", "data-checksums", { "auth": "trust" }],
            },
            "postgresql": {
                "listen": address, "connect_address": address, "data_dir": home.join(name), "bin_dir": postgres.bin,
                "authentication": { "superuser": { "username": "postgres" }, "replication": { "username": "postgres" } },
                "parameters": { "unix_socket_directories": home, "fsync": "off" },
                "basebackup": [{ "checkpoint": "fast" }],
            },
        });
        fs::write(home.join(format!("{name}.yml")), configuration.to_string()).unwrap();
        let running = Guard::spawn(patroni(init, "patroni", home, name).stdout(Stdio::null()).stderr(Stdio::null()));
        wait_until(member, is_ready);
        running
    });

    let recording_of = |member: usize| {
        let places = names_in(&archive).into_iter().map(|name| archive.join(name));
        let is_its =
            |place: &Path| report(place)["cluster"].text("data_directory").ends_with(MEMBERS[member]);
        places.into_iter().find(|place| is_its(place))
    };
    // A statement in the member's present run has to reach its one recording.
    let expect_followed = |member: usize, mark: &str| {
        let pid_file = fs::read_to_string(home.join(MEMBERS[member]).join("postmaster.pid")).unwrap();
        let postmaster: u32 = pid_file.lines().next().unwrap().parse().unwrap();
        let place = wait_for(mark, || {
            let is_attached =
                |report: Value| report["cluster"]["pid"] == postmaster && is_fully_attached(&report);
            recording_of(member).filter(|place| is_attached(report(place)))
        });
        run(psql(member).args(["-c", &format!("SELECT length(repeat(version(), 300000)) AS {mark}")]));
        wait_for(mark, || report(&place)["statements"].to_string().contains(mark).then_some(()));
    };
    let patronictl = |arguments: &[&str]| {
        wait_for("Patroni to accept it", || {
            let said = patroni(init, "patronictl", home, "first")
                .args(arguments)
                .arg("--force")
                .output()
                .unwrap()
                .stdout;
            String::from_utf8_lossy(&said).contains("Success").then_some(())
        })
    };
    (0..2).for_each(|member| expect_followed(member, "at_the_start"));

    patronictl(&["switchover", "shop", "--master", "first", "--candidate", "second"]);
    wait_until(1, "NOT pg_is_in_recovery()");
    wait_until(0, is_streaming);
    (0..2).for_each(|member| expect_followed(member, "after_the_switchover"));

    // While the old directory is open, the new one cannot have its inode.
    let old = fs::File::open(home.join("first")).unwrap();
    let before = run(psql(0).args(["-c", "SELECT pg_postmaster_start_time()"]));
    patronictl(&["reinit", "shop", "first"]);
    wait_until(0, &format!("pg_postmaster_start_time() > '{}'", before.trim()));
    wait_until(0, is_streaming);
    assert_ne!(old.metadata().unwrap().ino(), fs::metadata(home.join("first")).unwrap().ino());
    expect_followed(0, "after_the_reinit");

    recorder.stop_inside();
    let clusters = report(&archive);
    assert!(
        clusters.list("clusters").iter().map(|cluster| cluster.list("deaths").len()).eq([0, 0]),
        "{clusters:#}"
    );
    let history = report(&recording_of(0).unwrap());
    ["at_the_start", "after_the_switchover", "after_the_reinit"]
        .iter()
        .for_each(|mark| _ = history.statement(mark));
}
