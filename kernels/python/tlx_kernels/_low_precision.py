"""Attention in FP8 and in MXFP8."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _native, _notes, _passes, _tuning
from ._arguments import Window, flag
from ._attention import Result, call_options
from ._errors import FUNCTION, about, expect_tensor, expect_unnested, refusing_as
from ._operators import Context, expect_operands
from ._passes import Options, copyable
from ._quantise import FP8_TYPES, UNCENTRED, Centring, to_bfloat16, to_fp8, to_mxfp8

_NAMES = {"scale": "softmax_scale", "q_offsets": "cu_seqlens_q", "k_offsets": "cu_seqlens_k"} | {
    f"{name}_{kind}scales": f"{name}_descale"
    for name in "qkv"
    for kind in ("", "head_dim_", "sequence_")
}

_SETTINGS = (
    "Tensor? q_offsets, Tensor? k_offsets, float? scale, bool causal, SymInt? window_left, "
    "SymInt? window_right, bool deterministic, SymInt sm_margin"
)

Settings = Sequence[Any]
"""The arguments of `_SETTINGS`."""


def fp8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    incoherent: bool = True,
    return_lse: bool = False,
    sm_margin: int = 0,
) -> Result:
    """`flash_attn_func` with both products in FP8. It has no backward pass.

    Each input is bfloat16, which `quantise_fp8` rounds, or is already `float8_e4m3fn` or
    `float8_e5m2`; those must have one type. The head dim is a multiple of 16 up to 256. Keys are
    centred before they are rounded, and the LSE is that of the keys as they were.

    Args:
        q: `[batch, q_len, heads, head_dim]`, or `[tokens, heads, head_dim]` with `cu_seqlens_q`.
        k: `[batch, k_len, kv_heads, head_dim]`, or the like with `cu_seqlens_k`.
        v: Shaped like `k`.
        softmax_scale: As for `flash_attn_func`, like `causal`, `window_size` and `sm_margin`.
        cu_seqlens_q: int32 `[batch + 1]`: where each sequence starts, and where the last ends.
        cu_seqlens_k: The same for `k` and `v`.
        q_descale: What an FP8 `q` is multiplied by, in float32: one number, `[batch, heads]`, or
            the scales of `quantise_fp8`. It is 1 by default.
        k_descale: The same for `k`.
        v_descale: The same for `v`.
        incoherent: Rotates `q` and `k` before they are rounded, which spreads their outliers, in
            each head that gains by it. That needs a bfloat16 `k`, and a head dim of 64, 128 or 256.
            If `quantise_fp8` has rotated `k`, `q` follows it in any case.
        return_lse: Returns `(out, lse)`.

    Returns:
        `out` in bfloat16, and `lse` as `flash_attn_func` gives it.
    """
    name, descales = "fp8_attention", (q_descale, k_descale, v_descale)
    options = call_options(name, softmax_scale, causal, window_size, False, sm_margin)
    settings = (cu_seqlens_q, cu_seqlens_k, *options[:4], False, options.sm_margin)
    with refusing_as(name, _NAMES):
        _check((q, k, v), descales, settings, FP8_TYPES)
        _refuse_gradients((q, k, v), "FP8 has no backward pass; use `mxfp8_attention`")
        outputs = _infer_fp8((q, k, v), descales, settings, flag(name, "incoherent", incoherent))
    return outputs if flag(name, "return_lse", return_lse) else outputs[0]


def mxfp8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    deterministic: bool = False,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    return_lse: bool = False,
    sm_margin: int = 0,
) -> Result:
    """`flash_attn_func` with all products in MXFP8, on Blackwell and at a head dim of 128.

    It takes the arguments of `fp8_attention`, but for `incoherent`. If all inputs are bfloat16 it
    has autograd, which keeps only their FP8 copies. Each 32 rows by 32 columns of such an input
    share a scale.

    An input may also be `float8_e4m3fn`, with the scales of `quantise_mxfp8` as its descale: along
    the head dim for `q` and `k`, and along the sequence for `v`. There is then no backward pass.
    """
    name, descales = "mxfp8_attention", (q_descale, k_descale, v_descale)
    options = call_options(name, softmax_scale, causal, window_size, deterministic, sm_margin)
    settings = (cu_seqlens_q, cu_seqlens_k, *options[:4], options.deterministic, options.sm_margin)
    with refusing_as(name, _NAMES):
        _check((q, k, v), descales, settings, FP8_TYPES[:1])
        if q.dtype == k.dtype == v.dtype == torch.bfloat16:
            outputs = _apply_mxfp8(q, k, v, *settings)
        else:
            _refuse_gradients((q, k, v), "only bfloat16 inputs have a backward pass")
            outputs = _infer_mxfp8((q, k, v), descales, settings)
    return outputs if flag(name, "return_lse", return_lse) else outputs[0]


def _infer_fp8(
    inputs: Sequence[Tensor],
    descales: Sequence[Tensor | None],
    settings: Settings,
    incoherent: bool,
) -> tuple[Tensor, Tensor]:
    dtype = next((x.dtype for x in inputs if x.dtype in FP8_TYPES), FP8_TYPES[0])
    (q, k, v), (of_q, of_k, of_v) = inputs, map(_fp8_scales, inputs, descales)
    q, of_q = _without_notes(q, of_q, settings)
    if q.dim() > 0 and q.shape[-1] % 16:
        reason = "its head dim is not a multiple of 16, as FP8 needs"
        raise ValueError(about(FUNCTION, "q", reason))
    if of_k is None:
        rotates = incoherent and of_q is None and q.dim() > 0 and q.shape[-1] in (64, 128, 256)
        seed, centring = 0 if rotates else None, _centring(q, settings)
        k, of_k = _quantise(to_fp8, "k", k, settings, dtype, seed, [], *centring)
    unrounded_q = _for_centred_keys(q, of_q, k, of_k, settings)
    if of_q is None:
        keys = [k, of_k] if _notes.describe(k, settings[1], of_k)[1] else []
        q, of_q = _quantise(to_fp8, "q", q, settings, dtype, None, keys, *UNCENTRED)
    if of_v is None:
        v, of_v = _quantise(to_fp8, "v", v, settings, dtype, None, [], *UNCENTRED)
    out, lse, _ = _forward([q, k, v], [of_q, of_k, of_v], unrounded_q, False, *settings)
    return out, lse


def _infer_mxfp8(
    inputs: Sequence[Tensor], descales: Sequence[Tensor | None], settings: Settings
) -> tuple[Tensor, Tensor]:
    """The forward pass on inputs of which some are quantised already."""
    for name, x, descale in zip("qkv", inputs, descales, strict=True):
        if x.dtype != torch.bfloat16 and descale is None:
            reason = "MXFP8 data needs the scales of `quantise_mxfp8`"
            raise ValueError(about(FUNCTION, f"{name}_scales", reason))
    (q, k, v), (of_q, of_k, of_v) = inputs, descales
    q, of_q = _without_notes(q, of_q, settings)
    if of_k is None:
        k, of_k = _quantise(to_mxfp8, "k", k, settings, "head_dim", *_centring(q, settings))
    unrounded_q = _for_centred_keys(q, of_q, k, of_k, settings)
    if of_q is None:
        q, of_q = _quantise(to_mxfp8, "q", q, settings, "head_dim", *UNCENTRED)
    if of_v is None:
        v, of_v = _quantise(to_mxfp8, "v", v, settings, "sequence", *UNCENTRED)
    out, lse, _ = _forward([q, k, v], [of_q, of_k, of_v], unrounded_q, True, *settings)
    return out, lse


def _fp8_scales(x: Tensor, descale: Tensor | None) -> Tensor | None:
    """`None` for an input that has yet to be quantised."""
    if descale is None:
        return None if x.dtype == torch.bfloat16 else x.new_ones(1, dtype=torch.float32)
    return descale.reshape(1) if descale.dim() == 0 else descale.contiguous()


def _centring(q: Tensor, settings: Settings) -> Centring:
    """That of the keys."""
    q_offsets, _, _, _, left, *_ = settings
    return ("keys", None, None, None) if left is None else ("keys", q.detach(), q_offsets, left)


def _without_notes(
    q: Tensor, scales: Tensor | None, settings: Settings
) -> tuple[Tensor, Tensor | None]:
    """Queries that were centred or rotated go back to bfloat16, to be rounded as the keys need."""
    if scales is not None and any(_notes.describe(q, settings[0], scales)):
        return _unrounded(q, scales, settings), None
    return q, scales


def _for_centred_keys(
    q: Tensor, of_q: Tensor | None, k: Tensor, of_k: Tensor, settings: Settings
) -> Tensor | None:
    """`q` in bfloat16, if the LSE needs its scores with a centre of the keys."""
    if not _notes.describe(k, settings[1], of_k)[0]:
        return None
    return q if of_q is None else _unrounded(q, of_q, settings)


def _unrounded(q: Tensor, scales: Tensor, settings: Settings) -> Tensor:
    names = {"x": "q", "data": "q", "scales": "q_scales", "offsets": "q_offsets"}
    with refusing_as(FUNCTION, names):
        wide: Tensor = to_bfloat16(q, settings[0], settings[-1], scales)
        return wide


def _check(
    inputs: Sequence[Tensor],
    descales: Sequence[Tensor | None],
    settings: Settings,
    narrow: Sequence[torch.dtype],
) -> None:
    """Checks what must hold before the native half can."""
    for name, x, descale in zip("qkv", inputs, descales, strict=True):
        expect_unnested(name, x)
        if x.dtype not in (torch.bfloat16, *narrow):
            reason = f"expected one of {[torch.bfloat16, *narrow]}, found {x.dtype}"
            raise ValueError(about(FUNCTION, name, reason))
        if descale is not None:
            expect_tensor(f"{name}_scales", descale)
            if x.dtype == torch.bfloat16:
                reason = f"`{name}` is bfloat16, and gets its scales here"
                raise ValueError(about(FUNCTION, f"{name}_scales", reason))
    scales = zip(("q_scales", "k_scales", "v_scales"), descales, strict=True)
    expect_operands(inputs, settings[:2], scales)


def _refuse_gradients(inputs: Sequence[Tensor], reason: str) -> None:
    for name, x in zip("qkv", inputs, strict=True):
        if x.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(about(FUNCTION, name, f"{reason}, or detach it"))


def _quantise(
    operator: Callable[..., Any], name: str, x: Tensor, settings: Settings, *options: object
) -> Sequence[Tensor]:
    """Quantises the input `name`, or `dout`, over its own side's offsets."""
    side = "k" if name in ("k", "v") else "q"
    with refusing_as(FUNCTION, {"x": name, "offsets": f"{side}_offsets"}):
        return list(operator(x, settings["qk".index(side)], settings[-1], *options))


