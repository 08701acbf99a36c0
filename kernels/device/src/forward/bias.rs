//! A dense bias on its way to Hopper's forward pipeline. Threads that fetch their own elements wait for
//! each block, and use half of each sector; TMA brings a block while the one before is worked on.

use tlx::*;

use super::warpgroup::WARPGROUP_ROWS;
use crate::Sequence;
use crate::variants::BiasMap;

/// The bias of each warpgroup's next blocks.
#[derive(Clone, Copy)]
pub(super) struct BiasBlocks {
    map: BiasMap,
    bias: Ring<Buffers<u16>>,
    warpgroups: usize,
}

/// The loading role's end of those.
#[derive(State)]
pub(super) struct BiasLoader {
    map: BiasMap,
    lanes: Vec<Producer<Buffers<u16>>>,
}

impl BiasBlocks {
    pub fn new(map: BiasMap, warpgroups: usize, (keys, stages): (usize, usize)) -> Self {
        let bias = Ring::new(local_alloc([WARPGROUP_ROWS, keys], stages * warpgroups), 1);
        Self { map, bias, warpgroups }
    }

    pub fn loader(self) -> BiasLoader {
        let lanes = (0..self.warpgroups).map(|id| self.bias.lane(id, self.warpgroups).producer());
        BiasLoader { map: self.map, lanes: lanes.collect() }
    }

    pub fn of_warpgroup(self, id: I32) -> Consumer<Buffers<u16>> {
        self.bias.lane(id, self.warpgroups).consumer()
    }
}

impl BiasLoader {
    /// Loads the block from this `query` and this `key` on, for all warpgroups.
    pub fn load(&mut self, of: Sequence, (query, key): (I32, I32)) {
        let BiasMap { tiles, last } = self.map;
        let (batch, head) = (of.batch.min(last[0]), of.head.min(last[1]));
        for (warpgroup, slots) in self.lanes.iter_mut().enumerate() {
            slots.load(tiles, (batch, head, query + warpgroup * WARPGROUP_ROWS, key));
        }
    }
}

/// Adds a warpgroup's next block of the bias to its `products`, which have yet to be scaled.
pub(super) fn add<T: Half>(
    blocks: &mut Consumer<Buffers<u16>>,
    products: Tile<f32>,
    scale: F32,
) -> Tile<f32> {
    blocks.wait().read().bitcast::<T>().to::<f32>().mul_add(scale.recip(), products)
}
