//! An assembler for the part of the eBPF instruction set (RFC 9669) that packet programs need.

use std::os::fd::AsRawFd;

use rustix::io::Errno;

use super::Map;

/// A call takes its arguments from `R1` on, spoils `R1` to `R5`, and leaves its result in `R0`.
#[derive(Clone, Copy)]
pub enum Register {
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    R6,
    R7,
    R8,
    R9,
    /// Points just past the stack.
    Frame,
}

#[derive(Clone, Copy)]
pub enum Width {
    U8 = 0x10,
    U16 = 0x08,
    U32 = 0x00,
    U64 = 0x18,
}

/// So much memory, at an offset from a pointer.
#[derive(Clone, Copy)]
pub struct Place(pub Width, pub Register, pub i16);

#[derive(Clone, Copy)]
pub enum Operand {
    Register(Register),
    /// Its sign is extended to 64 bits.
    Number(i32),
}

/// On 64 bits.
#[derive(Clone, Copy)]
pub enum Operation {
    Add = 0x00,
    Subtract = 0x10,
    Multiply = 0x20,
    Or = 0x40,
    And = 0x50,
    ShiftRight = 0x70,
    Xor = 0xa0,
}

/// Unsigned, on 64 bits.
#[derive(Clone, Copy)]
pub enum Test {
    Equals = 0x10,
    Above = 0x20,
    AtLeast = 0x30,
    HasAnyOf = 0x40,
    Differs = 0x50,
    Below = 0xa0,
}

/// The kernel's `bpf_` functions. It offers each of these to programs of any licence.
#[derive(Clone, Copy)]
pub enum Helper {
    MapLookupElem = 1,
    SkbStoreBytes = 9,
    Redirect = 23,
    KtimeGetCoarseNs = 160,
}

pub type Label = &'static str;

const INSTRUCTION_LEN: usize = 8;

#[derive(Default)]
pub struct Code {
    instructions: Vec<[u8; INSTRUCTION_LEN]>,
    labels: Vec<(Label, usize)>,
    jumps: Vec<(Label, usize)>,
}

impl From<Register> for Operand {
    fn from(register: Register) -> Self {
        Operand::Register(register)
    }
}

impl From<i32> for Operand {
    fn from(number: i32) -> Self {
        Operand::Number(number)
    }
}

impl Code {
    fn push(&mut self, opcode: u8, registers: [u8; 2], offset: i16, number: i32) -> &mut Self {
        let [destination, source] = registers;
        let registers = if cfg!(target_endian = "little") {
            source << 4 | destination
        } else {
            destination << 4 | source
        };
        let ([a, b], [c, d, e, f]) = (offset.to_ne_bytes(), number.to_ne_bytes());
        self.instructions
            .push([opcode, registers, a, b, c, d, e, f]);
        self
    }

    fn with_operand(&mut self, opcode: u8, register: Register, operand: Operand) -> &mut Self {
        match operand {
            Operand::Register(other) => self.push(opcode | 8, [register as u8, other as u8], 0, 0),
            Operand::Number(number) => self.push(opcode, [register as u8, 0], 0, number),
        }
    }

    pub fn set(&mut self, register: Register, value: impl Into<Operand>) -> &mut Self {
        self.with_operand(0xb7, register, value.into())
    }

    pub fn set_wide(&mut self, register: Register, value: u64) -> &mut Self {
        self.push(0x18, [register as u8, 0], 0, value as i32);
        self.push(0, [0, 0], 0, (value >> 32) as i32)
    }

    /// The map must stay open until the program is loaded.
    pub fn set_map(&mut self, register: Register, map: &Map) -> &mut Self {
        self.push(0x18, [register as u8, 1], 0, map.0.as_raw_fd());
        self.push(0, [0, 0], 0, 0)
    }

    pub fn point_at(&mut self, register: Register, Place(_, base, offset): Place) -> &mut Self {
        self.set(register, base)
            .compute(register, Operation::Add, i32::from(offset))
    }

    pub fn compute(
        &mut self,
        register: Register,
        operation: Operation,
        operand: impl Into<Operand>,
    ) -> &mut Self {
        self.with_operand(operation as u8 | 7, register, operand.into())
    }

