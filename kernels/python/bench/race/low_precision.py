"""Checks and times FP8 attention at 16k tokens beside bf16's, and the quantisers beside a copy.

python3 low_precision.py [FOLDER]

FOLDER may hold candidates: bundles of `hopper_fp8::<e4m3, Plain>`, to run beside ours.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from timing import milliseconds
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import tlx_kernels
from tlx_kernels._quantise import Rounding, quantise
from tlx_kernels.selftest import _fp8_checks as checks
from tlx_kernels.selftest import _fp8_reference as narrow
from tlx_kernels.selftest import _reference

TOKENS, WIDTH, ROUNDS = 16384, 2048, 5
SAMPLE = slice(0, TOKENS, 61)

Calls = dict[str, Callable[[], object]]


def cudnn(*qkv: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in qkv)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def attend(kernel: tlx_kernels.Kernel | None, pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    (q, of_q), (k, of_k), (v, of_v) = pairs
    with tlx_kernels.tuning(forward_kernel=kernel):
        return tlx_kernels.fp8_attention(q, k, v, q_descale=of_q, k_descale=of_k, v_descale=of_v)


def exact(pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Of the sampled rows of the last head."""
    q, k, v = (
        data[0, :, -1:].double() * narrow.expand_fp8(scales[0, -1:], 0, data[0, :, -1:])
        for data, scales in pairs
    )
    return _reference.dense(q[SAMPLE], k, v)[0]


def race_attention(head_dim: int, candidates: dict[str, tlx_kernels.Kernel]) -> bool:
    """The error is a share of the output, on normal data. The drift is the mean error on positive
    values, whose sums Hopper's tensor cores shorten most."""
    shape = (1, TOKENS, WIDTH // head_dim, head_dim)
    wide = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in "qkv"]
    pairs = [tlx_kernels.quantise_fp8(x, centre=False) for x in wide]
    positive = [*pairs[:2], tlx_kernels.quantise_fp8(wide[2] + 4, centre=False)]
    wanted, wanted_positive = exact(pairs), exact(positive)
    calls: Calls = {
        "cuDNN, bf16": partial(cudnn, *wide),
        "ours, bf16": partial(tlx_kernels.flash_attn_func, wide[0], wide[1], wide[2]),
        "ours, FP8 from bf16": partial(tlx_kernels.fp8_attention, wide[0], wide[1], wide[2]),
    }
    notes, is_right = {}, True
    suiting = {name: it for name, it in candidates.items() if it.constants["head_dim"] == head_dim}
    for name, kernel in {"ours, FP8": None, **suiting}.items():
        calls[name] = partial(attend, kernel, pairs)
        out = attend(kernel, pairs)
        error = ((out[0, SAMPLE, -1:] - wanted).norm() / wanted.norm()).item()
        drift = (attend(kernel, positive)[0, SAMPLE, -1:] / wanted_positive - 1).mean().item()
        passes = error < 0.04 and bool(out.isfinite().all())
        notes[name] = f"error {error:.4f}, drift {drift:+.4f}{'' if passes else ', WRONG'}"
        is_right &= passes
    times = milliseconds(calls, ROUNDS)
    print(f"Head dim {head_dim}: ms, TFLOP/s, and the speed beside cuDNN's")
    for name, ms in times.items():
        rate, ratio = 4 * TOKENS**2 * WIDTH / ms / 1e9, times["cuDNN, bf16"] / ms
        print(f"  {name:36} {ms:6.3f} {rate:6.0f}  x{ratio:.3f}  {notes.get(name, '')}", flush=True)
    return is_right


def race_quantisers() -> bool:
    """A copy moves 4 bytes for each element, and a quantiser 3 and its scales."""
    x = torch.randn(8, TOKENS, WIDTH, device="cuda", dtype=torch.bfloat16)
    calls: Calls = {"copy": partial(torch.empty_like(x).copy_, x)}
    side, shares = checks.Batch([300, 0, 1000], 2, True), checks.Shares()
    for head_dim in (64, 128, 256):
        for seed in (None, 0):
            name = f"FP8, head dim {head_dim}{'' if seed is None else ', rotated'}"
            heads = x.view(8, TOKENS, -1, head_dim)
            calls[name] = partial(tlx_kernels.quantise_fp8, heads, rotation_seed=seed)
            sample = side.random(head_dim, "cuda", spread=8)
            shares[name] = max(checks.check_fp8_quantiser(side, sample, seed=seed).values())
    found = checks.check_mx_quantiser(side, side.random(128, "cuda", spread=8))
    for axis in found:
        heads = x.view(8, TOKENS, -1, 128)
        calls[f"MXFP8, {axis}"] = partial(quantise, [heads], Rounding(along=axis))
        shares[f"MXFP8, {axis}"] = found[axis]
    times = milliseconds(calls, 3)
    print("Quantisers: ms, GB/s, and that as a share of the copy's")
    for name, ms in times.items():
        rate = (4 if name == "copy" else 3) * x.numel() / ms / 1e6
        share, verdict = rate / (4 * x.numel() / times["copy"] / 1e6), shares.get(name, 0) <= 1
        print(f"  {name:36} {ms:6.3f} {rate:6.0f}  {share:4.0%}  {'' if verdict else 'WRONG'}")
    return all(share <= 1 for share in shares.values())


def main() -> int:
    paths = [path for folder in sys.argv[1:] for path in sorted(Path(folder).glob("*.tlx"))]
    candidates = {path.stem: tlx_kernels.load(path) for path in paths}
    print(torch.cuda.get_device_name())
    verdicts = [race_attention(head_dim, candidates) for head_dim in (128, 256)]
    return 0 if all([*verdicts, race_quantisers()]) else 1


if __name__ == "__main__":
    sys.exit(main())
