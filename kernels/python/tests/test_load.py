"""`load` launches any bundle on torch tensors."""

import subprocess
import sys
from pathlib import Path

import bundles
import pytest
import torch
from conftest import needs_gpu

import tlx_kernels

STALLED = "task `softmax` of `stall` waits on `k_full` at kernel.rs:20:9"


def test_pointers_and_scalars(tmp_path: Path, device: str) -> None:
    kernel = tlx_kernels.load(bundles.axpy(tmp_path))
    assert repr(kernel) == "<kernel axpy(x, y, a, n) for sm_90a, sm_100a>"
    x, y = torch.randn(100, device=device), torch.randn(110, device=device)
    expected = y.clone()
    expected[3:103] += 2 * x
    kernel(2, n=100, a=2, y=y[3:103], x=x)
    kernel((1, 1, 1), x=None, y=y, a=0.5, n=0)
    assert torch.equal(y, expected)


@pytest.mark.usefixtures("simulator")
def test_only_what_a_kernel_writes_gets_a_new_version(tmp_path):
    weights = torch.ones(8, 16, requires_grad=True)
    for launch in [
        lambda x, y: tlx_kernels.load(bundles.axpy(tmp_path))(1, x=x, y=y, a=1, n=8),
        lambda x, y: tlx_kernels.load(bundles.copy_tiles(tmp_path))(1, **{"from": x}, to=y),
    ]:
        x, y = torch.ones(8, 16), torch.ones(8, 16)
        of_x, of_y = (weights * x).sum(), (weights * y).sum()
        launch(x, y)
        of_x.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            of_y.backward()
        with torch.inference_mode():
            launch(x, y.clone())


def test_tensor_maps(tmp_path: Path, device: str) -> None:
    source = torch.randn(20, 48, device=device)[1:, 4:40]
    target = torch.full((24, 40), torch.nan, device=device)
    tlx_kernels.load(bundles.copy_tiles(tmp_path))((3, 3), **{"from": source}, to=target[:19, :36])
    assert torch.equal(target[:19, :36], source)
    assert target.isnan().sum() == target.numel() - source.numel()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("i8", torch.int8),
        ("i16", torch.int16),
        ("u16", torch.uint16),
        ("e4m3", torch.float8_e4m3fn),
        ("e5m2", torch.float8_e5m2),
        ("e8m0", torch.float8_e8m0fnu),
        ("e2m3", torch.uint8),
        ("e3m2", torch.uint8),
        ("e2m1x2", torch.float4_e2m1fn_x2),
    ],
)
def test_small_elements(tmp_path: Path, device: str, name: str, dtype: torch.dtype) -> None:
    source = torch.randint(256, (8, 64), dtype=torch.uint8, device=device)
    target = ~source
    kernel = tlx_kernels.load(bundles.copy_tiles(tmp_path, name, 64 // dtype.itemsize))
    kernel(1, **{"from": source.view(dtype)}, to=target.view(dtype))
    assert torch.equal(target, source)


@pytest.mark.usefixtures("simulator")
def test_the_simulators_findings_raise(tmp_path: Path) -> None:
    x = torch.zeros(8)
    with pytest.raises(tlx_kernels.SimulationError, match="out of bounds"):
        tlx_kernels.load(bundles.axpy(tmp_path))(1, x=x[:7], y=x.clone(), a=1, n=8)
    with pytest.raises(tlx_kernels.SimulationError, match=STALLED):
        tlx_kernels.load(bundles.stall(tmp_path))(1)


def test_rules_are_switched_off_by_name(tmp_path: Path) -> None:
    kernel, data = tlx_kernels.load(bundles.axpy(tmp_path)), torch.ones(9)

    def read_what_a_neighbour_writes() -> None:
        kernel(1, x=data[1:], y=data[:8], a=1, n=8)

    with tlx_kernels.simulate("sm_90a"), pytest.raises(tlx_kernels.SimulationError, match="race"):
        read_what_a_neighbour_writes()
    with tlx_kernels.simulate("sm_90a", allow=["race"]):
        read_what_a_neighbour_writes()
    with pytest.raises(ValueError, match="no rule"), tlx_kernels.simulate("sm_90a", allow="races"):
        pass


def test_each_simulation_reads_the_override_anew(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    kernel = tlx_kernels.load(bundles.axpy(tmp_path))
    x, y = torch.ones(1), torch.zeros(1)
    with tlx_kernels.simulate("sm_90a"):
        kernel(1, x=x, y=y, a=3, n=1)
    assert y.item() == 3
    (tmp_path / "sm_90a" / "axpy.ptx").write_text("nonsense")
    monkeypatch.setenv("TLX_PTX_OVERRIDE", str(tmp_path))
    with tlx_kernels.simulate("sm_90a"), pytest.raises(tlx_kernels.SimulationError):
        kernel(1, x=x, y=y, a=3, n=1)


@needs_gpu
def test_gpu_launches_follow_the_current_stream(tmp_path: Path) -> None:
    kernel = tlx_kernels.load(bundles.axpy(tmp_path))
    x, y = torch.ones(64, device="cuda"), torch.zeros(64, device="cuda")
    kernel(1, x=x, y=y, a=1, n=64)
    # Only a launch on the capturing stream is held back, and then replayed.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel(1, x=x, y=y, a=10, n=64)
    graph.replay()
    graph.replay()
    assert y.tolist() == [21] * 64


@needs_gpu
def test_gpu_traps_name_the_wait(tmp_path: Path) -> None:
    # A trap would break the context for the other tests.
    script = "import sys, tlx_kernels as t; t.load(sys.argv[1:])(1); t.synchronize()"
    command = [sys.executable, "-c", script, *map(str, bundles.stall(tmp_path))]
    stderr = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert f"KernelTimeout: a kernel trapped, because it waited too long:\n  {STALLED}" in stderr
    assert f"tlx_kernels: timed out: {STALLED}" in stderr
