//! TMA loads and stores.

use tlx::*;

use super::array::shape;
use super::{Array, Case, Group, Number};

/// A copy between the part `view` of a buffer, at `origin`, and a tensor, at `at`.
#[derive(Clone, Copy)]
struct Copy {
    tensor: &'static [usize],
    at: &'static [isize],
    buffer: &'static [usize],
    origin: &'static [usize],
    view: &'static [usize],
}

impl Copy {
    fn whole(tensor: &'static [usize], at: &'static [isize], buffer: &'static [usize]) -> Self {
        Self { tensor, at, buffer, origin: &[0; 5][..buffer.len()], view: buffer }
    }

    fn part(self, origin: &'static [usize], view: &'static [usize]) -> Self {
        Self { origin, view, ..self }
    }
}

pub fn add(group: &mut Group) {
    group.add("ranks", |case| {
        copy::<f32>(case, Copy::whole(&[100], &[40], &[96]));
        copy::<u8>(case, Copy::whole(&[20, 80], &[5, 32], &[16, 64]));
        copy::<f16>(case, Copy::whole(&[3, 10, 40], &[1, 4, 8], &[2, 8, 32]));
        copy::<i64>(case, Copy::whole(&[2, 3, 9, 6], &[1, 2, 3, 2], &[7, 6]));
        copy::<u32>(case, Copy::whole(&[2, 3, 2, 9, 8], &[1, 0, 1, 2, 0], &[1, 2, 2, 8, 8]));
        for rank in 1..=5 {
            case.shows(&format!("cp.async.bulk.tensor.{rank}d.shared"));
            case.shows(&format!("cp.async.bulk.tensor.{rank}d.global"));
        }
    });
    group.add("panels", |case| {
        copy::<bf16>(case, Copy::whole(&[12, 200], &[6, 16], &[8, 192]));
        copy::<bf16>(case, Copy::whole(&[9, 96], &[0, 0], &[8, 96]));
        copy::<f16>(case, Copy::whole(&[30, 168], &[0, 0], &[8, 176]));
        copy::<i32>(case, Copy::whole(&[3, 8, 64], &[1, 0, 0], &[2, 8, 64]));
    });
    group.add("slices", |case| {
        copy::<f16>(case, Copy::whole(&[9, 80], &[1, 24], &[16, 128]).part(&[8, 64], &[8, 64]));
        copy::<f32>(case, Copy::whole(&[30, 8], &[2, 0], &[32, 8]).part(&[8, 0], &[13, 8]));
        copy::<u8>(
            case,
            Copy::whole(&[3, 8, 32], &[1, 0, 0], &[3, 16, 32]).part(&[1, 8, 0], &[2, 8, 32]),
        );
        copy::<u64>(case, Copy::whole(&[50], &[2], &[96]).part(&[32], &[24]));
    });
    group.add("edges_over_256", |case| {
        copy::<f32>(case, Copy::whole(&[700], &[4], &[768]));
        copy::<u8>(case, Copy::whole(&[300, 32], &[0, 0], &[320, 32]));
        copy::<i32>(case, Copy::whole(&[2, 600], &[0, 0], &[2, 576]));
        copy::<f32>(case, Copy::whole(&[300, 4], &[7, 0], &[264, 4]));
    });
    group.add("lengths_that_boxes_divide_unevenly", |case| {
        copy::<f32>(case, Copy::whole(&[500], &[0], &[480]));
        copy::<f16>(case, Copy::whole(&[400], &[0], &[320]));
        copy::<u8>(case, Copy::whole(&[400], &[0], &[384]));
    });
    group.add("before_the_start", |case| {
        load::<f16>(case, Copy::whole(&[9, 64], &[-3, -8], &[8, 64]));
        load::<f32>(case, Copy::whole(&[9, 8], &[-8, 0], &[8, 8]));
    });
    group.add("stores_in_flight", stores_in_flight);
}

/// Calls `$copy` with `$at` as a tuple of device values.
macro_rules! with_tuple {
    ($case:expr, $at:expr, $copy:expr) => {
        match Vec::from_iter($at.iter().map(|&at| $case.scalar(at as i32)))[..] {
            [a] => $copy((a,)),
            [a, b] => $copy((a, b)),
            [a, b, c] => $copy((a, b, c)),
            [a, b, c, d] => $copy((a, b, c, d)),
            [a, b, c, d, e] => $copy((a, b, c, d, e)),
            _ => unreachable!("a tensor has 1 to 5 axes"),
        }
    };
}

fn copy<T: Number>(case: &Case, copy: Copy) {
    load::<T>(case, copy);
    store::<T>(case, copy);
}

/// The second stage of a buffer, filled by threads; the part of it to copy; and its contents.
fn filled<T: Number>(case: &Case, copy: Copy) -> (Smem<T>, Smem<T>, Array<T>) {
    let (stage, (tile, xs)) = (local_alloc::<T>(shape(copy.buffer), 2)[1], case.tile(copy.buffer));
    local_store(stage, tile);
    (stage, stage.slice(shape(copy.origin), shape(copy.view)), xs)
}

/// The view's shape, with as many axes as the tensor.
fn box_shape(copy: Copy) -> Vec<usize> {
    [&vec![1; copy.tensor.len() - copy.view.len()], copy.view].concat()
}

/// What lies outside the tensor must become zeros, and what lies outside the view must stay.
fn load<T: Number>(case: &Case, copy: Copy) {
    let ((stage, view, before), tensor) = (filled::<T>(case, copy), case.any::<T>(copy.tensor));
    let (from, landed) = (case.descriptor(&tensor), alloc_barriers(1, 1)[0]);
    barrier_expect_bytes(landed, view.bytes());
    with_tuple!(case, copy.at, |at| async_descriptor_load(from, view, at, landed));
    barrier_wait(landed, 0);

    let zeros = Array::from_fn(&box_shape(copy), |_| T::of_int(0));
    let loaded = zeros.patched(&Vec::from_iter(copy.at.iter().map(|at| -at)), &tensor);
    let origin = Vec::from_iter(copy.origin.iter().map(|&at| at as isize));
    case.expect(local_load(stage), before.patched(&origin, &loaded.reshaped(copy.view)));
}

fn store<T: Number>(case: &Case, copy: Copy) {
    let ((_, view, xs), before) = (filled::<T>(case, copy), case.any::<T>(copy.tensor));
    let stored = xs.slice(copy.origin, copy.view).reshaped(&box_shape(copy));
    let to = case.changing(&before, before.patched(copy.at, &stored));
    with_tuple!(case, copy.at, |at| async_descriptor_store(to, view, at));
}

/// One store stays in flight while the threads fill the other stage.
fn stores_in_flight(case: &Case) {
    #[tlx::device]
    fn stream(to: Desc<i32>, tile: Tile<i32>, count: I32) {
        let stages = local_alloc::<i32>(tile.shape(), 2);
        for i in 0..count {
            async_descriptor_store_wait(1);
            local_store(stages[i & 1], tile + i);
            async_descriptor_store(to, stages[i & 1], (i, 0, 0));
        }
    }
    let (tile, xs) = case.tile::<i32>(&[16, 32]);
    let wanted = Array::from_fn(&[9, 16, 32], |at| xs.at(&at[1..]).plus(at[0] as i32));
    stream(case.output(wanted), tile, case.scalar(9));
    case.shows("fence.proxy.async");
}
