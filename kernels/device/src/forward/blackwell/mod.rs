//! Attention forward on sm_100a.
//!
//! | Role       | Warps | Work                                                     |
//! |------------|-------|----------------------------------------------------------|
//! | `schedule` | 1     | claims tiles                                             |
//! | `load`     | 1     | TMA loads of Q, and of K and V through one ring          |
//! | `mma`      | 1     | issues S = Q Kᵀ and O += P V for both halves of the tile |
//! | `softmax`  | 2 x 4 | 128 queries each: turns S into P, and writes the LSE     |
//! | `finish`   | 4     | normalises O and stages it                               |
//! | `store`    | 1     | TMA stores of the output                                 |
//!
//! Tensor memory holds O and two buffers of S. Their use depends on the length of the values:
//!
//! | Values    | Halves | P lies     | A half's softmax runs under                |
//! |-----------|--------|------------|--------------------------------------------|
//! | up to 64  | 2      | apart      | its own next S, once it has read this one  |
//! | up to 128 | 2      | over its S | the other half's products                  |
//! | longer    | 1      | over its S | its own next S, which has the other buffer |
//!
//! Products run in the order of issue. So an S that follows the product that read its buffer's last P
//! needs no signal that it is free.
//!
//! In a pair of CTAs, each has its own queries, half of a block's keys and half of its values'
//! columns. The leader issues the products for both.

mod config;
mod softmax;

use std::ops::Range;

use tlx::*;

pub use self::config::BlackwellConfig;
use self::config::Registers;
use super::Tensors;
use super::division::Division;
use super::source::{Paged, Source};
use crate::pair::{is_pair, loaded, published, rank, released};
use crate::rules::Rules;
use crate::tiles::{Reader, Tiles, Tiling};
use crate::work::Work;
use crate::{Pass, Problem, Schedule, Variant, Visit};

const HALF_ROWS: usize = 128;

/// Attention forward for Blackwell.
#[tlx::kernel]
pub fn blackwell<T: Half, V: Variant>(
    config: &BlackwellConfig,
    tensors: Tensors<T>,
    problem: Problem,
    variant: V,
    schedule: Schedule,
    division: Division<T>,
) {
    run(config, (tensors, None), (problem, variant, schedule), division);
}

/// The same on the pages of a cache.
#[tlx::kernel]
pub(crate) fn blackwell_paged<T: Half, V: Variant>(
    config: &BlackwellConfig,
    tensors: Tensors<T>,
    problem: Problem,
    variant: V,
    schedule: Schedule,
    division: Division<T>,
    paged: Paged<T>,
) {
    run(config, (tensors, Some(paged)), (problem, variant, schedule), division);
}

#[tlx::device]
fn run<T: Half, V: Variant>(
    config: &BlackwellConfig,
    (tensors, paged): (Tensors<T>, Option<Paged<T>>),
    arguments: (Problem, V, Schedule),
    division: Division<T>,
) {
    let BlackwellConfig { head_dim, value_dim, keys, stages, early_keys, launch_control, .. } =
        *config;
    assert!(stages >= 2, "a step holds a block of values while it waits for the next keys");
    config.paired.then(two_ctas);
    let (halves, (slots, staged), ctas) = (config.halves, config.staging, cluster_size_1d());
    let (pass, rows, readers) = (Pass::Forward, ctas * halves * HALF_ROWS, halves + 4);
    let tiling = Tiling { pass, rows, block: keys, head_dim, readers, launch_control };
    export_constant("value_dim", value_dim);
    let tiles =
        division.tiles(arguments, tiling).of_more_queries(paged.map(|it| it.fewest_queries));
    let registers = Registers::new(config, tiles.rules.features);
    let s = tmem_alloc::<f32>([HALF_ROWS, keys], 2);
    let o = tmem_alloc([HALF_ROWS, value_dim], halves);
    let p = if config.keeps_apart() {
        tmem_alloc([HALF_ROWS, keys], 2)
    } else {
        s.overlay([HALF_ROWS, keys], 0)
    };
    let kv = local_alloc([keys / ctas, head_dim.max(value_dim)], stages);
    let pipeline = Pipeline {
        config: *config,
        registers,
        tensors,
        source: Source { problem: tiles.problem, maps: [tensors.k, tensors.v], paged },
        division,
        tiles,
        queries: loaded(local_alloc([HALF_ROWS, head_dim], halves)),
        blocks: loaded(kv),
        values: if is_pair() { kv.overlay([keys, value_dim / 2], 0) } else { kv },
        scores: Ring::new(s, 1),
        probs: published(p),
        late_probs: (early_keys < keys).then(|| published(p)),
        added: Ring::signals(halves, 1),
        normalisers: Ring::new(local_alloc([HALF_ROWS, 1], halves), 1),
        sums: released(o, 1),
        open_sums: o,
        sum_slots: o.reuse([HALF_ROWS, staged], halves * value_dim / staged),
        outputs: Ring::new(local_alloc([HALF_ROWS, staged], slots), 1),
    };
    async_tasks(|| {
        let helper = |name| async_task(name).warps(1).registers(registers.helpers);
        helper("schedule").run(|| tiles.schedule());
        helper("load").run(|| pipeline.load());
        helper("mma").run(|| if rank() == 0 { pipeline.mma() } else { for _ in tiles.each() {} });
        async_task("softmax").warps(4).replicate_shared(halves, |half| pipeline.softmax(half));
        async_task("finish").warps(4).registers(registers.finish).run(|| pipeline.finish());
        helper("store").run(|| pipeline.store());
    });
}

