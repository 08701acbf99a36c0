"""All that a call of flash attention takes besides `q`, `k` and `v`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Options(NamedTuple):
    """The operators' schema is made from these fields, and the native half reads them by name.

    Most have the meaning of their namesakes in Rust's `Attention`.
    """

    q_offsets: Tensor | None = None
    k_offsets: Tensor | None = None
    k_used: Tensor | None = None
    slopes: Tensor | None = None
    seed: Tensor | None = None
    q_scales: Tensor | None = None
    k_scales: Tensor | None = None
    v_scales: Tensor | None = None

    rounded: Sequence[Tensor] = ()
    """MXFP8 copies of `q`, `k` and `v`, which the kernels read and autograd keeps instead."""
    transposed_scales: Sequence[Tensor] = ()
    """The scales of `rounded` along their other axes, for the backward pass."""
    blocks: Sequence[Tensor] = ()
    """A mask, or the counts and the indices of each list."""
    mask: Sequence[Tensor] = ()
    """An element for each score, or an index of blocks and the tiles that it names."""

    scale: float | None = None
    causal: bool = False
    window_left: int | None = None
    window_right: int | None = None
    top_left: bool = False
    shared_q: bool = False
    like_q: bool = False
    """The output is dense, with its axes in the order that those of `q` have in memory."""
    deterministic: bool = False
    sm_margin: int = 0
    longest_keys: int | None = None
    soft_cap: float | None = None
    dropout: float = 0.0
    chunk: int = 0
    is_mx: bool = False
    key_blocks: int = 0
    block_queries: int = 0
    block_keys: int = 0

    variant: str | None = None
    """A user's variant, by the identity that the native half gives it."""
    tables: str = ""
    """The names, between spaces, of the inputs after `v`: a variant's, or `bias` and `sinks`."""
    learned: str = ""
    """The names of the tables whose gradients the backward pass writes."""
    scalar_names: str = ""
    scalars: Sequence[float] | None = None
    """Never empty, since `torch.export` cannot save an empty list of numbers."""


def options_of(
    window_size: Sequence[int | None], soft_cap: float | None = None, **fields: Any
) -> Options:
    """From a public function's arguments, in which a soft cap of 0 is none."""
    left, right = window_size
    return Options(window_left=left, window_right=right, soft_cap=soft_cap or None, **fields)
