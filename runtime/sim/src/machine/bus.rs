//! Every access to global, shared, parameter and tensor memory passes through here.
//!
//! The checks know which instruction or event is under way, and take each access here for its own,
//! in whichever CTA it lands. So an instruction needs no checking code, if it uses the bus.

use std::cell::RefMut;
use std::ops::Range;

use super::Launch;
use super::cluster::Cluster;
use super::tensor_memory::{LANES, TensorAddress, TensorLanes};
use crate::Memory;
use crate::check::{Checked, Checker, Kind, Region, Rules, Store};
use crate::error::{Error, Result, ensure, error};
use crate::numeric::{each_lane, low_mask};
use crate::program::{RANK_SHIFT, SHARED_START};

/// The card as one cluster sees it.
pub struct Bus<'a> {
    pub launch: &'a Launch<'a>,
    pub global: &'a mut Memory,
    pub cluster: &'a mut Cluster,
}

#[derive(Clone, Copy)]
pub enum Place {
    Global(u64),
    Shared(SharedAddress),
    Param(u32),
    /// Private to a thread, so it lies with the warp and not on the bus.
    Local {
        lane: usize,
        offset: u32,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SharedAddress {
    pub rank: usize,
    pub offset: u32,
}

impl Place {
    /// Where it lies for the checks, unless no other thread can write it.
    #[inline]
    pub fn checked(self) -> Option<(Region, u64)> {
        match self {
            Place::Global(address) => Some((Region::Global, address)),
            Place::Shared(at) => Some((Region::Shared(at.rank), at.offset.into())),
            Place::Param(_) | Place::Local { .. } => None,
        }
    }
}

impl SharedAddress {
    #[inline]
    pub fn new(address: u32) -> Self {
        Self {
            rank: (address >> RANK_SHIFT) as usize,
            offset: address & low_mask(RANK_SHIFT) as u32,
        }
    }

    /// Where the 16-byte chunk `bytes` further on lies under a swizzle `width` bytes wide.
    #[inline]
    pub fn swizzled(self, bytes: u32, width: u32) -> Self {
        let linear = self.offset + bytes;
        Self { offset: linear ^ (linear >> 3 & (width - 16)), ..self }
    }

    /// The same offset in each CTA of a multicast mask, or just this address.
    pub fn in_each(self, multicast: Option<u16>) -> impl Iterator<Item = Self> {
        let ranks = each_lane(multicast.unwrap_or(0).into());
        ranks.map(move |rank| Self { rank, ..self }).chain(multicast.is_none().then_some(self))
    }
}

impl Bus<'_> {
    #[inline]
    pub fn check(&self) -> RefMut<'_, Checker> {
        self.cluster.checker.borrow_mut()
    }

    /// Consults the checks, and turns a finding into an error.
    #[inline]
    pub fn checked(&self, check: impl FnOnce(&mut Checker) -> Checked) -> Result<()> {
        let outcome = check(&mut self.check());
        outcome.map_err(|finding| self.explain(&finding))
    }

    pub fn rules(&self) -> Rules {
        self.check().rules
    }

    #[inline]
    pub fn read(&self, place: Place, len: usize) -> Result<&[u8]> {
        let bytes = self.peek(place, len)?;
        self.note(place, len, false)?;
        Ok(bytes)
    }

    /// The 128 bytes of a tensor map, as the TMA unit fetches them.
    pub fn read_tensor_map(&self, place: Place) -> Result<&[u8]> {
        self.check().switch_to(Kind::TensorMap);
        self.read(place, 128)
    }

    #[inline]
    fn note(&self, place: Place, len: usize, writes: bool) -> Result<()> {
        let Some((region, address)) = place.checked() else { return Ok(()) };
        self.checked(|check| check.access(region, address, len, writes))
    }

    /// Reads without the checks seeing it.
    #[inline]
    pub fn peek(&self, place: Place, len: usize) -> Result<&[u8]> {
        match place {
            Place::Global(address) => self.global.bytes(address, len),
            Place::Shared(address) => {
                let range = self.shared_range(address, len)?;
                Ok(&self.cluster.ctas[address.rank].shared[range])
            }
            Place::Param(offset) => {
                let bytes = self.launch.params.get(offset as usize..offset as usize + len);
                bytes.ok_or_else(|| self.out_of_bounds(place, len))
            }
            Place::Local { .. } => Err(error!(Access, "local memory cannot be used here")),
        }
    }

