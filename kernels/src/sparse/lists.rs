//! The lists of blocks that the tiles of one pass visit.

use tlx_catalogue::Companion;
use tlx_runtime::{Device, Result, Tensor};

use super::{Blocks, count, elements, slots};
use crate::built::Build;
use crate::checks::refuse;
use crate::own::Arguments;
use crate::problem::{Problem, Side};

/// The lists of a sparse pass. Those of a dense one are nothing.
#[derive(Clone, Copy)]
pub(crate) struct Lists<'a> {
    problem: &'a Problem<'a>,
    blocks: Option<Blocks<'a>>,
    pass: Build<'a>,
}

impl<'a> Lists<'a> {
    pub fn of(problem: &'a Problem<'a>, pass: Build<'a>) -> Self {
        Self { problem, blocks: problem.options().blocks.filter(|_| pass.is_sparse()), pass }
    }

    /// The words of scratch for the mask, which must be zeroed, and for the lists.
    pub fn words(&self) -> Result<[usize; 2]> {
        let Some(blocks) = self.blocks else { return Ok([0, 0]) };
        Ok([blocks.scratch_bytes()?.div_ceil(4), elements("blocks", &self.shape(blocks))?])
    }

    /// Writes them into those parts of the scratch, and gives the launch arguments that describe them.
    pub fn write(
        &self,
        device: &Device,
        (mask, lists): (Option<Tensor<'a, u8>>, Option<Tensor<'a, i32>>),
    ) -> Result<Arguments<'a>> {
        let Self { problem, blocks: Some(blocks), pass } = *self else { return Ok(Vec::new()) };
        let lack = || format!("`{}_list` was left out of its build", pass.bundle.name);
        let list =
            pass.companion(device, Companion::List).ok_or_else(|| refuse("blocks", lack()))?;
        let ([slots, heads, width], side) = (self.shape(blocks), self.tiled_side());
        let sequence_slots = side.batch.map_or(1, |_| side.rows.div_ceil(pass.tile_rows));
        let given = [
            ("mask", blocks.as_mask(device, problem, mask)?.into()),
            ("query_shift", (blocks.size[0].ilog2() as i32).into()),
            ("key_shift", (blocks.size[1].ilog2() as i32).into()),
            ("lists", lists.into()),
            ("list_heads", count(heads)),
            ("width", count(width)),
            ("sequence_slots", count(sequence_slots)),
        ];
        let own = pass.list_fields().bind(&given, &[])?;
        let args = [&problem.arguments()[..], &own].concat();
        // SAFETY: the lists have a row for each CTA, and it writes no more than a row holds.
        unsafe { list.launch(device, (slots * heads) as u32, &args) }?;
        Ok(own)
    }

    fn tiled_side(&self) -> Side {
        if self.pass.role.is_backward() { self.problem.k } else { self.problem.out }
    }

    /// A row for each head of each tile, with a count and room for all that the tile could visit.
    fn shape(&self, blocks: Blocks) -> [usize; 3] {
        let (Problem { out, k, .. }, side) = (self.problem, self.tiled_side());
        let ([queries, keys], block_rows) = (blocks.covered_rows(), self.pass.block_rows);
        let entries = match self.pass.role.is_backward() {
            true => queries.min(out.rows).div_ceil(block_rows) * (out.heads / k.heads),
            false => keys.min(k.rows).div_ceil(block_rows),
        };
        [slots(self.problem, side, self.pass.tile_rows), side.heads, 1 + entries]
    }
}
