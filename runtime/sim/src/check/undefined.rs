//! The cells of shared and tensor memory whose value nothing has defined.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use super::Checker;
use super::finding::{Finding, Party, Problem, Spot};
use super::operation::Region;
use super::shadow::{LINE, lines};
use crate::machine::{SharedAddress, TensorLanes};

/// The read of something unwritten, from which an undefined value descends.
pub struct Cause {
    spot: Spot,
    reader: Party,
}

/// A bit for each byte of shared memory, or for each lane of each column of tensor memory.
#[derive(Clone, Default)]
pub(super) struct Defined {
    lines: Vec<u64>,
    /// For lines to which an undefined value was written.
    causes: HashMap<u64, Rc<Cause>>,
}

impl Defined {
    pub fn forget(&mut self, lines: Range<u64>) {
        for line in lines {
            *self.line_mut(line) = 0;
            self.causes.remove(&line);
        }
    }

    #[inline]
    fn holes(&self, line: u64) -> u64 {
        !self.lines.get(line as usize).copied().unwrap_or(0)
    }

    #[inline]
    fn line_mut(&mut self, line: u64) -> &mut u64 {
        self.lines.resize(self.lines.len().max(line as usize + 1), 0);
        &mut self.lines[line as usize]
    }
}

impl Checker {
    #[inline]
    pub(super) fn track_bytes(&mut self, region: Region, address: u64, len: usize, writes: bool) {
        if region != Region::Global {
            lines(address, len as u64)
                .for_each(|(line, bits)| self.track(region, line, bits, writes));
        }
    }

    pub(super) fn track_columns(
        &mut self,
        rank: usize,
        columns: Range<usize>,
        lanes: TensorLanes,
        writes: bool,
    ) {
        for line in 2 * columns.start as u64..2 * columns.end as u64 {
            self.track(Region::Tensor(rank), line, (lanes >> (line % 2 * LINE)) as u64, writes);
        }
        if writes && self.undefined.is_some() {
            self.suspect_columns.push((rank, columns, lanes));
        }
    }

    #[inline]
    fn track(&mut self, region: Region, line: u64, bits: u64, writes: bool) {
        if writes {
            *self.defined(region).line_mut(line) |= bits;
        } else if self.undefined.is_none() && self.defined(region).holes(line) & bits != 0 {
            let first = (self.defined(region).holes(line) & bits).trailing_zeros();
            self.undefined = self.cause_at(region, line * LINE + u64::from(first), 1);
        }
    }

    #[inline]
    fn defined(&mut self, region: Region) -> &mut Defined {
        match region {
            Region::Shared(rank) => &mut self.ctas[rank].defined[0],
            Region::Tensor(rank) => &mut self.ctas[rank].defined[1],
            Region::Global => unreachable!("all of global memory counts as defined"),
        }
    }

    /// Why something that the current operation has read is undefined, if anything is.
    #[inline]
    pub fn undefined_input(&self) -> Option<Rc<Cause>> {
        self.undefined.clone()
    }

    /// The tensor memory that the current operation wrote after it read something undefined.
    pub fn take_suspect_columns(&mut self) -> Vec<(usize, Range<usize>, TensorLanes)> {
        std::mem::take(&mut self.suspect_columns)
    }

    /// Why one of `len` cells is undefined. In tensor memory, a cell is `128 * column + lane`.
    pub fn cause_at(&mut self, region: Region, first: u64, len: usize) -> Option<Rc<Cause>> {
        let defined = self.defined(region);
        let (line, _) =
            lines(first, len as u64).find(|&(line, bits)| defined.holes(line) & bits != 0)?;
        let inherited = defined.causes.get(&line).cloned();
        let cell = if matches!(region, Region::Tensor(_)) { first / 128 } else { first };
        let (spot, reader) = (Spot::Cell(region, cell), self.current.operation.accessor(false));
        Some(inherited.unwrap_or_else(|| Cause::new(spot, reader)))
    }

    /// The cells have just been given an undefined value.
    pub fn undefine(&mut self, region: Region, first: u64, len: usize, cause: &Rc<Cause>) {
        let defined = self.defined(region);
        for (line, bits) in lines(first, len as u64) {
            *defined.line_mut(line) &= !bits;
            defined.causes.insert(line, cause.clone());
        }
    }

    /// The current operation has copied `len` bytes from one CTA's shared memory to another's.
    pub fn copy_undefined(&mut self, from: SharedAddress, to: SharedAddress, len: usize) {
        if self.undefined.is_none() {
            return;
        }
        for at in 0..len as u64 {
            let [source, target] = [from, to].map(|start| u64::from(start.offset) + at);
            if let Some(cause) = self.cause_at(Region::Shared(from.rank), source, 1) {
                self.undefine(Region::Shared(to.rank), target, 1, &cause);
            }
        }
    }

    /// The current operation sends an undefined value to global memory.
    pub fn output_undefined(&self, cause: &Cause) -> super::Checked {
        self.use_undefined(cause, self.current.operation.party("stores what depends on it"))
    }

    pub fn use_undefined(&self, cause: &Cause, user: Party) -> super::Checked {
        let parties = vec![cause.reader, user];
        self.raise(Finding { problem: Problem::Uninitialised, spot: cause.spot, parties })
    }
}

impl Cause {
    pub fn new(spot: Spot, reader: Party) -> Rc<Self> {
        Rc::new(Self { spot, reader })
    }
}
