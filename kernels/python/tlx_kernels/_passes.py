"""The forward and the backward operator of all flash attention.

Their inputs are `q`, `k`, `v` and any tables of a variant; or `q` and a packed `kv`; or `qkv`.
"""

import warnings
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from . import _native, _variant_files
from ._allocate import Allocate, allocator, new_empty
from ._device import locate
from ._errors import FUNCTION, about
from ._operator import BACKWARD_ARGUMENTS, Operator, Tensors, differentiable
from ._options import Options
from ._quantise import Rounding, quantise
from ._torch import is_deterministic, is_zero
from ._tuning import Tuning


def describe_call(inputs: Tensors, options: Options, tuning: Tuning) -> tuple[object, ...]:
    """What the native half takes."""
    variant = None
    if options.variant is not None:
        tables = list(_tables(inputs, options).items())
        scalars = list(zip(options.scalar_names.split(), options.scalars or (), strict=True))
        variant = _variant_files.read(options.variant), tables, scalars
    device, stream = locate(FUNCTION, "q", inputs[0].device)
    return device, stream, options.rounded or inputs, options, tuning, variant


def scratch(like: Tensor, size: int) -> Tensor:
    return allocator(like)(like, (size,), torch.uint8)


def copyable(gradient: Tensor) -> Tensor:
    """Autograd chooses the layout of a gradient, so we copy one that TMA cannot read."""
    if is_zero(gradient):
        return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    gradient = gradient.resolve_neg()
    *outer, inner = gradient.stride()
    fits = inner == 1 and gradient.data_ptr() % 16 == 0 and all(step % 8 == 0 for step in outer)
    return gradient if fits else gradient.clone(memory_format=torch.contiguous_format)


def _tables(inputs: Tensors, options: Options) -> dict[str, Tensor]:
    return dict(zip(options.tables.split(), inputs[3:], strict=True))


def _new_outputs(inputs: Tensors, options: Options, allocate: Allocate = new_empty) -> Tensors:
    """The output, the LSE and, for MXFP8's backward pass, the LSE of the centred keys."""
    q = inputs[0]
    shape = (*q.shape,)
    if len(inputs) == 1:
        shape = shape[:-3] + shape[-2:]
    if options.shared_q:
        offsets = options.k_offsets
        shape = (inputs[1].shape[0] if offsets is None else max(offsets.numel() - 1, 0), *shape)
    # The native half refuses inputs of a wrong rank.
    lse_shape = (*shape[:-3], shape[-2], shape[-3]) if len(shape) >= 3 else (0,)
    out = allocate(q, shape, q.dtype if options.q_scales is None else torch.bfloat16)
    lse = allocate(q, lse_shape, torch.float32)
    return (out, lse, torch.empty_like(lse)) if options.rounded else (out, lse)


def _forward(inputs: Tensors, options: Options, tuning: Tuning) -> Tensors:
    call = describe_call(inputs, options, tuning)
    outputs = _new_outputs(inputs, options, allocator(inputs[0]))
    _native.attention_forward(call, partial(scratch, inputs[0]), *outputs)
    return outputs


def _keep(inputs: Tensors, options: Options, outputs: Tensors) -> tuple[Tensors, Options, Tensors]:
    if options.rounded:
        out, _, centred_lse = outputs
        return options.rounded, options._replace(rounded=(), unrounded_q=None), (out, centred_lse)
    if options.tables:
        learned = [name for name, it in _tables(inputs, options).items() if it.requires_grad]
        options = options._replace(learned=" ".join(learned)) if learned else options
    return inputs, options, outputs


def _new_gradients(inputs: Tensors, options: Options, outputs: Tensors, *_: object) -> Tensors:
    """Those of the inputs up to `v`, and then those of the learned tables."""
    gradients = [tensor.new_empty(*tensor.shape, dtype=outputs[0].dtype) for tensor in inputs[:3]]
    for name in options.learned.split():
        gradients.append(torch.empty_like(_tables(inputs, options)[name]))
    return gradients


def _backward(
    inputs: Tensors,
    options: Options,
    tuning: Tuning,
    outputs: Tensors,
    dout: Tensor | None,
    dlse: Tensor | None,
) -> Tensors:
    """A packed tensor's gradient is written in place."""
    learned = options.learned.split()
    if is_deterministic():
        if learned:
            _object_to_atomics(learned[0])
        else:
            options = options._replace(deterministic=True)
    call, (out, lse) = describe_call(inputs, options, tuning), outputs
    dout, rounded_dout = torch.zeros_like(out) if dout is None else copyable(dout), None
    dlse = None if dlse is None or is_zero(dlse) else dlse.resolve_neg().contiguous()
    if options.is_mx:
        rounding = Rounding(options.q_offsets, along="both", sm_margin=options.sm_margin)
        rounded_dout = quantise.run([dout], rounding, tuning)
    gradients = _new_gradients(inputs, options, outputs)
    of_tables, allocate = list(zip(learned, gradients[3:], strict=True)), partial(scratch, out)
    _native.attention_backward(
        call, allocate, (out, lse, dout), gradients, dlse, of_tables, rounded_dout
    )
    return gradients


def _object_to_atomics(name: str) -> None:
    """Does what `torch.use_deterministic_algorithms` asks of an operation that cannot comply."""
    reason = "its gradient is not deterministic; detach it, or pass `warn_only=True` to PyTorch"
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(about(FUNCTION, name, reason))
    warnings.warn(about(FUNCTION, name, reason), stacklevel=1)


def _by_input(gradients: Tensors, inputs: Tensors, options: Options) -> Sequence[Tensor | None]:
    if not options.tables:
        return gradients
    learned = dict(zip(options.learned.split(), gradients[3:], strict=True))
    return [*gradients[:3], *(learned.get(name) for name in options.tables.split())]


def _input_names(options: Options) -> Sequence[str]:
    return ["q", "k", "v", *options.tables.split()]


forward = Operator("attention", Options, _forward, _new_outputs, input_names=_input_names)
backward = Operator("attention_backward", Options, _backward, _new_gradients, BACKWARD_ARGUMENTS)
attend = differentiable(forward, backward, _keep, _by_input)
