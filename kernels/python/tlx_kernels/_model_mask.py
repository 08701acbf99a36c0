"""What a transformers model's mask says, without the matrix that eager attention would get.

transformers asks for a mask once in each forward pass, and hands it to every layer. It composes
its own masks of a causal or bidirectional pattern, a window or chunks, documents and padding, and
tells which by its arguments. Whatever else a model adds is refused.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._errors import about
from ._premises import Verdict, require, settle

FUNCTION = "tlx_kernels.register_transformers"

MaskFunction = Callable[..., Any]


def refusal(reason: str, name: str = "attention_mask") -> str:
    return about(FUNCTION, name, f'{reason}; use `attn_implementation="eager"`')


_OWN_MASK = refusal("this model's own mask is not supported")
_AS_MATRIX = refusal("this model computes with its mask as a matrix, which is not supported")


class Tokens(NamedTuple):
    """The real tokens on one side of a padded batch. No shape depends on the data."""

    order: Tensor
    """Moves the padding to the end, where it lies outside every sequence."""
    offsets: Tensor

    def gather(self, tensor: Tensor) -> Tensor:
        return tensor.flatten(0, 1).index_select(0, self.order)


def real_tokens(is_real: Tensor) -> Tokens:
    order = (~is_real).flatten().to(torch.uint8).argsort(stable=True)
    return Tokens(order, pad(is_real.sum(1).cumsum(0, dtype=torch.int32), (1, 0)))


class Padding(NamedTuple):
    is_real_query: Tensor
    is_real_key: Tensor
    queries: Tokens | None
    """`None` if each query sees all real keys."""
    keys: Tokens
    top_left: bool


class _NoMatrix(NotImplementedError, AttributeError):
    """It is an `AttributeError` too, so that `hasattr` works."""


@dataclass(eq=False)
class ModelMask:
    """Stands in for the matrix, and refuses to be used as one."""

    shape: tuple[int, int, int, int]
    left: int | None = None
    right: int | None = None
    padding: Padding | None = None
    documents: Tensor | None = None
    """The offsets of a packed batch."""
    may_be_packed: bool = False
    """The first layer that is given positions must look for documents."""
    was_given: bool = False
    """Whether the model's caller passed an `attention_mask`."""
    is_supported: Verdict = True
    """Only a layer refuses, as models also make masks that none uses."""
    objection: str = _OWN_MASK
    ndim: int = 4
    """Tells transformers that this mask is finished."""

    def contiguous(self) -> "ModelMask":
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoMatrix(_AS_MATRIX)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError(_AS_MATRIX)

    __torch_function__ = classmethod(_refuse)  # type: ignore[arg-type, var-annotated]
    __getitem__ = __setitem__ = __invert__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __and__ = __or__ = _refuse
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self._refuse() if isinstance(other, (int, float)) else self is other


def document_offsets(continues: Tensor) -> Tensor | None:
    """The offsets, given whether each token but a row's first continues a document."""
    if settle(continues.all()) is True:
        return None
    starts = pad(pad(~continues, (1, 0), value=True).flatten(), (0, 1), value=True)
    return starts.nonzero().flatten().int()


