//! The host side of block attention.

use tlx_catalogue::Role;
use tlx_runtime::{Arg, Device, Dtype, Kernel, Result, Tensor};

use crate::built::Build;
use crate::checks::{self, Named, refuse};
use crate::guard::Results;
use crate::library::Wanted;
use crate::problem::{Problem, heads_first};
use crate::schedule::countable;
use crate::strided::Strided;
use crate::{Attention, Gradients, contract};

/// The most tiles in a row that a CTA takes. Short runs keep all CTAs near each other in memory, but
/// each starts with a search of the offsets.
const RUN: u32 = 12;

/// Self-attention within blocks: each jagged sequence is cut into blocks from its own start, and a
/// token attends to its own block alone.
///
/// The tensors have the shape `[tokens, heads, head_dim]`, with a head dim of 64 or 128 and strides
/// as for [`Attention`]. Rows outside every sequence get zeros.
///
/// ```no_run
/// use tlx_kernels::runtime::{Buffer, Device, bf16};
/// use tlx_kernels::{BlockAttention, Rotary};
///
/// let device = Device::cuda(0)?;
/// let shape @ [tokens, _, head_dim] = [1000, 4, 128];
/// let zeros = |shape: &[usize]| Buffer::<bf16>::zeros(&device, shape.iter().product());
/// let (q, k, v, out) = (zeros(&shape)?, zeros(&shape)?, zeros(&shape)?, zeros(&shape)?);
/// let sinu_pos = zeros(&[tokens, head_dim])?;
/// let offsets = Buffer::from_slice(&device, &[0, 300, 1000])?;
///
/// BlockAttention::new(q.view(&shape)?, k.view(&shape)?, v.view(&shape)?, offsets.flat())
///     .rotary(Rotary::new(sinu_pos.view(&[tokens, head_dim])?))
///     .forward(&device, out.view(&shape)?)?;
/// # Ok::<(), tlx_kernels::runtime::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct BlockAttention<'a> {
    inputs: Attention<'a>,
    offsets: Tensor<'a>,
    block_size: usize,
    rotary: Option<Rotary<'a>>,
    kernel: Option<&'a Kernel>,
}

/// A rotary position embedding, which turns each pair `(a, b)` of a row into
/// `(a cos - b sin, b cos + a sin)`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Rotary<'a> {
    sinu_pos: Tensor<'a>,
    interleaved: bool,
    rotate_v: bool,
}

impl<'a> Rotary<'a> {
    /// Rotates neighbouring pairs of `q`, `k` and `v`. `sinu_pos` has their type and the shape
    /// `[tokens, head_dim]`, with each token's sines and then its cosines.
    pub fn new<T>(sinu_pos: Tensor<'a, T>) -> Self {
        Self { sinu_pos: sinu_pos.untyped(), interleaved: true, rotate_v: true }
    }

    /// With `false`, a pair is one element from each half of the row.
    pub fn interleaved(self, interleaved: bool) -> Self {
        Self { interleaved, ..self }
    }

    /// With `false`, `v` stays as it is.
    pub fn rotate_v(self, rotate_v: bool) -> Self {
        Self { rotate_v, ..self }
    }
}

impl<'a> BlockAttention<'a> {
    /// Attention in blocks of 64. `offsets` is as for [`Attention::q_offsets`].
    pub fn new<T, I>(
        q: Tensor<'a, T>,
        k: Tensor<'a, T>,
        v: Tensor<'a, T>,
        offsets: Tensor<'a, I>,
    ) -> Self {
        let inputs = Attention::new(q, k, v).q_offsets(offsets).k_offsets(offsets);
        Self { inputs, offsets: offsets.untyped(), block_size: 64, rotary: None, kernel: None }
    }

    /// Sets the tokens in a block: 32, 64 or 128.
    pub fn block_size(self, block_size: usize) -> Self {
        Self { block_size, ..self }
    }

