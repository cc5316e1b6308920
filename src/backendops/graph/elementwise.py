# cython: annotation_typing=False, binding=True
"""Elementwise arithmetic."""

from __future__ import annotations

from typing import TYPE_CHECKING

import cython
from cython.cimports.backendops.backend.arrays import has_shape
from cython.cimports.backendops.graph.backward_context import BackwardContext
from cython.cimports.backendops.graph.op import create_arithmetic_op, create_op
from cython.cimports.numpy import import_array

from ..backend import Array
from ..backend.arguments import broadcast_shapes
from ..backend.graph_interface import as_float_arrays, sum_to_shape

if TYPE_CHECKING:
    from .tensor import Operand, Tensor

import_array()


def add(a: Operand, b: Operand) -> Tensor:
    """`a + b`, broadcast."""
    op = create_arithmetic_op("add", a, b)
    a, b = op.arrays
    return op.record_output(op.backend.add(a, b), _add_backward, ())


@cython.locals(ctx=BackwardContext)
def _add_backward(ctx: BackwardContext, dy: Array) -> None:
    a_is_full = has_shape(dy, ctx.get_input_shape(0))
    b_is_full = has_shape(dy, ctx.get_input_shape(1))
    owned = ctx.owns_grad and not (
        a_is_full and b_is_full and ctx.needs_input_grad(0) and ctx.needs_input_grad(1)
    )
    # Reduce dy for the broadcast operand before the other takes ownership of dy and modifies it.
    smaller_index = 1 if a_is_full else 0
    ctx.accumulate_grad(smaller_index, dy, owned)
    ctx.accumulate_grad(1 - smaller_index, dy, owned)


def subtract(a: Operand, b: Operand) -> Tensor:
    """`a - b`, broadcast."""
    op = create_arithmetic_op("subtract", a, b)
    x, y = as_float_arrays(op.backend, "a b", *op.arrays)
    if x.shape != y.shape:
        broadcast_shapes("a b", x.shape, y.shape)  # mul_mul_add's error would call b "c"
    return op.record_output(op.backend.mul_mul_add(x, 1.0, y, -1.0), _subtract_backward, ())


@cython.locals(ctx=BackwardContext)
def _subtract_backward(ctx: BackwardContext, dy: Array) -> None:
    if ctx.needs_input_grad(1):
        ctx.accumulate_grad(1, sum_to_shape(ctx.backend, dy, ctx.get_input_shape(1), -1.0))
    ctx.accumulate_grad(0, dy, ctx.owns_grad)


def mul(a: Operand, b: Operand) -> Tensor:
    """`a * b`, broadcast."""
    op = create_arithmetic_op("mul", a, b)
    a, b = op.arrays
    y = op.backend.mul(a, b)
    saved = op.save_for_backward(0, 1), op.save_for_backward(1, 0)
    return op.record_output(y, _mul_backward, saved)


@cython.locals(ctx=BackwardContext)
def _mul_backward(ctx: BackwardContext, dy: Array, a: Array, b: Array) -> None:
    if a is None or b is None:
        _accumulate_mul_grads(ctx, dy, b, a)
    else:
        ctx.accumulate_grads(ctx.backend.mul_grad(dy, a, b))


def divide(a: Operand, b: Operand) -> Tensor:
    """`a / b`, broadcast and correctly rounded."""
    op = create_arithmetic_op("divide", a, b)
    y = op.backend.divide(*op.arrays)
    saved = op.save_for_backward(1), op.save_output(y) if op.needs_input_grad(1) else None
    return op.record_output(y, _divide_backward, saved)


@cython.locals(ctx=BackwardContext)
def _divide_backward(ctx: BackwardContext, dy: Array, b: Array, y: Array | None) -> None:
    da = ctx.backend.divide(dy, b)
    if y is not None:
        db = sum_to_shape(ctx.backend, ctx.backend.mul(da, y), ctx.get_input_shape(1), -1.0)
        ctx.accumulate_grad(1, db)
    ctx.accumulate_grad(0, da)


def mul_mul_add(a: Operand, b: Operand, c: Operand, d: Operand) -> Tensor:
    """`a*b + c*d`, broadcast, in one pass: the update of an LSTM's cell."""
    op = create_op("mul_mul_add", (a, b, c, d))
    a, b, c, d = op.arrays
    y = op.backend.mul_mul_add(a, b, c, d)
    a, b = op.save_for_backward(0, 1), op.save_for_backward(1, 0)
    c, d = op.save_for_backward(2, 3), op.save_for_backward(3, 2)
    return op.record_output(y, _mul_mul_add_backward, (a, b, c, d))


@cython.locals(ctx=BackwardContext)
def _mul_mul_add_backward(
    ctx: BackwardContext, dy: Array, a: Array, b: Array, c: Array, d: Array
) -> None:
    if a is None or b is None or c is None or d is None:
        _accumulate_mul_grads(ctx, dy, b, a, d, c)
    else:
        ctx.accumulate_grads(ctx.backend.mul_mul_add_grad(dy, a, b, c, d))


@cython.locals(ctx=BackwardContext)
def _accumulate_mul_grads(ctx: BackwardContext, dy: Array, *multipliers: Array) -> None:
    """Accumulate `dy * multipliers[i]` for each operand `i` whose multiplier was saved."""
    for index, multiplier in enumerate(multipliers):
        if multiplier is not None:
            ctx.accumulate_grad(index, ctx.backend.mul(dy, multiplier))
