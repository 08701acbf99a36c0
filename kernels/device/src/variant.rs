//! What sets one kind of attention apart from another.

use std::ops::Range;

use tlx::*;

use crate::manner::Manner;
use crate::sparse::survey;
use crate::variants::BiasMap;
use crate::{Area, At, Sequence, Strip, Vectors, Visit};

/// A kind of attention. Its fields are launch arguments, and each method has a default, which costs
/// nothing. `docs/variants.md` is the manual.
///
/// Every variant also obeys the causal mask and the window that a launch chooses. Its methods run on
/// whole blocks, so they also meet hidden positions and those past the end of a sequence. One that
/// combines the scores of a block, as a sum over its keys would, is refused.
///
/// A tuple of 2 to 5 variants is a variant, with the fields of all. It changes the scores by each in
/// turn, and shows a key if all do.
#[allow(unused_variables)]
pub trait Variant: Copy + Parameter + State {
    /// Changes each `score`, which is `scale * q·k`. The backward pass is derived from it, unless
    /// [`with_slopes`] states the derivative. A result below -10^7, such as -1e9, hides its key.
    fn score(self, score: Tile<f32>, at: At) -> Tile<f32> {
        score
    }

    /// The positive unit in which [`score`](Self::score) takes and gives its scores. The kernels
    /// fold it into products that they need anyway, and `scale` itself costs none at all.
    fn unit(self, scale: F32) -> F32 {
        val(1.0)
    }

    /// Turns each changed score into its weight, in place of the softmax.
    fn activation(self, score: Tile<f32>, at: At) -> Option<Tile<f32>> {
        None
    }

    /// A softmax of one's own: gives each score's weight and its share of the row's divisor, where the
    /// usual one gives `(power, power)`. Shares are not negative.
    ///
    /// `power` is `e^score` and `one` is 1, both times a factor that keeps them in range. The results
    /// must scale with it, so write each constant term as a multiple of `one`.
    fn normalise(self, power: Tile<f32>, one: Tile<f32>) -> Option<(Tile<f32>, Tile<f32>)> {
        None
    }

    /// A logit that takes part in each row's softmax, but has no value.
    fn sink(self, sequence: Sequence) -> Option<F32> {
        None
    }

    /// Multiplies each weight by a factor, after the normalisation. A factor that depends on the
    /// weight or on a [`Learned`](crate::Learned) is refused.
    fn dropout(self, weights: Tile<f32>, at: At) -> Tile<f32> {
        weights
    }

    /// [`dropout`](Self::dropout) without [`kept_scale`](Self::kept_scale). The forward pass applies
    /// that to its output, as a weight of exactly 1 would lose bits by it.
    #[doc(hidden)]
    fn unscaled_dropout(self, weights: Tile<f32>, at: At) -> Tile<f32> {
        self.dropout(weights, at)
    }

    /// The factor that `dropout` puts on every weight that it keeps.
    #[doc(hidden)]
    fn kept_scale(self) -> Option<F32> {
        None
    }

    /// Whether each query sees each key. That is enough for the kernels to skip the blocks that it
    /// hides, and not to mask those that it shows. The methods below say so by hand instead.
    fn visible(self, at: At) -> Option<Tile<bool>> {
        None
    }

    /// Whether all of `area` is certain to be [visible](Self::visible), so that it needs no mask.
    fn all_visible(self, area: Area) -> Bool {
        val(false)
    }

    /// The first and the last key that any query of `area` may see. The forward pass skips the
    /// blocks outside them.
    fn keys(self, area: Area) -> Option<(I32, I32)> {
        None
    }

    /// The first and the last query that may see any key of `area`. The backward pass skips the
    /// blocks outside them.
    fn queries(self, area: Area) -> Option<(I32, I32)> {
        None
    }

    /// Makes a tile visit a list of blocks in place of a range, and gives the numbers of the list's
    /// entries, which are not negative. It must have every block in which a score is
    /// [visible](Self::visible); without that method, the list itself is the mask.
    ///
    /// No block may be listed twice for one head. For a deterministic backward pass, entries must
    /// rise by block and then by member.
    fn list(self, strip: Strip) -> Option<Range<I32>> {
        None
    }

    /// The block at one `entry` of a [list](Self::list). Each role asks at each step, so it should
    /// take little more than one load.
    fn visit(self, strip: Strip, entry: I32) -> Visit {
        Visit::new(entry)
    }

    /// Changes whole queries, before their products. It may mix the elements of a row, but not the rows.
    /// The backward pass is [derived](pull_back) from it, as from the next two.
    fn query(self, queries: Tile<f32>, at: Vectors) -> Tile<f32> {
        queries
    }

    /// Changes whole keys, before their products.
    fn key(self, keys: Tile<f32>, at: Vectors) -> Tile<f32> {
        keys
    }

    /// Changes whole outputs. The backward pass then repeats the forward one, for what they were.
    fn output(self, outputs: Tile<f32>, at: Vectors) -> Tile<f32> {
        outputs
    }

    /// A bias that Hopper's forward pipeline brings by TMA, and adds before [`score`](Self::score).
    #[doc(hidden)]
    fn staged_bias(self) -> Option<BiasMap> {
        None
    }

    /// Whether a head's sequences read one large table, which stays in L2 if they are taken together.
    #[doc(hidden)]
    fn ties_sequences(self) -> Option<Bool> {
        None
    }

    /// Brings to L2 what a backward pass will read of such a table for the scores `at` some places.
    #[doc(hidden)]
    fn prefetch(self, at: At) {}

    #[doc(hidden)]
    fn manner(self) -> Manner {
        Manner::of(self)
    }

    /// What [`visible`](Self::visible) shows of each `block` of `at`, which is one block high.
    #[doc(hidden)]
    fn survey(self, at: At, block: [usize; 2]) -> Option<Bounds> {
        survey::derive(self, at, block)
    }
}

/// Full, causal or sliding-window attention, as chosen at launch.
#[derive(Clone, Copy, Parameter, State)]
pub struct Plain;

impl Variant for Plain {}
