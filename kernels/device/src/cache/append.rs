//! Writes new keys and values into a cache, and turns them and the queries by their positions.

use tlx::*;

use super::lengths::extent;
use super::{Bounds, Cache, Fault, NO_VECTOR, Vectors, complaint};
use crate::Problem;
use crate::guard::raise;
use crate::problem::Side;
use crate::schedule::div_rem;

/// A CTA takes this many vectors at once, and of each this many columns.
const ROWS: usize = 8;
const COLUMNS: usize = 128;
/// The 16-bit elements in 16 bytes.
const RUN: usize = 8;

#[derive(Clone, Copy, Parameter, State)]
struct Arguments<T: Half, C: Element> {
    cache: Cache<C>,
    bounds: Bounds,
    new: New<T>,
    rotary: Rotary<T>,
    q: Vectors<T>,
    /// Gets the queries, if they turn.
    turned: Vectors<T>,
    /// Gets each sequence's used cells, with the new ones.
    grown: Ptr<i32>,
}

#[derive(Clone, Copy, Parameter, State)]
struct New<T: Half> {
    side: Side,
    k: Vectors<T>,
    v: Vectors<T>,
}

#[derive(Clone, Copy, Parameter, State)]
struct Rotary<T: Half> {
    /// `[1, positions, 1, pairs]`, or null.
    cos: Vectors<T>,
    sin: Vectors<T>,
    positions: I32,
    /// `[batch]`: the position of the first new token, or null if that is its cell.
    starts: Ptr<i32>,
    /// Whether neighbouring columns make a pair, and not those of two halves.
    is_interleaved: Bool,
    /// Whether each query has a position of its own, and not that of the first.
    moves_queries: Bool,
}

/// Some vectors of one sequence.
#[derive(Clone, Copy, State)]
struct Rows {
    token: Tile<i32>,
    head: Tile<i32>,
    exist: Tile<bool>,
}

/// Its grid has an equal number of CTAs for each sequence. It writes nothing where the lengths or the
/// pages are unfit, and leaves it to the pass to complain of those.
#[tlx::kernel]
pub fn append<T: Half, C: Element>(arguments: Arguments<T, C>, problem: Problem) {
    export_constant("tile_rows", ROWS);
    // Without a budget, ptxas spills to fit more CTAs than a launch has.
    async_tasks(|| async_task("append").warps(4).registers(128).run(|| run(arguments, problem)));
}

