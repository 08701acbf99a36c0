"""Many launches of random shapes, from two threads on streams of their own.

It measures the whole GPU's memory, so nothing else may run there.
"""

import random
import resource
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate

import torch
from conftest import needs_gpu

from tlx_kernels import (
    Variant,
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    tuning,
)
from tlx_kernels.selftest._reference import dense

# Each has a forward and a backward pass, or is a call on a cache.
PROBLEMS, WARM_UP = 2500, 250


def error_of_a_problem(draw: random.Random) -> torch.Tensor:
    """The worst relative error of a result against float32, left on the GPU."""
    lengths = [[draw.randint(8, 300) for _ in range(3)] for _ in "qk"]
    dtype, causal = draw.choice([torch.bfloat16, torch.float16]), draw.random() < 0.5
    kv_heads, head_dim = draw.randint(1, 3), 8 * draw.randint(2, 32)
    q_at, k_at = (torch.tensor([0, *accumulate(side)], dtype=torch.int32) for side in lengths)
    make = partial(torch.randn, dtype=dtype, device="cuda", requires_grad=True)
    q = make(q_at[-1], kv_heads * draw.randint(1, 2), head_dim)
    k, v = (make(k_at[-1], kv_heads, head_dim) for _ in "kv")
    offsets = [at.pin_memory().cuda(non_blocking=True) for at in (q_at, k_at)]
    settings = {"causal": causal, "deterministic": draw.random() < 0.25}
    softcap, splits = draw.choice([0.0, 0.0, 9.0]), draw.choice([None, None, 2, 3])
    mask = torch.rand(300, 300, device="cuda") < 0.8 if draw.random() < 0.25 else None
    with tuning(splits=splits):
        out = flash_attn_varlen_func(
            q, k, v, *offsets, 0, 0, softcap=softcap, mask=mask, **settings
        )
    dout = torch.randn_like(q)
    found = [out, *torch.autograd.grad(out, (q, k, v), dout)]

    at = draw.randrange(3)
    parts = [slice(side[at], side[at + 1]) for side in (q_at.tolist(), k_at.tolist())]
    parts = [parts[0], parts[0], parts[1], parts[1]]
    inputs = [
        x[it].detach().float().requires_grad_() for x, it in zip((q, k, v), parts[1:], strict=True)
    ]
    visible = None if mask is None else mask[: lengths[0][at], : lengths[1][at]]
    exact = dense(*inputs, causal=causal, softcap=softcap, visible=visible)[0]
    exact = [exact, *torch.autograd.grad(exact, inputs, dout[parts[0]].float())]
    errors = [(x[it] - y).norm() / y.norm() for x, it, y in zip(found, parts, exact, strict=True)]
    return torch.stack(errors).detach().max()


def error_on_a_cache(draw: random.Random) -> torch.Tensor:
    """The same for the first sequence of a call on shuffled pages."""
    page, keys = draw.choice([1, 16, 64]), [draw.randint(8, 2048) for _ in range(3)]
    kv_heads, head_dim = draw.randint(1, 3), draw.choice([64, 128, 256])
    make = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    q = make(3, draw.choice([1, 4, 8]), kv_heads * draw.choice([1, 5, 32]), head_dim)
    pools = make(2, 3 * 2048 // page, page, kv_heads, head_dim)
    table = torch.randperm(pools.shape[1], dtype=torch.int32, device="cuda").view(3, -1)
    lengths = torch.tensor(keys, dtype=torch.int32).pin_memory().cuda(non_blocking=True)
    out = flash_attn_with_kvcache(q, *pools, cache_seqlens=lengths, block_table=table, causal=True)
    k, v = pools[:, table[0]].flatten(1, 2)[:, : keys[0]].float()
    exact = dense(q[0].float(), k, v, causal=True)[0]
    return (out[0] - exact).norm() / exact.norm()


def error_of_a_variant(draw: random.Random, decay: Variant) -> torch.Tensor:
    """The same for the how-to's variant, or for the bias that says the same."""
    length, heads = 8 * draw.randint(1, 40), draw.randint(1, 4)
    make = partial(torch.randn, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    inputs = [make(2, length, heads, 64) for _ in "qkv"]
    rates, places = torch.rand(heads, device="cuda"), torch.arange(length, device="cuda")
    bias = -rates[:, None, None] * ((places[:, None] - places).abs() + 1).log2()
    if draw.random() < 0.5:
        out = decay(*inputs, rates=rates)
    else:
        bias = bias.bfloat16()
        out = flash_attn_func(*inputs, bias=bias)
    wide, dout = [x.detach().float().requires_grad_() for x in inputs], torch.randn_like(out)
    exact = dense(*wide, bias=bias)[0]
    found = [out, *torch.autograd.grad(out, inputs, dout)]
    exact = [exact, *torch.autograd.grad(exact, wide, dout.float())]
    errors = [(x - y).norm() / y.norm() for x, y in zip(found, exact, strict=True)]
    return torch.stack(errors).detach().max()


def run(seed: int, stream: torch.cuda.Stream, problems: int, decay: Variant) -> float:
    draw, of_variant = random.Random(seed), partial(error_of_a_variant, decay=decay)
    with torch.cuda.stream(stream):
        worst = torch.zeros((), device="cuda")
        for _ in range(problems):
            error_of = draw.choice([error_on_a_cache, of_variant, *[error_of_a_problem] * 3])
            worst = worst.maximum(error_of(draw))
        return worst.item()


def memory() -> tuple[int, int, int]:
    """Bytes that tensors hold, that the GPU holds beside PyTorch's cache, and the host's peak."""
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    beside = total - free - torch.cuda.memory_reserved()
    return torch.cuda.memory_allocated(), beside, resource.getrusage(0).ru_maxrss * 1024


@needs_gpu
def test_gpu_ten_thousand_launches(decay: Variant) -> None:
    streams, used, errors = [torch.cuda.Stream(), torch.cuda.Stream()], [], []
    # Each thread keeps its stream, as cuBLAS takes a workspace for each pair of them.
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for seeds, problems in [((0, 1), WARM_UP), ((2, 3), PROBLEMS)]:
            each = zip((first, second), seeds, streams, strict=True)
            runs = [thread.submit(run, seed, it, problems, decay) for thread, seed, it in each]
            errors += [it.result() for it in runs]
            used.append(memory())
    growth = [after - before for before, after in zip(*used, strict=True)]
    print(f"worst error {max(errors):.4f}; growth in bytes {growth}")
    assert all(error < 0.01 for error in errors)
    assert growth[0] == 0
    # The reference's libraries go on loading kernels for new shapes.
    assert max(growth) < 32 << 20
