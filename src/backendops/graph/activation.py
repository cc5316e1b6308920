# cython: annotation_typing=False, binding=True
"""Activation functions, and gated linear units."""

from __future__ import annotations

from typing import TYPE_CHECKING

import cython
from cython.cimports.backendops.backend.arguments import check_choice
from cython.cimports.backendops.backend.arrays import is_contiguous
from cython.cimports.backendops.graph.backward_context import BackwardContext
from cython.cimports.backendops.graph.op import create_unary_op
from cython.cimports.numpy import import_array

from ..backend import GRAD_READS_INPUT, Array

if TYPE_CHECKING:
    from .tensor import Operand, Tensor

import_array()


def relu(x: Operand) -> Tensor:
    """`max(x, 0)` of each element. NaN stays NaN."""
    return activate(x, "relu")


def sigmoid(x: Operand) -> Tensor:
    """`1 / (1 + exp(-x))` of each element."""
    return activate(x, "sigmoid")


def tanh(x: Operand) -> Tensor:
    """The hyperbolic tangent of each element."""
    return activate(x, "tanh")


def silu(x: Operand) -> Tensor:
    """`x * sigmoid(x)` of each element, also called swish."""
    return activate(x, "silu")


def gelu(x: Operand, *, approximate: str = "none") -> Tensor:
    """The exact GELU, or with `approximate="tanh"` the form that GPT-2 uses."""
    check_choice("approximate", approximate, ("none", "tanh"))
    return activate(x, "gelu" if approximate == "none" else "gelu_tanh")


@cython.ccall
def activate(x: Operand, activation: str) -> Tensor:
    """Apply the backend's activation function named `activation`."""
    op = create_unary_op(activation, x)
    y = op.backend.activate(op.arrays[0], activation)
    if activation not in GRAD_READS_INPUT:
        return op.record_output(y, _activate_backward, (op.save_output(y), activation))
    saved = op.save_for_backward(0)
    if op.should_recompute(y):
        op.set_recomputation(op.backend.activate, saved, activation)
    return op.record_output(y, _activate_backward, (saved, activation))


@cython.locals(ctx=BackwardContext)
def _activate_backward(ctx: BackwardContext, dy: Array, saved: Array, activation: str) -> None:
    ctx.accumulate_grad(0, compute_activation_grad(ctx, dy, saved, activation))


@cython.ccall
@cython.locals(ctx=BackwardContext)
def compute_activation_grad(
    ctx: BackwardContext, dy: Array, saved: Array, activation: str
) -> Array:
    """Return the gradient of an activation's input, overwriting `dy` if `ctx` owns it."""
    reusable = ctx.owns_grad and is_contiguous(dy)
    return ctx.backend.activate_grad(dy, saved, activation, out=dy if reusable else None)


def glu(x: Operand, activation: str = "silu") -> Tensor:
    """`activation(first half) * second half` of the last axis, whose length must be even.

    "silu" gives SwiGLU, and "gelu" or "gelu_tanh" GEGLU. "relu", "tanh" and "sigmoid" work too.
    PyTorch's `glu` has the halves in the opposite order.
    """
    if not isinstance(activation, str):
        raise TypeError(
            f"activation must be a string, got {type(activation).__name__}; glu splits the last"
            " axis of x in half, so for two projections call glu(concat([gate, up], -1))"
        )
    op = create_unary_op("glu", x)
    y = op.backend.glu(op.arrays[0], activation)
    saved = op.save_for_backward(0)
    if op.should_recompute(y):
        op.set_recomputation(op.backend.glu, saved, activation)
    return op.record_output(y, _glu_backward, (saved, activation))


@cython.locals(ctx=BackwardContext)
def _glu_backward(ctx: BackwardContext, dy: Array, x: Array, activation: str) -> None:
    ctx.accumulate_grad(0, ctx.backend.glu_grad(dy, x, activation))
