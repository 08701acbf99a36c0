//! The notes behind a tensor's scales, which tell what was done to its rows before they were rounded.
//!
//! A head of a sequence has a few centres, and each row has lost one of them or none. That is its
//! *choice*: 0 for none, or the centre's number from 1. The notes of a head are words, in these parts:
//!
//! | Part      | For each | Holds                                                               |
//! |-----------|----------|---------------------------------------------------------------------|
//! | summaries | block    | the set of its rows' choices, and a seal that ties it to its place  |
//! | choices   | row      | its choice, in 4 bits                                               |
//! | records   | sequence | where each centre starts to serve, the rotation, and the centres    |
//! | shifts    | query    | its product with each centre of the keys                            |
//!
//! Scales are floats to their users, so no word but a shift looks like a NaN.

use tlx::*;

use super::SCALED_ROWS;
use crate::problem::{Side, Span};
use crate::schedule::first_slot;

/// The most that a head of a sequence has.
pub(super) const CENTRES: usize = 4;

/// No block has this number.
pub(super) const NEVER: i32 = 1 << 30;

const CHOICE_BITS: usize = 4;
const CHOICES_IN_WORD: usize = 32 / CHOICE_BITS;

/// In a summary, above the choices: the rows share an offset for which no centre was left.
const DROWNED: i32 = 1 << (CENTRES + 1);
const SEAL_SHIFT: usize = 8;

// The words of a record. Those before are the first block that each centre serves.
const FIRST_DROWNED: usize = CENTRES;
const IS_ROTATED: usize = CENTRES + 1;
/// In two halves.
const SEED: usize = CENTRES + 2;
const FINGERPRINT: usize = CENTRES + 4;
/// The centres follow it. Its last words are spare.
const HEADER: usize = 16;

/// Where the notes lie.
#[derive(Clone, Copy, Parameter, State)]
pub(crate) struct Notes {
    /// Null if there are none.
    words: Ptr<i32>,
    batch_stride: I32,
    head_stride: I32,
    /// From a record to the next sequence's.
    record_stride: I32,
    /// Where each part starts among a head's words, or 0 if it is not there.
    choices: I32,
    records: I32,
    shifts: I32,
    head_dim: I32,
}

#[tlx::device]
impl Notes {
    /// Padding has none.
    pub(super) fn record(self, sequence: I32, batch: I32, head: I32) -> Record {
        let start = sequence * self.record_stride + head * self.head_stride + self.records;
        let exists = (self.records > 0) & (sequence >= 0) & (sequence < batch);
        Record { words: self.words + start, exists, head_dim: self.head_dim }
    }

    /// By the indices of its scale.
    pub(super) fn slot(self, [batch, head, block]: [I32; 3]) -> BlockNotes {
        BlockNotes { notes: self, head: batch * self.batch_stride + head * self.head_stride, block }
    }

    /// Those on the first block of `span`.
    pub(super) fn first(self, side: Side, sequence: I32, span: Span) -> BlockNotes {
        self.slot([span.batch, span.head, first_block(side, sequence, span)])
    }

    pub(super) fn has_shifts(self) -> Bool {
        self.shifts > 0
    }
}

/// The number of a sequence's first block, along the scales' axis of blocks.
pub(super) fn first_block(side: Side, sequence: I32, span: Span) -> I32 {
    select(side.is_jagged(), first_slot(span.end - span.len, sequence, SCALED_ROWS), 0)
}

/// A hash of where a sequence lies, and for queries with shifts of their keys' `fingerprint`.
pub(super) fn seal(span: Span, fingerprint: I32) -> I32 {
    let mixed =
        mix(mix(mix(span.len.to::<u32>()) + span.end.to::<u32>()) + fingerprint.to::<u32>());
    (mixed >> (SEAL_SHIFT + 2)).to::<i32>() | 1
}

pub(super) fn mix<K: Kind<With<Scalar> = K> + Kind<With<K> = K>>(
    x: Value<u32, K>,
) -> Value<u32, K> {
    (x ^ (x >> 16)) * 0x045d_9f3b
}

/// A set of choices, with a bit for each.
#[derive(Clone, Copy, State)]
pub(super) struct Choices(pub I32);

