//! Block attention on sm_100a.
//!
//! | Role       | Warps | Forward                    | Backward                                |
//! |------------|-------|----------------------------|-----------------------------------------|
//! | `load`     | 1     | TMA loads                  | the same                                |
//! | `rotate`   | 4     | rotates Q, K and V         | the same                                |
//! | `score`    | 1     | S = Q Kᵀ                   | that, and dP = dO Vᵀ                    |
//! | `softmax`  | 4     | turns S into P             | the same                                |
//! | `weigh`    | 1     | O = P V                    | dV = Pᵀ dO                              |
//! | `derive`   | 4     |                            | turns P and dP into dS                  |
//! | `spread`   | 1     |                            | dQ = dS K and dK = dSᵀ Q                |
//! | `epilogue` | 4     | rounds O and stores it     | rotates back, rounds and stores all three |
//!
//! Each role works on a tile of its own. Results leave through the buffers of inputs that are no
//! longer needed, so the epilogue is the one to release a stage.

use tlx::*;

use super::rotary::{PAIRS, Read, Rotary, round};
use super::stages::Stages;
use super::walk::Walk;
use super::{Config, Gradients, Inputs, Problem};

/// Columns of tensor memory.
const COLUMNS: usize = 512;

/// Enough for a whole row of 128 scores.
const SOFTMAX_REGISTERS: usize = 176;

/// Columns of P and of dP that `derive` holds at once.
const SLICE: usize = 32;

type Results = Buffers<f32, Tensor>;

/// Block attention forward for Blackwell.
#[tlx::kernel]
pub fn blackwell_forward<T: Half>(
    config: &Config,
    inputs: Inputs<T>,
    out: Desc<T>,
    problem: Problem,
    rotary: Rotary<T>,
) {
    let front = Front::new(*config, problem, [inputs.q, inputs.k, inputs.v], rotary);
    let all_scores = Ring::new(tmem_alloc::<f32>([config.rows; 2], 2), 1);
    let all_weights = Ring::new(local_alloc::<T>([config.rows; 2], config.stages.min(2)), 1);
    let outputs = Ring::new(tmem_alloc::<f32>(config.tile(), 2), 1);
    async_tasks(|| {
        front.start();
        issuer("score").run(|| {
            let (mut stages, mut scores) = (front.ready(), all_scores.producer());
            for _ in front.tiles() {
                let [q, k, _] = stages.wait();
                product(q, local_trans(k), scores.acquire());
            }
        });
        async_task("softmax").registers(SOFTMAX_REGISTERS).run(|| {
            let (mut scores, mut weights) = (all_scores.consumer(), all_weights.producer());
            for stop in front.tiles() {
                let tile = problem.weights(scores.wait().read(), stop);
                weights.acquire().write(tile.to());
            }
        });
        issuer("weigh").run(|| {
            let (mut weights, mut outputs) = (all_weights.consumer(), outputs.producer());
            let mut stages = front.stages.inputs.consumer();
            for _ in front.tiles() {
                let (weights, [_, _, v]) = (weights.wait(), *stages.claim());
                product(*weights, v, outputs.acquire());
                weights.commit();
            }
        });
        async_task("epilogue").run(|| {
            let (mut stages, mut outputs) = (front.stages.inputs.consumer(), outputs.consumer());
            for stop in front.tiles() {
                let (output, stage) = (outputs.wait(), stages.claim());
                round(columns_of(*output), stage[0]);
                output.release();
                async_descriptor_store(out, stage[0], stop.destination());
                async_descriptor_store_wait(0);
                stage.release();
            }
        });
    });
}

