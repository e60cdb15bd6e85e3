//! The blocks and free space of one context, for each of the four types of context.
//!
//! No header of PostgreSQL's gives the offsets of these structures, so every step checks what it reads.

use std::ops::Range;

use crate::observe::{
    postgres::{Offsets, layout::ABSENT},
    process::{Fault, Fields, Memory},
};

/// The most that a fork's `MemoryContextData` may take. PostgreSQL's own has 80 bytes.
pub const LARGEST_COMMON_HEADER: u64 = 192;
/// Enough of what follows it to cover each type's own fields.
const OWN_FIELDS: u64 = 104;
/// Enough to cover the header of any type's block.
pub const BLOCK_HEADER: usize = 56;
/// A first block that starts within this distance of its context is one allocation with it.
const LARGEST_CONTEXT: u64 = 512;
const MOST_LISTED_BLOCKS: usize = 4096;
/// Of a context with the usual sizes, its header included.
const FIRST_BLOCK_SIZE: u64 = 8192;
const SMALLEST_BLOCK: u64 = 32;
/// No machine has a block this large.
const IMPOSSIBLE_SIZE: u64 = 1 << 44;
/// A `dlist_node` or a `dlist_head`: a pointer to the previous node, and one to the next.
const LINKS: u64 = 16;

const FREE_LISTS: u64 = 11;
const SMALLEST_CHUNK: u64 = 8;
const CHUNK_LIST_MASK: u64 = (1 << 29) - 1;
/// Since 16, a Slab sorts its blocks into this many lists by how full they are.
const SLAB_LISTS: u64 = 3;
const MOST_SLAB_LISTS: u64 = 1 << 20;

/// A copy of the start of one context.
pub struct Header {
    pub address: u64,
    bytes: [u8; (LARGEST_COMMON_HEADER + OWN_FIELDS) as usize],
}

impl Header {
    pub fn read(memory: &mut impl Memory, offsets: &Offsets, address: u64) -> Result<Self, Fault> {
        let mut header = Self { address, bytes: [0; _] };
        memory.read(address, &mut header.bytes[..(offsets.context_size + OWN_FIELDS) as usize])?;
        Ok(header)
    }

    pub fn word(&self, offset: u64) -> u64 {
        self.bytes.word(offset)
    }

    pub fn own_fields(&self, offsets: &Offsets) -> &[u8] {
        &self.bytes[offsets.context_size as usize..]
    }

    pub fn tag(&self) -> u64 {
        self.bytes.int(0).into()
    }

    /// The context's own count of its bytes.
    pub fn allocated(&self, offsets: &Offsets) -> Result<u64, Fault> {
        let types = [offsets.tag_alloc_set, offsets.tag_generation, offsets.tag_slab, offsets.tag_bump];
        Fault::unless(types.contains(&self.tag()), "a context is of a known type")?;
        let count = self.word(offsets.context_allocated);
        Fault::unless(count < IMPOSSIBLE_SIZE, "a context's count of bytes is plausible").map(|()| count)
    }
}

/// A context's bytes, as `MemoryContextStats` counts them.
pub struct Usage {
    pub total: u64,
    pub free: Option<u64>,
}

struct BlockReader<'a, M, F> {
    memory: &'a mut M,
    offsets: &'a Offsets,
    context: u64,
    /// The fields of the context's own type, which follow the common header.
    own_fields: &'a [u8],
    /// A bound on the total. The blocks may outgrow the context's count while they are read, but not by much.
    most_bytes: u64,
    /// How far the total may be from the context's count, which leaves out the context's own header.
    tolerance: u64,
    total: u64,
    on_block: F,
}

