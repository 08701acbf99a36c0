"""`scaled_dot_product_attention`, against PyTorch's in float64, and in its place."""

import inspect
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from helpers import assert_equal, randn, relative_error, with_gradients
from torch.nn.attention import (
    SDPBackend,
    activate_flash_attention_impl,
    restore_flash_attention_impl,
    sdpa_kernel,
)
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as theirs

from tlx_kernels import scaled_dot_product_attention as ours

pytestmark = pytest.mark.usefixtures("poisoned")


def check(inputs, mask=None, exact_mask=None, **options):
    """A mask of floats gets a gradient too."""
    leaves = [*inputs, mask] if mask is not None and mask.requires_grad else inputs
    found = ours(*inputs, mask, **options)
    mask = mask if exact_mask is None else exact_mask
    wide_mask = mask.double() if mask is not None and mask.is_floating_point() else mask
    exact = theirs(*(x.double() for x in inputs), wide_mask, **options)
    assert found.shape == exact.shape
    dout = torch.randn_like(found)
    pairs = [[it, *torch.autograd.grad(it, leaves, dout.to(it.dtype))] for it in (found, exact)]
    errors = [relative_error(a.double(), b.double()) for a, b in zip(*pairs, strict=True)]
    assert all(error < 0.01 for error in errors), errors


def three(device, queries=20, keys=20, outer=(2, 2)):
    return [randn(*outer, rows, 64, device=device) for rows in (queries, keys, keys)]


def test_the_signature_is_pytorchs():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    assert [*inspect.signature(ours).parameters] == [it.name for it in schema]


@pytest.mark.parametrize(("queries", "keys"), [(20, 20), (19, 20), (9, 30), (30, 9), (21, 20)])
def test_a_causal_mask_aligns_top_left(any_device, queries, keys):
    check(three(any_device, queries, keys), is_causal=True, scale=0.2)


@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
def test_a_causal_bias_says_how_it_aligns(any_device, make):
    shift = 0 if make is causal_upper_left else 21
    matrix = torch.ones(9, 30, dtype=torch.bool, device=any_device).tril(shift)
    check(three(any_device, 9, 30), make(9, 30), matrix)


@pytest.mark.parametrize("shape", [(20, 30), (2, 1, 1, 30), (1, 2, 20, 30)], ids=str)
def test_masks_and_biases(any_device, shape):
    inputs, mask = three(any_device, 20, 30), torch.rand(shape, device=any_device) < 0.6
    check(inputs, mask)
    bias = torch.randn(shape, device=any_device).masked_fill(~mask, -torch.inf)
    check(inputs, bias.bfloat16().requires_grad_())


def test_a_mask_beside_a_causal_one(any_device):
    inputs, mask = three(any_device, 9, 30), torch.rand(9, 30, device=any_device) < 0.6
    assert ours(*inputs, mask, is_causal=True).allclose(ours(*inputs, mask.tril()), atol=0.02)


@pytest.mark.parametrize(
    ("outers", "enable_gqa"),
    [
        ([(), (), ()], False),
        ([(3,), (3,), (3,)], False),
        ([(2, 3, 2), (2, 3, 2), (2, 3, 2)], False),
        ([(2, 2), (1, 2), (2, 1)], False),
        ([(1,), (2, 2), (2,)], False),
        ([(2, 4), (2, 1), (2, 1)], False),
        ([(2, 4), (2, 2), (2, 2)], True),
        ([(1, 4), (1, 2), (1, 1)], True),
    ],
    ids=str,
)
def test_outer_axes_broadcast(any_device, outers, enable_gqa):
    check([randn(*it, 10, 24, device=any_device) for it in outers], enable_gqa=enable_gqa)


def test_a_mask_of_five_axes(any_device):
    mask = torch.rand(2, 1, 1, 20, 20, device=any_device) < 0.6
    check(three(any_device, outer=(2, 3, 1)), mask)


@pytest.mark.parametrize("dim", [64, 20])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=str)
def test_the_output_is_laid_out_like_the_query(any_device, order, dim):
    blank = partial(torch.empty_permuted, (2, 2, 8, dim), order, dtype=torch.bfloat16)
    inputs = [blank(device=any_device).normal_().requires_grad_() for _ in "qkv"]
    check(inputs)
    # The third call repeats what the second has prepared.
    first, *later = [ours(*inputs) for _ in range(3)]
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *x: ours(*x).permute(order).view(-1), backend="aot_eager", fullgraph=True
    )
    for found in first, *later:
        assert found.stride() == inputs[0].stride()
        assert found.equal(first)
    assert compiled(*inputs).equal(first.permute(order).view(-1))


