//! Inputs that have broken other attention libraries. A GPU takes the large ones as they were
//! reported, and the simulator takes reductions.

use std::ops::Range;

use tlx_kernels::{Attention, Gradients};
use tlx_reference::Precision::{Bf16, F16};
use tlx_reference::{Attention as Problem, Layout};
use tlx_runtime::{Arch, Buffer, Device, Result, Tensor, bf16};
use tlx_tests::{Target, on_each_target};

use crate::problems::{ONE_HEAD, causal, dense, jagged, laid_out, shared};
use crate::run::{Run, check};

on_each_target!(
    empty_sequences,
    nan_beyond_a_sequence,
    rows_that_see_no_key,
    very_negative_scores,
    a_single_key,
    addresses_beyond_32_bits,
    more_sequences_than_a_grid_axis_holds,
    grouped_heads_and_sliced_keys,
    scales_of_zero_and_below,
    scores_beyond_the_bits_of_f32,
);

fn is_zero(elements: &[f64]) -> bool {
    elements.iter().all(|&element| element == 0.0)
}

fn empty_sequences(target: Target) {
    let device = target.device_with(0, 2);
    let shrink = if target == Target::Gpu { 1 } else { 16 };
    let [queries, keys] = [[0, 0, 1208, 2048, 2048], [0, 2538, 4280, 5120, 8192]]
        .map(|offsets| offsets.map(|offset| offset / shrink));
    let [_, dk, dv] = check(&device, &jagged(Bf16, [4, 1, 256], &queries, &keys)).gradients;
    let [first_used, end_of_used] = [keys[1], keys[3]].map(|row| row as usize * 256);
    assert!([dk, dv].iter().all(|it| is_zero(&it[..first_used]) && is_zero(&it[end_of_used..])));

    let results = check(&device, &jagged(Bf16, ONE_HEAD, &[0, 5, 10], &[0, 0, 7]));
    assert!(is_zero(&results.out[..5 * 128]) && results.lse[..5] == [f32::NEG_INFINITY; 5]);

    // A tensor without elements can have no tensor map.
    for problem in [
        jagged(Bf16, ONE_HEAD, &[0, 0], &[0, 0]),
        jagged(Bf16, ONE_HEAD, &[0, 9], &[0, 0]),
        jagged(Bf16, ONE_HEAD, &[0, 0], &[0, 9]),
        jagged(Bf16, ONE_HEAD, &[3], &[9]),
        shared(Bf16, ONE_HEAD, 5, &[9]),
        shared(Bf16, ONE_HEAD, 0, &[0, 9]),
        dense(F16, [3, 1, 128], [1, 300, 0]),
        dense(F16, ONE_HEAD, [0, 5, 5]),
    ] {
        check(&device, &problem);
        Run::deterministic().check(&device, &problem);
    }
}

/// A weight of zero does not hide a NaN.
fn nan_beyond_a_sequence(target: Target) {
    let (device, used) = (target.device(), [32, 64, 96, 48]);
    let layout = Layout { k_used: Some(used.into()), ..Layout::default() };
    let mut cached = laid_out(layout, Bf16, [8, 8, 64], [4, 1, 128]);
    for tensor in [&mut cached.k, &mut cached.v] {
        for (slots, used) in tensor.chunks_mut(128 * 8 * 64).zip(used) {
            slots[used as usize * 8 * 64..].fill(f64::NAN);
        }
    }
    check(&device, &cached);

    // The second and the fourth sequence are all NaN.
    let offsets = [0, 70, 75, 205, 340];
    let clean = jagged(Bf16, ONE_HEAD, &offsets, &offsets);
    let elements =
        |sequence: usize| offsets[sequence] as usize * 128..offsets[sequence + 1] as usize * 128;
    let mut spoilt = clean.clone();
    for tensor in [&mut spoilt.q, &mut spoilt.k, &mut spoilt.v, spoilt.dout.as_mut().unwrap()] {
        tensor[elements(1)].fill(f64::NAN);
        tensor[elements(3)].fill(f64::NAN);
    }
    // Without turns, `dq` may still be the same: no sequence here has more than two tiles of keys.
    for run in [Run::default(), Run::deterministic()] {
        let [expected, found] = [run.check(&device, &clean), run.results(&device, &spoilt)]
            .map(|results| [&[results.out][..], &results.gradients].concat());
        for (name, (expected, found)) in
            ["out", "dq", "dk", "dv"].iter().zip(expected.iter().zip(found))
        {
            let is_kept = |sequence| expected[elements(sequence)] == found[elements(sequence)];
            assert!(is_kept(0) && is_kept(2), "a neighbour changed {name} in {run:?}");
        }
    }
}

