//! Barriers and fences, and the watchdog of debug builds.

use inkwell::IntPredicate;
use tlx_abi::WaitSite;
use tlx_ir::{Barrier, CopyOp, Dtype, Fence, Inst, MemoryOrder, Op, Value};

use super::Lowering;
use crate::llvm::{Arithmetic, V};
use crate::plan::{Arrivers, Handover, Home};

/// In a debug build, a wait reports itself after this long. The trap comes a little later, so that
/// all the waits of a deadlock are named.
const REPORT_AFTER_NS: i64 = 4_000_000_000;
const TRAP_AFTER_NS: i64 = 4_500_000_000;

const ARRIVE: &str = "nvvm.mbarrier.arrive.scope.cta.space.cta";

impl<'c> Lowering<'_, 'c> {
    pub(super) fn init_barriers(&self) {
        let (e, insts) = (self.e, self.kernel.body.walk());
        let used = Vec::from_iter(insts.iter().filter_map(|inst| Some(inst.op.barrier()?.array)));
        for (&id, home) in &self.plan.barriers.homes {
            let Home::Memory { offset, count, .. } = *home else { continue };
            if !used.contains(&id) {
                continue;
            }
            for index in 0..self.kernel.barriers[id].count {
                let at =
                    e.offset_bytes(self.shared, self.plan.memory.barriers + offset + 8 * index);
                e.run("nvvm.mbarrier.init.shared", &[at, e.i32(count)]);
            }
        }
        if self.plan.barriers.bytes > 0 {
            self.fence(Fence::AsyncShared);
            if self.kernel.ranks() > 1 {
                e.run("nvvm.fence.mbarrier_init.release.cluster", &[]);
            }
        }
    }

    /// The address of this CTA's own copy of `barrier`.
    pub fn mbarrier(&self, barrier: Barrier) -> V<'c> {
        let Home::Memory { offset, .. } = self.plan.barriers.homes[&barrier.array] else {
            unreachable!("typing keeps named barriers apart");
        };
        let first = self.e.offset_bytes(self.shared, self.plan.memory.barriers + offset);
        self.e.offset(first, Dtype::U64, self.scalar(barrier.index))
    }

    pub(super) fn wait(&mut self, barrier: Barrier, phase: Value) {
        let parity = self.e.with(Arithmetic::And, self.scalar(phase), 1);
        let limit = self.kernel.suspend_ns.map(|ns| self.e.int(Dtype::U32, ns.into()));
        let timed = if limit.is_some() { ".tl" } else { "" };
        let scope = if self.handover(barrier) == Handover::Nothing { "cta" } else { "cluster" };
        let name = format!("nvvm.mbarrier.try.wait.parity{timed}.scope.{scope}.space.cta");
        self.spin(&name, barrier, &Vec::from_iter([parity].into_iter().chain(limit)));
    }

    pub(super) fn arrive(&self, barrier: Barrier, count: usize) {
        let arrive = |times| self.signal("arrive", barrier, count * times);
        self.gather_lanes();
        match self.plan.barriers.homes[&barrier.array] {
            Home::Memory { arrivers: Arrivers::Threads, .. } => arrive(1),
            Home::Memory { arrivers: Arrivers::Warps(widest), .. } => {
                self.e.when(self.elected_lane(), || arrive(widest / self.place.warps))
            }
            _ => self.as_leader(|| arrive(1)),
        }
        if self.debts.tensor_work {
            self.target.after_arrival(self);
        }
    }

    pub(super) fn expect_bytes(&self, barrier: Barrier, bytes: usize) {
        self.gather_lanes();
        self.as_leader(|| self.signal("arrive.expect.tx", barrier, bytes));
    }

    /// Orders the warp's accesses before an arrival by one of its lanes.
    fn gather_lanes(&self) {
        self.before_signal();
        if self.debts.lane_accesses {
            self.warp_barrier();
        }
    }

    pub(super) fn before_signal(&self) {
        if self.debts.tensor_work {
            self.target.before_signal(self);
        }
    }

    /// In a task, the next use of tensor memory fences instead.
    pub(super) fn after_wait(&self) {
        if self.place.task.is_none() {
            self.target.after_wait(self);
        }
    }

    fn handover(&self, barrier: Barrier) -> Handover {
        match self.plan.barriers.homes[&barrier.array] {
            Home::Memory { handover, .. } => handover,
            Home::Hardware { .. } => unreachable!("typing keeps named barriers apart"),
        }
    }

    fn signal(&self, verb: &str, barrier: Barrier, amount: usize) {
        let (e, own) = (self.e, self.mbarrier(barrier));
        let order = match barrier.rank.map_or(Handover::Nothing, |_| self.handover(barrier)) {
            Handover::Nothing => "scope.cta",
            Handover::OwnMemory => {
                e.run("nvvm.fence.release.sync_restrict.space.cta.scope.cluster", &[]);
                "relaxed.scope.cluster"
            }
            Handover::RemoteStores => "scope.cluster",
        };
        let name = |space| format!("nvvm.mbarrier.{verb}.{order}.space.{space}");
        match barrier.rank {
            None => _ = e.call(&name("cta"), e.ty(Dtype::U64), &[own, e.i32(amount)]),
            rank => e.run(&name("cluster"), &[self.in_cluster(own, rank), e.i32(amount)]),
        }
    }

    pub(super) fn named_barrier(&mut self, barrier: Barrier, waits: bool) {
        let e = self.e;
        self.before_signal();
        if let Home::Hardware { first_id, threads } = self.plan.barriers.homes[&barrier.array] {
            let id = e.with(Arithmetic::Add, self.scalar(barrier.index), first_id);
            let verb = if waits { "sync" } else { "arrive" };
            e.run(&format!("nvvm.barrier.cta.{verb}.aligned.count"), &[id, e.i32(threads)]);
        } else {
            let state = e.call(ARRIVE, e.ty(Dtype::U64), &[self.mbarrier(barrier), e.i32(1)]);
            if waits {
                self.spin("nvvm.mbarrier.try.wait.scope.cta.space.cta", barrier, &[state]);
            }
        }
    }

    /// Waits for the warps of the task, or before and after the tasks for the whole cluster.
    pub fn task_barrier(&self) {
        if self.place.task.is_none() && self.kernel.ranks() > 1 {
            return self.cluster_barrier();
        }
        self.barrier_within_cta();
    }

    /// Follows the tasks.
    pub fn last_barrier(&self) {
        if self.kernel.meets_at_end { self.task_barrier() } else { self.barrier_within_cta() }
    }

    fn barrier_within_cta(&self) {
        let e = self.e;
        self.before_signal();
        match self.place.task.map(|task| self.plan.barriers.task_ids.get(&task)) {
            None => e.run("nvvm.barrier.cta.sync.aligned.all", &[e.i32(0)]),
            Some(None) => self.warp_barrier(),
            Some(Some(&first)) => {
                let id = e.with(Arithmetic::Add, self.place.replica, first);
                e.run("nvvm.barrier.cta.sync.aligned.count", &[id, e.i32(self.threads())]);
            }
        }
        self.after_wait();
    }

    /// An author's fence on global memory covers what TMA reads and writes there too.
    pub(super) fn fence_with_copies(&self, fence: Fence) {
        let copies = |inst: &&Inst| {
            matches!(inst.op, Op::DescriptorLoad { .. } | Op::DescriptorStore { .. } | Op::Copy(_))
        };
        let is_global = matches!(fence, Fence::Gpu | Fence::System);
        let covers = is_global && self.kernel.body.walk().iter().any(copies);
        if covers {
            self.fence(Fence::Stores);
        }
        self.fence(fence);
        if covers {
            self.e.run("nvvm.fence.proxy.async", &[]);
        }
    }

    /// An acquire orders only the threads' own accesses, unless a proxy fence takes it on to TMA's.
    pub(super) fn after_atomic(&self, order: MemoryOrder) {
        let uses_tma = |inst: &&Inst| match &inst.op {
            Op::Copy(copy) => matches!(copy, CopyOp::BulkLoad { .. } | CopyOp::BulkStore { .. }),
            other => matches!(other, Op::DescriptorLoad { .. } | Op::DescriptorStore { .. }),
        };
        let acquires = matches!(order, MemoryOrder::Acquire | MemoryOrder::AcqRel);
        if acquires && self.task().body.walk().iter().any(uses_tma) {
            self.e.run("nvvm.fence.proxy.async.global", &[]);
        }
    }

    pub(super) fn fence(&self, fence: Fence) {
        let name = match fence {
            Fence::AsyncShared => "nvvm.fence.proxy.async.shared_cta",
            Fence::Stores => return self.e.run("nvvm.cp.async.bulk.wait.group", &[self.e.i32(0)]),
            Fence::Gpu => "nvvm.membar.gl",
            Fence::System => "nvvm.membar.sys",
        };
        self.e.run(name, &[]);
    }

    pub(super) fn warp_barrier(&self) {
        self.e.run("nvvm.bar.warp.sync", &[self.all_lanes()]);
    }

    fn spin(&mut self, try_wait: &str, barrier: Barrier, phase: &[V<'c>]) {
        let (e, address) = (self.e, self.mbarrier(barrier));
        let attempt = || e.call(try_wait, e.ty(Dtype::Bool), &[&[address], phase].concat());
        let Some(report) = self.watchdog else { return e.until(attempt) };

        let flag = e.offset(report, Dtype::U32, e.i32(self.wait_sites.len()));
        let name = self.kernel.barriers[barrier.array].name.clone();
        let location = self.kernel.sites[self.site].location.to_string();
        self.wait_sites.push(WaitSite::new(self.task().name.clone(), name, location));
        let now = || e.call("nvvm.read.ptx.sreg.globaltimer", e.ty(Dtype::I64), &[]);
        let start = now();
        e.until(|| {
            let waited = e.binary(Arithmetic::Sub, now(), start);
            let over = |limit| e.compare(IntPredicate::SGT, waited, e.int(Dtype::I64, limit));
            e.when(over(REPORT_AFTER_NS), || {
                e.store(flag, e.i32(1), 4);
                self.fence(Fence::System);
                // `llvm.trap` would add an exit from the loop, which costs its uniformity.
                e.when(over(TRAP_AFTER_NS), || _ = e.asm("trap;", "", &[], &[]));
            });
            attempt()
        });
    }
}
