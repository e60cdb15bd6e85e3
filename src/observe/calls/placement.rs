//! Chooses the instruction that a function's probe sits on.
//!
//! The kernel emulates a few instructions and single-steps the rest, at ten times the cost. So the
//! probe goes on an emulated one that every call reaches with its arguments still at hand: a branch if
//! there is one, since emulating a push means writing to the stack.

pub const ARGUMENTS: usize = 3;

pub struct Needs {
    /// The arguments that the probe reads.
    pub arguments: [bool; ARGUMENTS],
    /// A return probe replaces what the stack pointer points to, so that must not have moved.
    pub return_probe: bool,
    /// Calls with a null first argument do nothing, and need not be seen.
    pub ignores_null: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Placement {
    pub offset: u64,
    pub emulated: bool,
    /// Where each argument is by then: its place among the kernel's saved registers.
    pub arguments: [Option<u8>; ARGUMENTS],
    /// How far the return address is above the stack pointer.
    pub return_offset: u16,
}

/// Every instruction is as long as the next, and functions start with none that is emulated.
#[cfg(target_arch = "aarch64")]
pub fn place(code: &[u8], needs: &Needs) -> Option<Placement> {
    let _ = (needs.return_probe, needs.ignores_null);
    let arguments = std::array::from_fn(|number| needs.arguments[number].then_some(number as u8));
    (code.len() >= 4).then_some(Placement { offset: 0, emulated: false, arguments, return_offset: 0 })
}

#[cfg(target_arch = "x86_64")]
pub use x86::place;

/// Whether the kernel emulates an x86 instruction, by arch/x86/kernel/uprobes.c. With any other prefix,
/// these are single-stepped or refused.
pub fn is_emulated(instruction: &iced_x86::Instruction, bytes: &[u8]) -> bool {
    matches!(
        bytes[instruction.ip() as usize..][..instruction.len()],
        [0x50..=0x57]
            | [0x41, 0x50..=0x57]
            | [0x70..=0x7f | 0xeb, _]
            | [0x0f, 0x80..=0x8f, ..]
            | [0xe8 | 0xe9, ..]
    )
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use iced_x86::{
        Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
        OpKind,
        Register::{self, *},
    };

    use super::{ARGUMENTS, Needs, Placement, is_emulated};

    /// In the order of `struct pt_regs`.
    const SAVED: [Register; 15] = [R15, R14, R13, R12, RBP, RBX, R11, R10, R9, R8, RAX, RCX, RDX, RSI, RDI];

    /// Which argument each saved register holds.
    struct Holdings([Option<usize>; SAVED.len()]);

    impl Holdings {
        fn slot(&mut self, register: Register) -> Option<&mut Option<usize>> {
            Some(&mut self.0[SAVED.iter().position(|saved| *saved == register.full_register())?])
        }

        fn register(&mut self, instruction: &Instruction, operand: u32) -> Option<usize> {
            let register = instruction.op_register(operand);
            if instruction.op_kind(operand) == OpKind::Register && register.is_gpr64() {
                *self.slot(register)?
            } else {
                Option::None
            }
        }

        fn step(&mut self, instruction: &Instruction, written: impl Iterator<Item = Register>) {
            let is_move =
                instruction.mnemonic() == Mnemonic::Mov && instruction.op0_kind() == OpKind::Register;
            let moved = is_move.then(|| self.register(instruction, 1)).flatten();
            for register in written {
                if let Some(slot) = self.slot(register) {
                    *slot = moved;
                }
            }
        }

        fn locate(&self, argument: usize) -> Option<u8> {
            self.0.iter().position(|held| *held == Some(argument)).map(|at| at as u8)
        }
    }

    /// `code` is the whole function.
    pub fn place(code: &[u8], needs: &Needs) -> Option<Placement> {
        let instructions: Vec<Instruction> =
            Decoder::new(64, code, DecoderOptions::NONE).into_iter().collect();
        // From where the function jumps back into itself, an instruction may run twice in one call.
        let targets = instructions.iter().map(Instruction::near_branch_target);
        let first_target = targets.filter(|target| *target > 0).min().unwrap_or(u64::MAX);

        let mut holdings = Holdings([Option::None; SAVED.len()]);
        for (argument, register) in [RDI, RSI, RDX].into_iter().enumerate() {
            *holdings.slot(register)? = Some(argument);
        }
        let mut factory = InstructionInfoFactory::new();
        let (mut best, mut return_offset, mut tested_null) = (Option::<Placement>::None, 0, false);
        for instruction in instructions.iter().take_while(|instruction| instruction.ip() < first_target) {
            let arguments: [Option<u8>; ARGUMENTS] = std::array::from_fn(|argument| {
                if needs.arguments[argument] { holdings.locate(argument) } else { Option::None }
            });
            if instruction.is_invalid() || arguments.map(|place| place.is_some()) != needs.arguments {
                break;
            }
            let emulated = is_emulated(instruction, code);
            let here = Placement { offset: instruction.ip(), emulated, arguments, return_offset };
            let leaves_on_null = tested_null && needs.ignores_null && instruction.mnemonic() == Mnemonic::Je;
            let is_push = emulated && instruction.mnemonic() == Mnemonic::Push;
            if emulated && !leaves_on_null && !is_push {
                return Some(here);
            }
            // Recent kernels turn a probed NOP into a call, which can overwrite the red zone.
            let is_nop = matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Endbr64);
            if emulated || best.is_none() && !is_nop {
                best = Some(here);
            }
            if instruction.flow_control() != FlowControl::Next && !leaves_on_null {
                break;
            }

            let changes = factory.info(instruction).used_registers().iter();
            let written =
                changes.filter(|used| !matches!(used.access(), OpAccess::Read | OpAccess::CondRead));
            let written: Vec<Register> = written.map(|used| used.register().full_register()).collect();
            if written.contains(&RSP) {
                let makes_room = matches!(instruction.code(), Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32);
                let room = if makes_room {
                    instruction.immediate(1)
                } else if is_push {
                    8
                } else {
                    u64::MAX
                };
                match u16::try_from(room) {
                    Ok(room @ ..4096) if !needs.return_probe => return_offset += room,
                    _ => break,
                }
            }
            tested_null = instruction.code() == Code::Test_rm64_r64
                && [0, 1].map(|operand| holdings.register(instruction, operand)) == [Some(0); 2];
            holdings.step(instruction, written.into_iter());
        }
        best
    }

