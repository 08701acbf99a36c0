//! Quantising `bf16` to FP8 and to MXFP8.

use tlx_catalogue::{Role, Scaling};
use tlx_runtime::{Arg, Device, Dtype, Result, Tensor};

use crate::built::Build;
use crate::checks::{self, Named, refuse};
use crate::guard::Results;
use crate::library::Wanted;
use crate::notes::{self, Kind, Notes};
use crate::problem::{MAX_COUNT, NO_BOUND, Problem, Side, heads_first};
use crate::scales::{PACKED_BYTES, strides};
use crate::strided::Strided;
use crate::{Attention, MxScales};

/// Quantises the queries, keys or values of attention, or the gradient of its output.
///
/// Each head of each sequence is cut into blocks of 128 rows from its own start, so no scale serves
/// two sequences. Scales have the shape `[batch, heads, blocks]`. Those of a jagged tensor have a
/// batch of 1, in which the blocks of sequence `b` start at `offsets[b] / 128 + b + 1`.
///
/// Notes behind the blocks tell attention of a centre, a rotation or the axis of MXFP8's scales, so
/// the scales must stay whole along that axis.
///
/// ```no_run
/// use tlx_kernels::runtime::{Buffer, Device, bf16, e4m3};
/// use tlx_kernels::{Attention, Quantiser};
///
/// let device = Device::cuda(0)?;
/// let shape @ [batch, length, heads, _] = [2, 1000, 8, 128];
/// let x = Buffer::<bf16>::zeros(&device, shape.iter().product())?;
/// let (q, k, v) = (x.view(&shape)?, x.view(&shape)?, x.view(&shape)?);
/// let quantise = |quantiser: Quantiser| {
///     let blocks = quantiser.scales_shape()?;
///     let data = Buffer::<e4m3>::zeros(&device, shape.iter().product())?;
///     let scales = Buffer::<f32>::zeros(&device, blocks.iter().product())?;
///     quantiser.to_fp8(&device, data.view(&shape)?, scales.view(&blocks)?)?;
///     Ok::<_, tlx_kernels::runtime::Error>((data, scales, blocks))
/// };
/// let keys = quantise(Quantiser::keys(k).rotate(0))?;
/// let (k8, k_scales) = (keys.0.view(&shape)?, keys.1.view(&keys.2)?);
/// let queries = quantise(Quantiser::new(q).for_keys(k8, k_scales))?;
/// let values = quantise(Quantiser::new(v))?;
///
/// let out = Buffer::<bf16>::zeros(&device, shape.iter().product())?;
/// let lse = Buffer::<f32>::zeros(&device, batch * heads * length)?;
/// let attention = Attention::new(queries.0.view(&shape)?, k8, values.0.view(&shape)?)
///     .fp8_scales(queries.1.view(&queries.2)?, k_scales, values.1.view(&values.2)?)
///     .unrounded_q(q);
/// attention.forward(&device, out.view(&shape)?, lse.view(&[batch, heads, length])?)?;
/// # Ok::<(), tlx_kernels::runtime::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Quantiser<'a> {
    x: Tensor<'a>,
    offsets: Option<Tensor<'a>>,
    centre: Option<Centre>,
    window: Option<Window<'a>>,
    seed: Option<u32>,
    /// Their data and their scales.
    keys: Option<[Tensor<'a>; 2]>,
    sm_margin: u32,
}

/// The queries, their offsets, and how many keys each sees before its own.
type Window<'a> = (Tensor<'a>, Option<Tensor<'a>>, i32);

/// What a tensor is centred for.
///
/// Each head of each sequence has a centre, which is taken off its rows before they are rounded. It
/// comes from the first 64: each channel's median, or less if that would make over a quarter of them larger.
/// NaN, infinity and rows of zeros do not count, and under a causal mask no later block of rows changes an
/// earlier result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Centre {
    /// Keys.
    Keys,
    /// Keys or FP8 values. Unless they are rotated, the centre has only the data's bits, so that a value
    /// of zero stays exact.
    Any,
}

impl<'a> Quantiser<'a> {
    /// For `bf16` of shape `[batch, length, heads, head_dim]`, with strides as attention takes them.
    /// Keys have [`Quantiser::keys`].
    pub fn new<T>(x: Tensor<'a, T>) -> Self {
        let (x, sm_margin) = (x.untyped(), 0);
        Self { x, offsets: None, centre: None, window: None, seed: None, keys: None, sm_margin }
    }

    /// The same for keys, which it [centres](Centre::Keys). Those of trained models share large
    /// offsets, whose rounding would otherwise drown what tells one from another.
    pub fn keys<T>(k: Tensor<'a, T>) -> Self {
        Self::new(k).centre(Centre::Keys)
    }

    /// Takes a centre off the rows. Attention puts it back into its results.
    pub fn centre(self, centre: Centre) -> Self {
        Self { centre: Some(centre), ..self }
    }

    /// Takes the centre from the first keys that `q` sees, if the last query stands at the last key
    /// and the [window](crate::Attention::window) has this `left` bound. Older keys may then hold anything.
    pub fn window<T>(self, q: Tensor<'a, T>, q_offsets: Option<Tensor<'a>>, left: i32) -> Self {
        Self { window: Some((q.untyped(), q_offsets, left)), ..self }
    }

    /// Rotates these queries as the FP8 keys with this `data` and these `scales` need, if at all.
    pub fn for_keys<T, S>(self, data: Tensor<'a, T>, scales: Tensor<'a, S>) -> Self {
        Self { keys: Some([data.untyped(), scales.untyped()]), ..self }
    }

    /// Makes the tensor jagged, as [`Attention::q_offsets`](crate::Attention::q_offsets) does.
    pub fn offsets<T>(self, offsets: Tensor<'a, T>) -> Self {
        Self { offsets: Some(offsets.untyped()), ..self }
    }

    /// Multiplies each row by random signs and the orthonormal Hadamard matrix before it is rounded
    /// to FP8. That spreads outliers, and changes no score if the queries are quantised
    /// [for these keys](Self::for_keys). The head dim must be 64, 128 or 256.
    ///
    /// Of centred keys, a head is rotated only if its channels are alike in size, as it loses by that
    /// otherwise. Keys that are not centred also take queries of the same `seed`. With another, all rows are NaN.
    pub fn rotate(self, seed: u32) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Leaves this many multiprocessors to other kernels.
    pub fn sm_margin(self, multiprocessors: u32) -> Self {
        Self { sm_margin: multiprocessors, ..self }
    }

    /// The shape of FP8's scales: `[batch, heads, blocks]`, with room for the notes behind the blocks.
    pub fn scales_shape(&self) -> Result<[usize; 3]> {
        let (side, batch) = self.side()?;
        Ok(self.kind()?.shape(side, batch))
    }

    /// The shapes of MXFP8's scales along the head dim and along the sequence, with their notes.
    pub fn mxfp8_scales_shapes(&self) -> Result<[[usize; 4]; 2]> {
        let (side, batch) = self.side()?;
        let first = if self.centre.is_some() { Kind::MxCentred } else { Kind::MxAlongHeadDim };
        let shapes = [first, Kind::MxAlongSequence].map(|kind| kind.shape(side, batch));
        Ok(shapes.map(|[batch, heads, blocks]| [batch, heads, blocks, PACKED_BYTES]))
    }

    /// Enqueues the rounding to `data`, which is `e4m3` or `e5m2` and shaped like the tensor. Each
    /// block's largest magnitude becomes the type's, or at least half that if it has lost a centre.
    /// `scales`, contiguous `f32`, undo that.
    pub fn to_fp8<T, S>(&self, device: &Device, data: Tensor<T>, scales: Tensor<S>) -> Result<()> {
        let (data, scales, (side, batch)) = (data.untyped(), scales.untyped(), self.side()?);
        side.expect_narrow("x", false)?;
        if self.kind()?.is_rotated() && ![64, 128, 256].contains(&side.head_dim) {
            let reason =
                format!("its head dim is {}, and only 64, 128 and 256 rotate", side.head_dim);
            return Err(refuse("x", reason));
        }
        let is_e5m2 = expect_fp8(side, &data)?;
        checks::expect("scales", &scales, Dtype::F32, &self.scales_shape()?)?;
        checks::contiguous("scales", &scales)?;
        let own = [
            ("scales", scales.into()),
            ("stride", stride(Some(scales))),
            ("is_e5m2", is_e5m2.into()),
        ];
        let notes = Notes::of(scales, side, batch);
        self.quantise(device, (Scaling::Fp8, &own), data, &[("scales", &scales)], notes)
    }

