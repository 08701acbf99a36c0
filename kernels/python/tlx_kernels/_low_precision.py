"""Attention in FP8 and in MXFP8."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._arguments import Window
from ._call import Result
from ._chosen_blocks import Blocks, BlockSize, Longest, with_blocks
from ._errors import refusal, unsupported
from ._interface import interface_to
from ._operator import Tensors
from ._options import Options, options_of
from ._passes import attend, forward
from ._quantise import FP8_TYPES, InputsRounding, Rounding, quantise, quantise_inputs


def _fp8(incoherent: bool, blocks: Blocks | None, return_lse: bool, **fields: Any) -> Result:
    size, (q, k, v) = fields.pop("block_size"), _take_inputs(fields, is_mx=False)
    _refuse_gradients((q, k, v), "FP8 has no backward pass; use `mxfp8_attention`")
    if q.dim() > 0 and q.shape[-1] % 16:
        raise refusal("q", "its head dim is not a multiple of 16, as FP8 needs")
    options = options_of(**fields)
    if blocks is not None:
        options = with_blocks(options, blocks, size, q, k)
    elif size is not None:
        raise refusal("block_size", "it needs `blocks`")
    out, lse = _round_and_attend((q, k, v), options, (None, None), incoherent)
    return (out, lse) if return_lse else out


def _mxfp8(return_lse: bool, **fields: Any) -> Result:
    inputs, axes = [fields[name] for name in "qkv"], ("both", "both")
    if any([x.dtype != torch.bfloat16 for x in inputs]):
        _refuse_gradients(inputs, "only bfloat16 inputs have a backward pass")
        axes = "head_dim", "sequence"
    inputs = _take_inputs(fields, is_mx=True)
    out, lse = _round_and_attend(inputs, options_of(is_mx=True, **fields), axes, incoherent=False)
    return (out, lse) if return_lse else out


@interface_to(_fp8)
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
    block_size: BlockSize | None = None,
    max_seqlen_k: Longest | None = None,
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


@interface_to(_mxfp8)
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


def _take_inputs(fields: dict[str, Any], is_mx: bool) -> list[Tensor]:
    """Takes them out of `fields`, and leaves scales for just those that are quantised already."""
    dtypes = [torch.bfloat16, *FP8_TYPES[: 1 if is_mx else 2]]
    for name in "qkv":
        x, scales = fields[name], fields[field := f"{name}_scales"]
        if x.dtype not in dtypes:
            raise refusal(name, f"expected one of {dtypes}, found {x.dtype}")
        if x.dtype == torch.bfloat16:
            if scales is not None:
                raise refusal(field, f"`{name}` is bfloat16, and gets its scales here")
        elif scales is not None:
            fields[field] = scales.reshape(1) if scales.dim() == 0 else scales.contiguous()
        elif is_mx:
            raise refusal(field, "MXFP8 data needs the scales of `quantise_mxfp8`")
        else:
            fields[field] = x.new_ones(1, dtype=torch.float32)
    return [fields.pop(name) for name in "qkv"]


def _refuse_gradients(inputs: Tensors, reason: str) -> None:
    for name, x in zip("qkv", inputs, strict=True):
        if x.requires_grad and torch.is_grad_enabled():
            raise unsupported(name, f"{reason}, or detach it")


def _round_and_attend(
    inputs: Tensors, options: Options, axes: Sequence[str | None], incoherent: bool
) -> Tensors:
    """Rounds each input that has no scales, along the `axes` of the keys and of the values.

    Along both, that is MXFP8 with autograd, which takes the rounding to change nothing.
    """
    if torch.bfloat16 in [x.dtype for x in inputs]:
        forward.expect_operands(inputs, options)
    (q, k, v), (of_keys, of_values), trains = inputs, axes, axes[0] == "both"
    given: list[list[Any]] = [[options.q_scales], [options.k_scales], [options.v_scales]]
    of_q, of_k, of_v = given
    dtype = next((x.dtype for x in inputs if x.dtype in FP8_TYPES), FP8_TYPES[0])
    rotates = incoherent and of_q[0] is None and q.shape[-1:] in ((64,), (128,), (256,))
    seed = 0 if rotates else None
    if of_keys is None and all([x.dtype == torch.bfloat16 for x in inputs]):
        rounding = InputsRounding(options.q_offsets, options.k_offsets, seed, options.sm_margin)
        q, of_q[0], k, of_k[0], v, of_v[0] = quantise_inputs(inputs, rounding)
    if of_k[0] is None:
        k, *of_k = _round("k", k, options, dtype=dtype, along=of_keys, centre=True, seed=seed)
    if of_q[0] is None:
        q, *of_q = _round("q", q, options, dtype=dtype, along=of_keys, k=k, k_scales=of_k[0])
    if of_v[0] is None:
        v, *of_v = _round("v", v, options, dtype=dtype, along=of_values, centre=trains)
    options = options._replace(q_scales=of_q[0], k_scales=of_k[0], v_scales=of_v[-1])
    if not trains:
        return attend((q, k, v), options)
    transposed = [of_q[1], of_k[1], of_v[0]]
    return attend(inputs, options._replace(rounded=[q, k, v], transposed_scales=transposed))


def _round(name: str, x: Tensor, options: Options, **how: Any) -> Tensors:
    """Quantises the input `name` over its own side's offsets."""
    offsets = options.q_offsets if name == "q" else options.k_offsets
    return quantise([x], Rounding(offsets, name=name, sm_margin=options.sm_margin, **how))
