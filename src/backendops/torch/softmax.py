"""Softmax."""

from torch import Tensor

from .eager import AtenEquivalent, BackendMethod
from .op import define_op


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    return _softmax(x, axis)


_softmax_grad = define_op(
    "softmax_grad(Tensor dy, Tensor y, int axis) -> Tensor",
    BackendMethod("softmax_grad"),
    fake=lambda dy, y, axis: y.new_empty(y.shape),
)
_softmax = define_op(
    "softmax(Tensor x, int axis) -> Tensor",
    BackendMethod("softmax"),
    fake=lambda x, axis: x.new_empty(x.shape),
    save=lambda ctx, y, x, axis: [y],
    backward=lambda ctx, dy, y, axis: [_softmax_grad(dy, y, axis)],
    aten=AtenEquivalent(lambda x, axis: x.softmax(axis) if x.ndim else None, max_elements=2**12),
)
