use std::ops::Range;

use super::bus::Place;
use super::step::Step;
use super::undefined::RegisterBytes;
use crate::error::{Result, ensure};
use crate::numeric::{Format, Lanes, Reduction, Type, each_lane, load, low_mask, store};
use crate::program::{Atomic, MatrixTransfer, Reg, Transfer};

/// The most that one thread moves at once.
const WIDEST_ACCESS: usize = 32;

impl Step<'_, '_> {
    pub fn load(&mut self, Transfer { address, element, registers }: &Transfer) -> Result<()> {
        let len = element.bytes() * registers.len();
        for lane in each_lane(self.lanes) {
            self.act_as(lane);
            let (place, size) = (self.place(*address, lane, len)?, element.bytes());
            let bytes = self.fetch(place, len)?;
            for (index, (&register, part)) in registers.iter().zip(bytes.chunks(size)).enumerate() {
                let value = if element.paired { load(part) } else { element.extend(load(part)) };
                self.warp.registers.row_mut(register)[lane] = value;
                self.note_loaded(
                    place,
                    index * size,
                    size,
                    RegisterBytes { register, lane, at: 0 },
                );
            }
            self.use_flag(place, true, false);
        }
        Ok(())
    }

    pub fn store(&mut self, Transfer { address, element, registers }: &Transfer) -> Result<()> {
        let len = element.bytes() * registers.len();
        self.require_defined(address.base)?;
        for lane in each_lane(self.lanes) {
            let mut bytes = [0; WIDEST_ACCESS];
            for (&register, part) in registers.iter().zip(bytes.chunks_mut(element.bytes())) {
                store(part, self.read(register, lane));
            }
            self.act_as(lane);
            let (place, size) = (self.place(*address, lane, len)?, element.bytes());
            self.deposit(place, &bytes[..len])?;
            for (index, &register) in registers.iter().enumerate() {
                self.note_stored(
                    place,
                    index * size,
                    size,
                    RegisterBytes { register, lane, at: 0 },
                )?;
            }
            self.use_flag(place, false, true);
        }
        Ok(())
    }

    pub fn atomic(&mut self, atomic: &Atomic) -> Result<()> {
        let Atomic { address, element, operation, outputs, values, swap } = atomic;
        let len = element.bytes() * values.len();
        self.require_defined(address.base)?;
        for lane in each_lane(self.lanes) {
            let place = self.place(*address, lane, len)?;
            self.act_as(lane);
            let old = self.fetch(place, len)?;
            let found = self.loaded_cause(place, 0, len);
            let kept = found.clone().filter(|_| *operation != Reduction::Exchange);
            let taint = values.iter().find_map(|&value| self.taint(value, 1 << lane));
            let mut new = old;
            // Only global memory flushes subnormals.
            let flushes = *element == Type::F32 && matches!(place, Place::Global(_));
            let flush = |bits| if flushes { Format::F32.flush(bits) } else { bits };
            for (&value, part) in values.iter().zip(new.chunks_mut(element.bytes())) {
                let (value, swap) = (self.read(value, lane), self.read(*swap, lane));
                store(
                    part,
                    flush(operation.apply(*element, flush(load(part)), flush(value), swap)),
                );
            }
            // A failed attempt on a lock is no progress.
            let changes = self.bus.cluster.changes;
            self.deposit(place, &new[..len])?;
            if new == old {
                self.bus.cluster.changes = changes;
                // Its holder may be a lane that waits for these at the end of their loop.
                self.warp.joins.retain(|_| *operation != Reduction::CompareAndSwap);
            }
            self.define_stored(place, 0, len, taint.or(kept.map(|cause| (1 << lane, cause))))?;
            self.use_flag(place, !outputs.is_empty(), true);
            for (&output, part) in outputs.iter().zip(old.chunks(element.bytes())) {
                self.warp.registers.row_mut(output)[lane] = load(part);
                found.iter().for_each(|it| self.warp.definitions.undefine(output, 1 << lane, it));
            }
        }
        Ok(())
    }

