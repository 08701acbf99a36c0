//! Grows a program from its result's type downwards, so that every program is well typed.

use rand::prelude::*;
use tlx::{Layout, Shape};
use tlx_runtime::Arch;
use tlx_runtime::Dtype::{self, *};

use crate::number::{Number, is_float, is_fp8, is_signed};
use crate::program::{Binary, Input, Node, Op, Program};

/// The common types come more than once.
const TYPES: &[Dtype] =
    &[Bool, I8, U8, I16, U16, I32, I32, U32, I64, U64, F16, Bf16, Bf16, F32, F32, F32, E4m3, E5m2];
const EXTENTS: &[usize] =
    &[1, 1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 16, 20, 24, 32, 32, 48, 64, 80, 96, 128, 176];
const WARPS: &[usize] = &[1, 1, 2, 3, 4, 4, 4, 5, 6, 8, 12];

/// Compile time grows with the elements that one thread holds.
const MOST_IN_A_THREAD: usize = 12;

/// Seed 0 is always the smallest program that a ptxas is known to get wrong.
pub fn generate(seed: u64) -> Program {
    if seed == 0 {
        return negated_maximum();
    }
    let mut rng = StdRng::seed_from_u64(seed);
    let (arch, warps) =
        (*Arch::GENERATIONS.choose(&mut rng).unwrap(), *WARPS.choose(&mut rng).unwrap());
    let mut generator = Generator { rng, arch, warps, inputs: vec![], variables: vec![] };
    let (dtype, shape, size) =
        (generator.pick(TYPES), generator.shape(), generator.rng.random_range(4..20));
    let result = generator.node(dtype, shape, size);
    let (replicas, idle_warps) = (generator.pick(&[1, 1, 1, 2]), generator.pick(&[0, 0, 0, 1, 4]));
    Program { arch, warps, replicas, idle_warps, inputs: generator.inputs, result }
}

/// `a.max(-b).max(c)` of 1, -50 and 2.
fn negated_maximum() -> Program {
    let node = |op, operands| Node { dtype: I32, shape: [32].into(), op, operands };
    let [a, b, c] = [0, 1, 2].map(|input| node(Op::Load(input), vec![]));
    let max = |x, y| node(Op::Binary(Binary::Max), vec![x, y]);
    let result = max(max(a, node(Op::Negate, vec![b])), c);
    let inputs = [1, -50, 2].map(|x| Input { dtype: I32, elements: vec![Number::Int(x); 32] });
    Program {
        arch: Arch::Sm90a,
        warps: 1,
        replicas: 1,
        idle_warps: 0,
        inputs: inputs.into(),
        result,
    }
}

type Type = (Dtype, Shape);

struct Generator {
    rng: StdRng,
    arch: Arch,
    warps: usize,
    inputs: Vec<Input>,
    variables: Vec<Type>,
}

impl Generator {
    /// An expression of about `size` operations.
    fn node(&mut self, dtype: Dtype, shape: Shape, size: usize) -> Node {
        if size == 0 {
            return self.leaf(dtype, shape);
        }
        loop {
            let choice = match self.rng.random_range(0..10) {
                0 if size > 2 => return self.control_flow(dtype, shape, size - 1),
                1 if dtype != Bool && !is_fp8(dtype) && self.rng.random() => {
                    return self.chain(dtype, shape, size - 1);
                }
                1..=3 => self.elementwise(dtype, shape),
                4..=7 => self.rearrangement(dtype, shape),
                _ => self.placement(dtype, shape),
            };
            let Some((op, types)) =
                choice.filter(|(_, types)| types.iter().all(|ty| self.is_small(ty.1)))
            else {
                continue;
            };
            let sizes = self.share(size - 1, types.len());
            let mut operands = Vec::from_iter(
                types
                    .into_iter()
                    .zip(sizes)
                    .map(|((dtype, shape), size)| self.node(dtype, shape, size)),
            );
            if let Op::Reduce(Binary::Add, _) = op
                && is_float(dtype)
            {
                // Small whole numbers add up alike in any order.
                let small =
                    wrap(Op::Cast, if dtype == F32 { I8 } else { Bool }, operands.remove(0));
                operands.push(wrap(Op::Cast, dtype, small));
            }
            return Node { dtype, shape, op, operands };
        }
    }

