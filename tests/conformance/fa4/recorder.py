"""FlashAttention-4's own Python on fake tensors, so that it plans as it would on a B200."""

# These packages are installed only where `make conformance` puts them, and have no type stubs.
# mypy: disable-error-code="import-not-found, import-untyped"

import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import torch
from fa4_trace import Steps
from host_code import HostCode, Json, device_tensor
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes

SM_COUNT = 148
# Buffer `i` is said to lie at `(TAG << 16 | i) << 32`. `src/recording.rs` moves such addresses.
TAG = 0xFA
# A call of the package's `interface` module, which gives its inputs and outputs by name.
Problem = Callable[[ModuleType], dict[str, torch.Tensor]]


class Trace(Steps):
    """The buffers, launches and fills of one problem."""

    def address(self, tensor: torch.Tensor) -> int:
        start = (TAG << 16 | self.storage_number(tensor)) << 32
        return start + int(tensor.storage_offset()) * tensor.element_size()

    def place(self, tensor: torch.Tensor) -> Json:
        if not tensor.is_contiguous():
            raise ValueError("a recording names only contiguous tensors")
        return {"address": self.address(tensor), "bytes": tensor.nbytes, "shape": [*tensor.shape]}

    def launch(self, code: HostCode, module: str, args: Sequence[object]) -> None:
        def convert(value: object) -> object:
            if isinstance(value, (tuple, list)):
                return tuple(map(convert, value))
            if isinstance(value, torch.Tensor):
                return device_tensor(value, self.address(value))
            return value

        with _disable_current_modes(), unset_fake_temporarily():
            launches = code.launches(*map(convert, args))
        self.steps += [{"launch": {"module": module, **launch}} for launch in launches]


class Recorder:
    """Writes the PTX of each kernel, as it was compiled, into a folder."""

    def __init__(self, folder: Path) -> None:
        # The DSL fixes its target when it is imported.
        os.environ.update(
            CUTE_DSL_ARCH="sm_100a",
            FLASH_ATTENTION_ARCH="sm_100a",
            FLASH_ATTENTION_NUM_SMS=str(SM_COUNT),
        )
        from cutlass.utils import HardwareInfo

        patch.object(HardwareInfo, "__init__", return_value=None).start()
        patch.object(HardwareInfo, "get_device_multiprocessor_count", return_value=SM_COUNT).start()
        from flash_attn.cute import interface

        interface.is_fake_mode = lambda: False  # or it would launch nothing
        interface.cute.compile = partial(self._compile, interface.cute.compile)
        self._interface, self._folder, self._trace = interface, folder, Trace()

    def record(self, problem: Problem) -> Json:
        self._trace = trace = Trace()
        with FakeTensorMode(), torch.no_grad(), trace:
            tensors = {name: trace.place(it) for name, it in problem(self._interface).items()}
        buffers = [storage.nbytes() for storage in trace.storages]
        return {"buffers": buffers, "tensors": tensors, "steps": trace.steps}

    def _compile(
        self, original: Callable[..., object], *args: object, options: str
    ) -> Callable[..., None]:
        with tempfile.TemporaryDirectory() as dump:
            code = HostCode(original(*args, options=f"{options} --keep-ptx --dump-dir {dump}"))
        module = f"{type(args[0]).__name__}_{hashlib.sha256(code.ptx.encode()).hexdigest()[:8]}"
        (self._folder / f"{module}.ptx").write_text(code.ptx)
        return lambda *args: self._trace.launch(code, module, args)
