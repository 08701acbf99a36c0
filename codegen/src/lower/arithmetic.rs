//! Elementwise operations.

use std::collections::HashSet;
use std::f64::consts::TAU;

use inkwell::{FloatPredicate, IntPredicate};
use tlx_ir::{Binary, Compare, Dtype, Op, Unary};

use super::{Lowering, Registers};
use crate::llvm::{Arithmetic, V};
use crate::target::Feature;

impl<'c> Lowering<'_, 'c> {
    pub(super) fn elementwise(&self, op: &Op) -> Registers<'c> {
        let (e, operands) = (self.e, op.operands());
        let tiles = Vec::from_iter(operands.iter().map(|&&value| self.tile(value)));
        let dtype = self.dtype(*operands[0]);
        match *op {
            Op::Unary(kind, _) => self.in_runs(1, &tiles, |x| self.unary(kind, dtype, x[0])),
            Op::Binary(kind, ..) if self.has_one_divisor(kind, dtype, tiles[1]) => {
                self.divide_all(kind, dtype, tiles[0], tiles[1][0])
            }
            Op::Binary(kind, ..) => self.combine(kind, dtype, tiles[0], tiles[1]),
            Op::Compare(kind, ..) => {
                let [a, b] = (self.against_constants(dtype, tiles[0], tiles[1]))
                    .or_else(|| {
                        self.against_constants(dtype, tiles[1], tiles[0]).map(|[b, a]| [a, b])
                    })
                    .unwrap_or_else(|| [tiles[0].to_vec(), tiles[1].to_vec()]);
                self.in_runs(1, &[&a, &b], |x| self.compare(kind, dtype, x[0], x[1]))
            }
            Op::MulAdd(..) => {
                self.in_runs(self.run_length(dtype), &tiles, |x| self.overloaded("fma", dtype, x))
            }
            Op::Select(..) => self.in_runs(1, &tiles, |x| e.select(x[0], x[1], x[2])),
            Op::Cast(_, to) if dtype.is_narrow() || to.is_narrow() => {
                self.convert_narrow(tiles[0], dtype, to)
            }
            Op::PackFp4(..) => self.pack_fp4(tiles[0], tiles[1]),
            Op::UnpackFp4 { high, .. } => self.unpack_fp4(tiles[0], high),
            Op::Cast(_, to) if dtype == Dtype::F32 && to.is_half() => {
                self.in_runs(2, &tiles, |x| {
                    e.convert(Arithmetic::FPTrunc, x[0], e.repeated(e.ty(to), width(x[0])))
                })
            }
            Op::Cast(_, to) => self.in_runs(1, &tiles, |x| self.cast(x[0], dtype, to)),
            Op::Bitcast(_, to) => self.in_runs(1, &tiles, |x| e.bitcast(x[0], e.ty(to))),
            _ => unreachable!("`{}` is not elementwise", op.mnemonic()),
        }
    }

    pub(super) fn combine(
        &self,
        kind: Binary,
        dtype: Dtype,
        a: &[V<'c>],
        b: &[V<'c>],
    ) -> Registers<'c> {
        let pairs = matches!(kind, Binary::Add | Binary::Sub | Binary::Mul);
        let length = if pairs { self.run_length(dtype) } else { 1 };
        self.in_runs(length, &[a, b], |x| self.binary(kind, dtype, x[0], x[1]))
    }

    /// Restates a comparison of an `arange` with a few bounds as one of constants with shifted
    /// bounds. A mask then takes no register for each column, which loops would keep alive.
    fn against_constants(
        &self,
        dtype: Dtype,
        counted: &[V<'c>],
        bounds: &[V<'c>],
    ) -> Option<[Registers<'c>; 2]> {
        let distinct = |tile: &[V<'c>]| HashSet::<&V>::from_iter(tile).len();
        if dtype != Dtype::I32 || distinct(bounds) >= distinct(counted) {
            return None;
        }
        let e = self.e;
        let shift = |(element, &bound)| {
            let &(first, constant) = self.counted.get(element)?;
            // All negative bounds compare alike, and this one cannot overflow.
            let bound = self.binary(Binary::Max, dtype, bound, e.int(dtype, -1));
            Some((e.i32(constant), e.binary(Arithmetic::Sub, bound, first)))
        };
        counted.iter().zip(bounds).map(shift).collect::<Option<(_, _)>>().map(Into::into)
    }

    /// How many elements one addition or multiplication takes.
    fn run_length(&self, dtype: Dtype) -> usize {
        if dtype.is_half() || (dtype == Dtype::F32 && self.target.has(Feature::PairedF32)) {
            2
        } else {
            1
        }
    }

    /// Applies `f` to vectors of up to `length` neighbouring registers of each tile.
    fn in_runs(
        &self,
        length: usize,
        tiles: &[&[V<'c>]],
        f: impl Fn(&[V<'c>]) -> V<'c>,
    ) -> Registers<'c> {
        let count = tiles[0].len();
        let apply = |start: usize| {
            let runs =
                tiles.iter().map(|tile| self.e.vector(&tile[start..count.min(start + length)]));
            self.e.elements(f(&Vec::from_iter(runs)))
        };
        (0..count).step_by(length).flat_map(apply).collect()
    }

    /// Calls an intrinsic that is overloaded on the type of its first operand and its result.
    fn overloaded(&self, name: &str, dtype: Dtype, operands: &[V<'c>]) -> V<'c> {
        let vector = if width(operands[0]) > 1 { "v2" } else { "" };
        self.e.call(&format!("{name}.{vector}{}", mangled(dtype)), operands[0].get_type(), operands)
    }

    pub(super) fn unary(&self, kind: Unary, dtype: Dtype, x: V<'c>) -> V<'c> {
        let e = self.e;
        let nvvm = |name: &str| e.call(&format!("nvvm.{name}"), x.get_type(), &[x]);
        match kind {
            Unary::Neg if dtype.is_float() => e.negate_float(x),
            Unary::Neg => e.binary(Arithmetic::Sub, e.int(dtype, 0), x),
            Unary::Not => e.binary(Arithmetic::Xor, x, e.int(dtype, -1)),
            Unary::Abs if dtype.is_float() => self.overloaded("fabs", dtype, &[x]),
            Unary::Abs => self.overloaded("abs", dtype, &[x, e.bool(false)]),
            Unary::Floor => self.overloaded("floor", dtype, &[x]),
            Unary::Ceil => self.overloaded("ceil", dtype, &[x]),
            Unary::Round => self.overloaded("round", dtype, &[x]),
            Unary::Sin => e.call("nvvm.sin.approx.ftz.f", x.get_type(), &[self.within_a_turn(x)]),
            Unary::Cos => e.call("nvvm.cos.approx.ftz.f", x.get_type(), &[self.within_a_turn(x)]),
            Unary::Exp2 => nvvm("ex2.approx.ftz.f32"),
            Unary::Log2 => nvvm("lg2.approx.ftz.f"),
            Unary::Recip => nvvm("rcp.approx.ftz.f"),
            Unary::Sqrt => nvvm("sqrt.approx.ftz.f"),
            Unary::Rsqrt => nvvm("rsqrt.approx.ftz.f"),
            Unary::Tanh => e.asm("tanh.approx.f32 $0, $1;", "=f,f", &[x.get_type()], &[x])[0],
        }
    }

    /// The same angle, from about -π to π. The hardware's error grows with the angle beyond those.
    fn within_a_turn(&self, angle: V<'c>) -> V<'c> {
        let (e, number) = (self.e, |number: f64| self.e.float(Dtype::F32, number));
        let turns = e.binary(Arithmetic::FMul, angle, number(TAU.recip()));
        let (turns, high) =
            (self.overloaded("roundeven", Dtype::F32, &[turns]), f64::from(TAU as f32));
        let take =
            |rest, part: f64| self.overloaded("fma", Dtype::F32, &[turns, number(-part), rest]);
        [high, TAU - high].into_iter().fold(angle, take)
    }

    pub(super) fn binary(&self, kind: Binary, dtype: Dtype, a: V<'c>, mut b: V<'c>) -> V<'c> {
        use Arithmetic::*;
        fn pick<T>(dtype: Dtype, [float, signed, unsigned]: [T; 3]) -> T {
            match dtype {
                _ if dtype.is_float() => float,
                _ if dtype.is_signed_integer() => signed,
                _ => unsigned,
            }
        }
        let opcodes = match kind {
            Binary::Min => {
                return self.overloaded(pick(dtype, ["minnum", "smin", "umin"]), dtype, &[a, b]);
            }
            Binary::Max => {
                return self.overloaded(pick(dtype, ["maxnum", "smax", "umax"]), dtype, &[a, b]);
            }
            Binary::Div | Binary::Rem if !dtype.is_float() => {
                return self.divide(kind, dtype, a, b);
            }
            Binary::Add => [FAdd, Add, Add],
            Binary::Sub => [FSub, Sub, Sub],
            Binary::Mul => [FMul, Mul, Mul],
            Binary::Div => [FDiv; 3],
            Binary::Rem => [FRem; 3],
            Binary::And => [And; 3],
            Binary::Or => [Or; 3],
            Binary::Xor => [Xor; 3],
            Binary::Shl => [Shl; 3],
            Binary::Shr => [AShr, AShr, LShr],
        };
        if let Binary::Shl | Binary::Shr = kind {
            b = self.e.and(b, self.e.int(dtype, dtype.bytes() as i64 * 8 - 1));
        }
        self.e.binary(pick(dtype, opcodes), a, b)
    }

    fn compare(&self, kind: Compare, dtype: Dtype, a: V<'c>, b: V<'c>) -> V<'c> {
        use {FloatPredicate as F, IntPredicate as I};
        let (float, signed, unsigned) = match kind {
            Compare::Eq => (F::OEQ, I::EQ, I::EQ),
            Compare::Ne => (F::UNE, I::NE, I::NE),
            Compare::Lt => (F::OLT, I::SLT, I::ULT),
            Compare::Le => (F::OLE, I::SLE, I::ULE),
            Compare::Gt => (F::OGT, I::SGT, I::UGT),
            Compare::Ge => (F::OGE, I::SGE, I::UGE),
        };
        if dtype.is_float() {
            return self.e.compare_floats(float, a, b);
        }
        self.e.compare(if dtype.is_signed_integer() { signed } else { unsigned }, a, b)
    }

    pub(super) fn cast(&self, x: V<'c>, from: Dtype, to: Dtype) -> V<'c> {
        let (e, signed) = (self.e, from.is_signed_integer());
        let convert = |opcode| e.convert(opcode, x, e.ty(to));
        match (from.is_float(), to.is_float()) {
            _ if from == to => x,
            (float, _) if to == Dtype::Bool => {
                let zero = if float { e.float(from, 0.0) } else { e.int(from, 0) };
                self.compare(Compare::Ne, from, x, zero)
            }
            (false, false) => e.resize(x, signed, to),
            (false, true) => convert(if signed { Arithmetic::SIToFP } else { Arithmetic::UIToFP }),
            (true, _) if to == Dtype::F32 => convert(Arithmetic::FPExt),
            (true, _) if from != Dtype::F32 => {
                self.cast(self.cast(x, from, Dtype::F32), Dtype::F32, to)
            }
            (true, true) => convert(Arithmetic::FPTrunc),
            // `cvt` saturates by itself, where LLVM would add three comparisons.
            (true, false) if to == Dtype::I32 => e.call("nvvm.f2i.rz", e.ty(to), &[x]),
            (true, false) if to == Dtype::U32 => e.call("nvvm.f2ui.rz", e.ty(to), &[x]),
            (true, false) => {
                let sign = if to.is_signed_integer() { 's' } else { 'u' };
                e.call(&format!("fpto{sign}i.sat.{}.f32", mangled(to)), e.ty(to), &[x])
            }
        }
    }
}

fn width(value: V<'_>) -> usize {
    if let V::VectorValue(vector) = value { vector.get_type().get_size() as usize } else { 1 }
}

fn mangled(dtype: Dtype) -> String {
    if dtype.is_float() { dtype.to_string() } else { format!("i{}", dtype.bytes() * 8) }
}
