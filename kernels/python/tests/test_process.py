"""Simulations get on with the rest of a process: its signals, its forks and its memory."""

import contextvars
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import bundles
import pytest
import torch

import tlx_kernels

pytestmark = pytest.mark.usefixtures("simulator")


def wait_until_set(flag: torch.Tensor) -> None:
    deadline = time.monotonic() + 60
    while not flag.item():
        assert time.monotonic() < deadline, "the simulation did not start"
        time.sleep(0.001)


class AlarmError(Exception):
    pass


def raise_alarm(*_: object) -> None:
    raise AlarmError


@pytest.mark.parametrize(
    ("handler", "raised"),
    [(signal.default_int_handler, KeyboardInterrupt), (raise_alarm, AlarmError)],
)
def test_a_signal_ends_a_simulation_at_once(tmp_path: Path, handler, raised) -> None:
    kernel, x, y = tlx_kernels.load(bundles.axpy(tmp_path)), torch.ones(1), torch.zeros(1)
    sent = []

    def press_ctrl_c() -> None:
        wait_until_set(y)
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, handler)
    try:
        threading.Thread(target=press_ctrl_c).start()
        with pytest.raises(raised):
            kernel(5_000_000, x=x, y=y, a=1, n=1)
    finally:
        signal.signal(signal.SIGINT, before)
    assert time.monotonic() - sent[0] < 2
    kernel(1, x=x, y=y, a=1, n=1)
    assert y.item() == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_during_a_simulation_does_not_hang(tmp_path: Path) -> None:
    kernel, x, y = tlx_kernels.load(bundles.axpy(tmp_path)), torch.ones(1), torch.zeros(1)
    children = []

    def child() -> None:
        with pytest.raises(RuntimeError, match="forked while another thread"):
            kernel(1, x=x, y=y, a=1, n=1)
        with tlx_kernels.simulate("sm_90a"):
            kernel(1, x=x, y=y, a=1, n=1)
        assert y.item() == 2

    def fork() -> None:
        wait_until_set(y)
        if (pid := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                child()
                os._exit(0)
            finally:
                os._exit(1)
        children.append(pid)
        os.kill(os.getpid(), signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, raise_alarm)
    try:
        # The copy of the context shares the simulated card.
        threading.Thread(target=contextvars.copy_context().run, args=[fork]).start()
        with pytest.raises(AlarmError):
            kernel(5_000_000, x=x, y=y, a=1, n=1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert os.waitpid(children[0], 0)[1] == 0


LOADS = """
import sys, torch, tlx_kernels

def resident_bytes(loads):
    for _ in range(loads):
        tlx_kernels.load(sys.argv[1:])(1, x=x, y=y, a=1, n=1)
    return int(open("/proc/self/status").read().split("VmRSS:")[1].split()[0]) * 1024

x, y = torch.ones(1), torch.zeros(1)
with tlx_kernels.simulate("sm_90a"):
    print(resident_bytes(100), resident_bytes(3000), int(y))
"""


def test_dropped_kernels_are_forgotten(tmp_path: Path) -> None:
    # What other tests have freed would hide the growth.
    command = [sys.executable, "-c", LOADS, *map(str, bundles.axpy(tmp_path))]
    before, after, launches = map(int, subprocess.check_output(command).split())
    assert launches == 3100
    assert after - before < 2 << 20
