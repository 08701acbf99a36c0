//! The backward pass.
//!
//! `prepare` takes each row's `delta`, and `backward` writes `dk` and `dv`. How `dq` gets from its
//! tiles to the tensor is up to a [`QueryGradient`].

use tlx_catalogue::{Companion, Role};
use tlx_runtime::{Device, Result, Tensor};

use crate::built::Build;
use crate::checks::refuse;
use crate::division::Division;
use crate::guard::Results;
use crate::own::Arguments;
use crate::problem::{Problem, heads_first, stand_in};
use crate::query_gradient::QueryGradient;
use crate::restoration;
use crate::schedule::{Schedule, Work};
use crate::scratch::Parts;
use crate::short::Teams;
use crate::sparse::Lists;
use crate::{Attention, MxScales};

// The parts of the scratch. Those before `DQ` start as zeros, and so does that if it holds sums.
const COUNTER: usize = 0;
const TURNS: usize = 1;
const MASK: usize = 2;
const DQ: usize = 3;
const DELTA: usize = 4;
const LISTS: usize = 5;
const SCALED: usize = 6;
const PARTS: usize = 7;

type Scratch<'a> = crate::scratch::Scratch<'a, PARTS>;

/// The gradients that the backward pass reads, and those that it writes.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Gradients<'a> {
    pub(crate) dout: Tensor<'a>,
    pub(crate) dlse: Option<Tensor<'a>>,
    pub(crate) mxfp8_dout: Option<(Tensor<'a>, MxScales<'a>)>,
    pub(crate) dq: Tensor<'a>,
    pub(crate) dk: Tensor<'a>,
    pub(crate) dv: Tensor<'a>,
    pub(crate) learned: &'a [(&'a str, Tensor<'a>)],
}

impl<'a> Gradients<'a> {
    /// `dout` is read, and the rest are overwritten. Each is shaped like the tensor that it belongs
    /// to. `dq`, `dk` and `dv` may be the parts of one packed tensor.
    pub fn new<T>(
        dout: Tensor<'a, T>,
        dq: Tensor<'a, T>,
        dk: Tensor<'a, T>,
        dv: Tensor<'a, T>,
    ) -> Self {
        let [dout, dq, dk, dv] = [dout, dq, dk, dv].map(Tensor::untyped);
        Self { dout, dlse: None, mxfp8_dout: None, dq, dk, dv, learned: &[] }
    }

    /// Adds the gradient of the LSE, which is laid out as the LSE is.
    pub fn dlse<L>(self, dlse: Tensor<'a, L>) -> Self {
        Self { dlse: Some(dlse.untyped()), ..self }
    }

    /// Asks for the gradients of a [variant](Attention::variant)'s learned tensors, by their names.
    /// Each is contiguous `f32` of its tensor's shape, and is overwritten. Their sums have no fixed
    /// order, so a [deterministic](Attention::deterministic) pass refuses them.
    pub fn learned(self, gradients: &'a [(&'a str, Tensor<'a>)]) -> Self {
        Self { learned: gradients, ..self }
    }
}

impl Attention<'_> {
    /// Enqueues the backward pass on `device`, without waiting for it.
    ///
    /// `out` and `lse` are what [`Attention::forward`] wrote. Rows that see no key, and keys that no
    /// row sees, get zero gradients.
    pub fn backward<T, L>(
        &self,
        device: &Device,
        out: Tensor<T>,
        lse: Tensor<L>,
        gradients: Gradients,
    ) -> Result<()> {
        let (out, lse) = (out.untyped(), lse.untyped());
        let problem = Problem::of(self)?;
        check(device, &problem, &out, &lse, &gradients)?;
        problem.guarded(device, &Results::of_backward(&gradients)?, || {
            problem.with_positive_scale(device, |it| match Teams::backward(device, it)? {
                Some(teams) => teams.run_backward(out, lse, &gradients),
                None => Pass::new(device, it)?.run(out, lse, &gradients),
            })?;
            problem.restore_sign(device, gradients.dq)
        })
    }

    /// The size of the [scratch](Attention::scratch) that the backward pass needs on `device`. It is
    /// linear in the numbers of queries and of keys.
    pub fn backward_scratch_bytes(&self, device: &Device) -> Result<usize> {
        let problem = Problem::of(self)?;
        match Teams::backward(device, &problem)? {
            Some(teams) => Ok(teams.scratch().bytes()),
            None => Ok(Pass::new(device, &problem)?.parts()?.bytes()),
        }
    }
}

