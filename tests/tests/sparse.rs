//! Block-sparse attention, and the selection of blocks.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tlx_check::Run;
use tlx_kernels::{Attention, Blocks, Scheduler, Selection};
use tlx_reference::Precision::{Bf16, F16};
use tlx_reference::{Attention as Problem, Layout, Model, Precision, Sizes};
use tlx_runtime::{Arch, Buffer, Device, Error, Result, Rule, bf16};
use tlx_tests::{Fenced, Target, on_each_target};

on_each_target!(
    masks,
    lists,
    nan_in_a_block_that_is_not_chosen,
    meaningless_input,
    selections,
    ties_and_the_diagonal
);

/// From the heads, key heads and head dim, and the batch and both lengths.
fn problem(layout: Layout, precision: Precision, heads: [usize; 3], rows: [usize; 3]) -> Problem {
    let ([heads, kv_heads, head_dim], [batch, q_len, k_len]) = (heads, rows);
    Problem::random_in(layout, Sizes { batch, heads, kv_heads, q_len, k_len, head_dim }, precision)
}

fn jagged(queries: &[i32], keys: &[i32]) -> Layout {
    Layout { q_offsets: Some(queries.into()), k_offsets: Some(keys.into()), ..Layout::default() }
}

/// A GPU gets more tiles than multiprocessors.
fn key_heads(target: Target) -> usize {
    if target == Target::Gpu { 24 } else { 1 }
}

/// A random half of the blocks.
struct Mask {
    shape: [usize; 4],
    size: [usize; 2],
    bytes: Vec<u8>,
}

impl Mask {
    fn random(shape: [usize; 4], size: [usize; 2]) -> Self {
        let mut rng = SmallRng::seed_from_u64(1);
        let bytes = (0..shape.iter().product()).map(|_| 200 * u8::from(rng.random_bool(0.5)));
        Self { shape, size, bytes: bytes.collect() }
    }

    /// `problem` under this mask, with a backward pass.
    fn apply(&self, problem: Problem) -> Problem {
        let [queries, keys] = self.size.map(|rows| rows as i32);
        let model = Model::mask(move |at| {
            at.get("mask", [at.batch, at.head, at.query / queries, at.key / keys]) != 0.0
        });
        let model = Some(model.table("mask", &self.shape, self.bytes.iter().copied()));
        Problem { model, ..problem.with_dout().with_dlse() }
    }
}

fn masks(target: Target) {
    let (device, kv) = (target.device(), key_heads(target));
    let (dense, uneven) = (Layout::default, jagged(&[3, 3, 403, 540], &[1, 40, 430, 690]));
    let shared = Layout { shared_q: true, k_used: Some(vec![300, 100]), ..dense() };
    let cases = [
        (
            problem(dense(), Bf16, [2 * kv, kv, 128], [1, 300, 390]),
            Mask::random([1, 2 * kv, 3, 4], [128, 128]),
            Run::deterministic(),
        ),
        (
            Problem { causal: true, ..problem(uneven, F16, [2 * kv, kv, 128], [3, 545, 700]) },
            Mask::random([3, 2 * kv, 4, 4], [128, 128]),
            Run { strided: true, ..Run::confined(&device, 1) },
        ),
        (
            Problem {
                window: (Some(300), Some(90)),
                ..problem(dense(), F16, [kv, kv, 40], [1, 520, 600])
            },
            Mask::random([1, 1, 3, 3], [256, 256]),
            Run { scheduler: Some(Scheduler::Zigzag), allocates: true, ..Run::default() },
        ),
        (
            problem(shared, Bf16, [kv, kv, 64], [2, 260, 300]),
            Mask::random([2, 1, 3, 3], [128, 128]),
            Run::deterministic(),
        ),
    ];
    for (problem, mask, run) in cases {
        let bytes = Buffer::from_slice(&device, &mask.bytes).unwrap();
        let blocks =
            Blocks::mask(bytes.view(&mask.shape).unwrap()).size(mask.size[0], mask.size[1]);
        Run { blocks: Some(blocks), ..run }.check(&device, &mask.apply(problem));
    }
}

