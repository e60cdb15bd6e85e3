//! The temporary files that each backend has spilled to.

use std::{fs, path::Path};

use rustc_hash::FxHashMap;

use crate::{process::proc_path, recording::Pid};

fn entries(directory: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}

fn length(entry: &fs::DirEntry) -> u64 {
    entry.metadata().map_or(0, |metadata| metadata.len())
}

/// Bytes by the pid in the files' names, which is the one inside the cluster's PID namespace.
pub fn temp_files(postmaster: Pid) -> FxHashMap<Pid, u64> {
    let data = proc_path(postmaster, "cwd");
    // A tablespace is a link, and an absolute one means a place in the cluster's own mounts.
    let tablespaces = entries(&data.join("pg_tblspc")).flat_map(|link| {
        let target = fs::read_link(link.path()).unwrap_or_default();
        let inside = target.strip_prefix("/").map(|path| proc_path(postmaster, "root").join(path));
        entries(&inside.unwrap_or(link.path())).map(|version| version.path())
    });
    let mut bytes = FxHashMap::default();
    for entry in tablespaces.chain([data.join("base")]).flat_map(|base| entries(&base.join("pgsql_tmp"))) {
        let name = entry.file_name();
        let owner =
            name.to_str().and_then(|name| name.strip_prefix("pgsql_tmp")?.split('.').next()?.parse().ok());
        if let Some(pid) = owner {
            // A parallel statement's files are in a directory named after its leader.
            let is_set = entry.file_type().is_ok_and(|kind| kind.is_dir());
            *bytes.entry(pid).or_default() +=
                if is_set { entries(&entry.path()).map(|file| length(&file)).sum() } else { length(&entry) };
        }
    }
    bytes
}
