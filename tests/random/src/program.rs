//! A program: one typed expression over tiles, and where it runs.

use std::fmt;

use tlx::{Layout, Shape};
pub use tlx_ir::Binary;
use tlx_runtime::{Arch, Dtype};

use crate::number::Number;

pub struct Program {
    pub arch: Arch,
    pub warps: usize,
    /// Copies of the task, each of which writes the result.
    pub replicas: usize,
    /// The warps of a task that comes first and does nothing.
    pub idle_warps: usize,
    pub inputs: Vec<Input>,
    pub result: Node,
}

pub struct Input {
    pub dtype: Dtype,
    pub elements: Vec<Number>,
}

pub struct Node {
    pub dtype: Dtype,
    pub shape: Shape,
    pub op: Op,
    pub operands: Vec<Node>,
}

/// The operands of elementwise operations may have axes of extent 1, which repeat.
#[derive(Debug)]
pub enum Op {
    /// Reads an input. Given a mask and a default, only where the mask holds.
    Load(usize),
    /// Each element's row-major index.
    Ramp,
    Constant(i32),
    /// Variables count from the outermost one.
    Variable(usize),
    /// The second operand, with the first as a new variable.
    Let,
    /// The second operand if the first, of one element, is true; else the third.
    If,
    /// Runs as often as the low two bits of the first operand say. The second and the third start
    /// `a` and `b`. The fourth has the new variables `a`, `b` and the counter; it gives the next
    /// `a`, and the last `a` becomes `b`. The result is `a`.
    Loop,

    Cast,
    Bitcast,
    /// To FP4 and back.
    ThroughFp4,
    Negate,
    Not,
    Abs,
    Binary(Binary),
    MulAdd,
    Less,
    Equal,
    Select,
    /// A closure with a branch: the first operand's magnitude where the second is true.
    Map,

    /// By `Add`, `Min` or `Max`, along an axis.
    Reduce(Binary, usize),
    /// A closure along an axis, which gives the index of the first largest `i32`.
    ArgMax(usize),
    Broadcast,
    Slice(Shape),
    Reshape,
    Permute(Shape),
    Concat(usize),
    Interleave,
    /// The odd elements, or the even ones.
    Deinterleave(bool),

    Require(Layout),
    Release,
    /// Stores to shared memory, and loads the part at this origin, transposed or not.
    ThroughShared(Shape, bool),
    /// Stores the first operand to shared memory, and gathers along an axis by the second.
    Gather(usize),
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { arch, warps, replicas, idle_warps, .. } = self;
        writeln!(f, "on {arch}, {replicas} x {warps} warps after {idle_warps} idle ones:")?;
        self.result.write(f, 2)
    }
}

impl Node {
    fn write(&self, f: &mut fmt::Formatter<'_>, indent: usize) -> fmt::Result {
        writeln!(f, "{:indent$}{}{} {:?}", "", self.dtype, self.shape, self.op)?;
        self.operands.iter().try_for_each(|operand| operand.write(f, indent + 2))
    }
}
