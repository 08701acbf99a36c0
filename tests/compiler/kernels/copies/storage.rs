use tlx::*;

fn matrix(start: Ptr<f32>, [rows, columns]: [usize; 2]) -> PtrTile<f32> {
    start + arange(rows).expand_dims(1) * columns + arange(columns).expand_dims(0)
}

/// Fills six small tiles that must not overlap, then the large stage that shares a slot with three of
/// them. It writes out the other three, and the large one.
#[tlx::kernel]
pub fn overlap<S: Memory>(from: Ptr<f32>, to: Ptr<f32>) {
    const SMALL: [usize; 2] = [128, 16];
    let storage = storage_alias_spec::<S>();
    let large = storage.local_alloc::<f32>([128, 64], 2);
    let (pairs, singles) = (storage.local_alloc(SMALL, 4), storage.local_alloc(SMALL, 2));
    let small = ReuseGroup::distinct([ReuseGroup::from(pairs).group_size(2), singles.into()]);
    storage.set_buffer_overlap(ReuseGroup::shared([large.into(), small]));

    let tile = |all: Ptr<f32>, index: I32| matrix(all + index * 2048, SMALL);
    for slot in val(0)..2 {
        for (part, view) in
            [pairs[slot * 2], pairs[slot * 2 + 1], singles[slot]].into_iter().enumerate()
        {
            local_store(view, tile(from, slot * 3 + part).load());
        }
    }
    local_store(large[0], matrix(from + 6 * 2048, [128, 64]).load());
    for (part, view) in [pairs[2], pairs[3], singles[1]].into_iter().enumerate() {
        tile(to, val(part)).store(local_load(view));
    }
    matrix(to + 3 * 2048, [128, 64]).store(local_load(large[0]));
}

/// Copies a matrix through a view with three axes, and its right half through one of integers.
#[tlx::kernel]
pub fn other_shapes(from: Ptr<f32>, stacked: Desc<f32>, half: Ptr<f32>) {
    let rows = local_alloc([32, 64], 2)[1];
    local_store(rows, matrix(from, [32, 64]).load());
    async_descriptor_store(stacked, local_reshape(rows, [2, 16, 64]), (0, 0, 0));
    let bits = local_reinterpret::<u32, _>(rows, [32, 64]);
    matrix(half, [32, 32]).store(local_load(subslice(bits, 32, 32)).bitcast::<f32>());
}

/// Swaps the halves of a matrix's rows through registers, and then those of its columns by TMA.
#[tlx::kernel]
pub fn swap_quarters(from: Ptr<f32>, to: Desc<f32>) {
    let whole = local_alloc([32, 64], 2)[1];
    let written = alloc_barriers(1, 2)[0];
    async_tasks(|| {
        async_task("half").replicate_shared(2, |half| {
            let rows = matrix(from + half * (16 * 64), [16, 64]).load();
            local_store(local_trans(whole).part(1, 2, half ^ 1), rows.trans());
            barrier_arrive(written);
            barrier_wait(written, 0);
            let columns = if half == 0 { whole.part(1, 2, 1) } else { whole.part(1, 2, 0) };
            async_descriptor_store(to, columns, (0, half * 32));
            async_descriptor_store_wait(0);
        });
    });
}