/// Two lists share the blocks, in falling order, with repeats, strays and entries past the count. They
/// and the tiles' own lists are longer than a warp.
fn lists(target: Target) {
    const LENGTH: usize = 40;
    let (device, mask) = (target.device(), Mask::random([1, 1, 2, 36], [128, 128]));
    let buffers = [0, 1].map(|half| {
        let (mut counts, mut indices) = (Vec::new(), Vec::new());
        for row in mask.bytes.chunks(36) {
            let own = (0..36).rev().filter(|&block| row[block as usize] != 0 && block % 2 == half);
            let mut list = [[-1, 36, i32::MAX].repeat(6), own.collect()].concat();
            list.push(list[18]);
            counts.push(list.len() as i32);
            list.resize(LENGTH, row.iter().position(|&byte| byte == 0).unwrap() as i32);
            indices.extend(list);
        }
        [counts, indices].map(|numbers| Buffer::from_slice(&device, &numbers).unwrap())
    });
    let lists = buffers.each_ref().map(|[counts, indices]| {
        [counts.view(&[1, 1, 2]), indices.view(&[1, 1, 2, LENGTH])].map(|it| it.unwrap().untyped())
    });
    let problem = mask.apply(problem(Layout::default(), Bf16, [1, 1, 16], [1, 140, 4500]));
    Run { blocks: Some(Blocks::lists(&lists, 36)), ..Run::default() }.check(&device, &problem);
}

/// Blackwell's tile spans both blocks of queries. In the second mask, one of them chooses nothing.
fn nan_in_a_block_that_is_not_chosen(target: Target) {
    let device = target.device();
    for (bytes, clean_rows) in [([1, 0, 1, 1], 0..128), ([0, 1, 0, 0], 128..256)] {
        let mask = Mask { shape: [1, 1, 2, 2], size: [128, 128], bytes: bytes.into() };
        let problem = problem(Layout::default(), Bf16, [1, 1, 64], [1, 256, 256]);
        let mut problem = Problem { dout: None, dlse: None, ..mask.apply(problem) };
        let bytes = Buffer::from_slice(&device, &mask.bytes).unwrap();
        let run =
            Run { blocks: Some(Blocks::mask(bytes.view(&mask.shape).unwrap())), ..Run::default() };
        let clean = run.check(&device, &problem).out;
        problem.v[200 * 64] = f64::NAN;
        let elements = clean_rows.start * 64..clean_rows.end * 64;
        assert!(run.results(&device, &problem).out[elements.clone()] == clean[elements]);
    }
}

/// Offsets that fall or overrun, and a mask that is too small, are reported, with no stray access or hang.
fn meaningless_input(target: Target) {
    // Sequences that overlap race for their rows.
    let device = target.device_allowing(&[Rule::Race, Rule::RedundantStore]);
    for layout in
        [jagged(&[300, 0, 900, -5], &[0, 280, 10, 900]), jagged(&[0, 0, 0, 300], &[0, 0, 0, 300])]
    {
        let problem = problem(layout, Bf16, [2, 1, 64], [3, 300, 300]).with_dout();
        let shape = [3, 2, 2, 2];
        let mask = select(&device, &problem, Selection::new(1.0), shape).unwrap();
        assert!(mask.iter().all(|&byte| byte <= 1), "{mask:?}");
        assert!(matches!(device.synchronize(), Err(Error::EarlierArgument { .. })));
        let bytes = Buffer::from_slice(&device, &mask).unwrap();
        let blocks = Some(Blocks::mask(bytes.view(&shape).unwrap()));
        assert_eq!(
            Run { blocks, ..Run::deterministic() }.results(&device, &problem).faults.len(),
            2
        );
    }
}

fn select(
    device: &Device,
    problem: &Problem,
    selection: Selection,
    shape: [usize; 4],
) -> Result<Vec<u8>> {
    let q = Fenced::<bf16>::packed(device, &problem.q_shape(), &problem.q);
    let k = Fenced::<bf16>::packed(device, &problem.k_shape(), &problem.k);
    let [queries, keys] = [&problem.layout.q_offsets, &problem.layout.k_offsets]
        .map(|offsets| offsets.as_ref().map(|it| Buffer::from_slice(device, it).unwrap()));
    let mut attention = Attention::new(q.view(), k.view(), k.view())
        .causal(problem.causal)
        .window(problem.window.0, problem.window.1);
    attention = queries.iter().fold(attention, |it, at| it.q_offsets(at.flat()));
    attention = keys.iter().fold(attention, |it, at| it.k_offsets(at.flat()));
    let words = attention.select_scratch_bytes(selection, &shape)? / 4;
    let scratch = Fenced::<f32>::packed(device, &[words], &[]);
    let mask = Buffer::from_slice(device, &vec![7u8; shape.iter().product()])?;
    attention.scratch(scratch.view()).select(device, selection, mask.view(&shape)?)?;
    scratch.read();
    mask.to_vec()
}

