"""Launching any tlx kernel on torch tensors."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from . import _native

StrPath = str | os.PathLike[str]


class Kernel:
    """A kernel that `load` has read. Call it to launch it. Its constructor is private.

    Attributes:
        name: The kernel's name.
        archs: The architectures that it was built for.
        params: The names of its parameters, in order.
        constants: What it exports with `export_constant`, on the first architecture.
    """

    def __init__(self, paths: Iterable[StrPath]) -> None:
        self._native = _native.Kernel([(str(path), Path(path).read_bytes()) for path in paths])
        self.name, self.constants = self._native.name, self._native.constants
        self.archs, self.params = tuple(self._native.archs), tuple(self._native.params)

    def __call__(
        self, grid: int | Sequence[int], /, **args: torch.Tensor | bool | float | None
    ) -> None:
        """Enqueues `grid` CTAs on the current stream of the tensors' GPU, or simulates them.

        Each tensor that it may write gets a new version, as from PyTorch's in-place operators.

        Args:
            grid: The number of CTAs along up to three axes.
            **args: Each parameter by name: a number for a scalar, a tensor for a tensor map, and
                a tensor or `None` for a pointer.
        """
        self._native.launch(grid, args)

    def __repr__(self) -> str:
        return f"<kernel {self.name}({', '.join(self.params)}) for {', '.join(self.archs)}>"


def load(bundle: StrPath | Iterable[StrPath], /) -> Kernel:
    """Reads a kernel from its `.tlx` file, or from one such file for each architecture.

    A kernel is native code: it can write anywhere in its GPU's memory, so load only those that
    you trust, and give them tensors that are large enough. The simulator checks every access.
    """
    return Kernel([bundle] if isinstance(bundle, str | os.PathLike) else bundle)
