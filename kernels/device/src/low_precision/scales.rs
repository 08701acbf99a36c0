//! What the forward pipelines read of their inputs' scales and notes, for each block.
//!
//! FP8's scales of Q and K join the factor on the scores. Those of V join the weights, as a shift of
//! the softmax, so the output is not rescaled when a block has another scale than the last.
//!
//! A fault in either makes that factor NaN, and leaves a complaint for the host.

use std::f32::consts::LOG2_E;

use tlx::*;

use super::SCALED_ROWS;
use super::notes::{BlockNotes, Choices, Notes, Summary, first_block, seal};
use super::watch::Watch;
use crate::guard::{complaint, raise};
use crate::problem::{Side, Span};
use crate::rules::Rules;
use crate::work::Work;
use crate::{Problem, Variant};

/// A smaller scale counts as this, so that the ratio of two stays finite.
pub(super) const LEAST_SCALE: f32 = 1.0 / (1u128 << 64) as f32;

/// Between scales further apart than this power of two, a row's sum would vanish or overflow. The
/// row is then NaN.
const WIDEST_GAP: f32 = 100.0;

/// The kinds of complaint, as the host numbers them.
const DROWNED: usize = 0;
const NEGATIVE: usize = 1;
const NOT_GENUINE: usize = 2;

/// The launch arguments that scale Q, K and V in FP8.
#[derive(Clone, Copy, Parameter, State)]
pub(super) struct Scales {
    q: Strided,
    k: Strided,
    v: Strided,
    /// Those of the queries that [`requantise`](super::requantise) wrote.
    restored: Strided,
}

/// The launch arguments about the notes of Q, K and V.
#[derive(Clone, Copy, Parameter, State)]
pub(super) struct AllNotes {
    q_notes: Notes,
    pub k_notes: Notes,
    pub v_notes: Notes,
    /// The queries' own, or those that `requantise` wrote.
    pub q_shifts: Notes,
    /// What the queries have been multiplied by since their shifts were taken.
    pub sign: F32,
    /// Whether `requantise` wrote all queries, and not only those with centres.
    restores_all: Bool,
    alarm_word: Ptr<i64>,
}

/// A scale for each block of each head of each sequence. A stride of 0 repeats one.
#[derive(Clone, Copy, Parameter, State)]
pub(super) struct Strided {
    scales: Ptr<f32>,
    sequence_stride: I32,
    head_stride: I32,
    block_stride: I32,
}

/// The scales of one head of one sequence.
#[derive(Clone, Copy, State)]
pub(super) struct Run {
    first: Ptr<f32>,
    stride: I32,
}

#[tlx::device]
impl Run {
    pub fn new(of: Strided, side: Side, sequence: I32, span: Span) -> Self {
        let start = sequence * of.sequence_stride + span.head * of.head_stride;
        let first = of.scales + (start + first_block(side, sequence, span) * of.block_stride);
        Self { first, stride: of.block_stride }
    }

    pub fn load(self, row: I32, exists: Bool) -> F32 {
        let block = (row.to::<u32>() / SCALED_ROWS).to::<i32>();
        (self.first + block * self.stride).load_masked(exists, 1.0)
    }
}

/// What turns a product of unscaled numbers into the unit of [the softmax](super::softmax).
pub(super) fn per_product<V: Variant>(rules: Rules<V>) -> F32 {
    rules.problem.scale * if rules.features.transforms { rules.unit().recip() } else { val(LOG2_E) }
}

/// The scales and the notes of the inputs. The tensor cores apply MXFP8's scales, so it has none here.
#[derive(Clone, Copy, State)]
pub(super) struct Inputs {
    pub problem: Problem,
    pub scales: Option<Scales>,
    pub notes: AllNotes,
}

/// What a block of queries has.
#[derive(Clone, Copy, State)]
pub(super) struct QueryScale {
    /// With [`per_product`] in it.
    pub scale: F32,
    /// Whether its data is that which `requantise` wrote.
    pub is_restored: Bool,
}

/// The scales and the notes of a tile's keys and values.
#[derive(Clone, Copy, State)]
pub(super) struct KeyScales {
    runs: Option<[Run; 2]>,
    notes: [BlockNotes; 2],
    seal: I32,
    has_keys: Bool,
    alarm_word: Ptr<i64>,
}

#[tlx::device]
impl Inputs {
    /// For the block that has the tile's query `row`.
    pub fn queries<V: Variant>(self, rules: Rules<V>, work: Work, row: I32) -> QueryScale {
        let (Self { problem, notes, .. }, sequence) = (self, work.sequence);
        let exists = (work.k.len > 0) & (row < work.out.len);
        let keys = notes.k_notes.record(
            select(notes.q_notes.has_shifts(), sequence, -1),
            problem.batch,
            work.k.head,
        );
        let own = notes.q_notes.first(problem.q, sequence, work.q()).at(row);
        let summary = own.summary(seal(work.out, keys.fingerprint()), exists);
        let is_restored = exists & (notes.restores_all | summary.choices.has_centre());
        let load =
            |of: Strided, is_due| Run::new(of, problem.q, sequence, work.out).load(row, is_due);
        let scale = self.scales.map_or(val(1.0), |all| load(all.q, exists));
        let restored = self.scales.map_or(val(1.0), |all| load(all.restored, is_restored));
        let one = verify(notes.alarm_word, [(0, scale, summary.of_no_keys())]);
        QueryScale {
            scale: per_product(rules) * select(is_restored, restored, scale) * one,
            is_restored,
        }
    }

