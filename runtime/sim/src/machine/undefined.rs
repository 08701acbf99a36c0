//! Follows values that nothing has defined through a warp's registers and local memory.

use std::array;
use std::collections::HashMap;
use std::rc::Rc;

use super::bus::{Bus, Place};
use super::step::Step;
use crate::check::{Cause, Region, Rule, Spot};
use crate::error::Result;
use crate::numeric::{Lanes, Row, each_lane, low_mask};
use crate::program::{Collective, Compute, Instruction, Kernel, Op, Reg};

/// What stands in for undefined bits, to see whether a result depends on them. The last is odd, and
/// an ordinary number in every float format.
const PROBES: [u64; 3] = [0, u64::MAX, 0x3c3c_3c3c_3c3c_3c3d];

/// The lanes in which a value is undefined, and why.
pub type Taint = Option<(Lanes, Rc<Cause>)>;

/// The bytes of one lane's register, from byte `at` on.
#[derive(Clone, Copy)]
pub struct RegisterBytes {
    pub register: Reg,
    pub lane: usize,
    pub at: usize,
}

pub struct Definitions {
    /// For each register, the lanes in which it is defined.
    lanes: Vec<Lanes>,
    /// For registers to which an undefined value was written: why, and which bits of each lane.
    /// LLVM widens loads and packs bytes, so a register is often defined only in part.
    causes: HashMap<u32, (Rc<Cause>, Box<Row>)>,
    /// For the bytes of local memory that have been written, by lane and offset.
    local: HashMap<(usize, u32), Option<Rc<Cause>>>,
}

impl Definitions {
    pub fn new(kernel: &Kernel) -> Self {
        let lanes = vec![0; kernel.register_count];
        let mut all = Self { lanes, causes: HashMap::new(), local: HashMap::new() };
        kernel.presets.iter().for_each(|&(register, _)| all.define(register, Lanes::MAX));
        all
    }

    #[inline]
    pub fn holes(&self, register: Reg) -> Lanes {
        match register {
            Reg::Variable(index) => !self.lanes[index as usize],
            Reg::Constant(_) => 0,
        }
    }

    #[inline]
    pub fn define(&mut self, register: Reg, lanes: Lanes) {
        if let Reg::Variable(index) = register {
            self.lanes[index as usize] |= lanes;
        }
    }

    /// The undefined bits of a register in one lane.
    pub fn bits(&self, register: Reg, lane: usize) -> u64 {
        match register {
            Reg::Variable(index) if self.holes(register) >> lane & 1 == 1 => {
                self.causes.get(&index).map_or(u64::MAX, |(_, bits)| bits[lane])
            }
            _ => 0,
        }
    }

    pub fn undefine(&mut self, register: Reg, lanes: Lanes, cause: &Rc<Cause>) {
        each_lane(lanes).for_each(|lane| self.undefine_bits(register, lane, u64::MAX, cause));
    }

    pub fn undefine_bits(&mut self, register: Reg, lane: usize, bits: u64, cause: &Rc<Cause>) {
        if let (Reg::Variable(index), 1..) = (register, bits) {
            let bits = bits | self.bits(register, lane);
            self.lanes[index as usize] &= !(1 << lane);
            let unwritten = || (cause.clone(), Box::new([u64::MAX; 32]));
            let entry = self.causes.entry(index).or_insert_with(unwritten);
            (entry.0, entry.1[lane]) = (cause.clone(), bits);
        }
    }
}

impl Step<'_, '_> {
    /// The undefined part of a register, among `lanes`.
    #[inline]
    pub fn taint(&self, register: Reg, lanes: Lanes) -> Taint {
        let definitions = &self.warp.definitions;
        let (Reg::Variable(index), holes @ 1..) = (register, definitions.holes(register) & lanes)
        else {
            return None;
        };
        let first_read = || Cause::new(Spot::Register, self.party(self.pc, "reads it"));
        Some((
            holes,
            definitions.causes.get(&index).map_or_else(first_read, |(cause, _)| cause.clone()),
        ))
    }

    /// For a predicate or an address, whose effect on the outputs no value would show.
    #[inline]
    pub fn require_defined(&self, register: Reg) -> Result<()> {
        let Some((_, cause)) = self.taint(register, self.lanes) else { return Ok(()) };
        let user = self.party(self.pc, "is steered by it");
        self.bus.checked(|check| check.use_undefined(&cause, user))
    }

    /// Marks the outputs of an instruction that is about to run. Loads then add what they find.
    #[inline]
    pub fn follow_definitions(&mut self, instruction: &Instruction) {
        if let Op::Wgmma(_) | Op::Mma(_) | Op::Collective(Collective::Shuffle { .. }) =
            instruction.op
        {
            return;
        }
        let holes =
            instruction.reads.iter().fold(0, |all, &it| all | self.warp.definitions.holes(it));
        if holes & self.lanes != 0 && self.bus.rules().enforce(Rule::Uninitialised) {
            return self.spread(instruction, holes & self.lanes);
        }
        for &register in &instruction.writes {
            self.warp.definitions.define(register, self.lanes);
        }
    }

    #[cold]
    fn spread(&mut self, instruction: &Instruction, holes: Lanes) {
        let taint = instruction.reads.iter().find_map(|&register| self.taint(register, holes));
        let Some((_, cause)) = taint else { return };
        let outputs = match &instruction.op {
            Op::Compute(compute) => self.dependent_bits(compute),
            _ => Vec::from_iter(instruction.writes.iter().map(|&it| (it, [u64::MAX; 32]))),
        };
        for (register, bits) in outputs {
            self.warp.definitions.define(register, self.lanes);
            for lane in each_lane(holes) {
                self.warp.definitions.undefine_bits(register, lane, bits[lane], &cause);
            }
        }
    }

