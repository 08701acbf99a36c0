//! The forward pass: one pipeline for each target.
//!
//! The kernels take the same launch arguments. They are persistent, and right on any grid of one
//! axis; one CTA for each SM is fastest.

mod bias;
mod blackwell;
mod division;
mod hopper;
pub(crate) mod normaliser;
mod source;
pub(crate) mod warpgroup;

use tlx::*;

pub(crate) use blackwell::blackwell_paged;
pub use blackwell::{BlackwellConfig, blackwell};
pub(crate) use hopper::hopper_paged;
pub use hopper::{HopperConfig, hopper};

use crate::work::Work;

/// How far, in powers of two, a row's maximum may lag before its output is rescaled.
pub(crate) const RESCALE_SLACK: f32 = 8.0;

/// The tensors of the forward pass. The maps are ragged, and `lse` is contiguous
/// `[batch, heads, rows]`.
#[derive(Clone, Copy, Parameter)]
#[allow(missing_docs)]
pub struct Tensors<T: Factor, O: Element = T> {
    pub q: Desc<T>,
    pub k: Desc<T>,
    pub v: Desc<T>,
    pub out: Desc<O>,
    lse: Ptr<f32>,
}

#[tlx::device]
impl<T: Factor, O: Element> Tensors<T, O> {
    /// Writes the LSE of a tile's rows, from `offset` on.
    pub(crate) fn store_lse(self, work: Work, offset: I32, lse: Tile<f32>) {
        let (member, query) = work.locate(offset + arange(lse.shape()[0]).expand_dims(1));
        let at = work.statistics + member * work.out.extent + work.first + query;
        (self.lse + at).store_masked(lse, work.first + query < work.out.len);
    }
}
