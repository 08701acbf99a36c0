//! The mutants of the FP8 and MXFP8 kernels. Each must give the sound kernel's bits, which the Python
//! tests compare with a reference.

use tlx_faults::HEAD_DIM;
use tlx_kernels::{Attention, Gradients, KERNELS, MxScales, Quantiser, Scheduler};
use tlx_reference::Attention as Problem;
use tlx_runtime::{Arch, Buffer, Device, Element, Kernel, Result, Tensor, bf16, e4m3, e8m0};

use super::{Harmless, RECIPES, Recipe, Trial, ZIGZAG, deleted, judge, with_stores};

/// Hopper sets the output aside twice, and a tile follows.
const LONG: Recipe = Recipe { lengths: &[(9, 2200), (9, 1100)], ..ZIGZAG };

/// Its keys and values have centres, which change within blocks.
static CENTRED: Recipe = Recipe { lengths: &[(140, 300), (70, 150)], ..ZIGZAG };

/// Some CTAs get no tile, and the others take turns.
const CROWDED: Recipe =
    Recipe { lengths: &[(9, 300)], scheduler: Scheduler::Counter, clusters: 4, ..ZIGZAG };

fn wide(device: &Device, numbers: &[f64]) -> Result<Buffer<bf16>> {
    Buffer::from_slice(device, &Vec::from_iter(numbers.iter().map(|&it| bf16::from_f64(it))))
}

/// Elements and their shape.
type Host<T> = (Vec<T>, Vec<usize>);

/// The same on a device.
struct Held<T: Element>(Buffer<T>, Vec<usize>);

impl<T: Element> Held<T> {
    fn new(device: &Device, (elements, shape): &Host<T>) -> Result<Self> {
        Ok(Self(Buffer::from_slice(device, elements)?, shape.clone()))
    }

    fn full(device: &Device, element: T, shape: &[usize]) -> Result<Self> {
        Self::new(device, &(vec![element; shape.iter().product()], shape.to_vec()))
    }

    fn view(&self) -> Tensor<'_, T> {
        self.0.view(&self.1).unwrap()
    }

    fn host(&self) -> Host<T> {
        (self.0.to_vec().unwrap(), self.1.clone())
    }
}

/// A tensor in MXFP8, with FP8 scales beside its own. Unless it has notes, those are arbitrary.
struct Input {
    data: Host<e4m3>,
    packed: [Host<e8m0>; 2],
    scales: Host<f32>,
}

type HeldInput = (Held<e4m3>, [Held<e8m0>; 2], Held<f32>);

impl Input {
    fn new(numbers: &[f64], shape: &[usize], offsets: &[i32]) -> Result<Self> {
        let device = Device::simulator(Arch::Sm100a);
        let (x, offsets) = (wide(&device, numbers)?, Buffer::from_slice(&device, offsets)?);
        let quantiser = Quantiser::new(x.view(shape)?).offsets(offsets.flat()).centre(false);
        let blocks = [1, shape[1], shape[0] / 128 + offsets.len() + 1];
        let data = Held::full(&device, e4m3(0), shape)?;
        let packed = || Held::full(&device, e8m0(0), &[&blocks[..], &[512]].concat());
        let packed = [packed()?, packed()?];
        quantiser.to_mxfp8(&device, data.view(), squares(&packed))?;
        let scales = (0..blocks.iter().product()).map(|at| (3 + at % 3) as f32 / 512.0);
        let scales = (scales.collect(), blocks.to_vec());
        Ok(Self { data: data.host(), packed: packed.each_ref().map(Held::host), scales })
    }

    /// With centres, or else for these `keys`.
    fn with_notes(
        numbers: &[f64],
        (shape, offsets): (&[usize], &[i32]),
        keys: Option<&Self>,
        is_mx: bool,
    ) -> Result<Self> {
        let device = Device::simulator(Arch::Sm100a);
        let shift = |at: usize| match (at / HEAD_DIM / shape[1] / 100 % 3, at % HEAD_DIM / 4) {
            (run, channels) if keys.is_none() && run == channels => 16.0,
            _ => 0.0,
        };
        let numbers = Vec::from_iter(numbers.iter().enumerate().map(|(at, it)| it + shift(at)));
        let (x, offsets) = (wide(&device, &numbers)?, Buffer::from_slice(&device, offsets)?);
        let keys = keys.map(|keys| keys.on(&device)).transpose()?;
        let own = Quantiser::new(x.view(shape)?).offsets(offsets.flat());
        let quantiser = match &keys {
            Some((data, packed, _)) if is_mx => own.for_keys(data.view(), packed[0].view()),
            Some((data, _, scales)) => own.for_keys(data.view(), scales.view()),
            None => own,
        };
        let (data, scales) = (
            Held::full(&device, e4m3(0), shape)?,
            Held::full(&device, 0.0, &quantiser.scales_shape()?)?,
        );
        let packed = quantiser
            .mxfp8_scales_shapes()?
            .map(|shape| Held::full(&device, e8m0(0), &shape).unwrap());
        match is_mx {
            true => quantiser.to_mxfp8(&device, data.view(), squares(&packed))?,
            false => quantiser.to_fp8(&device, data.view(), scales.view())?,
        }
        Ok(Self {
            data: data.host(),
            packed: packed.each_ref().map(Held::host),
            scales: scales.host(),
        })
    }

