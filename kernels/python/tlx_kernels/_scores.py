"""The passes of a variant, or of the built-in options on the scores, as operators."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _native, _passes, _tuning
from ._errors import FUNCTION, expect_tensor, unsupported
from ._operators import CALL, Attend, Context, expect_operands, split
from ._passes import Lengths, Options
from ._seed import draw_seed

variants: list[_native.Variant] = []
"""All that were loaded. An operator names one by its index."""

BUILT_IN = -1


class Scores(NamedTuple):
    """The first arguments of the operators."""

    variant: int
    names: str
    """Those of the tensors and then those of the scalars, between spaces."""
    tensors: list[Tensor]
    scalars: list[float]

    def attend(
        self, inputs: Sequence[Tensor], lengths: Lengths, options: Options
    ) -> tuple[Tensor, Tensor]:
        """The output and the LSE, with autograd."""
        expect_operands(inputs, lengths, zip(self.names.split(), self.tensors, strict=False))
        outputs: tuple[Tensor, Tensor] = attention(*self, list(inputs), *lengths, *options)
        return outputs

    def named(self) -> _passes.Scores:
        names, count = self.names.split(), len(self.tensors)
        return _passes.Scores(
            None if self.variant == BUILT_IN else variants[self.variant],
            dict(zip(names[:count], self.tensors, strict=True)),
            dict(zip(names[count:], self.scalars, strict=True)),
        )


def gather(variant: int, tensors: dict[str, Tensor], scalars: dict[str, float]) -> Scores:
    names = " ".join([*tensors, *scalars])
    return Scores(variant, names, list(tensors.values()), list(scalars.values()))


def _attend_built_in(
    dropout_p: float,
    softcap: float,
    alibi_slopes: Tensor | None,
    inputs: Sequence[Tensor],
    lengths: Lengths,
    options: Options,
) -> tuple[Tensor, Tensor]:
    tensors, scalars = {}, {}
    if softcap != 0:
        scalars["soft_cap"] = softcap
    if alibi_slopes is not None:
        expect_tensor("slopes", alibi_slopes)
        if alibi_slopes.requires_grad and torch.is_grad_enabled():
            reason = "they get no gradient; detach them, or write a variant that learns them"
            raise unsupported(FUNCTION, "slopes", reason)
        tensors["slopes"] = alibi_slopes.detach().contiguous()
    if dropout_p != 0:
        scalars["dropout"], tensors["seed"] = dropout_p, draw_seed(inputs[0].device)
    return gather(BUILT_IN, tensors, scalars).attend(inputs, lengths, options)


def built_in(dropout_p: float, softcap: float, alibi_slopes: Tensor | None) -> Attend | None:
    """`None` unless one of these options is in use."""
    if dropout_p == 0 and softcap == 0 and alibi_slopes is None:
        return None
    return partial(_attend_built_in, dropout_p, softcap, alibi_slopes)


_SCORES = "int variant, str names, Tensor[] tensors, Scalar[] scalars"


@torch.library.custom_op(
    "tlx_kernels::variant_attention",
    mutates_args=(),
    schema=f"({_SCORES}, {CALL}) -> (Tensor, Tensor)",
)
def attention(*args: Any) -> tuple[Tensor, Tensor]:  # noqa: ANN401
    return _passes.forward(
        args[4], *split(args[5:]), _tuning.for_operator(), Scores(*args[:4]).named()
    )


@attention.register_fake
def _attention_shapes(*args: Any) -> tuple[Tensor, Tensor]:  # noqa: ANN401
    (q, k, _), (lengths, options) = _passes.unpack(args[4]), split(args[5:])
    return _passes.new_outputs(q, k, lengths, options.shared_q)


@torch.library.custom_op(
    "tlx_kernels::variant_attention_backward",
    mutates_args=(),
    schema="(Tensor? dout, Tensor? dlse, Tensor out, Tensor lse, str learned, "
    f"{_SCORES}, {CALL}) -> Tensor[]",
)
def attention_backward(*args: Any) -> list[Tensor]:  # noqa: ANN401
    """The gradients of the inputs, and then those of the tensors that `learned` names."""
    dout, dlse, out, lse, learned = args[:5]
    scores = Scores(*args[5:9]).named()._replace(learned=learned.split())
    call = (args[9], *split(args[10:]), _tuning.in_force())
    return _passes.backward(*call, (out, lse), dout, dlse, scores)


@attention_backward.register_fake
def _gradient_shapes(*args: Any) -> list[Tensor]:  # noqa: ANN401
    tensors = Scores(*args[5:9]).named().tensors
    learned = [tensors[name] for name in args[4].split()]
    return [tensor.new_empty(tensor.shape) for tensor in (*args[9], *learned)]


def _remember(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    scores, (lengths, ctx.options) = Scores(*inputs[:4]), split(inputs[5:])
    ctx.scores = scores._replace(tensors=[])
    ctx.learned = [name for name, it in scores.named().tensors.items() if it.requires_grad]
    ctx.input_count = len(inputs[4])
    ctx.save_for_backward(*output, *lengths, *inputs[4], *scores.tensors)


def _differentiate(ctx: Context, dout: Tensor | None, dlse: Tensor | None) -> tuple[object, ...]:
    (out, lse, *saved), count = ctx.saved_tensors, ctx.input_count
    scores, rest = ctx.scores._replace(tensors=saved[3 + count :]), (*saved[:3], *ctx.options)
    outputs = (dout, dlse, out, lse, " ".join(ctx.learned))
    gradients = attention_backward(*outputs, *scores, saved[3 : 3 + count], *rest)
    learned = dict(zip(ctx.learned, gradients[count:], strict=True))
    of_tensors = [learned.get(name) for name in scores.named().tensors]
    # Autograd takes an empty list for one of tensors.
    of_scalars: list[Tensor] | None = None if scores.scalars else []
    return None, None, of_tensors, of_scalars, gradients[:count], *(None for _ in rest)


attention.register_autograd(_differentiate, setup_context=_remember)
