//! How a warpgroup of Hopper's forward pipelines takes its turns on the tensor cores.

use tlx::*;

use crate::resident::Resident;

pub(crate) const WARPGROUP_ROWS: usize = 64;

/// One warpgroup's use of the tensor cores.
#[derive(State)]
pub(crate) struct Warpgroup<T: Factor> {
    queries: Consumer<Buffers<T>>,
    pub keys: Consumer<Buffers<T>>,
    pub values: Consumer<Buffers<T>>,
    queries_in_registers: bool,
    /// The columns in use of queries and keys, and of values, if their buffers have more.
    dims: [Option<usize>; 2],
    /// Whether this warpgroup takes the first turn, and whether the last.
    ends: [Bool; 2],
    /// The ping-pong barriers that start this warpgroup's turn and the next one's.
    ping_pong: Option<(NamedBarrier, NamedBarrier)>,
}

#[derive(Clone, Copy, State)]
pub(crate) struct Queries<T: Factor> {
    pub rows: Resident<T>,
    /// Their slot, unless they were copied to registers and it is released already.
    pub slot: Option<FullSlot<Buffers<T>>>,
}

/// The output product of a step, still running.
pub(crate) struct Product<T: Factor> {
    pub output: InFlight,
    pub values: FullSlot<Buffers<T>>,
}

#[tlx::device]
impl<T: Factor> Warpgroup<T> {
    pub fn new(
        [queries, keys, values]: [Ring<Buffers<T>>; 3],
        ping_pong: Option<NamedBarriers>,
        (id, warpgroups): (I32, usize),
        queries_in_registers: bool,
    ) -> Self {
        let next = if warpgroups == 2 { 1 - id } else { select(id + 1 < warpgroups, id + 1, 0) };
        Self {
            queries: queries.lane(id, warpgroups).consumer(),
            keys: keys.consumer(),
            values: values.consumer(),
            queries_in_registers,
            dims: [None; 2],
            ends: [id == 0, next == 0],
            ping_pong: ping_pong.map(|ping_pong| (ping_pong[id], ping_pong[next])),
        }
    }

    /// Multiplies only the first columns of padded buffers.
    pub fn with_dims(self, dims: [usize; 2]) -> Self {
        Self { dims: dims.map(Some), ..self }
    }

    pub fn take_queries(&mut self) -> Queries<T> {
        let slot = self.queries.wait();
        let rows = Resident::new(in_use(*slot, self.dims[0]), self.queries_in_registers);
        if self.queries_in_registers {
            slot.release();
        }
        Queries { rows, slot: (!self.queries_in_registers).then_some(slot) }
    }

    /// The scores before the first step. Warpgroup 0 then gets the first turn.
    pub fn first_scores(&mut self, queries: Queries<T>) -> Tile<f32> {
        let keys = self.keys.wait();
        let scores = async_dot_wait(0, queries.rows.dot(in_use(*keys, self.dims[0])));
        keys.release();
        if self.ends[1] {
            self.pass_turn();
        }
        scores
    }

    /// Issues the next block's scores and `output + weights * values`, and waits for the scores.
    pub fn step(
        &mut self,
        queries: Queries<T>,
        probs: impl LeftOperand<T, InFlight>,
        output: Tile<f32>,
    ) -> (Tile<f32>, Product<T>) {
        let keys = self.keys.wait();
        self.await_turn();
        let scores = queries.rows.dot(in_use(*keys, self.dims[0]));
        let values = self.values.wait();
        let output = async_dot(probs, in_use(*values, self.dims[1]), output);
        self.pass_turn();
        let scores = async_dot_wait(1, scores);
        keys.release();
        (scores, Product { output, values })
    }

    /// Takes the turn that the last warpgroup passed, so that no barrier is left half full.
    pub fn finish(&self) {
        if self.ends[0] {
            self.await_turn();
        }
    }

    fn await_turn(&self) {
        if let Some((ours, _)) = self.ping_pong {
            named_barrier_wait(ours);
        }
    }

    fn pass_turn(&self) {
        if let Some((_, theirs)) = self.ping_pong {
            named_barrier_arrive(theirs);
        }
    }
}

fn in_use<T: Factor>(view: Smem<T>, columns: Option<usize>) -> Smem<T> {
    columns.map_or(view, |columns| subslice(view, 0, columns))
}

#[tlx::device]
impl<T: Factor> Product<T> {
    pub fn wait(self) -> Tile<f32> {
        let output = async_dot_wait(0, self.output);
        self.values.release();
        output
    }
}
