"""A variant from someone's own crate, as a differentiable function."""

import os
from numbers import Integral

import torch
from torch import Tensor

from ._arguments import Window, flag, mistyped, number
from ._call import FLASH_NAMES, Result, call, lengths, usual_options
from ._errors import about
from ._kernel import StrPath
from ._native import read_variant
from ._operator import prepared

# A variant's own fields keep their names.
_NAMES = {name: FLASH_NAMES[name] for name in ("scale", "q_offsets", "k_offsets", "k_used")}


class Variant:
    """A variant that `load_variant` has read. Call it as you would `flash_attn_func`.

    Its constructor is private.

    Attributes:
        name: The name that it was built under.
        fields: The names of its own arguments.
    """

    def __init__(self, folder: StrPath, name: str) -> None:
        self._folder = os.path.abspath(folder)
        self._identity, fields = read_variant(self._folder, name)
        self.name, self.fields = name, tuple(field for field, *_ in fields)
        self._dtypes = {field: dtype for field, dtype, _ in fields if dtype is not None}
        self._learned = tuple(field for field, _, is_learned in fields if is_learned)

    @prepared
    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        /,
        *,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        seqused_k: Tensor | None = None,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: Window = (-1, -1),
        deterministic: bool = False,
        return_lse: bool = False,
        sm_margin: int = 0,
        **arguments: Tensor | float,
    ) -> Result:
        """Attention by this variant, with autograd. A side with offsets is jagged.

        Args:
            **arguments: Each field by name: a number for a scalar, and a tensor for a table. A
                tensor is made contiguous and of the table's type, if it is not. A learned table
                gets a gradient if it requires one, which `deterministic` refuses.
        """
        deterministic = flag(self.name, "deterministic", deterministic)
        tables = {}
        scalars: dict[str, float] = {}
        for name, value in arguments.items():
            if name in self._dtypes:
                tables[name] = self._table(name, value, deterministic)
            elif isinstance(value, Tensor):
                reason = f"the variant has no such tensor, but {list(self._dtypes)}"
                raise ValueError(about(self.name, name, reason))
            elif isinstance(value, Integral):
                scalars[name] = value if isinstance(value, int) else int(value)
            else:
                scalars[name] = number(self.name, name, value)
        fields = lengths(cu_seqlens_q, cu_seqlens_k, seqused_k)
        fields["variant"], fields["tables"] = self._identity, " ".join(tables)
        if scalars:
            fields["scalar_names"], fields["scalars"] = " ".join(scalars), list(scalars.values())
        options = usual_options(
            self.name, fields, softmax_scale, causal, window_size, None, deterministic, sm_margin
        )
        out, lse = call(self.name, _NAMES, (q, k, v), options, list(tables.values()))
        return (out, lse) if flag(self.name, "return_lse", return_lse) else out

    def __reduce__(self) -> tuple[object, ...]:
        """Another process reads the kernels anew, from the same folder."""
        return load_variant, (self._folder, self.name)

    def __deepcopy__(self, memo: object) -> "Variant":
        return self

    def __repr__(self) -> str:
        return f"<variant {self.name}({', '.join(self.fields)})>"

    def _table(self, name: str, value: Tensor | float, deterministic: bool) -> Tensor:
        if not isinstance(value, Tensor):
            raise mistyped(self.name, name, "a tensor", value)
        dtype = self._dtypes[name]
        if value.is_floating_point() != dtype.is_floating_point:
            raise ValueError(about(self.name, name, f"expected {dtype}, found {value.dtype}"))
        if value.requires_grad and torch.is_grad_enabled():
            if name not in self._learned:
                reason = "it requires a gradient; make its field `Learned`, or detach it"
                raise ValueError(about(self.name, name, reason))
            if deterministic:
                reason = "its gradient is not deterministic; detach it, or drop `deterministic`"
                raise ValueError(about(self.name, name, reason))
        return value if value.dtype == dtype else value.to(dtype)


def load_variant(folder: StrPath, name: str) -> Variant:
    """Reads the variant `name` from a folder that `cargo tlx build --out` has written.

    Its kernels are native code, so load only those that you trust. They stay until Python exits.
    """
    return Variant(folder, name)
