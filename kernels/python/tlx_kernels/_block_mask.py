"""FlexAttention's `BlockMask` as the kernels take it: an index of blocks, and the mixed ones.

Its `mask_mod` runs in PyTorch, on the mixed blocks alone, and only when something has changed.
"""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask

from ._errors import refusal
from ._operator import Tensors
from ._options import Options
from ._premises import can_wait
from ._torch import version
from ._trace import trace

BLOCK = 128

# What a `BlockMask` says of a block.
_HIDDEN, _PARTIAL, _SHOWN = range(3)
# Rust's `Mask::EMPTY` and `Mask::FULL`.
_EMPTY, _FULL = -1, -2
# How many tiles an eager call evaluates at once.
_TILES = 4096

# The last result for each, with all that it followed from. Holding those keeps ids and addresses.
_known: WeakKeyDictionary[BlockMask, tuple[Hashable, Tensors, Tensors]] = WeakKeyDictionary()


def with_block_mask(options: Options, blocks: BlockMask, q: Tensor, k: Tensor) -> Options:
    if blocks.kv_num_blocks.shape[-1] * blocks.BLOCK_SIZE[0] < blocks.seq_lengths[0]:
        reason = "its rows of blocks do not cover its `seq_lengths`; set those anew after slicing"
        raise refusal("mask", reason)
    for side, covered in zip((q, k), blocks.seq_lengths, strict=True):
        is_dense = side.dim() == 4 and not side.is_nested
        longest = side.shape[1] if is_dense else options.longest_keys if side is k else None
        if longest is not None and min(longest, side.shape[-3]) > covered:
            reason = f"it was made for lengths of {blocks.seq_lengths}, which these exceed"
            raise refusal("mask", reason)
    if q.dim() < 3:
        return options  # The native half refuses it.
    batch = q.shape[0] if options.q_offsets is None else options.q_offsets.numel() - 1
    return options._replace(mask=_remembered(blocks, max(batch, 1), max(q.shape[-2], 1)))


def _remembered(blocks: BlockMask, batch: int, heads: int) -> Tensors:
    if not can_wait(blocks.kv_indices):
        return _spelled_out(blocks, batch, heads)
    steps, captured = trace(blocks.mask_mod, blocks.kv_indices.device)
    read = [*captured, *(tensor for pair in _lists(blocks).values() for tensor in pair)]
    versions = [version(tensor) for tensor in read]
    key = (steps, batch, heads, *map(id, read), *map(_place, read), *versions)
    if blocks not in _known or _known[blocks][0] != key or None in versions:
        # Autograd may keep them in a later call.
        with torch.inference_mode(False):
            held = [*read, *(tensor.detach() for tensor in read)]
            _known[blocks] = key, held, _spelled_out(blocks, batch, heads)
    return _known[blocks][2]


def _place(tensor: Tensor) -> Hashable:
    """Assigning to `data` changes this, and counts as no write."""
    try:
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    except RuntimeError:
        return object()  # A transform's wrapper has no address.


def _spelled_out(blocks: BlockMask, batch: int, heads: int) -> Tensors:
    """The index and the tiles of Rust's `Mask::tiles`."""
    states, device = _states(blocks), blocks.kv_indices.device
    # Most masks are the same for all sequences and heads.
    varies = create_mask(blocks.mask_mod, batch, heads, 1, 1, device).stride()
    planes = [
        all_ if own == 1 and stride else own
        for own, all_, stride in zip(states.shape, (batch, heads), varies, strict=False)
    ]
    states = states.expand(*planes, -1, -1)
    rows, columns = map(_overlapped, blocks.seq_lengths, blocks.BLOCK_SIZE, [device] * 2)
    overlapped = states[:, :, rows][..., columns]
    least, most = overlapped.amin((3, 5)), overlapped.amax((3, 5))
    is_mixed = (most > _HIDDEN) & (least < _SHOWN)
    if can_wait(states):
        places, numbers = is_mixed.nonzero(), is_mixed.flatten().cumsum(0) - 1
        tiles = torch.cat([_tiles(blocks, states, some) for some in torch.split(places, _TILES)])
    else:
        # A graph cannot know how many are mixed.
        places = torch.cartesian_prod(*[torch.arange(n, device=device) for n in is_mixed.shape])
        tiles, numbers = _tiles(blocks, states, places), torch.arange(len(places), device=device)
    index = numbers.view(is_mixed.shape).where(is_mixed, torch.where(most > _HIDDEN, _FULL, _EMPTY))
    return index.int(), tiles


def _lists(blocks: BlockMask) -> dict[int, tuple[Tensor, Tensor]]:
    lists = {_PARTIAL: (blocks.kv_num_blocks, blocks.kv_indices)}
    if blocks.full_kv_num_blocks is not None and blocks.full_kv_indices is not None:
        lists[_SHOWN] = blocks.full_kv_num_blocks, blocks.full_kv_indices
    return lists


def _states(blocks: BlockMask) -> Tensor:
    """Those of its own blocks. One more column takes the indices that name no block."""
    key_blocks = -(-blocks.seq_lengths[1] // blocks.BLOCK_SIZE[1])
    shape = (*blocks.kv_num_blocks.shape, key_blocks + 1)
    states = blocks.kv_indices.new_zeros(shape, dtype=torch.int8)
    for state, (counts, indices) in _lists(blocks).items():
        places = torch.arange(indices.shape[-1], device=indices.device)
        is_listed = (places < counts[..., None]) & (indices >= 0) & (indices < key_blocks)
        states = states.scatter(-1, indices.where(is_listed, key_blocks).long(), state)
    return states[(None,) * (4 - states.dim())]


def _overlapped(length: int, size: int, device: torch.device) -> Tensor:
    """For each of our blocks along one side, the blocks of this `size` that it overlaps."""
    within = torch.arange(0, BLOCK + size, size, device=device).clamp(max=BLOCK - 1)
    positions = torch.arange(0, length, BLOCK, device=device)[:, None] + within
    return positions.clamp(max=length - 1) // size


def _tiles(blocks: BlockMask, states: Tensor, places: Tensor) -> Tensor:
    """What is visible of the block at each of these `places`."""
    (queries, keys), (rows, columns) = blocks.seq_lengths, blocks.BLOCK_SIZE
    if len(places) == 0:
        return states.new_empty((0, BLOCK, BLOCK), dtype=torch.bool)
    batch, head, row, column = places.unbind(1)
    within = torch.arange(BLOCK, device=places.device)
    query = (row[:, None] * BLOCK + within).clamp(max=queries - 1)
    key = (column[:, None] * BLOCK + within).clamp(max=keys - 1)

    def is_visible(tile: Tensor, _: Tensor, i: Tensor, j: Tensor) -> Tensor:
        b, h, q, k = batch[tile], head[tile], query[tile, i], key[tile, j]
        state = states[b, h, q // rows, k // columns]
        return (state == _SHOWN) | (state == _PARTIAL) & blocks.mask_mod(b, h, q, k)

    return create_mask(is_visible, len(places), 1, BLOCK, BLOCK, places.device)[:, 0]
