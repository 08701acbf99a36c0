//! The launches of a forward pass on a cache: the append, any shared prefix, and each sequence's own keys.

use tlx_catalogue::CacheFormat;
use tlx_runtime::{Device, Dtype, Result, Tensor};

use super::arguments::check_strides;
use super::decode::{Decode, Results};
use super::prefill::Prefill;
use super::{Cache, descale_strides};
use crate::attention::Options;
use crate::built::Build;
use crate::checks::refuse;
use crate::cost::Model;
use crate::division::Division;
use crate::problem::{NO_BOUND, Problem};
use crate::scratch::Parts;
use crate::sign::Sign;
use crate::tables::Tables;
use crate::{Alignment, Attention, guard, offsets};

// The parts of the scratch. Only the first starts as zeros.
const COUNTERS: usize = 0;
const PARTIAL_OUTS: usize = 1;
const PARTIAL_LSES: usize = 2;
const GROWN: usize = 3;
const TURNED: usize = 4;
const PREFIX_OUT: usize = 5;
const PREFIX_LSE: usize = 6;
const PREFILL: usize = 7;
const PARTS: usize = 8;

type Scratch<'a> = crate::scratch::Scratch<'a, PARTS>;

/// A shared prefix gets a launch of its own if the other sequences then read this many bytes less.
const LEAST_SAVED_BYTES: usize = 32 << 20;

pub(crate) struct Cached<'a> {
    device: &'a Device,
    problem: &'a Problem<'a>,
    cache: Cache<'a>,
    decode: Decode<'a>,
    prefill: Option<Prefill<'a>>,
}

impl<'a> Cached<'a> {
    /// The pass of a call that has a cache, or whose queries are so few that this is the faster way.
    pub fn of(device: &'a Device, problem: &'a Problem<'a>) -> Result<Option<Self>> {
        let (options, new) = (problem.options(), |cache| Self::new(device, problem, cache));
        if let Some(&cache) = options.cache {
            check(problem, &cache)?;
            return new(cache).map(Some);
        }
        let is_free = options.scheduler.is_none()
            && options.splits.is_none()
            && options.forward_ctas.is_none()
            && options.forward_kernel.is_none();
        let model = Model::new(device, problem)?;
        if !model.may_decode() || !is_free || lacking(options).is_some() {
            return Ok(None);
        }
        // A build may lack the kernel.
        let Ok(own) = new(Cache::dense()) else { return Ok(None) };
        let time = model.decode(&own.decode.kernel, own.decode.packed_heads);
        let general = model.general_forward(Division::choose(device, problem)?.microseconds);
        Ok((time < general).then_some(own))
    }

    fn new(device: &'a Device, problem: &'a Problem<'a>, cache: Cache<'a>) -> Result<Self> {
        let decode = Decode::new(device, problem, &cache)?;
        let prefill =
            problem.options().cache.and_then(|_| Prefill::of(device, problem, &cache, &decode));
        let mut kernels = prefill.iter().map(|it| it.kernel).chain([decode.kernel]);
        if problem.options().forward_kernel.is_some() && kernels.all(|it| it.key().is_some()) {
            return Err(refuse("forward_kernel", "no kernel of this call on a cache has its name"));
        }
        if problem.options().forward_ctas.is_some_and(|ctas| ctas != 1) {
            return Err(refuse("forward_ctas", "a call on a cache has one CTA for each tile"));
        }
        Ok(Self { device, problem, cache, decode, prefill })
    }

    pub fn scratch_bytes(&self) -> Result<usize> {
        Ok(self.parts()?.bytes())
    }

    pub fn run(&self, out: Tensor, lse: Tensor) -> Result<()> {
        let Self { device, problem, cache, .. } = *self;
        let Attention { q, k, v, .. } = problem.inputs;
        let own = [("q", q), ("k", k), ("v", v), ("out", &out)];
        own.into_iter().chain(cache.tensors()).try_for_each(check_strides)?;
        if cache.append.is_some() {
            problem.check_written_keys()?;
        }
        device.check_alarms()?;
        offsets::check_if_asked(device, problem, false)?;
        self.parts()?.provide(device, problem.options().scratch, |scratch| {
            let inputs = self.append(&scratch)?;
            if out.is_empty() {
                return Ok(());
            }
            let problem = Problem::of(&inputs)?;
            problem.with_positive_scale(device, |it| self.attend(it, &scratch, (out, lse)))?;
            problem.add_sinks(device, out, lse)
        })
    }

