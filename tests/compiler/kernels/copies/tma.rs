use tlx::*;

/// Each CTA combines its own tile with one layer of `integers` for each reduction, and with `floats`.
#[tlx::kernel]
pub fn reductions(tiles: Ptr<i32>, integers: Desc<i32>, floats: Desc<f32>, halves: Desc<f16>) {
    use StoreReduce::*;
    let within = arange(8).expand_dims(1) * 64 + arange(64).expand_dims(0);
    let tile = (tiles + program_id(0) * 512 + within).load();
    for (layer, kind) in [Add, Min, Max, And, Or, Xor].into_iter().enumerate() {
        integers.store_reduce(kind).store((layer, 0, 0), tile);
    }
    floats.store_reduce(Add).store((0, 0), tile.to());
    halves.store_reduce(Max).store((0, 0), tile.to());
}

/// Copies a tile, with every hint that there is.
#[tlx::kernel]
pub fn hints(from: Desc<f32>, to: Desc<f32>) {
    let (first, last) = (EvictionPolicy::EvictFirst, EvictionPolicy::EvictLast);
    async_descriptor_prefetch_tensor(from.eviction_policy(last), (0, 0));
    let tiles = Ring::new(local_alloc([16, 64], 1), 1);
    tiles.producer().load(from.eviction_policy(first), (0, 0));
    tiles.consumer().wait().store(to.eviction_policy(last), (0, 0));
}

/// Each CTA takes every `num_programs`-th sequence of rows, of 1 to 16, and writes one more than
/// each element. Only the descriptors keep it from the next sequence.
#[tlx::kernel]
pub fn built_descriptors(
    workspace: Ptr<u8>,
    from: Ptr<f32>,
    to: Ptr<f16>,
    starts: Ptr<i32>,
    count: I32,
) {
    let source = allocate_tensor_descriptor(workspace, 1)[0];
    let targets = allocate_tensor_descriptor(workspace, 2);
    let tiles = Ring::new(local_alloc::<f32>([16, 64], 2), 1);
    let sequences = || (program_id(0)..count).step_by(num_programs(0));
    async_tasks(|| {
        async_task("load").warps(1).run(|| {
            let (mut tiles, mut loaded) = (tiles.producer(), tiles.consumer());
            for sequence in sequences() {
                let start = (starts + sequence).load();
                let rows = (starts + sequence + 1).load() - start;
                let slot = tiles.acquire();
                let target = targets[slot.index()];
                make_tensor_descriptor(target, to + start * 64, (1, rows, 64), (64, 64, 1));
                slot.load(
                    make_tensor_descriptor(source, from + start * 64, (rows, 64), (64, 1)),
                    (0, 0),
                );
                // The load must finish before its descriptor is replaced.
                let _ = loaded.wait();
            }
        });
        async_task("store").run(|| {
            let mut tiles = tiles.consumer();
            for _ in sequences() {
                let slot = tiles.wait();
                let target = reinterpret_tensor_descriptor(targets[slot.index()]);
                target.store((0, 0, 0), (local_load(*slot) + 1.0).to());
                slot.release();
            }
        });
    });
}

/// Writes out boxes of 1, 4 and 5 axes, one after another.
#[tlx::kernel]
pub fn ranks(line: Desc<f32>, box_of_4: Desc<f32>, box_of_5: Desc<f32>, out: Ptr<f32>) {
    let tiles =
        (local_alloc([8], 1), local_alloc([2, 1, 2, 4], 1), local_alloc([2, 2, 1, 2, 4], 1));
    let tiles = Ring::new(tiles, 1);
    tiles
        .producer()
        .claim()
        .load((line, box_of_4, box_of_5), ((4,), (1, 2, 0, 4), (1, 0, 2, 1, 4)));
    let slot = tiles.consumer().wait();
    for (view, start, length) in [(slot.0, 0, 8), (slot.1, 8, 16), (slot.2, 24, 32)] {
        async_store(out + start, local_reshape(view, [length]), view.bytes());
    }
}
