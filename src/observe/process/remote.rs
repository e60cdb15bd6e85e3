//! Reads a live process's memory, and never makes it take a page that it does not have.
//!
//! `process_vm_readv` would un-share copy-on-write pages, so this goes through /proc/PID/mem, and
//! only to pages that are present. An absent page is read from the file behind it, or is zero.

use std::{
    cmp::Ordering,
    fs::File,
    os::unix::fs::FileExt,
    time::{Duration, Instant},
};

use rustc_hash::FxHashMap;

use super::{
    Fault, Maps, Memory,
    pages::{Page, PageMap},
    proc_path,
};
use crate::domain::records::Pid;

/// The unit of caching: no page is smaller.
const BLOCK: u64 = 4096;
const CACHED_BLOCKS: usize = 512;
const LONGEST_RUN: u64 = 16;
/// After so many reads in a row that each skipped a block in the same direction, caching is a waste.
const STRIDES_TO_SKIM: u32 = 32;
const MOST_LOOKUPS: u32 = 8;
/// A process can lay its structures out so that a walk never ends. The largest real ones take seconds.
const LONGEST_READING: Duration = Duration::from_secs(120);
const READS_BETWEEN_CLOCK_CHECKS: u64 = 64;
/// No context's name is longer.
pub const LONGEST_CONSTANT: usize = 128;

pub struct Remote {
    pid: Pid,
    memory: File,
    pages: PageMap,
    maps: Option<Maps>,
    /// Each cached block's offset in `cache`.
    places: FxHashMap<u64, usize>,
    cache: Vec<u8>,
    /// The blocks that were fetched last, first and final: nearby misses read further ahead.
    last_run: (u64, u64),
    /// The block of the last read, which way it lay from the one before, and how many strides have gone that way.
    stride: (u64, Ordering, u32),
    opened: Instant,
    reads: u64,
}

impl Remote {
    pub fn open(pid: Pid) -> Result<Self, Fault> {
        Ok(Self {
            pid,
            memory: File::open(proc_path(pid, "mem")).map_err(|_| Fault::Gone)?,
            pages: PageMap::open(pid)?,
            maps: None,
            places: FxHashMap::default(),
            cache: Vec::new(),
            last_run: (0, 0),
            stride: (0, Ordering::Equal, 0),
            opened: Instant::now(),
            reads: 0,
        })
    }

    pub fn maps(&mut self) -> Result<&Maps, Fault> {
        let maps = self.maps.take().map_or_else(|| Maps::read(self.pid), Ok).map_err(|_| Fault::Gone)?;
        Ok(self.maps.insert(maps))
    }

    /// A C string from the read-only part of a binary, where no user's data can be.
    pub fn constant(&mut self, address: u64) -> Option<Vec<u8>> {
        let mapping = self.maps().ok()?.containing(address)?;
        let is_constant = mapping.is_file() && !mapping.writable && !mapping.shared;
        if is_constant { self.c_string(address, LONGEST_CONSTANT).ok() } else { None }
    }

    fn is_worth_fetching(&mut self, block: u64) -> bool {
        let present =
            matches!(self.pages.page(block * BLOCK), Ok(Page::Own | Page::Inherited | Page::Borrowed));
        present && !self.places.contains_key(&block)
    }

    /// The blocks to fetch along with `block`. A walk that moves steadily gets ever longer runs.
    fn run_around(&mut self, block: u64) -> (u64, u64) {
        let (last_low, last_high) = self.last_run;
        let length = LONGEST_RUN.min(2 * (last_high - last_low + 1));
        let (mut low, mut high) = (block, block);
        if block.wrapping_sub(last_high) <= 2 {
            while high - low + 1 < length && self.is_worth_fetching(high + 1) {
                high += 1;
            }
        } else if last_low.wrapping_sub(block) <= 2 {
            while high - low + 1 < length && low > 0 && self.is_worth_fetching(low - 1) {
                low -= 1;
            }
        }
        self.last_run = (low, high);
        (low, high)
    }

