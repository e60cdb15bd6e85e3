//! A process's mappings, from /proc/PID/maps.

use std::{io, ops::Range};

use super::{Handle, read_proc};
use crate::domain::{records::Pid, units::MB};

/// Enough for the kernel's default limit of 65,530 mappings, at ordinary lengths of path.
const LONGEST_LIST: u64 = 16 * MB;

#[derive(Clone, Debug, PartialEq)]
pub struct Mapping {
    pub range: Range<u64>,
    pub readable: bool,
    pub writable: bool,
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
        let (offset, inode) = (hex(fields.next()?)?, fields.nth(1)?.parse().ok()?);
        let path = fields.next().unwrap_or_default().trim_ascii_start();
        Some(Self {
            range: hex(start)?..hex(end)?,
            readable: permissions.contains('r'),
            writable: permissions.contains('w'),
            executable: permissions.contains('x'),
            shared: permissions.contains('s'),
            offset,
            inode,
            path: path.strip_suffix(" (deleted)").unwrap_or(path).to_owned(),
        })
    }

    pub fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// Whether it is part of the heap that grows by `brk`.
    pub fn is_heap(&self) -> bool {
        self.path == "[heap]"
    }

    pub fn is_file(&self) -> bool {
        self.path.starts_with('/')
    }

    /// The very file that is mapped, though it be deleted or in another mount namespace.
    /// Without CAP_SYS_ADMIN, it can be found only while it still has its name.
    pub fn file(&self, pid: Pid) -> Option<Handle> {
        let direct = Handle::in_proc(pid, &format!("map_files/{:x}-{:x}", self.range.start, self.range.end));
        let is_same = |file: &Handle| file.id().is_ok_and(|(_, inode)| inode == self.inode);
        direct.ok().or_else(|| Handle::in_root_of(pid, &self.path).ok().filter(is_same))
    }
}

/// A process's mappings, in order of address.
#[derive(Clone, Debug, Default)]
pub struct Maps(Vec<Mapping>);

impl Maps {
    pub fn read(pid: Pid) -> io::Result<Self> {
        let text = read_proc(pid, "maps", LONGEST_LIST)?;
        Ok(Self(String::from_utf8_lossy_owned(text).lines().filter_map(Mapping::parse).collect()))
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Mapping> {
        self.0.iter()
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
