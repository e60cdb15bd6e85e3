//! glibc malloc's own books: its arenas, and their bins of free chunks.

use std::ops::Range;

use anyhow::{Context, Result};

use super::audit::{Audit, IMPOSSIBLE_SIZE, Weigh};
use crate::observe::process::{Fault, Fields, Image, Memory, PAGE_SIZE};

/// Where `top` is in an arena: since 2.43, which has no fast bins; since 2.27; and before.
const TOP_OFFSETS: [u64; 3] = [8, 96, 88];
/// The fast bins come just before `top`.
const FAST_BINS: usize = 10;
const BINS: u64 = 127;
const MOST_ARENAS: u32 = 4096;

// An arena's other fields, counted from its `top`.
const FIRST_BIN: u64 = 16;
const NEXT_ARENA: u64 = 2064;
const ATTACHED_THREADS: u64 = 2080;
const SYSTEM_MEM: u64 = 2088;

// A chunk's fields. The lowest bits of its size are flags.
const CHUNK_SIZE: u64 = 8;
const CHUNK_LINKS: u64 = 16;
const CHUNK_FLAGS: u64 = 7;
const IS_MMAPPED: u64 = 2;
const LARGEST_CACHED_CHUNK: u64 = 1040;
const IMPOSSIBLE_ADDRESS: u64 = 1 << 48;
const ALIGNMENT: u64 = 16;
const SMALLEST_CHUNK: u64 = 32;
/// The start of a free chunk, which malloc keeps using.
const FREE_CHUNK_HEADER: u64 = 48;
/// A fast bin's link is mangled with the page number of its own address.
const MANGLING_SHIFT: u32 = 12;

/// `mp_` starts with these: its three thresholds, and `arena_test`.
const DEFAULT_PARAMETERS: [u64; 4] = [128 << 10, 128 << 10, 128 << 10, 8];
/// Where in `mp_` the versions have `n_mmaps_max`, and the value that it starts with.
const MOST_MMAPS_OFFSETS: Range<u64> = 40..88;
const DEFAULT_MOST_MMAPS: u32 = 65536;
/// From `n_mmaps_max` to the end of the two integers that lie between it and `mmapped_mem`.
const MOST_MMAPS_TO_MMAPPED: u64 = 12;
/// glibc's `.data` has about 6 kB.
const LARGEST_DATA: u64 = 1 << 16;

#[derive(Clone, Copy, Debug)]
pub struct Glibc {
    main_arena: u64,
    top_offset: u64,
    /// The address of `mp_.mmapped_mem`.
    mmapped: u64,
}

struct Chunk {
    size: u64,
    forward: u64,
    backward: u64,
}

impl Chunk {
    fn read(memory: &mut impl Memory, address: u64) -> Result<Self, Fault> {
        Fault::unless(address.is_multiple_of(ALIGNMENT), "a free chunk is aligned")?;
        let [size, forward, backward] = memory.words(address.wrapping_add(CHUNK_SIZE))?;
        Ok(Self { size: size & !CHUNK_FLAGS, forward, backward })
    }
}

struct ArenaReader<'a> {
    audit: Audit,
    weigh: Weigh<'a>,
    /// The size of the largest chunk in a bin, whose address is `audit.pinned_above`.
    largest_free: u64,
}

impl Glibc {
    /// Neither `main_arena` nor `mp_` is exported, but both can be told by their initial values.
    pub fn find(libc: &Image) -> Result<Self> {
        let data = libc.binary.section(".data").context("it has no .data")?;
        let pointer_at = libc.binary.initial_pointers();
        let searched = (data.len() as u64).saturating_sub(MOST_MMAPS_OFFSETS.end).min(LARGEST_DATA);
        let mut offsets = (0..searched).step_by(8);

        // The main arena starts as a ring of one: its `next` points to itself.
        let arena = offsets.clone().find_map(|offset| {
            let address = data.addresses.start + offset;
            let target = pointer_at(address)?;
            let top_offset = address.checked_sub(target)?.checked_sub(NEXT_ARENA)?;
            TOP_OFFSETS.contains(&top_offset).then_some((target, top_offset))
        });
        let (main_arena, top_offset) = arena.ok_or(Fault::Torn("main_arena points to itself"))?;

        let has_defaults = |start: &u64| {
            (0..).zip(DEFAULT_PARAMETERS).all(|(word, value)| data.word(start + 8 * word) == value)
        };
        let parameters = offsets.find(has_defaults).ok_or(Fault::Torn("mp_ has its default thresholds"))?;
        let most_mmaps = (MOST_MMAPS_OFFSETS.step_by(4).map(|offset| parameters + offset))
            .find(|offset| data.int(*offset) == DEFAULT_MOST_MMAPS)
            .ok_or(Fault::Torn("mp_ has its default n_mmaps_max"))?;
        let mmapped =
            data.addresses.start.wrapping_add((most_mmaps + MOST_MMAPS_TO_MMAPPED).next_multiple_of(8));
        Ok(Self { main_arena: libc.loaded(main_arena), top_offset, mmapped: libc.loaded(mmapped) })
    }

