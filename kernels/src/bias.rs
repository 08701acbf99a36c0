//! A tensor that is added to the scores.

use tlx_runtime::{Arg, Dtype, Result, Tensor};

use crate::Attention;
use crate::checks::{self, refuse};
use crate::own::Arguments;
use crate::per_score::{self, axes};
use crate::problem::{MAX_ROWS, Problem};

pub(crate) const BIAS: &str = "bias";
/// The kernels count the steps within a block in `i32`.
const MAX_STRIDE: usize = 1 << 23;
/// What TMA needs addresses and strides to be multiples of.
const TMA_BYTES: usize = 16;

impl<'a> Attention<'a> {
    /// Adds `bias` to the scores, after any soft cap and ALiBi. An element below about -10^7, such as
    /// `-inf`, hides its key. [`Gradients::learned`](crate::Gradients::learned) knows it as `bias`, up to
    /// a head dim of 256.
    ///
    /// It is `f32` or of the type of `q`, with any strides, and of shape `[batch, heads, queries, keys]`,
    /// in which an extent of 1 repeats. Positions count from the start of each sequence.
    pub fn bias<T>(mut self, bias: Tensor<'a, T>) -> Self {
        self.options.scores.bias = Some(bias.untyped());
        self
    }

    /// The same, with the kernels that give these `gradients`. They need no more scratch.
    pub(crate) fn learning(mut self, gradients: &[(&str, Tensor)]) -> Self {
        let scores = &mut self.options.scores;
        let has_elements = scores.bias.is_some_and(|bias| !bias.is_empty());
        scores.learns_bias = has_elements && gradients.iter().any(|(name, _)| *name == BIAS);
        self
    }
}

pub(crate) fn check(problem: &Problem, bias: &Tensor) -> Result<()> {
    let (dtype, found) = (problem.dtype, bias.dtype());
    if ![Dtype::F32, dtype].contains(&found) {
        return Err(refuse(BIAS, format!("expected f32 or {dtype}, found {found}")));
    }
    if problem.options().scores.learns_bias && problem.q.head_dim.max(problem.v.head_dim) > 256 {
        return Err(refuse(BIAS, "it gets no gradient above a head dim of 256; detach it"));
    }
    per_score::check(BIAS, problem, bias)?;
    let (&[.., queries, keys], &[.., of_queries, of_keys]) = (bias.shape(), bias.strides()) else {
        unreachable!("it has four axes");
    };
    if queries > 1 && of_queries.max(keys) >= MAX_STRIDE || keys > 1 && of_keys >= MAX_STRIDE {
        let reason =
            format!("its neighbouring queries or keys lie {MAX_STRIDE} or more apart; split it");
        return Err(refuse(BIAS, reason));
    }
    Ok(())
}

/// Whether each element serves one score, so that its gradient is no sum.
pub(crate) fn is_unshared(problem: &Problem, bias: &Tensor) -> bool {
    let needed = [problem.batch, problem.q.heads, problem.out.rows, problem.k.rows];
    bias.shape().iter().zip(needed).all(|(&found, needed)| found > 1 || needed <= 1)
}

/// A 16-bit `bias` as TMA reads it, with a row for every query; or `None` unless its rows are contiguous
/// and aligned.
pub(crate) fn tiles(bias: Tensor) -> Option<Tensor<u16>> {
    let (&[batch, heads, queries, keys], &[.., 1]) = (bias.shape(), bias.strides()) else {
        return None;
    };
    let strides = [0, 1, 2, 3].map(|it| if bias.shape()[it] > 1 { bias.strides()[it] } else { 0 });
    let is_aligned = bias.address().is_multiple_of(TMA_BYTES as u64)
        && strides[..3].iter().all(|stride| (2 * stride).is_multiple_of(TMA_BYTES));
    let shape = [batch, heads, if queries > 1 { queries } else { MAX_ROWS }, keys];
    let tiles = bias.bitcast::<u16>().and_then(|it| it.strided(&shape, &strides));
    tiles.ok().filter(|_| is_aligned && keys > 1)
}

/// The launch arguments of the device's `AnyBias` and `StagedBias`.
pub(crate) fn arguments<'a>(
    bias: Option<Tensor<'a>>,
    gradient: Option<Tensor<'a>>,
) -> Result<Arguments<'a>> {
    if let Some((bias, gradient)) = bias.zip(gradient) {
        checks::expect("dbias", &gradient, Dtype::F32, bias.shape())?;
        checks::contiguous("dbias", &gradient)?;
    }
    let bias = bias.filter(|it| !it.is_empty());
    let wide = bias.filter(|it| it.dtype() == Dtype::F32);
    let narrow = bias.filter(|_| wide.is_none()).map(Tensor::bitcast::<u16>).transpose()?;
    let sums = Arg::from(bias.and(gradient));
    let mut all =
        vec![("bias_narrow", narrow.into()), ("bias_wide", wide.into()), ("bias_sums", sums)];
    all.extend(bias.and_then(tiles).map(|it| ("bias_tiles", it.into())));
    let bytes = bias.map_or(0, |it| it.dtype().bytes() as i32);
    all.push(("bias_bytes", bytes.into()));
    let (shape, strides) =
        bias.as_ref().map_or((&[1; 4][..], &[0; 4][..]), |it| (it.shape(), it.strides()));
    all.extend(axes!("bias_strides").into_iter().zip(per_score::strides(strides)));
    all.extend(axes!("bias_last").into_iter().zip(per_score::last_places(shape)));
    Ok(all)
}
