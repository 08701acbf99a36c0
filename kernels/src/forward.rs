//! The forward pass.

use tlx_runtime::{Device, Result, Tensor};

use crate::problem::{Problem, heads_first, stand_in};
use crate::schedule::{Schedule, Work};
use crate::scratch::Parts;
use crate::selection::{Build, Role, Wanted};
use crate::sparse::Sparse;
use crate::{Attention, offsets};

impl Attention<'_> {
    /// Enqueues the forward pass on `device`, without waiting for it.
    ///
    /// `out` is shaped like `q`, with a batch axis in front if that is shared. `lse` is contiguous
    /// `f32` of shape `[batch, heads, q_len]`, or `[heads, tokens]` for jagged queries, and gets the
    /// natural log of each row's sum of exponentials. A row that sees no key gets zeros and `-inf`.
    /// Neither output may overlap another argument.
    pub fn forward<T, L>(&self, device: &Device, out: Tensor<T>, lse: Tensor<L>) -> Result<()> {
        let (out, lse) = (out.untyped(), lse.untyped());
        let problem = Problem::of(self)?;
        problem.out.expect(("out", &out), problem.dtype)?;
        problem.out.expect_statistic(("lse", &lse))?;
        problem.check_places(device, &[], &[("out", &out), ("lse", &lse)])?;
        if let Some(sparse) = Sparse::of(device, &problem, Role::Forward)? {
            return sparse.run(|listed| listed.forward(device, out, lse));
        }
        let (kernel, schedule, parts) = problem.forward_launch(device)?;
        let own = self.options.scores.arguments(&kernel, &[])?;
        let scales = self.options.scales.map(|scales| scales.forward_arguments(&problem));
        let scales = scales.transpose()?.unwrap_or_default();
        offsets::check_if_asked(device, &problem)?;
        if out.is_empty() {
            return Ok(());
        }

        problem.audit(device, &kernel, &own)?;
        let keys = |tensor| if self.k.is_empty() { stand_in(self.q) } else { heads_first(tensor) };
        parts.provide(device, self.options.scratch, |scratch| {
            let tensors = [
                ("q", heads_first(self.q)?.into()),
                ("k", keys(self.k)?.into()),
                ("v", keys(self.v)?.into()),
                ("out", heads_first(out)?.into()),
                ("lse", lse.into()),
            ];
            let order = schedule.arguments(scratch.part(0)?);
            let args = [&tensors[..], &scales, &problem.arguments(), &own, &order].concat();
            // SAFETY: the tensors have the extents that the counts describe, the kernel clamps the
            // offsets and lengths to those, and the plan fits.
            unsafe { kernel.launch(device, schedule.ctas, &args) }
        })
    }

    /// The size of the [scratch](Attention::scratch) that the forward pass needs on `device`.
    pub fn forward_scratch_bytes(&self, device: &Device) -> Result<usize> {
        let problem = Problem::of(self)?;
        if let Some(sparse) = Sparse::of(device, &problem, Role::Forward)? {
            return sparse.scratch_bytes();
        }
        Ok(problem.forward_launch(device)?.2.bytes())
    }
}

impl<'a> Problem<'a> {
    pub fn forward_kernel(&self, device: &Device) -> Result<Build<'a>> {
        let wanted = Wanted::of_inputs(device, self);
        match (self.options().forward_kernel, &self.options().scales) {
            (Some(kernel), _) => Build::substitute("forward_kernel", kernel, wanted),
            (None, Some(scales)) => scales.kernel(Role::Forward, device, self),
            (None, None) => self.options().scores.kernel(Role::Forward, wanted),
        }
    }

    fn forward_launch(&self, device: &Device) -> Result<(Build<'a>, Schedule<'a>, Parts<1>)> {
        let (kernel, plan) = (self.forward_kernel(device)?, self.options().plan);
        plan.map_or(Ok(()), |plan| plan.check(device, self, kernel.tile_rows))?;
        let work = Work { side: self.out, is_backward: false, plan, takes_turns: false };
        let schedule = Schedule::new(device, self, &kernel, work)?;
        let parts = Parts { words: [schedule.counter_words()], zeroed: 1 };
        Ok((kernel, schedule, parts))
    }
}
