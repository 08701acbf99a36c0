//! Block-sparse attention. A small kernel lists the blocks of each tile, which a pass then visits.

mod blocks;
mod lists;
mod selection;

pub use blocks::Blocks;
pub(crate) use lists::Lists;
pub use selection::Selection;
use tlx_catalogue::Role;
use tlx_runtime::{Arg, Device, Result};

use crate::built::Build;
use crate::checks::refuse;
use crate::library::Wanted;
use crate::problem::{MAX_COUNT, Problem, Side};

/// The rows of the smallest block.
const BLOCK: usize = 128;
/// An entry of a list has 8 bits for its query head.
const MAX_GROUP: usize = 256;

impl Problem<'_> {
    /// Whether it has blocks, which must fit it. If a side is empty, the dense pass gives the same.
    pub fn is_sparse(&self) -> Result<bool> {
        let options = self.options();
        let Some(blocks) = options.blocks else { return Ok(false) };
        let rivals = [
            options.forward_kernel.map(|_| "forward_kernel"),
            options.backward_kernel.map(|_| "backward_kernel"),
        ];
        if let Some(rival) = rivals.into_iter().flatten().next() {
            return Err(refuse(rival, "it does not combine with `blocks`"));
        }
        if has_no_scores(self) {
            return Ok(false);
        }
        blocks.check(self)?;
        if self.q.heads > MAX_GROUP * self.k.heads {
            let reason = format!("with `blocks`, a head serves at most {MAX_GROUP} query heads");
            return Err(refuse("k", reason));
        }
        Ok(true)
    }
}

fn has_no_scores(problem: &Problem) -> bool {
    problem.batch == 0 || problem.out.all_rows() == 0 || problem.k.all_rows() == 0
}

/// The tiles of `rows` in one head of a side, but for one that holds only rows after all sequences.
fn slots(problem: &Problem, side: Side, rows: usize) -> usize {
    side.tile_numbers(problem.batch, rows) - usize::from(side.batch.is_none())
}

/// Those of an array that the argument `name` makes the kernels index, in `i32`.
fn elements(name: &str, shape: &[usize]) -> Result<usize> {
    let all = shape.iter().try_fold(1, |all: usize, &extent| all.checked_mul(extent));
    let reason = || format!("it needs {shape:?} elements, which exceed {MAX_COUNT}; split it");
    all.filter(|&all| all <= MAX_COUNT).ok_or_else(|| refuse(name, reason()))
}

fn count(number: usize) -> Arg<'static> {
    (number as i32).into()
}

/// One of the small kernels that make masks.
fn helper(device: &Device, problem: &Problem, role: Role) -> Result<Build<'static>> {
    let plain = Wanted::plain(device.arch(), problem.dtype, problem.q.head_dim);
    Wanted { is_sparse: true, ..plain }.shipped(role)
}
