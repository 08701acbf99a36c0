//! The notes behind a tensor's scales, which tell what was done to its rows before they were rounded.
//!
//! Each head of each sequence has a record of `f32` words: a mark, the centre's largest magnitude,
//! whether the head is rotated, and then a centre, the signs of the rotation, or both.

use tlx::*;

use crate::problem::Side;
use crate::schedule::div_rem;

/// The rows from which a centre is chosen.
const SAMPLE: usize = 64;

/// Channels are alike if none is this many times as large as their mean, or as small.
const ALIKE: f32 = 3.0;

/// The most words that come before a record's vectors.
const HEADER: usize = 4;

/// A mark and the hash above it make a whole number that an `f32` holds exactly.
const MARK_BITS: u32 = 10;
const HASH_BITS: u32 = 14;
const HASH_FACTOR: u32 = 0x9e37_79b1;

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
    signs: I32,
    head_dim: I32,
    /// The offsets of a jagged tensor, or null.
    bounds: Ptr<i32>,
}

/// The notes on one head of one sequence. Padding has none.
#[derive(Clone, Copy, State)]
pub(super) struct Record {
    notes: Notes,
    words: Ptr<f32>,
    exists: Bool,
    /// The notes' mark, less a hash of where a jagged sequence starts and ends.
    mark: F32,
}

#[tlx::device]
impl Notes {
    pub fn of(self, sequence: I32, batch: I32, head: I32) -> Record {
        let words = self.records + (sequence * self.sequence_stride + head * self.head_stride);
        let exists = !self.records.is_null() & (sequence >= 0) & (sequence < batch);
        let [start, end] = [sequence, sequence + 1].map(|at| {
            (self.bounds + at).load_masked(exists & !self.bounds.is_null(), 0).to::<u32>()
        });
        let hash = ((start * HASH_FACTOR + end) * HASH_FACTOR) >> (32 - HASH_BITS);
        Record { notes: self, words, exists, mark: self.mark - (hash << MARK_BITS).to::<f32>() }
    }

    pub fn has_signs(self) -> Bool {
        self.signs > 0
    }
}

#[tlx::device]
impl Record {
    /// Whether the quantiser wrote it for these rows, or there is none.
    pub fn is_genuine(self) -> Bool {
        self.words.load_masked(self.exists, self.mark) == self.mark
    }

    /// The centre's largest magnitude.
    pub fn peak(self) -> F32 {
        (self.words + 1).load_masked(self.exists, 0.0)
    }

    pub fn is_rotated(self) -> Bool {
        (self.words + 2).load_masked(self.exists & self.notes.has_signs(), 0.0) > 0.0
    }

    /// What was taken off these columns of each row.
    pub fn centre(self, columns: Tile<i32>) -> Tile<f32> {
        self.vector(self.notes.centre, columns, 0.0)
    }

    /// What they were then multiplied by, ahead of the Hadamard matrix.
    pub fn signs(self, columns: Tile<i32>) -> Tile<f32> {
        self.vector(self.notes.signs, columns, 1.0)
    }

    fn vector(self, start: I32, columns: Tile<i32>, other: f32) -> Tile<f32> {
        (self.words + start + columns).load_masked(self.holds(start, columns), other)
    }

    fn holds(self, start: I32, columns: Tile<i32>) -> Tile<bool> {
        self.exists & (start > 0) & (columns < self.notes.head_dim)
    }

