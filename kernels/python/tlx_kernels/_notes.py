"""The shapes of the quantisers' scales, which tell what their notes hold.

The native half has the same rules, and refuses a shape that breaks them. These serve where it
cannot be asked, as under `torch.compile`.
"""

from torch import Tensor

_BLOCK_ROWS = 128
PACKED_BYTES = 512

# The lengths of MXFP8's records.
ALONG_HEAD_DIM, ALONG_SEQUENCE, MX_CENTRED = 1, 2, 3


def fp8_length(x: Tensor, *, centred: bool, rotated: bool, for_keys: bool = False) -> int:
    """That of a record of FP8's notes on `x`."""
    vectors = int(centred) + int(rotated)
    return 2 + int(rotated) + int(for_keys) + vectors * x.shape[-1] if vectors and x.dim() else 0


def shape(x: Tensor, offsets: Tensor | None, length: int) -> tuple[int, ...]:
    """`[batch, heads, blocks and notes]`, for records of this `length`."""
    if x.dim() != (4 if offsets is None else 3):
        return (0,)
    rows, heads = x.shape[-3:-1]
    if offsets is None:
        return x.shape[0], heads, (rows + _BLOCK_ROWS - 1) // _BLOCK_ROWS + length
    sequences = offsets.numel() - 1
    return 1, heads, rows // _BLOCK_ROWS + sequences + 2 + max(sequences, 1) * length


def describe(data: Tensor, offsets: Tensor | None, scales: Tensor) -> tuple[bool, bool]:
    """Whether `data` is centred, and whether it is rotated."""
    found = tuple(scales.shape[:3])
    if scales.dim() == 4:
        return bool(found == shape(data, offsets, MX_CENTRED)), False
    for centred, rotated in (True, False), (False, True), (True, True):
        if found == shape(data, offsets, fp8_length(data, centred=centred, rotated=rotated)):
            return centred, rotated
    return False, False
