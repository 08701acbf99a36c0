"""FP8 and MXFP8 in PyTorch's own operators, which round where the kernels do.

Each function works on one sequence, `[length, heads, head_dim]`, and gives float64.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ._reference import hidden

E4M3 = torch.float8_e4m3fn
BLOCK_ROWS = 128
LIFT, SLACK = 5.0, 3.75
AMPLE, FAINT, FALLEN, DEEPEST, PERIOD, STEEP = 0.125, -5.0, -1.0, 24.0, 256, 2.0
LEAST_SCALE = 2.0**-64
SAMPLE = 32

Window = tuple[int | None, int | None]


def rounded(x: Tensor, dtype: torch.dtype = E4M3) -> Tensor:
    largest = torch.finfo(dtype).max
    return x.clamp(-largest, largest).to(dtype).double()


def _largest(x: Tensor, extents: Sequence[int]) -> Tensor:
    """For each element, the largest magnitude in its box of these `extents`."""
    largest = x.abs()
    for axis, extent in enumerate(extents):
        if x.shape[axis] and extent > 1:
            parts = torch.split(largest, extent, axis)
            largest = torch.cat([it.amax(axis, keepdim=True).expand_as(it) for it in parts], axis)
    return largest


def rotation(head_dim: int, seed: int) -> Tensor:
    """The matrix by which `quantise_fp8` multiplies each row from the right."""
    hashes = (torch.arange(head_dim) + seed * 256) % 2**32
    for _ in range(3):
        hashes = (hashes ^ (hashes >> 16)) * 0x045D9F3B % 2**32
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while len(matrix) < head_dim:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (1 - 2 * (hashes >> 31))[:, None] * matrix / math.sqrt(head_dim)


def centre(x: Tensor) -> Tensor:
    """`[heads, head_dim]`, the first centre that finite rows would have, none of them all zeros."""
    sample = x[:SAMPLE].detach().double()
    if (last := len(sample) - 1) < 0:
        return sample.sum(0)
    lower, median, upper = sample.sort(0).values[[last // 4, last // 2, last - last // 4]]
    return torch.clamp(median, 2 * upper.clamp(max=0), 2 * lower.clamp(min=0))


def centred(x: Tensor) -> Tensor:
    return (x.detach().double() - centre(x)).to(x.dtype)


def fp8_scales(x: Tensor, dtype: torch.dtype = E4M3) -> Tensor:
    """The scale of each element."""
    largest = _largest(x.double(), (BLOCK_ROWS, 1, x.shape[-1]))
    return (largest / torch.finfo(dtype).max).clamp(min=LEAST_SCALE)


def mx_scales(x: Tensor, extents: Sequence[int]) -> Tensor:
    """The scale of each element, if boxes of these `extents` share one."""
    ratio = _largest(x.float(), extents) * (1 / torch.tensor(448.0))
    # A GPU's `log2` need not be exact at a power of two, where `ceil` would then go too far.
    fraction, exponent = torch.frexp(ratio.double().clamp(min=2.0**-127))
    return (exponent.double() - (fraction == 0.5).double()).exp2()


def through_mx(x: Tensor, extents: Sequence[int] = (32, 1, 32)) -> Tensor:
    scales = mx_scales(x, extents)
    return rounded(x / scales) * scales


def _factor(scale: float | None, q: Tensor) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


def _scores(
    q: Tensor,
    k: Tensor,
    scale: float | None,
    causal: bool,
    window: Window,
    softcap: float = 0.0,
    visible: Tensor | None = None,
) -> Tensor:
    """`[heads, queries, keys]`."""
    scores = torch.einsum("qhd,khd->hqk", q, _for_heads(k, q)) * _factor(scale, q)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
    return scores.masked_fill(hidden(len(q), len(k), q.device, causal, window), -torch.inf)


def _for_heads(x: Tensor, of: Tensor) -> Tensor:
    return x.repeat_interleave(of.shape[1] // x.shape[1], dim=1)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    v_scales: Tensor | None = None,
    *,
    constants: Mapping[str, int],
    scale: float | None = None,
    causal: bool = False,
    window: Window = (None, None),
    softcap: float = 0.0,
    visible: Tensor | None = None,
) -> Tensor:
    """The output, with the weights rounded as in a kernel that exports these `constants`.

    The inputs are already multiplied by their scales. `v_scales` has FP8's for each element.
    Each `eager_rows` queries have no slack within two steps of the last key that their first sees.
    """
    block_keys, eager_rows = constants.get("block_rows", BLOCK_ROWS), constants.get("eager_rows", 0)
    keys = constants.get("step_keys", block_keys)
    powers = _scores(q, k, scale, causal, window, softcap, visible) / math.log(2)
    units = _for_heads(torch.ones_like(v) if v_scales is None else v_scales, q)[..., 0].T[:, None]
    unit_powers = units.clamp(min=LEAST_SCALE).log2()
    powers = powers + unit_powers
    shift = powers.new_full((*powers.shape[:2], 1), -1e38)
    weights, shifts = torch.empty_like(powers), torch.empty_like(powers)
    so_far = torch.full_like(shift, -math.inf)
    left, right = (math.inf if bound is None or bound < 0 else bound for bound in window)
    right = 0 if causal else right
    width, rows = left + right + 1, torch.arange(len(q), device=q.device)[:, None]
    ends = (rows - rows % max(eager_rows, 1) + len(k) - len(q) + right + 1).clamp(max=len(k))
    for first in reversed(range(0, len(k), keys)):
        block, unit = (..., slice(first, first + keys)), unit_powers[..., first, None]
        highest = powers[block].amax(-1, keepdim=True)
        is_ample = (so_far + unit - shift).exp2() >= AMPLE * min(first + keys, width)
        so_far = torch.logaddexp2(so_far, _log2_sum(powers[block] - unit))
        floor = FAINT if (first + keys + block_keys) % PERIOD == 0 else -math.inf
        is_steep = unit < unit_powers[..., min(first + keys, len(k) - 1), None] - STEEP
        is_faint = highest - shift < torch.where(is_steep, FALLEN, floor)
        fallen = torch.maximum(highest - FALLEN, shift - DEEPEST)
        shift = torch.where(is_faint & (highest > -math.inf) & ~is_ample, fallen, shift)
        slack = torch.where((first + 2 * keys > ends) & (eager_rows > 0), 0, SLACK)
        shift = torch.where(highest - shift > LIFT + slack, highest - LIFT, shift)
        weights[block], shifts[block] = (powers[block] - shift).exp2(), shift
    factors = (shifts - shift).exp2() / units.clamp(min=LEAST_SCALE)
    total = (weights * factors).sum(-1, keepdim=True)
    shares = torch.where(total == 0, 0, rounded(weights) * factors / total)
    return torch.einsum("hqk,khd->qhd", shares, _for_heads(v, q))


def _log2_sum(powers: Tensor) -> Tensor:
    return (powers * math.log(2)).logsumexp(-1, keepdim=True) / math.log(2)


def backward(
    inputs: Sequence[Tensor],
    centres: Tensor,
    out: Tensor,
    dout: Tensor,
    dlse: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: Window = (None, None),
) -> list[Tensor]:
    """MXFP8's `dq`, `dk` and `dv`, from the rounded `q`, `k` and `v`, and the unrounded `dout`.

    `centres` has the one that each key had lost when it was rounded.
    """
    (q, k, v), rounded_dout = inputs, through_mx(dout)
    weights = _scores(q, k, scale, causal, window).softmax(-1).nan_to_num(0)
    delta = (out.double() * rounded_dout).sum(-1).T - dlse
    dweights = torch.einsum("qhd,khd->hqk", rounded_dout, _for_heads(v, q))
    unrounded = weights * (dweights - delta[..., None])
    dscores = through_mx(unrounded, (1, 32, 32)) * _factor(scale, q)
    dk = torch.einsum("hqk,qhd->khd", dscores, q)
    dv = torch.einsum("hqk,qhd->khd", through_mx(weights, (1, 32, 1)), rounded_dout)
    groups = (k.shape[1], q.shape[1] // k.shape[1])
    dq = torch.einsum("hqk,khd->qhd", dscores, _for_heads(k - centres, q))
    if len(k):
        centres = _for_heads(centres, q) * _factor(scale, q)
        own = centres[(torch.arange(len(q)) + len(k) - len(q)).clamp(min=0)]
        rest = (dlse * weights.sum(-1) - unrounded.sum(-1)).T[..., None]
        dq = dq + torch.einsum("hqk,khd->qhd", unrounded, centres) + rest * own
    return [dq, *(torch.unflatten(x, 1, groups).sum(2) for x in (dk, dv))]


def expand_fp8(scales: Tensor, first_block: int, like: Tensor) -> Tensor:
    """Each element's scale, from one batch of `quantise_fp8`'s."""
    by_row = scales[:, first_block:].repeat_interleave(BLOCK_ROWS, 1)[:, : len(like)]
    return by_row.T[..., None].expand(like.shape).double()


def expand_mx(scales: Tensor, first_block: int, like: Tensor, along_sequence: bool) -> Tensor:
    """Each element's scale, from one batch of `quantise_mxfp8`'s."""
    powers = (scales[:, first_block:].view(torch.uint8).double() - 127).exp2()
    tiles = (
        torch.unflatten(powers, -1, (32, 4, 4))
        .transpose(2, 3)
        .flatten(2, 3)
        .repeat_interleave(32, -1)
    )
    return (tiles.mT if along_sequence else tiles).flatten(1, 2)[:, : len(like)].transpose(0, 1)


def with_outliers(shape: Sequence[int]) -> Tensor:
    """Normal bfloat16 numbers, of which 0.1% have an extra normal term of deviation 10."""
    extra = 10 * torch.randn(shape) * (torch.rand(shape) < 1e-3)
    return (torch.randn(shape) + extra).bfloat16()


def distance(found: Tensor, wanted: Tensor) -> float:
    """The root of the mean squared difference, in which a NaN is infinite."""
    if found.shape != wanted.shape:
        raise AssertionError(f"the shape is {found.shape}, not {wanted.shape}")
    squares = (found.double() - wanted).square().nan_to_num(nan=torch.inf, posinf=torch.inf)
    return math.sqrt(squares.sum().item() / max(squares.numel(), 1))
