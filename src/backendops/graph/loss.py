"""Cross-entropy."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..backend import Array
from .backward_context import BackwardContext
from .op import create_op

if TYPE_CHECKING:
    from .tensor import Operand, Tensor


def cross_entropy(
    logits: Operand,
    targets: Array,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """The loss of `logits`, of shape `(..., classes)`, against integer `targets` of shape `(...)`.

    Rows whose target is `ignore_index` are excluded. `label_smoothing` spreads that fraction of
    each target over all classes. `reduction` is "mean", "sum", or "none" for each row's loss.
    """
    op = create_op("cross_entropy", (logits, targets), index_operand=1)
    logits, targets = op.arrays
    loss, stats = op.backend.cross_entropy(
        logits, targets, ignore_index=ignore_index, label_smoothing=label_smoothing,
        reduction=reduction,
    )  # fmt: skip
    # `ignore_index` may be a 0-d array, which could change before backward.
    settings = int(ignore_index), label_smoothing, reduction
    logits, targets = op.save_for_backward(0), op.save_for_backward(1)
    return op.record(loss, _cross_entropy_backward, logits, targets, stats, settings)


def _cross_entropy_backward(
    ctx: BackwardContext,
    dloss: Array,
    logits: Array,
    targets: Array,
    stats: Array,
    settings: tuple[Any, ...],
) -> None:
    ignore_index, smoothing, reduction = settings
    # The logits are often a step's largest array, so their gradient reuses it if possible.
    grad = ctx.backend.cross_entropy_grad(
        dloss, logits, targets, stats, ignore_index=ignore_index, label_smoothing=smoothing,
        reduction=reduction, out=logits if ctx.owns_first_saved_array() else None,
    )  # fmt: skip
    ctx.accumulate_grad(0, grad)
