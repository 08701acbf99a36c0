//! The tiles in shared memory. Results leave through the buffers of inputs that are done with.

use tlx::*;

use super::Config;
use super::rotary::Rotary;
use super::walk::Stop;

/// `N` inputs, of which Q, K and V come first, and the rotary table.
#[derive(Clone, Copy)]
pub(super) struct Stages<T: Half, const N: usize> {
    pub sources: [Desc<T>; N],
    pub rotary: Rotary<T>,
    pub inputs: Ring<[Buffers<T>; N]>,
    /// Filled only if something is rotated. A slot is free whenever its stage's last tile is done.
    pub tables: Ring<Buffers<T>>,
}

#[tlx::device]
impl<T: Half, const N: usize> Stages<T, N> {
    /// Each stage has `depth` slots of inputs, and one table.
    pub fn new(config: Config, depth: usize, sources: [Desc<T>; N], rotary: Rotary<T>) -> Self {
        export_constant("head_dim", config.head_dim);
        export_constant("tile_rows", config.rows);
        let buffers = |depth| local_alloc(config.tile(), config.stages * depth);
        let inputs = Ring::new(sources.map(|_| buffers(depth)), 1);
        let tables = Ring::new(buffers(1), 1);
        Self { sources, rotary, inputs, tables }
    }

    pub fn load(self, stop: Stop, inputs: EmptySlot<[Buffers<T>; N]>) {
        inputs.load(self.sources, [stop.source(); N]);
    }

    pub fn load_table(self, stop: Stop, table: EmptySlot<Buffers<T>>) {
        if self.rotary.rotates {
            table.load(self.rotary.sinu_pos, stop.table());
        }
    }

    /// Pulls a tile's inputs and its table into L2.
    pub fn prefetch(self, stop: Stop) {
        for source in self.sources {
            async_descriptor_prefetch_tensor(source, stop.source());
        }
        if self.rotary.rotates {
            async_descriptor_prefetch_tensor(self.rotary.sinu_pos, stop.table());
        }
    }

    /// Rotates a tile's Q, K and V where they lie, as far as they are to be, so many `pairs` at once.
    pub fn rotate(self, inputs: [Smem<T>; N], tables: &mut Consumer<Buffers<T>>, pairs: usize) {
        if self.rotary.rotates {
            let table = *tables.wait();
            let turn = |views: &[Smem<T>]| {
                let in_place = |&view: &Smem<T>| {
                    (move |column, shape| local_load(view.slice([0, column], shape)).to(), view)
                };
                self.rotary.turn(&Vec::from_iter(views.iter().map(in_place)), table, pairs, false);
            };
            if self.rotary.rotates_v {
                turn(&inputs[..3]);
            } else {
                turn(&inputs[..2]);
            }
        }
    }
}