    /// Turns a 32-bit number in network byte order into one of this machine's.
    pub fn reorder_bytes(&mut self, register: Register) -> &mut Self {
        self.push(0xdc, [register as u8, 0], 0, 32)
    }

    pub fn load(&mut self, register: Register, Place(width, base, offset): Place) -> &mut Self {
        self.push(0x61 | width as u8, [register as u8, base as u8], offset, 0)
    }

    pub fn store(&mut self, place: Place, value: impl Into<Operand>) -> &mut Self {
        let Place(width, base, offset) = place;
        match value.into() {
            Operand::Register(from) => {
                self.push(0x63 | width as u8, [base as u8, from as u8], offset, 0)
            }
            Operand::Number(number) => {
                self.push(0x62 | width as u8, [base as u8, 0], offset, number)
            }
        }
    }

    /// Spoils `R1`.
    pub fn copy(&mut self, from: Place, to: Place) -> &mut Self {
        self.load(Register::R1, from).store(to, Register::R1)
    }

    pub fn label(&mut self, label: Label) -> &mut Self {
        self.labels.push((label, self.instructions.len()));
        self
    }

    pub fn jump(&mut self, label: Label) -> &mut Self {
        self.jumps.push((label, self.instructions.len()));
        self.push(0x05, [0, 0], 0, 0)
    }

    pub fn jump_if(
        &mut self,
        register: Register,
        test: Test,
        operand: impl Into<Operand>,
        label: Label,
    ) -> &mut Self {
        self.jumps.push((label, self.instructions.len()));
        self.with_operand(test as u8 | 5, register, operand.into())
    }

    pub fn call(&mut self, helper: Helper) -> &mut Self {
        self.push(0x85, [0, 0], 0, helper as i32)
    }

    /// With what is in `R0`.
    pub fn exit(&mut self) -> &mut Self {
        self.push(0x95, [0, 0], 0, 0)
    }

    /// Fails unless each jump's label is there just once.
    pub(super) fn assemble(&self) -> Result<Vec<[u8; INSTRUCTION_LEN]>, Errno> {
        let mut instructions = self.instructions.clone();
        for (label, from) in &self.jumps {
            let mut places = self.labels.iter().filter(|(name, _)| name == label);
            let (Some((_, to)), None) = (places.next(), places.next()) else {
                return Err(Errno::INVAL);
            };
            let offset = i16::try_from(*to as isize - *from as isize - 1);
            instructions[*from][2..4]
                .copy_from_slice(&offset.map_err(|_| Errno::TOOBIG)?.to_ne_bytes());
        }
        Ok(instructions)
    }
}

#[cfg(test)]
mod tests {
    use super::Register::{Frame, R0, R1, R2};
    use super::*;

    /// The expected words are what LLVM makes of the same instructions.
    #[test]
    #[cfg(target_endian = "little")]
    fn instructions_have_the_standard_encoding() {
        let mut code = Code::default();
        code.label("top")
            .load(R2, Place(Width::U32, R1, 76))
            .store(Place(Width::U16, Frame, -8), R2)
            .set(R0, R0)
            .jump_if(R2, Test::Above, R1, "end")
            .set_wide(R1, 0x1122_3344_5566_7788)
            .compute(R2, Operation::Xor, R1)
            .jump("top")
            .label("end")
            .call(Helper::Redirect)
            .set(R0, -1)
            .exit();
        let words = code.assemble().unwrap().into_iter();
        let expected = [
            0x6112_4c00_0000_0000,
            0x6b2a_f8ff_0000_0000,
            0xbf00_0000_0000_0000,
            0x2d12_0400_0000_0000,
            0x1801_0000_8877_6655,
            0x0000_0000_4433_2211,
            0xaf12_0000_0000_0000,
            0x0500_f8ff_0000_0000,
            0x8500_0000_1700_0000,
            0xb700_0000_ffff_ffff,
            0x9500_0000_0000_0000,
        ];
        assert_eq!(words.map(u64::from_be_bytes).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_missing_or_repeated_label_is_refused() {
        let mut code = Code::default();
        assert_eq!(code.jump("end").assemble(), Err(Errno::INVAL));
        assert!(code.label("end").assemble().is_ok());
        assert_eq!(code.label("end").assemble(), Err(Errno::INVAL));
    }
}
