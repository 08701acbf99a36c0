//! The role that schedules a CTA's tiles, and the mailbox through which the others learn of them.

use std::ops::Range;

use tlx::*;

use crate::interleaving::Interleaving;
use crate::mask::Mask;
use crate::packing::{Packed, Packing};
use crate::progress::{Listener, Progress, Reporter};
use crate::rules::{Cut, Features, Rules};
use crate::schedule::{Claims, Grid, Place, div_rem, div_rem_unless_one};
use crate::work::{Message, Split, Work};
use crate::{Pass, Problem, Schedule, Variant};

const MAILBOX_SLOTS: usize = 4;

/// A CTA that claims far ahead may have work queued when the others have run out, but one that
/// claims late starves. So it claims a tile once the one before has begun, if that has more blocks
/// than the second of these; or once the one before that has, if more than the first. A pipeline that
/// reports its [`Progress`] goes by that instead.
const LOOK_AHEAD_BLOCKS: [usize; 2] = [2, 11];

/// The tiles that an index stands for, if CTAs take whole heads.
const RUN: usize = 2;

/// How a pipeline cuts up the scores.
#[derive(Clone, Copy)]
pub(crate) struct Tiling {
    pub pass: Pass,
    /// The queries of a forward tile, or the keys of a backward one, in the whole cluster.
    pub rows: usize,
    /// The rows of the other side that a step takes.
    pub block: usize,
    pub head_dim: usize,
    /// The tasks of a CTA that take a [`Reader`].
    pub readers: usize,
    /// Whether the target has cluster launch control, and the kernel may use it.
    pub launch_control: bool,
}

/// The tiles of one CTA.
#[derive(Clone, Copy)]
pub(crate) struct Tiles<V> {
    pub problem: Problem,
    pub rules: Rules<V>,
    schedule: Schedule,
    tiling: Tiling,
    message: Message,
    mailbox: Ring<Buffers<i32>>,
    requests: Option<Ring<Clc>>,
    progress: Option<Progress>,
    tells_sequence: bool,
    takes_heads: bool,
    /// A sequence with no more queries has no forward tiles.
    fewest_queries: Option<I32>,
    /// Whether the kernel may start before the one ahead of it has ended.
    overlaps: bool,
}

/// One task's view of the mailbox.
#[derive(State)]
pub(crate) struct Reader {
    message: Message,
    mailbox: Consumer<Buffers<i32>>,
    is_follower: bool,
}

/// The tiles that a task has yet to do.
#[derive(State)]
pub(crate) struct Remaining {
    reader: Reader,
    work: Work,
}

#[tlx::device]
impl<V: Variant> Tiles<V> {
    pub fn new(problem: Problem, variant: V, schedule: Schedule, tiling: Tiling) -> Self {
        Self::with_choices((false, None), (problem, variant, schedule), tiling, |_| (None, None))
    }

    /// One CTA gets all the keys in use of a sequence's head, tile after tile.
    pub fn taking_heads(arguments: (Problem, V, Schedule), tiling: Tiling) -> Self {
        Self::with_choices((true, None), arguments, tiling, |_| (None, None))
    }

    /// Backward tiles that may be split. One task must [report](Self::reporter) each step.
    pub fn interleaved(
        arguments: (Problem, V, Schedule),
        tiling: Tiling,
        (interleaving, turns): (Interleaving, Ptr<i32>),
    ) -> Self {
        let division = |_| (None, Some(interleaving.tile_splits));
        let tiles = Self::with_choices((false, Some(interleaving)), arguments, tiling, division);
        let progress = Some(Progress::new(tiles.schedule.is_dynamic(), turns));
        Self { progress, ..tiles.overlapping() }
    }

    /// `division` says, for the variant's features, how heads are packed and how many splits a tile has.
    pub fn divided(
        arguments: (Problem, V, Schedule),
        tiling: Tiling,
        division: impl Fn(Features) -> (Option<Packing>, Option<I32>),
    ) -> Self {
        Self::with_choices((false, None), arguments, tiling, division).overlapping()
    }