    fn write(self, centre: Tile<f32>, is_rotated: Bool, signs: Tile<f32>) {
        let (notes, at) = (self.notes, arange(HEADER));
        let header = select(at.eq(1), centre.abs().reduce_max(1).item(), self.mark);
        let header = select(at.eq(2), select(is_rotated, val(1.0), 0.0), header);
        let length = select(notes.centre > 0, notes.centre, notes.signs);
        (self.words + at).store_masked(header, at < length);
        let columns = arange(centre.shape()[1]).expand_dims(0);
        for (start, vector) in [(notes.centre, centre), (notes.signs, signs)] {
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
    /// If it has records, the rotation is that of the keys, of which a head serves `group` heads.
    keys: Notes,
    group: I32,
}

/// Writes the notes on `x`. Its grid has a CTA for each head of each sequence.
///
/// The centre is each channel's median, or as near to it as leaves three quarters of the sample no
/// larger than they were. So a few rows cannot move it far, whatever they hold, and rows of zeros,
/// which pad a batch, do not count.
///
/// A rotation spreads the rounding errors of large channels over small ones, which large queries then
/// magnify. So a head with a centre is rotated only if its channels are alike, as they came.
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
    let sorted = local_alloc::<bf16>([SAMPLE, head_dim], 1);
    let (sequence, head) = div_rem(program_id(0), heads);
    let (mut centre, mut signs) = (zeros([1, head_dim]), random_signs(head_dim, choice.seed));
    let mut rotates = notes.has_signs();
    if notes.centre > 0 {
        let span = side.span(sequence, batch, head);
        let queries = choice.q.span(sequence, batch, head).len;
        let first = (span.len - queries - choice.window_left).clamp(0, span.len);
        ring.producer().claim().load(x, span.at(first, 0));
        let by_columns = Layout::new().along(1, head_dim, 1);
        let rows = require_layout(local_load(*ring.consumer().wait()), &by_columns).to::<f32>();
        let exists = first + arange(SAMPLE).expand_dims(1) < span.len;
        let is_padding = rows.ne(0.0).to::<i32>().reduce_max(1).eq(0);
        let counts = exists & !is_padding & (rows.abs() < f32::INFINITY);
        local_store(sorted[0], sort_columns(select(counts, rows, f32::INFINITY)).to());
        let finite = counts.to::<i32>().reduce_sum(0);
        let last = (finite - 1).max(0);
        let at = |rank| select(finite < 1, 0.0, local_gather(sorted[0], rank, 0).to::<f32>());
        let [lower, median, upper] = [last / 4, last / 2, last - last / 4].map(at);
        centre = median.max(upper.min(0.0) * 2.0).min(lower.max(0.0) * 2.0);
        centre = shortened(centre, choice.dropped_bits);
        let sizes = at(last - last / 8).max(-at(last / 8));
        let mean = sizes.reduce_sum(1) / head_dim as f32;
        let differs = (sizes > mean * ALIKE) | (sizes * ALIKE < mean);
        rotates &= differs.to::<i32>().reduce_max(1).item() == 0;
    }
    if choice.keys.has_signs() {
        let keys = choice.keys.of(sequence, batch, div_rem(head, choice.group).0);
        (signs, rotates) = (keys.signs(arange(head_dim).expand_dims(0)), keys.is_rotated());
    }
    notes.of(sequence, batch, head).write(centre, rotates, signs);
}

/// Puts each in rising order, by a bitonic network.
fn sort_columns(x: Tile<f32>) -> Tile<f32> {
    let count = x.shape()[0];
    let mut rows = Vec::from_iter((0..count).map(|row| x.slice([row, 0], x.shape().with(0, 1))));
    for run in (1..=count.ilog2()).map(|bits| 1usize << bits) {
        for apart in (0..run.ilog2()).rev().map(|bits| 1 << bits) {
            for row in (0..count).filter(|row| row & apart == 0) {
                let (low, high) =
                    if row & run == 0 { (row, row + apart) } else { (row + apart, row) };
                (rows[low], rows[high]) = (rows[low].min(rows[high]), rows[low].max(rows[high]));
            }
        }
    }
    concat(&rows, 0)
}

/// The nearest numbers whose last `bits` are zeros.
fn shortened(x: Tile<f32>, bits: U32) -> Tile<f32> {
    (((x.bitcast::<u32>() + ((val(1u32) << bits) >> 1)) >> bits) << bits).bitcast()
}

/// 1 or -1 for each column, by the top bit of a hash.
fn random_signs(columns: usize, seed: U32) -> Tile<f32> {
    let mix = |x: Tile<u32>| (x ^ (x >> 16)) * 0x045d_9f3b;
    let hash = mix(mix(mix(arange(columns).to::<u32>() + seed * 256)));
    1.0 - (hash >> 31).to::<f32>().expand_dims(0) * 2.0
}
