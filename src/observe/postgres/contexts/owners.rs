//! Which context a block from malloc belongs to, and how much of it that context is using.

use std::{collections::BTreeMap, ops::Range};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Constants,
    blocks::{BLOCK_HEADER, Header, free_chunks, measure},
};
use crate::observe::{
    postgres::Offsets,
    process::{Fields, Memory, PAGE_SIZE},
};

/// Whatever is under one of these is freed by the end of its transaction, unless it is a held cursor.
const PASSING: [&[u8]; 3] = [b"TopPortalContext", b"MessageContext", b"TopTransactionContext"];
const MOST_CONTEXTS: usize = 1 << 20;
const MOST_ANCESTORS: usize = 1000;
const MOST_FREE_BYTES: u64 = 1 << 28;
/// How much glibc rounds a block up by, and from what size it may round to a page instead.
const CHUNK_ROUNDING: u64 = 32;
const LEAST_MAPPED: u64 = 128 << 10;
const SMALLEST_BLOCK: u64 = 256;

struct Context {
    name: u64,
    is_passing: bool,
    /// The size of each chunk in its free lists, by address.
    free: BTreeMap<u64, u64>,
}

pub struct Owned {
    /// The address of the context's name.
    pub name: u64,
    pub is_passing: bool,
    pub used_bytes: u64,
    /// The chunk that made the context take this block has not been freed.
    pub has_first_chunk: bool,
}

pub struct Owners<'a> {
    offsets: &'a Offsets,
    constants: &'a dyn Constants,
    known: FxHashMap<u64, Context>,
    in_tree: FxHashSet<u64>,
    /// The context of each block that does not say whose it is, by the block's address.
    silent_blocks: FxHashMap<u64, u64>,
}

impl<'a> Owners<'a> {
    /// Goes through the tree under `root`, as far as that holds still.
    pub fn new(
        memory: &mut impl Memory,
        offsets: &'a Offsets,
        constants: &'a dyn Constants,
        root: u64,
    ) -> Self {
        let (mut silent_blocks, mut waiting, mut seen) =
            (FxHashMap::default(), vec![root], FxHashSet::default());
        while let Some(address) =
            waiting.pop().filter(|_| seen.len().max(silent_blocks.len()) < MOST_CONTEXTS)
        {
            let Some(Ok(header)) = seen.insert(address).then(|| Header::read(memory, offsets, address))
            else {
                continue;
            };
            waiting.extend([offsets.context_next, offsets.context_first_child].map(|link| header.word(link)));
            if header.tag() != offsets.tag_alloc_set {
                let _ =
                    measure(memory, offsets, &header, |block| _ = silent_blocks.insert(block.start, address));
            }
        }
        Self { offsets, constants, known: FxHashMap::default(), in_tree: seen, silent_blocks }
    }

    fn context(&mut self, memory: &mut impl Memory, address: u64) -> Option<&Context> {
        let offsets = self.offsets;
        if !self.known.contains_key(&address) {
            let header = Header::read(memory, offsets, address).ok()?;
            let bytes = header.allocated(offsets).ok()?;
            let mut free = BTreeMap::new();
            if header.tag() == offsets.tag_alloc_set {
                // The lists of a context that is in use may be torn, and then count as far as they were read.
                let _ = free_chunks(
                    memory,
                    offsets,
                    header.own_fields(offsets),
                    bytes.min(MOST_FREE_BYTES),
                    |chunk| {
                        free.insert(chunk.start, chunk.end - chunk.start);
                    },
                );
            }
            let name = header.word(offsets.context_name);
            let ancestors = std::iter::successors(Some(header), |child| {
                Header::read(memory, offsets, child.word(offsets.context_parent)).ok()
            });
            let mut names = ancestors
                .take(MOST_ANCESTORS)
                .filter_map(|header| self.constants.constant(header.word(offsets.context_name)));
            let is_passing = names.any(|name| PASSING.contains(&name));
            self.known.insert(address, Context { name, is_passing, free });
        }
        self.known.get(&address)
    }

    /// The context of the AllocSet block whose header is at `header`, and how far it is filled, if it ends where `block` does.
    /// Memory that was never written can look like a block that was once there, but hardly one of the same size.
    fn set_block(&self, memory: &mut impl Memory, header: u64, block: &Range<u64>) -> Option<(u64, u64)> {
        let fields: [u8; BLOCK_HEADER] = memory.bytes(header).ok().filter(|_| block.contains(&header))?;
        let (filled, end) =
            (fields.word(self.offsets.set_block_free), fields.word(self.offsets.set_block_end));
        let most_rounding = if block.end - block.start < LEAST_MAPPED { CHUNK_ROUNDING } else { *PAGE_SIZE };
        (header < filled && filled <= end && block.end.wrapping_sub(end) <= most_rounding)
            .then_some((fields.word(0), filled))
    }

    pub fn of(&mut self, memory: &mut impl Memory, block: Range<u64>) -> Option<Owned> {
        let (offsets, size) =
            (self.offsets, Some(block.end - block.start).filter(|size| *size >= SMALLEST_BLOCK)?);
        let whole = |context: &Context| Owned {
            name: context.name,
            is_passing: context.is_passing,
            used_bytes: size,
            has_first_chunk: true,
        };
        // A context is at the start of its own first block.
        let listed = self.silent_blocks.get(&block.start).or(self.in_tree.get(&block.start)).copied();
        if let Some(context) = listed {
            return self.context(memory, context).map(whole);
        }
        if let Some((context, filled)) = self.set_block(memory, block.start, &block) {
            let context = self.context(memory, context)?;
            let free = context.free.range(block.start..filled).map(|(_, bytes)| bytes).sum();
            return Some(Owned {
                used_bytes: (filled - block.start).saturating_sub(free),
                has_first_chunk: !context.free.contains_key(&(block.start + offsets.set_block_size)),
                ..whole(context)
            });
        }
        // A deleted AllocSet may be kept, with its first block, for the next one.
        let first_block = memory.word(block.start + offsets.context_size + offsets.set_blocks).ok()?;
        self.set_block(memory, first_block, &block).filter(|(context, _)| *context == block.start)?;
        self.context(memory, block.start).map(|context| Owned { used_bytes: 0, ..whole(context) })
    }
}
