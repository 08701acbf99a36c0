//! Runs the scalar code of a kernel, one task after another, and lists what it does.

mod integers;
mod number;

use std::collections::HashMap;

use number::Number::{self, Float, Int};
use tlx_ir::{Block, Constant, Kernel, Op, Value};

/// One line for each store (`store 7`), move of a pointer (`offset -1`) and barrier operation
/// (`barrier_wait k.full[2] 1`).
/// `arguments` go to the parameters in order; that of a pointer or a descriptor is ignored.
pub fn run(kernel: &Kernel, arguments: &[i32]) -> Vec<String> {
    let params = kernel.params.iter().map(|param| param.value);
    let values = params.zip(arguments.iter().map(|&argument| Int(argument.into()))).collect();
    let mut machine = Machine { kernel, values, replica: 0, fuel: 1_000_000, events: Vec::new() };
    machine.block(&kernel.body, &[]);
    machine.events
}

struct Machine<'a> {
    kernel: &'a Kernel,
    values: HashMap<Value, Number>,
    replica: i32,
    fuel: usize,
    events: Vec<String>,
}

impl Machine<'_> {
    fn block(&mut self, block: &Block, arguments: &[Number]) -> Vec<Number> {
        self.values.extend(block.params.iter().copied().zip(arguments.iter().copied()));
        for inst in &block.insts {
            self.fuel = self.fuel.checked_sub(1).expect("the kernel should end");
            for (&result, number) in inst.results.iter().zip(self.op(&inst.op)) {
                self.values.insert(result, number.wrapped(self.kernel.types[result].dtype()));
            }
        }
        block.yields.iter().map(|value| self.values[value]).collect()
    }

    fn op(&mut self, op: &Op) -> Vec<Number> {
        let operands: Vec<Number> = op.operands().iter().map(|value| self.values[value]).collect();
        let result = match (op, &*operands) {
            (&Op::Constant(_, Constant::Int(value)), _) => Int(value.into()),
            (&Op::Constant(_, Constant::Float(value)), _) => Float(value as f32),
            (Op::ReplicaId, _) => Int(self.replica.into()),
            (&Op::Cast(_, to), &[a]) => a.cast(to),
            (&Op::Unary(kind, _), &[a]) => a.unary(kind),
            (&Op::Binary(kind, value, _), &[a, b]) => {
                a.binary(kind, b, self.kernel.types[value].dtype())
            }
            (&Op::Compare(kind, ..), &[a, b]) => Int(a.compare(kind, b).into()),
            (Op::Offset(..), &[pointer, distance]) => {
                self.events.push(format!("offset {distance}"));
                pointer
            }
            (Op::Select(..), &[condition, a, b]) => [b, a][condition.int() as usize],
            (Op::If { then, otherwise, .. }, &[condition]) => {
                return self.block([otherwise, then][condition.int() as usize], &[]);
            }
            (Op::Loop { head, body, .. }, init) => return self.repeat(head, body, init),
            _ => {
                self.effect(op);
                return Vec::new();
            }
        };
        vec![result]
    }

    fn repeat(&mut self, head: &Block, body: &Block, init: &[Number]) -> Vec<Number> {
        let mut carried = init.to_vec();
        loop {
            carried = self.block(head, &carried);
            if carried.remove(0).int() == 0 {
                return carried;
            }
            carried = self.block(body, &carried);
        }
    }

    fn effect(&mut self, op: &Op) {
        let detail = match op {
            Op::Tasks(tasks) => {
                for task in tasks {
                    for replica in 0..task.replicas {
                        self.replica = replica as i32;
                        self.block(&task.body, &[]);
                    }
                }
                return;
            }
            Op::Store { value, .. } => {
                return self.events.push(format!("store {}", self.values[value]));
            }
            Op::BarrierWait(_, phase) => format!(" {}", self.values[phase].int() & 1),
            Op::BarrierExpectBytes(_, bytes) => format!(" {bytes}"),
            Op::DescriptorLoad { view, .. } => {
                format!(" {}[{}]", self.kernel.buffers[view.buffer].name, self.values[&view.stage])
            }
            _ => String::new(),
        };
        let barrier = op.barrier().unwrap_or_else(|| panic!("cannot interpret {op:?}"));
        let (name, index) =
            (&self.kernel.barriers[barrier.array].name, self.values[&barrier.index]);
        self.events.push(format!("{} {name}[{index}]{detail}", op.mnemonic()));
    }
}
