"""Run a FlashAttention-4 case recorded by `fa4_aot`; needs only torch and apache-tvm-ffi."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import tvm_ffi
from torch import Tensor


@cache
def _kernel(path: Path) -> Callable[..., None]:
    # The libraries take the CUDA runtime from the process, where torch has loaded it.
    ctypes.CDLL("libcudart.so.13", mode=ctypes.RTLD_GLOBAL)
    kernel: Callable[..., None] = tvm_ffi.load_module(str(path))[path.stem]
    return kernel


class Replay:
    """One recorded case, bound to contiguous tensors of the recorded shapes.

    Dense tensors are (batch, seqlen, heads, head_dim) and varlen ones (total, heads, head_dim).
    Launches go to torch's current stream. Outputs and scratch are allocated once, so each call
    overwrites what the previous one returned.
    """

    def __init__(
        self,
        recording: str | Path,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dout: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
    ) -> None:
        plan = json.loads(Path(recording).read_text())
        gpu = torch.cuda.get_device_properties(q.device)
        target = (f"sm_{gpu.major}{gpu.minor}a", gpu.multi_processor_count)
        if target != (plan["arch"], plan["sm_count"]):
            raise ValueError(
                f"recorded for {plan['arch']} with {plan['sm_count']} SMs, not {target}"
            )

        given = dict(q=q, k=k, v=v, dout=dout, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
        storages: dict[int, Tensor] = {}
        for name, spec in plan["inputs"].items():
            tensor = given[name]
            wanted = (spec["shape"], getattr(torch, spec["dtype"]), q.device, True)
            if tensor is None or wanted != (
                list(tensor.shape),
                tensor.dtype,
                tensor.device,
                tensor.is_contiguous(),
            ):
                raise ValueError(
                    f"{name} must be contiguous {spec['dtype']} {spec['shape']} on {q.device}"
                )
            if name.startswith("cu_seqlens") and (
                tensor[0] != 0 or tensor.diff().tolist() != plan["case"][f"seqlen_{name[-1]}"]
            ):
                raise ValueError(f"{name} does not match the recorded lengths")
            storages[spec["storage"]] = tensor.detach().view(-1).view(torch.uint8)
        for index, size in enumerate(plan["storage_bytes"]):
            if index not in storages:
                storages[index] = torch.empty(size, dtype=torch.uint8, device=q.device)

        def view(spec: dict[str, Any]) -> Tensor:
            flat = storages[spec["storage"]].view(getattr(torch, spec["dtype"]))
            return flat[spec["offset"] :].as_strided(spec["shape"], spec["stride"])

        def decode(value: object) -> object:
            if isinstance(value, list):
                return tuple(decode(item) for item in value)
            return view(value) if isinstance(value, dict) else value

        def bind(step: dict[str, Any]) -> Callable[[], object]:
            if "zero" in step:
                return view(step["zero"]).zero_
            library = Path(recording).resolve().parent / "kernels" / f"{step['kernel']}.so"
            return partial(_kernel(library), *map(decode, step["args"]))

        self.outputs: dict[str, Tensor] = {name: view(s) for name, s in plan["outputs"].items()}
        self._forward = [bind(step) for step in plan["forward"]]
        self._backward = [bind(step) for step in plan["backward"]]
        self.has_backward = bool(self._backward)
        self._ran_forward = False

    def forward(self) -> Tensor:
        """Return out; a case recorded with a backward also fills `outputs["lse"]`."""
        for step in self._forward:
            step()
        self._ran_forward = True
        return self.outputs["out"]

    def backward(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return (dq, dk, dv) from the out and LSE of the latest `forward()`."""
        if not (self._backward and self._ran_forward):
            raise RuntimeError("backward() needs a case recorded with it and an earlier forward()")
        for step in self._backward:
            step()
        return self.outputs["dq"], self.outputs["dk"], self.outputs["dv"]
