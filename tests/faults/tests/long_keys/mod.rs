//! The backward passes for 192 with 128: Blackwell's on pairs, and Hopper's on tiles of 128 keys.

use tlx_faults::named;
use tlx_runtime::Arch;

use super::{Harmless, deleted, judge, trials};

#[rustfmt::skip]
const HARMLESS: &[Harmless<2>] = &[
    deleted("bar.warp", [6, 9],
        "no lane hands shared memory over by that signal alone"),
    deleted("cp.async.bulk.commit_group", [6, 0],
        "the next copy's commit covers it"),
    deleted("fence.mbarrier_init", [1, 0],
        "the cluster's barrier releases as much"),
    deleted("fence.proxy.async.global", [0, 2],
        "the manual asks for it, but the sum before has landed"),
    deleted("fence.proxy.async.shared", [1, 1],
        "it covers only mbarriers"),
    deleted("fence.release", [1, 0],
        "an expectation of bytes hands nothing over"),
    deleted("mbarrier.try_wait", [3, 4],
        "the wait for a slot that is freed later, or filled later, implies this one"),
    Harmless { change: "on the next barrier", ..deleted("mbarrier.try_wait", [3, 3],
        "that barrier's phase implies this one's") },
    deleted("tcgen05.fence", [7, 0],
        "no `tcgen05` access relies on that signal alone"),
    deleted("tcgen05.wait::ld", [2, 0],
        "the next load's wait comes before any release"),
    deleted("wgmma.commit_group", [0, 1],
        "the next product's commit covers it"),
    deleted("wgmma.fence", [0, 3],
        "none of its registers was used since the last fence"),
];

fn mutate(kind: &str, arch: Arch, column: usize, step: usize) {
    let sound = &named(kind, arch);
    let like = if arch == Arch::Sm90a { "backward" } else { "backward_pair" };
    judge(kind, sound, &trials(like, sound), (HARMLESS, column), step);
}

subjects! {
    blackwell: "attention_backward_pair_bf16_d192_v128", Sm100a, 0;
    hopper: "attention_backward_bf16_d192_v128", Sm90a, 1;
}
