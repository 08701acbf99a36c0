"""A scale below 0 is that of the negated queries, in every function."""

import pytest
import torch
from helpers import assert_equal, int32, randn

import tlx_kernels as tlx


def block(q, k, v, **options):
    offsets = int32([0, 70, 140], q.device)
    return (tlx.block_attention(q[0], k[0], v[0], offsets, causal=True, **options),)


def with_lse(function, *arguments, **fixed):
    return lambda *qkv, **options: function(*qkv, *arguments, return_lse=True, **fixed, **options)


def results(attend, sign, scale, device, learns):
    torch.manual_seed(0)
    q, k, v = (randn(1, 140, 1, 128, device=device).requires_grad_(learns) for _ in "qkv")
    outputs = attend(q * sign, k + 3, v, softmax_scale=scale)
    if not learns:
        return outputs
    loss = sum(it.float().sin().sum() for it in outputs)
    return [*(it.detach() for it in outputs), *torch.autograd.grad(loss, (q, k, v))]


@pytest.mark.parametrize(
    ("attend", "learns"),
    [
        (block, True),
        (with_lse(tlx.flash_attn_func, softcap=2.0, deterministic=True), True),
        (with_lse(tlx.two_stage_attention, 0.5, keep_diagonal=False, deterministic=True), True),
        (with_lse(tlx.fp8_attention), False),
    ],
    ids=["block", "soft cap", "two stages", "fp8"],
)
def test_a_negative_scale(any_device, attend, learns):
    assert_equal(*(results(attend, sign, -0.1 * sign, any_device, learns) for sign in (1, -1)))


@pytest.mark.usefixtures("simulator")
def test_a_negative_scale_in_mxfp8():
    attend = with_lse(tlx.mxfp8_attention, deterministic=True)
    assert_equal(*(results(attend, sign, -0.1 * sign, "cpu", True) for sign in (1, -1)))