def test_the_layout_of_a_query_that_is_not_dense(any_device):
    q, k, v = randn(2, 8, 3, 2, 64, device=any_device).permute(2, 0, 3, 1, 4)
    assert ours(q, k, v[..., :32]).transpose(1, 2).is_contiguous()
    assert ours(q[:1].expand_as(q), k, v).transpose(1, 2).is_contiguous()
    assert ours(q[:1, :1].contiguous(), k, v).is_contiguous()


def test_nested_tensors(any_device):
    values, offsets = randn(30, 2, 64, device=any_device), torch.tensor([0, 9, 30])
    x = torch.nested.nested_tensor_from_jagged(values, offsets.to(any_device)).transpose(1, 2)
    found = ours(x, x, x, is_causal=True).transpose(1, 2).values()
    rows = values[9:].transpose(0, 1).double()
    assert relative_error(found[9:].transpose(0, 1), theirs(*[rows] * 3, is_causal=True)) < 0.01


@pytest.mark.usefixtures("simulator")
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("query", {"query": torch.zeros(2, 4, 5, 64)}),
        ("key", {"key": torch.zeros(2, 2, 5, 64).bfloat16()}),
        ("value", {"value": None}),
        ("attn_mask", {"attn_mask": torch.ones(5, 6).bool()}),
        ("attn_mask", {"attn_mask": torch.ones(5, 5).int()}),
        ("is_causal", {"is_causal": 0.5}),
        ("scale", {"scale": "1"}),
    ],
)
def test_refusals(name, change):
    arguments = dict.fromkeys(["query", "key", "value"], torch.zeros(2, 4, 5, 64).bfloat16())
    with pytest.raises((TypeError, ValueError), match=f"`{name}` of `scaled_dot_product_att"):
        ours(**arguments | change)


@contextmanager
def activated():
    activate_flash_attention_impl("tlx")
    try:
        yield
    finally:
        restore_flash_attention_impl()


def test_one_line_moves_pytorchs_onto_our_kernels(any_device):
    # On a single block of keys, cuDNN gives the same bits as we do.
    inputs = three(any_device, 20, 400)
    options = {"attn_mask": torch.rand(20, 400, device=any_device) < 0.6, "scale": 0.2}
    before, expected = (with_gradients(partial(it, **options), *inputs) for it in (theirs, ours))
    assert not before[0].equal(expected[0])
    with activated():
        assert_equal(with_gradients(partial(theirs, **options), *inputs), expected)
        with torch.inference_mode():
            assert theirs(*inputs, **options).equal(expected[0])
        torch.compiler.reset()
        compiled = torch.compile(
            lambda *x: theirs(*x, **options), backend="aot_eager", fullgraph=True
        )
        assert_equal(with_gradients(compiled, *inputs), expected)
    assert theirs(*inputs, **options).equal(before[0])


def test_what_our_kernels_lack_stays_with_pytorch(any_device):
    inputs = three(any_device)

    def math(*qkv):
        with sdpa_kernel(SDPBackend.MATH):
            return theirs(*qkv)

    calls = [math, torch.vmap(theirs), lambda *qkv: theirs(*(x.float() for x in qkv))]
    calls.append(lambda *qkv: theirs(*(x.repeat(1, 1, 1, 9) for x in qkv)))
    expected = [with_gradients(call, *inputs) for call in calls]
    with activated():
        for call, results in zip(calls, expected, strict=True):
            torch.testing.assert_close(with_gradients(call, *inputs), results)
            assert call(*inputs).equal(results[0])


@pytest.mark.parametrize("dims", [(512, 512), (264, 64), (64, 264)], ids=str)
def test_a_mask_that_learns_beside_wide_heads_stays_with_pytorch(any_device, dims):
    inputs = [randn(1, 1, 8, dim, device=any_device) for dim in (dims[0], *dims)]
    inputs.append(randn(8, 8, device=any_device))
    # `poisoned` turns it on, which alone would leave the call to PyTorch.
    torch.use_deterministic_algorithms(False)
    expected = with_gradients(theirs, *inputs)
    with activated():
        torch.testing.assert_close(with_gradients(theirs, *inputs), expected)


def test_a_module_of_pytorchs(any_device):
    layer = torch.nn.MultiheadAttention(128, 2, batch_first=True, device=any_device)
    x, padding = (
        torch.randn(2, 20, 128, device=any_device),
        torch.arange(20) > torch.tensor([[9], [20]]),
    )
    attend = partial(layer, x, x, x, padding.to(any_device), need_weights=False)
    exact = attend()[0]
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with activated(), torch.autocast(any_device, torch.bfloat16), profiler as profile:
        found = attend()[0]
    assert relative_error(found, exact) < 0.02
    assert not [it for it in profile.events() if it.name.startswith("aten::_scaled_dot_product")]
