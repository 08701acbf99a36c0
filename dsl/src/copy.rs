//! TMA copies between global tensors and shared memory.

use std::marker::PhantomData;

use tlx_ir::{Binary, CopyOp, Error, Eviction, Op, Placement, Shape, Space};

use crate::operand::operand;
use crate::trace::{Handle, record, refuse, with};
use crate::{
    Barrier, Buffers, Element, I32, IntoI32, Mbarrier, Smem, State, Tile, Value, Visitor,
    for_tuples, local_store, local_view, val,
};

/// A tensor in global memory, for TMA. Its box and swizzle follow from the views that it is copied
/// to or from. Loads beyond its extents give zeros, and stores there are dropped.
#[derive(Clone, Copy, Debug)]
pub struct Desc<T> {
    handle: Handle,
    eviction: Eviction,
    reduce: Option<Binary>,
    element: PhantomData<T>,
}

/// How soon the L2 cache gives up what a copy touches. See [`Desc::eviction_policy`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EvictionPolicy {
    /// As for any other access.
    Normal,
    /// Before other lines: for data that is used once.
    EvictFirst,
    /// After other lines: for data that other CTAs will want.
    EvictLast,
}

impl EvictionPolicy {
    pub(crate) fn get(self) -> Eviction {
        match self {
            Self::Normal => Eviction::Normal,
            Self::EvictFirst => Eviction::First,
            Self::EvictLast => Eviction::Last,
        }
    }
}

/// How a TMA store combines its elements with those in the tensor. See [`Desc::store_reduce`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreReduce {
    /// For `i32`, `u32`, `u64`, `f16`, `bf16` and `f32`.
    Add,
    /// For integers of 32 and 64 bits, `f16` and `bf16`.
    Min,
    /// For the same types as `Min`.
    Max,
    /// For integers of 32 and 64 bits.
    And,
    /// For the same types as `And`.
    Or,
    /// For the same types as `And`.
    Xor,
}

/// A position in a tensor, in elements, outermost axis first: a tuple of 1 to 5 [`IntoI32`]s.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a position in a tensor",
    label = "expected a tuple of 1 to 5 integers or `I32`s, such as `(row, 0)`"
)]
pub trait Coordinates {
    #[doc(hidden)]
    #[track_caller]
    fn values(self) -> Vec<tlx_ir::Value>;

    /// What a copy through `descriptor` is given.
    #[doc(hidden)]
    #[track_caller]
    fn values_in(self, _descriptor: tlx_ir::Value) -> Vec<tlx_ir::Value>
    where
        Self: Sized,
    {
        self.values()
    }
}

macro_rules! coordinates {
    ($($name:ident $index:tt),*) => {
        impl<$($name: IntoI32),*> Coordinates for ($($name,)*) {
            fn values(self) -> Vec<tlx_ir::Value> {
                vec![$(operand::<i32>(self.$index)),*]
            }
        }
    };
}

for_tuples!(coordinates);

impl<T> Desc<T> {
    #[track_caller]
    pub(crate) fn coordinates(self, at: impl Coordinates) -> Vec<tlx_ir::Value> {
        at.values_in(self.handle.get())
    }
}

/// Coordinates that have been recorded already.
pub(crate) struct Recorded(pub Vec<tlx_ir::Value>);

impl Coordinates for Recorded {
    fn values(self) -> Vec<tlx_ir::Value> {
        self.0
    }
}

/// Where TMA puts a tile: an [`Smem`], or a [`Multicast`](crate::Multicast) of one.
#[diagnostic::on_unimplemented(
    message = "TMA cannot load elements of `{T}` into `{Self}`",
    label = "expected `Smem<{T}>`"
)]
pub trait Destination<T> {
    #[doc(hidden)]
    fn parts(self) -> (Smem<T>, Option<I32>);
}

impl<T> Destination<T> for Smem<T> {
    fn parts(self) -> (Smem<T>, Option<I32>) {
        (self, None)
    }
}

