"""The errors of FP8 and MXFP8 attention against float64, as tables for the manual.

python3 accuracy.py [ARCH]

It runs on the GPU, or on a simulated ARCH such as sm_100a. MXFP8 needs Blackwell.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

import tlx_kernels
from tlx_kernels.selftest import _fp8_reference as narrow
from tlx_kernels.selftest import _reference

QUERIES, KEYS, HEAD_DIM, DRAWS = 1024, 8192, 128, 3

Draw = Callable[[tuple[int, ...]], Tensor]


def per_tensor(x: Tensor, dtype: torch.dtype = narrow.E4M3) -> tuple[Tensor, Tensor]:
    scale = x.float().abs().max() / torch.finfo(dtype).max
    return narrow.rounded(x.float() / scale, dtype).to(dtype), scale


def baseline(*qkv: Tensor) -> Tensor:
    """Per-tensor `e4m3` inputs, with products summed in float32 and the softmax held in float16."""
    q, k, v = (data.float() * scale for data, scale in map(per_tensor, qkv))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * HEAD_DIM**-0.5
    weights = scores.half().float().softmax(-1).half().float()
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def outputs(q: Tensor, k: Tensor, v: Tensor, has_mx: bool) -> dict[str, Tensor]:
    def with_one_scale(dtype: torch.dtype) -> Tensor:
        (a, of_a), (b, of_b), (c, of_c) = (per_tensor(x, dtype) for x in (q, k, v))
        return tlx_kernels.fp8_attention(a, b, c, q_descale=of_a, k_descale=of_b, v_descale=of_c)

    return {
        "the baseline": baseline(q, k, v),
        "`e5m2`, a scale for each tensor": with_one_scale(torch.float8_e5m2),
        "`e4m3`, a scale for each tensor": with_one_scale(narrow.E4M3),
        "`e4m3`, block scales": tlx_kernels.fp8_attention(q, k, v, incoherent=False),
        "`e4m3`, block scales, rotated": tlx_kernels.fp8_attention(q, k, v),
    } | ({"MXFP8": tlx_kernels.mxfp8_attention(q, k, v)} if has_mx else {})


def forward_errors(
    draw: Draw, queries: int, seeds: range, device: str, has_mx: bool
) -> dict[str, float]:
    squares: dict[str, float] = defaultdict(float)
    for seed in seeds:
        torch.manual_seed(seed)
        q, k, v = (draw((1, rows, 1, HEAD_DIM)).to(device) for rows in (queries, KEYS, KEYS))
        exact = _reference.dense(q.double(), k.double(), v.double())[0]
        for name, out in {"zeros": 0 * exact, **outputs(q, k, v, has_mx)}.items():
            squares[name] += narrow.distance(out, exact) ** 2 / len(seeds)
    return {name: mean**0.5 for name, mean in squares.items()}


def gradient_errors(draw: Draw, device: str) -> list[float]:
    """As shares of each gradient, for causal self-attention."""
    torch.manual_seed(0)
    *inputs, dout = (draw((1, QUERIES, 1, HEAD_DIM)).to(device) for _ in range(4))
    q, k, v = (x.requires_grad_() for x in inputs)
    found = torch.autograd.grad(tlx_kernels.mxfp8_attention(q, k, v, causal=True), inputs, dout)
    wide = [x.detach().double().requires_grad_() for x in inputs]
    out = _reference.dense(wide[0], wide[1], wide[2], causal=True)[0]
    exact = torch.autograd.grad(out, wide, dout.double())
    return [((a - b).norm() / b.norm()).item() for a, b in zip(found, exact, strict=True)]


def report(device: str, has_mx: bool) -> None:
    draws: dict[str, Draw] = {
        "normal": lambda shape: torch.randn(shape).bfloat16(),
        "outliers": narrow.with_outliers,
    }
    normal = forward_errors(draws["normal"], QUERIES // 4, range(1), device, has_mx)
    outliers = forward_errors(draws["outliers"], QUERIES, range(DRAWS), device, has_mx)
    print("| Output | Normal | Outliers | The baseline's over that |\n|---|--:|--:|--:|")
    for name, error in outliers.items():
        ratio = outliers["the baseline"] / error
        print(f"| {name} | {normal[name]:.5f} | {error:.4f} | {ratio:.2f} |")
    if has_mx:
        print("\n| MXFP8's gradients | `dq` | `dk` | `dv` |\n|---|--:|--:|--:|")
        for name, draw in draws.items():
            print(f"| {name} |", *(f"{error:.1%} |" for error in gradient_errors(draw, device)))


if __name__ == "__main__":
    arch = sys.argv[1] if sys.argv[1:] else None
    with tlx_kernels.simulate(arch) if arch else nullcontext():
        is_hopper = arch == "sm_90a" if arch else torch.cuda.get_device_capability()[0] == 9
        report("cpu" if arch else "cuda", not is_hopper)
