//! How the forward pass is divided among tiles, so that they fill the card.
//!
//! A model estimates the time of each way to pack heads and split keys, from the sizes alone. A jagged
//! side counts with its mean length.

use tlx_runtime::{Arch, Arg, Device, Result};

use crate::Alignment;
use crate::built::Build;
use crate::checks;
use crate::problem::{Problem, Side};

/// The queries of one head that stay together in a packed tile.
const CHUNK: usize = 8;
/// Up to these, the kernels' arithmetic is exact.
const MAX_PACKED_HEADS: usize = 128;
const MAX_SPLITS: usize = 128;
/// With this many tiles for each multiprocessor, little is left to gain from splits.
const ENOUGH_WAVES: usize = 4;
/// How much faster a way must be estimated than a simpler one.
const MARGIN: f64 = 0.98;

/// The softmax of a score takes as long as this many operations of the tensor cores.
const SOFTMAX_FLOPS: f64 = 140.0;
/// The start and end of a tile take as long as this many steps.
const TILE_STEPS: f64 = 0.75;
const BYTES_PER_MICROSECOND: f64 = 3e6;
const LAUNCH_MICROSECONDS: f64 = 2.5;
/// The part of L2 that the keys and values of the heads in use may fill.
const SECTION_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Division {
    /// The query heads that share tiles.
    pub packed_heads: usize,
    /// The CTAs that share the keys of each tile.
    pub splits: usize,
}

impl Division {
    pub const NONE: Self = Self { packed_heads: 1, splits: 1 };

    /// The fastest that `kernel` can run. A plan has its own tiles, and so keeps them whole.
    pub fn of(device: &Device, problem: &Problem, kernel: &Build) -> Result<Self> {
        let options = problem.options();
        let sms = checks::multiprocessors(device, options.sm_margin)? as usize;
        if options.plan.is_some() || problem.out.all_rows() == 0 || problem.batch == 0 {
            return Ok(Self::NONE);
        }
        let model = Model::new(device.arch(), sms, problem, kernel);
        let group = problem.q.heads / problem.k.heads;
        let most = (1..=group.min(MAX_PACKED_HEADS)).rfind(|&heads| group.is_multiple_of(heads));
        let packings = [1].into_iter().chain(most.filter(|&it| it > 1 && kernel.exports("packs")));
        // The kernels count the rows of all partial results together.
        let room = MAX_SPLITS.min(i32::MAX as usize / problem.out.all_rows());
        let mut best = (f64::INFINITY, Self::NONE);
        for packed_heads in packings {
            let tiles = model.tiles(packed_heads);
            let splits = match options.splits {
                _ if !kernel.exports("splits") => 1..=1,
                Some(asked) => room.min(asked as usize)..=room.min(asked as usize),
                // The model does not know the lengths of lists.
                None if kernel.is_sparse() => 1..=1,
                None => {
                    1..=((ENOUGH_WAVES * sms) as f64 / tiles.count)
                        .min(tiles.most)
                        .max(1.0)
                        .min(room as f64) as usize
                }
            };
            for splits in splits {
                let time = model.microseconds(tiles, splits);
                if time < MARGIN * best.0 {
                    best = (time, Self { packed_heads, splits });
                }
            }
        }
        Ok(best.1)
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

    pub fn arguments(self) -> [(&'static str, Arg<'static>); 3] {
        [
            ("tile_splits", (self.splits as i32).into()),
            ("packed_heads", (self.packed_heads as i32).into()),
            ("packed_reciprocal", ((1usize << 16).div_ceil(self.packed_heads) as i32).into()),
        ]
    }
}

/// The forward tiles whose keys and values fit a section of L2.
pub(crate) fn section_tiles(problem: &Problem, kernel: &Build) -> usize {
    let Problem { q, k, v, out, .. } = *problem;
    let bytes =
        k.all_rows() as f64 * ((q.head_dim + v.head_dim) * problem.inputs.k.dtype().bytes()) as f64;
    let tiles = out.all_rows() as f64 / kernel.tile_rows as f64;
    (tiles * SECTION_BYTES as f64 / bytes) as usize
}

struct Model<'a> {
    problem: &'a Problem<'a>,
    kernel: &'a Build<'a>,
    sms: f64,
    /// Of one sequence.
    queries: f64,
    keys: f64,
    step_microseconds: f64,
}

