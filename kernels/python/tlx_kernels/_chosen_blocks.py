"""The blocks that a caller has chosen, as options of the passes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from ._arguments import count, integer
from ._errors import FUNCTION, about, bad_number, expect_tensor, expect_unnested

BLOCK = 128

Blocks = Tensor | tuple[Tensor, Tensor] | BlockMask


def expect_rank(name: str, tensor: Tensor, offsets: Tensor | None) -> None:
    expect_unnested(name, tensor)
    if tensor.dim() != (4 if offsets is None else 3):
        outer = "batch, length" if offsets is None else "tokens"
        reason = f"expected [{outer}, heads, head_dim], found shape {list(tensor.shape)}"
        raise ValueError(about(FUNCTION, name, reason))


def block_options(
    blocks: Blocks,
    size: Sequence[int] | None,
    k: Tensor,
    k_offsets: Tensor | None,
    max_seqlen_k: int | None,
) -> dict[str, Any]:
    """The fields of `Options` that say which blocks each query sees."""
    expect_rank("k", k, k_offsets)
    key_blocks = None
    if isinstance(blocks, Tensor):
        tensors, key_blocks = [blocks], blocks.shape[-1] if blocks.dim() else 0
    elif isinstance(blocks, BlockMask):
        if size is not None and tuple(size) != tuple(blocks.BLOCK_SIZE):
            raise ValueError(about(FUNCTION, "block_size", f"`blocks` has {blocks.BLOCK_SIZE}"))
        size, tensors = blocks.BLOCK_SIZE, [blocks.kv_num_blocks, blocks.kv_indices]
        if blocks.full_kv_num_blocks is not None and blocks.full_kv_indices is not None:
            tensors += [blocks.full_kv_num_blocks, blocks.full_kv_indices]
        key_blocks = -(-blocks.seq_lengths[1] // size[1])
    elif isinstance(blocks, (tuple, list)) and len(blocks) == 2:
        tensors = list(blocks)
        for tensor in tensors:
            expect_tensor("blocks", tensor)
    else:
        reason = f"expected a mask, (counts, indices) or a BlockMask, found {type(blocks)}"
        raise TypeError(about(FUNCTION, "blocks", reason))
    queries, keys = (BLOCK, BLOCK) if size is None else _block_size(size)
    if key_blocks is None:
        key_blocks = count_blocks("k", k, k_offsets, max_seqlen_k, keys)
    elif k_offsets is not None and max_seqlen_k is not None:
        _expect_cover(key_blocks * keys, min(_longest("k", max_seqlen_k), k.shape[0]))
    return {
        "blocks": tensors,
        "key_blocks": key_blocks,
        "block_queries": queries,
        "block_keys": keys,
    }


def count_blocks(
    side: str, tensor: Tensor, offsets: Tensor | None, longest: int | None, size: int
) -> int:
    """How many blocks of this `size` cover each sequence of `q` or of `k`."""
    if offsets is None:
        return -(-tensor.shape[1] // size)
    longest = -1 if longest is None else _longest(side, longest)
    if longest < 0:
        reason = f"expected a bound, of 0 or more, on the lengths in `cu_seqlens_{side}`"
        raise ValueError(about(FUNCTION, f"max_seqlen_{side}", reason))
    return max(-(-longest // size), 1)


def _block_size(size: object) -> list[int]:
    if not isinstance(size, (tuple, list)) or len(size) != 2 or 0 in size:
        reason = f"expected the queries and the keys of a block, found {size}"
        raise ValueError(about(FUNCTION, "block_size", reason))
    return [count(FUNCTION, "block_size", rows) for rows in size]


def _expect_cover(covered: int, longest: int) -> None:
    if longest > covered:
        reason = "is how many keys they cover, but `max_seqlen_k` is larger"
        raise bad_number(FUNCTION, "blocks", covered, reason)


def _longest(side: str, found: int | Tensor) -> int:
    name = f"max_seqlen_{side}"
    return integer(FUNCTION, name, found.item() if isinstance(found, Tensor) else found)
