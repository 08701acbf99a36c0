//! How the forward pass is divided among tiles, so that they fill the card.

use tlx_runtime::{Arg, Device, Result};

use crate::built::Build;
use crate::cost::Model;
use crate::problem::{Problem, Side};

/// The queries of one head that stay together in a packed tile.
pub(crate) const CHUNK: usize = 8;
/// Up to these, the kernels' arithmetic is exact.
const MAX_PACKED_HEADS: usize = 128;
const MAX_SPLITS: usize = 128;
/// How much faster a way must be estimated than a simpler one.
const MARGIN: f64 = 0.98;

/// The part of L2 that the keys and values of the heads in use may fill.
const SECTION_BYTES: usize = 24 << 20;
/// This many CTAs that read the same keys at once need no more of L2 to keep up.
const SHARERS: usize = 8;
const FEW_ROUNDS: usize = 12;
/// Sections that have this share of some pairs of rounds end with them for long enough.
const IN_STEP: f64 = 0.96;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Division {
    /// The query heads that share tiles.
    pub packed_heads: usize,
    /// The CTAs that share the keys of each tile.
    pub splits: usize,
}

/// A kernel with its division, and the estimate of their time if they were chosen by that.
pub(crate) struct Choice<'a> {
    pub kernel: Build<'a>,
    pub division: Division,
    pub microseconds: f64,
}

impl Division {
    pub const NONE: Self = Self { packed_heads: 1, splits: 1 };

    /// The fastest way. Of equally fast kernels, the usual one is taken.
    pub fn choose<'a>(device: &Device, problem: &'a Problem<'a>) -> Result<Choice<'a>> {
        let usual = problem.forward_kernel(device)?;
        let mut others = problem.other_tiles(device, &usual)?;
        if let Some(ctas) = problem.tuned(device, &usual)?.ctas {
            others.retain(|other| other.cluster == ctas);
            if let (2, &[pair]) = (ctas, &others[..]) {
                return Self::among(device, problem, (pair, &[]));
            }
        }
        Self::among(device, problem, (usual, &others))
    }

    /// The same for a `usual` kernel, and any with other tiles.
    pub fn among<'a>(
        device: &Device,
        problem: &Problem,
        (usual, others): (Build<'a>, &[Build<'a>]),
    ) -> Result<Choice<'a>> {
        let model = Model::new(device, problem)?;
        let mut best = Choice { kernel: usual, division: Self::NONE, microseconds: f64::INFINITY };
        // A plan has its own tiles.
        if problem.options().plan.is_some() || problem.out.all_rows() == 0 || problem.batch == 0 {
            return Ok(best);
        }
        // The caller's number fixes the bits, so then nothing may depend on the batch or the card.
        if let Some(asked) = problem.options().splits {
            let packed_heads = packings(problem, &usual).last().unwrap_or(1);
            let splits = most_splits(problem, &usual).min(asked as usize);
            return Ok(Choice { division: Self { packed_heads, splits }, ..best });
        }
        for kernel in [usual].into_iter().chain(others.iter().copied()) {
            // The model does not know the lengths of lists.
            let most = if kernel.is_sparse() { 1 } else { most_splits(problem, &kernel) };
            for packed_heads in packings(problem, &kernel) {
                let tiles = model.forward_tiles(&kernel, packed_heads);
                for splits in 1..=most.min(model.useful_splits(&kernel, tiles)) {
                    let microseconds = model.forward(&kernel, tiles, splits);
                    if microseconds < MARGIN * best.microseconds {
                        best = Choice {
                            kernel,
                            division: Self { packed_heads, splits },
                            microseconds,
                        };
                    }
                }
            }
        }
        Ok(best)
    }

    /// How many numbers the kernels give to the tiles of `rows` on a `side` of `batch` sequences.
    pub fn tile_numbers(self, side: Side, batch: usize, rows: usize) -> usize {
        let packed = match side.batch {
            Some(_) => Side {
                rows: side.rows.next_multiple_of(CHUNK) * self.packed_heads,
                heads: side.heads / self.packed_heads,
                ..side
            },
            None => side,
        };
        packed.tile_numbers(batch, rows).saturating_mul(packed.heads).saturating_mul(self.splits)
    }

    /// How many tiles are sorted by cost together: those whose keys and values fit L2, and at least the
    /// two rounds that the zigzag pairs.
    pub fn section_tiles(self, problem: &Problem, kernel: &Build, clusters: usize) -> usize {
        let Problem { batch, k, v, out, .. } = *problem;
        let tiles = Self { splits: 1, ..self }.tile_numbers(out, batch, kernel.tile_rows);
        let row_bytes = (k.head_dim + v.head_dim) * problem.inputs.k.dtype().bytes();
        let fills = k.all_rows() as f64 * row_bytes as f64 / SECTION_BYTES as f64;
        let fitting = ((tiles as f64 / fills) as usize).max(2 * clusters);
        // The end of a section unbalances the zigzag by part of a tile, which few rounds do not hide.
        let misses_little = fills <= 2.0 || batch * k.heads * SHARERS <= clusters;
        if fitting >= tiles || (tiles <= FEW_ROUNDS * clusters && misses_little) {
            return tiles;
        }
        if out.batch.is_none() {
            return fitting;
        }
        let heads = batch * out.heads / self.packed_heads;
        let of_head = tiles / heads;
        let pairs = fitting - fitting % (2 * clusters);
        if (pairs - pairs % of_head) as f64 >= IN_STEP * pairs as f64 {
            return pairs;
        }
        let equal_sections = heads.div_ceil((fitting / of_head).max(1));
        heads.div_ceil(equal_sections) * of_head
    }

    pub fn arguments(self) -> [(&'static str, Arg<'static>); 3] {
        [
            ("tile_splits", (self.splits as i32).into()),
            ("packed_heads", (self.packed_heads as i32).into()),
            ("packed_reciprocal", ((1usize << 16).div_ceil(self.packed_heads) as i32).into()),
        ]
    }
}

/// The numbers of heads that may share tiles: one, or as many of a group as can.
pub(crate) fn packings(problem: &Problem, kernel: &Build) -> impl Iterator<Item = usize> + use<> {
    let group = problem.q.heads / problem.k.heads;
    let most = (2..=group.min(MAX_PACKED_HEADS)).rfind(|&heads| group.is_multiple_of(heads));
    [1].into_iter().chain(most.filter(|_| kernel.exports("packs")))
}

fn most_splits(problem: &Problem, kernel: &Build) -> usize {
    // The kernels count the rows of all partial results together.
    let room = MAX_SPLITS.min(i32::MAX as usize / problem.out.all_rows());
    if kernel.exports("splits") { room } else { 1 }
}