    /// Rotates the inputs first. The backward pass then gives the gradients of the unrotated ones,
    /// which it rotates back in `f32` and rounds once.
    pub fn rotary(self, rotary: Rotary<'a>) -> Self {
        Self { rotary: Some(rotary), ..self }
    }

    /// Hides the later tokens of a block.
    pub fn causal(self, causal: bool) -> Self {
        Self { inputs: self.inputs.causal(causal), ..self }
    }

    /// As [`Attention::scale`].
    pub fn scale(self, scale: f32) -> Self {
        Self { inputs: self.inputs.scale(scale), ..self }
    }

    /// As [`Attention::check_offsets`].
    pub fn check_offsets(self, check: bool) -> Self {
        Self { inputs: self.inputs.check_offsets(check), ..self }
    }

    /// As [`Attention::sm_margin`].
    pub fn sm_margin(self, multiprocessors: u32) -> Self {
        Self { inputs: self.inputs.sm_margin(multiprocessors), ..self }
    }

    /// Runs `kernel` in place of the shipped one, so it must be for the pass that is called.
    ///
    /// # Safety
    ///
    /// `kernel` must take the arguments of those in `tlx_attention::block`, and stay within its
    /// tensors on any that pass our checks.
    #[doc(hidden)]
    pub unsafe fn with_kernel(self, kernel: &'a Kernel) -> Self {
        Self { kernel: Some(kernel), ..self }
    }

    /// Enqueues the forward pass on `device`, without waiting for it. `out` is shaped like `q`.
    pub fn forward<T>(&self, device: &Device, out: Tensor<T>) -> Result<()> {
        self.launch(device, Role::BlockForward, &[], &[("out", &out.untyped())])
    }

    /// Enqueues the backward pass, which needs nothing from the forward one and is deterministic.
    /// The three results may be parts of one `[tokens, 3 * heads * head_dim]` matrix.
    pub fn backward(&self, device: &Device, gradients: Gradients) -> Result<()> {
        let Gradients { dout, dq, dk, dv, dlse, learned, .. } = &gradients;
        if let Some((name, _)) = learned.first() {
            return Err(refuse(name, "block attention has no learned tensors"));
        }
        if dlse.is_some() {
            return Err(refuse("dlse", "block attention has no LSE"));
        }
        let written = [("dq", dq), ("dk", dk), ("dv", dv)];
        self.launch(device, Role::BlockBackward, &[("dout", dout)], &written)
    }

    fn launch(
        &self,
        device: &Device,
        role: fn(usize) -> Role,
        read: &[Named],
        written: &[Named],
    ) -> Result<()> {
        let Attention { q, k, v, .. } = &self.inputs;
        let problem = self.problem()?;
        let (side, dtype) = (problem.q, problem.dtype);
        let tensors = [&[("q", q), ("k", k), ("v", v)], read, written].concat();
        tensors.iter().try_for_each(|&tensor| side.expect(tensor, dtype))?;
        let table = self.rotary.as_ref().map(|rotary| ("sinu_pos", &rotary.sinu_pos));
        let all = Vec::from_iter(
            [("offsets", &self.offsets)].into_iter().chain(table).chain(tensors.clone()),
        );
        checks::on_device(device, &all)?;
        checks::writable(&all, all.len() - written.len())?;
        let mut results = Results { has_one_side: true, ..Results::default() };
        let slots = results.of_queries.iter_mut().chain(&mut results.of_keys);
        for (slot, (_, tensor)) in slots.zip(written) {
            *slot = Strided::vectors(**tensor)?;
        }
        problem.guarded(device, &results, || {
            problem.with_positive_scale(device, |it| self.run(device, it, role, &tensors[1..]))?;
            match written {
                [("dq", dq), ..] => problem.restore_sign(device, **dq),
                _ => Ok(()),
            }
        })
    }

