use tlx::*;

/// Two tasks of different widths, with idle warps around them, hand a third one `rounds` pairs of
/// rows to add up.
#[tlx::kernel]
pub fn counted_arrivals(rows: Ptr<f32>, sums: Ptr<f32>, rounds: I32) {
    mbarrier_try_wait_suspend_ns(20_000);
    let parts = local_alloc::<f32>([128], 2);
    let (full, empty) = (alloc_warp_barrier(1, 4 + 2, 1)[0], alloc_barriers(1, 3)[0]);
    let write = |part: usize| {
        for round in 0..rounds {
            barrier_wait(empty, round + 1);
            local_store(parts[part], (rows + (round * 2 + part) * 128 + arange(128)).load());
            barrier_arrive(full);
        }
    };
    async_tasks(|| {
        async_task("wide").warps(4).warp_group_start_id(8).registers(64).run(|| write(0));
        async_task("narrow").warps(2).warp_group_start_id(14).registers(40).run(|| write(1));
        async_task("add").warps(3).warp_group_start_id(2).run(|| {
            for round in 0..rounds {
                barrier_wait(full, round);
                let sum = local_load(parts[0]) + local_load(parts[1]);
                barrier_arrive(empty.arrive_count(2));
                (sums + round * 128 + arange(128)).store(sum);
                barrier_arrive(empty);
            }
        });
    });
}

/// For each tile of a grid of two axes, one task adds 1 to its visits, and another adds 10 and notes
/// which CTA came.
#[tlx::kernel]
pub fn stealing(cluster: &[usize; 3], stages: &usize, visits: Desc<f32>, visitors: Ptr<f32>) {
    ctas_per_cga(*cluster);
    let tiles = clc_create_context(2, *stages);
    let number = |[x, y, _]: [I32; 3]| y * num_programs(0) + x;
    let own = [0, 1, 2].map(program_id);
    async_tasks(|| {
        async_task("ask").warps(1).run(|| {
            let (mut requests, mut answers, mut tile) = (tiles.producer(), tiles.consumer(), own);
            while tile[0] >= 0 {
                clc_producer(&mut requests);
                visits.store_reduce(StoreReduce::Add).store((number(tile), 0), full([1, 4], 1.0));
                tile = clc_consumer_3d(&mut answers);
            }
        });
        async_task("work").warps(4).run(|| {
            let (mut answers, mut tile) = (tiles.consumer(), own);
            while tile[0] >= 0 {
                (visitors + number(tile)).store(number(own).to::<f32>());
                visits.store_reduce(StoreReduce::Add).store((number(tile), 0), full([1, 4], 10.0));
                tile = clc_consumer_3d(&mut answers);
            }
        });
    });
}
