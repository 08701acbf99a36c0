"""Unwritten, contiguous tensors, at the least cost to the host."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from ._torch import current_device, empty_on_cpu, empty_on_gpu, is_deterministic

Allocate = Callable[[Tensor, tuple[int, ...], torch.dtype], Tensor]
"""Makes a tensor of a shape and a type, on the device of another."""


def allocator(like: Tensor) -> Allocate:
    """The fastest way that serves `like`, a plain tensor on a GPU or the CPU."""
    # With deterministic algorithms, PyTorch's own functions fill what they allocate.
    if is_deterministic() or not (empty_on_gpu and empty_on_cpu):
        return new_empty
    if like.is_cuda:
        return _on_gpu if like.get_device() == current_device() else new_empty
    return _on_cpu


def new_empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


def _on_gpu(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return empty_on_gpu(shape, _strides(shape), dtype)  # type: ignore[no-any-return]


def _on_cpu(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return empty_on_cpu(shape, _strides(shape), dtype)  # type: ignore[no-any-return]


@lru_cache(maxsize=256)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for extent in shape[:0:-1]:
        strides.append(strides[-1] * max(extent, 1))
    return (*strides[::-1],)[: len(shape)]
