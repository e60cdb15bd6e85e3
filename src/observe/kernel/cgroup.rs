//! The memory cgroups, v1 or v2, that a cluster is in.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use procfs::process::{MountInfo, Process};

use super::host::Figures;
use crate::{
    domain::{
        records::{Limit, LimitKind, Pid, WorkingSet, pod_uid},
        text::Text,
    },
    observe::process::PAGE_SIZE,
};

struct Cgroup {
    name: Text,
    directory: PathBuf,
    v1: bool,
    counts_huge_pages: bool,
}

#[derive(Default)]
pub struct Cgroups {
    /// The cluster's own, then each ancestor that is visible from here.
    chain: Vec<Cgroup>,
    /// The cluster is in a cgroup that no mount shows.
    pub is_hidden: bool,
    /// The uid of the pod that it is in.
    pub pod_uid: Option<String>,
    /// An OOM kill of one of its processes takes them all.
    pub kills_as_group: bool,
}

/// A path as seen from this process's cgroup namespace: so many levels up, and then down.
fn up_and_down(path: &str) -> (usize, PathBuf) {
    let names = Path::new(path).components();
    let down = names.clone().filter(|name| matches!(name, Component::Normal(_)));
    (names.filter(|name| *name == Component::ParentDir).count(), down.collect())
}

/// Finds the cgroup with `pid` at `*/*/down` under `directory`, with `unnamed` levels of stars.
fn search(directory: PathBuf, unnamed: usize, down: &Path, pid: Pid) -> Option<PathBuf> {
    if unnamed == 0 {
        let found = directory.join(down);
        let pids = fs::read_to_string(found.join("cgroup.procs")).ok()?;
        return pids.lines().any(|line| line.parse() == Ok(pid)).then_some(found);
    }
    fs::read_dir(directory).ok()?.flatten().find_map(|entry| search(entry.path(), unnamed - 1, down, pid))
}

impl Cgroup {
    fn file(&self, v1: &str, v2: &str) -> Figures {
        Figures::read(self.directory.join(if self.v1 { v1 } else { v2 }))
    }

    fn usage(&self) -> Option<u64> {
        self.file("memory.usage_in_bytes", "memory.current").alone()
    }

    fn most(&self) -> Option<u64> {
        self.file("memory.limit_in_bytes", "memory.max").alone()
    }

    /// v1 limits and counts memory and swap together.
    fn swap_alone(&self, file: Figures, memory: fn(&Self) -> Option<u64>) -> Option<u64> {
        Some(file.alone()?.saturating_sub(if self.v1 { memory(self)? } else { 0 }))
    }

    fn swap_used(&self) -> u64 {
        self.swap_alone(self.file("memory.memsw.usage_in_bytes", "memory.swap.current"), Self::usage)
            .unwrap_or(0)
    }

    /// How much more it may put in swap, if that is limited.
    fn swap_room(&self) -> Option<u64> {
        let most = self.swap_alone(self.file("memory.memsw.limit_in_bytes", "memory.swap.max"), Self::most);
        // Without a limit, both of v1's files have the same huge number.
        let is_unlimited = self.v1 && self.most()? >= 1 << 62;
        most.filter(|_| !is_unlimited).map(|most| most.saturating_sub(self.swap_used()))
    }

    /// With a swappiness of 0, a cgroup that is at its limit never swaps.
    fn swaps(&self) -> bool {
        let file =
            if self.v1 { self.directory.join("memory.swappiness") } else { "/proc/sys/vm/swappiness".into() };
        Figures::read(file).alone() != Some(0)
    }

    fn figure(&self, stat: &Figures, name: &str) -> Option<u64> {
        if self.v1 { stat.get(&format!("total_{name}")) } else { stat.get(name) }
    }

    /// A user who has been given a cgroup can make others under it, with any names.
    fn is_made_by_root(&self) -> bool {
        fs::metadata(&self.directory).is_ok_and(|directory| directory.uid() == 0)
    }

    /// Without its room in swap.
    fn limit(&self, host: &Limit) -> Option<Limit> {
        let (most, high) = (self.most(), Figures::read(self.directory.join("memory.high")).alone());
        let bytes = most.into_iter().chain(high).min().filter(|bytes| *bytes < host.bytes)?;
        let (usage, stat) = (self.usage()?, self.file("memory.stat", "memory.stat"));
        let figure = |name: &str| self.figure(&stat, name);
        // Shared memory is in neither file list, and rightly so: only swap can take it.
        let cache = ["active_file", "inactive_file", "slab_reclaimable"].into_iter().filter_map(figure).sum();
        // The first kernels that count huge pages do not list them.
        let unlisted =
            || usage.saturating_sub(["anon", "file", "kernel", "sock"].into_iter().filter_map(figure).sum());
        let throttles = most != Some(bytes);
        Some(Limit {
            cgroup: Some(self.name.clone()),
            kind: if throttles { LimitKind::Throttle } else { LimitKind::Kill },
            kill_at: most.filter(|_| throttles),
            bytes,
            used: usage.saturating_sub(cache),
            cache,
            swap_used: self.swap_used(),
            swap_room: 0,
            huge_pages: self.counts_huge_pages.then(|| figure("hugetlb").unwrap_or_else(unlisted)),
            refaulted: figure("workingset_refault_file").map(|pages| pages * *PAGE_SIZE),
            pressure: self.file("memory.pressure", "memory.pressure").pressure().or(host.pressure),
        })
    }
}

