//! One tensor, reached through a pointer and through TMA by turns.

use tlx::*;

/// `through` and `at` are one `[16, 32]` tensor, which ends up as three times each element's index.
#[tlx::kernel]
pub fn triple(through: Desc<i32>, at: Ptr<i32>) {
    let index = arange(16).expand_dims(1) * 32 + arange(32).expand_dims(0);
    let staged = Ring::new(local_alloc([16, 32], 1), 1);
    (at + index).store(index);
    fence_gpu();
    task_barrier();
    staged.producer().claim().load(through, (0, 0));
    through.store((0, 0), local_load(*staged.consumer().wait()) + index);
    fence_gpu();
    task_barrier();
    (at + index).store((at + index).load() + index);
}

/// It ends up as twice each index. Only an atomic on `word` orders the copy behind the stores.
#[tlx::kernel]
pub fn double(through: Desc<i32>, at: Ptr<i32>, word: Ptr<i32>) {
    let index = arange(16).expand_dims(1) * 32 + arange(32).expand_dims(0);
    let staged = Ring::new(local_alloc([16, 32], 1), 1);
    (at + index).store(index);
    let _ = atomic_add(word.ordered(MemoryOrder::AcqRel), 1);
    staged.producer().claim().load(through, (0, 0));
    through.store((0, 0), local_load(*staged.consumer().wait()) + index);
}
