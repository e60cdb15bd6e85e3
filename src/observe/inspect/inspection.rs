//! One thorough look at one process: its pages, contexts and heap, made into a ledger.

use std::{
    cell::RefCell,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use crate::{
    domain::{
        records::{Contexts, Ledger, Pid, Settings},
        sql::Disclosure,
        text::Text,
        units::MB,
    },
    observe::{
        heap::Allocator,
        kernel::{Clock, cpu_time},
        postgres::{
            DynamicSegment, Server,
            contexts::{Names, Walk, Walker},
            dsm_segments,
        },
        process::{CpuProgress, Fault, Maps, Memory, PrivatePages, Remote, retry},
    },
};

/// If `other` has risen by more than this, a second look has to confirm it.
const DOUBTFUL_RISE: u64 = 4 * MB;
/// A process between statements whose contexts add up to less than this has nothing to explain.
const USUAL_CONTEXTS: u64 = 3 * MB;
const MOST_SECOND_LOOKS: u32 = 3;

pub struct Inspector {
    pub server: Server,
    pub allocator: Allocator,
    pub disclosure: Disclosure,
    /// The address of the status entries, or 0. It changes when the postmaster makes them anew.
    pub status_array: AtomicU64,
}

pub struct Inspection {
    pub pid: Pid,
    /// When it began, in nanoseconds since boot.
    pub began: u64,
    pub cost: Duration,
    pub segments: Option<Vec<DynamicSegment>>,
    pub has_jit: bool,
    pub settings: Option<Settings>,
    /// The role that it has taken, if that could be read.
    pub role: Option<Option<Text>>,
    /// The contexts may be known even though the ledger is not.
    pub contexts: Option<Arc<Contexts>>,
    pub dynahash: Option<u64>,
    /// The caller fills in the ledger's time.
    pub ledger: Result<Ledger, Fault>,
}

impl Inspection {
    pub fn without_findings(pid: Pid, fault: Fault) -> Self {
        Self {
            pid,
            began: Clock::nanoseconds(),
            cost: Duration::ZERO,
            segments: None,
            has_jit: false,
            settings: None,
            role: None,
            contexts: None,
            dynahash: None,
            ledger: Err(fault),
        }
    }
}

/// The tree says whether a statement was running, and no second read could say so without a race.
fn is_idle(contexts: &Contexts) -> bool {
    !contexts.tree.iter().any(|node| match &*node.name {
        "PortalContext" | "ExecutorState" => true,
        "MessageContext" => node.total_bytes > MB,
        _ => false,
    })
}

impl Inspector {
    /// `known_other` is what its last ledger had outside contexts.
    pub fn inspect(&self, pid: Pid, known_other: u64) -> Inspection {
        let cpu_before = cpu_time(false);
        let mut inspection = Inspection::without_findings(pid, Fault::Gone);
        inspection.ledger = Remote::open(pid).and_then(|mut memory| {
            inspection.settings = self.server.settings(&mut memory);
            inspection.role = Some(self.server.role(&mut memory));
            let ledger = self.read_until_sure(&mut memory, &mut inspection, known_other);
            if let Some(contexts) = &mut inspection.contexts
                && (!is_idle(contexts) || contexts.total() >= USUAL_CONTEXTS)
                && let Some(execution) = self.execution(&mut memory)
            {
                Arc::make_mut(contexts).execution = Some(Arc::new(execution));
            }
            ledger
        });
        inspection.cost = cpu_time(false) - cpu_before;
        if let Err(fault) = inspection.ledger
            && fault != Fault::Gone
        {
            log::debug!("process {pid} has no new ledger: {fault}");
        }
        inspection
    }

    /// Reads again until a large rise in `other` is confirmed. `other` is a remainder, so it takes in
    /// whatever moves during a reading, and the blocks of a context that is unlinked and not yet freed. Those
    /// are gone a moment later, while a library's memory stays.
    fn read_until_sure(
        &self,
        memory: &mut Remote,
        inspection: &mut Inspection,
        known_other: u64,
    ) -> Result<Ledger, Fault> {
        let (pid, mut doubted) = (inspection.pid, None);
        for _ in 0..=MOST_SECOND_LOOKS {
            if doubted.is_some() {
                CpuProgress::of(pid)?.wait_for_more()?;
                memory.refresh();
            }
            let before = CpuProgress::of(pid)?;
            let ledger = retry(memory, 2, |memory| self.read(memory, inspection))?;
            if ledger.other <= known_other + DOUBTFUL_RISE
                || doubted.is_some_and(|other| ledger.other >= other)
                || before.has_slept_since()?
            {
                return Ok(ledger);
            }
            doubted = Some(ledger.other);
        }
        Err(Fault::Torn("memory outside contexts holds still"))
    }

    fn read(&self, memory: &mut Remote, inspection: &mut Inspection) -> Result<Ledger, Fault> {
        let maps = Maps::read(inspection.pid).ok().filter(|maps| maps.iter().len() > 0).ok_or(Fault::Gone)?;
        inspection.segments = Some(dsm_segments(&maps));
        inspection.has_jit = maps.code().any(|code| code.file_name() == "llvmjit.so");
        let pages = PrivatePages::take(inspection.pid, &maps)?;
        let own = pages.own.total();

        let mut heap = maps.iter().filter(|mapping| mapping.is_heap()).map(|mapping| &mapping.range);
        let first = heap.next().cloned().unwrap_or_default();
        // The walker is using `memory` while it weighs blocks, so their sizes are looked up through another.
        let rounding = match &self.allocator.books {
            Some(books) if books.rounds_up() => Some((books, RefCell::new(Remote::open(inspection.pid)?))),
            _ => None,
        };
        let whole_allocation = |block| match &rounding {
            Some((books, memory)) => books.whole_allocation(&mut *memory.borrow_mut(), block),
            None => block,
        };
        let walker = Walker {
            offsets: &self.server.layout.offsets,
            literals: self.disclosure.literals,
            names: Names(&self.server),
            weigh: &|block| pages.weigh(whole_allocation(block)).total(),
            heap: first.start..heap.next_back().unwrap_or(&first).end,
            // The backend may grow while it is read.
            most_bytes: 4 * maps.iter().map(|mapping| mapping.len()).sum::<u64>(),
        };
        let root = self.server.pointer(memory, "TopMemoryContext")?;
        let Walk { contexts, weight: in_contexts, highest_block, dynahash } = walker.walk(memory, root)?;
        let idle = is_idle(&contexts);
        inspection.contexts = Some(Arc::new(contexts));
        inspection.dynahash = dynahash;

        let outside =
            own.checked_sub(in_contexts).ok_or(Fault::Torn("contexts fit within private memory"))?;
        let (retained, overhead, heap) = match &self.allocator.books {
            None => (outside, 0, None),
            Some(books) => {
                let mut audit = books.audit(memory, &maps, &|chunk| pages.weigh(chunk))?;
                let pins = |address: u64| audit.pinned_above.is_some_and(|free| address > free);
                audit.heap.pinned_by = highest_block.filter(|(at, _)| pins(*at)).map(|(_, name)| name);
                (audit.retained, audit.overhead_of(in_contexts), Some(audit.heap))
            }
        };
        // A block that was freed between the two walks is in both, and then they do not add up.
        let other = outside
            .checked_sub(retained + overhead)
            .ok_or(Fault::Torn("free chunks fit outside contexts"))?;
        let inherited = pages.inherited;
        Ok(Ledger {
            total: inherited + own,
            inherited,
            in_contexts: in_contexts + overhead,
            retained,
            other,
            idle,
            heap,
            ..Ledger::default()
        })
    }
}
