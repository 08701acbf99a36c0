//! The backward pass, in three kernels.
//!
//! 1. [`prepare`] finds `delta`, each row's sum of `out * dout`, and zeroes the sums.
//! 2. A target's pipeline takes one tile of keys at a time and visits the blocks of queries that see
//!    it, for each query head of its group. It keeps dK and dV on chip, and adds dQ to zeroed `f32`
//!    sums in global memory. Its scores are transposed, with keys as rows.
//! 3. [`finish`] scales and rounds those sums.
//!
//! Several CTAs may [share a tile's steps](crate::interleaving). Each then writes a part of dK and dV,
//! and [`finish_split`] adds those up too.
//!
//! The pipelines take the same launch arguments, and are persistent. For short sequences,
//! [`hopper_short`] finishes dQ itself, and [`blank`] takes the place of step 3.

mod blackwell;
mod blackwell_pair;
mod blackwell_roles;
mod blank;
mod delta;
mod dims;
mod hopper;
mod mxfp8;
mod probs;
mod rows;
mod sinks;
mod slices;
mod statistics;
mod step;
mod turns;

use tlx::*;

pub use blackwell::blackwell;
pub use blackwell_pair::blackwell_pair;
pub use blackwell_roles::BlackwellConfig;
pub use blank::blank;
pub(crate) use delta::mend_deltas;
pub use hopper::{HopperConfig, hopper, hopper_short};
pub use mxfp8::mxfp8;
pub use rows::{RowsConfig, finish, finish_split, prepare};
pub(crate) use sinks::sinks;

use self::step::{Step, Steps};
use crate::problem::Span;
use crate::work::Work;

/// The tensors of the backward pass. The maps are ragged, and the others are contiguous
/// `[batch, heads, rows]`.
#[derive(Clone, Copy, Parameter)]
struct Tensors<T: Half, I: Element = T> {
    q: Desc<I>,
    k: Desc<I>,
    v: Desc<I>,
    dout: Desc<I>,
    dk: Desc<T>,
    dv: Desc<T>,
    lse: Ptr<f32>,
    delta: Ptr<f32>,
}

/// The sums that a pipeline adds dQ to.
#[derive(Clone, Copy, Parameter)]
struct QuerySums {
    /// As wide as the head, rounded up to 32 columns.
    dq_sums: Desc<f32>,
    /// The batches of the sums, over which CTAs spread their additions to a shared query: a power of
    /// two. With `turns` it has one for each sequence instead.
    dq_copies: I32,
    /// A zeroed word for each index of the schedule, which makes the result deterministic; or null. It needs a
    /// schedule with a counter.
    turns: Ptr<i32>,
}

#[tlx::device]
impl QuerySums {
    /// Where a step adds.
    fn span(self, step: Step) -> Span {
        let mut span = step.dout();
        let is_spread = step.problem.shared_q & self.turns.is_null();
        span.batch = select(is_spread, program_id(0) & (self.dq_copies - 1), span.batch);
        span
    }
}

impl<T: Half, I: Element> Tensors<T, I> {
    /// Where a tile's dK and dV go, or a split's part of them. Unused keys get zeros.
    fn dk_span(self, work: Work) -> Span {
        work.partial(work.k.with_len(work.allotted_keys))
    }
}
