//! The guard of offsets, of used lengths, and of the plan and the blocks that must fit them.

use std::ops::Range;

use tlx::*;

use super::{Alarm, LANES, WARPS, complaint, poison, raise};
use crate::Problem;
use crate::problem::{Side, Span};

// The arguments, as the host numbers them. A fault in the last three misleads the search for tiles, so
// it concerns every row.
const BLOCKS: usize = 0;
const K_USED: usize = 1;
const PLAN: usize = 2;
const K_OFFSETS: usize = 3;
const Q_OFFSETS: usize = 4;

/// What the offsets must agree with.
#[derive(Clone, Copy, Parameter, State)]
struct Expected {
    /// The query offsets that the plan was made for, or null.
    planned_offsets: Ptr<i32>,
    /// The most queries of a sequence that the blocks cover, and the most keys.
    covered: [I32; 2],
}

/// Its grid is one CTA. It may start while the pass still runs, since that writes nothing that it reads.
#[tlx::kernel]
pub fn offsets(alarm: Alarm, expected: Expected, problem: Problem) {
    num_warps(WARPS);
    let mut complaints = zeros::<i64>([LANES]);
    for first in (0..problem.batch + 1).step_by(LANES) {
        complaints = complaints.max(expected.complaints(problem, first + arange(LANES)));
    }
    let worst = complaints.reduce_max(0).item();
    // Even with nothing to spoil it must not end first, as later work waits only for it.
    gdc_wait();
    if worst > 0 {
        raise(alarm.alarm_word, worst);
        let concerns_all = (worst >> 40) > PLAN;
        for sequence in 0..problem.batch.max(1) {
            let own = expected.complaints(problem, sequence + arange(1)).item();
            for (side, results) in [(problem.q, alarm.of_queries), (problem.k, alarm.of_keys)] {
                let mut span = side.span(sequence, problem.batch, val(0));
                span = span.with_len(select(own > 0, span.len, 0));
                if concerns_all {
                    span = share_of_all(side, sequence, problem.batch);
                }
                let heads = || Range { start: val(0), end: problem.heads };
                results.into_iter().for_each(|result| poison(result, span, heads()));
            }
        }
    }
}

/// Spans that cover each row once, whatever the offsets are. A jagged side's first has them all.
#[tlx::device]
fn share_of_all(side: Side, sequence: I32, batch: I32) -> Span {
    let has_rows = select(side.is_jagged(), sequence == 0, sequence < batch);
    let mut span = side.nothing().with_len(select(has_rows, side.rows, 0));
    span.batch = select(side.is_jagged(), 0, sequence);
    span
}

#[tlx::device]
impl Expected {
    /// The gravest complaint about each `index`, of an offset and of the sequence that starts there.
    fn complaints(self, problem: Problem, index: Tile<i32>) -> Tile<i64> {
        let (is_listed, is_sequence) = (index <= problem.batch, index < problem.batch);
        let [(q_start, queries, is_q_bad), (_, keys, is_k_bad)] =
            [problem.q, problem.k].map(|side| {
                let [start, end] =
                    [index, index + 1].map(|at| side.stated_offset(at, problem.batch));
                let is_bad = (start < 0) | (start > side.rows) | (is_sequence & (start > end));
                (start, select(side.is_jagged(), end - start, side.rows), is_bad)
            });
        let is_planned = is_listed & !self.planned_offsets.is_null();
        let planned = (self.planned_offsets + index).load_masked(is_planned, q_start);
        let used =
            (problem.k_used + index).load_masked(is_sequence & !problem.k_used.is_null(), keys);
        [
            complaint(is_sequence & (queries > self.covered[0]), BLOCKS, 0, queries),
            complaint(is_sequence & (used > self.covered[1]), BLOCKS, 1, used),
            complaint(is_sequence & ((used < 0) | (used > keys)), K_USED, 0, index),
            complaint(planned != q_start, PLAN, 0, index),
            complaint(is_k_bad, K_OFFSETS, 0, index),
            complaint(is_q_bad, Q_OFFSETS, 0, index),
        ]
        .into_iter()
        .fold(zeros(index.shape()), Tile::max)
    }
}
