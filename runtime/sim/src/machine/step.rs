use super::bus::{Bus, Place, SharedAddress};
use super::cluster::Cta;
use super::event::{Event, Origin, Work};
use super::warp::{Wait, Warp};
use crate::check::{Party, Ticket};
use crate::error::{Result, bail, ensure};
use crate::numeric::{Lanes, Type, each_lane};
use crate::program::{Address, Compute, Condition, Fence, Instruction, Op, Reg, Space};

/// One instruction, executed by some lanes of one warp.
pub struct Step<'s, 'a> {
    pub bus: &'s mut Bus<'a>,
    pub warp: &'s mut Warp,
    /// Never empty.
    pub lanes: Lanes,
    pub pc: usize,
}

/// Where the lanes go after a step.
#[derive(Clone, Copy)]
pub enum Flow<'i> {
    Next,
    /// To the next instruction, once other warps have had a chance.
    Yield,
    Blocked(Wait),
    Branch {
        targets: &'i [usize],
        index: Option<Reg>,
    },
    Exit,
}

impl Flow<'_> {
    pub fn wait_until(ready: bool, wait: Wait) -> Self {
        if ready { Flow::Next } else { Flow::Blocked(wait) }
    }
}

impl Step<'_, '_> {
    #[inline]
    pub fn execute<'i>(&mut self, instruction: &'i Instruction) -> Result<Flow<'i>> {
        if !self.registers_are_loaded(instruction) {
            return Ok(Flow::Blocked(Wait::TensorTransfers));
        }
        if !self.registers_are_free(instruction)? {
            return Ok(Flow::Blocked(Wait::Wgmma));
        }
        self.follow_definitions(instruction);
        if !matches!(instruction.op, Op::Compute(_) | Op::Branch { .. } | Op::Bounds(_)) {
            let origin = Origin { warp: self.warp.id, pc: self.pc };
            self.bus.check().begin_step(origin, instruction, self.lanes, self.warp.live);
        }
        match &instruction.op {
            Op::Compute(compute) => self.compute(compute),
            Op::ComputeEach(parts) => parts.iter().for_each(|part| self.compute(part)),
            Op::ReadClock(output) => {
                let now = self.warp.executed;
                self.write(*output, |_| now);
            }
            Op::Branch { targets, index } => return Ok(Flow::Branch { targets, index: *index }),
            Op::Exit => return Ok(Flow::Exit),
            Op::Trap => bail!(Trap, "the kernel executed `trap`"),
            Op::Sleep => return Ok(Flow::Yield),
            Op::Nothing => {}
            Op::Bounds(index) => self.check_bounds(index)?,
            Op::Fence(Fence::Wgmma) => self.wgmma_fence(),
            Op::Fence(fence) => self.bus.check().fence(*fence, instruction.ordering),
            Op::Load(transfer) => self.load(transfer)?,
            Op::Store(transfer) => self.store(transfer)?,
            Op::Atomic(atomic) => self.atomic(atomic)?,
            Op::LoadMatrix(transfer) => self.load_matrices(transfer)?,
            Op::StoreMatrix(transfer) => self.store_matrices(transfer)?,
            Op::Mma(mma) => self.mma(mma)?,
            Op::Collective(collective) => self.collective(collective, instruction.convergence),
            Op::NamedBarrier(barrier) => return self.named_barrier(barrier),
            Op::ClusterArrive => self.cluster_arrive()?,
            Op::ClusterWait => return self.cluster_wait(),
            Op::Mbarrier(address, operation) => return self.mbarrier(*address, operation),
            Op::SetRegisterBudget { budget, grows } => {
                return self.set_register_budget(*budget, *grows);
            }
            Op::ThreadCopy(copy) => return self.thread_copy(copy),
            Op::BulkCopy(copy) => self.issue_bulk_copy(copy)?,
            Op::TensorMap(edit) => self.edit_tensor_map(edit)?,
            Op::AcquireTensorMap(map) => self.acquire_tensor_map(*map)?,
            Op::CancelCluster(cancel) => self.issue_cancellation(cancel)?,
            Op::BulkCommit => {
                each_lane(self.lanes).for_each(|lane| self.warp.bulk_groups[lane] += 1)
            }
            Op::BulkWait { pending, reads_only } => {
                return Ok(self.bulk_wait(*pending, *reads_only));
            }
            Op::Wgmma(wgmma) => self.issue_wgmma(wgmma)?,
            Op::WgmmaCommit => self.warp.wgmma.commit(),
            Op::WgmmaWait { pending } => return Ok(self.wgmma_wait(*pending)),
            Op::Tcgen05(operation) => return self.tcgen05(operation),
            Op::TensorWait { stores } => return Ok(self.tensor_wait(*stores)),
        }
        Ok(Flow::Next)
    }

    #[inline]
    fn compute(&mut self, Compute { function, inputs, fifth, outputs, shift, .. }: &Compute) {
        let mut result = [0; 32];
        let [a, b, c, d] = inputs.map(|input| self.warp.registers.row(input));
        match fifth.map(|fifth| self.warp.registers.row(fifth)) {
            None => function([a, b, c, d], &mut result),
            Some(fifth) => {
                let joined = std::array::from_fn(|lane| fifth[lane] << 32 | a[lane] & 0xffff_ffff);
                function([&joined, b, c, d], &mut result);
            }
        }
        for (index, &output) in (0..).zip(outputs) {
            self.write(output, |lane| result[lane] >> (index * shift));
        }
    }

    pub fn cta(&mut self) -> &mut Cta {
        &mut self.bus.cluster.ctas[self.warp.id.rank]
    }

    /// What follows is done by this lane for itself, and not by all the lanes as one.
    #[inline]
    pub fn act_as(&self, lane: usize) {
        self.bus.check().act_as(1 << lane);
    }

    /// The warp at an instruction, for a finding.
    pub fn party(&self, pc: usize, deed: &'static str) -> Party {
        let warp = self.warp.id;
        Party { origin: Origin { warp, pc }, cta: self.bus.cluster.ctas[warp.rank].id, deed }
    }

    pub fn queue(&mut self, work: Work) {
        let ticket = self.bus.check().issue(work.unit());
        self.queue_with(ticket, work);
    }

    pub fn queue_with(&mut self, ticket: Ticket, work: Work) {
        let origin = Origin { warp: self.warp.id, pc: self.pc };
        self.bus.cluster.events.push(Event { origin, ticket, work, due: None });
        self.bus.cluster.changes += 1;
    }

    #[inline]
    pub fn read(&self, register: Reg, lane: usize) -> u64 {
        self.warp.registers.row(register)[lane]
    }

    #[inline]
    pub fn read32(&self, register: Reg, lane: usize) -> u32 {
        self.read(register, lane) as u32
    }

    pub fn holds(&self, condition: Condition, lane: usize) -> bool {
        (self.read(condition.predicate, lane) & 1 == 1) != condition.negated
    }

    /// An operand on which all lanes must agree.
    pub fn uniform(&self, register: Reg, ty: Type) -> Result<u64> {
        let value = |lane| ty.extend(self.read(register, lane));
        let first = value(self.first_lane());
        let agree = each_lane(self.lanes).all(|lane| value(lane) == first);
        ensure!(agree, Undefined, "an operand differs between lanes that must agree on it");
        Ok(first)
    }

    pub fn first_lane(&self) -> usize {
        self.lanes.trailing_zeros() as usize
    }

    #[inline]
    pub fn write(&mut self, register: Reg, value: impl Fn(usize) -> u64) {
        self.warp.registers.write(register, self.lanes, value);
    }

    /// Where a lane's address points. It must be a multiple of `align`, a power of two.
    #[inline]
    pub fn place(&self, address: Address, lane: usize, align: usize) -> Result<Place> {
        let at = self.read(address.base, lane).wrapping_add(address.offset);
        let space = if address.space == Space::Generic { Space::of(at) } else { address.space };
        let place = match space {
            Space::Generic | Space::Global => Place::Global(at),
            Space::Shared => Place::Shared(SharedAddress::new(at as u32)),
            Space::Local => Place::Local { lane, offset: at as u32 },
            Space::Param => Place::Param(at as u32),
        };
        ensure!(
            at & (align as u64 - 1) == 0,
            Access,
            "{} is not aligned to {align} bytes",
            self.bus.describe(place)
        );
        Ok(place)
    }

    #[inline]
    pub fn shared_address(
        &self,
        address: Address,
        lane: usize,
        align: usize,
    ) -> Result<SharedAddress> {
        match self.place(address, lane, align)? {
            Place::Shared(address) => Ok(address),
            other => bail!(Access, "expected shared memory, found {}", self.bus.describe(other)),
        }
    }

    /// The CTAs that a lane's multicast mask names, if it has one.
    pub fn multicast(&self, mask: Option<Reg>, lane: usize) -> Option<u16> {
        mask.map(|mask| self.read(mask, lane) as u16)
    }
}
