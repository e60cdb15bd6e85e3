//! Reads a live process's memory, and never makes it take a page that it does not have.
//!
//! `process_vm_readv` would un-share copy-on-write pages, so this goes through /proc/PID/mem, and
//! only to pages that are present. An absent page is read from the file behind it, or is zero.

use std::{fs::File, os::unix::fs::FileExt};

use rustc_hash::FxHashMap;

use super::{
    Fault, Maps, Memory,
    pages::{Page, PageMap},
    proc_path,
};
use crate::recording::Pid;

/// The unit of caching: no page is smaller.
const BLOCK: u64 = 4096;
const CACHED_BLOCKS: usize = 512;
const LONGEST_RUN: u64 = 16;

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
        })
    }

    pub fn maps(&mut self) -> Result<&Maps, Fault> {
        let maps = self.maps.take().map_or_else(|| Maps::read(self.pid), Ok).map_err(|_| Fault::Gone)?;
        Ok(self.maps.insert(maps))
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
        let mapping =
            self.maps()?.containing(address).filter(|mapping| mapping.readable).ok_or(Fault::Torn)?;
        if mapping.is_file() {
            let link = mapping.link(pid).ok_or(Fault::Torn)?;
            let offset = mapping.offset + (address - mapping.range.start);
            File::open(link).and_then(|file| file.read_at(into, offset)).map_err(|_| Fault::Torn)?;
        }
        Ok(())
    }

    fn fetch(&mut self, block: u64) -> Result<(), Fault> {
        let address = block * BLOCK;
        if self.pages.page(address)? == Page::Absent {
            self.pages.forget_around(address);
        }
        if self.places.len() >= CACHED_BLOCKS {
            self.refresh();
        }
        let page = self.pages.page(address)?;
        let (low, high) = match page {
            Page::Swapped => return Err(Fault::Swapped),
            Page::Absent => (block, block),
            _ => self.run_around(block),
        };
        let start = self.places.len() * BLOCK as usize;
        let end = start + ((high - low + 1) * BLOCK) as usize;
        self.cache.resize(self.cache.len().max(end), 0);
        if page == Page::Absent {
            let mut bytes = [0; BLOCK as usize];
            self.read_absent(address, &mut bytes)?;
            self.cache[start..end].copy_from_slice(&bytes);
        } else {
            self.memory.read_exact_at(&mut self.cache[start..end], low * BLOCK).map_err(|_| Fault::Torn)?;
        }
        self.places.extend((low..=high).zip((start..).step_by(BLOCK as usize)));
        Ok(())
    }
}

impl Memory for Remote {
    fn read(&mut self, mut address: u64, mut into: &mut [u8]) -> Result<(), Fault> {
        Fault::unless((BLOCK..1 << 57).contains(&address))?;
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
