//! An estimate of the backward pass's time, from its sizes alone. Jagged keys count as one longest
//! sequence, and others that share the remaining rows.

use tlx_runtime::Arch;

use crate::built::Build;
use crate::interleaving::Interleaving;
use crate::problem::Problem;

/// The arithmetic between the products takes as long, for one score, as this many of their operations.
const SOFTMAX_FLOPS: f64 = 330.0;
/// The start and end of a tile take as long as this many steps.
const TILE_STEPS: f64 = 0.5;
const BYTES_PER_MICROSECOND: f64 = 3e6;
/// A row that is used again within this much traffic is still in L2.
const L2_BYTES: f64 = 32e6;
/// The share of the time of reloading rows that the products do not hide.
const EXPOSED: f64 = 0.4;
/// A tile that follows its neighbour by one step waits this share of its time for turns.
const TURN_WAITS: f64 = 0.3;

pub(crate) struct Model<'a> {
    problem: &'a Problem<'a>,
    kernel: &'a Build<'a>,
    clusters: f64,
    /// The tiles of all heads.
    all: Tiles,
    step_microseconds: f64,
}

/// Some whole tiles, and the blocks that they visit.
#[derive(Clone, Copy)]
struct Tiles {
    tiles: f64,
    blocks: f64,
    /// Of one tile.
    fewest: f64,
    most: f64,
}

impl<'a> Model<'a> {
    pub fn new(arch: Arch, clusters: f64, problem: &'a Problem<'a>, kernel: &'a Build<'a>) -> Self {
        // Of one multiprocessor: measured on Hopper, and estimated for Blackwell.
        let flops_per_microsecond = if arch == Arch::Sm90a { 6.6e6 } else { 12e6 };
        let flops = (6 * kernel.head_dim + 4 * kernel.value_dim) as f64 + SOFTMAX_FLOPS;
        // A tile of few keys does as much else for fewer products.
        let flops = if kernel.tile_rows < 128 { 1.4 * flops } else { flops };
        let scores = (kernel.tile_rows * kernel.block_rows) as f64 / f64::from(kernel.cluster);
        let step_microseconds = scores * flops / flops_per_microsecond;
        Self { problem, kernel, clusters, all: Tiles::of_batch(problem, kernel), step_microseconds }
    }

    /// The whole tiles for each cluster.
    pub fn waves(&self) -> f64 {
        self.all.tiles / self.clusters
    }

    pub fn microseconds(&self, interleaving: Interleaving) -> f64 {
        let Self { problem, kernel, clusters, all, .. } = *self;
        let Interleaving { splits, heads, stride } = interleaving;
        let (splits, heads, stride) = (splits as f64, heads as f64, stride as f64);
        let steps = |blocks: f64| blocks.max(1.0) * heads + TILE_STEPS;
        let (mean, longest) =
            (steps(all.blocks / all.tiles / stride), steps((all.most / stride).ceil()));
        let waves = self.waves() * splits;
        let idle = match problem.k.batch {
            // Short tiles fill the gaps that long ones leave in the last wave, if not quite evenly.
            Some(_) => {
                let shortest = steps(all.fewest / stride);
                (waves.ceil() - waves) * shortest + (longest - shortest) / 32.0
            }
            // The longest sequence may come last.
            None => longest / 4.0,
        };
        let products = (waves * mean + idle).max(longest) * self.step_microseconds;

        // Under a mask, a tile meets a block so many steps after its neighbour.
        let lag = (kernel.tile_rows / kernel.block_rows).max(1) as f64 * heads / stride;
        let step_bytes = kernel.block_rows as f64 * row_bytes(problem);
        let between =
            (lag * clusters * step_bytes).min(problem.out.all_rows() as f64 * row_bytes(problem));
        let missed = if problem.is_masked() { (1.0 - L2_BYTES / between).max(0.0) } else { 0.0 };
        let reloaded = missed * waves * mean * clusters * step_bytes;
        let waits = if problem.options().deterministic { TURN_WAITS / lag * products } else { 0.0 };

        let gradients =
            (2 * problem.k.all_rows() * (problem.k.head_dim + problem.v.head_dim)) as f64;
        let joined = if splits > 1.0 { (splits + 1.0) * gradients } else { 0.0 };
        products + waits + (EXPOSED * reloaded + joined) / BYTES_PER_MICROSECOND
    }
}

impl Tiles {
    fn of_batch(problem: &Problem, kernel: &Build) -> Self {
        let (rows, batch) = (problem.k.rows as f64, problem.batch as f64);
        let of = |sequences: f64, keys: f64| {
            let one = Self::of_head(problem, kernel, keys);
            let heads = sequences * problem.k.heads as f64;
            Self { tiles: one.tiles * heads, blocks: one.blocks * heads, ..one }
        };
        if problem.k.batch.is_some() {
            return of(batch, rows);
        }
        // Without a bound, the expected longest of lengths that are cut at random.
        let bound = problem.options().longest_keys.map(|it| it as f64);
        // One that is below the mean is a placeholder.
        let bound = bound.filter(|&bound| bound >= rows / batch);
        let longest = bound.unwrap_or(rows / batch * (1.0 + batch.ln())).min(rows);
        let (long, others) =
            (of(1.0, longest), of(batch - 1.0, (rows - longest) / (batch - 1.0).max(1.0)));
        Self { tiles: long.tiles + others.tiles, blocks: long.blocks + others.blocks, ..long }
    }

    /// Of a sequence of these many `keys`. Jagged queries are taken to grow with them.
    fn of_head(problem: &Problem, kernel: &Build, keys: f64) -> Self {
        let Problem { batch, out, k, window: (left, right), .. } = *problem;
        let share = k.batch.map_or(keys / k.rows as f64, |_| 1.0 / batch as f64);
        let queries = out.rows as f64 * problem.options().q_offsets.map_or(1.0, |_| share);
        let shift = problem.shift(queries, keys);
        let (rows, block) = (kernel.tile_rows as f64, kernel.block_rows as f64);
        let tiles = (keys / rows).ceil().max(1.0);
        let blocks = [0.0, 0.25, 0.5, 0.75, 1.0].map(|at| {
            let diagonal = at * (tiles - 1.0) * rows - shift;
            let start = (diagonal - f64::from(right)).max(0.0);
            let end = (diagonal + rows + f64::from(left)).min(queries);
            ((end - start) / block).ceil().max(1.0)
        });
        Self {
            tiles,
            blocks: tiles * (blocks[0] / 2.0 + blocks[1] + blocks[2] + blocks[3] + blocks[4] / 2.0)
                / 4.0,
            fewest: blocks.into_iter().reduce(f64::min).unwrap_or(1.0),
            most: blocks.into_iter().reduce(f64::max).unwrap_or(1.0),
        }
    }
}

/// A query's Q, dO and sums of dQ.
pub(crate) fn row_bytes(problem: &Problem) -> f64 {
    (6 * problem.q.head_dim + 2 * problem.v.head_dim) as f64
}
