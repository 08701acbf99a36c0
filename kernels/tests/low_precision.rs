//! Quantised tensors carry what attention needs to use them, and those that do not fit are refused.

use tlx_kernels::runtime::{Arch, Buffer, Device, Element, Result, Tensor, bf16, e4m3, e8m0};
use tlx_kernels::{Attention, Gradients, MxScales, Quantiser};

const ROWS: usize = 100;
const HEAD_DIM: usize = 128;
const SHAPE: [usize; 4] = [1, ROWS, 1, HEAD_DIM];

/// Data and its scales.
type Fp8 = (Tensor<'static, e4m3>, Tensor<'static, f32>);

fn leak<T: Element>(device: &Device, elements: &[T]) -> &'static Buffer<T> {
    Box::leak(Box::new(Buffer::from_slice(device, elements).unwrap()))
}

fn full<T: Element>(device: &Device, element: T, shape: &[usize]) -> Tensor<'static, T> {
    leak(device, &vec![element; shape.iter().product()]).view(shape).unwrap()
}

/// `q`, `k` and `v` on the host and on a device. Four channels of each key have an offset of 100.
struct Inputs {
    device: Device,
    numbers: [Vec<bf16>; 3],
    tensors: [Tensor<'static, bf16>; 3],
}

impl Inputs {
    fn new(arch: Arch) -> Self {
        let mut state = 1u64;
        let mut uniform = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 40) as f32 / (1 << 24) as f32 * 3.5 - 1.75
        };
        let numbers = [0.0, 100.0, 0.0].map(|offset| {
            let offsets = (0..ROWS * HEAD_DIM).map(|at| if at % 32 == 0 { offset } else { 0.0 });
            Vec::from_iter(offsets.map(|offset| bf16::from_f32(offset + uniform())))
        });
        let device = Device::simulator(arch);
        let tensors = numbers.each_ref().map(|it| leak(&device, it).view(&SHAPE).unwrap());
        Self { device, numbers, tensors }
    }

    fn fp8(&self, quantiser: Quantiser) -> Fp8 {
        let data = full(&self.device, e4m3(0x7f), &SHAPE);
        let scales = full(&self.device, f32::NAN, &quantiser.scales_shape().unwrap());
        quantiser.to_fp8(&self.device, data, scales).unwrap();
        (data, scales)
    }

    /// The output and the LSE.
    fn forward(&self, attention: Attention) -> Result<(Vec<bf16>, Vec<f32>)> {
        let out = leak(&self.device, &[bf16::NAN; ROWS * HEAD_DIM]);
        let lse = leak(&self.device, &[f32::NAN; ROWS]);
        attention.forward(&self.device, out.view(&SHAPE)?, lse.view(&[1, 1, ROWS])?)?;
        Ok((out.to_vec()?, lse.to_vec()?))
    }

    fn assert_right(&self, attention: Attention, is_for_keys: bool) {
        let (out, lse) = self.forward(attention).unwrap();
        let row = |input: usize, row: usize| {
            self.numbers[input][row * HEAD_DIM..][..HEAD_DIM].iter().map(|it| it.to_f64())
        };
        let (mut errors, mut squares) = (0.0, 0.0);
        for query in 0..ROWS {
            let score = |key| row(0, query).zip(row(1, key)).map(|(q, k)| q * k).sum::<f64>();
            let weight = |key| (score(key) / (HEAD_DIM as f64).sqrt()).exp();
            let weights = Vec::from_iter((0..ROWS).map(weight));
            let sum = weights.iter().sum::<f64>();
            let gap = (f64::from(lse[query]) - sum.ln()).abs();
            assert!(gap < if is_for_keys { 0.05 } else { 2.0 }, "the LSE of row {query}");
            for column in 0..HEAD_DIM {
                let values = self.numbers[2][column..].iter().step_by(HEAD_DIM);
                let exact = values.zip(&weights).map(|(v, p)| v.to_f64() * p / sum).sum::<f64>();
                errors += (out[query * HEAD_DIM + column].to_f64() - exact).powi(2);
                squares += exact.powi(2);
            }
        }
        assert!((errors / squares).sqrt() < 0.07, "an error of {}", (errors / squares).sqrt());
    }
}

fn attend(q: Fp8, k: Fp8, v: Fp8) -> Attention<'static> {
    Attention::new(q.0, k.0, v.0).fp8_scales(q.1, k.1, v.1)
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, name: &str, reason: &str) {
    let message = outcome.err().expect("it is refused").to_string();
    assert!(message.contains(&format!("`{name}`")) && message.contains(reason), "{message}");
}

#[test]
fn fp8_keys_with_offsets_give_the_right_output_and_lse() {
    for arch in [Arch::Sm90a, Arch::Sm100a] {
        let inputs @ Inputs { tensors: [q, k, v], .. } = &Inputs::new(arch);
        let values = inputs.fp8(Quantiser::new(*v));
        for keys in [Quantiser::new(*k), Quantiser::new(*k).rotate(3)].map(|it| inputs.fp8(it)) {
            let queries = inputs.fp8(Quantiser::new(*q).for_keys(keys.0, keys.1));
            inputs.assert_right(attend(queries, keys, values), true);
        }
    }
}

/// The LSE then has the queries' rounding error times the offsets, which no weight notices.
#[test]
fn queries_need_not_be_quantised_for_their_keys() {
    let inputs = Inputs::new(Arch::Sm90a);
    for seeds in [[None, None], [Some(1), Some(1)], [Some(1), Some(2)], [None, Some(1)]] {
        let [q, k, v] = [0, 1, 2].map(|input| {
            let quantiser = Quantiser::new(inputs.tensors[input]);
            let seed = seeds.get(input).copied().flatten();
            inputs.fp8(seed.map_or(quantiser, |seed| quantiser.rotate(seed)))
        });
        inputs.assert_right(attend(q, k, v), false);
    }
}

