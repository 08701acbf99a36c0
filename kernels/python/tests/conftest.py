import os
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch

import tlx_kernels

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
_IS_BLACKWELL = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 10
needs_blackwell = pytest.mark.skipif(not _IS_BLACKWELL, reason="needs a Blackwell GPU")


@pytest.fixture(autouse=True)
def _seed() -> None:
    torch.manual_seed(0)


@pytest.fixture
def simulator() -> Iterator[None]:
    with tlx_kernels.simulate("sm_100a"):
        yield


@pytest.fixture(params=["sm_90a", "sm_100a", pytest.param("gpu", marks=needs_gpu)])
def device(request: pytest.FixtureRequest) -> Iterator[str]:
    """Runs a test on each simulated card and on the GPU, and gives the device for its tensors."""
    if request.param == "gpu":
        yield "cuda"
    else:
        with tlx_kernels.simulate(request.param):
            yield "cpu"


@pytest.fixture(params=["simulator", pytest.param("gpu", marks=needs_gpu)])
def any_device(request: pytest.FixtureRequest) -> str:
    """The same with one simulated card, for a test that is about the host."""
    if request.param == "simulator":
        request.getfixturevalue("simulator")
    return "cuda" if request.param == "gpu" else "cpu"


@pytest.fixture(scope="module")
def decay() -> tlx_kernels.Variant:
    if not (folder := os.environ.get("TLX_HOW_TO")):
        pytest.skip("needs the how-to's bundles in TLX_HOW_TO, which `make test-python` sets")
    return tlx_kernels.load_variant(folder, "decay")


@pytest.fixture
def poisoned() -> Iterator[None]:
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
def kernel(request: pytest.FixtureRequest) -> Iterator[tuple[Callable[..., Any], str]]:
    """Each function on each card that has it, with the device for its tensors."""
    family, card = request.param.split("-")
    attend = getattr(tlx_kernels, f"{family}_attention")
    if card == "gpu":
        yield attend, "cuda"
    else:
        with tlx_kernels.simulate(card):
            yield attend, "cpu"
