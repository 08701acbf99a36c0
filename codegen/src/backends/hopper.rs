//! sm_90a: `wgmma`, which accumulates in the registers of warpgroups.

use std::collections::HashSet;

use tlx_ir::{
    Constant, DotOperand, Dtype, Error, Inst, Kernel, Op, Space, Type, Value, View, ensure,
};

use super::matrix::{Operand, step, swizzle_bits};
use crate::layout::{Cell, Digit, Distribution, WARP};
use crate::llvm::{Arithmetic, V};
use crate::lower::{Backend, FencedRegisters, Lowering, Registers};
use crate::program::Program;
use crate::target::{Feature, Footprint, Target};

const WARPGROUP: usize = 4;
const ROWS_PER_WARP: usize = 16;
const MAX_N: usize = 256;

pub(super) struct Hopper;

impl Target for Hopper {
    fn check(&self, kernel: &Kernel, warps: usize, op: &Op) -> Result<(), Error> {
        let in_tensor_memory = |view: &View| kernel.buffers[view.buffer].space == Space::Tensor;
        ensure!(
            !matches!(op, Op::Commit(_)) && !op.views().iter().any(in_tensor_memory),
            "sm_90a has no tensor memory";
            "accumulate in a tile and call `async_dot_wait`, or build for sm_100a"
        );
        if let Op::Dot { .. } | Op::DotWait { .. } = op {
            ensure!(
                warps.is_multiple_of(WARPGROUP),
                "on sm_90a a dot takes a multiple of 4 warps, but this task has {warps}";
                "give it `.warps(4)`, or move this to a task that has them"
            );
        }
        if let Op::Dot { a, b, acc, .. } = *op {
            let shape = kernel.types[acc].shape().unwrap_or_default();
            let rows = warps * ROWS_PER_WARP;
            ensure!(
                shape[0].is_multiple_of(rows) && shape[1].is_multiple_of(8) && shape[1] <= MAX_N,
                "a dot of {warps} warps cannot have the shape {shape}";
                "on sm_90a it has a multiple of {rows} rows, and a multiple of 8 columns up to {MAX_N}"
            );
            let dtype = kernel.buffers[b.buffer].dtype;
            let transposed = Operand::right(kernel, b)?.transposed()
                | matches!(a, DotOperand::Shared(a) if Operand::left(kernel, a)?.transposed());
            ensure!(
                dtype.is_half() || !transposed,
                "sm_90a reads {dtype} only with the reduced axis contiguous";
                "store `a` as [m, k] and `b` as [n, k], and pass `local_trans(b)`"
            );
            ensure!(
                dtype != Dtype::F32 || matches!(a, DotOperand::Shared(_)),
                "an f32 dot takes `a` from shared memory"; "store it with `local_store` first"
            );
        }
        Ok(())
    }

    fn distribution(&self, kernel: &Kernel, warps: usize, op: &Op) -> Option<Distribution> {
        let matrix = match *op {
            Op::Accumulator(tile) => {
                kernel.types[tile].shape().is_some_and(|shape| shape.len() == 2)
            }
            _ => matches!(op, Op::Dot { .. } | Op::DotWait { .. }),
        };
        matrix.then(|| Distribution::fragments(warps))
    }

    fn preference(&self, kernel: &Kernel, warps: usize, op: &Op) -> Option<(Value, Distribution)> {
        let Op::Dot { a: DotOperand::Registers(a), .. } = *op else { return None };
        let of_bytes = kernel.types[a].dtype().bytes() == 1;
        of_bytes.then(|| (a, Distribution::fragments_of(warps, Cell::BYTES_OF_A_ROW)))
    }

    fn footprint(&self, program: &Program, inst: &Inst) -> Option<Footprint> {
        let Op::Dot { a, acc, .. } = inst.op else { return None };
        let (sums, margin) =
            (program.layout(acc), if let DotOperand::Registers(_) = a { 30 } else { 26 });
        Some(Footprint {
            in_task: sums.register.size() + margin,
            at_launch: sums.shape[1] / 2 + margin,
        })
    }

