//! Fast attention with gradients for candle, by the names of `candle-flash-attn`.
//!
//! `q` is `[batch, q_len, heads, head_dim]`, of `BF16` or `F16`, with a head dim that is a multiple
//! of 8. `k` and `v` are `[batch, k_len, kv_heads, head_dim]`, where `kv_heads` divides `heads`, and
//! `v` may have a head dim of its own. Masks align bottom-right, and a row that sees no key is zeros.
//!
//! GPU tensors need the feature `cuda`. CPU tensors run on [a simulated card](set_simulator).

#![warn(missing_docs)]
#![expect(clippy::too_many_arguments, reason = "the signatures are candle-flash-attn's")]

mod call;
#[cfg(feature = "cuda")]
mod cuda;
mod memory;

use candle_core::{Result, Tensor, bail};

use call::{Call, Window};
pub use memory::set_simulator;
pub use tlx_kernels::runtime;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/candle.md")]
struct Manual;

fn mask(causal: bool) -> Window {
    (None, causal.then_some(0))
}

/// `softmax(softmax_scale · q kᵀ) v`. `causal` hides the keys after the one that a query stands at.
pub fn flash_attn(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    Call::new(softmax_scale, mask(causal)).attend(q, k, v)
}

/// [`flash_attn`] in which a query at key `i` sees the keys from `i - window_size_left` to
/// `i + window_size_right`. `None` is no bound.
pub fn flash_attn_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    Call::new(softmax_scale, (window_size_left, window_size_right)).attend(q, k, v)
}

/// [`flash_attn`] in which each score falls by its head's slope times its key's distance. The slopes
/// are `F32`, of shape `[heads]` or `[batch, heads]`.
pub fn flash_attn_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    Call::new(softmax_scale, mask(causal)).scores(Some(alibi_slopes), 0.0)?.attend(q, k, v)
}

/// [`flash_attn_alibi`] with the window of [`flash_attn_windowed`].
pub fn flash_attn_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    Call::new(softmax_scale, (window_size_left, window_size_right))
        .scores(Some(alibi_slopes), 0.0)?
        .attend(q, k, v)
}

/// [`flash_attn_alibi_windowed`] in which each score first becomes `softcap · tanh(score / softcap)`,
/// unless `softcap` is 0.
pub fn flash_attn_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    Call::new(softmax_scale, (window_size_left, window_size_right))
        .scores(alibi_slopes, softcap)?
        .attend(q, k, v)
}

/// [`flash_attn`] on sequences laid end to end, as `[tokens, heads, head_dim]`.
///
/// `seqlens_q` and `seqlens_k` are `U32` or `I32`, of shape `[batch + 1]`: where each sequence starts,
/// and where the last ends. Any `max_seqlen_k` gives right results, and a true one up to about 256
/// is faster.
pub fn flash_attn_varlen(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    Call::new(softmax_scale, mask(causal))
        .jagged([seqlens_q, seqlens_k], max_seqlen_k)?
        .attend(q, k, v)
}

/// [`flash_attn_windowed`] on the sequences of [`flash_attn_varlen`].
pub fn flash_attn_varlen_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    Call::new(softmax_scale, (window_size_left, window_size_right))
        .jagged([seqlens_q, seqlens_k], max_seqlen_k)?
        .attend(q, k, v)
}

/// [`flash_attn_alibi`] on the sequences of [`flash_attn_varlen`].
pub fn flash_attn_varlen_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    Call::new(softmax_scale, mask(causal))
        .scores(Some(alibi_slopes), 0.0)?
        .jagged([seqlens_q, seqlens_k], max_seqlen_k)?
        .attend(q, k, v)
}

/// [`flash_attn_alibi_windowed`] on the sequences of [`flash_attn_varlen`].
pub fn flash_attn_varlen_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    Call::new(softmax_scale, (window_size_left, window_size_right))
        .scores(Some(alibi_slopes), 0.0)?
        .jagged([seqlens_q, seqlens_k], max_seqlen_k)?
        .attend(q, k, v)
}

/// [`flash_attn_alibi_windowed_softcap`] on the sequences of [`flash_attn_varlen`].
pub fn flash_attn_varlen_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    Call::new(softmax_scale, (window_size_left, window_size_right))
        .scores(alibi_slopes, softcap)?
        .jagged([seqlens_q, seqlens_k], max_seqlen_k)?
        .attend(q, k, v)
}

/// [`flash_attn_varlen_windowed`] on a cache of `[pages, page_block_size, kv_heads, head_dim]`. It has no
/// gradients.
///
/// Row `b` of `block_table`, which is `U32` or `I32`, lists the pages of sequence `b`, and `seqlens_k`
/// is `U32` and only gives the lengths. `mm_prefix_ranges` must be `None`.
pub fn flash_attn_varlen_paged_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    block_table: &Tensor,
    mm_prefix_ranges: Option<&Tensor>,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    page_block_size: usize,
    softcap: Option<f32>,
) -> Result<Tensor> {
    if mm_prefix_ranges.is_some() {
        bail!("`mm_prefix_ranges` are not supported; a variant can show those keys");
    }
    if k.dims().get(1) != Some(&page_block_size) {
        bail!("`k` has shape {:?}, but `page_block_size` is {page_block_size}", k.dims());
    }
    Call::new(softmax_scale, (window_size_left, window_size_right))
        .scores(None, softcap.unwrap_or(0.0))?
        .paged([seqlens_q, seqlens_k], block_table)?
        .attend(q, k, v)
}
