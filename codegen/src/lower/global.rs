//! Loads, stores, atomics and prefetches of global memory through pointers.

use std::ops::Range;

use tlx_ir::{Access, CacheLevel, Dtype, MemoryOrder, MemoryScope, Update, Value};

use super::{Lowering, Registers};
use crate::layout::widest_access;
use crate::llvm::V;

impl<'c> Lowering<'_, 'c> {
    /// The address that one register of `offsets` names.
    pub(super) fn element(&self, pointer: Value, offsets: Value, register: usize) -> V<'c> {
        let offset = self.cast(self.tile(offsets)[register], self.dtype(offsets), Dtype::I64);
        self.e.offset(self.scalar(pointer), in_memory(self.dtype(pointer)), offset)
    }

    /// The registers that each load or store moves.
    fn runs(&self, access: Access) -> impl Iterator<Item = Range<usize>> {
        let run = match widest_access(self.kernel, access) {
            1 => 1,
            widest => widest.min(self.program.layout(access.offsets).run()),
        };
        (0..self.tile(access.offsets).len()).step_by(run).map(move |first| first..first + run)
    }

    /// Elements as one value, in the form that memory holds.
    fn packed(&self, elements: &[V<'c>], dtype: Dtype) -> V<'c> {
        let stored = elements.iter().map(|&element| self.cast(element, dtype, in_memory(dtype)));
        self.e.vector(&Vec::from_iter(stored))
    }

    pub(super) fn load_global(&self, access: Access, other: Option<Value>) -> Registers<'c> {
        let (e, Access { pointer, offsets, mask, .. }) = (self.e, access);
        let dtype = self.dtype(pointer);
        let runs = self.runs(access).flat_map(|run| {
            let address = self.element(pointer, offsets, run.start);
            let ty = e.repeated(e.ty(in_memory(dtype)), run.len());
            let load = || e.load(ty, address, run.len() * dtype.bytes());
            e.elements(match mask.zip(other) {
                Some((mask, other)) => {
                    let other = self.packed(&self.tile(other)[run.clone()], dtype);
                    e.when_else(self.tile(mask)[run.start], load, other)
                }
                None => load(),
            })
        });
        runs.map(|element| self.cast(element, in_memory(dtype), dtype)).collect()
    }

    pub(super) fn store_global(&self, access: Access, value: Value) {
        let (e, Access { pointer, offsets, mask, .. }) = (self.e, access);
        let (dtype, owner) = (self.dtype(pointer), self.acts_for(value));
        for run in self.runs(access) {
            let address = self.element(pointer, offsets, run.start);
            let wanted = mask.map_or(owner, |mask| e.and(owner, self.tile(mask)[run.start]));
            let elements = &self.tile(value)[run];
            e.when(wanted, || {
                e.store(address, self.packed(elements, dtype), elements.len() * dtype.bytes())
            });
        }
    }

    /// LLVM's own atomics drop the order and the scope on their way to PTX.
    pub(super) fn atomic(
        &self,
        (update, order, scope): (Update, MemoryOrder, MemoryScope),
        Access { pointer, offsets, mask, .. }: Access,
        value: Value,
        expected: Option<Value>,
    ) -> Registers<'c> {
        let (e, dtype, owner) = (self.e, self.dtype(pointer), self.acts_for(value));
        let (bits, letter) = match dtype.bytes() {
            2 => (Dtype::U16, 'h'),
            4 => (Dtype::U32, 'r'),
            _ => (Dtype::U64, 'l'),
        };
        let name = atomic_instruction(update, order, scope, dtype);
        let (text, constraints) = match expected {
            Some(_) => {
                (format!("{name} $0, [$1], $2, $3;"), format!("={letter},l,{letter},{letter}"))
            }
            None => (format!("{name} $0, [$1], $2;"), format!("={letter},l,{letter}")),
        };
        Vec::from_iter((0..self.tile(value).len()).map(|register| {
            let given = expected.into_iter().chain([value]);
            let mut inputs = vec![self.element(pointer, offsets, register)];
            inputs.extend(given.map(|tile| e.bitcast(self.tile(tile)[register], e.ty(bits))));
            let wanted = mask.map_or(owner, |mask| e.and(owner, self.tile(mask)[register]));
            let run = || e.asm(&text, &constraints, &[e.ty(bits)], &inputs)[0];
            e.bitcast(e.when_else(wanted, run, e.int(bits, 0)), e.ty(dtype))
        }))
    }

    pub(super) fn prefetch(
        &self,
        Access { pointer, offsets, mask, .. }: Access,
        level: CacheLevel,
    ) {
        let (e, owner) = (self.e, self.acts_for(offsets));
        for register in 0..self.tile(offsets).len() {
            let address = self.element(pointer, offsets, register);
            let wanted = mask.map_or(owner, |mask| e.and(owner, self.tile(mask)[register]));
            e.when(wanted, || e.run(&format!("nvvm.prefetch.global.{level:?}"), &[address]));
        }
    }
}

fn atomic_instruction(
    update: Update,
    order: MemoryOrder,
    scope: MemoryScope,
    dtype: Dtype,
) -> String {
    let order = match order {
        MemoryOrder::Relaxed => "relaxed",
        MemoryOrder::Acquire => "acquire",
        MemoryOrder::Release => "release",
        MemoryOrder::AcqRel => "acq_rel",
        _ => unreachable!("the IR and the compiler have one version"),
    };
    let scope = match scope {
        MemoryScope::Cta => "cta",
        MemoryScope::Cluster => "cluster",
        MemoryScope::Gpu => "gpu",
        MemoryScope::System => "sys",
        _ => unreachable!("the IR and the compiler have one version"),
    };
    let (bits, sign) = (8 * dtype.bytes(), if dtype.is_signed_integer() { 's' } else { 'u' });
    let operation = match update {
        Update::Add if dtype.is_half() => format!("add.noftz.{dtype}"),
        Update::Add if dtype.is_float() => format!("add.{dtype}"),
        Update::Add => format!("add.u{bits}"),
        Update::Min => format!("min.{sign}{bits}"),
        Update::Max => format!("max.{sign}{bits}"),
        Update::And => format!("and.b{bits}"),
        Update::Or => format!("or.b{bits}"),
        Update::Xor => format!("xor.b{bits}"),
        Update::Xchg => format!("exch.b{bits}"),
        Update::Cas => format!("cas.b{bits}"),
    };
    format!("atom.{order}.{scope}.global.{operation}")
}

fn in_memory(dtype: Dtype) -> Dtype {
    if dtype == Dtype::Bool { Dtype::U8 } else { dtype }
}
