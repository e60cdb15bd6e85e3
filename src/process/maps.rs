//! A process's mappings, from /proc/PID/maps.

use std::{fs, io, ops::Range, os::unix::fs::MetadataExt, path::PathBuf};

use super::proc_path;
use crate::recording::Pid;

#[derive(Clone, Debug, PartialEq)]
pub struct Mapping {
    pub range: Range<u64>,
    pub readable: bool,
    pub executable: bool,
    pub shared: bool,
    pub offset: u64,
    /// Zero for anonymous memory.
    pub inode: u64,
    pub path: String,
}

impl Mapping {
    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let permissions = fields.next()?;
        Some(Self {
            range: hex(start)?..hex(end)?,
            readable: permissions.contains('r'),
            executable: permissions.contains('x'),
            shared: permissions.contains('s'),
            offset: hex(fields.next()?)?,
            inode: fields.nth(1)?.parse().ok()?,
            path: fields.next().unwrap_or_default().trim_start().trim_end_matches(" (deleted)").to_owned(),
        })
    }

    pub fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    pub fn is_file(&self) -> bool {
        self.path.starts_with('/')
    }

    /// A path to the very file that is mapped, though it be deleted or in another mount namespace.
    /// Without CAP_SYS_ADMIN, there is one only while the file still has its name.
    pub fn link(&self, pid: Pid) -> Option<PathBuf> {
        let direct = proc_path(pid, &format!("map_files/{:x}-{:x}", self.range.start, self.range.end));
        let by_name = || proc_path(pid, &format!("root{}", self.path));
        let is_same =
            |path: &PathBuf| fs::metadata(path).is_ok_and(|file| file.is_file() && file.ino() == self.inode);
        Some(direct).filter(|path| path.is_file()).or_else(|| Some(by_name()).filter(is_same))
    }
}

/// In order of address.
#[derive(Clone, Debug, Default)]
pub struct Maps(pub Vec<Mapping>);

impl Maps {
    pub fn read(pid: Pid) -> io::Result<Self> {
        let text = fs::read(proc_path(pid, "maps"))?;
        Ok(Self(String::from_utf8_lossy(&text).lines().filter_map(Mapping::parse).collect()))
    }

    pub fn containing(&self, address: u64) -> Option<&Mapping> {
        let after = self.0.partition_point(|mapping| mapping.range.end <= address);
        self.0.get(after).filter(|mapping| mapping.range.contains(&address))
    }

    /// The mapping of each binary's code.
    pub fn code(&self) -> impl Iterator<Item = &Mapping> {
        self.0.iter().filter(|mapping| mapping.executable && mapping.is_file())
    }
}
