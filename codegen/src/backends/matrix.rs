//! Tensor-core operands in shared memory, whose descriptors both targets build alike.

use tlx_ir::{Dtype, Error, Kernel, View, ensure};

use crate::layout::SharedLayout;
use crate::llvm::{Arithmetic, V};
use crate::lower::Lowering;

/// How many stored elements one instruction reduces: 32 bytes of them.
pub(super) fn step(dtype: Dtype) -> usize {
    32 / dtype.bytes()
}

pub(super) fn check_depth(dtype: Dtype, k: usize) -> Result<(), Error> {
    let step = step(dtype);
    ensure!(
        k.is_multiple_of(step),
        "the tensor cores take {dtype} in multiples of {step} along k, not {k}";
        "round k up; TMA fills what lies beyond the tensor with zeros"
    );
    Ok(())
}

/// Descriptors count in units of this many bytes.
const UNIT: usize = 16;

/// An operand seen as `[m or n, k]`, so the right operand of a dot is transposed to make one.
pub(super) struct Operand {
    view: View,
    layout: SharedLayout,
    swizzle: usize,
    /// The bytes from one panel to the next.
    panel_bytes: usize,
}

impl Operand {
    pub fn left(kernel: &Kernel, view: View) -> Result<Self, Error> {
        let buffer = &kernel.buffers[view.buffer];
        let (name, layout) = (&buffer.name, SharedLayout::of(buffer));
        let Some(swizzle) = layout.swizzle else {
            let shape = buffer.shape;
            return Err(Error::new(format!(
                "the tensor cores cannot read `{name}`, of shape {shape}"
            ))
            .help("give the buffer a multiple of 8 rows and rows of a multiple of 32 bytes"));
        };
        check_depth(buffer.dtype, view.shape()[1])?;
        let columns = if view.transposed { layout.panel_columns } else { step(buffer.dtype) };
        ensure!(
            view.origin[0].is_multiple_of(SharedLayout::PERIOD) && view.origin[1].is_multiple_of(columns),
            "the tensor cores cannot read `{name}` from {} on", view.origin;
            "slice at multiples of 8 rows and of {columns} columns"
        );
        Ok(Self { view, layout, swizzle, panel_bytes: buffer.shape[0] * swizzle })
    }

    pub fn right(kernel: &Kernel, view: View) -> Result<Self, Error> {
        Self::left(kernel, view.transpose()?)
    }

    /// Whether `m` or `n` is the contiguous axis, which the instructions call transposed.
    pub fn transposed(&self) -> bool {
        self.view.transposed
    }

    /// The descriptor units between rows `0` and `rows`.
    pub fn distance(&self, rows: usize) -> usize {
        self.layout.unswizzled(self.view.orient([rows, 0].into())) / UNIT
    }

    /// The address of the operand's stage, as descriptors hold it.
    pub fn stage<'c>(&self, cx: &Lowering<'_, 'c>) -> V<'c> {
        stage_address(cx, self.view)
    }

    /// The descriptor of the part at `corner`. `mode` gives the target's bits 32 to 63 for a swizzle.
    pub fn descriptor<'c>(
        &self,
        cx: &Lowering<'_, 'c>,
        stage: V<'c>,
        corner: [usize; 2],
        mode: fn(usize) -> usize,
    ) -> V<'c> {
        descriptor(cx, stage, self.fields(corner), mode(self.swizzle))
    }

    /// The same descriptor in words, for the PTX's comments.
    pub fn describe(&self, kernel: &Kernel, corner: [usize; 2]) -> String {
        let ([start, leading, stride], swizzle) = (self.fields(corner), self.swizzle);
        let name = &kernel.buffers[self.view.buffer].name;
        let major = if self.transposed() { "MN" } else { "K" };
        format!("{name}+{start} ({major}-major, swizzle {swizzle}, LBO {leading}, SBO {stride})")
    }

    /// A descriptor's start within the stage, and its leading and stride offsets, in bytes.
    fn fields(&self, corner: [usize; 2]) -> [usize; 3] {
        let start = self.layout.unswizzled(self.view.origin.plus(self.view.orient(corner.into())));
        let leading = if self.transposed() { self.panel_bytes } else { UNIT };
        [start, leading, SharedLayout::PERIOD * self.swizzle]
    }

    /// The descriptor of rows of 16 bytes that lie back to back, `start` bytes into a stage.
    pub fn unswizzled_rows<'c>(
        cx: &Lowering<'_, 'c>,
        view: View,
        start: usize,
        mode: usize,
    ) -> V<'c> {
        descriptor(cx, stage_address(cx, view), [start, UNIT, SharedLayout::PERIOD * UNIT], mode)
    }
}

fn stage_address<'c>(cx: &Lowering<'_, 'c>, view: View) -> V<'c> {
    let e = cx.e;
    let base = e.convert(Arithmetic::PtrToInt, cx.shared, e.ty(Dtype::I32));
    // The upper bits of a shared address name the CTA within its cluster.
    let base = e.with(Arithmetic::UDiv, e.with(Arithmetic::And, base, 0x3ffff), UNIT);
    e.add(base, cx.stage_offset(view, UNIT))
}

fn descriptor<'c>(cx: &Lowering<'_, 'c>, stage: V<'c>, bytes: [usize; 3], mode: usize) -> V<'c> {
    let (e, [start, leading, stride]) = (cx.e, bytes.map(|bytes| bytes / UNIT));
    let low = e.with(Arithmetic::Add, stage, start + (leading << 16));
    e.bitcast(e.vector(&[low, e.i32(mode | stride)]), e.ty(Dtype::U64))
}

/// The code of a swizzle width, or of 0 for none, which both targets keep in a descriptor's top two bits.
pub(super) fn swizzle_bits(width: usize) -> usize {
    width.checked_ilog2().map_or(0, |bits| (8 - bits as usize) << 30)
}