    /// The bits of each output that change with the undefined bits of the inputs. A `selp` or a
    /// mask may well discard those.
    fn dependent_bits(&self, compute: &Compute) -> Vec<(Reg, Row)> {
        let rows = compute.inputs.map(|input| self.warp.registers.row(input));
        let holes: [Row; 4] = compute
            .inputs
            .map(|input| array::from_fn(|lane| self.warp.definitions.bits(input, lane)));
        let (mut actual, mut probed, mut changed) = ([0; 32], [0; 32], [0; 32]);
        (compute.function)(rows, &mut actual);
        for probe in PROBES {
            let inputs: [Row; 4] = array::from_fn(|at| {
                array::from_fn(|lane| rows[at][lane] & !holes[at][lane] | probe & holes[at][lane])
            });
            (compute.function)(inputs.each_ref(), &mut probed);
            (0..32).for_each(|lane| changed[lane] |= actual[lane] ^ probed[lane]);
        }
        let width = low_mask(if compute.shift == 0 { 64 } else { compute.shift });
        let part = |index: u32| changed.map(|bits| bits >> (index * compute.shift) & width);
        (0..).zip(&compute.outputs).map(|(index, &output)| (output, part(index))).collect()
    }

    pub fn shuffle_definitions(&mut self, from: Reg, to: Reg, source: impl Fn(usize) -> usize) {
        let bits = |own| self.warp.definitions.bits(from, source(own));
        let taint = self
            .taint(from, self.lanes)
            .map(|(_, cause)| (cause, array::from_fn::<_, 32, _>(bits)));
        self.warp.definitions.define(to, self.lanes);
        if let Some((cause, bits)) = taint {
            for lane in each_lane(self.lanes) {
                self.warp.definitions.undefine_bits(to, lane, bits[lane], &cause);
            }
        }
    }

    /// A lane has loaded `len` bytes, `skip` bytes after `place`, to a part of a register.
    #[inline]
    pub fn note_loaded(&mut self, place: Place, skip: usize, len: usize, part: RegisterBytes) {
        if self.loaded_cause(place, skip, len).is_some() {
            for byte in 0..len {
                if let Some(cause) = self.loaded_cause(place, skip + byte, 1) {
                    let bits = 0xff << (8 * (part.at + byte));
                    self.warp.definitions.undefine_bits(part.register, part.lane, bits, &cause);
                }
            }
        }
    }

    /// The same for a store.
    #[inline]
    pub fn note_stored(
        &mut self,
        place: Place,
        skip: usize,
        len: usize,
        part: RegisterBytes,
    ) -> Result<()> {
        let bits = self.warp.definitions.bits(part.register, part.lane) >> (8 * part.at);
        if bits == 0 {
            return self.define_stored(place, skip, len, None);
        }
        for byte in 0..len {
            let taint = self.taint(part.register, 1 << part.lane);
            self.define_stored(
                place,
                skip + byte,
                1,
                taint.filter(|_| bits >> (8 * byte) & 0xff != 0),
            )?;
        }
        Ok(())
    }

    /// Why the bytes that a lane has just loaded, `skip` bytes after `place`, are undefined.
    #[inline]
    pub fn loaded_cause(&self, place: Place, skip: usize, len: usize) -> Option<Rc<Cause>> {
        match place {
            Place::Shared(at) => {
                let mut check = self.bus.check();
                check.undefined_input()?;
                check.cause_at(Region::Shared(at.rank), u64::from(at.offset) + skip as u64, len)
            }
            Place::Local { lane, offset } => {
                (offset + skip as u32..).take(len).find_map(|offset| {
                    let first_read =
                        || Some(Cause::new(Spot::Local, self.party(self.pc, "reads it")));
                    self.warp
                        .definitions
                        .local
                        .get(&(lane, offset))
                        .cloned()
                        .unwrap_or_else(first_read)
                })
            }
            _ => None,
        }
    }

    /// Notes whether the bytes that a lane has just stored, `skip` bytes after `place`, are defined.
    #[inline]
    pub fn define_stored(
        &mut self,
        place: Place,
        skip: usize,
        len: usize,
        taint: Taint,
    ) -> Result<()> {
        match (place, taint.map(|(_, cause)| cause)) {
            (Place::Local { lane, offset }, cause) => {
                let bytes = (offset + skip as u32..).take(len);
                self.warp.definitions.local.extend(bytes.map(|at| ((lane, at), cause.clone())));
            }
            (Place::Shared(at), Some(cause)) => {
                let first = u64::from(at.offset) + skip as u64;
                self.bus.check().undefine(Region::Shared(at.rank), first, len, &cause);
            }
            (_, Some(cause)) => self.bus.checked(|check| check.output_undefined(&cause))?,
            (_, None) => {}
        }
        Ok(())
    }
}

impl Bus<'_> {
    /// What nothing has written is a NaN, so after the tensor core has read any such thing, the
    /// NaNs among its results are the ones that depend on it.
    pub fn follow_tensor_core(&mut self) -> Result<()> {
        let mut check = self.check();
        let Some(cause) = check.undefined_input() else { return Ok(()) };
        for (rank, columns, lanes) in check.take_suspect_columns() {
            let cells =
                self.cluster.ctas[rank].tensor_memory.columns(columns.start, columns.len())?;
            for (column, cells) in columns.zip(cells) {
                for lane in (0..128)
                    .filter(|&it| lanes >> it & 1 == 1 && f32::from_bits(cells[it]).is_nan())
                {
                    check.undefine(Region::Tensor(rank), (128 * column + lane) as u64, 1, &cause);
                }
            }
        }
        Ok(())
    }
}
