//! Copies that need no descriptor, and the dispatch of all [`CopyOp`]s.

use tlx_ir::{Access, Barrier, CopyOp, Dtype, Eviction, Value, View};

use super::{Lowering, Registers};
use crate::layout::{matching_runs, only_run};
use crate::llvm::V;

impl<'c> Lowering<'_, 'c> {
    pub(super) fn copy(&self, copy: &CopyOp, results: &[Value]) -> Vec<Registers<'c>> {
        let e = self.e;
        let flat = |view| self.in_stage(view, only_run(self.kernel, view).expect("it was checked"));
        let no_hint = self.cache_hint(Eviction::Normal);
        match *copy {
            CopyOp::DescriptorPrefetch { descriptor, ref coordinates, eviction } => {
                self.prefetch_tensor(descriptor, coordinates, eviction);
            }
            CopyOp::PrefetchTensorMap(map) => self.as_leader(|| self.prefetch_tensor_map(map)),
            CopyOp::MakeDescriptor { slot, draft, base, ref shape, ref strides, pads_with_nan } => {
                let tile_box = self.plan.descriptors.tile_box(results[0]).expect("it has a copy");
                let write =
                    |draft| self.describe(draft, tile_box, base, shape, strides, pads_with_nan);
                return vec![vec![self.make_descriptor(slot, draft, write)]];
            }
            CopyOp::ReinterpretDescriptor(slot, _) => {
                return vec![vec![self.acquire_descriptor(slot)]];
            }
            CopyOp::BulkLoad { from, to, bytes, barrier } => self.as_leader(|| {
                let ends =
                    [flat(to), self.mbarrier(barrier), self.scalar(from), self.scalar(bytes)];
                e.run("nvvm.cp.async.bulk.global.to.shared.cta", &[&ends[..], &no_hint].concat());
            }),
            CopyOp::BulkStore { from, to, bytes } => self.as_leader(|| {
                let ends = [self.scalar(to), flat(from), self.scalar(bytes)];
                e.run("nvvm.cp.async.bulk.shared.cta.to.global", &[&ends[..], &no_hint].concat());
                e.run("nvvm.cp.async.bulk.commit.group", &[]);
            }),
            CopyOp::ThreadLoad { from, to, eviction } => self.load_by_threads(from, to, eviction),
            CopyOp::CommitLoads => e.run("nvvm.cp.async.commit.group", &[]),
            CopyOp::WaitLoads(pending) => e.run("nvvm.cp.async.wait.group", &[e.i32(pending)]),
            CopyOp::TrackLoads(barrier) => {
                e.run("nvvm.cp.async.mbarrier.arrive.shared", &[self.mbarrier(barrier)]);
            }
            CopyOp::RemoteStore { tile, to, rank } => self.store_remote(to, tile, rank, None),
            CopyOp::AsyncRemoteStore { tile, to, barrier } => {
                let rank = barrier.rank.expect("the barrier names the CTA");
                self.store_remote(to, tile, rank, Some(barrier));
            }
            CopyOp::RemoteCopy { from, to, barrier } => self.copy_remote(from, to, barrier),
            CopyOp::TryCancel { answer, barrier } => self.try_cancel(answer, barrier),
            CopyOp::QueryCancel(answer) => {
                return self.query_cancel(answer).map(|id| vec![id]).into();
            }
        }
        vec![]
    }

    /// The address `offset` bytes into the stage of a view in shared memory.
    pub(super) fn in_stage(&self, view: View, offset: usize) -> V<'c> {
        let stage = self.e.offset(self.shared, Dtype::U8, self.stage_offset(view, 1));
        self.e.offset_bytes(stage, offset)
    }

    fn load_by_threads(
        &self,
        Access { pointer, offsets, mask, run }: Access,
        to: View,
        eviction: Eviction,
    ) {
        let (e, layout) = (self.e, self.program.layout(offsets));
        let bytes = run * self.kernel.buffers[to.buffer].dtype.bytes();
        // Only the widest copy can pass by the L1 cache.
        let cache = if bytes == 16 { "cg" } else { "ca" };
        let name = format!("nvvm.cp.async.{cache}.shared.global.{bytes}.s");
        // LLVM has no intrinsic that takes a policy.
        let hinted =
            format!("cp.async.{cache}.shared.global.L2::cache_hint [$0], [$1], {bytes}, $2, $3;");
        let [policy, _] = self.cache_hint(eviction);
        let is_hinted = eviction != Eviction::Normal;
        let hold = |base| if is_hinted { self.in_one_register(base) } else { base };
        let mut address_of = self.addresser_through(to, layout.thread.clone(), hold);
        let starts = layout.registers().enumerate().filter(|(_, at)| at[at.len() - 1] % run == 0);
        e.when(self.holds_first_copy(&layout), || {
            for (register, corner) in starts {
                let wanted = mask.map_or(e.bool(true), |mask| self.tile(mask)[register]);
                let read = e.select(wanted, e.i32(bytes), e.i32(0));
                let target = address_of(corner, bytes);
                let source = self.element(pointer, offsets, register);
                if is_hinted {
                    e.asm(&hinted, "r,l,r,l,~{memory}", &[], &[target, source, read, policy]);
                } else {
                    e.run(&name, &[target, source, read]);
                }
            }
        });
    }

    /// Before 13.4, ptxas makes an illegal instruction of a `cp.async` with a policy if it finds a
    /// uniform term in the shared `address`. It does not see through this `prmt`, which changes nothing.
    fn in_one_register(&self, address: V<'c>) -> V<'c> {
        self.e.asm("prmt.b32 $0, $1, 0, 0x3210;", "=r,r", &[address.get_type()], &[address])[0]
    }

    fn copy_remote(&self, from: View, to: View, barrier: Barrier) {
        let runs = matching_runs(self.kernel, from, to).expect("it was checked");
        self.as_leader(|| {
            for run in runs {
                let target = self.in_cluster(self.in_stage(to, run.to), barrier.rank);
                let (source, bytes) = (self.in_stage(from, run.from), self.e.i32(run.bytes));
                let arguments = [target, self.credited(barrier), source, bytes];
                self.e.run("nvvm.cp.async.bulk.shared.cta.to.cluster", &arguments);
            }
        });
    }
}