#[tlx::device]
fn run<T: Half, C: Element>(arguments: Arguments<T, C>, problem: Problem) {
    let Arguments { cache, bounds, new, rotary, q, turned, grown } = arguments;
    gdc_wait();
    gdc_launch_dependents();
    let (hand, sequence) = div_rem(program_id(0), problem.batch);
    let (hands, own) = (div_rem(num_programs(0), problem.batch).0, sequence + arange(1));
    let (lengths, (offset, tokens, is_bad)) =
        (bounds.lengths(problem, own), extent(new.side, own, problem.batch));
    let is_bad = is_bad | extent(new.side, own + 1, problem.batch).2;
    let (used, tokens) = ((problem.k_used + sequence).load(), tokens.item());
    let first = (rotary.starts + sequence).load_masked(!rotary.starts.is_null(), used);
    let moved = select(rotary.moves_queries, lengths.queries.item(), 1).max(tokens);
    let is_beyond = (first < 0) | (first > rotary.positions - moved);
    let fault = select(
        is_beyond & rotary.turns() & (used >= 0) & (tokens.max(lengths.queries.item()) > 0),
        Fault::Rotary as i32,
        0,
    );
    let fault = select(is_bad.item(), Fault::NewOffsets as i32, fault);
    let fits = (fault.max(lengths.fault.item()) == 0) & (tokens <= problem.k.rows - used);
    if hand == 0 {
        // A server pads its batch with sequences that have no keys even with the new ones.
        let is_unfit = (fault > 0) | ((used < 0) & (used + tokens != 0));
        (grown + sequence).store(select(is_unfit, -1, used + tokens));
        if fault > 0 {
            raise(cache.pages.alarm, complaint(fault, sequence));
        }
    }
    let outer = |side: Side| full([1, 1], select(side.is_jagged(), 0, sequence));
    each_tile((hand, hands), select(fits, tokens, 0), problem.kv_heads, |rows| {
        let cells = cache.pages.locate(lengths.row.item(), used + rows.token, rows.exist);
        let descales = cache.descales(sequence, rows.head.min(problem.kv_heads - 1));
        for (side, (from, to)) in [(new.k, cache.k), (new.v, cache.v)].into_iter().enumerate() {
            let source = from.starts(outer(new.side), offset.item() + rows.token, rows.head);
            let source = select(rows.exist, source, NO_VECTOR);
            let target =
                select(cells.is_found, to.starts(cells.page, cells.cell, rows.head), NO_VECTOR);
            for column in (0..from.width).step_by(COLUMNS) {
                let mut x = match side {
                    0 => rotary.turn((from, source), column, first + rows.token),
                    _ => from.at(source, columns(column), RUN).load().to(),
                };
                if size_of::<C>() == 1 {
                    x /= descales[side];
                }
                to.at(target, columns(column), RUN).store(x.to::<C>());
            }
        }
    });
    let queries = select(rotary.turns(), lengths.queries.item(), 0);
    each_tile((hand, hands), queries, problem.heads, |Rows { token, head, exist }| {
        let [source, target] = [q, turned].map(|it| {
            select(
                exist,
                it.starts(outer(problem.q), lengths.query_offset.item() + token, head),
                -1,
            )
        });
        for column in (0..q.width).step_by(COLUMNS) {
            let x =
                rotary.turn((q, source), column, first + select(rotary.moves_queries, token, 0));
            turned.at(target, columns(column), RUN).store(x.to::<T>());
        }
    });
}

/// Gives `work` this CTA's share of the vectors of some `tokens`.
#[tlx::device]
fn each_tile((hand, hands): (I32, I32), tokens: I32, heads: I32, work: impl Fn(Rows) + Copy) {
    for first in (hand * ROWS..tokens * heads).step_by(hands * ROWS) {
        let index = first + arange(ROWS).expand_dims(1);
        let token = (index.to::<u32>() / heads.to::<u32>()).to::<i32>();
        work(Rows { token, head: index - token * heads, exist: token < tokens });
    }
}

fn columns(first: I32) -> Tile<i32> {
    first + arange(COLUMNS).expand_dims(0)
}

#[tlx::device]
impl<T: Half> Rotary<T> {
    fn turns(self) -> Bool {
        !self.cos.data.is_null()
    }

    /// The columns from `first` on of some vectors, turned by the angles at their `positions`.
    fn turn(
        self,
        (from, starts): (Vectors<T>, Tile<i64>),
        first: I32,
        positions: Tile<i32>,
    ) -> Tile<f32> {
        let (pairs, columns, zero) = (self.cos.width, columns(first), zeros([1, 1]));
        let load = |columns| from.at(starts, columns, RUN).load().to::<f32>();
        let angles = |pair: Tile<i32>, run: usize| {
            [self.cos, self.sin].map(|table| {
                let rows = table.starts(zero, positions.clamp(0, self.positions - 1), zero);
                table.at(rows, pair, run).load().to::<f32>()
            })
        };
        let mut x = load(columns);
        if self.turns() {
            let turned = if self.is_interleaved {
                let [cos, sin] = angles((first >> 1) + arange(COLUMNS / 2).expand_dims(0), RUN / 2);
                let (even, odd) = x.deinterleave();
                interleave(even * cos - odd * sin, even * sin + odd * cos)
            } else {
                let is_lower = columns < pairs;
                let [cos, sin] = angles(select(is_lower, columns, columns - pairs), RUN);
                let other = load(select(is_lower, columns + pairs, columns - pairs));
                x * cos + select(is_lower, -other, other) * sin
            };
            x = select(columns < 2 * pairs, turned, x);
        }
        x
    }
}
