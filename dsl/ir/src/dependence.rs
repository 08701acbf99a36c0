//! How the result of a block depends on one tile, element by element.

use std::collections::HashMap;

use crate::{Binary, Block, Constant, Inst, Kernel, Op, Shape, SiteId, Unary, Value};

/// How each element of a result depends on the same element of an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dependence {
    /// Not at all.
    None,
    /// It is that element, times a factor that does not depend on it.
    Proportional,
    /// In any other way.
    General,
}

/// What a value has of the input.
#[derive(Clone, Debug, PartialEq)]
enum Flow {
    Zero,
    Unrelated,
    /// `axes` are those of the value along which the input's elements lie, in the input's order.
    Own {
        axes: Vec<usize>,
        is_proportional: bool,
    },
    /// The operation at this site combined or moved the input's elements.
    Mixed(SiteId),
}

use Flow::{Mixed, Own, Unrelated, Zero};

impl Kernel {
    /// How the one result of `block` depends on `input`, or the site at which an element of it comes
    /// to depend on other elements than its own.
    #[doc(hidden)]
    pub fn dependence(&self, block: &Block, input: Value) -> Result<Dependence, SiteId> {
        let shape = self.types[input].shape();
        let own = Vec::from_iter(shape.iter().flat_map(|&shape| long_axes(shape)));
        let flows = HashMap::from([(input, Own { axes: own.clone(), is_proportional: true })]);
        let mut walk = Walk { kernel: self, flows };
        match walk.block(block, &[]).remove(0) {
            Zero | Unrelated => Ok(Dependence::None),
            Own { axes, .. } if axes != own => Err(block.insts[block.insts.len() - 1].site),
            Own { is_proportional: true, .. } => Ok(Dependence::Proportional),
            Own { .. } => Ok(Dependence::General),
            Mixed(site) => Err(site),
        }
    }
}

struct Walk<'a> {
    kernel: &'a Kernel,
    flows: HashMap<Value, Flow>,
}

