"""The forward and the backward operator of all flash attention.

Their inputs are `q`, `k`, `v` and any tables of a variant; or `q` and a packed `kv`; or `qkv`.
"""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import _native
from ._errors import refusal
from ._native import new_empty
from ._operator import BACKWARD_ARGUMENTS, Operator, Tensors, differentiable
from ._options import Options
from ._quantise import Rounding, quantise


def attend(inputs: Tensors, options: Options) -> Tensors:
    """The results of the forward operator, with autograd."""
    whole, options = padded(inputs, options)
    results = _attend(whole, options)
    if whole is inputs:
        return results
    out = results[0][..., : inputs[:3][-1].shape[-1]]
    if options.like_q:
        out = _new_like(inputs[0], out.shape, out.dtype).copy_(out)
    return out, *results[1:]


def padded(inputs: Tensors, options: Options) -> tuple[Tensors, Options]:
    """The same call with zeros after each head, up to the multiple of 8 that the kernels take."""
    q, v = inputs[0], inputs[:3][-1]
    # The native half refuses inputs of a wrong rank.
    if q.ndim == 0 or v.ndim == 0 or q.shape[-1] % 8 == v.shape[-1] % 8 == 0:
        return inputs, options
    if q.shape[-1:] != inputs[:2][-1].shape[-1:]:
        raise refusal("k", "its head dim is not that of the queries")
    if options.scale is None and q.shape[-1] > 0:
        options = options._replace(scale=q.shape[-1] ** -0.5)
    own = [pad(x, (0, -x.shape[-1] % 8)) if x.shape[-1] % 8 else x for x in inputs[:3]]
    return [*own, *inputs[3:]], options


def _tables(inputs: Tensors, options: Options) -> dict[str, Tensor]:
    return dict(zip(options.tables.split(), inputs[3:], strict=True))


def new_outputs(inputs: Tensors, options: Options) -> Tensors:
    """The output and the LSE."""
    q, v = inputs[0], inputs[:3][-1]
    rows = (*q.shape,)[:-1]
    if len(inputs) == 1:
        rows = rows[:-2] + rows[-1:]
    if options.shared_q:
        offsets = options.k_offsets
        rows = (v.shape[0] if offsets is None else max(offsets.numel() - 1, 0), *rows)
    dtype = q.dtype if options.q_scales is None else torch.bfloat16
    out = (_new_like if options.like_q else new_empty)(q, rows + (*v.shape,)[-1:], dtype)
    return out, new_empty(q, rows[:-2] + rows[-2:][::-1], torch.float32)


def _new_like(q: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An axis that `q` broadcasts lies where it would in a contiguous result of SDPA."""
    if q.dim() != 4:
        return q.new_empty(shape, dtype=dtype)
    order, strides = [0, 2, 1, 3], q.stride()
    # Dynamo cannot sort by symbolic keys.
    for i, j in combinations(range(3), 2):
        if 0 < strides[order[i]] < strides[order[j]]:
            order[i], order[j] = order[j], order[i]
    return torch.empty_permuted(shape, order, dtype=dtype, device=q.device)


def _keep(inputs: Tensors, options: Options, outputs: Tensors) -> tuple[Tensors, Options, Tensors]:
    if options.rounded:
        return options.rounded, options._replace(rounded=()), outputs
    if options.tables:
        learned = [name for name, it in _tables(inputs, options).items() if it.requires_grad]
        options = options._replace(learned=" ".join(learned)) if learned else options
    return inputs, options, outputs


def _new_gradients(inputs: Tensors, options: Options, outputs: Tensors, *_: object) -> Tensors:
    """Those of the inputs up to `v`, and then those of the learned tables."""
    learned = [_tables(inputs, options)[name] for name in options.learned.split()]
    gradients = [new_empty(tensor, tensor.shape, outputs[0].dtype) for tensor in inputs[:3]]
    return gradients + [new_empty(table, table.shape, torch.float32) for table in learned]


def _backward(
    inputs: Tensors,
    options: Options,
    tuning: _native.Tuning,
    gradients: Tensors,
    outputs: Tensors,
    dout: Tensor | None,
    dlse: Tensor | None,
) -> None:
    dout, rounded = _native.readable_gradient(dout, outputs[0]), None
    if options.is_mx:
        rounding = Rounding(options.q_offsets, along="both", sm_margin=options.sm_margin)
        rounded = quantise.run([dout], rounding, tuning)
    _native.attention_backward(inputs, options, tuning, gradients, (*outputs, dout), dlse, rounded)


def _by_input(gradients: Tensors, inputs: Tensors, options: Options) -> Sequence[Tensor | None]:
    learned = dict(zip(options.learned.split(), gradients[3:], strict=True))
    return [*gradients[:3], *(learned.get(name) for name in options.tables.split())]


def _names(options: Options) -> Sequence[str]:
    return ["q", "k", "v", *options.tables.split()]


forward = Operator("attention", Options, _native.attention_forward, new_outputs, (), _names)
backward = Operator("attention_backward", Options, _backward, _new_gradients, BACKWARD_ARGUMENTS)
_attend = differentiable(forward, backward, _keep, _by_input)
