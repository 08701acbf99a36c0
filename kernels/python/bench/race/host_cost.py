"""Times what an eager call of each function costs the host, beside PyTorch's own attention.

python3 host_cost.py [FOLDER]

FOLDER has the kernels of the manual's variant `decay`, which is then timed too. They must
have been built with ptxas, or the driver compiles them within the first call.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

import tlx_kernels as tlx

BURSTS, CALLS = 30, 100
ROWS, HEADS, HEAD_DIM = 128, 4, 128

Calls = dict[str, Callable[[], object]]


def microseconds(call: Callable[[], object]) -> float:
    """Of one call in a burst, which is too short to fill the GPU's queue."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def leaf(device: str, *outer: int) -> torch.Tensor:
    return torch.randn(*outer, HEADS, HEAD_DIM, device=device).bfloat16().requires_grad_()


def with_autograd(device: str, variant_folder: str | None) -> Calls:
    dense = [leaf(device, 1, ROWS) for _ in "qkv"]
    jagged = q, k, v = [leaf(device, ROWS) for _ in "qkv"]
    offsets = torch.tensor([0, ROWS], device=device).int()
    lengths, slopes = (offsets, offsets, ROWS, ROWS), torch.ones(HEADS, device=device)
    kv, qkv = leaf(device, ROWS, 2), leaf(device, ROWS, 3)
    mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)

    def causal(function: Callable[..., object], *inputs: object, **options: object) -> Any:  # noqa: ANN401
        return partial(function, *inputs, causal=True, **options)

    attend, windows = causal(tlx.flash_attn_func, *dense), count(ROWS)
    calls = {
        "flash_attn_func": attend,
        "  with softcap": causal(tlx.flash_attn_func, *dense, softcap=30.0),
        "  with alibi_slopes": causal(tlx.flash_attn_func, *dense, alibi_slopes=slopes),
        "  never repeated": lambda: attend(window_size=(next(windows), 0)),
        "flash_attn_kvpacked_func": causal(tlx.flash_attn_kvpacked_func, dense[0], kv[None]),
        "flash_attn_qkvpacked_func": causal(tlx.flash_attn_qkvpacked_func, qkv[None]),
        "flash_attn_varlen_func": causal(tlx.flash_attn_varlen_func, *jagged, *lengths),
        "flash_attn_varlen_kvpacked_func": causal(
            tlx.flash_attn_varlen_kvpacked_func, jagged[0], kv, *lengths
        ),
        "flash_attn_varlen_qkvpacked_func": causal(
            tlx.flash_attn_varlen_qkvpacked_func, qkv, offsets, ROWS
        ),
        "jagged_flash_attention": partial(tlx.jagged_flash_attention, q, k, v, *lengths),
        "block_attention": causal(tlx.block_attention, *jagged, offsets),
        "block_attention_qkvpacked": causal(tlx.block_attention_qkvpacked, qkv, offsets),
        "block_sparse_attention": causal(tlx.block_sparse_attention, *dense, mask),
    }
    if variant_folder is not None:
        decay = tlx.load_variant(variant_folder, "decay")
        calls["a variant"] = causal(decay, *(x[..., :64] for x in dense), rates=slopes)
    return calls


def without_autograd(device: str, has_mxfp8: bool) -> Calls:
    """Centring would launch more kernels, as would attention on inputs that it must round."""
    x = leaf(device, 1, ROWS).detach()
    fp8, mxfp8 = (partial(it, x, centre=False) for it in (tlx.quantise_fp8, tlx.quantise_mxfp8))

    def on_rounded(function: Callable[..., object], *pairs: Any) -> Any:  # noqa: ANN401
        descales = {f"{name}_descale": pair[1] for name, pair in zip("qkv", pairs, strict=True)}
        return partial(function, *(pair[0] for pair in pairs), causal=True, **descales)

    calls: Calls = {"quantise_fp8": fp8, "quantise_mxfp8": mxfp8}
    calls["fp8_attention"] = on_rounded(tlx.fp8_attention, fp8(), fp8(), fp8())
    if has_mxfp8:
        values = tlx.quantise_mxfp8(x, along="sequence")
        calls["mxfp8_attention"] = on_rounded(tlx.mxfp8_attention, mxfp8(), mxfp8(), values)
    return calls


def main() -> None:
    q, k, v = (leaf("cuda", 1, ROWS).transpose(1, 2) for _ in "qkv")
    sdpa = partial(scaled_dot_product_attention, q, k, v, is_causal=True)
    learning = with_autograd("cuda", sys.argv[1] if len(sys.argv) > 1 else None)
    print(f"The first call: {first_seconds(learning['flash_attn_func']):.3f} s")
    others = without_autograd("cuda", has_mxfp8=torch.cuda.get_device_capability()[0] == 10)
    for training, calls in (False, learning | others), (True, learning):
        print(f"With{'out' * (not training)} autograd, in us: ours, SDPA; and the first call in s")
        for name, ours in calls.items():
            with torch.set_grad_enabled(training):
                first = first_seconds(ours)
                bursts = [(microseconds(ours), microseconds(sdpa)) for _ in range(BURSTS)]
            our_time, their_time = map(statistics.median, zip(*bursts, strict=True))
            print(f"  {name:34} {our_time:5.1f} {their_time:5.1f} {first:6.3f}")


def first_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
