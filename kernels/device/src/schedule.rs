//! Which tile a CTA takes next.
//!
//! All tiles have an index. A CTA, or a cluster, claims indices and works out their tiles from the
//! offsets alone, so nothing runs before the kernel and the host never reads the offsets.

use tlx::*;

use crate::packing::Packing;
use crate::problem::Side;

/// The sequences that a warp reads at once.
const LANES: usize = 32;
/// With fewer keys for each sequence, or for each query, an order gains less than it takes to find.
const SORTED_KEYS: [usize; 2] = [512, 4];

/// The launch arguments that choose how tiles are ordered and claimed.
///
/// With neither `launch_control` nor a `counter`, indices are dealt in rounds, to the CTAs in rising
/// and falling order by turns. This zigzag evens out tiles that are sorted by cost.
#[derive(Clone, Copy, Parameter, State)]
pub struct Schedule {
    /// A zeroed number from which CTAs draw indices, or null.
    counter: Ptr<i32>,
    /// Whether the grid has a cluster for each index, and running ones take over the others.
    launch_control: Bool,
    /// The number of tiles and then the sequence, head and tile of each, or null.
    plan: Ptr<i32>,
    /// Heads are taken in sections of about this many tiles, each sorted by cost. That evens out the
    /// load, while the few heads in use stay in L2.
    section_tiles: I32,
}

/// The tiles of a problem: each head of each sequence on one side, cut into runs of `rows`.
#[derive(Clone, Copy, State)]
pub(crate) struct Grid {
    pub side: Side,
    pub batch: I32,
    pub heads: I32,
    pub rows: usize,
    /// Whether later tiles cost more under a causal mask, as those of queries do.
    pub costs_rise: bool,
}

/// A tile of the [`Grid`].
#[derive(Clone, Copy, State)]
pub(crate) struct Place {
    pub sequence: I32,
    pub head: I32,
    /// -1 if the index has no tile.
    pub tile: I32,
}

/// The indices of one cluster.
#[derive(State)]
pub(crate) struct Claims {
    schedule: Schedule,
    requests: Option<(Producer<Clc>, Consumer<Clc>)>,
    round: I32,
}

#[tlx::device]
impl Schedule {
    /// Whether a CTA's indices depend on how fast it is.
    pub(crate) fn is_dynamic(self) -> Bool {
        self.launch_control | !self.counter.is_null()
    }

    pub(crate) fn reads_memory(self) -> Bool {
        !self.counter.is_null() | !self.plan.is_null()
    }

    /// The end of the indices.
    pub(crate) fn count(self, grid: Grid, packing: Option<Packing>) -> I32 {
        let (heads, tiles) = grid.packed(grid.side.rows, packing);
        let jagged = grid.first_slot(grid.batch + 1) * grid.heads;
        let all = select(grid.side.is_jagged(), jagged, grid.batch * heads * tiles);
        if grid.costs_rise { self.plan.load_masked(!self.plan.is_null(), all) } else { all }
    }

    /// Packed heads count as one. They need no more tiles than they would apart, so a jagged sequence
    /// keeps its slots. The last section may have `last_tiles` of its own. A sequence's heads follow
    /// each other, unless the variant `ties` a dense head's sequences.
    pub(crate) fn place(
        self,
        grid: Grid,
        (packing, last_tiles, ties): (Option<Packing>, Option<I32>, Option<Bool>),
        index: I32,
    ) -> Place {
        // Only the forward pass has plans.
        if grid.costs_rise && !self.plan.is_null() {
            let [sequence, head, tile] = [1, 2, 3].map(|at| (self.plan + index * 3 + at).load());
            Place { sequence, head, tile }
        } else {
            // The heads that are ordered together: those of one jagged sequence, or all dense ones.
            let (mut sequence, mut within) = (val(0), index);
            let (mut sequences, mut rows) = (grid.batch, grid.side.rows);
            if grid.side.is_jagged() {
                sequence = grid.sequence_of(div_rem(index, grid.heads).0);
                let first_slot = grid.first_slot(sequence);
                (within, sequences) = (index - first_slot * grid.heads, val(1));
                rows = grid.side.span(sequence, grid.batch, val(0)).len;
                if !grid.costs_rise {
                    // Falling offsets can hide a sequence's first tiles, which later ones wait for.
                    rows = select(grid.sequence_of(first_slot) == sequence, rows, 0);
                }
            }
            let (own_heads, tiles) = grid.packed(rows, packing);
            let heads = sequences * own_heads;
            let mut place = Place { sequence, head: val(0), tile: val(-1) };
            if within < heads * tiles {
                (place.head, place.tile) =
                    self.order(within, heads, tiles, (grid.costs_rise, last_tiles));
                if !grid.side.is_jagged() {
                    let either = |tied, usual| ties.map_or(usual, |it| select(it, tied, usual));
                    let (outer, inner) = div_rem(place.head, either(sequences, own_heads));
                    (place.sequence, place.head) = (either(inner, outer), either(outer, inner));
                }
            }
            place
        }
    }

