//! Loads and stores through pointers.

use tlx::*;

use super::case::offsets;
use super::{Array, Case, Group, Number};

pub fn add(group: &mut Group) {
    group.add("masks", |case| {
        masks::<bool>(case, &[200]);
        masks::<u8>(case, &[7, 24]);
        masks::<f16>(case, &[24, 16]);
        masks::<bf16>(case, &[7]);
        masks::<f32>(case, &[2, 3, 80]);
        masks::<u64>(case, &[96, 1]);
    });
    group.add("runs", |case| {
        runs::<bool>(case, &[4096], 16);
        runs::<u8>(case, &[7, 96], 32);
        runs::<f16>(case, &[24, 16], 2);
        runs::<f32>(case, &[2, 3, 80], 4);
        runs::<u64>(case, &[96, 4], 4);
    });
    group.add("widest_runs", |case| {
        runs::<bf16>(case, &[32, 64], 8);
        ["ld.global.v4.b32", "st.global.v4.b32"].into_iter().for_each(|it| case.shows(it));
        case.lacks("through shared memory");
    });
    group.add("runs_in_other_layouts", runs_in_other_layouts);
    group.add("offset_types", offset_types);
    group.add("scalars", scalars);
    group.add("grid", grid);
}

/// The tensors end at a third of the tile, so a masked-out access would be out of bounds.
fn masks<T: Number>(case: &Case, shape: &[usize]) {
    let index = offsets(shape);
    let ((other, others), (mask, flags)) = (case.tile::<T>(shape), case.tile::<bool>(shape));
    let length = others.elements.len() / 3;
    let (mask, memory) = (mask & index.lt(case.scalar(length as i32)), case.any::<T>(&[length]));
    let holds = |i: usize| i < length && flags.elements[i];

    let loaded =
        |at: Shape| if holds(at[0]) { memory.elements[at[0]] } else { others.elements[at[0]] };
    let wanted = Array::from_fn(&[others.elements.len()], loaded).reshaped(shape);
    case.expect((case.pointer(&memory) + index).load_masked(mask, other), wanted);

    let stored =
        |at: Shape| if holds(at[0]) { others.elements[at[0]] } else { memory.elements[at[0]] };
    let to: Ptr<T> = case.changing(&memory, Array::from_fn(&[length], stored));
    (to + index).store_masked(other, mask);
}

/// The tensors end within the tile, at the end of a run.
fn runs<T: Number>(case: &Case, shape: &[usize], run: usize) {
    let ((tile, values), index) = (case.tile::<T>(shape), offsets(shape));
    let length = (values.elements.len() / 3).next_multiple_of(run);
    let (inside, memory) = (index.lt(case.scalar(length as i32)), case.any::<T>(&[length]));
    let padded = values.map(|_| T::of_bits(0)).reshaped(&[values.elements.len()]);
    let loaded = (case.pointer(&memory) + index).masked(inside).contiguous(run).load();
    case.expect(loaded, padded.patched(&[0], &memory).reshaped(shape));

    let stored = Array::from_fn(&[length], |at| values.elements[at[0]]);
    (case.output::<Ptr<T>, T>(stored) + index).masked(inside).contiguous(run).store(tile);
}

/// An access moves only what one thread holds of a run: a pair, and then one element.
fn runs_in_other_layouts(case: &Case) {
    let (memory, index) = (case.any::<f32>(&[64, 24]), offsets(&[64, 24]));
    for stride in [2, 1] {
        let layout = Layout::new().along(1, 4, stride).along(0, 32, 1);
        let tile = require_layout((case.pointer(&memory) + index).contiguous(4).load(), &layout);
        (case.output::<Ptr<f32>, f32>(memory.clone()) + index).contiguous(4).store(tile);
    }
    case.lacks("global.v4");
    case.lacks("through shared memory");
}

/// Signed offsets go backwards, and unsigned ones with the top bit set go forwards.
fn offset_types(case: &Case) {
    let memory = case.any::<f32>(&[256]);
    let (base, indices) = (case.pointer(&memory), case.whole::<i32>(&[160], 0..=255));
    let (index, wanted) = (case.load(&indices), indices.map(|i| memory.elements[i as usize]));
    case.expect((base + index.to::<u8>()).load(), wanted.clone());
    case.expect((base + index.to::<u64>()).load(), wanted.clone());
    case.expect((base + case.scalar(300) + (index - 300)).load(), wanted.clone());
    let far = 3i64 << 30;
    case.expect((base + case.scalar(-far) + (index.to::<u32>() + far)).load(), wanted.clone());
    case.expect((base + case.scalar(far as u32) + (index.to::<i64>() - far)).load(), wanted);

    let (rows, columns) = (arange(16).expand_dims(1), arange(8).expand_dims(0));
    let transposed = memory.reshaped(&[16, 16]).slice(&[0, 0], &[8, 16]).transposed();
    case.expect((base + rows + columns * 16).load(), transposed);
}

fn scalars(case: &Case) {
    let memory = case.any::<i64>(&[4]);
    let (base, [yes, no]) = (case.pointer(&memory), [true, false].map(|flag| case.scalar(flag)));
    case.expect_scalar((base + 3).load(), memory.elements[3]);
    case.expect_scalar((base + 1).load_masked(yes, 7), memory.elements[1]);
    case.expect_scalar((base + 1000).load_masked(no, 7), 7);
    case.expect(
        base.load_masked(arange(24).lt(9), 7),
        Array::from_fn(&[24], |at| if at[0] < 9 { memory.elements[0] } else { 7 }),
    );

    let to: Ptr<i64> = case.changing(&memory, memory.patched(&[1], &Array::from_fn(&[3], |_| 5)));
    to.store_masked(5, no);
    (to + 1).store_masked(5, yes);
    (to + 2 + arange(2)).store(5);
    fence_gpu();
    fence_system();
}

fn grid(case: &Case) {
    case.grid.set([5, 3, 2]);
    let wanted = Array::from_fn(&[2, 3, 5], |at| (at[0] * 100 + at[1] * 10 + at[2]) as i32 + 2000);
    let [x, y, z] = [0, 1, 2].map(program_id);
    let place = (z * num_programs(1) + y) * num_programs(0) + x;
    let to: Ptr<i32> = case.output(wanted);
    (to + place).store(num_programs(2) * 1000 + z * 100 + y * 10 + x);
}
