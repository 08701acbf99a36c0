"""FlashAttention-3, from the library that `prepare` takes out of xformers."""

import ctypes
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from inputs import offsets
from passes import Attend
from timing import Fastest
from torch import Tensor
from workloads import Workload


@cache
def is_loaded() -> bool:
    spec = find_spec("fa3_library")
    if spec is None or torch.cuda.get_device_capability()[0] != 9:
        return False
    [folder] = map(Path, spec.submodule_search_locations or [])
    from cudnn_graphs import find_runtime

    find_runtime()  # before there is a second
    ctypes.CDLL(str(folder / "libcudart.so.12"))
    torch.ops.load_library(str(folder / "_C.so"))  # type: ignore[no-untyped-call]
    return True


def attention(work: Workload) -> tuple[Attend, Fastest]:
    """And its forward pass's choice: whole keys, as by default, or as many splits as it likes."""
    operators = torch.ops.flash_attn_3
    options: dict[str, Any] = {"softmax_scale": work.head_dim**-0.5, "is_causal": work.causal}
    if work.window_left is not None:
        options |= {"window_size_left": work.window_left, "window_size_right": 0}
    if work.is_packed:
        for side, lengths in zip("qk", work.segments(), strict=True):
            options |= {f"cu_seqlens_{side}": offsets(lengths), f"max_seqlen_{side}": max(lengths)}
    launch = Fastest([partial(operators.fwd, num_splits=it, **options) for it in (1, 0)])

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *qkv: Tensor) -> Tensor:  # noqa: ANN401
            results: list[Tensor] = launch(*(tensor.detach() for tensor in qkv))
            ctx.save_for_backward(*qkv, *results[:2])
            return results[0]

        @staticmethod
        def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, ...]:  # noqa: ANN401
            saved = ctx.saved_tensors
            gradients = tuple(torch.empty_like(tensor) for tensor in saved[:3])
            operators.bwd(dout, *saved, *gradients, deterministic=work.deterministic, **options)
            return gradients

    return Function.apply, launch
