"""The documents of a packed batch, from a model's offsets or from its positions."""

from typing import Any

import torch
from torch import Tensor

from ._errors import about
from ._model_mask import FUNCTION, ModelMask, document_offsets
from ._premises import judge_once, require, settle

Offsets = tuple[Tensor, Tensor]


def same_document(q: Tensor, k: Tensor, offsets: Offsets) -> Tensor:
    """The mask that keeps the documents apart."""
    of_queries, of_keys = _document_numbers(q, offsets[0]), _document_numbers(k, offsets[1])
    return of_queries[:, None, :, None] == of_keys[:, None, None]


def given_offsets(
    q: Tensor, k: Tensor, mask: Tensor | None, extras: dict[str, Any]
) -> Offsets | None:
    """A model hands the caller's offsets to all its layers, whatever their keys are."""
    q_offsets, k_offsets = extras.get("cu_seq_lens_q"), extras.get("cu_seq_lens_k")
    if q_offsets is None and k_offsets is None:
        return None
    if q_offsets is None or k_offsets is None:
        raise ValueError(
            about(FUNCTION, "cu_seq_lens_k", "pass it and `cu_seq_lens_q`, or neither")
        )
    # No view is taken here, as a verdict lasts only while the layers share the very tensor.
    is_real = None if mask is None or mask.shape[1:] != (1, 1, k.shape[1]) else mask
    if q.shape[1] == k.shape[1] and is_real is not None:
        _expect_span("cu_seq_lens_q", q_offsets, q, is_real)
    if q.shape[1] != k.shape[1]:
        _expect_span("cu_seq_lens_q", q_offsets, q, None)
    if q.shape[1] != k.shape[1] or is_real is not None:
        _expect_span("cu_seq_lens_k", k_offsets, k, is_real)
    return q_offsets.to(q.device, torch.int32), k_offsets.to(q.device, torch.int32)


def _expect_span(name: str, offsets: Tensor, rows: Tensor, is_real: Tensor | None) -> None:
    def judge() -> Tensor:
        numbers = _document_numbers(rows, offsets.to(rows.device))
        is_outside = (numbers == 0) | (numbers == len(offsets))
        return ~(is_outside if is_real is None else is_outside & is_real[:, 0, 0]).any()

    tensors = [offsets] if is_real is None else [offsets, is_real]
    verdict = judge_once(judge, tensors, ("spans", *rows.shape[:2]), wait=True)
    reason = "it must span all real tokens of the layer, counting the padding between them"
    require(verdict, ValueError, about(FUNCTION, name, reason))


def _document_numbers(rows: Tensor, offsets: Tensor) -> Tensor:
    """How many of the offsets each token has reached."""
    tokens = torch.arange(rows.shape[0] * rows.shape[1], device=rows.device)
    return torch.bucketize(tokens, offsets, right=True).view(rows.shape[:2])


def look_for_documents(mask: ModelMask, positions: Tensor | None) -> None:
    """With a cache, transformers makes no documents of positions that start again. We do."""
    batch, _, length, _ = mask.shape
    if not mask.may_be_packed or positions is None or positions.shape[1:] != (length,):
        return
    steps = positions.diff()
    if settle((steps > 0).all()) is not True:
        starts_again = positions[:, 1:] == positions.amin(1, keepdim=True)
        if mask.was_given:
            reason = (
                "they start again, but the model has an `attention_mask`; pack by `cu_seq_lens_q`"
            )
            is_clear = ~starts_again.any()
        else:
            reason = "they fall, but not to their start; pass `use_cache=False` to pack"
            is_clear = (starts_again | (steps >= 0)).all()
        require(settle(is_clear), ValueError, about(FUNCTION, "position_ids", reason))
        mask.documents = document_offsets(~starts_again.expand(batch, -1))
    mask.may_be_packed = False
