//! Tasks, replicas, and the barriers between them.

use tlx::*;

use super::case::offsets;
use super::{Array, Case, Group, Number};

const SHAPE: [usize; 2] = [24, 32];

pub fn add(group: &mut Group) {
    group.add("pipeline", |case| pipeline(case, false));
    group.add("pipeline_with_register_budgets", |case| pipeline(case, true));
    for warps in [1, 3, 4] {
        group.add(&format!("replicas_of_{warps}_warps"), move |case| replicas(case, warps));
    }
    group.add("consumers_of_unequal_widths", consumers_of_unequal_widths);
    group.add("named_barriers", named_barriers);
    group.add("task_barriers", task_barriers);
}

/// Tiles pass through tasks of 1, 3, 8 and 4 warps.
fn pipeline(case: &Case, budgets: bool) {
    #[tlx::device]
    fn run(from: Desc<i32>, to: Desc<i32>, count: I32, budgets: bool) {
        let [loaded, tripled, summed] =
            [3, 2, 1].map(|n: usize| Ring::new(local_alloc::<i32>(SHAPE, n), 1));
        let task = |name, warps, registers| match budgets {
            true => async_task(name).warps(warps).registers(registers),
            false => async_task(name).warps(warps),
        };
        async_tasks(|| {
            task("load", 1, 24).run(|| {
                let mut loaded = loaded.producer();
                for i in 0..count {
                    loaded.load(from, (i, 0, 0));
                }
            });
            task("triple", 3, 56).run(|| {
                let (mut loaded, mut tripled) = (loaded.consumer(), tripled.producer());
                for _ in 0..count {
                    let tile = loaded.wait().read();
                    tripled.acquire().write(tile * 3);
                }
            });
            async_task("sum").warps(8).run(|| {
                let (mut tripled, mut summed) = (tripled.consumer(), summed.producer());
                for _ in 0..count {
                    let tile = tripled.wait().read();
                    summed.acquire().write(tile + tile.reduce_sum(0));
                }
            });
            task("store", 4, 128).run(|| {
                let mut summed = summed.consumer();
                for i in 0..count {
                    summed.wait().store(to, (i, 0, 0));
                }
            });
        });
    }
    let xs = case.any::<i32>(&[7, 24, 32]);
    let tripled = xs.map(|x| x.wrapping_mul(3));
    let to = case.output(tripled.plus(&tripled.reduce(1, Number::plus)));
    // A load before the tasks gives each of them the scalar.
    let count = case.pointer(&Array::from_fn(&[1], |_| 7)).load();
    run(case.descriptor(&xs), to, count, budgets);
    if budgets {
        case.shows("setmaxnreg.dec");
        case.shows("setmaxnreg.inc");
    }
}

/// Each replica needs its own scratch, staging buffer and task barrier.
fn replicas(case: &Case, warps: usize) {
    let xs = case.any::<i32>(&[5, 24, 32]);
    let wanted = xs.plus(&xs.reduce(1, i32::max));
    let (from, to): (_, Desc<i32>) = (case.pointer(&xs), case.output(wanted));
    let work = |index: I32| {
        let tile = (from + index * (24 * 32) + offsets(&SHAPE)).load();
        to.store((index, 0, 0), tile + tile.reduce_max(0));
    };
    async_tasks(|| {
        async_task("own_code").warps(warps).replicate(2, |id| work(val(id)));
        async_task("shared_code").warps(warps).replicate_shared(3, |id| work(id + 2));
    });
}

/// Such arrivals cannot be counted by warps, so each task gathers before one thread arrives.
fn consumers_of_unequal_widths(case: &Case) {
    #[tlx::device]
    fn run(from: Desc<i32>, to: [Ptr<i32>; 3], count: I32) {
        let ring = Ring::new(local_alloc::<i32>(SHAPE, 1), 3);
        async_tasks(|| {
            async_task("load").warps(2).run(|| {
                let mut ring = ring.producer();
                for i in 0..count {
                    ring.load(from, (i, 0, 0));
                }
            });
            for (index, warps) in [1, 3, 8].into_iter().enumerate() {
                async_task("add").warps(warps).run(|| {
                    let (mut ring, mut sum) = (ring.consumer(), zeros::<i32>(SHAPE));
                    for _ in 0..count {
                        sum += ring.wait().read();
                    }
                    (to[index] + offsets(&SHAPE)).store(sum);
                });
            }
        });
    }
    let xs = case.any::<i32>(&[9, 24, 32]);
    let to = [(); 3].map(|()| case.output(xs.reduce(0, Number::plus)));
    run(case.descriptor(&xs), to, case.scalar(9));
    case.shows("a task barrier guards `ring.empty`");
}

/// Two tasks take turns at one buffer, with steps that do not commute.
fn named_barriers(case: &Case) {
    #[tlx::device]
    fn run(from: Ptr<i32>, to: Ptr<i32>, count: I32) {
        let (view, turns) = (local_alloc::<i32>(SHAPE, 1)[0], alloc_named_barriers(2, 7 * 32));
        async_tasks(|| {
            async_task("triple").warps(3).run(|| {
                let mut tile = (from + offsets(&SHAPE)).load();
                for _ in 0..count {
                    local_store(view, tile * 3);
                    named_barrier_arrive(turns[1]);
                    named_barrier_wait(turns[0]);
                    tile = local_load(view);
                }
                (to + offsets(&SHAPE)).store(tile);
            });
            async_task("count").warps(4).run(|| {
                for i in 0..count {
                    named_barrier_wait(turns[count / 5]);
                    local_store(view, local_load(view) + i);
                    named_barrier_arrive(turns[0]);
                }
            });
        });
    }
    let xs = case.any::<i32>(&SHAPE);
    let wanted = xs.map(|x| (0..5).fold(x, |x, i| x.wrapping_mul(3).wrapping_add(i)));
    run(case.pointer(&xs), case.output(wanted), case.scalar(5));
}

/// In global memory, only the author's barrier orders the warps of a task.
fn task_barriers(case: &Case) {
    let (tile, xs) = case.tile::<f32>(&[512]);
    let scratch: Ptr<f32> = case.output(xs.clone());
    (scratch + arange(512)).store(tile);
    task_barrier();
    case.expect(
        (scratch + (511usize - arange(512))).load(),
        Array::from_fn(&[512], |at| xs.elements[511 - at[0]]),
    );
}
