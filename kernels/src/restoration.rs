//! What attention does about its inputs' notes: it refuses those that do not fit each other, and gives
//! its passes what they need to put the centres back.

use tlx_catalogue::{Role, Scaling};
use tlx_runtime::{Arg, Complaint, Device, Dtype, Result, Tensor};

use crate::checks::{self, refuse};
use crate::library::Wanted;
use crate::notes::{CENTRES, Kind, Notes, notes};
use crate::problem::{Problem, heads_first};
use crate::quantiser::{both_notes, kernel, stride, undoing_arguments};
use crate::scales::{BLOCK_ROWS, CUT, PACKED_BYTES, Scales};
use crate::{Gradients, Quantiser};

/// The arguments that the kernels complain about, in the order of their numbers.
const SCALES: [&str; 3] = ["q_scales", "k_scales", "v_scales"];

/// The sums of each mass of dS in a deterministic pass, which are then exact.
const EXACT_BINS: usize = 64;

type Arguments<'a> = Vec<(&'static str, Arg<'a>)>;

/// Refuses notes on `q`, `k` and `v` under which their products would not be those of the tensors.
pub(crate) fn check_notes([q, k, v]: [Kind; 3], shared_q: bool) -> Result<()> {
    let (name, reason) = if k == Kind::ForKeys || v == Kind::ForKeys {
        (SCALES[if k == Kind::ForKeys { 1 } else { 2 }], "they are those of queries")
    } else if v == Kind::Rotated {
        ("v_scales", "`v` is rotated, which only queries and keys may be")
    } else if k == Kind::Rotated && q < Kind::Centred {
        let reason = "`k` is rotated, and `q` has no note of whether it is; quantise it with \
            `for_keys` in Rust, or pass it in bfloat16 in Python";
        ("q_scales", reason)
    } else if q == Kind::Rotated && k < Kind::Centred {
        ("k_scales", "`q` is rotated, and `k` has no note of whether it is; quantise it again")
    } else if q == Kind::ForKeys && shared_q {
        ("q_scales", "a shared query meets other keys in each sequence, so it takes no `for_keys`")
    } else {
        return Ok(());
    };
    Err(refuse(name, format!("{reason}. {CUT}")))
}

/// Scratch for a pass on scaled inputs: rows like the queries, notes with shifts, and masses.
struct Room {
    bytes: [usize; 3],
    scales: Vec<usize>,
}

impl Room {
    /// Each row has `element` bytes for each of its elements, and `masses` numbers.
    fn new(
        problem: &Problem,
        is_mx: bool,
        [element, masses]: [usize; 2],
        has_shifts: bool,
    ) -> Self {
        let (rows, mut scales) = (problem.out.all_rows(), Vec::new());
        scales.extend(Kind::ForKeys.shape(problem.out, problem.batch, is_mx));
        scales.extend(is_mx.then_some(PACKED_BYTES));
        let notes = scales.iter().product::<usize>() * if is_mx { 1 } else { 4 };
        let notes = if has_shifts { notes } else { 0 };
        Self { bytes: [rows * problem.out.head_dim * element, notes, rows * masses * 4], scales }
    }

    fn words(&self) -> usize {
        self.bytes.iter().sum::<usize>() / 4
    }

    /// The rows, of a multiple of 16 bytes, leave the other parts aligned.
    fn part<'s>(&self, memory: Tensor<'s, u8>, part: usize, dtype: Dtype) -> Result<Tensor<'s>> {
        let start = self.bytes[..part].iter().sum::<usize>();
        memory.slice(0, start..start + self.bytes[part])?.cast_to(dtype)
    }

    fn rows<'s>(
        &self,
        memory: Tensor<'s, u8>,
        problem: &Problem,
        dtype: Dtype,
    ) -> Result<Tensor<'s>> {
        let side = problem.out;
        let shape =
            Vec::from_iter(side.batch.into_iter().chain([side.rows, side.heads, side.head_dim]));
        self.part(memory, 0, dtype)?.reshape(&shape)
    }

    fn notes<'s>(
        &self,
        memory: Tensor<'s, u8>,
        problem: &Problem,
        dtype: Dtype,
    ) -> Result<Notes<'s>> {
        let scales = self.part(memory, 1, dtype)?.reshape(&self.scales)?;
        Ok(Notes::of(scales, problem.out, problem.batch))
    }
}

/// The forward pass's part. Queries that were not quantised for their keys may need a kernel before it.
pub(crate) struct Forward<'a> {
    problem: &'a Problem<'a>,
    scales: Scales<'a>,
    room: Option<Room>,
}

impl<'a> Forward<'a> {
    /// `None` if the inputs have no scales.
    pub fn of(problem: &'a Problem<'a>) -> Option<Self> {
        let scales = problem.options().scales?;
        let [q, k, _] = scales.notes(problem);
        let is_due = q.kind != Kind::ForKeys && (q.has_records() || k.has_records());
        let room =
            is_due.then(|| Room::new(problem, scales.scaling() == Scaling::Mxfp8, [1, 0], true));
        Some(Self { problem, scales, room })
    }

