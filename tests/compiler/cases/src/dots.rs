//! The tensor cores, and tensor memory. The operands are small whole numbers, so sums are exact.

use tlx::*;
use tlx_abi::Arch::{self, Sm90a, Sm100a};

use super::{Array, Case, Group, Number};

/// Where an operand lies.
#[derive(Clone, Copy)]
pub enum Place {
    /// In a shared buffer that has `before` and `after` more rows and columns. Its reduced axis is
    /// the contiguous one, unless it is `flipped`.
    Shared { flipped: bool, before: [usize; 2], after: [usize; 2] },
    /// Beside the accumulator: in registers, or in tensor memory.
    Near,
}

pub const PLAIN: Place = Place::Shared { flipped: false, before: [0; 2], after: [0; 2] };
pub const FLIPPED: Place = Place::Shared { flipped: true, before: [0; 2], after: [0; 2] };

pub const fn sliced(flipped: bool, before: [usize; 2], after: [usize; 2]) -> Place {
    Place::Shared { flipped, before, after }
}

/// A name, the warps, `[m, n, k]`, and the places of `a` and `b`.
pub type Dot = (&'static str, usize, [usize; 3], Place, Place);

/// The number in a name is the swizzle's width in bytes.
const ON_BOTH: &[Dot] = &[
    ("plain_128", 8, [128, 32, 128], PLAIN, PLAIN),
    ("plain_64", 4, [128, 16, 96], PLAIN, PLAIN),
    ("plain_32", 8, [128, 48, 80], PLAIN, PLAIN),
    ("flipped_128", 8, [128, 128, 32], FLIPPED, FLIPPED),
    ("flipped_64", 8, [128, 96, 48], sliced(true, [0, 32], [0, 0]), FLIPPED),
    ("flipped_32", 4, [128, 48, 32], sliced(true, [0, 16], [0, 0]), FLIPPED),
    ("sliced", 8, [128, 16, 48], sliced(false, [8, 48], [8, 32]), sliced(false, [24, 16], [0, 32])),
    (
        "flipped_slices",
        8,
        [128, 16, 32],
        sliced(true, [8, 64], [8, 0]),
        sliced(true, [24, 64], [0, 48]),
    ),
    ("near", 4, [128, 16, 80], Place::Near, PLAIN),
    ("near_176", 8, [128, 176, 32], Place::Near, FLIPPED),
];

const ON_HOPPER: &[Dot] = &[
    ("narrowest", 4, [64, 8, 16], PLAIN, PLAIN),
    ("widest", 4, [64, 256, 16], FLIPPED, FLIPPED),
    ("part_of_a_panel", 4, [64, 24, 176], Place::Near, sliced(true, [0, 0], [0, 8])),
    ("three_warpgroups", 12, [192, 40, 32], FLIPPED, PLAIN),
    ("slabs_of_two_warpgroups", 8, [256, 24, 32], PLAIN, PLAIN),
    ("three_slabs", 4, [192, 8, 32], Place::Near, PLAIN),
];

pub fn add(group: &mut Group) {
    let widest: &[Dot] = &[("widest", 8, [128, 256, 16], PLAIN, FLIPPED)];
    for (arch, own) in [(Sm90a, ON_HOPPER), (Sm100a, widest)] {
        for (index, &dot) in ON_BOTH.iter().chain(own).enumerate() {
            let body = if index % 2 == 0 { product::<bf16> } else { product::<f16> };
            group.add_for(arch, dot.0, move |case| body(case, dot));
        }
    }
    group.add("use_acc", use_acc);
    group.add("operands_written_by_threads", operands_written_by_threads);
    group.add("chained", chained);
    group.add_for(Sm90a, "two_in_flight", two_in_flight);
    group.add_for(Sm90a, "lasting_operands", lasting_operands);
    group.add_for(Sm100a, "slices_of_tensor_memory", slices_of_tensor_memory);
    for warps in [4, 8] {
        group.add_for(Sm100a, &format!("tensor_memory_{warps}_warps"), move |case| {
            num_warps(warps);
            tensor_memory::<f32>(case, 24, [5, 7]);
            tensor_memory::<i32>(case, 7, [1, 6]);
            tensor_memory::<f16>(case, 44, [6, 12]);
            tensor_memory::<u8>(case, 24, [4, 12]);
            tensor_memory_aliases(case);
        });
    }
}

/// A random operand of shape `[m or n, k]` in shared memory.
pub fn operand<T: Number>(case: &Case, shape: [usize; 2], place: Place) -> (Smem<T>, Array<T>) {
    let Place::Shared { flipped, before, after } = place else { panic!("it is not shared") };
    let stored = if flipped { [shape[1], shape[0]] } else { shape };
    let whole =
        case.whole::<T>(&[0, 1].map(|axis| before[axis] + stored[axis] + after[axis]), -7..=7);
    let (view, part) = (case.copy_in(&whole).slice(before, stored), whole.slice(&before, &stored));
    if flipped { (local_trans(view), part.transposed()) } else { (view, part) }
}

pub fn right<T: Number>(case: &Case, [k, n]: [usize; 2], place: Place) -> (Smem<T>, Array<T>) {
    let (view, matrix) = operand::<T>(case, [n, k], place);
    (local_trans(view), matrix.transposed())
}

fn in_tensor_memory<T: Number>(tile: Tile<T>) -> Tmem<T> {
    let view = tmem_alloc(tile.shape(), 1)[0];
    local_store(view, tile);
    view
}

/// Waits for the task's dots, and loads their accumulator.
pub fn finished(sums: Tmem<f32>) -> Tile<f32> {
    let done = alloc_barriers(1, 1)[0];
    tcgen05_commit(done);
    barrier_wait(done, 0);
    local_load(sums)
}

/// `a * b + start` on either target, with `a` in shared memory.
fn shared_dot<T: Half>(arch: Arch, a: Smem<T>, b: Smem<T>, start: Tile<f32>) -> Tile<f32> {
    if arch == Sm90a {
        return async_dot_wait(0, async_dot(a, b, start));
    }
    let sums = in_tensor_memory(start);
    async_dot(a, b, sums);
    finished(sums)
}

/// The same with `a` beside the accumulator.
fn near_dot<T: Number + Half>(arch: Arch, a: Tile<T>, b: Smem<T>, start: Tile<f32>) -> Tile<f32> {
    if arch == Sm90a {
        return async_dot_wait(0, async_dot(a, b, start));
    }
    let (a, sums) = (in_tensor_memory(a), in_tensor_memory(start));
    async_dot(a, b, sums);
    finished(sums)
}

fn product<T: Number + Half>(case: &Case, (_, warps, [m, n, k], left, place): Dot) {
    num_warps(warps);
    let (b, ys) = right::<T>(case, [k, n], place);
    let (found, xs) = if let Place::Near = left {
        let xs = case.whole::<T>(&[m, k], -7..=7);
        (near_dot(case.arch, case.load(&xs), b, zeros([m, n])), xs)
    } else {
        let (a, xs) = operand::<T>(case, [m, k], left);
        (shared_dot(case.arch, a, b, zeros([m, n])), xs)
    };
    case.expect_near(found, xs.dot(&ys), 0.0);
}

/// An accumulator that is not used may hold NaN.
fn use_acc(case: &Case) {
    let ((a, xs), (b, ys)) = (operand::<f16>(case, [128, 32], PLAIN), right(case, [32, 16], PLAIN));
    let (product, starts) = (xs.dot(&ys), case.whole::<f32>(&[128, 16], -99..=99));
    let (start, nans) = (case.load(&starts), full([128, 16], f32::NAN));
    for (start, used, wanted) in [
        (start, case.scalar(true), product.plus(&starts)),
        (nans, case.scalar(false), product.clone()),
        (nans, val(false), product.clone()),
    ] {
        let found = if case.arch == Sm90a {
            async_dot_wait(0, async_dot(a, b, start.use_acc(used)))
        } else {
            let sums = in_tensor_memory(start);
            async_dot(a, b, sums.use_acc(used));
            finished(sums)
        };
        case.expect_near(found, wanted, 0.0);
    }
}

/// The second operand is written over the first, which the other warpgroup may still be reading.
fn operands_written_by_threads(case: &Case) {
    num_warps(8);
    let ((a, xs), b) = (operand::<bf16>(case, [128, 32], PLAIN), local_alloc([32, 16], 1)[0]);
    let mut wanted = case.whole::<f32>(&[128, 16], -99..=99);
    let mut sum = case.load(&wanted);
    for _ in 0..3 {
        let ys = case.whole::<bf16>(&[32, 16], -7..=7);
        local_store(b, case.load(&ys));
        (sum, wanted) = (shared_dot(case.arch, a, b, sum), wanted.plus(&xs.dot(&ys)));
    }
    case.expect_near(sum, wanted, 0.0);
    case.shows("a task barrier guards");
}

/// A slice of one product is the left operand of the next, and stays in its threads.
fn chained(case: &Case) {
    let ((a, xs), (b, ys)) = (operand::<f16>(case, [128, 16], PLAIN), right(case, [16, 48], PLAIN));
    let (c, zs) = right::<f16>(case, [32, 16], FLIPPED);
    let first = shared_dot(case.arch, a, b, zeros([128, 48])).slice([0, 16], [128, 32]);
    let wanted = xs.dot(&ys).slice(&[0, 16], &[128, 32]).map(Number::cast::<f16>).dot(&zs);
    case.expect_near(near_dot(case.arch, first.to(), c, zeros([128, 16])), wanted, 0.0);
    case.lacks("through shared memory");
}

/// Left operands in registers that a loop uses again, one of them a constant.
fn lasting_operands(case: &Case) {
    #[tlx::device]
    fn repeat(a: Tile<f16>, b: Smem<f16>, count: I32) -> Tile<f32> {
        let mut sum: Tile<f32> = zeros([64, 16]);
        for _ in 0..count {
            let ones = full([64, 32], 1.0f32).to::<f16>();
            sum = async_dot_wait(0, async_dot(ones, b, async_dot(a, b, sum)));
        }
        sum
    }
    let (xs, (b, ys)) = (case.whole::<f16>(&[64, 32], -7..=7), right(case, [32, 16], PLAIN));
    let of_ones = case.whole::<f16>(&[64, 32], 1..=1).dot(&ys);
    let wanted = xs.dot(&ys).zip(&of_ones, |x, y| 3.0 * (x + y));
    case.expect_near(repeat(case.load(&xs), b, case.scalar(3)), wanted, 0.0);
}

/// Two sums stay in flight around a loop, and one wait gives both.
fn two_in_flight(case: &Case) {
    #[tlx::device]
    fn repeat(a: Smem<f16>, b: [Smem<f16>; 2], start: Tile<f32>, count: I32) -> [Tile<f32>; 2] {
        let (mut first, mut second) = (InFlight::from(start), InFlight::from(start + 1.0));
        for _ in 0..count {
            first = async_dot(a, b[0], first);
            second = async_dot(a, b[1], second);
            async_dot_wait(1, ());
        }
        async_dot_wait(0, [first, second])
    }
    let (a, xs) = operand::<f16>(case, [64, 32], PLAIN);
    let [(b, ys), (c, zs)] = [PLAIN, FLIPPED].map(|place| right::<f16>(case, [32, 16], place));
    let starts = case.whole::<f32>(&[64, 16], -99..=99);
    let [first, second] = repeat(a, [b, c], case.load(&starts), case.scalar(3));
    case.expect_near(first, xs.dot(&ys).zip(&starts, |x, start| 3.0 * x + start), 0.0);
    case.expect_near(second, xs.dot(&zs).zip(&starts, |x, start| 3.0 * x + start + 1.0), 0.0);
}

fn slices_of_tensor_memory(case: &Case) {
    let (xs, starts) =
        (case.whole::<bf16>(&[128, 64], -7..=7), case.whole::<f32>(&[128, 48], -99..=99));
    let (a, sums) =
        (tmem_alloc([128, 64], 2)[case.scalar(1)], tmem_alloc([128, 48], 3)[case.scalar(2)]);
    local_store(a, case.load(&xs));
    local_store(sums, case.load(&starts));
    let (b, ys) = right::<bf16>(case, [32, 16], PLAIN);
    async_dot(a.slice([0, 16], [128, 32]), b, sums.slice([0, 16], [128, 16]).use_acc(false));
    let product = xs.slice(&[0, 16], &[128, 32]).dot(&ys);
    case.expect_near(finished(sums), starts.patched(&[0, 16], &product), 0.0);
}

/// With 8 warps a slice is split between other warps than the whole is.
fn tensor_memory<T: Number>(case: &Case, columns: usize, [first, width]: [usize; 2]) {
    let ((tile, xs), (patch, ys)) =
        (case.tile::<T>(&[128, columns]), case.tile::<T>(&[128, width]));
    let whole = in_tensor_memory(tile);
    let part = whole.slice([0, first], [128, width]);
    case.expect(local_load(part), xs.slice(&[0, first], &[128, width]));
    local_store(part, patch);
    case.expect(local_load(whole), xs.patched(&[0, first as isize], &ys));
}

/// Halves are written over the words that they were made from.
fn tensor_memory_aliases(case: &Case) {
    let (words, xs) = (tmem_alloc::<f32>([128, 16], 2), case.uniform::<f32>(&[128, 16], -9.0..9.0));
    local_store(words[1], case.load(&xs));
    local_store(words.overlay::<f16>([128, 16], 8)[1], local_load(words[1]).to());
    let half = |row: usize, column: usize| xs.at(&[row, column]).cast::<f16>().bits() as u32;
    let packed =
        Array::from_fn(&[128, 8], |at| half(at[0], 2 * at[1]) | half(at[0], 2 * at[1] + 1) << 16);
    let wanted = xs.map(f32::to_bits).patched(&[0, 8], &packed);
    case.expect(local_load(words.reuse::<u32>([128, 32], 1)[0].slice([0, 16], [128, 16])), wanted);
}