    /// Enqueues the rounding to `data`, which is `e4m3` and shaped like the tensor, with a head dim of
    /// 128. A scale is the least power of two that takes its elements to 448 or less.
    ///
    /// Each block has 512 bytes of `scales`. Along the head dim, the scale of row `r` and columns
    /// `32 s..` is byte `r % 32 * 16 + r / 32 * 4 + s`; along the sequence, rows and columns swap.
    pub fn to_mxfp8<T>(&self, device: &Device, data: Tensor<T>, scales: MxScales) -> Result<()> {
        let (data, (side, batch)) = (data.untyped(), self.side()?);
        side.expect_narrow("x", true)?;
        if self.kind()?.is_rotated() {
            return Err(refuse("rotate", "only FP8 is rotated"));
        }
        side.expect(("data", &data), Dtype::E4m3)?;
        let (names, notes) = (["head_dim_scales", "sequence_scales"], scales.notes(side, batch));
        scales.check(names, side, batch)?;
        if notes.kind.is_centred() != self.centre.is_some() {
            let shape = self.mxfp8_scales_shapes()?[0];
            return Err(refuse(names[0], format!("expected some of shape {shape:?}")));
        }
        let own = [
            ("rows_scales", scales.0[0].into()),
            ("rows_stride", stride(scales.0[0])),
            ("columns_scales", scales.0[1].into()),
            ("columns_stride", stride(scales.0[1])),
        ];
        let named = Vec::from_iter(scales.named(names));
        self.quantise(device, (Scaling::Mxfp8, &own), data, &named, notes)
    }

    /// Enqueues the way back: it overwrites the tensor with the numbers that `data` stands for.
    /// `scales` are any that attention takes for FP8, or MXFP8's along the head dim.
    pub fn dequantise<T, S>(
        &self,
        device: &Device,
        data: Tensor<T>,
        scales: Tensor<S>,
    ) -> Result<()> {
        self.guarded(device, self.x, self.way_back(device, data.untyped(), scales.untyped())?)
    }

