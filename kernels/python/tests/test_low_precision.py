"""FP8 and MXFP8 attention, and their quantisers."""

import contextlib
import io
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pytest
import torch
from conftest import needs_gpu
from helpers import int32, relative_error
from torch import Tensor

import tlx_kernels
from tlx_kernels import fp8_attention, mxfp8_attention, quantise_fp8, quantise_mxfp8
from tlx_kernels.selftest import _fp8_checks as checks
from tlx_kernels.selftest import _fp8_reference as fp8
from tlx_kernels.selftest import _reference
from tlx_kernels.selftest._fp8_checks import Batch, Case
from tlx_kernels.selftest._fp8_reference import E4M3, distance

E5M2 = torch.float8_e5m2
Attend = Callable[..., Any]

_IS_BLACKWELL = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 10
needs_blackwell = pytest.mark.skipif(not _IS_BLACKWELL, reason="needs a Blackwell GPU")

CASES = dict(checks.cases()) | {
    "window": Case(Batch([200], 1, False), Batch([400], 1, True), window=(130, 5)),
}
SMALL = Case(Batch([70], 2, False), Batch([200], 1, False))


@pytest.fixture(autouse=True)
def _poison() -> Iterator[None]:
    """PyTorch then fills new tensors with NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["sm_100a", pytest.param("gpu", marks=needs_blackwell)])
def blackwell(request: pytest.FixtureRequest) -> Iterator[str]:
    if request.param == "gpu":
        yield "cuda"
    else:
        with tlx_kernels.simulate(request.param, sm_count=2):
            yield "cpu"


@pytest.fixture(
    params=[
        "fp8-sm_90a",
        "fp8-sm_100a",
        "mxfp8-sm_100a",
        pytest.param("fp8-gpu", marks=needs_gpu),
        pytest.param("mxfp8-gpu", marks=needs_blackwell),
    ]
)
def kernel(request: pytest.FixtureRequest) -> Iterator[tuple[Attend, str]]:
    """Each function on each card that has it, with the device for its tensors."""
    family, card = request.param.split("-")
    attend = fp8_attention if family == "fp8" else mxfp8_attention
    if card == "gpu":
        yield attend, "cuda"
    else:
        with tlx_kernels.simulate(card):
            yield attend, "cpu"


def assert_within(shares: checks.Shares) -> None:
    assert shares
    assert all(share <= 1 for share in shares.values()), shares


def error(found, q, k, v, **mask):
    """As a share of the right output."""
    exact = _reference.dense(q.double(), k.double(), v.double(), **mask)[0]
    return relative_error(found, exact)


def normal(device, *lengths, head_dim=128):
    return [torch.randn(1, rows, 1, head_dim).to(device, torch.bfloat16) for rows in lengths]


def quantised(attend, centre=True, **inputs):
    """The arguments that pass these inputs as the quantisers round them by default."""
    arguments = {}
    for name, (x, offsets) in inputs.items():
        along = "sequence" if name == "v" else "head_dim"
        is_mx = attend is mxfp8_attention
        quantise = partial(quantise_mxfp8, along=along) if is_mx else quantise_fp8
        arguments[name], arguments[f"{name}_descale"] = quantise(x, offsets, centre=centre)
    return arguments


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


@pytest.mark.parametrize("name", CASES)
def test_keys_with_large_offsets(kernel, name):
    (attend, device), case = kernel, CASES[name]
    inputs = case.shifted_inputs(128, device)
    assert_within(checks.judge_outputs(case, inputs, *attend(*inputs, **case.options(device))))


@pytest.mark.parametrize(("head_dim", "incoherent"), [(64, True), (80, True), (256, False)])
def test_offsets_in_every_channel(device, head_dim, incoherent):
    q, k, v = SMALL.shifted_inputs(head_dim, device)
    k += 10
    outputs = fp8_attention(q, k, v, incoherent=incoherent, return_lse=True)
    assert_within(checks.judge_outputs(SMALL, (q, k, v), *outputs))


@pytest.mark.parametrize("name", ["dense", "jagged, causal"])
def test_keys_and_values_that_were_quantised_apart(kernel, name):
    (attend, device), case = kernel, CASES[name]
    q, k, v = case.shifted_inputs(128, device)
    v = case.keys.shifted(v) if attend is fp8_attention else v
    offsets = case.keys.offsets(device)
    outputs = attend(q, **quantised(attend, k=(k, offsets), v=(v, offsets)), **case.options(device))
    assert_within(checks.judge_outputs(case, (q, k, v), *outputs))


def test_queries_that_were_quantised_apart_get_their_centre_back(kernel):
    attend, device = kernel
    q, k, v = normal(device, 70, 200, 200)
    q[..., :4] += 4
    assert error(attend(**quantised(attend, q=(q, None), k=(k, None)), v=v), q, k, v) < 0.08


def test_gradients_with_large_offsets(blackwell):
    for case in CASES.values():
        assert_within(checks.check_backward(case, case.shifted_inputs(128, blackwell)))


@pytest.mark.parametrize("kind", ["sink", "offset values"])
def test_what_all_values_share_cancels_in_the_gradients(blackwell, kind):
    q, k, v, dout = normal(blackwell, 300, 300, 300, 300)
    if kind == "sink":
        q[..., 5] += 8
        k[:, 0, :, 5] = 14
    else:
        v += 10
    # Only `dout` is left to be rounded.
    q, k, v = (x.to(E4M3).bfloat16() for x in (q, k, v))
    leaves, wide = (
        [x.to(to).requires_grad_() for x in (q, k, v)] for to in (q.dtype, torch.double)
    )
    found = torch.autograd.grad(mxfp8_attention(*leaves, causal=True), leaves, dout)
    exact = torch.autograd.grad(_reference.dense(*wide, causal=True)[0], wide, dout.double())
    errors = [relative_error(*pair) for pair in zip(found, exact, strict=True)]
    assert max(errors) < 0.1, errors


def offset(x, *runs):
    """`x` with 100 added to four channels in each run of rows, and to other ones in each."""
    x = x.clone()
    for index, rows in enumerate(runs):
        x[:, rows, :, 4 * index : 4 * index + 4] += 100
    return x


def gradient_errors(inputs, **mask):
    """Of `dq`, `dk` and `dv` in MXFP8, through the output and the LSE."""
    leaves, wide = ([x.to(to).requires_grad_() for x in inputs] for to in (torch.bfloat16, float))
    window = mask.get("window", (None, None))
    outputs = mxfp8_attention(*leaves, causal=True, window_size=window, return_lse=True)
    upstream = [torch.randn_like(outputs[0]), torch.zeros_like(outputs[1])]
    upstream[0][:, : mask.get("first", 0)] = 0
    found = torch.autograd.grad(outputs, leaves, upstream)
    exact = _reference.dense(*wide, causal=True, window=window)
    exact = torch.autograd.grad(exact, wide, [it.double() for it in upstream])
    return [relative_error(*pair) for pair in zip(found, exact, strict=True)]


# The rows that share offsets. None changes within 32 rows of those from 230 on.
RUNS = {
    "first": [slice(0, 64)],
    "later": [slice(64, None)],
    "within a block": [slice(0, 170), slice(170, None)],
    "four": [slice(0, 40), slice(40, 128), slice(128, 190), slice(190, None)],
}


@pytest.mark.parametrize("runs", RUNS)
def test_offsets_that_change_behind_a_window(kernel, runs):
    attend, device = kernel
    q, k, v = normal(device, 70, 300, 300)
    k, v = offset(k, *RUNS[runs]), offset(v, *RUNS[runs]) if attend is fp8_attention else v
    case = Case(Batch([70], 1, False), Batch([300], 1, False), window=(32, 0))
    for inputs in {"k": k, "v": v}, quantised(attend, k=(k, None), v=(v, None)):
        out, lse = attend(q, **inputs, **case.options(device))
        # The values' other channels must be as good as ever.
        assert_within(checks.judge_outputs(case, (q, k, v[..., 16:]), out[..., 16:], lse))
        assert error(out, q, k, v, window=(32, 0)) < 0.07


@pytest.mark.parametrize("runs", RUNS)
def test_gradients_of_offsets_that_change_behind_a_window(blackwell, runs):
    q, k, v = normal(blackwell, 300, 300, 300)
    inputs = q, offset(k, *RUNS[runs]), offset(v, *RUNS[runs]) / 8
    assert max(errors := gradient_errors(inputs, window=(32, 0), first=230)) < 0.1, errors


@pytest.mark.parametrize("deterministic", [False, True])
def test_rows_that_see_several_centres(blackwell, deterministic):
    """The queries are exact, and weigh the offsets so little that each run of keys counts."""
    case = Case(Batch([300], 2, False), Batch([300], 1, False), causal=True)
    q, k, v = (side.random(128, blackwell) for side in (case.queries, case.keys, case.keys))
    q[..., :8] /= 32
    q = fp8.through_mx(q[0])[None].bfloat16()
    k, v = (offset(x, slice(1, 100), slice(170, None)) for x in (k, v))
    assert_within(checks.check_backward(case, (q, k, v), deterministic))


def test_weights_on_several_centres(kernel):
    attend, device = kernel
    q, k, v = normal(device, 300, 300, 300)
    q[..., :8] /= 32
    k, v = (offset(x, slice(1, 100), slice(170, None)) for x in (k, v))
    apart = (
        {"k": k, "v": v}
        if attend is mxfp8_attention
        else quantised(attend, k=(k, None), v=(v, None))
    )
    out = attend(q, **apart, causal=True)
    for channels in slice(0, 8), slice(8, None):
        assert error(out[..., channels], q, k, v[..., channels], causal=True) < 0.06


def test_tokens_that_repeat_are_no_offsets(device):
    q, k, v = normal(device, 8, 896, 896)
    for last in range(127, 896, 128):
        k[:, last - 28 : last : 7] = k[:, last]
    assert error(fp8_attention(q, k, v), q, k, v) < 0.07
    assert not Batch([896], 1, False).centres(k, quantise_fp8(k)[1])[0].any()


def test_more_offsets_than_centres_are_reported(kernel):
    attend, device = kernel
    q, k, v = normal(device, 8, 640, 640)
    k = offset(k, *(slice(first, first + 128) for first in range(0, 640, 128)))
    assert_reported(attend(q, k, v), "`k_descale` of an earlier call.*more large offsets")


@pytest.mark.parametrize("first", [0, 1, 100])
def test_offsets_in_blocks_that_are_not_chosen(device, first):
    """The first block is zeros, or lacks the others' offsets, or alone has some."""
    q, k, v = normal(device, 300, 300, 300)
    k = offset(k, slice(0, 128) if first == 100 else slice(128, None))
    k[:, :128] *= min(first, 1)
    blocks = torch.tensor([[[[False, True, True]] * 3]], device=device)
    assert error(fp8_attention(q, k, v, blocks=blocks), q, k[:, 128:], v[:, 128:]) < 0.07


