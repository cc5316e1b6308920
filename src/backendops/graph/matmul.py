# cython: annotation_typing=False, binding=True
"""Matrix multiplication."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import cython
from cython.cimports.backendops.backend.arguments import have_same_batch
from cython.cimports.backendops.backend.arrays import get_ndim, get_shape, reverse_axes, swap_axes
from cython.cimports.backendops.backend.graph_interface import as_matrix
from cython.cimports.backendops.graph.backward_context import BackwardContext
from cython.cimports.backendops.graph.op import create_op
from cython.cimports.numpy import import_array

from ..backend import GRAD_READS_INPUT, Array, Backend, Shape
from ..backend.graph_interface import accumulate_matmul, as_float_arrays, sum_to_shape
from ..backend.precision import get_current_precision
from .activation import activate, compute_activation_grad
from .tensor_core import TensorCore
from .views_core import basic_index

if TYPE_CHECKING:
    from .tensor import Operand, Tensor

import_array()


def addmm_batch(
    a: Operand, b: Operand, c: Operand | None = None, *, alpha: float = 1.0, beta: float = 1.0
) -> Tensor:
    """`alpha * a@b + beta * c`, for `a` of shape `(..., m, k)` and `b` of shape `(..., k, n)`.

    The batch axes broadcast, and `c`, which may be None, broadcasts to the result.
    """
    op = create_op("addmm_batch", (a, b, c))
    a, b, c = op.arrays
    precision = get_current_precision()
    y = op.backend.addmm_batch(a, b, c, alpha=alpha, beta=beta, precision=precision)
    a, b = op.save_for_backward(0, 1), op.save_for_backward(1, 0)
    return op.record_output(y, _addmm_batch_backward, (a, b, float(alpha), beta, precision))


@cython.locals(ctx=BackwardContext)
def _addmm_batch_backward(
    ctx: BackwardContext, dy: Array, a: Array, b: Array, alpha: float, beta: float, precision: str
) -> None:
    for index in range(2):
        other = a if index else b
        if other is None:
            continue
        other = swap_axes(ctx.unpack_saved(other, dy), -1, -2)
        left, right = (other, dy) if index else (dy, other)
        shape = ctx.get_input_shape(index)
        if have_same_batch(shape, get_shape(dy)):
            ctx.accumulate_matmul_grad(index, left, right, alpha, precision)
        elif max(shape[-2:]) > left.shape[-1]:  # per-batch gradients would outsize an operand
            left, right = _fold_batch_into_inner_axis(
                ctx.backend, left, right, shape[:-2], dy.shape[:-2]
            )
            ctx.accumulate_matmul_grad(index, left, right, alpha, precision)
        else:
            ctx.accumulate_grad(
                index, accumulate_matmul(ctx.backend, None, left, right, alpha, precision)
            )
    if ctx.needs_input_grad(2):
        _accumulate_bias_grad(ctx, dy, beta, ctx.owns_grad)


def _fold_batch_into_inner_axis(
    backend: Backend, left: Array, right: Array, grad_batch: Shape, batch: Shape
) -> tuple[Array, Array]:
    """Return operands whose matmul is `left @ right` summed from shape `batch` to `grad_batch`.

    The summed axes are merged into the inner dimension K, so the GEMM performs the reduction.
    """
    rank = len(batch)
    extra_rank = rank - len(grad_batch)
    summed_axes = [
        axis
        for axis in range(rank)
        if axis < extra_rank or grad_batch[axis - extra_rank] != batch[axis]
    ]
    other_axes = [axis for axis in range(rank) if axis not in summed_axes]
    inner_size = math.prod([batch[axis] for axis in summed_axes]) * left.shape[-1]

    def fold_batch(x: Array) -> Array:  # (..., inner, outer)
        x = x[(None,) * (rank + 2 - x.ndim)]
        sizes = [1 if axis in summed_axes else x.shape[axis] for axis in range(extra_rank, rank)]
        x = x.transpose([*other_axes, *summed_axes, rank, rank + 1])
        return backend.reshape(x, (*sizes, inner_size, x.shape[-1]))

    return fold_batch(left.swapaxes(-1, -2)).swapaxes(-1, -2), fold_batch(right)


def gemm(
    a: Operand,
    b: Operand,
    c: Operand | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: object = False,
    trans_b: object = False,
    activation: str | None = None,
) -> Tensor:
    """`activation(alpha * a@b + beta * c)`: a linear layer, with `c` for its bias.

    `a` is `(..., k)`, `b` is a `(k, n)` matrix, and `c` is None or broadcasts to the result.
    `trans_a` and `trans_b` swap an operand's last two axes first, so a weight stored as in PyTorch
    takes `trans_b=True`. `activation` is None, "relu", "gelu", "gelu_tanh", "tanh", "sigmoid" or
    "silu".
    """
    op = create_op("gemm", (a, b, c))
    trans_a, trans_b = bool(trans_a), bool(trans_b)
    # The gradient of a GELU or SiLU reads the pre-activation, so in training it is a separate op.
    unfused = activation if op.needs_grad and activation in GRAD_READS_INPUT else None
    fused = None if unfused else activation
    a, b, c = op.arrays
    precision = get_current_precision()
    y = op.backend.gemm(
        a,
        b,
        c,
        alpha=alpha,
        beta=beta,
        trans_a=trans_a,
        trans_b=trans_b,
        activation=fused,
        precision=precision,
    )
    a, b = op.save_or_recompute(0, 1), op.save_for_backward(1, 0)
    activated = op.save_output(y) if fused else None
    saved = a, b, activated, float(alpha), beta, trans_a, trans_b, fused, precision
    result = op.record_output(y, _gemm_backward, saved)
    return activate(result, unfused) if unfused else result


@cython.locals(ctx=BackwardContext)
def _gemm_backward(
    ctx: BackwardContext,
    dy: Array,
    a: Array,
    b: Array,
    y: Array,
    alpha: float,
    beta: float,
    trans_a: bool,
    trans_b: bool,
    activation: str | None,
    precision: str,
) -> None:
    backend, owned = ctx.backend, ctx.owns_grad
    if activation:
        dy, owned = compute_activation_grad(ctx, dy, y, activation), True
    trans_a = trans_a and get_ndim(dy) > 1
    if a is not None:
        a = ctx.unpack_saved(a, dy)
        a = as_matrix(backend, swap_axes(a, -1, -2) if trans_a else a)
        dy_matrix = as_matrix(backend, dy)
        left, right = (dy_matrix, a) if trans_b else (a, dy_matrix)
        ctx.accumulate_matmul_grad(1, reverse_axes(left), right, alpha, precision)
        del a, left, right  # a recomputed operand must be freed before dy @ b
    if b is not None:
        b = ctx.unpack_saved(b, dy)
        b = b if trans_b else reverse_axes(b)
        if trans_a:
            da = accumulate_matmul(backend, None, dy, b, alpha, precision)
            ctx.accumulate_grad(0, da.swapaxes(-1, -2))
        else:
            ctx.accumulate_matmul_grad(0, dy, b, alpha, precision)
    if ctx.needs_input_grad(2):
        _accumulate_bias_grad(ctx, dy, beta, owned)


@cython.cfunc
@cython.locals(ctx=BackwardContext)
def _accumulate_bias_grad(ctx: BackwardContext, dy: Array, beta: float, owned: bool) -> None:
    if beta == 0:
        ctx.accumulate_grad(2, ctx.backend.zeros(ctx.get_input_shape(2), dy.dtype))
    else:
        dc = sum_to_shape(ctx.backend, dy, ctx.get_input_shape(2), float(beta))
        ctx.accumulate_grad(2, dc, owned or dc is not dy)


def matmul(a: Operand, b: Operand) -> Tensor:
    """`a @ b`, as in NumPy."""
    try:
        a_rank, b_rank = a.ndim, b.ndim
    except AttributeError:
        return matmul(*_convert_lists(a, b))
    if b_rank == 1:
        return basic_index(gemm(a, basic_index(b, (..., None))), (..., 0))
    if b_rank <= 2:
        return gemm(a, b)
    if a_rank == 1:
        return basic_index(addmm_batch(basic_index(a, None), b), (..., 0, slice(None)))
    return addmm_batch(a, b)


def _convert_lists(a: Operand, b: Operand) -> tuple[Operand, Operand]:
    """Convert a list to the other operand's dtype before it is reshaped separately."""
    op = create_op("matmul", (a, b))
    left, right = as_float_arrays(op.backend, "a b", *op.arrays)
    return a if isinstance(a, TensorCore) else left, b if isinstance(b, TensorCore) else right
