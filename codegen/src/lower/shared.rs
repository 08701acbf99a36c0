//! Moves tiles between registers and shared memory, by the widest accesses that the layouts allow.

use std::collections::HashMap;

use tlx_ir::{Dtype, Shape, Value, View};

use super::{Lowering, Registers};
use crate::layout::{Cell, Digit, Distribution, FRAGMENT, Layout, RegisterLayout, SharedLayout};
use crate::llvm::{Arithmetic, V};

/// One instruction's worth of a tile.
pub(super) struct Transfer<'c> {
    pub address: V<'c>,
    /// Indices into the tile's registers, in the order of the instruction's operands.
    pub registers: Vec<usize>,
}

impl<'c> Lowering<'_, 'c> {
    pub(super) fn load_shared(&self, view: View, result: Value) -> Registers<'c> {
        let (e, dtype, layout) = (self.e, self.dtype(result), self.program.layout(result));
        let matrices = self.matrix_cell(view, &layout);
        let mut tile = vec![None; layout.register.size()];
        for Transfer { address, registers } in self.transfers(view, &layout, matrices) {
            let elements = if matrices.is_some() {
                e.to_elements(&self.load_matrices(address, view.transposed), dtype)
            } else {
                let count = registers.len();
                e.elements(e.load(e.repeated(e.ty(dtype), count), address, count * dtype.bytes()))
            };
            registers.into_iter().zip(elements).for_each(|(at, element)| tile[at] = Some(element));
        }
        tile.into_iter().map(|element| element.expect("transfers cover the tile")).collect()
    }

    /// Four matrices of 8 x 8 elements of 16 bits, as a word of each.
    pub(super) fn load_matrices(&self, address: V<'c>, transposes: bool) -> Vec<V<'c>> {
        let (e, name) = (self.e, matrix_instruction("ld", transposes));
        e.elements(e.call(&name, e.structure(&[e.ty(Dtype::I32); 4]), &[address]))
    }

    pub(super) fn store_shared(&self, view: View, tile: Value) {
        let (e, dtype, layout) = (self.e, self.dtype(tile), self.program.layout(tile));
        let matrices = self.matrix_cell(view, &layout);
        e.when(self.holds_first_copy(&layout), || {
            for Transfer { address, registers } in self.transfers(view, &layout, matrices) {
                let elements = Vec::from_iter(registers.iter().map(|&at| self.tile(tile)[at]));
                match matrices {
                    Some(_) => {
                        let operands = [vec![address], e.to_words(&elements, dtype)].concat();
                        e.run(&matrix_instruction("st", view.transposed), &operands);
                    }
                    None => e.store(address, e.vector(&elements), elements.len() * dtype.bytes()),
                }
            }
        });
    }

    /// Neighbours in a row that have the same index come in one access.
    pub(super) fn gather(&self, view: View, indices: Value, axis: usize) -> Registers<'c> {
        let (e, buffer) = (self.e, &self.kernel.buffers[view.buffer]);
        let (dtype, last) = (buffer.dtype, buffer.shape.len() - 1);
        let is_whole = |&run: &usize| {
            run <= self.program.layout(indices).run()
                && run * dtype.bytes() <= 16
                && [view.origin[last], buffer.shape[last]].iter().all(|it| it.is_multiple_of(run))
                && self.tile(indices).chunks(run).all(|same| same.iter().all(|it| *it == same[0]))
        };
        let along_rows = axis != last && !view.transposed;
        let run = [16, 8, 4, 2].into_iter().filter(|_| along_rows).find(is_whole).unwrap_or(1);
        let load = |address| match run {
            1 => vec![e.load(e.ty(dtype), address, dtype.bytes())],
            _ => e.elements(e.load(e.repeated(e.ty(dtype), run), address, run * dtype.bytes())),
        };
        self.indexed_addresses(view, indices, axis)
            .into_iter()
            .step_by(run)
            .flat_map(load)
            .collect()
    }

    pub(super) fn scatter(&self, view: View, tile: Value, indices: Value, axis: usize) {
        self.e.when(self.acts_for(tile), || {
            let addresses = self.indexed_addresses(view, indices, axis);
            for (address, &element) in addresses.into_iter().zip(self.tile(tile)) {
                self.e.store(address, element, self.dtype(tile).bytes());
            }
        });
    }

    /// An index outside the view, which the simulator reports, counts as its last.
    fn indexed_addresses(&self, view: View, indices: Value, axis: usize) -> Vec<V<'c>> {
        let (e, layout) = (self.e, self.program.layout(indices));
        let memory = SharedLayout::of(&self.kernel.buffers[view.buffer]);
        let (mut own, extent) =
            (self.coordinates(&layout.thread, layout.shape.len()), view.shape()[axis]);
        Vec::from_iter(layout.registers().zip(self.tile(indices)).map(|(at, &index)| {
            own[axis] = e.select(e.below(index, extent), index, e.i32(extent - 1));
            self.shared_address(view, &memory, own.clone(), at.with(axis, 0))
        }))
    }

    /// What `ldmatrix` and `stmatrix` move as one element, if the tile is made of their fragments.
    fn matrix_cell(&self, view: View, layout: &RegisterLayout) -> Option<Cell> {
        let buffer = &self.kernel.buffers[view.buffer];
        let (cell, chunk) = match buffer.dtype.bytes() {
            1 if view.transposed => (Cell::BYTES_OF_A_COLUMN, 16),
            1 => (Cell::BYTES_OF_A_ROW, 16),
            _ if buffer.dtype.is_half() => (Cell::ELEMENT, 8),
            _ => return None,
        };
        let fits = matches!(*layout.shape, [_, columns] if columns % (16 * cell.0[1]) == 0)
            && layout.shape[0].is_multiple_of(16 * cell.0[0])
            && *layout == Distribution::fragments_of(self.place.warps, cell).of(layout.shape)
            && !layout.has_copies()
            && view.origin[1].is_multiple_of(chunk)
            && buffer.shape[1].is_multiple_of(chunk);
        fits.then_some(cell)
    }

    pub(super) fn transfers(
        &self,
        view: View,
        layout: &RegisterLayout,
        matrices: Option<Cell>,
    ) -> Vec<Transfer<'c>> {
        let memory = SharedLayout::of(&self.kernel.buffers[view.buffer]);
        let corners = Vec::from_iter(layout.registers());
        let (threads, parts): (Layout, Vec<(Shape, Vec<usize>)>) = if let Some(cell) = matrices {
            let [height, width] = cell.0.map(|extent| FRAGMENT * extent);
            let is_corner =
                |at: &Shape| at[0].is_multiple_of(height) && at[1].is_multiple_of(width);
            let parts =
                corners.into_iter().filter(is_corner).map(|at| (at, layout.fragment(at, cell)));
            (matrix_rows(view, cell, Digit::new(self.place.warps, 0, height)), parts.collect())
        } else {
            let offsets = |&corner: &Shape| self.thread_offsets(view, &layout.thread, corner);
            let run =
                longest_run(&Vec::from_iter(corners.iter().map(offsets)), memory.element_bytes);
            let starts = (0..corners.len()).step_by(run);
            (layout.thread.clone(), starts.map(|i| (corners[i], (i..i + run).collect())).collect())
        };
        let mut address_of = self.addresser(view, threads);
        let transfer = |(corner, registers): (Shape, Vec<usize>)| Transfer {
            address: address_of(corner, registers.len() * memory.element_bytes),
            registers,
        };
        parts.into_iter().map(transfer).collect()
    }

    /// Where each of the task's `threads` lies from `corner`, in bytes from the start of the stage.
    fn thread_offsets(&self, view: View, threads: &Layout, corner: Shape) -> Vec<usize> {
        let memory = SharedLayout::of(&self.kernel.buffers[view.buffer]);
        let at = |thread| view.origin.plus(view.orient(threads.apply(thread, corner)));
        (0..self.threads()).map(|thread| memory.offset(at(thread))).collect()
    }

    /// Gives the running thread's address for each access by `threads`, from its corner and its bytes.
    pub(super) fn addresser(
        &self,
        view: View,
        threads: Layout,
    ) -> impl FnMut(Shape, usize) -> V<'c> {
        self.addresser_through(view, threads, |base| base)
    }

    /// The same, where each base, to which accesses add constants, first passes through `hold`.
    pub(super) fn addresser_through(
        &self,
        view: View,
        threads: Layout,
        hold: impl Fn(V<'c>) -> V<'c>,
    ) -> impl FnMut(Shape, usize) -> V<'c> {
        let memory = SharedLayout::of(&self.kernel.buffers[view.buffer]);
        // Accesses whose offsets differ by one constant in every thread share an address register.
        let mut bases: HashMap<Vec<usize>, (V<'c>, usize)> = HashMap::new();
        let (e, mut origin) = (self.e, None::<(V<'c>, Vec<usize>)>);
        move |corner, bytes| {
            let offsets = self.thread_offsets(view, &threads, corner);
            self.count_conflicts(view.buffer, &offsets, bytes);
            let pattern = offsets.iter().map(|offset| offset.wrapping_sub(offsets[0])).collect();
            let compute = || {
                let flipped = origin.as_ref().and_then(|(offset, known)| {
                    let flips = flips_between(known, &offsets, memory.swizzle_mask())?;
                    // Each is one instruction from the first. Lifted out of a loop, each is a register.
                    Some((e.with(Arithmetic::Xor, e.pin(&[*offset])[0], flips), known[0] ^ flips))
                });
                let (offset, first) = flipped.unwrap_or_else(|| {
                    let own = self.coordinates(&threads, corner.len());
                    let offset = self.shared_offset(view, &memory, own, corner);
                    origin = Some((offset, offsets.clone()));
                    (offset, offsets[0])
                });
                (hold(e.offset(self.shared, Dtype::U8, offset)), first)
            };
            let (base, first) = *bases.entry(pattern).or_insert_with(compute);
            e.offset_bytes(base, offsets[0].wrapping_sub(first))
        }
    }

    pub(super) fn shared_address(
        &self,
        view: View,
        memory: &SharedLayout,
        coordinates: Vec<V<'c>>,
        corner: Shape,
    ) -> V<'c> {
        self.e.offset(self.shared, Dtype::U8, self.shared_offset(view, memory, coordinates, corner))
    }

    /// [`SharedLayout::offset`], computed at run time for `coordinates` from `corner`, plus the stage's.
    fn shared_offset(
        &self,
        view: View,
        memory: &SharedLayout,
        mut coordinates: Vec<V<'c>>,
        corner: Shape,
    ) -> V<'c> {
        let e = self.e;
        if view.transposed {
            coordinates.reverse();
        }
        let corner = view.origin.plus(view.orient(corner));
        let plain = memory.elements.places().fold(e.i32(0), |sum, (place, digit)| {
            let along = e.with(Arithmetic::Add, coordinates[digit.axis], corner[digit.axis]);
            let value = self.digit(along, digit.stride, digit.radix);
            e.add(sum, e.with(Arithmetic::Mul, value, place * memory.element_bytes))
        });
        let flips =
            e.with(Arithmetic::And, e.with(Arithmetic::LShr, plain, 3), memory.swizzle_mask());
        e.add(self.stage_offset(view, 1), e.binary(Arithmetic::Xor, plain, flips))
    }
}

