//! The cluster's shared memory, read through its own file so that no process maps a page for it.

use std::{
    cmp::Reverse,
    fs::File,
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
};

use itertools::Itertools;

use super::{
    Offsets,
    layout::ABSENT,
    shared_index::{IndexEntry, read_index},
};
use crate::{
    domain::{
        records::{Buffers, Pid, Shared},
        text::Text,
    },
    observe::process::{Fault, Fields, FileId, Handle, Mapping, Maps, Memory, PAGE_SIZE, Remote},
};

const MAGIC: u32 = 679_834_894;
/// The most that `shared_buffers` allows.
const MOST_BUFFERS: u64 = 1 << 30;

/// What each entry of the shared memory index is for, by a part of its name. The first match wins.
const PURPOSES: [(&str, &[&str]); 7] = [
    ("buffers", &["Buffer Blocks"]),
    ("WAL", &["XLOG", "Wal", "WAL"]),
    ("locks", &["LOCK", "Lock", "PredXact", "RWConflict", "SERIALIZABLE", "Fast-Path"]),
    ("prepared transactions", &["Prepared Transaction"]),
    ("sessions", &["Backend ", "Proc", "PROC", "shmInval"]),
    ("buffer bookkeeping", &["Buffer", "Checkpoint", "Aio"]),
    ("SLRUs", &["Xact", "xact", "ransaction", "Subtrans", "CommitTs", "commit_timestamp", "otify", "erial"]),
];

/// Where the main segment is. It holds no file open, which would keep the segment alive after a crash.
#[derive(Clone)]
pub struct SharedMemory {
    postmaster: Pid,
    /// The segment's file, which only CAP_SYS_ADMIN may open.
    file: Option<(Mapping, FileId)>,
    range: Range<u64>,
    huge_pages: bool,
    index: Vec<IndexEntry>,
}

enum Access {
    File(File),
    /// The postmaster set up everything that is read here, so it has those pages mapped.
    Postmaster(Box<Remote>),
}

pub struct Segment {
    access: Access,
    range: Range<u64>,
}

impl Memory for Segment {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), Fault> {
        Fault::unless(self.range.contains(&address), "a pointer is within shared memory")?;
        match &mut self.access {
            Access::File(file) => file
                .read_exact_at(into, address - self.range.start)
                .map_err(|_| Fault::Torn("shared memory can be read")),
            Access::Postmaster(remote) => {
                remote.refresh();
                remote.read(address, into)
            }
        }
    }
}

impl Segment {
    /// Whether reading `range` would need no page from swap.
    #[allow(unsafe_code)]
    fn is_resident(&self, range: Range<u64>) -> bool {
        // Through the postmaster, a page in swap is refused as it is read.
        let Access::File(file) = &self.access else { return true };
        let first = (range.start - self.range.start) / *PAGE_SIZE * *PAGE_SIZE;
        let length = (range.end - self.range.start - first) as usize;
        let Ok(map) = memmap2::MmapOptions::new().offset(first).len(length).map_raw_read_only(file) else {
            return false;
        };
        let mut pages = vec![0; length.div_ceil(*PAGE_SIZE as usize)];
        // SAFETY: the range is mapped, and `pages` has a byte for each page of it.
        let status = unsafe { libc::mincore(map.as_mut_ptr().cast(), length, pages.as_mut_ptr()) };
        status == 0 && pages.iter().all(|page| page & 1 == 1)
    }
}

impl SharedMemory {
    pub fn find(postmaster: Pid, maps: &Maps) -> Option<Self> {
        let shared = maps.iter().filter(|mapping| mapping.shared);
        shared.sorted_by_key(|mapping| Reverse(mapping.len())).find_map(|mapping| {
            let file = mapping.file(postmaster);
            let mut found = Self {
                postmaster,
                huge_pages: file
                    .as_ref()
                    .map_or(mapping.file_name() == "anon_hugepage", Handle::is_in_huge_pages),
                file: file.and_then(|file| Some((mapping.clone(), file.id().ok()?))),
                range: mapping.range.clone(),
                index: Vec::new(),
            };
            let index = read_index(&mut found.open()?, &found.range);
            found.index = index
                .inspect_err(|fault| log::debug!("postmaster {postmaster}: {fault}"))
                .unwrap_or_default();
            Some(found)
        })
    }

    pub fn handle(&self) -> Option<Handle> {
        let (mapping, id) = self.file.as_ref()?;
        mapping.file(self.postmaster).filter(|file| file.id().is_ok_and(|now| now == *id))
    }

