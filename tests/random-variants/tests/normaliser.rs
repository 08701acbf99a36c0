//! A row with one key and a tiny divisor, whose gradient the output's rounding would swamp.

use tlx::*;
use tlx_attention::{At, Sequence, Variant, kernels, sparse_kernels};
use tlx_check::{Model, Run};
use tlx_codegen::{Arch, Compiler};
use tlx_kernels::Blocks;
use tlx_kernels::runtime::{Buffer, Device};
use tlx_random_variants::{Result, export};
use tlx_reference::{Attention as Problem, Precision, Sizes};

const DIM: usize = 128;
const DOCUMENT: usize = 25;
const EPSILON: f64 = 1e-6;
const SIZES: Sizes =
    Sizes { batch: 1, heads: 2, kv_heads: 1, q_len: 160, k_len: 160, head_dim: DIM };

/// Softpick within documents.
#[derive(Clone, Copy, Parameter, State)]
struct Picky;

impl Variant for Picky {
    fn visible(self, at: At) -> Option<Tile<bool>> {
        Some((at.query / DOCUMENT).eq(at.key / DOCUMENT))
    }

    fn normalise(self, power: Tile<f32>, one: Tile<f32>) -> Option<(Tile<f32>, Tile<f32>)> {
        Some(((power - one).max(0.0), (power - one).abs()))
    }

    fn sink(self, _: Sequence) -> Option<F32> {
        Some(val(EPSILON.ln() as f32))
    }
}

/// The gradient of a query that sees only its own token's key, and what it would be for a slope of 1.
fn lone_gradient(problem: &Problem, token: usize, head: usize) -> [Vec<f64>; 2] {
    let row = |all: &[f64], index: usize| all[index * DIM..][..DIM].to_vec();
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let [q, dout] = [&problem.q, problem.dout.as_ref().unwrap()]
        .map(|all| row(all, token * SIZES.heads + head));
    let [k, v] = [&problem.k, &problem.v].map(|all| row(all, token));
    let score = problem.scale * dot(&q, &k);
    let slope = score.exp() * EPSILON / (score.exp_m1() + EPSILON).powi(2);
    [if score > 0.0 { slope } else { 0.0 }, 1.0]
        .map(|slope| k.iter().map(|k| k * problem.scale * slope * dot(&dout, &v)).collect())
}

#[test]
fn a_lone_key_with_a_score_near_zero_gives_its_query_the_right_gradient() -> Result<()> {
    let (compiler, folder) = (Compiler::new()?.ptx_only(), tempfile::tempdir()?);
    let both = [kernels::<bf16, Picky>("own", DIM), sparse_kernels::<bf16, Picky>("own", DIM)];
    export(&compiler, both.concat(), Some("usual"), folder.path())?;
    // SAFETY: it reaches no memory.
    let variant = unsafe { tlx_kernels::Variant::load(folder.path(), "own") }?;
    let random = Problem::random(SIZES, Precision::Bf16).with_dout();
    let model = Some(Model::softmax(|score, _| score));
    let problem = Problem { causal: true, scale: random.scale / 256.0, model, ..random };
    let length = |vector: Vec<f64>| vector.iter().map(|it| it * it).sum::<f64>().sqrt();
    for (&arch, has_blocks) in Arch::GENERATIONS.iter().flat_map(|it| [(it, false), (it, true)]) {
        let device = Device::simulator(arch);
        let diagonal = Buffer::from_slice(&device, &[1u8, 0, 0, 1])?;
        let blocks = has_blocks.then_some(Blocks::mask(diagonal.flat().reshape(&[1, 1, 2, 2])?));
        let run = Run { variant: Some(&variant), blocks, ..Run::default() };
        let [dq, ..] = run.results(&device, &problem).gradients;
        let tokens = (0..SIZES.q_len).step_by(DOCUMENT).chain(has_blocks.then_some(128));
        for (token, head) in tokens.flat_map(|token| [(token, 0), (token, 1)]) {
            let [exact, usual] = lone_gradient(&problem, token, head);
            let found = &dq[(token * SIZES.heads + head) * DIM..];
            let error = length(exact.iter().zip(found).map(|(a, b)| a - b).collect());
            let bound = (length(exact) + length(usual)) / 100.0;
            assert!(error <= bound, "{arch}, token {token}, head {head}: {error} exceeds {bound}");
        }
    }
    Ok(())
}
