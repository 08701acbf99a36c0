"""Quantising bfloat16 to FP8 and to MXFP8."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from . import _native, _notes
from ._arguments import flag, integer
from ._device import locate
from ._errors import FUNCTION, about, bad_number, expect_one_device, expect_unnested, refusing_as

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_NAMES = {"offsets": "cu_seqlens"}

_TENSOR = "Tensor x, Tensor? offsets, SymInt sm_margin"
_CENTRING = "str? centre, Tensor? q, Tensor? q_offsets, SymInt? window_left"

Centring = tuple[str | None, Tensor | None, Tensor | None, int | None]
"""The arguments of `_CENTRING`. The centre is for `"keys"` or for `"any"` input. With a window, it
comes from the first keys that `q` sees."""

UNCENTRED: Centring = (None, None, None, None)


def quantise_fp8(
    x: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    rotation_seed: int | None = None,
    centre: bool = True,
) -> tuple[Tensor, Tensor]:
    """Rounds to FP8, with a scale for each 128 rows of each head of each sequence.

    Args:
        x: bfloat16 `[batch, length, heads, head_dim]`, or `[tokens, heads, head_dim]` with
            `cu_seqlens`. The head dim is a multiple of 16 up to 256.
        cu_seqlens: int32 `[batch + 1]`: where each sequence starts, and where the last ends.
        dtype: `float8_e4m3fn` or `float8_e5m2`.
        rotation_seed: From 0 to 2^32 - 1. It first multiplies each row by random signs and the
            orthonormal Hadamard matrix, which spreads outliers. It is for `k`: attention then
            rotates `q` to match. The head dim must be 64, 128 or 256.
        centre: Takes off what the rows of a sequence have in common, as keys need. Without that
            and a rotation, the data times its scales is `x`.

    Returns:
        The data, shaped like `x`, and its float32 scales `[batch, heads, blocks]`. With
        `cu_seqlens` they have a batch of 1, in which the blocks of sequence `b` start at
        `cu_seqlens[b] // 128 + b + 1`. Behind the blocks, that axis has notes of the centre and the
        rotation, which attention needs. Neither tensor has a gradient.
    """
    with refusing_as("quantise_fp8", _NAMES):
        _check(x, cu_seqlens)
        if dtype not in FP8_TYPES:
            raise ValueError(about(FUNCTION, "dtype", f"expected one of {FP8_TYPES}, not {dtype}"))
        if rotation_seed is not None:
            rotation_seed = integer(FUNCTION, "rotation_seed", rotation_seed)
        if rotation_seed is not None and not 0 <= rotation_seed < 2**32:
            raise bad_number(FUNCTION, "rotation_seed", rotation_seed, "is not from 0 to 2^32 - 1")
        centring = ("any", *UNCENTRED[1:]) if flag(FUNCTION, "centre", centre) else UNCENTRED
        data, scales = to_fp8(x.detach(), cu_seqlens, 0, dtype, rotation_seed, [], *centring)
        return data, scales


def quantise_mxfp8(
    x: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    along: Literal["head_dim", "sequence"] = "head_dim",
    centre: bool = True,
) -> tuple[Tensor, Tensor]:
    """Rounds to MXFP8, with a scale for each 32 elements along one axis. It runs on every card.

    Args:
        x: As for `quantise_fp8`, with a head dim of 128.
        cu_seqlens: As for `quantise_fp8`.
        along: `"head_dim"` for `q` and `k`, and `"sequence"` for `v`. Attention refuses the other.
        centre: As for `quantise_fp8`, along the head dim only.

    Returns:
        The data in `float8_e4m3fn`, and `float8_e8m0fnu` scales `[batch, heads, blocks, 512]`,
        with the blocks of `quantise_fp8` and notes behind them. In a block, the scale of row `r`
        and columns `32 * s` on is at `r % 32 * 16 + r // 32 * 4 + s`; along the sequence, rows and
        columns swap.
    """
    with refusing_as("quantise_mxfp8", _NAMES):
        _check(x, cu_seqlens)
        if along not in ("head_dim", "sequence"):
            reason = f'expected "head_dim" or "sequence", found {along!r}'
            raise ValueError(about(FUNCTION, "along", reason))
        centred = flag(FUNCTION, "centre", centre)
        centring = ("keys", *UNCENTRED[1:]) if centred and along == "head_dim" else UNCENTRED
        data, scales = to_mxfp8(x.detach(), cu_seqlens, 0, along, *centring)
        return data, scales


def _check(x: Tensor, offsets: Tensor | None) -> None:
    expect_unnested("x", x)
    expect_one_device([("x", x), ("offsets", offsets)])


def _describe_call(
    x: Tensor, offsets: Tensor | None, data: Tensor, sm_margin: int, centring: Sequence[object]
) -> tuple[object, ...]:
    return *locate(FUNCTION, "x", x.device), x, offsets, data, sm_margin, tuple(centring)


def _new_fp8(
    x: Tensor,
    offsets: Tensor | None,
    sm_margin: int,
    dtype: torch.dtype,
    seed: int | None,
    keys: list[Tensor],
    *centring: object,
) -> tuple[Tensor, Tensor]:
    rotated, for_keys = seed is not None or len(keys) > 0, len(keys) > 0
    length = _notes.fp8_length(x, centred=bool(centring[0]), rotated=rotated, for_keys=for_keys)
    scales = x.new_empty(_notes.shape(x, offsets, length), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=dtype), scales


@torch.library.custom_op(
    "tlx_kernels::quantise_fp8",
    mutates_args=(),
    schema=f"({_TENSOR}, ScalarType dtype, SymInt? seed, Tensor[] keys, {_CENTRING}) "
    "-> (Tensor, Tensor)",
)
def to_fp8(
    x: Tensor,
    offsets: Tensor | None,
    sm_margin: int,
    dtype: torch.dtype,
    seed: int | None,
    keys: list[Tensor],
    *centring: object,
) -> tuple[Tensor, Tensor]:
    """`keys` is empty, or has the data and the scales of rotated keys that `x` is to suit."""
    data, scales = _new_fp8(x, offsets, sm_margin, dtype, seed, keys, *centring)
    call = _describe_call(x, offsets, data, sm_margin, centring)
    _native.quantise_fp8(call, scales, seed, (keys[0], keys[1]) if keys else None)
    return data, scales


def _new_mxfp8(
    x: Tensor, offsets: Tensor | None, sm_margin: int, along: str, *centring: object
) -> list[Tensor]:
    # No caller sees squares, so they need no note of their axes.
    lengths = {"head_dim": [_notes.ALONG_HEAD_DIM], "sequence": [_notes.ALONG_SEQUENCE]}
    first, *rest = lengths.get(along, [0, 0])
    shapes = (
        _notes.shape(x, offsets, it) for it in [_notes.MX_CENTRED if centring[0] else first, *rest]
    )
    scales = [x.new_empty((*it, _notes.PACKED_BYTES), dtype=torch.float8_e8m0fnu) for it in shapes]
    return [x.new_empty(x.shape, dtype=torch.float8_e4m3fn), *scales]


@torch.library.custom_op(
    "tlx_kernels::quantise_mxfp8",
    mutates_args=(),
    schema=f"({_TENSOR}, str along, {_CENTRING}) -> Tensor[]",
)
def to_mxfp8(
    x: Tensor, offsets: Tensor | None, sm_margin: int, along: str, *centring: object
) -> list[Tensor]:
    """The data, and the scales `along` one axis. For `"both"`, each 32 by 32 have one scale."""
    data, *scales = _new_mxfp8(x, offsets, sm_margin, along, *centring)
    by_axis = (
        None if along == "sequence" else scales[0],
        None if along == "head_dim" else scales[-1],
    )
    _native.quantise_mxfp8(_describe_call(x, offsets, data, sm_margin, centring), by_axis)
    return [data, *scales]


def _new_wide(data: Tensor, *rest: object) -> Tensor:
    return data.new_empty(data.shape, dtype=torch.bfloat16)


@torch.library.custom_op("tlx_kernels::dequantise", mutates_args=())
def to_bfloat16(data: Tensor, offsets: Tensor | None, sm_margin: int, scales: Tensor) -> Tensor:
    """The numbers that `data` stands for, in FP8 or in MXFP8 along the head dim."""
    x = _new_wide(data)
    _native.dequantise(_describe_call(x, offsets, data, sm_margin, UNCENTRED), scales)
    return x


to_fp8.register_fake(_new_fp8)
to_mxfp8.register_fake(_new_mxfp8)
to_bfloat16.register_fake(_new_wide)
