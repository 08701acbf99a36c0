//! Faults in arguments that only the device can see. Each makes rows NaN, and is then reported by name.
//!
//! A GPU reports a fault to whoever calls next, so these tests have a program of their own, and take turns.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tlx_check::{Model, Results, Run};
use tlx_kernels::{Attention, BlockAttention, Blocks, Scheduler, Variant};
use tlx_reference::Precision::Bf16;
use tlx_reference::{Attention as Problem, Layout, Sizes};
use tlx_runtime::{Buffer, Device, Error, bf16};
use tlx_tests::{Fenced, Target, kernels, on_each_target};

on_each_target!(
    offsets_that_fall_or_overrun,
    a_used_length_that_does_not_fit,
    blocks_that_do_not_cover_a_sequence,
    a_plan_for_other_offsets,
    block_attention_with_falling_offsets,
    tables_that_are_too_short,
    documents_that_fall,
);

const HEAD_DIM: usize = 64;
const OFFSETS: [i32; 4] = [0, 100, 150, 280];

fn alone(target: Target) -> (MutexGuard<'static, ()>, Device) {
    static TURN: Mutex<()> = Mutex::new(());
    (TURN.lock().unwrap_or_else(PoisonError::into_inner), target.device())
}

/// Three sequences of one head.
fn good() -> Problem {
    let offsets = || Some(OFFSETS.into());
    let layout = Layout { q_offsets: offsets(), k_offsets: offsets(), ..Layout::default() };
    let sizes =
        Sizes { batch: 3, heads: 1, kv_heads: 1, q_len: 280, k_len: 280, head_dim: HEAD_DIM };
    Problem { causal: true, ..Problem::random_in(layout, sizes, Bf16).with_dout() }
}

/// Asserts that these `rows` of each result are NaN, and that all others are those of `right`.
fn assert_spoilt(found: &Results, rows: Range<usize>, right: &Results) {
    let tensors = |it: &Results| {
        let lse = it.lse.iter().flat_map(|&lse| [f64::from(lse); HEAD_DIM]).collect();
        [&[it.out.clone(), lse][..], &it.gradients].concat()
    };
    for (tensor, (found, right)) in tensors(found).into_iter().zip(tensors(right)).enumerate() {
        for (index, (found, right)) in found.into_iter().zip(right).enumerate() {
            let row = index / HEAD_DIM;
            let is_fit = if rows.contains(&row) { found.is_nan() } else { found == right };
            assert!(is_fit, "row {row} of result {tensor} is {found}");
        }
    }
}

fn assert_blames(found: &Results, passes: usize, name: &str) {
    let blame = format!("argument `{name}` of an earlier call");
    let faults = &found.faults;
    assert!(faults.len() == passes && faults.iter().all(|it| it.contains(&blame)), "{faults:?}");
}

fn offsets_that_fall_or_overrun(target: Target) {
    let ((_turn, device), good) = (alone(target), good());
    let bad = [
        vec![0, 280, 10, 280],
        vec![270, 140, 5, 0],
        vec![0, 100, 150, 281],
        vec![0, 100, 5000, 281],
        vec![-1, i32::MIN, i32::MAX, -300],
    ];
    let zigzag = Run { scheduler: Some(Scheduler::Zigzag), strided: true, ..Run::default() };
    for (turn, offsets) in bad.iter().enumerate() {
        let (own, other) = (Some(offsets.clone()), Some(bad[(turn + 1) % bad.len()].clone()));
        let (k_used, rest) = (Some(vec![i32::MAX, -5, 131]), || good.layout.clone());
        for (run, layout, name) in [
            (Run::default(), Layout { q_offsets: own.clone(), k_used, ..rest() }, "q_offsets"),
            (Run::deterministic(), Layout { k_offsets: own.clone(), ..rest() }, "k_offsets"),
            (zigzag, Layout { q_offsets: other, k_offsets: own, ..rest() }, "q_offsets"),
        ] {
            let found = run.results(&device, &Problem { layout, ..good.clone() });
            assert_blames(&found, 2, name);
            assert_spoilt(&found, 0..280, &found);
        }
    }
    Run::default().check(&device, &good);
}

fn a_used_length_that_does_not_fit(target: Target) {
    let ((_turn, device), mut problem) = (alone(target), good());
    let right = Run::deterministic().check(&device, &problem);
    for used in [51, -1] {
        problem.layout.k_used = Some(vec![100, used, 130]);
        let found = Run::deterministic().results(&device, &problem);
        assert_blames(&found, 2, "k_used");
        assert_spoilt(&found, 100..150, &right);
    }
}

fn blocks_that_do_not_cover_a_sequence(target: Target) {
    let ((_turn, device), problem) = (alone(target), good());
    let mask = Buffer::from_slice(&device, &[1u8; 4]).unwrap();
    let run = |shape: [usize; 4]| {
        let mask = mask.flat().slice(0, 0..shape.iter().product()).unwrap().reshape(&shape);
        Run { blocks: Some(Blocks::mask(mask.unwrap())), ..Run::deterministic() }
    };
    let right = run([1, 1, 2, 2]).check(&device, &problem);
    for shape in [[1, 1, 1, 2], [1, 1, 2, 1]] {
        let found = run(shape).results(&device, &problem);
        assert_blames(&found, 2, "blocks");
        assert_spoilt(&found, 150..280, &right);
    }
}

