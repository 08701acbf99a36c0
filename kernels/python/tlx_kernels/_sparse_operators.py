"""Sparse attention and the selection of blocks, as `torch.library` operators."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _native, _passes, _tuning
from ._operators import CALL, Context, _attention_shapes, _gradient_shapes, split

# A mask, or the counts and the indices of each list.
_BLOCKS = "Tensor[] blocks, SymInt key_blocks, int[] block_size"


@torch.library.custom_op(
    "tlx_kernels::sparse_attention",
    mutates_args=(),
    schema=f"({_BLOCKS}, {CALL}) -> (Tensor, Tensor)",
)
def attention(
    blocks: list[Tensor], key_blocks: int, size: list[int], inputs: list[Tensor], *rest: object
) -> tuple[Tensor, Tensor]:
    raw = blocks, key_blocks, size
    return _passes.forward(inputs, *split(rest), _tuning.for_operator(), blocks=raw)


@torch.library.custom_op(
    "tlx_kernels::sparse_attention_backward",
    mutates_args=(),
    schema=f"({_BLOCKS}, Tensor? dout, Tensor? dlse, Tensor out, Tensor lse, {CALL}) -> Tensor[]",
)
def _backward(
    blocks: list[Tensor],
    key_blocks: int,
    size: list[int],
    dout: Tensor | None,
    dlse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    inputs: list[Tensor],
    *rest: object,
) -> list[Tensor]:
    raw = blocks, key_blocks, size
    return _passes.backward(
        inputs, *split(rest), _tuning.in_force(), (out, lse), dout, dlse, blocks=raw
    )


def _remember(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    blocks, ctx.key_blocks, ctx.size, qkv, *rest = inputs
    lengths, ctx.options = split(rest)
    ctx.parts = len(blocks)
    ctx.save_for_backward(*output, *blocks, *qkv, *lengths)


def _differentiate(ctx: Context, dout: Tensor | None, dlse: Tensor | None) -> tuple[object, ...]:
    out, lse, *saved = ctx.saved_tensors
    blocks, (q, k, v, *lengths) = saved[: ctx.parts], saved[ctx.parts :]
    rest = (*lengths, *ctx.options)
    gradients = _backward(blocks, ctx.key_blocks, ctx.size, dout, dlse, out, lse, [q, k, v], *rest)
    return [None] * ctx.parts, None, None, gradients, *(None for _ in rest)


attention.register_fake(lambda *arguments: _attention_shapes(*arguments[3:]))
_backward.register_fake(lambda *arguments: _gradient_shapes(*arguments[3:]))
attention.register_autograd(_differentiate, setup_context=_remember)


@torch.library.custom_op(
    "tlx_kernels::select_blocks",
    mutates_args=(),
    schema=f"(SymInt[] shape, float ratio, int query_block, bool keep_diagonal, {CALL}) -> Tensor",
)
def select(
    shape: list[int],
    ratio: float,
    query_block: int,
    keep_diagonal: bool,
    inputs: list[Tensor],
    *rest: object,
) -> Tensor:
    (q, k), selection = inputs, (ratio, query_block, keep_diagonal)
    call = _passes.describe_call(q, k, k, *split(rest), _tuning.in_force())
    mask = q.new_empty(shape, dtype=torch.bool)
    _native.select_blocks(call, selection, mask, partial(_passes.scratch, q))
    return mask


select.register_fake(lambda shape, *rest: rest[3][0].new_empty(shape, dtype=torch.bool))