    pub fn scratch_words(&self) -> usize {
        self.room.as_ref().map_or(0, Room::words)
    }

    /// Enqueues what must precede the pass. Returns its queries, and its arguments for scales and notes.
    pub fn prepare<'s>(
        &self,
        device: &'s Device,
        memory: Option<Tensor<'s, u8>>,
    ) -> Result<(Tensor<'s>, Arguments<'s>)>
    where
        'a: 's,
    {
        let Self { problem, scales, .. } = *self;
        let ([q, k, v], is_mx) = (scales.notes(problem), scales.scaling() == Scaling::Mxfp8);
        let (mut data, mut shifts, mut sign) = (problem.inputs.q, q, former_sign(problem));
        let (mut restored, mut restores_all) = (None, false);
        if let (Some(room), Some(memory)) = (&self.room, memory) {
            data = room.rows(memory, problem, data.dtype())?;
            shifts = room.notes(memory, problem, q.scales.dtype())?;
            restores_all = is_mx || q.kind == Kind::Rotated || k.kind == Kind::Rotated;
            self.requantise(device, (data, shifts), restores_all)?;
            (restored, sign) = (Some(shifts.scales), 1.0);
        }
        let mut all = Vec::from_iter((!is_mx).then_some(("restored_q", heads_first(data)?.into())));
        all.extend(scales.forward_arguments(problem, restored)?);
        let names = [notes!("q_notes"), notes!("k_notes"), notes!("v_notes"), notes!("q_shifts")];
        for (notes, names) in [q, k, v, shifts].into_iter().zip(names) {
            all.extend(notes.arguments(names)?);
        }
        let alarm = device.alarm("attention", &SCALES, explain)?;
        all.extend([
            ("sign", sign.into()),
            ("restores_all", restores_all.into()),
            ("alarm_word", alarm.into()),
        ]);
        Ok((if is_mx { data } else { problem.inputs.q }, all))
    }

    fn requantise(
        &self,
        device: &Device,
        (to, shifts): (Tensor, Notes),
        restores_all: bool,
    ) -> Result<()> {
        let (problem, options) = (self.problem, self.problem.options());
        let (&Problem { out, batch, .. }, [q, k, _]) = (problem, self.scales.notes(problem));
        let (heads, is_mx) = (batch * out.heads, self.scales.scaling() == Scaling::Mxfp8);
        // Two CTAs fit a multiprocessor, and more would only take longer to find nothing to do.
        let wanted = 2 * checks::multiprocessors(device, options.sm_margin)? as usize;
        let ctas = wanted.div_ceil(heads.max(1)).min(out.rows.div_ceil(BLOCK_ROWS));
        let [fp8, mx] = [!is_mx, is_mx].map(|is_due| is_due.then_some(shifts.scales));
        let own = [
            ("data", heads_first(problem.inputs.q)?.bitcast::<u8>()?.into()),
            ("blocks", (ctas as i32).into()),
            ("restored", heads_first(to)?.bitcast::<u8>()?.into()),
            ("restored_fp8_scales", fp8.into()),
            ("restored_fp8_stride", stride(fp8)),
            ("restored_mx_scales", mx.into()),
            ("restored_mx_stride", stride(mx)),
            ("restores_all", restores_all.into()),
            ("shared_q", options.shared_q.into()),
            ("sign", former_sign(problem).into()),
        ];
        let [sequences @ .., _] = out.block_arguments(batch, options.q_offsets);
        let undoing = undoing_arguments(problem.inputs.q, q, batch, shifts)?;
        let args = [&sequences[..], &both_notes(q, k)?, &undoing, &own].concat();
        let kernel = kernel(device, (Scaling::Fp8, Role::Requantise), q, Some(k))?;
        // SAFETY: all notes have passed their checks or are made for these rows, and the kernel clamps
        // the offsets to those.
        unsafe { kernel.launch_in(problem.order(), device, (heads * ctas) as u32, &args) }
    }
}

/// The part of MXFP8's backward pass.
pub(crate) struct Backward<'a> {
    problem: &'a Problem<'a>,
    notes: [Notes<'a>; 3],
    room: Room,
    bins: usize,
}

impl<'a> Backward<'a> {
    /// `None` if the inputs have no scales.
    pub fn of(problem: &'a Problem<'a>) -> Result<Option<Self>> {
        let Some(notes @ [q, k, v]) = problem.options().scales.map(|it| it.notes(problem)) else {
            return Ok(None);
        };
        if q.kind != Kind::ForKeys && (q.kind.has_records() || k.kind.has_records()) {
            let reason = "the backward pass needs `q` quantised with `for_keys`, or else `q` and `k` with `centre(false)`";
            return Err(refuse("q_head_dim_scales", reason));
        }
        let bins = if problem.options().deterministic { EXACT_BINS } else { 1 };
        let masses = if k.has_records() { (CENTRES + 1) * bins } else { 0 };
        let room = Room::new(problem, true, [2, masses], v.has_records());
        Ok(Some(Self { problem, notes, room, bins }))
    }

