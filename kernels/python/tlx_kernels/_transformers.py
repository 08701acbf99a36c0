"""Our attention as an implementation for Hugging Face transformers."""

import contextlib
import inspect
import re
import warnings
from functools import partial
from typing import Any

from ._errors import about
from ._model_layer import attend, attend_to_pages
from ._model_mask import FUNCTION, NEED_TENSORS, read_mask

_ASKS_FOR_A_TENSOR = re.compile(r"(isinstance|is_tensor)\(\w*mask(\)|, \(?(torch\.)?Tensor)")


def register_transformers(name: str = "tlx") -> str:
    """Lets transformers' models take `attn_implementation=name`, and returns `name`.

    A query sees what the model's mask would show it in eager attention. Biases, sinks, soft caps,
    dropout, caches and continuous batching work. A batch may be padded, by `attention_mask`, or
    packed, by `position_ids` or `cu_seq_lens_q` and `cu_seq_lens_k`. A model whose attention is
    its own code keeps that, and a warning says so.

    Args:
        name: It must not hold `flash`, or transformers would look for flash-attn.
    """
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

    if "flash" in name:
        raise ValueError(about(FUNCTION, "name", "transformers takes `flash` to mean flash-attn"))
    if AttentionInterface().get(name) is not attend:  # type: ignore[no-untyped-call]
        _watch_choices(PreTrainedModel, name)
    AttentionInterface.register(name, attend)
    AttentionInterface.register(f"paged|{name}", attend_to_pages)
    AttentionMaskInterface.register(name, read_mask)
    # Any layer may run without pages under that name, and transformers would make it no mask.
    AttentionMaskInterface.register(f"paged|{name}", partial(read_mask, may_defer=True))
    return name


def _watch_choices(base: Any, name: str) -> None:
    """transformers lets any model choose a registered name, even one that cannot call it."""
    choose = base.get_correct_attn_implementation

    def choose_for(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> Any:
        if requested_attention is not None and requested_attention.removeprefix("paged|") == name:
            requested_attention = _prepare(model, requested_attention)
        return choose(model, requested_attention, *args, **kwargs)

    base.get_correct_attn_implementation = choose_for


def _prepare(model: Any, name: str) -> str:
    """The implementation that `model` gets, having asked for `name`."""
    module = inspect.getmodule(type(model))
    with contextlib.suppress(OSError, TypeError):
        if _ASKS_FOR_A_TENSOR.search(inspect.getsource(module)):  # type: ignore[arg-type]
            NEED_TENSORS.add(type(model.config))
    # Older models look up a class by the name.
    tables = [it for title, it in inspect.getmembers(module) if title.endswith("ATTENTION_CLASSES")]
    for table in tables:
        table.setdefault(name, table["eager"])
    can_call = getattr(model, "_can_set_attn_implementation", lambda: True)()
    if tables or not can_call:
        reason = "has attention of its own, which tlx_kernels cannot replace"
        warnings.warn(f"{type(model).__name__} {reason}", stacklevel=2)
    return name if can_call else "eager"
