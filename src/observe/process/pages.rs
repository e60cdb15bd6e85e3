//! Which of a process's pages are in memory, and whose they are, from /proc/PID/pagemap.

use std::{
    collections::hash_map::Entry,
    fs::File,
    ops::{AddAssign, Range},
    os::unix::fs::FileExt,
    sync::LazyLock,
    time::{Duration, Instant},
};

use rustc_hash::FxHashMap;

use super::{Fault, Maps, proc_path, read_status};
use crate::domain::records::Pid;

pub static PAGE_SIZE: LazyLock<u64> = LazyLock::new(procfs::page_size);

/// The pages of one page table, which the kernel walks in one go.
const CHUNK_PAGES: u64 = 512;
/// Reading the map of more address space than this would take seconds.
const MOST_CHUNKS: usize = 1 << 20;

/// A page that was present this long ago may have gone to swap since, and reading it would bring it back.
const STALE: Duration = Duration::from_millis(5);

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_OR_SHARED: u64 = 1 << 61;
const EXCLUSIVE: u64 = 1 << 56;
const FRAME: u64 = (1 << 55) - 1;

/// The frame that stands in for memory that was read and never written. It belongs to no one.
static ZERO_FRAME: LazyLock<Option<u64>> = LazyLock::new(|| {
    let untouched = memmap2::MmapMut::map_anon(*PAGE_SIZE as usize).ok()?.make_read_only().ok()?;
    std::hint::black_box(untouched[0]);
    let mut entry = [0; 8];
    let offset = untouched.as_ptr() as u64 / *PAGE_SIZE * 8;
    File::open("/proc/self/pagemap").ok()?.read_exact_at(&mut entry, offset).ok()?;
    Some(u64::from_ne_bytes(entry) & FRAME).filter(|frame| *frame != 0)
});

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Page {
    Absent,
    Swapped,
    Own,
    /// Anonymous, and still shared copy-on-write.
    Inherited,
    /// Present, and not private memory.
    Borrowed,
}

impl Page {
    fn classify(entry: u64, zero_frame: Option<u64>) -> Self {
        if entry & PRESENT == 0 {
            if entry & (SWAPPED | FILE_OR_SHARED) == SWAPPED { Self::Swapped } else { Self::Absent }
        } else if entry & FILE_OR_SHARED != 0 || Some(entry & FRAME) == zero_frame {
            Self::Borrowed
        } else if entry & EXCLUSIVE != 0 {
            Self::Own
        } else {
            Self::Inherited
        }
    }
}

type Chunk = Box<[Page; CHUNK_PAGES as usize]>;

/// /proc/PID/pagemap.
struct MapFile {
    pid: Pid,
    file: File,
    /// The process has been seen with something in swap.
    has_swap: bool,
}

impl MapFile {
    fn open(pid: Pid) -> Result<Self, Fault> {
        let file = File::open(proc_path(pid, "pagemap")).map_err(|_| Fault::Gone)?;
        Ok(Self { pid, file, has_swap: false })
    }

    fn read_chunk(&mut self, chunk: u64) -> Result<Chunk, Fault> {
        let mut entries = [[0; 8]; CHUNK_PAGES as usize];
        // Past the end of the address space, and once the process is gone, there is nothing to read.
        (self.file.read_exact_at(entries.as_flattened_mut(), chunk * CHUNK_PAGES * 8))
            .map_err(|_| Fault::Torn("a pointer is within the address space"))?;
        let zero_frame = *ZERO_FRAME;
        let mut pages = entries.map(|entry| Page::classify(u64::from_ne_bytes(entry), zero_frame));
        // The map also shows a page as swapped while the kernel moves it, as in compaction or NUMA balancing.
        // A read of such a page just waits for the move to end.
        if !self.has_swap && pages.contains(&Page::Swapped) {
            self.has_swap = read_status(self.pid).is_none_or(|status| status.vmswap != Some(0));
            if !self.has_swap {
                pages = pages.map(|page| if page == Page::Swapped { Page::Own } else { page });
            }
        }
        Ok(Box::new(pages))
    }
}

