//! Finds the addresses of a stack's frames, from the unwinding tables of a process's binaries.

use std::{
    cell::{RefCell, RefMut},
    ops::Range,
    rc::Rc,
    sync::Arc,
    time::Instant,
};

use framehop::{CacheNative, ExplicitModuleSectionInfo, UnwindRegsNative, UnwinderNative};

use super::symbols::Symbols;
use crate::{
    domain::{records::Pid, text::Text},
    observe::{
        kernel::bpf,
        process::{Binary, Image, Section},
    },
};

const DEEPEST: usize = 128;

const MOST_SCANNED_WORDS: u64 = 256;
const MOST_PUSHED_REGISTERS: u64 = 6;
/// A backend has at least this many frames, from `main` on.
const SHORTEST_CHAIN: usize = 5;
const STACK_PAGE: u64 = 4096;

#[derive(Default)]
pub(super) struct Unwound {
    /// Innermost first.
    pub(super) addresses: Vec<u64>,
    /// They reach the outermost frame.
    pub(super) is_whole: bool,
    /// The first caller was looked for on the stack, which passes over any whose library is not yet known.
    pub(super) was_scanned: bool,
}

pub(super) struct Library {
    pub(super) name: Text,
    pub(super) binary: Arc<Binary>,
    pub(super) sections: ExplicitModuleSectionInfo<Section>,
    has_tables: bool,
    symbols: RefCell<Option<Symbols>>,
}

pub(super) struct Code {
    pub(super) range: Range<u64>,
    pub(super) image: Image,
    pub(super) library: Rc<Library>,
}

/// The code of one process.
pub(super) struct Space {
    pub(super) unwinder: UnwinderNative<Section>,
    /// By address.
    pub(super) code: Vec<Code>,
    pub(super) loaded: Instant,
}

impl Library {
    /// They are read when first asked for, through the process `pid`.
    pub(super) fn symbols(&self, pid: Pid) -> RefMut<'_, Symbols> {
        let load = || Symbols::load(self.name.clone(), &self.binary, pid);
        RefMut::map(self.symbols.borrow_mut(), |symbols| symbols.get_or_insert_with(load))
    }

    pub(super) fn new(name: &str, binary: Arc<Binary>) -> Self {
        let [eh_frame, eh_frame_hdr, text] =
            [".eh_frame", ".eh_frame_hdr", ".text"].map(|name| binary.section(name));
        let addresses = |section: &Option<Section>| section.as_ref().map(|section| section.addresses.clone());
        let size = |section| addresses(section).map_or(0, |range| range.end - range.start);
        // Real tables are about a tenth of the code's size. musl has a few entries, from the linker.
        let has_tables = size(&eh_frame) >= size(&text) / 200;
        let sections = ExplicitModuleSectionInfo {
            text_svma: addresses(&text),
            eh_frame_svma: addresses(&eh_frame),
            eh_frame_hdr_svma: addresses(&eh_frame_hdr),
            // Without its index, the unwinder would read the whole table at once, needed or not.
            eh_frame: eh_frame_hdr.as_ref().and(eh_frame),
            eh_frame_hdr,
            ..Default::default()
        };
        Self { name: name.into(), binary, sections, has_tables, symbols: RefCell::new(None) }
    }
}

impl Space {
    pub(super) fn code_at(&self, address: u64) -> Option<&Code> {
        let after = self.code.partition_point(|code| code.range.end <= address);
        self.code.get(after).filter(|code| code.range.contains(&address))
    }

    /// Unwinds from `registers` through `stack`, a copy that starts at the address `base`.
    fn unwind_from(
        &self,
        registers: &bpf::registers,
        base: u64,
        stack: &[u8],
        cache: &mut CacheNative,
    ) -> Unwound {
        #[cfg(target_arch = "x86_64")]
        let start = UnwindRegsNative::new(registers.pc, registers.sp, registers.fp);
        #[cfg(target_arch = "aarch64")]
        let start = UnwindRegsNative::new_with_ptr_auth_mask(
            framehop::aarch64::PtrAuthMask::from_max_known_address(registers.sp),
            registers.lr,
            registers.sp,
            registers.fp,
        );
        let mut read = |address: u64| word_in(stack, address.wrapping_sub(base)).ok_or(());
        let mut frames = self.unwinder.iter_frames(registers.pc, start, cache, &mut read);
        let mut addresses = Vec::new();
        while addresses.len() < DEEPEST {
            match frames.next() {
                Ok(Some(frame)) => addresses.push(frame.address_for_lookup()),
                Ok(None) => return Unwound { addresses, is_whole: true, was_scanned: false },
                Err(_) => break,
            }
        }
        Unwound { addresses, is_whole: false, was_scanned: false }
    }

    /// `stack` starts at the page that the stack pointer is in.
    ///
    /// A library without unwinding tables, as musl is, hides the sizes of its frames. Its caller is then
    /// taken to be the first word on the stack from which a long chain of frames with tables follows.
    pub(super) fn unwind(
        &self,
        registers: &bpf::registers,
        stack: &[u8],
        cache: &mut CacheNative,
    ) -> Unwound {
        let base = registers.sp / STACK_PAGE * STACK_PAGE;
        let has_tables = |address: &u64| self.code_at(*address).is_some_and(|code| code.library.has_tables);
        if self.code_at(registers.pc).is_some() && !has_tables(&registers.pc) {
            for slot in (0..MOST_SCANNED_WORDS).map(|word| registers.sp.wrapping_add(8 * word)) {
                let Some(returns_to) = word_in(stack, slot.wrapping_sub(base)).filter(has_tables) else {
                    continue;
                };
                // The library may have pushed the caller's frame pointer, and used the register for itself.
                let pushed = (1..=MOST_PUSHED_REGISTERS)
                    .filter_map(|word| word_in(stack, slot.wrapping_sub(base).wrapping_sub(8 * word)));
                for fp in [registers.fp].into_iter().chain(pushed) {
                    let caller =
                        bpf::registers { pc: returns_to - 1, sp: slot.wrapping_add(8), fp, ..*registers };
                    let mut unwound = self.unwind_from(&caller, base, stack, cache);
                    if unwound.addresses.iter().take_while(|address| has_tables(address)).count()
                        >= SHORTEST_CHAIN
                    {
                        unwound.addresses.insert(0, registers.pc);
                        return Unwound { was_scanned: true, ..unwound };
                    }
                }
            }
        }
        self.unwind_from(registers, base, stack, cache)
    }
}

fn word_in(stack: &[u8], offset: u64) -> Option<u64> {
    Some(u64::from_ne_bytes(*stack.get(offset as usize..)?.first_chunk()?))
}