    /// Checks the arguments of [`Self::dequantise`], and returns its launch, which has no guard.
    pub(crate) fn way_back<'b>(
        &'b self,
        device: &'b Device,
        data: Tensor<'b>,
        scales: Tensor<'b>,
    ) -> Result<impl FnOnce() -> Result<()>> {
        let ((side, batch), is_mx) = (self.side()?, scales.dtype() == Dtype::E8m0);
        side.expect_narrow("data", is_mx)?;
        let (is_e5m2, mut steps) = (expect_fp8(side, &data)?, [0; 3]);
        match is_mx {
            true => MxScales::along_head_dim(scales).check(["scales", ""], side, batch)?,
            false => steps = strides("scales", &scales, side, batch)?,
        }
        self.check_places(device, &[("data", &data), ("scales", &scales)], &[("x", &self.x)])?;
        let (notes, mx) = (Notes::of(scales, side, batch), is_mx.then_some(scales));
        let kernel = self.kernel(device, (Scaling::Fp8, Role::Dequantise), notes)?;
        let own = [
            ("fp8_scales", (!is_mx).then_some(scales).into()),
            ("fp8_sequence_stride", steps[0].into()),
            ("fp8_head_stride", steps[1].into()),
            ("fp8_block_stride", steps[2].into()),
            ("mx_scales", mx.into()),
            ("mx_stride", stride(mx)),
            ("is_e5m2", is_e5m2.into()),
        ];
        Ok(move || self.convert(device, (kernel, &own), data, notes))
    }

    /// That of FP8's notes.
    fn kind(&self) -> Result<Kind> {
        match (self.key_notes()?, self.centre, self.seed) {
            (Some(keys), None, None) if keys.kind.is_rotated() => Ok(Kind::RotatedForKeys),
            (_, None, None) => Ok(Kind::Plain),
            (Some(_), ..) => Err(refuse("for_keys", "it excludes a centre and a seed")),
            (None, Some(_), None) => Ok(Kind::Centred),
            (None, None, Some(_)) => Ok(Kind::Rotated),
            (None, Some(_), Some(_)) => Ok(Kind::CentredAndRotated),
        }
    }

    /// Those of [`Self::for_keys`].
    fn key_notes(&self) -> Result<Option<Notes<'a>>> {
        let (Some([k, scales]), (q, batch)) = (self.keys, self.side()?) else { return Ok(None) };
        let found = Side::of("k", &k, (k.shape().len() == 3).then_some("tokens"))?;
        let side = Side { batch: found.batch.map(|_| batch), head_dim: q.head_dim, ..found };
        side.expect(("k", &k), k.dtype())?;
        if !q.heads.is_multiple_of(side.heads) || q.heads < side.heads {
            let reason = format!("its {} heads do not divide q's {}", side.heads, q.heads);
            return Err(refuse("k", reason));
        }
        strides("k_scales", &scales, side, batch)?;
        Ok(Some(Notes::of(scales, side, batch)))
    }

    /// The tensor's extents, and its sequences.
    fn side(&self) -> Result<(Side, usize)> {
        let side = Side::of("x", &self.x, self.offsets.map(|_| "tokens"))?;
        side.expect(("x", &self.x), Dtype::Bf16)?;
        let mut batch = side.batch.unwrap_or_default();
        if let Some(offsets) = &self.offsets {
            batch = offsets.shape().first().map_or(0, |count| count.saturating_sub(1));
            checks::expect("offsets", offsets, Dtype::I32, &[batch + 1])?;
            checks::contiguous("offsets", offsets)?;
        }
        let blocks = side.blocks(batch).into_iter().fold(1, usize::saturating_mul);
        if blocks >= MAX_COUNT / 2 {
            return Err(refuse(
                "x",
                format!("its {blocks} blocks exceed {}; split it", MAX_COUNT / 2),
            ));
        }
        Ok((side, batch))
    }

    fn check_places(&self, device: &Device, read: &[Named], written: &[Named]) -> Result<()> {
        let mut all = read.to_vec();
        all.extend(self.offsets.as_ref().map(|offsets| ("offsets", offsets)));
        all.extend(self.keys.as_ref().map(|[_, scales]| ("k_scales", scales)));
        all.extend(written);
        checks::on_device(device, &all)?;
        checks::writable(&all, all.len() - written.len())
    }

    fn kernel(
        &self,
        device: &Device,
        (scaling, role): (Scaling, Role),
        notes: Notes,
    ) -> Result<Build<'static>> {
        let plain = Wanted::plain(device.arch(), Dtype::Bf16, self.side()?.0.head_dim);
        let wanted = Wanted { scaling, ..plain };
        // A wider kernel would rotate by a wider matrix.
        if notes.kind.is_rotated() { wanted.shipped_exactly(role) } else { wanted.shipped(role) }
    }

    fn quantise(
        &self,
        device: &Device,
        (scaling, own): (Scaling, &[(&str, Arg)]),
        data: Tensor,
        scales: &[Named],
        notes: Notes,
    ) -> Result<()> {
        self.check_places(device, &[("x", &self.x)], &[&[("data", &data)], scales].concat())?;
        let (kernel, (side, batch)) =
            (self.kernel(device, (scaling, Role::Quantise), notes)?, self.side()?);
        // FP8's kernels fill their notes, where there is anything to note.
        let is_filled = scaling == Scaling::Fp8 && notes.has_vectors();
        for (_, scales) in scales {
            let has_notes = Kind::of(scales, side, batch) != Kind::Plain;
            if self.x.is_empty() || (has_notes && !is_filled) {
                device.zero(**scales)?;
            }
        }
        self.guarded(device, data, || {
            if notes.has_vectors() {
                self.annotate(device, data.dtype(), notes)?;
            }
            self.convert(device, (kernel, own), data, notes)
        })
    }

    /// Runs `pass`, which writes `result`, and has the offsets checked as attention's are.
    fn guarded(
        &self,
        device: &Device,
        result: Tensor,
        pass: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some(offsets) = self.offsets else { return pass() };
        let rows = Attention::new(self.x, self.x, self.x).q_offsets(offsets).k_offsets(offsets);
        let of_queries = [Strided::vectors(result)?, Strided::default()];
        let results = Results { of_queries, has_one_side: true, ..Results::default() };
        Problem::of(&rows)?.guarded(device, &results, pass)
    }

    fn annotate(&self, device: &Device, dtype: Dtype, notes: Notes) -> Result<()> {
        let ((side, batch), keys) = (self.side()?, self.key_notes()?);
        let (q, q_offsets, left) = self.window.unwrap_or((self.x, self.offsets, 0));
        let queries = Side::of("q", &q, q_offsets.map(|_| "tokens"))?;
        if let Some(offsets) = &q_offsets {
            checks::expect("q_offsets", offsets, Dtype::I32, &[batch + 1])?;
            checks::contiguous("q_offsets", offsets)?;
            checks::on_device(device, &[("q_offsets", offsets)])?;
        }
        let kept_bits = match self.centre {
            Some(Centre::Any) if notes.kind == Kind::Centred && dtype == Dtype::E5m2 => 3,
            Some(Centre::Any) if notes.kind == Kind::Centred => 4,
            _ => f32::MANTISSA_DIGITS,
        };
        let own = [
            ("x", heads_first(self.x)?.into()),
            ("q_offsets", q_offsets.into()),
            ("q_rows", (queries.rows as i32).into()),
            ("window_left", left.clamp(-NO_BOUND, NO_BOUND).into()),
            ("dropped_bits", (f32::MANTISSA_DIGITS - kept_bits).into()),
            ("seed", self.seed.unwrap_or_default().into()),
            ("group", (keys.map_or(1, |keys| side.heads / keys.side.heads) as i32).into()),
        ];
        let keys = keys.unwrap_or(notes.ignored()).arguments(notes::KEYS)?;
        let [sequences @ .., _] = side.block_arguments(batch, self.offsets);
        let args = [&own[..], &sequences, &notes.over(self.offsets).arguments(notes::OWN)?, &keys]
            .concat();
        let kernel = self.kernel(device, (Scaling::Fp8, Role::Annotate), notes)?;
        // SAFETY: both tensors' notes have a record for each head of each sequence, and the kernel
        // clamps the offsets to the rows.
        unsafe { kernel.launch(device, (batch * side.heads) as u32, &args) }
    }

    fn convert(
        &self,
        device: &Device,
        (kernel, own): (Build, &[(&str, Arg)]),
        data: Tensor,
        notes: Notes,
    ) -> Result<()> {
        if self.x.is_empty() {
            return Ok(());
        }
        let (side, batch) = self.side()?;
        let data = heads_first(data)?.bitcast::<u8>()?;
        let tensors = [("x", heads_first(self.x)?.into()), ("data", data.into())];
        let blocks = side.block_arguments(batch, self.offsets);
        let args =
            [&tensors[..], &blocks, &notes.over(self.offsets).arguments(notes::OWN)?, own].concat();
        let ctas = checks::multiprocessors(device, self.sm_margin)?
            .min(side.blocks(batch).iter().product::<usize>() as u32);
        // SAFETY: the scales have an element or a tile for each block, and the kernel clamps the
        // offsets to the rows.
        unsafe { kernel.launch(device, ctas, &args) }
    }
}

/// Checks FP8 `data`, and tells whether it is `e5m2`.
fn expect_fp8(side: Side, data: &Tensor) -> Result<bool> {
    let is_e5m2 = data.dtype() == Dtype::E5m2;
    side.expect(("data", data), if is_e5m2 { Dtype::E5m2 } else { Dtype::E4m3 })?;
    Ok(is_e5m2)
}

/// The blocks from one head's scales to the next's.
fn stride(scales: Option<Tensor>) -> Arg<'static> {
    scales.map_or(0, |scales| scales.shape()[2] as i32).into()
}