def test_values_that_a_window_hides_have_an_offset(device):
    q, k, v = normal(device, 300, 300, 300)
    v[:, :64] += 50
    out = fp8_attention(q, k, **quantised(fp8_attention, v=(v, None)), window_size=(32, 0))
    assert error(out[:, 96:], q[:, 96:], k, v, window=(32, 0)) < 0.06


@pytest.mark.parametrize("runs", [[slice(None)], [slice(1, 170), slice(170, None)]])
def test_a_soft_cap_sees_the_true_scores(device, runs):
    q, k, v = normal(device, 300, 300, 300)
    k = offset(k, *runs)
    out, lse = fp8_attention(q, k, v, causal=True, softcap=50.0, return_lse=True)
    exact = _reference.dense(q.double(), k.double(), v.double(), causal=True, softcap=50.0)
    assert relative_error(out, exact[0]) < 0.06
    assert distance(lse, exact[1]) < 0.03


@pytest.mark.parametrize("shift", [3, 10, 30])
def test_gradients_with_offset_values(blackwell, shift):
    q, k, v = normal(blackwell, 300, 300, 300)
    assert max(errors := gradient_errors((q, k, v + shift))) < 0.1, errors


@pytest.mark.parametrize("scale", [-0.1, 0.0])
def test_a_scale_below_0_with_centred_queries(device, scale):
    q, k, v = normal(device, 70, 200, 200)
    q[..., 8:12] += 8
    k = offset(k, slice(None))
    out = fp8_attention(**quantised(fp8_attention, q=(q, None)), k=k, v=v, softmax_scale=scale)
    assert error(out, q, k, v, scale=scale) < 0.1


