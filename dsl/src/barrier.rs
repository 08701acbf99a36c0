//! mbarriers, named barriers and fences.

use std::marker::PhantomData;
use std::ops::Index;

use tlx_ir::{self as ir, BarrierKind, BarriersId, Fence, Location, Op};

use crate::element::Sealed;
use crate::trace::{TraceId, accept, record, with};
use crate::{I32, IntoI32, State, Visitor};

/// The kind of an mbarrier, which goes through phases.
#[derive(Clone, Copy, Debug)]
pub enum Phased {}

/// The kind of a hardware barrier, which counts threads.
#[derive(Clone, Copy, Debug)]
pub enum Named {}

/// The kind of another CTA's mbarrier, which can be signalled but not waited on.
#[derive(Clone, Copy, Debug)]
pub enum Remote {}

/// The kinds of barrier that can be arrived on: [`Phased`] and [`Remote`].
#[diagnostic::on_unimplemented(
    message = "this takes an mbarrier, not a barrier of the kind `{Self}`",
    note = "a named barrier has `named_barrier_arrive` and `named_barrier_wait`"
)]
pub trait Mbarrier: Copy + Sealed {}

impl Sealed for Phased {}
impl Sealed for Remote {}
impl Mbarrier for Phased {}
impl Mbarrier for Remote {}

/// An array of barriers, by default mbarriers. `barriers[i]` is one of them.
#[derive(Clone, Copy, Debug)]
pub struct Barriers<K = Phased> {
    id: BarriersId,
    trace: TraceId,
    kind: PhantomData<K>,
}

/// One barrier, by default an mbarrier.
#[derive(Clone, Copy, Debug, State)]
pub struct Barrier<K = Phased> {
    array: Barriers<K>,
    index: I32,
    rank: Option<I32>,
}

/// An mbarrier on which an arrival counts several times, made by [`Barrier::arrive_count`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Counted {
    barrier: Barrier<Remote>,
    count: usize,
}

/// What [`barrier_arrive`] takes: an mbarrier of any CTA, or a [`Counted`] one.
#[diagnostic::on_unimplemented(message = "`{Self}` is not an mbarrier")]
pub trait Arrival {
    #[doc(hidden)]
    fn counted(self) -> Counted;
}

impl<K: Mbarrier> Arrival for Barrier<K> {
    fn counted(self) -> Counted {
        self.arrive_count(1)
    }
}

impl Arrival for Counted {
    fn counted(self) -> Counted {
        self
    }
}

impl<K: Mbarrier> Barrier<K> {
    /// Makes one [`barrier_arrive`] count as `count`.
    ///
    /// TLX's `arrive_count=`; the last operand of `mbarrier.arrive` in PTX.
    ///
    /// ```
    /// use tlx::*;
    ///
    /// #[tlx::kernel]
    /// fn for_both() {
    ///     let done = alloc_barriers(1, 2)[0];
    ///     barrier_arrive(done.arrive_count(2));
    ///     barrier_wait(done, 0);
    /// }
    /// # for_both().unwrap();
    /// ```
    pub fn arrive_count(self, count: usize) -> Counted {
        Counted { barrier: self.of_rank(self.rank), count }
    }
}

/// An array of named barriers.
pub type NamedBarriers = Barriers<Named>;
/// One named barrier.
pub type NamedBarrier = Barrier<Named>;

/// Allocates `count` mbarriers. A phase ends after `arrivals` arrivals, each by a whole task or by
/// a commit.
///
/// TLX's `alloc_barriers`; `mbarrier.init` in PTX, before the tasks start.
///
/// ```
/// use tlx::*;
///
/// #[tlx::kernel]
/// fn hand_over(out: Ptr<i32>) {
///     let (tile, written) = (local_alloc([128], 1)[0], alloc_barriers(1, 1)[0]);
///     async_tasks(|| {
///         async_task("write").run(|| {
///             local_store(tile, arange(128));
///             barrier_arrive(written);
///         });
///         async_task("read").run(|| {
///             barrier_wait(written, 0);
///             (out + arange(128)).store(local_load(tile));
///         });
///     });
/// }
/// # hand_over().unwrap();
/// ```
#[track_caller]
pub fn alloc_barriers(count: usize, arrivals: usize) -> Barriers {
    let name = with(|trace| trace.names.take("barriers"));
    Barriers::declare(name, count, BarrierKind::Phased { arrivals })
}

