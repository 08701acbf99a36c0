"""What all the attention functions do: autocast, nested tensors, and errors in their own terms."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ._errors import FUNCTION, REFUSALS, about, expect_tensor, reword
from ._nested import attend_nested
from ._operators import Attend, attend
from ._passes import LENGTHS, Lengths, Options


def call(
    function: str,
    names: Mapping[str, str],
    inputs: Sequence[Tensor],
    lengths: Lengths,
    options: Options,
    variant: Attend | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the LSE. `names` has what `function` calls the passes' arguments."""
    # `refusing_as` would add a microsecond to each call.
    try:
        is_nested = check(inputs, lengths)
        if torch._C._is_any_autocast_enabled():
            inputs = [autocast(tensor) for tensor in inputs]
        chosen = attend if variant is None else variant
        if is_nested:
            return attend_nested(inputs, lengths, options, chosen)
        return chosen(inputs, lengths, options)
    except REFUSALS as error:
        reword(error, function, names)
        raise


def check(inputs: Sequence[Tensor], lengths: Lengths) -> bool:
    """Checks what must hold before the native half can, and tells whether an input is nested."""
    is_nested = False
    for index, tensor in enumerate(inputs):
        expect_tensor("qkv"[index], tensor)
        is_nested |= tensor.is_nested
    for index, numbers in enumerate(lengths):
        if numbers is not None:
            expect_tensor(LENGTHS[index], numbers)
    packed, parts = inputs[-1], 4 - len(inputs)
    if parts > 1 and (packed.dim() < 4 or packed.shape[-3] != parts):
        reason = f"expected [..., {parts}, heads, head_dim], found shape {list(packed.shape)}"
        raise ValueError(about(FUNCTION, "v", reason))
    return is_nested


def autocast(tensor: Tensor) -> Tensor:
    """As for PyTorch's own attention, every float but a double takes autocast's type."""
    kind = "cuda" if tensor.is_cuda else "cpu"
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if is_eligible and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor
