//! How `dk` and `dv` get from the backward kernel's tiles to their tensors.

use tlx_runtime::{Arg, Result, Tensor};

use crate::built::Build;
use crate::problem::{Problem, Side, heads_first};

/// Each of several `splits` writes its part to the scratch, and `finish_split` adds those up.
#[derive(Clone, Copy)]
pub(crate) struct KeyGradients<'a> {
    pub problem: &'a Problem<'a>,
    pub splits: usize,
}

impl KeyGradients<'_> {
    /// Those of the parts of `dk`, and of `dv`.
    pub fn words(self) -> [usize; 2] {
        let Problem { k, v, .. } = *self.problem;
        let words = |side: Side| self.shape(side).iter().product::<usize>() / 2;
        [k, v].map(|side| if self.splits > 1 { words(side) } else { 0 })
    }

    /// What the backward kernel writes for `gradient`, given the scratch for its `parts`.
    pub fn written<'t>(
        self,
        gradient: Tensor<'t>,
        parts: Option<Tensor<'t, u8>>,
    ) -> Result<Tensor<'t>> {
        let Some(parts) = parts else { return heads_first(gradient) };
        let side =
            Side { head_dim: gradient.shape()[gradient.shape().len() - 1], ..self.problem.k };
        parts.cast_to(gradient.dtype())?.reshape(&self.shape(side))
    }

    /// The further CTAs and arguments with which `finish` joins the `parts`.
    pub fn join<'t>(
        self,
        finish: &Build,
        parts: [Tensor<'t>; 2],
        [dk, dv]: [Tensor<'t>; 2],
    ) -> Result<(u32, Vec<(&'static str, Arg<'t>)>)> {
        if self.splits == 1 {
            return Ok((0, Vec::new()));
        }
        let keys @ Side { batch, heads, rows, .. } = self.problem.k;
        let args = vec![
            ("dk_parts", parts[0].into()),
            ("dv_parts", parts[1].into()),
            ("dk", heads_first(dk)?.into()),
            ("dv", heads_first(dv)?.into()),
            ("k_batches", (batch.unwrap_or(1) as i32).into()),
            ("kv_heads", (heads as i32).into()),
            ("k_rows", (rows as i32).into()),
            ("tile_splits", (self.splits as i32).into()),
        ];
        Ok((2 * keys.tiles(finish.bundle.constants["key_tile_rows"] as usize), args))
    }

    fn shape(self, side: Side) -> [usize; 4] {
        [self.splits * side.batch.unwrap_or(1), side.heads, side.rows, side.head_dim]
    }
}
