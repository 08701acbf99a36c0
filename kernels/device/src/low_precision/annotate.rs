//! The kernel that chooses the centres and the rotation of each head of each sequence.
//!
//! The first centre comes from the first rows. Then two rows at the end of each block are probed, and
//! if they share an offset that no centre takes off, the rows before them give the next. A centre
//! serves from that block on, so no block depends on a later one.

use tlx::*;

use super::SCALED_ROWS;
use super::notes::{CENTRES, Header, NEVER, Notes, mix};
use crate::problem::{Side, Span};
use crate::schedule::div_rem;
use crate::strided::Strided;

/// The rows from which a centre is chosen.
const SAMPLE: usize = 32;

/// So many of them must be like a probe, to give a centre and to count as drowned. A token that merely
/// repeats does neither.
const QUORUMS: [usize; 2] = [16, 28];

/// The blocks that are probed at once, and how far apart the two rows of each lie.
const PROBED: usize = 32;
const APART: usize = 7;

/// Two rows share an offset if their squared distance from each centre is so many times that between
/// them. Rotary embeddings make offsets drift, so below the second, centres are spread evenly over the
/// sequence. From the third on, rounding would drown what tells one row from the other.
const SHARED: f32 = 2.0;
const URGENT: f32 = 8.0;
const DROWNING: f32 = 32.0;

/// A centre is worth having if its square is this share of the channels' squared interquartile ranges,
/// or one channel's is so many times its own range.
const WORTHY_SHARE: f32 = 0.25;
const WORTHY_CHANNEL: f32 = 3.0;

/// Channels are alike if none is this many times as large as their mean, or as small.
const ALIKE: f32 = 3.0;

/// One tensor, for TMA and for single rows, and its notes.
#[derive(Clone, Copy, Parameter, State)]
struct Tensor {
    x: Desc<bf16>,
    probed: Strided,
    notes: Notes,
}

/// What [`annotate`] is asked for.
#[derive(Clone, Copy, Parameter, State)]
struct Request {
    centres: Bool,
    rotates: Bool,
    seed: U32,
    /// The words of a record behind its centres.
    spare: I32,
}

/// Writes a tensor's records. Its grid has a CTA for each.
///
/// A rotation spreads the rounding errors of large channels over small ones, which large queries then
/// magnify. So a head that may have centres is rotated only if its channels are alike, as they came.
#[tlx::kernel]
pub fn annotate(
    head_dim: &usize,
    tensor: Tensor,
    side: Side,
    batch: I32,
    heads: I32,
    request: Request,
) {
    let head_dim = *head_dim;
    num_warps(threads(head_dim) / 32);
    export_constant("head_dim", head_dim);
    export_constant("tile_rows", SAMPLE);
    let ring = Ring::new(local_alloc::<bf16>([SAMPLE, head_dim], 1), 1);
    let sorted = local_alloc::<bf16>([SAMPLE, head_dim], 1);
    gdc_wait();
    gdc_launch_dependents();
    let (sequence, head) = div_rem(program_id(0), heads);
    let (span, record) =
        (side.span(sequence, batch, head), tensor.notes.record(sequence, batch, head));
    let centres = local_alloc::<f32>([1, head_dim], CENTRES);
    let probes = local_alloc([PROBED, head_dim], 2);
    let mut search = Search { x: tensor.probed, span, probes, centres, count: val(0) };
    let mut header = Header::new(request.rotates, request.seed);
    let (mut loads, mut samples) = (ring.producer(), ring.consumer());
    // The last row of the sample, which the others must be like. The first sample has none.
    let mut probe = select(request.centres, -1, val(NEVER));
    while probe < NEVER {
        let (first, block) = ((probe - (SAMPLE - 1)).max(0), probe.max(0) / SCALED_ROWS);
        loads.load(tensor.x, span.at(first, 0));
        let slot = samples.wait();
        let rows = load_by_vectors(*slot).to::<f32>();
        let mut counts = rows.abs().reduce_max(1) > 0.0;
        if probe >= 0 {
            let distances = squares(
                rows - local_gather(*slot, full([1, head_dim], probe - first), 0).to::<f32>(),
            );
            counts &= distances * SHARED < search.nearest(rows);
        }
        let sample = Sample::new(*slot, release_layout(counts), sorted[0]);
        slot.release();
        header.is_rotated &= (probe >= 0) | sample.is_alike;
        let quorum = select(search.count < CENTRES, QUORUMS[0], val(QUORUMS[1]));
        let mut next = select(probe < 0, 0, block + 1);
        if sample.is_worthy & ((probe < 0) | (sample.rows >= quorum)) {
            header.firsts =
                select(arange(header.firsts.shape()[0]).eq(search.count), block, header.firsts);
            if search.count < CENTRES {
                local_store(centres[search.count], sample.centre);
                let columns = arange(head_dim).expand_dims(0).to::<u32>();
                let hashes = mix(mix(sample.centre.bitcast::<u32>() + columns)).reduce_sum(1);
                header.fingerprint = mix(header.fingerprint + hashes.item());
                search.count += 1;
            } else {
                next = val(NEVER);
            }
        }
        probe = search.next_probe(next);
    }
    for centre in val(0)..CENTRES {
        let mut vector = zeros([1, head_dim]);
        if centre < search.count {
            vector = local_load(centres[centre]);
        }
        record.write_centre(centre + 1, vector);
    }
    record.write_header(header, request.spare);
}

/// The rows of a head, and its centres so far.
#[derive(Clone, Copy, State)]
struct Search {
    x: Strided,
    span: Span,
    probes: Buffers<u16>,
    centres: Buffers<f32>,
    count: I32,
}