/// Whole tiles have no work, and a bound of the window is not taken for the lack of one.
fn rows_that_see_no_key(target: Target) {
    let device = target.device_with(0, 1);
    for precision in [Bf16, F16] {
        let problem = causal(dense(precision, ONE_HEAD, [1, 300, 1]));
        let results = check(&device, &problem);
        let (empty, last) = results.out.split_at(299 * 128);
        assert!(is_zero(empty) && last == problem.v);
        assert_eq!(results.lse[..299], [f32::NEG_INFINITY; 299]);
    }
    let problem = dense(Bf16, ONE_HEAD, [1, 200, 200]);
    let results = check(&device, &Problem { window: (Some(7), Some(-8)), ..problem.clone() });
    assert!(is_zero(&results.out) && results.gradients.iter().all(|gradient| is_zero(gradient)));
    assert_eq!(results.lse, [f32::NEG_INFINITY; 200]);

    let results = check(&device, &Problem { window: (Some(50), Some(0)), ..problem.clone() });
    assert_eq!(results.out[..128], problem.v[..128]);
}

/// Each product is -131072, which a finite stand-in for minus infinity would take for masked.
fn very_negative_scores(target: Target) {
    let device = target.device();
    for (precision, causal) in [(Bf16, false), (Bf16, true), (F16, false), (F16, true)] {
        let mut problem =
            Problem { causal, top_left: true, ..dense(precision, ONE_HEAD, [1, 70, 3]) };
        problem.q.fill(32.0);
        problem.k.fill(-32.0);
        // An LSE of -11585 in `f32` fixes the weights only to 2^-10, which f16 gradients would show.
        let gradients = Run::default().results(&device, &problem).gradients;
        assert!(gradients.iter().flatten().all(|element| element.is_finite()));
        problem.dout = problem.dout.filter(|_| precision == Bf16);
        assert!(check(&device, &problem).lse.iter().all(|lse| lse.is_finite()));
    }
}

/// With `k = -q` the LSE is very negative, and the weights of padding keys would overflow.
fn a_single_key(target: Target) {
    let device = target.device();
    let amplified = |mut problem: Problem| {
        let inputs = problem.q.iter_mut().chain(&mut problem.k).chain(&mut problem.v);
        inputs.for_each(|element| *element = F16.round(3.0 * *element));
        problem.dout.as_mut().unwrap().fill(1.0);
        problem
    };
    let lone = amplified(dense(F16, [1, 1, 16], [1, 1, 1]));
    let opposed = Problem { k: lone.q.iter().map(|element| -element).collect(), ..lone.clone() };
    for problem in [Problem { scale: 1.0, ..opposed.clone() }, opposed, lone] {
        assert_eq!(check(&device, &problem).gradients[2], [1.0; 16]);
    }
    check(&device, &amplified(causal(jagged(F16, [1, 1, 32], &[0, 76, 110, 256], &[0, 1, 2, 3]))));
}

/// The second sequence of `dout` starts more than 2^31 elements in.
fn addresses_beyond_32_bits(target: Target) {
    let outcome = match target {
        Target::Gpu => far_apart(target, [410_923, 16, 96], 9728, 225_304),
        Target::Simulated(_) => far_apart(target, [136, 1, 96], 1 << 24, 128),
    };
    outcome.unwrap_or_else(|error| panic!("{error}"));
}

