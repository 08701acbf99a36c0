"""Checks every shipped kernel on this machine's GPU against float64, and writes a report.

Each kernel runs in a process of its own with a time limit, so one that hangs or faults spoils no
other. A pass's check also covers the small kernels that run before and after it. A kernel that the
library does not choose for any of its cases on this card is reported as not reached.
"""

import argparse
import multiprocessing
import os
import platform
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from fnmatch import fnmatch
from functools import partial
from multiprocessing import connection
from pathlib import Path

import torch

import tlx_kernels

from .. import _native
from ._checks import check

_COVERED = ("prepare", "finish", "pool", "select", "mark")
# A child's exit status, if all was right but other kernels did the work.
_NOT_REACHED = 77

# Children are forks of a process that has imported torch, but has not opened the GPU.
_PROCESSES = multiprocessing.get_context("forkserver")
# Starting a child polls all the others, which races with a thread that is joining one.
_REAPING = threading.Lock()


@contextmanager
def _card(simulated: str | None) -> Iterator[tuple[torch.device, dict[str, _native.Shipped]]]:
    """Where tensors go, and each kernel that runs there."""
    device = torch.device("cpu") if simulated else torch.device("cuda", 0)
    with tlx_kernels.simulate(simulated) if simulated else nullcontext():
        shipped = _native.shipped_kernels(torch.empty(1, device=device))
        yield device, {kernel.name: kernel for kernel in shipped}


def _check_as_child(name: str, simulated: str | None, log: str) -> None:
    with open(log, "a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    with _card(simulated) as (device, shipped):
        try:
            if not check(shipped[name], device):
                sys.exit(1)
        finally:
            _native.explain_traps()
    with _card(simulated) as (_, shipped):
        sys.exit(0 if shipped[name].has_run else _NOT_REACHED)


def _check_apart(name: str, arguments: argparse.Namespace) -> tuple[str, str]:
    """The kernel's verdict, and its part of the report."""
    with tempfile.NamedTemporaryFile("r") as log:
        child = _PROCESSES.Process(
            target=_check_as_child, args=(name, arguments.simulate, log.name)
        )
        with _REAPING:
            child.start()
        has_ended = bool(connection.wait([child.sentinel], arguments.limit))
        if not has_ended:
            child.kill()
        with _REAPING:
            child.join()
        verdicts: dict[int | None, str] = {0: "passed", _NOT_REACHED: "not reached"}
        verdict = verdicts.get(child.exitcode, f"FAILED with status {child.exitcode}")
        if not has_ended:
            verdict = f"FAILED: no end within {arguments.limit:g} s"
        lines = "".join(f"    {line}\n" for line in log.read().splitlines())
    print(f"{name}: {verdict}", flush=True)
    return verdict, f"{name}: {verdict}\n{lines}"


def _machine(device: torch.device, simulated: str | None) -> str:
    lines = [
        f"tlx_kernels {_native.version()}, torch {torch.__version__}",
        f"Python {platform.python_version()} on {platform.platform()}",
    ]
    if simulated:
        lines.append(f"The simulated {simulated}")
    else:
        card, driver = torch.cuda.get_device_properties(device), Path("/proc/driver/nvidia/version")
        lines.append(f"{card.name}, {card.major}.{card.minor}, {card.multi_processor_count} SMs")
        lines += driver.read_text().splitlines()[:1] if driver.exists() else []
    lines += [f"{name}={value}" for name, value in os.environ.items() if name.startswith("TLX_")]
    lines.append("Each figure is an error against float64, as a share of what is allowed.")
    return "\n".join(lines) + "\n"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m tlx_kernels.selftest", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="of the kernels' names")
    parser.add_argument("--report", type=Path, default=Path("tlx-selftest.txt"))
    parser.add_argument("--limit", type=float, default=120, help="seconds for each kernel")
    parser.add_argument("--jobs", type=int, default=4, help="kernels to check at once")
    parser.add_argument("--simulate", metavar="ARCH", help="use the simulator, such as sm_100a")
    return parser


def main(words: list[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(words)
    if not arguments.simulate and not torch.cuda.is_available():
        parser.error("torch sees no GPU; `--simulate sm_100a` needs none")
    _PROCESSES.set_forkserver_preload(["tlx_kernels.selftest._checks"])
    device = torch.device("cpu") if arguments.simulate else torch.device("cuda", 0)
    # This process leaves the GPU unopened, since that may admit only one at a time.
    arch = arguments.simulate or "sm_{}{}a".format(*torch.cuda.get_device_capability(device))
    try:
        with _card(arch) as (_, shipped):
            passes = [name for name, kernel in shipped.items() if kernel.role not in _COVERED]
    except ValueError as error:
        parser.error(str(error))
    for pattern in arguments.patterns:
        if not any(fnmatch(name, pattern) for name in passes):
            parser.error(f"no shipped kernel matches {pattern}")
    names = [name for name in passes if any(fnmatch(name, it) for it in arguments.patterns)]
    with ThreadPoolExecutor(max(arguments.jobs, 1)) as pool:
        results = list(pool.map(partial(_check_apart, arguments=arguments), names))
    verdicts = [verdict for verdict, _ in results]
    passed, missed = verdicts.count("passed"), verdicts.count("not reached")
    summary = f"{passed} of {len(names)} kernels passed" + f", {missed} not reached" * bool(missed)
    parts = [f"{summary}\n{_machine(device, arguments.simulate)}", *(text for _, text in results)]
    arguments.report.write_text("\n".join(parts))
    print(f"{summary}. The report is in {arguments.report}")
    return 0 if passed + missed == len(names) else 1