/// Allocates `count` mbarriers on which every thread arrives by itself. A phase ends once `warps`
/// warps have called [`barrier_arrive`] `arrivals` times each.
///
/// TLX's `alloc_warp_barrier`; `mbarrier.arrive` in every thread in PTX. Unlike those of
/// [`alloc_barriers`], tasks of different widths arrive on it without waiting for their own warps.
///
/// ```
/// use tlx::*;
///
/// #[tlx::kernel]
/// fn gather() {
///     let done = alloc_warp_barrier(1, 4 + 2, 1)[0];
///     async_tasks(|| {
///         async_task("wide").warps(4).run(|| barrier_arrive(done));
///         async_task("narrow").warps(2).run(|| barrier_arrive(done));
///         async_task("last").warps(1).run(|| barrier_wait(done, 0));
///     });
/// }
/// # gather().unwrap();
/// ```
#[track_caller]
pub fn alloc_warp_barrier(count: usize, warps: usize, arrivals: usize) -> Barriers {
    let name = with(|trace| trace.names.take("barriers"));
    Barriers::declare(name, count, BarrierKind::PerThread { warps, arrivals })
}

/// Lets a thread sleep for this long in each attempt of every [`barrier_wait`] of the kernel. It
/// still wakes when the phase ends.
///
/// TLX's option of `async_tasks` of this name; the last operand of `mbarrier.try_wait` in PTX.
///
/// ```
/// use tlx::*;
///
/// #[tlx::kernel]
/// fn patient() {
///     mbarrier_try_wait_suspend_ns(50_000);
///     let done = alloc_barriers(1, 1)[0];
///     barrier_arrive(done);
///     barrier_wait(done, 0);
/// }
/// # patient().unwrap();
/// ```
#[track_caller]
pub fn mbarrier_try_wait_suspend_ns(nanoseconds: u32) {
    with(|trace| trace.builder.suspend_ns(nanoseconds));
}

/// Allocates `count` hardware barriers. One opens once `threads` have arrived or are waiting.
///
/// TLX has no such call, as its users pick the ids; nothing in PTX.
///
/// ```
/// use tlx::*;
///
/// #[tlx::kernel]
/// fn in_order(out: Ptr<i32>) {
///     let turn = alloc_named_barriers(1, 256)[0];
///     async_tasks(|| {
///         async_task("first").warps(4).run(|| {
///             out.store(1);
///             named_barrier_arrive(turn);
///         });
///         async_task("second").warps(4).run(|| {
///             named_barrier_wait(turn);
///             out.store(2);
///         });
///     });
/// }
/// # in_order().unwrap();
/// ```
#[track_caller]
pub fn alloc_named_barriers(count: usize, threads: usize) -> NamedBarriers {
    let name = with(|trace| trace.names.take("named_barriers"));
    Barriers::declare(name, count, BarrierKind::Named { threads })
}

/// Waits for the end of the phase whose parity is the low bit of `phase`. The first phase is 0, and
/// a wait for 1 passes a fresh barrier at once.
///
/// TLX's `barrier_wait`; a loop on `mbarrier.try_wait.parity` in PTX. [`alloc_barriers`] has an
/// example.
#[track_caller]
pub fn barrier_wait(barrier: Barrier, phase: impl IntoI32) {
    record(Op::BarrierWait(barrier.get(), phase.into_i32().get()));
}

/// Arrives once, when all the task's warps have come here.
///
/// TLX's `barrier_arrive`; `mbarrier.arrive` in PTX, by a lane of each warp or, after a
/// [`task_barrier`](crate::task_barrier), by one thread. [`alloc_barriers`] has an example.
#[track_caller]
pub fn barrier_arrive(barrier: impl Arrival) {
    let Counted { barrier, count } = barrier.counted();
    record(Op::BarrierArrive(barrier.get(), count));
}

/// Arrives once, and holds the phase open until copies have credited it with `bytes`.
///
/// TLX's `barrier_expect_bytes`; `mbarrier.arrive.expect_tx` in PTX.
/// [`async_descriptor_load`](crate::async_descriptor_load) has an example.
#[track_caller]
pub fn barrier_expect_bytes(barrier: Barrier<impl Mbarrier>, bytes: usize) {
    record(Op::BarrierExpectBytes(barrier.get(), bytes));
}

/// Counts this task's threads in, and waits until the barrier opens.
///
/// TLX's `named_barrier_wait`; `bar.sync` in PTX. [`alloc_named_barriers`] has an example.
#[track_caller]
pub fn named_barrier_wait(barrier: NamedBarrier) {
    record(Op::NamedBarrierWait(barrier.get()));
}

/// Counts this task's threads in, without waiting.
///
/// TLX's `named_barrier_arrive`; `bar.arrive` in PTX. [`alloc_named_barriers`] has an example.
#[track_caller]
pub fn named_barrier_arrive(barrier: NamedBarrier) {
    record(Op::NamedBarrierArrive(barrier.get()));
}

