//! Tiles of addresses with a mask, and with what is known of how they lie.

use tlx_ir::Op;

use crate::operand::operand;
use crate::trace::{Handle, record};
use crate::value::zero;
use crate::{Element, Operand, PtrTile, Tile, Value};

/// A tile of addresses with options, made by [`PtrTile::masked`] or [`PtrTile::contiguous`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Addresses<T> {
    pointers: PtrTile<T>,
    mask: Option<Handle>,
    run: usize,
}

impl<T: Element> From<PtrTile<T>> for Addresses<T> {
    fn from(pointers: PtrTile<T>) -> Self {
        Self { pointers, mask: None, run: 1 }
    }
}

impl<T: Element> PtrTile<T> {
    /// See [`Addresses::masked`].
    #[track_caller]
    pub fn masked(self, mask: impl Operand<bool>) -> Addresses<T> {
        Addresses::from(self).masked(mask)
    }

    /// See [`Addresses::contiguous`].
    pub fn contiguous(self, run: usize) -> Addresses<T> {
        Addresses::from(self).contiguous(run)
    }
}

impl<T: Element> Addresses<T> {
    /// Leaves memory untouched where `mask` does not hold. TLX's `mask=`.
    #[track_caller]
    pub fn masked(self, mask: impl Operand<bool>) -> Self {
        Self { mask: Some(Handle::new(operand::<bool>(mask))), ..self }
    }

    /// Promises that each `run` elements along the last axis lie together in memory, are aligned to
    /// their joint size, and are masked alike. Triton's `max_contiguous` and `multiple_of`.
    ///
    /// Loads and stores then move up to 16 bytes at once, as far as a thread holds neighbours. It does
    /// unless something else, such as a dot, lays out the tile.
    ///
    /// ```
    /// # use tlx::*;
    /// /// `data` is aligned to 16 bytes, and `n` is a multiple of 8.
    /// #[tlx::kernel]
    /// fn double(data: Ptr<f16>, n: I32) {
    ///     let index = program_id(0) * 2048 + arange(2048);
    ///     let at = (data + index).masked(index < n).contiguous(8);
    ///     at.store(at.load() * 2.0);
    /// }
    /// # double().unwrap();
    /// ```
    pub fn contiguous(self, run: usize) -> Self {
        Self { run, ..self }
    }

    /// Reads the element at each address, and gives zeros where they are masked out.
    ///
    /// TLX's `load`; `ld.global.v4` and its like in PTX. [`Addresses::contiguous`] has an example.
    #[track_caller]
    pub fn load(self) -> Tile<T> {
        let other = self.mask.map(|_| zero::<T>().get());
        Value::of(Op::Load { access: self.access(), other })
    }

    /// Writes an element to each address that is not masked out.
    ///
    /// TLX's `store`; `st.global.v4` and its like in PTX. [`Addresses::contiguous`] has an example.
    #[track_caller]
    pub fn store(self, value: impl Operand<T>) {
        record(Op::Store { access: self.access(), value: operand::<T>(value) });
    }

    #[track_caller]
    pub(crate) fn access(self) -> tlx_ir::Access {
        tlx_ir::Access { run: self.run, ..self.pointers.access(self.mask.map(Handle::get)) }
    }
}