    fn leaf(&mut self, dtype: Dtype, shape: Shape) -> Node {
        let fits = |&i: &usize| [1, shape.elements()].contains(&self.variables[i].1.elements());
        let fitting = Vec::from_iter((0..self.variables.len()).filter(fits));
        let plain = |dtype, shape, op| Node { dtype, shape, op, operands: vec![] };
        let node = match self.rng.random_range(0..10) {
            0..7 if !fitting.is_empty() => {
                let index = self.pick(&fitting);
                let (dtype, from) = self.variables[index];
                let to = if from.elements() == 1 { ones(shape) } else { shape };
                let reshaped = Node {
                    shape: to,
                    ..wrap(Op::Reshape, dtype, plain(dtype, from, Op::Variable(index)))
                };
                Node { shape, ..wrap(Op::Broadcast, dtype, reshaped) }
            }
            0 => plain(I32, shape, Op::Constant(self.rng.random_range(-2..9))),
            1 | 7 => plain(I32, shape, Op::Ramp),
            _ => plain(dtype, shape, self.input(dtype, shape)),
        };
        if node.dtype == dtype { node } else { wrap(Op::Cast, dtype, node) }
    }

    /// A minimum or maximum of a sum or of another one, with some operands negated. ptxas makes one
    /// instruction of such a pair.
    fn chain(&mut self, dtype: Dtype, shape: Shape, size: usize) -> Node {
        use Binary::*;
        let outer = self.pick(&[Min, Max]);
        let inner = self.pick(&[outer, outer, outer, Min, Max, Add, Sub]);
        let sizes = self.share(size, 3);
        let [a, b, c] = [0, 1, 2].map(|index| {
            let operand = self.node(dtype, shape, sizes[index]);
            self.with_any_sign(operand)
        });
        combine(outer, combine(inner, a, b), c)
    }

    fn with_any_sign(&mut self, node: Node) -> Node {
        let (dtype, shape) = (node.dtype, node.shape);
        let constant = |number| {
            wrap(
                Op::Cast,
                dtype,
                Node { dtype: I32, shape, op: Op::Constant(number), operands: vec![] },
            )
        };
        let has_sign = is_float(dtype) || is_signed(dtype);
        match self.rng.random_range(0..8) {
            0 | 1 if has_sign => wrap(Op::Negate, dtype, node),
            2 if has_sign => wrap(Op::Abs, dtype, node),
            3 => combine(Binary::Sub, constant(0), node),
            4 => combine(Binary::Mul, node, constant(-1)),
            _ => node,
        }
    }

    fn control_flow(&mut self, dtype: Dtype, shape: Shape, size: usize) -> Node {
        let (one, own) = (Shape::from([1]), (dtype, shape));
        let (op, mut types, new) = match self.rng.random_range(0..4) {
            0 => {
                let value = (self.pick(&[dtype, dtype, I32, F32]), shape);
                (Op::Let, vec![value], vec![value])
            }
            1 => (Op::If, vec![(Bool, one), own], vec![]),
            _ => (Op::Loop, vec![(I32, one), own, own], vec![own, own, (I32, one)]),
        };
        // The last operand alone sees the new variables, and gets half of the operations.
        let (sizes, outer) = (self.share(size / 2, types.len()), self.variables.len());
        let mut operands = Vec::from_iter(
            types.drain(..).zip(sizes).map(|((dtype, shape), size)| self.node(dtype, shape, size)),
        );
        self.variables.extend(new);
        operands.push(self.node(dtype, shape, size - size / 2));
        self.variables.truncate(outer);
        Node { dtype, shape, op, operands }
    }

