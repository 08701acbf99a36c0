//! Quantising `bf16` to FP8 and to MXFP8.

mod launch;

use tlx_catalogue::{Role, Scaling};
use tlx_runtime::{Arg, Device, Dtype, Result, Tensor};

pub(crate) use self::launch::{both_notes, kernel, stride, undoing_arguments};

use self::launch::Job;
use crate::MxScales;
use crate::checks::{self, Named, refuse};
use crate::notes::{Kind, Notes, notes};
use crate::problem::{MAX_COUNT, Side};
use crate::restoration::explain;
use crate::scales::{PACKED_BYTES, strides};

/// So that those of a launch's three tensors can be counted in an `i32`.
const MOST_BLOCKS: usize = MAX_COUNT / 3;

/// Quantises the queries, keys or values of attention, or the gradient of its output.
///
/// Each head of each sequence is cut into blocks of 128 rows from its own start, so no scale serves
/// two sequences. Scales have the shape `[batch, heads, blocks]`. Those of a jagged tensor have a
/// batch of 1, in which the blocks of sequence `b` start at `offsets[b] / 128 + b + 1`.
///
/// By default the rows are [centred](Self::centre). Notes behind the blocks tell attention of that, of a
/// rotation and of the axis of MXFP8's scales, so the scales must stay whole along that axis.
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
/// let keys = quantise(Quantiser::new(k).rotate(0))?;
/// let (k8, k_scales) = (keys.0.view(&shape)?, keys.1.view(&keys.2)?);
/// let queries = quantise(Quantiser::new(q).for_keys(k8, k_scales))?;
/// let values = quantise(Quantiser::new(v).centre(false))?;
///
/// let out = Buffer::<bf16>::zeros(&device, shape.iter().product())?;
/// let lse = Buffer::<f32>::zeros(&device, batch * heads * length)?;
/// let attention = Attention::new(queries.0.view(&shape)?, k8, values.0.view(&shape)?)
///     .fp8_scales(queries.1.view(&queries.2)?, k_scales, values.1.view(&values.2)?);
/// attention.forward(&device, out.view(&shape)?, lse.view(&[batch, heads, length])?)?;
/// # Ok::<(), tlx_kernels::runtime::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Quantiser<'a> {
    x: Tensor<'a>,
    offsets: Option<Tensor<'a>>,
    /// What errors call those two.
    name: &'static str,
    offsets_name: &'static str,
    centres: bool,
    seed: Option<u32>,
    /// Their data and their scales.
    keys: Option<[Tensor<'a>; 2]>,
    sm_margin: u32,
}

impl<'a> Quantiser<'a> {
    /// For `bf16` of shape `[batch, length, heads, head_dim]`, with strides as attention takes them.
    pub fn new<T>(x: Tensor<'a, T>) -> Self {
        let (x, name, offsets_name, centres) = (x.untyped(), "x", "offsets", true);
        Self { x, offsets: None, name, offsets_name, centres, seed: None, keys: None, sm_margin: 0 }
    }

    /// What errors call the tensor, in place of `x`.
    pub fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    /// Whether to take large offsets off the rows, as is the default. Attention puts them back.
    ///
    /// The keys of trained models share offsets whose rounding would drown what tells one from another.
    /// So each head of each sequence gets up to four centres, and each row loses the one that suits it,
    /// if any does. No block of rows depends on a later one. Values need that only for MXFP8's backward
    /// pass, and the gradient of the output must do without. MXFP8 along the sequence alone has no centres.
    pub fn centre(self, centres: bool) -> Self {
        Self { centres, ..self }
    }

    /// Quantises queries for the keys with this `data` and these `scales`, and for no others. They get
    /// the keys' rotation and no centres, and their notes hold their products with the keys' centres.
    ///
    /// The forward pass takes any other queries too, but may have to round them again, and the LSE then
    /// has their error in those products.
    pub fn for_keys<T, S>(self, data: Tensor<'a, T>, scales: Tensor<'a, S>) -> Self {
        Self { keys: Some([data.untyped(), scales.untyped()]), ..self }
    }

