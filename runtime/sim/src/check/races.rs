//! Whether each access is ordered after those that it conflicts with.

use std::rc::Rc;

use super::clock::Clock;
use super::finding::{Checked, Finding, Problem, Spot};
use super::operation::{Kind, Region, Ticket};
use super::shadow::{Access, LINE, Record, lines};
use super::{Checker, Rules};
use crate::machine::{TensorLanes, Unit};
use crate::program::Scope;

/// The lines in one shadow of global memory.
const PAGE_LINES: u64 = 64;
/// Global memory can have a reader in every CTA, so only its latest records are searched.
const GLOBAL_DEPTH: usize = 8;
/// A column of tensor memory has a cell for each 16 lanes, the least that an instruction uses.
const CELLS_PER_COLUMN: u64 = 8;

/// How what a store writes compares with what memory holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Store {
    SameValue,
    NewValue,
}

impl Checker {
    /// The current operation reads or writes `len` bytes.
    #[inline]
    pub fn access(&mut self, region: Region, address: u64, len: usize, writes: bool) -> Checked {
        self.track_bytes(region, address, len, writes);
        self.touch(region, address, len as u64, u64::MAX, writes)
    }

    pub fn access_tensor(
        &mut self,
        rank: usize,
        columns: std::ops::Range<usize>,
        lanes: TensorLanes,
        writes: bool,
    ) -> Checked {
        let groups =
            (0..8).fold(0, |all, at| all | u8::from((lanes >> (16 * at)) as u16 != 0) << at);
        let [start, len] = [columns.start, columns.len()].map(|it| it as u64 * CELLS_PER_COLUMN);
        self.track_columns(rank, columns, lanes, writes);
        self.touch(Region::Tensor(rank), start, len, u64::from_ne_bytes([groups; 8]), writes)
    }

    /// Uses the cells of a range that `pattern` selects in each line.
    #[inline]
    pub(super) fn touch(
        &mut self,
        region: Region,
        start: u64,
        len: u64,
        pattern: u64,
        writes: bool,
    ) -> Checked {
        if !self.touched.contains(&(region, writes)) {
            self.check_lifetime(region, start, writes)?;
            self.touched.push((region, writes));
        }
        let Self { current, rules, store, cleared, ctas, card, .. } = self;
        let everyone = if region == Region::Global { Scope::Gpu } else { Scope::Cluster };
        let access = Access {
            operation: &current.operation,
            lanes: current.lanes,
            writes,
            is_atomic: current.operation.strong >= Some(everyone),
            depth: if region == Region::Global { GLOBAL_DEPTH } else { usize::MAX },
        };
        let acquired = (current.operation.kind == Kind::TensorMap).then(|| {
            let maps = &ctas[current.operation.origin.warp.rank].acquired_maps;
            maps.get(&start).cloned().unwrap_or_default()
        });
        for (line, cells) in lines(start, len) {
            let judge = |earlier: &Record, wrote| {
                let key = (Rc::as_ptr(&earlier.operation), earlier.lanes, region, wrote, *store);
                if *cleared == Some(key) {
                    return Ok(());
                }
                let Some(problem) = fault(Pair {
                    earlier,
                    wrote,
                    later: current,
                    region,
                    rules: *rules,
                    store: *store,
                    acquired: acquired.as_ref(),
                }) else {
                    *cleared = Some(key);
                    return Ok(());
                };
                let cell =
                    line * LINE + u64::from((earlier.cells & cells & pattern).trailing_zeros());
                let parties =
                    vec![current.operation.accessor(writes), earlier.operation.accessor(wrote)];
                Err(Box::new(Finding { problem, spot: spot(region, cell), parties }))
            };
            let (index, cells) = (line as usize, cells & pattern);
            match region {
                Region::Shared(rank) => ctas[rank].shared.touch(index, cells, &access, judge)?,
                Region::Tensor(rank) => ctas[rank].tensor.touch(index, cells, &access, judge)?,
                Region::Global => {
                    let mut card = card.borrow_mut();
                    let page = card.pages.entry(line / PAGE_LINES).or_default();
                    page.touch((line % PAGE_LINES) as usize, cells, &access, judge)?;
                }
            }
        }
        Ok(())
    }
}

pub(super) fn spot(region: Region, cell: u64) -> Spot {
    let is_tensor = matches!(region, Region::Tensor(_));
    Spot::Cell(region, if is_tensor { cell / CELLS_PER_COLUMN } else { cell })
}

/// What is missing between an earlier access and a later one that conflicts with it.
fn fault(pair: Pair) -> Option<Problem> {
    let Pair { earlier, later, .. } = pair;
    let (first, second) = (&earlier.operation, &later.operation);
    let are_atomic =
        first.strong.min(second.strong) >= Some(first.cta_id().distance(second.cta_id()));
    let is_same_instruction = first.shares_warp_with(second)
        && first.time == second.time
        && (!first.is_asynchronous() || earlier.lanes == later.lanes);
    if are_atomic {
        return None;
    }
    if is_same_instruction {
        // Lanes may store one value together. Which of two values stays is undefined.
        let collides = pair.wrote && pair.store == Some(Store::NewValue);
        return pair.require(!collides, Problem::Collision).err();
    }
    match first.kind {
        Kind::Threads | Kind::Warp | Kind::TensorMap => pair.after_thread(),
        Kind::Work(Unit::TensorLoad | Unit::TensorStore) => pair.after_transfer(),
        Kind::Work(_) | Kind::Signal(_) => pair.after_work(),
    }
    .err()
}

struct Pair<'a> {
    earlier: &'a Record,
    wrote: bool,
    later: &'a Ticket,
    region: Region,
    rules: Rules,
    store: Option<Store>,
    /// If the later access fetches a tensor map, what came before its CTA acquired that very map.
    acquired: Option<&'a Clock>,
}