fn check(
    device: &Device,
    problem: &Problem,
    out: &Tensor,
    lse: &Tensor,
    gradients: &Gradients,
) -> Result<()> {
    let Gradients { dout, dlse, dq, dk, dv, learned, .. } = gradients;
    let [out, dout, lse] = [("out", out), ("dout", dout), ("lse", lse)];
    let dlse = dlse.as_ref().map(|dlse| ("dlse", dlse));
    let [dq, dk, dv] = [("dq", dq), ("dk", dk), ("dv", dv)];
    let (rows, q, k) = (problem.out, problem.q, problem.k);
    for (side, tensor) in [(rows, out), (rows, dout), (q, dq), (k, dk), (problem.v, dv)] {
        side.expect(tensor, problem.dtype)?;
    }
    [lse].into_iter().chain(dlse).try_for_each(|tensor| rows.expect_statistic(tensor))?;
    if let Some((name, _)) = learned.first().filter(|_| problem.options().deterministic) {
        let reason =
            format!("the gradient of `{name}` is a sum in no fixed order; ask for only one");
        return Err(refuse("deterministic", reason));
    }
    let learned = learned.iter().map(|(name, sums)| (*name, sums));
    let written = Vec::from_iter([dq, dk, dv].into_iter().chain(learned));
    let mut read = vec![Some(out), Some(dout), Some(lse), dlse];
    read.extend(gradients.quantised(problem)?.into_iter().map(Some));
    problem.check_places(device, &read, &written)
}

/// The kernels and the schedule for a problem whose tensors have passed [`check`].
struct Pass<'a> {
    device: &'a Device,
    problem: &'a Problem<'a>,
    prepare: Build<'a>,
    backward: Build<'a>,
    dq: QueryGradient<'a>,
    schedule: Schedule<'a>,
    lists: Lists<'a>,
    scaled: Option<restoration::Backward<'a>>,
}

impl<'a> Pass<'a> {
    fn new(device: &'a Device, problem: &'a Problem<'a>) -> Result<Self> {
        let backward = problem.backward_kernel(device)?;
        let takes_turns = problem.options().deterministic;
        let work = Work {
            side: problem.k,
            division: Division::NONE,
            is_backward: true,
            plan: None,
            takes_turns,
        };
        Ok(Self {
            device,
            problem,
            dq: QueryGradient::new(device, problem, &backward)?,
            prepare: problem.row_kernel(device, Role::Prepare)?,
            backward,
            schedule: Schedule::new(device, problem, &backward, work)?,
            lists: Lists::of(problem, backward),
            scaled: restoration::Backward::of(problem)?,
        })
    }

    fn run(&self, out: Tensor, lse: Tensor, gradients: &Gradients) -> Result<()> {
        let Self { device, problem, backward, .. } = *self;
        let own = problem.options().scores.arguments(&backward, gradients.learned)?;
        problem.audit(device, &backward, &own)?;
        self.parts()?.provide(device, problem.options().scratch, |scratch| {
            let lists = self.lists.write(device, (scratch.part(MASK)?, scratch.part(LISTS)?))?;
            let own = [lists, own].concat();
            self.dq.start(device, problem, gradients.dq)?;
            self.prepare(&scratch, out, gradients)?;
            gradients.learned.iter().try_for_each(|(_, sums)| device.zero(*sums))?;
            if !gradients.learned.is_empty() {
                self.sinks(&scratch, lse, &own)?;
            }
            self.backward(&scratch, lse, gradients, &own)?;
            self.dq.finish(device, (problem, &backward), dq_part(&scratch)?, gradients.dq)?;
            let memory = scratch.part(SCALED)?;
            self.scaled.iter().try_for_each(|it| it.restore_dq(device, memory, lse, gradients))
        })
    }

