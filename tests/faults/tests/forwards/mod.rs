//! Blackwell's forward pass on pairs, and in its other layouts of tensor memory.

use tlx_faults::named;
use tlx_runtime::Arch;

use super::{Harmless, deleted, judge, trials};

#[rustfmt::skip]
const HARMLESS: &[Harmless<3>] = &[
    deleted("bar.warp", [2, 3, 3],
        "no lane hands shared memory over by that signal alone"),
    deleted("fence.mbarrier_init", [1, 0, 0],
        "the cluster's barrier releases as much"),
    deleted("fence.proxy.async.shared", [1, 1, 1],
        "it covers only mbarriers"),
    deleted("mbarrier.try_wait", [1, 5, 4],
        "it is a first use, is implied, or only paces"),
    Harmless { change: "on the next barrier", ..deleted("mbarrier.try_wait", [2, 3, 1],
        "that barrier's phase implies this one's") },
    deleted("tcgen05.fence", [4, 3, 5],
        "no `tcgen05` access relies on that signal alone"),
    deleted("tcgen05.wait::ld", [2, 1, 2],
        "the next load's wait comes before any release"),
    deleted("tcgen05.wait::st", [2, 2, 2],
        "it ends a branch, and the next store's wait comes before any signal"),
];

fn mutate(kind: &str, arch: Arch, column: usize, step: usize) {
    let sound = &named(kind, arch);
    judge(kind, sound, &trials("forward", sound), (HARMLESS, column), step);
}

subjects! {
    pair: "attention_forward_pair_bf16_d128", Sm100a, 0;
    apart: "attention_forward_bf16_d64", Sm100a, 1;
    lone_half: "attention_forward_small_bf16_d128", Sm100a, 2;
}
