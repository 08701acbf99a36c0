//! The notes behind a tensor's scales, which tell what was done to its rows before they were rounded.
//!
//! Each head of each sequence has a record of `f32` words: a mark, the centre's largest magnitude,
//! and then a centre, the factors of a rotation, or both.

use tlx::*;

use crate::problem::Side;
use crate::schedule::div_rem;

/// The rows from which a centre is chosen.
const SAMPLE: usize = 64;

/// The most by which a channel is raised to match the widest, as a power of two.
const MOST_GAIN: i32 = 3;

/// The most words that come before a record's vectors.
const HEADER: usize = 4;

const MANTISSA_BITS: usize = 23;

/// Where the records lie, and how each is laid out.
#[derive(Clone, Copy, Parameter, State)]
pub(super) struct Notes {
    /// Null if there are none.
    records: Ptr<f32>,
    sequence_stride: I32,
    head_stride: I32,
    /// It is negative, so no scale passes for it.
    mark: F32,
    /// Where each vector starts in a record, or 0 if it is not there.
    centre: I32,
    factors: I32,
    head_dim: I32,
}

/// The notes on one head of one sequence. Padding has none.
#[derive(Clone, Copy, State)]
pub(super) struct Record {
    notes: Notes,
    words: Ptr<f32>,
    exists: Bool,
}

#[tlx::device]
impl Notes {
    pub fn of(self, sequence: I32, batch: I32, head: I32) -> Record {
        let words = self.records + (sequence * self.sequence_stride + head * self.head_stride);
        let exists = !self.records.is_null() & (sequence >= 0) & (sequence < batch);
        Record { notes: self, words, exists }
    }

    pub fn has_factors(self) -> Bool {
        self.factors > 0
    }
}

#[tlx::device]
impl Record {
    /// Whether the quantiser wrote it, or there is none.
    pub fn is_genuine(self) -> Bool {
        self.words.load_masked(self.exists, self.notes.mark) == self.notes.mark
    }

    /// The centre's largest magnitude.
    pub fn peak(self) -> F32 {
        (self.words + 1).load_masked(self.exists, 0.0)
    }

    /// What was taken off these columns of each row.
    pub fn centre(self, columns: Tile<i32>) -> Tile<f32> {
        self.vector(self.notes.centre, columns, 0.0)
    }

    /// What they were then multiplied by, ahead of the Hadamard matrix: signed powers of two.
    pub fn factors(self, columns: Tile<i32>) -> Tile<f32> {
        self.vector(self.notes.factors, columns, 1.0)
    }

    fn vector(self, start: I32, columns: Tile<i32>, other: f32) -> Tile<f32> {
        (self.words + start + columns).load_masked(self.holds(start, columns), other)
    }

    fn holds(self, start: I32, columns: Tile<i32>) -> Tile<bool> {
        self.exists & (start > 0) & (columns < self.notes.head_dim)
    }

    fn write(self, centre: Tile<f32>, factors: Tile<f32>) {
        let (notes, at) = (self.notes, arange(HEADER));
        let header = select(at.eq(1), centre.abs().reduce_max(1).item(), notes.mark);
        let length = select(notes.centre > 0, notes.centre, notes.factors);
        (self.words + at).store_masked(header, at < length);
        let columns = arange(centre.shape()[1]).expand_dims(0);
        for (start, vector) in [(notes.centre, centre), (notes.factors, factors)] {
            (self.words + start + columns).store_masked(vector, self.holds(start, columns));
        }
    }
}

/// How [`annotate`] chooses a centre and a rotation.
#[derive(Clone, Copy, Parameter, State)]
struct Choice {
    /// The sample starts at the first row that these queries see through this window.
    q: Side,
    window_left: I32,
    /// The last bits of an `f32` that the centre does without.
    dropped_bits: U32,
    seed: U32,
    /// If it has records, the factors undo those of the keys, of which a head serves `group` heads.
    keys: Notes,
    group: I32,
}

