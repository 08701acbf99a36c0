//! What a program gives, worked out one element at a time. It knows nothing of threads.

use std::cmp::Ordering;

use tlx::Shape;
use tlx_runtime::{Dtype, e2m1x2};

use crate::integers;
use crate::number::Number;
use crate::program::{Binary, Input, Node, Op, Program};

/// The elements of the result, in row-major order.
pub fn evaluate(program: &Program) -> Vec<Number> {
    Evaluator { inputs: &program.inputs, variables: vec![] }.node(&program.result).elements
}

#[derive(Clone)]
struct Array {
    shape: Shape,
    elements: Vec<Number>,
}

impl Array {
    fn from_fn(shape: Shape, element: impl Fn(Shape) -> Number) -> Self {
        let coordinates = |mut index: usize| {
            let mut at = shape;
            for axis in (0..shape.len()).rev() {
                (at[axis], index) = (index % shape[axis], index / shape[axis]);
            }
            at
        };
        Self { shape, elements: (0..shape.elements()).map(coordinates).map(element).collect() }
    }

    fn at(&self, at: Shape) -> Number {
        self.elements[flat(self.shape, at)]
    }
}

/// The row-major index. An axis of extent 1 repeats.
fn flat(shape: Shape, at: Shape) -> usize {
    let along = |extent: usize, i: usize| if extent == 1 { 0 } else { i };
    shape.iter().zip(&*at).fold(0, |outer, (&extent, &i)| outer * extent + along(extent, i))
}

struct Evaluator<'a> {
    inputs: &'a [Input],
    variables: Vec<Array>,
}

impl Evaluator<'_> {
    fn node(&mut self, node: &Node) -> Array {
        let operands = &node.operands;
        match node.op {
            Op::Variable(index) => self.variables[index].clone(),
            Op::Let => {
                let value = self.node(&operands[0]);
                self.with(vec![value], &operands[1])
            }
            Op::If => {
                let holds = self.node(&operands[0]).elements[0].int() != 0;
                self.node(&operands[if holds { 1 } else { 2 }])
            }
            Op::Loop => {
                let [count, mut a, mut b] = [0, 1, 2].map(|i| self.node(&operands[i]));
                for i in 0..count.elements[0].int() & 3 {
                    let counter = Array::from_fn([1].into(), |_| Number::Int(i));
                    (a, b) = (self.with(vec![a.clone(), b, counter], &operands[3]), a);
                }
                a
            }
            _ => {
                let arrays = Vec::from_iter(operands.iter().map(|operand| self.node(operand)));
                Array::from_fn(node.shape, |at| self.element(node, &arrays, at))
            }
        }
    }

    fn with(&mut self, variables: Vec<Array>, body: &Node) -> Array {
        let outer = self.variables.len();
        self.variables.extend(variables);
        let result = self.node(body);
        self.variables.truncate(outer);
        result
    }

    fn element(&self, node: &Node, arrays: &[Array], mut at: Shape) -> Number {
        let (dtype, index, last) = (node.dtype, flat(node.shape, at), at.len() - 1);
        let x = move |operand: usize| arrays[operand].at(at);
        let line = move |axis: usize| {
            (0..arrays[0].shape[axis]).map(move |i| arrays[0].at(at.with(axis, i)))
        };
        match node.op {
            Op::Load(_) if !arrays.is_empty() && x(0).int() == 0 => x(1),
            Op::Load(input) => self.inputs[input].elements[index],
            Op::Ramp => Number::Int(index as i128),
            Op::Constant(int) => Number::Int(int.into()),
            Op::Cast => x(0).to(dtype),
            Op::Bitcast => Number::from_bits(dtype, x(0).int() as u64),
            Op::ThroughFp4 => {
                Number::Float(e2m1x2::from_f32([x(0).float() as f32; 2]).to_f32()[0].into())
            }
            Op::Negate => signed(x(0), |int| -int, |float| -float).to(dtype),
            Op::Not => Number::from_bits(dtype, !x(0).int() as u64),
            Op::Map if x(1).int() == 0 => x(0),
            Op::Abs | Op::Map => signed(x(0), i128::abs, f64::abs).to(dtype),
            Op::Binary(kind) => binary(kind, dtype, x(0), x(1)),
            Op::MulAdd => {
                let [a, b, c] = [0, 1, 2].map(|i| x(i).float() as f32);
                Number::Float(a.mul_add(b, c).into())
            }
            Op::Less => Number::Int((x(0) < x(1)).into()),
            Op::Equal => Number::Int((x(0) == x(1)).into()),
            Op::Select => x(if x(0).int() != 0 { 1 } else { 2 }),
            Op::Reduce(kind, axis) => line(axis).reduce(|a, b| binary(kind, dtype, a, b)).unwrap(),
            Op::ArgMax(axis) => {
                let first_largest = line(axis).enumerate().min_by_key(|(_, x)| -x.int());
                Number::Int(first_largest.unwrap().0 as i128)
            }
            Op::Broadcast | Op::Require(_) | Op::Release => x(0),
            Op::Slice(origin) | Op::ThroughShared(origin, false) => arrays[0].at(at.plus(origin)),
            Op::ThroughShared(origin, true) => arrays[0].at(at.reversed().plus(origin)),
            Op::Reshape => arrays[0].elements[index],
            Op::Permute(order) => {
                arrays[0].at((0..=last).fold(at, |from, axis| from.with(order[axis], at[axis])))
            }
            Op::Concat(axis) => {
                let mut parts = arrays;
                while at[axis] >= parts[0].shape[axis] {
                    at[axis] -= parts.split_off_first().unwrap().shape[axis];
                }
                parts[0].at(at)
            }
            Op::Interleave => arrays[at[last] % 2].at(at.with(last, at[last] / 2)),
            Op::Deinterleave(odd) => arrays[0].at(at.with(last, 2 * at[last] + usize::from(odd))),
            Op::Gather(axis) => {
                let i = (x(1).int() as u32 as usize).min(arrays[0].shape[axis] - 1);
                arrays[0].at(at.with(axis, i))
            }
            Op::Variable(_) | Op::Let | Op::If | Op::Loop => unreachable!("they are whole arrays"),
        }
    }
}

fn signed(x: Number, of_int: fn(i128) -> i128, of_float: fn(f64) -> f64) -> Number {
    match x {
        Number::Int(int) => Number::Int(of_int(int)),
        Number::Float(float) => Number::Float(of_float(float)),
    }
}

fn binary(kind: Binary, dtype: Dtype, a: Number, b: Number) -> Number {
    if let (Number::Float(a), Number::Float(b)) = (a, b) {
        let extreme = |side: Ordering| {
            if b.is_nan() || (!a.is_nan() && a.total_cmp(&b) == side) { a } else { b }
        };
        // An f64 has so many more bits that rounding twice is like rounding once.
        let exact = match kind {
            Binary::Add => a + b,
            Binary::Sub => a - b,
            Binary::Mul => a * b,
            Binary::Div => a / b,
            Binary::Min => extreme(Ordering::Less),
            Binary::Max => extreme(Ordering::Greater),
            _ => panic!("floats have no {kind:?}"),
        };
        return Number::Float(exact).to(dtype);
    }
    Number::Int(integers::exact(kind, a.int(), b.int(), dtype.bytes())).to(dtype)
}