    fn with_choices(
        (takes_heads, interleaving): (bool, Option<Interleaving>),
        (problem, variant, schedule): (Problem, V, Schedule),
        tiling: Tiling,
        division: impl Fn(Features) -> (Option<Packing>, Option<I32>),
    ) -> Self {
        export_constant("contract", crate::CONTRACT);
        export_constant("head_dim", tiling.head_dim);
        export_constant("tile_rows", tiling.rows * if takes_heads { RUN } else { 1 });
        export_constant("block_rows", tiling.block);
        export_constant("launch_control", tiling.launch_control);
        let Tiling { pass, rows, block, .. } = tiling;
        let rules = Rules::new(problem, variant, Cut { pass, rows, block, passes: 1 });
        export_constant("skips", rules.features.skips());
        export_constant("has_sink", rules.features.has_sink);
        rules.features.normalises.then(|| export_constant("normalises", true));
        let (packing, splits) = division(rules.features);
        export_constant("packs", packing.is_some());
        export_constant("splits", splits.is_some());
        let side = pass.orient((problem.q, problem.k)).0;
        let splits = splits.map(|count| (count, select(side.is_jagged(), 1, problem.batch)));
        let message =
            Message { problem, has_successor: takes_heads, packing, splits, interleaving };
        let mailbox = Ring::new(local_alloc(message.shape(), MAILBOX_SLOTS), tiling.readers);
        let requests = tiling.launch_control.then(|| clc_create_context(1, 1));
        let tells_sequence = !rules.features.is_plain();
        Self {
            problem,
            rules,
            schedule,
            tiling,
            message,
            mailbox,
            requests,
            progress: None,
            tells_sequence,
            takes_heads,
            fewest_queries: None,
            overlaps: false,
        }
    }

    /// Lets the kernel start before the one ahead of it has ended. No role may touch global memory before
    /// its first tile.
    pub fn overlapping(self) -> Self {
        Self { overlaps: true, ..self }
    }

    /// Sends [`Work::sequence`] even if the variant has no use for it.
    pub fn with_sequences(self) -> Self {
        Self { tells_sequence: true, ..self }
    }

    /// Leaves out the sequences that have no more queries than the `fewest`.
    pub fn of_more_queries(self, fewest: Option<I32>) -> Self {
        Self { fewest_queries: fewest, ..self }
    }

    /// Schedules each tile `passes` times in a row.
    pub fn in_passes(mut self, passes: usize) -> Self {
        self.rules.cut.passes = passes;
        self
    }

    /// The role of one warp: it claims tiles, and tells the other roles all about each.
    pub fn schedule(self) {
        // No role reads what the kernel before writes until it has its first message. A tile that
        // follows from the launch arguments alone is worked out while that kernel ends.
        if self.overlaps {
            export_constant("overlaps", true);
            if self.problem.lengths_vary()
                | self.schedule.reads_memory()
                | self.rules.features.skips()
            {
                gdc_wait();
            }
        }
        let (mut claims, mut mailbox) =
            (Claims::new(self.schedule, self.requests), self.mailbox.producer());
        let mut index = claims.next();
        let Message { packing, splits, interleaving, .. } = self.message;
        // The splits of a forward tile are neighbours, and interleaved ones count as heads.
        let splits = splits.filter(|_| interleaving.is_none());
        let mut listener = self.progress.map(Progress::listener);
        let count = || self.schedule.count(self.grid(), packing);
        while index < splits.map_or_else(count, |(splits, _)| count() * splits) {
            let (mut tile, split) =
                splits.map_or((index, val(0)), |it| div_rem_unless_one(index, it.0));
            // The counter passes over sequences in their own order.
            if self.tiling.pass == Pass::Forward && self.fewest_queries.is_none() {
                tile = self.schedule.by_falling_keys(self.grid(), self.problem.k, tile);
            }
            let tiles = self.sparing_registers();
            let last_tiles = tiles.message.interleaving.map(|it| it.last_section_tiles);
            let ties = self.rules.variant.ties_sequences();
            let place = self.schedule.place(tiles.grid(), (packing, last_tiles, ties), tile);
            if place.tile >= 0 {
                let head = tiles.head(place, split);
                if self.takes_heads {
                    let run = self.run(head, place.tile);
                    for tile in run.start..run.end {
                        self.announce(self.cut(head, tile), &mut mailbox, &mut listener);
                    }
                } else {
                    self.announce(tiles.cut(head, place.tile), &mut mailbox, &mut listener);
                }
            }
            if let Some(fewest) = self.fewest_queries {
                self.schedule.pass_over(tiles.grid(), place.sequence, fewest);
            }
            index = claims.next();
        }
        self.await_inputs();
        // No sooner, or the guard would hold on to a multiprocessor that was left free.
        gdc_launch_dependents();
        self.message.send(self.message.end(), mailbox.acquire());
        listener.iter_mut().for_each(|it| it.hear_all_but(val(0)));
    }