    /// Fails once the postmaster has replaced the segment, as it does after a crash.
    pub fn open(&self) -> Option<Segment> {
        let access = match &self.file {
            Some(_) => Access::File(self.handle()?.open().ok()?),
            None => Access::Postmaster(Box::new(Remote::open(self.postmaster).ok()?)),
        };
        let mut segment = Segment { access, range: self.range.clone() };
        (segment.int(self.range.start) == Ok(MAGIC)).then_some(segment)
    }

    pub fn locate(&self, name: &str) -> Option<Range<u64>> {
        self.index.iter().find(|entry| &*entry.name == name).map(|entry| entry.range.clone())
    }

    fn parts(&self) -> Vec<(Text, u64)> {
        // A hash table's entry covers only its header. Its elements follow, up to the next entry.
        let in_order = self.index.iter().sorted_by_key(|entry| entry.range.start).collect_vec();
        let sizes = in_order.iter().enumerate().map(|(at, entry)| {
            let is_table = entry.name.ends_with("hash") || entry.name.ends_with("Table");
            let next = if is_table { in_order.get(at + 1) } else { None };
            let purpose =
                PURPOSES.iter().find(|(_, words)| words.iter().any(|word| entry.name.contains(word)));
            let end = next.map_or(entry.range.end, |next| next.range.start);
            (purpose.map_or("other", |(purpose, _)| purpose), end - entry.range.start)
        });
        let mut parts = sizes.filter(|(purpose, _)| *purpose != "other").into_grouping_map().sum();
        parts.insert("other", (self.range.end - self.range.start).saturating_sub(parts.values().sum()));
        let largest_first = parts.into_iter().sorted_by_key(|(purpose, size)| (Reverse(*size), *purpose));
        largest_first.map(|(purpose, size)| (purpose.into(), size)).collect()
    }

    /// Reads runs of descriptors from all over the array.
    fn sample_buffers(&self, offsets: &Offsets) -> Option<Buffers> {
        const RUNS: u64 = 64;
        const DESCRIPTORS_PER_RUN: u64 = 64;
        let (mut segment, array) = (self.open()?, self.locate("Buffer Descriptors")?);
        let (length, run_length) = (array.end - array.start, DESCRIPTORS_PER_RUN * offsets.buffer_size);
        if offsets.buffer_state == ABSENT || length > MOST_BUFFERS * offsets.buffer_size {
            return None;
        }
        if !self.huge_pages && !segment.is_resident(array.clone()) {
            return None;
        }
        let stride = (length / RUNS).next_multiple_of(run_length).max(run_length);
        let mut buffers = Buffers::default();
        let mut run = vec![0; run_length as usize];
        for start in array.clone().step_by(stride as usize) {
            run.truncate((array.end - start) as usize);
            segment.read(start, &mut run).ok()?;
            for descriptor in run.chunks_exact(offsets.buffer_size as usize) {
                let state = u64::from(descriptor.int(offsets.buffer_state));
                if state & offsets.buffer_valid_mask == 0 {
                    buffers.unused += 1;
                } else {
                    let usage =
                        (state & offsets.buffer_usage_mask) >> offsets.buffer_usage_mask.trailing_zeros();
                    *buffers.by_usage.get_mut(usage as usize)? += 1;
                    buffers.dirty += u32::from(state & offsets.buffer_dirty_mask != 0);
                }
            }
        }
        Some(buffers)
    }

    /// How much of the segment takes memory or swap, or all of it where that cannot be seen.
    /// Once the postmaster has died or let go of it, there is no answer.
    pub fn allocated(&self) -> Option<u64> {
        let size = self.range.end - self.range.start;
        // Huge pages are set aside when they are mapped, whether or not they are ever touched.
        if self.huge_pages || self.file.is_none() {
            return Some(size);
        }
        Some(size.min(self.handle()?.metadata().ok()?.blocks().saturating_mul(512)))
    }

    pub fn describe(&self, offsets: &Offsets) -> Option<Shared> {
        Some(Shared {
            size: self.range.end - self.range.start,
            allocated: self.allocated()?,
            huge_pages: self.huge_pages,
            parts: self.parts(),
            buffers: self.sample_buffers(offsets),
        })
    }
}

/// A segment of dynamic shared memory that a process maps.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct DynamicSegment {
    pub handle: u32,
    pub inode: u64,
    pub bytes: u64,
}

pub fn dsm_segments(maps: &Maps) -> Vec<DynamicSegment> {
    let handle = |name: &str| name.strip_prefix("PostgreSQL.").or(name.strip_prefix("mmap."))?.parse().ok();
    let segment = |mapping: &Mapping| {
        Some(DynamicSegment {
            handle: handle(mapping.file_name())?,
            inode: mapping.inode,
            bytes: mapping.len(),
        })
    };
    maps.iter().filter(|mapping| mapping.shared).filter_map(segment).sorted().collect()
}
