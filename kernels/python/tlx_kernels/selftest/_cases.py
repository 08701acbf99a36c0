"""The calls that reach each 16-bit kernel, with their references."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tlx_kernels

from .._seed import draw_seed
from . import _reference
from ._reference import Attend
from ._sparse_reference import selected, sparse

# The options of each shipped variant.
_OPTIONS = {
    "alibi": {"slopes"},
    "softcap": {"cap"},
    "dropout": {"dropout"},
    "mixture": {"slopes", "cap", "dropout"},
    "masked": {"mask"},
    "biased": {"bias"},
    "aligned_bias": {"bias"},
    "general": {"slopes", "cap", "dropout", "mask", "bias"},
    "learning": {"cap", "bias", "learned"},
    "sinks": {"sinks", "learned"},
}


class Case(NamedTuple):
    name: str
    ours: Attend
    reference: Attend
    queries: tuple[int, ...]
    """The shape of `q`, without the head dim."""
    keys: tuple[int, ...]
    softcap: float = 0.0
    tables: Sequence[Tensor] = ()
    """Further inputs, which get gradients."""


def extents(device: torch.device) -> tuple[int, int]:
    """A factor on the lengths, and the key heads. A GPU gets more tiles than multiprocessors."""
    return (3, 24) if device.type == "cuda" else (1, 1)


def attention_cases(deterministic: bool, device: torch.device) -> Iterator[Case]:
    size, heads = extents(device)
    queries, keys = ([size * at for at in all_] for all_ in ([0, 70, 70, 135], [0, 9, 40, 300]))
    q_offsets, k_offsets = (torch.tensor(at, device=device).int() for at in (queries, keys))
    common = {"deterministic": deterministic, "return_lse": True}

    def ours(function: Callable[..., Any], *lengths: object, **options: object) -> Attend:
        return lambda *qkv: function(*qkv, *lengths, **options, **common)

    yield Case(
        "dense",
        ours(tlx_kernels.flash_attn_func),
        _reference.dense,
        (1, 90 * size, 2 * heads),
        (1, 131 * size, heads),
    )
    yield Case(
        "jagged, causal",
        ours(tlx_kernels.flash_attn_varlen_func, q_offsets, k_offsets, 0, 0, causal=True),
        _reference.jagged(partial(_reference.dense, causal=True), queries, keys),
        (queries[-1], 2 * heads),
        (keys[-1], heads),
    )
    lengths = (q_offsets[:2], k_offsets, 0, 0)
    yield Case(
        "shared query, window",
        ours(tlx_kernels.jagged_flash_attention, *lengths, window_size=100, broadcast_q=True),
        _reference.jagged(partial(_reference.dense, window=(100, 100), top_left=True), None, keys),
        (queries[1], 2 * heads),
        (keys[-1], heads),
    )


def few_keys_cases(device: torch.device) -> Iterator[Case]:
    size, heads = extents(device)
    queries, keys = [0, 200 * size, 230 * size, 400 * size], [0, 100, 100, 120]
    offsets = (torch.tensor(at, device=device).int() for at in (queries, keys))
    attend: Any = partial(tlx_kernels.flash_attn_varlen_func, return_lse=True)
    lengths = (*offsets, queries[1], keys[1])
    yield Case(
        "few keys",
        lambda *qkv: attend(*qkv, *lengths),
        _reference.jagged(_reference.dense, queries, keys),
        (queries[-1], heads),
        (keys[-1], heads),
    )


def merge_cases(device: torch.device) -> Iterator[Case]:
    size, heads = extents(device)
    attend: Any = partial(tlx_kernels.flash_attn_func, return_lse=True)

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Any:
        parts = [attend(q, *half) for half in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)]
        return tlx_kernels.merge_attention(*zip(*parts, strict=True))

    yield Case("two parts", ours, _reference.dense, (1, 90 * size, heads), (1, 131 * size, heads))


def team_cases(keys: int, device: torch.device) -> Iterator[Case]:
    """Many sequences that nearly have these `keys`, for which the library chooses such a kernel."""
    length, (size, heads) = keys * 7 // 8, extents(device)
    batch = 16 * size
    shape = (batch, length, 2 * heads)
    ours: Any = partial(tlx_kernels.flash_attn_func, return_lse=True)
    yield Case("dense", ours, _reference.dense, shape, shape)
    bounds = [0, *accumulate(length - at % 5 for at in range(batch))]
    offsets = torch.tensor(bounds, device=device).int()
    jagged: Any = partial(tlx_kernels.flash_attn_varlen_func, causal=True, return_lse=True)
    yield Case(
        "jagged, causal",
        lambda *qkv: jagged(*qkv, offsets, offsets, length, length),
        _reference.jagged(partial(_reference.dense, causal=True), bounds, bounds),
        (bounds[-1], 4 * heads),
        (bounds[-1], 2 * heads),
    )


def sparse_cases(softcap: float, device: torch.device) -> Iterator[Case]:
    size, heads = extents(device)
    attend: Callable[..., Any] = partial(
        tlx_kernels.two_stage_attention, ratio=0.5, softcap=softcap
    )
    yield Case(
        "two stages",
        partial(attend, return_lse=True),
        lambda q, k, v: sparse(selected(q, k, 0.5), softcap=softcap)(q, k, v),
        (1, 140 * size, 2 * heads),
        (1, 390 * size, heads),
        softcap,
    )
    bounds = [size * at for at in (0, 9, 300)]
    offsets = torch.tensor(bounds, device=device).int()
    mask = (torch.rand(2, 2 * heads, 3 * size, 3 * size) < 0.5).to(device)
    lists = mask.sum(-1).int(), mask.int().argsort(-1, descending=True).int()
    lengths: dict[str, Any] = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    lengths["max_seqlen_k"] = bounds[-1]
    listed: Callable[..., Any] = partial(
        tlx_kernels.block_sparse_attention, blocks=lists, causal=True, softcap=softcap, **lengths
    )
    yield Case(
        "jagged lists, causal, deterministic",
        partial(listed, deterministic=True, return_lse=True),
        sparse(mask, bounds, bounds, causal=True, softcap=softcap),
        (bounds[-1], 2 * heads),
        (bounds[-1], heads),
        softcap,
    )


def score_cases(family: str, dtype: torch.dtype, device: torch.device) -> Iterator[Case]:
    (size, heads), options = extents(device), _OPTIONS[family]
    length = (136 if family == "aligned_bias" else 131) * size
    queries, keys = (1, 90 * size, 2 * heads), (1, length, heads)
    scores = (1, queries[2], queries[1], keys[1])
    shared: dict[str, Any] = {"softcap": 2.0 * ("cap" in options)}
    if "slopes" in options:
        shared["alibi_slopes"] = torch.rand(scores[1]).to(device) / 4
    mask = (torch.rand(scores[2:]) < 0.7).to(device) if "mask" in options else None
    shapes = {"bias": scores, "sinks": scores[1:2]}
    tables = {it: torch.randn(shapes[it]).to(device, dtype) for it in options & shapes.keys()}
    learned, probability = tables if "learned" in options else {}, 0.2 * ("dropout" in options)
    torch.manual_seed(1)
    dropout = _reference.dropout_factors(probability, draw_seed(device), scores)

    def case(name: str, causal: bool) -> Case:
        def run(attend: Any, *inputs: Tensor) -> Any:
            torch.manual_seed(1)
            own = tables | dict(zip(learned, inputs[3:], strict=True))
            return attend(*inputs[:3], causal=causal, **shared, **own)

        ours = partial(tlx_kernels.flash_attn_func, dropout_p=probability, mask=mask)
        return Case(
            name,
            partial(run, partial(ours, return_lse=True)),
            partial(run, partial(_reference.dense, dropout=dropout, visible=mask)),
            queries,
            keys,
            shared["softcap"],
            [*learned.values()],
        )

    yield case("dense", causal=False)
    yield case("causal", causal=True)


def block_cases(
    block_size: int, head_dim: int, dtype: torch.dtype, device: torch.device
) -> Iterator[Case]:
    size, heads = extents(device)
    bounds = [size * at for at in (0, 9, 9, 140, 300)]
    blocks = [at for start, end in pairwise(bounds) for at in range(start, end, block_size)]
    blocks.append(bounds[-1])
    offsets, shape = torch.tensor(bounds, device=device).int(), (bounds[-1], heads)
    angles = torch.rand(bounds[-1], head_dim // 2) * 2 * torch.pi
    table = torch.cat([angles.sin(), angles.cos()], -1).to(device, dtype)

    def case(name: str, sinu_pos: Tensor | None, causal: bool) -> Case:
        def ours(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor]:
            attend = partial(tlx_kernels.block_attention, block_size=block_size, causal=causal)
            return (attend(q, k, v, offsets, sinu_pos),)

        def reference(*qkv: Tensor) -> tuple[Tensor, ...]:
            turned = (x if sinu_pos is None else _reference.rotate(x, sinu_pos) for x in qkv)
            attend = _reference.jagged(partial(_reference.dense, causal=causal), blocks, blocks)
            return attend(*turned)[:1]

        return Case(name, ours, reference, shape, shape)

    yield case("plain", None, causal=False)
    yield case("causal, rotary", table, causal=True)
