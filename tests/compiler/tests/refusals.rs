//! What the compiler says of kernels that it cannot build.

use tlx::*;
use tlx_codegen::Arch::{self, Sm90a, Sm100a};
use tlx_codegen::Compiler;

/// Compares the refusals of some kernels with a snapshot. Line numbers are left out.
fn assert_refused<const N: usize>(name: &str, kernels: [(Arch, Result<Kernel, Error>); N]) {
    let compiler = Compiler::new().unwrap();
    let refusals = kernels.map(|(arch, kernel)| {
        let error = compiler.compile(name, arch, &kernel.unwrap()).map(drop).unwrap_err();
        assert_eq!(error.location().map(|location| location.file), Some(file!()), "{error}");
        let lines = error.to_string().lines().map(without_numbers).collect::<Vec<_>>();
        lines.join("\n")
    });
    insta::assert_snapshot!(name, refusals.join("\n\n"), "");
}

fn without_numbers(line: &str) -> String {
    let rest = line.trim_start_matches(|c: char| c == ' ' || c.is_ascii_digit());
    match rest.chars().next() {
        _ if rest.starts_with("-->") => format!("--> {}", file!()),
        Some('|' | '=') => rest.to_owned(),
        // A row of a table, whose indentation follows the width of the line numbers.
        _ => line.trim_start().to_owned(),
    }
}

#[tlx::kernel]
fn staged(stages: &usize, from: Desc<f16>) {
    let tiles = Ring::new(local_alloc::<f16>([128, 128], *stages), 1);
    let sums = local_alloc::<f32>([128], 1);
    tiles.producer().claim().load(from, (0, 0));
    local_store(sums[0], zeros([128]));
}

#[tlx::kernel]
fn wide_accumulators() {
    let (scores, sums) = (tmem_alloc::<f32>([128, 176], 2), tmem_alloc::<f32>([128, 176], 1));
    local_store(sums[0], local_load(scores[0]));
}

#[tlx::kernel]
fn greedy_tasks() {
    async_tasks(|| {
        async_task("load").warps(1).registers(40).run(task_barrier);
        async_task("compute").warps(4).registers(240).replicate_shared(2, |_| task_barrier());
    });
}

#[tlx::kernel]
fn many_named_barriers() {
    let turns = alloc_named_barriers(14, 256);
    async_tasks(|| {
        async_task("group").replicate_shared(2, |id| {
            task_barrier();
            named_barrier_wait(turns[id]);
        });
    });
}

#[test]
fn budgets() {
    assert_refused(
        "budgets",
        [
            (Sm90a, staged(&8)),
            (Sm100a, wide_accumulators()),
            (Sm90a, greedy_tasks()),
            (Sm100a, many_named_barriers()),
        ],
    );
}

#[tlx::kernel]
fn register_dot(warps: &usize, [m, n, k]: &[usize; 3]) {
    num_warps(*warps);
    let (a, b) = (local_alloc::<bf16>([*m, *k], 1), local_alloc::<bf16>([*n, *k], 1));
    let _ = async_dot_wait(0, async_dot(a[0], local_trans(b[0]), zeros([*m, *n])));
}

#[tlx::kernel]
fn tensor_dot([m, n, k]: &[usize; 3]) {
    let (a, b) = (local_alloc::<bf16>([*m, *k], 1), local_alloc::<bf16>([*n, *k], 1));
    let sums = tmem_alloc::<f32>([*m, *n], 1);
    async_dot(a[0], local_trans(b[0]), sums[0]);
}

#[tlx::kernel]
fn commit() {
    tcgen05_commit(alloc_barriers(1, 1)[0]);
}

#[test]
fn operations_that_the_target_lacks() {
    assert_refused(
        "operations_that_the_target_lacks",
        [
            (Sm100a, register_dot(&4, &[64, 64, 64])),
            (Sm90a, tensor_dot(&[128, 64, 64])),
            (Sm90a, commit()),
        ],
    );
}

#[tlx::kernel]
fn sliced_dot(origin: &[usize; 2], k: &usize) {
    let tiles = local_alloc::<f16>([128, 64], 1);
    let part = tiles[0].slice(*origin, [64, *k]);
    let _ = async_dot_wait(0, async_dot(part, local_trans(part), zeros([64, 64])));
}

#[test]
fn shapes_of_dots() {
    assert_refused(
        "shapes_of_dots",
        [
            (Sm90a, register_dot(&2, &[64, 64, 64])),
            (Sm90a, register_dot(&8, &[64, 64, 64])),
            (Sm90a, register_dot(&4, &[64, 264, 64])),
            (Sm90a, register_dot(&4, &[64, 64, 24])),
            (Sm90a, sliced_dot(&[0, 0], &24)),
            (Sm90a, sliced_dot(&[4, 0], &32)),
            (Sm100a, tensor_dot(&[32, 64, 64])),
            (Sm100a, tensor_dot(&[128, 264, 64])),
        ],
    );
}