    /// Whether a block that lies in no free chunk is still allocated. It may have been unmapped instead, or be in
    /// its thread's cache, where its first word is a link and its second a key.
    pub fn is_allocated(memory: &mut impl Memory, block: Range<u64>, heap_start: u64) -> Result<bool, Fault> {
        let [header, link, key] = memory.words(block.start.wrapping_sub(CHUNK_SIZE))?;
        let size = header & !CHUNK_FLAGS;
        let most_rounding = 2 * SMALLEST_CHUNK + if header & IS_MMAPPED == 0 { 0 } else { *PAGE_SIZE };
        if size.wrapping_sub(block.end - block.start) > most_rounding {
            return Ok(false);
        }
        // Until 2.33 the key is the cache's address, which for the main thread is the heap's first block. Since
        // then it is random, and so unlike the pointer that a block may have there from its time in a bin.
        if size > LARGEST_CACHED_CHUNK || key < IMPOSSIBLE_ADDRESS {
            return Ok(key != heap_start + CHUNK_LINKS || size > LARGEST_CACHED_CHUNK);
        }
        let next = link ^ block.start >> MANGLING_SHIFT;
        let is_cached = next == 0
            || next.is_multiple_of(ALIGNMENT)
                && memory.word(next.wrapping_add(8)).is_ok_and(|next_key| next_key == key);
        Ok(!is_cached)
    }

    pub fn audit(&self, memory: &mut impl Memory, weigh: Weigh) -> Result<Audit, Fault> {
        let audit = Audit { pinned_above: Some(0), ..Audit::default() };
        let (mut reader, mut arena) = (ArenaReader { audit, weigh, largest_free: 0 }, self.main_arena);
        loop {
            let top_field = arena.wrapping_add(self.top_offset);
            let next = reader.arena(memory, top_field, arena == self.main_arena)?;
            if self.top_offset > 8 * FAST_BINS as u64 {
                reader.fast_bins(memory, top_field)?;
            }
            if next == self.main_arena {
                break;
            }
            Fault::unless(reader.audit.heap.arenas < MOST_ARENAS, "malloc's arenas form a ring")?;
            arena = next;
        }
        let mmapped = memory.word(self.mmapped)?;
        Fault::unless(mmapped < IMPOSSIBLE_SIZE, "malloc's count of mapped bytes is plausible")?;
        reader.audit.heap.held += mmapped;
        Ok(reader.audit)
    }
}