    pub fn scratch_words(&self) -> usize {
        self.room.words()
    }

    /// Gives `dout` as the pipeline multiplies it, and takes its shifts for the values' centres. In
    /// `dP - delta`, what all values share cancels only if all terms come from the same rounding.
    pub fn dout<'s>(
        &self,
        device: &Device,
        memory: Tensor<'s, u8>,
        gradients: &Gradients,
    ) -> Result<Tensor<'s>> {
        let (problem, [.., v], options) = (self.problem, self.notes, self.problem.options());
        let (data, scales) = gradients.mxfp8_dout.expect("it was checked");
        let dout = self.room.rows(memory, problem, Dtype::Bf16)?;
        let mut quantiser = Quantiser::new(dout).sm_margin(options.sm_margin);
        if let Some(offsets) = options.q_offsets {
            quantiser = quantiser.offsets(offsets);
        }
        if v.has_records() {
            quantiser = quantiser.for_keys(problem.inputs.v, v.scales);
        }
        let scales = scales.notes(problem.out, problem.batch).scales;
        quantiser.way_back(device, (data, scales), self.dout_shifts(Some(memory))?)?()?;
        device.zero(self.room.part(memory, 2, Dtype::F32)?)?;
        Ok(dout)
    }

    /// Those of the pipeline about centres. Without queries there is no `memory`.
    pub fn arguments<'s>(&self, memory: Option<Tensor<'s, u8>>) -> Result<Arguments<'s>>
    where
        'a: 's,
    {
        let [q, k, v] = self.notes;
        let of_dout = self.dout_shifts(memory)?.unwrap_or(q.ignored());
        let mut all = self.masses(memory)?;
        let names =
            [notes!("k_notes"), notes!("v_notes"), notes!("q_shifts"), notes!("dout_shifts")];
        for (notes, names) in [k, v, q, of_dout].into_iter().zip(names) {
            all.extend(notes.arguments(names)?);
        }
        all.push(("sign", former_sign(self.problem).into()));
        Ok(all)
    }

    /// Enqueues the kernel that adds the keys' centres to `dq`.
    pub fn restore_dq(
        &self,
        device: &Device,
        memory: Option<Tensor<u8>>,
        lse: Tensor,
        gradients: &Gradients,
    ) -> Result<()> {
        let (problem, [_, k, _]) = (self.problem, self.notes);
        if !k.has_records() || lse.is_empty() {
            return Ok(());
        }
        let blocks = problem.out.blocks(problem.batch);
        let own = [
            ("dq", heads_first(gradients.dq)?.into()),
            ("lse", lse.into()),
            ("dlse", gradients.dlse.into()),
            ("blocks", (blocks[2] as i32).into()),
        ];
        let of_keys = k.arguments(notes!("k_notes"))?;
        let args = [&own[..], &of_keys, &self.masses(memory)?, &problem.arguments()].concat();
        let plain = Wanted::plain(device.arch(), Dtype::Bf16, problem.q.head_dim);
        let kernel = Wanted { scaling: Scaling::Mxfp8, ..plain }.shipped(Role::RestoreDq)?;
        // SAFETY: the statistics and the masses have room for each row, the notes have passed their
        // checks, and the kernel clamps the offsets to the rows.
        unsafe { kernel.launch(device, blocks.iter().product::<usize>() as u32, &args) }
    }

    fn dout_shifts<'s>(&self, memory: Option<Tensor<'s, u8>>) -> Result<Option<Notes<'s>>> {
        let memory = memory.filter(|_| self.notes[2].has_records());
        memory.map(|memory| self.room.notes(memory, self.problem, Dtype::E8m0)).transpose()
    }

    fn masses<'s>(&self, memory: Option<Tensor<'s, u8>>) -> Result<Arguments<'s>> {
        let sums = memory.map(|memory| self.room.part(memory, 2, Dtype::F32)).transpose()?;
        Ok(vec![("masses_sums", sums.into()), ("masses_bins", (self.bins as i32).into())])
    }
}

/// What the queries have been multiplied by since they were quantised.
fn former_sign(problem: &Problem) -> f32 {
    problem.options().former_sign.unwrap_or(1.0)
}

pub(crate) fn explain(Complaint { kind, .. }: Complaint) -> String {
    let fault = match kind {
        0 => format!(
            "the keys of a sequence have more large offsets than its {CENTRES} centres can take off, and need `bf16` attention"
        ),
        1 => "one is negative".to_owned(),
        _ => "they are not what the quantiser wrote for these rows, these offsets and these keys"
            .to_owned(),
    };
    format!("{fault}, so the rows concerned are NaN")
}
