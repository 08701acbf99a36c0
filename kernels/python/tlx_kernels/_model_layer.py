"""The attention of one layer of a transformers model.

The model's mask decides what a query sees, as it does in eager attention. A layer's `is_causal`
and `sliding_window` are hints for other kernels, and some models have them wrong.
"""

from typing import Any

import torch
from torch import Tensor

from ._attention import flash_attn_func, flash_attn_varlen_func
from ._errors import about
from ._model_documents import Offsets, given_offsets, look_for_documents, same_document
from ._model_mask import FUNCTION, ModelMask, read_now


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: ModelMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, length, head_dim]`, and gives `[batch, length, heads, head_dim]`."""
    q, k, v = _heads_last(query, key, value)
    options, documents = _read(attention_mask, module, q, k, extras)
    options |= _scores(dropout, scaling, extras)
    if (bias := extras.get("position_bias")) is not None:
        options["bias"] = bias + options["bias"] if "bias" in options else bias
    if (chosen := _chosen_keys(module, q, k, extras)) is not None:
        options["mask"] = chosen & options["mask"] if "mask" in options else chosen
    offsets = given_offsets(q, k, options.get("mask"), extras) or documents
    if offsets is None:
        return flash_attn_func(q, k, v, **options), None
    if "mask" in options or "bias" in options:
        options["mask"] = same_document(q, k, offsets) & options.get("mask", True)
        return flash_attn_func(q, k, v, **options), None
    rows, (q, k, v) = q.shape[:2], [tensor.flatten(0, 1) for tensor in (q, k, v)]
    out = flash_attn_varlen_func(q, k, v, *offsets, 0, extras.get("max_length_k", 0), **options)
    return out.unflatten(0, rows), None


def attend_to_pages(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """`attend` in continuous batching, whose cache tells each layer's window."""
    if (cache := extras.get("cache")) is None:
        return attend(module, query, key, value, attention_mask, dropout, scaling, **extras)  # type: ignore[arg-type]
    for name in "position_bias", "indices", "block_indices":
        if extras.get(name) is not None:
            raise NotImplementedError(about(FUNCTION, name, "continuous batching does not take it"))
    layer, (q, k, v) = module.layer_idx, _heads_last(query, key, value)
    places = extras["read_index"], extras["write_index"]
    k, v = cache.update(k.transpose(1, 2), v.transpose(1, 2), layer, *places)
    window, k_offsets = cache.sliding_windows[layer], extras["cu_seq_lens_k"]
    if isinstance(k_offsets, dict):
        k_offsets = k_offsets["full_attention" if window == 1 else "sliding_attention"]
    options = _scores(dropout, scaling, extras) | {"window_size": (window - 1 or None, 0)}
    out = flash_attn_varlen_func(q[0], k, v, extras["cu_seq_lens_q"], k_offsets, 0, 0, **options)
    return out[None], None


def _heads_last(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    # Norms that work in float32 can leave some of the three wider than the rest.
    dtype = value.dtype if query.dtype == torch.float32 else query.dtype
    return [tensor.transpose(1, 2).to(dtype) for tensor in (query, key, value)]


def _scores(dropout: float, scaling: float | None, extras: dict[str, Any]) -> dict[str, Any]:
    softcap, sinks = extras.get("softcap"), extras.get("s_aux")
    return {"dropout_p": dropout, "softmax_scale": scaling, "softcap": softcap, "sinks": sinks}


def _read(
    mask: ModelMask | Tensor | None,
    module: torch.nn.Module,
    q: Tensor,
    k: Tensor,
    extras: dict[str, Any],
) -> tuple[dict[str, Any], Offsets | None]:
    """The keywords of `flash_attn_func` that say what `mask` does, and its documents."""
    if mask is None:
        _expect_no_mask(module, q, k, extras)
        return {}, None
    mask = read_now(mask) if isinstance(mask, ModelMask) else mask
    if isinstance(mask, ModelMask):
        # Only a window ties a mask to its shape. Eager attention would broadcast the matrix.
        fits = mask.right is None or mask.shape == (q.shape[0], 1, q.shape[1], k.shape[1])
        if mask.matrix is not None or not fits:
            mask = mask.evaluate()
    if isinstance(mask, Tensor):
        matrix = mask[..., : k.shape[1]]
        if matrix.dtype == torch.bool:
            return {"mask": matrix}, None
        return {"bias": matrix if matrix.is_floating_point() else matrix.float()}, None
    options: dict[str, Any] = {
        "window_size": (mask.left, mask.right),
        "attention_chunk": mask.chunk,
    }
    for name, tensor in ("mask", mask.visible), ("seqused_k", mask.used):
        if tensor is not None:
            options[name] = tensor.to(q.device)
    if extras.get("cu_seq_lens_q") is None:
        look_for_documents(mask, extras.get("position_ids"))
    documents = None if mask.documents is None else mask.documents.to(q.device)
    return options, None if documents is None else (documents, documents)


def _expect_no_mask(module: torch.nn.Module, q: Tensor, k: Tensor, extras: dict[str, Any]) -> None:
    """Code from outside transformers may leave the mask to any implementation but the eager one."""
    is_causal, window = extras.get("is_causal"), extras.get("sliding_window")
    is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    wants_one = (is_causal and q.shape[1] > 1) or (window is not None and k.shape[1] > window)
    if wants_one and not type(module).__module__.startswith("transformers."):
        reason = (
            'a layer asks for one that its model did not make; use `attn_implementation="sdpa"`'
        )
        raise NotImplementedError(about(FUNCTION, "attention_mask", reason))


def _chosen_keys(module: Any, q: Tensor, k: Tensor, extras: dict[str, Any]) -> Tensor | None:
    """The mask of the keys, or of the blocks of keys, that an indexer has chosen for each query."""
    if (indices := extras.get("indices")) is not None:
        indices, size = indices[:, None], 1
    elif (indices := extras.get("block_indices")) is not None:
        size = module.indexer.block_size
    else:
        return None
    blocks = -(-k.shape[1] // size)
    # One more column takes the places that are unused.
    chosen: Tensor = indices.new_zeros((*indices.shape[:-1], blocks + 1), dtype=torch.bool)
    chosen = chosen.scatter(-1, indices.where(indices >= 0, blocks).long(), True)
    chosen = chosen.repeat_interleave(size, -1)[..., : k.shape[1]]
    groups = chosen.shape[1]
    return chosen if groups == 1 else chosen.repeat_interleave(q.shape[2] // groups, 1)
