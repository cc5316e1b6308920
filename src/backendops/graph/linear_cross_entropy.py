"""A linear layer fused with cross-entropy."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..backend import Array, PreparedGemm
from ..backend.precision import get_current_precision
from .backward_context import BackwardContext
from .op import create_op

if TYPE_CHECKING:
    from .tensor import Operand, Tensor


def linear_cross_entropy(
    x: Operand,
    weight: Operand | PreparedGemm,
    targets: Array,
    *,
    bias: Operand | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy(x @ weight.T + bias, targets)`, without ever holding all the logits.

    `x` is `(..., width)`, `weight` is `(classes, width)` and `bias` is None or `(classes,)`.
    `weight` may instead be a `PreparedGemm` with no activation, whose result replaces
    `x @ weight.T`. The other arguments are those of `cross_entropy`, and ignored rows cost no
    arithmetic. Inside a Graph, forward computes the gradients too, so evaluate outside one.
    """
    layer = weight if isinstance(weight, PreparedGemm) else None
    operands = x, None if layer else weight, bias, targets
    op = create_op("linear_cross_entropy", operands, index_operand=3)
    x, weight, bias, targets = op.arrays
    backend, weight = op.backend, layer or weight
    precision = get_current_precision()
    x_grad, weight_grad, bias_grad = map(op.needs_input_grad, (0, 1, 2))
    is_per_row = isinstance(reduction, str) and reduction == "none"
    # A parameter's gradient sums over the rows, so it cannot be scaled by each row's dloss later.
    if not op.needs_grad or (is_per_row and (weight_grad or bias_grad)):
        loss = backend.linear_cross_entropy(
            x, weight, targets, bias=bias, ignore_index=ignore_index,
            label_smoothing=label_smoothing, reduction=reduction, precision=precision,
        )  # fmt: skip
        saved = map(op.save_for_backward, range(4)) if op.needs_grad else ()
        # `ignore_index` may be a 0-d array, which could change before backward.
        settings = layer, int(ignore_index), label_smoothing, precision
        return op.record(loss, _recompute_grads, *saved, *settings)
    loss, *grads = backend.linear_cross_entropy_grad(
        1.0, x, weight, targets, bias=bias, ignore_index=ignore_index,
        label_smoothing=label_smoothing, reduction=reduction, precision=precision, x_grad=x_grad,
        weight_grad=weight_grad, bias_grad=bias_grad,
    )  # fmt: skip
    is_counted = None
    if is_per_row:
        is_counted = backend.xp.not_equal(backend.asarray(targets, np.int64), int(ignore_index))
    return op.record(loss, _scale_grads, is_counted, *grads)


def _scale_grads(
    ctx: BackwardContext, dloss: Array, is_counted: Array | None, *grads: Array | None
) -> None:
    """Multiply `grads`, which forward computed for a `dloss` of 1, by `dloss`."""
    backend = ctx.backend
    # Reading a device's `dloss` would synchronize.
    is_one = type(dloss) is np.ndarray and dloss.size == 1 and dloss.item() == 1
    if is_counted is not None:  # an ignored row's dloss may be NaN
        dloss = backend.xp.where(is_counted, dloss, 0)[..., None]
    for index, grad in enumerate(grads):
        if grad is not None:
            ctx.accumulate_grad(index, grad if is_one else backend.mul(grad, dloss, out=grad))


def _recompute_grads(
    ctx: BackwardContext,
    dloss: Array,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    targets: Array,
    layer: PreparedGemm | None,
    ignore_index: int,
    smoothing: float,
    precision: str,
) -> None:
    x_grad, weight_grad, bias_grad = map(ctx.needs_input_grad, (0, 1, 2))
    _, *grads = ctx.backend.linear_cross_entropy_grad(
        dloss, x, layer or weight, targets, bias=bias, ignore_index=ignore_index,
        label_smoothing=smoothing, reduction="none", precision=precision, x_grad=x_grad,
        weight_grad=weight_grad, bias_grad=bias_grad,
    )  # fmt: skip
    ctx.accumulate_grads(tuple(grads))
