//! Proves that small integers stay small, such as the slot of a ring.

use std::collections::HashMap;

use tlx_ir::{Binary, Block, Compare, Constant, Dtype, Inst, Kernel, Op, Value};

/// The ceiling of a value that may be anything, or negative.
const UNKNOWN: u64 = u32::MAX as u64;
/// What a loop carries beyond this is taken to grow for ever.
const MOST_CARRIED: u64 = 64;

/// For `i32` values that are never negative, the most that any element can be.
pub(super) struct Ceilings<'a> {
    kernel: &'a Kernel,
    known: HashMap<Value, u64>,
    definitions: HashMap<Value, &'a Op>,
    /// Of the task under way.
    replicas: usize,
}

impl<'a> Ceilings<'a> {
    pub fn of(kernel: &'a Kernel) -> Self {
        let (known, definitions) = Default::default();
        let mut ceilings = Self { kernel, known, definitions, replicas: 1 };
        ceilings.block(&kernel.body);
        ceilings
    }

    pub fn is_below(&self, value: Value, count: usize) -> bool {
        self.get(value) < count as u64
    }

    fn get(&self, value: Value) -> u64 {
        self.known.get(&value).copied().unwrap_or(UNKNOWN)
    }

    fn set(&mut self, values: &[Value], ceilings: &[u64]) {
        for (&value, &ceiling) in values.iter().zip(ceilings) {
            let fits = ceiling <= i32::MAX as u64 && self.kernel.types[value].dtype() == Dtype::I32;
            self.known.insert(value, if fits { ceiling } else { UNKNOWN });
        }
    }

    /// Returns the ceilings of what it yields.
    fn block(&mut self, block: &'a Block) -> Vec<u64> {
        for Inst { op, results, .. } in &block.insts {
            let ceilings = self.results(op);
            self.set(results, &ceilings);
            self.definitions.extend(results.iter().map(|&result| (result, op)));
        }
        block.yields.iter().map(|&value| self.get(value)).collect()
    }

    fn results(&mut self, op: &'a Op) -> Vec<u64> {
        match op {
            Op::If { then, otherwise, .. } => higher(&self.block(then), &self.block(otherwise)),
            Op::Loop { init, head, body } => self.repeat(init, head, body),
            Op::Tasks(tasks) => {
                for task in tasks {
                    self.replicas = task.replicas;
                    self.block(&task.body);
                }
                vec![]
            }
            _ => vec![self.first_result(op).unwrap_or(UNKNOWN)],
        }
    }

    fn repeat(&mut self, init: &[Value], head: &'a Block, body: &'a Block) -> Vec<u64> {
        // Going on from the last visit keeps nested loops from multiplying their turns.
        let before = head.params.iter().map(|param| self.known.get(param).copied().unwrap_or(0));
        let first = Vec::from_iter(init.iter().map(|&value| self.get(value)));
        let mut carried = higher(&Vec::from_iter(before), &first);
        loop {
            self.set(&head.params, &carried);
            let forwarded = self.block(head).split_off(1);
            let inside = head.yields[1..].iter().map(|&value| self.given(head.yields[0], value));
            self.set(&body.params, &Vec::from_iter(inside));
            let widen = |ceiling| if ceiling > MOST_CARRIED { UNKNOWN } else { ceiling };
            let next = Vec::from_iter(higher(&carried, &self.block(body)).into_iter().map(widen));
            if next == carried {
                return forwarded;
            }
            carried = next;
        }
    }

    fn first_result(&self, op: &Op) -> Option<u64> {
        Some(match *op {
            Op::Constant(_, Constant::Int(value)) => value.try_into().ok()?,
            Op::ReplicaId => self.replicas as u64 - 1,
            Op::ClusterRank => self.kernel.ranks() as u64 - 1,
            Op::Arange(count) => count as u64 - 1,
            Op::Broadcast(tile, _) | Op::Reshape(tile, _) | Op::Item(tile) => self.get(tile),
            Op::Cast(value, _) if self.kernel.types[value].dtype() == Dtype::Bool => 1,
            Op::Binary(Binary::Sub, a, b) if self.is_constant(a) && self.get(b) <= self.get(a) => {
                self.get(a)
            }
            Op::Binary(kind, a, b) => binary(kind, self.get(a), self.get(b))?,
            Op::Select(condition, then, otherwise) => {
                let wraps = self.wraps(condition, otherwise);
                self.given(condition, then).max(self.get(otherwise).saturating_sub(wraps.into()))
            }
            _ => return None,
        })
    }

    /// Whether `condition` holds whenever `next` is at its ceiling. A cursor goes back to 0 if
    /// `next == stages`, or if `slot == last` where `next` is `slot + 1`.
    fn wraps(&self, condition: Value, next: Value) -> bool {
        let defined = |value| self.definitions.get(&value).copied();
        let Some(&Op::Compare(Compare::Eq, tested, limit)) = defined(condition) else {
            return false;
        };
        let is_term = matches!(defined(next), Some(&Op::Binary(Binary::Add, a, _)) if a == tested);
        (tested == next || is_term)
            && self.is_constant(limit)
            && self.get(tested) == self.get(limit)
            && self.get(next) != UNKNOWN
    }

    fn is_constant(&self, value: Value) -> bool {
        matches!(self.definitions.get(&value), Some(Op::Constant(..)))
    }

    /// Whether the two are one value, or one step from it by the same number.
    fn are_equal(&self, a: Value, b: Value) -> bool {
        let step = |value| match **self.definitions.get(&value)? {
            Op::Binary(kind, from, by) if self.is_constant(by) && self.get(by) != UNKNOWN => {
                Some((kind, from, self.get(by)))
            }
            _ => None,
        };
        a == b || step(a).is_some_and(|first| Some(first) == step(b))
    }

    /// The ceiling of `value` wherever `condition` holds.
    fn given(&self, condition: Value, value: Value) -> u64 {
        match (self.definitions.get(&condition), self.get(value)) {
            (Some(&&Op::Compare(Compare::Lt, tested, end)), most)
                if self.are_equal(tested, value) && most != UNKNOWN =>
            {
                most.min(self.get(end).saturating_sub(1))
            }
            (_, most) => most,
        }
    }
}

fn binary(kind: Binary, a: u64, b: u64) -> Option<u64> {
    Some(match kind {
        Binary::And => a.min(b),
        _ if a.max(b) == UNKNOWN => return None,
        Binary::Add => a + b,
        Binary::Mul => a * b,
        Binary::Or | Binary::Xor => (a.max(b) + 1).next_power_of_two() - 1,
        Binary::Div | Binary::Shr => a,
        Binary::Rem => a.min(b.saturating_sub(1)),
        _ => return None,
    })
}

fn higher(first: &[u64], second: &[u64]) -> Vec<u64> {
    first.iter().zip(second).map(|(a, b)| *a.max(b)).collect()
}
