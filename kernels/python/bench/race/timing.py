"""Times calls on the GPU."""

import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

ROUNDS = 9


class Pace(NamedTuple):
    """A turn is a rest, in which the host also runs ahead of the card, and then repeated calls."""

    rest_cycles: int
    calls_ms: float
    most_calls: int


STEADY = Pace(100_000_000, 20.0, 40)
BRISK = Pace(10_000_000, 2.5, 20)

# PyTorch declares no types for these.
_event: Callable[..., torch.cuda.Event] = torch.cuda.Event
_sleep: Callable[[int], None] = torch.cuda._sleep


def clock_hz() -> float:
    """Of an SM, on a card that is nearly idle."""
    cycles = 10_000_000
    return cycles / milliseconds({"spin": lambda: _sleep(cycles)})["spin"] * 1e3


def _turn(call: Callable[[], object], count: int, rest_cycles: int) -> float:
    start, end = _event(enable_timing=True), _event(enable_timing=True)
    _sleep(rest_cycles)
    start.record()
    for _ in range(count):
        call()
    end.record()
    card_may_have_waited = start.query()  # type: ignore[no-untyped-call]
    end.synchronize()
    if card_may_have_waited and rest_cycles < STEADY.rest_cycles:
        return _turn(call, count, 2 * rest_cycles)
    return float(start.elapsed_time(end)) / count


def milliseconds(
    calls: Mapping[str, Callable[[], object]], rounds: int = ROUNDS, pace: Pace = STEADY
) -> dict[str, float]:
    """Median time of a call. Turns are shuffled: a kernel runs slower after a power-hungry one."""
    counts = {
        name: max(2, min(pace.most_calls, int(pace.calls_ms / _turn(call, 2, pace.rest_cycles))))
        for name, call in calls.items()
    }
    times: dict[str, list[float]] = defaultdict(list)
    order = list(calls)
    for _ in range(rounds):
        random.shuffle(order)
        for name in order:
            times[name].append(_turn(calls[name], counts[name], pace.rest_cycles))
    return {name: statistics.median(times[name]) for name in calls}


class Fastest:
    """Calls the first of several ways to one result, and after `choose()` the fastest."""

    def __init__(self, ways: Sequence[Callable[..., Any]]) -> None:
        self._ways = list(ways)
        self._arguments: tuple[object, ...] | None = None

    def __call__(self, *arguments: object) -> Any:  # noqa: ANN401
        self._arguments = arguments
        return self._ways[0](*arguments)

    def choose(self) -> None:
        """Times them on the arguments of the latest call, if there was one."""
        if (arguments := self._arguments) is None or len(self._ways) == 1:
            return

        def time(way: Callable[..., Any]) -> float:
            way(*arguments)  # loads its kernels
            return _turn(partial(way, *arguments), 3, BRISK.rest_cycles // 4)

        self._ways = [min(self._ways, key=time)]
