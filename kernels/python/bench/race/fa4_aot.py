"""Compile FlashAttention-4 without a GPU and record the launches it would make.

FlashAttention-4's own host code runs on fake tensors, so it selects kernels, tiles and
scratch buffers exactly as it does on the target. The output directory holds
`kernels/*.so`, shared between cases, and one `<name>.json` per case for `fa4_replay`.

    python fa4_aot.py cases.json out_dir [--arch sm_100a] [--keep-ptx]
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from importlib.metadata import distribution, version
from pathlib import Path
from types import ModuleType
from typing import Any, cast
from unittest.mock import patch

import torch
from fa4_trace import Steps
from torch._subclasses.fake_tensor import FakeTensorMode

SM_COUNT = {"sm_90a": 132, "sm_100a": 148}  # H100 SXM and H200; B200
PACKAGES = ("flash-attn-4", "nvidia-cutlass-dsl", "quack-kernels", "apache-tvm-ffi")
RUNTIME = "nvidia_cutlass_dsl/cu13/lib/libcuda_dialect_runtime_static.a"


@dataclass(frozen=True)
class Case:
    """A problem: dense if the lengths are ints, varlen if they are lists."""

    name: str
    seqlen_q: int | Sequence[int]
    seqlen_k: int | Sequence[int]
    heads: int
    head_dim: int
    batch: int = 1  # dense only
    kv_heads: int | None = None  # defaults to heads
    causal: bool = False  # aligned to the bottom right corner
    window: Sequence[int | None] = (None, None)  # keys visible to the left and right
    backward: bool = True  # False records the inference forward, which writes no LSE
    value_dim: int | None = None  # defaults to head_dim
    dtype: str = "bfloat16"
    softcap: float = 0.0
    deterministic: bool = False


class _Trace(Steps):  # type: ignore[no-untyped-call]
    """Collects kernel launches and zero-fills, naming each storage they touch."""

    def place(self, tensor: torch.Tensor) -> object:
        return {
            "storage": self.storage_number(tensor),
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": list(tensor.shape),
            "stride": list(tensor.stride()),
            "offset": tensor.storage_offset(),
        }

    def encode(self, value: object) -> object:
        if isinstance(value, (tuple, list)):
            return [self.encode(item) for item in value]
        return self.place(value) if isinstance(value, torch.Tensor) else value

    def launch(self, kernel: str, *args: object) -> None:
        self.steps.append({"kernel": kernel, "args": self.encode(args)})


@dataclass
class _KernelCache:
    """Stands in for a FlashAttention-4 compile cache: stores libraries, returns recorders."""

    kind: str
    salt: str
    directory: Path
    trace: _Trace
    keep_ptx: bool

    def path(self, key: Hashable) -> Path:
        digest = hashlib.sha256(f"{self.salt}{key!r}".encode()).hexdigest()
        return self.directory / f"{self.kind}_{digest[:12]}.so"

    def __contains__(self, key: Hashable) -> bool:
        path = self.path(key)
        return path.exists() and (not self.keep_ptx or path.with_suffix(".ptx").exists())

    def __getitem__(self, key: Hashable) -> Callable[..., None]:
        return partial(self.trace.launch, self.path(key).stem)

    def get(self, key: Hashable) -> Callable[..., None] | None:
        if key not in self:
            return None
        return self[key]

    def __setitem__(self, key: Hashable, kernel: _Compiled) -> None:
        path = self.path(key)
        runtime = distribution("nvidia-cutlass-dsl-libs-cu13").locate_file(RUNTIME)
        with tempfile.TemporaryDirectory(dir=self.directory) as scratch:
            obj, library = f"{scratch}/kernel.o", f"{scratch}/kernel.so"
            kernel.function.export_to_c(obj, path.stem, host_cpu="x86-64")
            subprocess.run(["gcc", "-shared", "-s", "-o", library, obj, str(runtime)], check=True)
            os.replace(library, path)
        if self.keep_ptx:
            path.with_suffix(".cubin").write_bytes(kernel.function.artifacts.CUBIN)
            path.with_suffix(".ptx").write_text(kernel.function.artifacts.PTX.rstrip("\0"))
        kernel.record = self[key]


@dataclass
class _Compiled:
    """A fresh `cute.compile` result; the backward calls it without a second cache lookup."""

    function: Any
    record: Callable[..., None] | None = None

    def __call__(self, *args: object) -> None:
        assert self.record is not None, "kernel launched before it was cached"
        self.record(*args)


@cache
def _interface(arch: str) -> ModuleType:
    """Import FlashAttention-4 for one target; the DSL fixes its target at import."""
    if _interface.cache_info().currsize:
        raise RuntimeError("one process can compile for only one architecture")
    sms = SM_COUNT[arch]
    os.environ.update(
        CUTE_DSL_ARCH=arch, FLASH_ATTENTION_ARCH=arch, FLASH_ATTENTION_NUM_SMS=str(sms)
    )
    from cutlass.utils import HardwareInfo

    # Persistent schedulers ask the driver for the SM count while they compile.
    patch.object(HardwareInfo, "__init__", return_value=None).start()
    patch.object(HardwareInfo, "get_device_multiprocessor_count", return_value=sms).start()
    from flash_attn.cute import interface, utils

    # A deterministic pass's semaphores are fake too, and only TVM's reader takes those.
    utils.from_dlpack = partial(utils.from_dlpack, enable_tvm_ffi=True)
    interface.is_fake_mode = lambda: False  # launch, into the recorders
    return cast(ModuleType, interface)


def _inputs(case: Case) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The fake input tensors and the extra arguments of a varlen call."""
    empty = partial(torch.empty, dtype=getattr(torch, case.dtype), device="cuda:0")
    lens_q, lens_k = case.seqlen_q, case.seqlen_k
    tensors: dict[str, torch.Tensor] = {}
    varlen: dict[str, Any] = {}
    if isinstance(lens_q, int) and isinstance(lens_k, int):
        rows_q, rows_k = [case.batch, lens_q], [case.batch, lens_k]
    elif isinstance(lens_q, int) or isinstance(lens_k, int) or len(lens_q) != len(lens_k):
        raise ValueError("seqlen_q and seqlen_k must be two ints or two lists of one length")
    else:
        rows_q, rows_k = [sum(lens_q)], [sum(lens_k)]
        for name in ("cu_seqlens_q", "cu_seqlens_k"):
            tensors[name] = empty(len(lens_q) + 1, dtype=torch.int32)
        varlen = {**tensors, "max_seqlen_q": max(lens_q), "max_seqlen_k": max(lens_k)}
    kv_heads, value_dim = case.kv_heads or case.heads, case.value_dim or case.head_dim
    tensors["q"] = empty(*rows_q, case.heads, case.head_dim)
    tensors["k"] = empty(*rows_k, kv_heads, case.head_dim)
    tensors["v"] = empty(*rows_k, kv_heads, value_dim)
    if case.backward:
        tensors["dout"] = empty(*rows_q, case.heads, value_dim)
    return tensors, varlen