/// Block attention backward for Blackwell.
#[tlx::kernel]
pub fn blackwell_backward<T: Half>(
    config: &Config,
    inputs: Inputs<T>,
    gradients: Gradients<T>,
    problem: Problem,
    rotary: Rotary<T>,
) {
    let front =
        Front::new(*config, problem, [inputs.q, inputs.k, inputs.v, gradients.dout], rotary);
    let (square, depth) = ([config.rows; 2], config.stages.min(2));
    // The softmax leaves P over S, unrounded, for `derive`.
    let (exact, dweights) = (tmem_alloc::<f32>(square, depth), tmem_alloc::<f32>(square, depth));
    let products = Ring::new((exact, dweights), 1);
    let (shape, count) = ([config.rows, SLICE], config.rows / SLICE);
    let slices = [exact, dweights].map(|all| all.reuse::<f32>(shape, depth * count));
    let weighed = Ring::signals(depth, 1);
    let all_weights = Ring::new(local_alloc::<T>(square, depth), 1);
    let all_dscores = Ring::new(local_alloc::<T>(square, depth), 1);
    let results = (COLUMNS - 2 * depth * config.rows) / config.head_dim / 2;
    let dvs = Ring::new(tmem_alloc::<f32>(config.tile(), results), 1);
    let dqks = Ring::new(tmem_alloc::<f32>(config.tile(), results), 1);
    async_tasks(|| {
        front.start();
        issuer("score").run(|| {
            let (mut stages, mut products) = (front.ready(), products.producer());
            for _ in front.tiles() {
                let ([q, k, v, dout], to) = (stages.wait(), products.acquire());
                async_dot(q, local_trans(k), to.0.use_acc(false));
                async_dot(dout, local_trans(v), to.1.use_acc(false));
                to.commit();
            }
        });
        async_task("softmax").registers(SOFTMAX_REGISTERS).run(|| {
            let (mut products, mut weighed) = (products.consumer(), weighed.producer());
            let mut weights = all_weights.producer();
            for stop in front.tiles() {
                let scores = products.wait().0;
                let tile = problem.weights(local_load(scores), stop);
                local_store(scores, tile);
                weighed.claim().publish();
                weights.acquire().write(tile.to());
            }
        });
        issuer("weigh").run(|| {
            let (mut weights, mut dvs) = (all_weights.consumer(), dvs.producer());
            let mut stages = front.stages.inputs.consumer();
            for _ in front.tiles() {
                let (weights, [.., dout]) = (weights.wait(), *stages.claim());
                product(local_trans(*weights), dout, dvs.acquire());
                weights.commit();
            }
        });
        async_task("derive").run(|| {
            let (mut products, mut weighed) = (products.consumer(), weighed.consumer());
            let mut dscores = all_dscores.producer();
            for _ in front.tiles() {
                let (_, slot) = (weighed.wait(), products.claim());
                let read = |at: I32| slices.map(|all| local_load(all[slot.index() * count + at]));
                let mut delta = zeros([config.rows, 1]);
                for at in val(0)..count {
                    let [weights, dweights] = read(at);
                    delta += (weights * dweights).reduce_sum(1);
                }
                let to = dscores.acquire();
                for column in (0..config.rows).step_by(SLICE) {
                    let [weights, dweights] = read(val(column / SLICE));
                    let tile = problem.score_gradient(weights, dweights, delta);
                    local_store(to.slice([0, column], shape), tile.to());
                }
                slot.release();
                to.publish();
            }
        });
        issuer("spread").run(|| {
            let (mut dscores, mut dqks) = (all_dscores.consumer(), dqks.producer());
            let mut stages = front.stages.inputs.consumer();
            for _ in front.tiles() {
                let (dscores, [q, k, ..]) = (dscores.wait(), *stages.claim());
                product(*dscores, k, dqks.acquire());
                product(local_trans(*dscores), q, dqks.acquire());
                dscores.commit();
            }
        });
        async_task("epilogue").run(|| {
            let (mut stages, mut dvs, mut dqks) =
                (front.stages.inputs.consumer(), dvs.consumer(), dqks.consumer());
            let mut tables = front.stages.tables.consumer();
            for stop in front.tiles() {
                let (stage, table) = (stages.claim(), *tables.claim());
                let store = |to, through, gradient: FullSlot<Results>, was_rotated| {
                    rotary.turn_back(columns_of(*gradient), table, through, was_rotated);
                    gradient.release();
                    async_descriptor_store(to, through, stop.destination());
                };
                let [_, k, v, dout] = *stage;
                store(gradients.dv, v, dvs.wait(), rotary.rotates_v);
                store(gradients.dq, dout, dqks.wait(), rotary.rotates);
                store(gradients.dk, k, dqks.wait(), rotary.rotates);
                async_descriptor_store_wait(0);
                stage.release();
            }
        });
    });
}

/// The roles that bring a tile's inputs, which both passes share.
#[derive(Clone, Copy)]
struct Front<T: Half, const N: usize> {
    config: Config,
    problem: Problem,
    stages: Stages<T, N>,
    rotated: Ring,
}

/// The inputs of each tile, once they are rotated.
#[derive(State)]
struct Ready<T: Half, const N: usize> {
    rotated: Consumer,
    inputs: Consumer<[Buffers<T>; N]>,
}

#[tlx::device]
impl<T: Half, const N: usize> Front<T, N> {
    fn new(config: Config, problem: Problem, sources: [Desc<T>; N], rotary: Rotary<T>) -> Self {
        let (stages, rotated) =
            (Stages::new(config, 1, sources, rotary), Ring::signals(config.stages, 1));
        Self { config, problem, stages, rotated }
    }

    fn start(self) {
        let Stages { inputs, tables, .. } = self.stages;
        issuer("load").run(|| {
            let (mut inputs, mut tables) = (inputs.producer(), tables.producer());
            for stop in self.tiles() {
                self.stages.load(stop, inputs.acquire());
                self.stages.load_table(stop, tables.claim());
            }
        });
        async_task("rotate").run(|| {
            let (mut inputs, mut tables, mut rotated) =
                (inputs.consumer(), tables.consumer(), self.rotated.producer());
            for _ in self.tiles() {
                self.stages.rotate(*inputs.wait(), &mut tables, PAIRS / 2);
                rotated.claim().publish();
            }
        });
    }

    fn tiles(self) -> DeviceIter<Walk> {
        Walk::all(self.problem, self.config.rows).each()
    }

    fn ready(self) -> Ready<T, N> {
        Ready { rotated: self.rotated.consumer(), inputs: self.stages.inputs.consumer() }
    }
}

impl<T: Half, const N: usize> Ready<T, N> {
    fn wait(&mut self) -> [Smem<T>; N] {
        let _ = self.rotated.wait();
        *self.inputs.claim()
    }
}

/// A task of one warp, which issues copies or products.
fn issuer(name: &str) -> AsyncTask {
    async_task(name).warps(1).registers(32)
}

fn product<T: Half>(a: Smem<T>, b: Smem<T>, to: EmptySlot<Results>) {
    async_dot(a, b, to.use_acc(false));
    to.commit();
}

fn columns_of(tile: Tmem<f32>) -> impl Read {
    move |column, shape| local_load(tile.slice([0, column], shape))
}