/// Starts copying the box at `at` into `view`, and credits its bytes to `barrier` when done.
///
/// TLX's `async_descriptor_load`; `cp.async.bulk.tensor` in PTX, for each box.
///
/// ```
/// use tlx::*;
///
/// #[tlx::kernel]
/// fn copy(from: Desc<f16>, to: Desc<f16>) {
///     let (tile, full) = (local_alloc([64, 64], 1)[0], alloc_barriers(1, 1)[0]);
///     let corner = (program_id(0) * 64, 0);
///     barrier_expect_bytes(full, tile.bytes());
///     async_descriptor_load(from, tile, corner, full);
///     barrier_wait(full, 0);
///     async_descriptor_store(to, tile, corner);
///     async_descriptor_store_wait(0);
/// }
/// # copy().unwrap();
/// ```
#[track_caller]
pub fn async_descriptor_load<T: Element>(
    desc: Desc<T>,
    view: impl Destination<T>,
    at: impl Coordinates,
    barrier: Barrier<impl Mbarrier>,
) {
    if desc.reduce.is_some() {
        refuse(Error::new("a load cannot reduce").help("drop `store_reduce` from its descriptor"));
    }
    let (descriptor, coordinates, (view, ranks)) =
        (desc.handle.get(), desc.coordinates(at), view.parts());
    record(Op::DescriptorLoad {
        descriptor,
        coordinates,
        view: view.get(),
        barrier: barrier.get(),
        multicast: ranks.map(I32::get),
        eviction: desc.eviction,
    });
}

/// Starts copying `view` to the box at `at`.
///
/// TLX's `async_descriptor_store`; `cp.async.bulk.tensor` for each box in PTX, and
/// `cp.async.bulk.commit_group`. [`async_descriptor_load`] has an example.
#[track_caller]
pub fn async_descriptor_store<T: Element>(desc: Desc<T>, view: Smem<T>, at: impl Coordinates) {
    let (descriptor, coordinates) = (desc.handle.get(), desc.coordinates(at));
    let Desc { reduce, eviction, .. } = desc;
    record(Op::DescriptorStore { descriptor, coordinates, view: view.get(), reduce, eviction });
}

/// Starts pulling the tile at `at` into the L2 cache. It has the shape of the first tile that the
/// kernel copies through `desc`.
///
/// TLX's `async_descriptor_prefetch_tensor`; `cp.async.bulk.prefetch.tensor` in PTX.
///
/// ```
/// use tlx::*;
///
/// #[tlx::kernel]
/// fn ahead(from: Desc<f32>) {
///     let tiles = Ring::new(local_alloc([64, 32], 1), 1);
///     async_descriptor_prefetch_tensor(from, (64, 0));
///     tiles.producer().claim().load(from, (0, 0));
///     tiles.consumer().wait().release();
/// }
/// # ahead().unwrap();
/// ```
#[track_caller]
pub fn async_descriptor_prefetch_tensor<T: Element>(desc: Desc<T>, at: impl Coordinates) {
    let (descriptor, coordinates, eviction) =
        (desc.handle.get(), desc.coordinates(at), desc.eviction);
    record(Op::Copy(CopyOp::DescriptorPrefetch { descriptor, coordinates, eviction }));
}

/// A new shared buffer for one call. Replicas that share this code must not share its buffer.
#[track_caller]
pub(crate) fn hidden_view<T: Element>(name: &str, shape: Shape) -> Smem<T> {
    let (name, replicas) = with(|trace| (trace.names.unique(name), trace.tasks.shared_replicas));
    let (stages, stage): (usize, I32) = match replicas {
        Some(replicas) => (replicas, Value::of(Op::ReplicaId)),
        None => (1, val(0)),
    };
    local_view(Buffers::declare(name, Space::Shared, shape, stages, Placement::Own), stage)
}

/// Waits until at most `pending` of this task's stores are still reading shared memory.
///
/// TLX's `async_descriptor_store_wait`; `cp.async.bulk.wait_group.read` in PTX.
/// [`async_descriptor_load`] has an example.
#[track_caller]
pub fn async_descriptor_store_wait(pending: usize) {
    record(Op::DescriptorStoreWait(pending));
}

