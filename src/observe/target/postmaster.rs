//! Recognises a postmaster, whatever its binary is called and whichever container it is in.

use std::fs;

use anyhow::{Context, Result, ensure};
use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use procfs::process::Process;

use super::pod::pod_of;
use crate::{
    domain::{
        records::{Pid, Pod, pod_uid},
        text::Text,
        units::KB,
    },
    observe::{
        kernel::Cgroups,
        postgres::Server,
        process::{FileId, Handle, Maps, Memory, Remote, proc_path, read_proc},
    },
};

/// Few other programs catch all of these, so few others get their working directory looked into.
const CAUGHT: [i32; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGCHLD];
const LONGEST_PID_FILE: u64 = 8 * KB;

/// Who started a process, in terms that an unprivileged user cannot multiply.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Owner {
    User(u32),
    Container(FileId),
    /// Any user can make any number of these, with any ids in them, so they all count as one.
    InUserNamespace,
}

/// A process that claims to be a postmaster. Anyone can make that claim: `verify` tests it.
#[derive(Clone, Debug)]
pub struct Postmaster {
    pub pid: Pid,
    /// Its pid in its own PID namespace.
    inner_pid: Pid,
    pub name: Text,
    pub uid: u32,
    pub owner: Owner,
    /// The device and inode of the data directory. They outlast restarts, and mean the same in every
    /// container.
    pub data_id: FileId,
    pub root_id: FileId,
    /// The data directory's path, as the cluster itself sees it.
    pub data_directory: Text,
    pub port: Option<u16>,
    pub container: Option<Text>,
    /// It is known even where the pod cannot be named.
    pub pod_uid: Option<String>,
    pub pod: Option<Pod>,
}

pub fn pids() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub fn postmasters() -> impl Iterator<Item = Postmaster> {
    pids().filter_map(Postmaster::at)
}

/// The process's namespace of one kind, unless that is ours.
fn foreign_namespace(pid: Pid, kind: &str) -> Option<FileId> {
    let of = |pid| Handle::in_proc(pid, &format!("ns/{kind}")).and_then(|namespace| namespace.id()).ok();
    of(pid).filter(|theirs| Some(*theirs) != of(std::process::id()))
}

fn container_name(pid: Pid, cgroups: &str) -> Option<Text> {
    // Container runtimes put the container's id into its cgroup's name.
    let id = cgroups.rsplit(|c: char| !c.is_ascii_hexdigit()).find(|word| word.len() == 64);
    let namespace = || Some(fs::read_link(proc_path(pid, "ns/pid")).ok()?.to_string_lossy().as_ref().into());
    id.map(|id| id[..12].into()).or_else(namespace)
}

impl Postmaster {
    pub fn at(pid: Pid) -> Option<Self> {
        let process = Process::new(pid as i32).ok()?;
        let stat = process.stat().ok()?;
        if !CAUGHT.iter().all(|signal| stat.sigcatch >> (signal - 1) & 1 == 1) {
            return None;
        }
        let name = Text::from(stat.comm);
        let claim = Self::read_claim(&process, name.clone());
        claim.inspect_err(|error| log::debug!("process {pid} ({name}) is no postmaster: {error:#}")).ok()
    }

    /// A postmaster works in its data directory, where it keeps its own pid in postmaster.pid.
    fn read_claim(process: &Process, name: Text) -> Result<Self> {
        let pid = process.pid as Pid;
        let data = Handle::in_proc(pid, "cwd").context("its working directory")?;
        let pid_file = data.entry("postmaster.pid").and_then(|file| file.read(LONGEST_PID_FILE));
        let text = Text::from_c(&pid_file.context("postmaster.pid")?);
        let lines: Vec<&str> = text.lines().collect();
        let status = process.status()?;
        let inner_pid = status.nspid.and_then(|pids| pids.last().copied()).unwrap_or(status.pid) as Pid;
        ensure!(
            lines.first().is_some_and(|line| line.parse() == Ok(inner_pid)),
            "postmaster.pid has another pid"
        );

        let container = foreign_namespace(pid, "pid");
        let owner = match (foreign_namespace(pid, "user"), container) {
            (Some(_), _) => Owner::InUserNamespace,
            (None, Some(namespace)) => Owner::Container(namespace),
            (None, None) => Owner::User(status.ruid),
        };
        let cgroups = Text::from_c(&read_proc(pid, "cgroup", 64 * KB).unwrap_or_default());
        // Finding its cgroup takes a search, which only one that looks like a pod's is worth.
        let pod_uid = cgroups.lines().find_map(pod_uid).and_then(|_| Cgroups::of(pid).pod_uid);
        Ok(Self {
            pid,
            inner_pid,
            name,
            uid: status.ruid,
            owner,
            data_id: data.id()?,
            root_id: Handle::in_proc(pid, "root")?.id()?,
            data_directory: (*lines.get(1).context("postmaster.pid has no data directory")?).into(),
            port: lines.get(3).and_then(|port| port.trim().parse().ok()),
            container: container.and_then(|_| container_name(pid, &cgroups)),
            pod: pod_uid.as_ref().and_then(|uid| pod_of(pid, uid)),
            pod_uid,
        })
    }

    /// Fails unless it runs PostgreSQL's code, and that code takes it for the postmaster.
    pub fn verify(&self) -> Result<(Server, Remote)> {
        let mut memory = Remote::open(self.pid)?;
        let server = Server::open(self.pid, &Maps::read(self.pid)?)?;
        let known_as = memory.int(server.address("PostmasterPid"));
        // A page in swap is not read, and is no reason to doubt it.
        ensure!(!known_as.is_ok_and(|pid| pid != self.inner_pid), "its PostmasterPid is another process");
        Ok((server, memory))
    }

    pub fn is_genuine(&self) -> bool {
        self.verify()
            .inspect_err(|error| log::debug!("process {} is passed over: {error:#}", self.pid))
            .is_ok()
    }

    pub fn describe(&self) -> String {
        let cluster_name =
            self.verify().ok().and_then(|(server, mut memory)| server.cluster_name(&mut memory));
        let facts = [
            self.pod.as_ref().map(|pod| format!("pod {pod}")),
            self.port.map(|port| format!("port {port}")),
            Some(self.data_directory.to_string()),
            cluster_name.map(|name| format!("cluster_name {name}")),
            self.container.as_ref().filter(|_| self.pod.is_none()).map(|id| format!("container {id}")),
        ];
        itertools::join(facts.into_iter().flatten(), ", ")
    }
}
