"""Cross-entropy."""

from typing import Any

from torch import Tensor

from .eager import BackendMethod
from .op import define_op
from .operands import Integers, convert_integers


def cross_entropy(
    logits: Tensor,
    targets: Integers,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """The loss of `logits`, of shape `(..., classes)`, against integer `targets` of shape `(...)`.

    The arguments are those of `backendops.cross_entropy`. The loss is at least float32.
    """
    targets = convert_integers(targets)
    return _cross_entropy(logits, targets, ignore_index, label_smoothing, reduction)[0]


def _create_outputs(logits: Tensor, targets: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    shape = logits.shape[:-1]
    return logits.new_empty(shape if settings[-1] == "none" else ()), logits.new_empty((*shape, 2))


_KEYWORDS = "ignore_index", "label_smoothing", "reduction"
LOSS_SETTINGS = "int ignore_index, float label_smoothing, str reduction"
_cross_entropy_grad = define_op(
    "cross_entropy_grad(Tensor dloss, Tensor logits, Tensor targets, Tensor stats,"
    f" {LOSS_SETTINGS}) -> Tensor",
    BackendMethod("cross_entropy_grad", *_KEYWORDS),
    fake=lambda dloss, logits, *_: logits.new_empty(logits.shape),
)
_cross_entropy = define_op(
    f"cross_entropy(Tensor logits, Tensor targets, {LOSS_SETTINGS}) -> (Tensor, Tensor)",
    BackendMethod("cross_entropy", *_KEYWORDS),
    fake=_create_outputs,
    save=lambda ctx, outputs, logits, targets, *_: [logits, targets, outputs[1]],
    backward=lambda ctx, dloss, *args: [_cross_entropy_grad(dloss, *args)],
    is_loss=True,
)
