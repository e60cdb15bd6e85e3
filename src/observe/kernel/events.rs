//! Turns the bytes that BPF sends into the structures of bpf/events.h.

use super::tracer::skeleton;
use crate::domain::records::{Counters, Work};

pub mod bpf {
    pub use super::skeleton::types::*;
}

pub enum KernelEvent {
    Growth(Box<bpf::capture>),
    Creep(bpf::header),
    Pressure,
    LastLook(Box<bpf::capture>),
    FatalSignal(Box<bpf::capture>),
    FailedAllocation(Box<bpf::capture>),
    StatementEnd(bpf::statement_end),
    Stack(bpf::stack, Vec<u8>),
    Kill(Box<bpf::kill>),
    Stop(bpf::header),
    OomVictim(bpf::header),
    Resident(Box<bpf::resident>),
    Segment(bpf::segment),
    CensusEnd(bpf::header),
    Exit(Box<bpf::exit>),
}

/// A C structure of integers alone, for which any bytes are a valid value.
///
/// # Safety
/// The type must be just that.
#[allow(unsafe_code)]
pub(super) unsafe trait Plain: Copy + Default {
    /// Copies one out of `bytes`. If those are too few, the rest is zero.
    fn read(bytes: &[u8]) -> Self {
        let mut value = Self::default();
        let length = bytes.len().min(size_of::<Self>());
        // SAFETY: both sides have `length` bytes and cannot overlap, and any bytes make a `Self`.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), (&raw mut value).cast(), length) };
        value
    }
}

macro_rules! plain {
    ($($type:ty),*) => {$(
        #[allow(unsafe_code)]
        // SAFETY: it is generated from a C structure that holds integers and arrays of them.
        unsafe impl $crate::observe::kernel::events::Plain for $type {}
    )*};
}
pub(super) use plain;

plain!(bpf::header, bpf::process, bpf::capture, bpf::statement_end, bpf::stack, bpf::exit);
plain!(bpf::kill, bpf::resident, bpf::segment);

impl KernelEvent {
    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        use bpf::event_kind as Kind;
        let header = bpf::header::read(bytes);
        let capture = || Box::new(Plain::read(bytes));
        Some(match Kind(header.kind) {
            Kind::EVENT_GROWTH => Self::Growth(capture()),
            Kind::EVENT_CREEP => Self::Creep(header),
            Kind::EVENT_PRESSURE => Self::Pressure,
            Kind::EVENT_LAST_LOOK => Self::LastLook(capture()),
            Kind::EVENT_FATAL_SIGNAL => Self::FatalSignal(capture()),
            Kind::EVENT_FAILED_ALLOC => Self::FailedAllocation(capture()),
            Kind::EVENT_STATEMENT_END => Self::StatementEnd(Plain::read(bytes)),
            Kind::EVENT_STACK => {
                Self::Stack(Plain::read(bytes), bytes.get(size_of::<bpf::stack>()..)?.to_vec())
            }
            Kind::EVENT_KILL => Self::Kill(Box::new(Plain::read(bytes))),
            Kind::EVENT_STOP => Self::Stop(header),
            Kind::EVENT_OOM_VICTIM => Self::OomVictim(header),
            Kind::EVENT_RESIDENT => Self::Resident(Box::new(Plain::read(bytes))),
            Kind::EVENT_SEGMENT => Self::Segment(Plain::read(bytes)),
            Kind::EVENT_CENSUS => Self::CensusEnd(header),
            Kind::EVENT_EXIT => Self::Exit(Box::new(Plain::read(bytes))),
            _ => return None,
        })
    }
}

impl bpf::process {
    pub fn private(&self) -> u64 {
        self.anon + self.swap
    }

    /// `before`, brought up to date. A process that has let go of its memory keeps its last sizes.
    pub fn update(&self, before: &Counters) -> Counters {
        let sizes = match self.has_memory {
            0 => *before,
            _ => Counters {
                anon: self.anon,
                file: self.file,
                shmem: self.shmem,
                swap: self.swap,
                hugetlb: self.hugetlb,
                page_tables: self.page_tables,
                virtual_size: self.virtual_size,
                tlb_flushes: self.tlb_flushes,
                ..*before
            },
        };
        Counters {
            peak_private: self.peak_private.max(before.peak_private),
            map_calls: self.map_calls,
            unmap_calls: self.unmap_calls,
            mapped: self.mapped,
            unmapped: self.unmapped,
            cpu_ms: self.cpu_ns / 1_000_000,
            minor_faults: self.minor_faults,
            major_faults: self.major_faults,
            read: self.read_chars,
            storage_read: self.read_bytes,
            storage_written: self.write_bytes,
            ..sizes
        }
    }
}

impl bpf::usage {
    pub fn work(&self) -> Work {
        Work {
            temp_bytes: self.temp_bytes,
            buffers_read: self.blocks_read,
            buffers_dirtied: self.blocks_dirtied,
            wal_bytes: self.wal_bytes,
            full_page_images: self.wal_images,
            index_passes: 0,
        }
    }
}

impl bpf::capture {
    /// Whether the capture was made as the process ended.
    pub fn is_last(&self) -> bool {
        use bpf::event_kind as Kind;
        matches!(Kind(self.header.kind), Kind::EVENT_LAST_LOOK | Kind::EVENT_FATAL_SIGNAL)
    }

    pub fn walked_all_contexts(&self) -> bool {
        bpf::walk_result(self.walk) == bpf::walk_result::WALK_COMPLETE
    }

    pub fn private_if_walked(&self) -> Option<u64> {
        self.walked_all_contexts().then_some(self.process.private())
    }

    pub fn is_worth_a_look(&self) -> bool {
        self.header.detail != 0
    }

    pub fn walk_was_cut_short(&self) -> bool {
        bpf::walk_result(self.walk) == bpf::walk_result::WALK_CUT_SHORT
    }
}