    fn elementwise(&mut self, dtype: Dtype, shape: Shape) -> Option<(Op, Vec<Type>)> {
        use Binary::*;
        let (own, other, axis) = ((dtype, shape), self.pick(TYPES), self.axis(shape));
        let repeated = self.pick(&[shape, shape, shape.with(axis, 1)]);
        let has_sign = is_float(dtype) || is_signed(dtype);
        let is_int = |dtype| !is_float(dtype) && !is_fp8(dtype) && dtype != Bool;
        Some(match self.rng.random_range(0..16) {
            0..3 if other != dtype => (Op::Cast, vec![(other, shape)]),
            // A NaN's bits are not fixed, so floats are never read as bits.
            3 if is_int(other) && dtype != Bool && other.bytes() == dtype.bytes() => {
                (Op::Bitcast, vec![(other, shape)])
            }
            4 => (Op::Select, vec![(Bool, repeated), own, own]),
            5 => (self.input(dtype, shape), vec![(Bool, repeated), own]),
            _ if is_fp8(dtype) => return None,
            6 if has_sign => (if self.rng.random() { Op::Negate } else { Op::Abs }, vec![own]),
            6 => (Op::Not, vec![own]),
            7 if has_sign => (Op::Map, vec![own, (Bool, repeated)]),
            8 if dtype == F32 => (Op::MulAdd, vec![own, (dtype, repeated), own]),
            9 if dtype == F32
                && self.arch != Arch::Sm90a
                && shape[shape.len() - 1].is_multiple_of(2) =>
            {
                (Op::ThroughFp4, vec![own])
            }
            7..13 if dtype == Bool && !is_fp8(other) => (
                if self.rng.random() { Op::Less } else { Op::Equal },
                vec![(other, shape), (other, repeated)],
            ),
            _ => {
                let kinds: &[Binary] = match dtype {
                    Bool => &[And, Or, Xor],
                    _ if is_float(dtype) => &[Add, Sub, Mul, Div, Min, Max],
                    _ => &[Add, Sub, Mul, Div, Rem, Min, Max, And, Or, Xor, Shl, Shr],
                };
                (Op::Binary(self.pick(kinds)), vec![own, (dtype, repeated)])
            }
        })
    }

    fn rearrangement(&mut self, dtype: Dtype, shape: Shape) -> Option<(Op, Vec<Type>)> {
        let (axis, last, extent) = (self.axis(shape), shape.len() - 1, self.pick(EXTENTS));
        let (op, shapes) = match self.rng.random_range(0..14) {
            0..6 if shape[axis] == 1 && dtype != Bool && !is_fp8(dtype) => {
                let kind = self.pick(&[Binary::Add, Binary::Min, Binary::Max]);
                let op = if dtype == I32 && self.rng.random() {
                    Op::ArgMax(axis)
                } else {
                    Op::Reduce(kind, axis)
                };
                (op, vec![shape.with(axis, extent)])
            }
            0..3 => (Op::Broadcast, vec![shape.with(axis, 1)]),
            3..6 => {
                let (origin, whole) = self.around(shape);
                (Op::Slice(origin), vec![whole])
            }
            6..9 => (Op::Reshape, vec![self.regrouped(shape)]),
            9 | 10 => {
                let mut order = (0..=last).fold(shape, |order, axis| order.with(axis, axis));
                order.shuffle(&mut self.rng);
                (
                    Op::Permute(order),
                    vec![(0..=last).fold(shape, |from, i| from.with(order[i], shape[i]))],
                )
            }
            11 if shape[axis] > 1 => {
                let anywhere = self.rng.random_range(1..shape[axis]);
                let first = self.pick(&[anywhere, shape[axis] / 2]);
                (
                    Op::Concat(axis),
                    vec![shape.with(axis, first), shape.with(axis, shape[axis] - first)],
                )
            }
            12 if shape[last].is_multiple_of(2) => {
                (Op::Interleave, vec![shape.with(last, shape[last] / 2); 2])
            }
            13 => (Op::Deinterleave(self.rng.random()), vec![shape.with(last, 2 * shape[last])]),
            _ => return None,
        };
        Some((op, shapes.into_iter().map(|shape| (dtype, shape)).collect()))
    }

    fn placement(&mut self, dtype: Dtype, shape: Shape) -> Option<(Op, Vec<Type>)> {
        Some(match self.rng.random_range(0..9) {
            0..5 => (Op::Require(self.layout(shape)?), vec![(dtype, shape)]),
            5 => (Op::Release, vec![(dtype, shape)]),
            _ if dtype == Bool => return None,
            6 | 7 => {
                let transposed = shape.len() == 2 && self.rng.random();
                let (origin, whole) =
                    self.around(if transposed { shape.reversed() } else { shape });
                (Op::ThroughShared(origin, transposed), vec![(dtype, whole)])
            }
            _ => {
                let axis = self.axis(shape);
                (
                    Op::Gather(axis),
                    vec![(dtype, shape.with(axis, self.pick(EXTENTS))), (I32, shape)],
                )
            }
        })
    }
}

