"""FP8 and MXFP8 attention, and their quantisers."""

import contextlib
import math
from collections.abc import Callable

import pytest
import torch
from conftest import needs_gpu
from helpers import int32
from low_precision import (
    CASES,
    Attend,
    assert_within,
    error,
    normal,
    quantised,
)
from torch import Tensor

import tlx_kernels
from tlx_kernels import fp8_attention, mxfp8_attention, quantise_fp8, quantise_mxfp8
from tlx_kernels.selftest import _fp8_checks as checks
from tlx_kernels.selftest import _fp8_reference as fp8
from tlx_kernels.selftest import _reference
from tlx_kernels.selftest._fp8_checks import Batch, Case
from tlx_kernels.selftest._fp8_reference import E4M3, distance

pytestmark = pytest.mark.usefixtures("poisoned")

E5M2 = torch.float8_e5m2


def constants(device: str, head_dim: int) -> dict[str, int]:
    tensor = torch.empty(1, device=device)
    shipped = {it.name: it.constants for it in tlx_kernels._native.shipped_kernels(tensor)}
    widest = max(2 ** math.ceil(math.log2(head_dim)), 64)
    return shipped[f"fp8_forward_e4m3_d{widest}"]


@pytest.mark.parametrize(
    ("name", "head_dim", "dtype"),
    [
        ("dense", 64, E4M3),
        ("jagged, causal", 128, E4M3),
        ("jagged, causal", 256, E4M3),
        ("window", 80, E4M3),
        ("window", 48, E5M2),
        ("dense", 128, E5M2),
        ("window", 256, E5M2),
    ],
)
def test_fp8_matches_the_reference(
    device: str, name: str, head_dim: int, dtype: torch.dtype
) -> None:
    case, how = CASES[name], {"dtype": dtype, "constants": constants(device, head_dim)}
    assert_within(checks.check_forward(case, case.inputs(head_dim, device), **how))


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_fp8_sums_long_rows_in_parts(device: str, head_dim: int) -> None:
    """Later blocks have higher scores, so the part that was set aside is rescaled."""
    case = Case(Batch([9, 9], 1, True), Batch([2400, 1100], 1, True))
    q, k, v = case.inputs(head_dim, device)
    k[:200] *= 4
    assert_within(checks.check_forward(case, (q, k, v + 1), constants=constants(device, head_dim)))


@pytest.mark.parametrize("name", CASES)
def test_mxfp8_matches_the_reference(blackwell: str, name: str) -> None:
    case = CASES[name]
    torch.use_deterministic_algorithms(name == "window", warn_only=True)
    assert_within(checks.check_forward(case, case.inputs(128, blackwell), is_mx=True))
    assert_within(checks.check_backward(case, case.inputs(128, blackwell)))


@pytest.mark.parametrize("name", ["dense", "jagged, causal"])
def test_the_quantisers_match_the_reference(device: str, name: str) -> None:
    side = CASES[name].keys._replace(heads=2)
    for head_dim, dtype, seed in (
        (48, E5M2, None),
        (64, E4M3, 0),
        (128, E4M3, 9),
        (256, E5M2, 2**31),
    ):
        x = side.random(head_dim, device, spread=20)
        assert_within(checks.check_fp8_quantiser(side, x, dtype, seed))
    x = side.random(128, device, spread=100)
    x[..., :40, :, :] = 0
    assert_within(checks.check_mx_quantiser(side, x))