#[tlx::device]
impl Choices {
    /// Those of a block in which no row has lost a centre.
    pub fn uncentred() -> Self {
        Self(val(1))
    }

    pub fn has(self, choice: I32) -> Bool {
        ((self.0 >> choice) & 1) == 1
    }

    pub fn has_centre(self) -> Bool {
        self.0 > 1
    }

    pub fn is_mixed(self) -> Bool {
        (self.0 & (self.0 - 1)) != 0
    }
}

/// What the notes say of a whole block.
#[derive(Clone, Copy, State)]
pub(super) struct Summary {
    pub choices: Choices,
    /// Whether the quantiser wrote it for these rows, or there are no notes.
    pub is_genuine: Bool,
    pub is_drowned: Bool,
}

impl Summary {
    /// For rows that are not keys, whose offsets drown nothing.
    pub fn of_no_keys(self) -> Self {
        Self { is_drowned: val(false), ..self }
    }
}

/// The notes on one block.
#[derive(Clone, Copy, State)]
pub(super) struct BlockNotes {
    notes: Notes,
    /// Where those of its head start.
    head: I32,
    block: I32,
}

#[tlx::device]
impl BlockNotes {
    /// Those on the block that has `row`, counted from this one's first.
    pub fn at(self, row: I32) -> Self {
        Self { block: self.block + (row.to::<u32>() / SCALED_ROWS).to::<i32>(), ..self }
    }

    /// Reads nothing unless the block `exists`.
    pub fn summary(self, seal: I32, exists: Bool) -> Summary {
        let (words, plain) = (self.notes.words, (seal << SEAL_SHIFT) | 1);
        let word = (words + (self.head + self.block)).load_masked(exists & !words.is_null(), plain);
        let choices = Choices((word & (DROWNED - 1)).max(1));
        let is_whole = (self.notes.choices > 0) | !choices.has_centre();
        let is_genuine = ((word >> SEAL_SHIFT) == seal) & is_whole;
        let choices = Choices(select(is_genuine, choices.0, 1));
        Summary { choices, is_genuine, is_drowned: is_genuine & ((word & DROWNED) != 0) }
    }

    pub fn write_summary(self, choices: Choices, seal: I32, is_drowned: Bool) {
        let word = (seal << SEAL_SHIFT) | select(is_drowned, DROWNED, 0) | choices.0;
        let words = self.notes.words;
        (words + (self.head + self.block)).store_masked(word, !words.is_null());
    }

    /// The choice of each of these `rows`, or 0 unless the block `has_centre`.
    pub fn choices(self, rows: Tile<i32>, has_centre: Bool) -> Tile<i32> {
        let words = (self.choice_words() + rows / CHOICES_IN_WORD).load_masked(has_centre, 0);
        ((words >> (rows % CHOICES_IN_WORD * CHOICE_BITS)) & 7).min(CENTRES)
    }

    /// Applies `change` to runs of the columns of `tile`, which stand for the block's rows from
    /// `first` on. It also gets which of them have made this `choice`.
    pub fn by_choice(
        self,
        (tile, first): (Tile<f32>, I32),
        choice: I32,
        change: impl Fn(Tile<f32>, Tile<bool>) -> Tile<f32>,
    ) -> Tile<f32> {
        let (shape, words) = (tile.shape(), self.choice_words() + first / CHOICES_IN_WORD);
        let places = full([1, 1], 7) << (arange(CHOICES_IN_WORD).expand_dims(0) * CHOICE_BITS);
        let run = |word: usize| {
            let differences = (words + word).load() ^ (choice * 0x1111_1111);
            let part = tile.slice([0, word * CHOICES_IN_WORD], shape.with(1, CHOICES_IN_WORD));
            change(part, (places & differences).eq(0))
        };
        concat(&Vec::from_iter((0..shape[1] / CHOICES_IN_WORD).map(run)), 1)
    }

    /// Writes a choice for each row, or zeros.
    pub fn write_choices(self, choices: Option<Tile<i32>>) {
        let count = SCALED_ROWS / CHOICES_IN_WORD;
        let words = choices.map_or(zeros([count, 1]), |choices| {
            let places = arange(CHOICES_IN_WORD).expand_dims(0) * CHOICE_BITS;
            (choices.reshape([count, CHOICES_IN_WORD]) << places).reduce_sum(1)
        });
        let at = self.choice_words() + arange(count).expand_dims(1);
        at.store_masked(words, self.notes.choices > 0);
    }

