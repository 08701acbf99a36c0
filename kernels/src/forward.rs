//! The forward pass.

use tlx_runtime::{Device, Result, Tensor};

use crate::Attention;
use crate::guard::Results;
use crate::problem::{Problem, heads_first, stand_in};
use crate::restoration::Restoration;
use crate::schedule::{Schedule, Work};
use crate::scratch::Parts;
use crate::selection::{Build, Role, Wanted};
use crate::sparse::Sparse;
use crate::tables::Tables;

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
        let restoration =
            Restoration::of_outputs(device, &problem, [("out", &out), ("lse", &lse)])?;
        problem.guarded(device, &Results::of_forward(out, lse)?, || {
            problem.with_positive_scale(device, |problem| problem.forward(device, out, lse))?;
            restoration.filter(|_| !out.is_empty()).map_or(Ok(()), |it| it.outputs(out, lse))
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
    fn forward(&self, device: &Device, out: Tensor, lse: Tensor) -> Result<()> {
        if let Some(sparse) = Sparse::of(device, self, Role::Forward)? {
            return sparse.run(|listed| listed.forward(device, out, lse));
        }
        let Attention { q, k, v, ref options } = *self.inputs;
        let (kernel, schedule, parts) = self.forward_launch(device)?;
        let own = options.scores.arguments(&kernel, &[])?;
        let tables = Tables::of(device, self, &kernel)?;
        let scales = options.scales.map(|scales| scales.forward_arguments(self));
        let scales = scales.transpose()?.unwrap_or_default();
        if out.is_empty() {
            return Ok(());
        }

        let keys = |tensor| if k.is_empty() { stand_in(q) } else { heads_first(tensor) };
        parts.provide(device, options.scratch, |scratch| {
            let tensors = [
                ("q", heads_first(q)?.into()),
                ("k", keys(k)?.into()),
                ("v", keys(v)?.into()),
                ("out", heads_first(out)?.into()),
                ("lse", lse.into()),
            ];
            let order = schedule.arguments(scratch.part(0)?);
            let args = [&tensors[..], &scales, &self.arguments(), &own, &order].concat();
            // SAFETY: the tensors have the extents that the counts describe, the kernel clamps the
            // offsets and lengths to those, and the plan fits.
            unsafe { kernel.launch(device, schedule.ctas, &args) }
        })?;
        tables
            .map_or(Ok(()), |it| it.guard(device, self, &Results::of_forward(out, lse)?, &own))?;
        self.audit(device, &kernel, &own)
    }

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