def test_the_quantiser_rounds_every_code_and_tie_as_torch_does(device: str) -> None:
    for dtype in (E4M3, E5M2):
        codes = torch.arange(256, dtype=torch.uint8).view(dtype).float()
        codes = codes[codes.isfinite()].sort().values
        x = torch.cat([codes, (codes[1:] + codes[:-1]) / 2, torch.tensor([torch.nan])])
        x = (
            torch.cat([x, x.new_zeros(512 - len(x))])
            .reshape(1, 8, 1, 64)
            .to(device, torch.bfloat16)
        )
        data, scales = quantise_fp8(x, dtype=dtype, centre=False)
        assert scales.tolist() == [[[1.0]]]
        torch.testing.assert_close(
            data.float(), x.to(dtype).float(), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("rise", [-3.9, 2.7, 3.7, 3.9])
def test_weights_do_not_saturate_while_the_maximum_lags(
    kernel: tuple[Attend, str], rise: float
) -> None:
    """Each of two blocks has one dominant key, and that which is visited later is `rise` higher."""
    attend, device = kernel
    q, k = torch.zeros(1, 1, 1, 128), torch.zeros(1, 256, 1, 128)
    q[..., 0], k[0, 200, 0, :2], k[0, 5, 0, :2] = (
        1,
        16,
        torch.tensor([16 + 4 * rise / abs(rise), 0]),
    )
    scale = abs(rise) / 4 * math.log(2)
    out = attend(*(x.to(device, torch.bfloat16) for x in (q, k, torch.ones_like(k))), scale)
    assert (out.float() - 1).abs().max() < 2**-4


@pytest.mark.parametrize("zeroed", range(3))
def test_blocks_of_zeros(kernel: tuple[Attend, str], zeroed: int) -> None:
    attend, device = kernel
    inputs = [torch.randn(1, 384, 1, 128).to(device, torch.bfloat16) for _ in "qkv"]
    inputs[zeroed][:, :128] = inputs[zeroed][:, 256:] = 0
    exact = _reference.dense(*(x.double() for x in inputs), causal=True)[0]
    assert distance(attend(*inputs, causal=True), exact) < 0.06 * distance(exact, 0 * exact)


def test_scales_of_whole_tensors_and_heads(device: str) -> None:
    """They may be 0, and a jagged batch has one for each sequence."""
    q, k, v = (torch.randn(150, heads, 64, device=device).to(E4M3) for heads in (4, 2, 2))
    offsets, sequences = int32([0, 20, 150], device), torch.tensor([0] * 20 + [1] * 130)
    of_k, of_v = (torch.rand(2, 2, device=device) + 0.5 for _ in "kv")
    of_k[0, 0] = of_v[1, 1] = 0
    options = {
        "cu_seqlens_q": offsets,
        "cu_seqlens_k": offsets,
        "k_descale": of_k,
        "v_descale": of_v,
    }
    out = fp8_attention(q, k, v, q_descale=torch.tensor(0.7, device=device), **options)
    wide = [x.double() * by[sequences, :, None] for x, by in ((k, of_k), (v, of_v))]
    attend = _reference.jagged(_reference.dense, [0, 20, 150], [0, 20, 150])
    exact = attend(q.double() * 0.7, *wide)[0]
    assert distance(out, exact) < 0.03 * distance(exact, 0 * exact)


def test_no_sequence_reaches_another(kernel: tuple[Attend, str]) -> None:
    """Its neighbours and the rows outside all hold NaN, infinity and huge numbers."""
    attend, device = kernel
    inputs = [torch.randn(200, 1, 128).to(device, torch.bfloat16) for _ in "qkv"]
    for x in inputs:
        x[:5], x[5:20], x[153:170], x[170:] = torch.nan, 1e30, torch.inf, torch.nan
        x.requires_grad_(attend is mxfp8_attention)
    offsets = int32([3, 20, 153, 190], device)
    with tlx_kernels.tuning(splits=1):
        out = attend(*inputs, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
        alone = attend(*(x[None, 20:153] for x in inputs))[0]
    assert out[20:153].equal(alone)
    assert not out[:3].any()
    assert not out[190:].any()
    if attend is mxfp8_attention:
        found = torch.autograd.grad(out, inputs, out.detach())
        for all_, own in zip(
            found, torch.autograd.grad(alone, inputs, alone.detach()), strict=True
        ):
            assert all_[20:153].equal(own[20:153])
            assert not torch.cat([all_[:3], all_[190:]]).any()


@pytest.mark.parametrize("lengths", [(0, 5), (5, 0)])
def test_an_empty_side(kernel: tuple[Attend, str], lengths: tuple[int, int]) -> None:
    attend, device = kernel
    inputs = [torch.ones(1, lengths[at], 1, 128).to(device, torch.bfloat16) for at in (0, 1, 1)]
    out, lse = attend(
        *(x.requires_grad_(attend is mxfp8_attention) for x in inputs), return_lse=True
    )
    assert out.equal(torch.zeros_like(inputs[0]))
    assert (lse == -torch.inf).all()
    if attend is mxfp8_attention:
        assert not any(x.any() for x in torch.autograd.grad(out.sum(), inputs))


@needs_gpu
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_sums_do_not_drift_over_16k_keys_on_a_gpu(head_dim: int) -> None:
    """Terms of one sign show a truncating sum at its worst."""
    q, k, v = (torch.randn(1, n, 2, head_dim, device="cuda") for n in (256, 16384, 16384))
    inputs = [x.to(E4M3) for x in (q, k, v + 4)]
    exact = _reference.dense(*(x.double() for x in inputs))[0]
    drift = (fp8_attention(*inputs) / exact - 1).mean().item()
    print(f"head dim {head_dim}: drift {drift:+.4f}")
    assert abs(drift) < 2**-5


@needs_gpu
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_more_tiles_than_multiprocessors_on_a_gpu(head_dim: int) -> None:
    for _, case in checks.cases(size=5, heads=24):
        inputs = case.inputs(head_dim, "cuda")
        assert_within(checks.check_forward(case, inputs, constants=constants("cuda", head_dim)))
        assert_within(checks.check_fp8_quantiser(case.keys, inputs[2], seed=1))


def test_rotation_cuts_the_error_of_outliers(any_device: str) -> None:
    """`bench/accuracy.py` has the ratios at the size for which they are published."""
    shapes = [(1, length, 1, 128) for length in (256, 4096, 4096)]
    inputs = [fp8.with_outliers(shape).to(any_device) for shape in shapes]
    exact = _reference.dense(*(x.double() for x in inputs))[0]
    rotated, plain = (
        distance(fp8_attention(*inputs, incoherent=it), exact) for it in (True, False)
    )
    assert rotated < plain / 1.5


@pytest.mark.parametrize(("lead", "leader"), [(11, 8191), (9, 5000), (20, 8191)])
def test_many_small_weights_reach_the_output(kernel, lead, leader):
    """One key leads by `lead` nats, and its value is 0. Those in its own block may vanish."""
    attend, device = kernel
    q, k, v = normal(device, 1, 8192, 8192)
    q, k, v = 0 * q, k / 10, 1 + v / 10
    q[..., 0], k[:, leader, :, 0], v[:, leader] = 1, lead, 0
    exact = _reference.dense(q.double(), k.double(), v.double(), scale=1.0)[0]
    bound = 0.07 * distance(exact, 0 * exact)
    assert distance(attend(q, k, v, 1.0), exact) < bound
    apart = attend(q, **quantised(attend, k=(k, None), v=(v, None)), softmax_scale=1.0)
    assert distance(apart, exact) < bound


@pytest.mark.parametrize(("row", "size"), [(5, 1e4), (1000, 1e4), (2047, 1e4), (1900, 1e3)])
def test_a_huge_value_that_no_query_attends_to(kernel, row, size):
    attend, device = kernel
    q, k, v = normal(device, 16, 2048, 2048)
    q[..., 0], k[:, row, :, 0] = 8, -50
    v[:, row] *= size
    assert error(attend(q, k, v), q, k, v) < 0.07


@pytest.mark.parametrize("size", [1e-12, 1e8, 1e30])
@pytest.mark.parametrize("zeroed", [slice(0, 512), slice(128, None)])
def test_values_of_any_size_beside_blocks_of_zeros(device, size, zeroed):
    """Beyond 10^8 a sum may overflow, which must not pass for a result."""
    q, k, v = normal(device, 16, 640, 640, head_dim=64)
    v *= size
    v[:, zeroed] = 0
    out = fp8_attention(q, k, v)
    assert error(out, q, k, v) < 0.07 or (size > 1e8 and not out.isfinite().any())


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
def test_bad_offsets_are_named(kernel, name):
    attend, device = kernel
    x, offsets = normal(device, 30)[0][0], int32([0, 10, 30], device)
    arguments = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, name: offsets + 1}

    def call_and_wait():
        attend(x, x, x, **arguments)
        tlx_kernels.synchronize()

    with pytest.raises(ValueError, match=f"`{name}`.*overruns"):
        call_and_wait()
    # The later kernels of that call may have complained too.
    with contextlib.suppress(ValueError):
        tlx_kernels.synchronize()


@pytest.mark.parametrize("head_dim", [64, 256])
@pytest.mark.parametrize("is_jagged", [False, True])
def test_one_launch_rounds_as_three_do(device, head_dim, is_jagged):
    q, k, v = (
        torch.randn(2, rows, heads, head_dim, device=device).add(offset).bfloat16()
        for rows, heads, offset in [(130, 4, 0), (300, 2, 8), (300, 2, 0)]
    )
    at = [int32(it, device) if is_jagged else None for it in ([0, 9, 260], [0, 400, 590])]
    q, k, v = (x.flatten(0, 1) if is_jagged else x for x in (q, k, v))
    v8, v_descale = quantise_fp8(v, at[1], centre=False)
    apart, together = (
        fp8_attention(q, k, values, cu_seqlens_q=at[0], cu_seqlens_k=at[1], v_descale=scales)
        for values, scales in [(v8, v_descale), (v, None)]
    )
    assert apart.abs().mean() > 0.01
    assert torch.equal(apart, together)


@pytest.mark.usefixtures("simulator")
def test_torch_compile() -> None:
    inputs = [torch.randn(1, 40, 1, 128).bfloat16().requires_grad_() for _ in "qkv"]

    def both(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return mxfp8_attention(q, k, v, causal=True) + fp8_attention(
            *(x.detach() for x in (q, k, v))
        )

    outs = [it(*inputs) for it in (both, torch.compile(both, fullgraph=True, backend="aot_eager"))]
    eager, compiled = ([out, *torch.autograd.grad(out.sum(), inputs)] for out in outs)
    torch.testing.assert_close(compiled, eager, rtol=0, atol=0)


def test_hopper_refuses_mxfp8() -> None:
    x = torch.zeros(1, 8, 1, 128, dtype=torch.bfloat16)
    with tlx_kernels.simulate("sm_90a"), pytest.raises(ValueError, match="`fp8_attention`"):
        mxfp8_attention(x, x, x)


@pytest.mark.usefixtures("simulator")
def test_refusals_name_the_argument() -> None:
    x = torch.zeros(1, 8, 1, 128, dtype=torch.bfloat16)
    (data, scales), leaf = quantise_mxfp8(x), x.clone().requires_grad_()
    calls: list[tuple[str, Callable[[], object]]] = [
        ("`k` of `fp8_attention`.*float16", lambda: fp8_attention(x, x.half(), x)),
        ("`v` of `fp8_attention`.*e5m2", lambda: fp8_attention(data, data, x.to(E5M2))),
        ("`q` of `fp8_attention`.*of 16", lambda: fp8_attention(*[x[..., :40]] * 3)),
        ("`q_descale`.*bfloat16", lambda: fp8_attention(x, x, x, q_descale=torch.ones(1))),
        ("`k_descale`.*shape", lambda: fp8_attention(x, data, x, k_descale=torch.ones(2, 1))),
        ("`v_descale`.*f32", lambda: fp8_attention(x, x, data, v_descale=scales)),
        ("`v` of `fp8_attention`.*mxfp8_attention", lambda: fp8_attention(x, x, leaf)),
        ("`cu_seqlens_k`", lambda: fp8_attention(x, x[0], x[0], cu_seqlens_k=torch.zeros(2))),
        ("`k` of `mxfp8_attention`.*128", lambda: mxfp8_attention(*[x[..., :64]] * 3)),
        ("`k_descale`.*quantise_mxfp8", lambda: mxfp8_attention(x, data, x)),
        ("`v_descale`.*shape", lambda: mxfp8_attention(x, x, data, v_descale=scales[..., :4])),
        ("`q` of `mxfp8_attention`.*backward", lambda: mxfp8_attention(leaf, x, data)),
        ("`x` of `quantise_fp8`.*rotate", lambda: quantise_fp8(x[..., :96], rotation_seed=0)),
        ("`x` of `quantise_fp8`.*bf16", lambda: quantise_fp8(x.float())),
        ("`x` of `quantise_fp8`.*batch, length", lambda: quantise_fp8(x[0])),
        ("`x` of `quantise_fp8`.*512", lambda: quantise_fp8(x.repeat(1, 1, 1, 4))),
        ("`dtype`", lambda: quantise_fp8(x, dtype=torch.int8)),
        ("`rotation_seed`", lambda: quantise_fp8(x, rotation_seed=-1)),
        ("`along`", lambda: quantise_mxfp8(x, along="heads")),
    ]
    for pattern, call in calls:
        with pytest.raises((ValueError, NotImplementedError), match=pattern):
            call()