impl Cgroups {
    pub fn of(pid: Pid) -> Self {
        Self::find(pid).unwrap_or_default()
    }

    fn find(pid: Pid) -> Option<Self> {
        let memberships = Process::new(pid as i32).ok()?.cgroups().ok()?.0;
        let in_v1 = memberships.iter().find(|cgroup| cgroup.controllers.iter().any(|name| name == "memory"));
        let v1 = in_v1.is_some();
        let (up, down) =
            up_and_down(&in_v1.or(memberships.iter().find(|cgroup| cgroup.hierarchy == 0))?.pathname);
        // A container's own mount shows only its own cgroup. The host's are those of its first process.
        let may_be_confined = up > 0 || down == Path::new("");
        let viewers =
            [("/proc/self", "/")].into_iter().chain(may_be_confined.then_some(("/proc/1", "/proc/1/root")));
        let mounts = viewers.flat_map(|(process, root)| {
            let mounts = Process::new_with_root(process.into()).and_then(|process| process.mountinfo());
            mounts.into_iter().flatten().map(move |mount| (mount, root))
        });
        let has_memory = |(mount, _): &(MountInfo, &str)| match &*mount.fs_type {
            "cgroup" => v1 && mount.super_options.contains_key("memory"),
            kind => !v1 && kind == "cgroup2",
        };
        let chains = mounts.filter(has_memory).filter_map(|(mount, root)| {
            let top = Path::new(root).join(mount.mount_point.strip_prefix("/").ok()?);
            let (top_up, top_down) = up_and_down(&mount.root);
            let own = search(top.clone(), top_up.checked_sub(up)?, down.strip_prefix(&top_down).ok()?, pid)?;
            let visible = own.ancestors().filter_map(|directory| {
                let name: PathBuf =
                    Path::new("/").join(&top_down).join(directory.strip_prefix(&top).ok()?).iter().collect();
                Some(Cgroup {
                    name: name.to_string_lossy().as_ref().into(),
                    directory: directory.to_owned(),
                    v1,
                    counts_huge_pages: mount.super_options.contains_key("memory_hugetlb_accounting"),
                })
            });
            Some(Vec::from_iter(visible))
        });
        let chain = chains.max_by_key(Vec::len).unwrap_or_default();
        let pod = chain.iter().rev().find_map(|cgroup| Some((cgroup, pod_uid(&cgroup.name)?)));
        let is_group =
            |cgroup: &Cgroup| Figures::read(cgroup.directory.join("memory.oom.group")).alone() == Some(1);
        Some(Self {
            is_hidden: chain.is_empty() && (up > 0 || down != Path::new("")),
            pod_uid: pod.filter(|(cgroup, _)| cgroup.is_made_by_root()).map(|(_, uid)| uid),
            kills_as_group: chain.iter().any(is_group),
            chain,
        })
    }

    /// That of the cluster's container, if it is in a pod.
    pub(super) fn working_set(&self) -> Option<WorkingSet> {
        let own = self.pod_uid.as_ref().and(self.chain.first())?;
        let stat = own.file("memory.stat", "memory.stat");
        let bytes = own.usage()?.saturating_sub(own.figure(&stat, "inactive_file")?);
        Some(WorkingSet { bytes, cache: own.figure(&stat, "active_file")?.min(bytes) })
    }

    /// The free swap that the memory under a limit can go to. `level` is its place in the chain, or the end.
    fn swap_room(&self, level: usize, limit: &Limit, free: u64) -> u64 {
        if free == 0 || self.chain.get(level).is_some_and(|cgroup| !cgroup.swaps()) {
            return 0;
        }
        let rooms = self.chain.iter().enumerate().filter_map(|(at, cgroup)| {
            // What is under the limit, and outside this cgroup, can go to swap in its place.
            let beside =
                || cgroup.usage().filter(|_| at < level).map(|usage| limit.used.saturating_sub(usage));
            Some(cgroup.swap_room()?.saturating_add(beside().unwrap_or(0)))
        });
        rooms.fold(free, u64::min)
    }

    /// The one with the least room left, which may be the host itself.
    pub(super) fn nearest_limit(&self, host: Limit) -> Limit {
        let own = self.chain.iter().map(|cgroup| cgroup.limit(&host));
        let limits = own.chain([Some(host.clone())]).enumerate().filter_map(|(level, limit)| {
            let limit = limit?;
            Some(Limit { swap_room: self.swap_room(level, &limit, host.swap_room), ..limit })
        });
        limits.min_by_key(Limit::headroom).expect("the host is among them")
    }

    /// How many levels a cgroup is above the cluster's own.
    pub fn level_of(&self, name: &Text) -> Option<usize> {
        self.chain.iter().position(|cgroup| cgroup.name == *name)
    }

    /// The cluster's own cgroup, and how many of its processes the OOM killer has ever taken.
    pub fn oom_kills(&self) -> Option<(Text, u64)> {
        let own = self.chain.first()?;
        Some((own.name.clone(), own.file("memory.oom_control", "memory.events").get("oom_kill")?))
    }
}