/// Writes the notes on `x`. Its grid has a CTA for each head of each sequence.
///
/// The centre is each channel's median, or as near to it as leaves three quarters of the sample no
/// larger than they were. So a few rows cannot move it far, whatever they hold.
///
/// A rotation spreads the rounding errors of wide channels over narrow ones, which large queries may
/// then magnify. So the factors of centred rows also make their channels about equally wide.
#[tlx::kernel]
pub fn annotate(
    head_dim: &usize,
    x: Desc<bf16>,
    side: Side,
    batch: I32,
    heads: I32,
    notes: Notes,
    choice: Choice,
) {
    let head_dim = *head_dim;
    num_warps(head_dim / 32);
    export_constant("head_dim", head_dim);
    export_constant("tile_rows", SAMPLE);
    let ring = Ring::new(local_alloc([SAMPLE, head_dim], 1), 1);
    let (sequence, head) = div_rem(program_id(0), heads);
    let (mut centre, mut factors) = (zeros([1, head_dim]), random_signs(head_dim, choice.seed));
    if notes.centre > 0 {
        let span = side.span(sequence, batch, head);
        let queries = choice.q.span(sequence, batch, head).len;
        let first = (span.len - queries - choice.window_left).clamp(0, span.len);
        ring.producer().claim().load(x, span.at(first, 0));
        let by_columns = Layout::new().along(1, head_dim, 1);
        let rows = require_layout(local_load(*ring.consumer().wait()), &by_columns).to::<f32>();
        let exists = first + arange(SAMPLE).expand_dims(1) < span.len;
        let counts = exists & (rows.abs() < f32::INFINITY);
        let (sample, size) = (select(counts, rows, f32::NAN), count(counts));
        let quarter = size / 4;
        let sign = select(count(sample.gt(0.0)) > quarter, full([1, head_dim], 1.0), -1.0);
        let [median, quartile] =
            [size / 2 + 1, size - quarter].map(|it| reached_by(sample * sign, it));
        centre = shortened(median.min(quartile * 2.0) * sign, choice.dropped_bits);
        if notes.has_factors() {
            factors *= gains(reached_by((sample - centre).abs(), quarter + 1));
        }
    }
    if choice.keys.has_factors() {
        let keys = choice.keys.of(sequence, batch, div_rem(head, choice.group).0);
        factors = 1.0 / keys.factors(arange(head_dim).expand_dims(0));
    }
    notes.of(sequence, batch, head).write(centre, factors);
}

/// For each column.
fn count(mask: Tile<bool>) -> Tile<i32> {
    mask.to::<i32>().reduce_sum(0)
}

/// For each column, the largest `bf16` that `rows` of its elements reach, or 0. It goes bit by bit.
#[tlx::device]
fn reached_by(sample: Tile<f32>, rows: Tile<i32>) -> Tile<f32> {
    let mut bits = zeros::<i32>(rows.shape());
    for bit in (val(16)..31).rev() {
        let higher = bits | (val(1) << bit);
        bits = select(count(sample >= higher.bitcast::<f32>()) >= rows.max(1), higher, bits);
    }
    select(bits.bitcast::<f32>() < f32::MIN_POSITIVE, 0.0, bits.bitcast::<f32>())
}

/// The nearest numbers whose last `bits` are zeros.
fn shortened(x: Tile<f32>, bits: U32) -> Tile<f32> {
    (((x.bitcast::<u32>() + ((val(1u32) << bits) >> 1)) >> bits) << bits).bitcast()
}

/// The powers of two that take each width nearest to the largest, without passing it.
fn gains(widths: Tile<f32>) -> Tile<f32> {
    let bits = widths.bitcast::<i32>();
    let exponents = ((bits.reduce_max(1) - bits) >> MANTISSA_BITS).min(MOST_GAIN);
    ((exponents + 127) << MANTISSA_BITS).bitcast()
}

/// 1 or -1 for each column, by the top bit of a hash.
fn random_signs(columns: usize, seed: U32) -> Tile<f32> {
    let mix = |x: Tile<u32>| (x ^ (x >> 16)) * 0x045d_9f3b;
    let hash = mix(mix(mix(arange(columns).to::<u32>() + seed * 256)));
    1.0 - (hash >> 31).to::<f32>().expand_dims(0) * 2.0
}
