"""flash-attn's options on the scores, and the variant of the manual's how-to."""

import copy
import os
import pickle
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from conftest import needs_gpu
from helpers import assert_equal, check, int32, randn, with_gradients
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

import tlx_kernels as tlx
from tlx_kernels._seed import draw_seed
from tlx_kernels.selftest._reference import dense, dropout_factors, jagged


def three(device: str, length: int = 20, heads: int = 2) -> list[Tensor]:
    return [randn(1, length, heads, 64, device=device) for _ in "qkv"]


@pytest.mark.parametrize(
    ("dropout_p", "softcap", "slopes"),
    [(0.0, 1.5, None), (0.0, 0.0, (2,)), (0.3, 0.0, None), (0.1, 2.0, (2, 2))],
    ids=str,
)
def test_options(
    device: str, dropout_p: float, softcap: float, slopes: tuple[int, ...] | None
) -> None:
    q, k, v = (randn(2, *shape, 64, device=device) for shape in ((40, 2), (50, 1), (50, 1)))
    alibi_slopes = None if slopes is None else torch.rand(slopes, device=device) / 4
    options = {"causal": softcap > 0, "softcap": softcap, "alibi_slopes": alibi_slopes}

    def ours(*qkv: Tensor) -> tuple[Tensor, Tensor]:
        torch.manual_seed(5)
        return tlx.flash_attn_func(*qkv, dropout_p, **options, return_lse=True)

    torch.manual_seed(5)
    dropout = dropout_factors(dropout_p, draw_seed(q.device), (2, 2, 40, 50))
    check(ours, partial(dense, **options, dropout=dropout), q, k, v, softcap=softcap)


@pytest.mark.parametrize("softcap", [0.0, 30.0])
def test_a_query_with_one_key_gets_no_gradient_under_dropout(device, softcap):
    # The output is the key's value times 1 / 0.9, and its rounding must not reach dq.
    q, k, v = (randn(1, 300, 4, 64, device=device) for _ in "qkv")
    out = tlx.flash_attn_func(q, k, v, 0.1, causal=True, softcap=softcap)
    (dq,) = torch.autograd.grad(out, q, torch.randn_like(out))
    assert out[0, 0].any()
    assert dq[0, 0].abs().max() < 1e-5 < dq[0, 1:].abs().mean()


def test_options_on_packed_sequences(any_device: str) -> None:
    at = [0, 30, 30, 45]
    options = {"softcap": 2.0, "alibi_slopes": torch.tensor([0.5, 0.1], device=any_device)}
    ours = partial(tlx.flash_attn_varlen_qkvpacked_func, **options, return_lse=True)
    reference = jagged(partial(dense, **options), at, at)
    check(
        lambda qkv: ours(qkv, int32(at, any_device), 0),
        lambda qkv: reference(*qkv.unbind(1)),
        randn(45, 3, 2, 64, device=any_device),
        softcap=2.0,
    )


