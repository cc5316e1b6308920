# cython: annotation_typing=False, binding=True
"""Layer normalization and RMS normalization of a sum."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, overload

import cython
from cython.cimports.backendops.backend.arrays import has_shape
from cython.cimports.backendops.graph.backward_context import BackwardContext
from cython.cimports.backendops.graph.op import Op, create_op
from cython.cimports.numpy import import_array

from ..backend import Array, Backend, DropoutMask
from .dropout import create_dropout_mask

if TYPE_CHECKING:
    from .tensor import Operand, Tensor

import_array()


@overload
def add_layernorm(
    x: Operand,
    residual: Operand | None,
    gamma: Operand,
    beta: Operand,
    *,
    eps: float = ...,
    dropout: float = ...,
    return_sum: Literal[False] = ...,
) -> Tensor: ...
@overload
def add_layernorm(
    x: Operand,
    residual: Operand | None,
    gamma: Operand,
    beta: Operand,
    *,
    eps: float = ...,
    dropout: float = ...,
    return_sum: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def add_layernorm(
    x: Operand,
    residual: Operand | None,
    gamma: Operand,
    beta: Operand,
    *,
    eps: float = 1e-5,
    dropout: float = 0.0,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`gamma * (s - mean(s)) / sqrt(var(s) + eps) + beta` of `s = dropout(x) + residual`.

    The mean and the biased variance are over the last axis. `residual` may be None, or broadcast
    to `x`. `gamma` and `beta` are `(width,)` or `(1, width)`. `dropout` is the fraction of `x` that
    is dropped inside a Graph. With `return_sum` it returns `(y, s)`, as a pre-norm model needs.
    """
    op = create_op("add_layernorm", (x, residual, gamma, beta))
    return _apply_norm(op, True, eps, dropout, return_sum)


@overload
def add_rmsnorm(
    x: Operand,
    residual: Operand | None,
    gamma: Operand,
    *,
    eps: float = ...,
    dropout: float = ...,
    return_sum: Literal[False] = ...,
) -> Tensor: ...
@overload
def add_rmsnorm(
    x: Operand,
    residual: Operand | None,
    gamma: Operand,
    *,
    eps: float = ...,
    dropout: float = ...,
    return_sum: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def add_rmsnorm(
    x: Operand,
    residual: Operand | None,
    gamma: Operand,
    *,
    eps: float = 1e-6,
    dropout: float = 0.0,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`gamma * s / sqrt(mean(s²) + eps)` of `s = dropout(x) + residual`, over the last axis.

    `residual` may be None, or broadcast to `x`. `gamma` is `(width,)` or `(1, width)`. `dropout` is
    the fraction of `x` that is dropped inside a Graph. With `return_sum` it returns `(y, s)`.
    """
    op = create_op("add_rmsnorm", (x, residual, gamma, None))
    return _apply_norm(op, False, eps, dropout, return_sum)


@cython.cfunc
@cython.locals(op=Op)
def _apply_norm(
    op: Op, centered: bool, eps: float, dropout: float, return_sum: bool
) -> Tensor | tuple[Tensor, Tensor]:
    """Apply a layer norm if `centered`, else an RMS norm."""
    backend, (x, residual, gamma, beta) = op.backend, op.arrays
    mask = None if dropout == 0.0 else create_dropout_mask("dropout", dropout)
    if mask is None and not return_sum:
        y, stats = (
            backend.add_layernorm(x, residual, gamma, beta, eps=eps)
            if centered
            else backend.add_rmsnorm(x, residual, gamma, eps=eps)
        )
        x, residual = op.save_for_backward(0), op.save_for_backward(1)
    else:
        y, residual_sum, stats = (
            backend.add_layernorm_sum(x, residual, gamma, beta, eps=eps, dropout=mask)
            if centered
            else backend.add_rmsnorm_sum(x, residual, gamma, eps=eps, dropout=mask)
        )
        x, residual = op.save_output(residual_sum) if return_sum else residual_sum, None
    gamma = op.save_for_backward(2)
    if op.should_recompute(y):
        op.set_recomputation(
            _recompute_norm, backend, eps, x, residual, gamma, op.save_for_backward(3)
        )
    if return_sum:
        return op.record_outputs((y, x), _norm_backward, x, None, gamma, stats, mask, centered)
    return op.record_output(y, _norm_backward, (x, residual, gamma, stats, mask, centered))


def _recompute_norm(
    backend: Backend, eps: float, x: Array, residual: Array | None, gamma: Array, beta: Array | None
) -> Array:
    if beta is None:
        return backend.add_rmsnorm(x, residual, gamma, eps=eps)[0]
    return backend.add_layernorm(x, residual, gamma, beta, eps=eps)[0]


@cython.locals(ctx=BackwardContext)
def _norm_backward(
    ctx: BackwardContext,
    dy: Array | None,
    x: Array,
    residual: Array | None,
    gamma: Array,
    stats: Array,
    mask: DropoutMask | None,
    centered: bool,
) -> None:
    backend, dsum = ctx.backend, ctx.extra_grads[0] if ctx.extra_grads else None
    if dy is None:
        dx = dsum if mask is None else backend.dropout(dsum, mask)
        ctx.accumulate_grad(0, dx, mask is not None)
        ctx.accumulate_grad(1, dsum, False)
        return
    both_need_grad = ctx.needs_input_grad(0) and ctx.needs_input_grad(1)
    # A leaf needs its own buffer, and a second store in the kernel is faster than a copy.
    separate = both_need_grad and (ctx.is_leaf_input(0) or ctx.is_leaf_input(1))
    method = backend.add_layernorm_sum_grad if centered else backend.add_rmsnorm_sum_grad
    grads = method(dy, x, residual, gamma, stats, dsum=dsum, dropout=mask, separate=separate)
    owned = not both_need_grad or grads[0] is not grads[1]
    ctx.accumulate_grad(0, grads[0], owned)
    ctx.accumulate_grad(1, grads[1], owned)
    ctx.accumulate_grad(2, grads[2])
    if centered and ctx.needs_input_grad(3):
        dbeta, beta_shape = grads[-1], ctx.get_input_shape(3)
        ctx.accumulate_grad(3, dbeta if has_shape(dbeta, beta_shape) else dbeta.reshape(beta_shape))
