"""Block-sparse attention, and two-stage attention, which selects its own blocks."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from . import _sparse_operators
from ._arguments import Window, count, flag, integer, number
from ._attention import FLASH_NAMES, Result, call_options
from ._block_mask import expect_whole_blocks
from ._call import autocast, check
from ._errors import (
    FUNCTION,
    about,
    bad_number,
    expect_one_device,
    expect_tensor,
    expect_unnested,
    refusing_as,
)
from ._operators import expect_operands
from ._passes import Lengths, Options

BLOCK = 128

_SELECTING_NAMES = FLASH_NAMES | {"block_size": "query_block"}

Blocks = Tensor | tuple[Tensor, Tensor] | BlockMask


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
    name, lengths = "block_sparse_attention", (cu_seqlens_q, cu_seqlens_k, None)
    options = call_options(name, softmax_scale, causal, window_size, deterministic, sm_margin)
    with refusing_as(name, FLASH_NAMES):
        inputs = _inputs((q, k, v), lengths)
        tensors, size, key_blocks = _unpack(blocks, block_size)
        expect_one_device([("q", q), *[("blocks", tensor) for tensor in tensors]])
        if key_blocks is None:
            key_blocks = _count_blocks("k", k, cu_seqlens_k, max_seqlen_k, size[1])
        elif cu_seqlens_k is not None and max_seqlen_k is not None:
            _expect_cover(key_blocks * size[1], min(_longest("k", max_seqlen_k), k.shape[0]))
        outputs = _sparse_operators.attention(tensors, key_blocks, size, inputs, *lengths, *options)
        if isinstance(blocks, BlockMask):
            expect_whole_blocks(blocks, q, k, lengths, options)
    return outputs if flag(name, "return_lse", return_lse) else outputs[0]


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
    name, lengths = "select_blocks", (cu_seqlens_q, cu_seqlens_k, None)
    options = call_options(name, None, causal, window_size, False, 0)
    with refusing_as(name, _SELECTING_NAMES):
        inputs, longest = _inputs((q, k, k), lengths), (max_seqlen_q, max_seqlen_k)
        return _select(inputs, lengths, options, longest, ratio, query_block, keep_diagonal)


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
    name, lengths = "two_stage_attention", (cu_seqlens_q, cu_seqlens_k, None)
    options = call_options(name, softmax_scale, causal, window_size, deterministic, sm_margin)
    with refusing_as(name, _SELECTING_NAMES):
        inputs, longest = _inputs((q, k, v), lengths), (max_seqlen_q, max_seqlen_k)
        mask = _select(inputs, lengths, options, longest, ratio, query_block, keep_diagonal)
        size = [query_block, BLOCK]
        outputs = _sparse_operators.attention([mask], 0, size, inputs, *lengths, *options)
    return outputs if flag(name, "return_lse", return_lse) else outputs[0]


def _inputs(inputs: Sequence[Tensor], lengths: Lengths) -> list[Tensor]:
    for name, tensor in zip("qkv", inputs, strict=True):
        expect_unnested(name, tensor)
    check(inputs, lengths)
    for name, tensor, offsets in zip("qk", inputs, lengths, strict=False):
        if tensor.dim() != (4 if offsets is None else 3):
            outer = "batch, length" if offsets is None else "tokens"
            reason = f"expected [{outer}, heads, head_dim], found shape {list(tensor.shape)}"
            raise ValueError(about(FUNCTION, name, reason))
    expect_operands(inputs, lengths)
    return [autocast(tensor) for tensor in inputs]


def _unpack(
    blocks: Blocks, size: Sequence[int] | None
) -> tuple[list[Tensor], list[int], int | None]:
    """The operator's tensors, the size of a block, and the key blocks unless `k` must tell."""
    key_blocks = None
    if isinstance(blocks, BlockMask):
        if size is not None and tuple(size) != tuple(blocks.BLOCK_SIZE):
            raise ValueError(about(FUNCTION, "block_size", f"`blocks` has {blocks.BLOCK_SIZE}"))
        size, tensors = blocks.BLOCK_SIZE, [blocks.kv_num_blocks, blocks.kv_indices]
        if blocks.full_kv_num_blocks is not None and blocks.full_kv_indices is not None:
            tensors += [blocks.full_kv_num_blocks, blocks.full_kv_indices]
        key_blocks = -(-blocks.seq_lengths[1] // size[1])
    elif isinstance(blocks, Tensor):
        tensors, key_blocks = [blocks], blocks.shape[-1] if blocks.dim() else 0
    elif isinstance(blocks, (tuple, list)) and len(blocks) == 2:
        tensors = list(blocks)
    else:
        reason = f"expected a mask, (counts, indices) or a BlockMask, found {type(blocks)}"
        raise TypeError(about(FUNCTION, "blocks", reason))
    for tensor in tensors:
        expect_tensor("blocks", tensor)
    size = (BLOCK, BLOCK) if size is None else size
    if not isinstance(size, (tuple, list)) or len(size) != 2 or 0 in size:
        reason = f"expected the queries and the keys of a block, found {size}"
        raise ValueError(about(FUNCTION, "block_size", reason))
    size = [count(FUNCTION, "block_size", rows) for rows in size]
    return [tensor.contiguous() for tensor in tensors], size, key_blocks


def _expect_cover(covered: int, longest: int) -> None:
    if longest > covered:
        reason = "is how many keys they cover, but `max_seqlen_k` is larger"
        raise bad_number(FUNCTION, "blocks", covered, reason)


def _longest(side: str, found: int | Tensor) -> int:
    name = f"max_seqlen_{side}"
    return integer(FUNCTION, name, found.item() if isinstance(found, Tensor) else found)


def _count_blocks(
    side: str, tensor: Tensor, offsets: Tensor | None, longest: int | None, size: int
) -> int:
    if offsets is None:
        return -(-tensor.shape[1] // size)
    longest = -1 if longest is None else _longest(side, longest)
    if longest < 0:
        reason = f"expected a bound, of 0 or more, on the lengths in `cu_seqlens_{side}`"
        raise ValueError(about(FUNCTION, f"max_seqlen_{side}", reason))
    return max(-(-longest // size), 1)


def _select(
    inputs: Sequence[Tensor],
    lengths: Lengths,
    options: Options,
    longest: tuple[int | None, int | None],
    ratio: float,
    query_block: int,
    keep_diagonal: bool,
) -> Tensor:
    ratio, query_block = (
        number(FUNCTION, "ratio", ratio),
        count(FUNCTION, "query_block", query_block),
    )
    keep_diagonal = flag(FUNCTION, "keep_diagonal", keep_diagonal)
    if query_block == 0:
        raise bad_number(FUNCTION, "query_block", query_block, "is not positive")
    q, k = inputs[0].detach(), inputs[1].detach()
    shape = [
        q.shape[0] if lengths[0] is None else max(lengths[0].numel() - 1, 0),
        q.shape[-2],
        _count_blocks("q", q, lengths[0], longest[0], query_block),
        _count_blocks("k", k, lengths[1], longest[1], BLOCK),
    ]
    mask: Tensor = _sparse_operators.select(
        shape, ratio, query_block, keep_diagonal, [q, k], *lengths, *options
    )
    return mask
