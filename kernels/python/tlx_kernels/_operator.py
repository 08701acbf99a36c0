"""Kernels as `torch.library` operators with autograd, and a shorter way for plain eager calls.

Each operator takes a list of inputs and then the fields of a named tuple of options, and returns a
list of tensors.
"""

from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._errors import FUNCTION, expect_one_device, unsupported
from ._torch import is_eager
from ._tuning import Tuning, for_operator, in_force, kept_for_operators

Tensors = Sequence[Tensor]

Fields = Any
"""A named tuple that declares its tensors first, then its lists of tensors, and then the rest."""

# Autograd's context, to which each function adds attributes of its own.
_Context = Any

_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Sequence[Tensor]: "Tensor[]",
    Sequence[float] | None: "Scalar[]?",
    bool: "bool",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    str: "str",
    str | None: "str?",
    torch.dtype: "ScalarType",
}

# PyTorch declares no type for it.
_unpack_dual: Callable[[Tensor], forward_ad.UnpackedDualTensor] = forward_ad.unpack_dual


class Operator:
    """The operator `tlx_kernels::name`. Calling it records nothing for autograd.

    Args:
        fields: The class of its options.
        run: `run(inputs, options, tuning, *more)` launches kernels on plain tensors.
        shapes: `shapes(inputs, options, *more)` gives the results of `run`, unwritten.
        more: The schema of any arguments after the options.
        input_names: What refusals call the inputs, given the options.
    """

    def __init__(
        self,
        name: str,
        fields: Fields,
        run: Callable[..., Tensors],
        shapes: Callable[..., Tensors],
        more: Sequence[str] = (),
        input_names: Callable[[Fields], Sequence[str]] = lambda _: "qkv",
    ) -> None:
        self.fields, self.run, self.input_names = fields, run, input_names
        types = [_SCHEMA_TYPES[it] for it in fields.__annotations__.values()]
        declared = map("{} {}".format, types, fields._fields)
        schema = f"({', '.join(['Tensor[] inputs', *declared, *more])}) -> Tensor[]"
        count, self.first_list = len(types), types.count("Tensor") + types.count("Tensor?")
        self.first_plain = self.first_list + types.count("Tensor[]")
        assert not any("Tensor" in it for it in types[self.first_plain :]), "tensors come first"

        def kernel(inputs: Tensors, *rest: object) -> list[Tensor]:
            return list(run(inputs, fields(*rest[:count]), for_operator(), *rest[count:]))

        def fake(inputs: Tensors, *rest: object) -> list[Tensor]:
            return list(shapes(inputs, fields(*rest[:count]), *rest[count:]))

        self.registered = torch.library.custom_op(
            f"tlx_kernels::{name}", kernel, mutates_args=(), schema=schema
        )
        self.registered.register_fake(fake)

    def __call__(self, inputs: Tensors, options: Fields, *more: object) -> Tensors:
        if is_eager(inputs):
            return self.run(inputs, options, in_force(), *more)
        self.expect_operands(inputs, options)
        results: Tensors = self.registered([it.detach() for it in inputs], *options, *more)
        return results

    def expect_operands(self, inputs: Tensors, options: Fields) -> None:
        """Refuses what the dispatcher would get wrong before the operator could."""
        named = list(zip(self.input_names(options), inputs, strict=False))
        for name, tensor in named:
            if _unpack_dual(tensor).tangent is not None:
                raise unsupported(FUNCTION, name, "there is no forward-mode derivative")
        for name, value in zip(options._fields[: self.first_plain], options, strict=False):
            if isinstance(value, (list, tuple)):
                named += [(name, tensor) for tensor in value]
            else:
                named.append((name, value))
        expect_one_device(named)


BACKWARD_ARGUMENTS = ("Tensor[] outputs", "Tensor? dout", "Tensor? dlse")


