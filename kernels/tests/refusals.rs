//! Each unfit argument is refused by name, before anything is launched.

use std::fmt::Debug;

use tlx_kernels::runtime::{Arch, Buffer, Device, Element, Error, Tensor, bf16, f16};
use tlx_kernels::{Attention, Gradients, KERNELS, Scheduler};

const ARCH: Arch = Arch::Sm90a;
const Q: [usize; 4] = [2, 5, 4, 128];
const KV: [usize; 4] = [2, 7, 2, 128];
const LSE: [usize; 3] = [2, 4, 5];

#[derive(Clone, Copy)]
struct Call {
    q: Tensor<'static>,
    k: Tensor<'static>,
    v: Tensor<'static>,
    out: Tensor<'static>,
    lse: Tensor<'static>,
}

fn keep<T: Element>(device: &Device, shape: &[usize], values: &[T]) -> Tensor<'static> {
    let buffer = Buffer::from_slice(device, values).unwrap();
    Box::leak(Box::new(buffer)).view(shape).unwrap().untyped()
}

fn zeros<T: Element + Default>(device: &Device, shape: &[usize]) -> Tensor<'static> {
    keep(device, shape, &vec![T::default(); shape.iter().product()])
}

fn numbers(device: &Device, values: &[i32]) -> Tensor<'static> {
    keep(device, &[values.len()], values)
}

impl Call {
    fn good(device: &Device) -> Self {
        let [q, k, v, out] = [Q, KV, KV, Q].map(|shape| zeros::<bf16>(device, &shape));
        Self { q, k, v, out, lse: zeros::<f32>(device, &LSE) }
    }

    /// Of 5 queries and 7 keys, without their offsets.
    fn jagged(device: &Device) -> Self {
        let [q, k, v, out] = [Q, KV, KV, Q].map(|shape| zeros::<bf16>(device, &shape[1..]));
        Self { q, k, v, out, lse: zeros::<f32>(device, &LSE[1..]) }
    }

    fn attention(self) -> Attention<'static> {
        Attention::new(self.q, self.k, self.v)
    }

    #[track_caller]
    fn refused(self, device: &Device, argument: &str, why: &str) {
        self.refuses(device, self.attention(), argument, why);
    }

    #[track_caller]
    fn refuses(self, device: &Device, attention: Attention, argument: &str, why: &str) {
        assert_refused(attention.forward(device, self.out, self.lse), argument, why);
    }
}

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T, Error>, argument: &str, why: &str) {
    let Err(Error::Argument { name, reason, .. }) = &result else { panic!("found {result:?}") };
    assert!(name == argument && reason.contains(why), "found {result:?}");
}

#[test]
fn types_and_shapes() {
    let device = &Device::simulator(ARCH);
    let good = Call::good(device);
    let shaped = |shape: &[usize]| zeros::<bf16>(device, shape);
    Call { q: shaped(&[10, 4, 128]), ..good }.refused(device, "q", "[batch, length, heads,");
    Call { k: zeros::<f16>(device, &KV), ..good }.refused(device, "k", "expected bf16, found f16");
    Call { k: shaped(&[3, 7, 2, 128]), ..good }.refused(device, "k", "shape [2, 7, 2, 128]");
    Call { k: shaped(&[2, 7, 2, 64]), ..good }.refused(device, "k", "shape [2, 7, 2, 128]");
    Call { v: shaped(&[2, 8, 2, 128]), ..good }.refused(device, "v", "shape [2, 7, 2, 128]");
    for kv_heads in [0, 3, 8] {
        let kv = shaped(&[2, 7, kv_heads, 128]);
        Call { k: kv, v: kv, ..good }.refused(device, "k", "do not divide q's 4");
    }
    let three_heads = shaped(&[2, 5, 3, 128]);
    Call { q: three_heads, ..good }.refused(device, "k", "its 2 heads do not divide q's 3");
    for head_dim in [0, 12, 520] {
        Call { q: shaped(&[2, 5, 4, head_dim]), ..good }.refused(device, "q", "multiple of 8");
    }
    Call { q: zeros::<f32>(device, &Q), ..good }.refused(device, "q", "bf16 or f16");
    Call { out: shaped(&KV), ..good }.refused(device, "out", "shape [2, 5, 4, 128]");
    Call { out: zeros::<f32>(device, &Q), ..good }.refused(device, "out", "expected bf16");
    Call { lse: shaped(&LSE), ..good }.refused(device, "lse", "expected f32");
    Call { lse: zeros::<f32>(device, &[2, 5, 4]), ..good }.refused(device, "lse", "[2, 4, 5]");
}

