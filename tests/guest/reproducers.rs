//! The scripts of tests/incidents and tests/causes as runaways, each under a limit that it outgrows.

use super::{kernel_log::Report, *};

/// What the limit leaves free after a script's setup. Each goes on to take more.
const ROOM: u64 = 64 * MB;

/// Returns the guard's report, or nothing if the script ended in a kill.
fn play(reproducer: &Reproducer, is_guarded: bool) -> Option<Value> {
    let cgroup = Cgroup::unlimited(&format!("{}-{is_guarded}", reproducer.name.replace('/', "-")));
    // On a disk, the server's files are page cache and not memory that it holds.
    let _disk = Disk::under_clusters();
    let cluster = cgroup.cluster(reproducer.header("server").as_slice());
    let ((setup, work), mut player) = (reproducer.setup_and_work(), Player::open(&cluster, None));
    let _code = pin_code(cluster.pid);
    player.play(setup).expect("the setup succeeds");
    cluster.wait_until_true("count(*) = 2 FROM pg_stat_activity WHERE application_name = 'psql'");
    let mut bystander = cluster.session();
    bystander.sql("SET application_name = bystander; BEGIN; CREATE TABLE kept AS SELECT 1");
    cgroup.set("memory.max", cgroup.unreclaimable() + ROOM);

    let recorder = is_guarded.then(|| cluster.record(&["--guard"]));
    Report::clear();
    player.play(work);
    let report = recorder.map_or(Value::Null, Recorder::finish);
    for event in report["events"].as_array().into_iter().flatten() {
        println!("  {}", event.text("summary"));
    }
    if has_killed() {
        return None;
    }
    assert_eq!(bystander.sql("COMMIT; TABLE kept"), "1");
    Some(report)
}

fn check(reproducer: &Reproducer) {
    println!("{}", reproducer.name);
    assert!(play(reproducer, false).is_none(), "it ends in no kill without the guard");
    let report = play(reproducer, true).expect("the guard prevents the kill");
    assert!(!report.list("interventions").is_empty());
    remove_leftover_segments();
}

#[test]
fn alone_each_reproducer_ends_in_a_kill_only_without_the_guard() {
    let wanted = std::env::var("PGMEMTRACE_REPRODUCERS").unwrap_or_default();
    let all = ["incidents", "causes"].into_iter().flat_map(Reproducer::all_in);
    let chosen = all.filter(|reproducer| wanted.split(',').any(|part| reproducer.name.contains(part)));
    let failed = chosen.filter(|reproducer| std::panic::catch_unwind(|| check(reproducer)).is_err());
    assert_eq!(Vec::from_iter(failed.map(|reproducer| reproducer.name)), [""; 0]);
}
