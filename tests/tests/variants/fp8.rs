//! Variants and chosen blocks in the forward pass of FP8 and MXFP8.
//!
//! The inputs are exact in those formats, so the LSE has the usual bound, and the output has only the
//! error of its weights' rounding to `e4m3`.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tlx_check::{Arguments, At, Fenced, Model};
use tlx_kernels::{Attention, Blocks, MxScales, Quantiser, Variant};
use tlx_reference::{Attention as Problem, Layout, Precision};
use tlx_runtime::{Arch, Buffer, Device, Element, Result, Tensor, bf16, e4m3, e8m0};
use tlx_tests::{Target, on_each_target};

use crate::{models, problem, variant};

on_each_target!(own_variants, a_soft_cap, chosen_blocks, a_variant_on_blocks, centres);
on_each_target!(sm_100a: variants_in_mxfp8);

/// Of a row's largest element: the most by which `e4m3` rounds a weight, and `bf16` the result.
const BOUND: f64 = 1.0 / 16.0 + 1.0 / 256.0;

fn leak<T: Element>(device: &Device, elements: &[T], shape: &[usize]) -> Tensor<'static, T> {
    Box::leak(Box::new(Buffer::from_slice(device, elements).unwrap())).view(shape).unwrap()
}

fn full<T: Element>(device: &Device, element: T, shape: &[usize]) -> Tensor<'static, T> {
    leak(device, &vec![element; shape.iter().product()], shape)
}

/// A number from 1/8 to 15/8 of either sign, and its bits.
fn random_e4m3(rng: &mut SmallRng) -> (f64, e4m3) {
    let (sign, exponent, fraction) =
        (rng.random_range(0..2u8), rng.random_range(4..8u8), rng.random_range(0..8u8));
    let size = f64::from(8 + fraction) * 2f64.powi(i32::from(exponent) - 10);
    (if sign == 0 { size } else { -size }, e4m3(sign << 7 | exponent << 3 | fraction))
}

/// Two jagged sequences, of which the second starts within a block.
struct Case {
    device: Device,
    problem: Problem,
    attention: Attention<'static>,
}

impl Case {
    /// Its inputs are not quantised yet.
    fn unscaled(target: Target, head_dim: usize, keys: i32, model: Model) -> Self {
        let device = target.device_with(0, 2);
        let offsets = [vec![0, 270, 300], vec![0, keys - 20, keys]];
        let [q_offsets, k_offsets] = offsets.map(Some);
        let layout = Layout { q_offsets, k_offsets, ..Layout::default() };
        let problem = problem(layout, Precision::Bf16, [302, keys as usize, head_dim], model);
        let none = full(&device, e4m3(0), &[1]);
        Self { attention: Attention::new(none, none, none), device, problem }
    }

    /// Each block of each head of each input has a scale of its own.
    fn fp8(target: Target, head_dim: usize, keys: i32, model: Model) -> Self {
        let (mut case, mut rng) =
            (Self::unscaled(target, head_dim, keys, model), SmallRng::seed_from_u64(1));
        let [q, k, v] = [0, 1, 2].map(|input| {
            let (shape, offsets) = case.side(input);
            let blocks = shape[0] / 128 + 4;
            let scales =
                Vec::from_iter((0..shape[1] * blocks).map(|_| rng.random_range(0.5..3f32)));
            let (numbers, bits): (Vec<_>, Vec<_>) =
                (0..shape.iter().product()).map(|_| random_e4m3(&mut rng)).unzip();
            let scaled = numbers.iter().enumerate().map(|(at, number)| {
                let (token, head) = (at / head_dim / shape[1], at / head_dim % shape[1]);
                let sequence = usize::from(token >= offsets[1] as usize);
                let start = offsets[sequence] as usize;
                let block = start / 128 + sequence + 1 + (token - start) / 128;
                number * f64::from(scales[head * blocks + block])
            });
            *case.numbers(input) = scaled.collect();
            (leak(&case.device, &bits, &shape), leak(&case.device, &scales, &[1, shape[1], blocks]))
        });
        case.taking(Attention::new(q.0, k.0, v.0).fp8_scales(q.1, k.1, v.1))
    }

