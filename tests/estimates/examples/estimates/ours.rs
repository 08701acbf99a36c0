//! One tile of each of our kernels, on the simulator.

use tlx_estimates::Growth;
use tlx_examples::kernels::Gemm;
use tlx_faults::{Case, HEAD_DIM};
use tlx_kernels::Cache;
use tlx_reference::{Attention, Precision, Sizes};
use tlx_runtime::{
    Arch, Buffer, Bundle, Device, SimulatorOptions, Timeline, bf16, capture_timelines,
};

/// An attention forward, along the keys.
pub fn forward(bundle: &Bundle) -> Growth {
    masked_forward(bundle, false)
}

/// The same, perhaps under a causal mask.
pub fn masked_forward(bundle: &Bundle, causal: bool) -> Growth {
    let (device, kernel) = (one_cluster(bundle.arch, bundle), bundle.clone().into());
    Growth::of(|keys| {
        let case = Case::new(Attention { causal, ..problem(bundle, tile_rows(bundle), keys) });
        timeline(bundle, || drop(case.forward(&device, &kernel).unwrap()))
    })
}

/// An attention backward, along the queries.
pub fn backward(bundle: &Bundle) -> Growth {
    let (device, kernel) = (Device::simulator(bundle.arch), bundle.clone().into());
    Growth::of(|queries| {
        let problem = problem(bundle, queries, tile_rows(bundle)).with_dout();
        let [out, lse] = [problem.out_shape(), problem.lse_shape()].map(|it| it.iter().product());
        let (case, outputs) = (Case::new(problem), (vec![bf16::ZERO; out], vec![8.0; lse]));
        timeline(bundle, || drop(case.backward(&device, &kernel, &outputs).unwrap()))
    })
}

/// One query of 8 heads on one KV head, along the keys.
pub fn decode(bundle: &Bundle) -> Growth {
    let device = one_cluster(Arch::Sm100a, bundle);
    Growth::of(|keys| {
        let shapes = [[1, 1, 8, HEAD_DIM], [1, keys, 1, HEAD_DIM], [1, 1, 8, HEAD_DIM]];
        let buffers = shapes.map(|it| Buffer::<bf16>::zeros(&device, it.iter().product()).unwrap());
        let [q, k, out] = [0, 1, 2].map(|at| buffers[at].view(&shapes[at]).unwrap());
        let (lse, cache) = (Buffer::<f32>::zeros(&device, 8).unwrap(), Cache::dense());
        let call = tlx_kernels::Attention::new(q, k, k).cache(&cache);
        // Only the kernel that balances takes a number of splits.
        let call = if bundle.name.contains("direct") { call } else { call.splits(1) };
        timeline(bundle, || call.forward(&device, out, lse.view(&[1, 8, 1]).unwrap()).unwrap())
    })
}

/// The example GEMM, along k.
pub fn gemm(bundle: &Bundle) -> Growth {
    let device = Device::simulator(bundle.arch);
    Growth::of(|k| {
        let shapes = [[128, k], [256, k], [128, 256]];
        let buffers = shapes.map(|[m, n]| Buffer::<bf16>::zeros(&device, m * n).unwrap());
        let [a, b, c] = [0, 1, 2].map(|at| buffers[at].view(&shapes[at]).unwrap());
        let gemm = Gemm { a, b, c, k: k as i32 };
        // SAFETY: it reaches memory only through tensor maps.
        timeline(bundle, || unsafe { gemm.launch(&device, [1; 3]) }.unwrap())
    })
}

/// A card on which the planner has no idle multiprocessor to split the tile for.
fn one_cluster(arch: Arch, bundle: &Bundle) -> Device {
    let mut options = SimulatorOptions::default();
    options.resident_ctas = bundle.launch.cluster[0].max(1);
    Device::simulator_with(arch, options)
}

/// The rows of a tile, in the whole cluster.
pub fn tile_rows(bundle: &Bundle) -> usize {
    bundle.constants["tile_rows"] as usize
}

fn problem(bundle: &Bundle, q_len: usize, k_len: usize) -> Attention {
    let dim = |name| bundle.constants.get(name).map_or(HEAD_DIM, |&dim| dim as usize);
    let sizes = Sizes { batch: 1, heads: 1, kv_heads: 1, q_len, k_len, head_dim: dim("head_dim") };
    Attention::random(sizes, Precision::Bf16).with_value_dim(dim("value_dim"))
}

pub fn timeline(bundle: &Bundle, launch: impl FnOnce()) -> Timeline {
    let ((), timelines) = capture_timelines(launch);
    timelines.into_iter().find(|it| it.kernel == bundle.name).expect("the kernel has run")
}

#[cfg(test)]
mod tests {
    use tlx_estimates::LENGTHS;

    use super::*;

    #[test]
    fn a_forward_tile_is_not_split() {
        let bundle = tlx_faults::shipped("attention_forward", Arch::Sm100a);
        // Each half's step has two products of 512 cycles.
        let steps = (2 * (LENGTHS[1] - LENGTHS[0]) / 128) as f64;
        assert_eq!(forward(&bundle).tensor_cycles, 1024.0 * steps);
    }

    #[test]
    fn the_difference_of_two_runs_leaves_the_loop_alone() {
        let growth = gemm(Gemm::kernel().bundle(Arch::Sm90a).unwrap());
        // The tensor core bounds it: for each 64 of k, 8 products of 128 cycles with gaps of 13.
        let products = (8 * (LENGTHS[1] - LENGTHS[0]) / 64) as f64;
        assert_eq!([growth.cycles, growth.tensor_cycles], [141.0 * products, 128.0 * products]);
    }
}