    fn on(&self, device: &Device) -> Result<HeldInput> {
        let packed = [Held::new(device, &self.packed[0])?, Held::new(device, &self.packed[1])?];
        Ok((Held::new(device, &self.data)?, packed, Held::new(device, &self.scales)?))
    }
}

fn squares(packed: &[Held<e8m0>; 2]) -> MxScales<'_> {
    MxScales::squares(packed[0].view(), packed[1].view())
}

/// Runs `kernel` as the pass that its name tells. The backward one gets made-up outputs.
fn attention_trial(
    name: &str,
    arch: Arch,
    recipe: &'static Recipe,
    seed: u64,
) -> impl Fn(&Kernel) -> Result<Vec<Vec<f32>>> + use<> {
    let (is_mx, is_forward) = (name.starts_with("mx"), name.contains("forward"));
    let problem: Problem = recipe.problem(super::HEAD_DIM);
    let offsets =
        [&problem.layout.q_offsets, &problem.layout.k_offsets].map(|it| it.clone().unwrap());
    let (queries, keys) = (problem.q_shape(), problem.k_shape());
    let dout = problem.dout.clone().unwrap();
    let mut inputs = [(&problem.q, 0), (&problem.k, 1), (&problem.v, 1), (&dout, 0)]
        .map(|(x, side)| Input::new(x, [&queries, &keys][side], &offsets[side]).unwrap());
    if std::ptr::eq(recipe, &CENTRED) {
        let [k, v] = [&problem.k, &problem.v]
            .map(|x| Input::with_notes(x, (&keys, &offsets[1]), None, is_mx).unwrap());
        // The forward pass rounds centred queries again.
        let of_keys = (!is_forward).then_some(&k);
        inputs[0] = Input::with_notes(&problem.q, (&queries, &offsets[0]), of_keys, is_mx).unwrap();
        (inputs[1], inputs[2]) = (k, v);
    }
    move |kernel| {
        let device = recipe.device(arch, 1, seed);
        let [q, k, v, narrow_dout] = inputs.each_ref().map(|input| input.on(&device).unwrap());
        let [q_offsets, k_offsets] =
            offsets.each_ref().map(|it| Buffer::from_slice(&device, it).unwrap());
        let attention = Attention::new(q.0.view(), k.0.view(), v.0.view())
            .q_offsets(q_offsets.flat())
            .k_offsets(k_offsets.flat())
            .scale(problem.scale as f32)
            .causal(problem.causal)
            .window(problem.window.0, problem.window.1)
            .scheduler(recipe.scheduler(arch, 1))
            .deterministic(recipe.clusters > 1);
        let attention = match is_mx {
            true => attention.mxfp8_scales(squares(&q.1), squares(&k.1), squares(&v.1)),
            false => attention.fp8_scales(q.2.view(), k.2.view(), v.2.view()),
        };
        let poisoned = |shape: &[usize]| Held::full(&device, bf16::NAN, shape);
        let numbers = |of: &Held<bf16>| Vec::from_iter(of.host().0.into_iter().map(f32::from));
        let lse = Held::full(&device, 16.0, &problem.lse_shape())?;
        if is_forward {
            let out = poisoned(&queries)?;
            // SAFETY: the simulator checks every access.
            unsafe { attention.with_forward_kernel(kernel) }.forward(
                &device,
                out.view(),
                lse.view(),
            )?;
            return Ok(vec![lse.host().0, numbers(&out)]);
        }
        let results @ [dq, dk, dv] = &[poisoned(&queries)?, poisoned(&keys)?, poisoned(&keys)?];
        let dout = Held(wide(&device, &dout)?, queries.to_vec());
        let gradients = Gradients::new(dout.view(), dq.view(), dk.view(), dv.view())
            .mxfp8_dout(narrow_dout.0.view(), squares(&narrow_dout.1));
        // SAFETY: as above.
        let attention = unsafe { attention.with_backward_kernel(kernel) };
        attention.backward(&device, dout.view(), lse.view(), gradients)?;
        Ok(results.iter().map(numbers).collect())
    }
}

