//! How many steps the tiles of a pass take, and how long the card takes over them all.

use super::{Lengths, Model};

/// The places in a head at which its tiles' steps are counted, and the weight of each.
const SAMPLES: [(f64, f64); 5] =
    [(0.0, 0.125), (0.25, 0.25), (0.5, 0.25), (0.75, 0.25), (1.0, 0.125)];

/// For any idle multiprocessor, and for their share.
const DOUBT: [f64; 2] = [1.2, 0.3];

/// The tiles of all heads, and the steps of one.
#[derive(Clone, Copy)]
pub(crate) struct Tiles {
    pub(super) count: f64,
    pub(super) fewest: f64,
    pub(super) mean: f64,
    pub(super) most: f64,
}

/// How a kernel cuts up a sequence.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    /// Whether tiles are of keys, and blocks of queries.
    pub is_backward: bool,
    /// How many runs of tiles a sequence has.
    pub heads: f64,
    /// The positions that a tile advances by, and those that stay together in it.
    pub rows: f64,
    pub chunk: f64,
    pub block: f64,
}

impl Model<'_> {
    /// A jagged batch counts as its longest sequence, and others that share the remaining rows.
    pub(super) fn tiles(&self, cut: Cut) -> Tiles {
        let (batch, sides) = (self.problem.batch as f64, [self.queries, self.keys]);
        let long = self.of_sequence(cut, sides.map(|it| Lengths { mean: it.longest, ..it }));
        let rest = |it: Lengths| (it.mean * batch - it.longest) / (batch - 1.0).max(1.0);
        let other = self.of_sequence(cut, sides.map(|it| Lengths { mean: rest(it), ..it }));
        let others = other.count * (batch - 1.0);
        let count = long.count + others;
        Tiles { count, mean: (long.count * long.mean + others * other.mean) / count, ..long }
    }

    fn of_sequence(&self, cut: Cut, sides: [Lengths; 2]) -> Tiles {
        let (own, lengths) = (sides[usize::from(cut.is_backward)], sides.map(|it| it.mean));
        let longest = (own.longest / cut.chunk).ceil() * cut.chunk;
        let mean =
            if own.mean >= own.longest { longest } else { own.mean + (cut.chunk - 1.0) / 2.0 };
        let of_head = Lengths { mean, longest }.tiles(cut.rows);
        let steps = SAMPLES.map(|(at, _)| {
            let first = at * (of_head - 1.0) * cut.rows;
            let rows = [first, (first + cut.rows.max(cut.chunk)).min(own.mean)];
            let [start, end] = match cut.is_backward {
                true => self.seeing_queries(lengths, rows),
                false => self.seen_keys(lengths, rows),
            };
            ((end / cut.block).ceil() - (start / cut.block).floor()).max(1.0)
        });
        Tiles {
            count: of_head * cut.heads,
            fewest: steps.into_iter().fold(f64::INFINITY, f64::min),
            mean: steps.iter().zip(SAMPLES).map(|(steps, (_, weight))| steps * weight).sum(),
            most: steps.into_iter().fold(0.0, f64::max),
        }
    }

    /// The steps of the busiest of some `workers`.
    pub(super) fn makespan(&self, tiles: Tiles, workers: f64) -> f64 {
        let (Tiles { fewest, mean, most, .. }, waves) = (tiles, tiles.count / workers);
        let idle = match [self.queries, self.keys].iter().all(|it| it.mean >= it.longest) {
            // Short tiles fill the gaps that long ones leave in the last wave, if not quite evenly.
            true => (waves.ceil() - waves) * fewest + (most - fewest) / 32.0,
            // The longest sequence may come last.
            false => most / 4.0,
        };
        (waves * mean + idle).max(most)
    }

    /// The factor on an estimate. No card has checked Blackwell's, so there a way that leaves
    /// multiprocessors idle must be clearly the faster.
    pub(super) fn doubt(&self, tiles: Tiles, workers: f64) -> f64 {
        let idle = 1.0 - tiles.waves(workers);
        if self.is_hopper || idle <= 0.0 { 1.0 } else { DOUBT[0] + DOUBT[1] * idle }
    }
}

impl Tiles {
    /// With so many `splits` of each, which take one of each `stride` blocks, and spend `steps` on some.
    pub(super) fn split(self, splits: f64, stride: f64, steps: impl Fn(f64) -> f64) -> Self {
        let [fewest, mean, most] =
            [self.fewest / stride, self.mean / stride, (self.most / stride).ceil()]
                .map(|blocks| steps(blocks.max(1.0)));
        Self { count: self.count * splits, fewest, mean, most }
    }

    /// How many there are for each of some `workers`.
    pub fn waves(self, workers: f64) -> f64 {
        self.count / workers
    }
}