impl Walk<'_> {
    fn of(&self, value: Value) -> Flow {
        self.flows.get(&value).cloned().unwrap_or(Unrelated)
    }

    /// The flows of what `block` yields, given those of its parameters.
    fn block(&mut self, block: &Block, params: &[Flow]) -> Vec<Flow> {
        self.flows.extend(block.params.iter().copied().zip(params.iter().cloned()));
        for inst in &block.insts {
            let results = self.inst(inst);
            self.flows.extend(inst.results.iter().copied().zip(results));
        }
        block.yields.iter().map(|&value| self.of(value)).collect()
    }

    fn inst(&mut self, inst: &Inst) -> Vec<Flow> {
        let either = |a: &[Flow], b: &[Flow]| {
            Vec::from_iter(a.iter().zip(b).map(|(a, b)| sum(a.clone(), b.clone(), inst.site)))
        };
        match &inst.op {
            Op::If { condition, then, otherwise } => {
                let arms = either(&self.block(then, &[]), &self.block(otherwise, &[]));
                arms.into_iter()
                    .map(|arm| product(arm, general(self.of(*condition)), inst.site))
                    .collect()
            }
            Op::Loop { init, head, body } => {
                let mut carried = Vec::from_iter(init.iter().map(|&value| self.of(value)));
                loop {
                    let mut results = self.block(head, &carried);
                    let condition = general(results.remove(0));
                    let next = either(&carried, &self.block(body, &results));
                    if next == carried {
                        let ended = |flow| product(flow, condition.clone(), inst.site);
                        return results.into_iter().map(ended).collect();
                    }
                    carried = next;
                }
            }
            _ => vec![self.rule(inst); inst.results.len()],
        }
    }

    fn rule(&self, Inst { op, site, results }: &Inst) -> Flow {
        let (of, site) = (|value: Value| self.of(value), *site);
        let captured = op.blocks().into_iter().flat_map(Block::uses);
        let inputs = op.operands().into_iter().copied().chain(captured);
        let any = general(inputs.map(of).fold(Unrelated, |a, b| sum(a, b, site)));
        match *op {
            Op::Constant(_, Constant::Float(0.0)) => Zero,
            Op::Cast(a, to) if to.is_float() => of(a),
            Op::Bitcast(a, to) if to == self.kernel.types[a].dtype() => of(a),
            Op::Broadcast(a, _) | Op::RequireLayout(a, _) | Op::ReleaseLayout(a) => of(a),
            Op::Unary(Unary::Neg, a) => of(a),
            Op::Binary(Binary::Add | Binary::Sub, a, b) => sum(of(a), of(b), site),
            Op::Binary(Binary::Mul, a, b) => product(of(a), of(b), site),
            Op::Binary(Binary::Div, a, b) => product(of(a), general(of(b)), site),
            Op::MulAdd(a, b, c) => sum(product(of(a), of(b), site), of(c), site),
            Op::Select(condition, a, b) => {
                product(sum(of(a), of(b), site), general(of(condition)), site)
            }
            // A vote may only skip work that would change nothing.
            Op::AnyInWarp(_) => Unrelated,
            _ => match any {
                Own { axes, .. } => self
                    .axes_after(op, results, axes)
                    .map_or(Mixed(site), |axes| Own { axes, is_proportional: false }),
                other => other,
            },
        }
    }

    /// Where the input's `axes` lie in the results of `op`, unless it combines or moves elements along them.
    fn axes_after(&self, op: &Op, results: &[Value], axes: Vec<usize>) -> Option<Vec<usize>> {
        let shape = |value: Value| self.kernel.types[value].shape();
        let moved =
            |to: &dyn Fn(usize) -> Option<usize>| axes.iter().map(|&axis| to(axis)).collect();
        match *op {
            Op::Reshape(tile, to) => {
                let from = shape(tile)?;
                let run = |shape: Shape, axis: usize| (shape[axis], shape.stride(axis));
                moved(&|axis| (0..to.len()).find(|&other| run(to, other) == run(from, axis)))
            }
            Op::Permute(_, order) => moved(&|axis| order.iter().position(|&from| from == axis)),
            Op::Reduce { tile, .. }
            | Op::ReduceInWarps { tile, .. }
            | Op::Slice { tile, .. }
            | Op::Deinterleave(tile)
            | Op::Interleave(tile, _) => self.kept(tile, results[0], axes),
            Op::Concat { ref tiles, .. } | Op::Fold { ref tiles, .. } => {
                self.kept(tiles[0], results[0], axes)
            }
            Op::Load { .. } | Op::Map { .. } | Op::InlinePtx(..) | Op::StochasticRound { .. } => {
                Some(axes)
            }
            _ => op.is_elementwise().then_some(axes),
        }
    }

    /// `axes`, if they are as long in `result` as in `tile`.
    fn kept(&self, tile: Value, result: Value, axes: Vec<usize>) -> Option<Vec<usize>> {
        let [from, to] = [tile, result].map(|value| self.kernel.types[value].shape());
        let (from, to) = from.zip(to)?;
        axes.iter().all(|&axis| from[axis] == to[axis]).then_some(axes)
    }
}

fn long_axes(shape: Shape) -> impl Iterator<Item = usize> {
    (0..shape.len()).filter(move |&axis| shape[axis] > 1)
}

/// The flow through any function of a value.
fn general(flow: Flow) -> Flow {
    match flow {
        Zero => Unrelated,
        Own { axes, .. } => Own { axes, is_proportional: false },
        other => other,
    }
}

/// The flow of a sum of two values, or of a choice between them.
fn sum(a: Flow, b: Flow, site: SiteId) -> Flow {
    match (a, b) {
        (Mixed(site), _) | (_, Mixed(site)) => Mixed(site),
        (Zero, other) | (other, Zero) => other,
        (Unrelated, other) | (other, Unrelated) => general(other),
        (Own { axes, is_proportional: first }, Own { axes: others, is_proportional: second }) => {
            if axes == others {
                Own { axes, is_proportional: first && second }
            } else {
                Mixed(site)
            }
        }
    }
}

fn product(a: Flow, b: Flow, site: SiteId) -> Flow {
    match (a, b) {
        (Unrelated, other) | (other, Unrelated) => other,
        (a, b) => general(sum(a, b, site)),
    }
}
