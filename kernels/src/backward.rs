//! The backward pass.
//!
//! `prepare` takes each row's `delta`, and `backward` writes `dk` and `dv`. How they get from its
//! tiles to the tensors is up to a [`QueryGradient`] and to [`KeyGradients`].

use tlx_catalogue::{Companion, Role};
use tlx_runtime::{Device, Element, Order, Result, Tensor};

use crate::built::Build;
use crate::checks::refuse;
use crate::division::Division;
use crate::guard::Results;
use crate::hooks::Hooks;
use crate::interleaving::Interleaving;
use crate::key_gradients::KeyGradients;
use crate::own::Arguments;
use crate::problem::{MAX_COUNT, Problem, heads_first, stand_in};
use crate::query_gradient::QueryGradient;
use crate::restoration;
use crate::schedule::{Schedule, Work, countable};
use crate::scratch::Parts;
use crate::sparse::{Lists, slots};
use crate::strided::{Strided, names};
use crate::teams::Teams;
use crate::{Attention, MxScales};

// The parts of the scratch. The first starts as zeros, and `prepare` zeroes the second.
const MASK: usize = 0;
const ZEROED: usize = 1;
const PARKED: usize = 2;
const DELTA: usize = 3;
const LISTS: usize = 4;
const SCALED: usize = 5;
const DK_PARTS: usize = 6;
const DV_PARTS: usize = 7;
const PARTS: usize = 8;

// The pieces of `ZEROED`, each of whole lines.
const COUNTER: usize = 0;
const TURNS: usize = 1;
const DQ_SUMS: usize = 2;
const LINE_WORDS: usize = 32;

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

    /// Asks for the gradients of the `bias`, the `sinks` or a [variant](Attention::variant)'s learned
    /// tensors, by their names. Each is contiguous `f32` of its tensor's shape, and is overwritten. A
    /// [deterministic](Attention::deterministic) pass refuses those that are sums in no fixed order: all
    /// but those of the sinks, and of a bias that repeats along no axis.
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
        let inputs = self.learning(gradients.learned);
        let problem = Problem::of(&inputs)?;
        check(device, &problem, &out, &lse, &gradients)?;
        if let Some(hooks) = Hooks::of(device, &problem)? {
            return hooks.backward(out, lse, gradients);
        }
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
        if let Some(hooks) = Hooks::of(device, &problem)? {
            return Ok(hooks.backward_parts()?.bytes());
        }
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
    if problem.options().cache.is_some() {
        return Err(refuse("cache", "a call on a cache has no backward pass"));
    }
    let Gradients { dout, dlse, dq, dk, dv, learned, .. } = gradients;
    let [out, dout, lse] = [("out", out), ("dout", dout), ("lse", lse)];
    let dlse = dlse.as_ref().map(|dlse| ("dlse", dlse));
    let [dq, dk, dv] = [("dq", dq), ("dk", dk), ("dv", dv)];
    let (rows, q, k) = (problem.out, problem.q, problem.k);
    for (side, tensor) in [(rows, out), (rows, dout), (q, dq), (k, dk), (problem.v, dv)] {
        side.expect(tensor, problem.dtype)?;
    }
    [lse].into_iter().chain(dlse).try_for_each(|tensor| rows.expect_statistic(tensor))?;
    if let Some((name, _)) =
        learned.iter().find(|it| problem.options().deterministic && problem.gradient_varies(it.0))
    {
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
    interleaving: Interleaving,
    dq: QueryGradient<'a>,
    keys: KeyGradients<'a>,
    schedule: Schedule<'a>,
    lists: Lists<'a>,
    scaled: Option<restoration::Backward<'a>>,
}

impl<'a> Pass<'a> {
    fn new(device: &'a Device, problem: &'a Problem<'a>) -> Result<Self> {
        let backward = problem.backward_kernel(device)?;
        let interleaving @ Interleaving { splits, .. } =
            Interleaving::of(device, problem, &backward)?;
        let work = Work {
            side: problem.k,
            division: Division { splits, ..Division::NONE },
            is_backward: true,
            plan: None,
            takes_turns: problem.options().deterministic,
        };
        Ok(Self {
            device,
            problem,
            dq: QueryGradient::new(device, problem, &backward, splits)?,
            keys: KeyGradients { problem, splits },
            prepare: problem.row_kernel(device, Role::Prepare)?,
            backward,
            interleaving,
            schedule: Schedule::new(device, problem, &backward, work)?,
            lists: Lists::of(device, problem, backward)?,
            scaled: restoration::Backward::of(problem)?,
        })
    }

