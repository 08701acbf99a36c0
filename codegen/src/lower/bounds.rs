//! Tells the simulator within what each device index must stay, by comments that name its register.
//!
//! A comment keeps its register alive, which sways LLVM, so an index that is proven to fit gets none.

use tlx_ir::{CopyOp, DescriptorSlot, Op, Part, Value, View};

use super::Lowering;
use crate::comments::word;
use crate::llvm::{Arithmetic, V};

impl<'c> Lowering<'_, 'c> {
    /// The verifier checks the same limits, where the indices are constants.
    pub(super) fn state_bounds(&self, op: &Op) {
        let name = |view: View| &self.kernel.buffers[view.buffer].name;
        for view in op.views() {
            let stages = self.kernel.buffers[view.buffer].stages;
            self.bound(name(view), "stage", stages, view.stage);
            if let Some(Part { index, count, .. }) = view.part {
                self.bound(name(view), "part", count, index);
            }
        }
        if let Some(barrier) = op.barrier() {
            let array = &self.kernel.barriers[barrier.array];
            self.bound(&array.name, "barrier", array.count, barrier.index);
        }
        match *op {
            Op::LocalGather { view, indices, axis }
            | Op::LocalScatter { view, indices, axis, .. } => {
                self.bound(name(view), "element", view.shape()[axis], indices);
            }
            Op::Copy(
                CopyOp::BulkLoad { to: view, bytes, .. }
                | CopyOp::BulkStore { from: view, bytes, .. },
            ) => {
                let room = view.extents.elements() * self.kernel.buffers[view.buffer].dtype.bytes();
                if !self.ceilings.is_below(bytes, room + 1) {
                    let (e, bytes) = (self.e, self.scalar(bytes));
                    let last =
                        e.select(e.below(bytes, 1), bytes, e.with(Arithmetic::Sub, bytes, 1));
                    self.comment_on(name(view), "byte", room, last);
                }
            }
            Op::Copy(
                CopyOp::MakeDescriptor { slot: DescriptorSlot { index, count, .. }, .. }
                | CopyOp::ReinterpretDescriptor(DescriptorSlot { index, count, .. }, _),
            ) => self.bound("descriptors", "slot", count, index),
            _ => {}
        }
    }

    fn bound(&self, name: &str, unit: &str, count: usize, indices: Value) {
        if !self.ceilings.is_below(indices, count) {
            self.tile(indices).iter().for_each(|&index| self.comment_on(name, unit, count, index));
        }
    }

    fn comment_on(&self, name: &str, unit: &str, count: usize, index: V<'c>) {
        let name = word(name).replace('$', "$$");
        let comment = format!("// tlx.bounds name={name} unit={unit} count={count} index=$0");
        self.e.asm(&comment, "r", &[], &[index]);
    }
}
