//! The kernels that undo FP8 and MXFP8: to `bf16`, and for queries to the rounding that their keys need.

use tlx::*;

use super::blocks::{BothNotes, Extents, Place, Subject, for_each_block, load_rows, warps};
use super::frame::{Contents, Frame, Frames, rows};
use super::notes::{BlockNotes, Notes, first_block, seal};
use super::quantise::{Codes, Written};
use super::scales::{LEAST_SCALE, Run, Strided, verify};
use super::{SCALED_ROWS, packed};
use crate::problem::Side;
use crate::schedule::div_rem;

/// The bits of an `f32` below its exponent.
const FRACTION: i32 = (1 << 23) - 1;

/// A number may exceed the type's largest by so much, and still round to it.
const TOLERANCE: f32 = 1.0 + 1.0 / 64.0;

/// The scales of the data's format. Those of the other format are null.
#[derive(Clone, Copy, Parameter, State)]
struct Scales {
    fp8: Strided,
    /// Along the head dim.
    mx: Written<e8m0>,
}

#[tlx::device]
impl Scales {
    fn is_mx(self) -> Bool {
        !self.mx.scales.is_null()
    }

    /// FP8's of a block, or 1.
    fn of_block(self, side: Side, Place { sequence, span, row }: Place, exists: Bool) -> F32 {
        Run::new(self.fp8, side, sequence, span).load(row, exists & !self.is_mx())
    }

    /// Multiplies `x`, the block with these `indices`, by MXFP8's.
    fn apply_mx(self, mut x: Tile<f32>, indices: [I32; 3], heads: I32) -> Tile<f32> {
        let packed::HEAD_DIM = x.shape()[1] else { return x };
        if self.is_mx() {
            let (runs, tile) =
                (packed::HEAD_DIM / packed::RUN, self.mx.at(indices, heads, packed::BYTES));
            let powers = (tile + packed::places(val(0), runs)).load().to::<f32>().expand_dims(2);
            x = (x.reshape([SCALED_ROWS, runs, packed::RUN]) * powers).reshape(x.shape());
        }
        x
    }
}

/// The numbers that `scale` times `x` stands for, after the rotation of one frame and the centres of
/// another. Those count times a `sign`.
#[tlx::device]
fn undo(
    (x, scale): (Tile<f32>, F32),
    [rotation, centres]: [Frame; 2],
    notes: BlockNotes,
    sign: F32,
) -> Tile<f32> {
    let choices = notes.choices(rows(), centres.centres() > 0);
    centres.add_centres(rotation.rotate_back(x) * (scale * rotation.norm()), choices, sign)
}

/// The notes in which a kernel writes the rows' products with their keys' centres.
#[derive(Clone, Copy, Parameter, State)]
struct Target {
    target: Notes,
}

/// Writes to `x` the numbers that `data` stands for. After a fault in its scales, they are NaN.
#[tlx::kernel]
pub fn dequantise(
    head_dim: &usize,
    data: Desc<u8>,
    x: Desc<bf16>,
    side: Side,
    extents: Extents,
    notes: BothNotes,
    scales: Scales,
    codes: Codes,
    shifts: Target,
    alarm_word: Ptr<i64>,
) {
    let scale = |place @ Place { sequence, span, row }| {
        let exists = (sequence >= 0) & (sequence < extents.batch) & (row < span.len);
        let own = notes.own.first(side, sequence, span).at(row);
        let keys =
            notes.of_keys(select(notes.own.has_shifts(), sequence, -1), extents.batch, span.head);
        let summary = own.summary(seal(span, keys.fingerprint()), exists);
        let scale = scales.of_block(side, place, exists);
        scale * verify(alarm_word, [(0, scale, summary.of_no_keys())])
    };
    for_each_block(
        *head_dim,
        &[(data, x)],
        &[Subject { side, extents, notes }],
        scale,
        |block, to| {
            let x = scales.apply_mx(codes.widen(block.rows(8)), block.indices, extents.heads);
            let frames = [block.keys.or(block.own, notes.own.has_shifts()), block.own];
            let x = undo((x, block.found()), frames, notes.own.slot(block.indices), val(1.0));
            if shifts.target.has_shifts() {
                block.keys.write_shifts(|| x, shifts.target.slot(block.indices));
            }
            local_store(to, x.to());
        },
    );
}

