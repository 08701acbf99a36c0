//! The scales of FP8 and MXFP8 inputs: their checks, and their launch arguments.

use tlx_catalogue::Scaling;
use tlx_runtime::{Arg, Dtype, Result, Tensor};

use crate::checks::{self, Named, refuse};
use crate::notes::{Kind, Notes};
use crate::problem::{Problem, Side, heads_first, stand_in};
use crate::restoration::check_notes;
use crate::{Attention, Gradients};

/// The rows of one head that share an FP8 scale, or a packed tile of MXFP8 scales.
pub(crate) const BLOCK_ROWS: usize = 128;
pub(crate) const PACKED_BYTES: usize = 512;
const MX_HEAD_DIM: usize = 128;
/// The scales' shape follows from the data's, so a slice of that misleads.
pub(crate) const CUT: &str = "If you have cut rows off quantised data, quantise it again";
const AXES: [&str; 2] = ["the head dim", "the sequence"];

/// The launch arguments' names: for FP8 those of each input, and for MXFP8 those of each axis.
macro_rules! names {
    ($($input:literal),*: $suffixes:tt) => { [$(names!(@one $input $suffixes)),*] };
    (@one $input:literal [$($suffix:literal),*]) => { [$(concat!($input, "_", $suffix)),*] };
}
const FP8: [[&str; 4]; 4] =
    names!("q", "k", "v", "restored": ["scales", "sequence_stride", "head_stride", "block_stride"]);
const MX: [[&str; 2]; 4] = names!("q", "k", "v", "dout": ["head_dim_scales", "sequence_scales"]);

/// The `e8m0` scales of an MXFP8 tensor, for products along one of its axes or both.
///
/// Each is contiguous, and has its shape from
/// [`Quantiser::mxfp8_scales_shapes`](crate::Quantiser::mxfp8_scales_shapes). Scales from elsewhere
/// have no notes, and the shape `[batch, heads, blocks, 512]`.
#[derive(Clone, Copy, Debug)]
pub struct MxScales<'a>(pub(crate) [Option<Tensor<'a>>; 2]);

impl<'a> MxScales<'a> {
    /// A scale for each 32 elements of a row. The forward pass needs those of `q` and `k`.
    pub fn along_head_dim<T>(scales: Tensor<'a, T>) -> Self {
        Self([Some(scales.untyped()), None])
    }

    /// A scale for each 32 rows of a column. The forward pass needs those of `v`.
    pub fn along_sequence<T>(scales: Tensor<'a, T>) -> Self {
        Self([None, Some(scales.untyped())])
    }

    /// A scale for each square of 32 by 32, packed in both ways. The backward pass needs those.
    pub fn squares<T>(along_head_dim: Tensor<'a, T>, along_sequence: Tensor<'a, T>) -> Self {
        Self([Some(along_head_dim.untyped()), Some(along_sequence.untyped())])
    }

