//! Follows the blocks of a leak hunt, and finds those that are still in use.
//!
//! With glibc, `free` has no probe. A block is gone once a later one overlaps it, or the heap's books have it as free.

use std::{cell::RefCell, collections::BTreeMap, ops::Range};

use anyhow::Result;
use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::{
    domain::records::Pid,
    observe::{
        heap::Glibc,
        inspect::Inspector,
        kernel::uprobes::{Uprobes, types::heap_block as Block},
        postgres::contexts::Owners,
        process::{Fault, Remote, Weight},
    },
};

/// They take about 100 MB.
const MOST_BLOCKS: usize = 1 << 20;
/// An eighth of the probes' table.
const WORTH_COLLECTING: u64 = 1 << 14;

/// What is left of one block.
pub struct Kept {
    /// The call path that took it, or 0 if that is not who uses it.
    pub path: u64,
    pub bytes: u64,
    pub at: u64,
    /// The address of its context's name, or 0.
    pub context: u64,
    /// Its context ends with the transaction.
    pub is_passing: bool,
}

impl From<&Block> for Kept {
    fn from(block: &Block) -> Self {
        Self { path: block.path, bytes: block.bytes, at: block.at, context: 0, is_passing: false }
    }
}

fn extent(block: &Block) -> Range<u64> {
    block.address..block.address.saturating_add(block.bytes.max(1))
}

#[derive(Default)]
pub struct Hunt {
    /// The heap's books stand in for a probe on `free`.
    pub reads_books: bool,
    /// By process and address. None overlaps another.
    blocks: BTreeMap<(Pid, u64), Block>,
    added_when_collected: u64,
    /// Those for which there was no room.
    pub untracked: u64,
}

impl Hunt {
    pub fn new(reads_books: bool) -> Self {
        Self { reads_books, ..Self::default() }
    }

    /// Of blocks that overlap, only the latest is still allocated.
    fn add(&mut self, block: Block) {
        let (pid, Range { start, end }) = (block.owner, extent(&block));
        let below = self.blocks.range((pid, 0)..(pid, end)).rev().map(|(_, known)| known);
        let (older, newer): (Vec<Block>, Vec<Block>) =
            below.take_while(|known| extent(known).end > start).partition(|known| known.at < block.at);
        for known in older {
            self.blocks.remove(&(pid, known.address));
        }
        if self.blocks.len() >= MOST_BLOCKS {
            self.untracked += 1;
        } else if newer.is_empty() {
            self.blocks.insert((pid, start), block);
        }
    }

    fn collect(&mut self, uprobes: &mut Uprobes) -> Result<()> {
        self.added_when_collected = uprobes.globals().added_blocks;
        if !self.reads_books {
            // The probes' table is the whole truth.
            self.blocks.clear();
        }
        uprobes.blocks(self.reads_books)?.into_iter().for_each(|block| self.add(block));
        Ok(())
    }

    /// Empties the probes' table before it can fill.
    pub fn keep_up(&mut self, uprobes: &mut Uprobes) -> Result<()> {
        let is_due = uprobes.globals().added_blocks - self.added_when_collected > WORTH_COLLECTING;
        if self.reads_books && is_due { self.collect(uprobes) } else { Ok(()) }
    }

    /// The free chunks of a process's heap.
    fn free_ranges(&self, inspector: &Inspector, memory: &mut Remote) -> Result<Vec<Range<u64>>, Fault> {
        let free = RefCell::new(Vec::new());
        if let Some(books) = inspector.allocator.books.as_ref().filter(|_| self.reads_books) {
            let maps = memory.maps()?.clone();
            books.audit(memory, &maps, &|range| {
                free.borrow_mut().extend((!range.is_empty()).then_some(range));
                Weight::default()
            })?;
        }
        Ok(free.into_inner())
    }

    /// What `pids` still use of the blocks that they took before the time `before`; and why a heap could not be read.
    pub fn kept(
        &mut self,
        uprobes: &mut Uprobes,
        inspector: &Inspector,
        pids: &[Pid],
        before: u64,
    ) -> Result<(Vec<Kept>, FxHashMap<Pid, Fault>)> {
        let (mut kept, mut faults) = (Vec::new(), FxHashMap::default());
        for &pid in pids {
            let opened = Remote::open(pid)
                .and_then(|mut memory| Ok((self.free_ranges(inspector, &mut memory)?, memory)));
            let Ok((free, mut memory)) = opened.inspect_err(|fault| _ = faults.insert(pid, *fault)) else {
                continue;
            };
            // This comes after the books, so that a block which was handed out again by then is known to be.
            self.collect(uprobes)?;
            for Range { start, end } in free {
                self.blocks.extract_if((pid, start)..(pid, end), |_, block| block.at < before).for_each(drop);
            }
            let heap = memory.maps().ok().and_then(|maps| maps.iter().find(|mapping| mapping.is_heap()));
            let heap_start = heap.map_or(0, |heap| heap.range.start);
            let server = &inspector.server;
            let root = server.pointer(&mut memory, "TopMemoryContext").unwrap_or(0);
            let mut owners = Owners::new(&mut memory, &server.layout.offsets, server, root);
            for block in self
                .blocks
                .range((pid, 0)..=(pid, u64::MAX))
                .map(|(_, block)| block)
                .filter(|block| block.at < before)
            {
                // What is in swap has not been touched for a long time, as a leak is not.
                let is_gone = |found: Result<bool, Fault>| found != Ok(true) && found != Err(Fault::Swapped);
                if self.reads_books && is_gone(Glibc::is_allocated(&mut memory, extent(block), heap_start)) {
                    continue;
                }
                kept.push(match owners.of(&mut memory, extent(block)) {
                    Some(owned) => Kept {
                        path: if owned.has_first_chunk { block.path } else { 0 },
                        bytes: owned.used_bytes,
                        at: block.at,
                        context: owned.name,
                        is_passing: owned.is_passing,
                    },
                    None => block.into(),
                });
            }
        }
        Ok((kept.into_iter().filter(|kept| kept.bytes > 0).collect_vec(), faults))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_block_stays_unless_a_later_one_overlaps_it(places in prop::collection::vec((1..3u32, 1..200u64, 0..30u64), 0..40)) {
            let blocks = (1..).zip(places).map(|(at, (owner, address, bytes))| Block { at, owner, address, bytes, ..Block::default() }).collect_vec();
            let mut hunt = Hunt::default();
            blocks.iter().for_each(|block| hunt.add(*block));
            let replaces = |new: &Block, old: &Block| {
                new.at > old.at && new.owner == old.owner && new.address < extent(old).end && old.address < extent(new).end
            };
            let left = blocks.iter().filter(|old| !blocks.iter().any(|new| replaces(new, old)));
            prop_assert_eq!(hunt.blocks.values().map(|block| block.at).sorted().collect_vec(), left.map(|block| block.at).collect_vec());
        }
    }
}
