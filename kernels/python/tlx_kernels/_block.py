"""Block attention over jagged sequences, with a fused rotary embedding."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._arguments import count, flag, optional_number
from ._call import autocast
from ._errors import FUNCTION, about, expect_tensor, expect_unnested, refusing_as, unsupported
from ._native import block_backward, block_forward, new_empty
from ._operator import BACKWARD_ARGUMENTS, Operator, Tensors, differentiable, prepared

_NAMES = {"scale": "softmax_scale"}
_QKV_NAMES = _NAMES | dict.fromkeys("qkv", "qkv")


class Options(NamedTuple):
    """The operators' schema is made from these fields, and the native half reads them by name."""

    offsets: Tensor
    sinu_pos: Tensor | None
    block_size: int
    causal: bool
    scale: float | None
    interleaved: bool
    rotate_v: bool
    sm_margin: int


@prepared
def block_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    sinu_pos: Tensor | None = None,
    *,
    block_size: int = 64,
    causal: bool = False,
    softmax_scale: float | None = None,
    interleaved: bool = True,
    rotate_v: bool = True,
    sm_margin: int = 0,
) -> Tensor:
    """Self-attention in which each token sees only its own block of its sequence. It has autograd.

    The gradients of `q`, `k` and `v` are views of one `[tokens, 3 * heads * head_dim]` matrix.

    Args:
        q: `[tokens, heads, head_dim]`, of bfloat16 or float16, with a head dim of 64 or 128.
        k: Shaped like `q`.
        v: Shaped like `q`.
        offsets: int32 `[batch + 1]`: where each sequence starts, and where the last ends.
        sinu_pos: `[tokens, head_dim]`, of `q`'s type: each token's sines, then its cosines. If it
            is given, the inputs are unrotated, and each pair `(a, b)` of them counts as
            `(a * cos - b * sin, b * cos + a * sin)`. It gets no gradient.
        block_size: 32, 64 or 128. Blocks count from the start of each sequence.
        causal: Hides the later tokens of a block.
        softmax_scale: Any finite number; `1 / sqrt(head_dim)` by default.
        interleaved: Whether a pair is two neighbours, or else one element from each half.
        rotate_v: Whether `v` is rotated, as well as `q` and `k`.
        sm_margin: How many multiprocessors to leave to other kernels.

    Returns:
        `out`, shaped like `q`. Rows outside every sequence get zeros.
    """
    choices = block_size, causal, softmax_scale, interleaved, rotate_v, sm_margin
    with refusing_as("block_attention", _NAMES):
        return _call((q, k, v), offsets, sinu_pos, *choices)


@prepared
def block_attention_qkvpacked(
    qkv: Tensor,
    offsets: Tensor,
    sinu_pos: Tensor | None = None,
    *,
    block_size: int = 64,
    causal: bool = False,
    softmax_scale: float | None = None,
    interleaved: bool = True,
    rotate_v: bool = True,
    sm_margin: int = 0,
) -> Tensor:
    """`block_attention` on a projection's output, viewed as `[tokens, 3, heads, head_dim]`.

    The backward pass writes the gradient of `qkv` in place, so autograd joins no parts.
    """
    choices = block_size, causal, softmax_scale, interleaved, rotate_v, sm_margin
    with refusing_as("block_attention_qkvpacked", _QKV_NAMES):
        return _call((qkv,), offsets, sinu_pos, *choices)


def _call(
    inputs: Tensors,
    offsets: Tensor,
    sinu_pos: Tensor | None,
    block_size: int,
    causal: bool,
    scale: float | None,
    interleaved: bool,
    rotate_v: bool,
    sm_margin: int,
) -> Tensor:
    for name, tensor in [*zip("qkv", inputs, strict=False), ("offsets", offsets)]:
        expect_unnested(name, tensor)
    if len(inputs) == 1 and (inputs[0].dim() != 4 or inputs[0].shape[1] != 3):
        reason = f"expected [tokens, 3, heads, head_dim], found shape {list(inputs[0].shape)}"
        raise ValueError(about(FUNCTION, "qkv", reason))
    if sinu_pos is not None:
        expect_tensor("sinu_pos", sinu_pos)
        if sinu_pos.requires_grad and torch.is_grad_enabled():
            raise unsupported(FUNCTION, "sinu_pos", "it gets no gradient; detach it")
        [sinu_pos] = autocast((sinu_pos,))
    options = Options(
        offsets,
        sinu_pos,
        count(FUNCTION, "block_size", block_size),
        flag(FUNCTION, "causal", causal),
        optional_number(FUNCTION, "scale", scale),
        flag(FUNCTION, "interleaved", interleaved),
        flag(FUNCTION, "rotate_v", rotate_v),
        count(FUNCTION, "sm_margin", sm_margin),
    )
    return _attend(autocast(inputs), options)[0]


def _new_output(inputs: Tensors, options: Options) -> Tensors:
    q = inputs[0]
    return (new_empty(q, q.shape if len(inputs) > 1 else q.shape[:1] + q.shape[2:], q.dtype),)


def _new_gradient(inputs: Tensors, *_: object) -> Tensors:
    q = inputs[0]
    return [new_empty(q, (q.shape[0], 3, *q.shape[-2:]), q.dtype)]


_attend = differentiable(
    Operator("block_attention", Options, block_forward, _new_output),
    Operator(
        "block_attention_backward", Options, block_backward, _new_gradient, BACKWARD_ARGUMENTS
    ),
    keep=lambda inputs, options, outputs: (inputs, options, ()),
    by_input=lambda packed, inputs, options: packed if len(inputs) == 1 else packed[0].unbind(1),
)
