//! The inputs and options of attention.

use tlx_runtime::{Kernel, Tensor};

use crate::scales::Scales;
use crate::scores::Scores;
use crate::{Blocks, Cache, Plan, Scheduler};

/// Attention, `softmax(scale · q kᵀ) v`, forward and backward.
///
/// Dense tensors have the shape `[batch, length, heads, head_dim]`. Queries or keys with offsets are
/// jagged: `[tokens, heads, head_dim]`. The head dim is a multiple of 8 up to 512, and the strides
/// are any multiples of 16 bytes, if the last axis is contiguous. `k` and `v` may have fewer heads
/// than `q`; each then serves a group of neighbours. `v` may have a head dim of its own, which the
/// output then has too.
///
/// # Faults that only the device sees
///
/// No call reads offsets, used lengths or a variant's tables on the host. A small kernel checks them
/// after the pass. If they are unfit, the rows concerned become NaN, and the device's next call or
/// [`synchronize`](tlx_runtime::Device::synchronize) fails with
/// [`Error::EarlierArgument`](tlx_runtime::Error::EarlierArgument).
///
/// # Example
///
/// ```no_run
/// use tlx_kernels::runtime::{Buffer, Device, bf16};
/// use tlx_kernels::{Attention, Gradients};
///
/// let device = Device::cuda(0)?;
/// let shape @ [tokens, heads, _] = [1000, 8, 128];
/// let zeros = || Buffer::<bf16>::zeros(&device, shape.iter().product());
/// let (q, k, v, out) = (zeros()?, zeros()?, zeros()?, zeros()?);
/// let lse = Buffer::<f32>::zeros(&device, heads * tokens)?;
/// let offsets = Buffer::from_slice(&device, &[0, 300, 1000])?;
///
/// let attention = Attention::new(q.view(&shape)?, k.view(&shape)?, v.view(&shape)?)
///     .q_offsets(offsets.flat())
///     .k_offsets(offsets.flat())
///     .causal(true);
/// let (out, lse) = (out.view(&shape)?, lse.view(&[heads, tokens])?);
/// attention.forward(&device, out, lse)?;
///
/// let (dout, dq, dk, dv) = (zeros()?, zeros()?, zeros()?, zeros()?);
/// let gradients =
///     Gradients::new(dout.view(&shape)?, dq.view(&shape)?, dk.view(&shape)?, dv.view(&shape)?);
/// attention.backward(&device, out, lse, gradients)?;
/// # Ok::<(), tlx_kernels::runtime::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Attention<'a> {
    pub(crate) q: Tensor<'a>,
    pub(crate) k: Tensor<'a>,
    pub(crate) v: Tensor<'a>,
    pub(crate) options: Options<'a>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Options<'a> {
    pub q_offsets: Option<Tensor<'a>>,
    pub k_offsets: Option<Tensor<'a>>,
    pub k_used: Option<Tensor<'a>>,
    pub longest_keys: Option<usize>,
    pub shared_q: bool,
    pub scales: Option<Scales<'a>>,
    /// The sign of the caller's scale, once it has gone into a copy of `q`.
    pub former_sign: Option<f32>,
    pub scale: Option<f32>,
    pub causal: bool,
    pub window: (Option<i32>, Option<i32>),
    pub alignment: Alignment,
    pub scores: Scores<'a>,
    pub blocks: Option<Blocks<'a>>,
    pub cache: Option<&'a Cache<'a>>,
    pub deterministic: bool,
    pub check_offsets: bool,
    pub sm_margin: u32,
    pub scheduler: Option<Scheduler>,
    pub plan: Option<&'a Plan>,
    pub forward_ctas: Option<u32>,
    pub backward_ctas: Option<u32>,
    pub splits: Option<u32>,
    pub scratch: Option<Tensor<'a>>,
    pub forward_kernel: Option<&'a Kernel>,
    pub backward_kernel: Option<&'a Kernel>,
}

/// Which key a query stands at, for causal masks and windows, when their lengths differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Alignment {
    /// The last query stands at the last key in use.
    #[default]
    BottomRight,
    /// The first query stands at the first key.
    TopLeft,
}

impl<'a> Attention<'a> {
    /// Dense attention in which each query sees every key of its sequence.
    pub fn new<T>(q: Tensor<'a, T>, k: Tensor<'a, T>, v: Tensor<'a, T>) -> Self {
        Self { q: q.untyped(), k: k.untyped(), v: v.untyped(), options: Options::default() }
    }

    /// Makes the queries jagged: sequence `b` is the rows from `offsets[b]` to `offsets[b + 1]`.
    ///
    /// `offsets` is contiguous `i32` of shape `[batch + 1]`. If they fall or overrun, the call
    /// [fails](Attention#faults-that-only-the-device-sees). Rows outside every sequence see no key.
    pub fn q_offsets<T>(mut self, offsets: Tensor<'a, T>) -> Self {
        self.options.q_offsets = Some(offsets.untyped());
        self
    }

    /// Makes the keys and values jagged, as [`Attention::q_offsets`] does the queries.
    pub fn k_offsets<T>(mut self, offsets: Tensor<'a, T>) -> Self {
        self.options.k_offsets = Some(offsets.untyped());
        self
    }