    fn run(&self, out: Tensor, lse: Tensor, gradients: &Gradients) -> Result<()> {
        let Self { device, problem, backward, .. } = *self;
        let Gradients { dq, dk, dv, learned, .. } = *gradients;
        let own = problem.options().scores.arguments(&backward, learned)?;
        self.parts()?.provide(device, problem.options().scratch, |scratch| {
            let own = self.lists.write(device, (scratch.part(MASK)?, scratch.part(LISTS)?), own)?;
            problem.audit(device, &backward, &own)?;
            self.dq.start(device, problem, dq)?;
            self.prepare(&scratch, out, gradients)?;
            self.mend_deltas(&scratch, lse, gradients, &own)?;
            if !problem.options().scores.is_within_hooks {
                learned.iter().try_for_each(|(_, sums)| device.zero(*sums))?;
            }
            if !learned.is_empty() {
                self.sinks(&scratch, lse, (&own, learned))?;
            }
            self.backward(&scratch, lse, gradients, &own)?;
            let join = |finish: &Build| {
                self.keys.join(finish, self.written(&scratch, gradients)?, [dk, dv])
            };
            self.dq.finish(device, problem, (self.dq_part(&scratch)?, dq), join)?;
            let memory = scratch.part(SCALED)?;
            self.scaled.iter().try_for_each(|it| it.restore_dq(device, memory, lse, gradients))
        })
    }

    fn parts(&self) -> Result<Parts<PARTS>> {
        let (mut words, rows) = ([0; PARTS], self.problem.out.all_rows());
        [words[MASK], words[LISTS]] = self.lists.words()?;
        [words[DK_PARTS], words[DV_PARTS]] = self.keys.words();
        words[ZEROED] = self.zeroed_words().iter().sum();
        if !self.dq.is_summed() {
            words[PARKED] = self.dq.words(self.problem, &self.backward);
        }
        words[DELTA] = rows;
        words[SCALED] = self.scaled.as_ref().map_or(0, |it| it.scratch_words());
        Ok(Parts { words, zeroed: if self.prepare_zeroes() { ZEROED } else { ZEROED + 1 } })
    }

    fn zeroed_words(&self) -> [usize; 3] {
        let (mut words, Self { problem, backward, .. }) = ([0; 3], self);
        words[COUNTER] = self.schedule.counter_words();
        if self.dq.is_summed() {
            words[DQ_SUMS] = self.dq.words(problem, backward);
            words[TURNS] = match problem.options().deterministic {
                false => 0,
                true if backward.exports("splits") => self.schedule.tiles,
                true if backward.exports("skips") => problem.k.all_rows(),
                true => problem.out.all_rows(),
            };
        }
        words.map(|words| words.next_multiple_of(LINE_WORDS))
    }

    /// That of an older export does not, and without rows it does not run.
    fn prepare_zeroes(&self) -> bool {
        let lines = self.zeroed_words().iter().sum::<usize>() / LINE_WORDS;
        self.prepare.exports("zeroes") && self.problem.out.all_rows() > 0 && lines <= MAX_COUNT
    }

