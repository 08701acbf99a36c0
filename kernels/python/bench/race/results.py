"""A run's results, as its JSON holds them."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path

from workloads import Workload

PASSES = {"fwd": "forward", "bwd": "backward"}
PEER_TITLES = {
    "cudnn": "cuDNN",
    "fa4": "FA4",
    "fa3": "FA3",
    "tlx": "TLX",
    "fa2": "FA2",
    "flex": "Flex",
}
BEFORE = "before"
"""The contestant that is an earlier build of ours."""
MOST_SLOWDOWN = 1.02


def plain_name(name: str) -> str:
    """The contestant that is `name` on `Workload.plain()`."""
    return f"{name}, plain"


@dataclass
class Row:
    """One pass of one workload. Each dict is by contestant."""

    work: Workload
    which: str  # of `PASSES`
    floor_ms: float = 0.0
    ms: dict[str, float] = field(default_factory=dict)
    error: dict[str, float] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)  # wrong results and failures

    @property
    def title(self) -> str:
        return f"{self.work.name} {self.which}"

    def time(self, name: str | None) -> float | None:
        """Only a right result has one."""
        return None if name is None or name in self.faults else self.ms.get(name)

    def best_peer(self) -> str | None:
        return min(filter(self.time, PEER_TITLES), key=self.ms.__getitem__, default=None)

    def speed(self, name: str, beside: str | None) -> float | None:
        own, other = self.time(name), self.time(beside)
        return other / own if own and other else None

    def ratio(self, name: str) -> float | None:
        """The best peer's time over that of `name`."""
        return self.speed(name, self.best_peer())

    def over_floor(self, name: str) -> float | None:
        own = self.time(name)
        return own and own / self.floor_ms


@dataclass
class Record:
    card: str
    seed: int
    rate: float  # FLOP/s of a large bfloat16 product
    bandwidth: float  # bytes/s of a copy
    ours: list[str]
    rows: list[Row] = field(default_factory=list)

    def add(self, row: Row) -> None:
        work, backward = row.work, row.which == "bwd"
        products = work.flops(backward) / (self.rate * (2 if work.fp8 else 1))
        row.floor_ms = max(products, work.bytes_moved(backward) / self.bandwidth) * 1e3
        self.rows.append(row)

    def save(self, path: Path) -> None:
        rows = [vars(row) | {"work": vars(row.work)} for row in self.rows]
        path.write_text(json.dumps(vars(self) | {"rows": rows}))

    @staticmethod
    def load(path: Path) -> Record:
        fields = json.loads(path.read_text())
        for row in fields["rows"]:
            lengths = {side: tuple(row["work"][side]) for side in ("q_lengths", "k_lengths")}
            row["work"] = Workload(**row["work"] | lengths)
        return Record(**fields | {"rows": [Row(**row) for row in fields["rows"]]})
