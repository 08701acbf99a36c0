"""The passes as `torch.library` operators, and a shorter way to them for plain eager calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable

from . import _passes, _tuning
from ._errors import about
from ._passes import Lengths, Options

Attend = Callable[[Sequence[Tensor], Lengths, Options], tuple[Tensor, Tensor]]
"""`attend`, or a variant's like of it."""

# Autograd's context, to which each function adds attributes of its own.
Context = Any

# PyTorch declares no type for it.
_unpack_dual: Callable[[Tensor], forward_ad.UnpackedDualTensor] = forward_ad.unpack_dual

CALL = (
    "Tensor[] inputs, Tensor? q_offsets, Tensor? k_offsets, Tensor? k_used, float? scale, "
    "bool causal, SymInt? window_left, SymInt? window_right, bool top_left, bool shared_q, "
    "bool deterministic, SymInt sm_margin"
)


def split(rest: Sequence[Any]) -> tuple[Lengths, Options]:
    """The arguments of `CALL` after the inputs."""
    return rest[:3], Options(*rest[3:])


@torch.library.custom_op(
    "tlx_kernels::attention", mutates_args=(), schema=f"({CALL}) -> (Tensor, Tensor)"
)
def attention(inputs: list[Tensor], *rest: object) -> tuple[Tensor, Tensor]:
    return _passes.forward(inputs, *split(rest), _tuning.current)


@attention.register_fake
def _attention_shapes(inputs: list[Tensor], *rest: object) -> tuple[Tensor, Tensor]:
    lengths, options = split(rest)
    q, k, _ = _passes.unpack(inputs)
    return _passes.new_outputs(q, k, lengths, options.shared_q)


@torch.library.custom_op(
    "tlx_kernels::attention_backward",
    mutates_args=(),
    schema=f"(Tensor? dout, Tensor? dlse, Tensor out, Tensor lse, {CALL}) -> Tensor[]",
)
def attention_backward(
    dout: Tensor | None,
    dlse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    inputs: list[Tensor],
    *rest: object,
) -> list[Tensor]:
    return _passes.backward(inputs, *split(rest), _tuning.current, (out, lse), dout, dlse)


@attention_backward.register_fake
def _gradient_shapes(
    dout: object, dlse: object, out: Tensor, lse: Tensor, inputs: list[Tensor], *rest: object
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


def _remember(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    lengths, ctx.options = split(inputs[1:])
    ctx.save_for_backward(*output, *lengths, *inputs[0])


def _differentiate(ctx: Context, dout: Tensor | None, dlse: Tensor | None) -> tuple[object, ...]:
    out, lse, *saved = ctx.saved_tensors
    rest = (*saved[:3], *ctx.options)
    return attention_backward(dout, dlse, out, lse, saved[3:], *rest), *(None for _ in rest)


attention.register_autograd(_differentiate, setup_context=_remember)


class _EagerAttention(torch.autograd.Function):
    """The operator's autograd, without the dispatcher's cost."""

    @staticmethod
    def forward(
        ctx: Context, lengths: Lengths, options: Options, tuning: _tuning.Tuning, *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        outputs = _passes.forward(inputs, lengths, options, tuning)
        ctx.settings = options, tuning
        ctx.save_for_backward(*outputs, *lengths, *inputs)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, dout: Tensor | None, dlse: Tensor | None) -> tuple[object, ...]:
        out, lse, *saved = ctx.saved_tensors
        options, tuning = ctx.settings
        gradients = _passes.backward(saved[3:], saved[:3], options, tuning, (out, lse), dout, dlse)
        return None, None, None, *gradients


# `Function.apply` without its Python wrapper, which serves only the transforms that we leave to the
# operator.
_apply_eagerly: Callable[..., tuple[Tensor, Tensor]] = super(
    torch.autograd.Function, _EagerAttention
).apply


def attend(inputs: Sequence[Tensor], lengths: Lengths, options: Options) -> tuple[Tensor, Tensor]:
    """The output and the LSE, with autograd. `inputs` is what `_passes.unpack` takes."""
    outputs: tuple[Tensor, Tensor]
    if torch.compiler.is_compiling() or _is_intercepted(inputs):
        outputs = attention(list(inputs), *lengths, *options)
    elif torch.is_grad_enabled() and any([tensor.requires_grad for tensor in inputs]):
        outputs = _apply_eagerly(lengths, options, _tuning.current, *inputs)
    else:
        outputs = _passes.forward(inputs, lengths, options, _tuning.current)
    return outputs


def refuse_tangents(inputs: Sequence[Tensor]) -> None:
    if forward_ad._current_level >= 0:
        for name, tensor in zip("qkv", _passes.unpack(inputs), strict=True):
            if _unpack_dual(tensor).tangent is not None:
                reason = "there is no forward-mode derivative"
                raise NotImplementedError(about(_passes.FUNCTION, name, reason))


def _is_intercepted(inputs: Sequence[Tensor]) -> bool:
    """Whether a subclass, a mode or a transform must see the call as an operator."""
    refuse_tangents(inputs)
    for tensor in inputs:
        if type(tensor) is not Tensor:
            return True
    return (
        inputs[0].is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )
