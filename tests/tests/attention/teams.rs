//! The kernels for short sequences, in which a team of warps takes a whole key head.

use rand::prelude::*;
use tlx_kernels::KERNELS;
use tlx_reference::Precision::{Bf16, F16};
use tlx_reference::{Attention as Problem, Layout};
use tlx_runtime::{Device, Kernel};
use tlx_tests::{Target, on_each_target};

use crate::problems::{ONE_HEAD, causal, dense, jagged, laid_out, rising, shared};
use crate::run::{Run, own};
use crate::sweep::{Extents, draw_problem};

on_each_target!(
    each_kernel,
    longer_than_stated,
    nothing_to_attend_to,
    nan_in_a_neighbour,
    few_heads_of_many_queries,
    as_the_library_chooses,
);

/// The kernels of a `pass` that take `problem`, from the smallest.
fn kernels(device: &Device, pass: &str, problem: &Problem) -> Vec<&'static Kernel> {
    let widest = problem.sizes.head_dim.max(*problem.v_shape().last().unwrap());
    let dtype = if problem.precision == Bf16 { "bf16" } else { "f16" };
    let names = [32, 48, 64, 80, 96, 128]
        .map(|rows| format!("team{rows}_{pass}_{dtype}_d{}", widest.next_power_of_two().max(32)));
    let shipped = names.iter().filter_map(|name| KERNELS.iter().find(|(its, _)| its == name));
    shipped.map(|&(_, kernel)| kernel).filter(|it| it.bundle(device.arch()).is_ok()).collect()
}

/// Each pass by the kernel at `index` of those that it has, counting round. A shared query leaves the
/// backward pass to the library.
fn by_teams(device: &Device, problem: &Problem, index: usize) -> Run<'static> {
    let [forward_kernel, backward_kernel] = ["forward", "backward"].map(|pass| {
        let all = kernels(device, pass, problem);
        own(all[index % all.len()])
    });
    let backward_kernel = backward_kernel.filter(|_| !problem.layout.shared_q);
    Run { forward_kernel, backward_kernel, ..Run::confined(device, 1) }
}

fn offsets(first: i32, lengths: impl IntoIterator<Item = i32>) -> Vec<i32> {
    let ends = lengths.into_iter().scan(first, |end, length| {
        *end += length;
        Some(*end)
    });
    [first].into_iter().chain(ends).collect()
}

/// One seed of the random sweep.
pub fn check_seed(target: Target, seed: u64) {
    let random = &mut StdRng::seed_from_u64(seed);
    let batch = if target == Target::Gpu { 40 } else { 7 };
    let longest = *[20, 60, 130].choose(random).unwrap();
    let problem = draw_problem(
        random,
        Extents { batch, unit: 16, longest, head_dims: [32, 64, 64, 128, 128] },
    );
    let device = target.device_with(seed, random.random_range(1..=3));
    let run = by_teams(&device, &problem, random.random_range(0..12));
    let (strided, allocates) = (random.random(), random.random());
    Run { strided, allocates, sm_margin: run.sm_margin * random.random_range(0..2), ..run }
        .check(&device, &problem);
}

/// At its own head dim and at one that it pads, with sequences that fill its tile, and more than it has
/// teams. The gaps hold NaN.
fn each_kernel(target: Target) {
    let device = target.device_with(1, 1);
    let dims = [(32, 32, Bf16), (24, 16, F16), (64, 64, F16), (40, 64, Bf16), (128, 128, Bf16)];
    for (head_dim, value_dim, precision) in dims.into_iter().chain([(104, 72, F16)]) {
        let problem = |rows| {
            let at = offsets(2, [rows, 1, 0, rows - 15, 17, 3, rows - 1, 16, 5]);
            jagged(precision, [2, 1, head_dim], &at, &at).with_value_dim(value_dim)
        };
        for (index, kernel) in kernels(&device, "backward", &problem(16)).into_iter().enumerate() {
            let rows = kernel.bundle(device.arch()).unwrap().constants["tile_rows"];
            let problem = Problem { causal: index % 2 == 1, ..problem(rows as i32) }.with_dlse();
            Run { strided: true, ..by_teams(&device, &problem, index) }.check(&device, &problem);
        }
    }
}

/// The forward pass streams the keys, and the backward pass takes several tiles of them.
fn longer_than_stated(target: Target) {
    let device = target.device_with(2, 2);
    let (queries, keys) = ([0, 9, 200, 230], [0, 20, 420, 425]);
    for (index, (head_dim, window)) in
        [(32, (None, None)), (64, (Some(40), Some(3))), (128, (None, Some(0)))]
            .into_iter()
            .enumerate()
    {
        let problem = Problem { window, ..jagged(Bf16, [2, 1, head_dim], &queries, &keys) };
        by_teams(&device, &problem, index).check(&device, &problem);
    }
    // One tile has nearly all of each row's weights, or the last of several does.
    for (precision, slope) in [(Bf16, 40.0), (F16, -40.0)] {
        let problem = rising(dense(precision, [1, 1, 64], [1, 70, 130]), slope);
        by_teams(&device, &problem, 0).check(&device, &problem);
    }
    let wrong = Run { longest_keys: Some(80), ..Run::default() };
    let at = offsets(0, [9, 400].into_iter().chain([11; 14]));
    wrong.check(&device, &jagged(Bf16, [2, 2, 64], &at, &at));
}

