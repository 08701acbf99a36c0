"""Checks two-stage sparse attention at a ratio of 0.5, and times it beside our dense attention.

python3 sparse.py [--all]

`--all` also times stage two alone, and the backward passes.
"""

import sys
from collections.abc import Callable
from functools import partial

import torch
from timing import milliseconds
from torch import Tensor

from tlx_kernels import block_sparse_attention, flash_attn_func, select_blocks, two_stage_attention
from tlx_kernels.selftest._reference import compare
from tlx_kernels.selftest._sparse_reference import block_scores, sparse

TOKENS, HEADS, DIM, RATIO, GOAL = 16384, 16, 128, 0.5, 1.5


def check(q: Tensor, k: Tensor, v: Tensor) -> None:
    mask, scores = select_blocks(q, k, RATIO), block_scores(q, k)
    assert (mask.sum(-1) == RATIO * mask.shape[-1]).all()
    # Among so many rows, some have two scores that float32 cannot tell apart.
    lowest_kept = scores.masked_fill(~mask, torch.inf).amin(-1)
    assert (scores.masked_fill(mask, -torch.inf).amax(-1) <= lowest_kept + 1e-6).all()

    # The last queries of one head, as the reference holds all their scores.
    out = two_stage_attention(q, k, v, RATIO)[-1:, -1024:, -1:]
    inputs = (q[-1:, -1024:, -1:], k[-1:, :, -1:], v[-1:, :, -1:])
    shares = compare(lambda *_: (out,), lambda *qkv: sparse(mask[-1:, -1:, -8:])(*qkv)[:1], inputs)
    assert shares["out"] <= 1, shares
    assert two_stage_attention(q, k, v, 1.0).equal(flash_attn_func(q, k, v))


def backward(attend: Callable[..., Tensor], *inputs: Tensor) -> Callable[[], object]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = attend(*leaves)
    return partial(torch.autograd.grad, out, leaves, torch.randn_like(out), retain_graph=True)


def race(length: int, both_ways: bool) -> bool:
    shape = (TOKENS // length, length, HEADS, DIM)
    q, k, v = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(3))
    check(q, k, v)
    two_stage = partial(two_stage_attention, ratio=RATIO)
    calls: dict[str, Callable[[], object]] = {
        "dense": partial(flash_attn_func, q, k, v),
        "both stages": partial(two_stage, q, k, v),
        "stage one": partial(select_blocks, q, k, RATIO),
    }
    if both_ways:
        mask = select_blocks(q, k, RATIO)
        calls["stage two"] = partial(block_sparse_attention, q, k, v, mask)
        calls["dense backward"] = backward(flash_attn_func, q, k, v)
        calls["sparse backward"] = backward(two_stage, q, k, v)
    times = milliseconds(calls)
    gain = times["dense"] / times["both stages"]
    print(f"{length} tokens: x{gain:.2f};", ", ".join(f"{n} {t:.3f} ms" for n, t in times.items()))
    return gain >= GOAL


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    sys.exit(not all([race(length, "--all" in sys.argv) for length in (4096, 16384)]))