    /// `None` if the piece has no words.
    fn zeroed<'s, T: Element>(
        &self,
        scratch: &Scratch<'s>,
        piece: usize,
    ) -> Result<Option<Tensor<'s, T>>> {
        let words = self.zeroed_words();
        let start = words[..piece].iter().sum::<usize>();
        let all = scratch.part::<T>(ZEROED)?.filter(|_| words[piece] > 0);
        all.map(|all| all.slice(0, start..start + words[piece])).transpose()
    }

    fn dq_part<'s>(&self, scratch: &Scratch<'s>) -> Result<Tensor<'s, f32>> {
        Ok(self.zeroed(scratch, DQ_SUMS)?.or(scratch.part(PARKED)?).expect("`dq` has one of them"))
    }

    /// Where the pipeline puts `dk` and `dv`.
    fn written<'s>(
        &self,
        scratch: &Scratch<'s>,
        gradients: &Gradients<'s>,
    ) -> Result<[Tensor<'s>; 2]> {
        let dk = self.keys.written(gradients.dk, scratch.part(DK_PARTS)?)?;
        Ok([dk, self.keys.written(gradients.dv, scratch.part(DV_PARTS)?)?])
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
        let zeroed = scratch.part::<f32>(ZEROED)?.filter(|_| self.prepare_zeroes());
        let args = [
            ("out", heads_first(out)?.into()),
            ("dout", heads_first(dout)?.into()),
            ("dlse", gradients.dlse.into()),
            ("delta", scratch.part::<f32>(DELTA)?.into()),
            ("zeroed", zeroed.into()),
            ("zeroed_lines", (zeroed.map_or(0, |it| it.shape()[0] / LINE_WORDS) as i32).into()),
            ("heads", (side.heads as i32).into()),
            ("rows", (side.rows as i32).into()),
        ];
        // SAFETY: `dlse` and `delta` have an element for each row that the grid covers, and `zeroed`
        // has its lines.
        unsafe { self.prepare.launch(self.device, side.tiles(self.prepare.tile_rows), &args) }
    }

    /// Under dropout, or a variant's own normaliser, `out` is too coarse for the deltas of some rows.
    fn mend_deltas(
        &self,
        scratch: &Scratch,
        lse: Tensor,
        gradients: &Gradients,
        own: &Arguments,
    ) -> Result<()> {
        let Self { device, problem, .. } = *self;
        let Attention { q, k, v, .. } = *problem.inputs;
        let scores = &problem.options().scores;
        let kernel = match self.backward.exports("normalises") {
            true => Some(self.backward.needed(device, Companion::Delta, "variant")?),
            false if scores.dropout.is_none() && scores.variant.is_none() => None,
            false => self.backward.companion(device, Companion::Delta),
        };
        let Some(kernel) = kernel.filter(|_| problem.has_scores()) else { return Ok(()) };
        let delta = scratch.part::<f32>(DELTA)?;
        let statistics =
            [("lse", lse.into()), ("dlse", gradients.dlse.into()), ("delta", delta.into())];
        let mut args = [&statistics[..], &problem.arguments(), own].concat();
        let names = [names!("q"), names!("k"), names!("v"), names!("dout")];
        for (tensor, names) in [q, k, v, gradients.dout].into_iter().zip(names) {
            args.extend(Strided::vectors(tensor)?.arguments(names));
        }
        let ctas = countable(slots(problem, problem.out, kernel.tile_rows) * problem.out.heads)?;
        // SAFETY: the tensors have the extents that the counts describe, and the kernel clamps the
        // offsets to those.
        unsafe { kernel.launch(device, ctas, &args) }
    }

    fn sinks(
        &self,
        scratch: &Scratch,
        lse: Tensor,
        (own, learned): (&Arguments, &[(&str, Tensor)]),
    ) -> Result<()> {
        if lse.is_empty() {
            return Ok(());
        }
        let statistics = [("lse", lse.into()), ("delta", scratch.part::<f32>(DELTA)?.into())];
        if !self.backward.exports("has_sink") {
            return self.problem.sum_gradient_of_sinks(self.device, &statistics, learned);
        }
        let kernel = self.backward.needed(self.device, Companion::Sinks, "variant")?;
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
        let Gradients { dout, dq, .. } = *gradients;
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
        let [dk, dv] = self.written(scratch, gradients)?;
        let tensors = [
            ("q", q.into()),
            ("k", heads_first(k)?.into()),
            ("v", heads_first(v)?.into()),
            ("dout", dout.into()),
            ("dk", dk.into()),
            ("dv", dv.into()),
            ("lse", lse.into()),
            ("delta", scratch.part::<f32>(DELTA)?.into()),
        ];
        let parts = (self.dq_part(scratch)?, self.zeroed(scratch, TURNS)?);
        let dq = self.dq.arguments(self.problem, parts, dq)?;
        let splits = self.interleaving.arguments(self.schedule.sections);
        let order = self.schedule.arguments(self.zeroed(scratch, COUNTER)?);
        let args =
            [&tensors[..], &dq, &splits, &scales, &self.problem.arguments(), own, &order].concat();
        // It reads its inputs without waiting, which is safe once `prepare` has started.
        let overlaps = self.backward.exports("overlaps") && self.problem.out.all_rows() > 0;
        let start = if overlaps { Order::Overlapping } else { Order::After };
        // SAFETY: the tensors have the extents that the counts describe, and the kernel clamps the
        // offsets and lengths to those.
        unsafe { self.backward.launch_in(start, self.device, self.schedule.ctas, &args) }
    }
}
