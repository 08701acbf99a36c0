//! One launch of the pipeline for few queries: its kernel, and how the work is cut.

use tlx_catalogue::{CacheFormat, Role};
use tlx_runtime::{Arg, Device, Result, Tensor};

use super::Cache;
use super::arguments::vectors;
use crate::Attention;
use crate::built::Build;
use crate::checks::{self, refuse};
use crate::contract::size;
use crate::division::{self, Division};
use crate::library::{SHIPPED, Wanted};
use crate::problem::{MAX_COUNT, NO_BOUND, Problem, heads_first, stand_in};

/// The most CTAs of a gang, and the share of the multiprocessors that whole gangs must use.
const LARGEST_GANG: usize = 16;
const LEAST_USE: f64 = 0.95;
/// The fewest blocks in a CTA's share, and the most of a tile that stays whole. Joining two pieces takes
/// about as long as a multiprocessor takes to read that many.
const LEAST_SHARE: i32 = 3;
const WHOLE_STEPS: i32 = 8;
/// How much more than an even share a CTA may have to read, before balancing is worth its own time.
const MOST_UNEVEN_BYTES: usize = 512 << 10;
/// The pieces of a long tile in the batch-invariant mode, and the most that can be asked for.
const INVARIANT_SPLITS: usize = 8;
const MOST_SPLITS: usize = 128;
/// The kernel counts the steps of all tiles together below this.
const MOST_STEPS: usize = 1 << 29;

#[derive(Clone, Copy)]
pub(super) struct Decode<'a> {
    pub kernel: Build<'a>,
    pub packed_heads: usize,
    gang: usize,
    /// The multiprocessors that it may use.
    sms: usize,
    /// The most pieces of a tile, if that is fixed.
    splits: Option<usize>,
    /// The most keys that count towards a tile's cost.
    reach: usize,
}

/// What one launch writes, and what it takes from an earlier one.
#[derive(Clone, Copy)]
pub(super) struct Results<'a> {
    pub out: Tensor<'a>,
    pub lse: Tensor<'a>,
    pub partials: [Option<Tensor<'a, f32>>; 2],
    pub counters: Option<Tensor<'a, i32>>,
    /// The keys of a shared prefix, with the output and the LSE over them.
    pub prefix: Option<(usize, Tensor<'a>, Tensor<'a>)>,
}

