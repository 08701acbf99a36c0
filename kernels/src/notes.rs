//! The notes behind a tensor's scales: what the quantiser did to its rows before it rounded them.
//!
//! Each head has a record for each of its sequences. The length of a record tells its kind, so the
//! host reads that from the scales' shape. Its contents stay on the device.

use tlx_runtime::{Arg, Dtype, Result, Tensor};

use crate::checks::{self, refuse};
use crate::problem::Side;
use crate::scales::PACKED_BYTES;

/// The words before a centre: a mark, and the centre's largest magnitude.
const HEADER: usize = 2;

/// The names of the launch arguments that describe notes, each behind a prefix.
pub(crate) type Names = [&'static str; 8];

macro_rules! names {
    ($prefix:literal) => {
        names!($prefix: "records", "sequence_stride", "head_stride", "mark", "centre", "signs", "head_dim", "bounds")
    };
    ($prefix:literal: $($name:literal),*) => { [$(concat!($prefix, $name)),*] };
}
pub(crate) const OWN: Names = names!("");
pub(crate) const KEYS: Names = names!("keys_");
pub(crate) const INPUTS: [Names; 3] = [names!("q_"), names!("k_"), names!("v_")];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// No notes: the data times its scales is the tensor.
    Plain,
    Centred,
    Rotated,
    CentredAndRotated,
    RotatedForKeys,
    MxAlongHeadDim,
    MxAlongSequence,
    MxCentred,
}

impl Kind {
    const FP8: [Self; 4] =
        [Self::Centred, Self::Rotated, Self::CentredAndRotated, Self::RotatedForKeys];
    const MX: [Self; 3] = [Self::MxAlongHeadDim, Self::MxAlongSequence, Self::MxCentred];

    pub fn is_centred(self) -> bool {
        matches!(self, Self::Centred | Self::CentredAndRotated | Self::MxCentred)
    }

    pub fn is_rotated(self) -> bool {
        matches!(self, Self::Rotated | Self::CentredAndRotated | Self::RotatedForKeys)
    }

    /// The words before a record's vectors. The third tells whether its head is rotated.
    fn header(self) -> usize {
        HEADER + usize::from(self.is_rotated()) + usize::from(self == Self::RotatedForKeys)
    }

    /// That of a record, counted along the scales' axis of blocks.
    fn length(self, head_dim: usize) -> usize {
        match self {
            Self::Plain => 0,
            Self::MxAlongHeadDim => 1,
            Self::MxAlongSequence => 2,
            Self::MxCentred => 3,
            _ => {
                let vectors = usize::from(self.is_centred()) + usize::from(self.is_rotated());
                self.header() + vectors * head_dim
            }
        }
    }

    /// The scales' `[batch, heads, blocks and notes]`.
    pub fn shape(self, side: Side, batch: usize) -> [usize; 3] {
        let [outer, heads, blocks] = side.blocks(batch);
        let records = if side.batch.is_some() { 1 } else { batch.max(1) };
        [outer, heads, blocks + records * self.length(side.head_dim)]
    }

    /// That of the `scales` of a tensor of `side`. A shape that fits none counts as plain.
    pub fn of(scales: &Tensor, side: Side, batch: usize) -> Self {
        let kinds: &[Self] = if scales.dtype() == Dtype::E8m0 { &Self::MX } else { &Self::FP8 };
        let fits = |kind: &Self| scales.shape().starts_with(&kind.shape(side, batch));
        kinds.iter().copied().find(fits).unwrap_or(Self::Plain)
    }
}

/// The notes in a tensor of scales, which has passed its checks.
#[derive(Clone, Copy)]
pub(crate) struct Notes<'a> {
    pub kind: Kind,
    scales: Tensor<'a>,
    pub side: Side,
    batch: usize,
    offsets: Option<Tensor<'a>>,
}

impl<'a> Notes<'a> {
    pub fn of(scales: Tensor<'a>, side: Side, batch: usize) -> Self {
        Self { kind: Kind::of(&scales, side, batch), scales, side, batch, offsets: None }
    }

    /// Ties each record to the place of its jagged sequence, whether it is written or checked.
    pub fn over(self, offsets: Option<Tensor<'a>>) -> Self {
        Self { offsets, ..self }
    }

    /// The same as if there were none.
    pub fn ignored(self) -> Self {
        Self { kind: Kind::Plain, ..self }
    }

    /// Whether a kernel has anything to read in them.
    pub fn has_vectors(self) -> bool {
        let has_rows = self.side.all_rows() > 0 && self.batch > 0;
        has_rows && (self.kind.is_centred() || self.kind.is_rotated())
    }

    pub fn arguments(self, names: Names) -> Result<[(&'static str, Arg<'a>); 8]> {
        let Self { kind, scales, side, batch, offsets } =
            if self.has_vectors() { self } else { self.ignored() };
        let unit = if scales.dtype() == Dtype::E8m0 { PACKED_BYTES / size_of::<f32>() } else { 1 };
        let [outer, heads, extent] = kind.shape(side, batch);
        let (length, mut records) = (kind.length(side.head_dim) * unit, None);
        if kind != Kind::Plain {
            checks::contiguous(names[0], &scales)?;
            let words = scales.cast::<f32>()?;
            if words.shape()[0] > i32::MAX as usize {
                return Err(refuse("scales", "they have 2^31 words or more; split the batch"));
            }
            records = Some(words.slice(0, side.blocks(batch)[2] * unit..words.shape()[0])?);
        }
        let sequence_stride = match side.batch {
            Some(_) if outer > 1 => heads * extent * unit,
            Some(_) => 0,
            None => length,
        };
        let centre = if kind.is_centred() { kind.header() } else { 0 };
        let signs = if kind.is_rotated() { length - side.head_dim } else { 0 };
        let count = |count: usize| Arg::from(if kind == Kind::Plain { 0 } else { count as i32 });
        let mut values = [
            records.into(),
            count(sequence_stride),
            count(extent * unit),
            (-(length as f32)).into(),
            count(centre),
            count(signs),
            count(side.head_dim),
            offsets.into(),
        ]
        .into_iter();
        Ok(names.map(|name| (name, values.next().expect("there is one for each name"))))
    }
}
