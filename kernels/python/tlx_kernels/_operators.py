"""The passes as `torch.library` operators, and a shorter way to them for plain eager calls."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from . import _passes, _tuning
from ._errors import FUNCTION, about, expect_one_device
from ._passes import LENGTHS, Lengths, Options

Attend = Callable[[Sequence[Tensor], Lengths, Options], tuple[Tensor, Tensor]]
"""`attend`, or a variant's like of it."""

# Autograd's context, to which each function adds attributes of its own.
Context = Any

# PyTorch declares no type for it.
_unpack_dual: Callable[[Tensor], forward_ad.UnpackedDualTensor] = forward_ad.unpack_dual

_is_included = torch._C._dispatch_tls_is_dispatch_key_included

CALL = (
    "Tensor[] inputs, Tensor? q_offsets, Tensor? k_offsets, Tensor? k_used, float? scale, "
    "bool causal, SymInt? window_left, SymInt? window_right, bool top_left, bool shared_q, "
    "bool deterministic, SymInt sm_margin, SymInt? longest_keys"
)


def split(rest: Sequence[Any]) -> tuple[Lengths, Options]:
    """The arguments of `CALL` after the inputs."""
    return rest[:3], Options(*rest[3:])


@torch.library.custom_op(
    "tlx_kernels::attention", mutates_args=(), schema=f"({CALL}) -> (Tensor, Tensor)"
)
def attention(inputs: list[Tensor], *rest: object) -> tuple[Tensor, Tensor]:
    return _passes.forward(inputs, *split(rest), _tuning.for_operator())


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
    return _passes.backward(inputs, *split(rest), _tuning.in_force(), (out, lse), dout, dlse)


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
        ctx: Context, settings: tuple[Lengths, Options, _tuning.Tuning], *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.settings = settings
        outputs = _passes.forward(inputs, *settings)
        ctx.save_for_backward(*outputs, *settings[0], *inputs)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Context, dout: Tensor | None, dlse: Tensor | None) -> tuple[object, ...]:
        out, lse, *saved = ctx.saved_tensors
        _, options, tuning = ctx.settings
        lengths, inputs = saved[:3], saved[3:]
        given = [it for it in (out, dout, dlse) if it is not None]
        if is_eager(given) and not torch.is_grad_enabled():
            gradients = _passes.backward(inputs, lengths, options, tuning, (out, lse), dout, dlse)
        else:
            # The operator can be traced, and refuses a second derivative.
            gradients = attention_backward(dout, dlse, out, lse, inputs, *lengths, *options)
        return None, *gradients


# `Function.apply` without its Python wrapper, which serves only the transforms that we leave to the
# operator.
_apply_eagerly: Callable[..., tuple[Tensor, Tensor]] = super(
    torch.autograd.Function, _EagerAttention
).apply


def attend(inputs: Sequence[Tensor], lengths: Lengths, options: Options) -> tuple[Tensor, Tensor]:
    """The output and the LSE, with autograd. `inputs` is what `_passes.unpack` takes."""
    if not is_eager(inputs):
        expect_operands(inputs, lengths)
        outputs: tuple[Tensor, Tensor] = attention(list(inputs), *lengths, *options)
        return outputs
    if torch.is_grad_enabled():
        for tensor in inputs:
            if tensor.requires_grad:
                return _apply_eagerly((lengths, options, _tuning.in_force()), *inputs)
    return _passes.forward(inputs, lengths, options, _tuning.in_force())


def expect_operands(
    inputs: Sequence[Tensor], lengths: Lengths, others: Iterable[tuple[str, Tensor | None]] = ()
) -> None:
    """Refuses what the dispatcher would get wrong before an operator could."""
    named = [*zip("qkv", inputs, strict=False), *zip(LENGTHS, lengths, strict=False), *others]
    expect_one_device(named)
    refuse_tangents(inputs)


def refuse_tangents(inputs: Sequence[Tensor]) -> None:
    if forward_ad._current_level >= 0:
        for name, tensor in zip("qkv", inputs, strict=False):
            if _unpack_dual(tensor).tangent is not None:
                reason = "there is no forward-mode derivative"
                raise NotImplementedError(about(FUNCTION, name, reason))


def is_eager(inputs: Sequence[Tensor]) -> bool:
    """Whether no compiler, subclass, mode or transform must see the call as an operator."""
    if is_compiling():
        return False
    for tensor in inputs:
        if type(tensor) is not Tensor:
            return False
    return not (
        inputs[0].is_meta
        or forward_ad._current_level >= 0
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or (_is_torch_function_mode_enabled() and _is_included(torch._C.DispatchKey.PreDispatch))
        or _is_tracing()
    )
