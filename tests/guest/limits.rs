//! Swap, page cache, huge pages, containers and a full disk.

use super::*;

struct Swap;

impl Swap {
    fn on() -> Self {
        only_in_a_guest();
        shell("mkswap -q /dev/vda; swapon /dev/vda");
        Self
    }
}

impl Drop for Swap {
    fn drop(&mut self) {
        shell("swapoff /dev/vda");
    }
}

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
    // Only the walk of that backend's blocks reads so much. It is held there, as on a loaded machine.
    let tool = procfs::process::Process::new(snapshot.0.id() as i32).unwrap();
    while tool.io().unwrap().rchar < 20 * MB {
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

#[test]
fn page_cache_raises_no_alarm_and_real_growth_does() {
    let cgroup = Cgroup::new("cache", 200);
    let cluster = cgroup.cluster(&[]);
    let recorder = cluster.record(&[]);
    // A device's pages stay cached for as long as it is open.
    let _reader =
        cgroup.spawn("exec </dev/vda; dd of=/dev/null bs=1M count=300 status=none; exec sleep 3600");
    let used = || fs::read_to_string(cgroup.0.join("memory.current")).unwrap().trim().parse::<u64>().unwrap();
    wait_for("a full cgroup", || (used() > 190 * MB).then_some(()));
    pause(3000);
    let report = recorder.finish();
    assert!(
        report.warnings().is_empty() && report["cluster"].number("headroom_bytes") > 150 * MB,
        "{:#}",
        report["findings"]
    );

    let (recorder, mut session, mut innocent) = (cluster.record(&[]), cluster.session(), cluster.session());
    cluster.hold(&mut innocent, 3);
    session.send("DO $$ DECLARE held text[]; line text := repeat('x', 12000); BEGIN FOR i IN 1..13000 LOOP
        held[i] := line; IF i > 10500 AND i % 100 = 0 THEN PERFORM pg_sleep(0.5); END IF; END LOOP; PERFORM pg_sleep(3600); END $$");
    let forecast = recorder.wait_for("a forecast", |report| {
        report
            .finding("near-limit")
            .filter(|finding| finding.text("summary").contains("lasts about"))
            .and(Some(report.clone()))
    });
    let first = &forecast["findings"][0];
    assert_eq!(
        (first.text("id"), first.text("severity"), &forecast.finding("near-limit").unwrap()["pids"][0]),
        ("function-variables", "critical", &session.pid.into())
    );
    assert_eq!(first["sql"], format!("SELECT pg_cancel_backend({});", session.pid));
    cluster.sql(first.text("sql"));
    assert!(session.receive().unwrap_err().contains("canceling statement"));
}

/// A file system with a page cache: the guest's own files are all in memory.
struct Disk;

impl Disk {
    fn mount() -> Self {
        only_in_a_guest();
        shell(
            r#"modprobe -d "$PGMEMTRACE_GUEST" -a crc32c_generic ext4; mkfs.ext4 -qF -O ^has_journal /dev/vda 600M
               mkdir -p /run/disk; mount /dev/vda /run/disk; install -d -o nobody /run/disk/space"#,
        );
        Self
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        shell("umount -l /run/disk");
    }
}

#[test]
fn shared_buffers_that_crowd_the_page_cache_out_send_temporary_data_to_storage() {
    let (_disk, cgroup) = (Disk::mount(), Cgroup::new("crowded", 192));
    let cluster = cgroup.cluster(&["shared_buffers = 150MB", "temp_buffers = 4MB"]);
    let mut session = cluster.session();
    session.sql("CREATE TABLESPACE disk LOCATION '/run/disk/space'");
    for (kind, name, pages) in [("UNLOGGED", "hot", 19_500), ("TEMPORARY", "scratch", 8000)] {
        session.sql(&format!(
            "CREATE {kind} TABLE {name} (pad text) WITH (fillfactor = 10) TABLESPACE disk;
             INSERT INTO {name} SELECT lpad('', 900) FROM generate_series(1, {pages})"
        ));
    }
    let recorder = cluster.record(&[]);
    let from_storage = |pid: u32| procfs::process::Process::new(pid as i32).unwrap().io().unwrap().read_bytes;
    let before = from_storage(session.pid);
    session.send("DO $$ BEGIN LOOP PERFORM count(*) FROM scratch; END LOOP; END $$");
    let (on_disk, too_large) = recorder.wait_for("both findings", |report| {
        report.finding("temp-data-on-disk").cloned().zip(report.finding("shared-buffers-too-large").cloned())
    });
    assert!(from_storage(session.pid) > before + MB);
    assert_eq!(on_disk["pids"][0], session.pid);
    assert!(too_large.text("remedy").contains("shared_buffers = 48MB"), "{too_large:#}");
}

#[test]
fn huge_pages_save_what_was_predicted() {
    only_in_a_guest();
    let measure = |huge_pages: &str| {
        let cluster = Cluster::start(&["shared_buffers = 300MB", &format!("huge_pages = {huge_pages}")]);
        cluster.sql("CREATE UNLOGGED TABLE hot (pad text) WITH (fillfactor = 10); INSERT INTO hot SELECT lpad('', 900) FROM generate_series(1, 34000)");
        let _idle = cluster.idle_connections(20, "SELECT count(*) FROM hot TABLESAMPLE SYSTEM (2)");
        let snapshot = cluster.snapshot();
        let pids = snapshot
            .list("backends")
            .iter()
            .filter(|backend| backend["application"] != "psql")
            .map(|backend| backend.number("pid") as u32);
        (pids.map(|pid| proc_bytes(pid, "status", "VmPTE")).sum::<u64>(), snapshot)
    };
    let too_few = Sysctl::set("nr_hugepages", 4);
    let (without, snapshot) = measure("try");
    let remedy = snapshot.finding("huge-pages-fell-back").unwrap().text("remedy");
    drop(too_few);

    shell("echo 3 >/proc/sys/vm/drop_caches; echo 1 >/proc/sys/vm/compact_memory");
    let _advised = Sysctl::set(
        "nr_hugepages",
        remedy.split("vm.nr_hugepages = ").nth(1).unwrap().split(' ').next().unwrap(),
    );
    let (with, huge) = measure("on");
    let predicted = snapshot["cluster"].number("huge_page_saving_bytes");
    println!("huge pages: predicted {predicted}, saved {}", without - with);
    assert_near("saving", predicted, without - with, (without - with) / 10);
    assert!(
        huge["cluster"]["shared_memory"]["huge_pages"] == true
            && huge.finding("huge-pages-fell-back").is_none()
    );
    assert!(
        huge.list("backends").iter().any(|backend| backend.text("query").contains("TABLESAMPLE")
            && backend.number("hugetlb_bytes") > 100 * MB)
    );
}

/// Kills a process for the system call that return probes make, as a profile from before it would.
const SECCOMP: &str = "#include <linux/filter.h>\n#include <linux/seccomp.h>\n#include <sys/prctl.h>\n#include <unistd.h>
    int main(int count, char **arguments) {
        struct sock_filter steps[] = { BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ, 335, 0, 1),
                                       BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW) };
        if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ 4, steps }) == 0) execvp(arguments[1], arguments + 1);
        return 1;
    }";

