"""Attention, with flash-attn 2's interface."""

from typing import Any

from torch import Tensor

from ._arguments import Window, count, flag, number, window_bounds
from ._call import call
from ._errors import about, unsupported
from ._operators import Attend
from ._passes import Options, hint
from ._scores import built_in

Result = Tensor | Any
"""A tensor, unless an argument asks for a tuple."""

# What each function calls the arguments that the passes name otherwise.
FLASH_NAMES = {
    "scale": "softmax_scale",
    "q_offsets": "cu_seqlens_q",
    "k_offsets": "cu_seqlens_k",
    "k_used": "seqused_k",
    "dropout": "dropout_p",
    "soft_cap": "softcap",
    "slopes": "alibi_slopes",
}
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
    scores = _scores(name, dropout_p, softcap, alibi_slopes, return_attn_probs)
    options = call_options(name, softmax_scale, causal, window_size, deterministic, sm_margin)
    outputs = call(name, FLASH_NAMES, (q, k, v), (None, None, seqused_k), options, scores)
    return _result(name, outputs, return_attn_probs, return_lse)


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
    scores = _scores(name, dropout_p, softcap, alibi_slopes, return_attn_probs)
    options = call_options(name, softmax_scale, causal, window_size, deterministic, sm_margin)
    outputs = call(name, _KV_NAMES, (q, kv), (None, None, seqused_k), options, scores)
    return _result(name, outputs, return_attn_probs, return_lse)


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
    scores = _scores(name, dropout_p, softcap, alibi_slopes, return_attn_probs)
    options = call_options(name, softmax_scale, causal, window_size, deterministic, sm_margin)
    outputs = call(name, _QKV_NAMES, (qkv,), (None, None, None), options, scores)
    return _result(name, outputs, return_attn_probs, return_lse)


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
    scores = _scores(name, dropout_p, softcap, alibi_slopes, return_attn_probs)
    longest = hint(longest=max_seqlen_k)
    options = call_options(
        name, softmax_scale, causal, window_size, deterministic, sm_margin, longest
    )
    outputs = call(
        name, FLASH_NAMES, (q, k, v), (cu_seqlens_q, cu_seqlens_k, seqused_k), options, scores
    )
    return _result(name, outputs, return_attn_probs, return_lse)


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
    scores = _scores(name, dropout_p, softcap, alibi_slopes, return_attn_probs)
    longest = hint(longest=max_seqlen_k)
    options = call_options(
        name, softmax_scale, causal, window_size, deterministic, sm_margin, longest
    )
    outputs = call(
        name, _KV_NAMES, (q, kv), (cu_seqlens_q, cu_seqlens_k, seqused_k), options, scores
    )
    return _result(name, outputs, return_attn_probs, return_lse)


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
    scores = _scores(name, dropout_p, softcap, alibi_slopes, return_attn_probs)
    longest = hint(longest=max_seqlen)
    options = call_options(
        name, softmax_scale, causal, window_size, deterministic, sm_margin, longest
    )
    outputs = call(name, _QKV_NAMES, (qkv,), (cu_seqlens, cu_seqlens, None), options, scores)
    return _result(name, outputs, return_attn_probs, return_lse)


def _scores(
    function: str,
    dropout_p: float,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    return_attn_probs: bool,
) -> Attend | None:
    # The usual types are told here, as each call of a function adds to the host's cost.
    if type(dropout_p) is not float or type(softcap) is not float:
        dropout_p = number(function, "dropout_p", dropout_p)
        softcap = 0.0 if softcap is None else number(function, "softcap", softcap)
    if dropout_p != 0 and flag(function, "return_attn_probs", return_attn_probs):
        reason = "dropout's mask is not kept; use `return_lse`"
        raise unsupported(function, "return_attn_probs", reason)
    return built_in(dropout_p, softcap, alibi_slopes)


def call_options(
    function: str,
    scale: float | None,
    causal: bool,
    window_size: Window,
    deterministic: bool,
    sm_margin: int,
    longest_keys: int | None = None,
) -> Options:
    if scale is not None:
        scale = number(function, "softmax_scale", scale)
    if type(causal) is not bool or type(deterministic) is not bool:
        causal = flag(function, "causal", causal)
        deterministic = flag(function, "deterministic", deterministic)
    left, right = window_bounds(function, window_size)
    margin = count(function, "sm_margin", sm_margin)
    return Options(scale, causal, left, right, False, False, deterministic, margin, longest_keys)


def _result(
    function: str, outputs: tuple[Tensor, Tensor], return_attn_probs: bool, return_lse: bool
) -> Result:
    if type(return_attn_probs) is not bool or type(return_lse) is not bool:
        return_attn_probs = flag(function, "return_attn_probs", return_attn_probs)
        return_lse = flag(function, "return_lse", return_lse)
    if not return_attn_probs:
        return outputs if return_lse else outputs[0]
    out, lse = outputs
    if return_lse:
        raise ValueError(about(function, "return_lse", "pass it or `return_attn_probs`, not both"))
    return out, lse, lse.new_empty(0, dtype=out.dtype)
