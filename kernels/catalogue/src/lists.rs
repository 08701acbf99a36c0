//! Which kernels there are. A pass's [companions](crate::Companion) follow from its variant's code, and
//! are not listed.

use std::collections::HashSet;

use tlx_abi::Arch::{self, Sm90a, Sm100a, Sm100f, Sm103a};
use tlx_abi::Dtype::{self, Bf16, E4m3, E5m2, F16};

use crate::Role::{self, *};
use crate::{KernelKey, Scaling};

/// A kernel, and an architecture that it is built for.
pub type Entry = (KernelKey, Arch);

// The shipped variants.
pub const ALIBI: &str = "alibi";
pub const SOFT_CAP: &str = "softcap";
pub const DROPOUT: &str = "dropout";
pub const MIXTURE: &str = "mixture";

pub(crate) const HALVES: [Dtype; 2] = [Bf16, F16];
pub(crate) const HEAD_DIMS: [usize; 3] = [64, 128, 256];
/// The dims of keys and of values that have fewer kinds of kernels.
const FURTHER_DIMS: [[usize; 2]; 10] = [
    [32, 32],
    [48, 48],
    [80, 80],
    [96, 64],
    [96, 96],
    [64, 128],
    [160, 160],
    [192, 128],
    [192, 192],
    [512, 512],
];
/// The columns of the values that one launch of the forward pass takes at most.
pub const VALUE_SLICE: usize = 256;
/// What gains nothing from one Blackwell card's own instructions has one build for both.
pub(crate) const GENERATIONS: [Arch; 2] = [Sm90a, Sm100f];

/// Both passes of a `variant`, or of plain attention, with the kernels around them. They are built for
/// the narrowest keys and values that hold `dims`.
pub fn dense(variant: Option<&str>, dtype: Dtype, dims: [usize; 2]) -> Vec<Entry> {
    let [head_dim, value_dim] = narrowest(dims, |_| true);
    if head_dim == value_dim && HEAD_DIMS.contains(&head_dim) {
        return usual(variant, dtype, head_dim);
    }
    let value_dim = Some(value_dim).filter(|&it| it != head_dim);
    let key = KernelKey { value_dim, ..forward(variant, dtype, head_dim) };
    [further(variant, dtype, dims), over_rows(&key)].concat()
}

/// Of the dims that there are kernels for, and that `fit`. If none holds `dims`, tracing refuses those.
fn narrowest(dims: [usize; 2], fit: impl Fn([usize; 2]) -> bool) -> [usize; 2] {
    let all = HEAD_DIMS.map(|it| [it; 2]).into_iter().chain(FURTHER_DIMS);
    let holding = all.filter(|it| it[0] >= dims[0] && it[1] >= dims[1] && fit(*it));
    holding.min_by_key(|it| it[0] + it[1]).unwrap_or(dims)
}

fn usual(variant: Option<&str>, dtype: Dtype, head_dim: usize) -> Vec<Entry> {
    let (key, mut all) = (forward(variant, dtype, head_dim), Vec::new());
    let mut add = |role, archs: &[Arch]| all.extend(built(&key.with_role(role), archs));
    // Each card has a forward tuning of its own.
    let blackwell = if variant.is_some() { &[Sm100f][..] } else { &[Sm100a, Sm103a] };
    add(Forward, &[Sm90a, blackwell[0], Sm103a]);
    if head_dim <= 64 {
        add(ForwardSmall, &[Sm90a]);
    }
    if head_dim <= 128 {
        add(ForwardSmall, &[Sm100f]);
    }
    if head_dim >= 128 {
        add(ForwardPair, blackwell);
    }
    add(Backward, &[&[Sm90a], blackwell].concat());
    if head_dim == 128 {
        add(BackwardPair, blackwell);
    }
    if head_dim <= 128 {
        add(BackwardShort, &[Sm90a]);
        add(Blank, &[Sm90a]);
    }
    [all, over_rows(&key)].concat()
}

/// Both kernels of one of a `variant`'s hooks. They take heads of exactly `head_dim`.
pub fn hook(variant: &str, hook: crate::Hook, dtype: Dtype, head_dim: usize) -> Vec<Entry> {
    let key = forward(Some(variant), dtype, head_dim);
    [Hook(hook), HookGradient(hook)].map(|role| built(&key.with_role(role), &GENERATIONS)).concat()
}

