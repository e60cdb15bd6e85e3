//! The scripts of tests/incidents and tests/causes as runaways, each under a limit that it outgrows.

use super::{kernel_log::Report, *};

/// What the limit leaves free after a script's setup. Each goes on to take more.
const ROOM: u64 = 64 * MB;

/// What docs/guard.md says that nothing stops: many small connections, and a first block that is larger than the room.
const UNSTOPPABLE: [&str; 3] =
    ["incidents/idle-connections", "incidents/ivfflat-lists", "incidents/pgss-text-file"];

/// Returns what the guard said, and whether the script ended in a kill.
fn play(reproducer: &Reproducer, is_guarded: bool) -> (String, bool) {
    let cgroup = Cgroup::unlimited(&format!("{}-{is_guarded}", reproducer.name.replace('/', "-")));
    // On a disk, the server's files are page cache and not memory that it holds.
    let _disk = Disk::under_clusters();
    let (cluster, mut player) = reproducer.resume(&cgroup.wrapper());
    let _code = pin_code(cluster.pid);
    let mut bystander = cluster.session();
    bystander.sql("SET application_name = bystander; BEGIN; CREATE TABLE kept AS SELECT 1");
    cgroup.set("memory.max", cgroup.unreclaimable() + ROOM);

    let recorder = is_guarded.then(|| cluster.record(&["--guard"]));
    Report::clear();
    player.play(reproducer.setup_and_work().1);
    let said = recorder.map_or_else(String::new, |recorder| {
        let report = recorder.finish();
        let summaries = report.list("events").iter().map(|event| event.text("summary"));
        let lines = summaries.filter(|summary| summary.contains("guard"));
        lines.map(|line| format!("  {}\n", line.split(". Statement").next().unwrap())).collect()
    });
    print!("{said}");
    assert!(has_killed() || bystander.sql("COMMIT; TABLE kept") == "1");
    (said, has_killed())
}

fn check_each(check: impl Fn(&Reproducer) + std::panic::RefUnwindSafe) {
    let wanted = std::env::var("PGMEMTRACE_REPRODUCERS").unwrap_or_default();
    let all = Reproducer::all().into_iter().filter(Reproducer::is_a_runaway);
    let chosen = all.filter(|reproducer| wanted.split(',').any(|part| reproducer.name.contains(part)));
    let failed = chosen.filter(|reproducer| {
        println!("{}", reproducer.name);
        remove_leftover_segments();
        std::panic::catch_unwind(|| check(reproducer)).is_err()
    });
    assert_eq!(Vec::from_iter(failed.map(|reproducer| reproducer.name)), [""; 0]);
}

#[test]
fn alone_the_guard_prevents_each_kill_that_can_be_prevented() {
    check_each(|reproducer| {
        let (said, has_killed) = play(reproducer, true);
        assert_eq!(has_killed, UNSTOPPABLE.contains(&reproducer.name.as_str()), "{}", kernel_messages());
        assert!(!said.is_empty() && !said.contains("not the cause"));
    });
}

#[test]
fn alone_each_reproducer_ends_in_a_kill_without_the_guard() {
    let libraries = shell(&format!("ldd {} {}", module("llvmjit"), module("plpython3")));
    let is_large =
        |word: &&str| ["/libLLVM", "/libpython", "/libxml2"].iter().any(|name| word.contains(name));
    let _code = pin(libraries.split_whitespace().filter(is_large));
    check_each(|reproducer| assert!(play(reproducer, false).1));
}
