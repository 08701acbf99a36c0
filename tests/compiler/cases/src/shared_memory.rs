//! Loads and stores of shared memory, and the barriers that the compiler puts between them.

use tlx::*;
use tlx_abi::Arch;

use super::array::shape;
use super::{Array, Case, Group, Number};

pub fn add(group: &mut Group) {
    for warps in [1, 3, 4, 8] {
        group.add(&format!("views_{warps}_warps"), move |case| {
            num_warps(warps);
            views::<f32>(case, [8, 96]);
            views::<u8>(case, [24, 64]);
            views::<bf16>(case, [8, 80]);
            views::<i64>(case, [7, 12]);
            case.shows(if warps == 1 { "bar.warp.sync" } else { "a task barrier guards" });
        });
    }
    group.add("other_ranks", other_ranks);
    group.add("swizzles_agree_with_tma", |case| {
        agrees_with_tma::<f16>(case, [16, 128]);
        agrees_with_tma::<u8>(case, [16, 192]);
        agrees_with_tma::<f32>(case, [24, 24]);
        agrees_with_tma::<u64>(case, [8, 16]);
        agrees_with_tma::<bf16>(case, [16, 24]);
    });
    for (warps, shape) in [(4, [64, 64]), (4, [128, 32]), (4, [64, 80]), (8, [128, 48])] {
        let name = format!("matrices_{}_by_{}", shape[0], shape[1]);
        group.add_for(Arch::Sm90a, &name, move |case| {
            num_warps(warps);
            matrices(case, shape);
        });
    }
    group.add("aliases", aliases);
    group.add("transposes_in_a_loop", transposes_in_a_loop);
    group.add("own_cells_need_no_barrier", own_cells_need_no_barrier);
}

fn views<T: Number>(case: &Case, [rows, columns]: [usize; 2]) {
    let view = local_alloc::<T>([rows, columns], 3)[case.scalar(2)];
    let (tile, xs) = case.tile::<T>(&[rows, columns]);
    local_store(view, tile);
    case.expect(local_load(local_trans(view)), xs.transposed());
    case.expect(local_load(view.slice([1, 3], [6, 8])), xs.slice(&[1, 3], &[6, 8]));
    let (patch, ys) = case.tile::<T>(&[8, 4]);
    local_store(local_trans(view).slice([4, 2], [8, 4]), patch);
    case.expect(local_load(view), xs.patched(&[2, 4], &ys.transposed()));
}

fn other_ranks(case: &Case) {
    fn part<T: Number>(case: &Case, whole: &[usize], origin: &[usize], extents: &[usize]) {
        let ((tile, xs), view) = (case.tile::<T>(whole), local_alloc::<T>(shape(whole), 1)[0]);
        local_store(view, tile);
        case.expect(
            local_load(view.slice(shape(origin), shape(extents))),
            xs.slice(origin, extents),
        );
    }
    part::<u8>(case, &[2304], &[256], &[2048]);
    part::<f16>(case, &[1100], &[2], &[1024]);
    part::<u32>(case, &[3, 8, 64], &[1, 0, 16], &[2, 8, 48]);
    part::<bf16>(case, &[5, 7, 24], &[0, 2, 8], &[4, 4, 16]);
}

/// Between themselves, loads and stores would agree on any wrong layout.
fn agrees_with_tma<T: Number>(case: &Case, shape: [usize; 2]) {
    let xs = case.any::<T>(&shape);
    case.expect(local_load(case.copy_in(&xs)), xs);
    let (tile, ys) = case.tile::<T>(&shape);
    case.output::<Desc<T>, T>(ys).store((0, 0), tile);
}

/// `ldmatrix` and `stmatrix`, plain, transposed and on slices, against TMA.
fn matrices(case: &Case, [rows, columns]: [usize; 2]) {
    let xs = case.uniform::<bf16>(&[rows + 8, columns + 16], -9.0..9.0);
    let ys = case.uniform::<bf16>(&[columns, rows], -9.0..9.0);
    let plain = local_load(case.copy_in(&xs).slice([3, 8], [rows, columns]));
    let transposed = local_load(local_trans(case.copy_in(&ys)));
    let sum = case.as_accumulator((plain + transposed).to()).to::<bf16>();
    let wanted = xs.slice(&[3, 8], &[rows, columns]).plus(&ys.transposed());
    case.expect(sum, wanted.clone());

    let flipped = local_alloc::<bf16>([columns, rows], 1)[0];
    local_store(local_trans(flipped), sum);
    async_descriptor_store(case.output(wanted.transposed()), flipped, (0, 0));
    case.output::<Desc<bf16>, _>(wanted).store((0, 0), sum);
    for form in ["ldmatrix", "stmatrix"] {
        case.shows(&format!("{form}.sync.aligned.m8n8.x4.shared"));
        case.shows(&format!("{form}.sync.aligned.m8n8.x4.trans.shared"));
    }
}

/// Buffers of one axis are not swizzled, so an alias sees their bytes in order.
fn aliases(case: &Case) {
    let (words, (tile, xs)) = (local_alloc::<u32>([128], 2), case.tile::<u32>(&[2, 128]));
    for stage in 0..2 {
        local_store(words[stage], tile.slice([stage, 0], [1, 128]).squeeze(0));
    }
    let byte = |index: usize| xs.elements[index / 4].to_le_bytes()[index % 4];
    let bytes = |start: usize, length: usize| Array::from_fn(&[length], |at| byte(start + at[0]));
    case.expect(local_load(words.reuse::<u8>([256], 4)[3]), bytes(768, 256));
    case.expect(local_load(words.overlay::<u8>([96], 128)[1]), bytes(640, 96));
    let nested = words.overlay::<u32>([64], 256).overlay::<u8>([128], 128);
    case.expect(local_load(nested[case.scalar(1)]), bytes(896, 128));

    // A larger alias grows the storage, and must not reach into the next buffer.
    let (larger, next) = (words.reuse::<f32>([512], 1)[0], local_alloc::<f32>([512], 1)[0]);
    let [(a, ys), (b, zs)] = [(); 2].map(|()| case.tile::<f32>(&[512]));
    local_store(next, a);
    local_store(larger, b);
    case.expect(local_load(next), ys);
    case.expect(local_load(words[1]), zs.slice(&[128], &[128]).map(f32::to_bits));
}

/// Each store must wait for the load of the iteration before, on either path.
fn transposes_in_a_loop(case: &Case) {
    #[tlx::device]
    fn mix(mut tile: Tile<i32>, steps: I32) -> Tile<i32> {
        let view = local_alloc::<i32>(tile.shape(), 1)[0];
        for step in 0..steps {
            local_store(view, tile);
            if step % 3 != 0 {
                tile = tile * 3 + local_load(local_trans(view));
            }
        }
        tile
    }
    let (tile, mut xs) = case.tile::<i32>(&[32, 32]);
    for _ in 0..8 {
        xs = xs.map(|x| x.wrapping_mul(3)).plus(&xs.transposed());
    }
    case.expect(mix(tile, case.scalar(12)), xs);
}

fn own_cells_need_no_barrier(case: &Case) {
    let (view, xs) = (local_alloc::<i32>([16, 32], 1)[0], case.any::<i32>(&[16, 32]));
    let tile = case.load(&xs);
    local_store(view, tile);
    local_store(view, local_load(view) + tile);
    case.expect(local_load(view) + tile, xs.map(|x| x.wrapping_mul(3)));
    case.lacks("a task barrier guards");
}