#[test]
fn a_shared_query_meets_the_centres_of_each_sequence() {
    let inputs @ Inputs { device, tensors: [q, k, v], .. } = &Inputs::new(Arch::Sm90a);
    let [q, k, v] = [q, k, v].map(|x| inputs.fp8(Quantiser::new(*x)));
    let (wanted, _) = inputs.forward(attend(q, k, v)).unwrap();
    // The first sequence's keys are the values, which have no centre.
    let joined = |first: Fp8, second: Fp8| -> Fp8 {
        let data = [first.0, second.0].map(|it| device.read(it).unwrap()).concat();
        let scales = [first.1, second.1].map(|it| device.read(it).unwrap()).concat();
        let shape = [2, 1, scales.len() / 2];
        let data = leak(device, &data).view(&[2, ROWS, 1, HEAD_DIM]).unwrap();
        (data, leak(device, &scales).view(&shape).unwrap())
    };
    let shared = (q.0.reshape(&SHAPE[1..]).unwrap(), q.1);
    let out = full(device, bf16::NAN, &[2, ROWS, 1, HEAD_DIM]);
    let attention = attend(shared, joined(v, k), joined(v, v)).shared_q(true);
    attention.forward(device, out, full(device, f32::NAN, &[2, 1, ROWS])).unwrap();
    assert_eq!(device.read(out).unwrap()[ROWS * HEAD_DIM..], wanted);
}

#[test]
fn fp8_that_does_not_fit_is_refused() {
    let inputs @ Inputs { device, tensors: [x, k, _], .. } = &Inputs::new(Arch::Sm90a);
    let [plain, rotated, centred] =
        [Quantiser::new(*x).centre(false), Quantiser::new(*x).rotate(1), Quantiser::new(*k)]
            .map(|quantiser| inputs.fp8(quantiser));
    let queries = inputs.fp8(Quantiser::new(*x).for_keys(rotated.0, rotated.1));
    for (attention, name, reason) in [
        (attend(plain, rotated, plain), "q_scales", "`k` is rotated"),
        (attend(rotated, plain, plain), "k_scales", "`q` is rotated"),
        (attend(plain, plain, rotated), "v_scales", "`v` is rotated"),
        (attend(plain, queries, plain), "k_scales", "those of queries"),
    ] {
        assert_refused(inputs.forward(attention), name, reason);
    }
    for (keys, is_nan) in [(rotated, false), (centred, true), (plain, true)] {
        let (out, lse) = inputs.forward(attend(queries, keys, plain)).unwrap();
        assert!(out.iter().all(|it| it.is_nan() == is_nan));
        assert!(lse.iter().all(|it| it.is_nan() == is_nan));
        let fault = device.synchronize().err().map(|error| error.to_string());
        assert_eq!(fault.is_some_and(|it| it.contains("`q_scales` of an earlier call")), is_nan);
    }

    let back = Quantiser::new(full(device, bf16::NAN, &SHAPE));
    assert_refused(back.dequantise(device, queries.0, queries.1), "scales", "`for_keys`");
    back.for_keys(centred.0, centred.1).dequantise(device, queries.0, queries.1).unwrap();
    assert_refused(device.synchronize(), "scales", "these keys");
}

#[test]
fn mxfp8_knows_its_centres_and_its_axes() {
    let inputs @ Inputs { device, tensors: [q, k, v], .. } = &Inputs::new(Arch::Sm100a);
    let quantise = |it: Quantiser| {
        let data = full(device, e4m3(0x7f), &SHAPE);
        let axes = it.mxfp8_scales_shapes().unwrap().map(|shape| full(device, e8m0(0xff), &shape));
        let scales = MxScales::squares(axes[0], axes[1]);
        it.to_mxfp8(device, data, scales).unwrap();
        (data, scales, axes)
    };
    let [apart, of_k, of_v] = [q, k, v].map(|x| quantise(Quantiser::new(*x)));
    let of_q = quantise(Quantiser::new(*q).for_keys(of_k.0, of_k.2[0]));
    let inputs_with = |q_scales, v_scales| {
        Attention::new(of_q.0, of_k.0, of_v.0).mxfp8_scales(q_scales, of_k.1, v_scales)
    };
    let attention = inputs_with(of_q.1, of_v.1);
    inputs.assert_right(attention, true);
    inputs.assert_right(inputs_with(apart.1, of_v.1), false);

    let turned = inputs_with(of_q.1, MxScales::along_sequence(of_v.2[0]));
    assert_refused(inputs.forward(turned), "v_sequence_scales", "lie along the head dim");
    // Centred squares have their notes along the head dim.
    let halved = MxScales::along_sequence(of_k.2[1]);
    inputs.forward(inputs_with(of_q.1, halved)).unwrap();
    assert_refused(device.synchronize(), "v_scales", "not what the quantiser wrote");

    let [dq, dk, dv] = [(); 3].map(|()| full(device, bf16::NAN, &SHAPE));
    let (lse, dout) =
        (full(device, 0.0f32, &[1, 1, ROWS]), quantise(Quantiser::new(*q).centre(false)));
    let backward = |attention: Attention, scales| {
        let gradients = Gradients::new(*q, dq, dk, dv).mxfp8_dout(dout.0, scales);
        attention.backward(device, *v, lse, gradients)
    };
    assert_refused(backward(attention, apart.1), "mxfp8_dout", "`centre(false)`");
    assert_refused(
        backward(inputs_with(apart.1, of_v.1), dout.1),
        "q_head_dim_scales",
        "`for_keys`",
    );
}