    fn parts(&self) -> Result<Parts<PARTS>> {
        let Self { device, problem, cache, decode, prefill } = self;
        let mut words = [0; PARTS];
        words[..GROWN].copy_from_slice(&decode.scratch_words(device, problem));
        if let Some(append) = cache.append {
            words[GROWN] = problem.batch;
            words[TURNED] =
                usize::from(append.turns()) * problem.q.all_rows() * problem.q.head_dim / 2;
        }
        if let Some(prefill) = prefill {
            words[PREFILL] = prefill.scratch_bytes(device, *problem.inputs)? / 4;
        } else if self.shares_prefix() {
            // The prefix may have another kernel, with larger tiles.
            let own =
                self.on_prefix(problem, |it, problem, _| Ok(it.scratch_words(device, problem)))?;
            words.iter_mut().zip(own).for_each(|(words, own)| *words = own.max(*words));
            words[PREFIX_LSE] = problem.out.all_rows();
            words[PREFIX_OUT] = words[PREFIX_LSE] * problem.out.head_dim / 2;
        }
        Ok(Parts { words, zeroed: PARTIAL_OUTS })
    }

    /// Adds any new keys, and gives the inputs as they then are.
    fn append<'b>(&self, scratch: &Scratch<'b>) -> Result<Attention<'b>>
    where
        'a: 'b,
    {
        let (Self { device, problem, cache, .. }, mut inputs) = (self, *self.problem.inputs);
        let (Some(append), Some(grown)) = (cache.append, scratch.part::<i32>(GROWN)?) else {
            return Ok(inputs);
        };
        let turned = like(scratch, TURNED, inputs.q)?;
        append.run((device, problem, cache), grown, turned)?;
        inputs.q = turned.unwrap_or(inputs.q);
        Ok(inputs.k_used(grown))
    }

    fn attend(
        &self,
        problem: &Problem,
        scratch: &Scratch,
        (out, lse): (Tensor, Tensor),
    ) -> Result<()> {
        let Self { device, cache, decode, .. } = *self;
        let tables = Tables::of(device, problem, &decode.kernel)?;
        let partials = [scratch.part(PARTIAL_OUTS)?, scratch.part(PARTIAL_LSES)?];
        let mut results =
            Results { out, lse, partials, counters: scratch.part(COUNTERS)?, prefix: None };
        if let (Some(out), Some(lse)) =
            (like(scratch, PREFIX_OUT, out)?, scratch.part::<f32>(PREFIX_LSE)?)
        {
            let own = Results { out: as_one_sequence(out)?, lse: lse.untyped(), ..results };
            self.on_prefix(problem, |it, problem, cache| {
                it.launch((device, problem, cache), own, i32::MAX as usize)
            })?;
            results.prefix = Some((cache.shared_prefix, out, lse.untyped()));
        }
        if let Some(prefill) = self.prefill {
            let own = scratch.part::<u8>(PREFILL)?.map(Tensor::untyped);
            prefill.run((device, *problem.inputs, &cache), own, (out, lse))?;
        }
        // It comes last, as it also checks the lengths of the sequences that it leaves out.
        let most_queries = self.prefill.map_or(i32::MAX as usize, |it| it.fewest_queries);
        decode.launch((device, problem, &cache), results, most_queries)?;
        let Some(tables) = tables else { return Ok(()) };
        let own = problem.options().scores.arguments(&decode.kernel, &[])?;
        tables.guard(device, problem, &guard::Results::of_forward(out, lse)?, &own)
    }

    /// Whether the shared prefix has a launch of its own. All queries must then treat its keys alike.
    fn shares_prefix(&self) -> bool {
        let Self { problem, cache, decode, .. } = self;
        let (options, keys) = (problem.options(), cache.shared_prefix);
        let bytes = keys * problem.k.heads * (problem.k.head_dim + problem.v.head_dim) * 2;
        let least = if self.device.is_simulator() { 1 } else { LEAST_SAVED_BYTES };
        let is_alike = options.scores.ignores_positions()
            && (problem.window.0, options.alignment) == (NO_BOUND, Alignment::BottomRight)
            && problem.window.1 >= 0
            && cache.descales.iter().all(|&it| descale_strides(it)[0] == 0);
        let is_joinable = |it: Tensor| as_one_sequence(it).is_ok();
        is_alike
            && !decode.is_fixed()
            && cache.k_starts.or(options.k_offsets).is_none()
            && [problem.inputs.q].into_iter().chain(cache.value_queries).all(is_joinable)
            && keys <= problem.k.rows
            && bytes.saturating_mul(problem.batch.saturating_sub(1)) >= least
    }

    /// Gives `take` the launch that has all queries as one sequence, whose keys are the first sequence's.
    fn on_prefix<R>(
        &self,
        problem: &Problem,
        take: impl FnOnce(Decode, &Problem, &Cache) -> Result<R>,
    ) -> Result<R> {
        let (Attention { q, k, v, options }, device) = (*problem.inputs, self.device);
        let first = |it: Option<Tensor<'a>>, axes| {
            it.map(|it| if it.shape().len() == axes { it.slice(0, 0..1) } else { Ok(it) })
                .transpose()
        };
        let cache = Cache {
            rows: first(self.cache.rows, 1)?,
            q_used: None,
            descales: [first(self.cache.descales[0], 2)?, first(self.cache.descales[1], 2)?],
            value_queries: self.cache.value_queries.map(as_one_sequence).transpose()?,
            ..self.cache
        };
        let options = Options {
            q_offsets: None,
            k_used: None,
            causal: false,
            window: (None, None),
            cache: Some(&cache),
            ..options
        };
        let inputs = Attention { q: as_one_sequence(q)?, k, v, options };
        let mut problem = Problem::of(&inputs)?;
        problem.k.rows = cache.shared_prefix;
        take(Decode::new(device, &problem, &cache)?, &problem, &cache)
    }
}

