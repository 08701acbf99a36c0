"""Plain arguments in the types that the operators take. A wrong type is refused by name.

A bool is no number here, and a fraction no flag: that is how arguments in a wrong order show.
"""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch

from ._errors import about, bad_number

Window = Sequence[int | None]

# No sequence is so long, and any wider bound means the same.
_WIDEST = 2**31 - 1


def flag(function: str, name: str, found: Any) -> bool:  # noqa: ANN401
    if found is False or found is True:
        return found
    is_bool = isinstance(found, torch.SymBool) or str(getattr(found, "dtype", "")).endswith("bool")
    if not (is_bool or found is None or (_is_integer(found) and found in (0, 1))):
        raise mistyped(function, name, "a bool", found)
    return bool(found)


def number(function: str, name: str, found: Any) -> float:  # noqa: ANN401
    if type(found) is float or isinstance(found, (torch.SymFloat, torch.SymInt)):
        return found  # type: ignore[return-value]
    if isinstance(found, bool) or not isinstance(found, Real):
        raise mistyped(function, name, "a number", found)
    return float(found)


def optional_number(function: str, name: str, found: object) -> float | None:
    return None if found is None else number(function, name, found)


def integer(function: str, name: str, found: Any) -> int:  # noqa: ANN401
    if type(found) is int or isinstance(found, torch.SymInt):
        return found  # type: ignore[return-value]
    if not _is_integer(found):
        raise mistyped(function, name, "an integer", found)
    return int(found)


def count(function: str, name: str, found: Any) -> int:  # noqa: ANN401
    if type(found) is int and 0 <= found <= _WIDEST:
        return found
    if isinstance(found, (Real, torch.SymInt)) and found < 0:
        raise bad_number(function, name, found, "is negative")  # type: ignore[arg-type]
    whole = integer(function, name, found)
    if whole > _WIDEST:
        raise bad_number(function, name, whole, "is too large")
    return whole


def bound(function: str, found: object) -> int:
    """One side of `window_size`."""
    whole = integer(function, "window_size", found)
    return whole if -_WIDEST <= whole <= _WIDEST else _WIDEST if whole > 0 else -_WIDEST


def window_bounds(function: str, window_size: Window) -> tuple[int | None, int | None]:
    """The left and right bounds, with `None` for flash-attn's -1."""
    try:
        left, right = window_size
    except (TypeError, ValueError):
        reason = f"expected a left and a right bound, found {window_size!r}"
        raise ValueError(about(function, "window_size", reason)) from None
    return (
        None if left is None or left == -1 else bound(function, left),
        None if right is None or right == -1 else bound(function, right),
    )


def mistyped(function: str, name: str, expected: str, found: object) -> TypeError:
    return TypeError(about(function, name, f"expected {expected}, found {type(found)}"))


def _is_integer(found: object) -> bool:
    return isinstance(found, Integral) and not isinstance(found, bool)
