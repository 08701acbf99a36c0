//! An order for the forward pass's tiles, made on the host.

use std::cmp::Reverse;

use tlx_runtime::{Buffer, Device, Result, Tensor};

use crate::Attention;
use crate::checks::{self, refuse};
use crate::offsets::Sequences;
use crate::problem::{MAX_COUNT, Problem};

/// A tile's cost is the number of blocks of this many keys that it visits.
const BLOCK_KEYS: i64 = 128;

/// The forward pass's tiles in order of falling cost, which zigzag dealing spreads evenly.
///
/// One plan serves every call with the same query offsets, heads and kernel, as the layers of a model
/// have. With other query offsets the call [fails](Attention#faults-that-only-the-device-sees).
#[derive(Debug)]
pub struct Plan {
    /// The number of tiles, and then the sequence, head and index of each.
    list: Buffer<i32>,
    fit: Fit,
    q_offsets: Option<Buffer<i32>>,
}

/// What a call must share with its plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Fit {
    batch: usize,
    heads: usize,
    rows: usize,
    jagged: bool,
    tile_rows: usize,
}

impl Fit {
    fn new(problem: &Problem, tile_rows: usize) -> Self {
        let Problem { batch, out, .. } = *problem;
        Self { batch, heads: out.heads, rows: out.rows, jagged: out.batch.is_none(), tile_rows }
    }
}

impl Attention<'_> {
    /// Makes a plan from the host's copies of the offsets; a dense side has `None`.
    ///
    /// It waits for `device` while it uploads the plan, which is freed on the same stream.
    pub fn make_plan(
        &self,
        device: &Device,
        q_offsets: Option<&[i32]>,
        k_offsets: Option<&[i32]>,
    ) -> Result<Plan> {
        let problem = Problem::of(self)?;
        let fit = Fit::new(&problem, problem.forward_kernel(device)?.tile_rows);
        let queries = Sequences::new("q_offsets", q_offsets, problem.out, fit.batch)?;
        let keys = Sequences::new("k_offsets", k_offsets, problem.k, fit.batch)?;

        let lengths = |b: usize| (b as i32, queries.rows(b).len(), keys.rows(b).len());
        // The rows before the first offset and after the last must be written too.
        let outside = q_offsets.map(|at| {
            [(-1, at[0] as usize, 0), (fit.batch as i32, fit.rows - at[fit.batch] as usize, 0)]
        });
        let mut tiles = Vec::new();
        for (sequence, q_len, k_len) in
            (0..fit.batch).map(lengths).chain(outside.into_iter().flatten())
        {
            for head in 0..fit.heads as i32 {
                for (index, first) in (0..q_len).step_by(fit.tile_rows).enumerate() {
                    let rows = [first, q_len.min(first + fit.tile_rows)];
                    tiles
                        .push((cost(&problem, rows, q_len, k_len), [sequence, head, index as i32]));
                }
            }
        }
        tiles.sort_by_key(|&(cost, _)| Reverse(cost));
        let mut list = vec![tiles.len() as i32];
        list.extend(tiles.iter().flat_map(|(_, tile)| tile));
        if list.len() > MAX_COUNT {
            return Err(refuse("q", format!("{} tiles are too many for a plan", tiles.len())));
        }
        let list = Buffer::from_slice(device, &list)?;
        let q_offsets = q_offsets.map(|offsets| Buffer::from_slice(device, offsets)).transpose()?;
        Ok(Plan { list, fit, q_offsets })
    }
}

fn cost(problem: &Problem, [first, end]: [usize; 2], q_len: usize, k_len: usize) -> i64 {
    let shift = problem.shift(q_len as i64, k_len as i64);
    let (left, right) = problem.window;
    let first_key = (first as i64 + shift - i64::from(left)).max(0);
    let last_key = (end as i64 + shift + i64::from(right)).min(k_len as i64) - 1;
    if last_key < first_key { 0 } else { last_key / BLOCK_KEYS - first_key / BLOCK_KEYS + 1 }
}

impl Plan {
    pub(crate) fn tiles(&self) -> usize {
        self.list.len() / 3
    }

    pub(crate) fn list(&self) -> Tensor<'_, i32> {
        self.list.flat()
    }

    /// The kernel trusts each sequence and head of the plan to be in range.
    pub(crate) fn check(&self, device: &Device, problem: &Problem, tile_rows: usize) -> Result<()> {
        checks::on_device(device, &[("plan", &self.list().untyped())])?;
        let (made, call) = (self.fit, Fit::new(problem, tile_rows));
        if made != call {
            return Err(refuse("plan", format!("it was made for {made:?}, not for {call:?}")));
        }
        Ok(())
    }

    /// Whether a kernel on `device` can compare its offsets with those of `batch` sequences. The
    /// backward pass takes any plan, and ignores it.
    pub(crate) fn is_for_batch(&self, device: &Device, batch: usize) -> bool {
        self.fit.batch == batch && self.list().is_on(device)
    }

    /// Those that it was made for.
    pub(crate) fn q_offsets(&self) -> Option<Tensor<'_, i32>> {
        self.q_offsets.as_ref().map(Buffer::flat)
    }
}
