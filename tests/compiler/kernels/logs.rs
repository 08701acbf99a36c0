//! Kernels that print and assert.

use tlx::*;

#[tlx::kernel]
pub fn chatty(data: Ptr<f32>, turns: I32) {
    async_tasks(|| {
        async_task("tiles").warps(2).run(|| {
            let x = (data + arange(6).reshape([2, 3])).load();
            for turn in 0..turns {
                device_print("turn", turn - program_id(1));
                device_print("x", x.to::<bf16>() * turn.to::<bf16>());
            }
            device_print("small", (x < 2.0).slice([0, 0], [1, 3]).squeeze(0));
            device_print("fp8", x.reduce_sum(0).to::<e4m3>());
        });
        async_task("pair").warps(1).replicate_shared(2, |id| {
            device_print("wide", id.to::<i64>() - (1i64 << 40));
        });
    });
}

#[tlx::kernel]
pub fn flood(turns: I32) {
    for _ in 0..turns {
        device_print("i", arange(1024));
    }
}

#[tlx::kernel]
pub fn picky(limit: I32) {
    device_assert(limit > 0, "the limit is positive");
    device_print("limit", limit);
    task_barrier();
    device_assert(arange(384) < limit, "every index is below the limit"); // fails
}

/// ptxas would remark on a dot that it had to serialise.
#[tlx::kernel]
pub fn logs_between_dots(turns: I32) {
    let (a, b) = (local_alloc::<f16>([64, 64], 1)[0], local_alloc::<f16>([64, 64], 1)[0]);
    let mut sum = InFlight::from(zeros([64, 64]));
    for turn in 0..turns {
        sum = async_dot(a, b, sum);
        device_assert(turn < 100, "the loop is short");
        device_print("turn", turn);
        sum = InFlight::from(async_dot_wait(0, sum));
    }
    device_print("sum", async_dot_wait(0, sum).reduce_sum(1));
}
