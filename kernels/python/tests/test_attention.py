"""Each attention function and its gradients, against float64."""

from functools import partial

import pytest
import torch
from conftest import needs_gpu
from helpers import assert_equal, check, int32, randn, with_gradients
from torch import Tensor

import tlx_kernels as tlx
from tlx_kernels.selftest._reference import dense, jagged

QUERIES, KEYS = [0, 70, 70, 135], [0, 9, 40, 200]


@pytest.mark.parametrize(
    ("q_len", "k_len", "head_dim", "dtype", "causal"),
    [
        (127, 129, 128, torch.bfloat16, False),
        (129, 60, 64, torch.float16, True),
        (40, 70, 200, torch.bfloat16, True),
        (30, 0, 64, torch.bfloat16, False),
        (0, 30, 64, torch.float16, False),
    ],
    ids=str,
)
def test_strided_inputs(
    device: str, q_len: int, k_len: int, head_dim: int, dtype: torch.dtype, causal: bool
) -> None:
    q = randn(2, 2, q_len, head_dim, dtype=dtype, device=device).transpose(1, 2)
    # The keys past the end are NaN, and must not leak.
    kv = torch.full((2, k_len + 5, 2, 1, head_dim), torch.nan, dtype=dtype, device=device)
    k, v = kv[:, :k_len].normal_().requires_grad_().unbind(2)
    ours = partial(tlx.flash_attn_func, softmax_scale=0.1, causal=causal, return_lse=True)
    check(ours, partial(dense, scale=0.1, causal=causal), q, k, v)


@pytest.mark.parametrize(
    ("window_size", "window"),
    [((20, -1), (20, None)), ((None, 0), (None, 0)), ((7, -8), (7, -8))],
    ids=str,
)
def test_windows(any_device: str, window_size: tuple[int, int], window: tuple[int, int]) -> None:
    q, k, v = (randn(1, length, 2, 64, device=any_device) for length in (70, 90, 90))
    ours = partial(tlx.flash_attn_func, window_size=window_size, return_lse=True)
    check(ours, partial(dense, window=window), q, k, v)


@pytest.mark.parametrize("scale", [0.0, -0.1])
def test_any_finite_scale(any_device: str, scale: float) -> None:
    q, k, v = (randn(1, length, 1, 64, device=any_device) for length in (30, 50, 50))
    ours = partial(tlx.flash_attn_func, softmax_scale=scale, causal=True, return_lse=True)
    check(ours, partial(dense, scale=scale, causal=True), q, k, v)


