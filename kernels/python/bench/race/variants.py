"""Checks and times plain attention, ALiBi and the soft cap beside compiled FlexAttention.

python3 variants.py --warm    # fills inductor's cache, which takes most of the time
python3 variants.py           # fails if a result is wrong or a bar is missed
"""

import argparse
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.config
from timing import milliseconds
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from workloads import select

from tlx_kernels import flash_attn_func
from tlx_kernels.selftest._reference import dense

[WORK] = select(["dense/d128-4k-causal"])
SHAPE = (len(WORK.q_lengths), WORK.q_lengths[0], WORK.heads, WORK.head_dim)
CAP = 30.0
# The most that each may take, as a multiple of the plain kernel's time.
MOST_OVER_PLAIN = {"plain": 1.0, "alibi": 1.15, "softcap": 1.3}
LEAST_OVER_FLEX = 1.4
# Of a whole tensor, against float32. Rounding to bfloat16 alone gives 0.002.
MOST_ERROR = 0.01

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def slopes() -> Tensor:
    return torch.exp2(-8 * torch.arange(1, WORK.heads + 1, device="cuda") / WORK.heads)


def options(name: str) -> dict[str, Any]:
    own: dict[str, dict[str, Any]] = {
        "plain": {},
        "alibi": {"alibi_slopes": slopes()},
        "softcap": {"softcap": CAP},
    }
    return {"causal": True, **own[name]}


def ours(name: str) -> Attend:
    chosen = options(name)
    return lambda q, k, v: flash_attn_func(q, k, v, **chosen)


def flex(name: str) -> Attend:
    per_head, length = slopes(), SHAPE[1]
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, length, length, "cuda")
    change: Any = {
        "plain": None,
        "alibi": lambda score, b, h, q, k: score + per_head[h] * (k - q),
        "softcap": lambda score, b, h, q, k: CAP * torch.tanh(score / CAP),
    }[name]
    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)

    def attend(*qkv: Tensor) -> Tensor:
        out: Tensor = compiled(*(it.transpose(1, 2) for it in qkv), change, mask)
        return out.transpose(1, 2)

    return attend


def make_data() -> tuple[list[Tensor], Tensor]:
    torch.manual_seed(0)
    q, k, v, dout = (torch.randn(SHAPE, dtype=torch.bfloat16, device="cuda") for _ in range(4))
    # Scores then reach 20 or so, where the cap shows.
    return [(q * 4).requires_grad_(), k.requires_grad_(), v.requires_grad_()], dout


def results(attend: Attend, inputs: list[Tensor], dout: Tensor) -> list[Tensor]:
    out = attend(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, dout)]


def error(name: str, attend: Attend, inputs: list[Tensor], dout: Tensor) -> float:
    """The worst of the output and the gradients, on the first and last head of one sequence."""
    heads, chosen = [0, WORK.heads - 1], options(name)
    if name == "alibi":
        chosen["alibi_slopes"] = slopes()[heads]
    *leaves, upstream = (it.detach()[-1:, :, heads].float() for it in (*inputs, dout))
    leaves = [leaf.requires_grad_() for leaf in leaves]
    exact = results(lambda q, k, v: dense(q, k, v, **chosen)[0], leaves, upstream)
    pairs = zip(results(attend, inputs, dout), exact, strict=True)
    errors = [(found[-1:, :, heads] - truth).norm() / truth.norm() for found, truth in pairs]
    return torch.stack(errors).max().item()


def race() -> bool:
    (inputs, dout), passed = make_data(), True
    calls: dict[str, Callable[[], object]] = {}

    def add(title: str, attend: Attend) -> None:
        out = attend(*inputs)
        calls[f"{title} forward"] = lambda: attend(*inputs)
        calls[f"{title} backward"] = lambda: torch.autograd.grad(
            out, inputs, dout, retain_graph=True
        )

    print(f"{torch.cuda.get_device_name()}, {WORK.name}")
    for name in MOST_OVER_PLAIN:
        for side, attend in (("ours", ours(name)), ("flex", flex(name))):
            found = error(name, attend, inputs, dout)
            passed &= found < MOST_ERROR
            print(f"{side} {name}: error {found:.4f}{'' if found < MOST_ERROR else ' WRONG'}")
            add(f"{side} {name}", attend)
    times = milliseconds(calls)
    for direction in ("forward", "backward"):
        for name, most in MOST_OVER_PLAIN.items():
            own, theirs = (times[f"{side} {name} {direction}"] for side in ("ours", "flex"))
            cost, lead = own / times[f"ours plain {direction}"], theirs / own
            meets = name == "plain" or (cost <= most and lead >= LEAST_OVER_FLEX)
            passed &= meets
            figures = f"{own:.3f} ms, x{cost:.2f} plain; flex {theirs:.3f} ms, x{lead:.2f} ours"
            print(f"{direction:8} {name:7} {figures}{'' if meets else ' MISSED'}")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--warm", nargs="*", choices=list(MOST_OVER_PLAIN), metavar="NAME")
    names = parser.parse_args().warm
    # A compiled backward pass can otherwise run only once.
    torch._functorch.config.donated_buffer = False
    if names is None:
        return 0 if race() else 1
    for name in names:
        results(flex(name), *make_data())
    each = [] if names else list(MOST_OVER_PLAIN)
    children = [subprocess.Popen([sys.executable, __file__, "--warm", name]) for name in each]
    return int(any([child.wait() for child in children]))


if __name__ == "__main__":
    sys.exit(main())
