//! A prepared call does on other tensors what the call itself would, and checks what it must anew.

use std::thread;

use tlx_kernels::runtime::{Arch, Buffer, Device, Error, Result, Tensor, bf16};
use tlx_kernels::{Attention, Gradients, Prepared};

const SHAPE: [usize; 3] = [40, 2, 64];
const ELEMENTS: usize = SHAPE[0] * SHAPE[1] * SHAPE[2];

struct Memory {
    /// `q`, `k`, `v` and `dout`; then `out`, `dq`, `dk` and `dv`, as NaN.
    rows: [Buffer<bf16>; 8],
    lse: Buffer<f32>,
    offsets: Buffer<i32>,
}

impl Memory {
    fn new(device: &Device, seed: usize, split: i32) -> Self {
        let noise = |at: usize| bf16::from_f32((((at + seed) * at % 1009) as f32).sin());
        let rows = std::array::from_fn(|tensor| {
            let element = |at| if tensor < 4 { noise(tensor * ELEMENTS + at) } else { bf16::NAN };
            Buffer::from_slice(device, &Vec::from_iter((0..ELEMENTS).map(element))).unwrap()
        });
        let lse = Buffer::unwritten(device, SHAPE[0] * SHAPE[1]).unwrap();
        Self { rows, lse, offsets: Buffer::from_slice(device, &[0, split, 40]).unwrap() }
    }

    fn tensors(&self) -> [Tensor<'_>; 10] {
        std::array::from_fn(|index| match index {
            8 => self.lse.view(&[SHAPE[1], SHAPE[0]]).unwrap().untyped(),
            9 => self.offsets.flat().untyped(),
            _ => self.rows[index].view(&SHAPE).unwrap().untyped(),
        })
    }

    fn results(&self) -> Vec<bf16> {
        self.rows[4..].iter().flat_map(|buffer| buffer.to_vec().unwrap()).collect()
    }
}

/// Both passes. They take scratch, a copy of `q` and the guard.
fn step(device: &Device, tensors: [Tensor; 10]) -> Result<()> {
    let [q, k, v, dout, out, dq, dk, dv, lse, offsets] = tensors;
    let attention = Attention::new(q, k, v).q_offsets(offsets).k_offsets(offsets);
    let attention = attention.scale(-0.1).deterministic(true);
    attention.forward(device, out, lse)?;
    attention.backward(device, out, lse, Gradients::new(dout, dq, dk, dv))
}

fn prepare(device: &Device, tensors: [Tensor; 10]) -> Prepared {
    Prepared::new(device, tensors, |tensors| step(device, tensors)).unwrap()
}

fn gives_the_bits_of_the_call_on_each_thread(device: &Device) {
    let first = Memory::new(device, 0, 20);
    let mut tensors = first.tensors();
    (tensors[1], tensors[2]) = (tensors[0], tensors[0]);
    let prepared = prepare(device, tensors);
    assert!(first.results().iter().all(|it| it.is_nan()), "preparing ran a kernel");
    drop(first);
    thread::scope(|scope| {
        for (seed, split) in [(1, 7), (2, 33)] {
            let prepared = &prepared;
            scope.spawn(move || {
                let [found, expected] = [(); 2].map(|()| Memory::new(device, seed, split));
                prepared.run(device, &found.tensors()).unwrap();
                step(device, expected.tensors()).unwrap();
                assert_eq!(found.results(), expected.results());
            });
        }
    });
}

