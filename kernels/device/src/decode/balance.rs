//! How the blocks of all sequences are shared out evenly, from lengths that only the device knows.
//!
//! All tiles are laid end to end, with a step for each of their blocks, and that line is cut into equal
//! *shares*. Each CTA adds up the whole batch by itself, so nothing runs before the kernel.
//!
//! A *gang* of CTAs has one share, and takes neighbouring heads through it side by side. Memory then
//! gives out whole runs of a token's heads at once, and tiles that read the same keys find them in L2.

use tlx::*;

use super::Config;
use super::piece::{Draft, Part, Piece};
use crate::Problem;
use crate::cache::{Bounds, Fault, Lengths, complaint};
use crate::guard::raise;
use crate::packing::Packing;
use crate::schedule::{div_rem, div_rem_unless_one};

/// The sequences that a warp reads at once.
const LANES: usize = 32;
/// What the start and the end of a tile cost, in steps.
const TILE_STEPS: usize = 1;
/// The fewest steps in each of a fixed number of pieces.
const LEAST_FIXED_STEPS: usize = 16;
/// The most rows of packed heads whose tiles have a fixed number of pieces.
const MOST_SPLIT_ROWS: usize = 128;
/// The host keeps the line shorter than this.
const NO_END: i32 = 1 << 30;

/// The launch arguments that cut up the work.
#[derive(Clone, Copy, Parameter, State)]
pub(super) struct Balance {
    pub packed: Packing,
    /// The runs of packed heads: in all, and in a group.
    pub runs: I32,
    pub runs_of_group: I32,
    /// A gang has 2 to this power of CTAs, which divides the tiles of each sequence.
    gang_bits: I32,
    /// The equal parts of the whole line, or in the direct kernel of each tile.
    pub shares: I32,
    /// The most keys that count towards a tile's steps.
    reach: I32,
    /// The fewest steps of a share, and the most of a tile that is not worth cutting.
    pub least_share: I32,
    pub whole_steps: I32,
    /// Unless it is 0, a tile has up to this many pieces, by its own length alone.
    splits: I32,
    /// A sequence with more queries is left to another kernel.
    most_queries: I32,
}

/// The tiles of all sequences, as one CTA of a gang sees them.
#[derive(Clone, Copy, State)]
struct Line {
    config: Config,
    problem: Problem,
    bounds: Bounds,
    balance: Balance,
    /// Whether the offsets are unfit, so that every row gets NaN.
    is_spoilt: Bool,
}

/// Some sequences on the line.
#[derive(Clone, Copy, State)]
struct Stretch {
    lengths: Lengths,
    /// Those of each run of packed heads.
    tiles_of_head: Tile<i32>,
    /// Those of each tile, if their number is fixed; and else 1.
    pieces: Tile<i32>,
    /// How many of those fall to each CTA of a gang, and the steps of each one's blocks.
    units: Tile<i32>,
    steps: Tile<i32>,
}

/// One CTA's part of the line.
#[derive(Clone, Copy, State)]
pub(super) struct Share {
    line: Line,
    /// The CTA's place in its gang.
    member: I32,
    start: I32,
    steps: I32,
    /// A sequence that starts no later than the share, and where it does.
    sequence: I32,
    position: I32,
}

#[tlx::device]
impl Balance {
    /// Reads all lengths, and complains of those that are unfit.
    pub fn share(
        self,
        config: &Config,
        (problem, bounds): (Problem, Bounds),
        alarm: Ptr<i64>,
    ) -> Share {
        let mut line =
            Line { config: *config, problem, bounds, balance: self, is_spoilt: val(false) };
        export_constant("most_split_rows", MOST_SPLIT_ROWS);
        let ((first, end), lane) = (line.sequences(), arange(LANES));
        let run = (end - first).div_ceil(LANES);
        let [mut costs, mut faults, mut culprits] = [zeros([LANES]); 3];
        for turn in 0..run {
            let sequence = first + lane * run + turn;
            let stretch = line.stretch(sequence);
            costs += stretch.cost();
            culprits = select(stretch.lengths.fault >= faults, sequence, culprits);
            faults = stretch.lengths.fault.max(faults);
        }
        let gravest = faults.reduce_max(0).item();
        line.is_spoilt = gravest >= Fault::KOffsets as i32;
        if (gravest > 0) & (program_id(0) == 0) {
            let culprit = select(faults == gravest, culprits, 0).reduce_max(0).item();
            raise(alarm, complaint(gravest, culprit));
        }
        let before = |lanes: I32| select(lane < lanes, costs, 0).reduce_sum(0).item();
        let (index, member) =
            (program_id(0) >> self.gang_bits, program_id(0) & ((val(1) << self.gang_bits) - 1));
        let steps =
            div_rem(before(val(LANES)) + self.shares - 1, self.shares).0.max(self.least_share);
        let (start, mut lanes) = (index * steps, val(0));
        if end - first > 1 {
            for bit in (0..LANES.ilog2()).rev() {
                let more = lanes + (1usize << bit);
                lanes = select(before(more) <= start, more, lanes);
            }
        }
        let mut share = Share {
            line,
            member,
            start,
            steps,
            sequence: first + lanes * run,
            position: before(lanes),
        };
        if line.is_spoilt {
            (share.start, share.steps, share.position) = (val(0), val(NO_END), val(0));
            share.sequence = select(index == 0, first, end);
        }
        share
    }
}

#[tlx::device]
impl Line {
    /// The first and the end, with the padding around jagged queries.
    fn sequences(self) -> (I32, I32) {
        let padding = self.problem.q.is_jagged().to::<i32>();
        (-padding, self.problem.batch + padding)
    }

