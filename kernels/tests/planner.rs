//! What the planner chooses for a whole card.

use tlx_kernels::runtime::{Arch, Buffer, Device, Recording, SimulatorOptions, bf16};
use tlx_kernels::{Attention, Gradients};

/// The batch, the queries and keys, the heads of each, and the head dim.
type Shape = (usize, [usize; 2], [usize; 2], usize);

/// Causal problems that are small for a card, from prefill and from shards of training.
const SHAPES: [Shape; 12] = [
    (1, [300, 300], [32, 8], 128),
    (1, [500, 500], [32, 8], 128),
    (1, [540, 540], [28, 4], 128),
    (1, [1300, 1300], [8, 1], 128),
    (1, [2048, 2048], [4, 4], 128),
    (1, [4096, 4096], [4, 1], 128),
    (1, [1024, 1024], [12, 12], 64),
    (1, [800, 800], [8, 4], 256),
    (1, [64, 16_384], [32, 8], 128),
    (1, [128, 10_000], [32, 8], 64),
    (1, [512, 32_768], [8, 1], 128),
    (2, [2048, 2048], [16, 1], 128),
];

fn card(arch: Arch, sms: u32) -> Device {
    let mut options = SimulatorOptions::default();
    options.resident_ctas = sms;
    Device::simulator_with(arch, options)
}

/// The multiprocessors that get a CTA of the forward pass, and of the backward pass.
fn busy(arch: Arch, sms: u32, (batch, [queries, keys], [heads, kv_heads], dim): Shape) -> [u32; 2] {
    let device = card(arch, sms);
    let shapes = [[batch, queries, heads, dim], [batch, keys, kv_heads, dim]];
    let sides = [0, 0, 0, 1, 1, 1];
    let buffers =
        sides.map(|it| Buffer::<bf16>::zeros(&device, shapes[it].iter().product()).unwrap());
    let [q, out, dq, k, dk, dv] =
        std::array::from_fn(|at| buffers[at].view(&shapes[sides[at]]).unwrap());
    let lse = Buffer::<f32>::zeros(&device, batch * heads * queries).unwrap();
    let lse = lse.view(&[batch, heads, queries]).unwrap();
    let attention = Attention::new(q, k, k).causal(true);
    let recording = Recording::of(&device, || {
        attention.forward(&device, out, lse)?;
        attention.backward(&device, out, lse, Gradients::new(q, dq, dk, dv))
    });
    let recording = recording.unwrap();
    ["forward", "backward"].map(|pass| {
        let (_, [ctas, ..]) =
            recording.launches().into_iter().find(|(name, _)| name.contains(pass)).unwrap();
        ctas.min(sms)
    })
}

/// Both get as many as an H200 has, and as a B200.
#[test]
fn blackwell_leaves_no_more_multiprocessors_idle_than_hopper() {
    let mut worse = Vec::new();
    for (shape, sms) in SHAPES.into_iter().flat_map(|shape| [(shape, 132), (shape, 148)]) {
        let [hopper, blackwell] = [Arch::Sm90a, Arch::Sm100a].map(|arch| busy(arch, sms, shape));
        if blackwell[0] < hopper[0] || blackwell[1] < hopper[1] {
            worse.push(format!(
                "{shape:?} on {sms}: {blackwell:?} are busy, and on Hopper {hopper:?}"
            ));
        }
    }
    assert!(worse.is_empty(), "{}", worse.join("\n"));
}

/// The kernels of a forward pass over jagged sequences of up to 256 tokens, and this `mean` length.
fn kernels_at(mean: usize) -> Vec<String> {
    let (device, [batch, heads, dim]) = (card(Arch::Sm90a, 132), [768, 4, 128]);
    let rows = batch * mean;
    let [q, out] = [(); 2].map(|()| Buffer::<bf16>::zeros(&device, rows * heads * dim).unwrap());
    let [q, out] = [&q, &out].map(|it| it.view(&[rows, heads, dim]).unwrap());
    let lse = Buffer::<f32>::zeros(&device, heads * rows).unwrap();
    let offsets = Vec::from_iter((0..=batch).map(|sequence| (sequence * mean) as i32));
    let offsets = Buffer::from_slice(&device, &offsets).unwrap();
    let offsets = offsets.view(&[batch + 1]).unwrap();
    let attention = Attention::new(q, q, q).q_offsets(offsets).k_offsets(offsets).longest_keys(256);
    let recording =
        Recording::of(&device, || attention.forward(&device, out, lse.view(&[heads, rows])?));
    Vec::from_iter(recording.unwrap().launches().into_iter().map(|(name, _)| name.to_string()))
}

#[test]
fn a_mean_length_just_past_a_block_keeps_the_kernel() {
    assert_eq!(kernels_at(130), kernels_at(127));
}
