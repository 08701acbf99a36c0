//! What both pipelines do alike: find their pieces, and load queries and blocks.

use tlx::*;

use super::balance::Balance;
use super::join::Results;
use super::piece::{Mailbox, Piece};
use super::scores::{entries, seen};
use super::{Config, SLAB};
use crate::cache::{Bounds, Cache, NO_VECTOR, Vectors};
use crate::rules::{Cut, Rules};
use crate::{Pass, Plain, Problem, Variant};

#[derive(Clone, Copy, Parameter, State)]
pub(super) struct Arguments<T: Half, C: WarpFactor> {
    /// What multiplies the keys, and in a latent kernel what multiplies the values.
    queries: [Vectors<T>; 2],
    pub cache: Cache<C>,
    bounds: Bounds,
    balance: Balance,
    pub results: Results<T>,
    /// Whether the variant is left out, if the kernel [can do so](Config::has_plain_path).
    pub is_plain: Bool,
}

#[derive(Clone, Copy)]
pub(super) struct Feed<T: Half, C: WarpFactor, V> {
    pub config: Config,
    pub arguments: Arguments<T, C>,
    pub rules: Rules<V>,
    pub plain: Rules<Plain>,
    pub pieces: Mailbox,
    pub queries: Ring<Buffers<T>>,
}

#[tlx::device]
impl<T: Half, C: WarpFactor, V: Variant> Feed<T, C, V> {
    /// For so many tasks that multiply, of which `scorers` read the queries.
    pub fn new(
        config: &Config,
        (arguments, problem, variant): (Arguments<T, C>, Problem, V),
        [multipliers, scorers]: [usize; 2],
    ) -> Self {
        let Config { rows, keys, loaders, stages, .. } = *config;
        let cut = Cut { pass: Pass::Forward, rows, block: keys, passes: 1 };
        let rules = Rules::new(problem, variant, cut);
        config.export();
        export_constant("packs", !rules.features.lists);
        Self {
            config: *config,
            arguments,
            rules,
            plain: Rules::new(problem, Plain, cut),
            pieces: Mailbox::new(problem, arguments.balance.packed, 1 + loaders + multipliers),
            queries: Ring::new(local_alloc([rows, config.depth()], stages[0]), scorers),
        }
    }

    pub fn schedule(self) {
        // No role reads what the kernel before writes until it has its first piece.
        gdc_wait();
        gdc_launch_dependents();
        let (Arguments { cache, bounds, balance, .. }, problem) =
            (self.arguments, self.rules.problem);
        let share = balance.share(&self.config, (problem, bounds), cache.pages.alarm);
        let mut pieces = self.pieces.sender();
        share.each_piece(&mut pieces, |pieces, draft| {
            let work = draft.piece.work;
            let entries = if self.config.has_plain_path && self.arguments.is_plain {
                entries(self.plain, work)
            } else {
                entries(self.rules, work)
            };
            let mut piece = Piece { seen: seen(self.plain, work), ..draft.narrowed(entries) };
            if size_of::<C>() == 1 {
                piece.descales = cache.descales(piece.batch(problem), work.k.head);
            }
            pieces.send(piece);
        });
        pieces.close();
    }

    pub fn load_queries(self) {
        let (Config { rows, head_dim, value_dim, .. }, [q, of_values]) =
            (self.config, self.arguments.queries);
        let mut queries = self.queries.producer();
        for piece in self.pieces.each() {
            let slot = queries.acquire();
            // A warpgroup reads the rows that do not exist, too.
            let read = if self.config.worker_warps > 1 { val(rows) } else { piece.rows };
            for slab in 0..read.div_ceil(SLAB) {
                let (place, view) = (
                    piece.locate(slab * SLAB + arange(SLAB).expand_dims(1)),
                    slot.part(0, rows / SLAB, slab),
                );
                let copy = |from: Vectors<T>, to| {
                    let starts = select(place.attends, place.of(from), NO_VECTOR);
                    from.copy((starts, val(false)), to, EvictionPolicy::Normal)
                };
                copy(q, subslice(view, self.config.depth() - head_dim, head_dim));
                if self.config.is_latent {
                    copy(of_values, subslice(view, 0, value_dim));
                }
            }
            slot.publish_loads();
        }
    }
}