/// The first result of a backward pass is `dq`, whose order of addition is free.
fn as_sound(run: impl Fn(&Kernel) -> Result<Vec<Vec<f32>>> + 'static, sound: &Kernel) -> Trial {
    let wanted = run(sound).unwrap_or_else(|error| panic!("{error}"));
    assert!(wanted.iter().flatten().all(|it| !it.is_nan()));
    let largest = wanted[0].iter().fold(0.0, |most, it| it.abs().max(most));
    let slack = if wanted.len() == 3 { largest / 128.0 } else { 0.0 };
    Box::new(move |kernel| {
        let found = run(kernel)?;
        let is_near = |(a, b): (&f32, &f32)| a == b || (a - b).abs() <= slack;
        Ok(found[1..] == wanted[1..] && found[0].iter().zip(&wanted[0]).all(is_near))
    })
}

const HARMLESS: &[Harmless<4>] = &[
    deleted("bar.warp", [6, 6, 5, 9], "no lane hands shared memory over by that signal alone"),
    deleted(
        "bar.sync",
        [6, 1, 1, 2],
        "it takes the last turn, or each thread keeps to its own bytes",
    ),
    Harmless {
        change: "on another barrier",
        ..deleted("bar.sync", [0, 0, 0, 2], "no other task uses that one meanwhile")
    },
    deleted("cp.async.bulk.wait_group", [0, 0, 0, 1], "passing the last turn has waited"),
    Harmless {
        change: "leaving one more pending",
        ..deleted("cp.async.bulk.wait_group", [0, 0, 0, 1], "passing the last turn has waited")
    },
    deleted(
        "fence.proxy.async.global",
        [0, 0, 0, 2],
        "the manual asks for it, but the sum before has landed",
    ),
    deleted(
        "fence.proxy.async.shared",
        [2, 1, 1, 1],
        "TMA reaches mbarriers by the generic proxy, or a later fence covers it",
    ),
    deleted("mbarrier.try_wait", [5, 2, 2, 2], "it is a first use, is implied, or only paces"),
    Harmless {
        change: "on the next barrier",
        ..deleted("mbarrier.try_wait", [0, 1, 1, 2], "that barrier's phase implies this one's")
    },
    deleted("wgmma.commit_group", [1, 0, 0, 0], "the next product's group is awaited with it"),
    deleted("tcgen05.fence", [0, 5, 5, 4], "no `tcgen05` access relies on that signal alone"),
    deleted("tcgen05.wait::ld", [0, 0, 0, 1], "the next load's wait comes before any release"),
    deleted("tcgen05.wait::st", [0, 1, 1, 0], "the wait for the weights covers it"),
];

fn mutate(name: &str, arch: Arch, column: usize, step: usize) {
    let name = format!("{name}_d{HEAD_DIM}");
    let (_, sound) = KERNELS.iter().find(|(its, _)| *its == name).expect("it is shipped");
    let recipes = RECIPES.iter().chain([&CENTRED]).chain((arch == Arch::Sm90a).then_some(&LONG));
    let trial = |(recipe, seed)| as_sound(attention_trial(&name, arch, recipe, seed), sound);
    let mut trials = Vec::from_iter(recipes.zip(0..).map(trial));
    let (run, has_turns) = (attention_trial(&name, arch, &CROWDED, 0), name.contains("backward"));
    let run = move |kernel: &Kernel| match has_turns {
        true => run(&with_stores(kernel, arch)?),
        false => run(kernel),
    };
    trials.insert(1, as_sound(run, sound));
    judge(&name, sound.bundle(arch).unwrap(), &trials, (HARMLESS, column), step);
}

subjects! {
    hopper_fp8: "fp8_forward_e4m3", Sm90a, 0;
    blackwell_fp8: "fp8_forward_e4m3", Sm100a, 1;
    mxfp8_forward: "mxfp8_forward_e4m3", Sm100a, 2;
    mxfp8_backward: "mxfp8_backward_e4m3", Sm100a, 3;
}
