"""`python -m tlx_kernels.selftest`."""

import subprocess
import sys
from pathlib import Path

import pytest
from conftest import needs_gpu

from tlx_kernels.selftest._runner import _NOT_REACHED

SIMULATED = ("attention_forward_f16_d64", "--simulate", "sm_100a")


def selftest(folder: Path, *arguments: str) -> tuple[int, str]:
    report = folder / "report.txt"
    command = [sys.executable, "-m", "tlx_kernels.selftest", "--report", report, *arguments]
    return subprocess.run(command, check=False).returncode, report.read_text()


# A kernel of each kind, and something that its part of the report says.
SAMPLE = {
    SIMULATED[0]: "'launch_control'",
    "attention_merge_backward_f16": "gradient 2 0.",
    "fp8cache_decode_bf16_d64": "paged, causal: out 0.",
    "cache_decode_f16_d128": "paged, causal: out 0.",
    "fp8cache_decode_direct_bf16_d128": "paged, causal: out 0.",
    "learning_backward_bf16_d128": "gradient 3 0.",
    "sparse_backward_f16_d128": "two stages: out 0.",
    "softcap_sparse_fp8_forward_e4m3_d128": "jagged, causal: out 0.",
    "masked_survey_backward_rows128": "gradient 2 0.",
    "masked_fp8_forward_e4m3_d128": "out 0.",
    "block64_backward_bf16_d64": "causal, rotary: out 0.",
    "mxfp8_forward_e4m3_d128": "jagged, causal: out 0.",
}


def test_a_kernel_of_each_kind_passes(tmp_path: Path) -> None:
    status, report = selftest(tmp_path, *SAMPLE, *SIMULATED[1:], "--jobs", "1")
    summary = f"{len(SAMPLE)} of {len(SAMPLE)} kernels passed"
    assert (status, report.splitlines()[0]) == (0, summary), report
    parts = {part.partition(":")[0]: part for part in report.split("\n\n")}
    for kernel, line in SAMPLE.items():
        assert line in parts[kernel]


def test_a_check_that_never_launches_its_kernel_does_not_pass(tmp_path: Path) -> None:
    arguments = SIMULATED[0], SIMULATED[2], str(tmp_path / "log")
    program = f"""
from tlx_kernels.selftest import _runner
_runner.check = lambda *_: True
_runner._check_as_child{arguments}"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == _NOT_REACHED


def test_a_kernel_that_takes_too_long(tmp_path: Path) -> None:
    status, report = selftest(tmp_path, *SIMULATED, "--limit", "0.1")
    assert status == 1
    assert "attention_forward_f16_d64: FAILED: no end within 0.1 s" in report


def test_a_broken_kernel(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    (tmp_path / "sm_100a").mkdir()
    (tmp_path / "sm_100a" / f"{SIMULATED[0]}.ptx").write_text("no PTX at all")
    monkeypatch.setenv("TLX_PTX_OVERRIDE", str(tmp_path))
    status, report = selftest(tmp_path, *SIMULATED)
    assert status == 1
    assert all(text in report for text in ("FAILED with status 1", "SimulationError", "TLX_PTX"))


@needs_gpu
def test_gpu_every_kernel_passes(tmp_path: Path) -> None:
    status, report = selftest(tmp_path, "--jobs", "14")
    assert status == 0, report