/// Orders plain accesses to shared memory against those of TMA and the tensor cores.
///
/// TLX's `fence_async_shared`; `fence.proxy.async.shared::cta` in PTX. The compiler adds those that
/// copies and dots need.
///
/// ```
/// use tlx::*;
///
/// #[tlx::kernel]
/// fn fenced(to: Desc<i32>) {
///     let tile = local_alloc([128], 1)[0];
///     local_store(tile, arange(128));
///     fence_async_shared();
///     async_descriptor_store(to, tile, (0,));
/// }
/// # fenced().unwrap();
/// ```
#[track_caller]
pub fn fence_async_shared() {
    record(Op::Fence(Fence::AsyncShared));
}

/// Waits until this task's TMA and bulk stores have landed, and orders nothing else. A signal that
/// follows hands them on, so another task can pay for the release to the whole device.
///
/// `cp.async.bulk.wait_group` in PTX; TLX has none.
///
/// ```
/// use tlx::*;
///
/// #[tlx::kernel]
/// fn publish(to: Desc<i32>, done: Ptr<i32>) {
///     to.store((program_id(0) * 128,), arange(128));
///     fence_stores();
///     let _ = atomic_add(done.ordered(MemoryOrder::Release), 1);
/// }
/// # publish().unwrap();
/// ```
#[track_caller]
pub fn fence_stores() {
    record(Op::Fence(Fence::Stores));
}

/// Orders this task's memory accesses as the whole device sees them. That includes its copies: it
/// waits until the task's TMA and bulk stores have landed.
///
/// TLX's `fence("gpu")`; `membar.gl` in PTX, and in a kernel with copies `cp.async.bulk.wait_group`
/// and `fence.proxy.async`.
///
/// ```
/// use tlx::*;
///
/// #[tlx::kernel]
/// fn publish(data: Ptr<i32>, done: Ptr<i32>) {
///     (data + program_id(0) * 128 + arange(128)).store(1);
///     fence_gpu();
///     task_barrier();
///     let _ = atomic_add(done.ordered(MemoryOrder::Relaxed), 1);
/// }
/// # publish().unwrap();
/// ```
#[track_caller]
pub fn fence_gpu() {
    record(Op::Fence(Fence::Gpu));
}

/// Orders this task's memory accesses as the host and other devices see them too.
///
/// TLX's `fence("sys")`; `membar.sys` in PTX. It is used as [`fence_gpu`] is.
///
/// ```
/// # use tlx::*;
/// #[tlx::kernel]
/// fn tell_the_host(data: Ptr<i32>, is_ready: Ptr<i32>) {
///     (data + arange(128)).store(1);
///     fence_system();
///     task_barrier();
///     is_ready.store(1);
/// }
/// # tell_the_host().unwrap();
/// ```
#[track_caller]
pub fn fence_system() {
    record(Op::Fence(Fence::System));
}

impl<K> Barriers<K> {
    #[track_caller]
    pub(crate) fn declare(name: String, count: usize, kind: BarrierKind) -> Self {
        Self::guarding(name, count, kind, &[], &[])
    }

    #[track_caller]
    pub(crate) fn guarding(
        name: String,
        count: usize,
        kind: BarrierKind,
        guarded: &[ir::BufferId],
        payload: &[ir::BufferId],
    ) -> Self {
        let location = Location::caller();
        accept(with(|trace| {
            let site = trace.site_id(location);
            let (guarded, payload) = (guarded.to_vec(), payload.to_vec());
            let barriers = ir::Barriers { name, count, kind, guarded, payload, site };
            let id = trace.builder.barriers(barriers)?;
            Ok(Self { id, trace: trace.id, kind: PhantomData })
        }))
    }

    fn id(&self) -> BarriersId {
        self.trace.check();
        self.id
    }
}

impl<K> Barrier<K> {
    pub(crate) fn get(self) -> ir::Barrier {
        let rank = self.rank.map(I32::get);
        ir::Barrier { array: self.array.id(), index: self.index.get(), rank }
    }

    /// The same barrier in the CTA `rank`, or in this one.
    pub(crate) fn of_rank(self, rank: Option<I32>) -> Barrier<Remote> {
        let Barriers { id, trace, .. } = self.array;
        Barrier { array: Barriers { id, trace, kind: PhantomData }, index: self.index, rank }
    }
}

impl<K: Copy, I: IntoI32> Index<I> for Barriers<K> {
    type Output = Barrier<K>;

    /// `Index` must return a reference, so the handle is leaked: some 60 bytes, at build time.
    #[track_caller]
    fn index(&self, index: I) -> &Barrier<K> {
        Box::leak(Box::new(Barrier { array: *self, index: index.into_i32(), rank: None }))
    }
}

impl<K> State for Barriers<K> {
    fn visit(&mut self, visitor: &mut Visitor) {
        let id = self.id();
        let name = with(|trace| trace.builder.kernel().barriers[id].name.clone());
        visitor.build_time(format_args!("`{name}`"));
    }
}
