//! The backward passes for 192 with 128: Blackwell's on pairs, and Hopper's on tiles of 128 keys.

use tlx_faults::named;
use tlx_runtime::Arch;

use super::{Harmless, deleted, judge, trials};

#[rustfmt::skip]
const HARMLESS: &[Harmless<2>] = &[
    deleted("bar.warp", [6, 0],
        "no lane hands shared memory over by that signal alone"),
    deleted("cp.async.bulk.commit_group", [6, 0],
        "the next copy's commit covers it"),
    deleted("fence.mbarrier_init", [1, 0],
        "the cluster's barrier releases as much"),
    deleted("fence.proxy.async.shared", [1, 0],
        "it covers only mbarriers"),
    deleted("fence.release", [1, 0],
        "an expectation of bytes hands nothing over"),
    deleted("mbarrier.try_wait", [3, 0],
        "a quarter's slot is freed after the tile's, so its wait implies this one"),
    Harmless { change: "on the next barrier", ..deleted("mbarrier.try_wait", [3, 0],
        "that barrier's phase implies this one's") },
    deleted("tcgen05.fence", [7, 0],
        "no `tcgen05` access relies on that signal alone"),
    deleted("tcgen05.wait::ld", [2, 0],
        "the next load's wait comes before any release"),
];

fn mutate(kind: &str, arch: Arch, column: usize, step: usize) {
    let sound = &named(kind, arch);
    judge(kind, sound, &trials("backward_pair", sound), (HARMLESS, column), step);
}

subjects! {
    blackwell: "attention_backward_pair_bf16_d192_v128", Sm100a, 0;
    hopper: "attention_backward_bf16_d192_v128", Sm90a, 1;
}
