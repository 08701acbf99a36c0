"""Attention, with flash-attn 2's interface."""

from functools import partial
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor

from ._arguments import Hint, Nestable, Window
from ._cache import with_kvcache
from ._call import Result, autocast, call, call_with_probabilities
from ._errors import about, refusal, unsupported
from ._interface import interface_to
from ._operator import Tensors
from ._options import options_of
from ._scores import Mask, with_scores


class _NoBackward(torch.autograd.Function):
    """As in flash-attn, pages may meet queries that learn, and only a backward pass fails."""

    @staticmethod
    def forward(ctx: object, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.view_as(out)

    @staticmethod
    def backward(ctx: object, *_: Tensor) -> None:
        reason = "a call with pages has no gradient"
        raise NotImplementedError(about("flash_attn_varlen_func", "block_table", reason))


def _on_cache(return_attn_probs: bool, return_lse: bool, **fields: Any) -> Result:
    if return_attn_probs:
        raise unsupported("return_attn_probs", "it does not combine with a cache; use `return_lse`")
    if fields["dropout"]:
        raise unsupported("dropout", "it does not combine with a cache")
    if fields["table"] is not None:
        offsets = fields.pop("k_offsets")
        if fields["k_used"] is None and offsets is None:
            raise refusal("k_used", "pages need it, or `cu_seqlens_k`")
        fields["k_used"] = offsets.diff() if fields["k_used"] is None else fields["k_used"]
    learners = [fields[name] for name in "qkv" if fields[name].requires_grad]
    if fields["table"] is None or not (learners and torch.is_grad_enabled()):
        return with_kvcache(return_lse, **fields)
    with torch.no_grad():
        results = with_kvcache(True, **fields)
    out, lse = (_NoBackward.apply(it, *learners) for it in results)  # type: ignore[no-untyped-call]
    return (out, lse) if return_lse else out


def _attend(return_attn_probs: bool, return_lse: bool, **fields: Any) -> Result:
    if "table" in fields:
        if fields["table"] is not None or fields["q_used"] is not None or fields["out"] is not None:
            return _on_cache(return_attn_probs, return_lse, **fields)
        del fields["table"], fields["q_used"], fields["out"]
    fields.pop("max_seqlen_q", None)
    if "offsets" in fields:
        fields["q_offsets"] = fields["k_offsets"] = fields.pop("offsets")
    inputs: Tensors = [fields.pop(name) for name in "qkv" if name in fields]
    mask, bias, sinks = (
        fields.pop("mask", None),
        fields.pop("bias", None),
        fields.pop("sinks", None),
    )
    options = options_of(**fields)
    tables: Tensors = ()
    if mask is not None or bias is not None or sinks is not None:
        inputs, scores = autocast(inputs), {"mask": mask, "bias": bias, "sinks": sinks}
        options, tables = with_scores(options, inputs[0], inputs[-1], chunk=options.chunk, **scores)
    if not return_attn_probs:
        return call(inputs, options, return_lse, tables)
    if return_lse:
        raise refusal("return_lse", "pass it or `return_attn_probs`, not both")
    return call_with_probabilities(inputs, options, tables)


@interface_to(_attend)
def flash_attn_func(
    q: Nestable,
    k: Nestable,
    v: Nestable,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    seqused_k: Tensor | None = None,
    return_lse: bool = False,
    sm_margin: int = 0,
    mask: Mask | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    attention_chunk: int = 0,
) -> Result:
    """Computes `softmax(softmax_scale * q @ k.T) @ v` on the current stream, with autograd.

    Args:
        q: `[batch, q_len, heads, head_dim]`, of bfloat16 or float16. The head dim is at most 512.
            It may be a nested tensor whose `q_len` is jagged.
        k: `[batch, k_len, kv_heads, head_dim]`, where `kv_heads` divides `heads`. It may be nested.
        v: Shaped like `k`, but for a head dim of its own.
        dropout_p: The probability that a weight is zeroed. Its seed comes from torch's generator.
        softmax_scale: Any finite number; `1 / sqrt(head_dim)` by default.
        causal: Hides later keys. Masks align bottom-right: the last query stands at the last key.
        window_size: A query at key `i` sees keys `i - window_size[0]` to `i + window_size[1]`.
            -1 or `None` is no bound.
        softcap: Unless it is 0 or `None`, each score becomes `softcap * tanh(score / softcap)`.
        alibi_slopes: float32 `[heads]` or `[batch, heads]`. Each score falls by its slope times the
            distance from its key to the one that its query stands at. They may not require a
            gradient.
        deterministic: Makes the gradient of `q` the same in every run. All else always is.
        return_attn_probs: Returns `(out, lse, weights)`, for tests. Without dropout `weights` is
            empty. With it, it is `[batch, heads, q_len, k_len]`: each row over its largest, and
            negative where it is dropped.
        seqused_k: int32 `[batch]`: how many of each sequence's keys count.
        return_lse: Returns `(out, lse)`. Gradients flow through both.
        sm_margin: How many multiprocessors to leave to other kernels, such as NCCL's.
        mask: True where a query may see a key: a bool tensor that broadcasts to
            `[batch, heads, q_len, k_len]`, or FlexAttention's `BlockMask`. Blocks that it hides
            cost nothing.
        bias: Floats that broadcast likewise, and are added to the scores after `softcap`. They get
            a gradient. One below -1e7 hides its key.
        sinks: `[heads]`: a logit that takes part in each row's softmax, but has no value. They get
            a gradient.
        attention_chunk: Unless it is 0, a query sees only the chunk of so many keys that it stands
            in.

    Returns:
        `out`, shaped like `q` with the head dim of `v`. `lse` is float32 of shape
        `[batch, heads, q_len]`, or `[heads, tokens]` for a nested `q`: the natural log of each
        row's sum of exponentials. A row that sees no key gets zeros, `-inf` and zero gradients.

    Raises:
        NotImplementedError: For an option that is not supported.
        TypeError: For an argument of a wrong Python type, such as a bool for a number.
        ValueError: For a wrong dtype, shape or device.
    """


@interface_to(_attend)
def flash_attn_kvpacked_func(
    q: Nestable,
    kv: Nestable,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    seqused_k: Tensor | None = None,
    return_lse: bool = False,
    sm_margin: int = 0,
) -> Result:
    """`flash_attn_func` with `kv` of shape `[batch, k_len, 2, kv_heads, head_dim]`.

    The backward pass writes the gradient of `kv` in one piece, without a copy.
    """


@interface_to(_attend)
def flash_attn_qkvpacked_func(
    qkv: Nestable,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    return_lse: bool = False,
    sm_margin: int = 0,
) -> Result:
    """`flash_attn_func` with `qkv` of shape `[batch, length, 3, heads, head_dim]`.

    The backward pass writes the gradient of `qkv` in one piece, without a copy.
    """


@interface_to(_attend)
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: Hint,
    max_seqlen_k: Hint,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    sm_margin: int = 0,
    mask: Mask | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    attention_chunk: int = 0,
) -> Result:
    """`flash_attn_func` on sequences of different lengths, laid end to end.

    Args:
        q: `[q_tokens, heads, head_dim]`.
        k: `[k_tokens, kv_heads, head_dim]`.
        v: Shaped like `k`, but for a head dim of its own.
        cu_seqlens_q: int32 `[batch + 1]`, on `q`'s device: where each sequence starts, and where
            the last ends. Rows outside every sequence get zeros. If they fall or overrun, the
            results are NaN, and the next call or `synchronize` raises a `ValueError`.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: Any number: the kernels need no bound on the lengths.
        max_seqlen_k: Any number gives right results. A true one up to about 256 speeds up both
            passes.
        block_table: Makes `k` and `v` pools of pages, as in `flash_attn_with_kvcache`. The lengths
            are then `seqused_k`, or else the differences of `cu_seqlens_k`. There is no gradient
            with it, nor with the next two.
        seqused_q: int32 `[batch]`: how many of each sequence's queries count. The rest get zeros.
        out: Gets the output.

    Returns:
        `out`, shaped like `q` with the head dim of `v`. `lse` has the shape `[heads, q_tokens]`.
    """


@interface_to(_attend)
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Hint,
    max_seqlen_k: Hint,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    seqused_k: Tensor | None = None,
    return_lse: bool = False,
    sm_margin: int = 0,
) -> Result:
    """`flash_attn_varlen_func` with `kv` of shape `[k_tokens, 2, kv_heads, head_dim]`."""


@interface_to(_attend)
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: Hint,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    return_lse: bool = False,
    sm_margin: int = 0,
) -> Result:
    """`flash_attn_varlen_func` with `qkv` of shape `[tokens, 3, heads, head_dim]`."""


attend_like_q = interface_to(partial(_attend, like_q=True))(unwrap(flash_attn_func))
"""`flash_attn_func`, with an output that is laid out like `q`, as that of SDPA is."""
