"""What the self-test runs on the kernels that read or write a cache."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._cache import flash_attn_with_kvcache
from .._native import Shipped
from . import _reference
from ._cases import extents

_PAGE = 16


def check_cache(
    kernel: Shipped, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, dict[str, float]]]:
    """Each call appends a key for each query, to shuffled pages whose unused cells hold NaN."""
    (size, kv_heads), (head_dim, value_dim) = extents(device), kernel.dims or (64, 64)
    is_latent = kernel.cache == "latent"
    head_dim, kv_heads = (head_dim + value_dim, 1) if is_latent else (head_dim, kv_heads)
    stored = torch.float8_e4m3fn if kernel.cache == "fp8cache" else dtype
    queries = 70 * size if kernel.role == "prefill" else 2
    # The planner chooses among the kernels that decode by the rows that share a key head.
    groups = {"decode": 5 if is_latent else 9, "decode_wide": 40}
    heads, keys = kv_heads * groups.get(kernel.role, 5), 331 * size
    softcap = 2.0 if kernel.variant else 0.0
    pages = -(-keys // _PAGE)
    table = torch.randperm(2 * pages, device=device).view(2, pages)

    def pool(vectors: Tensor) -> Tensor:
        cells = vectors.new_full((2, pages * _PAGE, *vectors.shape[2:]), torch.nan)
        cells[:, : keys - queries] = vectors[:, :-queries]
        return cells.view(-1, _PAGE, *cells.shape[2:])[table.flatten().argsort()].to(stored)

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Any:
        pools = (k_pool := pool(k)), k_pool[..., :value_dim] if is_latent else pool(v)
        return flash_attn_with_kvcache(
            q,
            *pools,
            k[:, -queries:],
            v[:, -queries:],
            cache_seqlens=keys - queries,
            block_table=table.int(),
            causal=True,
            softcap=softcap,
            return_softmax_lse=True,
        )

    q = torch.randn(2, queries, heads, head_dim).to(device, dtype)
    k, v = (torch.randn(2, keys, kv_heads, dim) for dim in (head_dim, value_dim))
    k, v = (it.to(stored).to(device, dtype) for it in (k, k[..., :value_dim] if is_latent else v))
    reference = partial(_reference.dense, causal=True, softcap=softcap)
    yield "paged, causal", _reference.compare(ours, reference, [q, k, v], softcap)
