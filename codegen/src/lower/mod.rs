//! Lowers tile IR to the LLVM IR of one thread. A value becomes that thread's registers.

mod accumulate;
mod arithmetic;
mod backend;
mod barriers;
mod bounds;
mod ceilings;
mod cluster;
mod control;
mod copies;
mod debts;
mod descriptors;
mod division;
mod entry;
mod global;
mod inline;
mod lines;
mod log;
mod marks;
mod narrow;
mod reduce;
mod shared;
mod tiles;
mod timeline;
mod tma;
mod warp_dot;

use std::cell::RefCell;
use std::collections::HashMap;

pub(crate) use backend::{Backend, FencedRegisters};
pub(crate) use entry::{Emitted, Mode, lower_kernel};
pub(crate) use inline::{INLINE_END, INLINE_START};
pub(crate) use log::log_entries;
pub(crate) use marks::{Conflict, Marks};
use tlx_abi::WaitSite;
use tlx_ir::{
    Block, Constant, Dtype, Inst, Kernel, Op, Part, Reduction, SiteId, Task, Value, View,
};

use self::debts::{Debts, Ledger, uses_tensor_memory};
use crate::layout::SharedLayout;
use crate::layout::WARP;
use crate::llvm::{Arithmetic, Emitter, V};
use crate::plan::Plan;
use crate::program::Program;

/// One value in one thread: a scalar, or the registers of a tile in their layout's order.
pub(crate) type Registers<'c> = Vec<V<'c>>;

pub(crate) struct Lowering<'a, 'c> {
    pub e: &'a Emitter<'c>,
    pub program: &'a Program,
    pub kernel: &'a Kernel,
    pub plan: &'a Plan,
    target: &'a dyn Backend,
    values: HashMap<Value, Registers<'c>>,
    /// For a dot in flight, the other registers that the tensor cores are reading.
    pub held: HashMap<Value, Registers<'c>>,
    /// The dots that an earlier one's fence has served.
    pub fenced: HashMap<Value, FencedRegisters<'c>>,
    /// For a tile whose load has reduced runs of each thread's row, the result of each run.
    pub row_parts: HashMap<Value, (Reduction, Registers<'c>)>,
    /// What follows the current instruction in its block.
    pub upcoming: &'a [Inst],
    /// The registers of each `arange`, as the thread's first element and a constant.
    counted: HashMap<V<'c>, (V<'c>, usize)>,
    /// The start of dynamic shared memory.
    pub shared: V<'c>,
    /// The address of the CTA's tensor memory, in a task that uses it.
    pub tensor_memory: Option<V<'c>>,
    pub place: Place<'c>,
    site: SiteId,
    /// Whether the innermost control flow is a branch.
    in_branch: bool,
    marks: RefCell<Marks>,
    ledger: Ledger,
    ceilings: ceilings::Ceilings<'a>,
    /// Before the current operation.
    pub debts: Debts,
    held_sums: Option<accumulate::HeldSums<'c>>,
    log: Option<log::Log<'c>>,
    /// In a debug build, where timeouts are reported, and the waits so far.
    watchdog: Option<V<'c>>,
    wait_sites: Vec<WaitSite>,
    /// In an instrumented build.
    recorder: Option<timeline::Recorder<'c>>,
}

/// Where the running thread stands in its replica of a task, or in the CTA before the tasks.
#[derive(Clone, Copy)]
pub(crate) struct Place<'c> {
    task: Option<usize>,
    pub warps: usize,
    pub thread: V<'c>,
    pub warp: V<'c>,
    replica: V<'c>,
    /// Whether the task touches tensor memory, and so must fence around its barriers.
    pub uses_tensor_memory: bool,
}

impl<'a, 'c> Lowering<'a, 'c> {
    pub fn tile(&self, value: Value) -> &[V<'c>] {
        &self.values[&value]
    }