/// Each lane gives the address of one row of one of a fragment's four 8 x 8 matrices. `warps` is the
/// digit that sets the warps apart.
pub(super) fn matrix_rows(view: View, Cell([height, width]): Cell, warps: Digit) -> Layout {
    let rows = Digit::new(8, view.transposed.into(), 1);
    Layout::from_iter([rows, Digit::new(2, 0, 8 * height), Digit::new(2, 1, 8 * width), warps])
}

fn matrix_instruction(verb: &str, transposes: bool) -> String {
    let trans = if transposes { ".trans" } else { "" };
    format!("nvvm.{verb}matrix.sync.aligned.m8n8.x4{trans}.b16.p3")
}

/// The swizzle's bits that turn each thread's offset in `from` into that in `to`, up to a constant.
fn flips_between(from: &[usize], to: &[usize], swizzle_mask: usize) -> Option<usize> {
    let flips = (from[0] ^ to[0]) & swizzle_mask;
    let distance = |thread: usize| to[thread].wrapping_sub(from[thread] ^ flips);
    (0..from.len()).all(|thread| distance(thread) == distance(0)).then_some(flips)
}

/// The most neighbouring registers that always lie together and aligned, given the offset of each
/// register in each thread.
fn longest_run(offsets: &[Vec<usize>], element_bytes: usize) -> usize {
    let together = |run: &[Vec<usize>]| {
        run[0].iter().enumerate().all(|(thread, &first)| {
            first.is_multiple_of(run.len() * element_bytes)
                && run.iter().enumerate().all(|(i, next)| next[thread] == first + i * element_bytes)
        })
    };
    let fits = |&run: &usize| {
        run * element_bytes <= 16
            && offsets.len().is_multiple_of(run)
            && offsets.chunks(run).all(together)
    };
    [16, 8, 4, 2].into_iter().find(fits).unwrap_or(1)
}
