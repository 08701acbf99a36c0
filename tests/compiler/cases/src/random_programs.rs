//! Random chains of operations on tiles of random shapes, to find the layouts that nobody thought of.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use tlx::*;
use tlx_abi::Arch;

use super::array::shape;
use super::{Array, Case, Group, Number};

/// Raise it for a longer search.
const PROGRAMS: u64 = 8;
const STEPS: usize = 14;
const EXTENTS: [usize; 12] = [1, 2, 3, 4, 7, 8, 16, 24, 32, 48, 80, 96];
const MOST_ELEMENTS_OF_A_WARP: usize = 768;

pub fn add(group: &mut Group) {
    for seed in 0..PROGRAMS {
        let body = [program::<i32>, program::<u8>, program::<u64>][seed as usize % 3];
        group.add(&format!("seed_{seed}"), move |case| body(case, seed));
    }
}

/// A tile on the device and on the host.
type Twin<T> = (Tile<T>, Array<T>);

struct Program<'a> {
    case: &'a Case,
    rng: SmallRng,
    warps: usize,
}

fn program<T: Number>(case: &Case, seed: u64) {
    let warps = [4, 3, 8, 1, 4, 6, 8, 2][seed as usize % 8];
    num_warps(warps);
    let mut program = Program { case, rng: SmallRng::seed_from_u64(seed), warps };
    let mut twins = vec![program.input::<T>(), program.input()];
    if warps % 4 == 0 {
        let columns = *[8, 16, 24].choose(&mut program.rng).unwrap();
        let xs = case.whole::<f32>(&[128, columns], 0..=255);
        twins.push((case.as_accumulator(case.load(&xs)).to(), xs.map(Number::cast)));
    }
    let inputs = twins.len();
    while twins.len() < inputs + STEPS {
        let [a, b] = [(); 2].map(|()| twins.choose(&mut program.rng).unwrap());
        let result = program.step(a, b);
        twins.extend(result);
    }
    twins.into_iter().skip(inputs).for_each(|(tile, wanted)| case.expect(tile, wanted));
}

#[tlx::device]
fn add_repeatedly<T: Element>(mut sum: Tile<T>, addend: Tile<T>, count: I32) -> Tile<T> {
    for i in 0..count {
        if i != 1 {
            sum += addend;
        }
    }
    sum
}

impl Program<'_> {
    fn fits(&self, extents: &[usize]) -> bool {
        // Odd extents leave threads with copies, and so with more registers.
        let elements: usize = extents.iter().product();
        elements <= self.warps * MOST_ELEMENTS_OF_A_WARP
            && elements >> elements.trailing_zeros() < 64
    }

    fn input<T: Number>(&mut self) -> Twin<T> {
        loop {
            let rank = self.rng.random_range(1..=3);
            let extents =
                Vec::from_iter((0..rank).map(|_| *EXTENTS.choose(&mut self.rng).unwrap()));
            if self.fits(&extents) {
                return self.case.tile(&extents);
            }
        }
    }

    /// A random part of `whole`, as its origin and its extents.
    fn part(&mut self, whole: Shape) -> (Shape, Shape) {
        let (mut origin, mut extents) = (whole.origin(), whole);
        for axis in 0..whole.len() {
            let extent = *EXTENTS.choose(&mut self.rng).unwrap();
            if extent < whole[axis] {
                let step = *[1, 8, extent].choose(&mut self.rng).unwrap();
                origin[axis] = self.rng.random_range(0..=whole[axis] - extent) / step * step;
                extents[axis] = extent;
            }
        }
        (origin, extents)
    }

    /// One random operation, or `None` if it does not suit the operands.
    fn step<T: Number>(&mut self, (a, xs): &Twin<T>, (b, ys): &Twin<T>) -> Option<Twin<T>> {
        let (rank, (origin, extents)) = (xs.shape.len(), self.part(xs.shape));
        let axis = self.rng.random_range(0..rank);
        match self.rng.random_range(0..12) {
            0 => Some((a.reduce_sum(axis), xs.reduce(axis, T::plus))),
            1 => Some((a.slice(origin, extents), xs.slice(&origin, &extents))),
            2 if rank < 3 => {
                let tile = a.expand_dims(self.rng.random_range(0..=rank));
                Some((tile, xs.reshaped(&tile.shape())))
            }
            3 | 4 if rank > 1 && xs.shape[axis] == 1 => {
                Some((a.squeeze(axis), xs.reshaped(&a.squeeze(axis).shape())))
            }
            5 => {
                let view = local_alloc::<T>(xs.shape, 1)[0];
                local_store(view, *a);
                let (view, wanted) = (view.slice(origin, extents), xs.slice(&origin, &extents));
                Some(match rank {
                    2 => (local_load(local_trans(view)), wanted.transposed()),
                    _ => (local_load(view), wanted),
                })
            }
            6 if self.case.arch == Arch::Sm90a || xs.shape[0] == 128 => {
                (rank == 2 && self.warps.is_multiple_of(4)).then(|| {
                    let small = (*a).min(T::of_int(200)).max(T::of_int(0));
                    let wanted = xs.map(|x| T::of_int(x.int().clamp(0, 200)));
                    (self.case.as_accumulator(small.to()).to(), wanted)
                })
            }
            7..=11 if rank == ys.shape.len() => {
                // Both are cut to shapes that broadcast.
                let cut = |own: Shape, other: Shape| {
                    let extent = |(&own, &other): (&usize, &usize)| {
                        if other == 1 { own } else { own.min(other) }
                    };
                    shape(&Vec::from_iter(own.iter().zip(&*other).map(extent)))
                };
                let (left, right, zero) =
                    (cut(xs.shape, ys.shape), cut(ys.shape, xs.shape), xs.shape.origin());
                let wanted = xs.slice(&zero, &left).plus(&ys.slice(&zero, &right));
                self.fits(&wanted.shape).then(|| {
                    let (a, b) =
                        (a.slice(zero, left).broadcast_to(wanted.shape), b.slice(zero, right));
                    let looped = self.rng.random_ratio(1, 3);
                    (if looped { add_repeatedly(a, b, self.case.scalar(2)) } else { a + b }, wanted)
                })
            }
            _ => None,
        }
    }
}
