"""What the self-test runs on each kernel."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

import tlx_kernels

from .._native import Shipped
from . import _cases, _reference
from ._cache_checks import check_cache
from ._cases import Case, extents
from ._fp8_checks import check_kernel

# The roles that only a forward pass needs.
_FORWARD = ("forward", "forward_small", "forward_pair", "merge", "pack", "sink", "survey_forward")


def check(kernel: Shipped, device: torch.device) -> bool:
    """Prints a line for each case. It is begun before the launch, so a hang shows its place."""
    torch.manual_seed(0)
    dtype = torch.float16 if kernel.dtype == "f16" else torch.bfloat16
    if kernel.scaling:
        return _are_within(check_kernel(kernel, device, extents(device)))
    if kernel.cache or kernel.role == "prefill":
        return _are_within(check_cache(kernel, dtype, device))
    if kernel.role == "guard":
        return _reports_bad_offsets(device)
    if kernel.role == "sign":
        return _takes_a_negative_scale(device)
    # A survey takes any head dim, and the widest has tiles of its own.
    has_few_rows = kernel.role == "survey_backward" and kernel.constants["surveyed_rows"] < 128
    head_dim, value_dim = kernel.dims or [256 if has_few_rows else 128] * 2

    def passes(case: Case) -> bool:
        print(f"{case.name}:", end=" ", flush=True)
        shapes = (*case.queries, head_dim), (*case.keys, head_dim), (*case.keys, value_dim)
        inputs = [*(torch.randn(shape).to(device, dtype) for shape in shapes), *case.tables]
        inputs = [it.requires_grad_(kernel.role not in _FORWARD) for it in inputs]
        return _is_within(_reference.compare(case.ours, case.reference, inputs, case.softcap))

    return all([passes(case) for case in _cases_of(kernel, head_dim, dtype, device)])


def _cases_of(
    kernel: Shipped, head_dim: int, dtype: torch.dtype, device: torch.device
) -> Iterator[Case]:
    """Each comes under the tuning that it needs."""
    if kernel.is_sparse:
        yield from _cases.sparse_cases(2.0 if kernel.variant else 0.0, device)
    elif kernel.variant or kernel.role in ("sink", "sink_gradient"):
        yield from _cases.score_cases(kernel.variant or "sinks", dtype, device)
    elif kernel.block_rows:
        yield from _cases.block_cases(kernel.block_rows, head_dim, dtype, device)
    elif "teams" in kernel.constants:
        keys = kernel.constants["block_rows" if kernel.role == "forward" else "tile_rows"]
        yield from _cases.team_cases(keys, device)
    elif kernel.role in ("merge", "merge_backward"):
        yield from _cases.merge_cases(device)
    elif kernel.role in ("backward_short", "blank"):
        with tlx_kernels.tuning(scheduler="counter"):
            yield from _cases.few_keys_cases(device)
    else:
        for choices, deterministic in _ways(kernel):
            print(f"With {choices}{', deterministic' * deterministic}", flush=True)
            with tlx_kernels.tuning(**choices):
                yield from _cases.attention_cases(deterministic, device)


def _ways(kernel: Shipped) -> Iterator[tuple[dict[str, Any], bool]]:
    """The tunings of a plain pass, and whether each is deterministic."""
    is_pair = kernel.role.endswith("_pair")
    ctas = {f"{it}_ctas": 1 + (kernel.role == f"{it}_pair") for it in ("forward", "backward")}
    yield {"scheduler": "zigzag", **ctas}, False
    if kernel.constants.get("launch_control"):
        yield {"scheduler": "launch_control", **ctas}, False
    if not is_pair:
        yield {"scheduler": "counter", "splits": 2, **ctas}, False
    if not is_pair and kernel.role not in _FORWARD:
        yield {"scheduler": "counter", **ctas}, True


def _reports_bad_offsets(device: torch.device) -> bool:
    print("offsets that overrun:", end=" ", flush=True)
    x = torch.randn(40, 2, 64).to(device, torch.bfloat16)
    offsets = torch.tensor([0, 9, 41], device=device).int()
    out = tlx_kernels.flash_attn_varlen_func(x, x, x, offsets, offsets, 0, 0)
    try:
        tlx_kernels.synchronize()
    except ValueError as error:
        print(error, flush=True)
        return bool(out.isnan().all())
    print("WRONG: not reported", flush=True)
    return False


def _takes_a_negative_scale(device: torch.device) -> bool:
    print("a negative scale:", end=" ", flush=True)
    inputs = [torch.randn(2, 40, 2, 72).to(device, torch.bfloat16).requires_grad_() for _ in "qkv"]
    ours: Any = partial(tlx_kernels.flash_attn_func, softmax_scale=-0.1, return_lse=True)
    return _is_within(_reference.compare(ours, partial(_reference.dense, scale=-0.1), inputs, 0.0))


def _is_within(shares: dict[str, float], title: str = "") -> bool:
    is_right = all(share <= 1 for share in shares.values())
    errors = ", ".join(f"{result} {share:.2f}" for result, share in shares.items())
    print(title + (errors if is_right else f"WRONG: {errors}"), flush=True)
    return is_right


def _are_within(checks: Iterable[tuple[str, dict[str, float]]]) -> bool:
    return all([_is_within(shares, f"{title}: ") for title, shares in checks])
