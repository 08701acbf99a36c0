//! The time of the general forward pass.

use super::Model;
use super::tiles::{Cut, Tiles};
use crate::built::Build;
use crate::division::CHUNK;
use crate::problem::Problem;

/// The operations of one multiprocessor in a microsecond, on Hopper and on Blackwell.
const FLOPS: [f64; 2] = [7.8e6, 13e6];
/// The softmax of a score takes as long as this many of those, in tiles of up to 128 queries and in
/// larger ones, whose warpgroups hide more of it for each other. Blackwell's single half has no such help.
const SOFTMAX_FLOPS: [[f64; 2]; 2] = [[210.0, 150.0], [360.0, 150.0]];
/// Above a head dim of 128, one CTA has too few slots to hide its loads. A pair takes this share of its time.
const WIDE_PAIR: f64 = 0.75;
/// The start and end of a tile take as long as this many steps.
pub(super) const TILE_STEPS: f64 = 0.75;
const LAUNCH_MICROSECONDS: f64 = 2.5;
/// With this many tiles for each multiprocessor, little is left to gain from splits.
const ENOUGH_WAVES: f64 = 4.0;

impl Model<'_> {
    pub fn forward_tiles(&self, kernel: &Build, packed_heads: usize) -> Tiles {
        self.tiles(Cut {
            is_backward: false,
            heads: (self.problem.out.heads / packed_heads) as f64,
            rows: kernel.tile_rows as f64 / packed_heads as f64,
            chunk: CHUNK as f64,
            block: kernel.block_rows as f64,
        })
    }

    /// The most splits that might gain anything.
    pub fn useful_splits(&self, kernel: &Build, tiles: Tiles) -> usize {
        // Unequal tiles leave a longer tail.
        let enough =
            if self.keys.mean < self.keys.longest { 2.0 * ENOUGH_WAVES } else { ENOUGH_WAVES };
        (enough / tiles.waves(self.clusters(kernel))).min(tiles.most).max(1.0) as usize
    }

    pub fn forward(&self, kernel: &Build, tiles: Tiles, splits: usize) -> f64 {
        let (&Problem { v, out, .. }, splits) = (self.problem, splits as f64);
        let (card, clusters) = (usize::from(!self.is_hopper), self.clusters(kernel));
        let rows = kernel.tile_rows / kernel.cluster as usize;
        let softmax = SOFTMAX_FLOPS[card][usize::from(rows > 128)];
        let flops = 2.0 * (kernel.head_dim + kernel.value_dim) as f64 + softmax;
        let scores = (rows * kernel.block_rows) as f64;
        let share = if kernel.cluster > 1 && kernel.head_dim > 128 { WIDE_PAIR } else { 1.0 };
        let step = share * scores * flops / FLOPS[card];
        let tiles = tiles.split(splits, splits, |it| it + TILE_STEPS);
        let steps = self.makespan(tiles, clusters);

        let pass = (steps * step).max(self.reading());
        let merged = (splits + 1.0) * (2 * out.all_rows() * v.head_dim) as f64;
        let merge = LAUNCH_MICROSECONDS + merged / self.bytes_per_microsecond;
        self.doubt(tiles, clusters) * if splits > 1.0 { pass + merge } else { pass }
    }
}
