//! The mutants of the kernels that read a cache. Each must give the sound kernel's bits, which the Python
//! tests compare with a reference.

use tlx_faults::{HEAD_DIM, named, shipped};
use tlx_kernels::{Attention, Cache};
use tlx_runtime::{Arch, Buffer, Kernel, Result, bf16};

use super::{Harmless, Recipe, Trial, ZIGZAG, deleted, judge};

/// With these lengths, only the last sequence's pages are in the pool.
const LOST: &[(i32, i32)] = &[(70, 420), (70, 420), (70, 300)];

const DENSE_LOST: &[(i32, i32)] = &[(1, 420), (1, 300)];

/// A CTA meets tiles without keys, of one warp's rows and of all four's, and goes round each ring. A long
/// tile is cut, and joined again.
const DECODE: [Recipe; 5] = [
    Recipe { lengths: &[(1, 9), (1, 0), (9, 70), (0, 5), (2, 40), (1, 3)], heads: 4, ..ZIGZAG },
    Recipe { lengths: &[(1, 1300), (1, 9)], heads: 4, clusters: 2, ..ZIGZAG },
    Recipe { lengths: &[(16, 420), (1, 900), (9, 420)], heads: 4, causal: true, ..ZIGZAG },
    Recipe { lengths: &[(1, 3); 19], heads: 4, ..ZIGZAG },
    Recipe { lengths: LOST, ..ZIGZAG },
];

/// The same for tiles of 64 rows. Every other one has pages for TMA.
const WIDE: [Recipe; 4] = [
    Recipe { lengths: &[(1, 9), (1, 0), (2, 200), (1, 70)], heads: 24, causal: true, ..ZIGZAG },
    Recipe { lengths: &[(1, 640)], heads: 24, clusters: 2, ..ZIGZAG },
    Recipe { lengths: &[(1, 1); 19], heads: 17, ..ZIGZAG },
    Recipe { lengths: &[(1, 9), (1, 0), (2, 200), (1, 70)], heads: 24, ..ZIGZAG },
];

/// The same for dense queries, with a CTA for each tile or more. Some CTAs and some workers get no block.
const DIRECT: [Recipe; 3] = [
    Recipe { lengths: &[(2, 70), (2, 0)], heads: 7, clusters: 4, causal: true, ..ZIGZAG },
    Recipe { lengths: &[(1, 1100)], heads: 4, clusters: 2, ..ZIGZAG },
    Recipe { lengths: DENSE_LOST, clusters: 2, ..ZIGZAG },
];

/// Each page size has copies of its own. The last two go round the ring of tiles.
const PREFILL: [Recipe; 6] = [
    Recipe { lengths: &[(70, 9), (1, 5), (140, 140), (70, 0), (66, 9)], ..ZIGZAG },
    Recipe { lengths: &[(200, 520), (70, 70)], causal: true, ..ZIGZAG },
    Recipe { lengths: LOST, ..ZIGZAG },
    Recipe { lengths: LOST, ..ZIGZAG },
    Recipe { lengths: &[(66, 9); 11], ..ZIGZAG },
    Recipe { lengths: &[(66, 920); 4], ..ZIGZAG },
];

#[rustfmt::skip]
const HARMLESS: &[Harmless<6>] = &[
    deleted("bar.warp", [16, 16, 16, 10, 11, 8],
        "no lane hands shared memory over by that signal alone"),
    deleted("bar.sync", [0, 0, 3, 1, 0, 0],
        "it takes the last turn, or the next barrier orders as much"),
    Harmless { change: "on another barrier", ..deleted("bar.sync", [0, 0, 6, 0, 0, 0],
        "the whole task moves to an unused barrier") },
    deleted("cp.async.bulk.commit_group", [0, 0, 0, 2, 1, 0],
        "the next copy's commit covers it"),
    deleted("fence.proxy.async.shared", [1, 1, 12, 1, 1, 1],
        "it covers only mbarriers, or another fence covers the same"),
    deleted("mbarrier.arrive", [0, 0, 0, 0, 0, 2],
        "it frees a slot that is filled only once"),
    Harmless { change: "doubled", ..deleted("mbarrier.arrive", [0, 0, 0, 0, 0, 1],
        "it frees a slot that is filled only once") },
    Harmless { change: "counting one more", ..deleted("mbarrier.init", [0, 0, 0, 0, 0, 1],
        "it frees a slot that is filled only once") },
    deleted("mbarrier.try_wait", [2, 2, 8, 5, 4, 2],
        "it is a first use, is implied, or only paces"),
    Harmless { change: "on the next barrier", ..deleted("mbarrier.try_wait", [2, 2, 8, 5, 8, 0],
        "that barrier's phase implies this one's") },
    deleted("tcgen05.fence", [0, 0, 0, 0, 4, 0],
        "no `tcgen05` access relies on that signal alone"),
    deleted("tcgen05.wait::ld", [0, 0, 0, 0, 2, 0],
        "the next load's wait comes before any release"),
    deleted("tcgen05.wait::st", [0, 0, 0, 0, 2, 0],
        "it ends a branch, and the next store's wait comes before any signal"),
    deleted("wgmma.commit_group", [0, 0, 1, 0, 0, 0],
        "the next product's commit covers it"),
    deleted("wgmma.fence", [0, 0, 2, 2, 0, 0],
        "none of its registers was used since the last fence"),
];