    fn read_absent(&mut self, address: u64, into: &mut [u8]) -> Result<(), Fault> {
        let pid = self.pid;
        let mapping = self.maps()?.containing(address).filter(|mapping| mapping.readable);
        let mapping = mapping.ok_or(Fault::Torn("a pointer leads to mapped memory"))?;
        if mapping.is_file() {
            let offset = mapping.offset.wrapping_add(address - mapping.range.start);
            let read = mapping.file(pid).and_then(|file| file.open().ok()?.read_at(into, offset).ok());
            Fault::unless(read.is_some(), "the file behind an absent page can be read")?;
        }
        Ok(())
    }

    /// What kind of page `block` is in, and the first and last of the blocks to fetch with it.
    fn plan_fetch(&mut self, block: u64, reads_ahead: bool) -> Result<(Page, (u64, u64)), Fault> {
        let address = block * BLOCK;
        for _ in 0..MOST_LOOKUPS {
            if self.pages.page(address)? == Page::Absent {
                self.pages.forget_around(address);
            }
            let page = self.pages.page(address)?;
            let run = match page {
                Page::Swapped => return Err(Fault::Swapped),
                Page::Own | Page::Inherited | Page::Borrowed if reads_ahead => self.run_around(block),
                _ => (block, block),
            };
            // This comes last, because the thread may have waited for a CPU at any point before.
            if !self.pages.is_stale() {
                return Ok((page, run));
            }
            self.pages.forget();
        }
        Err(Fault::Torn("a page can be read soon after it is found present"))
    }

    /// Reads only the bytes that are wanted, if this read is one of a walk that touches each block once, as along a
    /// list of large allocations. Returns whether it did.
    fn skim(&mut self, address: u64, into: &mut [u8]) -> Result<bool, Fault> {
        let (block, (last, last_direction, strides)) = (address / BLOCK, self.stride);
        let direction = block.cmp(&last);
        let goes_on = block.abs_diff(last) > 1 && direction == last_direction;
        self.stride = (block, direction, if goes_on { strides.saturating_add(1) } else { 0 });
        Ok(self.stride.2 >= STRIDES_TO_SKIM
            && address % BLOCK + into.len() as u64 <= BLOCK
            && self.plan_fetch(block, false)?.0 != Page::Absent
            && self.memory.read_exact_at(into, address).is_ok())
    }

    fn fetch(&mut self, block: u64) -> Result<(), Fault> {
        let address = block * BLOCK;
        if self.places.len() >= CACHED_BLOCKS {
            self.refresh();
        }
        let (page, (low, high)) = self.plan_fetch(block, true)?;
        let start = self.places.len() * BLOCK as usize;
        let end = start + ((high - low + 1) * BLOCK) as usize;
        self.cache.resize(self.cache.len().max(end), 0);
        if page == Page::Absent {
            let mut bytes = [0; BLOCK as usize];
            self.read_absent(address, &mut bytes)?;
            self.cache[start..end].copy_from_slice(&bytes);
        } else {
            let read = self.memory.read_exact_at(&mut self.cache[start..end], low * BLOCK);
            Fault::unless(read.is_ok(), "a present page can be read")?;
        }
        self.places.extend((low..=high).zip((start..).step_by(BLOCK as usize)));
        Ok(())
    }
}

impl Memory for Remote {
    fn read(&mut self, mut address: u64, mut into: &mut [u8]) -> Result<(), Fault> {
        Fault::unless((BLOCK..1 << 57).contains(&address), "a pointer is an address in user space")?;
        self.reads += 1;
        if self.reads.is_multiple_of(READS_BETWEEN_CLOCK_CHECKS) && self.opened.elapsed() > LONGEST_READING {
            return Err(Fault::Abandoned);
        }
        if self.skim(address, into)? {
            return Ok(());
        }
        while !into.is_empty() {
            let Some(place) = self.places.get(&(address / BLOCK)) else {
                self.fetch(address / BLOCK)?;
                continue;
            };
            let within = (address % BLOCK) as usize;
            let (now, later) = into.split_at_mut(into.len().min(BLOCK as usize - within));
            now.copy_from_slice(&self.cache[place + within..][..now.len()]);
            address += now.len() as u64;
            into = later;
        }
        Ok(())
    }

    fn refresh(&mut self) {
        self.places.clear();
        self.pages.forget();
    }
}
