//! Small kernels that follow a pass, and look for the faults in its arguments that the host cannot see.
//!
//! The pipelines stay in bounds whatever those hold, and spend nothing on checking them. A guard that
//! finds a fault overwrites the rows concerned with NaN, and leaves a complaint in host memory, which
//! the host's next call reports.

mod offsets;
mod tables;

use std::ops::Range;

use tlx::*;

pub use offsets::offsets;
pub(crate) use tables::{Coverage, tables};

use crate::problem::Span;
use crate::strided::{self, Strided};

const WARPS: usize = 8;
/// The sequences or positions that are checked at once.
const LANES: usize = 1024;

/// A word for each thread, as only a fault needs this code, and it should take few registers.
const POISONED_ROWS: usize = WARPS * 32 / strided::WORDS;

/// Any whole number of these is a NaN in each of the floats.
const NAN: u16 = 0xffff;

/// Where a guard complains, and the results that it spoils. One that is absent has no heads.
#[derive(Clone, Copy, Parameter, State)]
struct Alarm {
    alarm_word: Ptr<i64>,
    of_queries: [Strided; 2],
    of_keys: [Strided; 2],
}

/// Leaves a complaint in an alarm's `word`. Of several, the host hears the greatest.
pub(crate) fn raise(word: Ptr<i64>, complaint: I64) {
    let _ = atomic_max(word.ordered(MemoryOrder::Relaxed), complaint);
}

/// What the runtime reads as a `Complaint`, where `is_due`; and elsewhere 0.
pub(crate) fn complaint(
    is_due: Tile<bool>,
    argument: usize,
    kind: usize,
    number: Tile<i32>,
) -> Tile<i64> {
    select(is_due, number.to::<i64>() + (((1 + argument) << 40) | (kind << 32)), 0)
}

/// Overwrites the rows of `span` with NaN, in these `heads`.
#[tlx::device]
fn poison(result: Strided, span: Span, heads: Range<I32>) {
    for head in heads.start..heads.end.min(result.heads) {
        for row in (span.end - span.len..span.end).step_by(POISONED_ROWS) {
            for word in (0..result.words).step_by(strided::WORDS) {
                let (at, is_inside) =
                    result.tile((span.batch, head, row, word), POISONED_ROWS, span.end);
                at.store_masked(NAN, is_inside);
            }
        }
    }
}
