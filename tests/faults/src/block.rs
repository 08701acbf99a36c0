//! The block attention kernels, as subjects.

use tlx_kernels::{BlockAttention, Gradients, Rotary};
use tlx_reference::Precision;
use tlx_runtime::{Arch, Buffer, Device, Kernel, Result, SimulatorOptions, bf16};

use crate::HEAD_DIM;

/// One CTA meets full tiles, short ones and an empty sequence, and goes thrice round its rings.
const OFFSETS: [i32; 6] = [0, 130, 130, 139, 300, 560];

/// Runs `kernel` on the simulator, and gives the output or, if it takes `dout`, the gradients. The
/// seeds 1 to 4 give the four ways to rotate.
pub fn run_block(arch: Arch, kernel: &Kernel, rotates: bool, seed: u64) -> Result<Vec<Vec<bf16>>> {
    let mut options = SimulatorOptions::default();
    (options.seed, options.resident_ctas) = (seed, 1);
    let device = Device::simulator_with(arch, options);
    let shape @ [tokens, ..] = [OFFSETS[5] as usize, 1, HEAD_DIM];
    let random = |seed| {
        let numbers = Precision::Bf16.random(seed, tokens * HEAD_DIM);
        Buffer::from_slice(&device, &Vec::from_iter(numbers.into_iter().map(bf16::from_f64)))
    };
    let poisoned = || Buffer::from_slice(&device, &vec![bf16::NAN; tokens * HEAD_DIM]);
    let (q, k, v, dout, table) = (random(0)?, random(1)?, random(2)?, random(3)?, random(4)?);
    let offsets = Buffer::from_slice(&device, &OFFSETS)?;

    let attention =
        BlockAttention::new(q.view(&shape)?, k.view(&shape)?, v.view(&shape)?, offsets.flat());
    // SAFETY: the simulator checks every access.
    let mut attention = unsafe { attention.with_kernel(kernel) };
    if rotates {
        let rotary = Rotary::new(table.view(&[tokens, HEAD_DIM])?);
        attention = attention.rotary(rotary.interleaved(seed.is_multiple_of(2)).rotate_v(seed < 3));
    }
    if kernel.bundle(arch)?.params.iter().all(|param| param.name != "dout") {
        let out = poisoned()?;
        attention.forward(&device, out.view(&shape)?)?;
        return Ok(vec![out.to_vec()?]);
    }
    let results @ [dq, dk, dv] = &[poisoned()?, poisoned()?, poisoned()?];
    let gradients =
        Gradients::new(dout.view(&shape)?, dq.view(&shape)?, dk.view(&shape)?, dv.view(&shape)?);
    attention.backward(&device, gradients)?;
    results.iter().map(Buffer::to_vec).collect()
}