/// Rings have a stage for each half or for each buffer of S, except `blocks` and `outputs`.
#[derive(Clone, Copy)]
struct Pipeline<T: Half, V> {
    config: BlackwellConfig,
    registers: Registers,
    tensors: Tensors<T>,
    source: Source<T>,
    division: Division<T>,
    tiles: Tiles<V>,
    queries: Ring<Buffers<T>>,
    blocks: Ring<Buffers<T>>,
    /// The slots of `blocks` again, as they hold V.
    values: Buffers<T>,
    scores: Ring<Buffers<f32, Tensor>>,
    /// Full once the early keys' weights are written, and O is rescaled.
    probs: Ring<Buffers<T, Tensor>>,
    late_probs: Option<Ring<Buffers<T, Tensor>>>,
    /// Empty once the last step's P V is done. Only a half that looks ahead needs to hear that.
    added: Ring,
    /// What O is multiplied by after the last product.
    normalisers: Ring<Buffers<f32>>,
    sums: Ring<Buffers<f32, Tensor>>,
    /// O again: to be rescaled between two products, and cut like the slots of `outputs`.
    open_sums: Buffers<f32, Tensor>,
    sum_slots: Buffers<f32, Tensor>,
    outputs: Ring<Buffers<T>>,
}

#[tlx::device]
impl<T: Half, V: Variant> Pipeline<T, V> {
    /// Loads come in the order in which the products need them.
    fn load(self) {
        let (mut queries, mut blocks) = (self.queries.producer(), self.blocks.producer());
        let (mut behind, looks_ahead) = ((self.tiles.end(), val(0)), self.config.looks_ahead());
        let BlackwellConfig { head_dim, value_dim, keys, .. } = self.config;
        let (k, v) = ([keys, head_dim], [keys, value_dim]);
        for work in self.tiles.each() {
            for entry in (work.lowest..=work.last).rev() {
                let block = (work, self.tiles.rules.visit(work, entry).block);
                self.source.load((0, &mut blocks), block, k);
                if entry == work.last {
                    for half in val(0)..self.config.halves {
                        let rows = (work, first_row(half));
                        self.division.load_queries(self.tensors, queries.acquire(), rows);
                    }
                }
                if !looks_ahead || behind.0.is_tile() {
                    self.source.load((1, &mut blocks), if looks_ahead { behind } else { block }, v);
                }
                behind = block;
            }
        }
        if looks_ahead && behind.0.is_tile() {
            self.source.load((1, &mut blocks), behind, v);
        }
        if is_pair() {
            // The leader's last commit must land before this CTA leaves.
            (1..self.config.stages).for_each(|_| _ = blocks.claim());
            let _ = blocks.acquire();
        }
    }

    /// A round ends the step `behind` and starts the step `ahead`, for one half after the other.
    fn mma(self) {
        let (mut scores, mut sums) = (self.scores.producer(), self.sums.producer());
        let (mut queries, mut blocks) = (self.queries.consumer(), self.blocks.consumer());
        let mut weights = Weights {
            probs: self.probs.consumer(),
            late_probs: self.late_probs.map(Ring::consumer),
            added: self.added.consumer(),
        };
        let (mut reader, rules) = (self.tiles.reader(), self.tiles.rules);
        let (mut behind, looks_ahead) = (Step::none(self.tiles.end()), self.config.looks_ahead());
        let mut ahead = behind.next(&mut reader, rules);
        while behind.exists() | ahead.exists() {
            let (mut rest, mut own_queries, mut own_sums) =
                (blocks.clone(), queries.clone(), sums.clone());
            for half in val(0)..self.config.halves {
                rest = blocks.clone();
                for starts in [looks_ahead, !looks_ahead] {
                    if !starts && behind.exists() {
                        self.add_values((behind, half), &mut weights, &mut rest, &mut own_sums);
                    }
                    if starts && ahead.exists() {
                        self.score((ahead, half), &mut own_queries, &mut rest, &mut scores);
                    }
                }
            }
            if behind.left == 0 {
                sums = own_sums;
            }
            (blocks, behind) = (rest, ahead);
            if ahead.left == 0 {
                queries = own_queries;
            }
            if ahead.exists() {
                ahead = ahead.next(&mut reader, rules);
            }
        }
    }