pub(super) struct PageMap {
    file: MapFile,
    chunks: FxHashMap<u64, Chunk>,
    /// When the cache was last emptied. No chunk in it is older.
    emptied: Instant,
}

impl PageMap {
    pub fn open(pid: Pid) -> Result<Self, Fault> {
        Ok(Self { file: MapFile::open(pid)?, chunks: FxHashMap::default(), emptied: Instant::now() })
    }

    pub fn page(&mut self, address: u64) -> Result<Page, Fault> {
        let number = address / *PAGE_SIZE;
        let chunk = match self.chunks.entry(number / CHUNK_PAGES) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(self.file.read_chunk(number / CHUNK_PAGES)?),
        };
        Ok(chunk[(number % CHUNK_PAGES) as usize])
    }

    pub fn forget_around(&mut self, address: u64) {
        self.chunks.remove(&(address / *PAGE_SIZE / CHUNK_PAGES));
    }

    pub fn forget(&mut self) {
        self.chunks.clear();
        self.emptied = Instant::now();
    }

    pub fn is_stale(&self) -> bool {
        self.emptied.elapsed() > STALE
    }
}

/// Bytes of a process's own private memory.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Weight {
    pub resident: u64,
    pub swapped: u64,
}

impl Weight {
    pub fn total(self) -> u64 {
        self.resident + self.swapped
    }

    fn add_page(&mut self, page: Page, bytes: u64) {
        match page {
            Page::Own => self.resident += bytes,
            Page::Swapped => self.swapped += bytes,
            _ => {}
        }
    }
}

impl AddAssign for Weight {
    fn add_assign(&mut self, other: Self) {
        self.resident += other.resident;
        self.swapped += other.swapped;
    }
}

/// One reading of all of a process's private pages.
pub struct PrivatePages {
    /// The chunks of the page map that hold any of the process's own pages.
    chunks: FxHashMap<u64, Chunk>,
    pub own: Weight,
    pub inherited: u64,
}

impl PrivatePages {
    pub fn take(pid: Pid, maps: &Maps) -> Result<Self, Fault> {
        let mut file = MapFile::open(pid)?;
        let page_size = *PAGE_SIZE;
        let chunk_of = |address: u64| address / page_size / CHUNK_PAGES;
        let mut wanted: Vec<u64> = (maps.iter())
            .filter(|mapping| mapping.readable && !mapping.shared && mapping.path != "[vsyscall]")
            .filter(|mapping| !(mapping.executable && mapping.is_file()))
            .flat_map(|mapping| chunk_of(mapping.range.start)..=chunk_of(mapping.range.end - 1))
            .take(MOST_CHUNKS)
            .collect();
        Fault::unless(wanted.len() < MOST_CHUNKS, "the address space is of a size that can be read")?;
        wanted.dedup();

        let mut pages = Self { chunks: FxHashMap::default(), own: Weight::default(), inherited: 0 };
        for number in wanted {
            let chunk = file.read_chunk(number).map_err(|_| Fault::Gone)?;
            let bytes = |kind| chunk.iter().filter(|page| **page == kind).count() as u64 * page_size;
            let own = Weight { resident: bytes(Page::Own), swapped: bytes(Page::Swapped) };
            pages.inherited += bytes(Page::Inherited);
            pages.own += own;
            if own.total() > 0 {
                pages.chunks.insert(number, chunk);
            }
        }
        Ok(pages)
    }

    /// How much of `range` is the process's own.
    pub fn weigh(&self, range: Range<u64>) -> Weight {
        let shift = PAGE_SIZE.trailing_zeros();
        let mut weight = Weight::default();
        let mut at = range.start;
        while at < range.end {
            let number = (at >> shift) / CHUNK_PAGES;
            let chunk_end = range.end.min((number + 1).saturating_mul(CHUNK_PAGES << shift));
            if let Some(chunk) = self.chunks.get(&number) {
                while at < chunk_end {
                    let page_end = chunk_end.min(((at >> shift) + 1) << shift);
                    weight.add_page(chunk[((at >> shift) % CHUNK_PAGES) as usize], page_end - at);
                    at = page_end;
                }
            }
            at = chunk_end;
        }
        weight
    }
}