    fn has(&self, _: Feature) -> bool {
        false
    }
}

impl Backend for Hopper {
    fn lower<'c>(&self, cx: &mut Lowering<'_, 'c>, inst: &Inst) -> Option<Vec<Registers<'c>>> {
        match inst.op {
            Op::Dot { a, b, acc, use_acc } => {
                let operands = fence(cx, inst);
                cx.held.insert(inst.results[0], operands.fragments.clone());
                Some(vec![dot(cx, operands, a, b, acc, use_acc)])
            }
            Op::DotWait { pending, ref values } => Some(wait(cx, pending, values)),
            _ => None,
        }
    }

    /// ptxas would add this wait itself, with a remark that reads as if the loop had it.
    fn before_trap(&self, cx: &Lowering<'_, '_>) {
        if cx.task().body.walk().iter().any(|inst| matches!(inst.op, Op::Dot { .. })) {
            cx.e.run("nvvm.wgmma.wait_group.sync.aligned", &[cx.e.int(Dtype::I64, 0)]);
        }
    }
}

/// The left operand of one `wgmma`.
enum Left<'a, 'c> {
    Fragment(&'a [V<'c>]),
    Descriptor { descriptor: V<'c>, transposed: bool },
}

/// The registers of a dot, once a fence stands before it. One fence serves a run of dots.
fn fence<'c>(cx: &mut Lowering<'_, 'c>, dot: &Inst) -> FencedRegisters<'c> {
    if let Some(registers) = cx.fenced.remove(&dot.results[0]) {
        return registers;
    }
    let own = pin_registers(cx, dot, false);
    let mut zeros = HashSet::new();
    for inst in cx.upcoming {
        let is_tile = |value: &Value| cx.kernel.types[*value].shape().is_some();
        let is_zero = |value: &Value| zeros.contains(value) || cx.is_zero(*value);
        let is_ready = |value: &Value| zeros.contains(value) || cx.is_lowered(*value);
        match &inst.op {
            Op::Constant(Dtype::F32, Constant::Float(value)) if value.to_bits() == 0 => {
                zeros.insert(inst.results[0]);
            }
            Op::Broadcast(from, _) if is_zero(from) => _ = zeros.insert(inst.results[0]),
            Op::Dot { a: DotOperand::Registers(a), .. } if !cx.is_lowered(*a) => break,
            Op::Dot { acc, .. } if is_ready(acc) => {
                let registers = pin_registers(cx, inst, zeros.contains(acc));
                cx.fenced.insert(inst.results[0], registers);
            }
            op if op.is_pure() && !op.operands().into_iter().chain(&inst.results).any(is_tile) => {}
            _ => break,
        }
    }
    cx.e.run("nvvm.wgmma.fence.sync.aligned", &[]);
    own
}

fn pin_registers<'c>(cx: &Lowering<'_, 'c>, dot: &Inst, is_fresh: bool) -> FencedRegisters<'c> {
    let Op::Dot { a, b, acc, .. } = dot.op else { unreachable!("only dots are fenced") };
    let in_flight = matches!(cx.kernel.types[acc], Type::InFlight(_));
    let sums = (!is_fresh && !cx.is_zero(acc))
        .then(|| if in_flight { cx.tile(acc).to_vec() } else { cx.e.pin(cx.tile(acc)) });
    let DotOperand::Registers(tile) = a else {
        return FencedRegisters { sums, fragments: vec![] };
    };
    let words = corners(cx, b, acc).into_iter().flat_map(|corner| fragment(cx, tile, corner));
    let fragments = Vec::from_iter(words);
    // A pin would copy an operand that outlives the dot, and newer ptxas keep the copy and spill.
    cx.e.touch(&fragments);
    FencedRegisters { sums, fragments }
}

/// The first row and the place along the reduced axis of each of a dot's instructions.
fn corners(cx: &Lowering, b: View, acc: Value) -> Vec<[usize; 2]> {
    let slabs = (0..cx.program.layout(acc).shape[0]).step_by(cx.place.warps * ROWS_PER_WARP);
    let places = (0..b.shape()[0]).step_by(step(cx.kernel.buffers[b.buffer].dtype));
    Vec::from_iter(places.flat_map(|k| slabs.clone().map(move |m| [m, k])))
}

