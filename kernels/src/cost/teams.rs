//! The time of teams, and that of the general kernels over as few steps. Blackwell is taken to have
//! Hopper's costs, as its `mma.sync` is no faster.

use super::forward::TILE_STEPS;
use super::{Lengths, Model};
use crate::built::Build;
use crate::contract::size;
use crate::problem::Problem;

// The forward pass: a team's key head; a slab of queries, and each of its elements; a block of keys for
// one slab, and each of its elements.
const HEAD: f64 = 0.25;
const SLAB: f64 = 0.03;
const SLAB_ELEMENT: f64 = 4.4e-5;
const BLOCK: f64 = 0.02;
const BLOCK_ELEMENT: f64 = 2e-5;
// A step of the backward pass: each score, and each element of a tile of queries.
const SCORE: f64 = 1.5e-4;
const TILE_ELEMENT: f64 = 1.8e-4;
/// How much longer a step takes if it finds delta from the output, and parks its dQ.
const PARKING: f64 = 1.7;
/// What a backward pass spends on a tile of keys besides its steps, as a share of one: teams, and the general kernel.
const HEAD_STEPS: [f64; 2] = [0.1, 0.3];
/// A warp that has its multiprocessor to itself takes this share of its time among the others.
const ALONE: f64 = 0.7;
const MOST_PARTS: u32 = 1024;

/// Bytes in a microsecond from L2, for one multiprocessor.
const L2_RATE: f64 = 4e4;

/// How much longer the general kernels take over memory.
const GENERAL_TRAFFIC: f64 = 1.1;
/// How much longer than its own model says the general forward pass takes over tiles of few steps.
const FEW_STEPS: f64 = 1.2;
/// The keys and the queries of a general kernel's step.
const GENERAL_ROWS: f64 = 128.0;
// The general backward pass: a step's time on Hopper, and that of the further launches.
const GENERAL_STEP: f64 = 3.6;
const GENERAL_LAUNCHES: f64 = 5.0;

impl Lengths {
    /// The length that the mean query meets. A long sequence has more queries too.
    fn met(self) -> f64 {
        (2.0 * self.mean + self.longest) / 3.0
    }
}

