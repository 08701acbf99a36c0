"""The shapes of the quantisers' scales, which tell what their notes hold.

The native half has the same rules, and refuses a shape that breaks them. These serve where it
cannot be asked, as under `torch.compile`.
"""

from torch import Tensor

_BLOCK_ROWS = 128
PACKED_BYTES = 512

# The lengths of MXFP8's records. No caller sees squares, so they need no note of their axes.
MX_LENGTHS = {"head_dim": [1], "sequence": [2], "both": [0, 0]}
MX_CENTRED = 3


def fp8_length(x: Tensor, *, centred: bool, rotated: bool, for_keys: bool = False) -> int:
    """That of a record of FP8's notes on `x`."""
    vectors = int(centred) + int(rotated)
    return 2 + int(rotated) + int(for_keys) + vectors * x.shape[-1] if vectors and x.dim() else 0


def shape(x: Tensor, offsets: Tensor | None, length: int) -> tuple[int, ...]:
    """`[batch, heads, blocks and notes]`, for records of this `length`."""
    extents = (*x.shape,)
    if len(extents) != (4 if offsets is None else 3):
        return (0,)
    rows, heads = extents[-3], extents[-2]
    if offsets is None:
        return extents[0], heads, (rows + _BLOCK_ROWS - 1) // _BLOCK_ROWS + length
    sequences = offsets.numel() - 1
    return 1, heads, rows // _BLOCK_ROWS + sequences + 2 + max(sequences, 1) * length


def describe(data: Tensor, offsets: Tensor | None, scales: Tensor | None) -> tuple[bool, bool]:
    """Whether `data` is centred, and whether it is rotated."""
    found = () if scales is None else (*scales.shape,)
    if len(found) < 3 or found[:3] == shape(data, offsets, 0):
        return False, False
    if len(found) == 4:
        return bool(found[:3] == shape(data, offsets, MX_CENTRED)), False
    for centred, rotated in (True, False), (False, True), (True, True):
        if found == shape(data, offsets, fp8_length(data, centred=centred, rotated=rotated)):
            return centred, rotated
    return False, False