def read_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor,
    kv_offset: int,
    mask_function: MaskFunction,
    attention_mask: Tensor | ModelMask | None,
    device: torch.device,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool | None = None,
    use_vmap: bool = False,
    config: object = None,
    **_: object,
) -> ModelMask:
    """Takes the arguments of transformers' `eager_mask`."""
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

    if isinstance(attention_mask, ModelMask):
        return attention_mask
    mask = ModelMask((batch_size, 1, q_length, kv_length), was_given=attention_mask is not None)
    is_plain = mask_function is causal_mask_function or mask_function is bidirectional_mask_function
    is_chunked = local_size is not None and local_size == getattr(
        config, "attention_chunk_size", None
    )
    is_own = use_vmap or not (is_plain or mask_function.__name__ == "and_mask")
    is_own = is_own or (attention_mask is not None and attention_mask.ndim != 2)
    if is_own or (local_size is not None and is_chunked and kv_offset + kv_length > local_size):
        mask.is_supported = False
        return mask
    if is_plain:
        mask.right = 0 if mask_function is causal_mask_function else None
    elif allow_is_bidirectional_skip is None:
        mask.left, mask.right = None if local_size is None else local_size - 1, 0
    else:
        mask.left = mask.right = local_size

    # Each query stands at one of the keys. A static cache has more, which nothing has filled yet.
    own_keys = torch.arange(q_length, device=device) + (q_offset - kv_offset)
    keys = torch.arange(kv_length, device=device)
    room = None if isinstance(q_offset, Tensor) else kv_offset + kv_length - q_offset - q_length
    is_real = None
    if attention_mask is not None:
        is_real = pad(attention_mask[:, kv_offset:].bool(), (0, kv_length))[:, :kv_length]
        is_real = is_real.expand(batch_size, -1)
    if mask.right is not None and room != 0:
        if mask.right != 0 or (room is not None and room < 0):
            mask.is_supported = False
            return mask
        is_filled = (keys <= own_keys[-1:]).expand(batch_size, -1)
        is_real = is_filled if is_real is None else is_real & is_filled

    is_square = room == 0 and q_length == kv_length
    if not is_plain:
        rows = torch.arange(batch_size, device=device)[:, None]

        def shows(queries: Tensor, keys: Tensor) -> Tensor:
            visible: Tensor = mask_function(
                rows, 0, queries[None] + kv_offset, keys[None] + kv_offset
            )
            return visible.expand(batch_size, -1)

        continues = None
        if is_square and is_real is None and mask.right == 0 and not allow_is_causal_skip:
            continues = shows(keys[1:], keys[:-1])
            mask.documents = document_offsets(continues)
        _confirm_edges(mask, shows, own_keys, is_real, continues)
    if is_real is not None and settle(is_real.all()) is not True:
        _add_padding(mask, is_real, own_keys, is_square)
    elif is_square and mask.right == 0 and mask.documents is None:
        mask.may_be_packed = True
    return mask


def _confirm_edges(
    mask: ModelMask,
    shows: Callable[[Tensor, Tensor], Tensor],
    own_keys: Tensor,
    is_real: Tensor | None,
    continues: Tensor | None,
) -> None:
    """Holds the model's function to our reading of it, on both sides of each edge of the window."""
    last = mask.shape[3] - 1
    left, right = (last if reach is None else reach for reach in (mask.left, mask.right))
    queries = own_keys.repeat(4)
    keys = torch.cat([own_keys + step for step in (-left - 1, -left, right, right + 1)])
    keys = keys.clamp(0, last)
    expected = (keys >= queries - left) & (keys <= queries + right)
    if continues is not None:
        documents = pad((~continues).cumsum(1), (1, 0))
        expected = expected & (documents[:, queries] == documents[:, keys])
    agrees = shows(queries, keys) == expected
    agrees = agrees if is_real is None else agrees | ~is_real[:, keys]
    require(agrees.all(), NotImplementedError, _OWN_MASK)


def _add_padding(mask: ModelMask, is_real: Tensor, own_keys: Tensor, is_square: bool) -> None:
    """The kernels get the real tokens alone, and count a window in those."""
    _, _, q_length, kv_length = mask.shape
    is_real_query = is_real[:, own_keys.clamp(0, kv_length - 1)]
    if mask.right is None:
        is_real_query = is_real_query if is_square else torch.ones_like(is_real_query)
        mask.padding = Padding(is_real_query, is_real, None, real_tokens(is_real), False)
        return
    if mask.left is not None and q_length == 1:
        is_real = is_real & (torch.arange(kv_length, device=is_real.device) >= own_keys - mask.left)
        mask.left = None
    if mask.left is not None:
        runs = (is_real & ~pad(is_real, (1, -1))).sum(1)
        fits = torch.full_like(runs, kv_length - 1) <= mask.left
        mask.is_supported = settle(((runs <= 1) | fits).all())
        mask.objection = refusal("padding between real tokens does not combine with a window")
    # Aligned top-left, the padding at the end of a row sees what it does in eager attention.
    is_trailing = is_real.flip(1).cumsum(1).flip(1) == 0
    queries = real_tokens(is_real | is_trailing if is_square else is_real_query)
    mask.padding = Padding(is_real_query, is_real, queries, real_tokens(is_real), is_square)
