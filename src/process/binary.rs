//! The ELF files that a process has loaded.

use std::{
    fs::File,
    ops::{Deref, Range},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result};
use memmap2::Mmap;
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, RelocationTarget, read::elf::ElfFile64};
use rustc_hash::FxHashMap;

use super::{Fields, Mapping, PAGE_SIZE};
use crate::recording::Pid;

struct Segment {
    addresses: Range<u64>,
    file: Range<u64>,
}

/// Addresses here are the file's own, before it is loaded anywhere.
pub struct Binary {
    file: File,
    bytes: Mmap,
    segments: Vec<Segment>,
    /// The address of `.eh_frame_hdr`.
    frame_index: Option<u64>,
}

/// Bytes of a binary that keep it open.
#[derive(Clone, Default)]
pub struct Section {
    binary: Option<Arc<Binary>>,
    file: Range<usize>,
    pub addresses: Range<u64>,
}

impl Deref for Section {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.binary.as_ref().and_then(|binary| binary.bytes.get(self.file.clone())).unwrap_or_default()
    }
}

impl Binary {
    #[allow(unsafe_code)]
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let file = File::open(path)?;
        // SAFETY: this is a running program's own code. Upgrades replace such files and do not
        // write into them, which would crash that program as well.
        let bytes = unsafe { Mmap::map(&file)? };
        let elf = ElfFile64::<object::Endianness>::parse(&*bytes)?;
        let frame_index = elf.section_by_name(".eh_frame_hdr").map(|section| section.address());
        let segments = elf
            .segments()
            .map(|segment| {
                let (offset, length) = segment.file_range();
                Segment {
                    addresses: segment.address()..segment.address().saturating_add(segment.size()),
                    file: offset..offset.saturating_add(length),
                }
            })
            .collect();
        Ok(Arc::new(Self { file, bytes, segments, frame_index }))
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn elf(&self) -> ElfFile64<'_> {
        ElfFile64::parse(&*self.bytes).expect("it parsed when it was opened")
    }

    /// What it defines in `.dynsym`, which stripping leaves, with each symbol's extent.
    pub fn exports(&self) -> FxHashMap<&str, Range<u64>> {
        let elf = self.elf();
        let defined = elf.dynamic_symbols().filter(|symbol| !symbol.is_undefined());
        defined
            .filter_map(|symbol| {
                Some((symbol.name().ok()?, symbol.address()..symbol.address().saturating_add(symbol.size())))
            })
            .collect()
    }

    pub fn section(self: &Arc<Self>, name: &str) -> Option<Section> {
        let elf = self.elf();
        let section = elf.section_by_name(name)?;
        let (offset, length) = section.file_range()?;
        Some(Section {
            binary: Some(self.clone()),
            file: offset as usize..offset.saturating_add(length) as usize,
            addresses: section.address()..section.address().saturating_add(length),
        })
    }

    fn file_range(&self, address: u64) -> Option<Range<usize>> {
        let segment = self.segments.iter().find(|segment| segment.addresses.contains(&address))?;
        Some(
            segment.file.start.saturating_add(address - segment.addresses.start) as usize
                ..segment.file.end as usize,
        )
    }

    pub fn file_offset(&self, address: u64) -> Option<usize> {
        self.file_range(address).map(|range| range.start)
    }

    /// The file's bytes from `address` to the end of its segment.
    pub fn bytes_at(&self, address: u64) -> Option<&[u8]> {
        self.bytes.get(self.file_range(address)?)
    }

    pub fn code(&self, function: &Range<u64>) -> Option<&[u8]> {
        self.bytes_at(function.start)?.get(..(function.end - function.start) as usize)
    }

    /// From the start of the function that holds `address` to the start of the next.
    /// Stripping leaves the unwinder's sorted table of them, in the encoding that every linker uses.
    pub fn function_at(&self, address: u64) -> Option<Range<u64>> {
        let base = self.frame_index?;
        let (counts, rest) =
            self.bytes_at(base)?.strip_prefix(&[1, 0x1b, 0x03, 0x3b])?.split_at_checked(8)?;
        let entries = rest.as_chunks::<8>().0.get(..counts.int(4) as usize)?;
        let start = |entry: &[u8; 8]| base.wrapping_add_signed((entry.int(0) as i32).into());
        let (before, after) = entries.split_at(entries.partition_point(|entry| start(entry) <= address));
        Some(start(before.last()?)..after.first().map_or(address + 1, start))
    }

    /// Gives the initial value of the pointer at an address: it is in a relocation, or else in place.
    pub fn initial_pointers(&self) -> impl Fn(u64) -> Option<u64> {
        let relocated: FxHashMap<u64, u64> = (self.elf().dynamic_relocations().into_iter().flatten())
            .filter(|(_, relocation)| relocation.target() == RelocationTarget::Absolute)
            .filter(|(_, relocation)| !relocation.has_implicit_addend())
            .map(|(address, relocation)| (address, relocation.addend() as u64))
            .collect();
        move |address| {
            relocated.get(&address).copied().or_else(|| Some(self.bytes_at(address)?.get(..8)?.word(0)))
        }
    }
}

/// A binary at the place where a process has loaded it.
#[derive(Clone)]
pub struct Image {
    pub binary: Arc<Binary>,
    /// What to add to the file's addresses.
    pub bias: u64,
}

impl Image {
    pub fn open(pid: Pid, code: &Mapping) -> Result<Self> {
        let link = code
            .link(pid)
            .with_context(|| format!("{} was replaced, and reading it takes CAP_SYS_ADMIN", code.path))?;
        let binary = Binary::open(&link).with_context(|| format!("cannot read {}", code.path))?;
        Self::at(binary, code).with_context(|| format!("{} is not loaded as its headers say", code.path))
    }

    pub fn at(binary: Arc<Binary>, code: &Mapping) -> Option<Self> {
        // A page of the file may end one segment and begin the next; the mapping begins the later.
        let page = |offset: u64| offset / *PAGE_SIZE * *PAGE_SIZE;
        let segment = (binary.segments.iter())
            .filter(|segment| (page(segment.file.start)..segment.file.end).contains(&code.offset))
            .min_by_key(|segment| segment.file.end.abs_diff(code.offset + code.len()))?;
        let address = segment.addresses.start.wrapping_sub(segment.file.start).wrapping_add(code.offset);
        Some(Self { bias: code.range.start.wrapping_sub(address), binary })
    }

    pub fn bytes_at(&self, loaded: u64) -> Option<&[u8]> {
        self.binary.bytes_at(loaded.wrapping_sub(self.bias))
    }
}