    /// Makes the tensor jagged, as [`Attention::q_offsets`](crate::Attention::q_offsets) does.
    pub fn offsets<T>(self, offsets: Tensor<'a, T>) -> Self {
        Self { offsets: Some(offsets.untyped()), offsets_name: "offsets", ..self }
    }

    /// The same, but errors call them `q_offsets`, as attention's do.
    pub fn q_offsets<T>(self, offsets: Tensor<'a, T>) -> Self {
        Self { offsets_name: "q_offsets", ..self.offsets(offsets) }
    }

    /// The same for `k_offsets`.
    pub fn k_offsets<T>(self, offsets: Tensor<'a, T>) -> Self {
        Self { offsets_name: "k_offsets", ..self.offsets(offsets) }
    }

    /// Multiplies each row by random signs and the orthonormal Hadamard matrix before it is rounded
    /// to FP8. That spreads outliers, and changes no score. It is for keys, whose queries are then
    /// quantised [for them](Self::for_keys), or else rotated too. The head dim must be 64, 128 or 256.
    ///
    /// With centres, a head is rotated only if its channels are alike in size, as it loses by that otherwise.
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
        Ok(self.kind(false)?.shape(side, batch, false))
    }

    /// The shapes of MXFP8's scales along the head dim and along the sequence, with their notes.
    pub fn mxfp8_scales_shapes(&self) -> Result<[[usize; 4]; 2]> {
        let (side, batch) = self.side()?;
        let shapes = [self.kind(true)?, Kind::AlongSequence].map(|it| it.shape(side, batch, true));
        Ok(shapes.map(|[batch, heads, blocks]| [batch, heads, blocks, PACKED_BYTES]))
    }

    /// Enqueues the rounding to `data`, which is `e4m3` or `e5m2` and shaped like the tensor. Each
    /// block's largest magnitude becomes the type's, and `scales`, contiguous `f32`, undo that.
    pub fn to_fp8<T, S>(&self, device: &Device, data: Tensor<T>, scales: Tensor<S>) -> Result<()> {
        Self::all_to_fp8(device, &[(*self, data.untyped(), scales.untyped())])
    }

    /// [`Self::to_fp8`] for each quantiser with its data and scales, but three of one head dim share a
    /// launch. Queries may follow the keys that they are quantised for.
    pub fn all_to_fp8(device: &Device, all: &[(Quantiser, Tensor, Tensor)]) -> Result<()> {
        let jobs = all.iter().map(|&(it, data, scales)| it.fp8_rounding(device, data, scales));
        launch::round(device, &jobs.collect::<Result<Vec<_>>>()?)
    }

    fn fp8_rounding(
        self,
        device: &Device,
        data: Tensor<'a>,
        scales: Tensor<'a>,
    ) -> Result<Job<'a>> {
        let (side, batch) = self.side()?;
        side.expect_narrow(self.name, false)?;
        if self.seed.is_some() && ![64, 128, 256].contains(&side.head_dim) {
            let reason =
                format!("its head dim is {}, and only 64, 128 and 256 rotate", side.head_dim);
            return Err(refuse(self.name, reason));
        }
        let is_e5m2 = expect_fp8(side, &data)?;
        checks::expect("scales", &scales, Dtype::F32, &self.scales_shape()?)?;
        checks::contiguous("scales", &scales)?;
        let own = vec![
            ("scales", scales.into()),
            ("stride", stride(Some(scales))),
            ("is_e5m2", is_e5m2.into()),
        ];
        let notes = Notes::of(scales, side, batch);
        self.rounding(device, (Scaling::Fp8, own), (data, &[("scales", &scales)]), notes)
    }

    /// Enqueues the rounding to `data`, which is `e4m3` and shaped like the tensor, with a head dim of
    /// 128. A scale is the least power of two that takes its elements to 448 or less.
    ///
    /// Each block has 512 bytes of `scales`. Along the head dim, the scale of row `r` and columns
    /// `32 s..` is byte `r % 32 * 16 + r / 32 * 4 + s`; along the sequence, rows and columns swap.
    pub fn to_mxfp8<T>(&self, device: &Device, data: Tensor<T>, scales: MxScales) -> Result<()> {
        let (data, (side, batch)) = (data.untyped(), self.side()?);
        side.expect_narrow(self.name, true)?;
        side.expect(("data", &data), Dtype::E4m3)?;
        let (names, notes) = (["head_dim_scales", "sequence_scales"], scales.notes(side, batch));
        scales.check(names, side, batch)?;
        // Scales with no room for notes will do, if nothing but seals would be noted.
        let (wanted, has_rows) = (self.kind(true)?, scales.0[0].is_some());
        if has_rows && notes.kind.max(Kind::Sealed) != wanted {
            let shape = self.mxfp8_scales_shapes()?[0];
            return Err(refuse(names[0], format!("expected `mxfp8_scales_shapes`, {shape:?}")));
        } else if !has_rows && wanted == Kind::ForKeys {
            return Err(refuse(names[0], "queries need them"));
        }
        let of_columns = scales.0[1].map_or(notes.ignored(), |it| Notes::of(it, side, batch));
        let mut own = vec![
            ("rows_scales", scales.0[0].into()),
            ("rows_stride", stride(scales.0[0])),
            ("columns_scales", scales.0[1].into()),
            ("columns_stride", stride(scales.0[1])),
        ];
        own.extend(of_columns.arguments(notes!("column_notes"))?);
        let named = Vec::from_iter(scales.named(names));
        launch::round(
            device,
            &[self.rounding(device, (Scaling::Mxfp8, own), (data, &named), notes)?],
        )
    }

    /// Enqueues the way back: it overwrites the tensor with the numbers that `data` stands for.
    /// `scales` are any that attention takes for FP8, or MXFP8's along the head dim. Queries that were
    /// quantised [for keys](Self::for_keys) need those again.
    pub fn dequantise<T, S>(
        &self,
        device: &Device,
        data: Tensor<T>,
        scales: Tensor<S>,
    ) -> Result<()> {
        let launch = self.way_back(device, (data.untyped(), scales.untyped()), None)?;
        self.guarded(device, self.x, launch)
    }

    /// Checks the arguments of [`Self::dequantise`], and returns its launch, which has no guard. That
    /// writes the rows' products with the keys' centres to any `shifts`.
    pub(crate) fn way_back<'b>(
        &'b self,
        device: &'b Device,
        (data, scales): (Tensor<'b>, Tensor<'b>),
        shifts: Option<Notes<'b>>,
    ) -> Result<impl FnOnce() -> Result<()>> {
        let ((side, batch), is_mx) = (self.side()?, scales.dtype() == Dtype::E8m0);
        side.expect_narrow("data", is_mx)?;
        expect_fp8(side, &data)?;
        if is_mx {
            MxScales::along_head_dim(scales).check(["scales", ""], side, batch)?;
        }
        self.check_places(
            device,
            &[("data", &data), ("scales", &scales)],
            &[(self.name, &self.x)],
        )?;
        let notes = Notes::of(scales, side, batch);
        if notes.kind == Kind::ForKeys && self.keys.is_none() {
            return Err(refuse("scales", "they are those of queries, and need `for_keys`"));
        }
        let kernel = kernel(device, (Scaling::Fp8, Role::Dequantise), notes, self.key_notes()?)?;
        let mut own = undoing_arguments(data, notes, batch, shifts.unwrap_or(notes.ignored()))?;
        own.push(("alarm_word", device.alarm("attention", &["scales"], explain)?.into()));
        let job = Job { quantiser: *self, kernel, own, data, notes, zeroed: Vec::new() };
        Ok(move || launch::convert(device, &[&job]))
    }

    /// That of the notes, which for MXFP8 are behind the scales along the head dim.
    fn kind(&self, is_mx: bool) -> Result<Kind> {
        match (self.key_notes()?, self.seed) {
            (Some(_), Some(_)) => Err(refuse("for_keys", "it excludes a seed")),
            (Some(keys), _) if is_mx && keys.kind == Kind::Rotated => {
                Err(refuse("k_scales", "only FP8 is rotated"))
            }
            (Some(_), None) => Ok(Kind::ForKeys),
            (None, Some(_)) if is_mx => Err(refuse("rotate", "only FP8 is rotated")),
            (None, Some(_)) => Ok(Kind::Rotated),
            (None, None) if self.centres => Ok(Kind::Centred),
            (None, None) if is_mx || self.offsets.is_some() => Ok(Kind::Sealed),
            (None, None) => Ok(Kind::Plain),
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
        match scales.dtype() {
            Dtype::E8m0 => MxScales::along_head_dim(scales).check(["k_scales", ""], side, batch)?,
            _ => _ = strides("k_scales", &scales, side, batch)?,
        }
        Ok(Some(Notes::of(scales, side, batch)))
    }

    /// The tensor's extents, and its sequences.
    fn side(&self) -> Result<(Side, usize)> {
        let side = Side::of(self.name, &self.x, self.offsets.map(|_| "tokens"))?;
        side.expect((self.name, &self.x), Dtype::Bf16)?;
        let mut batch = side.batch.unwrap_or_default();
        if let Some(offsets) = &self.offsets {
            batch = offsets.shape().first().map_or(0, |count| count.saturating_sub(1));
            checks::expect(self.offsets_name, offsets, Dtype::I32, &[batch + 1])?;
            checks::contiguous(self.offsets_name, offsets)?;
        }
        let blocks = side.blocks(batch).into_iter().fold(1, usize::saturating_mul);
        if blocks >= MOST_BLOCKS {
            return Err(refuse(
                self.name,
                format!("its {blocks} blocks exceed {MOST_BLOCKS}; split it"),
            ));
        }
        Ok((side, batch))
    }

    fn check_places(&self, device: &Device, read: &[Named], written: &[Named]) -> Result<()> {
        let mut all = read.to_vec();
        all.extend(self.offsets.as_ref().map(|offsets| (self.offsets_name, offsets)));
        all.extend(self.keys.as_ref().map(|[_, scales]| ("k_scales", scales)));
        all.extend(written);
        checks::on_device(device, &all)?;
        checks::writable(&all, all.len() - written.len())
    }

    /// The last checks of a rounding to `data` and `scales`, whose kernel takes these `own` arguments.
    fn rounding(
        self,
        device: &Device,
        (scaling, own): (Scaling, Vec<(&'static str, Arg<'a>)>),
        (data, scales): (Tensor<'a>, &[(&str, &Tensor<'a>)]),
        notes: Notes<'a>,
    ) -> Result<Job<'a>> {
        self.check_places(device, &[(self.name, &self.x)], &[&[("data", &data)], scales].concat())?;
        let kernel = kernel(device, (scaling, Role::Quantise), notes, self.key_notes()?)?;
        // The kernels leave out the spare words of MXFP8's notes.
        let is_partial = self.x.is_empty() || scaling == Scaling::Mxfp8 || self.side()?.1 == 0;
        let zeroed = Vec::from_iter(scales.iter().map(|(_, it)| **it).filter(|_| is_partial));
        Ok(Job { quantiser: self, kernel, own, data, notes, zeroed })
    }
}

/// Checks FP8 `data`, and tells whether it is `e5m2`.
fn expect_fp8(side: Side, data: &Tensor) -> Result<bool> {
    let is_e5m2 = data.dtype() == Dtype::E5m2;
    side.expect(("data", data), if is_e5m2 { Dtype::E5m2 } else { Dtype::E4m3 })?;
    Ok(is_e5m2)
}
