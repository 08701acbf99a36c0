//! Device indices that collide, or leave their array.

use tlx::*;
use tlx_runtime::{Arch, Device, Rule, SimulationErrorKind as Kind, SimulatorOptions};

use crate::{RACE, SIDE, Subject};

const BOUNDS: &[Kind] = &[Kind::Rule(Rule::Bounds)];

fn counted(step: usize) -> Vec<f32> {
    Vec::from_iter((0..SIDE).map(|at| (at / step) as f32))
}

/// Two elements go to each place, with values that change every `step` elements.
#[tlx::kernel]
fn halves(step: &usize, in_shared: &bool, out: Ptr<f32>) {
    let (places, values) = (arange(2 * SIDE) / 2, (arange(2 * SIDE) / *step).to::<f32>());
    if *in_shared {
        let halved = local_alloc([SIDE], 1)[0];
        local_scatter(halved, values, places, 0);
        (out + arange(SIDE)).store(local_load(halved));
    } else {
        (out + places).store(values);
    }
}

#[test]
fn lanes_that_store_different_values_to_one_place() {
    for (in_shared, place) in [(false, "global memory"), (true, "`halved`")] {
        Subject::new(Arch::Sm90a, halves(&2, &in_shared)).gives(&counted(1));
        Subject::new(Arch::Sm90a, halves(&1, &in_shared))
            .is_reported(&[RACE], &["stores different values", place]);
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Use {
    Stage,
    TensorStage,
    Part,
    Barrier,
    NamedBarrier,
    Gather,
    Scatter,
    BulkSize,
}

/// Makes one use of an index that only the device knows, where 0 and 1 would fit.
#[tlx::kernel]
fn indexed(what: &Use, index: &i32, out: Ptr<f32>) {
    let (j, lanes) = (program_id(0) + *index, arange(SIDE));
    let (own, next) = (local_alloc::<f32>([SIDE], 2), local_alloc::<f32>([SIDE], 1));
    local_store(next[0], lanes.to());
    local_store(own[0], zeros([SIDE]));
    match what {
        Use::Stage => local_store(own[j], zeros([SIDE])),
        Use::TensorStage => {
            let sums = tmem_alloc::<f32>([128, 32], 2);
            local_store(sums[j], zeros([128, 32]));
        }
        Use::Part => {
            let rows = local_alloc::<f16>([128, SIDE], 2);
            local_store(rows[0].part(0, 2, j), zeros([64, SIDE]));
        }
        Use::Barrier => {
            let (full, empty) = (alloc_barriers(2, 1), alloc_barriers(2, 1));
            barrier_arrive(full[j]);
            barrier_arrive(empty[0]);
        }
        Use::NamedBarrier => {
            let turns = alloc_named_barriers(2, 128);
            named_barrier_wait(turns[j]);
        }
        Use::Gather => (out + SIDE + lanes).store(local_gather(own[0], lanes / 2 + j * 32, 0)),
        Use::Scatter => local_scatter(own[0], zeros([32]), arange(32) + j * 32, 0),
        Use::BulkSize => async_store(out + SIDE, own[0], j * 128 + 128),
    }
    async_descriptor_store_wait(0);
    (out + lanes).store(local_load(next[0]));
}

#[test]
fn a_device_index_outside_its_array() {
    for (what, phrases) in [
        (Use::Stage, ["`own` has 2 stages here, and no stage", "local_store(own[j]"]),
        (Use::TensorStage, ["`sums` has 2 stages", "local_store(sums[j]"]),
        (Use::Part, ["`rows` has 2 parts", "rows[0].part(0, 2, j)"]),
        (Use::Barrier, ["`full` has 2 barriers", "barrier_arrive(full[j]"]),
        (Use::NamedBarrier, ["`turns` has 2 barriers", "named_barrier_wait(turns[j]"]),
        (Use::Gather, ["`own` has 64 elements", "local_gather(own[0]"]),
        (Use::Scatter, ["`own` has 64 elements", "local_scatter(own[0]"]),
        (Use::BulkSize, ["`own` has 256 bytes", "async_store(out"]),
    ] {
        let subject = |index| Subject::new(Arch::Sm100a, indexed(&what, &index));
        subject(1).gives(&counted(1));
        for index in [2, -2] {
            subject(index).is_reported(BOUNDS, &phrases);
        }
    }
    // Its offset in bytes wraps around to the first stage.
    Subject::new(Arch::Sm90a, indexed(&Use::Stage, &(1 << 24))).is_reported(BOUNDS, &["`own`"]);
}

#[test]
fn without_the_rule_a_gather_still_stays_in_its_view() {
    #[tlx::kernel]
    fn overrun(out: Ptr<f32>) {
        let (lanes, own) = (arange(SIDE), local_alloc::<f32>([SIDE], 2)[0]);
        local_store(own, lanes.to());
        (out + lanes).store(local_gather(own, lanes * 2 - 2, 0));
    }
    let lax = SimulatorOptions::default().allow(Rule::Bounds);
    let out = Subject::new(Arch::Sm90a, overrun()).run(&Device::simulator_with(Arch::Sm90a, lax));
    let expected = (0..SIDE).map(|at| (2 * at).wrapping_sub(2).min(SIDE - 1) as f32);
    assert_eq!(out.unwrap()[..SIDE], Vec::from_iter(expected));
}

/// A cursor over 3 stages that goes back to 0 at `end`, in an inner loop that goes on from the last.
#[tlx::kernel]
fn cursor(end: &usize, spelling: &usize, out: Ptr<f32>) {
    let (ring, mut slot) = (local_alloc::<f32>([SIDE], 3), val(0));
    for _ in 0..program_id(0) + 2 {
        for _ in 0..program_id(0) + 2 {
            local_store(ring[slot], arange(SIDE).to());
            let next = slot + 1;
            slot = match spelling {
                0 => select(next.eq(*end), 0, next),
                1 => select(slot.eq(*end as i32 - 1), 0, next),
                _ => select(slot + 1 < *end, next, 0),
            };
        }
    }
    (out + arange(SIDE)).store(local_load(ring[2]));
}

#[tlx::kernel]
fn sweep(end: &usize, out: Ptr<f32>) {
    let ring = local_alloc::<f32>([SIDE], 3);
    for slot in val(0)..*end {
        local_store(ring[2 - slot], arange(SIDE).to());
    }
    (out + arange(SIDE)).store(local_load(ring[2]));
}

#[test]
fn only_an_index_that_is_proven_to_fit_goes_unchecked() {
    let kernels: [fn(&usize) -> _; 4] =
        [|end| cursor(end, &0), |end| cursor(end, &1), |end| cursor(end, &2), sweep];
    for kernel in kernels {
        let sound = Subject::new(Arch::Sm90a, kernel(&3));
        assert!(!sound.gives(&counted(1)).0.ptx.contains("tlx.bounds"));
        for end in [4, 1000] {
            Subject::new(Arch::Sm90a, kernel(&end)).is_reported(BOUNDS, &["`ring`", "no stage"]);
        }
    }
}