#[test]
fn a_container_with_a_seccomp_filter_is_traced_from_the_host() {
    let (cgroup, cluster) = (Cgroup::new("container", 120), Cluster::create(&Postgres::usual(), &[]));
    let filter = cluster.compile("filter", SECCOMP, &[]);
    let wrapper = format!(
        r#"{}; exec unshare --pid --fork --kill-child --mount-proc --cgroup {} "$@""#,
        cgroup.enter(),
        filter.display()
    );
    let cluster = cluster.wrapped(&wrapper).started();
    let (recorder, mut session) = (cluster.record(&[]), cluster.session());
    let snapshot = cluster.snapshot();
    let pid = snapshot
        .list("backends")
        .iter()
        .find(|backend| backend["container_pid"] == session.pid)
        .unwrap()
        .number("pid") as u32;
    assert_eq!(
        (snapshot["cluster"].text("limit_cgroup"), snapshot["cluster"].number("limit_bytes")),
        ("/container", 120 * MB)
    );

    for level in ["malloc", "palloc"] {
        assert!(
            trace_calls(pid, level, || drop(session.sql(&hold_array(1, "NULL"))))["calls"].number(level) > 80
        );
    }
    session.attempt(&hold_array(100_000, "NULL")).unwrap_err();
    recorder.wait_for_events("death", 1);
    let death = &recorder.finish()["deaths"][0];
    assert_eq!(
        (death.number("pid"), death.text("cause"), death["contexts"][0].text("name")),
        (pid.into(), "oom_kill", "expanded array")
    );
}

#[test]
fn a_full_disk_is_reported_and_loses_nothing_once_it_has_room() {
    only_in_a_guest();
    let cluster = Cluster::start(&[]);
    shell("mkdir /run/small; mount -t tmpfs -o size=1M small /run/small");
    for name in ["/run/small/a.jsonl", "/run/small/b.jsonl.zst"] {
        let mut recorder =
            Recorder::start(&mut cluster.tool(&["record", "--interval", "50ms", "-o", name]), name.as_ref());
        shell("cat /dev/zero >/run/small/filler || true");
        assert!(recorder.running.next_line().contains("No space left on device"));
        cluster.sql(&hold_array(10, "NULL"));
        fs::remove_file("/run/small/filler").unwrap();
        assert!(recorder.running.next_line().contains("again"));
        let report = recorder.finish();
        assert!(report.statement("held").is_object() && report.list("damaged_after").is_empty());
        fs::remove_file(name).unwrap();
    }
}

/// The memory controller can be in only one hierarchy, so this has a guest to itself.
#[test]
fn alone_with_cgroup_v1() {
    only_in_a_guest();
    shell("mkdir /run/v1; mount -t cgroup -o memory v1 /run/v1; mkdir -p /run/v1/outer/inner");
    Cgroup("/run/v1/outer".into()).set("memory.limit_in_bytes", 120 * MB);
    let cluster = Cgroup("/run/v1/outer/inner".into()).cluster(&[]);
    let recorder = cluster.record(&[]);
    cluster.session().attempt(&hold_array(100_000, "NULL")).unwrap_err();
    recorder.wait_for_events("death", 1);
    let report = recorder.finish();
    assert_eq!(
        (report["cluster"].number("limit_bytes"), report["deaths"][0].text("limit_cgroup")),
        (120 * MB, "/outer")
    );
}
