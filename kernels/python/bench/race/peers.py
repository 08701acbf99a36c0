"""The contestants. Each `bind(work, data)` returns its passes, or None where it has no kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import Workload

BUILT = Path(__file__).parent / "built"


@dataclass(frozen=True)
class Data:
    """Random inputs. With `broadcast_q`, `q` is the one shared sequence."""

    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor
    q_offsets: Tensor  # int32 prefix sums of the workload's lengths; also the output's offsets
    k_offsets: Tensor


@dataclass(frozen=True)
class Passes:
    """`forward()` returns O; `backward()` returns (dQ, dK, dV), shaped like the inputs."""

    forward: Callable[[], Tensor]
    backward: Callable[[], tuple[Tensor, ...]] | None = None


def offsets(lengths: list[int] | tuple[int, ...]) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cuda")


def through_autograd(attend: Callable[..., Tensor], q: Tensor, data: Data) -> Passes:
    """Passes of a differentiable `attend(q, k, v)`."""
    leaves = [t.detach().requires_grad_() for t in (q, data.k, data.v)]
    out = attend(*leaves)
    return Passes(
        lambda: attend(*leaves),
        lambda: torch.autograd.grad(out, leaves, data.dout, retain_graph=True),
    )


def _per_sequence_q(work: Workload, data: Data) -> Tensor:
    """No peer shares a query, so each gets a copy per sequence, made outside the timing."""
    return data.q.repeat(len(work.q_lengths), 1, 1) if work.broadcast_q else data.q


def _summing_dq(work: Workload, data: Data, passes: Passes) -> Passes:
    if not work.broadcast_q or (backward := passes.backward) is None:
        return passes

    def summed() -> tuple[Tensor, ...]:
        dq, dk, dv = backward()
        return dq.view(-1, *data.q.shape).sum(0), dk, dv

    return Passes(passes.forward, summed)


def cudnn(work: Workload, data: Data) -> Passes | None:
    """Through PyTorch where it can: it has no window, and plans jagged input anew on each call."""
    if work.kind != "dense" or work.window_left is not None:
        from cudnn_ragged import Attention, Unsupported

        try:
            graphs = Attention(work, _per_sequence_q(work, data), data.k, data.v, data.dout)
        except Unsupported:
            return None
        return _summing_dq(work, data, Passes(graphs.forward, graphs.backward))

    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = (t.transpose(1, 2) for t in qkv)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=work.causal, enable_gqa=work.heads != work.kv_heads
            ).transpose(1, 2)

    return through_autograd(attend, data.q, data)


def fa2(work: Workload, data: Data) -> Passes:
    """The FlashAttention-2 that ships in PyTorch."""
    nq, nk = work.segments()
    cuts = (None, None) if work.kind == "dense" else (offsets(nq), offsets(nk))
    rest = (*cuts, max(nq), max(nk), 0.0, work.causal, False)
    window = (
        {}
        if work.window_left is None
        else {"window_size_left": work.window_left, "window_size_right": 0}
    )
    passes = through_autograd(
        lambda *qkv: torch.ops.aten._flash_attention_forward(*qkv, *rest, **window)[0],
        _per_sequence_q(work, data),
        data,
    )
    return _summing_dq(work, data, passes)


def _is_prepared(peer: str) -> bool:
    """Whether `prepare` has built a peer, which it does for Hopper."""
    return (BUILT / peer).is_dir() and torch.cuda.get_device_capability()[0] == 9


def fa4(work: Workload, data: Data) -> Passes | None:
    """FlashAttention-4 if it is installed, or else its kernels as `prepare` recorded them."""
    try:
        from flash_attn import cute
    except ImportError:
        return _recorded_fa4(work, data) if _is_prepared("fa4") else None

    attend = cute.flash_attn_func
    if work.kind != "dense":
        nq, nk = work.segments()
        cuts = {"cu_seqlens_q": offsets(nq), "cu_seqlens_k": offsets(nk)}
        attend = partial(
            cute.flash_attn_varlen_func, **cuts, max_seqlen_q=max(nq), max_seqlen_k=max(nk)
        )
    window = (work.window_left, None if work.window_left is None else 0)
    attend = partial(attend, causal=work.causal, window_size=window)
    passes = through_autograd(lambda *qkv: attend(*qkv)[0], _per_sequence_q(work, data), data)
    return _summing_dq(work, data, passes)


def _recorded_fa4(work: Workload, data: Data) -> Passes:
    from fa4_replay import Replay

    cuts = () if work.kind == "dense" else tuple(offsets(n) for n in work.segments())
    replay = Replay(
        BUILT / "fa4" / f"{work.name.replace('/', '_')}.json",
        _per_sequence_q(work, data),
        data.k,
        data.v,
        data.dout,
        *cuts,
    )
    return _summing_dq(work, data, Passes(replay.forward, replay.backward))


def tlx(work: Workload, data: Data) -> Passes | None:
    """TLX's own Hopper forward. It wants heads before rows; that copy is outside the timing."""
    if work.kind != "dense" or work.causal or work.head_dim != 128 or not _is_prepared("tlx"):
        return None
    from tlx_launch import prepare

    q, k, v = (t.transpose(1, 2).contiguous() for t in (data.q, data.k, data.v))
    run = prepare(BUILT / "tlx" / "hopper_fa_pingpong_persistent", q, k, v, work.head_dim**-0.5)
    return Passes(lambda: run().transpose(1, 2))


PEERS = {peer.__name__: peer for peer in (cudnn, fa4, tlx, fa2)}