    pub fn keys(self, work: Work) -> KeyScales {
        let (side, AllNotes { k_notes, v_notes, alarm_word, .. }) = (self.problem.k, self.notes);
        let run = |of| Run::new(of, side, work.sequence, work.k);
        KeyScales {
            runs: self.scales.map(|all| [all.k, all.v].map(run)),
            notes: [k_notes, v_notes].map(|of| of.first(side, work.sequence, work.k)),
            seal: seal(work.k.with_len(work.allotted_keys), val(0)),
            has_keys: work.k.len > 0,
            alarm_word,
        }
    }
}

/// Gives 1, or NaN after a complaint about one of these inputs.
#[tlx::device]
pub(super) fn verify<const N: usize>(
    alarm_word: Ptr<i64>,
    inputs: [(usize, F32, Summary); N],
) -> F32 {
    let faults = inputs.into_iter().flat_map(|(input, scale, summary)| {
        let all = [
            (DROWNED, summary.is_drowned),
            (NEGATIVE, scale < 0.0),
            (NOT_GENUINE, !summary.is_genuine),
        ];
        all.map(|(kind, is_due)| (input, kind, is_due))
    });
    let faults = Vec::from_iter(faults);
    let has_fault = faults.iter().fold(val(false), |any, fault| any | fault.2);
    if has_fault {
        let complaints = faults
            .iter()
            .map(|&(input, kind, is_due)| complaint(full([1], is_due), input, kind, zeros([1])));
        raise(alarm_word, complaints.fold(zeros([1]), Tile::max).item());
    }
    select(has_fault, f32::NAN, val(1.0))
}

/// The scales and the summaries of a block of keys and of its values.
pub(super) type Loaded = ([F32; 2], [Summary; 2]);

#[tlx::device]
impl KeyScales {
    /// Loads those of the key and of the value at `row`. Call it well before they are needed.
    pub fn load(self, row: I32) -> Loaded {
        let scales =
            self.runs.map_or([val(1.0); 2], |runs| runs.map(|it| it.load(row, self.has_keys)));
        (scales, self.notes.map(|it| it.at(row).summary(self.seal, self.has_keys)))
    }

    /// The keys' scale, and the rest. `unit` follows the values' scale, as a power of two, from 0.
    pub fn block(self, loaded: Loaded, unit: &mut F32, watch: Watch) -> (F32, BlockScales) {
        let ([of_keys, of_values], [keys, values]) = loaded;
        let one =
            verify(self.alarm_word, [(1, of_keys, keys), (2, of_values, values.of_no_keys())]);
        let choices = [keys.choices, values.choices];
        let mut scales = BlockScales { choices, ..BlockScales::unscaled().again(watch) };
        if self.runs.is_some() {
            let before = std::mem::replace(unit, at_least(of_values, LEAST_SCALE).log2());
            let power = *unit - before;
            let growth = [power, select(power < -WIDEST_GAP, f32::NAN, power.exp2())];
            scales = BlockScales { growth, watch: watch.after(power), choices };
        }
        (of_keys * one, scales)
    }
}

/// The factor on a block's products, from the product of all that scales them.
pub(super) fn factor(scales: F32) -> F32 {
    // Zero times a hidden score would be NaN.
    at_least(scales, f32::MIN_POSITIVE)
}

/// What a block does to the softmax, whatever the queries.
#[derive(Clone, Copy, State)]
pub(super) struct BlockScales {
    /// The values' scale divided by the previous block's: its log2, and the ratio itself.
    pub growth: [F32; 2],
    pub watch: Watch,
    /// Those of the keys, and those of the values.
    pub choices: [Choices; 2],
}

#[tlx::device]
impl BlockScales {
    pub const FIELDS: usize = 8;

    pub fn unscaled() -> Self {
        let (watch, choices) =
            (Watch { ample: val(0.0), floor: val(0.0) }, [Choices::uncentred(); 2]);
        Self { growth: [val(0.0), val(1.0)], watch, choices }
    }

    /// For a block that has the same scales and notes as this one.
    pub fn again(self, watch: Watch) -> Self {
        Self { growth: [val(0.0), val(1.0)], watch, ..self }
    }

    pub fn write(self, to: Smem<f32>) {
        let Self { growth, watch, choices } = self;
        let [keys, values] = choices.map(|it| it.0.bitcast::<f32>());
        let fields = [growth[0], growth[1], watch.ample, watch.floor, keys, values];
        for (at, field) in fields.into_iter().enumerate() {
            local_store(to.slice([at], [1]), full([1], field));
        }
    }

    pub fn read(from: Smem<f32>) -> Self {
        let field = |at: usize| local_load(from.slice([at], [1])).item();
        let (growth, watch) = ([field(0), field(1)], Watch { ample: field(2), floor: field(3) });
        Self { growth, watch, choices: [4, 5].map(|at| Choices(field(at).bitcast())) }
    }
}

/// A NaN stays one, which `max` would not let it.
#[tlx::device]
fn at_least(x: F32, least: f32) -> F32 {
    select(x < least, least, x)
}
