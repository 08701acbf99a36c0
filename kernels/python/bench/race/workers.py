"""Processes that share the workloads, so that the peers compile for many at once.

They warm up together, and then take turns on the card. A crash or a hang costs only its own heat.
"""

from __future__ import annotations

import faulthandler
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing import get_context

import torch
from heat import Heats, ceilings, empty_rows
from results import Row
from workloads import Workload

HANG_SECONDS = 90

_heats: Heats  # of this process


def _start(make_heats: Callable[[], Heats]) -> None:
    global _heats
    faulthandler.enable()
    _heats = make_heats()


@contextmanager
def _turn() -> Iterator[None]:
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
    torch.cuda.empty_cache()


def _warm(works: list[Workload]) -> None:
    # Neighbours are alike, so in one order all workers would need the most memory at once.
    for work in random.sample(works, len(works)):
        with _turn(), suppress(torch.OutOfMemoryError):
            _heats.warm(work)
    with _turn():  # loads the checks' own kernels
        tiny = Workload("tiny", "dense", (64,), (64,), 1, 1, 64)
        replace(_heats, peers={}, rounds=1).run(tiny)


def _run(work: Workload) -> list[Row]:
    with _turn():
        return _heats.run(work)


class Workers:
    def __init__(self, count: int, make_heats: Callable[[], Heats]) -> None:
        """`make_heats` is pickled, and called in each process."""
        self._make_heats = make_heats
        self._workers = [self._new() for _ in range(count)]

    def _new(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, get_context("spawn"), _start, (self._make_heats,))

    def _replace(self, index: int) -> None:
        self._workers[index].shutdown()
        self._workers[index] = self._new()

    def close(self) -> None:
        for worker in self._workers:
            worker.shutdown(wait=False)

    def warm(self, works: list[Workload]) -> None:
        if (count := len(self._workers)) == 1:
            return
        warming = [it.submit(_warm, works[i::count]) for i, it in enumerate(self._workers)]
        wait(warming)
        for index, future in enumerate(warming):
            if error := future.exception():
                print(f"worker {index} starts anew after {error!r}"[:300])
                self._replace(index)

    def ceilings(self) -> tuple[str, float, float]:
        return self._workers[0].submit(ceilings).result()

    def run(self, works: list[Workload], passes: Sequence[str]) -> Iterator[list[Row]]:
        """Each workload's rows, from the worker that `warm` gave it to."""
        for number, work in enumerate(works):
            index = number % len(self._workers)
            try:
                rows = self._workers[index].submit(_run, work).result()
            except Exception as error:
                print(error.__cause__ or error)
                rows = empty_rows(work, passes)
                for row in rows:
                    row.faults["the heat"] = repr(error)[:160]
                self._replace(index)
            yield rows
