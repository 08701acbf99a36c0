//! The kernels for a mask, a bias, chunks and sinks.

use tlx_abi::Arch::{self, Sm90a, Sm100f};
use tlx_abi::Dtype::{Bf16, E4m3};

use crate::lists::{GENERATIONS, HALVES, built, fp8, passes};
use crate::{Entry, KernelKey, Role, Scaling};

/// The variant that takes a 16-bit bias alone.
pub const BIASED: &str = "biased";
/// The same if TMA can read it, and it gets no gradient.
pub const ALIGNED: &str = "aligned_bias";
/// The variant that takes a mask and chunks.
pub const MASKED: &str = "masked";
/// The variant that takes those, a bias, a soft cap, ALiBi and dropout; in FP8 only those and the cap.
pub const GENERAL: &str = "general";
/// Its backward pass with the gradient of the bias, which leaves too few registers at a head dim of 512.
pub const LEARNING: &str = "learning";

/// For these variants: whether a pass is the backward one, the rows of its tiles, and its cards.
const TILES: [(bool, usize, &[Arch]); 4] = [
    (false, 128, &GENERATIONS),
    (false, 256, &[Sm100f]),
    (true, 128, &GENERATIONS),
    (true, 64, &[Sm90a]),
];

pub(crate) fn masks() -> Vec<Entry> {
    let of_masks = |role| KernelKey { variant: Some(MASKED.into()), ..KernelKey::new(role) };
    let mut all = built(&of_masks(Role::Pack), &GENERATIONS);
    all.extend(built(&KernelKey::new(Role::SinkGradient), &GENERATIONS));
    for dtype in HALVES {
        let sink = KernelKey { dtype: Some(dtype), ..KernelKey::new(Role::Sink) };
        all.extend(built(&sink, &GENERATIONS));
        all.extend(passes(Some(MASKED), dtype, [128; 2], &GENERATIONS));
        for dims in [[128; 2], [256; 2], [512; 2]] {
            all.extend(passes(Some(GENERAL), dtype, dims, &GENERATIONS));
        }
        let learning = [128, 256].map(|dim| passes(Some(LEARNING), dtype, [dim; 2], &GENERATIONS));
        let aligned = [64, 128].map(|dim| passes(Some(ALIGNED), dtype, [dim; 2], &[Sm90a]));
        let is_shipped = |(key, _): &Entry| key.role == Role::Forward || dtype == Bf16;
        all.extend(aligned.concat().into_iter().filter(is_shipped));
        all.extend(learning.concat().into_iter().filter(|(key, _)| key.role.is_backward()));
    }
    // Other head dims have kernels for a mask alone where most calls fall.
    for head_dim in [64, 256] {
        all.extend(passes(Some(MASKED), Bf16, [head_dim; 2], &[Sm90a]));
    }
    all.extend(passes(Some(BIASED), Bf16, [64; 2], &[Sm90a]));
    for variant in [MASKED, GENERAL] {
        all.extend(fp8(Some(variant), (Scaling::Fp8, E4m3), 128, false));
    }
    for (is_backward, rows, archs) in TILES {
        all.extend(built(&of_masks(Role::Survey { is_backward, rows }), archs));
    }
    all
}