def record(
    case: Case | Mapping[str, Any],
    out_dir: str | Path,
    arch: str = "sm_90a",
    keep_ptx: bool = False,
) -> Path:
    """Compile whatever `case` needs into `out_dir` and return the path of its recording."""
    case = case if isinstance(case, Case) else Case(**case)
    fa4 = _interface(arch)
    versions = {package: version(package) for package in PACKAGES}
    kernels = Path(out_dir, "kernels")
    kernels.mkdir(parents=True, exist_ok=True)
    trace = _Trace()
    for name, function in vars(fa4).items():
        if callable(function) and hasattr(function, "compile_cache"):
            salt = f"{arch}{SM_COUNT[arch]}{versions}"
            function.compile_cache = _KernelCache(name.strip("_"), salt, kernels, trace, keep_ptx)

    cute_compile = fa4.cute.compile

    def compile_kernel(*args: object, options: str) -> _Compiled:
        with tempfile.TemporaryDirectory() as dump:
            keep = f" --keep-ptx --keep-cubin --dump-dir {dump}" if keep_ptx else ""
            return _Compiled(cute_compile(*args, options=options + keep))

    plan: dict[str, Any] = {"case": asdict(case), "arch": arch, "versions": versions}
    plan["sm_count"] = SM_COUNT[arch]
    with patch.object(fa4.cute, "compile", compile_kernel), FakeTensorMode():
        inputs, options = _inputs(case)
        plan["inputs"] = {name: trace.encode(tensor) for name, tensor in inputs.items()}
        left, right = case.window
        options.update(causal=case.causal, window_size_left=left, window_size_right=right)
        options["softcap"] = case.softcap
        qkv = [inputs[name].requires_grad_(case.backward) for name in "qkv"]
        # The two calls that flash_attn_func and flash_attn_varlen_func make under autograd.
        with torch.no_grad(), trace:
            out, lse, *_ = fa4._flash_attn_fwd(*qkv, **options)
            plan["forward"], trace.steps = trace.steps, []
            outputs = {"out": out}
            if case.backward:
                options["deterministic"] = case.deterministic
                dq, dk, dv = fa4._flash_attn_bwd(*qkv, out, inputs["dout"], lse, **options)
                outputs.update(lse=lse, dq=dq, dk=dk, dv=dv)
            plan["backward"] = trace.steps
        plan["outputs"] = {name: trace.encode(tensor) for name, tensor in outputs.items()}
    plan["storage_bytes"] = [storage.nbytes() for storage in trace.storages]
    path = Path(out_dir, f"{case.name}.json")
    path.write_text(json.dumps(plan) + "\n")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description="Compile and record FlashAttention-4 cases.")
    parser.add_argument("cases", type=Path, help="JSON list of objects with the fields of Case")
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("--arch", choices=SM_COUNT, default="sm_90a")
    parser.add_argument("--keep-ptx", action="store_true", help="keep each kernel's PTX and cubin")
    args = parser.parse_args()
    for case in [Case(**fields) for fields in json.loads(args.cases.read_text())]:
        for attempt in [case, replace(case, backward=False)] if case.backward else [case]:
            try:
                print(record(attempt, args.out_dir, args.arch, args.keep_ptx), flush=True)
                break
            except Exception as error:  # it refuses with assertions and its compiler's errors
                lacking = "backward" if attempt.backward else "forward"
                print(f"{case.name} has no {lacking} pass: {error}"[:200], file=sys.stderr)


if __name__ == "__main__":
    main()
