//! `mma.sync`, with which each warp multiplies its own rows.

use tlx_ir::{Dtype, Value, View};

use super::shared::matrix_rows;
use super::{Lowering, Registers};
use crate::layout::{Cell, Digit, FRAGMENT};
use crate::llvm::V;

/// The bytes that a lane of `ldmatrix` addresses.
const ROW_BYTES: usize = 16;

impl<'c> Lowering<'_, 'c> {
    /// Each fragment of `b` is loaded once, just before its products, so few are live at a time.
    pub(super) fn warp_dot(&self, a: Value, b: View, acc: Value) -> Registers<'c> {
        let (left, layout) = (self.program.layout(a), self.program.layout(acc));
        let (dtype, warps, mut sums) = (self.dtype(a), self.place.warps, self.tile(acc).to_vec());
        let lanes = matrix_rows(b, Cell::ELEMENT, Digit::copies(warps));
        let mut address_of = self.addresser(b, &lanes);
        let [depths, columns] = [0, 1].map(|axis| (0..b.shape()[axis]).step_by(FRAGMENT));
        for (k, n) in depths.flat_map(|k| columns.clone().map(move |n| (k, n))) {
            // The instruction takes `b` by columns, which is how a transposed view has it stored.
            let right = self.load_matrices(address_of([k, n].into(), ROW_BYTES), !b.transposed);
            for m in (0..layout.shape[0]).step_by(warps * FRAGMENT) {
                let factors = left.fragment([m, k].into(), Cell::ELEMENT).into_iter();
                let factors = Vec::from_iter(factors.map(|at| self.tile(a)[at]));
                let factors = self.e.to_words(&factors, dtype);
                let places = layout.fragment([m, n].into(), Cell::ELEMENT);
                for (right, places) in right.chunks(2).zip(places.chunks(4)) {
                    let before = Vec::from_iter(places.iter().map(|&at| sums[at]));
                    let after = self.mma(dtype, &[&factors, right].concat(), &before);
                    places.iter().zip(after).for_each(|(&at, sum)| sums[at] = sum);
                }
            }
        }
        sums
    }

    /// One instruction of 16 x 8 x 16, on the words of both operands.
    fn mma(&self, dtype: Dtype, words: &[V<'c>], sums: &[V<'c>]) -> Vec<V<'c>> {
        let e = self.e;
        let (suffix, word) = match dtype {
            Dtype::F16 => ("f32.f32", e.repeated(e.ty(dtype), 2)),
            _ => ("bf16", e.ty(Dtype::I32)),
        };
        let operands = words.iter().map(|&it| e.bitcast(it, word)).chain(sums.iter().copied());
        let name = format!("nvvm.mma.m16n8k16.row.col.{suffix}");
        e.elements(e.call(&name, e.structure(&[e.ty(Dtype::F32); 4]), &Vec::from_iter(operands)))
    }
}