/// The pages lie in the pool in falling order.
fn run(
    (recipe, is_capped): (&Recipe, bool),
    (arch, seed): (Arch, u64),
    kernel: &Kernel,
) -> Result<Vec<u16>> {
    let (device, problem) = (recipe.device(arch, 1, seed), recipe.problem(super::HEAD_DIM));
    let (page, keys) = ([16, 64][seed as usize % 2], recipe.lengths.iter().map(|it| it.1));
    let width = (keys.clone().max().unwrap() as usize).div_ceil(page);
    let is_latent = kernel.bundle(arch)?.name.starts_with("latent");
    let is_direct = kernel.bundle(arch)?.name.contains("direct");
    let dims = if is_latent { [64, 512] } else { [if is_direct { 128 } else { HEAD_DIM }; 2] };
    let (batch, tokens) = (recipe.lengths.len(), problem.q_shape()[0]);
    let (pages, has_lost) = (batch * width, [LOST, DENSE_LOST].contains(&recipe.lengths));
    let outer: &[usize] = if is_direct { &[batch, tokens / batch] } else { &[tokens] };
    let [k_shape, v_shape] = dims.map(|dim| [pages, page, 1, dim]);
    let [q_shape, out_shape] = dims.map(|dim| [outer, &[recipe.heads, dim]].concat());
    let upload = |numbers: &[f64], shape: &[usize]| {
        let count = shape.iter().product();
        let numbers = numbers.iter().cycle().take(count).map(|&it| bf16::from_f64(it));
        Buffer::from_slice(&device, &Vec::from_iter(numbers))
    };
    let (k, v) = (upload(&problem.k, &k_shape)?, upload(&problem.v, &v_shape)?);
    let (q, value_queries) = (upload(&problem.q, &q_shape)?, upload(&problem.q, &out_shape)?);
    let mut table = Vec::from_iter((0..pages as i32).rev());
    if has_lost {
        table[..pages - width].fill(pages as i32);
    }
    let table = Buffer::from_slice(&device, &table)?;
    let used = Buffer::from_slice(&device, &Vec::from_iter(keys))?;
    let offsets = Buffer::from_slice(&device, problem.layout.q_offsets.as_ref().unwrap())?;
    let (out, mut lse_shape) = (upload(&[f64::NAN], &out_shape)?, outer.to_vec());
    lse_shape.insert(outer.len() - 1, recipe.heads);
    let lse = Buffer::<f32>::zeros(&device, lse_shape.iter().product())?;

    let cache = Cache::paged(table.view(&[batch, width])?);
    let cache =
        if is_latent { cache.value_queries(value_queries.view(&out_shape)?) } else { cache };
    let attention = Attention::new(q.view(&q_shape)?, k.view(&k_shape)?, v.view(&v_shape)?)
        .cache(&cache)
        .k_used(used.flat())
        .scale(problem.scale as f32)
        .causal(recipe.causal);
    let attention = if is_direct { attention } else { attention.q_offsets(offsets.flat()) };
    let attention = if is_capped { attention.soft_cap(30.0) } else { attention };
    // SAFETY: the simulator checks every access.
    let attention = unsafe { attention.with_forward_kernel(kernel) };
    attention.forward(&device, out.view(&out_shape)?, lse.view(&lse_shape)?)?;
    let alarm = device.check_alarms();
    if !has_lost {
        alarm?;
    }
    Ok(out.to_vec()?.into_iter().map(bf16::to_bits).collect())
}

fn mutate(kind: &str, arch: Arch, column: usize, step: usize) {
    let sound = match kind {
        "cache_decode_direct" => named("cache_decode_direct_bf16_d128", arch),
        _ => shipped(kind, arch),
    };
    let recipes: &'static [Recipe] = match kind {
        "cache_decode" => &DECODE,
        "cache_decode_direct" => &DIRECT,
        "latent_decode_wide" => &WIDE,
        _ => &PREFILL,
    };
    // This kernel has one loop for plain attention, and one for the options.
    let caps: &[bool] = if kind == "cache_decode" { &[false, true] } else { &[false] };
    let cases = recipes.iter().zip(0..).flat_map(|it| caps.iter().map(move |&cap| (it, cap)));
    let trials = Vec::from_iter(cases.map(|((recipe, seed), is_capped)| -> Trial {
        let out = run((recipe, is_capped), (arch, seed), &sound.clone().into()).unwrap();
        Box::new(move |kernel| Ok(run((recipe, is_capped), (arch, seed), kernel)? == out))
    }));
    judge(kind, &sound, &trials, (HARMLESS, column), step);
}

subjects! {
    hopper_decode: "cache_decode", Sm90a, 0;
    blackwell_decode: "cache_decode", Sm100a, 1;
    hopper_direct: "cache_decode_direct", Sm90a, 5;
    blackwell_direct: "cache_decode_direct", Sm100a, 5;
    hopper_wide: "latent_decode_wide", Sm90a, 2;
    hopper_prefill: "attention_prefill", Sm90a, 3;
    blackwell_prefill: "attention_prefill", Sm100a, 4;
}
