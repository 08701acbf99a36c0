"""Ordering the forward pass's tiles on the host."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from . import _native
from ._arguments import Window, count, flag, mistyped
from ._call import lengths, usual_options
from ._errors import expect_unnested, refusing_as
from ._passes import padded

_NAME = "make_plan"


def make_plan(
    q: Tensor,
    k: Tensor,
    q_offsets: Sequence[int] | None = None,
    k_offsets: Sequence[int] | None = None,
    *,
    causal: bool = False,
    window_size: Window = (-1, -1),
    broadcast_q: bool = False,
) -> _native.Plan:
    """Sorts the forward pass's tiles by cost, for `tuning(plan=...)`. It waits for the GPU.

    The plan serves every call with these shapes and query offsets, such as each layer of a model.
    Keep it for as long as a CUDA graph that uses it. Dropping it waits for any other stream that
    has used it, so those streams must outlive it, and none may be capturing then.

    Args:
        q: The queries of such a call. Only their type, shape and device count.
        k: Its keys, likewise.
        q_offsets: The host's copy of the query offsets, or `None` if the queries are dense.
        k_offsets: The same for the keys.
        causal: As for `flash_attn_func`.
        window_size: As for `flash_attn_func`.
        broadcast_q: As for `jagged_flash_attention`.
    """
    with refusing_as(_NAME, {}):
        expect_unnested("q", q)
        expect_unnested("k", k)
    q_offsets, k_offsets = _on_host("q_offsets", q_offsets), _on_host("k_offsets", k_offsets)
    # The device's offsets tell only the size of the batch.
    of_q, of_k = (
        None if offsets is None else q.new_empty(len(offsets), dtype=torch.int32)
        for offsets in (q_offsets, k_offsets)
    )
    fields = lengths(of_q, of_k) | {"shared_q": flag(_NAME, "broadcast_q", broadcast_q)}
    options = usual_options(_NAME, fields, None, causal, window_size, None, False, 0)
    return _native.attention_plan(*padded((q, k, k), options), q_offsets, k_offsets)


def _on_host(name: str, offsets: Iterable[int] | None) -> list[int] | None:
    if not isinstance(offsets, Iterable | None):
        raise mistyped(_NAME, name, "a list of integers", offsets)
    offsets = offsets.tolist() if isinstance(offsets, Tensor) else offsets
    return None if offsets is None else [count(_NAME, name, offset) for offset in offsets]
