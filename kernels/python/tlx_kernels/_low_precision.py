"""Attention in FP8 and in MXFP8."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from ._arguments import Window, flag
from ._block_mask import expect_whole_blocks
from ._call import FLASH_NAMES, Result, check, lengths, usual_options
from ._chosen_blocks import Blocks, block_options
from ._errors import FUNCTION, about, expect_tensor, expect_unnested, refusing_as, unsupported
from ._operator import Tensors, prepared
from ._options import Options
from ._passes import attend, forward
from ._quantise import FP8_TYPES, Rounding, quantise

_DTYPES = [torch.bfloat16, *FP8_TYPES]
_SCALES = ("q_scales", "k_scales", "v_scales")
_NAMES = FLASH_NAMES | {
    f"{name}_{kind}scales": f"{name}_descale"
    for name in "qkv"
    for kind in ("", "head_dim_", "sequence_")
}


@prepared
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
    softcap: float | None = 0.0,
    blocks: Blocks | None = None,
    block_size: tuple[int, int] | None = None,
    max_seqlen_k: int | None = None,
) -> Result:
    """`flash_attn_func` with both products in FP8. It has no backward pass.

    Each input is bfloat16, which `quantise_fp8` rounds, or is already `float8_e4m3fn` or
    `float8_e5m2`; those must have one type. The head dim is a multiple of 16 up to 256. Keys are
    centred before they are rounded, and all results are those of the keys as they were.

    Args:
        q: `[batch, q_len, heads, head_dim]`, or `[tokens, heads, head_dim]` with `cu_seqlens_q`.
        k: `[batch, k_len, kv_heads, head_dim]`, or the like with `cu_seqlens_k`.
        v: Shaped like `k`.
        softmax_scale: As for `flash_attn_func`, like `causal`, `window_size`, `softcap` and
            `sm_margin`.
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
        blocks: As for `block_sparse_attention`, like `block_size` and `max_seqlen_k`.

    Returns:
        `out` in bfloat16, and `lse` as `flash_attn_func` gives it.
    """
    name, inputs, fields = "fp8_attention", (q, k, v), lengths(cu_seqlens_q, cu_seqlens_k)
    incoherent = flag(name, "incoherent", incoherent)
    return_lse = flag(name, "return_lse", return_lse)
    with refusing_as(name, _NAMES):
        fields |= _scales(inputs, (q_descale, k_descale, v_descale), is_mx=False)
        _refuse_gradients(inputs, "FP8 has no backward pass; use `mxfp8_attention`")
        if q.dim() > 0 and q.shape[-1] % 16:
            reason = "its head dim is not a multiple of 16, as FP8 needs"
            raise ValueError(about(FUNCTION, "q", reason))
        if blocks is not None:
            fields |= block_options(blocks, block_size, k, cu_seqlens_k, max_seqlen_k)
        elif block_size is not None:
            raise ValueError(about(FUNCTION, "block_size", "it needs `blocks`"))
        options = usual_options(
            name, fields, softmax_scale, causal, window_size, softcap, False, sm_margin
        )
        out, lse = _infer(inputs, options, incoherent)
    if isinstance(blocks, BlockMask):
        expect_whole_blocks(name, blocks, q, k, options)
    return (out, lse) if return_lse else out


@prepared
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
    name, inputs, fields = "mxfp8_attention", (q, k, v), lengths(cu_seqlens_q, cu_seqlens_k)
    return_lse = flag(name, "return_lse", return_lse)
    with refusing_as(name, _NAMES):
        fields |= _scales(inputs, (q_descale, k_descale, v_descale), is_mx=True)
        options = usual_options(
            name, fields, softmax_scale, causal, window_size, None, deterministic, sm_margin
        )
        if q.dtype == k.dtype == v.dtype == torch.bfloat16:
            out, lse = _train(inputs, options)
        else:
            _refuse_gradients(inputs, "only bfloat16 inputs have a backward pass")
            for x, scales in zip(inputs, _SCALES, strict=True):
                if x.dtype != torch.bfloat16 and scales not in fields:
                    reason = "MXFP8 data needs the scales of `quantise_mxfp8`"
                    raise ValueError(about(FUNCTION, scales, reason))
            out, lse = _infer(inputs, options, incoherent=False)
    return (out, lse) if return_lse else out


def _scales(inputs: Tensors, descales: Sequence[Tensor | None], is_mx: bool) -> dict[str, Any]:
    """The fields of `Options` that scale the inputs which are quantised already."""
    fields: dict[str, Any] = {"is_mx": is_mx}
    dtypes = _DTYPES[:2] if is_mx else _DTYPES
    for name, field, x, descale in zip("qkv", _SCALES, inputs, descales, strict=True):
        expect_unnested(name, x)
        if (dtype := x.dtype) not in dtypes:
            raise ValueError(about(FUNCTION, name, f"expected one of {dtypes}, found {dtype}"))
        if descale is None:
            if dtype != torch.bfloat16 and not is_mx:
                fields[field] = x.new_ones(1, dtype=torch.float32)
            continue
        expect_tensor(field, descale)
        if dtype == torch.bfloat16:
            reason = f"`{name}` is bfloat16, and gets its scales here"
            raise ValueError(about(FUNCTION, field, reason))
        if descale.requires_grad and torch.is_grad_enabled():
            raise unsupported(FUNCTION, field, "it gets no gradient; detach it")
        fields[field] = descale.reshape(1) if descale.dim() == 0 else descale.contiguous()
    return fields


def _refuse_gradients(inputs: Tensors, reason: str) -> None:
    if torch.is_grad_enabled():
        for name, x in zip("qkv", inputs, strict=True):
            if x.requires_grad:
                raise unsupported(FUNCTION, name, f"{reason}, or detach it")


def _infer(inputs: Tensors, options: Options, incoherent: bool) -> Tensors:
    """The forward pass, after rounding each input that has no scales."""
    check(inputs, options)
    (q, k, v), of_q, of_k, of_v = inputs, options.q_scales, options.k_scales, options.v_scales
    if of_q is None or of_k is None or of_v is None:
        forward.expect_operands(inputs, options)
        dtype = next((x.dtype for x in inputs if x.dtype in FP8_TYPES), FP8_TYPES[0])
        rows, columns = ("head_dim", "sequence") if options.is_mx else (None, None)
        if of_k is None:
            rotates = incoherent and of_q is None and q.dim() > 0 and q.shape[-1] in (64, 128, 256)
            seed = 0 if rotates else None
            k, of_k = _round("k", k, options, dtype=dtype, along=rows, centre=True, seed=seed)
        if of_q is None:
            q, of_q = _round("q", q, options, dtype=dtype, along=rows, k=k, k_scales=of_k)
        if of_v is None:
            v, of_v = _round("v", v, options, dtype=dtype, along=columns)
        options = options._replace(q_scales=of_q, k_scales=of_k, v_scales=of_v)
    return attend((q, k, v), options)


def _train(inputs: Tensors, options: Options) -> Tensors:
    """MXFP8 with autograd, which takes the rounding to change nothing."""
    check(inputs, options)
    forward.expect_operands(inputs, options)
    q, k, v = inputs
    k8, k_by_rows, k_by_columns = _round("k", k, options, along="both", centre=True)
    q8, q_by_rows, q_by_columns = _round("q", q, options, along="both", k=k8, k_scales=k_by_rows)
    v8, v_by_rows, v_by_columns = _round("v", v, options, along="both", centre=True)
    options = options._replace(
        q_scales=q_by_rows,
        k_scales=k_by_rows,
        v_scales=v_by_columns,
        rounded=[q8, k8, v8],
        transposed_scales=[q_by_columns, k_by_columns, v_by_rows],
    )
    return attend(inputs, options)


def _round(name: str, x: Tensor, options: Options, **how: Any) -> Tensors:  # noqa: ANN401
    """Quantises the input `name` over its own side's offsets."""
    side, offsets = ("q", options.q_offsets) if name == "q" else ("k", options.k_offsets)
    with refusing_as(FUNCTION, {"x": name}):
        return quantise([x], Rounding(offsets, side=side, sm_margin=options.sm_margin, **how))
