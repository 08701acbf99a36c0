//! The launches of the quantisers, once their arguments are checked.

use std::ptr;

use tlx_catalogue::{Role, Scaling};
use tlx_runtime::{Arg, Device, Dtype, Result, Tensor};

use super::Quantiser;
use crate::built::Build;
use crate::guard::Results;
use crate::library::Wanted;
use crate::notes::{Kind, Notes, notes};
use crate::problem::{Problem, heads_first, order};
use crate::scales::strides;
use crate::strided::{Strided, names};
use crate::{Attention, checks, contract};

/// One tensor's conversion to `data`, or from it.
pub(super) struct Job<'a> {
    pub quantiser: Quantiser<'a>,
    pub kernel: Build<'static>,
    /// The arguments that only this kernel takes.
    pub own: Vec<(&'static str, Arg<'a>)>,
    pub data: Tensor<'a>,
    pub notes: Notes<'a>,
    /// The scales of which the kernel does not write all.
    pub zeroed: Vec<Tensor<'a>>,
}

/// Enqueues roundings. All records come first, since queries read their keys'.
pub(super) fn round(device: &Device, jobs: &[Job]) -> Result<()> {
    jobs.iter().flat_map(|job| &job.zeroed).try_for_each(|&scales| device.zero(scales))?;
    guard_each(device, jobs, &|| {
        for job in jobs.iter().filter(|job| job.notes.has_records()) {
            job.quantiser.annotate(device, job.notes)?;
        }
        convert(device, &Vec::from_iter(jobs))
    })
}

fn guard_each(device: &Device, jobs: &[Job], pass: &dyn Fn() -> Result<()>) -> Result<()> {
    let Some((last, others)) = jobs.split_last() else { return pass() };
    last.quantiser.guarded(device, last.data, || guard_each(device, others, pass))
}

/// Enqueues the jobs' kernels, each with as many neighbouring jobs as it takes.
pub(super) fn convert(device: &Device, jobs: &[&Job]) -> Result<()> {
    let jobs = Vec::from_iter(jobs.iter().copied().filter(|job| !job.quantiser.x.is_empty()));
    for alike in jobs.chunk_by(|a, b| ptr::eq(a.kernel.bundle, b.kernel.bundle)) {
        let places = contract::size(alike[0].kernel.bundle, "jobs");
        alike.chunks(places.unwrap_or(1)).try_for_each(|jobs| launch(device, jobs, places))?;
    }
    Ok(())
}

/// A kernel with several `places` for jobs has the number of each in its arguments' names.
fn launch(device: &Device, jobs: &[&Job], places: Option<usize>) -> Result<()> {
    let (mut named, mut blocks) = (Vec::new(), 0);
    for place in 0..places.unwrap_or(1) {
        let prefix = places.map_or(String::new(), |_| format!("jobs{place}_"));
        // A spare place gets the first job again, with no blocks.
        let (job, is_spare) = jobs.get(place).map_or((jobs[0], true), |&job| (job, false));
        let (side, batch) = job.quantiser.side()?;
        blocks += if is_spare { 0 } else { side.blocks(batch).iter().product() };
        named.extend(job.arguments()?.into_iter().map(|(name, value)| {
            let value = if is_spare && name == "blocks" { 0.into() } else { value };
            (format!("{prefix}{name}"), value)
        }));
    }
    let args = Vec::from_iter(named.iter().map(|(name, value)| (name.as_str(), *value)));
    let margin = jobs.iter().map(|job| job.quantiser.sm_margin).max().unwrap_or_default();
    let ctas = checks::multiprocessors(device, margin)?.min(blocks as u32);
    // SAFETY: the scales have an element or a tile for each block, and notes of their kind. The
    // kernel clamps the offsets to the rows.
    unsafe { jobs[0].kernel.launch_in(order(margin), device, ctas, &args) }
}

impl<'a> Job<'a> {
    fn arguments(&self) -> Result<Vec<(&'static str, Arg<'a>)>> {
        let Self { quantiser, notes, .. } = *self;
        let (side, batch) = quantiser.side()?;
        let data = heads_first(self.data)?.bitcast::<u8>()?;
        let tensors = [("x", heads_first(quantiser.x)?.into()), ("data", data.into())];
        let blocks = side.block_arguments(batch, quantiser.offsets);
        let both = both_notes(notes, quantiser.key_notes()?.unwrap_or(notes.ignored()))?;
        Ok([&tensors[..], &blocks, &both, &self.own].concat())
    }
}