impl ArenaReader<'_> {
    /// Counts the top and the bins of the arena whose `top` is at `top_field`. Returns the next arena.
    fn arena(&mut self, memory: &mut impl Memory, top_field: u64, is_main: bool) -> Result<u64, Fault> {
        let fields: [u8; SYSTEM_MEM as usize + 8] = memory.bytes(top_field)?;
        // Before 2.23 there was no `attached_threads`, and `system_mem` was in its place.
        let attached = fields.word(ATTACHED_THREADS);
        let is_size = attached >= 4096 && attached.is_multiple_of(ALIGNMENT);
        let system = if is_size { attached } else { fields.word(SYSTEM_MEM) };
        Fault::unless(system < IMPOSSIBLE_SIZE, "an arena's size is plausible")?;
        self.audit.heap.arenas += 1;
        self.audit.heap.held += system;

        let top = fields.word(0);
        // `malloc_trim` leaves the top of the other arenas alone.
        self.add_chunk(top, memory.word(top.wrapping_add(CHUNK_SIZE))? & !CHUNK_FLAGS, is_main)?;
        for links in (0..BINS).map(|bin| FIRST_BIN + 16 * bin) {
            // A bin's two links are addressed as if they lay within a chunk.
            let head = top_field + links - CHUNK_LINKS;
            let (mut previous, mut address) = (head, fields.word(links));
            while address != head {
                let chunk = Chunk::read(memory, address)?;
                Fault::unless(chunk.backward == previous, "a bin links back")?;
                self.add_chunk(address, chunk.size, true)?;
                if (chunk.size, Some(address)) > (self.largest_free, self.audit.pinned_above) {
                    (self.largest_free, self.audit.pinned_above) = (chunk.size, Some(address));
                }
                (previous, address) = (address, chunk.forward);
            }
        }
        Ok(fields.word(NEXT_ARENA))
    }

    fn fast_bins(&mut self, memory: &mut impl Memory, top_field: u64) -> Result<(), Fault> {
        let bins: [u64; FAST_BINS] = memory.words(top_field - 8 * FAST_BINS as u64)?;
        let sizes = (SMALLEST_CHUNK..).step_by(ALIGNMENT as usize);
        bins.into_iter().zip(sizes).try_for_each(|(first, size)| self.fast_bin(memory, first, size))
    }

    fn fast_bin(&mut self, memory: &mut impl Memory, mut address: u64, size: u64) -> Result<(), Fault> {
        // Brent's method: a cycle comes back to a chunk that is remembered at each power of two.
        let (mut steps, mut remembered) = (0u64, 0);
        while address != 0 {
            let chunk = Chunk::read(memory, address)?;
            Fault::unless(
                chunk.size == size && address != remembered,
                "a fast bin holds chunks of its size, with no cycle",
            )?;
            self.add_chunk(address, size, false)?;
            steps += 1;
            if steps.is_power_of_two() {
                remembered = address;
            }
            // Links are mangled since 2.32, and earlier where that was backported. So both readings are tried.
            let unmangled = chunk.forward ^ ((address + CHUNK_LINKS) >> MANGLING_SHIFT);
            let fits = unmangled == 0 || Chunk::read(memory, unmangled).is_ok_and(|next| next.size == size);
            address = if fits { unmangled } else { chunk.forward };
        }
        Ok(())
    }

    fn add_chunk(&mut self, address: u64, size: u64, can_be_trimmed: bool) -> Result<(), Fault> {
        Fault::unless(
            (SMALLEST_CHUNK..=self.audit.heap.held).contains(&size) && size.is_multiple_of(ALIGNMENT),
            "a free chunk's size is plausible",
        )?;
        self.audit.add_free(size, size, (self.weigh)(address..address + size))?;
        let page = *PAGE_SIZE;
        if can_be_trimmed && size > page {
            let whole_pages =
                (address + FREE_CHUNK_HEADER).next_multiple_of(page)..(address + size) / page * page;
            self.audit.heap.reclaimable += (self.weigh)(whole_pages).total();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index};

    use super::*;
    use crate::observe::process::fake::Fake;
    use crate::observe::process::fake::all_resident;

    /// An arena with a free chunk of each of `sizes`, in the fast bins where they are small.
    fn build(sizes: &[u64], mangled: bool) -> (Fake, Glibc, u64) {
        let mut memory = Fake::default();
        let arena = memory.allocate(2208);
        let glibc = Glibc { main_arena: arena, top_offset: 96, mmapped: arena + 2200 };
        for head in (0..BINS).map(|bin| arena + 96 + 16 * bin) {
            memory.put(head + 16, head);
            memory.put(head + 24, head);
        }
        for size in sizes.iter().map(|size| 16 * size) {
            let chunk = memory.allocate(size + 64);
            memory.put(chunk + 8, size | 1);
            if size <= 128 {
                let bin = arena + 16 + (size - 32) / 2;
                let next = memory.word(bin).unwrap();
                memory.put(chunk + 16, if mangled { next ^ ((chunk + 16) >> 12) } else { next });
                memory.put(bin, chunk);
            } else {
                let head = arena + 96 + 16 * (size / 16 % 5);
                let next = memory.word(head + 16).unwrap();
                for (field, value) in
                    [(chunk + 16, next), (chunk + 24, head), (next + 24, chunk), (head + 16, chunk)]
                {
                    memory.put(field, value);
                }
            }
        }
        let top = memory.allocate(4096);
        let system = memory.bytes.len() as u64 - 2208;
        for (field, value) in [
            (top + 8, 4096),
            (arena + 96, top),
            (arena + 2160, arena),
            (arena + 2176, 1),
            (arena + 2184, system),
        ] {
            memory.put(field, value);
        }
        (memory, glibc, 4096 + 16 * sizes.iter().sum::<u64>())
    }

    fn sizes() -> impl Strategy<Value = Vec<u64>> {
        prop::collection::vec(prop_oneof![2..9u64, 9..900u64], 0..30)
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn every_free_chunk_is_counted(sizes in sizes(), mangled: bool) {
            let (mut memory, glibc, free) = build(&sizes, mangled);
            let books = glibc.audit(&mut memory, &all_resident).unwrap();
            prop_assert_eq!((books.heap.free, books.retained, books.heap.free_by_size.iter().sum()), (free, free, free));
            prop_assert!(books.heap.reclaimable < free);
        }

        #[test]
        fn corrupt_books_never_show_more_free_than_held(sizes in sizes(), victim: Index, source: Index, wild: Option<u64>) {
            let (mut memory, glibc, free) = build(&sizes, true);
            let words = memory.words_in_use();
            let value = wild.unwrap_or(memory.word(*source.get(&words)).unwrap());
            memory.put(*victim.get(&words), value);
            if let Ok(books) = glibc.audit(&mut memory, &all_resident) {
                prop_assert!(books.heap.free <= books.heap.held);
                prop_assert!(wild.is_none() || books.heap.free == free);
            }
        }
    }
}
