"""Context parallelism: two ranks, each with half the keys, against one rank with all."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import check, randn
from torch import Tensor
from torch.distributed.nn.functional import all_gather

import tlx_kernels as tlx
from tlx_kernels.selftest._reference import dense

RANKS, KEYS = 2, 160


class Replicated(torch.autograd.Function):
    """A tensor that each rank holds. Every rank has the whole loss, so gradients are averaged."""

    @staticmethod
    def forward(ctx: object, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> Tensor:
        total = gradient.float()
        dist.all_reduce(total)
        return total / RANKS


def sharded(*qkv: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v = map(Replicated.apply, qkv)
    end = (dist.get_rank() + 1) * KEYS // RANKS
    own = slice(end - KEYS // RANKS, end)
    # The causal mask, seen from a part whose last key is not the last of all.
    out, lse = tlx.flash_attn_func(
        q, k[:, own], v[:, own], window_size=(-1, KEYS - end), return_lse=True, sm_margin=1
    )
    merged, lse = tlx.merge_attention(all_gather(out.float()), all_gather(lse))
    return merged.to(out.dtype), lse


def rank_main(rank: int, meeting: str) -> None:
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    q, k, v = (randn(1, KEYS, heads, 64, device="cpu") for heads in (2, 1, 1))

    def alone(*qkv: Tensor) -> tuple[Tensor, Tensor]:
        if qkv[0].dtype == torch.float64:
            return dense(*qkv, causal=True)
        return tlx.flash_attn_func(*qkv, causal=True, return_lse=True)

    with tlx.simulate("sm_100a"):
        # The two ranks' error is at most twice that of one rank, plus a rounding.
        check(sharded, alone, q, k, v)
    dist.destroy_process_group()


def test_two_ranks_match_one(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(rank_main, (str(tmp_path / "meeting"),), nprocs=RANKS)
