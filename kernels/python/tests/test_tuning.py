"""Which choices are in force, as blocks of `tuning` begin and end."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import pytest
import torch

from tlx_kernels import flash_attn_func, tuning
from tlx_kernels._native import Tuning

in_force = Tuning.in_force
DEFAULT = in_force()


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
def test_no_choice_outlives_its_block(order: tuple[int, ...]) -> None:
    blocks = [tuning(backward_ctas=number) for number in range(3)]
    with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(1) as b, ThreadPoolExecutor(1) as c:
        threads = dict(enumerate([a, b, c]))
        for number, thread in threads.items():
            thread.submit(blocks[number].__enter__).result()
        for leaving in order:
            # A thread with no block of its own, such as autograd's, follows the latest.
            assert in_force().backward_ctas == max(threads)
            for number, thread in threads.items():
                assert thread.submit(in_force).result().backward_ctas == number
            threads.pop(leaving).submit(blocks[leaving].__exit__, None, None, None).result()
    assert in_force() is DEFAULT


def test_a_fork_keeps_only_its_own_threads_blocks() -> None:
    block = tuning(scheduler="counter")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(block.__enter__).result()
        if (child := os.fork()) == 0:
            os._exit(in_force() is not DEFAULT)
        thread.submit(block.__exit__, None, None, None).result()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.usefixtures("simulator")
def test_a_graph_keeps_no_choice_and_ignores_none() -> None:
    x = torch.zeros(1, 3, 1, 64, dtype=torch.bfloat16)

    def within() -> torch.Tensor:
        with tuning(scheduler="fastest"):
            return flash_attn_func(x, x, x)

    torch.compiler.reset()
    around = torch.compile(flash_attn_func, fullgraph=True, backend="aot_eager")
    with tuning(scheduler="fastest"), pytest.raises(ValueError, match="`scheduler`"):
        around(x, x, x)
    with pytest.raises(ValueError, match="`scheduler`"):
        torch.compile(within, backend="aot_eager")()
    assert around(x, x, x).equal(x)