def _describe_call(data: Sequence[Tensor], settings: Settings) -> tuple[object, ...]:
    q_offsets, k_offsets, scale, causal, left, right, deterministic, margin = settings
    deterministic |= torch.are_deterministic_algorithms_enabled()
    options = Options(scale, causal, left, right, False, False, deterministic, margin)
    q, k, v = data
    return _passes.describe_call(
        q, k, v, (q_offsets, k_offsets, None), options, _tuning.for_operator()
    )


def _new_outputs(
    data: list[Tensor], scales: list[Tensor], q: Tensor | None, is_mx: bool, *rest: object
) -> tuple[Tensor, Tensor, Tensor]:
    out, lse = _passes.new_outputs(data[0], data[1], (), False, torch.bfloat16)
    return out, lse, lse.new_empty(lse.shape if is_mx else 0)


@torch.library.custom_op(
    "tlx_kernels::scaled_attention",
    mutates_args=(),
    schema=f"(Tensor[] data, Tensor[] scales, Tensor? unrounded_q, bool is_mx, {_SETTINGS}) "
    "-> (Tensor, Tensor, Tensor)",
)
def _forward(
    data: list[Tensor],
    scales: list[Tensor],
    unrounded_q: Tensor | None,
    is_mx: bool,
    *settings: object,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the LSE, and for MXFP8's backward pass the LSE of the centred keys."""
    call = _describe_call(data, settings)
    out, lse, centred_lse = _new_outputs(data, scales, unrounded_q, is_mx)
    q, k, v = scales
    by_axis = [(q, None), (k, None), (None, v)] if is_mx else scales
    kept, allocate = centred_lse if is_mx else None, partial(_passes.scratch, data[0])
    _native.scaled_forward(call, by_axis, (out, lse), unrounded_q, kept, allocate)
    return out, lse, centred_lse


def _new_gradients(quantised: list[Tensor], *rest: object) -> list[Tensor]:
    return [data.new_empty(data.shape, dtype=torch.bfloat16) for data in quantised[:9:3]]


@torch.library.custom_op(
    "tlx_kernels::mxfp8_attention_backward",
    mutates_args=(),
    schema=f"(Tensor[] quantised, Tensor[] read, {_SETTINGS}) -> Tensor[]",
)
def _backward(quantised: list[Tensor], read: list[Tensor], *settings: object) -> list[Tensor]:
    """`quantised` has the data and both scales of `q`, `k`, `v` and `dout`."""
    call, gradients = _describe_call(quantised[:9:3], settings), _new_gradients(quantised)
    *scales, of_dout = zip(quantised[1::3], quantised[2::3], strict=True)
    allocate = partial(_passes.scratch, read[0])
    _native.mxfp8_backward(call, scales, read + gradients, (quantised[9], of_dout), allocate)
    return gradients


_forward.register_fake(_new_outputs)
_backward.register_fake(_new_gradients)


class _Mxfp8Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, q: Tensor, k: Tensor, v: Tensor, *settings: object
    ) -> tuple[Tensor, Tensor]:
        of_q = _quantise(to_mxfp8, "q", q, settings, "both", *UNCENTRED)
        of_k = _quantise(to_mxfp8, "k", k, settings, "both", *_centring(q, settings))
        of_v = _quantise(to_mxfp8, "v", v, settings, "both", *UNCENTRED)
        data, scales = [of_q[0], of_k[0], of_v[0]], [of_q[1], of_k[1], of_v[2]]
        out, lse, centred_lse = _forward(data, scales, q, True, *settings)
        ctx.save_for_backward(out, centred_lse, *settings[:2], *of_q, *of_k, *of_v)
        ctx.options = settings[2:]
        return out, lse

    @staticmethod
    def backward(ctx: Context, dout: Tensor, dlse: Tensor) -> tuple[object, ...]:
        out, lse, q_offsets, k_offsets, *quantised = ctx.saved_tensors
        settings = (q_offsets, k_offsets, *ctx.options)
        dout = dout.contiguous() if torch.compiler.is_compiling() else copyable(dout)
        quantised = [*quantised, *_quantise(to_mxfp8, "dout", dout, settings, "both", *UNCENTRED)]
        gradients = _backward(quantised, [out, lse, dout, dlse.contiguous()], *settings)
        return *gradients, *(None for _ in settings)


_apply_mxfp8: Callable[..., tuple[Tensor, Tensor]] = _Mxfp8Attention.apply
