"""Checks of what only the device knows, with as few waits for it as can be."""

import weakref
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ._torch import assert_on_device, has_values, version

Verdict = bool | Tensor
"""A tensor of one bool, unless the host knows."""

_MOST_VERDICTS = 1024

# An id may be reused once its tensor is gone, which the weak references tell.
_verdicts: dict[Hashable, tuple[list[weakref.ref[Tensor]], bool]] = {}


def can_wait(tensor: Tensor) -> bool:
    """Whether the host may look at the values of `tensor`."""
    if is_compiling() or not has_values(tensor):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def settle(holds: Tensor) -> Verdict:
    """Waits for the verdict, where that is possible."""
    return bool(holds) if can_wait(holds) else holds


def require(holds: Verdict, error: type[Exception], message: str) -> None:
    """Raises `error`. A GPU or a graph gets an assertion with that message instead."""
    if isinstance(holds, Tensor) and (holds.is_cuda or not can_wait(holds)):
        # Inductor pastes the message into a string of Triton's source, which a quote would end.
        assert_on_device(holds, message.replace("'", "").replace('"', ""))
    elif not holds:
        raise error(message)


def judge_once(
    judge: Callable[[], Tensor], tensors: Sequence[Tensor], facts: Hashable, *, wait: bool
) -> Verdict:
    """The verdict of `judge`, which runs again only when `tensors` or `facts` change.

    Without `wait`, the caller must `require` it.
    """
    if not can_wait(tensors[0]):
        return judge()
    versions = [version(tensor) for tensor in tensors]
    key = (facts, *map(id, tensors), *versions)
    known = _verdicts.get(key)
    if known is not None and all(it() is not None for it in known[0]):
        if None not in versions:
            return known[1]
        # Inference mode does not count writes. What held is checked again, but without a wait.
        if known[1]:
            return judge()
    holds = judge()
    verdict = holds if holds.is_cuda and not wait else settle(holds)
    if len(_verdicts) >= _MOST_VERDICTS:
        _verdicts.clear()
    _verdicts[key] = [weakref.ref(tensor) for tensor in tensors], verdict is not False
    return verdict