    /// The index whose turn is this `index`. In a server's batch, the last 32 sequences go from the most
    /// `keys` to the fewest. CTAs then end together, and tiles that decode wait for memory while others multiply.
    pub(crate) fn by_falling_keys(self, grid: Grid, keys: Side, mut index: I32) -> I32 {
        let Grid { side, batch, heads, .. } = grid;
        let is_served =
            (keys.rows / SORTED_KEYS[0] >= batch) & (keys.rows / SORTED_KEYS[1] >= side.rows);
        if side.is_jagged() & keys.is_jagged() & is_served & self.plan.is_null() {
            let [own, next] = [0, 1].map(|next| (arange(LANES) + (batch + next - LANES)).max(0));
            let [starts, ends] = [own, next].map(|it| grid.first_slot(it) * heads);
            let lengths = (keys.offset(next, batch) - keys.offset(own, batch)).max(0);
            let (mut ranks, counts) = (lengths / LANES * LANES + arange(LANES), ends - starts);
            let mut rest = index - starts.reduce_min(0).item();
            // Offsets that fall leave no order in which each index has one turn.
            let rises = counts.reduce_min(0).item() >= 0;
            let mut goes_on = rises & (rest >= 0) & (index < ends.reduce_max(0).item());
            while goes_on {
                let is_top = ranks == ranks.reduce_max(0).item();
                let [start, count] =
                    [starts, counts].map(|all| select(is_top, all, 0).reduce_max(0).item());
                (index, goes_on) = (start + rest, rest >= count);
                (rest, ranks) = (rest - count, select(is_top, -1, ranks));
            }
        }
        index
    }

    /// Moves a counter past the jagged sequences from this one on that have at most the `fewest` rows.
    pub(crate) fn pass_over(self, grid: Grid, mut sequence: I32, fewest: I32) {
        let mut skipped = (grid.side.is_jagged() & !self.counter.is_null()).to::<i32>() * LANES;
        while skipped == LANES {
            let probes = sequence + arange(LANES);
            let [start, end] = [probes, probes + 1].map(|it| grid.side.offset(it, grid.batch));
            let stops = (end - start > fewest) | (probes > grid.batch);
            skipped = select(stops, arange(LANES), LANES).reduce_min(0).item();
            sequence += skipped;
            if skipped > 0 {
                let index = grid.first_slot(sequence) * grid.heads;
                let _ = atomic_max(self.counter.ordered(MemoryOrder::Relaxed), index);
            }
        }
    }

    /// The head and the tile at `index` among `heads` of `tiles` each. The costly tiles of a section
    /// come first; for the zigzag, sections rise and fall by turns, and the last one falls. Without
    /// `last_tiles`, CTAs that claim their tiles end on a whole section, as a small one evens out little.
    fn order(
        self,
        index: I32,
        heads: I32,
        tiles: I32,
        (costs_rise, last_tiles): (bool, Option<I32>),
    ) -> (I32, I32) {
        let (mut within, mut first_head, mut count, mut rises) = (index, val(0), heads, val(false));
        // Short jagged sequences have one section each, and their tiles wait for these divisions.
        if heads * tiles > last_tiles.unwrap_or(self.section_tiles) {
            let section_heads = div_rem(self.section_tiles, tiles).0.max(1);
            let last_heads = match last_tiles {
                Some(last_tiles) => div_rem(last_tiles, tiles).0,
                None => select(self.is_dynamic(), section_heads, 0),
            };
            let (end, (section, rest)) =
                (heads - last_heads, div_rem(index, section_heads * tiles));
            (within, first_head) = (rest, section * section_heads);
            count = section_heads.min(end - first_head);
            if index >= end * tiles {
                (within, first_head, count) = (index - end * tiles, end, last_heads);
            }
            let later_sections = div_rem(heads - 1 - first_head, section_heads).0;
            rises = !self.is_dynamic() & ((later_sections & 1) == 1);
        }
        let (rank, member) = div_rem(within, count);
        (first_head + member, select(rises == costs_rise, rank, tiles - 1 - rank))
    }
}

