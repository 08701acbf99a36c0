//! How `dq` gets from the backward kernel's tiles to its tensor.

use tlx_catalogue::Role;
use tlx_runtime::{Arg, Device, Result, Tensor};

use crate::built::Build;
use crate::checks::refuse;
use crate::problem::{Problem, Side, heads_first, stand_in};

/// CTAs that add to the same lines of L2 hold each other up, so a shared query has this many sums.
const SPREAD: usize = 2;
/// Hopper's kernels reorder each run of this many columns of the sums.
const SHUFFLED_COLUMNS: usize = 32;
/// The keys of a short kernel's tile.
const TILE_KEYS: usize = 128;

pub(crate) enum QueryGradient<'a> {
    /// Tiles add to zeroed sums in `f32`, of which `finish` makes `dq`.
    Summed {
        finish: Build<'a>,
        /// How many sums each element has.
        copies: usize,
    },
    /// The backward kernel writes it, but for the zeros that `blank` does.
    Finished { blank: Build<'a> },
}

/// Whether a kernel that finishes `dq` itself is the faster one.
pub(crate) fn is_short(device: &Device, problem: &Problem) -> bool {
    let Problem { batch, q, k, .. } = *problem;
    let Some(longest) = k.batch.map(|_| k.rows).or(problem.options().longest_keys) else {
        return false;
    };
    // One CTA takes both tiles of a head, which pays only if there are heads to spare.
    let tiles = if batch * k.heads >= 2 * device.sm_count() as usize { 2 } else { 1 };
    // A bound that the tensor belies is a placeholder, or most rows are padding.
    let is_credible = rows(k) <= 2 * batch * longest;
    // With fewer queries their sums cost little, and the room to park them would be far larger.
    let has_queries = rows(k) <= 2 * rows(q);
    // The caller's number of splits fixes the bits, so then the kernel must not depend on the batch.
    let is_free = problem.options().splits.is_none() && obstacle(problem).is_none();
    longest <= tiles * TILE_KEYS && is_credible && has_queries && is_free
}

/// What keeps such a kernel from running at all.
fn obstacle(problem: &Problem) -> Option<&'static str> {
    if problem.options().shared_q {
        Some("it cannot add up the gradient of a shared query")
    } else if rows(problem.q).max(rows(problem.k)) > i32::MAX as usize {
        Some("it takes fewer than 2^31 rows of a head")
    } else {
        None
    }
}

impl<'a> QueryGradient<'a> {
    /// The way that `backward` has, with its tiles in this many `splits`.
    pub fn new(
        device: &Device,
        problem: &Problem<'a>,
        backward: &Build,
        splits: usize,
    ) -> Result<Self> {
        let options = problem.options();
        if backward.role == Role::BackwardShort {
            return match obstacle(problem) {
                Some(reason) => Err(refuse("backward_kernel", reason)),
                None => Ok(Self::Finished { blank: problem.row_kernel(device, Role::Blank)? }),
            };
        }
        let copies = match (options.shared_q, options.deterministic) {
            (true, true) => problem.batch.max(1),
            (true, false) if problem.batch > SPREAD => SPREAD,
            _ => 1,
        };
        let role = if splits > 1 { Role::FinishSplit } else { Role::Finish };
        Ok(Self::Summed { finish: problem.row_kernel(device, role)?, copies })
    }

    pub fn is_summed(&self) -> bool {
        matches!(self, Self::Summed { .. })
    }

    /// Those of its part of the scratch. There are some even if a stand-in needs no more than an address.
    pub fn words(&self, problem: &Problem, backward: &Build) -> usize {
        let words = match *self {
            Self::Summed { copies, .. } => sums_shape(problem, copies).iter().product(),
            Self::Finished { .. } if problem.k.rows <= TILE_KEYS => 0,
            Self::Finished { .. } => {
                let blocks =
                    rows(problem.q) / backward.block_rows + rows(problem.k) / TILE_KEYS + 1;
                blocks * problem.q.heads * backward.block_rows * backward.head_dim
            }
        };
        words.max(4)
    }

    /// The backward kernel's arguments, given its part of the scratch and its `turns`.
    pub fn arguments<'t>(
        &self,
        problem: &Problem<'t>,
        (scratch, turns): (Tensor<'t, f32>, Option<Tensor<'t, i32>>),
        dq: Tensor<'t>,
    ) -> Result<Vec<(&'static str, Arg<'t>)>> {
        let Self::Summed { copies, .. } = *self else {
            let dq = if dq.is_empty() { stand_in(problem.inputs.k)? } else { heads_first(dq)? };
            return Ok(vec![("dq", dq.into()), ("parked", scratch.into())]);
        };
        let sums = match problem.out.all_rows() {
            0 => stand_in(scratch)?,
            _ => scratch.reshape(&sums_shape(problem, copies))?,
        };
        let copies = (copies as i32).into();
        Ok(vec![("dq_sums", sums.into()), ("dq_copies", copies), ("turns", turns.into())])
    }

    /// What comes before the backward kernel.
    pub fn start(&self, device: &Device, problem: &Problem, dq: Tensor) -> Result<()> {
        let Self::Finished { blank } = self else { return Ok(()) };
        if dq.is_empty() {
            return Ok(());
        }
        let args = [&[("dq", heads_first(dq)?.into())], &problem.arguments()[..]].concat();
        let ctas = u32::try_from(problem.batch.max(1) * problem.q.heads).unwrap_or(u32::MAX);
        // SAFETY: it writes only through a tensor map, and reads the offsets that the batch has.
        unsafe { blank.launch(device, ctas, &args) }
    }

    /// What comes after it. `join` has the further CTAs and arguments for split tiles.
    pub fn finish<'t>(
        &self,
        device: &Device,
        problem: &Problem,
        (scratch, dq): (Tensor<f32>, Tensor),
        join: impl FnOnce(&Build) -> Result<(u32, Vec<(&'static str, Arg<'t>)>)>,
    ) -> Result<()> {
        let Self::Summed { finish, copies } = *self else { return Ok(()) };
        if dq.is_empty() {
            return Ok(());
        }
        let (side, (joining, parts)) = (problem.q, join(&finish)?);
        let args = [
            ("dq_sums", scratch.reshape(&sums_shape(problem, copies))?.into()),
            ("dq", heads_first(dq)?.into()),
            ("heads", (side.heads as i32).into()),
            ("rows", (side.rows as i32).into()),
            ("copies", (copies as i32).into()),
            ("scale", problem.scale.into()),
        ];
        let order = problem.order_of(&finish);
        let (ctas, args) = (side.tiles(finish.tile_rows) + joining, [&args[..], &parts].concat());
        // SAFETY: it reaches memory only through tensor maps, which the hardware bounds.
        unsafe { finish.launch_in(order, device, ctas, &args) }
    }
}

/// A wider kernel's further columns are clipped.
fn sums_shape(problem: &Problem, copies: usize) -> [usize; 4] {
    let Side { batch, heads, rows, head_dim } = problem.q;
    [batch.unwrap_or(copies), heads, rows, head_dim.next_multiple_of(SHUFFLED_COLUMNS)]
}

/// Those of one head, in all sequences.
fn rows(side: Side) -> usize {
    Side { heads: 1, ..side }.all_rows()
}
