//! What the tests of attention and of the examples share.

use rayon::prelude::*;
pub use tlx_check::{Fenced, Float, Half};
pub use tlx_harness::{Target, debug_kernel, on_each_target};
use tlx_reference::Attention;

/// The kernels that `build.rs` compiles.
pub mod kernels {
    include!(env!("TLX_LAUNCHERS"));
}

/// Asserts that every row of a kernel's results, by itself, is within the bounds.
pub fn assert_attention(problem: &Attention, out: &[f64], lse: &[f32], context: &str) {
    let Attention { sizes, precision, causal, .. } = problem;
    let verdicts =
        (0..sizes.rows()).into_par_iter().map(|row| (row, problem.judge_row(row, out, lse)));
    let fault = verdicts.find_first(|(_, verdict)| !(verdict.out.passes() && verdict.lse_passes()));
    if let Some((row, verdict)) = fault {
        panic!("row {row} on {context}: {verdict:?}\n{sizes:?}, {precision:?}, causal: {causal}");
    }
}