#[tlx::kernel]
fn warp_dot([m, n, k]: &[usize; 3], column: &usize) {
    num_warps(2);
    let b = local_alloc::<f16>([64, 64], 1)[0].slice([0, *column], [*k, *n]);
    let _ = dot(zeros([*m, *k]), b, zeros([*m, *n]));
}

#[test]
fn shapes_of_warp_dots() {
    assert_refused(
        "shapes_of_warp_dots",
        [
            (Sm90a, warp_dot(&[48, 16, 16], &0)),
            (Sm100a, warp_dot(&[32, 24, 16], &0)),
            (Sm90a, warp_dot(&[32, 16, 8], &0)),
            (Sm100a, warp_dot(&[32, 16, 16], &4)),
        ],
    );
}

#[tlx::kernel]
fn tensor_load<T: Element>(warps: &usize, origin: &[usize; 2], shape: &[usize; 2]) {
    num_warps(*warps);
    let tiles = tmem_alloc::<T>([128, 32], 1);
    let _ = local_load(tiles[0].slice(*origin, *shape));
}

#[tlx::kernel]
fn overlaid(offset: &usize) {
    let whole = local_alloc::<f32>([64, 64], 2);
    let part = whole.overlay::<f16>([64, 64], *offset);
    local_store(part[0], zeros([64, 64]));
}

#[test]
fn shapes_of_buffers() {
    assert_refused(
        "shapes_of_buffers",
        [
            (Sm100a, tensor_load::<f32>(&2, &[0, 0], &[128, 32])),
            (Sm100a, tensor_load::<f32>(&4, &[64, 0], &[64, 32])),
            (Sm100a, tensor_load::<f16>(&4, &[0, 1], &[128, 16])),
            (Sm100a, tensor_load::<i64>(&4, &[0, 0], &[128, 32])),
            (Sm90a, overlaid(&9216)),
            (Sm90a, overlaid(&512)),
        ],
    );
}

#[tlx::kernel]
fn copied(whole: &[usize; 2], origin: &[usize; 2], shape: &[usize; 2], to: Desc<f16>) {
    let tiles = local_alloc::<f16>(*whole, 1);
    async_descriptor_store(to, tiles[0].slice(*origin, *shape), (0, 0));
}

#[tlx::kernel]
fn two_boxes(shape: &[usize; 2], to: Desc<f16>) {
    let (first, second) = (local_alloc::<f16>([8, 32], 1), local_alloc::<f16>(*shape, 1));
    async_descriptor_store(to, first[0].slice([0, 0], [4, 32]), (0, 0));
    async_descriptor_store(to, second[0], (0, 0));
}

#[tlx::kernel]
fn two_ranks(to: Desc<f16>) {
    let tiles = local_alloc::<f16>([8, 32], 1);
    async_descriptor_store(to, tiles[0], (0, 0));
    async_descriptor_store(to, tiles[0], (0, 0, 0));
}

#[tlx::kernel]
fn unused_descriptor(_from: Desc<f16>) {
    task_barrier();
}

#[test]
fn descriptors() {
    assert_refused(
        "descriptors",
        [
            (Sm90a, copied(&[16, 64], &[4, 0], &[8, 64])),
            (Sm90a, copied(&[16, 64], &[0, 0], &[16, 32])),
            (Sm90a, copied(&[7, 24], &[1, 0], &[6, 24])),
            (Sm90a, copied(&[8, 12], &[0, 0], &[8, 12])),
            (Sm90a, two_boxes(&[16, 32])),
            (Sm90a, two_boxes(&[4, 32])),
            (Sm100a, two_ranks()),
            (Sm100a, unused_descriptor()),
        ],
    );
}

#[tlx::kernel]
fn reduction_under_a_vote(data: Ptr<f32>) {
    let mut tile = (data + arange(128)).load();
    if (tile > 1.0).any_in_warp() {
        tile = tile / tile.reduce_max(0);
    }
    (data + arange(128)).store(tile);
}

#[tlx::kernel]
fn arrival_after_counted_votes(data: Ptr<f32>, blocks: I32) {
    let (done, mut votes) = (alloc_barriers(1, 1), val(0));
    for block in 0..blocks {
        for _ in 0..votes {
            barrier_arrive(done[0]);
        }
        if ((data + block * 128 + arange(128)).load() > 1.0).any_in_warp() {
            votes += 1;
        }
    }
}

#[test]
fn work_of_all_warps_under_a_vote() {
    assert_refused(
        "work_of_all_warps_under_a_vote",
        [(Sm90a, reduction_under_a_vote()), (Sm100a, arrival_after_counted_votes())],
    );
}