    /// The same for one claim. With an interleaving, the scheduler has too few registers and predicates
    /// to keep what follows from the launch arguments, so it works that out anew.
    fn sparing_registers(mut self) -> Self {
        if let Some(interleaving) = &mut self.message.interleaving {
            *interleaving = interleaving.opaque();
            let Problem { batch, heads, kv_heads, window_left, window_right, top_left, .. } =
                &mut self.problem;
            *top_left = opaque(top_left.to::<i32>()) != 0;
            [batch, heads, kv_heads, window_left, window_right]
                .into_iter()
                .for_each(|it| *it = opaque(*it));
            self.rules.problem = self.problem;
        }
        self
    }

    /// Sends a tile, and waits until it is time to claim the next.
    fn announce(
        self,
        mut work: Work,
        mailbox: &mut Producer<Buffers<i32>>,
        listener: &mut Option<Listener>,
    ) {
        if work.is_tile() {
            self.await_inputs();
            for pass in 0..self.rules.cut.passes {
                work.pass = val(pass);
                self.message.send(work, mailbox.acquire());
                if let Some(listener) = listener {
                    listener.follow(work.steps(self.rules.features.lists), MAILBOX_SLOTS);
                }
            }
            let blocks = work.last - work.lowest + 1;
            if listener.is_none() && self.schedule.is_dynamic() & (blocks > LOOK_AHEAD_BLOCKS[0]) {
                // Readers go in order, so one empty slot speaks for all before it.
                let mut ahead = mailbox.clone();
                (2..MAILBOX_SLOTS).for_each(|_| _ = ahead.claim());
                if blocks > LOOK_AHEAD_BLOCKS[1] {
                    let _ = ahead.claim();
                }
                let _ = ahead.acquire();
            }
        }
    }

    fn await_inputs(self) {
        if self.overlaps {
            gdc_wait();
        }
    }

    pub fn reporter(self) -> Option<Reporter> {
        self.progress.map(Progress::reporter)
    }

    /// The tiles of a head's run of this `number`. The first run has all that are in use, however many.
    fn run(self, head: Work, number: I32) -> Range<I32> {
        let [used, all] = [head.k.len, head.allotted_keys].map(|it| it.div_ceil(self.tiling.rows));
        let start_of = |number: I32| select(number == 0, 0, used.max(number * RUN).min(all));
        Range { start: start_of(number), end: start_of(number + 1) }
    }

    /// What follows the last tile.
    pub fn end(self) -> Work {
        self.message.end()
    }

    pub fn reader(self) -> Reader {
        Reader { message: self.message, mailbox: self.mailbox.consumer(), is_follower: false }
    }

    /// Each tile in turn. This takes the task's reader.
    pub fn each(self) -> DeviceIter<Remaining> {
        self.reader().each()
    }

    /// Each tile in turn, for a task that is none of the `readers`, and neither waits nor releases.
    /// Before each message, it must have heard from a reader that has it; and some reader must hear
    /// from this task before releasing it.
    pub fn follow(self) -> DeviceIter<Remaining> {
        Reader { is_follower: true, ..self.reader() }.each()
    }

    /// The mask of `rows` rows of a tile, from `offset` on.
    pub fn mask(self, work: Work, offset: impl IntoI32, rows: usize) -> Mask<V> {
        let (member, query) = work.locate(offset.into_i32());
        let packed = work.packed.map(|packed| Packed { member, ..packed });
        Mask { packed, ..self.rules.mask(work, work.first + query, rows) }
    }

    fn grid(self) -> Grid {
        let Problem { batch, heads, kv_heads, q, k, .. } = self.problem;
        let costs_rise = self.tiling.pass == Pass::Forward;
        let (side, heads) = if costs_rise { (q, heads) } else { (k, kv_heads) };
        let rows = self.tiling.rows * if self.takes_heads { RUN } else { 1 };
        let interleaving = self.message.interleaving;
        let heads = interleaving.map_or(heads, |it| heads * it.tile_splits);
        Grid { side, batch, heads, rows, costs_rise }
    }

