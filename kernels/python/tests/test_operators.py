"""All functions share their operators, their autograd and their eager path."""

import ast
import io
import re
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import assert_equal, int32, randn
from torch.utils._python_dispatch import TorchDispatchMode

import tlx_kernels as tlx

TESTS, PACKAGE = Path(__file__).parent, Path(tlx.__file__).parent
MASK = torch.ones(1, 1, 1, 1, dtype=torch.bool)

FLASH = {
    "plain": tlx.flash_attn_func,
    "options": partial(tlx.flash_attn_func, dropout_p=0.1, softcap=2.0, alibi_slopes=torch.ones(1)),
    "sparse": partial(tlx.block_sparse_attention, blocks=MASK),
    "two stages": partial(tlx.two_stage_attention, ratio=0.5),
    "mxfp8": tlx.mxfp8_attention,
}


def block(q, k, v):
    return tlx.block_attention(q[0], k[0], v[0], int32([0, 9], "cpu"))


def three():
    return [randn(1, 9, 1, 128, device="cpu") for _ in "qkv"]


class Recorder(TorchDispatchMode):
    """Notes our operators. Under any mode, a call goes through the dispatcher."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "tlx_kernels":
            self.calls.append((func, args))
        return func(*args, **kwargs or {})


@pytest.mark.usefixtures("simulator")
@pytest.mark.parametrize("name", FLASH)
def test_two_operators_give_the_bits_of_the_eager_path(name):
    inputs, results, recorder = three(), [], Recorder()
    for mode in nullcontext(), recorder:
        torch.manual_seed(1)
        with mode:
            out, lse = FLASH[name](*inputs, return_lse=True)
            results.append([out, lse, *torch.autograd.grad((out, lse), inputs, (out, lse))])
    assert_equal(*results)
    names = [operator.__name__ for operator, _ in recorder.calls]
    passes = [it for it in names if not it.startswith(("quantise", "select_blocks"))]
    assert passes == ["attention.default", "attention_backward.default"]
    for operator, args in recorder.calls:
        with torch.no_grad():
            torch.library.opcheck(operator, args, test_utils="test_faketensor")


@pytest.mark.usefixtures("simulator")
@pytest.mark.parametrize("mode", [nullcontext, Recorder])
@pytest.mark.parametrize("name", FLASH)
def test_a_backward_pass_keeps_the_tuning_of_its_forward_pass(name, mode):
    with mode():
        out = FLASH[name](*three())
        with tlx.tuning(scheduler="fastest"):
            out.sum().backward()
        with tlx.tuning(backward_ctas=3):
            out = FLASH[name](*three())
        with pytest.raises(ValueError, match="`backward_ctas`"):
            out.sum().backward()


@pytest.mark.usefixtures("simulator")
def test_mxfp8_keeps_no_input():
    inputs = three()
    copies = [x.clone() for x in inputs]
    gone = [torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage()) for x in copies]
    out = tlx.mxfp8_attention(*copies, window_size=(4, 0))
    del copies
    assert all(storage.expired() for storage in gone)
    out.sum().backward()
    assert all(x.grad.any() for x in inputs)


@pytest.mark.usefixtures("simulator")
def test_an_exported_graph_is_saved():
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return tlx.flash_attn_func(q, k, v, softcap=2.0) + tlx.fp8_attention(q, k, v)

    inputs = tuple(x.detach() for x in three())
    exported = torch.export.export(Model(), inputs)
    torch.export.save(exported, io.BytesIO())
    assert exported.module()(*inputs).equal(Model()(*inputs))


def call_each_function():
    with tlx.simulate("sm_100a"):
        q, k, v = (torch.nn.Parameter(x) for x in three())
        for attend in *FLASH.values(), block:
            attend(q, k, v).sum().backward()
        with torch.no_grad():
            data, scales = tlx.quantise_fp8(q)
            tlx.fp8_attention(data, k, v, q_descale=scales)
            tlx.quantise_mxfp8(q)


def run(code):
    subprocess.run([sys.executable, "-c", code], check=True, cwd=TESTS.parent)


def test_no_eager_call_imports_dynamo():
    run(
        f"import sys; sys.path.append({str(TESTS)!r}); import test_operators;"
        "test_operators.call_each_function(); assert 'torch._dynamo' not in sys.modules"
    )


def test_one_module_has_the_private_names_of_torch():
    ours = {"_replace", "_fields", "_native"}
    for path in set(PACKAGE.glob("*.py")) - {PACKAGE / "_torch.py"}:
        for node in ast.walk(ast.parse(path.read_text())):
            names = []
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                names = [node.attr]
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                names = [*node.module.split("."), *(it.name for it in node.names)]
            private = {it for it in names if re.match("_[^_]", it)} - ours
            assert not private, path


# PyTorch itself needs these names, so they are hidden only from our look-ups, which are at import.
WITHOUT_PRIVATE_NAMES = """
import pkgutil, sys, pytest, torch
from unittest import mock

with mock.patch.object(pkgutil, "resolve_name", side_effect=AttributeError) as look_up:
    import tlx_kernels
assert look_up.called and not tlx_kernels._torch.is_eager([torch.ones(1)])
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *{files!r}, "-k", {chosen!r}]))
"""


def test_a_torch_that_lacks_the_private_names():
    chosen = [
        "test_a_causal_mask_mod_aligns_top_left",
        "test_autocast",
        "test_a_gradient_that_has_no_memory",
        "test_a_forward_mode_tangent",
        "under_a_memory_budget and 0.0",
        "test_offsets_that_the_kernels_do_not_read and False",
    ]
    files = [
        f"tests/test_{it}.py" for it in ("pytorch", "refusals", "variants", "arguments", "sparse")
    ]
    run(WITHOUT_PRIVATE_NAMES.format(files=files, chosen=" or ".join(f"({it})" for it in chosen)))
