"""Choices that change how attention runs, but not what it computes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import get_ident
from typing import Literal, NamedTuple

import torch

from . import _native
from ._arguments import count, flag, mistyped
from ._errors import about
from ._kernel import Kernel

Scheduler = Literal["zigzag", "counter", "launch_control"]


class Tuning(NamedTuple):
    """The native half reads the fields by name."""

    scheduler: str | None = None
    backward_ctas: int | None = None
    check_offsets: bool = False
    forward_kernel: _native.Kernel | None = None
    backward_kernel: _native.Kernel | None = None
    plan: _native.Plan | None = None


_DEFAULT = Tuning()

# The open blocks of all threads, oldest first, as autograd runs backward passes on threads of its
# own. Each block removes only its own entry, so they may end in any order.
_blocks: dict[object, tuple[int, Tuning]] = {}

# That of a forward pass, while this thread runs its backward pass through the dispatcher.
_kept: ContextVar[Tuning | None] = ContextVar("kept", default=None)


def in_force() -> Tuning:
    """That of this thread's innermost block, or else of the latest block of any thread."""
    if not _blocks:
        return _DEFAULT
    blocks, own_thread = list(_blocks.copy().values()), get_ident()
    blocks = [block for block in blocks if block[0] == own_thread] or blocks
    return blocks[-1][1] if blocks else _DEFAULT


def for_operator() -> Tuning:
    """`in_force`, but with no plan for a CUDA graph, which a compiler replays on other offsets."""
    current = _kept.get() or in_force()
    if current.plan is None or not torch.cuda.is_available():
        return current
    return current._replace(plan=None) if torch.cuda.is_current_stream_capturing() else current


@contextmanager
def kept_for_operators(choices: Tuning) -> Iterator[None]:
    """An operator's arguments cannot carry a tuning, and a graph keeps none."""
    token = None if torch.compiler.is_compiling() else _kept.set(choices)
    try:
        yield
    finally:
        if token is not None:
            _kept.reset(token)


@contextmanager
def tuning(
    *,
    scheduler: Scheduler | None = None,
    backward_ctas: Literal[1, 2] | None = None,
    plan: _native.Plan | None = None,
    check_offsets: bool = False,
    forward_kernel: Kernel | None = None,
    backward_kernel: Kernel | None = None,
) -> Iterator[None]:
    """Within the block, every thread's attention runs with these choices, and the rest as default.

    A thread's own block comes before those of other threads. A backward pass keeps the choices of
    its forward pass, unless it is compiled. A call that cannot follow a choice raises a
    `ValueError` that names it.

    Args:
        scheduler: How tiles of work reach CTAs. Only Blackwell has `"launch_control"`.
        backward_ctas: How many CTAs share a tile of the backward pass. Only Blackwell has 2, for
            head dims up to 128.
        plan: An order for the forward pass's tiles, from `make_plan`.
        check_offsets: Copies offsets and used lengths to the host, and refuses any that fall or
            overrun. Each pass then waits for the GPU.
        forward_kernel: A kernel from `load`, to run in place of the shipped one.
        backward_kernel: The same for the backward pass.
    """
    if not isinstance(scheduler, str | None):
        raise mistyped("tuning", "scheduler", "a name", scheduler)
    if not isinstance(plan, _native.Plan | None):
        raise mistyped("tuning", "plan", "what `make_plan` returns", plan)
    ctas = None if backward_ctas is None else count("tuning", "backward_ctas", backward_ctas)
    checks = flag("tuning", "check_offsets", check_offsets)
    forward = _unwrap("forward_kernel", forward_kernel)
    backward = _unwrap("backward_kernel", backward_kernel)
    block = object()
    try:
        _blocks[block] = get_ident(), Tuning(scheduler, ctas, checks, forward, backward, plan)
        yield
    finally:
        _blocks.pop(block, None)


def _close_blocks_of_lost_threads() -> None:
    """Only the thread that forks lives on in the child, so the others' blocks would never end."""
    for block, (thread, _) in list(_blocks.items()):
        if thread != get_ident():
            del _blocks[block]


os.register_at_fork(after_in_child=_close_blocks_of_lost_threads)


def _unwrap(name: str, kernel: Kernel | None) -> _native.Kernel | None:
    if not isinstance(kernel, Kernel | None):
        raise TypeError(about("tuning", name, f"expected what `load` returns, found {kernel!r}"))
    return None if kernel is None else kernel._native