/// The definition, in float64, for a ratio of so many `tenths`.
fn defined(
    problem: &Problem,
    tenths: usize,
    rows: usize,
    diagonal: bool,
    shape: [usize; 4],
) -> Vec<u8> {
    let Sizes { heads, kv_heads, head_dim, q_len, k_len, .. } = problem.sizes;
    let tokens = |offsets: &Option<Vec<i32>>, len: usize, sequence: usize| match offsets {
        Some(at) => Vec::from_iter(at[sequence] as usize..at[sequence + 1] as usize),
        None => Vec::from_iter(sequence * len..(sequence + 1) * len),
    };
    let mean = |tensor: &[f64], heads: usize, head: usize, block: &[usize]| {
        let element = |token: &usize, dim| tensor[(token * heads + head) * head_dim + dim];
        let sums = (0..head_dim).map(|dim| block.iter().map(|it| element(it, dim)).sum::<f64>());
        Vec::from_iter(sums.map(|sum| sum / block.len() as f64))
    };
    let left = problem.window.0.map_or(i64::MAX, i64::from);
    let right = if problem.causal { 0 } else { problem.window.1.map_or(i64::MAX, i64::from) };
    let is_empty = right < -left;
    let mut mask = vec![0; shape.iter().product()];
    for (index, row) in mask.chunks_mut(shape[3]).enumerate() {
        let (sequence, head) = (index / shape[2] / heads, index / shape[2] % heads);
        let queries = tokens(&problem.layout.q_offsets, q_len, sequence);
        let keys = tokens(&problem.layout.k_offsets, k_len, sequence);
        let Some(own) = queries.chunks(rows).nth(index % shape[2]) else { continue };
        let until_first = &queries[..=own[0] - queries[0]];
        let pooled = if right == i64::MAX { own } else { until_first.rchunks(128).next().unwrap() };
        let query = mean(&problem.q, heads, head, pooled);
        let mut candidates = Vec::new();
        for (block, theirs) in keys.chunks(128).enumerate() {
            // How far a key lies after the one that a query stands at. The last two stand together.
            let ahead = |query: usize, key: usize| {
                (queries[queries.len() - 1] - query) as i64 - (keys[keys.len() - 1] - key) as i64
            };
            let least = ahead(own[own.len() - 1], theirs[0]);
            let most = ahead(own[0], theirs[theirs.len() - 1]);
            if least <= right && most >= -left && !is_empty {
                let key = mean(&problem.k, kv_heads, head / (heads / kv_heads), theirs);
                let score = query.iter().zip(key).map(|(a, b)| a * b).sum::<f64>();
                let from_first = ahead(own[0], theirs[0]);
                let is_forced = (diagonal && least <= 0 && most >= 0) || from_first + 127 > right;
                match from_first <= right {
                    true => candidates.push((block, if is_forced { f64::INFINITY } else { score })),
                    false => row[block] = 1,
                }
            }
        }
        candidates.sort_by(|a, b| b.1.partial_cmp(&a.1).unwrap());
        let quota = (candidates.len() * tenths).div_ceil(10);
        for (place, &(block, score)) in candidates.iter().enumerate() {
            row[block] = u8::from(place < quota || score.is_infinite());
        }
    }
    mask
}