    /// The spans of the head that `place` lies in.
    fn head(self, place @ Place { sequence, head, .. }: Place, split: I32) -> Work {
        let (problem, interleaving) = (self.problem, self.message.interleaving);
        let (head, split) = interleaving.map_or((head, split), |it| div_rem(head, it.tile_splits));
        let head = self.message.packing.map_or(head, |packing| head * packing.heads);
        let (q_head, k_head) = match self.tiling.pass {
            Pass::Forward => (head, div_rem(head, problem.queries_per_kv_head()).0),
            Pass::Backward => {
                let member = interleaving.map_or(val(0), |it| it.first_member(split));
                (head * problem.queries_per_kv_head() + member, head)
            }
        };
        let mut work = Work::new(problem, sequence, q_head, k_head);
        (work.split, work.interleaving) = (self.message.split(split), interleaving);
        work.number = interleaving.map(|_| self.grid().number(place, work.allotted_keys));
        if !self.tells_sequence {
            work.sequence = val(0);
        }
        work
    }

    /// One tile of a head.
    fn cut(self, mut work: Work, tile: I32) -> Work {
        let Tiling { pass, rows, block, .. } = self.tiling;
        let (first, packed) = self.message.packing.map(|it| it.start(tile * rows)).unzip();
        let first = first.unwrap_or_else(|| tile * rows);
        work.packed = packed;
        let mut blocks = self.rules.entries(Mask { packed, ..self.rules.mask(work, first, rows) });
        if let Some((interleaving, split)) = work.interleaving.zip(work.split) {
            blocks = interleaving.share(blocks, split.index);
        } else if let Some(split) = work.split {
            blocks = share(blocks, split);
            work.statistics = work.partial(work.out).index(self.problem.heads);
        }
        (work.lowest, work.last) = (blocks.start, (blocks.end - 1).max(0));
        let is_empty = blocks.end == 0;
        if pass == Pass::Forward {
            let reached = self.fewest_queries.map_or(first, |fewest| first.max(fewest));
            work.first = select(reached < work.out.len, first, -1);
        } else {
            let before = self.rules.mask(work, first - rows, rows).blocks(block);
            let follows_until = match self.rules.features.skips() {
                true => select(first > 0, i32::MAX, 0),
                false => select(is_empty, 0, before.end),
            };
            (work.first, work.follows_until) = (first, follows_until);
            if self.message.has_successor {
                let after = self.rules.mask(work, first + rows, rows).blocks(block);
                work.precedes_from = Some(select(after.end == 0, i32::MAX, after.start));
            }
            work.out.len = select(is_empty, 0, work.out.len);
        }
        work.k = work.k.with_len(select(is_empty, 0, work.k.len));
        work
    }
}

/// A split's even share of some `entries`, or `0..0`. The last split has some if any has.
#[tlx::device]
fn share(entries: Range<I32>, Split { index, count, .. }: Split) -> Range<I32> {
    let Range { mut start, mut end } = entries;
    if count > 1 {
        let bounds = [index, index + 1].map(|index| div_rem((end - start) * index, count).0);
        (start, end) = (start + bounds[0], start + bounds[1]);
    }
    Range { start: select(start < end, start, 0), end: select(start < end, end, 0) }
}

#[tlx::device]
impl Reader {
    /// The next tile, and at last [`Work::end`].
    pub fn next(&mut self) -> Work {
        let slot = if self.is_follower { self.mailbox.claim() } else { self.mailbox.wait() };
        let work = self.message.receive(*slot);
        if !self.is_follower {
            slot.release();
        }
        work
    }

    /// The same, with its slot. Until that is released, the scheduler claims nothing after a long tile.
    pub fn hold(&mut self) -> (Work, FullSlot<Buffers<i32>>) {
        let slot = self.mailbox.wait();
        (self.message.receive(*slot), slot)
    }

    fn each(mut self) -> DeviceIter<Remaining> {
        Remaining { work: self.next(), reader: self }.each()
    }
}

#[tlx::device]
impl DeviceIterator for Remaining {
    type Item = Work;

    fn has_item(&self) -> Bool {
        self.work.is_tile()
    }

    fn item(&self) -> Work {
        self.work
    }

    fn advance(&mut self) {
        self.work = self.reader.next();
    }
}