fn a_plan_for_other_offsets(target: Target) {
    let (_turn, device) = alone(target);
    let shape = [700, 1, HEAD_DIM];
    let x = Fenced::<bf16>::packed(&device, &shape, &Bf16.random(0, 700 * HEAD_DIM));
    let zeros = vec![0.0; 700 * HEAD_DIM];
    let out = Fenced::<bf16>::packed(&device, &shape, &zeros);
    let lse = Fenced::<f32>::packed(&device, &[1, 700], &zeros[..700]);
    let offsets = Buffer::from_slice(&device, &[0, 600, 700]).unwrap();
    let attention = Attention::new(x.view(), x.view(), x.view()).window(Some(0), Some(0));
    let attention = attention.q_offsets(offsets.flat()).k_offsets(offsets.flat());
    let planned = Some(&[0, 100, 700][..]);
    let plan = attention.make_plan(&device, planned, planned).unwrap();

    attention.plan(&plan).forward(&device, out.view(), lse.view()).unwrap();
    assert!(out.read_wide().iter().chain(&lse.read_wide()).all(|element| element.is_nan()));
    let error = attention.forward(&device, out.view(), lse.view()).unwrap_err();
    assert!(matches!(&error, Error::EarlierArgument { name, .. } if name == "plan"), "{error}");
    // It is reported once. Each row sees only its own key, and so copies its value.
    attention.forward(&device, out.view(), lse.view()).unwrap();
    assert!(device.synchronize().is_ok() && out.read_wide() == x.read_wide());
}

fn block_attention_with_falling_offsets(target: Target) {
    let (_turn, device) = alone(target);
    let (shape, values) = ([200, 2, HEAD_DIM], Bf16.random(0, 400 * HEAD_DIM));
    let [x, out] = [(); 2].map(|()| Fenced::<bf16>::packed(&device, &shape, &values));
    let offsets = Buffer::from_slice(&device, &[0, 150, 70, 200]).unwrap();
    let attention = BlockAttention::new(x.view(), x.view(), x.view(), offsets.flat());
    attention.forward(&device, out.view()).unwrap();
    let error = device.synchronize().unwrap_err().to_string();
    assert!(
        error.contains("`offsets` of an earlier call") && error.contains("offset 1"),
        "{error}"
    );
    assert!(out.read_wide().iter().all(|element| element.is_nan()));
}

fn variant(name: &str) -> Variant {
    // SAFETY: all of them reach memory only through their tables.
    unsafe { Variant::new(name, kernels::KERNELS) }.unwrap()
}

fn tables_that_are_too_short(target: Target) {
    let (_turn, device) = alone(target);
    let plain = || Model::softmax(|score, _| score);
    let (decay, bias) = (variant("decay"), variant("bias"));

    let sizes = Sizes { batch: 1, heads: 4, kv_heads: 1, q_len: 9, k_len: 9, head_dim: HEAD_DIM };
    let model = Some(plain().table("rates", &[2], [0.25, 1.0]));
    let run = Run { variant: Some(&decay), ..Run::default() };
    let error = run.try_results(&device, &Problem { model, ..Problem::random(sizes, Bf16) }).err();
    let error = error.expect("the host sees the heads").to_string();
    assert!(
        error.contains("argument `rates` of `attention`") && error.contains("of 4 or 1"),
        "{error}"
    );

    let run = Run { variant: Some(&bias), ..Run::default() };
    let biased = |[queries, keys]: [usize; 2]| {
        let model = plain().table("bias", &[1, 1, queries, keys], vec![0.0; queries * keys]);
        Problem { model: Some(model), dout: None, ..good() }
    };
    let right = run.check(&device, &biased([130, 130]));
    assert!(run.check(&device, &biased([1, 130])) == right);
    for extents in [[129, 130], [130, 100]] {
        let found = run.results(&device, &biased(extents));
        assert_blames(&found, 1, "bias");
        assert_spoilt(&found, 150..280, &right);
    }
}

fn documents_that_fall(target: Target) {
    let ((_turn, device), documents) = (alone(target), variant("documents"));
    let run = Run { variant: Some(&documents), ..Run::default() };
    let numbered = |of: fn(i32) -> i32| {
        let model = Model::mask(|_| true).table("documents", &[1, 280], (0..280).map(of));
        Problem { model: Some(model), dout: None, ..good() }
    };
    // They may fall from one sequence to the next.
    let right = run.check(&device, &numbered(|token| i32::from(token < 100)));
    let found = run.results(&device, &numbered(|token| i32::from(token < 120)));
    assert_blames(&found, 1, "documents");
    assert_spoilt(&found, 100..150, &right);
}
