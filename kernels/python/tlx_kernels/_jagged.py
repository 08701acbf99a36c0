"""Attention, with the interface of Meta's Jagged Flash Attention."""

import torch
from torch import Tensor

from ._arguments import bound, count, flag, optional_number
from ._call import Result, call
from ._errors import about, bad_number, expect_one_device, expect_tensor, refusing_as
from ._operator import prepared
from ._options import Options, hint
from ._premises import judge_once, require

_NAME = "jagged_flash_attention"
_NAMES = {
    "q": "query",
    "k": "key",
    "v": "value",
    "q_offsets": "query_offset",
    "k_offsets": "key_offset",
    "scale": "sm_scale",
}


@prepared
def jagged_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offset: Tensor,
    key_offset: Tensor,
    max_seq_len_q: int,
    max_seq_len_kv: int,
    output_offset: Tensor | None = None,
    sm_scale: float | None = None,
    window_size: int | None = None,
    broadcast_q: bool = False,
    use_on_device_tma: bool = False,
    *,
    deterministic: bool = False,
    return_lse: bool = False,
    sm_margin: int = 0,
) -> Result:
    """Attention over sequences laid end to end, whose queries may be shared. It has autograd.

    Args:
        query: `[q_tokens, heads, head_dim]`, of bfloat16 or float16.
        key: `[k_tokens, kv_heads, head_dim]`, where `kv_heads` divides `heads`.
        value: Shaped like `key`, but for a head dim of its own.
        query_offset: int32 `[batch + 1]`: where each sequence starts, and where the last ends. With
            `broadcast_q` it is `[0, q_tokens]`.
        key_offset: The same for the keys.
        max_seq_len_q: Any number: the kernels need no bound on the lengths.
        max_seq_len_kv: Any number gives right results. A true one up to 256 speeds up the backward
            pass.
        output_offset: Where each sequence's output starts. As in the original, that can only be
            `b * q_tokens` with `broadcast_q`, and `query_offset` without.
        sm_scale: Any finite number; `1 / sqrt(head_dim)` by default.
        window_size: Query `i` of a sequence sees its key `j` if `abs(i - j) <= window_size`.
        broadcast_q: All of `query` is one sequence, which attends to each sequence of keys.
        use_on_device_tma: Either value gives the same results, by the same kernels.
        deterministic: Makes the gradient of `query` the same in every run. All else always is.
        return_lse: Returns `(out, lse)`, where `lse` is a natural log of shape `[heads, rows]`.
        sm_margin: How many multiprocessors to leave to other kernels.

    Returns:
        `out`, shaped like `query` with the head dim of `value`. With `broadcast_q`, it has
        `batch * q_tokens` rows.
    """
    shared = flag(_NAME, "broadcast_q", broadcast_q)
    flag(_NAME, "use_on_device_tma", use_on_device_tma)
    reach = None if window_size is None else bound(_NAME, window_size)
    if reach is not None and reach < 0:
        raise bad_number(_NAME, "window_size", reach, "is negative; `None` is no bound")
    options = Options(
        q_offsets=None if shared else query_offset,
        k_offsets=key_offset,
        scale=optional_number(_NAME, "sm_scale", sm_scale),
        window_left=reach,
        window_right=reach,
        top_left=True,
        shared_q=shared,
        deterministic=flag(_NAME, "deterministic", deterministic),
        sm_margin=count(_NAME, "sm_margin", sm_margin),
        longest_keys=hint(longest=max_seq_len_kv),
    )
    out, lse = call(_NAME, _NAMES, (query, key, value), options)
    if shared:
        _expect_steps("query_offset", query_offset, 1, query, "[0, q_tokens]")
        if output_offset is not None:
            _expect_steps("output_offset", output_offset, out.shape[0], query, "`b * q_tokens`")
        out = out.flatten(0, 1)
    elif output_offset is not None and output_offset is not query_offset:
        _expect_copy(output_offset, query_offset)
    if not flag(_NAME, "return_lse", return_lse):
        return out
    return out, lse.transpose(0, 1).flatten(1) if shared else lse


def _expect_steps(name: str, offsets: Tensor, batch: int, query: Tensor, expected: str) -> None:
    """The kernels do not read these offsets, and take them to be multiples of the queries."""
    _expect_vector(name, offsets, batch + 1, query)
    step = query.shape[0]

    def judge() -> Tensor:
        return (offsets == torch.arange(batch + 1, device=offsets.device) * step).all()

    verdict = judge_once(judge, [offsets], ("steps", step), wait=False)
    if verdict is not True:
        require(verdict, ValueError, about(_NAME, name, f"with `broadcast_q` it is {expected}"))


def _expect_copy(output_offset: Tensor, query_offset: Tensor) -> None:
    _expect_vector("output_offset", output_offset, query_offset.numel(), query_offset)
    both = [output_offset, query_offset]
    verdict = judge_once(lambda: both[0].eq(both[1]).all(), both, "equal", wait=False)
    reason = "without `broadcast_q` it equals `query_offset`"
    require(verdict, ValueError, about(_NAME, "output_offset", reason))


def _expect_vector(name: str, offsets: Tensor, length: int, like: Tensor) -> None:
    with refusing_as(_NAME, {}):
        expect_tensor(name, offsets)
        expect_one_device([("query", like), (name, offsets)])
    if offsets.shape != (length,):
        reason = f"expected shape [{length}], found {list(offsets.shape)}"
        raise ValueError(about(_NAME, name, reason))
