//! Finds the cluster that the user means.

mod postmaster;

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

pub use self::postmaster::{Postmaster, postmasters};
use crate::{process::read_stat, recording::Pid, text::Text};

/// A data directory's device and inode, which outlast restarts and mean the same in every container.
pub type DataId = (u64, u64);

#[derive(Clone, Debug)]
pub enum Target {
    /// The only cluster.
    Lone,
    /// The only cluster whose postmaster has this process name.
    Named(String),
    /// Any process of the cluster.
    Pid(Pid),
    Directory(PathBuf),
    /// One that was found before.
    Known(DataId),
}

const WHERE_PIDS_ARE: &str =
    "`pgmemtrace snapshot` lists a server's pids, which differ from those inside a container";

fn data_id(directory: &Path) -> std::io::Result<DataId> {
    fs::metadata(directory).map(|metadata| (metadata.dev(), metadata.ino()))
}

fn cluster_of(pid: Pid) -> Result<Postmaster> {
    let stat = read_stat(pid).with_context(|| format!("there is no process {pid}: {WHERE_PIDS_ARE}"))?;
    Postmaster::at(pid).or_else(|| Postmaster::at(stat.ppid as Pid)).with_context(|| {
        format!(
            "process {pid} ({}) is not part of a PostgreSQL server: {WHERE_PIDS_ARE}",
            Text::from(stat.comm)
        )
    })
}

impl Target {
    /// `None` means that it is not running, and may yet be.
    pub fn find(&self) -> Result<Option<Postmaster>> {
        let matching = |wanted: &dyn Fn(&Postmaster) -> bool| postmasters().filter(wanted).collect_vec();
        let mut found = match self {
            Self::Pid(pid) => return cluster_of(*pid).map(Some),
            Self::Known(id) => matching(&|postmaster| postmaster.data_id == *id),
            Self::Directory(path) => {
                let id = data_id(path)
                    .with_context(|| format!("cannot open the data directory {}", path.display()))?;
                ensure!(
                    path.join("PG_VERSION").exists(),
                    "{} is not a data directory: give -D what `SHOW data_directory` says",
                    path.display()
                );
                matching(&|postmaster| postmaster.data_id == id)
            }
            Self::Named(name) if name != "postmaster" && name != "postgres" => {
                // The kernel keeps the first 15 bytes of a name.
                let named = matching(&|postmaster| {
                    name.as_bytes()[..name.len().min(15)] == *postmaster.name.as_bytes()
                });
                if let (true, Some(other)) = (named.is_empty(), postmasters().next()) {
                    bail!(
                        "no PostgreSQL server is called {name}, but one is called {}: try --pid-of \
                         postmaster",
                        other.name
                    );
                }
                named
            }
            Self::Lone | Self::Named(_) => matching(&|_| true),
        };
        if found.len() > 1 {
            let choices =
                found.iter().map(|cluster| format!("\n  --pid {:<8} {}", cluster.pid, cluster.describe()));
            bail!("{} clusters are running: choose one with its flag{}", found.len(), choices.format(""));
        }
        Ok(found.pop())
    }

    pub fn find_running(&self) -> Result<Postmaster> {
        self.find()?.with_context(|| match self {
            Self::Directory(path) => format!("no server is running on {}: start it first", path.display()),
            _ => "no PostgreSQL server is running where pgmemtrace can see it: start one, or try \
                  `pgmemtrace demo`"
                .to_owned(),
        })
    }
}