/// The kernels before and after a backward pipeline.
fn over_rows(key: &KernelKey) -> Vec<Entry> {
    [Prepare, Finish, FinishSplit].map(|role| built(&key.with_role(role), &GENERATIONS)).concat()
}

/// Both passes over chosen blocks. A pair of CTAs is left out, as it would visit the union of two lists.
pub fn sparse(variant: Option<&str>, dtype: Dtype, head_dim: usize) -> Vec<Entry> {
    let forward = KernelKey { is_sparse: true, ..forward(variant, dtype, head_dim) };
    let backward = forward.with_role(Backward);
    // With a narrower head, ptxas spills the predicates of Blackwell's pipeline.
    let wide = KernelKey { head_dim: Some(head_dim.max(128)), ..backward.clone() };
    [built(&forward, &GENERATIONS), vec![(backward, Sm90a), (wide, Sm100f)]].concat()
}

/// The forward pass of a `variant` on scaled FP8 inputs, over all blocks or over chosen ones.
pub fn fp8(
    variant: Option<&str>,
    (scaling, dtype): (Scaling, Dtype),
    head_dim: usize,
    is_sparse: bool,
) -> Vec<Entry> {
    let key = KernelKey { scaling, is_sparse, ..forward(variant, dtype, head_dim) };
    built(&key, if scaling == Scaling::Mxfp8 { &[Sm100f] } else { &GENERATIONS })
}

/// Every kernel of the wheel. The features of `tlx-kernels` choose among them.
pub fn shipped() -> Vec<Entry> {
    let mut all = Vec::new();
    for role in [Guard, Sign] {
        all.extend(built(&KernelKey::new(role), &GENERATIONS));
    }
    for dtype in HALVES {
        all.extend(HEAD_DIMS.into_iter().flat_map(|head_dim| usual(None, dtype, head_dim)));
        all.extend(FURTHER_DIMS.into_iter().flat_map(|dims| further(None, dtype, dims)));
        all.extend([32, 64, 128].map(|head_dim| crate::teams(None, dtype, head_dim)).concat());
        all.extend(crate::caches::shipped(dtype));
        all.extend([32, 512].map(|head_dim| over_rows(&forward(None, dtype, head_dim))).concat());
        for role in [Merge, MergeBackward] {
            let key = KernelKey { dtype: Some(dtype), ..KernelKey::new(role) };
            all.extend(built(&key, &GENERATIONS));
        }
        all.extend([block(dtype), plain_sparse(dtype), scores(dtype)].concat());
        all.extend(sparse(Some(SOFT_CAP), dtype, 128));
        all.extend(passes(Some(DROPOUT), dtype, [32; 2], &[Sm90a]));
    }
    for role in [Select, Mark] {
        all.extend(built(&KernelKey { is_sparse: true, ..KernelKey::new(role) }, &GENERATIONS));
    }
    // ALiBi has kernels of its own where most calls fall.
    all.extend(passes(Some(ALIBI), Bf16, [128; 2], &[Sm90a]));
    all.extend([low_precision(), crate::masks::masks()].concat());
    for (variant, is_sparse) in [(Some(SOFT_CAP), false), (None, true), (Some(SOFT_CAP), true)] {
        all.extend(fp8(variant, (Scaling::Fp8, E4m3), 128, is_sparse));
    }
    // Some dims run on the kernels of wider ones.
    let mut seen = HashSet::new();
    all.retain(|entry| seen.insert(entry.clone()));
    all
}

/// A forward and a backward pipeline for each generation, each as narrow as it can be.
fn further(variant: Option<&str>, dtype: Dtype, dims: [usize; 2]) -> Vec<Entry> {
    let one = |(role, arch)| {
        // Buffers of wide heads have whole panels, and Blackwell moves results 32 columns at a time.
        let fit = |[keys, values]: [usize; 2]| match (role, arch) {
            (Forward, Sm90a) => true,
            _ if keys > 128 => keys.is_multiple_of(64),
            (_, Sm90a) => true,
            _ => keys.is_multiple_of(32) && keys <= values,
        };
        (pass(variant, dtype, role, narrowest(dims, fit)), arch)
    };
    let passes = GENERATIONS.into_iter().flat_map(|arch| [(Forward, arch), (Backward, arch)]);
    // A variant's arithmetic may need the scores and dP at once, for which this backward pair has no room.
    let pairs = match (dims, variant) {
        ([192, 128], None) => &[ForwardPair, BackwardPair][..],
        ([192, 128], Some(_)) => &[ForwardPair],
        _ => &[],
    };
    passes.chain(pairs.iter().map(|&role| (role, Sm100f))).map(one).collect()
}