#[tlx::device]
impl Search {
    /// The last row of the first block from `block` on that needs another centre, or [`NEVER`].
    fn next_probe(self, mut block: I32) -> I32 {
        let blocks = self.span.len.div_ceil(SCALED_ROWS);
        let mut found = val(NEVER);
        while (found == NEVER) & (block < blocks) {
            let each = block + arange(PROBED).expand_dims(1);
            let last = (each * SCALED_ROWS + (SCALED_ROWS - 1)).min(self.span.len - 1);
            let [a, b] =
                self.fetch([last, last - APART].map(|rows| select(each < blocks, rows, -1)));
            let (gap, distance) = (squares(a - b), self.nearest((a + b) * 0.5));
            let ratio = select(each * CENTRES >= self.count * blocks, full([1, 1], SHARED), URGENT);
            let ratio = select(self.count < CENTRES, ratio, DROWNING);
            let is_shared = (gap * ratio < distance) & (distance < f32::INFINITY);
            found = select(is_shared, last, NEVER).reduce_min(0).item();
            block += PROBED;
        }
        found
    }

    /// The squared distance of each row from the nearest centre, or from zero.
    fn nearest(self, rows: Tile<f32>) -> Tile<f32> {
        let mut least = squares(rows);
        for centre in 0..self.count {
            least = least.min(squares(rows - local_load(self.centres[centre])));
        }
        least
    }

    /// The rows with these numbers. Those below 0 are zeros.
    fn fetch(self, numbers: [Tile<i32>; 2]) -> [Tile<f32>; 2] {
        let Span { batch, head, end, len, .. } = self.span;
        let columns = arange(self.head_dim()).expand_dims(0);
        for (stage, rows) in numbers.into_iter().enumerate() {
            let at = self.x.at((batch, head), end - len + rows, columns);
            async_load(
                at.contiguous(8).masked((rows >= 0) & (columns < self.x.words)),
                self.probes[stage],
            );
        }
        async_load_commit_group();
        async_load_wait_group(0);
        [0, 1].map(|stage| load_by_vectors(self.probes[stage]).bitcast::<bf16>().to())
    }

    fn head_dim(self) -> usize {
        self.centres.shape()[1]
    }
}

/// One sorts each channel.
fn threads(head_dim: usize) -> usize {
    head_dim.max(128)
}

fn load_by_vectors<T: Element>(rows: Smem<T>) -> Tile<T> {
    require_layout(
        local_load(rows),
        &Layout::new().along(1, 8, 8).along(0, threads(rows.shape()[1]) / 8, 1),
    )
}

fn squares(rows: Tile<f32>) -> Tile<f32> {
    (rows * rows).reduce_sum(1)
}

/// What some rows tell. NaN and infinity do not count.
#[derive(Clone, Copy)]
struct Sample {
    /// Each channel's median, or as near to it as leaves three quarters of the rows no larger than they
    /// were. So a few rows cannot move it far, whatever they hold.
    centre: Tile<f32>,
    rows: I32,
    is_worthy: Bool,
    is_alike: Bool,
}

#[tlx::device]
impl Sample {
    /// Of those of `rows` for which `counts` holds. It overwrites `sorted`.
    fn new(rows: Smem<bf16>, counts: Tile<bool>, sorted: Smem<bf16>) -> Self {
        let head_dim = rows.shape()[1];
        let by_columns = Layout::new().along(1, head_dim, 1).copies(threads(head_dim) / head_dim);
        let rows = require_layout(local_load(rows), &by_columns).to::<f32>();
        let counts = counts & (rows.abs() < f32::INFINITY);
        local_store(sorted, sort_columns(select(counts, rows, f32::INFINITY)).to());
        let finite = counts.to::<i32>().reduce_sum(0);
        let last = (finite - 1).max(0);
        let at = |rank| select(finite < 1, 0.0, local_gather(sorted, rank, 0).to::<f32>());
        let [lower, median, upper] = [last / 4, last / 2, last - last / 4].map(at);
        let centre = median.max(upper.min(0.0) * 2.0).min(lower.max(0.0) * 2.0);
        let any = |is: Tile<bool>| is.to::<i32>().reduce_max(1).item() > 0;
        let stands_out = centre.abs() > (upper - lower) * WORTHY_CHANNEL;
        let is_worthy = any(stands_out | (squares(centre) > squares(upper - lower) * WORTHY_SHARE));
        let sizes = at(last - last / 8).max(-at(last / 8));
        let mean = sizes.reduce_sum(1) / head_dim as f32;
        let is_alike = !any((sizes > mean * ALIKE) | (sizes * ALIKE < mean));
        Self { centre, rows: finite.reduce_max(1).item(), is_worthy, is_alike }
    }
}

/// Puts each in rising order, by a bitonic network.
fn sort_columns(x: Tile<f32>) -> Tile<f32> {
    let count = x.shape()[0];
    let mut rows = Vec::from_iter((0..count).map(|row| x.slice([row, 0], x.shape().with(0, 1))));
    for run in (1..=count.ilog2()).map(|bits| 1usize << bits) {
        for apart in (0..run.ilog2()).rev().map(|bits| 1 << bits) {
            for row in (0..count).filter(|row| row & apart == 0) {
                let (low, high) =
                    if row & run == 0 { (row, row + apart) } else { (row + apart, row) };
                (rows[low], rows[high]) = (rows[low].min(rows[high]), rows[low].max(rows[high]));
            }
        }
    }
    concat(&rows, 0)
}