/// Where [`requantise`] writes, and what it is asked for.
#[derive(Clone, Copy, Parameter, State)]
struct Restored {
    restored: Desc<u8>,
    restored_fp8: Written<f32>,
    restored_mx: Written<e8m0>,
    /// Otherwise it writes only the data of heads that have centres.
    restores_all: Bool,
    /// Whether all sequences have the first one's queries.
    shared_q: Bool,
    /// What the data has been multiplied by since it was quantised.
    sign: F32,
}

/// Rounds queries again as if they had been quantised for their keys: with no centre, with the keys'
/// rotation, and with shifts. Its grid has `extents.blocks` CTAs for each head of each sequence, and
/// those with nothing to do end at once.
///
/// Without a rotation a scale only grows, by a power of two, so what needs no change stays exact.
#[tlx::kernel]
pub fn requantise(
    head_dim: &usize,
    data: Desc<u8>,
    side: Side,
    extents: Extents,
    notes: BothNotes,
    scales: Scales,
    codes: Codes,
    shifts: Target,
    to: Restored,
) {
    let (head_dim, Extents { batch, heads, blocks: ctas }) = (*head_dim, extents);
    num_warps(warps(head_dim));
    export_constant("head_dim", head_dim);
    export_constant("tile_rows", SCALED_ROWS);
    let ring = Ring::new(local_alloc([SCALED_ROWS, head_dim], 1), 1);
    let result = local_alloc([SCALED_ROWS, head_dim], 1);
    let frames = Frames::new(head_dim, 1);
    gdc_wait();
    gdc_launch_dependents();
    let (outer, cta) = div_rem(program_id(0), ctas);
    let (sequence, head) = div_rem(outer, heads);
    let source = select(to.shared_q, 0, sequence);
    let records = [notes.own.record(source, batch, head), notes.of_keys(sequence, batch, head)];
    let (contents, [own, keys]) = (records.map(Contents::of_all), frames.at(val(0)));
    let rounds = to.restores_all | (contents[0].centres > 0);
    if rounds | (contents[1].centres > 0) {
        own.fill(contents[0]);
        keys.fill(contents[1]);
        let [from, span] = [source, sequence].map(|it| side.span(it, batch, head));
        let (mut loads, mut blocks) = (ring.producer(), ring.consumer());
        for row in (cta * SCALED_ROWS..span.len).step_by(ctas * SCALED_ROWS) {
            loads.load(data, from.at(row, 0));
            let block = first_block(side, sequence, span) + row / SCALED_ROWS;
            let [read, written] = [from, span].map(|it| [it.batch, head, block]);
            let scale =
                scales.of_block(side, Place { sequence: source, span: from, row }, val(true));
            let slot = blocks.wait();
            let x = scales.apply_mx(codes.widen(load_rows(*slot, 8)), read, heads);
            slot.release();
            let x = undo((x, scale), [own; 2], notes.own.slot(read), to.sign);
            keys.write_shifts(|| x, shifts.target.slot(written));
            if rounds {
                async_descriptor_store_wait(0);
                if scales.is_mx() & (head_dim == packed::HEAD_DIM) {
                    let (data, powers) = to_mxfp8_block::<e4m3>(x);
                    local_store(result[0], data.bitcast());
                    let places = packed::places(val(0), head_dim / packed::RUN);
                    (to.restored_mx.at(written, heads, packed::BYTES) + places).store(powers);
                } else {
                    let x = keys.rotate(x);
                    let fitted = (codes.scale(x) * keys.norm()).max(LEAST_SCALE);
                    let doubled = doubled_until(scale, fitted / TOLERANCE);
                    let scale = select(own.is_rotated() | keys.is_rotated(), fitted, doubled);
                    to.restored_fp8.at(written, heads, 1).store(scale);
                    codes.store(result[0], x * (keys.norm() / scale));
                }
                async_descriptor_store(to.restored, result[0], span.at(row, 0));
            }
        }
    }
}

fn doubled_until(scale: F32, least: F32) -> F32 {
    let [bits, wanted] = [scale.max(LEAST_SCALE), least].map(|it| it.bitcast::<i32>());
    (bits + (((wanted - bits).max(0) + FRACTION) & !FRACTION)).bitcast()
}
