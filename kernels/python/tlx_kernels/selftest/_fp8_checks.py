"""What the self-test and the tests run on the FP8 and MXFP8 kernels.

Each check gives errors as shares of what they may be.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

from .. import _native, _notes
from .._low_precision import fp8_attention, mxfp8_attention
from .._native import Shipped
from .._operator import Operator, Tensors
from .._quantise import Rounding, quantise, quantise_fp8, quantise_mxfp8
from . import _fp8_reference as fp8
from . import _reference
from ._fp8_reference import E4M3, distance
from ._sparse_reference import visible_scores

Shares = dict[str, float]

# The mean error of rounding to bfloat16 is under half of this.
_ROUNDING = 2.0**-8

# Those of MXFP8's scales of `q`, `k` and `v`.
_AXES: tuple[Literal["head_dim", "sequence"], ...] = ("head_dim", "head_dim", "sequence")


def _new_unrounded(inputs: Tensors, rounding: Rounding) -> Tensors:
    return [inputs[0].new_empty(inputs[0].shape, dtype=torch.bfloat16)]


dequantise = Operator(
    "dequantise", Rounding, _native.dequantise, _new_unrounded, (), lambda _: ["data", "scales"]
)


class Batch(NamedTuple):
    """The queries or the keys of all sequences. Dense ones have one length."""

    lengths: Sequence[int]
    heads: int
    is_jagged: bool

    def random(self, head_dim: int, device: torch.device | str, spread: float = 0) -> Tensor:
        """Each 32 rows of a head differ in size by up to `2^spread` either way."""
        rows = sum(self.lengths)
        sizes = ((torch.rand(rows // 32 + 1, self.heads, 1) * 2 - 1) * spread).exp2()
        x = torch.randn(rows, self.heads, head_dim) * sizes.repeat_interleave(32, 0)[:rows]
        x = x.to(device, torch.bfloat16)
        return x if self.is_jagged else x.view(len(self.lengths), self.lengths[0], *x.shape[1:])

    def shifted(self, x: Tensor) -> Tensor:
        """`x` with about 100 added to four channels, which differ from sequence to sequence."""
        x = x.clone()
        for part in self.split(x):
            signs = torch.randn(self.heads, 4, device=x.device).sign()
            part[..., torch.randperm(x.shape[-1])[:4]] += (100 * signs).to(x.dtype)
        return x

    def offsets(self, device: torch.device) -> Tensor | None:
        starts = list(accumulate(self.lengths, initial=0))
        return torch.tensor(starts, device=device).int() if self.is_jagged else None

    def split(self, x: Tensor, axis: int = 0) -> Sequence[Tensor]:
        return torch.split(x, list(self.lengths), axis) if self.is_jagged else x.unbind()

    def scales(self, data: Tensor, scales: Tensor, along_sequence: bool = False) -> list[Tensor]:
        """For each sequence, the scale of each element."""
        starts, expanded = list(accumulate(self.lengths, initial=0)), []
        for index, part in enumerate(self.split(data)):
            first = starts[index] // fp8.BLOCK_ROWS + index + 1
            own = (scales[0], first) if self.is_jagged else (scales[index], 0)
            if scales.dtype == torch.float32:
                expanded.append(fp8.expand_fp8(*own, part))
            else:
                expanded.append(fp8.expand_mx(*own, part, along_sequence))
        return expanded

    def centres(self, x: Tensor, scales: Tensor) -> list[Tensor]:
        """For each sequence, the centre that each row has lost, by the notes in `scales`."""
        blocks, head_dim = _notes.shape(x, self.offsets(x.device), _notes.PLAIN)[2], x.shape[-1]
        words = scales[:, :, blocks:].flatten(2).view(torch.int32)[..., blocks:]
        starts, lost = list(accumulate(self.lengths, initial=0)), []
        for index, part in enumerate(self.split(x)):
            block, record = starts[index] // fp8.BLOCK_ROWS + index + 1, index
            own, block, record = (
                (words[0], block, record) if self.is_jagged else (words[index], 0, 0)
            )
            rows = torch.arange(len(part), device=x.device)
            choices = (own[:, 16 * block + rows // 8] >> rows % 8 * 4) & 7
            start = 16 * blocks + record * (16 + 4 * head_dim) + 16
            table = (
                own[:, start : start + 4 * head_dim].view(torch.float32).reshape(-1, 4, head_dim)
            )
            table = torch.nn.functional.pad(table.double(), (0, 0, 1, 0))
            lost.append(table[torch.arange(len(table)), choices.T])
        return lost

    def dequantise(self, data: Tensor, scales: Tensor, along_sequence: bool) -> list[Tensor]:
        pairs = zip(self.split(data), self.scales(data, scales, along_sequence), strict=True)
        return [part.double() * by for part, by in pairs]


class Case(NamedTuple):
    queries: Batch
    keys: Batch
    causal: bool = False
    window: fp8.Window = (None, None)

    def inputs(self, head_dim: int, device: torch.device | str) -> list[Tensor]:
        """Scales differ from block to block, and rows are rescaled."""
        spreads = (self.queries, 1), (self.keys, 1), (self.keys, 3)
        return [side.random(head_dim, device, spread) for side, spread in spreads]

    def shifted_inputs(self, head_dim: int, device: torch.device | str) -> list[Tensor]:
        """Normal numbers, but for the keys' offsets."""
        q, k, v = (side.random(head_dim, device) for side in (self.queries, self.keys, self.keys))
        return [q, self.keys.shifted(k), v]

    def random_blocks(self, device: torch.device | str) -> Tensor:
        """A mask of blocks, which leaves some rows with no key."""
        counts = (-(-max(side.lengths) // fp8.BLOCK_ROWS) for side in (self.queries, self.keys))
        return (torch.rand(len(self.keys.lengths), self.queries.heads, *counts) < 0.6).to(device)

    def options(self, device: torch.device) -> dict[str, Any]:
        return {
            "causal": self.causal,
            "window_size": self.window,
            "cu_seqlens_q": self.queries.offsets(device),
            "cu_seqlens_k": self.keys.offsets(device),
            "return_lse": True,
        }


def cases(size: int = 1, heads: int = 1) -> Iterator[tuple[str, Case]]:
    def batch(lengths: Sequence[int], group: int, is_jagged: bool) -> Batch:
        return Batch([size * length for length in lengths], group * heads, is_jagged)

    yield "dense", Case(batch([70] * 2, 2, False), batch([259] * 2, 1, False))
    queries, keys = batch([270, 0, 9, 33], 1, True), batch([200, 31, 0, 300], 1, True)
    yield "jagged, causal", Case(queries, keys, causal=True)


def _stripes(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return (query + key) % 3 > 0


def check_forward(
    case: Case,
    inputs: Sequence[Tensor],
    *,
    is_mx: bool = False,
    dtype: torch.dtype = E4M3,
    constants: Mapping[str, int] | None = None,
    softcap: float = 0.0,
    blocks: Tensor | None = None,
    is_striped: bool = False,
) -> Shares:
    """Quantises `inputs`, and compares attention on that data with two references.

    Against float64, the error may be a quarter more than that of the reference which rounds its
    weights. Against that reference, it may be a tenth of that error, but only where scores are
    summed in float32: otherwise some weights round the other way. They also do under a soft cap,
    whose tanh is good to 2^-11, and with `blocks`, which the reference visits in another order.
    `constants` are the kernel's, or else those of Blackwell's. `is_striped` gives the call a
    `BlockMask` whose blocks are all partial.
    """
    device, sides = inputs[0].device, (case.queries, case.keys, case.keys)
    pairs = [
        quantise_mxfp8(x, side.offsets(device), along=along, centre=False)
        if is_mx
        else quantise_fp8(x, side.offsets(device), dtype=dtype, centre=False)
        for along, x, side in zip(_AXES, inputs, sides, strict=True)
    ]
    (q, q_scales), (k, k_scales), (v, v_scales) = pairs
    descales = {"q_descale": q_scales, "k_descale": k_scales, "v_descale": v_scales}
    own: dict[str, Any] = {"softcap": softcap, "blocks": blocks}
    if is_striped:
        queries, keys = (max(side.lengths) for side in sides[:2])
        own["blocks"] = create_block_mask(_stripes, None, None, queries, keys, device)
    attend: Any = mxfp8_attention if is_mx else partial(fp8_attention, **own)
    out, lse = attend(q, k, v, **case.options(device) | descales)

    wide = [side.dequantise(*pair, pair[0] is v) for side, pair in zip(sides, pairs, strict=True)]
    units = case.keys.scales(v, v_scales, is_mx)
    mask: dict[str, Any] = {"causal": case.causal, "window": case.window, "softcap": softcap}
    is_short = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    found = zip(case.queries.split(out), case.queries.split(lse, 1), strict=True)
    rounds_alike = not (is_short or softcap or own["blocks"] is not None)
    shares = dict.fromkeys(["out", "rounded out", "lse"] if rounds_alike else ["out", "lse"], 0.0)
    for index, ((own_out, own_lse), unit, *qkv) in enumerate(zip(found, units, *wide, strict=True)):
        if blocks is not None:
            mask["visible"] = visible_scores(blocks[index], len(qkv[0]), len(qkv[1]))
        elif is_striped:
            rows, columns = (torch.arange(len(it), device=device) for it in qkv[:2])
            mask["visible"] = _stripes(rows, rows, rows[:, None], columns)[None]
        exact, exact_lse = _reference.dense(*qkv, **mask)
        plain = fp8.forward(
            qkv[0], qkv[1], qkv[2], None if is_mx else unit, constants=constants or {}, **mask
        )
        _judge(shares, "out", own_out, exact, plain)
        bound = (2e-3 if is_short else 1e-5) * (5 + exact_lse.nan_to_num(neginf=0).abs())
        gaps = _reference.distance(own_lse, exact_lse) / (bound + softcap * 2**-11)
        shares["lse"] = max([shares["lse"], *gaps.flatten().tolist()])
    return shares


def check_backward(case: Case, inputs: Sequence[Tensor], deterministic: bool = False) -> Shares:
    """MXFP8's gradients, through `out` and the LSE, by the measures of `check_forward`."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    options = case.options(leaves[0].device) | {"deterministic": deterministic}
    out, lse = mxfp8_attention(leaves[0], leaves[1], leaves[2], **options)
    dout, dlse = torch.randn_like(out), torch.randn_like(lse)
    gradients = torch.autograd.grad((out, lse), leaves, (dout, dlse))

    sides, names = (case.queries, case.keys, case.keys), ("dq", "dk", "dv")
    mask: dict[str, Any] = {"causal": case.causal, "window": case.window}
    shares = dict.fromkeys([*names, *(f"rounded {name}" for name in names)], 0.0)
    offsets = case.keys.offsets(out.device)
    lost = [case.keys.centres(x, quantise_mxfp8(x, offsets)[1]) for x in inputs[1:]]
    for index, centres in enumerate(zip(*lost, strict=True)):
        qkv, found = (
            [side.split(x)[index] for side, x in zip(sides, all_, strict=True)]
            for all_ in (inputs, gradients)
        )
        own_out, own_dout = (case.queries.split(x.detach())[index] for x in (out, dout))
        own_dlse = case.queries.split(dlse, 1)[index].double()
        pairs = zip(qkv, (0, *centres), strict=True)
        rounded = [fp8.through_mx((x - centre).bfloat16()) + centre for x, centre in pairs]
        wide = [x.clone().requires_grad_() for x in rounded]
        outputs = _reference.dense(wide[0], wide[1], wide[2], **mask)
        exact = torch.autograd.grad(outputs, wide, (own_dout.double(), own_dlse))
        plain = fp8.backward(rounded, centres[0], own_out, own_dout, own_dlse, **mask)
        for results in zip(names, found, exact, plain, strict=True):
            _judge(shares, *results)
    return shares


def _judge(shares: Shares, name: str, found: Tensor, exact: Tensor, plain: Tensor) -> None:
    error, rounding = distance(plain, exact), _ROUNDING * distance(exact, exact * 0)
    bounds = {name: (exact, 1.25 * error), f"rounded {name}": (plain, 0.1 * error)}
    for key, (wanted, bound) in bounds.items():
        if key in shares and (gap := distance(found, wanted)):
            shares[key] = max(shares[key], gap / max(bound + rounding, 1e-300))


def check_fp8_quantiser(
    side: Batch, x: Tensor, dtype: torch.dtype = E4M3, seed: int | None = None
) -> Shares:
    """Scales are as near as float32 allows, and no element is further than the nearest code."""
    data, scales = quantise_fp8(
        x, side.offsets(x.device), dtype=dtype, rotation_seed=seed, centre=False
    )
    exact = x.double()
    if seed is not None:
        exact = exact @ fp8.rotation(x.shape[-1], seed).to(x.device)
    blocks = _notes.shape(x, side.offsets(x.device), _notes.PLAIN)[2]
    shares = {"scales": 0.0 if (scales[..., :blocks] > 0).all() else torch.inf, "data": 0.0}
    parts = zip(side.split(exact), side.split(data), side.scales(data, scales), strict=True)
    for wanted, codes, by in parts:
        if wanted.numel():
            gap = _reference.distance(by / fp8.fp8_scales(wanted, dtype), torch.ones_like(by))
            nearest = (fp8.rounded(wanted / by, dtype) - wanted / by).abs()
            excess = _reference.distance(codes.double(), wanted / by) - nearest
            shares["scales"] = max(shares["scales"], gap.max().item() / 2e-6)
            shares["data"] = max(
                shares["data"], excess.max().item() / torch.finfo(dtype).max / 2e-6
            )
    return shares


def check_mx_quantiser(side: Batch, x: Tensor) -> Shares:
    """Scales and data are exact, along each axis and in squares."""
    shares = {}
    for name, axes in ("head_dim", [False]), ("sequence", [True]), ("both", [False, True]):
        data, *all_scales = quantise([x], Rounding(side.offsets(x.device), along=name))
        extents, is_right = (32 if True in axes else 1, 1, 32 if False in axes else 1), True
        for scales, along_sequence in zip(all_scales, axes, strict=True):
            found = side.scales(data, scales, along_sequence)
            for part, codes, by in zip(side.split(x), side.split(data), found, strict=True):
                is_right &= by.equal(fp8.mx_scales(part, extents))
                is_right &= codes.double().equal(fp8.rounded(part / by))
        shares[name] = 0.0 if is_right else torch.inf
    return shares


def check_centre(side: Batch, x: Tensor) -> Shares:
    """Each row of `x`, which is `shifted`, has lost exactly the reference's centre."""
    lost = side.centres(x, quantise_fp8(x, side.offsets(x.device))[1])
    pairs = zip(lost, side.split(x), strict=True)
    return {"centre": 0.0 if all((it == fp8.centre(of)).all() for it, of in pairs) else torch.inf}


def check_round_trip(side: Batch, x: Tensor) -> Shares:
    """With any notes, what comes back is `x`, to within the rounding of its centred rows."""
    offsets, shares = side.offsets(x.device), {}
    pairs = {
        "e4m3": (quantise_fp8(x, offsets), 0.04),
        "rotated e5m2": (quantise_fp8(x, offsets, dtype=torch.float8_e5m2, rotation_seed=3), 0.08),
    } | ({"MXFP8": (quantise_mxfp8(x, offsets), 0.04)} if x.shape[-1] == 128 else {})
    centred = torch.cat([fp8.centred(part) for part in side.split(x)])
    for name, ((data, scales), share) in pairs.items():
        bound = share * distance(centred, 0 * centred) + _ROUNDING * distance(x, 0 * x)
        shares[name] = distance(dequantise([data, scales], Rounding(offsets))[0], x) / bound
    return shares


def judge_outputs(case: Case, inputs: Sequence[Tensor], out: Tensor, lse: Tensor) -> Shares:
    """For normal inputs, whatever their centres. Rounding them costs 5% of the centred output."""
    sides, shares = (case.queries, case.keys, case.keys), {"out": 0.0, "lse": 0.0}
    parts = [side.split(x.detach().double()) for side, x in zip(sides, inputs, strict=True)]
    found = zip(case.queries.split(out), case.queries.split(lse, 1), strict=True)
    mask: dict[str, Any] = {"causal": case.causal, "window": case.window}
    for (own_out, own_lse), q, k, v in zip(found, *parts, strict=True):
        exact, exact_lse = _reference.dense(q, k, v, **mask)
        spread = _reference.dense(q, k, fp8.centred(v), **mask)[0]
        bound = 0.07 * distance(spread, 0 * spread) + _ROUNDING * distance(exact, 0 * exact)
        shares["out"] = max(shares["out"], distance(own_out, exact) / max(bound, 1e-300))
        gaps = _reference.distance(own_lse, exact_lse)
        shares["lse"] = max(shares["lse"], distance(gaps, torch.zeros_like(gaps)) / 0.03)
    return shares


def check_kernel(
    kernel: Shipped, device: torch.device, extents: tuple[int, int]
) -> Iterator[tuple[str, Shares]]:
    """The checks of one shipped kernel, each under its name."""
    family, kind, constants = kernel.scaling, kernel.role, kernel.constants
    dtype, head_dim = torch.float8_e5m2 if kernel.dtype == "e5m2" else E4M3, constants["head_dim"]
    for title, case in cases(*extents):
        inputs = case.inputs(head_dim, device)
        if kind == "forward":
            how: dict[str, Any] = {"is_mx": family == "mxfp8", "constants": constants}
            how["softcap"] = 2.0 if kernel.variant in ("softcap", "general") else 0.0
            how["is_striped"] = kernel.variant in ("masked", "general")
            how["blocks"] = case.random_blocks(device) if kernel.is_sparse else None
            yield title, check_forward(case, inputs, dtype=dtype, **how)
        elif kind == "backward":
            yield title, check_backward(case, inputs)
        elif kind == "restore_dq":
            yield title, check_backward(case, case.shifted_inputs(head_dim, device))
        elif kind == "requantise":
            q, k, v = case.shifted_inputs(head_dim, device)
            data, v = q.to(E4M3), case.keys.shifted(v)
            values, scales = quantise_fp8(v, case.keys.offsets(device))
            outputs = fp8_attention(data, k, values, v_descale=scales, **case.options(device))
            yield title, judge_outputs(case, (data, k, v), *outputs)
        elif kind == "annotate":
            yield title, check_centre(case.keys, case.shifted_inputs(head_dim, device)[1])
        elif kind == "dequantise":
            yield title, check_round_trip(case.keys, case.keys.shifted(inputs[2]))
        elif family == "mxfp8":
            yield title, check_mx_quantiser(case.keys, inputs[2])
        else:
            yield title, check_fp8_quantiser(case.keys, inputs[2], torch.float8_e5m2)
            yield f"{title}, rotated", check_fp8_quantiser(case.keys, inputs[2], seed=7)