    /// Uses only the first `lengths[b]` keys of sequence `b`. The rest may hold anything, and get
    /// zero gradients. `lengths` is contiguous `i32` of shape `[batch]`.
    pub fn k_used<T>(mut self, lengths: Tensor<'a, T>) -> Self {
        self.options.k_used = Some(lengths.untyped());
        self
    }

    /// Says that no jagged sequence has more keys than this. Up to about 256, that makes both passes
    /// faster. A wrong number can make them slower, but not wrong. It counts towards the
    /// size of the [scratch](Attention::scratch).
    pub fn longest_keys(mut self, keys: usize) -> Self {
        self.options.longest_keys = Some(keys);
        self
    }

    /// Lets one `q` of shape `[length, heads, head_dim]` serve every sequence. The output is dense,
    /// and `dq` is the sum over the batch.
    pub fn shared_q(mut self, shared: bool) -> Self {
        self.options.shared_q = shared;
        self
    }

    /// Sets the factor on the scores. It is `1 / √head_dim` by default. With one of 0 or below, each
    /// pass makes a copy of `q`.
    pub fn scale(mut self, scale: f32) -> Self {
        self.options.scale = Some(scale);
        self
    }

    /// Hides the keys after the one that a query stands at.
    pub fn causal(mut self, causal: bool) -> Self {
        self.options.causal = causal;
        self
    }

    /// Lets a query that stands at key `i` see only the keys `i - left ..= i + right`. `None` is no
    /// bound, and a negative number is a bound like any other.
    pub fn window(mut self, left: Option<i32>, right: Option<i32>) -> Self {
        self.options.window = (left, right);
        self
    }

    /// Sets which key a query stands at.
    pub fn alignment(mut self, alignment: Alignment) -> Self {
        self.options.alignment = alignment;
        self
    }

    /// Makes `dq` the same in every run, at some cost in speed. All other results always are.
    pub fn deterministic(mut self, deterministic: bool) -> Self {
        self.options.deterministic = deterministic;
        self
    }

    /// Copies offsets and used lengths to the host before each pass, and refuses any that fall or
    /// overrun, or that the plan was not made for. Each pass then waits for the device, and the call
    /// that is at fault is the one that fails.
    pub fn check_offsets(mut self, check: bool) -> Self {
        self.options.check_offsets = check;
        self
    }

    /// Leaves this many multiprocessors to other kernels, such as those that communicate.
    pub fn sm_margin(mut self, multiprocessors: u32) -> Self {
        self.options.sm_margin = multiprocessors;
        self
    }

    /// Chooses how tiles reach CTAs, in place of the default for the problem.
    pub fn scheduler(mut self, scheduler: Scheduler) -> Self {
        self.options.scheduler = Some(scheduler);
        self
    }

    /// Deals the forward pass's tiles in the order of a plan from [`Attention::make_plan`].
    pub fn plan(mut self, plan: &'a Plan) -> Self {
        self.options.plan = Some(plan);
        self
    }

    /// Has 1 or 2 CTAs work on each tile of the forward pass. By default the planner takes 2 where that is
    /// faster. Only Blackwell has them, at head dims up to 256, without [`Scheduler::Counter`], a
    /// built-in option for the scores, a mask, blocks or FP8.
    pub fn forward_ctas(mut self, ctas: u32) -> Self {
        self.options.forward_ctas = Some(ctas);
        self
    }

    /// Has 1 or 2 CTAs work on each tile of the backward pass. The default is 2 where that can be:
    /// on Blackwell, at head dims from 72 to 128, without [`Scheduler::Counter`], a soft cap, ALiBi,
    /// dropout, blocks or MXFP8. Plain attention also has it for keys of 136 to 192 with values of up to 128.
    pub fn backward_ctas(mut self, ctas: u32) -> Self {
        self.options.backward_ctas = Some(ctas);
        self
    }

    /// Shares the steps of each tile among this many CTAs, where the kernel can, and joins their
    /// results in a fixed order. By default a pass splits its tiles only if they are too few to fill the
    /// card. So the last bits of a result may depend on the batch and the card; with 1 they do not.
    pub fn splits(mut self, splits: u32) -> Self {
        self.options.splits = Some(splits);
        self
    }

    /// Lends a pass its working memory, which it otherwise allocates in stream order.
    ///
    /// It must be contiguous, aligned to 16 bytes, and as large as
    /// [`Attention::forward_scratch_bytes`] or [`Attention::backward_scratch_bytes`] says. Its type
    /// and contents do not matter.
    pub fn scratch<T>(mut self, scratch: Tensor<'a, T>) -> Self {
        self.options.scratch = Some(scratch.untyped());
        self
    }

    /// Runs `kernel` in place of the shipped forward kernel.
    ///
    /// # Safety
    ///
    /// `kernel` must keep the shipped kernels' contract, which `docs/attention.md` states: on any
    /// arguments that pass our checks, it stays within its tensors.
    pub unsafe fn with_forward_kernel(mut self, kernel: &'a Kernel) -> Self {
        self.options.forward_kernel = Some(kernel);
        self
    }

    /// Runs `kernel` in place of the shipped backward kernel.
    ///
    /// # Safety
    ///
    /// As for [`Attention::with_forward_kernel`].
    pub unsafe fn with_backward_kernel(mut self, kernel: &'a Kernel) -> Self {
        self.options.backward_kernel = Some(kernel);
        self
    }
}