fn nothing_to_attend_to(target: Target) {
    let (device, heads) = (target.device_with(0, 3), [2, 1, 64]);
    // Many rows lie before the first sequence and after the last, and some keys are unused.
    let layout = Layout {
        q_offsets: Some(vec![140, 150, 160, 220]),
        k_offsets: Some(vec![70, 70, 79, 100]),
        k_used: Some(vec![0, 0, 5]),
        ..Layout::default()
    };
    let tall = dense(Bf16, heads, [2, 100, 20]);
    for problem in [
        laid_out(layout, Bf16, heads, [3, 330, 170]),
        causal(tall.clone()),
        Problem { window: (Some(9), None), top_left: true, ..tall.clone() },
        Problem { window: (Some(7), Some(-8)), ..tall },
        jagged(Bf16, heads, &[3], &[9]),
        jagged(Bf16, heads, &[0, 0], &[0, 0]),
        dense(F16, heads, [2, 40, 0]),
        dense(F16, heads, [2, 0, 40]),
        dense(F16, heads, [0, 5, 5]),
    ] {
        by_teams(&device, &problem, 0).check(&device, &problem);
    }
}

/// Every other sequence is all NaN, and so are the unused keys of the rest.
fn nan_in_a_neighbour(target: Target) {
    let (device, at) = (target.device_with(3, 1), offsets(0, [21, 5, 30, 32, 7, 9, 17, 1]));
    let mut clean = jagged(Bf16, [1, 1, 64], &at, &at);
    clean.layout.k_used = Some(Vec::from_iter(at.windows(2).map(|it| it[1] - it[0] - 1)));
    let elements = |sequence: usize| at[sequence] as usize * 64..at[sequence + 1] as usize * 64;
    let mut spoilt = clean.clone();
    for sequence in 0..8 {
        let Problem { q, k, v, dout, .. } = &mut spoilt;
        let all = elements(sequence);
        let of_keys = if sequence % 2 == 1 { all.clone() } else { all.end - 64..all.end };
        [k, v].into_iter().for_each(|tensor| tensor[of_keys.clone()].fill(f64::NAN));
        for tensor in [q, dout.as_mut().unwrap()].into_iter().filter(|_| sequence % 2 == 1) {
            tensor[all.clone()].fill(f64::NAN);
        }
    }
    for index in 0..3 {
        let run = by_teams(&device, &clean, index);
        let [expected, found] = [run.check(&device, &clean), run.results(&device, &spoilt)]
            .map(|results| [&[results.out][..], &results.gradients].concat());
        for (expected, found) in expected.iter().zip(found) {
            assert!((0..8).step_by(2).all(|it| expected[elements(it)] == found[elements(it)]));
        }
    }
}

/// The forward pass cuts each head into parts. Neither that nor the grid changes a bit.
fn few_heads_of_many_queries(target: Target) {
    for problem in [
        causal(dense(Bf16, [3, 1, 64], [1, 210, 230])),
        jagged(F16, [2, 1, 32], &[0, 500, 503], &[0, 16, 40]),
        Problem { dout: None, ..shared(Bf16, ONE_HEAD, 330, &[0, 30]) },
    ] {
        let device = target.device_with(0, 1);
        let first = by_teams(&device, &problem, 0).check(&device, &problem);
        let device = target.device_with(1, 5);
        let run = Run { sm_margin: 0, ..by_teams(&device, &problem, 0) };
        assert!(run.results(&device, &problem) == first);
    }
}

/// Tiny sequences get the smallest kernel that holds them. Asking for splits keeps the general ones.
fn as_the_library_chooses(target: Target) {
    let device = target.device_with(0, 1);
    let at = offsets(0, (0..16).map(|sequence| 16 + 2 * sequence));
    for (problem, longest_keys, index) in [
        (dense(Bf16, [4, 4, 64], [6, 21, 21]), None, 0),
        (causal(jagged(Bf16, [2, 2, 64], &at, &at)), Some(46), 1),
    ] {
        let run = Run { longest_keys, ..Run::confined(&device, 1) };
        let chosen = run.check(&device, &problem);
        assert!(chosen == by_teams(&device, &problem, index).results(&device, &problem));
        assert!(chosen != Run { splits: Some(1), ..run }.results(&device, &problem));
    }
    let problem = shared(Bf16, ONE_HEAD, 9, &[0, 5, 20]);
    let backward_kernel = own(kernels(&device, "backward", &problem)[0]);
    let error = Run { backward_kernel, ..Run::default() }.try_results(&device, &problem).err();
    assert!(error.is_some_and(|it| it.to_string().contains("shared query")));
}
