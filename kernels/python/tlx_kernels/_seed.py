"""Dropout's seed, which must be the same in both passes."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ._torch import may_recompute


def draw_seed(device: torch.device) -> Tensor:
    """It is drawn on the device, so each replay of a CUDA graph gets a new one."""
    if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled() and may_recompute():
        # The compiler restores the generator for a second draw only within a checkpoint, and only
        # for an operator that Inductor does not replace with its own.
        seed: Tensor = checkpoint(_draw_opaquely, torch.rand(0, device=device), use_reentrant=False)
        return seed
    return _draw(device)


def _draw(device: torch.device) -> Tensor:
    return torch.randint(2**63 - 1, (1,), device=device)


@torch.library.custom_op(
    "tlx_kernels::draw_seed", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded]
)
def _operator(distinct: Tensor) -> Tensor:
    """A random argument, though it is empty, keeps the compiler from merging two calls."""
    return _draw(distinct.device)


_operator.register_fake(lambda distinct: distinct.new_empty(1, dtype=torch.int64))


def _draw_opaquely(distinct: Tensor) -> Tensor:
    seed: Tensor = _operator(distinct)
    return seed
