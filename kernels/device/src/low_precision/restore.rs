//! The kernels that put the inputs' centres back into the results of a pass.
//!
//! Their grids have a CTA for each slot of the results' blocks. One that finds no centre, and notes
//! that fit each other, reads nothing else.

use tlx::*;

use super::blocks::{Blocks, Extents, Place};
use super::notes::{Notes, Record};
use super::{SCALED_ROWS, packed};
use crate::guard::{complaint, raise};
use crate::problem::Side;
use crate::schedule::div_rem;

/// The columns that are taken at once.
const SLICE: usize = 64;

/// The kinds of complaint, as the host numbers them.
const NO_NOTES: usize = 0;
const OTHER_ROTATION: usize = 1;

/// The widest head.
const HEAD_DIM: usize = 256;

/// What both kernels know of the pass.
#[derive(Clone, Copy, Parameter, State)]
struct Pass {
    /// Query heads for each key head.
    group: I32,
    head_dim: I32,
    scale: F32,
    lse: Ptr<f32>,
    k: Notes,
}

/// A block of queries.
#[derive(Clone, Copy)]
struct Rows {
    place: Place,
    batch: I32,
    key_head: I32,
    /// Where each row's statistics lie, and whether it has any.
    index: Tile<i32>,
    exists: Tile<bool>,
    lse: Tile<f32>,
}

#[tlx::device]
impl Rows {
    fn new(side: Side, extents: Extents, pass: Pass, head_dim: usize) -> Self {
        export_constant("head_dim", head_dim);
        export_constant("tile_rows", SCALED_ROWS);
        let place @ Place { span, row, .. } = Blocks::new(side, extents, 1, 0).locate();
        let rows = row + arange(SCALED_ROWS).expand_dims(1);
        let (index, exists) = (span.index(extents.heads) + rows, rows < span.len);
        let lse = (pass.lse + index).load_masked(exists, f32::NEG_INFINITY);
        let key_head = div_rem(span.head, pass.group).0;
        Self { place, batch: extents.batch, key_head, index, exists, lse }
    }

    fn of_keys(self, notes: Notes) -> Record {
        notes.of(self.place.sequence, self.batch, self.key_head)
    }

    fn sees_keys(self) -> Tile<bool> {
        self.lse.ne(f32::NEG_INFINITY)
    }

    /// Adds a multiple of the centre of `record` to each row that sees a key.
    fn add(self, to: Desc<bf16>, head_dim: I32, multiples: Tile<f32>, record: Record) {
        let multiples = select(self.sees_keys(), multiples, 0.0);
        for column in (0..head_dim).step_by(SLICE) {
            let (at, terms) = (self.at(column), multiples * record.centre(columns(column)));
            to.store_reduce(StoreReduce::Add).store(at, terms.to());
        }
    }

    fn at(self, column: I32) -> Ragged {
        self.place.span.at(self.place.row, column)
    }
}

fn columns(first: I32) -> Tile<i32> {
    first + arange(SLICE).expand_dims(0)
}

/// The notes beside those of the keys.
#[derive(Clone, Copy, Parameter, State)]
struct Others {
    q: Notes,
    v: Notes,
}

/// Adds the values' centre to `out`, and each query's score with the keys' centre to the LSE. The LSE
/// as it was goes to `centred_lse`, unless that is null.
///
/// Rows become NaN if their notes are not the quantiser's, or the rotations differ. It then complains
/// about the scales of `q`, `k` or `v`, in `alarm_word`.
#[tlx::kernel]
pub fn restore_outputs(
    q: Desc<bf16>,
    out: Desc<bf16>,
    centred_lse: Ptr<f32>,
    alarm_word: Ptr<i64>,
    side: Side,
    extents: Extents,
    pass: Pass,
    others: Others,
) {
    let ring = Ring::new(local_alloc([SCALED_ROWS, SLICE], 1), 1);
    let rows = Rows::new(side, extents, pass, HEAD_DIM);
    let (of_k, of_v) = (rows.of_keys(pass.k), rows.of_keys(others.v));
    let of_q = others.q.of(rows.place.sequence, extents.batch, rows.place.span.head);
    let differs = of_q.signs(arange(HEAD_DIM)).ne(of_k.signs(arange(HEAD_DIM))).to::<i32>();
    let is_matched = (differs.reduce_max(0).item() == 0) & (of_q.is_rotated() == of_k.is_rotated());
    let is_sound = is_matched & of_q.is_genuine() & of_k.is_genuine() & of_v.is_genuine();
    let one = select(is_sound, val(1.0), f32::NAN);
    if !is_sound {
        let about = |input: usize, kind: usize, is_due: Bool| {
            complaint(rows.sees_keys() & is_due, input, kind, zeros([1, 1]))
        };
        let mut worst = about(0, OTHER_ROTATION, !is_matched & of_q.is_genuine());
        for (input, record) in [of_q, of_k, of_v].into_iter().enumerate() {
            worst = worst.max(about(input, NO_NOTES, !record.is_genuine()));
        }
        raise(alarm_word, worst.reduce_max(0).item());
    }

    let (mut loads, mut queries) = (ring.producer(), ring.consumer());
    let mut shifts = zeros::<f32>([SCALED_ROWS, 1]);
    for column in (0..select(of_k.peak() > 0.0, pass.head_dim, 0)).step_by(SLICE) {
        loads.load(q, rows.at(column));
        let by_vectors = Layout::new().along(1, SLICE / 8, 8).along(0, 16, 1);
        let centre = of_k.centre(columns(column));
        let part = require_layout(queries.wait().read(), &by_vectors).to::<f32>();
        shifts += (part * centre).reduce_sum(1);
    }
    (centred_lse + rows.index).store_masked(rows.lse, rows.exists & !centred_lse.is_null());
    // Other threads may hold a copy of a row's LSE, and must have read it.
    task_barrier();
    (pass.lse + rows.index)
        .store_masked(shifts.mul_add(pass.scale, rows.lse) * one, rows.sees_keys());
    if (of_v.peak() > 0.0) | !is_sound {
        rows.add(out, pass.head_dim, full([SCALED_ROWS, 1], one), of_v);
    }
}

/// Adds to `dq` what reaches it through the LSE from the keys' centre.
#[tlx::kernel]
pub fn restore_dq(dq: Desc<bf16>, dlse: Ptr<f32>, side: Side, extents: Extents, pass: Pass) {
    let rows = Rows::new(side, extents, pass, packed::HEAD_DIM);
    let (of_k, dlse) = (rows.of_keys(pass.k), (dlse + rows.index).load_masked(rows.exists, 0.0));
    let has_gradient = dlse.ne(0.0).to::<i32>().reduce_max(0).item() > 0;
    if has_gradient & (of_k.peak() > 0.0) {
        rows.add(dq, pass.head_dim, dlse * pass.scale, of_k);
    }
}
