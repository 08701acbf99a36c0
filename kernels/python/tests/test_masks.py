"""The keywords `mask`, `bias`, `sinks` and `attention_chunk`. Rust's tests run each kernel."""

from functools import partial

import pytest
import torch
from helpers import assert_equal, check, int32, randn, with_gradients
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

from tlx_kernels import block_sparse_attention, flash_attn_func, flash_attn_varlen_func
from tlx_kernels.selftest._reference import dense, jagged

attend = partial(flash_attn_func, return_lse=True)


def three(device, queries=20, keys=150, batch=2):
    sizes = ((queries, 2), (keys, 1), (keys, 1))
    return [randn(batch, rows, heads, 64, device=device) for rows, heads in sizes]


@pytest.mark.parametrize(
    "shape", [(2, 1, 20, 150), (2, 1, 1, 150), (2, 20, 1), (150,), ()], ids=str
)
def test_a_mask_broadcasts(any_device, shape):
    mask = torch.rand(shape, device=any_device) < 0.7
    check(partial(attend, mask=mask), partial(dense, visible=mask), *three(any_device))


def test_a_mask_is_read_where_it_lies(any_device):
    inputs, mask = three(any_device), (torch.rand(301, 41, device=any_device) < 0.5)[1::2, 1::2].T
    views = mask, mask.expand(2, 2, 20, 150)
    for view in views:
        assert_equal(attend(*inputs, mask=view), attend(*inputs, mask=mask.contiguous()))


@pytest.mark.parametrize(
    ("dtype", "shape"), [(torch.bfloat16, (2, 20, 150)), (torch.float32, (150,))]
)
def test_a_bias_and_sinks_get_gradients(any_device, dtype, shape):
    bias, sinks = randn(*shape, device=any_device, dtype=dtype), randn(2, device=any_device)
    check(
        lambda q, k, v, bias, sinks: attend(q, k, v, causal=True, bias=bias, sinks=sinks),
        lambda q, k, v, bias, sinks: dense(q, k, v, causal=True, bias=bias, sinks=sinks),
        *three(any_device),
        bias,
        sinks,
    )


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("shape", [(2, 2, 150, 296), (1, 2, 150, 296), (2, 1, 1, 296)], ids=str)
def test_a_bias_with_aligned_rows(device, dim, shape):
    """Hopper's forward pass then copies it by TMA. What lies past its rows must not count."""
    room = torch.full((*shape[:3], 304), torch.nan, dtype=torch.bfloat16, device=device)
    bias = room[..., :296].normal_()
    bias[..., 5::7] = -torch.inf
    sizes = (150, 2), (296, 1), (296, 1)
    inputs = [randn(2, rows, heads, dim, device=device) for rows, heads in sizes]
    check(*(partial(it, causal=dim == 64, bias=bias) for it in (attend, dense)), *inputs)


def test_an_aligned_bias_on_jagged_sequences(device):
    queries, keys = [0, 3, 3, 143], [0, 136, 140, 147]
    bias = torch.randn(2, 140, 136, device=device).bfloat16()

    def one(q, k, v):
        return dense(q, k, v, bias=bias[:, : len(q), : len(k)])

    ours = partial(flash_attn_varlen_func, bias=bias, return_lse=True)
    offsets = [int32(it, device) for it in (queries, keys)]
    inputs = [randn(ends[-1], 2, 64, device=device) for ends in (queries, keys, keys)]
    check(lambda *qkv: ours(*qkv, *offsets, 0, 0), jagged(one, queries, keys), *inputs)


def test_the_least_float_hides_a_key(any_device):
    mask = torch.rand(20, 150, device=any_device) < 0.5
    mask[3] = False
    bias = torch.where(mask, 0, torch.finfo(torch.bfloat16).min).bfloat16()
    check(partial(attend, bias=bias), partial(dense, visible=mask), *three(any_device, batch=1))