impl<'a> Decode<'a> {
    pub fn kernel(device: &Device, problem: &Problem<'a>, cache: &Cache) -> Result<Build<'a>> {
        let role = Role::Decode(cache.format(&problem.inputs.k));
        let plain = Wanted::plain(device.arch(), problem.dtype, problem.q.head_dim);
        let wanted = Wanted { value_dim: problem.v.head_dim, ..plain };
        if problem.options().scores.variant.is_some() {
            return problem.pass(role, wanted);
        }
        let usual = SHIPPED.find(role, wanted).ok_or_else(|| wanted.lack("k", role))?;
        // A sequence's bits must not depend on how the batch is laid out.
        let is_dense = problem.out.batch.is_some() && !cache.batch_invariant;
        let rows = problem.q.heads / problem.k.heads * if is_dense { problem.out.rows } else { 1 };
        if let Some(direct) = direct(device, problem, cache, (usual, wanted))? {
            return Ok(direct);
        }
        let is_wide = role == Role::Decode(CacheFormat::Latent)
            && rows > usual.tile_rows
            && problem.options().scores.option().is_none();
        Ok(is_wide.then(|| SHIPPED.find(Role::DecodeWide, wanted)).flatten().unwrap_or(usual))
    }

    pub fn new(device: &Device, problem: &Problem<'a>, cache: &Cache) -> Result<Self> {
        let (&Problem { batch, out, .. }, options) = (problem, problem.options());
        let kernel = super::pass::own_or(Self::kernel(device, problem, cache)?, problem);
        let packed_heads = division::packings(problem, &kernel).last().unwrap_or(1);
        let runs = out.heads / packed_heads;
        let of_sequence = match out.batch {
            Some(_) => runs * (out.rows * packed_heads).div_ceil(kernel.tile_rows),
            None => runs,
        };
        let sms = usable_sms(device, problem, &kernel)?;
        let fits = |gang: &usize| {
            gang.is_power_of_two()
                && of_sequence.is_multiple_of(*gang)
                && (sms - sms % gang) as f64 >= LEAST_USE * sms as f64
        };
        let gang = match kernel.role {
            Role::DecodeDirect(_) => batch * runs,
            _ => (2..=LARGEST_GANG).rfind(fits).unwrap_or(1),
        };
        let asked = options.splits.map(|splits| (splits as usize).min(MOST_SPLITS));
        let splits = asked.or(cache.batch_invariant.then_some(INVARIANT_SPLITS));
        let tiles = (out.all_rows() / kernel.tile_rows + (batch + 2) * runs).div_ceil(gang).max(1);
        if tiles > MOST_STEPS / 2 {
            return Err(refuse(
                "q",
                format!("its {batch} sequences have too many heads; split it"),
            ));
        }
        let window = window(problem) + kernel.block_rows;
        let window = window.min(options.scores.chunk.unwrap_or(usize::MAX));
        let reach = window.min((MOST_STEPS / tiles - 1) * kernel.block_rows);
        let decode = Self { kernel, packed_heads, gang, sms, splits, reach };
        if decode.partials(problem) >= MAX_COUNT {
            return Err(refuse("splits", "the partial results would be too many; ask for fewer"));
        }
        Ok(decode)
    }

    /// Whether a sequence's results depend on nothing else in the batch.
    pub fn is_fixed(&self) -> bool {
        self.splits.is_some()
    }

    /// The vectors of partial results that it has room for.
    fn partials(&self, problem: &Problem) -> usize {
        let rows = match self.splits {
            None => 2 * self.sms * self.kernel.tile_rows,
            Some(1) => 0,
            Some(splits) => {
                let runs = problem.batch * problem.out.heads / self.packed_heads;
                splits
                    * problem.out.all_rows().min(runs * constant(&self.kernel, "most_split_rows"))
            }
        };
        rows * constant(&self.kernel, "slices")
    }

    /// The words of its counters, unless the device's own serve, and those of its partial outputs and LSEs.
    pub fn scratch_words(&self, device: &Device, problem: &Problem) -> [usize; 3] {
        let vectors = self.partials(problem);
        let counters = match self.splits {
            Some(_) => vectors,
            None if device.is_simulator() => Device::COUNTERS,
            None => 0,
        };
        [counters, vectors * self.kernel.value_dim / constant(&self.kernel, "slices"), vectors]
    }

    /// It leaves out the sequences that have more than `most_queries`.
    pub fn launch(
        &self,
        (device, problem, cache): (&'a Device, &Problem<'a>, &Cache<'a>),
        results: Results<'a>,
        most_queries: usize,
    ) -> Result<()> {
        let (scores, count) = (&problem.options().scores, |it: usize| Arg::from(it as i32));
        let Results { out, lse, partials: [partial_outs, partial_lses], prefix, .. } = results;
        let counters = match results.counters {
            None => device.counters()?,
            own => own,
        };
        let [_, packed_heads, reciprocal] =
            Division { packed_heads: self.packed_heads, splits: 1 }.arguments();
        let skipped = prefix.map_or(0, |it| it.0);
        let mut args = cache.arguments(device, problem, skipped)?;
        args.extend([
            ("balance_packed_heads", packed_heads.1),
            ("balance_packed_reciprocal", reciprocal.1),
            ("balance_runs", count(problem.q.heads / self.packed_heads)),
            ("balance_runs_of_group", count(problem.q.heads / problem.k.heads / self.packed_heads)),
            ("balance_shares", count(self.sms / self.gang)),
            ("balance_gang_bits", count(self.gang.ilog2() as usize)),
            ("balance_reach", count(self.reach)),
            ("balance_least_share", LEAST_SHARE.into()),
            ("balance_whole_steps", WHOLE_STEPS.into()),
            ("balance_splits", count(self.splits.unwrap_or(0))),
            ("balance_most_queries", count(most_queries)),
            ("results_lse", lse.into()),
            ("results_partial_outs", partial_outs.into()),
            ("results_partial_lses", partial_lses.into()),
            ("results_counters", counters.into()),
            ("results_prefix_lse", prefix.map(|it| it.2).into()),
            ("is_plain", scores.option().is_none().into()),
        ]);
        args.extend(
            [vectors!("queries0", problem.inputs.q), vectors!("queries1", cache.value_queries)]
                .concat(),
        );
        args.extend(
            [vectors!("results_out", out), vectors!("results_prefix_out", prefix.map(|it| it.1))]
                .concat(),
        );
        args.extend(scores.arguments(&self.kernel, &[])?);
        if let Some(rows) = size(self.kernel.bundle, "box_rows") {
            args.extend(boxes(problem, cache, skipped, rows)?);
        }
        let ctas = self.sms - self.sms % self.gang;
        // SAFETY: the tensors have the extents that the counts describe, the kernel checks each length,
        // row and page against those, and the scratch has the size that it asked for.
        unsafe { self.kernel.launch_in(problem.order(), device, ctas as u32, &args) }
    }
}

/// The kernel that gives each tile the same number of CTAs, if it takes the call, and if no lengths can
/// make that much less even than the `usual` one's shares.
fn direct(
    device: &Device,
    problem: &Problem,
    cache: &Cache,
    (usual, wanted): (Build, Wanted),
) -> Result<Option<Build<'static>>> {
    let (&Problem { batch, k, out, .. }, options) = (problem, problem.options());
    let role = Role::DecodeDirect(cache.format(&problem.inputs.k));
    let is_free = options.splits.is_none() && !cache.batch_invariant;
    let is_dense = out.batch.and(k.batch).is_some();
    let found = SHIPPED.find(role, wanted).filter(|it| it.head_dim == usual.head_dim);
    let Some(kernel) = found.filter(|_| is_free && is_dense && options.scores.option().is_none())
    else {
        return Ok(None);
    };
    let packed_heads = division::packings(problem, &kernel).last().unwrap_or(1);
    let (tiles, sms) = (batch * out.heads / packed_heads, usable_sms(device, problem, &kernel)?);
    if out.rows * packed_heads > kernel.tile_rows || !(1..=sms).contains(&tiles) {
        return Ok(None);
    }
    let keys = options.longest_keys.map_or(k.rows, |it| it.min(k.rows)).min(window(problem));
    let bytes = keys * (k.head_dim + problem.v.head_dim) * problem.inputs.k.dtype().bytes();
    // At worst one sequence has all the keys.
    let all = bytes * if options.k_used.is_some() { tiles / batch } else { tiles };
    Ok((bytes / (sms / tiles) <= all / sms + MOST_UNEVEN_BYTES).then_some(kernel))
}

/// The multiprocessors that the call allows, and that the device has counters for.
fn usable_sms(device: &Device, problem: &Problem, kernel: &Build) -> Result<usize> {
    let sms = checks::multiprocessors(device, problem.options().sm_margin)? as usize;
    Ok(sms.min(Device::COUNTERS / (2 * constant(kernel, "workers"))))
}

/// The most keys before its own that a query sees.
fn window(problem: &Problem) -> usize {
    problem.window.0.clamp(0, NO_BOUND) as usize
}

/// The arguments of a kernel that copies runs of `rows` keys by TMA, where each lies in one page.
fn boxes<'a>(
    problem: &Problem<'a>,
    cache: &Cache,
    skipped: usize,
    rows: usize,
) -> Result<[(&'static str, Arg<'a>); 3]> {
    let Attention { q, k, v, .. } = *problem.inputs;
    let is_aligned = || cache.k_starts.is_none() && skipped.is_multiple_of(rows);
    let fit = cache.table.is_none() || k.shape()[1].is_multiple_of(rows) && is_aligned();
    let [k, v] = [k, v].map(|pool| if pool.is_empty() { stand_in(q) } else { heads_first(pool) });
    Ok([("pools0", k?.into()), ("pools1", v?.into()), ("has_whole_boxes", fit.into())])
}

fn constant(kernel: &Build, name: &str) -> usize {
    size(kernel.bundle, name).expect("the pipeline exports its sizes")
}
