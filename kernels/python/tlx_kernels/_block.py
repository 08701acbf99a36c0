"""Block attention over jagged sequences, with a fused rotary embedding."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _native, _tuning
from ._arguments import count, flag, optional_number
from ._call import autocast
from ._device import locate
from ._errors import FUNCTION, about, expect_tensor, expect_unnested, refusing_as
from ._operators import Context, expect_operands
from ._passes import copyable, unpack

_CALL = (
    "Tensor[] inputs, Tensor offsets, Tensor? sinu_pos, int block_size, bool causal, float? scale, "
    "bool interleaved, bool rotate_v, SymInt sm_margin"
)


class Options(NamedTuple):
    """The operators and the native half read the fields by position."""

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
    options = Options(block_size, causal, softmax_scale, interleaved, rotate_v, sm_margin)
    return _call("block_attention", {"q": q, "k": k, "v": v}, offsets, sinu_pos, options)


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
    options = Options(block_size, causal, softmax_scale, interleaved, rotate_v, sm_margin)
    return _call("block_attention_qkvpacked", {"qkv": qkv}, offsets, sinu_pos, options)


def _call(
    function: str,
    named: Mapping[str, Tensor],
    offsets: Tensor,
    sinu_pos: Tensor | None,
    options: Options,
) -> Tensor:
    packed = dict.fromkeys("qkv", "qkv") if "qkv" in named else {}
    with refusing_as(function, packed | {"scale": "softmax_scale"}):
        _check(named, offsets, sinu_pos)
        inputs = [autocast(tensor) for tensor in named.values()]
        expect_operands(inputs, (), [("offsets", offsets), ("sinu_pos", sinu_pos)])
        table = None if sinu_pos is None else autocast(sinu_pos)
        out: Tensor = _attention(inputs, offsets, table, *_typed(options))
        return out


def _check(named: Mapping[str, Tensor], offsets: Tensor, sinu_pos: Tensor | None) -> None:
    """Checks what must hold before the native half can."""
    for name, tensor in (*named.items(), ("offsets", offsets)):
        expect_unnested(name, tensor)
    if sinu_pos is not None:
        expect_tensor("sinu_pos", sinu_pos)
        if sinu_pos.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(about(FUNCTION, "sinu_pos", "it gets no gradient; detach it"))
    if (qkv := named.get("qkv")) is not None and (qkv.dim() != 4 or qkv.shape[1] != 3):
        reason = f"expected [tokens, 3, heads, head_dim], found shape {list(qkv.shape)}"
        raise ValueError(about(FUNCTION, "qkv", reason))


def _typed(options: Options) -> Options:
    return Options(
        count(FUNCTION, "block_size", options.block_size),
        flag(FUNCTION, "causal", options.causal),
        optional_number(FUNCTION, "scale", options.scale),
        flag(FUNCTION, "interleaved", options.interleaved),
        flag(FUNCTION, "rotate_v", options.rotate_v),
        count(FUNCTION, "sm_margin", options.sm_margin),
    )


def _describe_call(inputs: Sequence[Tensor], rest: Sequence[Any]) -> tuple[object, ...]:
    """`rest` is the arguments of `_CALL` after the inputs."""
    offsets, sinu_pos, *options = rest
    place = locate(FUNCTION, "q", inputs[0].device)
    tensors = (*unpack(inputs), offsets)
    return *place, tensors, sinu_pos, Options(*options), _tuning.in_force().check_offsets


def _new_output(inputs: list[Tensor], *rest: object) -> Tensor:
    q = unpack(inputs)[0]
    return q.new_empty(q.shape)


def _new_gradient(dout: Tensor, *rest: object) -> Tensor:
    return dout.new_empty((dout.shape[0], 3, *dout.shape[1:]))


@torch.library.custom_op(
    "tlx_kernels::block_attention", mutates_args=(), schema=f"({_CALL}) -> Tensor"
)
def _attention(inputs: list[Tensor], *rest: object) -> Tensor:
    call, out = _describe_call(inputs, rest), _new_output(inputs)
    _native.block_forward(call, out)
    return out


@torch.library.custom_op(
    "tlx_kernels::block_attention_backward",
    mutates_args=(),
    schema=f"(Tensor dout, {_CALL}) -> Tensor",
)
def _backward(dout: Tensor, inputs: list[Tensor], *rest: object) -> Tensor:
    call, dout, packed = _describe_call(inputs, rest), copyable(dout), _new_gradient(dout)
    _native.block_backward(call, (dout, *packed.unbind(1)))
    return packed


def _remember(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors, offsets, sinu_pos, *ctx.options = inputs
    ctx.save_for_backward(offsets, sinu_pos, *tensors)


def _differentiate(ctx: Context, dout: Tensor) -> tuple[object, ...]:
    offsets, sinu_pos, *inputs = ctx.saved_tensors
    rest = (offsets, sinu_pos, *ctx.options)
    packed = _backward(dout, inputs, *rest)
    return [packed] if len(inputs) == 1 else list(packed.unbind(1)), *(None for _ in rest)


_attention.register_fake(_new_output)
_backward.register_fake(_new_gradient)
_attention.register_autograd(_differentiate, setup_context=_remember)