    fn mxfp8(target: Target, model: Model) -> Self {
        let (mut case, mut rng) =
            (Self::unscaled(target, 128, 290, model), SmallRng::seed_from_u64(1));
        let [q, k, v] = [0, 1, 2].map(|input| {
            let (shape, _) = case.side(input);
            *case.numbers(input) =
                (0..shape.iter().product()).map(|_| random_e4m3(&mut rng).0).collect();
            let (x, offsets) = case.in_bf16(input);
            let quantiser = Quantiser::new(x).offsets(offsets).centre(false);
            let axes = quantiser.mxfp8_scales_shapes().unwrap();
            let [by_row, by_column] = axes.map(|shape| full(&case.device, e8m0(0xff), &shape));
            let (data, scales) =
                (full(&case.device, e4m3(0), &shape), MxScales::squares(by_row, by_column));
            quantiser.to_mxfp8(&case.device, data, scales).unwrap();
            (data, scales)
        });
        case.taking(Attention::new(q.0, k.0, v.0).mxfp8_scales(q.1, k.1, v.1))
    }

    /// The shape and the offsets of `q`, `k` or `v`.
    fn side(&self, input: usize) -> (Vec<usize>, Vec<i32>) {
        let Layout { q_offsets, k_offsets, .. } = self.problem.layout.clone();
        match input {
            0 => (self.problem.q_shape(), q_offsets.unwrap()),
            _ => (self.problem.k_shape(), k_offsets.unwrap()),
        }
    }

    fn numbers(&mut self, input: usize) -> &mut Vec<f64> {
        let Problem { q, k, v, .. } = &mut self.problem;
        [q, k, v].into_iter().nth(input).unwrap()
    }

    /// An input and its offsets, for a quantiser.
    fn in_bf16(&mut self, input: usize) -> (Tensor<'static, bf16>, Tensor<'static, i32>) {
        let numbers = Vec::from_iter(self.numbers(input).iter().map(|&it| bf16::from_f64(it)));
        let (shape, offsets) = self.side(input);
        (leak(&self.device, &numbers, &shape), leak(&self.device, &offsets, &[3]))
    }

    fn taking(self, inputs: Attention<'static>) -> Self {
        let [queries, keys] = [0, 1].map(|input| leak(&self.device, &self.side(input).1, &[3]));
        Self { attention: inputs.q_offsets(queries).k_offsets(keys), ..self }
    }

    fn causal(self) -> Self {
        let problem = Problem { causal: true, ..self.problem };
        Self { attention: self.attention.causal(true), problem, ..self }
    }

