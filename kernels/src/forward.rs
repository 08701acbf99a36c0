//! The forward pass.

use tlx_runtime::{Device, Result, Tensor};

use crate::Attention;
use crate::built::Build;
use crate::guard::Results;
use crate::problem::{Problem, heads_first, stand_in};
use crate::restoration::{Restoration, check_centres};
use crate::schedule::{Schedule, Work};
use crate::scratch::Parts;
use crate::sparse::Lists;
use crate::tables::Tables;

// The parts of the scratch. Those before `LISTS` start as zeros.
const COUNTER: usize = 0;
const MASK: usize = 1;
const LISTS: usize = 2;

impl Attention<'_> {
    /// Enqueues the forward pass on `device`, without waiting for it.
    ///
    /// `out` is shaped like `q` with the head dim of `v`, and with a batch axis in front if `q` is
    /// shared. `lse` is contiguous `f32`
    /// of shape `[batch, heads, q_len]`, or `[heads, tokens]` for jagged queries, and gets the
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
            problem.with_positive_scale(device, |it| Pass::new(device, it)?.run(out, lse))?;
            restoration.filter(|_| !out.is_empty()).map_or(Ok(()), |it| it.outputs(out, lse))
        })
    }

    /// The size of the [scratch](Attention::scratch) that the forward pass needs on `device`.
    pub fn forward_scratch_bytes(&self, device: &Device) -> Result<usize> {
        Ok(Pass::new(device, &Problem::of(self)?)?.parts.bytes())
    }
}

/// The kernel, the schedule and the scratch of a problem.
struct Pass<'a> {
    device: &'a Device,
    problem: &'a Problem<'a>,
    kernel: Build<'a>,
    schedule: Schedule<'a>,
    lists: Lists<'a>,
    parts: Parts<3>,
}

impl<'a> Pass<'a> {
    fn new(device: &'a Device, problem: &'a Problem<'a>) -> Result<Self> {
        let (kernel, plan) = (problem.forward_kernel(device)?, problem.options().plan);
        check_centres(problem, &kernel)?;
        plan.map_or(Ok(()), |plan| plan.check(device, problem, kernel.tile_rows))?;
        let work = Work { side: problem.out, is_backward: false, plan, takes_turns: false };
        let (schedule, lists) =
            (Schedule::new(device, problem, &kernel, work)?, Lists::of(problem, kernel));
        let [mask, entries] = lists.words()?;
        let parts = Parts { words: [schedule.counter_words(), mask, entries], zeroed: LISTS };
        Ok(Self { device, problem, kernel, schedule, lists, parts })
    }

    fn run(&self, out: Tensor, lse: Tensor) -> Result<()> {
        let Self { device, problem, kernel, ref schedule, .. } = *self;
        let Attention { q, k, v, ref options } = *problem.inputs;
        let own = options.scores.arguments(&kernel, &[])?;
        let tables = Tables::of(device, problem, &kernel)?;
        let scales = options.scales.map(|scales| scales.forward_arguments(problem));
        let scales = scales.transpose()?.unwrap_or_default();
        if out.is_empty() {
            return Ok(());
        }

        let keys = |tensor| if k.is_empty() { stand_in(q) } else { heads_first(tensor) };
        self.parts.provide(device, options.scratch, |scratch| {
            let lists = self.lists.write(device, (scratch.part(MASK)?, scratch.part(LISTS)?))?;
            let own = [lists, own].concat();
            let tensors = [
                ("q", heads_first(q)?.into()),
                ("k", keys(k)?.into()),
                ("v", keys(v)?.into()),
                ("out", heads_first(out)?.into()),
                ("lse", lse.into()),
            ];
            let order = schedule.arguments(scratch.part(COUNTER)?);
            let args = [&tensors[..], &scales, &problem.arguments(), &own, &order].concat();
            // SAFETY: the tensors have the extents that the counts describe, the kernel clamps the
            // offsets and lengths to those, and the plan fits.
            unsafe { kernel.launch(device, schedule.ctas, &args) }?;
            if let Some(tables) = tables {
                tables.guard(device, problem, &Results::of_forward(out, lse)?, &own)?;
            }
            problem.audit(device, &kernel, &own)
        })
    }
}
