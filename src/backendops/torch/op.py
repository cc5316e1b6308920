"""Registration of an op with `torch.library`, from its implementation on a backend's arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .eager import AtenEquivalent, BackendMethod, CurrentSettings, EagerCall, Kernel
from .gradients import GradientFormula
from .operands import call_upcast, replace_layers

Function = Callable[..., Any]
Context = Any  # autograd's `ctx`
Saved = Sequence[Tensor | None]
Grads = Sequence[Tensor | None]

_current_settings = CurrentSettings()
_library = torch.library.Library("backendops", "DEF")


def get_precision() -> str:
    """Return the precision of GEMMs: "bfloat16" under such autocast, else `use_precision`'s."""
    if torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") is torch.bfloat16:
        return "bfloat16"
    return _current_settings.precision


def define_op(
    schema: str,
    compute: Function | BackendMethod,
    fake: Function,
    save: Callable[..., Saved] | None = None,
    backward: Callable[..., Grads] | None = None,
    *,
    result_count: int = 1,
    is_contiguous: bool = True,
    is_loss: bool = False,
    upcast: Function = call_upcast,
    aten: AtenEquivalent | dict[str, AtenEquivalent] | None = None,
) -> Function:
    """Register the op of `schema`, and return a function of its positional arguments.

    The schema lists the tensor *operands* first, and then the *settings*. The first `result_count`
    outputs are differentiable *results*, and any others are only for backward: the returned
    function may omit them from its tuple.

    - `compute(backend, *operands, *settings)` takes arrays. Its outputs must alias nothing. A
      `BackendMethod` is faster than a function that only calls that method.
    - `fake(*operands, *settings)` returns empty outputs. They are all contiguous, unless
      `is_contiguous` is false.
    - `save(ctx, output, *operands, *settings)` returns the tensors that backward needs. By default
      those are the operands.
    - `backward(ctx, *result_grads, *saved, *settings)` returns the gradients of the leading
      operands. Of several `result_grads`, any may be None. Autograd sums a gradient over broadcast
      axes and casts it to its operand's dtype. `ctx.is_eager` is true if no tracer or mode saw the
      call. An op that computes gradients has no `backward`, and all its outputs are results.
    - Half-precision operands go through `upcast`. Results are cast back, unless `is_loss`.
    - `aten` computes the small eager calls that autograd records. For an op of one operand and one
      setting, it may be a dict by that setting, whose functions take only the operand.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    overload = getattr(torch.ops.backendops, name).default
    max_outputs = None if backward is None else result_count
    cast_count = 0 if is_loss or backward is None else result_count
    kernel: Kernel = Kernel(
        compute, lambda args: upcast(kernel.run_without_upcast, cast_count, *args)
    )
    fake = partial(upcast, fake, cast_count)
    _library.impl(
        name,
        partial(_run_with_declared_strides, kernel, None if is_contiguous else fake),
        "CompositeExplicitAutograd",
    )
    torch.library.register_fake(overload, fake, lib=_library)
    formula = GradientFormula(overload._schema, save, backward, max_outputs)
    torch.library.register_autograd(
        overload, formula.run_backward, setup_context=formula.setup_context, lib=_library
    )

    def dispatch(*args: Any) -> Any:
        return overload(*replace_layers(args))

    record = formula.create_recorder(kernel)
    call_eagerly = EagerCall(kernel, aten, record, dispatch, formula.setting_names, max_outputs)

    def call(*args: Any) -> Any:
        return dispatch(*args) if is_dynamo_compiling() else call_eagerly(*args)

    return call


def _run_with_declared_strides(kernel: Kernel, fake: Function | None, *args: Any) -> Any:
    """Run `kernel`, and copy each output whose strides are not those that a compiler assumes."""
    output = kernel(*args)
    outputs = _as_tuple(output)
    if fake is None:
        outputs = tuple(y if y is None else y.contiguous() for y in outputs)
    else:
        outputs = tuple(
            y if y is None or y.stride() == declared.stride() else declared.copy_(y)
            for y, declared in zip(outputs, _as_tuple(fake(*args)), strict=True)
        )
    return outputs if type(output) is tuple else outputs[0]


def _as_tuple(output: Any) -> tuple[Any, ...]:
    return output if type(output) is tuple else (output,)