@pytest.mark.parametrize(
    ("head_dim", "value_dim"), [(128, 64), (40, 128), (60, 60), (1, 67), (300, 300)]
)
def test_any_head_dims(any_device, head_dim, value_dim):
    shapes = (30, 2, head_dim), (50, 1, head_dim), (50, 1, value_dim)
    q, k, v = (randn(1, *shape, device=any_device) for shape in shapes)
    ours = partial(tlx.flash_attn_func, causal=True, return_lse=True)
    check(ours, partial(dense, causal=True), q, k, v)
    torch.compiler.reset()
    compiled = torch.compile(tlx.flash_attn_func, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_equal(*(with_gradients(it, q, k, v) for it in (compiled, tlx.flash_attn_func)))
    with pytest.raises(ValueError, match="`k` of `flash_attn_func`"):
        ours(q, torch.cat([k, k[..., :1]], -1), v)


def test_every_function_pads_a_head_dim(any_device):
    qkv, offsets = randn(20, 3, 1, 20, device=any_device), int32([0, 20], any_device)
    plain = partial(with_gradients, lambda x: tlx.flash_attn_func(*x[None].unbind(2))[0], qkv)
    expected = plain()
    for form in [
        lambda x: tlx.flash_attn_varlen_qkvpacked_func(x, offsets, 20),
        lambda x: tlx.flash_attn_kvpacked_func(x[None, :, 0], x[None, :, 1:])[0],
        lambda x: tlx.jagged_flash_attention(*x.unbind(1), offsets, offsets, 20, 20),
    ]:
        torch.testing.assert_close(with_gradients(form, qkv), expected)
    # Only the general kernels take blocks, and they round otherwise than those of short sequences.
    with tlx.tuning(splits=1):
        expected = plain()
    found = with_gradients(lambda x: tlx.two_stage_attention(*x[None].unbind(2), 1.0)[0], qkv)
    torch.testing.assert_close(found, expected)


LAYOUTS = {
    "strided rows": lambda x: torch.stack([x, x], -1)[..., 0],
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "misaligned": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
    "odd strides": lambda x: torch.cat([x, x[..., :1]], -1)[..., :-1],
    "negated": lambda x: torch._neg_view(-x),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_strides_and_addresses(any_device, layout):
    q, k, v = (randn(20, 2, 64, device=any_device) for _ in "qkv")
    others = int32([0, 9, 20], any_device), int32([9, 5], any_device), q[0, :, 0].detach().float()

    def flash(q, k, v, offsets, used, slopes):
        lengths = offsets, offsets, 11, 11
        return tlx.flash_attn_varlen_func(q, k, v, *lengths, alibi_slopes=slopes, seqused_k=used)

    def block(q, k, v, offsets, *_):
        return tlx.block_attention(q, k, v, offsets, v[:, 0].detach())

    for attend in flash, block:
        expected = with_gradients(lambda *qkv, it=attend: it(*qkv, *others), q, k, v)
        found = with_gradients(lambda *qkv, it=attend: it(*map(layout, qkv + others)), q, k, v)
        assert_equal(found, expected)


def test_varlen_with_used_keys_and_too_small_a_max_seqlen(device: str) -> None:
    lengths = int32(QUERIES, device), int32(KEYS, device), 1, 1
    used = int32([9, 5, 100], device)
    q, k, v = (randn(*shape, 64, device=device) for shape in ((135, 2), (200, 1), (200, 1)))

    def ours(*qkv: Tensor) -> tuple[Tensor, Tensor]:
        return tlx.flash_attn_varlen_func(
            *qkv, *lengths, causal=True, seqused_k=used, return_lse=True
        )

    # The unused keys as sequences of their own, which have no queries.
    expected = jagged(partial(dense, causal=True), [0, 70, 70, 135, 135], [0, 9, 40, 140, 200])
    check(ours, expected, q, k, v)


@pytest.mark.parametrize("broadcast_q", [False, True])
def test_jagged_flash_attention(device: str, broadcast_q: bool) -> None:
    queries = QUERIES[:2] if broadcast_q else QUERIES
    lengths = int32(queries, device), int32(KEYS, device), 70, 160
    q, k, v = (randn(tokens, 2, 128, device=device) for tokens in (queries[-1], 200, 200))

    def ours(*qkv: Tensor) -> tuple[Tensor, Tensor]:
        return tlx.jagged_flash_attention(
            *qkv, *lengths, None, 0.1, 30, broadcast_q, return_lse=True
        )

    near = partial(dense, scale=0.1, window=(30, 30), top_left=True)
    check(ours, jagged(near, None if broadcast_q else QUERIES, KEYS), q, k, v)


def test_packed_forms_give_the_same_bits(any_device: str) -> None:
    qkv, offsets = randn(2, 40, 3, 2, 64, device=any_device), int32([0, 40, 80], any_device)
    lengths = offsets, offsets, 40, 40

    def flat(x: Tensor) -> Tensor:
        return x.flatten(0, 1)

    expected = with_gradients(lambda x: flat(tlx.flash_attn_func(*x.unbind(2), causal=True)), qkv)
    for form in [
        lambda x: flat(tlx.flash_attn_qkvpacked_func(x, causal=True)),
        lambda x: flat(tlx.flash_attn_kvpacked_func(x[:, :, 0], x[:, :, 1:], causal=True)),
        lambda x: tlx.flash_attn_varlen_qkvpacked_func(flat(x), offsets, 40, causal=True),
        lambda x: tlx.flash_attn_varlen_kvpacked_func(
            flat(x)[:, 0], flat(x)[:, 1:], *lengths, causal=True
        ),
    ]:
        assert_equal(with_gradients(form, qkv), expected)


def test_the_forms_of_the_result_and_of_its_gradient(any_device: str) -> None:
    q = randn(2, 3, 2, 128, device=any_device)
    kv = randn(1, 4, 2, 128, device=any_device).detach().expand(2, -1, -1, -1)
    out, lse, probs = tlx.flash_attn_func(q, kv, kv, return_attn_probs=True)
    assert torch.equal(out, tlx.flash_attn_func(q.detach(), kv, kv))
    assert (lse.shape, lse.dtype, probs.numel()) == ((2, 2, 3), torch.float32, 0)
    # The gradient of a sum has no contiguous axis, and the other result has none at all.
    for used, unused in [(out, lse), (lse, out)]:
        spelt_out = (torch.ones_like(used), torch.zeros_like(unused))
        expected = torch.autograd.grad((used, unused), q, spelt_out, retain_graph=True)
        assert_equal(torch.autograd.grad(used.sum(), q, retain_graph=True), expected)


def test_nested_tensors(any_device: str) -> None:
    q_offsets, k_offsets = (torch.tensor(at, device=any_device) for at in (QUERIES, KEYS))
    nest = torch.nested.nested_tensor_from_jagged

    def ours(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = nest(q, q_offsets), nest(k, k_offsets), nest(v, k_offsets)
        out, lse = tlx.flash_attn_func(q, k, v, causal=True, return_lse=True)
        assert out.shape == q.shape
        return out.values(), lse

    q, k, v = (randn(tokens, 2, 64, device=any_device) for tokens in (135, 200, 200))
    check(ours, jagged(partial(dense, causal=True), QUERIES, KEYS), q, k, v)

    with_gaps = nest(k, k_offsets, torch.tensor([9, 5, 100], device=any_device))
    with tlx.tuning(splits=1):
        out = tlx.flash_attn_func(q[None, :7].expand(3, -1, -1, -1), with_gaps, with_gaps)
        alone = tlx.flash_attn_func(q[None, :7], k[None, 40:140], k[None, 40:140])
    assert torch.equal(out[2:], alone)


@pytest.mark.parametrize(
    ("k_starts", "v_starts"),
    [([0, 0, 300], [0, 0, 300]), ([200, 10, 300], [200, 10, 300]), ([0, 100, 300], [7, 150, 300])],
    ids=["overlapping", "falling", "differing"],
)
def test_nested_keys_may_start_anywhere(any_device: str, k_starts, v_starts) -> None:
    lengths = torch.tensor([50, 100], device=any_device)

    def ours(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        k, v = (
            torch.nested.nested_tensor_from_jagged(x, lengths.new_tensor(starts), lengths)
            for x, starts in ((k, k_starts), (v, v_starts))
        )
        return tlx.flash_attn_func(q, k, v, return_lse=True)

    def reference(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        parts = zip(q, k_starts, v_starts, (50, 100), strict=False)
        results = [dense(own, k[i : i + n], v[j : j + n]) for own, i, j, n in parts]
        return tuple(map(torch.stack, zip(*results, strict=True)))

    check(ours, reference, *(randn(*s, 1, 64, device=any_device) for s in ((2, 9), (300,), (300,))))


@pytest.mark.usefixtures("simulator")
def test_a_graph_refuses_nested_keys_that_overlap() -> None:
    q, values = torch.randn(2, 9, 1, 64).bfloat16(), torch.randn(30, 1, 64).bfloat16()
    torch.compiler.reset()
    compiled = torch.compile(tlx.flash_attn_func, fullgraph=True, backend="aot_eager")
    apart, overlapping = (
        torch.nested.nested_tensor_from_jagged(values, torch.tensor(starts), torch.tensor([5, 10]))
        for starts in ([0, 9, 30], [0, 0, 30])
    )
    assert compiled(q, apart, apart).equal(tlx.flash_attn_func(q, apart, apart))
    with pytest.raises(RuntimeError, match=r"`k` .* overlap"):
        compiled(q, overlapping, overlapping)


def test_merging_takes_narrow_lses_and_flash_attns_empty_rows() -> None:
    outs, lses = torch.randn(2, 5, 3, 8), torch.randn(2, 3, 5).mul(9).bfloat16()
    assert_equal(tlx.merge_attention(outs, lses), tlx.merge_attention(outs, lses.float()))
    lses[1] = torch.inf
    assert_equal(tlx.merge_attention(outs, lses), (outs[0], lses[0].float()))


def test_merging_parts_of_which_some_are_empty(any_device: str) -> None:
    def ours(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        # Of 90 queries, the first 10 see no key, and the first 50 none of the second half.
        halves = [
            tlx.flash_attn_func(q, k[:, keys], v[:, keys], window_size=(-1, right), return_lse=True)
            for keys, right in [(slice(40), 40), (slice(40, 80), 0)]
        ]
        return tlx.merge_attention(*zip(*halves, strict=True))

    q, k, v = (randn(1, length, 2, 64, device=any_device) for length in (90, 80, 80))
    check(ours, partial(dense, causal=True), q, k, v)


def test_tuning_changes_no_result(device: str) -> None:
    lengths = int32(QUERIES, device), int32(KEYS, device), 70, 160
    qkv = [randn(tokens, 1, 128, device=device) for tokens in (135, 200, 200)]

    def ours(*qkv: Tensor) -> tuple[Tensor, Tensor]:
        return tlx.flash_attn_varlen_func(*qkv, *lengths, return_lse=True, sm_margin=1)

    for choices in [
        {"scheduler": "zigzag", "backward_ctas": 1},
        {"plan": tlx.make_plan(*qkv[:2], QUERIES, KEYS), "check_offsets": True},
    ]:
        with tlx.tuning(**choices):
            check(ours, jagged(dense, QUERIES, KEYS), *qkv)


@needs_gpu
@pytest.mark.parametrize("is_sparse", [False, True])
def test_gpu_a_compilers_graph_keeps_no_plan(is_sparse: bool) -> None:
    mask = torch.ones(2, 2, 8, 8, dtype=torch.bool, device="cuda")

    def attend(x: Tensor, offsets: Tensor) -> Tensor:
        if is_sparse:
            sides = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
            return tlx.block_sparse_attention(x, x, x, mask, **sides)
        return tlx.flash_attn_varlen_func(x, x, x, offsets, offsets, 0, 0)

    compiled = torch.compile(attend, backend="cudagraphs", fullgraph=True)
    x = randn(1000, 2, 128, device="cuda").detach()
    for split in (10, 20, 30, 990, 500):
        offsets = [0, split, 1000]
        with tlx.tuning(plan=tlx.make_plan(x, x, offsets, offsets), splits=1):
            found = compiled(x, int32(offsets, "cuda")).clone()
        with tlx.tuning(splits=1):
            assert torch.equal(found, attend(x, int32(offsets, "cuda")))
