"""What a transformers model's mask says, as arguments of `flash_attn_func`.

transformers asks for a mask once in each forward pass, and hands it to every layer. It composes
its own masks of a causal or bidirectional pattern, a window or chunks, documents and padding, and
tells which by its arguments. Those need no matrix. Any other is evaluated for each query and key.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._lazy_matrix import LazyMatrix
from ._premises import require, settle

FUNCTION = "tlx_kernels.register_transformers"

_MISREAD = 'tlx_kernels misreads a mask of this transformers; use `attn_implementation="eager"`'

NEED_TENSORS: set[type] = set()
"""The configurations of models that treat a mask otherwise unless it is a tensor."""


class ModelMask(LazyMatrix):
    """A key is visible if all attributes agree, unless the model has used the matrix."""

    left: int | None = None
    right: int | None = None
    chunk: int = 0
    used: Tensor | None = None
    """How many keys of a static cache are filled."""
    visible: Tensor | None = None
    """The real keys of a padded batch, or the whole of a model's own mask."""
    documents: Tensor | None = None
    """The offsets of a packed batch."""
    may_be_packed: bool = False
    """The first layer that is given positions must look for documents."""
    was_given: bool = False
    """Whether the model's caller passed an `attention_mask`."""
    deferred: dict[str, Any] | None = None
    """The arguments of `read_mask`, if it has left the reading to `read_now`."""
    reading: "ModelMask | Tensor | None" = None


def document_offsets(continues: Tensor) -> Tensor | None:
    """The offsets, given whether each token but a row's first continues a document."""
    if settle(continues.all()) is True:
        return None
    starts = pad(pad(~continues, (1, 0), value=True).flatten(), (0, 1), value=True)
    return starts.nonzero().flatten().int()


def read_mask(*, may_defer: bool = False, **arguments: Any) -> ModelMask | Tensor:
    """Takes the arguments of transformers' `eager_mask`.

    Continuous batching uses no mask, so it must not wait for the GPU to find its documents.
    """
    from transformers.masking_utils import sdpa_mask

    if isinstance(given := arguments["attention_mask"], ModelMask):
        return given
    arguments = {"dtype": torch.float32, "q_offset": 0, "kv_offset": 0, **arguments}
    whole = arguments | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    shape = (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"])
    mask, own = (ModelMask(shape, sdpa_mask, whole) for _ in range(2))
    if type(arguments.get("config")) in NEED_TENSORS:
        return own.evaluate()
    # A static cache writes to its offset before any layer attends.
    if may_defer and given is None and not isinstance(arguments["q_offset"], Tensor):
        own.deferred = arguments
        return own
    if _read_parts(mask, **arguments):
        return mask
    own.visible = sdpa_mask(**whole)
    return own


def read_now(mask: ModelMask) -> ModelMask | Tensor:
    """What `read_mask` would have given without `may_defer`."""
    if mask.deferred is None or mask.matrix is not None:
        return mask
    if mask.reading is None:
        mask.reading = read_mask(**mask.deferred)
    return mask.reading


def _read_parts(
    mask: ModelMask,
    q_offset: int | Tensor,
    kv_offset: int,
    mask_function: Callable[..., Any],
    attention_mask: Tensor | None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool | None = None,
    use_vmap: bool = False,
    config: object = None,
    **others: object,
) -> bool:
    """Fills in `mask`, if that can be done without a matrix."""
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

    is_plain = mask_function is causal_mask_function or mask_function is bidirectional_mask_function
    if use_vmap or not (is_plain or mask_function.__name__ == "and_mask"):
        return False
    if attention_mask is not None and attention_mask.ndim != 2:
        return False
    if is_plain:
        mask.right = 0 if mask_function is causal_mask_function else None
    elif allow_is_bidirectional_skip is not None:
        mask.left = mask.right = local_size
    elif local_size is None or local_size != getattr(config, "attention_chunk_size", None):
        mask.left, mask.right = None if local_size is None else local_size - 1, 0
    elif local_size != getattr(config, "sliding_window", None) and kv_offset == 0:
        mask.chunk, mask.right = local_size, 0
    else:
        return False

    # Each query stands at one of the keys. A static cache has more, which nothing has filled yet.
    batch, _, q_length, kv_length = mask.shape
    first = q_offset - kv_offset
    is_aligned = not isinstance(first, Tensor) and first + q_length == kv_length
    if mask.right is not None and not is_aligned:
        if mask.right != 0 or (not isinstance(first, Tensor) and first + q_length > kv_length):
            return False
        used = torch.zeros(batch, dtype=torch.int32, device=mask.device) + (first + q_length)
        mask.used = used.int()
    if attention_mask is not None:
        is_real = pad(attention_mask[:, kv_offset:].bool(), (0, kv_length))[:, :kv_length]
        mask.was_given = True
        mask.visible = None if settle(is_real.all()) is True else is_real[:, None, None]

    may_be_packed = is_aligned and q_length == kv_length and mask.right == 0
    may_be_packed = may_be_packed and mask.visible is None
    mask.may_be_packed = may_be_packed
    if is_plain:
        return True
    # A model's chunks start after a row's padding, and run on through its documents.
    has_documents = may_be_packed and not allow_is_causal_skip
    if mask.chunk and (has_documents or mask.visible is not None):
        return False
    rows = torch.arange(batch, device=mask.device)[:, None]

    def shows(queries: Tensor, keys: Tensor) -> Tensor:
        visible: Tensor = mask_function(rows, 0, queries[None] + kv_offset, keys[None] + kv_offset)
        return visible.expand(batch, -1)

    own_keys, continues = torch.arange(q_length, device=mask.device) + first, None
    if has_documents:
        continues = shows(own_keys[1:], own_keys[:-1])
        mask.documents = document_offsets(continues)
        mask.may_be_packed = mask.documents is None
    _confirm_edges(mask, shows, own_keys, continues)
    return True


def _confirm_edges(
    mask: ModelMask,
    shows: Callable[[Tensor, Tensor], Tensor],
    own_keys: Tensor,
    continues: Tensor | None,
) -> None:
    """Holds the model's function to our reading of it, on both sides of each edge of the window."""
    last = mask.shape[3] - 1
    left, right = (last if reach is None else reach for reach in (mask.left, mask.right))
    first = own_keys - (own_keys % mask.chunk if mask.chunk else left)
    queries = own_keys.repeat(4)
    keys = torch.cat([first - 1, first, own_keys + right, own_keys + right + 1]).clamp(0, last)
    expected = (keys >= first.repeat(4)) & (keys <= queries + right)
    if continues is not None:
        documents = pad((~continues).cumsum(1), (1, 0))
        expected = expected & (documents[:, queries] == documents[:, keys])
    require((shows(queries, keys) == expected).all(), NotImplementedError, _MISREAD)
