"""Turns the race's results into the manual's table and chart.

python3 report.py chart.svg race.json [more.json ...]
"""

import statistics
import sys
from collections import defaultdict
from pathlib import Path

from results import PASSES, PEER_TITLES, Record, Row

COLOURS = {"fwd": "#2a78d6", "bwd": "#e8833a"}

Results = dict[str, dict[str, Row]]
"""By workload and pass."""


def ratio(row: Row) -> float:
    if (value := row.ratio("ours")) is None:
        raise SystemExit(f"{row.title} lacks a right result of ours, or of any peer")
    return value


def table(results: Results) -> str:
    lines = ["| Workload | Forward | Best peer | Ratio | Backward | Best peer | Ratio |"]
    lines.append("|---" + "|--:" * 6 + "|")
    for kind in sorted(
        {name.split("/")[0] for name in results}, key=("dense", "jagged", "block").index
    ):
        own = {name: rows for name, rows in results.items() if name.startswith(kind)}
        for name, rows in own.items():
            cells = [f"`{name}`"]
            for row in map(rows.__getitem__, PASSES):
                speed, peer = ratio(row), str(row.best_peer())
                cells += [f"{row.ms['ours']:.3f}", f"{PEER_TITLES[peer]} {row.ms[peer]:.3f}"]
                cells.append(f"{speed:.2f}")
            lines.append(f"| {' | '.join(cells)} |")
        means = (statistics.geometric_mean(ratio(it[p]) for it in own.values()) for p in PASSES)
        lines.append(f"| geometric mean |{''.join(f' | | **{mean:.2f}** |' for mean in means)}")
    return "\n".join(lines)


def chart(results: Results, card: str) -> str:
    """Of the dense and the jagged workloads. The block ones would dwarf them."""
    shown = {name: rows for name, rows in results.items() if not name.startswith("block")}
    left, unit, top, pitch = 170, 260, 34, 22
    height = top + pitch * len(shown) + 8
    legend = ", ".join(f'<tspan fill="{COLOURS[p]}">{name}</tspan>' for p, name in PASSES.items())
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{height}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="{left}" y="20">Speed over the best peer, on an {card}: {legend}</text>',
    ]
    for index, (name, rows) in enumerate(sorted(shown.items(), key=lambda it: it[0][0])):
        y = top + pitch * index
        parts.append(f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{name}</text>')
        for at, which in zip((y, y + 9), PASSES, strict=True):
            value = ratio(rows[which])
            parts.append(
                f'<rect x="{left}" y="{at}" width="{value * unit:.0f}" height="8" '
                f'fill="{COLOURS[which]}"/><text x="{left + max(value, 1) * unit + 4:.0f}" '
                f'y="{at + 8}" font-size="9">{value:.2f}</text>'
            )
    parts.append(f'<path d="M{left + unit} {top - 4}V{height - 6}" stroke="black"/></svg>\n')
    return "\n".join(parts)


if __name__ == "__main__":
    runs = [Record.load(Path(path)) for path in sys.argv[2:]]
    results: Results = defaultdict(dict)
    for row in (row for run in runs for row in run.rows):
        results[row.work.name][row.which] = row
    Path(sys.argv[1]).write_text(chart(results, runs[0].card))
    print(table(results))