#[test]
fn devices_strides_and_alignment() {
    let device = &Device::simulator(ARCH);
    let good = Call::good(device);
    let elsewhere = zeros::<bf16>(&Device::simulator(ARCH), &KV);
    Call { v: elsewhere, ..good }.refused(device, "v", "not on the simulated sm_90a");
    let padded = |width| zeros::<bf16>(device, &[2, 7, 2, width]);
    Call { k: padded(136).slice(3, 4..132).unwrap(), ..good }.refused(device, "k", "aligned");
    Call { v: padded(132).slice(3, 0..128).unwrap(), ..good }.refused(device, "v", "16 bytes");
    let columns = zeros::<bf16>(device, &[2, 5, 128, 4]).permute(&[0, 1, 3, 2]).unwrap();
    Call { q: columns, ..good }.refused(device, "q", "strides are [2560, 512, 1, 4]");
    let lse = zeros::<f32>(device, &[2, 5, 4]).permute(&[0, 2, 1]).unwrap();
    Call { lse, ..good }.refused(device, "lse", "contiguous");
}

#[test]
fn overlapping_outputs() {
    let device = &Device::simulator(ARCH);
    let good = Call::good(device);
    Call { out: good.q, ..good }.refused(device, "out", "overlaps `q`");
    let inside_out = good.out.strided(&KV, &[128, 128, 128, 1]).unwrap();
    Call { v: inside_out, ..good }.refused(device, "out", "overlaps `v`");
    for strides in [[0, 512, 128, 1], [2560, 512, 120, 1], [2560, 128, 128, 1]] {
        let out = good.out.strided(&Q, &strides).unwrap();
        Call { out, ..good }.refused(device, "out", "overlap each other");
    }
}

#[test]
fn counts_beyond_i32() {
    let device = &Device::simulator(ARCH);
    let good = Call::good(device);
    let repeated = |shape: [usize; 4]| good.q.strided(&shape, &[0, 0, 0, 1]).unwrap();
    let long = repeated([2, 1 << 31, 2, 128]);
    Call { k: long, v: long, ..good }.refused(device, "k", "exceeds");
    Call { q: repeated([2, 1 << 28, 4, 128]), ..good }.refused(device, "q", "2147483648 rows");
}

#[test]
fn options() {
    let device = &Device::simulator(ARCH);
    let (good, plain) = (Call::good(device), Call::good(device).attention());
    for scale in [f32::MIN, f32::MAX, f32::INFINITY, f32::NAN] {
        good.refuses(device, plain.scale(scale), "scale", "finite");
    }
    good.refuses(device, plain.sm_margin(4), "sm_margin", "none of the 4");
    good.refuses(
        device,
        plain.scheduler(Scheduler::LaunchControl),
        "scheduler",
        "no launch control",
    );
    let ordered = plain.deterministic(true).scheduler(Scheduler::Zigzag);
    assert_refused(ordered.backward_scratch_bytes(device), "scheduler", "needs the counter");
    assert_refused(
        plain.backward_ctas(2).backward_scratch_bytes(device),
        "backward_ctas",
        "sm_90a",
    );
    let (counted, scratch) = (plain.scheduler(Scheduler::Counter), zeros::<u8>(device, &[200]));
    for unfit in [0..2, 8..200] {
        let attention = counted.scratch(scratch.slice(0, unfit).unwrap());
        good.refuses(device, attention, "scratch", "aligned to 16");
    }
    good.refuses(device, counted.scratch(good.out), "scratch", "overlaps `out`");
}