fn selections(target: Target) {
    let (device, kv) = (target.device(), key_heads(target));
    let dense = |heads, rows| problem(Layout::default(), Bf16, heads, rows);
    let uneven = jagged(&[5, 705, 705, 1000, 1010], &[0, 700, 800, 1999, 1999]);
    let uneven =
        Problem { causal: true, ..problem(uneven, Bf16, [2 * kv, kv, 72], [4, 1020, 2000]) };
    let windowed = Problem { window: (Some(700), Some(1)), ..dense([kv, kv, 8], [1, 1300, 1300]) };
    for (problem, tenths, rows, diagonal, blocks) in [
        (dense([2 * kv, 2 * kv, 128], [2, 600, 600]), 5, 128, true, [5, 5]),
        (dense([2, 1, 16], [1, 200, 8900]), 3, 128, false, [2, 70]),
        (uneven.clone(), 6, 128, true, [7, 10]),
        (uneven.clone(), 5, 256, false, [3, 10]),
        (uneven, 1, 256, true, [3, 11]),
        (Problem { window: (Some(-2), Some(0)), ..windowed.clone() }, 10, 128, true, [11, 11]),
        (Problem { window: (None, Some(-200)), ..windowed.clone() }, 5, 128, true, [11, 11]),
        (Problem { window: (None, Some(300)), ..windowed.clone() }, 5, 128, false, [11, 11]),
        (windowed.clone(), 6, 256, true, [6, 11]),
        (windowed, 10, 128, false, [11, 11]),
    ] {
        let shape = [problem.sizes.batch, problem.sizes.heads, blocks[0], blocks[1]];
        let selection =
            Selection::new(tenths as f32 / 10.0).query_block(rows).keep_diagonal(diagonal);
        let found = select(&device, &problem, selection, shape).unwrap();
        assert_eq!(found, defined(&problem, tenths, rows, diagonal, shape), "{selection:?}");
    }
}

fn ties_and_the_diagonal(target: Target) {
    let mut problem = problem(Layout::default(), Bf16, [1, 1, 8], [1, 128, 50 * 128]);
    problem.q.fill(1.0);
    problem.k.fill(-1.0);
    problem.k[45 * 128 * 8] = 0.0;
    let mask = select(&target.device(), &problem, Selection::new(0.72), [1, 1, 1, 50]).unwrap();
    let kept = Vec::from_iter((0..50).filter(|&block| mask[block] == 1));
    assert_eq!(kept, Vec::from_iter((0..34).chain([45, 49])));
}

#[test]
fn refusals() -> Result<()> {
    let device = Device::simulator(Arch::Sm90a);
    let (data, bytes) =
        (Buffer::<bf16>::zeros(&device, 1 << 17)?, Buffer::<u8>::zeros(&device, 8)?);
    let attention = |head_dim| {
        let q = data.flat().strided(&[1, 200, 2, head_dim], &[0, 512, 256, 1]).unwrap();
        Attention::new(q, q, q)
    };
    let refused = |result: Result<()>| match result {
        Err(Error::Argument { name, .. }) => name,
        other => panic!("{other:?}"),
    };
    let attend =
        |it: Attention, blocks| refused(it.blocks(blocks).forward_scratch_bytes(&device).map(drop));
    let (plain, mask) = (attention(64), bytes.view(&[1, 2, 2, 2])?);
    assert_eq!(attend(attention(256), Blocks::mask(mask)), "q");
    plain.soft_cap(1.0).blocks(Blocks::mask(mask)).forward_scratch_bytes(&device)?;
    let slopes = Buffer::<f32>::zeros(&device, 2)?;
    assert_eq!(attend(plain.soft_cap(1.0).alibi(slopes.flat()), Blocks::mask(mask)), "slopes");
    assert_eq!(attend(plain, Blocks::mask(mask).size(64, 128)), "block_size");
    for blocks in [
        Blocks::mask(mask).size(256, 128),
        Blocks::mask(bytes.view(&[2, 1, 2, 2])?),
        Blocks::mask(bytes.view(&[2, 2, 2])?),
        Blocks::mask(mask.permute(&[0, 1, 3, 2])?),
        Blocks::lists(&[], 2),
        Blocks::lists(
            &[[bytes.flat().strided(&[1, 2, 2], &[4, 2, 1])?.untyped(), mask.untyped()]],
            2,
        ),
    ] {
        assert_eq!(
            refused(plain.blocks(blocks).forward_scratch_bytes(&device).map(drop)),
            "blocks"
        );
    }
    for ratio in [0.0, 1.5, f32::NAN] {
        assert_eq!(refused(plain.select(&device, Selection::new(ratio), mask)), "ratio");
    }
    let half = Selection::new(0.5);
    assert_eq!(refused(plain.select(&device, half, mask.slice(1, 0..1)?)), "mask");
    assert_eq!(refused(attention(256).select(&device, half, mask)), "q");
    Ok(())
}