    /// Issues a half's S = Q Kᵀ. The last half frees the block.
    fn score(
        self,
        (step, half): (Step, I32),
        queries: &mut Consumer<Buffers<T>>,
        blocks: &mut Consumer<Buffers<T>>,
        scores: &mut Producer<Buffers<f32, Tensor>>,
    ) {
        let (k, q) = (blocks.wait(), queries.wait());
        let s = if self.config.keeps_apart() { scores.acquire() } else { scores.claim() };
        if !self.tiles.rules.features.lists || step.visit.is_for(half) {
            async_dot(*q, local_trans(subslice(*k, 0, self.config.head_dim)), s.use_acc(false));
        }
        s.commit();
        if step.left == 0 {
            q.commit();
        }
        if half == self.config.halves - 1 {
            k.commit();
        }
    }

    /// Issues a half's O += P V. The last half frees the block.
    fn add_values(
        self,
        (step, half): (Step, I32),
        weights: &mut Weights<T>,
        blocks: &mut Consumer<Buffers<T>>,
        sums: &mut Producer<Buffers<f32, Tensor>>,
    ) {
        let BlackwellConfig { value_dim, keys, early_keys, halves, .. } = self.config;
        if step.is_first {
            let _ = sums.clone().acquire();
        }
        let (v, sum, p) = (blocks.wait(), sums.claim(), weights.probs.wait());
        // An idle half's weights are 0, but that would not hide a NaN in V.
        let (is_busy, has_sum) = match self.tiles.rules.features.lists {
            true => (step.visit.is_for(half), step.has_sum(half)),
            false => (val(true), !step.is_first),
        };
        let add = |keys: Range<usize>, has_earlier: Bool| {
            let shape = [keys.len(), value_dim / cluster_size_1d()];
            let v = self.values[v.index()].slice([keys.start, 0], shape);
            if is_busy {
                async_dot(subslice(*p, keys.start, keys.len()), v, sum.use_acc(has_earlier));
            }
        };
        add(Range { start: 0, end: early_keys }, has_sum);
        if let Some(late) = &mut weights.late_probs {
            let _ = late.wait();
            add(Range { start: early_keys, end: keys }, val(true));
        }
        self.config.looks_ahead().then(|| weights.added.claim().commit());
        if step.left == 0 {
            sum.commit();
        }
        if half == halves - 1 {
            v.commit();
        }
    }

    fn finish(self) {
        let (mut normalisers, mut sums) = (self.normalisers.consumer(), self.sums.consumer());
        let (mut outputs, BlackwellConfig { value_dim, staging, .. }) =
            (self.outputs.producer(), self.config);
        let slots = value_dim / staging.1;
        for _ in self.tiles.each() {
            for _ in val(0)..self.config.halves {
                let (normaliser, sum) = (normalisers.wait().read(), sums.wait());
                for slot in val(0)..slots {
                    let mut tile =
                        local_load(self.sum_slots[sum.index() * slots + slot]) * normaliser;
                    if self.tiles.rules.features.lists {
                        // A half that was idle throughout has no sum.
                        tile = select(normaliser == 0.0, 0.0, tile);
                    }
                    outputs.acquire().write(tile.to());
                }
                sum.release();
            }
        }
    }

    fn store(self) {
        let BlackwellConfig { value_dim, staging: (_, staged), .. } = self.config;
        let mut outputs = self.outputs.consumer();
        for work in self.tiles.each() {
            for slot in val(0)..self.config.halves * value_dim / staged {
                let corner = (first_row(slot * staged / value_dim), slot * staged % value_dim);
                self.division.store_output(self.tensors, outputs.wait(), (work, corner));
            }
        }
    }
}

/// Where one of this CTA's halves starts in the tile.
fn first_row(half: I32) -> I32 {
    (half * cluster_size_1d() + rank()) * HALF_ROWS
}

/// The cursors with which the `mma` role takes P.
#[derive(State)]
struct Weights<T: Half> {
    probs: Consumer<Buffers<T, Tensor>>,
    late_probs: Option<Consumer<Buffers<T, Tensor>>>,
    added: Consumer,
}

/// One block of one tile, as the `mma` role sees it.
#[derive(Clone, Copy, State)]
struct Step {
    is_first: Bool,
    /// The tile's steps after this one, or -1 for no step.
    left: I32,
    work: Work,
    visit: Visit,
    /// A bit for each half that had no use for any block before.
    was_idle: I32,
}

#[tlx::device]
impl Step {
    fn none(work: Work) -> Self {
        Self {
            is_first: val(false),
            left: val(-1),
            work,
            visit: Visit::new(val(0)),
            was_idle: val(0),
        }
    }

    fn exists(self) -> Bool {
        self.left >= 0
    }

    fn has_sum(self, half: I32) -> Bool {
        ((self.was_idle >> half) & 1) == 0
    }

    fn next<V: Variant>(self, reader: &mut Reader, rules: Rules<V>) -> Self {
        let mut next = if self.left > 0 {
            let was_idle = self.was_idle & self.visit.idle;
            Self { is_first: val(false), left: self.left - 1, was_idle, ..self }
        } else {
            let work = reader.next();
            let left = select(work.is_tile(), work.last - work.lowest, -1);
            Self { is_first: val(true), left, work, was_idle: val(-1), ..self }
        };
        next.visit.idle = rules.visit(next.work, next.work.lowest + next.left).idle;
        next
    }
}