#[test]
fn offsets() {
    let device = &Device::simulator(ARCH);
    let (good, of) = (Call::jagged(device), |values: &[i32]| numbers(device, values));
    let fit = good.attention().q_offsets(of(&[0, 2, 5])).k_offsets(of(&[0, 3, 7]));
    good.refused(device, "q", "[batch, length, heads, head_dim]");
    good.refuses(device, fit.q_offsets(zeros::<i64>(device, &[3])), "q_offsets", "expected i32");
    good.refuses(device, fit.q_offsets(of(&[])), "q_offsets", "expected shape [1]");
    good.refuses(device, fit.k_offsets(of(&[0, 7])), "k_offsets", "expected shape [3]");
    let spaced = of(&[0; 6]).strided(&[3], &[2]).unwrap();
    good.refuses(device, fit.k_offsets(spaced), "k_offsets", "contiguous");
    good.refuses(device, fit.k_used(of(&[1, 1, 1])), "k_used", "expected shape [2]");
    good.refuses(device, fit.shared_q(true), "q_offsets", "shared");

    let checked = fit.check_offsets(true);
    checked.k_used(of(&[3, 0])).forward(device, good.out, good.lse).unwrap();
    good.refuses(
        device,
        checked.q_offsets(of(&[0, 4, 3])),
        "q_offsets",
        "2 is 3, which falls from 4",
    );
    good.refuses(device, checked.k_offsets(of(&[0, 3, 8])), "k_offsets", "overruns the 7 rows");
    good.refuses(
        device,
        checked.k_offsets(of(&[-1, 3, 7])),
        "k_offsets",
        "0 is -1, which is negative",
    );
    good.refuses(device, checked.k_used(of(&[3, 5])), "k_used", "1 is 5, but that sequence has 4");
}

#[test]
fn plans() {
    let device = &Device::simulator(ARCH);
    let (good, queries, keys) = (Call::jagged(device), [0, 2, 5], [0, 3, 7]);
    let fit =
        good.attention().q_offsets(numbers(device, &queries)).k_offsets(numbers(device, &keys));
    assert_refused(fit.make_plan(device, None, Some(&keys)), "q_offsets", "expected 3 offsets");
    assert_refused(fit.make_plan(device, Some(&keys), Some(&keys)), "q_offsets", "overruns");
    let plan = fit.make_plan(device, Some(&[0, 1, 5]), Some(&keys)).unwrap();
    good.refuses(device, fit.plan(&plan).check_offsets(true), "plan", "other query offsets");
    good.refuses(device, fit.plan(&plan).scheduler(Scheduler::Counter), "scheduler", "zigzag");
    let dense = Call::good(device);
    dense.refuses(device, dense.attention().plan(&plan), "plan", "it was made for");
}

#[test]
fn gradients() {
    let device = &Device::simulator(ARCH);
    let (good, other) = (Call::good(device), Call::good(device));
    let backward = |gradients| good.attention().backward(device, good.out, good.lse, gradients);
    let into = |dq, dk, dv| Gradients::new(other.out, dq, dk, dv);
    assert_refused(backward(into(other.k, other.k, other.v)), "dq", "shape [2, 5, 4, 128]");
    assert_refused(backward(into(other.out, other.k, other.v)), "dq", "overlaps `dout`");
    assert_refused(backward(into(other.q, other.k, good.v)), "dv", "overlaps `v`");
    assert_refused(backward(into(other.q, other.k, other.v).dlse(other.q)), "dlse", "f32");

    let packed = zeros::<bf16>(device, &[2, 7, 8, 128]);
    let heads = |range| packed.slice(2, range).unwrap();
    let dq = heads(0..4).slice(1, 0..5).unwrap();
    backward(into(dq, heads(4..6), heads(6..8))).unwrap();
    assert_refused(backward(into(dq, heads(3..5), heads(6..8))), "dk", "overlaps `dq`");
    assert_refused(backward(into(dq, heads(4..6), heads(5..7))), "dv", "overlaps `dk`");
}

#[test]
fn kernels_that_were_built_for_other_problems() {
    let device = &Device::simulator(ARCH);
    let good = Call::good(device);
    for other in ["attention_forward_bf16_d64", "attention_forward_f16_d128"] {
        let (_, kernel) = KERNELS.iter().find(|(name, _)| *name == other).unwrap();
        // SAFETY: it is a shipped kernel.
        let attention = unsafe { good.attention().with_forward_kernel(kernel) };
        good.refuses(device, attention, "forward_kernel", "but `q` is bf16 with a head dim of 128");
    }
}

#[test]
fn a_kernel_that_would_ignore_an_option() {
    let device = &Device::simulator(ARCH);
    let good = Call::good(device);
    let plain = "attention_forward_bf16_d128";
    let (_, kernel) = KERNELS.iter().find(|(name, _)| *name == plain).unwrap();
    // SAFETY: it is a shipped kernel.
    let attention = unsafe { good.attention().with_forward_kernel(kernel) };
    good.refuses(device, attention.soft_cap(30.0), "soft_cap", "does not take it");
}
