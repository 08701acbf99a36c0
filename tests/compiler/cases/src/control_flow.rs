//! Device loops and branches that carry scalars, pointers and tiles.

use tlx::*;

use super::case::offsets;
use super::{Array, Case, Group, Number};

pub fn add(group: &mut Group) {
    group.add("ranges", ranges);
    group.add("while_loops", while_loops);
    group.add("carried_tiles", |case| {
        carried_tiles::<f16>(case, &[16, 24]);
        carried_tiles::<bf16>(case, &[16, 32]);
        carried_tiles::<u8>(case, &[7]);
        carried_tiles::<i64>(case, &[2, 4, 24]);
    });
    group.add("running_totals", running_totals);
    group.add("votes", votes);
}

fn ranges(case: &Case) {
    #[tlx::device]
    fn digest(range: DeviceRange) -> I32 {
        let mut digest = val(1);
        for i in range {
            digest = digest * 31 + i;
        }
        digest
    }
    let wanted = |range: &mut dyn Iterator<Item = i32>| {
        range.fold(1i32, |digest, i| digest.wrapping_mul(31).wrapping_add(i))
    };
    for (start, end, step) in [(0, 9, 4), (-5, 7, 3), (4, 4, 1), (6, 2, 2)] {
        let range = DeviceRange::new(case.scalar(start), case.scalar(end));
        let (stepped, step) = (range.step_by(case.scalar(step)), step as usize);
        case.expect_scalar(digest(range), wanted(&mut (start..end)));
        case.expect_scalar(digest(range.rev()), wanted(&mut (start..end).rev()));
        case.expect_scalar(digest(stepped), wanted(&mut (start..end).step_by(step)));
        case.expect_scalar(digest(stepped.rev()), wanted(&mut (start..end).step_by(step).rev()));
    }
}

fn while_loops(case: &Case) {
    #[tlx::device]
    fn collatz(mut n: U32, tile: Tile<u32>) -> (I32, Tile<bool>) {
        let (mut steps, mut met) = (val(0), zeros::<bool>(tile.shape()));
        while n != 1 && steps < 1000 {
            met |= tile == n;
            n = if (n & 1) == 0 { n / 2 } else { n * 3 + 1 };
            steps += 1;
        }
        (steps, met)
    }
    let numbers = case.whole::<u32>(&[176], 1..=200);
    for start in [1, 27] {
        let next = |&n: &u32| Some(if n % 2 == 0 { n / 2 } else { 3 * n + 1 });
        let path = Vec::from_iter(std::iter::successors(Some(start), next).take_while(|&n| n != 1));
        let (steps, met) = collatz(case.scalar(start), case.load(&numbers));
        case.expect_scalar(steps, path.len() as i32);
        case.expect(met, numbers.map(|n| path.contains(&n)));
    }
}

/// The tiles trade places, so that the loop's assignments must all happen at once.
fn carried_tiles<T: Number>(case: &Case, shape: &[usize]) {
    #[tlx::device]
    fn shuffle<T: Element>(mut a: Tile<T>, mut b: Tile<T>, steps: I32) -> (Tile<T>, Tile<T>) {
        for i in 0..steps {
            if i % 3 == 1 {
                a += b;
            } else {
                for _ in 0..i + 1 {
                    (a, b) = (b, a);
                }
            }
        }
        (a, b)
    }
    for steps in [0, 6] {
        let [mut xs, mut ys] = [(); 2].map(|()| case.uniform::<T>(shape, 0.0..99.0));
        let (a, b) = shuffle(case.load(&xs), case.load(&ys), case.scalar(steps));
        for i in 0..steps {
            if i % 3 == 1 {
                xs = xs.plus(&ys);
            } else if i % 2 == 0 {
                (xs, ys) = (ys, xs);
            }
        }
        case.expect(a, xs);
        case.expect(b, ys);
    }
}

/// A pointer walks over tiles. Reductions across warps reuse their scratch in each iteration.
fn running_totals(case: &Case) {
    const SHAPE: [usize; 2] = [24, 32];
    #[tlx::device]
    fn totals(from: Ptr<i32>, count: I32) -> (Tile<i32>, Tile<i32>) {
        let mut from = from + offsets(&SHAPE);
        let (mut sums, mut maxima) = (arange(32).expand_dims(0), full([24, 1], i32::MIN));
        for i in 0..count {
            let tile = from.load();
            sums += tile.reduce_sum(0);
            maxima = if i == 2 { maxima } else { maxima.max((tile + sums).reduce_max(1)) };
            from += 24 * 32;
        }
        (sums, maxima)
    }
    let all = case.any::<i32>(&[5 * 24, 32]);
    let (sums, maxima) = totals(case.pointer(&all), case.scalar(5));
    let mut wanted_sums = Array::from_fn(&[1, 32], |at| at[1] as i32);
    let mut wanted_maxima = Array::from_fn(&[24, 1], |_| i32::MIN);
    for i in 0..5 {
        let tile = all.slice(&[24 * i, 0], &SHAPE);
        wanted_sums = wanted_sums.plus(&tile.reduce(0, Number::plus));
        if i != 2 {
            wanted_maxima =
                wanted_maxima.zip(&tile.plus(&wanted_sums).reduce(1, i32::max), i32::max);
        }
    }
    case.expect(sums, wanted_sums);
    case.expect(maxima, wanted_maxima);
}

/// Only a few rows need scaling, so some warps skip it.
fn votes(case: &Case) {
    #[tlx::device]
    fn scaled(tile: Tile<f32>, factor: Tile<f32>) -> Tile<f32> {
        if (factor != 1.0).any_in_warp() { tile * factor } else { tile }
    }
    let (tile, xs) = case.tile::<f32>(&[128, 16]);
    let factors = Array::from_fn(&[128, 1], |at| if [5, 127].contains(&at[0]) { 0.5 } else { 1.0 });
    let found = scaled(case.as_accumulator(tile), case.load(&factors));
    case.expect(found, xs.zip(&factors, |x, factor| x * factor));
    case.expect_scalar(arange(128).lt(case.scalar(0)).any_in_warp(), false);
    case.shows("vote.sync.any");
}
