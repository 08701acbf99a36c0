"""What FlashAttention-4's host code does on fake tensors, besides launching kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode


class Steps(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Records each fill with zeros, and refuses all other work. A subclass adds the launches."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Any] = []
        self.storages: list[torch.UntypedStorage] = []

    def storage_number(self, tensor: torch.Tensor) -> int:
        if (storage := tensor.untyped_storage()) not in self.storages:
            self.storages.append(storage)
        return self.storages.index(storage)

    def place(self, tensor: torch.Tensor) -> object:
        """How a step names a tensor."""
        raise NotImplementedError

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name in ("zeros", "zeros_like", "zero_"):
            self.steps.append({"zero": self.place(result)})
        elif not (func.is_view or name in ("empty", "empty_like", "device")):
            raise NotImplementedError(f"FlashAttention-4 ran {func}, which cannot be replayed")
        return result