impl Model<'_> {
    /// The keys of the longest sequence, unless one may be far longer, on either side.
    pub fn known_keys(&self) -> Option<usize> {
        let Problem { batch, k, out, .. } = *self.problem;
        let longest = k.batch.map(|_| k.rows).or(self.problem.options().longest_keys)?;
        // A bound that the tensor belies is a placeholder, or most rows are padding.
        let is_credible = k.rows <= batch.saturating_mul(longest).saturating_mul(2);
        // Nothing bounds jagged queries but that they seldom outnumber their keys.
        let knows_queries = out.batch.is_some() || (k.batch.is_none() && out.rows <= k.rows);
        let has_rows = out.all_rows() > 0 && k.all_rows() > 0;
        (is_credible && knows_queries && has_rows).then_some(longest.min(k.rows))
    }

    /// The least time, with the parts of a key head and the slabs of each that give it.
    pub fn team_forward(&self, kernel: &Build) -> (f64, (usize, usize)) {
        let [teams, workers, held_keys] =
            ["teams", "workers", "held_keys"].map(|name| constant(kernel, name));
        let (rows, width) = (kernel.tile_rows as f64, kernel.block_rows as f64);
        let [slabs, most_slabs] = [self.queries.tiles(rows), (self.most_queries() / rows).ceil()]
            .map(|it| it * self.group());
        let [blocks, most_blocks] =
            [self.keys.met(), self.keys.longest].map(|keys| (self.seen(keys, rows) / width).ceil());
        let elements = width * kernel.head_dim as f64;
        let slab = SLAB + SLAB_ELEMENT * rows * kernel.head_dim as f64;
        let block = BLOCK + BLOCK_ELEMENT * elements;
        let streams = self.keys.longest > held_keys;
        let time = |parts: f64| {
            let reload = if parts > 1.0 { blocks * 4.0 * elements / L2_RATE } else { 0.0 };
            let part = HEAD / teams + reload + slabs / parts * (slab + blocks * block);
            let items = self.heads() * parts / self.sms;
            let rounds = (most_slabs / parts / workers).ceil();
            // Workers go on to the next head, unless they all must follow one stream of keys.
            let in_turn = if streams { (items / teams).ceil() } else { 1.0 };
            let chain = in_turn * rounds * (slab + most_blocks * block) * teams * workers * ALONE;
            (items.ceil() * part).max(chain)
        };
        let all = (0..=MOST_PARTS.ilog2()).map(|power| f64::from(1 << power));
        let all = all.take_while(|&parts| parts == 1.0 || (parts - 1.0) * workers < slabs);
        let parts =
            all.min_by(|&a, &b| time(a).total_cmp(&time(b))).expect("one part is always tried");
        let cut = (parts as usize, (slabs / parts).ceil() as usize);
        (time(parts).max(self.memory([2.0, 2.0])), cut)
    }

    /// What the general forward pass takes over short sequences, given its own `estimate`.
    pub fn general_forward(&self, estimate: f64) -> f64 {
        // That gives unequal sequences the whole blocks of their mean length, which few of them have.
        let steps = |blocks: f64| blocks.max(1.0) + TILE_STEPS;
        let [met, mean] = [self.keys.met(), self.keys.mean].map(|keys| keys / GENERAL_ROWS);
        let share =
            if self.keys.mean < self.keys.longest { steps(met) / steps(mean.ceil()) } else { 1.0 };
        (FEW_STEPS * share * estimate).max(GENERAL_TRAFFIC * self.memory([2.0, 2.0]))
    }

    /// `None` unless a tile holds all keys or all queries.
    pub fn team_backward(&self, kernel: &Build) -> Option<f64> {
        let (teams, rows) = (constant(kernel, "teams"), kernel.block_rows as f64);
        let step = rows * (SCORE * kernel.tile_rows as f64 + TILE_ELEMENT * kernel.head_dim as f64);
        let key_tiles = (self.known_keys()?.div_ceil(kernel.tile_rows)).max(1) as f64;
        if key_tiles > 1.0 && self.most_queries() > rows {
            return None;
        }
        let step = if key_tiles > 1.0 { PARKING * step } else { step };
        let heads = (self.heads() / self.sms).ceil();
        let of_keys = self.group() * self.queries.tiles(rows) + HEAD_STEPS[0];
        let busy = heads * self.keys.tiles(kernel.tile_rows as f64).min(key_tiles) * of_keys;
        let most_steps = key_tiles * self.group() * (self.most_queries() / rows).ceil();
        let chain = (heads / teams).ceil() * most_steps * teams * ALONE;
        Some((busy.max(chain) * step).max(self.memory([3.0, 4.0])))
    }

    /// It also reads `out`, and `dout` twice. On Blackwell it zeroes, adds to and reads sums of `dq`.
    pub fn general_backward(&self) -> f64 {
        let (step, of_queries) =
            if self.is_hopper { (GENERAL_STEP, 5.0) } else { (GENERAL_STEP / 2.0, 13.0) };
        let tiles = self.heads() * self.keys.tiles(GENERAL_ROWS);
        let steps = tiles * (self.group() * self.queries.tiles(GENERAL_ROWS) + HEAD_STEPS[1]);
        let time = (steps / self.sms).max(1.0) * step;
        GENERAL_LAUNCHES + time.max(GENERAL_TRAFFIC * self.memory([of_queries, 4.0]))
    }

    /// How many of these `keys` the window shows the middle `rows` of a sequence's queries.
    fn seen(&self, keys: f64, rows: f64) -> f64 {
        let queries = self.queries.mean * keys / self.keys.mean.max(1.0);
        let [start, end] =
            self.seen_keys([queries, keys], [-rows, rows].map(|it| (queries + it) / 2.0));
        end - start
    }

    /// A team takes a whole sequence, so this must not be too low.
    fn most_queries(&self) -> f64 {
        let out = self.problem.out;
        out.batch.map_or(self.keys.longest.min(out.rows as f64), |_| out.rows as f64)
    }

    /// The key heads of all sequences.
    fn heads(&self) -> f64 {
        self.problem.batch as f64 * self.problem.k.heads as f64
    }

    fn group(&self) -> f64 {
        self.problem.q.heads as f64 / self.problem.k.heads.max(1) as f64
    }
}

fn constant(kernel: &Build, name: &str) -> f64 {
    size(kernel.bundle, name).unwrap_or(1) as f64
}