impl<M: Memory, F: FnMut(Range<u64>)> BlockReader<'_, M, F> {
    fn add(&mut self, start: u64, size: u64) -> Result<(), Fault> {
        Fault::unless(
            (SMALLEST_BLOCK..IMPOSSIBLE_SIZE).contains(&size) && self.total + size <= self.most_bytes,
            "blocks are of a size that their context allows",
        )?;
        self.total += size;
        (self.on_block)(start..start + size);
        Ok(())
    }

    fn is_first_block(&self, block: u64) -> bool {
        block.wrapping_sub(self.context) < LARGEST_CONTEXT
    }

    /// Adds a block that ends at `end`, with the context's header if they are one allocation.
    /// Returns its free bytes.
    fn add_up_to(&mut self, block: u64, free_start: u64, end: u64) -> Result<u64, Fault> {
        Fault::unless(block < free_start && free_start <= end, "a block's free space lies within it")?;
        let start = if self.is_first_block(block) { self.context } else { block };
        self.add(start, end - start)?;
        Ok(end - free_start)
    }

    /// Visits each node of the circular list whose head is the own field at `offset`, and sums the free
    /// bytes that `visit` returns. `visit` has to add a block, so that `most_bytes` ends any cycle.
    fn each_in_list(
        &mut self,
        offset: u64,
        mut visit: impl FnMut(&mut Self, u64) -> Result<u64, Fault>,
    ) -> Result<u64, Fault> {
        let head = self.context + self.offsets.context_size + offset;
        let [_, first] = self.memory.words(head)?;
        let (mut previous, mut node, mut free) = (head, first, 0);
        while node != head && node != 0 {
            let [backward, forward] = self.memory.words(node)?;
            Fault::unless(backward == previous, "a list of blocks links back")?;
            free += visit(self, node)?;
            (previous, node) = (node, forward);
        }
        Ok(free)
    }

    /// Like the three below, it adds the context's blocks and returns its free bytes.
    fn alloc_set(&mut self) -> Result<Option<u64>, Fault> {
        let offsets = self.offsets;
        let newest = self.own_fields.word(offsets.set_blocks);
        let (mut previous, mut block, mut free) = (0, newest, 0);
        let mut has_first_block = false;
        while block != 0 {
            let fields: [u8; BLOCK_HEADER] = self.memory.bytes(block)?;
            // New blocks go in at the front, so the newest may have gained a neighbour since.
            let links_back = previous == 0 || fields.word(offsets.set_block_previous) == previous;
            Fault::unless(
                fields.word(0) == self.context && links_back,
                "a block points to its AllocSet, and links back",
            )?;
            free += self.add_up_to(
                block,
                fields.word(offsets.set_block_free),
                fields.word(offsets.set_block_end),
            )?;
            has_first_block |= self.is_first_block(block);
            (previous, block) = (block, fields.word(offsets.set_block_next));
            Fault::unless(block != newest, "an AllocSet's blocks form no cycle")?;
        }
        Fault::unless(has_first_block, "an AllocSet has its first block")?;
        match free_chunks(self.memory, offsets, self.own_fields, self.total, |_| {}) {
            Err(Fault::Torn(_)) => Ok(None),
            chunks => Ok(Some(free + chunks?)),
        }
    }

    fn generation(&mut self) -> Result<u64, Fault> {
        let offsets = self.offsets;
        self.add(self.context, offsets.context_size + offsets.generation_blocks + LINKS)?;
        self.each_in_list(offsets.generation_blocks, |reader, block| {
            let fields: [u8; BLOCK_HEADER] = reader.memory.bytes(block)?;
            let (size, end) =
                (fields.word(offsets.generation_block_bytes), fields.word(offsets.generation_block_end));
            Fault::unless(
                block.checked_add(size) == Some(end),
                "a Generation block ends where its size says",
            )?;
            reader.add(block, size)?;
            let free = end.wrapping_sub(fields.word(offsets.generation_block_free));
            Fault::unless(free <= size, "a Generation block's free space lies within it")?;
            Ok(free)
        })
    }

    fn slab(&mut self) -> Result<u64, Fault> {
        let offsets = self.offsets;
        let field = |offset| u64::from(self.own_fields.int(offset));
        let (chunk_size, block_size) = (field(offsets.slab_chunk_size), field(offsets.slab_block_size));
        // Until 15 there was a list for each possible number of free chunks.
        let lists = match offsets.slab_chunks_per_block {
            ABSENT => SLAB_LISTS,
            chunks_per_block => field(chunks_per_block) + 1,
        };
        Fault::unless(lists < MOST_SLAB_LISTS && chunk_size <= block_size, "a Slab's sizes fit together")?;
        self.most_bytes += LINKS * lists;
        self.tolerance += LINKS * lists;
        self.add(self.context, offsets.context_size + offsets.slab_lists + LINKS * lists)?;

        let add_block = |reader: &mut Self, link: u64| {
            let block = link.wrapping_sub(offsets.slab_block_link);
            let free_chunks = reader.memory.int(block.wrapping_add(offsets.slab_block_free_chunks))?;
            let free = u64::from(free_chunks) * chunk_size;
            Fault::unless(free <= block_size, "a Slab block has no more free than it holds")?;
            reader.add(block, block_size).map(|()| free)
        };
        if offsets.slab_spare_blocks != ABSENT {
            self.each_in_list(offsets.slab_spare_blocks, add_block)?;
        }
        (0..lists).map(|list| self.each_in_list(offsets.slab_lists + LINKS * list, add_block)).sum()
    }

    fn bump(&mut self) -> Result<u64, Fault> {
        let offsets = self.offsets;
        let free = self.each_in_list(offsets.bump_blocks, |reader, block| {
            let fields: [u8; BLOCK_HEADER] = reader.memory.bytes(block)?;
            reader.add_up_to(block, fields.word(offsets.bump_block_free), fields.word(offsets.bump_block_end))
        })?;
        // Unlike the other types, it leaves its own header out of its total.
        let without_header = self.total.checked_sub(offsets.context_size + offsets.bump_blocks + LINKS);
        self.total = without_header.ok_or(Fault::Torn("a Bump context has its first block"))?;
        Ok(free)
    }
}

