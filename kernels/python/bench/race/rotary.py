"""Times block attention's fused rotary backward, and compares its dQ with FlashAttention-2's.

python3 rotary.py
"""

import random
from collections.abc import Callable
from dataclasses import replace

import torch
from inputs import make_data
from peers import fa2
from reference import rotate
from timing import milliseconds
from torch import Tensor
from workloads import Workload, select, uniform_lengths

from tlx_kernels import block_attention

SEQUENCES, HEADS, DIM = 1152, 3, 128


def time_backward(work: Workload) -> None:
    data = make_data(replace(work, rotary=True))
    table = data.sinu_pos
    assert table is not None
    leaves = [tensor.requires_grad_() for tensor in (data.q, data.k, data.v)]

    def backward(inputs: list[Tensor], sinu_pos: Tensor | None = None) -> Callable[[], object]:
        out = block_attention(inputs[0], inputs[1], inputs[2], data.q_offsets, sinu_pos)
        return lambda: torch.autograd.grad(out, leaves, data.dout, retain_graph=True)

    compiled = torch.compile(rotate)
    calls = {
        "fused": backward(leaves, table),
        "no rotary": backward(leaves),
        "eager rotary": backward([rotate(leaf, table) for leaf in leaves]),
        "compiled rotary": backward([compiled(leaf, table) for leaf in leaves]),
    }
    times = milliseconds(calls)
    print(f"{torch.cuda.get_device_name()}, backward, {len(data.q)} tokens:")
    for name, ms in times.items():
        print(f"  {name}: {ms:.3f} ms, x{ms / times['fused']:.2f}")


def compare_dq(work: Workload) -> None:
    """On sequences of whole blocks, whose float32 reference is one batched product."""
    data = make_data(work)
    leaves = [tensor.detach().requires_grad_() for tensor in (data.q, data.k, data.v)]
    q, k, v = (leaf.float().view(-1, 64, *leaf.shape[1:]).transpose(1, 2) for leaf in leaves)
    out = (q @ k.mT * DIM**-0.5).softmax(-1) @ v
    [exact] = torch.autograd.grad(out.transpose(1, 2).flatten(0, 1), q, data.dout.float())
    exact = exact.transpose(1, 2).flatten(0, 1)
    ours = block_attention(leaves[0], leaves[1], leaves[2], data.q_offsets)
    theirs = fa2(work, data)
    assert theirs is not None
    assert theirs.backward is not None
    found = {"ours": torch.autograd.grad(ours, leaves, data.dout)[0], "fa2": theirs.backward()[0]}
    for name, dq in found.items():
        ratio = 20 * (exact.norm() / (dq - exact).norm()).log10()
        print(f"  {name}: largest dQ error {(dq - exact).abs().max():.2e}, {ratio:.1f} dB")


if __name__ == "__main__":
    [block] = select(["block/d128"])
    lengths = uniform_lengths(random.Random(0), SEQUENCES, 2000, 0.75)
    time_backward(replace(block, q_lengths=lengths, k_lengths=lengths, heads=HEADS, kv_heads=HEADS))
    compare_dq(replace(block, q_lengths=(1024,) * 64, k_lengths=(1024,) * 64))