    fn with(self, option: impl Fn(Attention<'static>) -> Attention<'static>) -> Self {
        Self { attention: option(self.attention), ..self }
    }

    fn on_blocks(self, keys: usize) -> Self {
        let shape = [2, 2, 3, keys.div_ceil(128)];
        let byte = |at: usize| u8::from(is_chosen(at / shape[3], at % shape[3]));
        let bytes = Vec::from_iter((0..shape.iter().product()).map(byte));
        let mask = leak(&self.device, &bytes, &shape);
        self.with(|it| it.blocks(Blocks::mask(mask)))
    }

    /// A variant gets the arguments of the model.
    fn run(&self, variant: Option<&Variant>) -> Result<(Vec<f64>, Vec<f32>)> {
        let Self { device, problem, attention } = self;
        let model = problem.model.as_ref().unwrap();
        let own = variant.map(|variant| Arguments::new(device, variant, model)).transpose()?;
        let given = own.as_ref().map_or(Ok(Vec::new()), Arguments::given)?;
        let attention = variant.iter().fold(*attention, |it, variant| it.variant(variant, &given));
        let out = Fenced::<bf16>::packed(device, &problem.out_shape(), &[]);
        let lse = Fenced::<f32>::packed(device, &problem.lse_shape(), &[]);
        attention.forward(device, out.view(), lse.view())?;
        device.synchronize()?;
        Ok((out.read_wide(), lse.read()))
    }

    /// `lse_error` is allowed beside the usual one.
    fn check(&self, variant: Option<&Variant>, lse_error: f64) {
        let (out, lse) = self.run(variant).unwrap_or_else(|error| panic!("{error}"));
        let zeros = vec![0.0; out.len()];
        for row in 0..lse.len() {
            let largest = self.problem.judge_row(row, &zeros, &lse).out.error;
            let mut verdict = self.problem.judge_row(row, &out, &lse);
            verdict.lse_error -= lse_error;
            assert!(
                verdict.lse_passes() && verdict.out.error <= BOUND * largest,
                "row {row} of {variant:?}, whose largest element is {largest}: {verdict:?}"
            );
        }
    }
}

/// For a block of queries, counted through all heads and sequences. The second chooses nothing.
fn is_chosen(queries: usize, keys: usize) -> bool {
    queries != 1 && (queries + keys) % 3 != 1
}

fn is_in_chosen_block(at: &At) -> bool {
    is_chosen(((at.batch * 2 + at.head) * 3 + at.query / 128) as usize, at.key as usize / 128)
}

/// Hopper's tensor cores add the products of a score with about 14 bits, where the simulator has `f32`.
fn score_error(target: Target) -> f64 {
    if target == Target::Gpu { 1.0 / 128.0 } else { 0.0 }
}

fn own_variants(target: Target) {
    for (name, model) in [
        ("lowered", models::lowered()),
        ("sinks", models::sinks()),
        ("first_and_recent", models::first_and_recent()),
    ] {
        Case::fp8(target, 64, 290, model).check(Some(&variant(name)), score_error(target));
    }
}

fn variants_in_mxfp8(target: Target) {
    Case::mxfp8(target, models::bias()).check(Some(&variant("bias")), 0.0);
    Case::mxfp8(target, sinks_on_blocks()).on_blocks(290).check(Some(&variant("sinks")), 0.0);
}

fn a_soft_cap(target: Target) {
    let case = Case::fp8(target, 128, 290, models::soft_cap()).causal();
    case.with(|it| it.soft_cap(1.5)).check(None, 1.5 * models::TANH_ERROR + score_error(target));
}

/// The first lists are long enough for Hopper to set a part of the output aside.
fn chosen_blocks(target: Target) {
    let long = Case::fp8(target, 32, 1900, Model::mask(is_in_chosen_block));
    long.on_blocks(1900).check(None, score_error(target));
    let capped = Case::fp8(target, 128, 290, models::soft_cap_on(is_in_chosen_block));
    let capped = capped.causal().on_blocks(290).with(|it| it.soft_cap(1.5));
    capped.check(None, 1.5 * models::TANH_ERROR + score_error(target));
}

fn sinks_on_blocks() -> Model {
    let model = Model::mask(is_in_chosen_block).sink(|at| at.get("sinks", [at.head]));
    model.table("sinks", &[2], [5.5, 1.0])
}

fn a_variant_on_blocks(target: Target) {
    let case = Case::fp8(target, 64, 290, sinks_on_blocks());
    case.on_blocks(290).check(Some(&variant("sinks")), score_error(target));
}

/// A variant's `score` and its sink see the true scores of keys and values that have lost a centre.
fn centres(target: Target) {
    for (name, model) in [("lowered", models::lowered()), ("sinks", models::sinks())] {
        let (mut case, mut rng) =
            (Case::unscaled(target, 64, 290, model), SmallRng::seed_from_u64(1));
        // All is exact: each block has the same largest number, and signs alternate, but for the offset.
        for input in 0..3 {
            for (at, number) in case.numbers(input).iter_mut().enumerate() {
                let sign = if (at / 128 + at % 64 / 3) % 2 == 0 { 1.0 } else { -1.0 };
                *number = match at % 64 {
                    0 if input > 0 => 32.0,
                    1 => sign * 1.75,
                    _ => sign * random_e4m3(&mut rng).0.abs() / 2.0,
                };
            }
        }
        let inputs = [0, 1, 2].map(|input| case.in_bf16(input));
        let quantise =
            |input: usize, keys: Option<(Tensor<'static, e4m3>, Tensor<'static, f32>)>| {
                let (x, offsets) = inputs[input];
                let quantiser = Quantiser::new(x).offsets(offsets);
                let quantiser = keys.map_or(quantiser, |keys| quantiser.for_keys(keys.0, keys.1));
                let data = full(&case.device, e4m3(0), x.shape());
                let scales = full(&case.device, f32::NAN, &quantiser.scales_shape().unwrap());
                quantiser.to_fp8(&case.device, data, scales).unwrap();
                (data, scales)
            };
        let (k, v) = (quantise(1, None), quantise(2, None));
        let q = quantise(0, Some(k));
        let case = case.taking(Attention::new(q.0, k.0, v.0).fp8_scales(q.1, k.1, v.1));
        case.check(Some(&variant(name)), score_error(target));
    }
}

#[test]
fn a_missing_kernel_names_what_builds_it() {
    let case = Case::fp8(Target::Simulated(Arch::Sm90a), 64, 290, models::lowered());
    let error = case.on_blocks(290).run(Some(&variant("lowered"))).unwrap_err().to_string();
    assert!(error.contains("`sparse_fp8_kernels` builds those"), "{error}");
}
