//! The lists of blocks that the tiles of one pass visit.

use tlx_catalogue::{Companion, Role};
use tlx_runtime::{Device, Result, Tensor};

use super::{Blocks, MAX_GROUP, Mask, count, elements, of_masks, slots};
use crate::built::Build;
use crate::checks::refuse;
use crate::own::Arguments;
use crate::problem::{Problem, Side};

/// The names of the parameters of the device's `Lists`, in a field that is called `$name`.
macro_rules! names {
    ($name:literal) => {
        [
            concat!($name, "_rows"),
            concat!($name, "_heads"),
            concat!($name, "_width"),
            concat!($name, "_sequence_slots"),
        ]
    };
}

/// The lists of a pass that takes any. Those of another are nothing.
#[derive(Clone, Copy)]
pub(crate) struct Lists<'a> {
    problem: &'a Problem<'a>,
    pass: Build<'a>,
    /// The kernel that writes them: from the caller's blocks, or by a survey of the variant's mask.
    writer: Option<Build<'a>>,
}

impl<'a> Lists<'a> {
    pub fn of(device: &Device, problem: &'a Problem<'a>, pass: Build<'a>) -> Result<Self> {
        if !pass.takes_lists() {
            return Ok(Self { problem, pass, writer: None });
        }
        if problem.q.heads > MAX_GROUP * problem.k.heads {
            let reason = format!("with blocks or a mask, a head serves at most {MAX_GROUP} others");
            return Err(refuse("k", reason));
        }
        let writer = match problem.options().scores.variant {
            _ if pass.is_sparse() => pass.needed(device, Companion::List, "blocks"),
            Some(_) => pass.needed(device, Companion::Survey, "variant"),
            None => {
                let (is_backward, rows) = (pass.role.is_backward(), pass.tile_rows);
                of_masks(device, problem, Role::Survey { is_backward, rows })
            }
        };
        Ok(Self { problem, pass, writer: Some(writer?) })
    }

    /// The words of scratch for a mask of blocks, which must be zeroed, and for the lists with the
    /// bits of a mask of elements.
    pub fn words(&self) -> Result<[usize; 2]> {
        if self.writer.is_none() {
            return Ok([0, 0]);
        }
        let bytes = self.blocks().map_or(Ok(0), |blocks| blocks.scratch_bytes())?;
        let name = if self.pass.is_sparse() { "blocks" } else { "q" };
        let bits = self.mask().map_or(Ok(0), |mask| mask.words())?;
        Ok([bytes.div_ceil(4), bits + elements(name, &self.shape())?])
    }

    /// Writes them into those parts of the scratch, and adds the launch arguments that describe them to
    /// the variant's `own`.
    pub fn write(
        &self,
        device: &Device,
        (mask, lists): (Option<Tensor<'a, u8>>, Option<Tensor<'a, i32>>),
        mut own: Arguments<'a>,
    ) -> Result<Arguments<'a>> {
        let Self { problem, pass, writer: Some(writer) } = *self else { return Ok(own) };
        let ([slots, heads, width], side) = (self.shape(), self.tiled_side());
        let sequence_slots = side.batch.map_or(1, |_| side.rows.div_ceil(pass.tile_rows));
        // Without tiles there is no pass to run.
        let Some(words) = lists else { return Ok(own) };
        let (all, bits) = (words.shape()[0], words.shape()[0] - slots * heads * width);
        if problem.options().scores.variant.is_none() && !pass.is_sparse() {
            let (is_backward, words) = (pass.role.is_backward(), words.slice(0, 0..bits)?);
            own.extend(Mask::pack(self.mask(), (device, problem), is_backward, words)?);
        }
        let values =
            [words.slice(0, bits..all)?.into(), count(heads), count(width), count(sequence_slots)];
        own.extend(names!("tile_lists").into_iter().zip(values));
        if let Some(blocks) = self.blocks() {
            let given = [
                ("mask", blocks.as_mask(device, problem, mask)?.into()),
                ("query_shift", (blocks.size[0].ilog2() as i32).into()),
                ("key_shift", (blocks.size[1].ilog2() as i32).into()),
            ];
            own.extend(pass.block_fields().bind(&given, &[])?);
        }
        let mut args = [&problem.arguments()[..], &own].concat();
        args.extend(names!("survey_lists").into_iter().zip(values));
        args.extend([
            ("survey_by_head", self.differ_by_head().into()),
            ("survey_block_rows", count(pass.block_rows)),
        ]);
        // SAFETY: the lists have a row for each CTA, and it writes no more than a row holds.
        unsafe { writer.launch(device, (slots * heads) as u32, &args) }?;
        Ok(own)
    }

    fn mask(&self) -> Option<Mask<'a>> {
        self.problem.options().scores.mask
    }

    fn blocks(&self) -> Option<Blocks<'a>> {
        self.problem.options().blocks.filter(|_| self.pass.is_sparse())
    }

    fn differ_by_head(&self) -> bool {
        match self.problem.options().scores.variant {
            _ if self.pass.is_sparse() => true,
            Some(_) => self.writer.is_some_and(|it| it.exports("reads_head")),
            None => self.mask().is_some_and(|mask| mask.differs_by_head()),
        }
    }

    fn tiled_side(&self) -> Side {
        if self.pass.role.is_backward() { self.problem.k } else { self.problem.out }
    }

    /// A row for each head of each tile, with a count and room for all that the tile could visit.
    fn shape(&self) -> [usize; 3] {
        let (Problem { out, k, .. }, side) = (self.problem, self.tiled_side());
        let ([queries, keys], block_rows) = (self.problem.covered_rows().1, self.pass.block_rows);
        let entries = match self.pass.role.is_backward() {
            true => queries.min(out.rows).div_ceil(block_rows) * (out.heads / k.heads.max(1)),
            false => keys.min(k.rows).div_ceil(block_rows),
        };
        let heads = if self.differ_by_head() { side.heads } else { side.heads.min(1) };
        [slots(self.problem, side, self.pass.tile_rows), heads, 1 + entries]
    }
}