/// The tiles of one packing, and the steps that they take.
#[derive(Clone, Copy)]
struct Tiles {
    count: f64,
    fewest: f64,
    mean: f64,
    most: f64,
}

impl<'a> Model<'a> {
    fn new(arch: Arch, sms: usize, problem: &'a Problem<'a>, kernel: &'a Build<'a>) -> Self {
        let length = |side: Side| side.rows as f64 / side.batch.map_or(problem.batch, |_| 1) as f64;
        // Of one multiprocessor: measured on Hopper, and estimated for Blackwell.
        let flops_per_microsecond = if arch == Arch::Sm90a { 6.8e6 } else { 13e6 };
        let flops = 2.0 * (kernel.head_dim + kernel.value_dim) as f64 + SOFTMAX_FLOPS;
        let scores = (kernel.tile_rows * kernel.block_rows) as f64;
        Self {
            problem,
            kernel,
            sms: sms as f64,
            queries: length(problem.out),
            keys: length(problem.k),
            step_microseconds: scores * flops / flops_per_microsecond,
        }
    }

    fn tiles(&self, packed_heads: usize) -> Tiles {
        let (&Problem { batch, out, .. }, chunk) = (self.problem, CHUNK as f64);
        let span = self.kernel.tile_rows as f64 / packed_heads as f64;
        let of_head = match out.batch {
            Some(_) => ((self.queries / chunk).ceil() * chunk / span).ceil(),
            None => ((self.queries + chunk / 2.0) / span + 0.5).max(1.0),
        };
        let steps = [0.0, 0.25, 0.5, 0.75, 1.0].map(|at| {
            let first = at * (of_head - 1.0) * span;
            self.steps(first, (first + span.max(chunk)).min(self.queries))
        });
        Tiles {
            count: of_head * (batch * out.heads / packed_heads) as f64,
            fewest: steps.into_iter().fold(f64::INFINITY, f64::min),
            mean: (steps.iter().sum::<f64>() - (steps[0] + steps[4]) / 2.0) / 4.0,
            most: steps.into_iter().fold(0.0, f64::max),
        }
    }

    /// The keys that the window shows the queries from `first` to `end`.
    fn seen_keys(&self, first: f64, end: f64) -> (f64, f64) {
        let is_top_left = self.problem.options().alignment == Alignment::TopLeft;
        let shift = if is_top_left { 0.0 } else { self.keys - self.queries };
        let (left, right) = self.problem.window;
        let start = (first + shift - f64::from(left)).max(0.0);
        (start, (end + shift + f64::from(right)).min(self.keys).max(start))
    }

    fn steps(&self, first: f64, end: f64) -> f64 {
        let ((start, end), block) = (self.seen_keys(first, end), self.kernel.block_rows as f64);
        ((end / block).ceil() - (start / block).floor()).max(1.0)
    }

    fn microseconds(&self, tiles: Tiles, splits: usize) -> f64 {
        let (&Problem { batch, k, v, out, .. }, splits) = (self.problem, splits as f64);
        let waves = tiles.count * splits / self.sms;
        // Short tiles fill the gaps that long ones leave in the last wave.
        let gaps = (waves.ceil() - waves) * tiles.fewest / tiles.most;
        let evenly = (waves + gaps) * ((tiles.mean / splits).max(1.0) + TILE_STEPS);
        let longest = (tiles.most / splits).ceil() + TILE_STEPS;
        let (start, end) = self.seen_keys(0.0, self.queries);
        let read = (end - start) * (batch * k.heads * 2 * (k.head_dim + v.head_dim)) as f64;
        let pass = (evenly.max(longest) * self.step_microseconds).max(read / BYTES_PER_MICROSECOND);
        let merged = (splits + 1.0) * (2 * out.all_rows() * v.head_dim) as f64;
        let merge = LAUNCH_MICROSECONDS + merged / BYTES_PER_MICROSECOND;
        if splits > 1.0 { pass + merge } else { pass }
    }
}
