//! One worker's 16 rows, on their way through its blocks.

use tlx::*;

use super::piece::Piece;
use super::scores::Scores;
use super::{Config, SLAB};
use crate::forward::RESCALE_SLACK;
use crate::forward::normaliser::new_softmax;
use crate::rules::Rules;
use crate::{Softmax, Variant};

/// The greatest depth at which a worker has the registers to hold 16-bit queries; half of it with a variant.
const HELD_DEPTH: usize = 128;
/// The depth of the products for which a worker that does not hold its queries loads them at once.
const DEPTH_STEP: usize = 32;
/// The most keys whose scores a variant has the registers for.
const VARIANT_STEP: usize = 16;
/// The bits of an `f32`'s exponent, and those of the exponents of 1 and of 2^14.
const EXPONENT: i32 = 0xff << 23;
const ONE: i32 = 127 << 23;
const LARGE: i32 = (127 + 14) << 23;

/// What one worker does for a piece. Its number has a slice, a slab and a lane as its digits.
#[derive(Clone, Copy, State)]
pub(super) struct Seat {
    pub slice: I32,
    pub slab: I32,
    /// The workers of one slab and slice take turns at the blocks, each in a *lane*.
    pub lane: I32,
    pub lanes: I32,
    /// The workers of each lane.
    pub width: I32,
    /// The lanes that have a result: those that get a block, or else the first.
    pub busy_lanes: I32,
    /// Whether it has rows, and is in such a lane.
    pub is_busy: Bool,
}

#[tlx::device]
impl Seat {
    pub fn new(config: &Config, piece: Piece, id: I32) -> Self {
        let bits =
            (0..(config.rows / SLAB).ilog2()).map(|bit| (piece.rows > SLAB << bit).to::<i32>());
        let (bits, rest) = (bits.fold(val(0), |sum, bit| sum + bit), id >> config.slices.ilog2());
        let (slab, lanes) =
            (rest & ((val(1) << bits) - 1), val(config.workers / config.slices) >> bits);
        let (lane, blocks) = (rest >> bits, piece.work.last + 1 - piece.work.lowest);
        Self {
            slice: id & (config.slices - 1),
            slab,
            lane,
            lanes,
            width: val(config.slices) << bits,
            busy_lanes: blocks.clamp(1, lanes),
            is_busy: (slab * SLAB < piece.rows) & (lane < blocks.max(1)),
        }
    }
}

#[derive(Clone, Copy, State)]
pub(super) struct Slab<T: Half, C: WarpFactor, V> {
    config: Config,
    scores: Scores<V>,
    slice: I32,
    /// Whether another worker or piece lets the sink in.
    lacks_sink: Bool,
    queries: Smem<T>,
    held: Option<Tile<C::Wide>>,
    /// What each row's products are multiplied by, if the cache is of FP8.
    factors: Option<Tile<f32>>,
    softmax: Option<Softmax>,
    output: Tile<f32>,
}

#[tlx::device]
impl<T: Half, C: WarpFactor, V: Variant> Slab<T, C, V> {
    /// `queries` are those of the whole tile.
    pub fn new(
        config: &Config,
        rules: Rules<V>,
        (piece, seat): (Piece, Seat),
        queries: Smem<T>,
    ) -> Self {
        let scores = Scores { rules, work: piece.work, first: seat.slab * SLAB };
        let queries = queries.part(0, config.rows / SLAB, seat.slab);
        let holds = config.depth() <= HELD_DEPTH >> usize::from(!rules.features.is_plain());
        let (held, factors) = match size_of::<C>() {
            1 => {
                let (scaled, factors) = into_range(in_fours(local_load(queries)).to());
                (Some(scaled.to()), Some(factors * piece.descales[0]))
            }
            _ => (holds.then(|| local_load(queries).to()), None),
        };
        let output = zeros([SLAB, config.slice_width()]);
        Self {
            config: *config,
            scores,
            slice: seat.slice,
            lacks_sink: (seat.lane > 0) | (piece.part.index > 0),
            queries,
            held,
            factors,
            softmax: (!rules.features.is_pointwise).then(|| new_softmax(rules, SLAB)),
            output: if size_of::<C>() == 1 { in_fours(output) } else { output },
        }
    }

    /// Whether it needs the queries in shared memory no more.
    pub fn holds_queries(&self) -> bool {
        self.held.is_some()
    }

    /// Takes the `block` of this number, whose rows each have a value and then a key.
    pub fn take(&mut self, rows: Smem<C>, block: I32) {
        let steps = self.config.keys / VARIANT_STEP;
        if steps < 2 || self.config.slices > 1 || self.scores.rules.features.is_plain() {
            return self.step(rows, block);
        }
        for step in val(0)..steps {
            self.step(rows.part(0, steps, step), block * steps + step);
        }
    }

    fn step(&mut self, rows: Smem<C>, block: I32) {
        let (Config { value_dim, slices, .. }, depth, keys) =
            (self.config, self.config.depth(), rows.shape()[0]);
        let products = self.products(subslice(rows, rows.shape()[1] - depth, depth));
        let products = self.factors.map_or(products, |factors| products * factors);
        let mut weights = self.scores.apply(products, block);
        if let Some(softmax) = &mut self.softmax {
            let factor = softmax.raise(weights, RESCALE_SLACK);
            weights = softmax.weights(weights);
            if (factor < 1.0).any_in_warp() {
                self.output *= factor;
            }
        }
        let values = subslice(rows, 0, value_dim);
        let values = if slices > 1 { values.part(1, slices, self.slice) } else { values };
        self.output = dot(self.scores.drop_out(weights, block * keys).to(), values, self.output);
    }

    fn products(self, keys: Smem<C>) -> Tile<f32> {
        let none = zeros([SLAB, keys.shape()[0]]);
        if let Some(held) = self.held {
            return dot(held, local_trans(keys), none);
        }
        (0..self.config.depth()).step_by(DEPTH_STEP).fold(none, |sums, first| {
            let queries = local_load(subslice(self.queries, first, DEPTH_STEP));
            dot(queries.to(), local_trans(subslice(keys, first, DEPTH_STEP)), sums)
        })
    }

    /// The normalised output, and the LSE.
    pub fn results(self) -> (Tile<f32>, Tile<f32>) {
        let Some(softmax) = self.softmax else { return (self.output, zeros([SLAB, 1])) };
        let (factor, lse) = self.scores.with_sink(softmax.finish(), self.lacks_sink);
        (self.output * factor, lse)
    }
}

/// The layout in which a `dot` with FP8 has the side that shares the columns of its buffer.
fn in_fours<T: Element>(slab: Tile<T>) -> Tile<T> {
    require_layout(slab, &Layout::new().along(1, 4, 4).along(0, 8, 1))
}

/// FP8 widens to `f16`, whose range is less than that of the queries. So each row is scaled by the power
/// of two that puts its greatest element near 2^14. Gives those rows, and the factors that undo it.
fn into_range(queries: Tile<f32>) -> (Tile<f32>, Tile<f32>) {
    let exponent = queries.abs().reduce_max(1).bitcast::<i32>() & EXPONENT;
    let excess = (exponent - LARGE).max(-ONE + (1 << 23));
    (queries * (-excess + ONE).bitcast::<f32>(), (excess + ONE).bitcast())
}