    pub fn load_matrices(&mut self, transfer: &MatrixTransfer) -> Result<()> {
        let rows = self.matrix_rows(transfer)?;
        for (&register, rows) in transfer.registers.iter().zip(rows.chunks(8)) {
            let mut matrix = [[0; 16]; 8];
            for (row, &place) in matrix.iter_mut().zip(rows) {
                row.copy_from_slice(self.bus.read(place, 16)?);
            }
            self.write(register, |lane| {
                let [low, high] = fragment(lane, transfer.transposed)
                    .map(|(row, column)| load(&matrix[row][2 * column..][..2]));
                high << 16 | low
            });
            if self.bus.check().undefined_input().is_some() {
                for (part, row, column) in halves(register, transfer.transposed) {
                    self.note_loaded(rows[row], 2 * column, 2, part);
                }
            }
        }
        Ok(())
    }

    pub fn store_matrices(&mut self, transfer: &MatrixTransfer) -> Result<()> {
        let rows = self.matrix_rows(transfer)?;
        for (&register, rows) in transfer.registers.iter().zip(rows.chunks(8)) {
            let mut matrix = [[0; 16]; 8];
            for (lane, &pair) in self.warp.registers.row(register).iter().enumerate() {
                let halves = [pair & low_mask(16), pair >> 16];
                for ((row, column), half) in
                    fragment(lane, transfer.transposed).into_iter().zip(halves)
                {
                    store(&mut matrix[row][2 * column..][..2], half);
                }
            }
            for (row, &place) in matrix.iter().zip(rows) {
                self.bus.store(place, row)?;
            }
            if self.warp.definitions.holes(register) != 0 {
                for (part, row, column) in halves(register, transfer.transposed) {
                    self.note_stored(rows[row], 2 * column, 2, part)?;
                }
            }
        }
        Ok(())
    }

    /// Lane `8 * m + r` holds the address of row `r` of matrix `m`.
    fn matrix_rows(&self, transfer: &MatrixTransfer) -> Result<Vec<Place>> {
        self.require_full_warp()?;
        let row = |lane| self.shared_address(transfer.address, lane, 16).map(Place::Shared);
        (0..8 * transfer.registers.len()).map(row).collect()
    }

    pub fn require_full_warp(&self) -> Result<()> {
        let lanes = self.lanes;
        ensure!(
            lanes == Lanes::MAX,
            Undefined,
            "this needs all 32 lanes, but only {lanes:#010x} are left"
        );
        Ok(())
    }

    #[inline]
    fn use_flag(&self, place: Place, reads: bool, writes: bool) {
        if let Some((region, address)) = place.checked() {
            self.bus.check().use_flag(region, address, reads, writes);
        }
    }

    #[inline]
    fn fetch(&self, place: Place, len: usize) -> Result<[u8; WIDEST_ACCESS]> {
        let mut bytes = [0; WIDEST_ACCESS];
        bytes[..len].copy_from_slice(match self.local_range(place, len)? {
            Some(range) => &self.warp.local[range],
            None => self.bus.read(place, len)?,
        });
        Ok(bytes)
    }

    #[inline]
    fn deposit(&mut self, place: Place, bytes: &[u8]) -> Result<()> {
        match self.local_range(place, bytes.len())? {
            Some(range) => self.warp.local[range].copy_from_slice(bytes),
            None => self.bus.store(place, bytes)?,
        }
        Ok(())
    }

    #[inline]
    fn local_range(&self, place: Place, len: usize) -> Result<Option<Range<usize>>> {
        let Place::Local { lane, offset } = place else { return Ok(None) };
        let (size, offset) = (self.bus.launch.kernel.local_bytes, offset as usize);
        if offset + len > size {
            return Err(self.bus.out_of_bounds(place, len));
        }
        Ok(Some(lane * size + offset..lane * size + offset + len))
    }
}

/// The row and column, in memory, of the two elements of an 8x8 matrix that a lane holds.
fn fragment(lane: usize, transposed: bool) -> [(usize, usize); 2] {
    [0, 1].map(|half| {
        let (major, minor) = (lane / 4, lane % 4 * 2 + half);
        if transposed { (minor, major) } else { (major, minor) }
    })
}

/// Each element of an 8x8 matrix in a register, with its row and column.
fn halves(register: Reg, transposed: bool) -> impl Iterator<Item = (RegisterBytes, usize, usize)> {
    (0..64).map(move |index| {
        let (lane, half) = (index / 2, index % 2);
        let (row, column) = fragment(lane, transposed)[half];
        (RegisterBytes { register, lane, at: 2 * half }, row, column)
    })
}
