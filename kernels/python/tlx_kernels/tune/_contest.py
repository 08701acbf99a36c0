"""Times the ways to run one pass of one case, and picks ours that is clearly the fastest."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from statistics import median
from typing import Any

import torch

import tlx_kernels

from ._cases import Attend, Case

Run = Callable[[], object]
Timer = Callable[[Run], float]

PEERS = {"cuDNN": Case.cudnn, "FA4": Case.flash_attention_4}
_ROUNDS = 5
# A choice must take at most this share of the planner's time, both when it wins and afterwards.
_MARGIN = 0.95
_PLANNER = "the planner"


@dataclass(frozen=True)
class Result:
    case: Case
    is_backward: bool
    choices: dict[str, Any]
    planned: float
    tuned: float
    # Microseconds, or why a peer did not run.
    peers: dict[str, float | str]


def microseconds(run: Run, calls: int = 4) -> float:
    """The first call keeps the card busy while the host enqueues the timed ones."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in "se")  # type: ignore[no-untyped-call]
    run()
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / calls


def contest(case: Case, is_backward: bool, device: torch.device, timer: Timer) -> Result:
    inputs = case.inputs(device)

    def prepared(attend: Attend) -> Run:
        """It has run once, so whatever would refuse has."""

        def run() -> object:
            if is_backward:
                return torch.autograd.grad(out, inputs, out.detach(), retain_graph=True)
            return attend(*inputs)

        out = attend(*inputs)
        run()
        return run

    def ours(**choices: Any) -> Run:
        attend, side = case.ours(device), "backward" if is_backward else "forward"
        keywords: dict[str, Any] = {f"{side}_ctas": choices.pop("ctas", None), **choices}

        def tuned(*tensors: torch.Tensor) -> torch.Tensor:
            with tlx_kernels.tuning(**keywords):
                return attend(*tensors)

        return prepared(tuned)

    runs: dict[Any, Run] = {_PLANNER: ours()}
    for ctas, scheduler in product([1, 2], ["zigzag", "counter", "launch_control"]):
        with suppress(ValueError):
            runs[ctas, scheduler] = ours(ctas=ctas, scheduler=scheduler)
    trials = _medians(runs, timer)
    best = min(trials, key=trials.__getitem__)

    finalists, refusals = {name: runs[name] for name in (_PLANNER, best)}, {}
    for name, peer in PEERS.items():
        try:
            finalists[name] = prepared(peer(case, device))
        except Exception as error:
            refusals[name] = f"{type(error).__name__}: {error}".splitlines()[0]
    final = _medians(finalists, timer)
    if not all(it[best] < _MARGIN * it[_PLANNER] for it in (trials, final)):
        best = _PLANNER
    choices = {} if best == _PLANNER else dict(zip(("ctas", "scheduler"), best, strict=True))
    peers: dict[str, float | str] = {name: refusals.get(name) or final[name] for name in PEERS}
    return Result(case, is_backward, choices, final[_PLANNER], final[best], peers)


def _medians(runs: Mapping[Any, Run], timer: Timer) -> dict[Any, float]:
    """The ways take turns, forwards and backwards, so that a card that warms up favours none."""
    times: dict[Any, list[float]] = {name: [] for name in runs}
    for number in range(_ROUNDS):
        for name in reversed(times) if number % 2 else times:
            times[name].append(timer(runs[name]))
    return {name: median(its) for name, its in times.items()}
