//! Which context a block from malloc belongs to, and how much of it that context is using.

use std::{collections::BTreeMap, ops::Range};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Constants,
    blocks::{BLOCK_HEADER, Header, free_chunks, measure},
};
use crate::observe::{
    postgres::Offsets,
    process::{Fields, Memory},
};

/// Whatever is under one of these is freed by the end of its transaction, unless it is a held cursor.
const PASSING: [&[u8]; 3] = [b"TopPortalContext", b"MessageContext", b"TopTransactionContext"];
const MOST_CONTEXTS: usize = 1 << 20;
const MOST_ANCESTORS: usize = 1000;
const MOST_FREE_BYTES: u64 = 1 << 28;
/// malloc rounds a block up by less than this.
const MOST_ROUNDING: u64 = 1 << 16;
const SMALLEST_BLOCK: u64 = 256;

struct Context {
    name: u64,
    is_deleted: bool,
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
        Self { offsets, constants, known: FxHashMap::default(), silent_blocks }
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
            let is_root = self.constants.constant(name) == Some(super::ROOT_NAME.as_bytes());
            // A deleted AllocSet may be kept, with its first block, for the next one.
            let is_deleted = header.word(offsets.context_parent) == 0 && !is_root;
            let ancestors = std::iter::successors(Some(header), |child| {
                Header::read(memory, offsets, child.word(offsets.context_parent)).ok()
            });
            let mut names = ancestors
                .take(MOST_ANCESTORS)
                .filter_map(|header| self.constants.constant(header.word(offsets.context_name)));
            let is_passing = names.any(|name| PASSING.contains(&name));
            self.known.insert(address, Context { name, is_deleted, is_passing, free });
        }
        self.known.get(&address)
    }

    /// A block is an AllocSet's if it starts with a pointer to that, and any context's if it starts with the context.
    pub fn of(&mut self, memory: &mut impl Memory, block: Range<u64>) -> Option<Owned> {
        let (offsets, size) = (self.offsets, block.end - block.start);
        if size < SMALLEST_BLOCK {
            return None;
        }
        let fields: [u8; BLOCK_HEADER] = memory.bytes(block.start).ok()?;
        let (filled, end) = (fields.word(offsets.set_block_free), fields.word(offsets.set_block_end));
        let listed = self.silent_blocks.get(&block.start).copied();
        let is_later_block = listed.is_none()
            && block.start < filled
            && filled <= end
            && block.end.wrapping_sub(end) < MOST_ROUNDING;
        let context = self
            .context(memory, if is_later_block { fields.word(0) } else { listed.unwrap_or(block.start) })?;
        let used_bytes = if context.is_deleted {
            0
        } else if is_later_block {
            (filled - block.start)
                .saturating_sub(context.free.range(block.start..filled).map(|(_, bytes)| bytes).sum())
        } else {
            size
        };
        Some(Owned {
            name: context.name,
            is_passing: context.is_passing,
            used_bytes,
            has_first_chunk: !is_later_block
                || !context.free.contains_key(&(block.start + offsets.set_block_size)),
        })
    }
}
