//! Reshapes and their kin, closures over elements, indexed shared memory, and pinned layouts.

use tlx::*;

use super::array::shape;
use super::{Array, Case, Group, Number};

const MOVED: &str = "through shared memory";

pub fn add(group: &mut Group) {
    group.add("within_threads", within_threads);
    group.add("unconstrained", unconstrained);
    group.add("across_threads", across_threads);
    group.add("closures", closures);
    group.add("indexed", indexed);
    group.add("pinned", pinned);
    group.add("released", released);
}

fn permuted<T: Number>(xs: &Array<T>, order: &[usize]) -> Array<T> {
    let source =
        |at: Shape| (0..order.len()).fold(at, |from, axis| from.with(order[axis], at[axis]));
    Array::from_fn(&xs.shape.permuted(shape(order)), |at| xs.at(&source(at)))
}

fn interleaved<T: Number>(even: &Array<T>, odd: &Array<T>) -> Array<T> {
    let pairs = even.elements.iter().zip(&odd.elements).flat_map(|(&a, &b)| [a, b]);
    let last = even.shape.len() - 1;
    Array { shape: even.shape.with(last, 2 * even.shape[last]), elements: pairs.collect() }
}

fn side_by_side<T: Number>(left: &Array<T>, right: &Array<T>) -> Array<T> {
    let (rows, split) = (left.shape[0], left.shape[1]);
    Array::from_fn(&[rows, split + right.shape[1]], |at| match at[1].checked_sub(split) {
        Some(column) => right.at(&[at[0], column]),
        None => left.at(&at),
    })
}

/// What kernels do to accumulators.
fn within_threads(case: &Case) {
    let (tile, xs) = case.tile::<f32>(&[128, 16]);
    let x = case.as_accumulator(tile);
    let (left, right) = x.reshape([128, 2, 8]).permute([0, 2, 1]).split();
    let (ls, rs) = (xs.slice(&[0, 0], &[128, 8]), xs.slice(&[0, 8], &[128, 8]));
    case.expect(case.as_accumulator(concat(&[right, left], 1)), side_by_side(&rs, &ls));
    case.expect(join(left, right), interleaved(&ls, &rs).reshaped(&[128, 8, 2]));
    let (even, odd) = x.deinterleave();
    let swapped = Array::from_fn(&[128, 16], |at| xs.at(&[at[0], at[1] ^ 1]));
    case.expect(case.as_accumulator(interleave(odd, even)), swapped);
    case.expect(x.trans(), xs.transposed());
    case.lacks(MOVED);
}

/// Where nothing else decides, the layouts are chosen so that nothing moves.
fn unconstrained(case: &Case) {
    let ((a, xs), (b, ys)) = (case.tile::<f16>(&[16, 32]), case.tile::<f16>(&[16, 32]));
    case.expect(interleave(a, b), interleaved(&xs, &ys));
    let ((a, xs), (b, ys)) = (case.tile::<u8>(&[32, 48]), case.tile::<u8>(&[32, 32]));
    case.expect(concat(&[a, b], 1), side_by_side(&xs, &ys));
    let (c, zs) = case.tile::<i64>(&[256, 2]);
    case.expect(c.split().1, zs.slice(&[0, 1], &[256, 1]).reshaped(&[256]));
    let (d, ws) = case.tile::<bool>(&[2, 4, 3, 8, 2]);
    case.expect(d.permute([3, 0, 4, 2, 1]), permuted(&ws, &[3, 0, 4, 2, 1]));
    case.lacks(MOVED);
}

fn across_threads(case: &Case) {
    num_warps(3);
    let by_columns = Layout::new().along(1, 32, 1).along(0, 3, 1);
    let ((a, xs), (b, ys)) = (case.tile::<i32>(&[6, 32]), case.tile::<i32>(&[6, 5]));
    let a = require_layout(a, &by_columns);
    case.expect(
        require_layout(a.trans(), &Layout::new().along(0, 32, 1).along(1, 3, 2)),
        xs.transposed(),
    );
    case.expect(a.deinterleave().0, Array::from_fn(&[6, 16], |at| xs.at(&[at[0], 2 * at[1]])));
    case.expect(require_layout(interleave(a, a), &by_columns), interleaved(&xs, &xs));
    case.expect(concat(&[b, a], 1), side_by_side(&ys, &xs));
    // No layout of [3, 64] has three threads that are one element apart.
    let ((c, zs), thirds) =
        (case.tile::<bool>(&[3, 64]), Layout::new().along(0, 32, 1).along(1, 3, 1));
    case.expect(require_layout(c.reshape([64, 3]), &thirds), zs.reshaped(&[64, 3]));
    for what in ["a layout conversion", "an interleave", "a concatenation", "a reshape"] {
        case.shows(&format!("{what} moves"));
    }
}