def differentiable(
    forward: Operator,
    backward: Operator,
    keep: Callable[[Tensors, Fields, Tensors], tuple[Tensors, Fields, Tensors]],
    by_input: Callable[[Tensors, Tensors, Fields], Sequence[Tensor | None]],
) -> Callable[[Tensors, Fields], Tensors]:
    """`forward` with autograd, by which only its inputs get gradients.

    Args:
        backward: It takes `BACKWARD_ARGUMENTS` after the options.
        keep: From the inputs, options and outputs of `forward`, those that `backward` takes.
        by_input: From the results, inputs and options of `backward`, each input's gradient.
    """
    first_list, first_plain = forward.first_list, forward.first_plain
    no_sizes = [0] * (first_plain - first_list)

    def remember(
        ctx: _Context, inputs: Tensors, options: Fields, outputs: Tensors, tuning: Tuning
    ) -> None:
        inputs, options, outputs = keep(inputs, options, outputs)
        lists = options[first_list:first_plain]
        listed = chain(*lists) if any(lists) else ()
        ctx.save_for_backward(*inputs, *outputs, *options[:first_list], *listed)
        sizes = [*map(len, lists)] if listed else no_sizes
        ctx.kept = (len(inputs), len(outputs), first_list, *sizes), options[first_plain:], tuning
        ctx.set_materialize_grads(False)

    def differentiate(
        ctx: _Context, dout: Tensor | None, dlse: Tensor | None = None, *_: object
    ) -> Sequence[Tensor | None]:
        (sizes, plain, tuning), saved = ctx.kept, iter(ctx.saved_tensors)
        inputs, outputs, tensors, *lists = [list(islice(saved, size)) for size in sizes]
        options = forward.fields(*tensors, *lists, *plain)
        given = [it for it in (inputs[0], dout, dlse) if it is not None]
        if is_eager(given) and not torch.is_grad_enabled():
            results = backward.run(inputs, options, tuning, outputs, dout, dlse)
        else:
            # The operator can be traced, and refuses a second derivative.
            with kept_for_operators(tuning):
                results = backward.registered(inputs, *options, outputs, dout, dlse)
        return by_input(results, inputs, options)

    def remember_operator(ctx: _Context, inputs: Sequence[Any], output: Tensors) -> None:
        remember(ctx, inputs[0], forward.fields(*inputs[1:]), output, in_force())

    def differentiate_operator(ctx: _Context, upstream: Tensors) -> tuple[object, ...]:
        # Autograd wants a list of gradients for each list that is empty or has tensors.
        needs = ctx.needs_input_grad[1:]
        of_options = [[None] * len(it) if isinstance(it, list) else None for it in needs]
        return list(differentiate(ctx, *upstream)), *of_options

    forward.registered.register_autograd(differentiate_operator, setup_context=remember_operator)

    class Attention(torch.autograd.Function):
        """The operator's autograd, without the dispatcher's cost."""

        @staticmethod
        def forward(ctx: _Context, options: Fields, *inputs: Tensor) -> Tensors:
            tuning = in_force()
            outputs = forward.run(inputs, options, tuning)
            remember(ctx, inputs, options, outputs, tuning)
            return outputs

        @staticmethod
        def backward(ctx: _Context, *upstream: Tensor | None) -> tuple[object, ...]:
            return None, *differentiate(ctx, *upstream)

    # The Python wrapper of `Function.apply` serves only transforms, which we leave to the operator.
    apply: Callable[..., Tensors] = super(torch.autograd.Function, Attention).apply

    def call(inputs: Tensors, options: Fields) -> Tensors:
        if not is_eager(inputs):
            forward.expect_operands(inputs, options)
            outputs: Tensors = forward.registered(list(inputs), *options)
            return outputs
        if torch.is_grad_enabled():
            for tensor in inputs:
                if tensor.requires_grad:
                    return apply(options, *inputs)
        return forward.run(inputs, options, in_force())

    return call
