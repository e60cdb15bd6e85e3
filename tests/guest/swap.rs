//! Backends whose memory is in swap.

use super::*;

/// Leaves the backend stopped: an idle one wakes by itself to flush its statistics, which brings pages back.
/// The others are frozen while the limit is low: one that ran would go on reclaiming after it was raised.
fn swap_out(cgroup: &Cgroup, backend: u32) {
    kill(backend, Signal::SIGSTOP);
    cgroup.set("cgroup.freeze", 1);
    wait_for("the freeze", || {
        fs::read_to_string(cgroup.0.join("cgroup.events")).unwrap().contains("frozen 1").then_some(())
    });
    wait_for("swapping", || {
        cgroup.set("memory.high", 20 * MB);
        (proc_bytes(backend, "status", "VmSwap") > 100 * MB).then_some(())
    });
    cgroup.set("memory.high", 400 * MB);
    cgroup.set("cgroup.freeze", 0);
}

/// Not just anywhere: nothing can call off a read that the process has already decided on.
fn stop_after_a_read(process: &procfs::process::Process) {
    let pread = format!("{} ", libc::SYS_pread64);
    loop {
        kill(process.pid as u32, Signal::SIGSTOP);
        let threads: Vec<_> = process.tasks().unwrap().flatten().collect();
        wait_for("the stop", || {
            threads.iter().all(|thread| thread.stat().unwrap().state == 'T').then_some(())
        });
        let mut calls = threads.iter().map(|thread| format!("/proc/{}/syscall", thread.tid));
        if calls.any(|call| fs::read_to_string(call).unwrap().starts_with(&pread)) {
            return;
        }
        kill(process.pid as u32, Signal::SIGCONT);
        pause(1);
    }
}

#[test]
fn pages_that_go_to_swap_in_the_middle_of_an_inspection_stay_there() {
    let (_swap, cgroup) = (Swap::on(), Cgroup::new("midway", 400));
    let cluster = cgroup.cluster(&[]);
    let mut session = cluster.session();
    cluster.hold(&mut session, 120);
    let mut snapshot =
        Guard::spawn(cluster.tool(&["snapshot", "--no-bpf"]).stdout(std::process::Stdio::null()));
    // Only the walk of that backend's 10,000 blocks reads so often. It is held there, as on a loaded machine.
    let tool = procfs::process::Process::new(snapshot.0.id() as i32).unwrap();
    while tool.io().unwrap().syscr < 5000 {
        assert!(snapshot.0.try_wait().unwrap().is_none(), "the walk was missed");
    }
    stop_after_a_read(&tool);
    swap_out(&cgroup, session.pid);

    let before = proc_bytes(session.pid, "status", "VmSwap");
    kill(snapshot.0.id(), Signal::SIGCONT);
    assert!(snapshot.0.wait().unwrap().success());
    let after = proc_bytes(session.pid, "status", "VmSwap");
    kill(session.pid, Signal::SIGCONT);
    assert_eq!(after, before);
}

#[test]
fn a_swapped_backend_keeps_its_size_and_looking_leaves_it_in_swap() {
    let (_swap, cgroup) = (Swap::on(), Cgroup::new("swap", 400));
    let cluster = cgroup.cluster(&[]);
    let (mut session, recorder) = (cluster.session(), cluster.record(&[]));
    session.sql(&retain(120));
    let (pid, size) = (session.pid, session.private());
    recorder.wait_for("a ledger", |report| {
        report.backend(pid)["ledger"]["retained_bytes"].as_u64().filter(|bytes| *bytes > 100 * MB)
    });
    swap_out(&cgroup, pid);

    let swapped = || proc_bytes(pid, "status", "VmSwap");
    let before = swapped();
    let snapshot = cluster.snapshot();
    assert_eq!(swapped(), before);
    assert_near("swap", snapshot.backend(pid).number("swap_bytes"), before, MB);
    assert_near("private", snapshot.backend(pid).number("private_bytes"), size, MB);
    assert!(snapshot.warnings().contains(&"swapped"), "{:#}", snapshot["findings"]);
    // If the kernel has left the pages with the bookkeeping in memory, the ledger can be had all the same.
    let backend = snapshot.backend(pid);
    let free_in_swap = backend["ledger"]["malloc"]["free_swapped_bytes"].as_u64();
    assert!(backend.text("unreadable").contains("in swap") || free_in_swap > Some(90 * MB), "{backend:#}");
    recorder
        .wait_for("the swap", |report| (report.backend(pid).number("swap_bytes") > 100 * MB).then_some(()));
    assert!(
        recorder.finish().backend(pid)["ledger"].number("retained_bytes") > 100 * MB && swapped() == before
    );
    kill(pid, Signal::SIGCONT);
}

#[test]
fn a_thrashing_cgroup_is_shown_and_not_probed() {
    let (_swap, cgroup) = (Swap::on(), Cgroup::new("thrash", 100));
    let cluster = cgroup.cluster(&[]);
    let session = cluster.session();
    let _hog = cgroup.spawn("exec dd if=/dev/zero of=/dev/null bs=150M status=none");
    wait_for("thrashing", || cluster.snapshot().finding("thrashing").map(drop));
    Terminal::open(&cluster.tool(&[]), 120, 40).wait_for("checkpointer").press("7").wait_for("is thrashing");
    assert!(
        refusal(&mut pgmemtrace(["trace", "--backend", &session.pid.to_string()]))
            .contains("under memory pressure")
    );
}
