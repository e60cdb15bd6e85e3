//! Tests that take a machine's memory away. scripts/test runs them in QEMU, one at a time.

mod blame;
mod cases;
mod clock;
mod earlyoom;
mod guard;
mod hooks;
mod kernel_log;
mod kills;
mod kubernetes;
mod limits;
mod nearest;
mod reproducers;
mod sizing;
#[path = "../support/mod.rs"]
mod support;
mod swap;

use std::{fs, path::PathBuf, process::Command};

use support::*;

fn only_in_a_guest() {
    assert!(
        std::env::var_os("PGMEMTRACE_GUEST").is_some(),
        "this would harm a real machine: run scripts/test"
    );
}

/// A server that was stopped in mid-crash leaves its dynamic shared memory, which would crowd later tests.
fn remove_leftover_segments() {
    only_in_a_guest();
    shell("rm -f /dev/shm/PostgreSQL.*");
}

/// A kernel setting that goes back when the test ends.
struct Sysctl(String, String);

impl Sysctl {
    fn set(name: &str, value: impl ToString) -> Self {
        only_in_a_guest();
        let path = format!("/proc/sys/vm/{name}");
        let before = fs::read_to_string(&path).unwrap();
        fs::write(&path, value.to_string()).unwrap();
        Self(path, before)
    }
}

impl Drop for Sysctl {
    fn drop(&mut self) {
        fs::write(&self.0, &self.1).unwrap();
    }
}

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

/// A file system with a page cache: the guest's own files are all in memory.
struct Disk(&'static str);

impl Disk {
    fn mount_at(place: &'static str, megabytes: u64) -> Self {
        only_in_a_guest();
        shell(&format!(
            r#"modprobe -d "$PGMEMTRACE_GUEST" -a crc32c_generic ext4
               mkfs.ext4 -qF -O ^has_journal /dev/vda {megabytes}M
               mkdir -p {place}; mount /dev/vda {place}; install -d -o nobody {place}/space"#
        ));
        Self(place)
    }

    fn mount() -> Self {
        Self::mount_at("/run/disk", 600)
    }

    fn under_clusters() -> Self {
        Self::mount_at("/tmp", 2000)
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        shell(&format!("umount -l {}", self.0));
    }
}

/// Takes up the machine's memory without being a process that could be killed.
struct Ballast;

impl Ballast {
    fn leaving(megabytes: u64) -> Self {
        only_in_a_guest();
        shell(&format!(
            "mkdir -p /run/ballast; mount -t tmpfs -o size=100% ballast /run/ballast
             fallocate -l $(awk '/MemAvailable/ {{ print $2 - {megabytes} * 1024 }}' /proc/meminfo)K /run/ballast/file"
        ));
        Self
    }
}

impl Drop for Ballast {
    fn drop(&mut self) {
        shell("umount /run/ballast");
    }
}

/// Sets huge pages aside, until it is dropped.
fn huge_pages(megabytes: u64) -> Sysctl {
    only_in_a_guest();
    shell("echo 3 >/proc/sys/vm/drop_caches; echo 1 >/proc/sys/vm/compact_memory");
    Sysctl::set("nr_hugepages", megabytes / 2)
}

fn kernel_messages() -> String {
    shell("dmesg -t")
}

fn has_killed() -> bool {
    kernel_messages().contains("total-vm")
}

fn prefer_as_victim(pid: u32) {
    fs::write(format!("/proc/{pid}/oom_score_adj"), "1000").unwrap();
}

/// A setting of scripts/test.
fn number_from(variable: &str, otherwise: u64) -> u64 {
    std::env::var(variable).map_or(otherwise, |number| number.parse().unwrap())
}

struct Cgroup(PathBuf);

impl Cgroup {
    /// A name with a slash is of a cgroup within one that is there already.
    fn unlimited(name: &str) -> Self {
        only_in_a_guest();
        let cgroup = Self(format!("/sys/fs/cgroup/{name}").into());
        fs::write(cgroup.0.with_file_name("cgroup.subtree_control"), "+memory").unwrap();
        fs::create_dir(&cgroup.0).unwrap();
        cgroup
    }

    fn new(name: &str, megabytes: u64) -> Self {
        let cgroup = Self::unlimited(name);
        cgroup.set("memory.max", megabytes * MB);
        cgroup
    }

    fn get(&self, file: &str) -> u64 {
        fs::read_to_string(self.0.join(file)).unwrap().trim().parse().unwrap()
    }

    /// What the kernel cannot take back without swap, with the code that `pin` holds.
    fn unreclaimable(&self) -> u64 {
        let stat = fs::read_to_string(self.0.join("memory.stat")).unwrap();
        let figures = stat.lines().filter_map(|line| line.split_once(' '));
        let kept = ["anon", "shmem", "kernel_stack", "pagetables", "slab_unreclaimable", "unevictable"];
        figures.filter(|(name, _)| kept.contains(name)).map(|(_, bytes)| bytes.parse::<u64>().unwrap()).sum()
    }

    fn set(&self, file: &str, value: u64) {
        fs::write(self.0.join(file), value.to_string()).unwrap();
    }

    fn enter(&self) -> String {
        format!("echo $$ >{}/cgroup.procs", self.0.display())
    }

    fn wrapper(&self) -> String {
        format!(r#"{}; exec "$@""#, self.enter())
    }

    fn cluster(&self, settings: &[&str]) -> Cluster {
        Cluster::create(&Postgres::usual(), settings).wrapped(&self.wrapper()).started()
    }

    fn spawn(&self, script: &str) -> Guard {
        Guard::spawn(Command::new("bash").args(["-c", &format!("{}; {script}", self.enter())]))
    }
}

impl Recorder {
    fn wait_for_events(&self, kind: &str, count: usize) {
        self.wait_for(kind, |report| {
            (report.list("events").iter().filter(|event| event["kind"] == kind).count() >= count)
                .then_some(())
        });
    }
}

/// A shell command that becomes a program called dd, which holds so much until it is killed.
fn hold_outside(megabytes: u64) -> String {
    format!("exec 3<> <(:); exec dd if=/dev/zero bs={megabytes}M count=1 status=none >&3")
}

/// Keeps files in memory. What runs out then kills at once, instead of thrashing on their code for minutes first.
fn pin<'a>(paths: impl IntoIterator<Item = &'a str>) -> Vec<memmap2::MmapRaw> {
    let maps = (paths.into_iter())
        .map(|path| memmap2::MmapOptions::new().map_raw_read_only(&fs::File::open(path).unwrap()).unwrap());
    maps.inspect(|map| map.lock().unwrap()).collect()
}

fn module(name: &str) -> String {
    let directory = run(Command::new(Postgres::usual().bin.join("pg_config")).arg("--pkglibdir"));
    format!("{}/{name}.so", directory.trim())
}

/// Pins the code that every server runs.
fn pin_code(postmaster: u32) -> Vec<memmap2::MmapRaw> {
    let maps = fs::read_to_string(format!("/proc/{postmaster}/maps")).unwrap();
    let mapped =
        maps.lines().filter(|line| line.contains(" r-xp ")).filter_map(|line| Some(&line[line.find('/')?..]));
    let main = mapped.filter(|path| path.ends_with("/postgres") || path.contains("/libc."));
    pin(main.chain([&*module("plpgsql"), "/bin/dd"]))
}