    /// Where the products of these `rows` with the keys' centres lie, for each one's `choice`.
    pub fn shifts(self, choice: Tile<i32>, rows: Tile<i32>) -> PtrTile<i32> {
        let start = self.head + self.notes.shifts + self.block * (CENTRES * SCALED_ROWS);
        self.notes.words + start + ((choice - 1) * SCALED_ROWS + rows)
    }

    fn choice_words(self) -> Ptr<i32> {
        let start = self.block * (SCALED_ROWS / CHOICES_IN_WORD);
        self.notes.words + (self.head + self.notes.choices + start)
    }
}

/// The notes on one head of one sequence.
#[derive(Clone, Copy, State)]
pub(super) struct Record {
    words: Ptr<i32>,
    exists: Bool,
    head_dim: I32,
}

/// A record's words before its centres.
#[derive(Clone, Copy, State)]
pub(super) struct Header {
    /// The first block that each centre serves, and then the first that is drowned.
    pub firsts: Tile<i32>,
    pub is_rotated: Bool,
    pub seed: U32,
    pub fingerprint: U32,
}

#[tlx::device]
impl Header {
    pub fn new(is_rotated: Bool, seed: U32) -> Self {
        Self { firsts: full([2 * HEADER], NEVER), is_rotated, seed, fingerprint: val(0u32) }
    }
}

#[tlx::device]
impl Record {
    /// How many centres serve this `block` of the sequence.
    pub fn centres_at(self, block: I32) -> I32 {
        let serves = |centre| (self.word(centre, NEVER) <= block).to::<i32>();
        (0..CENTRES).map(serves).fold(val(0), |count, one| count + one)
    }

    pub fn centres(self) -> I32 {
        self.centres_at(val(NEVER - 1))
    }

    pub fn is_drowned_at(self, block: I32) -> Bool {
        self.word(FIRST_DROWNED, NEVER) <= block
    }

    pub fn is_rotated(self) -> Bool {
        self.word(IS_ROTATED, 0) > 0
    }

    /// A hash of the centres and the rotation.
    pub fn fingerprint(self) -> I32 {
        self.word(FINGERPRINT, 0)
    }

    pub fn seed(self) -> U32 {
        (self.word(SEED, 0) | (self.word(SEED + 1, 0) << 16)).to()
    }

    /// What was taken off these columns of the rows that have made this `choice`.
    pub fn centre(self, choice: I32, columns: Tile<i32>) -> Tile<f32> {
        let (at, is_there) = self.centre_words(choice, columns);
        at.load_masked(is_there, 0).bitcast()
    }

    pub fn write_centre(self, choice: I32, centre: Tile<f32>) {
        let (at, is_there) = self.centre_words(choice, arange(centre.shape()[1]).expand_dims(0));
        at.store_masked(centre.bitcast(), is_there);
    }

    /// `spare` words follow the centres, and become zeros.
    pub fn write_header(self, header: Header, spare: I32) {
        let Header { firsts, is_rotated, seed, fingerprint } = header;
        let fingerprint = select(is_rotated, mix(mix(fingerprint + 1) + seed), fingerprint) >> 2;
        let words = [is_rotated.to::<u32>(), seed & 0xffff, seed >> 16, fingerprint];
        let at = arange(2 * HEADER);
        let place = |all, (index, word): (usize, U32)| select(at.eq(index), word.to::<i32>(), all);
        let all = (IS_ROTATED..).zip(words).fold(select(at <= FIRST_DROWNED, firsts, 0), place);
        let beyond = select(at < HEADER, 0, self.head_dim * CENTRES);
        (self.words + (at + beyond)).store_masked(all, at < spare + HEADER);
    }

    fn centre_words(self, choice: I32, columns: Tile<i32>) -> (PtrTile<i32>, Tile<bool>) {
        let at = self.words + ((choice - 1) * self.head_dim + HEADER) + columns;
        (at, self.exists & (choice > 0) & (columns < self.head_dim))
    }

    fn word(self, at: usize, other: i32) -> I32 {
        (self.words + at).load_masked(self.exists, other)
    }
}