@pytest.mark.parametrize("tokens", [10, 20, 40])
def test_padding_does_not_move_the_centre(kernel, tokens):
    attend, device = kernel
    q, k, v = normal(device, 140, 140, 140)
    k[..., :4] += 100
    k[:, tokens:] = 0
    out = attend(q, k, v, causal=True)
    assert error(*(x[:, :tokens] for x in (out, q, k, v)), causal=True) < 0.07


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_the_notes_match_the_reference(device, head_dim):
    side = Batch([200, 0, 1, 7, 70], 2, True)
    x = side.shifted(side.random(head_dim, device, spread=2))
    assert_within(checks.check_centre(side, x) | checks.check_round_trip(side, x))


def test_no_rotation_spoils_the_small_channels_that_large_queries_read(device):
    q, k, v = normal(device, 70, 200, 200, head_dim=64)
    q[..., 8:] *= 8
    k[..., 8:] /= 8
    assert error(fp8_attention(q, k, v), q, k, v) < 0.07


@pytest.mark.parametrize("window", [(-1, -1), (100, 0)])
@pytest.mark.parametrize("later", [0, 1e30, math.inf, math.nan])
def test_no_later_block_of_keys_reaches_an_earlier_row(kernel, window, later):
    attend, device = kernel
    q, k, v = normal(device, 300, 300, 300)
    k[..., :4] += 100
    before = attend(q, k, v, causal=True, window_size=window, return_lse=True)
    k[:, 128:] = later
    out, lse = attend(q, k, v, causal=True, window_size=window, return_lse=True)
    assert out[:, :128].equal(before[0][:, :128])
    assert lse[..., :128].equal(before[1][..., :128])