impl Pair<'_> {
    fn require(&self, holds: bool, problem: Problem) -> Result<(), Problem> {
        if holds || !self.rules.forbid(problem) { Ok(()) } else { Err(problem) }
    }

    fn race(&self) -> Result<(), Problem> {
        let (first, second) = (&self.earlier.operation, &self.later.operation);
        let is_twin = self.store == Some(Store::SameValue) && first.origin.pc == second.origin.pc;
        self.require(
            false,
            if is_twin { Problem::RedundantStore } else { Problem::Race(first.kind) },
        )
    }

    /// Whether the later access is one that only `tcgen05.fence` orders after a wait.
    fn is_tcgen05(&self) -> bool {
        use Unit::{TensorCore, TensorLoad, TensorStore};
        matches!(self.region, Region::Tensor(_))
            || matches!(
                self.later.operation.kind,
                Kind::Work(TensorCore(_) | TensorLoad | TensorStore)
            )
    }

    fn after_thread(&self) -> Result<(), Problem> {
        let Self { earlier: Record { operation: first, lanes, .. }, later, region, .. } = *self;
        let knows = |clock| first.is_over(*lanes, region, clock);
        let (second, known) = (&later.operation, &later.knowledge);
        let is_in_program_order = first.shares_warp_with(second)
            && first.time < second.time
            && (first.kind == Kind::Warp || second.kind == Kind::Warp || lanes & !later.lanes == 0);
        // A pair allocates together, so each CTA's allocation speaks for its peer's.
        let is_peers_allocation =
            matches!(region, Region::Tensor(_)) && first.cta_id() != second.cta_id();
        if !is_in_program_order && !is_peers_allocation {
            if !knows(&known.executed) {
                return self.race();
            }
            // An allocation is no access under the memory model.
            if matches!(region, Region::Tensor(_)) {
                return Ok(());
            }
            let is_visible = knows(&known.visible)
                || matches!(region, Region::Shared(_)) && knows(&known.visible_in_shared);
            // Lanes that only met at an instruction have not synchronised.
            if first.shares_warp_with(second) && !is_visible {
                return self.race();
            }
            self.require(is_visible, Problem::Unreleased)?;
            self.require(
                !self.is_tcgen05() || knows(&later.at_fence.executed),
                Problem::NoFenceAfter,
            )?;
        }
        let Some(proxy) = second.proxy(region) else { return Ok(()) };
        let problem = match (second.kind, self.wrote) {
            (Kind::TensorMap, _) => Problem::UnfencedTensorMap,
            (_, true) => Problem::UnfencedWrite,
            (_, false) => Problem::UnfencedRead,
        };
        self.require(
            knows(&known.fenced[proxy as usize]) && self.acquired.is_none_or(knows),
            problem,
        )
    }

    fn after_transfer(&self) -> Result<(), Problem> {
        let (Record { operation: first, lanes, .. }, later) = (self.earlier, self.later);
        let knows =
            |time: Option<u32>, clock| time.is_some_and(|it| first.reached(it, *lanes, clock));
        let (waited, fenced) = (first.waited.get(), first.fenced.get());
        if first.shares_warp_with(&later.operation) {
            let is_over = waited.is_some_and(|time| time < later.operation.time);
            return self.require(is_over, Problem::UnawaitedTransfer);
        }
        let executed = &later.knowledge.executed;
        if !knows(Some(first.time), executed) {
            return self.race();
        }
        self.require(knows(waited, executed), Problem::UnawaitedTransfer)?;
        self.require(knows(fenced, executed), Problem::NoFenceBefore)?;
        self.require(knows(fenced, &later.at_fence.executed), Problem::NoFenceAfter)
    }

    fn after_work(&self) -> Result<(), Problem> {
        let Self { earlier: Record { operation: first, lanes, .. }, later, region, .. } = *self;
        if first.is_over(*lanes, region, &later.knowledge.executed) {
            if let Some(proxy) = later.operation.proxy(region)
                && first.kind == Kind::Work(Unit::ThreadLoad)
                && self.wrote
            {
                let fenced = &later.knowledge.fenced[proxy as usize];
                self.require(first.is_over(*lanes, region, fenced), Problem::UnfencedWrite)?;
            }
            let is_fenced = first.is_over(*lanes, region, &later.at_fence.executed);
            return self.require(is_fenced || !self.is_tcgen05(), Problem::NoFenceAfter);
        }
        let second = &later.operation;
        let (Kind::Work(Unit::TensorCore(a)), Kind::Work(Unit::TensorCore(b))) =
            (first.kind, second.kind)
        else {
            return self.race();
        };
        let is_same_thread = first.shares_warp_with(second) && *lanes == later.lanes;
        if is_same_thread {
            self.require(first.time < second.time, Problem::UnorderedProducts)?;
        } else {
            if !first.reached(first.time, *lanes, &later.knowledge.executed) {
                return self.race();
            }
            let knows =
                |clock| first.fenced.get().is_some_and(|it| first.reached(it, *lanes, clock));
            self.require(knows(&later.knowledge.executed), Problem::NoFenceBefore)?;
            self.require(knows(&later.at_fence.executed), Problem::NoFenceAfter)?;
        }
        // The manual's pipelined pairs.
        let is_pipelined = match (a, b) {
            _ if !self.wrote => true,
            (None, Some(_)) => {
                first.is_consumed.set(true);
                true
            }
            // Two copies are ordered only through a product between them.
            (None, None) => first.is_consumed.get(),
            (Some(_), _) => a == b,
        };
        self.require(is_pipelined, Problem::UnorderedProducts)
    }
}
