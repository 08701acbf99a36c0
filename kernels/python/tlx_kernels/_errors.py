"""The wording of refusals."""

import operator
import re
from collections.abc import Iterable, Mapping

from torch import Tensor
from torch.compiler import is_compiling

# What the passes call themselves, until `refusing_as` puts in the function that was called.
FUNCTION = "attention"


def about(function: str, name: str, reason: str) -> str:
    """The message that refuses an argument, worded as the native half words its own."""
    return f"argument `{name}` of `{function}`: {reason}"


def bad_number(function: str, name: str, found: int, reason: str) -> ValueError:
    # Dynamo cannot format a symbolic integer, and would report that; `index` makes it a constant.
    shown = operator.index(found) if is_compiling() and isinstance(found, int) else found
    return ValueError(about(function, name, f"{shown} {reason}"))


def unsupported(function: str, name: str, reason: str) -> NotImplementedError:
    return NotImplementedError(about(function, name, reason))


class refusing_as:
    """Makes the passes' refusals within it name their arguments as `function` does.

    A generator would cost the host a microsecond.
    """

    def __init__(self, function: str, names: Mapping[str, str]) -> None:
        self.function, self.names = function, names

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # Dynamo cannot trace the rest, and would report that in place of the refusal.
        if not isinstance(error, (NotImplementedError, TypeError, ValueError)) or is_compiling():
            return
        if found := re.match(rf"argument `(\w+)` of `{FUNCTION}`: (.*)", str(error), re.DOTALL):
            name, reason = found.groups()
            error.args = (about(self.function, self.names.get(name, name), reason),)


def expect_tensor(name: str, found: object) -> None:
    if not isinstance(found, Tensor):
        raise TypeError(about(FUNCTION, name, f"expected a tensor, found {type(found)}"))


def expect_unnested(name: str, found: Tensor) -> None:
    expect_tensor(name, found)
    if found.is_nested:
        reason = "a nested tensor is not supported; pass its values and offsets"
        raise unsupported(FUNCTION, name, reason)


def expect_one_device(named: Iterable[tuple[str, Tensor | None]]) -> None:
    """Each tensor argument of an operator must pass through here first.

    The native half would refuse a stray too, but one tensor on the meta device makes PyTorch run
    an operator's fake, whose results are never written.
    """
    device = None
    for name, tensor in named:
        if tensor is None:
            continue
        expect_tensor(name, tensor)
        device = tensor.device if device is None else device
        if tensor.device != device:
            raise ValueError(about(FUNCTION, name, f"it is on {tensor.device}, not on {device}"))