#[tlx::device]
fn collatz_steps(start: I32, limit: I32) -> (I32, Bool) {
    let (mut n, mut steps) = (start, val(0));
    while n != 1 && steps < limit {
        n = if n % 2 == 0 { n / 2 } else { n * 3 + 1 };
        steps += 1;
    }
    (steps, n == 1)
}

#[tlx::device]
fn first_largest((a, i): (F32, I32), (b, j): (F32, I32)) -> (F32, I32) {
    if a > b || (a == b && i < j) { (a, i) } else { (b, j) }
}

fn closures(case: &Case) {
    let (starts, limit) = (case.whole::<i32>(&[2, 128], 1..=99), case.scalar(20));
    let (steps, ended) = map_elementwise(case.load(&starts), |n| collatz_steps(n, limit));
    let next = |&n: &i32| (n != 1).then_some(if n % 2 == 0 { n / 2 } else { 3 * n + 1 });
    let wanted = starts.map(|n| std::iter::successors(Some(n), next).count() as i32 - 1);
    case.expect(steps, wanted.map(|steps| steps.min(20)));
    case.expect(ended, wanted.map(|steps| steps <= 20));

    let xs = case.whole::<f32>(&[3, 256], -50..=50);
    let (largest, index) = reduce((case.load(&xs), arange(256).expand_dims(0)), 1, first_largest);
    let maxima = xs.reduce(1, f32::max);
    let first =
        |at: Shape| (0..256).find(|&i| xs.at(&[at[0], i]) == maxima.at(&at)).unwrap() as i32;
    case.expect(index, Array::from_fn(&[3, 1], first));
    case.expect(largest, maxima);
    let (flags, fs) = case.tile::<bool>(&[384]);
    case.expect_scalar(
        reduce(flags, 0, |a, b| a ^ b).item(),
        fs.reduce(0, |a, b| a ^ b).elements[0],
    );
}

fn indexed(case: &Case) {
    let ((tile, xs), view) = (case.tile::<f16>(&[16, 64]), local_alloc([16, 64], 2)[1]);
    // Each row is turned by its own amount, so no two elements meet.
    let turns = case.whole::<i32>(&[16, 1], 0..=63);
    local_scatter(view, tile, (arange(64).expand_dims(0) + case.load(&turns)) % 64, 1);
    let turned =
        Array::from_fn(&[16, 64], |at| xs.at(&[at[0], (at[1] + 64 - turns.at(&at) as usize) % 64]));
    let rows = case.whole::<i32>(&[48, 8], 0..=15);
    let part = local_trans(view).slice([8, 0], [48, 16]);
    let picked = |at: Shape| turned.at(&[rows.at(&at) as usize, 8 + at[0]]);
    case.expect(local_gather(part, case.load(&rows), 1), Array::from_fn(&[48, 8], picked));
    case.expect(local_load(view), turned);
}

fn pinned(case: &Case) {
    let fragments = Layout::new().along(1, 4, 2).along(0, 8, 1).along(0, 4, 16);
    let holder = |at: Shape| (at[0] / 16 * 32 + at[0] % 8 * 4 + at[1] % 8 / 2) as i32;
    case.expect(require_layout(thread_id([64, 16]), &fragments), Array::from_fn(&[64, 16], holder));
    let shared_by_two = Layout::new().copies(2).along(0, 64, 1);
    case.expect(
        require_layout(thread_id([64]), &shared_by_two),
        Array::from_fn(&[64], |at| 2 * at[0] as i32),
    );

    let (tile, xs) = case.tile::<i32>(&[64, 16]);
    let negated = -require_layout(tile, &fragments);
    assert_same_layout(tile, negated);
    dump_layout(negated);
    case.expect(negated, xs.map(i32::wrapping_neg));
    case.shows("i32[64, 16] has Layout::new().along(1, 4, 2).along(0, 8, 1).along(0, 4, 16), 8 to a thread");
    case.lacks(MOVED);
}

fn released(case: &Case) {
    let (tile, xs) = case.tile::<f32>(&[128, 4]);
    let by_rows = require_layout(tile, &Layout::new().along(0, 128, 1));
    let free = release_layout(by_rows);
    let by_both = require_layout(free.to::<f16>(), &Layout::new().along(1, 4, 1).along(0, 32, 1));
    assert_same_layout(free, by_both);
    case.expect(by_both, xs.map(Number::cast));
    case.shows("a layout conversion moves f32[128, 4]");
}
