"""Block-sparse attention, and two-stage attention, which selects its own blocks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from . import _native
from ._arguments import Window, count, flag, number
from ._block_mask import expect_whole_blocks
from ._call import FLASH_NAMES, Result, autocast, check, lengths, usual_options
from ._chosen_blocks import BLOCK, Blocks, block_options, count_blocks, expect_rank
from ._errors import FUNCTION, bad_number, expect_unnested, refusing_as
from ._operator import Operator, Tensors, prepared
from ._options import Options
from ._passes import attend, padded

_SELECTING_NAMES = FLASH_NAMES | {"block_size": "query_block"}


@prepared
def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    blocks: Blocks,
    *,
    block_size: tuple[int, int] | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_k: int | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    deterministic: bool = False,
    return_lse: bool = False,
    sm_margin: int = 0,
    softcap: float | None = 0.0,
) -> Result:
    """Attention in which each block of queries sees only its chosen blocks of keys, with autograd.

    The head dim is at most 128. The arguments that are not listed, and the result, are those of
    `flash_attn_func`, or with offsets of `flash_attn_varlen_func`.

    Args:
        blocks: One of three, in which the extents of the batch and the heads may be 1.
            A bool mask of `[batch, heads, query_blocks, key_blocks]`.
            `(counts, indices)`, int32 of `[batch, heads, query_blocks]` and `[..., n]`: a query
            block sees the first `count` of its indices.
            FlexAttention's `BlockMask`. Within its partial blocks, `causal` and `window_size` must
            hide all that its `mask_mod` does, or `NotImplementedError` is raised. The first call
            with a mask waits for the GPU to tell.
        block_size: The queries and the keys of a block: powers of two from 128 on. By default 128,
            or that of the `BlockMask`. Blocks count from the start of each sequence.
        max_seqlen_k: At least the longest sequence's keys. Only lists of jagged keys need it. Any
            other blocks must cover it.
    """
    name, fields = "block_sparse_attention", lengths(cu_seqlens_q, cu_seqlens_k)
    return_lse = flag(name, "return_lse", return_lse)
    with refusing_as(name, FLASH_NAMES):
        fields |= block_options(blocks, block_size, k, cu_seqlens_k, max_seqlen_k)
        options = usual_options(
            name, fields, softmax_scale, causal, window_size, softcap, deterministic, sm_margin
        )
        out, lse = attend(_inputs(q, k, v, options), options)
    if isinstance(blocks, BlockMask):
        expect_whole_blocks(name, blocks, q, k, options)
    return (out, lse) if return_lse else out


@prepared
def select_blocks(
    q: Tensor,
    k: Tensor,
    ratio: float,
    *,
    query_block: int = BLOCK,
    keep_diagonal: bool = True,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
) -> Tensor:
    """Stage one of `two_stage_attention`, whose arguments it takes.

    Returns:
        A bool mask of `[batch, heads, query_blocks, key_blocks]`, for `block_sparse_attention` with
        a `block_size` of `(query_block, 128)`.
    """
    name, fields = "select_blocks", lengths(cu_seqlens_q, cu_seqlens_k)
    options = usual_options(name, fields, None, causal, window_size, None, False, 0)
    with refusing_as(name, _SELECTING_NAMES):
        inputs, longest = _inputs(q, k, k, options), (max_seqlen_q, max_seqlen_k)
        return _select(inputs, options, longest, ratio, query_block, keep_diagonal)


@prepared
def two_stage_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ratio: float,
    *,
    query_block: int = BLOCK,
    keep_diagonal: bool = True,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    deterministic: bool = False,
    return_lse: bool = False,
    sm_margin: int = 0,
    softcap: float | None = 0.0,
) -> Result:
    """Attention to the blocks of 128 keys whose mean scores highest with a block's mean query.

    Each head selects for itself, and ties go to the lower index. The selection gets no gradient.
    Under a causal mask or any right bound, no query's blocks depend on what comes after it: the
    mean is that of the 128 queries that end with the block's first, and the key blocks that reach
    past this query's last key are kept unscored.

    The arguments that are not listed, and the result, are those of `block_sparse_attention`.

    Args:
        ratio: The share, rounded up, that is kept of the key blocks that a query block can see.
        query_block: The queries that select together: a power of two from 128 on.
        keep_diagonal: Always keeps the blocks of the keys that the queries stand at. They count
            towards the share. Turn it off for cross-attention.
        max_seqlen_q: At least the longest sequence's queries, if they are jagged.
        max_seqlen_k: The same for keys.
    """
    name, fields = "two_stage_attention", lengths(cu_seqlens_q, cu_seqlens_k)
    return_lse = flag(name, "return_lse", return_lse)
    options = usual_options(
        name, fields, softmax_scale, causal, window_size, softcap, deterministic, sm_margin
    )
    with refusing_as(name, _SELECTING_NAMES):
        inputs, longest = _inputs(q, k, v, options), (max_seqlen_q, max_seqlen_k)
        # A soft cap keeps the order of the scores, so the selection does without it.
        uncapped = options._replace(soft_cap=None)
        mask = _select(inputs, uncapped, longest, ratio, query_block, keep_diagonal)
        chosen = block_options(mask, (query_block, BLOCK), k, cu_seqlens_k, None)
        out, lse = attend(inputs, options._replace(**chosen))
    return (out, lse) if return_lse else out


def _inputs(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensors:
    if check((q, k, v), options):
        for name, tensor in zip("qkv", (q, k, v), strict=True):
            expect_unnested(name, tensor)
    expect_rank("q", q, options.q_offsets)
    expect_rank("k", k, options.k_offsets)
    return autocast((q, k, v))


def _select(
    inputs: Tensors,
    options: Options,
    longest: tuple[int | None, int | None],
    ratio: float,
    query_block: int,
    keep_diagonal: bool,
) -> Tensor:
    ratio = number(FUNCTION, "ratio", ratio)
    query_block = count(FUNCTION, "query_block", query_block)
    keep_diagonal = flag(FUNCTION, "keep_diagonal", keep_diagonal)
    if query_block == 0:
        raise bad_number(FUNCTION, "query_block", query_block, "is not positive")
    q, k, _ = inputs
    shape = [
        q.shape[0] if options.q_offsets is None else max(options.q_offsets.numel() - 1, 0),
        q.shape[-2],
        count_blocks("q", q, options.q_offsets, longest[0], query_block),
        count_blocks("k", k, options.k_offsets, longest[1], BLOCK),
    ]
    return _selection(*padded((q, k, k), options), shape, ratio, query_block, keep_diagonal)[0]


def _new_mask(inputs: Tensors, options: Options, shape: Sequence[int], *_: object) -> Tensors:
    return [inputs[0].new_empty(shape, dtype=torch.bool)]


_SELECTION = ("SymInt[] shape", "float ratio", "int query_block", "bool keep_diagonal")
_selection = Operator("select_blocks", Options, _native.select_blocks, _new_mask, _SELECTION)