@pytest.mark.parametrize("hidden", [-1e30, math.inf, math.nan])
@pytest.mark.parametrize(("queries", "count"), [(400, 3), (40, 256)])
def test_keys_behind_a_window_do_not_move_the_centre(kernel, hidden, queries, count):
    """A few that the first queries see, or any number that none does."""
    attend, device = kernel
    q, k, v = normal(device, queries, 400, 400)
    k[..., :4] += 100
    out = attend(
        q, k.index_fill(1, torch.arange(count, device=device), hidden), v, None, True, (90, 0)
    )
    assert error(out[:, -40:], q[:, -40:], k, v, causal=True, window=(90, 0)) < 0.07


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


@pytest.mark.parametrize(
    ("seeds", "centre"),
    [((5, None), True), *itertools.product([(None, 5), (5, 6), (5, 5)], [True, False])],
)
def test_queries_follow_the_rotation_of_the_keys(device, seeds, centre):
    q, k, v = normal(device, 70, 200, 200, head_dim=64)
    k8, of_k = quantise_fp8(k, rotation_seed=seeds[1], centre=centre)
    assert error(fp8_attention(q, k8, v, k_descale=of_k), q, k, v) < 0.07
    q8, of_q = quantise_fp8(q, rotation_seed=seeds[0])
    assert error(fp8_attention(q8, k8, v, q_descale=of_q, k_descale=of_k), q, k, v) < 0.07


