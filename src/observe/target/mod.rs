//! Finds the cluster that the user means.

mod pod;
mod postmaster;

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use self::postmaster::postmasters;
pub use self::{
    pod::{POD_LOGS, pod_logs},
    postmaster::{Owner, Postmaster, pids},
};
use crate::{
    domain::{
        records::{Pid, Pod},
        text::Text,
    },
    observe::process::{FileId, read_stat},
};

/// What tells a cluster from the others when it has restarted.
#[derive(Clone, Debug)]
pub struct Identity {
    last_seen: Postmaster,
    /// The path that the user gave for its data directory.
    given: Option<PathBuf>,
}

impl Identity {
    pub fn of(postmaster: &Postmaster) -> Self {
        Self { last_seen: postmaster.clone(), given: None }
    }

    /// A restore replaces the data directory, so the same user's server at the same path counts too.
    pub fn matches(&self, postmaster: &Postmaster) -> bool {
        if let Some(Ok(id)) = self.given.as_deref().map(data_id) {
            return postmaster.data_id == id;
        }
        // A pod has a new root at each restart, and its volume may pass to another pod.
        if postmaster.pod.is_some() || self.last_seen.pod.is_some() {
            return (&postmaster.pod, &postmaster.data_directory)
                == (&self.last_seen.pod, &self.last_seen.data_directory);
        }
        let place =
            |postmaster: &Postmaster| (postmaster.uid, postmaster.root_id, postmaster.data_directory.clone());
        postmaster.data_id == self.last_seen.data_id || place(postmaster) == place(&self.last_seen)
    }
}

#[derive(Clone, Debug)]
pub enum Target {
    /// The only cluster.
    Lone,
    /// The only cluster whose postmaster has this process name.
    Named(String),
    /// Any process of the cluster.
    Pid(Pid),
    Directory(PathBuf),
    Pod(Pod),
    /// One that was found before.
    Known(Identity),
}

const WHERE_PIDS_ARE: &str =
    "`pgmemtrace snapshot` lists a server's pids, which differ from those inside a container";

fn data_id(directory: &Path) -> std::io::Result<FileId> {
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
    /// What to look for once `postmaster`, which this found, has exited.
    pub fn following(&self, postmaster: &Postmaster) -> Self {
        let given = match self {
            Self::Directory(path) => Some(path.clone()),
            Self::Known(identity) => identity.given.clone(),
            _ => None,
        };
        Self::Known(Identity { given, ..Identity::of(postmaster) })
    }

    /// `None` means that it is not running, and may yet be. Where the user has not said which process
    /// or directory is meant, look-alikes are passed over.
    pub fn find(&self) -> Result<Option<Postmaster>> {
        let matching = |wanted: &dyn Fn(&Postmaster) -> bool| postmasters().filter(wanted).collect_vec();
        let mut found = match self {
            Self::Pid(pid) => return cluster_of(*pid).map(Some),
            Self::Known(identity) => return Ok(postmasters().find(|postmaster| identity.matches(postmaster))),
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
            Self::Pod(wanted) => {
                ensure!(
                    pod_logs().is_some(),
                    "no pod can be named without the node's {POD_LOGS}: see `pgmemtrace doctor`"
                );
                matching(&|postmaster| {
                    postmaster.pod.as_ref().is_some_and(|pod| pod.is(wanted)) && postmaster.is_genuine()
                })
            }
            Self::Named(name) if name != "postmaster" && name != "postgres" => {
                // The kernel keeps the first 15 bytes of a name.
                let named = matching(&|postmaster| {
                    name.as_bytes()[..name.len().min(15)] == *postmaster.name.as_bytes()
                        && postmaster.is_genuine()
                });
                if let (true, Some(other)) = (named.is_empty(), postmasters().find(Postmaster::is_genuine)) {
                    bail!(
                        "no PostgreSQL server is called {name}, but one is called {}: try --pid-of \
                         postmaster",
                        other.name
                    );
                }
                named
            }
            Self::Lone | Self::Named(_) => matching(&Postmaster::is_genuine),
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
            Self::Pod(wanted) => {
                let others =
                    postmasters().filter_map(|postmaster| Some(format!("\n  --pod {}", postmaster.pod?)));
                format!("no server is running in the pod {wanted} on this node{}", others.format(""))
            }
            _ => "no PostgreSQL server is running where pgmemtrace can see it: start one, or try \
                  `pgmemtrace demo`. --verbose says why any process was passed over"
                .to_owned(),
        })
    }
}