    /// The bytes to overwrite.
    #[inline]
    pub fn write(&mut self, place: Place, len: usize) -> Result<&mut [u8]> {
        self.peek(place, len)?;
        self.note(place, len, true)?;
        self.cluster.changes += 1;
        match place {
            Place::Global(address) => self.global.bytes_mut(address, len),
            Place::Shared(address) => {
                let range = self.shared_range(address, len)?;
                Ok(&mut self.cluster.ctas[address.rank].shared[range])
            }
            _ => Err(error!(Access, "{} cannot be written here", self.describe(place))),
        }
    }

    /// A plain store, by a thread or a bulk copy.
    #[inline]
    pub fn store(&mut self, place: Place, bytes: &[u8]) -> Result<()> {
        let is_redundant = self.peek(place, bytes.len())? == bytes;
        self.check().store = Some(if is_redundant { Store::SameValue } else { Store::NewValue });
        self.write(place, bytes.len())?.copy_from_slice(bytes);
        self.check().store = None;
        Ok(())
    }

    /// `columns` whole columns of a CTA's tensor memory, of which the caller uses only `lanes`.
    pub fn read_tensor(
        &self,
        rank: usize,
        at: TensorAddress,
        columns: usize,
        lanes: TensorLanes,
    ) -> Result<&[[u32; LANES]]> {
        let cells = self.cluster.ctas[rank].tensor_memory.columns(at.column, columns)?;
        self.checked(|check| {
            check.access_tensor(rank, at.column..at.column + columns, lanes, false)
        })?;
        Ok(cells)
    }

    /// Like [`Bus::read_tensor`], to overwrite.
    pub fn write_tensor(
        &mut self,
        rank: usize,
        at: TensorAddress,
        columns: usize,
        lanes: TensorLanes,
    ) -> Result<&mut [[u32; LANES]]> {
        self.cluster.changes += 1;
        self.cluster.ctas[rank].tensor_memory.columns(at.column, columns)?;
        self.checked(|check| {
            check.access_tensor(rank, at.column..at.column + columns, lanes, true)
        })?;
        self.cluster.ctas[rank].tensor_memory.columns_mut(at.column, columns)
    }

    /// The first column of a new allocation, if there is room.
    pub fn allocate_tensor(&mut self, rank: usize, count: usize) -> Result<Option<usize>> {
        let start = self.cluster.ctas[rank].tensor_memory.allocate(count)?;
        if let Some(start) = start {
            self.check().allocate_tensor(rank, start..start + count);
        }
        Ok(start)
    }

    pub fn free_tensor(&mut self, rank: usize, at: TensorAddress, count: usize) -> Result<()> {
        self.cluster.changes += 1;
        self.cluster.ctas[rank].tensor_memory.free(at, count)?;
        let columns = at.column..at.column + count;
        self.checked(|check| check.access_tensor(rank, columns, TensorLanes::MAX, true))
    }

    #[inline]
    pub fn shared_range(&self, address: SharedAddress, len: usize) -> Result<Range<usize>> {
        let range = address.offset as usize..address.offset as usize + len;
        let ranks = self.cluster.ctas.len();
        ensure!(
            address.rank < ranks,
            Access,
            "the shared address {:#x} is out of bounds: it names CTA {} of a cluster of {ranks}",
            (address.rank as u32) << RANK_SHIFT | address.offset,
            address.rank
        );
        if address.offset < SHARED_START || range.end > self.cluster.ctas[address.rank].shared.len()
        {
            return Err(self.out_of_bounds(Place::Shared(address), len));
        }
        Ok(range)
    }

    #[cold]
    pub fn out_of_bounds(&self, place: Place, len: usize) -> Error {
        let size = match place {
            Place::Param(_) => self.launch.params.len(),
            Place::Local { .. } => self.launch.kernel.local_bytes,
            _ => self.launch.dynamic_shared_bytes as usize,
        };
        error!(
            Access,
            "{len} bytes at {} are out of bounds; it has {size} bytes",
            self.describe(place)
        )
    }
}
