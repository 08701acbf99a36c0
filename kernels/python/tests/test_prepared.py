"""A repeated call skips its Python and its checks, and still does what a first call would."""

import gc
import inspect
import sys
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from conftest import needs_gpu
from helpers import assert_equal, int32, randn

import tlx_kernels as tlx
from tlx_kernels._native import current_simulator


@contextmanager
def skipping(function):
    """Expects that the body of `function` does not run."""
    code, ran = inspect.unwrap(function).__code__, []
    sys.setprofile(lambda frame, *_: frame.f_code is code and ran.append(frame))
    try:
        yield
    finally:
        sys.setprofile(None)
    assert not ran


def prepare(call):
    """The first call with a signature only notes it."""
    return [call(), call()][1]


def results(function, args, options):
    out = function(*args, **options)
    outs = list(out) if isinstance(out, tuple) else [out]
    leaves = [it for it in args if isinstance(it, torch.Tensor) and it.requires_grad]
    if outs[0].requires_grad:
        outs += torch.autograd.grad(outs[0], leaves, outs[0].detach().cos())
    return [it.detach().float() for it in outs]


def arguments(name, device):
    rows = partial(randn, device=device)
    dense, jagged = [rows(1, 9, 2, 64) for _ in "qkv"], [rows(9, 2, 64) for _ in "qkv"]
    at = int32([0, int(torch.randint(10, ())), 9], device)
    slopes, mask = torch.rand(2, device=device), torch.rand(1, 2, 1, 1, device=device) < 0.7
    return {
        "flash_attn_func": (dense, {"softmax_scale": -0.2, "alibi_slopes": slopes}),
        "flash_attn_kvpacked_func": ([dense[0], rows(1, 9, 2, 1, 64)], {"return_lse": True}),
        "flash_attn_varlen_qkvpacked_func": ([rows(9, 3, 1, 64), at, 9], {"causal": True}),
        "jagged_flash_attention": ([*jagged, at, at.clone(), 9, 9], {"window_size": 2}),
        "block_attention": ([*jagged, at, rows(9, 64).detach()], {}),
        "block_sparse_attention": ([*dense, mask], {}),
        "two_stage_attention": ([*dense, 0.5], {}),
        "fp8_attention": ([x.detach() for x in dense], {"return_lse": True}),
        "quantise_fp8": ([jagged[0], at], {"centre": False}),
    }[name]


@pytest.mark.parametrize(
    "name",
    [
        "flash_attn_func",
        "flash_attn_kvpacked_func",
        "flash_attn_varlen_qkvpacked_func",
        "jagged_flash_attention",
        "block_attention",
        "block_sparse_attention",
        "two_stage_attention",
        "fp8_attention",
        "quantise_fp8",
    ],
)
def test_other_tensors_get_their_own_results(any_device, name):
    function, earlier = getattr(tlx, name), arguments(name, any_device)
    prepare(lambda: results(function, *earlier))
    fresh = arguments(name, any_device)
    with skipping(function):
        found = results(function, *fresh)
    # A choice that changes nothing here makes the signature a new one.
    with tlx.tuning(check_offsets=True):
        assert_equal(found, results(function, *fresh))


def test_arguments_that_were_one_tensor_may_be_several(any_device):
    x, y = (randn(1, 9, 1, 64, device=any_device).detach() for _ in "xy")
    expected = tlx.flash_attn_func(x, y, x)
    for same in [(x, x, x), (x, x.view_as(x), x.view_as(x))]:
        prepare(partial(tlx.flash_attn_func, *same))
    assert tlx.flash_attn_func(x, y, x.clone()).equal(expected)


