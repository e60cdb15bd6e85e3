//! The ELF files that a process has loaded.
//!
//! Their owner can rewrite or truncate them at any moment. So they are never mapped: the parts that
//! are needed are copied, within a budget.

use std::{
    fs::File,
    ops::{Deref, Range},
    os::{fd::AsRawFd, unix::fs::FileExt},
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
use object::{
    LittleEndian as LE, Pod,
    elf::{FileHeader64, PT_LOAD, ProgramHeader64, SectionHeader64},
    pod,
    read::elf::FileHeader,
};

use super::{Fields, Handle, Mapping, PAGE_SIZE, proc_path};
use crate::domain::{records::Pid, text::until_nul};

/// How many more bytes of binaries may be held in memory.
#[derive(Clone)]
pub struct ByteBudget(Arc<AtomicU64>);

impl ByteBudget {
    pub fn new(bytes: u64) -> Self {
        Self(Arc::new(bytes.into()))
    }
}

/// A copy of a part of a file. It counts against a budget until it is dropped.
pub struct Excerpt {
    bytes: Vec<u8>,
    budget: ByteBudget,
}

impl Excerpt {
    fn read(file: &File, offset: u64, length: u64, budget: &ByteBudget) -> Result<Self> {
        let taken = budget.0.try_update(Relaxed, Relaxed, |left| left.checked_sub(length));
        ensure!(taken.is_ok(), "its tables are too large to hold");
        let mut excerpt = Self { bytes: vec![0; length as usize], budget: budget.clone() };
        file.read_exact_at(&mut excerpt.bytes, offset).context("it is shorter than its headers say")?;
        Ok(excerpt)
    }

    pub(super) fn table<T: Pod>(&self) -> &[T] {
        pod::slice_from_all_bytes(self).unwrap_or_default()
    }
}

impl Deref for Excerpt {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Excerpt {
    fn drop(&mut self) {
        self.budget.0.fetch_add(self.bytes.len() as u64, Relaxed);
    }
}

struct Segment {
    address: u64,
    file: Range<u64>,
}

/// Addresses here are the file's own, before it is loaded anywhere.
pub struct Binary {
    file: File,
    modified: SystemTime,
    budget: ByteBudget,
    segments: Vec<Segment>,
    section_headers: Excerpt,
    section_names: Excerpt,
    /// `.eh_frame_hdr`, once it has been needed.
    frame_index: OnceLock<Option<(u64, Excerpt)>>,
}

/// A section, whose bytes are copied when they are first used. It has none if that fails.
#[derive(Clone, Default)]
pub struct Section {
    source: Option<(Arc<Binary>, SectionHeader64<LE>)>,
    bytes: Arc<OnceLock<Option<Excerpt>>>,
    pub addresses: Range<u64>,
}

impl Deref for Section {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let copy = || {
            let (binary, header) = self.source.as_ref()?;
            binary.contents(header).inspect_err(|error| log::debug!("a binary: {error}")).ok()
        };
        self.bytes.get_or_init(copy).as_deref().unwrap_or_default()
    }
}

impl Binary {
    pub fn open(handle: &Handle, budget: &ByteBudget) -> Result<Arc<Self>> {
        Self::of_file(handle.open()?, budget)
    }

    pub fn of_file(file: File, budget: &ByteBudget) -> Result<Arc<Self>> {
        let read = |offset, count: u16, each: usize| {
            Excerpt::read(&file, offset, u64::from(count) * each as u64, budget)
        };
        let start = read(0, 1, size_of::<FileHeader64<LE>>())?;
        let header = FileHeader64::<LE>::parse(&*start)?;
        let programs = read(header.e_phoff(LE), header.e_phnum(LE), size_of::<ProgramHeader64<LE>>())?;
        let segments = (programs.table::<ProgramHeader64<LE>>().iter())
            .filter(|program| program.p_type.get(LE) == PT_LOAD)
            .take(64)
            .map(|program| {
                let offset = program.p_offset.get(LE);
                let file = offset..offset.saturating_add(program.p_filesz.get(LE));
                Segment { address: program.p_vaddr.get(LE), file }
            })
            .collect();
        let section_headers = read(header.e_shoff(LE), header.e_shnum(LE), size_of::<SectionHeader64<LE>>())?;
        let names = section_headers.table::<SectionHeader64<LE>>().get(usize::from(header.e_shstrndx(LE).0));
        let names = names.context("it has no table of sections")?;
        Ok(Arc::new(Self {
            section_names: Excerpt::read(&file, names.sh_offset.get(LE), names.sh_size.get(LE), budget)?,
            modified: file.metadata()?.modified()?,
            budget: budget.clone(),
            frame_index: OnceLock::new(),
            file,
            segments,
            section_headers,
        }))
    }

    /// A path to the very file that is open, for the kernel or for a child.
    pub fn path(&self) -> PathBuf {
        proc_path(std::process::id(), &format!("fd/{}", self.file.as_raw_fd()))
    }

    pub fn budget(&self) -> &ByteBudget {
        &self.budget
    }

    /// Whether the file has been written to since it was opened, as `cp` over it would do.
    pub fn was_overwritten(&self) -> bool {
        self.file.metadata().and_then(|metadata| metadata.modified()).ok() != Some(self.modified)
    }

    pub(super) fn section_header(&self, name: &str) -> Option<&SectionHeader64<LE>> {
        self.section_headers.table::<SectionHeader64<LE>>().iter().find(|header| {
            let rest = self.section_names.get(header.sh_name.get(LE) as usize..).unwrap_or_default();
            until_nul(&rest[..rest.len().min(name.len() + 1)]) == name.as_bytes()
        })
    }

    pub(super) fn contents(&self, header: &SectionHeader64<LE>) -> Result<Excerpt> {
        Excerpt::read(&self.file, header.sh_offset.get(LE), header.sh_size.get(LE), &self.budget)
    }

    pub fn section(self: &Arc<Self>, name: &str) -> Option<Section> {
        let header = *self.section_header(name)?;
        let start = header.sh_addr.get(LE);
        let addresses = start..start.checked_add(header.sh_size.get(LE))?;
        Some(Section { source: Some((self.clone(), header)), bytes: Arc::default(), addresses })
    }

    pub fn file_offset(&self, address: u64) -> Option<u64> {
        self.segments.iter().find_map(|segment| {
            let offset = segment.file.start.checked_add(address.checked_sub(segment.address)?)?;
            segment.file.contains(&offset).then_some(offset)
        })
    }

    pub fn bytes_at(&self, addresses: &Range<u64>) -> Option<Excerpt> {
        let length = addresses.end.checked_sub(addresses.start)?;
        Excerpt::read(&self.file, self.file_offset(addresses.start)?, length, &self.budget).ok()
    }

    /// From the start of the function that holds `address` to the start of the next.
    /// Stripping leaves the unwinder's sorted table of them, in the encoding that every linker uses.
    pub fn function_at(&self, address: u64) -> Option<Range<u64>> {
        let copy = || {
            let header = self.section_header(".eh_frame_hdr")?;
            Some((header.sh_addr.get(LE), self.contents(header).ok()?))
        };
        let (base, index) = self.frame_index.get_or_init(copy).as_ref()?;
        let (counts, rest) = index.strip_prefix(&[1, 0x1b, 0x03, 0x3b])?.split_at_checked(8)?;
        let entries = rest.as_chunks::<8>().0.get(..counts.int(4) as usize)?;
        let start = |entry: &[u8; 8]| base.wrapping_add_signed((entry.int(0) as i32).into());
        let (before, after) = entries.split_at(entries.partition_point(|entry| start(entry) <= address));
        Some(start(before.last()?)..after.first().map_or(address.saturating_add(1), start))
    }

    pub fn build_id(&self) -> Option<Vec<u8>> {
        // A note is three words, the name "GNU", and then its contents.
        let note = self.contents(self.section_header(".note.gnu.build-id")?).ok()?;
        note.get(16..).filter(|id| (2..=64).contains(&id.len())).map(Vec::from)
    }
}

/// A binary at the place where a process has loaded it.
#[derive(Clone)]
pub struct Image {
    pub binary: Arc<Binary>,
    /// What to add to the file's addresses.
    bias: u64,
}

impl Image {
    pub fn open(pid: Pid, code: &Mapping, budget: &ByteBudget) -> Result<Self> {
        let handle = code
            .file(pid)
            .with_context(|| format!("{} was replaced, and reading it takes CAP_SYS_ADMIN", code.path))?;
        let binary = Binary::open(&handle, budget).with_context(|| format!("cannot read {}", code.path))?;
        Self::at(binary, code).with_context(|| format!("{} is not loaded as its headers say", code.path))
    }

    pub fn at(binary: Arc<Binary>, code: &Mapping) -> Option<Self> {
        // A page of the file may end one segment and begin the next; the mapping begins the later.
        let page = |offset: u64| offset / *PAGE_SIZE * *PAGE_SIZE;
        let segment = (binary.segments.iter())
            .filter(|segment| (page(segment.file.start)..segment.file.end).contains(&code.offset))
            .min_by_key(|segment| segment.file.end.abs_diff(code.offset.saturating_add(code.len())))?;
        let address = segment.address.wrapping_sub(segment.file.start).wrapping_add(code.offset);
        Some(Self { bias: code.range.start.wrapping_sub(address), binary })
    }

    /// Where one of the file's addresses is in the process.
    pub fn loaded(&self, address: u64) -> u64 {
        address.wrapping_add(self.bias)
    }

    /// The file's own address for one in the process.
    pub fn in_file(&self, loaded: u64) -> u64 {
        loaded.wrapping_sub(self.bias)
    }
}