impl Quantiser<'_> {
    /// Runs `pass`, which writes `result`, and has the offsets checked as attention's are.
    pub(super) fn guarded(
        &self,
        device: &Device,
        result: Tensor,
        pass: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (Some(offsets), (side, batch)) = (self.offsets, self.side()?) else { return pass() };
        let (x, spoilt) = (self.x, [Strided::vectors(result)?, Strided::default()]);
        let (rows, results) = if self.offsets_name == "k_offsets" {
            let no_queries = x.strided(&[batch, 0, side.heads, side.head_dim], &[0, 0, 0, 1])?;
            (Attention::new(no_queries, x, x), Results { of_keys: spoilt, ..Results::default() })
        } else {
            let has_one_side = self.offsets_name == "offsets";
            let results = Results { of_queries: spoilt, has_one_side, ..Results::default() };
            (Attention::new(x, x, x).q_offsets(offsets), results)
        };
        Problem::of(&rows.k_offsets(offsets))?.guarded(device, &results, pass)
    }

    fn annotate(&self, device: &Device, notes: Notes) -> Result<()> {
        let (side, batch) = self.side()?;
        let request = [
            ("x", heads_first(self.x)?.into()),
            ("centres", self.centres.into()),
            ("rotates", self.seed.is_some().into()),
            ("seed", self.seed.unwrap_or_default().into()),
            ("spare", (notes.kind.spare() as i32).into()),
        ];
        let probed = Strided::vectors(self.x)?.arguments(names!("probed"));
        let [sequences @ .., _] = side.block_arguments(batch, self.offsets);
        let args = [&request[..], &probed, &sequences, &notes.arguments(notes!("notes"))?].concat();
        let kernel = kernel(device, (Scaling::Fp8, Role::Annotate), notes, None)?;
        // SAFETY: the notes have a record for each head of each sequence, and the kernel clamps the
        // offsets to the rows.
        unsafe {
            kernel.launch_in(order(self.sm_margin), device, (batch * side.heads) as u32, &args)
        }
    }
}

/// The kernel of `role` for a tensor with its `own` notes, and those of its `keys`.
pub(crate) fn kernel(
    device: &Device,
    (scaling, role): (Scaling, Role),
    own: Notes,
    keys: Option<Notes>,
) -> Result<Build<'static>> {
    let wanted = Wanted { scaling, ..Wanted::plain(device.arch(), Dtype::Bf16, own.side.head_dim) };
    // A wider kernel would rotate by a wider matrix.
    match keys.iter().chain([&own]).any(|it| it.kind == Kind::Rotated) {
        true => wanted.shipped_exactly(role),
        false => wanted.shipped(role),
    }
}

/// The launch arguments for the notes of a tensor, and those of its keys.
pub(crate) fn both_notes<'a>(
    own: Notes<'a>,
    keys: Notes<'a>,
) -> Result<Vec<(&'static str, Arg<'a>)>> {
    let group = [("group", ((own.side.heads / keys.side.heads) as i32).into())];
    Ok([&own.arguments(notes!("own"))?[..], &keys.arguments(notes!("keys"))?, &group].concat())
}

/// Those with which a kernel reads `data` and its scales, and writes `shifts`.
pub(crate) fn undoing_arguments<'a>(
    data: Tensor,
    Notes { scales, side, .. }: Notes<'a>,
    batch: usize,
    shifts: Notes<'a>,
) -> Result<Vec<(&'static str, Arg<'a>)>> {
    let mx = Some(scales).filter(|it| it.dtype() == Dtype::E8m0);
    let steps = if mx.is_some() { [0; 3] } else { strides("scales", &scales, side, batch)? };
    let own = [
        ("fp8_scales", mx.is_none().then_some(scales).into()),
        ("fp8_sequence_stride", steps[0].into()),
        ("fp8_head_stride", steps[1].into()),
        ("fp8_block_stride", steps[2].into()),
        ("mx_scales", mx.into()),
        ("mx_stride", stride(mx)),
        ("is_e5m2", (data.dtype() == Dtype::E5m2).into()),
    ];
    Ok([&own[..], &shifts.arguments(notes!("target"))?].concat())
}

/// The blocks from one head's scales to the next's.
pub(crate) fn stride(scales: Option<Tensor>) -> Arg<'static> {
    scales.map_or(0, |scales| scales.shape()[2] as i32).into()
}