/// The parts.
impl Generator {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.rng).unwrap()
    }

    fn axis(&mut self, shape: Shape) -> usize {
        self.rng.random_range(0..shape.len())
    }

    fn share(&mut self, total: usize, among: usize) -> Vec<usize> {
        let mut shares = vec![0; among];
        (0..total).for_each(|_| *shares.choose_mut(&mut self.rng).unwrap() += 1);
        shares
    }

    fn is_small(&self, shape: Shape) -> bool {
        let threads = 32 * self.warps;
        let sharing = (1..=threads)
            .rfind(|&n| threads.is_multiple_of(n) && shape.elements().is_multiple_of(n));
        shape.elements() <= 2048 && shape.elements() / sharing.unwrap() <= MOST_IN_A_THREAD
    }

    fn shape(&mut self) -> Shape {
        if self.warps <= 4 && self.rng.random_ratio(1, 8) {
            return [16 * self.warps, 16].into();
        }
        loop {
            let extents = Vec::from_iter(
                (0..self.pick(&[1, 2, 2, 2, 2, 3, 3, 4, 5])).map(|_| self.pick(EXTENTS)),
            );
            if let Some(shape) = Shape::new(&extents).filter(|&shape| self.is_small(shape)) {
                return shape;
            }
        }
    }

    /// An origin, and a shape that holds `part` there.
    fn around(&mut self, part: Shape) -> (Shape, Shape) {
        let (mut origin, mut whole) = (part.origin(), part);
        for _ in 0..self.rng.random_range(0..3) {
            let axis = self.axis(part);
            let extra = self.pick(&[part[axis], part[axis], 1, 2, 4, 8, 16]);
            let anywhere = self.rng.random_range(0..=extra);
            origin[axis] += self.pick(&[0, extra, anywhere]);
            whole[axis] += extra;
        }
        (origin, whole)
    }

    fn regrouped(&mut self, shape: Shape) -> Shape {
        let mut to = Shape::new(&vec![1; self.pick(&[1, 2, 2, 3, 3, 4])]).unwrap();
        for prime in prime_factors(shape.elements()) {
            let axis = self.axis(to);
            to[axis] *= prime;
        }
        to
    }

    /// The tensor cores' fragments, or the factors of the shape dealt to the threads at random.
    fn layout(&mut self, shape: Shape) -> Option<Layout> {
        if matches!(*shape, [rows, columns] if rows % (16 * self.warps) == 0 && columns % 8 == 0)
            && self.rng.random()
        {
            return Some(Layout::new().along(1, 4, 2).along(0, 8, 1).along(0, self.warps, 16));
        }
        let mut digits = Vec::new();
        for (axis, &extent) in shape.iter().enumerate() {
            let (mut primes, mut stride) = (prime_factors(extent), 1);
            primes.shuffle(&mut self.rng);
            for prime in primes {
                digits.push((axis, prime, stride));
                stride *= prime;
            }
        }
        digits.shuffle(&mut self.rng);
        let mut layout = Layout::new();
        for prime in prime_factors(32 * self.warps) {
            let found = digits
                .iter()
                .position(|digit| digit.1 == prime)
                .filter(|_| self.rng.random_ratio(7, 8));
            layout = match found.map(|index| digits.remove(index)) {
                Some((axis, count, stride)) => layout.along(axis, count, stride),
                None => layout.copies(prime),
            };
        }
        (digits.iter().map(|digit| digit.1).product::<usize>() <= MOST_IN_A_THREAD)
            .then_some(layout)
    }

    /// Small numbers, which meet in comparisons and serve as indices, or any bits at all.
    fn input(&mut self, dtype: Dtype, shape: Shape) -> Op {
        let wild = self.pick(&[0.0, 0.1, 1.0]);
        let elements =
            (0..shape.elements()).map(|_| match self.rng.random_bool(wild) || dtype == Bool {
                true => Number::from_bits(dtype, self.rng.random()),
                false => Number::Float(f64::from(self.rng.random_range(-24..80)) / 4.0).to(dtype),
            });
        let elements = elements.collect();
        self.inputs.push(Input { dtype, elements });
        Op::Load(self.inputs.len() - 1)
    }
}

fn wrap(op: Op, dtype: Dtype, operand: Node) -> Node {
    Node { dtype, shape: operand.shape, op, operands: vec![operand] }
}

fn combine(kind: Binary, a: Node, b: Node) -> Node {
    Node { dtype: a.dtype, shape: a.shape, op: Op::Binary(kind), operands: vec![a, b] }
}

fn ones(mut shape: Shape) -> Shape {
    shape.fill(1);
    shape
}

fn prime_factors(number: usize) -> Vec<usize> {
    match (2..=number).find(|&factor| number.is_multiple_of(factor)) {
        Some(prime) => [vec![prime], prime_factors(number / prime)].concat(),
        None => vec![],
    }
}