def test_dropout_follows_the_generator(any_device: str) -> None:
    # With equal scores and these values, the output is the weights.
    q = torch.zeros(1, 64, 2, 64, dtype=torch.bfloat16, device=any_device)
    v = torch.eye(64).to(q)[None, :, None].repeat(1, 1, 2, 1)
    torch.manual_seed(1)
    first, second = (tlx.flash_attn_func(q, q, v, 0.25) == 0 for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(first, tlx.flash_attn_func(q, q, v, 0.25) == 0)
    assert first.float().mean().item() == pytest.approx(0.25, abs=0.02)
    neighbours = [first.roll(step, axis) for axis in (1, 2, 3) for step in (1, 9)]
    for other in (second, *neighbours):
        assert (first & other).float().mean().item() == pytest.approx(0.25**2, abs=0.015)
    torch.manual_seed(1)
    weights = tlx.flash_attn_func(q, q, v, 0.25, return_attn_probs=True)[2]
    assert torch.equal(first, weights.transpose(1, 2) < 0)


def test_options_compile(any_device: str) -> None:
    slopes = torch.tensor([0.5, 0.1], device=any_device)

    def attend(*qkv: Tensor) -> Tensor:
        return tlx.flash_attn_func(*qkv, 0.2, softcap=3.0, alibi_slopes=slopes)

    inputs, results = three(any_device), []
    for function in (attend, torch.compile(attend, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(2)
        results.append(with_gradients(function, *inputs))
    assert_equal(*results)


@pytest.mark.parametrize("budget", [0.0, 0.5, 1.0])
def test_both_passes_drop_the_same_weights_under_a_memory_budget(any_device, budget) -> None:
    def attend(q: Tensor, v: Tensor) -> list[Tensor]:
        return [tlx.flash_attn_func(q, q, v, 0.5) for _ in range(2)]

    # With equal scores and this `v`, the output is the weights.
    q = torch.zeros(1, 64, 1, 64, dtype=torch.bfloat16, device=any_device)
    v = torch.eye(64).to(q)[None, :, None].requires_grad_()
    torch.compiler.reset()
    backend = "inductor" if any_device == "cuda" else "aot_eager"
    with torch._functorch.config.patch(activation_memory_budget=budget):
        first, second = torch.compile(attend, fullgraph=True, backend=backend)(q, v)
        [dv] = torch.autograd.grad([first, second], v, [v.detach(), v.detach()])
    assert not first.equal(second)
    assert_equal([dv], [(first + second).detach().transpose(1, 3)])


def test_a_variant_is_pickled_by_its_folder(decay: tlx.Variant) -> None:
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer))"
    child = subprocess.run(
        [sys.executable, "-c", code], input=pickle.dumps(decay), stdout=subprocess.PIPE
    )
    assert child.stdout == b"<variant decay(rates)>\n"
    assert copy.deepcopy(decay) is decay


@pytest.mark.usefixtures("simulator", "decay")
def test_a_graph_names_its_variants_files(tmp_path: Path) -> None:
    folders = first, second, third = [tmp_path / name for name in ("first", "second", "third")]
    for folder in folders:
        for path in Path(os.environ["TLX_HOW_TO"]).glob("sm_100*/decay_*.tlx"):
            (folder / path.parent.name).mkdir(exist_ok=True, parents=True)
            shutil.copy(path, folder / path.parent.name)
    variant, inputs = tlx.load_variant(first, "decay"), [*three("cpu"), torch.rand(2)]
    expected = variant(*inputs[:3], rates=inputs[3])

    def graph_for(folder):
        """As in another process, which has loaded nothing from there."""
        graph = make_fx(lambda q, k, v, rates: variant(q, k, v, rates=rates))(*inputs)
        [node] = graph.graph.find_nodes(
            op="call_function", target=torch.ops.tlx_kernels.attention.default
        )
        named = [it.replace(str(first), str(folder)) if type(it) is str else it for it in node.args]
        assert named != list(node.args)
        node.args = tuple(named)
        graph.recompile()
        return graph

    graph = graph_for(second)
    assert graph(*inputs).equal(expected)

    for path in tmp_path.glob("*/*/decay_backward*.tlx"):
        path.unlink()
    assert graph(*inputs).equal(expected)
    with pytest.raises(ValueError, match="has no backward"):
        tlx.load_variant(second, "decay")(*inputs[:3], rates=inputs[3]).sum().backward()
    with pytest.raises(ValueError, match="have changed since"):
        graph_for(third)(*inputs)


@pytest.mark.usefixtures("decay")
def test_the_tensors_that_compiled_kernels_write():
    for name, expected in [
        ("forward", {"out", "lse", "counter"}),
        ("backward", {"dk", "dv", "dq_sums", "turns", "counter", "rates_gradient"}),
    ]:
        for path in Path(os.environ["TLX_HOW_TO"]).glob(f"*/decay_{name}_bf16_d64.tlx"):
            kernel = tlx.load(path)
            assert expected <= kernel._native.written
            read = {"q", "k", "v", "dout", "q_offsets", "k_offsets", "k_used", "plan", "rates_data"}
            assert not read & kernel._native.written


def plain_decay(q: Tensor, k: Tensor, v: Tensor, rates: Tensor) -> tuple[Tensor, Tensor]:
    """Causal, on sides of one length."""
    positions = torch.arange(q.shape[1], device=q.device)
    distance = positions[:, None] - positions
    bias = rates[:, None, None] * (distance.abs() + 1).double().log2().to(rates)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5 - bias.to(q.dtype)
    scores = scores.masked_fill(distance < 0, -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v), scores.double().logsumexp(-1)


def test_a_variant_and_its_gradients(device: str, decay: tlx.Variant) -> None:
    def ours(q: Tensor, k: Tensor, v: Tensor, rates: Tensor) -> tuple[Tensor, Tensor]:
        return decay(q, k, v, causal=True, return_lse=True, rates=rates)

    rates = torch.rand(8, device=device, requires_grad=True)
    check(ours, plain_decay, *three(device, 40, heads=8), rates)


def test_a_variant_decodes_token_by_token(device: str, decay: tlx.Variant) -> None:
    def ours(q: Tensor, k: Tensor, v: Tensor, rates: Tensor) -> tuple[Tensor, Tensor]:
        pools = k.new_full((2, 3, 4, *k.shape[2:]), torch.nan)
        table = torch.tensor([[2, 0, 1]], dtype=torch.int32, device=device)
        own = {"block_table": table, "causal": True, "return_lse": True, "rates": rates}
        tokens = enumerate(zip(*(it.split(1, 1) for it in (q, k, v)), strict=True))
        steps = [
            decay.with_kvcache(q, *pools, *new, cache_seqlens=at, **own) for at, (q, *new) in tokens
        ]
        return torch.cat([out for out, _ in steps], 1), torch.cat([lse for _, lse in steps], 2)

    inputs = (it.detach() for it in three(device, 10))
    check(ours, plain_decay, *inputs, torch.rand(2, device=device))


@pytest.mark.usefixtures("simulator")
def test_a_learned_gradient_owns_up_to_not_being_deterministic(decay: tlx.Variant) -> None:
    out = decay(*three("cpu"), rates=torch.rand(2, requires_grad=True)).sum()
    message = "`rates` of .*not deterministic"
    with pytest.raises(ValueError, match=message):
        decay(*three("cpu"), rates=torch.rand(2, requires_grad=True), deterministic=True)
    try:
        torch.use_deterministic_algorithms(True)
        with pytest.raises(RuntimeError, match=message):
            out.backward(retain_graph=True)
        torch.use_deterministic_algorithms(True, warn_only=True)
        with pytest.warns(UserWarning, match=message):
            out.backward()
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_variant_compiles(any_device: str, decay: tlx.Variant) -> None:
    def attend(q: Tensor, k: Tensor, v: Tensor, rates: Tensor) -> Tensor:
        return decay(q, k, v, rates=rates)

    inputs = [*three(any_device), randn(2, device=any_device)]
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, *inputs), with_gradients(attend, *inputs))


