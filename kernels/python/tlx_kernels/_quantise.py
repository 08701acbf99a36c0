"""Quantising bfloat16 to FP8 and to MXFP8."""

from typing import Literal

import torch
from torch import Tensor

from . import _native
from ._arguments import integer
from ._device import locate
from ._errors import FUNCTION, about, bad_number, expect_one_device, expect_unnested, refusing_as

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_BLOCK_ROWS, _PACKED_BYTES = 128, 512
_NAMES = {"offsets": "cu_seqlens"}


def quantise_fp8(
    x: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    rotation_seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Rounds to FP8, with a scale for each 128 rows of each head of each sequence.

    Args:
        x: bfloat16 `[batch, length, heads, head_dim]`, or `[tokens, heads, head_dim]` with
            `cu_seqlens`. The head dim is a multiple of 16 up to 256.
        cu_seqlens: int32 `[batch + 1]`: where each sequence starts, and where the last ends.
        dtype: `float8_e4m3fn` or `float8_e5m2`.
        rotation_seed: From 0 to 2^32 - 1. It first multiplies each row by random signs and the
            orthonormal Hadamard matrix, which spreads outliers. Give `q` and `k` the same, and `v`
            none. The head dim must then be 64, 128 or 256.

    Returns:
        The data, shaped like `x`, and its float32 scales `[batch, heads, blocks]`. With
        `cu_seqlens` they have a batch of 1, in which the blocks of sequence `b` start at
        `cu_seqlens[b] // 128 + b + 1`. Neither has a gradient.
    """
    with refusing_as("quantise_fp8", _NAMES):
        _check(x, cu_seqlens)
        if dtype not in FP8_TYPES:
            raise ValueError(about(FUNCTION, "dtype", f"expected one of {FP8_TYPES}, not {dtype}"))
        if rotation_seed is not None:
            rotation_seed = integer(FUNCTION, "rotation_seed", rotation_seed)
        if rotation_seed is not None and not 0 <= rotation_seed < 2**32:
            raise bad_number(FUNCTION, "rotation_seed", rotation_seed, "is not from 0 to 2^32 - 1")
        data, scales = to_fp8(x.detach(), cu_seqlens, dtype, rotation_seed)
        return data, scales


def quantise_mxfp8(
    x: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    along: Literal["head_dim", "sequence"] = "head_dim",
) -> tuple[Tensor, Tensor]:
    """Rounds to MXFP8, with a scale for each 32 elements along one axis. It runs on every card.

    Args:
        x: As for `quantise_fp8`, with a head dim of 128.
        cu_seqlens: As for `quantise_fp8`.
        along: `"head_dim"` for `q` and `k`, and `"sequence"` for `v`.

    Returns:
        The data in `float8_e4m3fn`, and `float8_e8m0fnu` scales `[batch, heads, blocks, 512]`,
        with the blocks of `quantise_fp8`. In a block, the scale of row `r` and columns `32 * s` on
        is at `r % 32 * 16 + r // 32 * 4 + s`; along the sequence, rows and columns swap.
    """
    with refusing_as("quantise_mxfp8", _NAMES):
        _check(x, cu_seqlens)
        if along not in ("head_dim", "sequence"):
            reason = f'expected "head_dim" or "sequence", found {along!r}'
            raise ValueError(about(FUNCTION, "along", reason))
        data, scales = to_mxfp8(x.detach(), cu_seqlens, along == "head_dim", along == "sequence")
        return data, scales


def _check(x: Tensor, offsets: Tensor | None) -> None:
    expect_unnested("x", x)
    expect_one_device([("x", x), ("offsets", offsets)])


def _blocks(x: Tensor, offsets: Tensor | None) -> tuple[int, ...]:
    """The shape of the scales. The native half refuses a tensor of a wrong rank."""
    if x.dim() != (4 if offsets is None else 3):
        return (0,)
    rows, heads = x.shape[-3:-1]
    if offsets is None:
        return x.shape[0], heads, (rows + _BLOCK_ROWS - 1) // _BLOCK_ROWS
    return 1, heads, rows // _BLOCK_ROWS + offsets.numel() + 1


def _describe_call(
    x: Tensor, offsets: Tensor | None, data: Tensor, sm_margin: int
) -> tuple[object, ...]:
    return *locate(FUNCTION, "x", x.device), x, offsets, data, sm_margin


def _new_fp8(
    x: Tensor, offsets: Tensor | None, dtype: torch.dtype, seed: int | None, sm_margin: int = 0
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(_blocks(x, offsets), dtype=torch.float32)


@torch.library.custom_op("tlx_kernels::quantise_fp8", mutates_args=())
def to_fp8(
    x: Tensor, offsets: Tensor | None, dtype: torch.dtype, seed: int | None, sm_margin: int = 0
) -> tuple[Tensor, Tensor]:
    data, scales = _new_fp8(x, offsets, dtype, seed)
    _native.quantise_fp8(_describe_call(x, offsets, data, sm_margin), scales, seed)
    return data, scales


def _new_mxfp8(
    x: Tensor, offsets: Tensor | None, head_dim: bool, sequence: bool, sm_margin: int = 0
) -> list[Tensor]:
    shape = (*_blocks(x, offsets), _PACKED_BYTES)
    scales = [x.new_empty(shape, dtype=torch.float8_e8m0fnu) for _ in range(head_dim + sequence)]
    return [x.new_empty(x.shape, dtype=torch.float8_e4m3fn), *scales]


@torch.library.custom_op("tlx_kernels::quantise_mxfp8", mutates_args=())
def to_mxfp8(
    x: Tensor, offsets: Tensor | None, head_dim: bool, sequence: bool, sm_margin: int = 0
) -> list[Tensor]:
    """The data, and the scales along each chosen axis. For both, each 32 by 32 have one scale."""
    data, *scales = _new_mxfp8(x, offsets, head_dim, sequence)
    by_axis = scales[0] if head_dim else None, scales[-1] if sequence else None
    _native.quantise_mxfp8(_describe_call(x, offsets, data, sm_margin), by_axis)
    return [data, *scales]


to_fp8.register_fake(_new_fp8)
to_mxfp8.register_fake(_new_mxfp8)
