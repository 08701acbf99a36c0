"""Attention with the interface of PyTorch's own, and as an implementation of that."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import register_flash_attention_impl

from ._attention import attend_like_q
from ._errors import about, rename
from ._native import current_simulator
from ._torch import is_deterministic, is_transformed

_NAME = "scaled_dot_product_attention"
_NAMES = {"q": "query", "k": "key", "v": "value", "softmax_scale": "scale", "causal": "is_causal"}
_NAMES |= {"mask": "attn_mask", "bias": "attn_mask"}

_WIDEST_HEAD, _WIDEST_TO_LEARN_A_BIAS = 512, 256
_CAPABILITIES = ((9, 0), (10, 0), (10, 3))


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`flash_attn_func` with the arguments of `torch.nn.functional.scaled_dot_product_attention`.

    Args:
        query: `[..., heads, q_len, head_dim]`, of bfloat16 or float16. It may be a nested tensor
            whose `q_len` is jagged. The axes before `q_len` broadcast with those of the others.
        key: `[..., heads, k_len, head_dim]`.
        value: Shaped like `key`, but for a head dim of its own.
        attn_mask: It broadcasts to `[..., heads, q_len, k_len]`. Bools say which keys are seen.
            Floats are added to the scores, and get a gradient. It may also be a `CausalBias`.
        is_causal: Query `i` sees the keys up to `i`: this mask aligns top-left.
        enable_gqa: Lets each head of `key` and `value` serve a group of neighbouring heads.

    Returns:
        `[..., heads, q_len, head_dim]`, laid out like `query`. A row that sees no key gets zeros.
    """
    options: dict[str, Any] = {"dropout_p": dropout_p, "softmax_scale": scale, "causal": is_causal}
    inputs, aligns_top_left = [query, key, value], True
    if type(attn_mask).__name__ == "CausalBias":
        aligns_top_left = attn_mask.variant.name == "UPPER_LEFT"  # type: ignore[union-attr]
        attn_mask, options["causal"] = None, True
    for name, x in zip(("query", "key", "value"), inputs, strict=True):
        if not isinstance(x, Tensor) or x.dim() < 2:
            raise ValueError(about(_NAME, name, "expected a tensor of [..., length, head_dim]"))
    outer = None
    if not all([x.dim() == 4 and x.shape[:2] == query.shape[:2] for x in inputs]):
        outer, inputs, attn_mask = _broadcast(inputs, attn_mask, enable_gqa)
    q, k, v = [x.transpose(1, 2) for x in inputs]
    if attn_mask is not None:
        options["mask" if getattr(attn_mask, "dtype", None) == torch.bool else "bias"] = attn_mask
    if options["causal"] and aligns_top_left and q.shape[1] != k.shape[1]:
        k, v = _align_top_left(q, k, v, options)
    try:
        out: Tensor = attend_like_q(q, k, v, **options).transpose(1, 2)
    except (NotImplementedError, TypeError, ValueError) as error:
        rename(error, _NAMES, _NAME, "flash_attn_func")
        raise
    return out if outer is None else out.reshape(*outer, *out.shape[2:])


def _broadcast(
    inputs: list[Tensor], mask: Tensor | None, enable_gqa: bool
) -> tuple[list[int] | None, list[Tensor], Tensor | None]:
    """The output's axes before its rows, unless they are two; and the tensors with four axes."""
    heads = [x.shape[-3] if x.dim() > 2 else 1 for x in inputs]
    own = heads[0] if enable_gqa else max(heads)
    for name, count in zip(("query", "key", "value"), heads, strict=True):
        if count not in (1, own) and not (enable_gqa and count > 0 and own % count == 0):
            reason = f"its {count} heads do not fit {own}; groups of heads need `enable_gqa`"
            raise ValueError(about(_NAME, name, reason))
    has_one_batch = all([x.dim() == 4 and x.shape[0] == inputs[0].shape[0] for x in inputs])
    if has_one_batch and heads[0] == own and heads[1] == heads[2]:
        return None, inputs, mask
    batch = torch.broadcast_shapes(*[x.shape[:-3] for x in inputs])  # type: ignore[no-untyped-call]
    outer = [*batch, own] if max([x.dim() for x in inputs]) > 2 else []

    def with_batch(x: Tensor, heads: int) -> Tensor:
        count = x.shape[-3] if x.dim() > 2 else 1
        x = x.expand(*batch, heads if count == 1 else count, *x.shape[-2:])
        x = x.flatten(0, -4) if batch else x[None]
        return x if count in (1, heads) else x.repeat_interleave(heads // count, 1)

    shared = heads[1] if heads[1] == heads[2] else own
    if isinstance(mask, Tensor) and mask.dim() > 3:
        mask = with_batch(mask, mask.shape[-3])
    return outer, [*map(with_batch, inputs, (own, shared, shared))], mask


def _align_top_left(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> list[Tensor]:
    """The keys that count, given `options` whose causal mask it rewrites."""
    if q.is_nested or k.is_nested:
        reason = "nested queries and keys must have the very same offsets for it"
        raise NotImplementedError(about(_NAME, "is_causal", reason))
    queries, keys = q.shape[1], k.shape[1]
    if queries > keys:
        options["causal"], options["window_size"] = False, (None, queries - keys)
        return [k, v]
    for name in "mask", "bias":
        if isinstance(options.get(name), Tensor) and options[name].shape[-1:] == (keys,):
            options[name] = options[name][..., :queries]
    return [k[:, :queries], v[:, :queries]]


class _Override:
    """While it lasts, PyTorch's operator is ours wherever it can be.

    It stands in for the whole operator. The flash backend alone would miss masks, wide heads, and
    the calls that PyTorch gives to cuDNN.
    """

    def __init__(self) -> None:
        self.library: torch.library.Library | None = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        for key in "AutogradCUDA", "CUDA", "AutogradCPU", "CPU":
            self.library.impl(_NAME, _dispatch, key)  # type: ignore[no-untyped-call]

    def remove(self) -> None:
        self.library = None


def _dispatch(*args: Any, **kwargs: Any) -> Any:
    if _is_ours(*args):
        return scaled_dot_product_attention(*args, **kwargs)
    return torch.ops.aten.scaled_dot_product_attention.default.decompose(*args, **kwargs)


def _is_ours(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
) -> bool:
    if query.is_cuda:
        has_kernels = torch.cuda.get_device_capability(query.device) in _CAPABILITIES
    else:
        has_kernels = current_simulator().get(None) is not None
    learns = attn_mask is not None and attn_mask.requires_grad
    widest = _WIDEST_TO_LEARN_A_BIAS if learns else _WIDEST_HEAD
    return (
        has_kernels
        and query.dtype in (torch.bfloat16, torch.float16)
        and all(x.dim() >= 2 and 0 < x.shape[-1] <= widest for x in (query, value))
        and dropout_p < 1
        # The gradient of a bias is summed in any order.
        and not (learns and is_deterministic())
        and not is_transformed()
        and torch.backends.cuda.flash_sdp_enabled()  # type: ignore[no-untyped-call]
    )


register_flash_attention_impl("tlx", register_fn=_Override)