    fn parts(&self) -> Result<Parts<PARTS>> {
        let (mut words, rows) = ([0; PARTS], self.problem.out.all_rows());
        [words[MASK], words[LISTS]] = self.lists.words()?;
        words[COUNTER] = self.schedule.counter_words();
        if self.problem.options().deterministic && self.dq.is_summed() {
            let skips = self.backward.exports("skips");
            words[TURNS] = if skips { self.problem.k.all_rows() } else { rows };
        }
        words[DQ] = self.dq.words(self.problem, &self.backward);
        words[DELTA] = rows;
        words[SCALED] = self.scaled.as_ref().map_or(0, |it| it.scratch_words());
        Ok(Parts { words, zeroed: if self.dq.is_summed() { DELTA } else { DQ } })
    }

    fn prepare(&self, scratch: &Scratch, out: Tensor, gradients: &Gradients) -> Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        let side = self.problem.out;
        let dout = match (&self.scaled, scratch.part(SCALED)?) {
            (Some(scaled), Some(memory)) => scaled.dout(self.device, memory, gradients)?,
            _ => gradients.dout,
        };
        let args = [
            ("out", heads_first(out)?.into()),
            ("dout", heads_first(dout)?.into()),
            ("dlse", gradients.dlse.into()),
            ("delta", scratch.part::<f32>(DELTA)?.into()),
            ("heads", (side.heads as i32).into()),
            ("rows", (side.rows as i32).into()),
        ];
        // SAFETY: `dlse` and `delta` have an element for each row that the grid covers.
        unsafe { self.prepare.launch(self.device, side.tiles(self.prepare.tile_rows), &args) }
    }

    fn sinks(&self, scratch: &Scratch, lse: Tensor, own: &Arguments) -> Result<()> {
        let kernel = self.backward.companion(self.device, Companion::Sinks);
        if lse.is_empty() || !self.backward.exports("has_sink") {
            return Ok(());
        }
        let lack = || format!("`{}_sinks` was left out of its build", self.backward.bundle.name);
        let kernel = kernel.ok_or_else(|| refuse("variant", lack()))?;
        let statistics = [("lse", lse.into()), ("delta", scratch.part::<f32>(DELTA)?.into())];
        // SAFETY: both have an element for each row, and the kernel clamps the offsets to those.
        unsafe { self.problem.launch_for_each_head(self.device, kernel, &statistics, own) }
    }

    fn backward(
        &self,
        scratch: &Scratch,
        lse: Tensor,
        gradients: &Gradients,
        own: &Arguments,
    ) -> Result<()> {
        let Attention { q, k, v, .. } = *self.problem.inputs;
        let Gradients { dout, dq, dk, dv, .. } = *gradients;
        if k.is_empty() {
            return Ok(());
        }
        let (q, dout) = match dout.is_empty() {
            true => (stand_in(k)?, stand_in(k)?),
            false => (heads_first(q)?, heads_first(dout)?),
        };
        let scaled = self.problem.options().scales;
        let scaled = scaled.map(|scales| scales.backward_arguments(self.problem, gradients));
        let (dout, mut scales) = scaled.transpose()?.unwrap_or((dout, Vec::new()));
        if let Some(scaled) = &self.scaled {
            scales.extend(scaled.arguments(scratch.part(SCALED)?)?);
        }
        let tensors = [
            ("q", q.into()),
            ("k", heads_first(k)?.into()),
            ("v", heads_first(v)?.into()),
            ("dout", dout.into()),
            ("dk", heads_first(dk)?.into()),
            ("dv", heads_first(dv)?.into()),
            ("lse", lse.into()),
            ("delta", scratch.part::<f32>(DELTA)?.into()),
        ];
        let parts = (dq_part(scratch)?, scratch.part(TURNS)?);
        let dq = self.dq.arguments((self.problem, &self.backward), parts, dq)?;
        let order = self.schedule.arguments(scratch.part(COUNTER)?);
        let args = [&tensors[..], &dq, &scales, &self.problem.arguments(), own, &order].concat();
        // SAFETY: the tensors have the extents that the counts describe, and the kernel clamps the
        // offsets and lengths to those.
        unsafe { self.backward.launch(self.device, self.schedule.ctas, &args) }
    }
}

fn dq_part<'s>(scratch: &Scratch<'s>) -> Result<Tensor<'s, f32>> {
    Ok(scratch.part(DQ)?.expect("this part is never empty"))
}
