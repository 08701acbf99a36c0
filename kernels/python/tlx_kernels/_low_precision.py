"""Attention in FP8 and in MXFP8."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _native, _passes, _tuning
from ._arguments import Window, flag
from ._attention import Result, call_options
from ._errors import FUNCTION, about, expect_tensor, expect_unnested, refusing_as
from ._operators import Context, expect_operands
from ._passes import Options, copyable
from ._quantise import FP8_TYPES, to_fp8, to_mxfp8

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
    `float8_e5m2`; those must have one type. The head dim is a multiple of 16 up to 256.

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
        incoherent: Rotates `q` and `k` before they are rounded, which spreads their outliers. That
            happens only if both are bfloat16, with a head dim of 64, 128 or 256.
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
        dtype = next((x.dtype for x in (q, k, v) if x.dtype in FP8_TYPES), FP8_TYPES[0])
        incoherent = flag(name, "incoherent", incoherent)
        rotates = incoherent and q.dtype == k.dtype == torch.bfloat16 and q.dim() > 0
        seed = 0 if rotates and q.shape[-1] in (64, 128, 256) else None
        pairs = []
        for input_, x, descale in zip("qkv", (q, k, v), descales, strict=True):
            if x.dtype == torch.bfloat16:
                own_seed = None if input_ == "v" else seed
                pairs.append(_quantise(to_fp8, input_, x, settings, dtype, own_seed))
            else:
                scales = x.new_ones(1, dtype=torch.float32) if descale is None else descale
                pairs.append((x, scales.reshape(1) if scales.dim() == 0 else scales.contiguous()))
        data, all_scales = map(list, zip(*pairs, strict=True))
        outputs = _forward(data, all_scales, False, *settings)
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
            pairs = []
            for input_, x, descale in zip("qkv", (q, k, v), descales, strict=True):
                if x.dtype == torch.bfloat16:
                    axes = input_ != "v", input_ == "v"
                    pairs.append(_quantise(to_mxfp8, input_, x, settings, *axes))
                elif descale is None:
                    reason = "MXFP8 data needs the scales of `quantise_mxfp8`"
                    raise ValueError(about(FUNCTION, f"{input_}_scales", reason))
                else:
                    pairs.append((x, descale))
            data, scales = map(list, zip(*pairs, strict=True))
            outputs = _forward(data, scales, True, *settings)
    return outputs if flag(name, "return_lse", return_lse) else outputs[0]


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
        return list(operator(x, settings["qk".index(side)], *options, settings[-1]))


def _describe_call(data: Sequence[Tensor], settings: Settings) -> tuple[object, ...]:
    q_offsets, k_offsets, scale, causal, left, right, deterministic, margin = settings
    deterministic |= torch.are_deterministic_algorithms_enabled()
    options = Options(scale, causal, left, right, False, False, deterministic, margin)
    q, k, v = data
    return _passes.describe_call(
        q, k, v, (q_offsets, k_offsets, None), options, _tuning.for_operator()
    )


def _new_outputs(data: list[Tensor], *rest: object) -> tuple[Tensor, Tensor]:
    return _passes.new_outputs(data[0], data[1], (), False, torch.bfloat16)


@torch.library.custom_op(
    "tlx_kernels::scaled_attention",
    mutates_args=(),
    schema=f"(Tensor[] data, Tensor[] scales, bool is_mx, {_SETTINGS}) -> (Tensor, Tensor)",
)
def _forward(
    data: list[Tensor], scales: list[Tensor], is_mx: bool, *settings: object
) -> tuple[Tensor, Tensor]:
    call, outputs = _describe_call(data, settings), _new_outputs(data)
    q, k, v = scales
    by_axis = [(q, None), (k, None), (None, v)] if is_mx else scales
    _native.scaled_forward(call, by_axis, outputs, partial(_passes.scratch, data[0]))
    return outputs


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
        named = zip("qkv", (q, k, v), strict=True)
        of_q, of_k, of_v = (_quantise(to_mxfp8, *it, settings, True, True) for it in named)
        data, scales = [of_q[0], of_k[0], of_v[0]], [of_q[1], of_k[1], of_v[2]]
        outputs: tuple[Tensor, Tensor] = _forward(data, scales, True, *settings)
        ctx.save_for_backward(*outputs, *settings[:2], *of_q, *of_k, *of_v)
        ctx.options = settings[2:]
        return outputs

    @staticmethod
    def backward(ctx: Context, dout: Tensor, dlse: Tensor) -> tuple[object, ...]:
        out, lse, q_offsets, k_offsets, *quantised = ctx.saved_tensors
        settings = (q_offsets, k_offsets, *ctx.options)
        dout = dout.contiguous() if torch.compiler.is_compiling() else copyable(dout)
        quantised = [*quantised, *_quantise(to_mxfp8, "dout", dout, settings, True, True)]
        gradients = _backward(quantised, [out, lse, dout, dlse.contiguous()], *settings)
        return *gradients, *(None for _ in settings)


_apply_mxfp8: Callable[..., tuple[Tensor, Tensor]] = _Mxfp8Attention.apply