fn far_apart(target: Target, shape: [usize; 3], stride: usize, second: usize) -> Result<()> {
    let (device, [tokens, heads, head_dim]) = (target.device(), shape);
    let pattern = Vec::from_iter(Bf16.random(0, 65_537).into_iter().map(bf16::from_f64));
    let len = tokens * heads * head_dim;
    let x = Buffer::from_slice(&device, &pattern.repeat(len.div_ceil(pattern.len()))[..len])?;
    let (x, zeros) = (x.view(&shape)?, |len| Buffer::<bf16>::zeros(&device, len));
    let (spread, out, lse) =
        (zeros(tokens * stride)?, zeros(len)?, Buffer::<f32>::zeros(&device, heads * tokens)?);
    let spread = spread.flat().strided(&shape, &[stride, head_dim, 1])?;
    let (out, lse) = (out.view(&shape)?, lse.view(&[heads, tokens])?);
    let offsets = Buffer::from_slice(&device, &[0, second as i32, tokens as i32])?;
    let attention = Attention::new(x, x, x).q_offsets(offsets.flat()).k_offsets(offsets.flat());
    let attention = attention.scale(0.01).deterministic(true);
    // A row that sees only its own key copies its value, so this spreads `x` out.
    attention.window(Some(0), Some(0)).forward(&device, spread, lse)?;

    let attention = attention.window(Some(50), Some(0));
    attention.forward(&device, out, lse)?;
    let samples = [second.saturating_sub(500)..tokens.min(second + 500), tokens - 8..tokens];
    let gradients_from = |dout: Tensor<bf16>| {
        let all = [zeros(len)?, zeros(len)?, zeros(len)?];
        let [dq, dk, dv] = all.each_ref().map(|buffer| buffer.view(&shape).unwrap());
        attention.backward(&device, out, lse, Gradients::new(dout, dq, dk, dv))?;
        let read =
            |rows: Range<usize>| [dq, dk, dv].map(|it| device.read(it.slice(0, rows.clone())?));
        samples.clone().into_iter().flat_map(read).collect::<Result<Vec<_>>>()
    };
    let (expected, found) = (gradients_from(x)?, gradients_from(spread)?);
    assert!(expected.iter().all(|sample| sample.iter().any(|element| element.to_f32() != 0.0)));
    assert!(expected == found, "the gradients differ from those of a contiguous copy");
    Ok(())
}

fn more_sequences_than_a_grid_axis_holds(target: Target) {
    let device = target.device();
    if target == Target::Gpu {
        packed_as_dense(&device, 80_000);
    } else {
        // A plan spares the simulator the empty sequences, which `make sweep` visits.
        let forward = Problem { dout: None, ..around_sequence_65536() };
        Run { planned: true, ..Run::default() }.check(&device, &forward);
        packed_as_dense(&device, 8);
    }
}

/// The two take different kernels by default, so the bits agree only under `splits`.
fn packed_as_dense(device: &Device, batch: usize) {
    let offsets = Vec::from_iter((0..=batch as i32).map(|sequence| 16 * sequence));
    let (heads, general) = ([1, 1, 8], Run { splits: Some(1), ..Run::default() });
    let problems = [jagged(Bf16, heads, &offsets, &offsets), dense(Bf16, heads, [batch, 16, 16])];
    let [packed, dense] = problems.map(|problem| {
        check(device, &problem);
        general.results(device, &problem)
    });
    assert!(packed == dense);
}

/// The sequences before these have no rows.
fn around_sequence_65536() -> Problem {
    let offsets = Vec::from_iter((0..=65_540).map(|sequence| 16 * (sequence - 65_533).max(0)));
    jagged(Bf16, [1, 1, 8], &offsets, &offsets)
}

#[test]
#[ignore = "takes a minute; `make sweep` runs it"]
fn many_empty_sequences() {
    for &arch in Arch::GENERATIONS {
        check(&Device::simulator(arch), &around_sequence_65536());
    }
}

fn grouped_heads_and_sliced_keys(target: Target) {
    let (device, strided) = (target.device(), Run { strided: true, ..Run::deterministic() });
    check(&device, &causal(dense(Bf16, [8, 2, 128], [1, 70, 140])));
    strided.check(&device, &dense(F16, [6, 2, 64], [2, 40, 131]));

    let (heads, length) = if target == Target::Gpu { (16, 4096 - 128) } else { (2, 256) };
    let problem = dense(Bf16, [heads, heads, 64], [1, length, length]);
    assert!(strided.results(&device, &problem) == Run::deterministic().results(&device, &problem));
}

fn scales_of_zero_and_below(target: Target) {
    let device = target.device();
    let strided = Run { strided: true, ..Run::default() };
    for scale in [-0.125, 0.0] {
        let problem = causal(jagged(Bf16, [2, 1, 72], &[1, 40, 150], &[0, 140, 200]));
        strided.check(&device, &Problem { scale, ..problem.with_dlse() });
        check(&device, &Problem { scale, ..dense(F16, [1, 1, 64], [2, 33, 130]) });
        check(&device, &Problem { scale, ..shared(Bf16, ONE_HEAD, 5, &[0, 9, 30]) });
    }
}

/// The rounding of such a maximum can take all weights to 0, which must not pass for a row without keys.
fn scores_beyond_the_bits_of_f32(target: Target) {
    let device = target.device();
    for precision in [Bf16, F16] {
        let mut problem =
            Problem { dout: None, scale: 1e8, ..dense(precision, ONE_HEAD, [1, 128, 1]) };
        problem.v.fill(1.0);
        let out = Run::default().results(&device, &problem).out;
        assert!(out.iter().all(|it| !it.is_finite() || (it - 1.0).abs() < 0.01), "{out:?}");
    }
}