/// The caller's forward kernel if it has the name of `usual`, and else `usual`.
pub(super) fn own_or<'a>(usual: Build<'a>, problem: &Problem<'a>) -> Build<'a> {
    let own = problem.options().forward_kernel.and_then(|kernel| {
        let bundle = kernel.bundle(usual.bundle.arch).ok()?;
        let dims = [usual.head_dim, usual.value_dim];
        (bundle.name == usual.bundle.name).then(|| Build::new(kernel, bundle, usual.role, dims))
    });
    own.unwrap_or(usual)
}

/// The name of an option that the pipeline for few queries lacks.
fn lacking(options: &Options) -> Option<&'static str> {
    let all = [
        options.shared_q.then_some("shared_q"),
        options.scales.map(|_| "q_scales"),
        options.blocks.map(|_| "blocks"),
        options.plan.map(|_| "plan"),
        options.scores.dropout.map(|_| "dropout"),
        options.scores.mask.map(|_| "mask"),
        options.scores.bias.map(|_| "bias"),
    ];
    all.into_iter().flatten().next()
}

fn check(problem: &Problem, cache: &Cache) -> Result<()> {
    if let Some(name) = lacking(problem.options()) {
        return Err(refuse(name, "it does not combine with a cache"));
    }
    if let Some(qv) = &cache.value_queries {
        problem.out.expect(("value_queries", qv), problem.dtype)?;
        if cache.format(&problem.inputs.k) == CacheFormat::Fp8 {
            return Err(refuse(
                "value_queries",
                format!("they need a 16-bit cache, and `k` is {}", Dtype::E4m3),
            ));
        }
        if problem.sign != Sign::Positive {
            return Err(refuse("scale", "with `value_queries` it must be positive"));
        }
    }
    cache.append.map_or(Ok(()), |append| append.check(problem))
}

/// A `part` of the scratch as a contiguous tensor of the type and the shape of `model`.
fn like<'a>(scratch: &Scratch<'a>, part: usize, model: Tensor) -> Result<Option<Tensor<'a>>> {
    let bytes = scratch.part::<u8>(part)?;
    bytes.map(|it| it.cast_to(model.dtype())?.reshape(model.shape())).transpose()
}

/// The rows of all sequences, as a batch of one. It fails unless they lie evenly.
fn as_one_sequence(tensor: Tensor) -> Result<Tensor> {
    let (rows, stride) = match (tensor.shape(), tensor.strides()) {
        (&[rows, _, _] | &[rows, 1, _, _], &[stride, ..]) => (rows, stride),
        (&[batch, rows, ..], &[outer, stride, ..]) if outer == rows * stride => {
            (batch * rows, stride)
        }
        _ => return Err(refuse("q", "its sequences do not follow each other")),
    };
    let ([.., heads, width], [.., head, column]) = (tensor.shape(), tensor.strides()) else {
        unreachable!("it has three axes or four");
    };
    tensor.strided(&[1, rows, *heads, *width], &[0, stride, *head, *column])
}