#[test]
fn a_simulated_run_gives_the_bits_of_the_call() {
    for &arch in Arch::GENERATIONS {
        gives_the_bits_of_the_call_on_each_thread(&Device::simulator(arch));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_run_gives_the_bits_of_the_call() {
    gives_the_bits_of_the_call_on_each_thread(&Device::cuda(0).unwrap());
}

#[test]
fn each_run_has_its_offsets_checked() {
    let device = Device::simulator(Arch::Sm90a);
    let [good, bad] = [20, 41].map(|split| Memory::new(&device, 0, split));
    let forward = Prepared::new(&device, good.tensors(), |[q, k, v, _, out, .., lse, offsets]| {
        Attention::new(q, k, v).q_offsets(offsets).k_offsets(offsets).forward(&device, out, lse)
    });
    let forward = forward.unwrap();
    forward.run(&device, &bad.tensors()).unwrap();
    assert!(bad.results().iter().all(|it| it.is_nan()));
    let error = forward.run(&device, &good.tensors()).unwrap_err();
    assert!(matches!(error, Error::EarlierArgument { .. }), "{error}");
    forward.run(&device, &good.tensors()).unwrap();
    assert!(good.results()[..ELEMENTS].iter().all(|it| it.is_finite()));
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, why: &str) {
    let message = outcome.err().expect("it should be refused").to_string();
    assert!(message.contains(why), "{message}");
}

#[test]
fn a_run_refuses_other_layouts_places_and_overlaps() {
    let [device, other] = [(); 2].map(|()| Device::simulator(Arch::Sm90a));
    let [memory, elsewhere] = [&device, &other].map(|device| Memory::new(device, 0, 20));
    let (tensors, large) =
        (memory.tensors(), Buffer::<bf16>::zeros(&device, 2 * ELEMENTS).unwrap());
    let prepared = prepare(&device, tensors);
    let from =
        |start| large.flat().slice(0, start..start + ELEMENTS).unwrap().reshape(&SHAPE).unwrap();
    for (index, tensor, why) in [
        (1, tensors[1].slice(0, 0..39).unwrap(), "number 1 is bf16[39, 2, 64]"),
        (1, large.flat().strided(&SHAPE, &[256, 64, 1]).unwrap().untyped(), "strides [256, 64, 1]"),
        (1, from(1).untyped(), "an address of 2 modulo 16"),
        (1, elsewhere.tensors()[1], "number 1 is not on"),
        (4, tensors[0], "numbers 0 and 4 overlap"),
        (7, tensors[6], "numbers 6 and 7 overlap"),
    ] {
        let mut changed = tensors;
        changed[index] = tensor;
        assert_refused(prepared.run(&device, &changed), why);
    }
    assert_refused(prepared.run(&device, &tensors[1..]), "expected 10, found 9");
    assert_refused(prepared.run(&other, &elsewhere.tensors()), "was not prepared for");
    assert!(memory.results().iter().all(|it| it.is_nan()), "a refused run launched");
}

#[test]
fn a_call_that_cannot_be_repeated_is_refused() {
    let [device, other] = [(); 2].map(|()| Device::simulator(Arch::Sm90a));
    let memory = Memory::new(&device, 0, 20);
    let all @ [q, _, _, _, out, .., lse, offsets] = memory.tensors();
    let plan = Attention::new(q, q, q).q_offsets(offsets).k_offsets(offsets);
    let plan = plan.make_plan(&device, Some(&[0, 20, 40]), Some(&[0, 20, 40])).unwrap();
    type Call<'a> = &'a dyn Fn(Attention<'a>, Tensor, Tensor) -> Result<()>;
    let calls: [(Call, &str); 7] = [
        (&|it, out, lse| it.sm_margin(1000).forward(&device, out, lse), "`sm_margin`"),
        (&|it, _, lse| it.forward(&device, out, lse), "not listed"),
        (&|it, out, lse| it.plan(&plan).forward(&device, out, lse), "a plan"),
        (&|it, out, lse| it.check_offsets(true).forward(&device, out, lse), "`check_offsets`"),
        (&|it, out, lse| it.forward(&other, out, lse), "is not on"),
        (&|_, _, _| device.synchronize(), "cannot wait"),
        (&|_, _, _| Prepared::new(&device, all, |_| Ok(())).map(drop), "cannot prepare"),
    ];
    for (call, why) in calls {
        let outcome = Prepared::new(&device, [q, out, lse, offsets], |[q, out, lse, offsets]| {
            call(Attention::new(q, q, q).q_offsets(offsets).k_offsets(offsets), out, lse)
        });
        assert_refused(outcome, why);
    }

    let mut escaped = None;
    let keep = |tensors| Buffer::<u8>::zeros(&device, 1).map(|it| escaped = Some((tensors, it)));
    Prepared::new(&device, all, keep).unwrap();
    let (tensors, buffer) = escaped.unwrap();
    assert_refused(step(&device, tensors), "is not on");
    assert_refused(buffer.to_vec(), "has no memory");
}