def test_chunks_of_jagged_sequences(any_device):
    def one(q, k, v):
        own = torch.arange(len(k) - len(q), len(k), device=any_device)[:, None]
        return dense(q, k, v, causal=True, visible=own // 9 == own.new_tensor(range(len(k))) // 9)

    queries, keys = [0, 30, 35], [0, 25, 170]
    ours = partial(flash_attn_varlen_func, causal=True, attention_chunk=9, return_lse=True)
    offsets = int32(queries, any_device), int32(keys, any_device)
    inputs = (randn(rows, 1, 64, device=any_device) for rows in (35, 170, 170))
    check(lambda *qkv: ours(*qkv, *offsets, 0, 0), jagged(one, queries, keys), *inputs)


DOCUMENTS = (torch.arange(300) >= 100).int()
MASK_MODS = {
    "causal": (lambda b, h, q, k: q >= k, 128),
    "documents": (lambda b, h, q, k: DOCUMENTS[q] == DOCUMENTS[k], 256),
    "by sequence and head": (lambda b, h, q, k: q >= k + 5 * b + 3 * h, 128),
    "odd blocks": (lambda b, h, q, k: (q - k).abs() < 60, (48, 80)),
}


@pytest.mark.usefixtures("simulator")
@pytest.mark.parametrize("name", MASK_MODS)
def test_a_block_mask_runs_its_mask_mod(name):
    mask_mod, size = MASK_MODS[name]
    blocks = create_block_mask(mask_mod, None, None, 140, 300, "cpu", size)
    visible, inputs = create_mask(mask_mod, 2, 2, 140, 300, "cpu"), three("cpu", 140, 300)
    with torch.no_grad():
        expected = attend(*inputs, mask=visible)
        assert_equal(attend(*inputs, mask=blocks), expected)
        assert_equal(block_sparse_attention(*inputs, blocks, return_lse=True), expected)


@pytest.mark.usefixtures("simulator")
def test_the_lists_of_a_block_mask_come_before_its_mask_mod():
    def lists(block):
        return int32([1], "cpu").view(1, 1, 1), int32([block, 0, 0], "cpu").view(1, 1, 1, 3)

    blocks = BlockMask.from_kv_blocks(*lists(2), *lists(0), 64, lambda b, h, q, k: k % 2 == 0)
    keys, inputs = torch.arange(192), three("cpu", 64, 192, batch=1)
    visible = (keys < 64) | (keys >= 128) & (keys % 2 == 0)
    assert_equal(attend(*inputs, mask=blocks), attend(*inputs, mask=visible))


@pytest.mark.usefixtures("simulator")
def test_a_mask_mod_runs_again_only_when_it_changes(monkeypatch):
    inputs, documents, lag = three("cpu", 20, 20, batch=1), torch.zeros(20), 0

    def mask_mod(b, h, q, k):
        return (q - lag >= k) & (documents[q] == documents[k])

    def agree():
        visible = create_mask(mask_mod, 1, 1, 20, 20, "cpu")
        assert_equal(attend(*inputs, mask=blocks), attend(*inputs, mask=visible))

    blocks = create_block_mask(mask_mod, None, None, 20, 20, "cpu")
    agree()
    with monkeypatch.context() as patch:
        patch.delattr("tlx_kernels._block_mask.create_mask")
        agree()
    lag = 1
    agree()
    documents[10:] = 1
    agree()
    documents.data = (torch.arange(20) // 4).float()
    agree()
    documents.data = documents.data[:1].expand(20)
    agree()


@pytest.mark.usefixtures("simulator")
def test_a_sliced_block_mask_needs_its_lengths():
    blocks = create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 256, 256, "cpu")[:, :, 1]
    blocks.mask_mod, inputs = lambda b, h, q, k: q + 128 >= k, three("cpu", 128, 256, batch=1)
    with pytest.raises(ValueError, match=r"`mask` of `flash_attn_func`.*`seq_lengths`"):
        attend(*inputs, mask=blocks)
    blocks.seq_lengths = (128, 256)
    visible = torch.ones(128, 256, dtype=torch.bool).tril(128)
    assert_equal(attend(*inputs, mask=blocks), attend(*inputs, mask=visible))


def test_they_compile(any_device):
    blocks = create_block_mask(lambda b, h, q, k: q + 140 >= k, None, None, 20, 150, any_device)

    def model(q, k, v, bias, sinks):
        return flash_attn_func(q, k, v, mask=blocks, bias=bias, sinks=sinks, deterministic=True)

    own = randn(1, 2, 20, 150, device=any_device), randn(2, device=any_device)
    inputs, compiled = (
        [*three(any_device, batch=1), *own],
        torch.compile(model, fullgraph=True, backend="aot_eager"),
    )
    assert_equal(with_gradients(compiled, *inputs), with_gradients(model, *inputs))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 5), (1, 0, 5), (1, 3, 0)])
def test_no_scores(any_device, batch, queries, keys):
    def model(q, k, v, bias, sinks):
        return flash_attn_func(q, k, v, mask=bias > 0, bias=bias, sinks=sinks, attention_chunk=2)

    own = randn(batch, 1, queries, keys, device=any_device), randn(2, device=any_device)
    results = with_gradients(model, *three(any_device, queries, keys, batch), *own)
    assert not any(result.any() for result in results)


@pytest.mark.usefixtures("simulator")
def test_refusals():
    inputs, flags = three("cpu"), torch.ones(20, 150, dtype=torch.bool)
    for name, value in [
        ("mask", flags[:, 1:]),
        ("mask", flags.float()),
        ("mask", flags[None, None, None]),
        ("mask", flags.to("meta")),
        ("mask", [[True]]),
        ("mask", create_block_mask(lambda b, h, q, k: q >= k, None, None, 20, 140, "cpu")),
        ("bias", flags),
        ("bias", flags.float().expand(3, 1, 20, 150)),
        ("sinks", torch.ones(3)),
        ("sinks", torch.ones(2, dtype=torch.int32)),
        ("attention_chunk", -1),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"`{name}` of `flash_attn_func`"):
            flash_attn_func(*inputs, **{name: value})
    shared = randn(150, device="cpu")
    with pytest.raises(ValueError, match=r"`deterministic`.*`bias`"):
        flash_attn_func(*inputs, bias=shared, deterministic=True).sum().backward()
