//! Recognises a postmaster, whatever its binary is called and whichever container it is in.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::OpenOptionsExt,
};

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use procfs::process::Process;

use super::{DataId, data_id};
use crate::{
    postgres::Server,
    process::{Maps, Remote, proc_path},
    recording::Pid,
    text::Text,
};

/// Few other programs catch all of these, so few others get their working directory looked into.
const CAUGHT: [i32; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGCHLD];

#[derive(Clone, Debug)]
pub struct Postmaster {
    pub pid: Pid,
    pub name: Text,
    pub uid: u32,
    pub data_id: DataId,
    /// As the cluster itself sees it.
    pub data_directory: Text,
    pub port: Option<u16>,
    pub container: Option<Text>,
}

pub fn postmasters() -> impl Iterator<Item = Postmaster> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Postmaster::at(entry.file_name().to_str()?.parse().ok()?))
}

fn container_of(pid: Pid) -> Option<Text> {
    let namespace = fs::read_link(proc_path(pid, "ns/pid")).ok()?;
    if fs::read_link("/proc/self/ns/pid").ok()? == namespace {
        return None;
    }
    // Container runtimes put the container's id into its cgroup's name.
    let cgroups = fs::read_to_string(proc_path(pid, "cgroup")).unwrap_or_default();
    let id = cgroups.rsplit(|c: char| !c.is_ascii_hexdigit()).find(|word| word.len() == 64);
    Some(id.map_or_else(|| namespace.to_string_lossy().as_ref().into(), |id| id[..12].into()))
}

impl Postmaster {
    /// A postmaster works in its data directory, where it keeps its own pid in postmaster.pid.
    pub fn at(pid: Pid) -> Option<Self> {
        let process = Process::new(pid as i32).ok()?;
        let stat = process.stat().ok()?;
        CAUGHT.iter().all(|signal| stat.sigcatch >> (signal - 1) & 1 == 1).then_some(())?;

        let lock = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(proc_path(pid, "cwd/postmaster.pid"));
        let mut bytes = Vec::new();
        lock.ok()?.take(8192).read_to_end(&mut bytes).ok()?;
        let text = Text::from_c(&bytes);
        let lines: Vec<&str> = text.lines().collect();
        let status = process.status().ok()?;
        let own_pid = status.nspid.and_then(|pids| pids.last().copied()).unwrap_or(status.pid);
        (lines.first()?.parse() == Ok(own_pid)).then_some(())?;
        Some(Self {
            pid,
            name: stat.comm.into(),
            uid: status.ruid,
            data_id: data_id(&proc_path(pid, "cwd")).ok()?,
            data_directory: (*lines.get(1)?).into(),
            port: lines.get(3).and_then(|port| port.trim().parse().ok()),
            container: container_of(pid),
        })
    }

    fn cluster_name(&self) -> Option<Text> {
        let server = Server::open(self.pid, &Maps::read(self.pid).ok()?).ok()?;
        server.cluster_name(&mut Remote::open(self.pid).ok()?)
    }

    pub fn describe(&self) -> String {
        let facts = [
            self.port.map(|port| format!("port {port}")),
            Some(self.data_directory.to_string()),
            self.cluster_name().map(|name| format!("cluster_name {name}")),
            self.container.as_ref().map(|container| format!("container {container}")),
        ];
        itertools::join(facts.into_iter().flatten(), ", ")
    }
}
