//! A warp's turn: which of its lanes execute which instruction.

use super::bus::Bus;
use super::event::Origin;
use super::step::{Flow, Step};
use super::warp::{Strand, Wait, Warp};
use crate::error::{Result, ensure};
use crate::numeric::{Lanes, each_lane};
use crate::program::{Convergence, Instruction, Op, Reg};

impl Warp {
    /// Runs about `budget` instructions, or until no strand can go on.
    pub fn take_turn(&mut self, bus: &mut Bus, budget: u64) -> Result<()> {
        let deadline = self.executed + budget;
        let mut stuck = 0;
        while stuck < self.strands.len() && self.executed < deadline {
            let Some(mut strand) = self.strands.pop_front() else { break };
            let before = (self.executed, bus.cluster.changes);
            let yields = self
                .run_strand(bus, &mut strand, deadline)
                .map_err(|error| bus.blame(Origin { warp: self.id, pc: strand.pc }, error))?;
            stuck = if before == (self.executed, bus.cluster.changes) { stuck + 1 } else { 0 };
            if self.put_back(strand) {
                stuck = 0;
            }
            if yields {
                break;
            }
        }
        self.blocked_at = (stuck >= self.strands.len()).then_some(bus.cluster.changes);
        Ok(())
    }

    /// Says whether the strand met another at its instruction, and became one with it.
    fn put_back(&mut self, strand: Strand) -> bool {
        if strand.lanes == 0 {
            return false;
        }
        let other = self.strands.iter_mut().find(|other| other.pc == strand.pc);
        let merged = other.map(|other| other.lanes |= strand.lanes).is_some();
        if !merged {
            self.strands.push_back(strand);
        }
        merged
    }

    /// Says whether the strand gave up the warp's turn.
    fn run_strand(&mut self, bus: &mut Bus, strand: &mut Strand, deadline: u64) -> Result<bool> {
        let kernel = bus.launch.kernel;
        strand.wait = None;
        while strand.lanes != 0 {
            let (pc, instruction) = (strand.pc, &kernel.code[strand.pc]);
            let is_comment = matches!(instruction.op, Op::Bounds(_));
            if self.executed >= deadline && !is_comment {
                break;
            }
            let guard =
                instruction.guard.map_or(Lanes::MAX, |guard| self.registers.lanes_where(guard));
            let lanes = strand.lanes & guard;
            if let Some(guard) = instruction.guard {
                Step { bus, warp: self, lanes: strand.lanes, pc }
                    .require_defined(guard.predicate)?;
            }
            let flow = match self.missing_lanes(instruction, strand, lanes)? {
                0 if lanes == 0 => Flow::Next,
                0 => Step { bus, warp: self, lanes, pc }.execute(instruction)?,
                missing => Flow::Blocked(Wait::Lanes(missing)),
            };
            match flow {
                Flow::Next | Flow::Yield => strand.pc += 1,
                Flow::Blocked(wait) => {
                    strand.wait = Some(wait);
                    return Ok(false);
                }
                Flow::Branch { targets: &[target], index: None } if lanes == strand.lanes => {
                    strand.pc = target;
                    if target <= pc {
                        self.count_lap(pc);
                    }
                }
                Flow::Branch { targets, index } => {
                    self.branch(strand, lanes, targets, index, kernel.joins[pc])?;
                }
                Flow::Exit => {
                    strand.lanes &= !lanes;
                    strand.pc += 1;
                    self.live &= !lanes;
                    bus.check().exit();
                    if self.live == 0 {
                        bus.retire_warp(self.id, self.cluster_round)
                            .inspect_err(|_| strand.pc = pc)?;
                    }
                }
            }
            if !is_comment {
                (self.executed, self.last_step) = (self.executed + 1, (pc, lanes));
            }
            if matches!(flow, Flow::Yield) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The lanes that must catch up before the strand's `active` lanes execute the instruction.
    #[inline]
    fn missing_lanes(
        &mut self,
        instruction: &Instruction,
        strand: &Strand,
        active: Lanes,
    ) -> Result<Lanes> {
        let absent = self.live & !strand.lanes;
        if !self.joins.is_empty() {
            let is_here =
                |&(pc, lanes): &(usize, Lanes)| pc == strand.pc && lanes & strand.lanes != 0;
            self.joins.retain(|join| !is_here(join) || join.1 & absent != 0);
            if let Some((_, lanes)) = self.joins.iter().find(|join| is_here(join)) {
                return Ok(lanes & absent);
            }
        }
        let members = match instruction.convergence {
            Convergence::Any => return Ok(0),
            _ if active == 0 => return Ok(0),
            Convergence::Warp => self.live,
            Convergence::Members(masks) => {
                let masks = self.registers.row(masks);
                each_lane(active).fold(0, |all, lane| all | masks[lane] as Lanes) & self.live
            }
        };
        ensure!(
            members & absent != 0 || members == active,
            Undefined,
            "lanes {members:#010x} must execute this together, but lanes {active:#010x} do"
        );
        Ok(members & absent)
    }

    /// Sends each of the `taking` lanes to its target, and the others to the next instruction.
    fn branch(
        &mut self,
        strand: &mut Strand,
        taking: Lanes,
        targets: &[usize],
        index: Option<Reg>,
        join: Option<usize>,
    ) -> Result<()> {
        let all = strand.lanes;
        let mut destinations = [strand.pc + 1; 32];
        for lane in each_lane(taking) {
            let index = index.map_or(0, |index| self.registers.row(index)[lane] as u32 as usize);
            let count = targets.len();
            ensure!(index < count, Undefined, "index {index} is beyond the {count} branch targets");
            destinations[lane] = targets[index];
        }
        strand.pc = destinations[all.trailing_zeros() as usize];
        for lane in each_lane(all) {
            if destinations[lane] != strand.pc {
                strand.lanes &= !(1 << lane);
                self.put_back(Strand { pc: destinations[lane], lanes: 1 << lane, wait: None });
            }
        }
        let is_known = |join| self.joins.iter().any(|&(pc, lanes)| pc == join && all & !lanes == 0);
        if let Some(join) = join.filter(|&join| strand.lanes != all && !is_known(join)) {
            self.joins.push((join, all));
        }
        Ok(())
    }
}
