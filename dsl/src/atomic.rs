//! Atomic operations on global memory.

use tlx_ir::{Access, Error, MemoryOrder, MemoryScope, Op, Update};

use crate::operand::operand;
use crate::trace::{Handle, compute, record, refuse};
use crate::{Element, Kind, Operand, Pointer, Tile, Value};

/// Addresses for an atomic operation, with its options. [`Pointer::ordered`] makes one.
///
/// The task acts as one: each address is updated once, and the order covers the accesses of all its
/// threads, at the price of a task barrier on that side.
///
/// ```
/// # use tlx::*;
/// #[tlx::kernel]
/// fn histogram(keys: Ptr<i32>, n: I32, next: Ptr<i32>, counts: Ptr<u32>) {
///     let mut start = atomic_add(next.ordered(MemoryOrder::Relaxed), 128);
///     while start < n {
///         let i = start + arange(128);
///         let bins = counts + (keys + i).load_masked(i < n, 0);
///         let _ = atomic_add(bins.ordered(MemoryOrder::Relaxed).masked(i < n), 1);
///         start = atomic_add(next.ordered(MemoryOrder::Relaxed), 128);
///     }
/// }
/// # histogram().unwrap();
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Atomic<T, K> {
    pointer: Pointer<T, K>,
    mask: Option<Handle>,
    order: MemoryOrder,
    scope: MemoryScope,
}

impl<T: Element, K: Kind> Pointer<T, K> {
    /// These addresses, for an operation that is atomic across the GPU and has this order.
    pub fn ordered(self, order: MemoryOrder) -> Atomic<T, K> {
        Atomic { pointer: self, mask: None, order, scope: MemoryScope::Gpu }
    }
}

impl<T: Element, K: Kind> Atomic<T, K> {
    /// Makes it atomic among other threads than the GPU's.
    pub fn scope(self, scope: MemoryScope) -> Self {
        Self { scope, ..self }
    }

    /// Touches memory only where `mask` holds. Elsewhere the operation gives 0.
    #[track_caller]
    pub fn masked<M: Operand<bool>>(self, mask: M) -> Self
    where
        K: Kind<With<M::Kind> = K>,
    {
        if self.mask.is_some() {
            refuse(Error::new("these addresses have a mask already").help("join masks with `&`"));
        }
        Self { mask: Some(mask.source().handle(bool::DTYPE)), ..self }
    }

    #[track_caller]
    fn update(
        self,
        update: Update,
        expected: Option<tlx_ir::Value>,
        mut value: tlx_ir::Value,
    ) -> Value<T, K> {
        let Self { pointer, mask, order, scope } = self;
        let access = pointer.access(mask.map(Handle::get));
        if !K::IS_TILED {
            value = compute(Op::Broadcast(value, [1].into())).get();
        }
        if let MemoryOrder::Release | MemoryOrder::AcqRel = order {
            record(Op::TaskBarrier);
        }
        let old = compute(Op::Atomic { update, access, value, expected, order, scope });
        if let MemoryOrder::Acquire | MemoryOrder::AcqRel = order {
            record(Op::TaskBarrier);
        }
        if K::IS_TILED { Value::new(old) } else { Value::of(Op::Item(old.get())) }
    }
}

macro_rules! updates {
    ($($(#[$doc:meta])* $name:ident: $update:ident, $ptx:literal;)*) => {$(
        $(#[$doc])*
        ///
        #[doc = concat!("It gives what was there. TLX's `", stringify!($name), "`; `atom.", $ptx, "`.")]
        /// See [`Atomic`] for an example.
        #[track_caller]
        pub fn $name<T: Element, K, V: Operand<T>>(at: Atomic<T, K>, value: V) -> Value<T, K>
        where
            K: Kind<With<V::Kind> = K>,
        {
            at.update(Update::$update, None, operand::<T>(value))
        }
    )*};
}

updates! {
    /// Adds to floats, or to integers of 32 or 64 bits. A GPU flushes subnormal `f32`s here.
    atomic_add: Add, "add";
    /// Keeps the smaller of two integers of 32 or 64 bits.
    atomic_min: Min, "min";
    /// Keeps the larger of two integers of 32 or 64 bits.
    atomic_max: Max, "max";
    /// Clears the bits that `value` lacks, in integers of 32 or 64 bits.
    atomic_and: And, "and";
    /// Sets the bits of `value`, in integers of 32 or 64 bits.
    atomic_or: Or, "or";
    /// Flips the bits of `value`, in integers of 32 or 64 bits.
    atomic_xor: Xor, "xor";
    /// Replaces elements of 32 or 64 bits.
    atomic_xchg: Xchg, "exch";
}

/// Replaces the elements, of 16, 32 or 64 bits, that have the bits of `expected`.
///
/// It gives what was there. TLX's `atomic_cas`; `atom.cas`.
///
/// ```
/// # use tlx::*;
/// #[tlx::kernel]
/// fn add_under_a_lock(lock: Ptr<i32>, data: Ptr<f32>) {
///     while atomic_cas(lock.ordered(MemoryOrder::Acquire), 0, 1) != 0 {}
///     let at = data + arange(128);
///     at.store(at.load() + 1.0);
///     let _ = atomic_xchg(lock.ordered(MemoryOrder::Release), 0);
/// }
/// # add_under_a_lock().unwrap();
/// ```
#[track_caller]
pub fn atomic_cas<T: Element, K, E: Operand<T>, V: Operand<T>>(
    at: Atomic<T, K>,
    expected: E,
    value: V,
) -> Value<T, K>
where
    K: Kind<With<E::Kind> = K> + Kind<With<V::Kind> = K>,
{
    at.update(Update::Cas, Some(operand::<T>(expected)), operand::<T>(value))
}

/// Adds each element of `terms` to its address, in no fixed order, by the time that the task ends.
/// Many may have one address. TLX has only `atomic_add`; `shfl.sync` and `red.add` in PTX.
///
/// Each warp first adds up the terms that share an address, and keeps the sums of up to 32 addresses in
/// its registers. That is fastest where the address follows from the row, the column or the diagonal
/// of a matrix, or takes few values. For addresses that all differ, use [`atomic_add`].
/// Like that, it flushes subnormal numbers to zero.
///
/// ```
/// # use tlx::*;
/// #[tlx::kernel]
/// fn weighted_histogram(bins: Ptr<i32>, weights: Ptr<f32>, sums: Ptr<f32>, n: I32) {
///     for first in (0..n).step_by(1024) {
///         let i = first + arange(1024);
///         accumulate(sums + (bins + i).load_masked(i < n, 0), (weights + i).load_masked(i < n, 0.0));
///     }
/// }
/// # weighted_histogram().unwrap();
/// ```
#[track_caller]
pub fn accumulate<K: Kind>(at: Pointer<f32, K>, terms: Tile<f32>) {
    let Access { pointer, offsets, .. } = at.access(None);
    record(Op::Accumulate { pointer, offsets, tile: terms.get(), lines: None });
}
