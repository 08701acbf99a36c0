//! The notes behind a tensor's scales: what the quantiser did to its rows before it rounded them.
//!
//! Their length tells their kind, so the host reads that from the scales' shape. Their contents stay on
//! the device, whose module of the same name describes them.

use tlx_runtime::{Arg, Dtype, Result, Tensor};

use crate::checks::{self, refuse};
use crate::problem::Side;
use crate::scales::{BLOCK_ROWS, PACKED_BYTES};

/// The most centres of a head of a sequence.
pub(crate) const CENTRES: usize = 4;

/// The words of a record before its centres, and those of a block's choices.
const HEADER: usize = 16;
const CHOICES: usize = BLOCK_ROWS / 8;

/// The names of the launch arguments that describe notes.
pub(crate) type Names = [&'static str; 8];

/// Those of notes that are called `$name`.
macro_rules! notes {
    ($name:literal) => {
        notes!($name: "words", "batch_stride", "head_stride", "record_stride", "choices", "records", "shifts", "head_dim")
    };
    ($name:literal: $($field:literal),*) => { [$(concat!($name, "_", $field)),*] };
}
pub(crate) use notes;

/// Each has room for all that those before it hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    /// No notes.
    Plain,
    /// The data times its scales is the tensor, and a summary ties each block to its place.
    Sealed,
    /// The same for MXFP8's scales along the sequence.
    AlongSequence,
    Centred,
    /// It may have centres too.
    Rotated,
    /// Queries, with the rotation of their keys and with shifts.
    ForKeys,
}

impl Kind {
    pub fn has_records(self) -> bool {
        matches!(self, Self::Centred | Self::Rotated)
    }

    /// The words behind a record's centres, which make each kind's length its own.
    pub fn spare(self) -> usize {
        (self as usize).saturating_sub(Self::Centred as usize)
    }

    fn record(self, side: Side) -> usize {
        HEADER + CENTRES * side.head_dim + self.spare()
    }

    /// Where a head's choices, records and shifts would start among its words, and where its words end.
    fn parts(self, side: Side, batch: usize) -> [usize; 4] {
        let blocks = side.blocks(batch)[2];
        let count = if side.batch.is_some() { 1 } else { batch.max(1) };
        let records = blocks * (1 + CHOICES);
        let shifts = records + count * self.record(side);
        let end = match self {
            Self::Plain => 0,
            Self::Sealed | Self::AlongSequence => blocks,
            Self::Centred | Self::Rotated => shifts,
            Self::ForKeys => shifts + blocks * CENTRES * BLOCK_ROWS,
        };
        [blocks, records, shifts, end]
    }

    /// The scales' `[batch, heads, blocks and notes]`. MXFP8's notes fill whole tiles, so spare ones
    /// tell their kind.
    pub fn shape(self, side: Side, batch: usize, is_mx: bool) -> [usize; 3] {
        let ([outer, heads, blocks], words) = (side.blocks(batch), self.parts(side, batch)[3]);
        let notes = if is_mx { words.div_ceil(PACKED_BYTES / 4) + self as usize } else { words };
        [outer, heads, blocks + notes]
    }

    /// That of the `scales` of a tensor of `side`. A shape that fits none counts as plain.
    pub fn of(scales: &Tensor, side: Side, batch: usize) -> Self {
        use Kind::*;

        let is_mx = scales.dtype() == Dtype::E8m0;
        let kinds: &[Self] = match (is_mx, side.batch) {
            (true, _) => &[Sealed, AlongSequence, Centred, ForKeys],
            (false, None) => &[Sealed, Centred, Rotated, ForKeys],
            (false, Some(_)) => &[Centred, Rotated, ForKeys],
        };
        let fits = |kind: &Self| scales.shape().starts_with(&kind.shape(side, batch, is_mx));
        kinds.iter().copied().find(fits).unwrap_or(Plain)
    }
}

/// The notes in a tensor of scales, which has passed its checks.
#[derive(Clone, Copy)]
pub(crate) struct Notes<'a> {
    pub kind: Kind,
    pub scales: Tensor<'a>,
    pub side: Side,
    batch: usize,
}

impl<'a> Notes<'a> {
    pub fn of(scales: Tensor<'a>, side: Side, batch: usize) -> Self {
        Self { kind: Kind::of(&scales, side, batch), scales, side, batch }
    }

    /// The same as if there were none.
    pub fn ignored(self) -> Self {
        Self { kind: Kind::Plain, ..self }
    }

    /// Whether a kernel has records to read in them.
    pub fn has_records(self) -> bool {
        self.kind.has_records() && !self.is_idle()
    }

    fn is_idle(self) -> bool {
        self.kind == Kind::Plain || self.side.all_rows() == 0 || self.batch == 0
    }

    pub fn arguments(self, names: Names) -> Result<[(&'static str, Arg<'a>); 8]> {
        let Self { kind, scales, side, batch } = self;
        let (mut words, mut counts) = (None, [0; 7]);
        if !self.is_idle() {
            checks::contiguous(names[0], &scales)?;
            let all = scales.cast::<i32>()?;
            if all.shape()[0] > i32::MAX as usize {
                return Err(refuse("scales", "they have 2^31 words or more; split the batch"));
            }
            let unit = if scales.dtype() == Dtype::E8m0 { PACKED_BYTES / 4 } else { 1 };
            let [blocks, records, shifts, _] = kind.parts(side, batch);
            let head = scales.shape()[2] * unit;
            let outer = if scales.shape()[0] > 1 { side.heads * head } else { 0 };
            let record = if side.batch.is_some() { outer } else { kind.record(side) };
            let [choices, records] = if kind.has_records() { [blocks, records] } else { [0; 2] };
            let shifts = if kind == Kind::ForKeys { shifts } else { 0 };
            words = Some(all.slice(0, blocks * unit..all.shape()[0])?);
            counts = [outer, head, record, choices, records, shifts, side.head_dim];
        }
        let value = |at: usize| if at == 0 { words.into() } else { (counts[at - 1] as i32).into() };
        Ok(std::array::from_fn(|at| (names[at], value(at))))
    }
}
