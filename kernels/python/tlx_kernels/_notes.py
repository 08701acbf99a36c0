"""The shapes of the quantisers' scales, with room for their notes.

The native half has the same rule, and refuses a shape that breaks it. This serves where it cannot
be asked, as under `torch.compile`.
"""

from torch import Tensor

PLAIN, SEALED, ALONG_SEQUENCE, CENTRED, ROTATED, FOR_KEYS = range(6)


def shape(x: Tensor, offsets: Tensor | None, kind: int, is_mx: bool = False) -> tuple[int, ...]:
    """`[batch, heads, blocks and notes]`, and for MXFP8 the bytes of each."""
    if x.dim() != (4 if offsets is None else 3):
        return (0,)
    *batch, rows, heads, head_dim = x.shape
    if offsets is None:
        blocks, records = (rows + 127) // 128, 1
    else:
        blocks, records = rows // 128 + offsets.numel() + 1, max(offsets.numel() - 1, 1)
    words = 0 if kind == PLAIN else blocks
    if kind >= CENTRED:
        words += 16 * blocks + records * (16 + 4 * head_dim + kind - CENTRED)
    if kind == FOR_KEYS:
        words += 512 * blocks
    notes = ((words + 127) // 128 + kind + blocks, 512) if is_mx else (words + blocks,)
    return *(batch or [1]), heads, *notes
