"""Running calls on a simulated card."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ._native import Device, current_simulator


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
    token = current_simulator().set(simulator)
    try:
        yield
        simulator.check_alarms()
    finally:
        current_simulator().reset(token)