/// Passes on each chunk in an AllocSet's free lists, and returns their bytes, which cannot be over `most_bytes`.
pub(super) fn free_chunks(
    memory: &mut impl Memory,
    offsets: &Offsets,
    own_fields: &[u8],
    most_bytes: u64,
    mut on_chunk: impl FnMut(Range<u64>),
) -> Result<u64, Fault> {
    let mut free = 0;
    for list in 0..FREE_LISTS {
        let size = SMALLEST_CHUNK << list;
        let mut chunk = own_fields.word(offsets.set_free_lists + 8 * list);
        while chunk != 0 {
            let [header, next] = memory.words(chunk)?;
            // Until 15 a chunk's header held its size; since 16, its list's number.
            let belongs = match offsets.chunk_list_bit {
                ABSENT => header == size,
                bit => header >> bit & CHUNK_LIST_MASK == list,
            };
            free += size + offsets.chunk_header_size;
            Fault::unless(belongs && free <= most_bytes, "a free chunk is of its list's size")?;
            on_chunk(chunk..chunk + size + offsets.chunk_header_size);
            chunk = next;
        }
    }
    Ok(free)
}

/// Measures one context, and passes each of its blocks to `on_block`.
pub fn measure(
    memory: &mut impl Memory,
    offsets: &Offsets,
    header: &Header,
    on_block: impl FnMut(Range<u64>),
) -> Result<Usage, Fault> {
    let (tag, count) = (header.tag(), header.allocated(offsets)?);
    let mut reader = BlockReader {
        memory,
        offsets,
        context: header.address,
        own_fields: header.own_fields(offsets),
        most_bytes: 2 * (count + LARGEST_CONTEXT),
        tolerance: if tag == offsets.tag_alloc_set { 0 } else { 2 * LARGEST_CONTEXT },
        total: 0,
        on_block,
    };
    let free = match tag {
        _ if tag == offsets.tag_alloc_set => reader.alloc_set()?,
        _ if tag == offsets.tag_generation => Some(reader.generation()?),
        _ if tag == offsets.tag_slab => Some(reader.slab()?),
        _ => Some(reader.bump()?),
    };

    // The blocks have to agree with the context's own count, as it was before or is after.
    let BlockReader { total, tolerance, .. } = reader;
    if total.abs_diff(count) > tolerance {
        memory.refresh();
        let after = memory.word(header.address + offsets.context_allocated)?;
        Fault::unless(
            total.abs_diff(after) <= tolerance || (count.min(after)..count.max(after)).contains(&total),
            "a context's blocks add up to its count",
        )?;
    }
    Ok(Usage { total, free: free.filter(|free| *free <= total) })
}

/// The bytes at the end of a context's newest block that have not been handed out.
pub fn unused_bytes(memory: &mut impl Memory, offsets: &Offsets, header: &Header) -> Result<u64, Fault> {
    // The head of a circular list has its pointer to the first node second.
    let (newest, free, end) = match header.tag() {
        tag if tag == offsets.tag_alloc_set => {
            (offsets.set_blocks, offsets.set_block_free, offsets.set_block_end)
        }
        tag if tag == offsets.tag_generation => {
            (offsets.generation_blocks + 8, offsets.generation_block_free, offsets.generation_block_end)
        }
        tag if tag == offsets.tag_bump => {
            (offsets.bump_blocks + 8, offsets.bump_block_free, offsets.bump_block_end)
        }
        _ => return Ok(0),
    };
    let block = header.word(offsets.context_size + newest);
    let fields: [u8; BLOCK_HEADER] = memory.bytes(block)?;
    let (free, end) = (fields.word(free), fields.word(end));
    Fault::unless(block < free && free <= end, "a block's free space lies within it").map(|()| end - free)
}

/// The part of each of an AllocSet's blocks that has been handed out, oldest first.
pub fn filled_blocks(
    memory: &mut impl Memory,
    offsets: &Offsets,
    context: u64,
) -> Result<Vec<Range<u64>>, Fault> {
    let mut blocks = Vec::new();
    let mut block = memory.word(context + offsets.context_size + offsets.set_blocks)?;
    while block != 0 && blocks.len() < MOST_LISTED_BLOCKS {
        let fields: [u8; BLOCK_HEADER] = memory.bytes(block)?;
        Fault::unless(fields.word(0) == context, "a block points to its AllocSet")?;
        blocks.push(block..fields.word(offsets.set_block_free));
        block = fields.word(offsets.set_block_next);
    }
    if block != 0 {
        // The list is too long to follow, but the first block is known to follow its context.
        blocks.push(context..context + FIRST_BLOCK_SIZE);
    }
    blocks.reverse();
    Ok(blocks)
}
