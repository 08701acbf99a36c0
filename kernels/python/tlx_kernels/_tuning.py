"""Choices that change how attention runs, but not what it computes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Literal

from . import _native
from ._interface import interface_to
from ._kernel import Kernel

Scheduler = Literal["zigzag", "counter", "launch_control"]


@contextmanager
def _open(**choices: object) -> Iterator[None]:
    native = {name: it._native if isinstance(it, Kernel) else it for name, it in choices.items()}
    with _native.Tuning(**native):
        yield


@interface_to(_open)
def tuning(
    *,
    scheduler: Scheduler | None = None,
    forward_ctas: Literal[1, 2] | None = None,
    backward_ctas: Literal[1, 2] | None = None,
    plan: _native.Plan | None = None,
    check_offsets: bool = False,
    forward_kernel: Kernel | None = None,
    backward_kernel: Kernel | None = None,
    splits: int | None = None,
) -> AbstractContextManager[None]:
    """Within the block, every thread's attention runs with these choices, and the rest as default.

    A thread's own block comes before those of other threads. A backward pass keeps the choices of
    its forward pass, unless it is compiled. A call that cannot follow a choice raises a
    `ValueError` that names it.

    Args:
        scheduler: How tiles of work reach CTAs. Only Blackwell has `"launch_control"`.
        forward_ctas: How many CTAs share a tile of the forward pass. Only Blackwell has 2, for
            head dims up to 256.
        backward_ctas: The same for the backward pass, with keys up to 192 and values up to 128.
        plan: An order for the forward pass's tiles, from `make_plan`.
        check_offsets: Copies offsets and used lengths to the host, and refuses any that fall or
            overrun. Each pass then waits for the GPU.
        forward_kernel: A kernel from `load`, to run in place of the shipped one.
        backward_kernel: The same for the backward pass.
        splits: How many CTAs share the steps of a tile. With 1, the last bits of a result depend
            on neither the batch nor the card.
    """