impl<T: Element> Desc<T> {
    pub(crate) fn new(handle: Handle) -> Self {
        Self { handle, eviction: Eviction::Normal, reduce: None, element: PhantomData }
    }

    /// The same tensor, whose loads, stores and prefetches carry a hint for the L2 cache.
    ///
    /// TLX's `eviction_policy=`; `createpolicy` and `.L2::cache_hint` in PTX.
    ///
    /// ```
    /// use tlx::*;
    ///
    /// #[tlx::kernel]
    /// fn clear(out: Desc<f32>) {
    ///     out.eviction_policy(EvictionPolicy::EvictFirst).store((0, 0), zeros([64, 32]));
    /// }
    /// # clear().unwrap();
    /// ```
    #[must_use]
    pub fn eviction_policy(self, policy: EvictionPolicy) -> Self {
        Self { eviction: policy.get(), ..self }
    }

    /// The same tensor, with whose elements a store combines its own, each one atomically.
    ///
    /// TLX's `store_reduce=`; `cp.reduce.async.bulk.tensor` in PTX.
    ///
    /// ```
    /// use tlx::*;
    ///
    /// #[tlx::kernel]
    /// fn count_ctas(counts: Desc<i32>) {
    ///     counts.store_reduce(StoreReduce::Add).store((0, 0), full([8, 32], 1));
    /// }
    /// # count_ctas().unwrap();
    /// ```
    #[must_use]
    pub fn store_reduce(self, reduce: StoreReduce) -> Self {
        let kind = match reduce {
            StoreReduce::Add => Binary::Add,
            StoreReduce::Min => Binary::Min,
            StoreReduce::Max => Binary::Max,
            StoreReduce::And => Binary::And,
            StoreReduce::Or => Binary::Or,
            StoreReduce::Xor => Binary::Xor,
        };
        Self { reduce: Some(kind), ..self }
    }

    /// Starts pulling the descriptor itself into TMA's cache, so that its next copy need not wait for
    /// it. Every kernel begins by doing so for its launch arguments; this is for a descriptor that was
    /// built on the device, or has long been unused.
    ///
    /// TLX's `prefetch(desc, tensormap=True)`; `prefetch.tensormap` in PTX.
    ///
    /// ```
    /// use tlx::*;
    ///
    /// #[tlx::kernel]
    /// fn clear(to: Desc<f32>) {
    ///     to.prefetch();
    ///     to.store((0, 0), zeros([64, 32]));
    /// }
    /// # clear().unwrap();
    /// ```
    #[track_caller]
    pub fn prefetch(self) {
        record(Op::Copy(CopyOp::PrefetchTensorMap(self.handle.get())));
    }

    /// Stores `tile` at `at`, and waits until it has left shared memory. Each call takes a shared
    /// buffer of the tile's size, called `staging`.
    ///
    /// TLX's `desc.store`; in PTX, what [`local_store`], [`async_descriptor_store`] and its wait
    /// become. [`tmem_alloc`](crate::tmem_alloc) has an example.
    #[track_caller]
    pub fn store(self, at: impl Coordinates, tile: Tile<T>) {
        let view = hidden_view("staging", tile.shape());
        local_store(view, tile);
        async_descriptor_store(self, view, at);
        async_descriptor_store_wait(0);
    }
}

/// A descriptor is chosen at build time.
impl<T> State for Desc<T> {
    fn visit(&mut self, visitor: &mut Visitor) {
        let value = self.handle.get();
        let name = with(|trace| {
            let params = &trace.builder.kernel().params;
            params.iter().find(|param| param.value == value).map(|param| param.name.clone())
        });
        visitor.build_time(name.map_or(format!("the descriptor {value}"), |n| format!("`{n}`")));
        visitor.build_time(format_args!("the options {:?}", (self.eviction, self.reduce)));
    }
}
