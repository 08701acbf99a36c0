"""Attention, with flash-attn 2's interface."""

from typing import Any

import torch
from torch import Tensor

from ._arguments import Window, flag, mistyped, number
from ._call import FLASH_NAMES, Result, call, lengths, usual_options
from ._errors import about, unsupported
from ._operator import Tensors
from ._options import hint

_KV_NAMES = FLASH_NAMES | {"k": "kv", "v": "kv"}
_QKV_NAMES = (
    FLASH_NAMES
    | dict.fromkeys("qkv", "qkv")
    | dict.fromkeys(("q_offsets", "k_offsets"), "cu_seqlens")
)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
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
    """Computes `softmax(softmax_scale * q @ k.T) @ v` on the current stream, with autograd.

    Args:
        q: `[batch, q_len, heads, head_dim]`, of bfloat16 or float16. The head dim is a multiple of
            8 up to 256. It may be a nested tensor whose `q_len` is jagged.
        k: `[batch, k_len, kv_heads, head_dim]`, where `kv_heads` divides `heads`. It may be nested.
        v: Shaped like `k`.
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
        return_attn_probs: Returns `(out, lse, an empty tensor)`, as flash-attn does when there is
            no dropout.
        seqused_k: int32 `[batch]`: how many of each sequence's keys count.
        return_lse: Returns `(out, lse)`. Gradients flow through both.
        sm_margin: How many multiprocessors to leave to other kernels, such as NCCL's.

    Returns:
        `out`, shaped like `q`. `lse` is float32 of shape `[batch, heads, q_len]`, or
        `[heads, tokens]` for a nested `q`: the natural log of each row's sum of exponentials. A row
        that sees no key gets zeros, `-inf` and zero gradients.

    Raises:
        NotImplementedError: For an option that is not supported.
        TypeError: For an argument of a wrong Python type, such as a bool for a number.
        ValueError: For a wrong dtype, shape, device, stride or alignment.
    """
    name = "flash_attn_func"
    fields = lengths(None, None, seqused_k)
    _add_dropout_and_alibi(name, fields, dropout_p, alibi_slopes, return_attn_probs)
    options = usual_options(
        name, fields, softmax_scale, causal, window_size, softcap, deterministic, sm_margin
    )
    return _result(name, call(name, FLASH_NAMES, (q, k, v), options), return_attn_probs, return_lse)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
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
    name = "flash_attn_kvpacked_func"
    fields = lengths(None, None, seqused_k)
    _add_dropout_and_alibi(name, fields, dropout_p, alibi_slopes, return_attn_probs)
    options = usual_options(
        name, fields, softmax_scale, causal, window_size, softcap, deterministic, sm_margin
    )
    return _result(name, call(name, _KV_NAMES, (q, kv), options), return_attn_probs, return_lse)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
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
    name = "flash_attn_qkvpacked_func"
    fields = lengths(None, None)
    _add_dropout_and_alibi(name, fields, dropout_p, alibi_slopes, return_attn_probs)
    options = usual_options(
        name, fields, softmax_scale, causal, window_size, softcap, deterministic, sm_margin
    )
    return _result(name, call(name, _QKV_NAMES, (qkv,), options), return_attn_probs, return_lse)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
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
    seqused_k: Tensor | None = None,
    return_lse: bool = False,
    sm_margin: int = 0,
) -> Result:
    """`flash_attn_func` on sequences of different lengths, laid end to end.

    Args:
        q: `[q_tokens, heads, head_dim]`.
        k: `[k_tokens, kv_heads, head_dim]`.
        v: Shaped like `k`.
        cu_seqlens_q: int32 `[batch + 1]`, on `q`'s device: where each sequence starts, and where
            the last ends. Rows outside every sequence get zeros. If they fall or overrun, the
            results are NaN, and the next call or `synchronize` raises a `ValueError`.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: Any number: the kernels need no bound on the lengths.
        max_seqlen_k: Any number gives right results. A true one up to 256 speeds up the backward
            pass.
        block_table: Must be `None`.

    Returns:
        `out`, shaped like `q`. `lse` has the shape `[heads, q_tokens]`.
    """
    name = "flash_attn_varlen_func"
    if block_table is not None:
        raise unsupported(name, "block_table", "paged keys are not supported; pass None")
    fields = lengths(cu_seqlens_q, cu_seqlens_k, seqused_k, hint(longest=max_seqlen_k))
    _add_dropout_and_alibi(name, fields, dropout_p, alibi_slopes, return_attn_probs)
    options = usual_options(
        name, fields, softmax_scale, causal, window_size, softcap, deterministic, sm_margin
    )
    return _result(name, call(name, FLASH_NAMES, (q, k, v), options), return_attn_probs, return_lse)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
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
    name = "flash_attn_varlen_kvpacked_func"
    fields = lengths(cu_seqlens_q, cu_seqlens_k, seqused_k, hint(longest=max_seqlen_k))
    _add_dropout_and_alibi(name, fields, dropout_p, alibi_slopes, return_attn_probs)
    options = usual_options(
        name, fields, softmax_scale, causal, window_size, softcap, deterministic, sm_margin
    )
    return _result(name, call(name, _KV_NAMES, (q, kv), options), return_attn_probs, return_lse)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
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
    name = "flash_attn_varlen_qkvpacked_func"
    fields = lengths(cu_seqlens, cu_seqlens, None, hint(longest=max_seqlen))
    _add_dropout_and_alibi(name, fields, dropout_p, alibi_slopes, return_attn_probs)
    options = usual_options(
        name, fields, softmax_scale, causal, window_size, softcap, deterministic, sm_margin
    )
    return _result(name, call(name, _QKV_NAMES, (qkv,), options), return_attn_probs, return_lse)


def _add_dropout_and_alibi(
    function: str,
    fields: dict[str, Any],
    dropout_p: float,
    alibi_slopes: Tensor | None,
    return_attn_probs: bool,
) -> None:
    if type(dropout_p) is not float:
        dropout_p = number(function, "dropout_p", dropout_p)
    if dropout_p != 0:
        if flag(function, "return_attn_probs", return_attn_probs):
            reason = "dropout's mask is not kept; use `return_lse`"
            raise unsupported(function, "return_attn_probs", reason)
        fields["dropout"] = dropout_p
    if alibi_slopes is not None:
        if not isinstance(alibi_slopes, Tensor):
            raise mistyped(function, "alibi_slopes", "a tensor", alibi_slopes)
        if alibi_slopes.requires_grad and torch.is_grad_enabled():
            reason = "they get no gradient; detach them, or write a variant that learns them"
            raise unsupported(function, "alibi_slopes", reason)
        fields["slopes"] = alibi_slopes.contiguous()


def _result(function: str, outputs: Tensors, return_attn_probs: bool, return_lse: bool) -> Result:
    out, lse = outputs
    if type(return_attn_probs) is not bool or type(return_lse) is not bool:
        return_attn_probs = flag(function, "return_attn_probs", return_attn_probs)
        return_lse = flag(function, "return_lse", return_lse)
    if not return_attn_probs:
        return (out, lse) if return_lse else out
    if return_lse:
        raise ValueError(about(function, "return_lse", "pass it or `return_attn_probs`, not both"))
    return out, lse, lse.new_empty(0, dtype=out.dtype)