/// Returns the sums.
fn dot<'c>(
    cx: &Lowering<'_, 'c>,
    FencedRegisters { sums, fragments }: FencedRegisters<'c>,
    a: DotOperand,
    b: View,
    acc: Value,
    use_acc: Option<Value>,
) -> Registers<'c> {
    let (e, layout, steps) = (cx.e, cx.program.layout(acc), corners(cx, b, acc));
    let (dtype, n) = (cx.kernel.buffers[b.buffer].dtype, b.shape()[1]);
    let fresh = sums.is_none();
    let mut sums = sums.unwrap_or_else(|| cx.tile(acc).to_vec());
    // Descriptors that LLVM lifts out of a loop would use up the uniform registers.
    let unhoisted = |stage| e.pin(&[stage])[0];
    let shared_a = match a {
        DotOperand::Registers(_) => None,
        DotOperand::Shared(view) => {
            let a = Operand::left(cx.kernel, view).expect("it was checked");
            let group = e.with(Arithmetic::UDiv, cx.place.warp, WARPGROUP);
            let skipped = e.with(Arithmetic::Mul, group, a.distance(WARPGROUP * ROWS_PER_WARP));
            Some((unhoisted(e.add(a.stage(cx), skipped)), a))
        }
    };
    let dtypes = match a {
        DotOperand::Registers(tile) => [cx.dtype(tile), dtype],
        DotOperand::Shared(view) => [cx.kernel.buffers[view.buffer].dtype, dtype],
    };
    let b = Operand::right(cx.kernel, b).expect("it was checked");
    let b_stage = unhoisted(b.stage(cx));

    for (step, &[m, k]) in steps.iter().enumerate() {
        let left = match &shared_a {
            Some((stage, a)) => Left::Descriptor {
                descriptor: a.descriptor(cx, *stage, [m, k], swizzle_bits),
                transposed: a.transposed(),
            },
            None => Left::Fragment(&fragments[4 * step..][..4]),
        };
        let order = [Digit::new(2, 1, 1), Digit::new(2, 0, 8), Digit::new(n / 8, 1, 8)];
        let registers = layout.select([m, 0].into(), order);
        let before = Vec::from_iter(registers.iter().map(|&at| sums[at]));
        let keep = use_acc.filter(|_| k == 0).map_or(e.bool(true), |flag| cx.scalar(flag));
        let addend = (k > 0 || !fresh).then_some((&before[..], keep));
        let right = (b.descriptor(cx, b_stage, [0, k], swizzle_bits), b.transposed());
        let of_a = shared_a.as_ref().map(|(_, a)| a.describe(cx.kernel, [m, k]));
        let (of_a, of_b) = (of_a.as_deref().unwrap_or("registers"), b.describe(cx.kernel, [0, k]));
        cx.remark(format!("dot A = {of_a}, B = {of_b}"));
        let after = wgmma(cx, dtypes, n, left, right, addend);
        registers.into_iter().zip(after).for_each(|(at, sum)| sums[at] = sum);
    }
    e.run("nvvm.wgmma.commit_group.sync.aligned", &[]);
    sums
}