    #[cfg(test)]
    mod tests {
        use super::{Needs, place};

        const FIRST: Needs =
            Needs { arguments: [true, false, false], return_probe: false, ignores_null: false };

        fn placed(code: &[u8], needs: Needs) -> (u64, bool, Option<u8>, u16) {
            let placement = place(code, &needs).unwrap();
            (placement.offset, placement.emulated, placement.arguments[0], placement.return_offset)
        }

        #[test]
        fn goes_past_a_null_check_only_where_null_does_nothing() {
            // test rdi,rdi; je +2; push rbp; pop rbp; ret
            let code = [0x48, 0x85, 0xff, 0x74, 0x02, 0x55, 0x5d, 0xc3];
            assert_eq!(placed(&code, Needs { ignores_null: true, ..FIRST }), (5, true, Some(14), 0));
            assert_eq!(placed(&code, FIRST), (3, true, Some(14), 0));
        }

        #[test]
        fn follows_an_argument_to_another_register() {
            // mov rsi,rdi; xor edi,edi; push rbx; ret
            assert_eq!(placed(&[0x48, 0x89, 0xfe, 0x31, 0xff, 0x53, 0xc3], FIRST), (5, true, Some(13), 0));
            // mov esi,edi loses the upper half.
            assert_eq!(placed(&[0x89, 0xfe, 0x31, 0xff, 0x53, 0xc3], FIRST), (0, false, Some(14), 0));
        }

        #[test]
        fn keeps_the_stack_pointer_still_for_a_return_probe() {
            // sub rsp,24; push rbx; ret
            let code = [0x48, 0x83, 0xec, 0x18, 0x53, 0xc3];
            assert_eq!(placed(&code, FIRST), (4, true, Some(14), 24));
            assert_eq!(placed(&code, Needs { return_probe: true, ..FIRST }), (0, false, Some(14), 0));
        }

        #[test]
        fn prefers_a_branch_to_a_push() {
            // push rbp; push rbx; cmp rdi,0; ja +0; ret
            let code = [0x55, 0x53, 0x48, 0x83, 0xff, 0x00, 0x77, 0x00, 0xc3];
            assert_eq!(placed(&code, FIRST), (6, true, Some(14), 16));
            assert_eq!(placed(&code, Needs { return_probe: true, ..FIRST }), (0, true, Some(14), 0));
        }

        #[test]
        fn avoids_loops_and_nops() {
            // nop dword [rax+rax]; xor eax,eax; top: inc eax; jne top; ret
            let code = [0x0f, 0x1f, 0x44, 0x00, 0x00, 0x31, 0xc0, 0xff, 0xc0, 0x75, 0xfc, 0xc3];
            assert_eq!(placed(&code, FIRST), (5, false, Some(14), 0));
        }
    }
}
