//! The names of an archive's files, and which files in a directory are its own.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use itertools::Itertools;

use crate::{
    domain::{
        records::{Pod, is_kubernetes_name},
        units::Time,
    },
    store::recording::Recording,
};

const PREFIX: &str = "recording-";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Whole,
    Thinned,
    /// Left by a thinning that was interrupted.
    Unfinished,
}

impl Kind {
    fn suffix(self) -> &'static str {
        match self {
            Self::Whole => ".jsonl.zst",
            Self::Thinned => ".thin.jsonl.zst",
            Self::Unfinished => ".thin.tmp",
        }
    }
}

pub struct Entry {
    pub path: PathBuf,
    pub started: Time,
    pub kind: Kind,
    pub bytes: u64,
    pub modified: Time,
}

pub fn file_name(started: Time, kind: Kind) -> String {
    format!("{PREFIX}{}{}", started.compact(), kind.suffix())
}

/// Oldest first. A recording that someone has copied in or renamed is not among them.
pub fn own_files(directory: &Path) -> io::Result<Vec<Entry>> {
    let entries = fs::read_dir(directory)?.flatten().filter_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        let (stamp, kind) = [Kind::Thinned, Kind::Unfinished, Kind::Whole]
            .into_iter()
            .find_map(|kind| Some((name.strip_suffix(kind.suffix())?, kind)))?;
        let started = Time::from_compact(stamp.strip_prefix(PREFIX)?)?;
        let metadata = entry.metadata().ok().filter(fs::Metadata::is_file)?;
        let is_ours = metadata.len() == 0 || kind == Kind::Unfinished || Recording::is_one(&entry.path());
        is_ours.then_some(Entry {
            path: entry.path(),
            started,
            kind,
            bytes: metadata.len(),
            modified: metadata.modified().ok()?.try_into().ok()?,
        })
    });
    Ok(entries.sorted_by_key(|entry| entry.started).collect())
}

/// Two names for a cluster's directory, of which the second is for when another cluster has the first. A pod gives its
/// own names. Any other has its port, which people know, and its data directory's inode, which tells containers apart.
pub fn cluster_names(pod: Option<&Pod>, port: Option<u16>, (device, inode): (u64, u64)) -> [String; 2] {
    if let Some(Pod { namespace, name, container }) = pod {
        let name = format!("{namespace}_{name:.100}_{}", container.as_deref().unwrap_or("unknown"));
        return [name.clone(), format!("{name}_{inode}")];
    }
    let name = format!("{}-{inode}", port.unwrap_or(0));
    [name.clone(), format!("{name}-{device}")]
}

/// The directories under `root` that are named as `cluster_names` names them.
pub fn cluster_directories(root: &Path) -> io::Result<Vec<PathBuf>> {
    let is_cluster = |entry: &fs::DirEntry| {
        let name = entry.file_name().into_string().unwrap_or_default();
        let (numbers, names) = (name.split('-').collect_vec(), name.split('_').collect_vec());
        let is_ours = (2..=3).contains(&numbers.len())
            && numbers.iter().all(|number| number.parse::<u64>().is_ok())
            || (3..=4).contains(&names.len()) && names.into_iter().all(is_kubernetes_name);
        is_ours && entry.file_type().is_ok_and(|kind| kind.is_dir())
    };
    Ok(fs::read_dir(root)?.flatten().filter(is_cluster).map(|entry| entry.path()).sorted().collect())
}