    pub fn scalar(&self, value: Value) -> V<'c> {
        self.values[&value][0]
    }

    pub fn is_lowered(&self, value: Value) -> bool {
        self.values.contains_key(&value)
    }

    /// Whether `value` is known by now to hold only the `f32` 0.
    pub fn is_zero(&self, value: Value) -> bool {
        let zero = self.e.float(Dtype::F32, 0.0);
        self.values.get(&value).is_some_and(|all| all.iter().all(|&register| register == zero))
    }

    pub fn dtype(&self, value: Value) -> Dtype {
        self.kernel.types[value].dtype()
    }

    /// Where a view's origin counts from: the offset of its stage and part in their memory, in `unit`s of bytes or columns.
    pub fn stage_offset(&self, view: View, unit: usize) -> V<'c> {
        let extent = self.plan.memory.buffers[&view.buffer];
        let (e, stage) = (self.e, self.scalar(view.stage));
        let [slot, within] =
            [Arithmetic::UDiv, Arithmetic::URem].map(|op| e.with(op, stage, extent.group));
        let slot = e.with(Arithmetic::Mul, slot, extent.stride / unit);
        let stage = e.add(slot, e.with(Arithmetic::Mul, within, extent.step / unit));
        let start = e.with(Arithmetic::Add, stage, extent.offset / unit);
        view.part.map_or(start, |Part { index, axis, step, .. }| {
            let layout = SharedLayout::of(&self.kernel.buffers[view.buffer]);
            let bytes = layout.unswizzled(view.origin.origin().with(axis, step));
            e.add(start, e.with(Arithmetic::Mul, self.scalar(index), bytes / unit))
        })
    }

    /// True in one lane of each warp, and always in the same one.
    pub fn elected_lane(&self) -> V<'c> {
        let result = self.e.structure(&[self.e.ty(Dtype::I32), self.e.ty(Dtype::Bool)]);
        self.e.elements(self.e.call("nvvm.elect.sync", result, &[self.all_lanes()]))[1]
    }

    /// Runs `body` in the one thread that issues asynchronous work for the task.
    pub fn as_leader(&self, body: impl FnOnce()) {
        let first_warp = self.e.below(self.place.warp, 1);
        self.e.when(first_warp, || self.e.when(self.elected_lane(), body));
    }

    /// The same `i32`, which ptxas now knows to be one across the warp, and keeps in a uniform
    /// register.
    pub fn uniform(&self, value: V<'c>) -> V<'c> {
        let arguments = [self.all_lanes(), value, self.e.i32(0), self.e.i32(WARP - 1)];
        self.e.call("nvvm.shfl.sync.idx.i32", self.e.ty(Dtype::I32), &arguments)
    }

    fn all_lanes(&self) -> V<'c> {
        self.e.int(Dtype::I32, -1)
    }

    fn threads(&self) -> usize {
        self.place.warps * WARP
    }

    pub fn task(&self) -> &'a Task {
        &self.kernel.tasks()[self.place.task.expect("the verifier keeps this inside tasks")]
    }

    fn special(&self, register: &str) -> V<'c> {
        self.e.call(&format!("nvvm.read.ptx.sreg.{register}"), self.e.ty(Dtype::I32), &[])
    }

    fn at(&mut self, site: SiteId) {
        self.site = site;
        self.remark(String::new());
    }

    fn block(&mut self, block: &'a Block) {
        for (index, inst) in block.insts.iter().enumerate() {
            self.upcoming = &block.insts[index + 1..];
            self.insts([inst]);
        }
    }

    fn insts(&mut self, insts: impl IntoIterator<Item = &'a Inst>) {
        for inst in insts {
            self.at(inst.site);
            self.name_storage(&inst.op);
            self.state_bounds(&inst.op);
            self.debts = self.ledger.before(inst);
            if self.debts.waits && uses_tensor_memory(self.kernel, &inst.op) {
                self.target.after_wait(self);
            }
            let results = self.recording(self.awaited_by(&inst.op), |cx| {
                cx.target.lower(cx, inst).unwrap_or_else(|| cx.inst(inst))
            });
            self.values.extend(inst.results.iter().copied().zip(results));
        }
    }

    fn inst(&mut self, inst: &'a Inst) -> Vec<Registers<'c>> {
        let e = self.e;
        let registers = match inst.op {
            Op::Constant(dtype, Constant::Int(value)) => vec![e.int(dtype, value)],
            Op::Constant(dtype, Constant::Float(value)) => vec![e.float(dtype, value)],
            Op::ProgramId(axis) => vec![self.special(["ctaid.x", "ctaid.y", "ctaid.z"][axis])],
            Op::NumPrograms(axis) => vec![self.special(["nctaid.x", "nctaid.y", "nctaid.z"][axis])],
            Op::ReplicaId => vec![self.place.replica],
            Op::ClusterRank => vec![self.special("cluster.ctarank")],
            Op::Arange(_) => self.arange(inst.results[0]),
            Op::Offset(pointer, offset) => vec![self.element(pointer, offset, 0)],
            Op::Address(pointer) => vec![e.to_address(self.scalar(pointer))],
            Op::Load { access, other } => self.load_global(access, other),
            Op::AnyInWarp(tile) => vec![self.any_in_warp(tile)],
            Op::Clock => vec![e.call("nvvm.read.ptx.sreg.clock64", e.ty(Dtype::I64), &[])],
            Op::Spread { lines, values, .. } => self.spread(lines, values, inst.results[0]),
            Op::Ballot(tile) => self.ballot(tile),
            Op::WarpRedux(kind, tile) => self.warp_redux(kind, tile),
            // Loops and stages that depend on it then stay in uniform registers too.
            Op::Item(tile) if matches!(self.dtype(tile), Dtype::I32 | Dtype::U32) => {
                vec![self.uniform(self.scalar(tile))]
            }
            Op::Item(tile) => self.tile(tile).to_vec(),
            Op::StochasticRound { value, random, to } => {
                self.round_stochastically(self.tile(value), self.tile(random), to)
            }
            Op::Atomic { update, access, value, expected, order, scope } => {
                let earlier = self.atomic((update, order, scope), access, value, expected);
                self.after_atomic(order);
                earlier
            }
            Op::LocalGather { view, indices, axis } => self.gather(view, indices, axis),
            Op::Deinterleave(tile) => return self.deinterleave(tile, inst.results[0]),
            Op::InlinePtx(ref ptx, ref inputs) => return self.inline_ptx(ptx, inputs),
            Op::Map { ref tiles, ref body } => return self.map(tiles, body),
            Op::Fold { ref tiles, axis, ref combine, .. } => {
                return self.fold(tiles, axis, combine, inst.results[0]);
            }
            Op::LocalLoad(view, _) => self.load_shared(view, inst.results[0]),
            Op::WarpDot { a, b, acc } => self.warp_dot(a, b, acc),
            Op::Copy(ref copy) => return self.copy(copy, &inst.results),
            Op::If { condition, ref then, ref otherwise } => {
                return self.branch(condition, then, otherwise);
            }
            Op::Loop { ref init, ref head, ref body } => return self.repeat(init, head, body),
            ref op if op.is_elementwise() => self.elementwise(op),
            ref op if op.is_pure() => self.rearrange(op, inst.results[0]),
            _ => {
                self.effect(inst);
                return vec![];
            }
        };
        vec![registers]
    }

    fn effect(&mut self, inst: &Inst) {
        let op = &inst.op;
        match *op {
            Op::Store { access, value } => self.store_global(access, value),
            Op::Accumulate { pointer, offsets, tile, lines } => {
                self.accumulate(pointer, offsets, tile, lines)
            }
            Op::Prefetch(access, level) => self.prefetch(access, level),
            Op::Assert(condition, _) => self.assert(inst, condition),
            Op::Print(value, _) => self.print(inst, value),
            Op::LocalScatter { view, tile, indices, axis } => {
                self.scatter(view, tile, indices, axis)
            }
            Op::LocalStore(view, tile) => self.store_shared(view, tile),
            Op::DescriptorLoad { .. } | Op::DescriptorStore { .. } => self.copy_tensor(op),
            Op::DescriptorStoreWait(_) if !self.debts.stores => {}
            Op::DescriptorStoreWait(pending) => self.wait_for_stores(pending),
            Op::BarrierWait(barrier, phase) => self.wait(barrier, phase),
            Op::BarrierArrive(barrier, count) => self.arrive(barrier, count),
            Op::BarrierExpectBytes(barrier, bytes) => self.expect_bytes(barrier, bytes),
            Op::NamedBarrierWait(barrier) => self.named_barrier(barrier, true),
            Op::NamedBarrierArrive(barrier) => self.named_barrier(barrier, false),
            Op::TaskBarrier => self.task_barrier(),
            Op::ClusterBarrier => self.cluster_barrier(),
            Op::Fence(fence) => self.fence_with_copies(fence),
            Op::GridDependencyWait => self.e.run("nvvm.griddepcontrol.wait", &[]),
            Op::LaunchDependents => self.e.run("nvvm.griddepcontrol.launch.dependents", &[]),
            Op::Tasks(_) => self.dispatch(),
            _ => unreachable!("the target refuses `{}` or lowers it", op.mnemonic()),
        }
    }
}