    fn stretch(self, sequence: Tile<i32>) -> Stretch {
        let Self { config, problem, balance, .. } = self;
        let mut lengths = self.bounds.lengths(problem, sequence);
        if self.is_spoilt {
            let all = select(sequence < 0, problem.q.rows, 0);
            lengths.allotted_queries = select(problem.q.is_jagged(), all, lengths.allotted_queries);
            (lengths.keys, lengths.fault) = (zeros(all.shape()), full(all.shape(), 1));
        }
        let is_own = (lengths.queries <= balance.most_queries) | (lengths.fault > 0);
        let rows = select(is_own, lengths.allotted_queries * balance.packed.heads, 0);
        let tiles_of_head = whole_runs(rows, config.rows);
        let mut steps = whole_runs(lengths.keys.min(balance.reach), config.keys).max(1);
        let mut pieces = full(steps.shape(), 1);
        if balance.splits > 1 {
            // A sequence with many rows has tiles enough, and no room for partial results.
            let most = select(rows <= MOST_SPLIT_ROWS, balance.splits, 1);
            pieces = (steps / LEAST_FIXED_STEPS).clamp(1, most);
            steps = (steps.to::<u32>() / pieces.to::<u32>()).to();
        }
        let units = ((tiles_of_head * balance.runs) >> balance.gang_bits) * pieces;
        Stretch { lengths, tiles_of_head, pieces, units, steps }
    }
}

impl Stretch {
    fn cost(self) -> Tile<i32> {
        self.units * (self.steps + TILE_STEPS)
    }
}

#[tlx::device]
impl Share {
    /// Gives `take` each of the share's pieces.
    pub fn each_piece<S: State>(self, state: &mut S, take: impl Fn(&mut S, Draft) + Copy) {
        let Self { line, start, mut sequence, mut position, .. } = self;
        let (Balance { splits, whole_steps, .. }, end) = (line.balance, start + self.steps);
        while (position < end) & (sequence < line.sequences().1) {
            let stretch = line.stretch(sequence + arange(1));
            let (steps, mut unit) = (stretch.steps.item(), val(0));
            let (pitch, is_cut) = (steps + TILE_STEPS, (splits == 0) & (steps > whole_steps));
            if start - position >= pitch {
                unit = div_rem(start - position, pitch).0;
            }
            while (unit < stretch.units.item()) & (position + unit * pitch < end) {
                let first = position + unit * pitch;
                // What is not cut belongs to the share in which it starts.
                if select(is_cut, first + steps > start, first >= start) {
                    let mut draft = self.unit((sequence, stretch), unit);
                    if is_cut & ((first < start) | (first + steps > end)) {
                        (draft.piece.part, draft.bounds) = self.cut(first, steps);
                    }
                    take(state, draft);
                }
                unit += 1;
            }
            (sequence, position) = (sequence + 1, position + stretch.cost().item());
        }
    }

    /// The share's part of a tile of these `steps`, which starts at `first`.
    fn cut(self, first: I32, steps: I32) -> (Part, [I32; 3]) {
        let Line { config, balance, .. } = self.line;
        let [lowest, last] = [first, first + steps - 1].map(|at| div_rem(at, self.steps).0);
        // A tile in `n` pieces is the last to start in `n - 1` shares, which have two places each.
        let place = 2 * (self.member * balance.shares + lowest);
        let part = Part {
            index: (program_id(0) >> balance.gang_bits) - lowest,
            count: last - lowest + 1,
            first_partial: place * (config.rows * config.slices),
            first_counter: place * config.workers,
        };
        let from = self.start - first;
        (part, [from.max(0), (from + self.steps).min(steps), steps])
    }

    /// The CTA's `unit` of this number in a sequence: a whole tile, or one of a fixed number of pieces.
    fn unit(self, (sequence, stretch): (I32, Stretch), unit: I32) -> Draft {
        let (Line { config, problem, balance, .. }, lengths) = (self.line, stretch.lengths);
        let (count, packed) = (stretch.pieces.item(), balance.packed);
        let (number, index) = div_rem_unless_one(unit, count);
        let number = number << balance.gang_bits | self.member;
        let (run, tile) = div_rem_unless_one(number, stretch.tiles_of_head.item());
        let (first_row, rows) =
            (tile * config.rows, lengths.allotted_queries.item() * packed.heads);
        let kv_head = div_rem_unless_one(run, balance.runs_of_group).0;
        let mut piece =
            Piece::of_heads(problem, packed, sequence, [run, kv_head]).with_lengths(lengths);
        if tile > 0 {
            let (first, packed) = packed.by_query(first_row);
            (piece.work.first, piece.work.packed) = (first, Some(packed));
        }
        piece.rows = (rows - first_row).min(config.rows);
        piece.part.count = count;
        if count > 1 {
            // Both bounds rise by at least the rows of each sequence that is cut.
            let earlier = (piece.work.out.start_in_batch() * problem.heads).to::<i64>();
            let most = sequence.to::<i64>() * (balance.runs * MOST_SPLIT_ROWS).to::<i64>();
            let row = earlier.min(most).to::<i32>() + run * rows + first_row;
            let first = row * balance.splits * config.slices;
            piece.part = Part { index, count, first_partial: first, first_counter: first };
        }
        Draft { piece, bounds: [index, index + 1, count] }
    }
}

/// How many runs of `length`, a power of two, cover each `count`.
fn whole_runs(count: Tile<i32>, length: usize) -> Tile<i32> {
    (count + (length - 1)) >> length.ilog2()
}