@pytest.mark.usefixtures("simulator")
def test_a_variant_names_unfit_arguments(decay: tlx.Variant, tmp_path: Path) -> None:
    rates = torch.ones(2)
    for arguments, error, message in [
        ({}, ValueError, "`rates` of `decay`: missing"),
        ({"rates": 0.5}, TypeError, "`rates` of `decay`: expected a tensor"),
        ({"rates": rates.to("meta")}, ValueError, "`rates` of `decay`: it is on meta"),
        ({"rates": rates, "rate": "1"}, TypeError, "`rate` of `decay`: expected a number"),
        ({"rates": rates.int()}, ValueError, "expected torch.float32"),
        ({"rates": rates[None]}, ValueError, "expected 1 axes"),
        ({"rates": rates, "rate": 1}, ValueError, "`rate` of `decay`: .* no such argument"),
    ]:
        with pytest.raises(error, match=message):
            decay(*three("cpu"), **arguments)
    with pytest.raises(ValueError, match="no kernel is called `decay_forward"):
        tlx.load_variant(tmp_path, "decay")


@pytest.mark.parametrize(
    ("where", "length", "steps"),
    [("cpu", 16, 6), pytest.param("cuda", 1024, 60, marks=needs_gpu, id="gpu")],
)
@pytest.mark.usefixtures("simulator")
def test_training_through_a_variant(
    decay: tlx.Variant, where: str, length: int, steps: int
) -> None:
    """A projection and the rates learn a teacher's, step for step as in plain PyTorch."""
    x = torch.randn(1, length, 2, 64, device=where)
    target = plain_decay(x / 2, x / 2, x, torch.tensor([1.5, 0.25], device=where))[0]

    def train(attend) -> list[float]:
        projection = torch.nn.Parameter(torch.eye(64, device=where) / 4)
        rates = torch.nn.Parameter(torch.full((2,), 0.75, device=where))
        groups = [{"params": [projection], "lr": 0.002}, {"params": [rates], "lr": 0.05}]
        optimiser, losses = torch.optim.Adam(groups), []
        for _ in range(steps):
            loss = (attend(x @ projection, rates).float() - target).square().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        return losses

    ours = train(
        lambda q, rates: decay(*[it.bfloat16() for it in (q, q, x)], causal=True, rates=rates)
    )
    plain = train(lambda q, rates: plain_decay(q, q, x, rates)[0])
    print(f"the loss falls from {ours[0]:.4f} to {ours[-1]:.4f}; in plain PyTorch {plain[-1]:.4f}")
    assert ours[-1] < ours[0] / 2
    assert ours == pytest.approx(plain, abs=0.02 * plain[0])
