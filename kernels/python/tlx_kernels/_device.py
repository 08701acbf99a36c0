"""Choosing the GPU and stream, or the simulator, that a call runs on."""

import atexit
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from ._errors import about
from ._native import Device
from ._torch import current_stream

_simulator: ContextVar[Device | None] = ContextVar("simulator", default=None)
_gpus: dict[torch.device, Device] = {}


@contextmanager
def simulate(
    arch: str, *, seed: int = 0, sm_count: int | None = None, allow: str | Iterable[str] = ()
) -> Iterator[None]:
    """Within the block, this thread's calls on CPU tensors run on a simulated card.

    A fault that the simulator finds raises `SimulationError`. Ctrl-C ends a simulation at once.
    The block's end reports what `synchronize` would.

    Args:
        arch: `"sm_90a"`, `"sm_100a"` or `"sm_103a"`.
        seed: Chooses the order in which warps run. The same seed gives the same run.
        sm_count: How many CTAs run at once; a few by default.
        allow: The names of rules that kernels may break, such as `"tcgen05-fence"`.
    """
    rules = [allow] if isinstance(allow, str) else list(allow)
    simulator = Device.simulator(arch, seed, sm_count, rules)
    token = _simulator.set(simulator)
    try:
        yield
        simulator.check_alarms()
    finally:
        _simulator.reset(token)


def synchronize() -> None:
    """Waits for the current stream of each GPU that this package has used.

    If a kernel has found a fault in an argument, such as offsets that fall, it raises a
    `ValueError` that names it, unless a later call has done so.

    If a debug build has trapped, it raises `KernelTimeout`, which names each task, barrier and
    line that waited too long. It does so even after PyTorch has reported the failure.
    """
    for device, gpu in list(_gpus.items()):
        gpu.synchronize(torch.cuda.current_stream(device).cuda_stream)
    if (simulator := _simulator.get()) is not None:
        simulator.check_alarms()


def default_device() -> torch.device:
    """The device of a launch that has no tensor to tell it."""
    if _simulator.get() is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def locate(function: str, name: str, device: torch.device) -> tuple[Device, int]:
    """The native device and stream that work on the argument `name`, which is on `device`."""
    if (gpu := _gpus.get(device)) is None and device.type == "cuda":
        gpu = _gpus[device] = Device.cuda(device.index)
    if gpu is not None:
        return gpu, current_stream(device.index)
    if device.type == "cpu" and (simulator := _simulator.get()) is not None:
        return simulator, 0
    advice = 'use a GPU, or CPU tensors within `with tlx_kernels.simulate("sm_100a"):`'
    raise ValueError(about(function, name, f"it is on {device}; {advice}"))


@atexit.register
def explain_traps() -> None:
    """PyTorch usually sees a trap first, and can only call it an unspecified launch failure.

    A fault in an argument of the last call has had no later one to report it.
    """
    for gpu in _gpus.values():
        if assertion := gpu.failed_assertion():
            print(f"tlx_kernels: {assertion}", file=sys.stderr)
        for wait in gpu.stalled_waits():
            print(f"tlx_kernels: timed out: {wait}", file=sys.stderr)
        try:
            gpu.check_alarms()
        except ValueError as fault:
            print(f"tlx_kernels: {fault}", file=sys.stderr)
