"""Compares two builds of ours, and fails if any pass got more than 2% slower or stopped working.

python3 compare.py before.json after.json    # two runs, on one card
python3 compare.py both.json                 # one run with --before, which is steadier
"""

from __future__ import annotations

import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from results import BEFORE, MOST_SLOWDOWN, Record
from summary import WORST, table


class Change(NamedTuple):
    """A build has no time for a pass that it refused, got wrong or did not run."""

    title: str
    before: float | None
    after: float | None

    @property
    def slowdown(self) -> float:
        if self.before is None:
            return 0.0
        return float("inf") if self.after is None else self.after / self.before

    @property
    def is_regression(self) -> bool:
        return self.slowdown > MOST_SLOWDOWN

    @property
    def verdict(self) -> str:
        return "lost" if self.after is None else f"{self.slowdown - 1:+.1%}"


def within(record: Record) -> list[Change]:
    if not any(BEFORE in row.ms for row in record.rows):
        raise SystemExit("no earlier build has a time in this run")
    return [Change(row.title, row.time(BEFORE), row.time(record.ours[0])) for row in record.rows]


def between(before: Record, after: Record) -> list[Change]:
    if before.card != after.card:
        raise SystemExit(f"the runs are from different cards: {before.card} and {after.card}")
    old, new = (
        {(row.work, row.which): row.time(record.ours[0]) for row in record.rows}
        for record in (before, after)
    )
    if before.seed != after.seed or not old.keys() & new.keys():
        raise SystemExit("the runs have different workloads; give both the same set and seed")
    return [Change(f"{key[0].name} {key[1]}", old.get(key), new.get(key)) for key in old | new]


def describe(changes: list[Change]) -> str:
    """Every regression, and at least the ten passes that fared worst."""
    ranked = sorted((it for it in changes if it.before), key=lambda it: -it.slowdown)
    regressions = sum(it.is_regression for it in ranked)
    cells = [
        [f"`{it.title}`", *(f"{ms:.4f}" if ms else "" for ms in (it.before, it.after)), it.verdict]
        for it in ranked[: max(WORST, regressions)]
    ]
    both = [it.slowdown for it in ranked if it.after]
    mean = f"{statistics.geometric_mean(both) - 1:+.1%}" if both else "unknown"
    gained = sum(it.before is None and it.after is not None for it in changes)
    return (
        f"\n{table(['Pass', 'Before', 'After', 'Time'], cells)}\n\n"
        f"Of {len(ranked)} passes, {regressions} are lost or more than {MOST_SLOWDOWN - 1:.0%} "
        f"slower. The mean change in time is {mean}. {gained} more passes run now."
    )


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    records = [Record.load(Path(path)) for path in sys.argv[1:]]
    found = within(*records) if len(records) == 1 else between(*records)
    print(describe(found))
    sys.exit(any(change.is_regression for change in found))
