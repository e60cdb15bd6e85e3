//! Finds the places in a function where its result is known, so that one trap does the work of two.
//!
//! A return probe needs a trap at the entry as well. But malloc checks its block before it returns it, and the
//! kernel emulates those branches.

use std::collections::BTreeSet;

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, Register,
};
use rustc_hash::FxHashMap;

use super::placement::is_emulated;

/// glibc's malloc has under 1 kB.
const LONGEST_FUNCTION: usize = 4096;

struct Step {
    instruction: Instruction,
    /// The offsets of what may run next.
    next: Vec<u64>,
    writes_result: bool,
    /// How far the return address is above the stack pointer, before it runs.
    depth: i64,
}

impl Step {
    fn zeroes_result(&self) -> bool {
        let operands = [self.instruction.op0_register(), self.instruction.op1_register()];
        self.instruction.mnemonic() == Mnemonic::Xor && operands == [Register::EAX; 2]
    }
}

/// Every instruction that can be reached, by its offset. It fails if the function can leave by a jump.
fn decode(code: &[u8]) -> Option<FxHashMap<u64, Step>> {
    let at = |offset: u64| {
        Some(Decoder::with_ip(64, code.get(offset as usize..)?, offset, DecoderOptions::NONE).decode())
    };
    let (mut steps, mut waiting, mut factory) =
        (FxHashMap::default(), vec![(0, 0)], InstructionInfoFactory::new());
    while let Some((offset, depth)) = waiting.pop() {
        if steps.contains_key(&offset) {
            continue;
        }
        let instruction = at(offset).filter(|instruction| !instruction.is_invalid())?;
        let (after, target) = (instruction.next_ip(), instruction.near_branch_target());
        let is_call = instruction.mnemonic() == Mnemonic::Call;
        // A call that never returns, as after a failed check, is followed by padding or by nothing.
        let is_padding =
            |next: Instruction| matches!(next.mnemonic(), Mnemonic::Nop | Mnemonic::Int3 | Mnemonic::INVALID);
        let next = match instruction.flow_control() {
            _ if is_call && at(after).is_none_or(is_padding) => vec![],
            FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall => vec![after],
            FlowControl::ConditionalBranch => vec![after, target],
            FlowControl::UnconditionalBranch => vec![target],
            FlowControl::Return | FlowControl::Exception => vec![],
            _ => return None,
        };
        let writes_register = factory.info(&instruction).used_registers().iter().any(|used| {
            used.register().full_register() == Register::RAX
                && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
        });
        let growth = match (instruction.mnemonic(), instruction.op0_register(), instruction.try_immediate(1))
        {
            (Mnemonic::Sub, Register::RSP, Ok(bytes)) => i64::from(bytes as i32),
            (Mnemonic::Add, Register::RSP, Ok(bytes)) => -i64::from(bytes as i32),
            _ if is_call => 0,
            _ => -i64::from(instruction.stack_pointer_increment()),
        };
        waiting.extend(next.iter().map(|next| (*next, depth + growth)));
        steps.insert(offset, Step { instruction, next, depth, writes_result: is_call || writes_register });
    }
    // A probe within an instruction would corrupt it.
    let overlaps = |step: &Step| {
        (step.instruction.ip() + 1..step.instruction.next_ip()).any(|inner| steps.contains_key(&inner))
    };
    (!steps.values().any(overlaps)).then_some(steps)
}

/// The instructions from which one of `ends` can be reached, with those.
fn leading_to(steps: &FxHashMap<u64, Step>, ends: impl Fn(&Step) -> bool) -> BTreeSet<u64> {
    let mut found = BTreeSet::new();
    loop {
        let leads = |step: &Step| ends(step) || step.next.iter().any(|next| found.contains(next));
        let grown =
            BTreeSet::from_iter(steps.iter().filter(|(_, step)| leads(step)).map(|(offset, _)| *offset));
        if grown.len() == found.len() {
            return found;
        }
        found = grown;
    }
}

/// Where `rax` is among the kernel's saved registers.
pub const REGISTER: u8 = 10;

/// The offsets of emulated branches, of which every call that returns a block passes one with that block in `rax`.
/// Each comes with the distance from the stack pointer to the return address.
pub fn find(code: &[u8]) -> Option<BTreeSet<(u64, u16)>> {
    let steps = decode(code.get(..LONGEST_FUNCTION).unwrap_or(code))?;
    let returning = leading_to(&steps, |step| step.instruction.flow_control() == FlowControl::Return);
    let unsettled =
        leading_to(&steps, |step| step.writes_result && returning.contains(&step.instruction.ip()));
    let is_settled = |offset: &&u64| returning.contains(offset) && !unsettled.contains(offset);
    let first_branch = |offset: &u64| {
        let line = std::iter::successors(Some(&steps[offset]), |step| Some(&steps[step.next.first()?]));
        let branch =
            line.take(steps.len()).find(|step| step.instruction.flow_control() != FlowControl::Next)?;
        is_emulated(&branch.instruction, code)
            .then_some((branch.instruction.ip(), u16::try_from(branch.depth).ok()?))
    };
    let last_changes = unsettled.iter().map(|offset| &steps[offset]).filter(|step| !step.zeroes_result());
    let places = last_changes.flat_map(|step| step.next.iter().filter(is_settled)).map(first_branch);
    places.collect::<Option<BTreeSet<_>>>().filter(|places| !places.is_empty())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn takes_the_first_branch_after_the_result_on_each_path() {
        // test rdi,rdi; je null; mov rax,[rdi]; test al,15; jne fail; jne +0; ret; null: xor eax,eax; ret; fail: call; nop
        let code = [
            0x48, 0x85, 0xff, 0x74, 0x0a, 0x48, 0x8b, 0x07, 0xa8, 0x0f, 0x75, 0x06, 0x75, 0x00, 0xc3, 0x31,
            0xc0, 0xc3, 0xe8, 0, 1, 0, 0, 0x90,
        ];
        assert_eq!(find(&code), Some([(10, 0)].into()));
        // push rbx; sub rsp,16; call; jne +0; add rsp,16; pop rbx; ret
        let code =
            [0x53, 0x48, 0x83, 0xec, 0x10, 0xe8, 0, 1, 0, 0, 0x75, 0x00, 0x48, 0x83, 0xc4, 0x10, 0x5b, 0xc3];
        assert_eq!(find(&code), Some([(10, 24)].into()));
    }

    #[test]
    fn gives_up_where_a_result_would_be_missed() {
        // mov rax,[rdi]; ret
        assert_eq!(find(&[0x48, 0x8b, 0x07, 0xc3]), None);
        // mov rax,[rdi]; jne elsewhere; ret
        assert_eq!(find(&[0x48, 0x8b, 0x07, 0x75, 0x40, 0xc3]), None);
        // A jump into the middle of `mov eax, 0xc30075`.
        assert_eq!(find(&[0x74, 0x01, 0xb8, 0x75, 0x00, 0xc3, 0x00, 0x75, 0x00, 0xc3]), None);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_code_gives_only_branches(code in prop::collection::vec(prop::sample::select(&[0x75, 0xeb, 0, 1, 2, 0xfc, 0xc3, 0x58, 0x90, 0xe8][..]), 0..24)) {
            prop_assert!(find(&code).into_iter().flatten().all(|(at, _)| [0x75, 0xeb].contains(&code[at as usize])));
        }
    }
}