/// The four words of `tile` that the instruction at `corner` takes from each thread.
fn fragment<'c>(cx: &Lowering<'_, 'c>, tile: Value, [m, k]: [usize; 2]) -> Vec<V<'c>> {
    let (e, dtype, layout) = (cx.e, cx.dtype(tile), cx.program.layout(tile));
    let words = |registers: Vec<usize>| {
        e.to_words(&Vec::from_iter(registers.into_iter().map(|at| cx.tile(tile)[at])), dtype)
    };
    let cell = if dtype.is_half() { Cell::ELEMENT } else { Cell::BYTES_OF_A_ROW };
    if layout == Distribution::fragments_of(cx.place.warps, cell).of(layout.shape) {
        return words(layout.fragment([m, k].into(), cell));
    }
    // Of each 16 bytes of a row, lane t of a quad holds the pairs t and t + 4, and needs 2t and
    // 2t + 1: the lower or the upper halves of two neighbours' words.
    let order =
        [Digit::new(2, 1, 1), Digit::new(2, 1, 8), Digit::new(2, 0, 8), Digit::new(2, 1, 16)];
    let lane = e.with(Arithmetic::URem, cx.place.thread, 4);
    let halves = e.select(e.below(lane, 2), e.i32(0x5410), e.i32(0x7632));
    let regroup = |word| {
        let [first, second] = [0, 1].map(|next| {
            let source = e.with(Arithmetic::Add, e.with(Arithmetic::Mul, lane, 2), next);
            let within_quads = e.i32((WARP - 4) << 8 | (WARP - 1));
            let arguments =
                [e.int(Dtype::I32, -1), word, e.with(Arithmetic::URem, source, 4), within_quads];
            e.call("nvvm.shfl.sync.idx.i32", e.ty(Dtype::I32), &arguments)
        });
        e.call("nvvm.prmt", e.ty(Dtype::I32), &[first, second, halves])
    };
    words(layout.select([m, k].into(), order)).into_iter().map(regroup).collect()
}

/// One instruction, for which LLVM has no intrinsic. `addend` holds the old sums and whether they count.
fn wgmma<'c>(
    cx: &Lowering<'_, 'c>,
    dtypes: [Dtype; 2],
    n: usize,
    left: Left<'_, 'c>,
    (right, right_transposed): (V<'c>, bool),
    addend: Option<(&[V<'c>], V<'c>)>,
) -> Registers<'c> {
    let (e, count) = (cx.e, n / 2);
    let (old, keep) = addend.unwrap_or((&[], e.bool(false)));
    let mut constraints = vec!["=f".to_owned(); count];
    constraints.extend((0..old.len()).map(|tied| tied.to_string()));
    let mut inputs = old.to_vec();
    let mut input = |value: V<'c>, constraint: &str| {
        inputs.push(value);
        constraints.push(constraint.to_owned());
        format!("${}", constraints.len() - 1)
    };
    let (a, a_flag) = match left {
        Left::Fragment(words) => {
            let words = Vec::from_iter(words.iter().map(|&word| input(word, "r")));
            (format!("{{{}}}", words.join(", ")), "")
        }
        Left::Descriptor { descriptor, transposed } => {
            (input(descriptor, "l"), if transposed { ", 1" } else { ", 0" })
        }
    };
    let (b, keep, b_flag) = (input(right, "l"), input(keep, "b"), u8::from(right_transposed));
    let sums = Vec::from_iter((0..count).map(|index| format!("${index}"))).join(", ");
    let flags = if dtypes[1].is_half() { format!("{a_flag}, {b_flag}") } else { String::new() };
    let [of_a, of_b] =
        dtypes.map(|dtype| if dtype == Dtype::F32 { "tf32".into() } else { dtype.to_string() });
    let text = format!(
        "wgmma.mma_async.sync.aligned.m64n{n}k{}.f32.{of_a}.{of_b} {{{sums}}}, {a}, {b}, {keep}, 1, 1{flags};",
        step(dtypes[1])
    );
    e.asm(&text, &constraints.join(","), &vec![e.ty(Dtype::F32); count], &inputs)
}

fn wait<'c>(cx: &Lowering<'_, 'c>, pending: usize, values: &[Value]) -> Vec<Registers<'c>> {
    let e = cx.e;
    // ptxas lifts a wait above the arithmetic before it, which then overlaps nothing. It moves
    // nothing across a profiler event, which does no other harm.
    e.asm("pmevent 0;", "", &[], &[]);
    e.run(
        "nvvm.wgmma.wait_group.sync.aligned",
        &[e.int(Dtype::I64, pending.min(i32::MAX as usize) as i64)],
    );
    for held in values.iter().filter_map(|value| cx.held.get(value)).filter(|held| !held.is_empty())
    {
        e.touch(held);
    }
    values.iter().map(|&value| e.pin(cx.tile(value))).collect()
}