def test_what_a_signature_holds(any_device):
    x = randn(1, 9, 1, 64, device=any_device)
    plain = prepare(lambda: tlx.flash_attn_func(x, x, x, 0, 1))
    with torch.no_grad():
        assert not tlx.flash_attn_func(x, x, x, 0, 1).requires_grad
    with torch.autocast(any_device, torch.half):
        assert tlx.flash_attn_func(x, x, x, 0, 1).dtype == torch.half
    with tlx.tuning(scheduler="fastest"), pytest.raises(ValueError, match="`scheduler`"):
        tlx.flash_attn_func(x, x, x, 0, 1)
    with pytest.raises(TypeError, match="`softmax_scale`"):
        tlx.flash_attn_func(x, x, x, 0, True)
    shifted = torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape)
    assert tlx.flash_attn_func(shifted, shifted, shifted, 0, 1).equal(plain)
    negated = torch._neg_view(-x)
    assert tlx.flash_attn_func(negated, negated, negated, 0, 1).equal(plain)
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed or shrunk"):
        tlx.flash_attn_func(freed, freed, freed, 0, 1)
    (endless := []).append(endless)
    with pytest.raises(ValueError, match="`window_size`"):
        tlx.flash_attn_func(x, x, x, window_size=endless)


@pytest.mark.parametrize("checks", [False, True])
def test_each_call_has_its_offsets_checked(any_device, checks):
    x, offsets = randn(9, 3, 1, 64, device=any_device), int32([0, 4, 9], any_device)
    attend = partial(tlx.flash_attn_varlen_qkvpacked_func, x, offsets, 9)
    reported = pytest.raises(ValueError, match=r"`cu_seqlens.*offset 1")
    with tlx.tuning(check_offsets=checks):
        expected = prepare(attend)
        offsets[1] = 10
        with reported if checks else nullcontext():
            assert attend().isnan().all()
        offsets[1] = 4
        with nullcontext() if checks else reported:
            attend()
        assert attend().equal(expected)


def test_values_that_the_host_reads_are_read_each_time(any_device):
    x, offsets = randn(9, 1, 64, device=any_device), int32([0, 9], any_device)
    longest, sides = torch.tensor(9), {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    select = partial(tlx.select_blocks, x, x, 1.0, **sides, max_seqlen_q=9, max_seqlen_k=longest)
    assert prepare(select).shape[-1] == 1
    longest += 128
    assert select().shape[-1] == 2
    dropping = partial(tlx.flash_attn_func, x[None], x[None], x[None], 0.5)
    assert not prepare(dropping).equal(dropping())


@pytest.mark.usefixtures("simulator")
def test_a_compiler_may_take_over_a_function_in_an_eager_call():
    x = randn(1, 9, 1, 64, device="cpu")
    torch.compiler.reset()
    shallow = torch.compiler.disable(tlx.flash_attn_func, recursive=False)
    compiled = torch.compile(lambda x: shallow(x, x, x), backend="aot_eager")
    assert all(compiled(x).requires_grad for _ in range(3))
    assert tlx.flash_attn_func(x, x, x).requires_grad


@pytest.mark.usefixtures("simulator")
def test_it_keeps_no_tensor_and_few_calls():
    x = randn(1, 9, 1, 64, device="cpu")
    gone = [weakref.ref(it) for it in (x, prepare(partial(tlx.flash_attn_func, x, x, x)))]
    del x
    gc.collect()
    assert not any(it() is not None for it in gone)

    empty = torch.empty(1, 0, 1, 64, dtype=torch.bfloat16)
    for left in range(1500):
        prepare(partial(tlx.flash_attn_func, empty, empty, empty, window_size=(left, 0)))
    assert 512 <= current_simulator().get().prepared_calls() <= 1024


@needs_gpu
def test_gpu_one_prepared_call_serves_streams_and_graphs():
    def inputs():
        offsets = int32([0, int(torch.randint(900, ())), 900], "cuda")
        return [randn(900, 3, 2, 128, device="cuda"), offsets, 900], {"deterministic": True}

    step = partial(results, tlx.flash_attn_varlen_qkvpacked_func)
    static, graph, stream = inputs(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        prepare(lambda: step(*inputs()))
    with skipping(tlx.flash_attn_varlen_qkvpacked_func), torch.cuda.graph(graph):
        captured = step(*static)
    for _ in range(3):
        fresh = inputs()
        for old, new in zip(static[0][:2], fresh[0], strict=False):
            old.detach().copy_(new.detach())
        graph.replay()
        with tlx.tuning(check_offsets=True):
            assert_equal(captured, step(*fresh))