@pytest.mark.usefixtures("simulator")
def test_data_that_cannot_be_used_rightly_is_refused():
    [x] = normal("cpu", 8)
    plain, rotated = quantise_fp8(x, centre=False), quantise_fp8(x, rotation_seed=1)
    rows, columns = quantise_mxfp8(x), quantise_mxfp8(x, along="sequence")
    for attend, pairs, pattern in [
        (fp8_attention, {"q": plain, "k": rotated}, "`q_descale`.*`k` is rotated"),
        (fp8_attention, {"q": rotated, "k": plain}, "`k_descale`.*`q` is rotated"),
        (fp8_attention, {"v": rotated}, "`v_descale`.*`v` is rotated"),
        (mxfp8_attention, {"v": rows}, "`v_descale`.*not along the sequence"),
        (mxfp8_attention, {"v": quantise_mxfp8(x, centre=False)}, "`v_descale`.*not along the seq"),
        (mxfp8_attention, {"k": columns}, "`k_descale`.*not along the head dim"),
        (mxfp8_attention, {"q": columns}, "`q_descale`.*not along the head dim"),
    ]:
        arguments = dict.fromkeys("qkv", x)
        for name, pair in pairs.items():
            arguments[name], arguments[f"{name}_descale"] = pair
        with pytest.raises(ValueError, match=pattern):
            attend(**arguments)


def assert_reported(out, pattern):
    assert out.isnan().all()
    with pytest.raises(ValueError, match=pattern):
        tlx_kernels.synchronize()


@pytest.mark.parametrize("name", "qkv")
@pytest.mark.parametrize("centre", [True, False])
def test_data_that_was_quantised_under_other_offsets(kernel, name, centre):
    attend, device = kernel
    x = normal(device, 300)[0][0]
    written, used = (int32([0, at, 300], device) for at in (200, 100))
    arguments = dict.fromkeys("qkv", x) | quantised(attend, centre, **{name: (x, written)})
    out = attend(**arguments, cu_seqlens_q=used, cu_seqlens_k=used)
    assert_reported(out, f"`{name}_descale` of an earlier call.*these offsets")


@pytest.mark.parametrize("name", "qkv")
def test_scales_that_are_not_what_they_seem(device, name):
    """Negative ones, those of a longer tensor that pass for notes, and those of a slice."""
    [x] = normal(device, 8, head_dim=64)
    (data, scales), descale = quantise_fp8(x), f"{name}_descale"
    for rows, given, reason in [
        (8, -torch.ones(1, device=device), "negative"),
        (8, torch.ones_like(scales), "these rows"),
        (5, scales, "these rows"),
    ]:
        arguments = dict.fromkeys("qkv", x[:, -rows:]) | {name: data[:, -rows:], descale: given}
        assert_reported(fp8_attention(**arguments), f"`{descale}` of an earlier call.*{reason}")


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


@pytest.mark.usefixtures("simulator")
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_notes_outlive_a_file_and_a_graph(dynamic):
    q, k, v = SMALL.shifted_inputs(128, "cpu")

    def quantise(k, v):
        return *quantise_fp8(k, rotation_seed=4), *quantise_fp8(v), *quantise_mxfp8(k)

    def attend(q, k8, of_k, v8, of_v, mx, of_mx):
        return (
            fp8_attention(q, k8, v8, k_descale=of_k, v_descale=of_v, return_lse=True),
            mxfp8_attention(q, mx, v, window_size=(500, -1), k_descale=of_mx, return_lse=True),
        )

    torch.compiler.reset()
    settings = {"fullgraph": True, "dynamic": dynamic, "backend": "aot_eager"}
    torch.save(torch.compile(quantise, **settings)(k, v), file := io.BytesIO())
    for outputs in torch.compile(attend, **settings)(q, *torch.load(io.BytesIO(file.getvalue()))):
        assert_within(checks.judge_outputs(SMALL, (q, k, v), *outputs))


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
