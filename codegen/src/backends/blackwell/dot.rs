//! `tcgen05.mma`: products into tensor memory, plain or block-scaled, by one CTA or a pair.

use tlx_ir::{Dtype, Error, Kernel, Value, View, ensure};

use super::tensor_memory::{address, layout};
use super::{cta_group, descriptor_mode, in_tensor_memory};
use crate::backends::matrix::{Operand, check_depth, step};
use crate::layout::{TensorForm, TensorLayout};
use crate::lower::Lowering;

const MAX_N: usize = 256;

#[derive(Clone, Copy)]
pub(super) struct Dot {
    pub a: View,
    pub b: View,
    pub acc: View,
    pub scales: Option<[View; 2]>,
}

impl Dot {
    pub fn check(self, kernel: &Kernel) -> Result<(), Error> {
        let Self { a, b, acc, scales } = self;
        let (dtype, n) = (kernel.buffers[b.buffer].dtype, acc.extents[1]);
        check_depth(dtype, a.shape()[1])?;
        let right = Operand::right(kernel, b)?;
        let left = (!in_tensor_memory(kernel, a)).then(|| Operand::left(kernel, a)).transpose()?;
        let transposed = right.transposed() || left.as_ref().is_some_and(Operand::transposed);
        ensure!(
            !transposed || !matches!(dtype, Dtype::F32 | Dtype::E2m1x2),
            "the tensor cores read {dtype} only with the reduced axis contiguous";
            "store `a` as [m, k] and `b` as [n, k], and pass `local_trans(b)`"
        );
        let wide = right.transposed() && dtype.bytes() == 1;
        let multiple = if wide { 16 } else { 8 } * cta_group(kernel);
        ensure!(
            n.is_multiple_of(multiple) && n <= MAX_N,
            "this dot takes a multiple of {multiple} columns up to {MAX_N}, not {n}";
            "round the columns up, or split the dot with `slice`"
        );
        ensure!(
            left.is_some() || layout(kernel, a).form != TensorForm::Folded,
            "with two CTAs of 64 rows each, `a` must be in shared memory"
        );
        ensure!(
            scales.is_none() || acc.extents[0] == TensorLayout::LANES,
            "a scaled dot has 128 rows in each CTA, not {}",
            acc.extents[0]
        );
        Ok(())
    }

    pub fn issue(self, cx: &Lowering<'_, '_>, use_acc: Option<Value>) {
        let (Self { a, b, acc, scales }, e, kernel) = (self, cx.e, cx.kernel);
        let left = (!in_tensor_memory(kernel, a))
            .then(|| Operand::left(kernel, a).expect("it was checked"));
        let right = Operand::right(kernel, b).expect("it was checked");
        let transposed = [left.as_ref().is_some_and(Operand::transposed), right.transposed()];
        let (dtype, depth) = (kernel.buffers[b.buffer].dtype, b.shape()[0]);
        let (ctas, no_collector) = (e.i32(cta_group(kernel)), e.i32(0));
        // Descriptors that LLVM lifts out of a loop would use up the uniform registers.
        let unhoisted = |operand: &Operand| e.pin(&[operand.stage(cx)])[0];
        let (left, b_stage) = (left.map(|left| (unhoisted(&left), left)), unhoisted(&right));
        for k in (0..depth).step_by(step(dtype)) {
            cx.remark(self.describe(kernel, left.as_ref().map(|(_, a)| a), &right, k));
            let (source, a) = match &left {
                Some((stage, left)) => {
                    ("shared", left.descriptor(cx, *stage, [0, k], descriptor_mode))
                }
                None => ("tensor", address(cx, a, [0, k])),
            };
            let b = right.descriptor(cx, b_stage, [0, k], descriptor_mode);
            let keep = use_acc.filter(|_| k == 0).map_or(e.bool(true), |flag| cx.scalar(flag));
            let scale = scales.map_or(0, |[of_a, _]| k * of_a.extents[1] / depth);
            let instruction = e.i32(self.instruction_descriptor(kernel, transposed, scale % 4));
            let common = [address(cx, acc, [0, 0]), a, b, instruction, keep];
            let (variant, rest) = match scales {
                Some(views) => {
                    let [of_a, of_b] = views.map(|view| address(cx, view, [0, scale]));
                    (self.scaled_kind(kernel), vec![of_a, of_b, ctas, no_collector])
                }
                None => ("", vec![e.i32(plain_kind(dtype)), ctas, no_collector]),
            };
            e.run(&format!("nvvm.tcgen05.mma.{source}{variant}"), &[&common[..], &rest].concat());
        }
    }

    /// The three descriptors of the instruction at depth `k`, in words.
    fn describe(self, kernel: &Kernel, a: Option<&Operand>, b: &Operand, k: usize) -> String {
        let [of_a, of_b, sums] = [self.a, self.b, self.acc].map(|it| &kernel.buffers[it.buffer]);
        let a = a.map_or(format!("{} (tensor memory)", of_a.name), |a| a.describe(kernel, [0, k]));
        let (m, n) = (self.acc.extents[0] * cta_group(kernel), self.acc.extents[1]);
        let scaled = self.scale_dtype(kernel).map_or(String::new(), |by| format!(", {by} scales"));
        let types = format!("{} x {}{scaled}", of_a.dtype, of_b.dtype);
        let b = b.describe(kernel, [0, k]);
        format!("dot D = {} (M {m}, N {n}, {types}), A = {a}, B = {b}", sums.name)
    }

    fn scaled_kind(self, kernel: &Kernel) -> &'static str {
        match (kernel.buffers[self.b.buffer].dtype, self.scale_dtype(kernel)) {
            (Dtype::E2m1x2, Some(Dtype::E4m3)) => ".mxf4nvf4.block_scale.block16",
            (Dtype::E2m1x2, _) => ".mxf4.block_scale.block32",
            _ => ".mxf8f6f4.block_scale.block32",
        }
    }

    fn scale_dtype(self, kernel: &Kernel) -> Option<Dtype> {
        self.scales.map(|[of_a, _]| kernel.buffers[of_a.buffer].dtype)
    }

    /// The PTX manual's instruction descriptor. `byte` picks the scales within their columns.
    fn instruction_descriptor(self, kernel: &Kernel, transposed: [bool; 2], byte: usize) -> usize {
        let [a, b] = [self.a, self.b].map(|view| match kernel.buffers[view.buffer].dtype {
            Dtype::F16 | Dtype::E4m3 => 0,
            Dtype::F32 => 2,
            _ => 1,
        });
        let (m, n) = (self.acc.extents[0] * cta_group(kernel), self.acc.extents[1]);
        let [a_transposed, b_transposed] = transposed.map(usize::from);
        let common =
            [(a, 7), (b, 10), (a_transposed, 15), (b_transposed, 16), (n / 8, 17), (m / 16, 24)];
        let own = match self.scale_dtype(kernel) {
            Some(dtype) => vec![(byte, 4), (usize::from(dtype == Dtype::E8m0), 23), (byte, 29)],
            None => vec![(1, 4)], // An f32 accumulator.
        };
        common.into_iter().chain(own).map(|(value, bit)| value << bit).sum()
    }
}

/// LLVM's number for `.kind::f16`, `.kind::tf32` or `.kind::f8f6f4`.
fn plain_kind(dtype: Dtype) -> usize {
    match dtype.bytes() {
        2 => 0,
        4 => 1,
        _ => 2,
    }
}
