"""Faults that only the device sees: rows become NaN, and a later call names the argument."""

import pytest
import torch
from conftest import needs_gpu
from helpers import int32

import tlx_kernels as tlx


def tokens(count, device):
    return torch.randn(count, 1, 64, dtype=torch.bfloat16, device=device)


def reported(name):
    return pytest.raises(ValueError, match=f"argument `{name}` of an earlier call")


@pytest.mark.parametrize("bad", [[0, 70, 30, 100], [0, 30, 70, 101]], ids=["falls", "overruns"])
def test_the_next_call_names_the_offsets(any_device, bad):
    x, good = tokens(100, any_device), int32([0, 30, 70, 100], any_device)
    assert tlx.flash_attn_varlen_func(x, x, x, good, int32(bad, any_device), 0, 0).isnan().all()
    with reported("cu_seqlens_k"):
        tlx.flash_attn_func(x[None], x[None], x[None])
    assert tlx.flash_attn_varlen_func(x, x, x, good, good, 0, 0).isfinite().all()
    tlx.synchronize()


def test_a_plan_for_other_offsets(any_device):
    x, offsets = tokens(700, any_device), int32([0, 600, 700], any_device)
    with tlx.tuning(plan=tlx.make_plan(x, x, [0, 100, 700], [0, 100, 700])):
        out = tlx.flash_attn_varlen_func(x, x, x, offsets, offsets, 0, 0, window_size=(9, 0))
    with reported("plan"):
        tlx.synchronize()
    assert out.isnan().all()


def test_blocks_that_a_sequence_outruns(any_device):
    x, offsets = tokens(420, any_device), int32([0, 20, 420], any_device)
    lengths = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    mask = torch.eye(2, dtype=torch.bool, device=any_device)[None, None]
    out = tlx.block_sparse_attention(x, x, x, mask, **lengths)
    with reported("blocks"):
        tlx.synchronize()
    assert out[:20].isfinite().all()
    assert out[20:].isnan().all()
    tlx.select_blocks(x, x, 0.5, **lengths, max_seqlen_q=256, max_seqlen_k=256)
    with reported("blocks"):
        tlx.synchronize()


def test_the_quantiser_checks_its_offsets(any_device):
    data, _ = tlx.quantise_fp8(tokens(100, any_device), cu_seqlens=int32([0, 70, 30], any_device))
    with reported("offsets"):
        tlx.synchronize()
    assert data.float().isnan().all()


def test_the_end_of_a_simulation_reports_the_last_call():
    x = tokens(9, "cpu")[None]
    with reported("seqused_k"), tlx.simulate("sm_90a"):
        tlx.flash_attn_func(x, x, x, seqused_k=int32([10], "cpu"))


@needs_gpu
def test_gpu_each_replay_of_a_graph_is_checked():
    x, offsets = tokens(100, "cuda"), int32([0, 30, 100], "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tlx.flash_attn_varlen_func(x, x, x, offsets, offsets, 0, 0, softmax_scale=-0.1)
    offsets[1] = 130
    graph.replay()
    with reported("cu_seqlens_q"):
        tlx.synchronize()
    assert out.isnan().all()
    offsets[1] = 40
    graph.replay()
    tlx.synchronize()
    assert out.isfinite().all()