    /// Those that are given, under the two `names`.
    pub(crate) fn named(&self, names: [&'static str; 2]) -> impl Iterator<Item = Named<'_>> {
        names.into_iter().zip(&self.0).filter_map(|(name, scales)| Some((name, scales.as_ref()?)))
    }

    pub(crate) fn check(&self, names: [&'static str; 2], side: Side, batch: usize) -> Result<()> {
        self.named(names).try_for_each(|(name, scales)| {
            let (kind, axis) = (Kind::of(scales, side, batch), usize::from(name == names[1]));
            let [batch, heads, blocks] = kind.shape(side, batch, true);
            checks::expect(name, scales, Dtype::E8m0, &[batch, heads, blocks, PACKED_BYTES])?;
            if kind != Kind::Plain && (kind == Kind::AlongSequence) != (axis == 1) {
                let (found, wanted) = (AXES[1 - axis], AXES[axis]);
                return Err(refuse(
                    name,
                    format!("they lie along {found}, and not along {wanted}"),
                ));
            }
            checks::contiguous(name, scales)?;
            checks::copyable(name, scales)
        })
    }

    /// Those along the head dim have the centres, if there are any.
    pub(crate) fn notes(&self, side: Side, batch: usize) -> Notes<'a> {
        Notes::of(self.0[0].or(self.0[1]).expect("there is an axis"), side, batch)
    }

    /// The tensor map of those along `axis`, which `name` must have.
    fn map(&self, axis: usize, name: &str) -> Result<Tensor<'a>> {
        let lack = || refuse(name, format!("this pass needs scales along {}", AXES[axis]));
        let scales = self.0[axis].ok_or_else(lack)?;
        scales.reshape(&[&scales.shape()[..3], &[2, PACKED_BYTES / 2]].concat())
    }
}

/// Those of `q`, `k` and `v`.
#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "options are `Copy`, and live on the stack")]
pub(crate) enum Scales<'a> {
    Fp8([Tensor<'a>; 3]),
    Mx([MxScales<'a>; 3]),
}

impl<'a> Attention<'a> {
    /// Takes `q`, `k` and `v` in `e4m3` or `e5m2`, each times its `f32` scales. A negative one
    /// is a fault that the device reports. The head dim is a multiple of 16, the output is `bf16`, and there is no backward pass.
    ///
    /// | Shape | A scale for |
    /// |---|---|
    /// | `[1]` | the whole tensor |
    /// | `[batch, heads]` | each head of each sequence |
    /// | [`Quantiser::scales_shape`](crate::Quantiser::scales_shape) | each 128 rows of those, with the notes behind them |
    pub fn fp8_scales<T>(mut self, q: Tensor<'a, T>, k: Tensor<'a, T>, v: Tensor<'a, T>) -> Self {
        self.options.scales = Some(Scales::Fp8([q, k, v].map(Tensor::untyped)));
        self
    }

    /// Takes `q`, `k` and `v` in MXFP8: `e4m3` with these scales, and a head dim of 128. The output
    /// and the gradients are `bf16`. Only Blackwell has it.
    pub fn mxfp8_scales(mut self, q: MxScales<'a>, k: MxScales<'a>, v: MxScales<'a>) -> Self {
        self.options.scales = Some(Scales::Mx([q, k, v]));
        self
    }
}

impl<'a> Gradients<'a> {
    /// Gives `dout` in MXFP8 as well, which the backward pass of MXFP8 inputs needs.
    pub fn mxfp8_dout<T>(self, data: Tensor<'a, T>, scales: MxScales<'a>) -> Self {
        Self { mxfp8_dout: Some((data.untyped(), scales)), ..self }
    }

    /// The tensors of [`Gradients::mxfp8_dout`], once they are known to suit `problem`.
    pub(crate) fn quantised(&self, problem: &Problem) -> Result<Vec<Named<'_>>> {
        match (&self.mxfp8_dout, problem.options().scales) {
            (Some((data, scales)), Some(Scales::Mx(_))) => {
                problem.out.expect(("mxfp8_dout", data), Dtype::E4m3)?;
                scales.check(MX[3], problem.out, problem.batch)?;
                if scales.notes(problem.out, problem.batch).kind > Kind::AlongSequence {
                    return Err(refuse(
                        "mxfp8_dout",
                        "quantise it with `centre(false)`, and for no keys",
                    ));
                }
                Ok(Vec::from_iter(scales.named(MX[3]).chain([("mxfp8_dout", data)])))
            }
            (None, Some(Scales::Mx(_))) => Err(refuse("mxfp8_dout", "MXFP8 inputs need it")),
            (Some(_), _) => Err(refuse("mxfp8_dout", "the inputs are not MXFP8")),
            (None, _) => Ok(Vec::new()),
        }
    }
}

impl Side {
    /// The shape of a tensor with an element for each block of rows of `batch` sequences.
    pub fn blocks(self, batch: usize) -> [usize; 3] {
        match self.batch {
            Some(batch) => [batch, self.heads, self.rows.div_ceil(BLOCK_ROWS)],
            None => [1, self.heads, self.tile_numbers(batch, BLOCK_ROWS)],
        }
    }

    /// The launch arguments of a kernel that visits those blocks.
    pub fn block_arguments(
        self,
        batch: usize,
        offsets: Option<Tensor>,
    ) -> [(&'static str, Arg); 5] {
        [
            ("offsets", offsets.into()),
            ("rows", (self.rows as i32).into()),
            ("batch", (batch as i32).into()),
            ("heads", (self.heads as i32).into()),
            ("blocks", (self.blocks(batch)[2] as i32).into()),
        ]
    }

    /// Checks the head dim of the FP8 tensor `name`.
    pub fn expect_narrow(self, name: &str, is_mx: bool) -> Result<()> {
        let wanted = match is_mx {
            true if self.head_dim != MX_HEAD_DIM => "128, as MXFP8 needs",
            false if !self.head_dim.is_multiple_of(16) || self.head_dim > 256 => {
                "a multiple of 16 up to 256, as FP8 needs"
            }
            _ => return Ok(()),
        };
        Err(refuse(name, format!("its head dim is {}, not {wanted}", self.head_dim)))
    }
}

impl<'a> Scales<'a> {
    /// The types that the inputs may have.
    pub fn dtypes(&self) -> &'static [Dtype] {
        match self {
            Self::Fp8(_) => &[Dtype::E4m3, Dtype::E5m2],
            Self::Mx(_) => &[Dtype::E4m3],
        }
    }

    pub fn tensors(&self) -> Vec<Named<'_>> {
        match self {
            Self::Fp8(all) => Vec::from_iter(FP8.iter().map(|names| names[0]).zip(all)),
            Self::Mx(all) => all.iter().zip(MX).flat_map(|(it, names)| it.named(names)).collect(),
        }
    }

    pub fn check(&self, problem: &Problem) -> Result<()> {
        problem.q.expect_narrow("q", matches!(self, Self::Mx(_)))?;
        for (input, side) in sides(problem).into_iter().enumerate() {
            match self {
                Self::Fp8(all) => _ = strides(FP8[input][0], &all[input], side, problem.batch)?,
                Self::Mx(all) => all[input].check(MX[input], side, problem.batch)?,
            }
        }
        check_notes(self.notes(problem).map(|notes| notes.kind), problem.options().shared_q)
    }

    pub fn notes(&self, problem: &Problem) -> [Notes<'a>; 3] {
        std::array::from_fn(|input| match self {
            Self::Fp8(all) => Notes::of(all[input], sides(problem)[input], problem.batch),
            Self::Mx(all) => all[input].notes(sides(problem)[input], problem.batch),
        })
    }

    pub fn scaling(&self) -> Scaling {
        match self {
            Self::Fp8(_) => Scaling::Fp8,
            Self::Mx(_) => Scaling::Mxfp8,
        }
    }

    /// With the scales of any queries that were `restored`. MXFP8's take the place of the others.
    pub fn forward_arguments(
        &self,
        problem: &Problem,
        restored: Option<Tensor<'a>>,
    ) -> Result<Vec<(&'static str, Arg<'a>)>> {
        match *self {
            Self::Fp8([q, k, v]) => {
                let [of_q, of_k, of_v] = sides(problem);
                let restored = restored.map_or((q, of_q), |scales| (scales, problem.out));
                let mut arguments = Vec::new();
                for ((scales, side), [name, names @ ..]) in
                    [(q, of_q), (k, of_k), (v, of_v), restored].into_iter().zip(FP8)
                {
                    let strides = strides(name, &scales, side, problem.batch)?;
                    arguments.push((name, scales.into()));
                    arguments.extend(names.into_iter().zip(strides.map(Arg::from)));
                }
                Ok(arguments)
            }
            Self::Mx([q, k, v]) => {
                let q = restored.map_or(q, MxScales::along_head_dim);
                let maps = [q.map(0, MX[0][0])?, k.map(0, MX[1][0])?, v.map(1, MX[2][1])?];
                Ok(with_stand_ins(FP8.iter().map(|names| names[0]).zip(maps).collect()))
            }
        }
    }

    /// The tensor map `dout`, and the scales' arguments.
    pub fn backward_arguments<'g>(
        &self,
        problem: &Problem<'a>,
        gradients: &Gradients<'g>,
    ) -> Result<(Tensor<'g>, Vec<(&'static str, Arg<'g>)>)>
    where
        'a: 'g,
    {
        let (Self::Mx([q, k, v]), Some((data, dout))) = (self, &gradients.mxfp8_dout) else {
            unreachable!("only MXFP8 has a backward kernel, and its `dout` was checked")
        };
        let mut maps = vec![(MX[2][0], v.map(0, MX[2][0])?)];
        for (scales, names) in [(q, MX[0]), (k, MX[1]), (dout, MX[3])] {
            for (axis, name) in names.into_iter().enumerate() {
                maps.push((name, scales.map(axis, name)?));
            }
        }
        let data = if data.is_empty() { stand_in(problem.inputs.k) } else { heads_first(*data) };
        Ok((data?, with_stand_ins(maps)))
    }
}

/// Those of `q`, `k` and `v`. A shared query is scaled as a batch of one.
fn sides(problem: &Problem) -> [Side; 3] {
    let batch = problem.q.batch.or(problem.options().shared_q.then_some(1));
    [Side { batch, ..problem.q }, problem.k, problem.k]
}

/// The steps from one FP8 scale to the next sequence's, head's and block's.
pub(crate) fn strides(name: &str, scales: &Tensor, side: Side, batch: usize) -> Result<[i32; 3]> {
    let by_head = [side.batch.unwrap_or(batch), side.heads];
    let by_block = Kind::of(scales, side, batch).shape(side, batch, false);
    checks::expect(name, scales, Dtype::F32, scales.shape())?;
    checks::contiguous(name, scales)?;
    let step = |extent: usize, step: usize| if extent > 1 { step as i32 } else { 0 };
    match *scales.shape() {
        [1] => Ok([0; 3]),
        _ if scales.shape().iter().product::<usize>() > i32::MAX as usize => {
            Err(refuse(name, "it has 2^31 elements or more; split the batch"))
        }
        [batch, heads] if [batch, heads] == by_head => Ok([step(batch, heads), 1, 0]),
        [batch, heads, blocks] if [batch, heads, blocks] == by_block => {
            Ok([step(batch, heads * blocks), blocks as i32, 1])
        }
        ref found => {
            let expected =
                format!("expected shape [1], {by_head:?}, {by_block:?} or the quantiser's");
            Err(refuse(name, format!("{expected}, found {found:?}. {CUT}")))
        }
    }
}

/// An empty tensor may have no address. The kernels read no scale of such a side, so any will do.
fn with_stand_ins<'a>(maps: Vec<(&'static str, Tensor<'a>)>) -> Vec<(&'static str, Arg<'a>)> {
    let real = maps.iter().map(|(_, map)| *map).find(|map| !map.is_empty());
    let or_real = |map: Tensor<'a>| real.filter(|_| map.is_empty()).unwrap_or(map).into();
    maps.into_iter().map(|(name, map)| (name, or_real(map))).collect()
}