#[tlx::device]
impl Grid {
    /// The heads of a sequence of these `rows`, and the tiles of each.
    fn packed(self, rows: I32, packing: Option<Packing>) -> (I32, I32) {
        let pack = |it: Packing| (div_rem_unless_one(self.heads, it.heads).0, it.rows(rows));
        let (heads, rows) = packing.map_or((self.heads, rows), pack);
        (heads, rows.div_ceil(self.rows))
    }

    /// Each jagged sequence owns the slots from this one to the next sequence's first. That is a
    /// slot for each of its tiles and at most one more, and needs no sum over the batch.
    pub fn first_slot<K: Kind<With<Scalar> = K> + Kind<With<K> = K>>(
        self,
        sequence: Value<i32, K>,
    ) -> Value<i32, K> {
        first_slot(self.side.offset(sequence, self.batch), sequence, self.rows)
    }

    /// A number of its own for the tile at `place`, in a sequence of these `rows`. It
    /// rises by one from tile to tile of a head.
    pub fn number(self, place: Place, rows: I32) -> I32 {
        let tiles = rows.div_ceil(self.rows);
        let slot =
            select(self.side.is_jagged(), self.first_slot(place.sequence), place.sequence * tiles);
        slot * self.heads + place.head * tiles + place.tile
    }

    /// Each round tries a sequence in each lane. Even if the offsets fall, the result never falls with `slot`.
    pub fn sequence_of(self, slot: I32) -> I32 {
        let (mut low, mut high) = (val(-1), self.batch + 1);
        while low + 1 < high {
            let stride = (high - low + (LANES - 1)) >> LANES.ilog2();
            let probes = arange(LANES) * stride + low;
            let starts = first_slot(self.side.offset(probes, self.batch), probes, self.rows);
            low = select((probes < high) & (starts <= slot), probes, low).reduce_max(0).item();
            high = high.min(low + stride);
        }
        low
    }
}

#[tlx::device]
impl Claims {
    pub fn new(schedule: Schedule, requests: Option<Ring<Clc>>) -> Self {
        let requests = requests.map(|ring| (ring.producer(), ring.consumer()));
        Self { schedule, requests, round: val(0) }
    }

    /// The next index, which is past the end once there are no more.
    pub fn next(&mut self) -> I32 {
        let (Schedule { counter, launch_control, .. }, round) = (self.schedule, self.round);
        let [own, all] = [program_id(0), num_programs(0)].map(|ctas| ctas / cluster_size_1d());
        let mut index = round * all + select((round & 1) == 0, own, all - 1 - own);
        if cluster_size_1d() == 1 && !counter.is_null() {
            index = atomic_add(counter.ordered(MemoryOrder::Relaxed), 1);
        }
        if let Some((requests, answers)) = &mut self.requests {
            if launch_control & (round > 0) {
                clc_producer(requests);
                let cta = clc_consumer(answers);
                index = select(cta < 0, i32::MAX, cta / cluster_size_1d());
            }
        }
        self.round += 1;
        index
    }
}

/// [`Grid::first_slot`] of the sequence that starts at `offset`.
pub(crate) fn first_slot<K: Kind<With<Scalar> = K> + Kind<With<K> = K>>(
    offset: Value<i32, K>,
    sequence: Value<i32, K>,
    rows: usize,
) -> Value<i32, K> {
    offset / rows + sequence + 1
}

/// Of numbers that are not negative, for which division is shorter.
pub(crate) fn div_rem(a: I32, b: I32) -> (I32, I32) {
    let quotient = (a.to::<u32>() / b.to::<u32>()).to::<i32>();
    (quotient, a - quotient * b)
}

/// For a divisor that is mostly 1, as each division delays a short tile.
#[tlx::device]
pub(crate) fn div_rem_unless_one(a: I32, b: I32) -> (I32, I32) {
    if b == 1 { (a, val(0)) } else { div_rem(a, b) }
}
