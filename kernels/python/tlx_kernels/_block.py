"""Block attention over jagged sequences, with a fused rotary embedding."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import _native
from ._allocate import Allocate, allocator, new_empty
from ._arguments import count, flag, optional_number
from ._call import autocast
from ._device import locate
from ._errors import FUNCTION, about, expect_tensor, expect_unnested, refusing_as, unsupported
from ._operator import BACKWARD_ARGUMENTS, Operator, Tensors, differentiable
from ._passes import copyable
from ._tuning import Tuning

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
    with refusing_as("block_attention", _NAMES):
        expect_unnested("q", q)
        expect_unnested("k", k)
        expect_unnested("v", v)
        options = _options(
            offsets, sinu_pos, block_size, causal, softmax_scale, interleaved, rotate_v, sm_margin
        )
        return _attend(autocast((q, k, v)), options)[0]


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
    with refusing_as("block_attention_qkvpacked", _QKV_NAMES):
        expect_unnested("qkv", qkv)
        if qkv.dim() != 4 or qkv.shape[1] != 3:
            reason = f"expected [tokens, 3, heads, head_dim], found shape {list(qkv.shape)}"
            raise ValueError(about(FUNCTION, "qkv", reason))
        options = _options(
            offsets, sinu_pos, block_size, causal, softmax_scale, interleaved, rotate_v, sm_margin
        )
        return _attend(autocast((qkv,)), options)[0]


def _options(
    offsets: Tensor,
    sinu_pos: Tensor | None,
    block_size: int,
    causal: bool,
    scale: float | None,
    interleaved: bool,
    rotate_v: bool,
    sm_margin: int,
) -> Options:
    expect_unnested("offsets", offsets)
    if sinu_pos is not None:
        expect_tensor("sinu_pos", sinu_pos)
        if sinu_pos.requires_grad and torch.is_grad_enabled():
            raise unsupported(FUNCTION, "sinu_pos", "it gets no gradient; detach it")
        [sinu_pos] = autocast((sinu_pos,))
    return Options(
        offsets,
        sinu_pos,
        count(FUNCTION, "block_size", block_size),
        flag(FUNCTION, "causal", causal),
        optional_number(FUNCTION, "scale", scale),
        flag(FUNCTION, "interleaved", interleaved),
        flag(FUNCTION, "rotate_v", rotate_v),
        count(FUNCTION, "sm_margin", sm_margin),
    )


def _describe_call(inputs: Tensors, options: Options, tuning: Tuning) -> tuple[object, ...]:
    return *locate(FUNCTION, "q", inputs[0].device), inputs, options, tuning.check_offsets


def _new_output(inputs: Tensors, options: Options, allocate: Allocate = new_empty) -> Tensors:
    q = inputs[0]
    shape = (*q.shape,)
    return (allocate(q, shape if len(inputs) > 1 else shape[:1] + shape[2:], q.dtype),)


def _forward(inputs: Tensors, options: Options, tuning: Tuning) -> Tensors:
    call = _describe_call(inputs, options, tuning)
    outputs = _new_output(inputs, options, allocator(inputs[0]))
    _native.block_forward(call, *outputs)
    return outputs


def _new_gradient(inputs: Tensors, *_: object) -> Tensors:
    q = inputs[0]
    return [q.new_empty(q.shape[0], 3, *q.shape[-2:])]


def _backward(
    inputs: Tensors, options: Options, tuning: Tuning, _: Tensors, dout: Tensor | None, dlse: None
) -> Tensors:
    call, packed = _describe_call(inputs, options, tuning), _new_gradient(inputs)
    dout = torch.zeros_like(packed[0][:, 0]) if dout is None else dout
    _native.block_backward(call, copyable(dout), packed)
    return packed


_attend = differentiable(
    Operator("block_attention", Options, _forward, _new_output),
    Operator("block_attention_backward", Options, _backward, _new_gradient, BACKWARD_ARGUMENTS),
    keep=lambda inputs, options, outputs: (inputs, options, ()),
    by_input=lambda packed, inputs, options: packed if len(inputs) == 1 else packed[0].unbind(1),
)
