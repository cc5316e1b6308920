"""Softmax."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..backend import Array
from .backward_context import BackwardContext
from .op import create_op

if TYPE_CHECKING:
    from .tensor import Operand, Tensor


def softmax(x: Operand, axis: int = -1) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    op = create_op("softmax", (x,))
    y = op.backend.softmax(op.arrays[0], axis)
    return op.record(y, _softmax_backward, op.save_output(y), int(axis))


def _softmax_backward(ctx: BackwardContext, dy: Array, y: Array, axis: int) -> None:
    ctx.accumulate_grad(0, ctx.backend.softmax_grad(dy, y, axis))
