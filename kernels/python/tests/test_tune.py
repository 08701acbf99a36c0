"""`python -m tlx_kernels.tune`, from its timings to the planner."""

import json
import subprocess
import sys

import pytest
import torch
from conftest import needs_gpu

import tlx_kernels
from tlx_kernels import _native
from tlx_kernels.tune import _contest
from tlx_kernels.tune._cases import Case
from tlx_kernels.tune._command import row, write_tuning_file

CPU = torch.device("cpu")
CASE = Case((128, 128), is_causal=True, is_jagged=False, tokens=64, batch=2, heads=4)
# The planner's way comes first, then three schedulers on one CTA and two on a pair.
WAYS, PAIR_IN_ZIGZAG = 6, 4

PASSES = """
import torch, tlx_kernels
with tlx_kernels.simulate("sm_100a", sm_count=2):
    q = torch.randn(1, 512, 1, 128).bfloat16().requires_grad_()
    with tlx_kernels.tuning(splits=SPLITS):
        tlx_kernels.flash_attn_func(q, q, q, causal=True).sum().backward()
    print(*(it.name for it in tlx_kernels._native.shipped_kernels(q) if it.has_run))
"""


def contest(monkeypatch, times):
    monkeypatch.setattr(_contest, "_ROUNDS", 1)
    monkeypatch.setattr(_contest, "PEERS", {"absent": Case.flash_attention_4})
    monkeypatch.setitem(sys.modules, "flash_attn.cute", None)
    with tlx_kernels.simulate("sm_100a", sm_count=2):
        return _contest.contest(CASE, False, CPU, lambda _: times.pop(0))


@pytest.mark.parametrize(("again", "choices"), [(90, {"ctas": 2, "scheduler": "zigzag"}), (99, {})])
def test_a_choice_must_win_twice(monkeypatch, again, choices):
    trials = [90 if way == PAIR_IN_ZIGZAG else 100 for way in range(WAYS)]
    result = contest(monkeypatch, [*trials, 100, again])
    assert (result.choices, result.tuned) == (choices, again if choices else 100)
    assert "| 100.0 |" in row(result)
    assert "ModuleNotFoundError" in row(result)


@pytest.mark.parametrize(
    ("splits", "passes"), [(None, ["forward_pair", "backward"]), (1, ["forward", "backward_pair"])]
)
def test_a_later_process_follows_the_file_unless_bits_are_fixed(
    monkeypatch, tmp_path, splits, passes
):
    monkeypatch.setenv("TLX_TUNED", str(tmp_path / "new"))
    with tlx_kernels.simulate("sm_100a", sm_count=2):
        path = _native.tuning_file(torch.empty(1))
    case = Case((128, 128), is_causal=True, is_jagged=False, tokens=512, batch=1, heads=1)
    choices = {False: {"ctas": 2, "scheduler": "zigzag"}, True: {"ctas": 1, "scheduler": "counter"}}
    write_tuning_file(path, [_contest.Result(case, *it, 2, 1, {}) for it in choices.items()])
    program = PASSES.replace("SPLITS", str(splits))
    ran = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {f"attention_{it}_bf16_d128" for it in passes} <= set(ran)


@pytest.mark.parametrize("softcap", [0.0, 30.0])
def test_an_unfit_file_is_named(monkeypatch, tmp_path, softcap):
    monkeypatch.setenv("TLX_TUNED", str(tmp_path))
    (tmp_path / "sm_100a-7.json").write_text(json.dumps({"version": 9, "cases": None}))
    q = torch.randn(1, 2048, 1, 128).bfloat16()
    refusal = pytest.raises(ValueError, match=r"sm_100a-7\.json is unfit: it has version 9")
    with tlx_kernels.simulate("sm_100a", sm_count=7), refusal:
        tlx_kernels.flash_attn_func(q, q, q, softcap=softcap)


@needs_gpu
def test_gpu_the_command_writes_both_files(monkeypatch, tmp_path):
    monkeypatch.setenv("TLX_TUNED", str(tmp_path))
    command = [sys.executable, "-m", "tlx_kernels.tune", "--kernels=attention_forward_bf16_d128"]
    subprocess.run(command, cwd=tmp_path, check=True)
    [written] = tmp_path.glob("sm_*.json")
    cases = json.loads(written.read_text())["cases"]
    assert (tmp_path / "tlx-tune.txt").read_text().count("ward |") == len(cases) == 64
