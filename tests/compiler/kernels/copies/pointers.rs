use tlx::*;

/// Doubles 256 numbers that one whole and one partial copy have brought, and stores `count` of them.
#[tlx::kernel]
pub fn bulk_copies(from: Ptr<f32>, to: Ptr<f32>, count: I32) {
    let (row, full) = (local_alloc([256], 2)[1], alloc_barriers(1, 1)[0]);
    barrier_expect_bytes(full, row.bytes());
    async_load(from.bulk(full).size(400), row);
    async_load((from + 100).bulk(full), row.slice([100], [156]));
    barrier_wait(full, 0);
    local_store(row, local_load(row) * 2.0);
    async_store(to, row, count * 4);
}

/// Copies the first `rows` rows of a matrix of 48 columns, a tile ahead, and zeros after them.
#[tlx::kernel]
pub fn thread_loads(floats: Ptr<f32>, halves: Ptr<f16>, to: Desc<f32>, copy: Desc<f16>, rows: I32) {
    let (wide, narrow) = (local_alloc([16, 48], 2), local_alloc([16, 48], 2));
    let fetch = |step: I32| {
        let row = step * 16 + arange(16).expand_dims(1);
        let (at, inside) = (row * 48 + arange(48).expand_dims(0), row < rows);
        let (wide, narrow) = (wide[step & 1], narrow[step & 1]);
        async_load((floats + at).masked(inside), wide);
        for (column, width, run) in [(0, 32, 8), (32, 12, 4), (44, 4, 2)] {
            let at = row * 48 + column + arange(width).expand_dims(0);
            async_load(
                (halves + at).masked(inside).contiguous(run),
                subslice(narrow, column, width),
            );
        }
        async_load_commit_group();
    };
    fetch(val(0));
    for step in val(0)..4 {
        fetch(step + 1);
        async_load_wait_group(1);
        async_descriptor_store(copy, narrow[step & 1], (step * 16, 0));
        to.store((step * 16, 0), local_load(wide[step & 1]));
    }
}
