"""Rotary position embeddings."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..backend import Array
from ..errors import GraphError
from .backward_context import BackwardContext
from .op import create_op

if TYPE_CHECKING:
    from .tensor import Operand, Tensor


def rotary(x: Operand, cos: Operand, sin: Operand, *, interleaved: bool = False) -> Tensor:
    """Rotate each pair `(a, b)` of the last axis into `(a*cos - b*sin, b*cos + a*sin)`.

    A pair is `(i, i + dim/2)`, as in transformers' Llama, or `(2i, 2i + 1)` if `interleaved`.
    `cos` and `sin` are constants that broadcast to `(..., dim/2)`: for `x` of shape
    `(batch, heads, length, dim)`, they are usually `(length, dim/2)`.
    """
    op = create_op("rotary", (x, cos, sin))
    if op.needs_input_grad(1) or op.needs_input_grad(2):
        raise GraphError(
            "rotary computes no gradient for cos and sin, but one of them requires it; to learn the"
            " angles, write the rotation with mul_mul_add"
        )
    interleaved = bool(interleaved)
    x, cos, sin = op.arrays
    y = op.backend.rotary(x, cos, sin, interleaved=interleaved)
    cos, sin = op.save_for_backward(1), op.save_for_backward(2)
    return op.record(y, _rotary_backward, cos, sin, interleaved)


def _rotary_backward(
    ctx: BackwardContext, dy: Array, cos: Array, sin: Array, interleaved: bool
) -> None:
    ctx.accumulate_grad(0, ctx.backend.rotary_grad(dy, cos, sin, interleaved=interleaved))
