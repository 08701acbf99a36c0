"""The two passes on plain tensors: they allocate their results, and call the native half."""

import warnings
from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _native
from ._allocate import Allocate, allocator, new_empty
from ._device import locate
from ._errors import FUNCTION, about
from ._tuning import Tuning

Lengths = Sequence[Tensor | None]
"""The query offsets, the key offsets and the used keys."""

LENGTHS = ("q_offsets", "k_offsets", "k_used")


class Options(NamedTuple):
    """The operators and the native half read the fields by position."""

    scale: float | None
    causal: bool
    window_left: int | None
    window_right: int | None
    top_left: bool
    shared_q: bool
    deterministic: bool
    sm_margin: int
    longest_keys: int | None = None


def hint(*, longest: object) -> int | None:
    """A caller's `max_seqlen`, if it is free to read.

    A tensor would make the host wait, and a compiler would make a graph for each value.
    Dynamo reads a first positional argument, so this one is a keyword.
    """
    if is_compiling() or not isinstance(longest, (int, Integral)):
        return None
    return max(0, min(int(longest), 2**31))


class Scores(NamedTuple):
    """A variant with its arguments, or the built-in options if it is `None`."""

    variant: _native.Variant | None
    tensors: dict[str, Tensor]
    scalars: dict[str, float]
    learned: Sequence[str] = ()
    """The tensors whose gradients are wanted."""

    def describe(self) -> tuple[object, ...]:
        return self.variant, list(self.tensors.items()), list(self.scalars.items())


def unpack(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """`q`, `k` and `v`, from those three, from `q` and a packed `kv`, or from a packed `qkv`."""
    return inputs if len(inputs) == 3 else (*inputs[:-1], *inputs[-1].unbind(-3))


def new_outputs(
    q: Tensor,
    k: Tensor,
    lengths: Lengths,
    shared_q: bool,
    dtype: torch.dtype | None = None,
    allocate: Allocate = new_empty,
) -> tuple[Tensor, Tensor]:
    """The output and the LSE, unwritten. The native half refuses inputs of a wrong rank."""
    shape = (*q.shape,)
    if shared_q:
        k_offsets = lengths[1]
        shape = (k.shape[0] if k_offsets is None else max(k_offsets.numel() - 1, 0), *shape)
    if len(shape) < 3:
        return q.new_empty(0), q.new_empty(0)
    *batch, rows, heads, _ = shape
    return allocate(q, shape, dtype or q.dtype), allocate(q, (*batch, heads, rows), torch.float32)


def forward(
    inputs: Sequence[Tensor],
    lengths: Lengths,
    options: Options,
    tuning: Tuning,
    scores: Scores | None = None,
    *,
    blocks: object = None,
) -> tuple[Tensor, Tensor]:
    """The output and the LSE."""
    q, k, v = unpack(inputs)
    call = describe_call(q, k, v, lengths, options, tuning, scores)
    out, lse = new_outputs(q, k, lengths, options.shared_q, None, allocator(q))
    _native.attention_forward(call, out, lse, partial(scratch, q), blocks)
    return out, lse


def backward(
    inputs: Sequence[Tensor],
    lengths: Lengths,
    options: Options,
    tuning: Tuning,
    outputs: tuple[Tensor, Tensor],
    dout: Tensor | None,
    dlse: Tensor | None,
    scores: Scores | None = None,
    *,
    blocks: object = None,
) -> list[Tensor]:
    """The gradients of `inputs` and of learned tensors. A packed tensor's is written in place."""
    if torch.are_deterministic_algorithms_enabled():
        if scores and scores.learned:
            _object_to_atomics(scores.learned[0])
        else:
            options = options._replace(deterministic=True)
    q, k, v = unpack(inputs)
    call = describe_call(q, k, v, lengths, options, tuning, scores)
    out, lse = outputs
    dout = torch.zeros_like(out) if dout is None else copyable(dout)
    dlse = None if dlse is None or dlse._is_zerotensor() else dlse.resolve_neg().contiguous()
    gradients = [tensor.new_empty(*tensor.shape) for tensor in inputs]
    tables = {} if scores is None else {name: scores.tensors[name] for name in scores.learned}
    learned = {name: torch.empty_like(table) for name, table in tables.items()}
    tensors, allocate = (out, lse, dout, *unpack(gradients)), partial(scratch, q)
    _native.attention_backward(call, tensors, dlse, list(learned.items()), allocate, blocks)
    return [*gradients, *learned.values()]


def _object_to_atomics(name: str) -> None:
    """Does what `torch.use_deterministic_algorithms` asks of an operation that cannot comply."""
    reason = "its gradient is not deterministic; detach it, or pass `warn_only=True` to PyTorch"
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(about(FUNCTION, name, reason))
    warnings.warn(about(FUNCTION, name, reason), stacklevel=1)


def describe_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Lengths,
    options: Options,
    tuning: Tuning,
    scores: Scores | None = None,
) -> tuple[object, ...]:
    device, stream = locate(FUNCTION, "q", q.device)
    return device, stream, (q, k, v), lengths, options, tuning, scores and scores.describe()


def scratch(like: Tensor, size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.uint8)


def copyable(tensor: Tensor) -> Tensor:
    """Autograd chooses the layout of a gradient, so we copy one that TMA cannot read."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    tensor = tensor.resolve_neg()
    *outer, inner = tensor.stride()
    fits = inner == 1 and tensor.data_ptr() % 16 == 0 and all(step % 8 == 0 for step in outer)
    return tensor if fits else tensor.clone(memory_format=torch.contiguous_format)
