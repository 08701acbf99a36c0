"""What the attention functions share: their usual arguments, autocast, nested tensors, refusals."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ._arguments import Window, count, flag, number, window_bounds
from ._errors import FUNCTION, about, expect_tensor, refusing_as
from ._nested import attend_nested
from ._operator import Tensors
from ._options import Options
from ._passes import attend
from ._seed import draw_seed
from ._torch import may_autocast

Result = Tensor | Any
"""A tensor, unless an argument asks for a tuple."""

# What flash-attn calls the fields of `Options`.
FLASH_NAMES = {
    "scale": "softmax_scale",
    "q_offsets": "cu_seqlens_q",
    "k_offsets": "cu_seqlens_k",
    "k_used": "seqused_k",
    "dropout": "dropout_p",
    "soft_cap": "softcap",
    "slopes": "alibi_slopes",
}


def lengths(
    q_offsets: Tensor | None,
    k_offsets: Tensor | None,
    k_used: Tensor | None = None,
    longest_keys: int | None = None,
) -> dict[str, Any]:
    """The fields of `Options` that say where the sequences lie."""
    return {
        "q_offsets": q_offsets,
        "k_offsets": k_offsets,
        "k_used": k_used,
        "longest_keys": longest_keys,
    }


def usual_options(
    function: str,
    fields: dict[str, Any],
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float | None,
    deterministic: bool,
    sm_margin: int,
) -> Options:
    """The options of `fields`, to which it adds the arguments of these names."""
    # The usual types are told here, as each call of a function adds to the host's cost.
    if softmax_scale is not None:
        fields["scale"] = number(function, "softmax_scale", softmax_scale)
    if causal is not False:
        fields["causal"] = causal is True or flag(function, "causal", causal)
    left, right = window_bounds(function, window_size)
    if left is not None or right is not None:
        fields["window_left"], fields["window_right"] = left, right
    if softcap is not None and (cap := number(function, "softcap", softcap)) != 0:
        fields["soft_cap"] = cap
    if deterministic is not False:
        fields["deterministic"] = flag(function, "deterministic", deterministic)
    if type(sm_margin) is not int or sm_margin != 0:
        fields["sm_margin"] = count(function, "sm_margin", sm_margin)
    return Options(**fields)


def call(
    function: str, names: Mapping[str, str], inputs: Tensors, options: Options, tables: Tensors = ()
) -> Tensors:
    """The output and the LSE. `names` has what `function` calls the inputs and the options."""
    with refusing_as(function, names):
        is_nested = check(inputs, options)
        inputs = autocast(inputs)
        if options.dropout:
            options = options._replace(seed=draw_seed(inputs[0].device))
        if is_nested:
            return attend_nested(inputs, options, tables)
        return attend((*inputs, *tables), options)


def check(inputs: Tensors, options: Options) -> bool:
    """Checks what must hold before the native half can, and tells whether an input is nested."""
    is_nested = False
    for index, tensor in enumerate(inputs):
        expect_tensor("qkv"[index], tensor)
        is_nested |= tensor.is_nested
    for name in "q_offsets", "k_offsets", "k_used", "slopes":
        if (tensor := getattr(options, name)) is not None:
            expect_tensor(name, tensor)
    packed, parts = inputs[-1], 4 - len(inputs)
    if parts > 1 and (packed.dim() < 4 or packed.shape[-3] != parts):
        reason = f"expected [..., {parts}, heads, head_dim], found shape {list(packed.shape)}"
        raise ValueError(about(FUNCTION, "v", reason))
    return is_nested


def autocast(tensors: Tensors) -> Tensors:
    """As for PyTorch's own attention, every float but a double takes autocast's type."""
    return [_cast(tensor) for tensor in tensors] if may_autocast() else tensors


def _cast(tensor: Tensor) -> Tensor:
    kind = "cuda" if tensor.is_cuda else "cpu"
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if is_eligible and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor
