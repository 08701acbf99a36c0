"""Quantising bfloat16 to FP8 and to MXFP8."""

from typing import Annotated, Any, Literal, NamedTuple

import torch
from torch import Tensor

from . import _native, _notes
from ._arguments import integer
from ._errors import bad_number, refusal
from ._interface import interface_to
from ._operator import Operator, Tensors

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


class Rounding(NamedTuple):
    """The operators' schema is made from these fields, and the native half reads them by name."""

    offsets: Tensor | None = None
    k: Tensor | None = None
    """The keys for which these queries are rounded."""
    k_scales: Tensor | None = None
    dtype: torch.dtype = FP8_TYPES[0]
    along: str | None = None
    """`None` for FP8. MXFP8 has `"head_dim"`, `"sequence"`, or `"both"` for squares of 32."""
    name: str = "x"
    """What errors call the tensor. With `"q"`, `"k"` or `"v"`, offsets are named as theirs."""
    centre: bool = False
    seed: int | None = None
    sm_margin: int = 0


class InputsRounding(NamedTuple):
    """The like, for all three inputs of FP8 attention in one launch."""

    q_offsets: Tensor | None
    k_offsets: Tensor | None
    seed: int | None
    sm_margin: int


def _quantise(x: Tensor, rotation_seed: int | None = None, **fields: Any) -> Tensors:
    rounding = Rounding(seed=rotation_seed, **fields)
    if rounding.dtype not in FP8_TYPES:
        raise refusal("dtype", f"expected one of {FP8_TYPES}, not {rounding.dtype}")
    if rounding.along not in (None, "head_dim", "sequence"):
        raise refusal("along", f'expected "head_dim" or "sequence", found {rounding.along!r}')
    if rotation_seed is not None and not 0 <= rotation_seed < 2**32:
        raise bad_number("rotation_seed", rotation_seed, "is not from 0 to 2^32 - 1")
    return tuple(quantise([x], rounding))


@interface_to(_quantise)
def quantise_fp8(
    x: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    rotation_seed: Annotated[int, integer] | None = None,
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
        centre: Takes large offsets off the rows that share them, as keys need. Without that and a
            rotation, the data times its scales is `x`.

    Returns:
        The data, shaped like `x`, and its float32 scales `[batch, heads, blocks]`. With
        `cu_seqlens` they have a batch of 1, in which the blocks of sequence `b` start at
        `cu_seqlens[b] // 128 + b + 1`. Behind the blocks, that axis has notes of the centres and
        the rotation, which attention needs. Neither tensor has a gradient.
    """


@interface_to(_quantise)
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


def _new_rounded(inputs: Tensors, rounding: Rounding) -> Tensors:
    """The data and its scales, and for squares their scales along the sequence too."""
    [x], along = inputs, rounding.along
    kind = _notes.SEALED if along or rounding.offsets is not None else _notes.PLAIN
    if rounding.k is not None:
        kind = _notes.FOR_KEYS
    elif rounding.seed is not None or rounding.centre:
        kind = _notes.CENTRED if rounding.seed is None else _notes.ROTATED
    # No caller sees squares, so their second scales need no notes.
    kinds = {"sequence": [_notes.ALONG_SEQUENCE], "both": [kind, _notes.PLAIN]}.get(along or "")
    shapes = [_notes.shape(x, rounding.offsets, it, bool(along)) for it in kinds or [kind]]
    scales = [
        x.new_empty(it, dtype=torch.float8_e8m0fnu if along else torch.float) for it in shapes
    ]
    return x.new_empty(x.shape, dtype=rounding.dtype), *scales


def _new_inputs(inputs: Tensors, rounding: InputsRounding) -> Tensors:
    """The data and the scales of `q`, of `k` and of `v`."""
    (q, k, v), (q_offsets, k_offsets, seed, _) = inputs, rounding
    return [
        *_new_rounded([q], Rounding(q_offsets, k=k)),
        *_new_rounded([k], Rounding(k_offsets, centre=True, seed=seed)),
        *_new_rounded([v], Rounding(k_offsets)),
    ]


quantise = Operator("quantise", Rounding, _native.quantise, _new_rounded, (), lambda it: [it.name])
quantise_inputs = Operator("quantise_inputs", InputsRounding, _native.quantise_inputs, _new_inputs)