    fn run(
        &self,
        device: &Device,
        problem: &Problem,
        role: fn(usize) -> Role,
        others: &[Named],
    ) -> Result<()> {
        let (Attention { q, options, .. }, side, dtype) =
            (problem.inputs, problem.q, problem.dtype);
        let (wanted, role) =
            (Wanted::plain(device.arch(), dtype, side.head_dim), role(self.block_size.max(64)));
        let kernel = match self.kernel {
            Some(kernel) => contract::substitute("kernel", kernel, role, wanted)?,
            None => wanted.shipped_exactly(role)?,
        };
        // A wider kernel would pair other columns, and seek the cosines elsewhere.
        if kernel.head_dim != side.head_dim || kernel.tile_rows < self.block_size {
            let Build { head_dim, tile_rows, .. } = kernel;
            let reason = format!("it takes a head dim of {head_dim}, and blocks up to {tile_rows}");
            return Err(refuse("kernel", reason));
        }
        let per_head = side.tile_numbers(problem.batch, kernel.tile_rows);
        let tiles = countable(per_head.saturating_mul(side.heads))?;
        let ctas = checks::multiprocessors(device, problem.options().sm_margin)?.min(tiles);
        if q.is_empty() {
            return Ok(());
        }

        let mut args = self.rotary_arguments()?.to_vec();
        for &(name, tensor) in [("q", q)].iter().chain(others) {
            args.push((name, heads_first(*tensor)?.into()));
        }
        args.extend([
            ("batch", (problem.batch as i32).into()),
            ("heads", (side.heads as i32).into()),
            ("token_offsets", self.offsets.into()),
            ("token_rows", (side.rows as i32).into()),
            ("block", (self.block_size as i32).into()),
            ("causal", options.causal.into()),
            ("scale", problem.scale.into()),
            ("run", (tiles.div_ceil(ctas).min(RUN) as i32).into()),
        ]);
        // SAFETY: the tensors have the extents that the counts describe, and the kernel clamps the
        // offsets to those.
        unsafe { kernel.launch(device, ctas, &args) }
    }

    /// Checks all but the tensors of one pass, and where things lie.
    fn problem(&self) -> Result<Problem<'_>> {
        let count = self.offsets.shape().first().map_or(1, |&count| count.max(1));
        checks::expect("offsets", &self.offsets, Dtype::I32, &[count])?;
        checks::contiguous("offsets", &self.offsets)?;
        if ![32, 64, 128].contains(&self.block_size) {
            let reason = format!("expected 32, 64 or 128, found {}", self.block_size);
            return Err(refuse("block_size", reason));
        }
        let Attention { q, k, .. } = &self.inputs;
        if q.shape().len() == 3 {
            // `Problem` would allow fewer heads and other tokens, and then blame `v`.
            checks::expect("k", k, k.dtype(), q.shape())?;
        }
        let problem = Problem::of(&self.inputs)?;
        let (tokens, head_dim) = (problem.q.rows, problem.q.head_dim);
        if ![64, 128].contains(&head_dim) {
            return Err(refuse("q", format!("its head dim is {head_dim}, not 64 or 128")));
        }
        if let Some(Rotary { sinu_pos, .. }) = &self.rotary {
            checks::expect("sinu_pos", sinu_pos, problem.dtype, &[tokens, head_dim])?;
            checks::copyable("sinu_pos", sinu_pos)?;
        }
        Ok(problem)
    }

    fn rotary_arguments(&self) -> Result<[(&'static str, Arg<'a>); 4]> {
        let table = match self.rotary {
            Some(Rotary { sinu_pos, .. }) => {
                let (shape, strides) = (sinu_pos.shape(), sinu_pos.strides());
                sinu_pos.strided(&[&[1, 1], shape].concat(), &[&[0, 0], strides].concat())?
            }
            None => heads_first(self.inputs.q)?,
        };
        Ok([
            ("sinu_pos", table.into()),
            ("rotates", self.rotary.is_some().into()),
            ("rotates_v", self.rotary.is_some_and(|rotary| rotary.rotate_v).into()),
            ("interleaved", self.rotary.is_some_and(|rotary| rotary.interleaved).into()),
        ])
    }
}
