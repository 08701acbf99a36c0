"""The kernels of `merge_attention`, against the formula in float64."""

import pytest
import torch
from helpers import relative_error

import tlx_kernels as tlx


def formula(outs, lses):
    outs, lses = torch.stack(outs).double(), torch.stack(lses).double()
    return (lses.softmax(0).mT.unsqueeze(-1) * outs).sum(0), lses.logsumexp(0)


def parts(count, shape, dtype, device):
    outs = [torch.randn(shape, dtype=dtype, device=device) for _ in range(count)]
    lses = [torch.randn(out.shape[:-1], device=device).mT * 3 + 50 for out in outs]
    return [it.requires_grad_() for it in outs], [it.requires_grad_() for it in lses]


@pytest.mark.parametrize(
    ("count", "shape", "dtype"),
    [
        (2, (2, 7, 3, 128), torch.bfloat16),
        (8, (19, 2, 72), torch.float16),
        (1, (1, 1, 1, 8), torch.bfloat16),
        (9, (5, 2, 64), torch.bfloat16),
        (3, (5, 2, 12), torch.bfloat16),
    ],
)
def test_results_and_gradients(device, count, shape, dtype):
    for _ in range(3):  # the third call is a replay
        outs, lses = parts(count, shape, dtype, device)
        found, exact = tlx.merge_attention(outs, lses), formula(outs, lses)
        assert found[0].dtype == dtype
        assert relative_error(found[0], exact[0]) < 3e-3
        assert (found[1] - exact[1]).abs().max() < 2e-5
        upstream = [torch.randn_like(it) for it in found]
        ours = torch.autograd.grad(found, outs + lses, upstream)
        theirs = torch.autograd.grad(exact, outs + lses, [it.double() for it in upstream])
        for mine, true in zip(ours, theirs, strict=True):
            assert relative_error(mine.double(), true.double()) < 5e-3


def test_rows_that_see_no_key(device):
    outs, lses = parts(2, (4, 2, 16), torch.bfloat16, device)
    with torch.no_grad():
        lses[0][:, :2], lses[1][:, 0] = -torch.inf, torch.inf
    out, lse = tlx.merge_attention(outs, lses)
    assert "Attention" in out.grad_fn.name()
    assert not out[0].any()
    assert lse[:, 0].isneginf().all()
    assert out[1].equal(outs[1][1])
    douts = torch.autograd.grad(out.sum(), outs + lses)
    assert not douts[0][:2].any()
    assert not douts[2][:, :2].any()
    assert all(it.isfinite().all() for it in douts)


def test_stacked_unaligned_and_empty_parts(any_device):
    outs = torch.randn(2 * 5 * 3 * 8 + 1, device=any_device).half()[1:].view(2, 5, 3, 8)
    lses = torch.randn(2, 3, 5, device=any_device)
    assert relative_error(tlx.merge_attention(outs, lses)[0], formula([*outs], [*lses])[0]) < 1e-3
    assert tlx.merge_attention(outs[:, :0], lses[..., :0])[0].shape == (0, 3, 8)