fn block(dtype: Dtype) -> Vec<Entry> {
    let roles = [64, 128].into_iter().flat_map(|rows| [BlockForward(rows), BlockBackward(rows)]);
    let keys = roles.flat_map(|role| [64, 128].map(|head_dim| sized(role, dtype, head_dim)));
    keys.flat_map(|key| built(&key, &GENERATIONS)).collect()
}

fn plain_sparse(dtype: Dtype) -> Vec<Entry> {
    let narrow = sparse(None, dtype, 64).into_iter().filter(|(key, _)| key.head_dim == Some(64));
    let pool = KernelKey { is_sparse: true, dtype: Some(dtype), ..KernelKey::new(Pool) };
    narrow.chain(sparse(None, dtype, 128)).chain(built(&pool, &GENERATIONS)).collect()
}

/// Two pipelines that run between the small kernels of plain attention.
pub(crate) fn passes(
    variant: Option<&str>,
    dtype: Dtype,
    dims: [usize; 2],
    archs: &[Arch],
) -> Vec<Entry> {
    [Forward, Backward].map(|role| built(&pass(variant, dtype, role, dims), archs)).concat()
}

fn pass(
    variant: Option<&str>,
    dtype: Dtype,
    role: Role,
    [head_dim, values]: [usize; 2],
) -> KernelKey {
    let values = if role == Forward { values.min(VALUE_SLICE) } else { values };
    let value_dim = Some(values).filter(|&it| it != head_dim);
    KernelKey { role, value_dim, ..forward(variant, dtype, head_dim) }
}

/// `Mixture` serves the calls with a soft cap, ALiBi or dropout that no kernel of their own does.
fn scores(dtype: Dtype) -> Vec<Entry> {
    let own = HEAD_DIMS.into_iter().flat_map(|dim| [(SOFT_CAP, [dim; 2]), (DROPOUT, [dim; 2])]);
    let mixed = [[128; 2], [256; 2]].map(|dims| (MIXTURE, dims));
    own.chain(mixed).flat_map(|(it, dims)| passes(Some(it), dtype, dims, &GENERATIONS)).collect()
}

fn low_precision() -> Vec<Entry> {
    let mut all = Vec::new();
    let mut add = |scaling, (role, dtype, head_dim), archs: &[Arch]| {
        all.extend(built(&KernelKey { scaling, ..sized(role, dtype, head_dim) }, archs));
    };
    for head_dim in HEAD_DIMS {
        for (role, dtype) in [
            (Forward, E4m3),
            (Forward, E5m2),
            (Annotate, Bf16),
            (Quantise, Bf16),
            (Dequantise, Bf16),
            (Requantise, Bf16),
        ] {
            add(Scaling::Fp8, (role, dtype, head_dim), &GENERATIONS);
        }
    }
    for kernel in [(Forward, E4m3, 128), (Backward, E4m3, 128), (RestoreDq, Bf16, 128)] {
        add(Scaling::Mxfp8, kernel, &[Sm100f]);
    }
    add(Scaling::Mxfp8, (Quantise, Bf16, 128), &GENERATIONS);
    all
}

pub(crate) fn sized(role: Role, dtype: Dtype, head_dim: usize) -> KernelKey {
    KernelKey { dtype: Some(dtype), head_dim: Some(head_dim), ..KernelKey::new(role) }
}

pub(crate) fn forward(variant: Option<&str>, dtype: Dtype, head_dim: usize) -> KernelKey {
    KernelKey { variant: variant.map(String::from), ..sized(Forward, dtype, head_dim) }
}

pub(crate) fn built(key: &KernelKey, archs: &[Arch]) -> Vec<Entry> {
    archs.iter().map(|&arch| (key.clone(), arch)).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    #[test]
    fn no_two_shipped_kernels_share_a_name_and_an_architecture() {
        let all = super::shipped();
        let names = HashSet::<_>::from_iter(all.iter().map(|(key, arch)| format!("{arch}/{key}")));
        assert_eq!(names.len(), all.len());
        assert!(names.contains("sm_90a/attention_backward_short_bf16_d128"));
    }
}
