"""Sums and means. They are compiled, because shape arithmetic is most of a small call."""

cimport numpy as cnp
from libc.math cimport NAN

from ..backend.arrays cimport get_dtype, is_float32, reshape_view
from ..backend.graph_interface cimport as_float_operands, broadcast_to
from .backward_context cimport BackwardContext
from .op cimport Op, create_unary_op
from .tensor_core cimport TensorCore, get_cached_shape

from ..backend.graph_interface import get_reduced_shapes, sum_to_new_array

cnp.import_array()


def reduce(str name, TensorCore x, axis, bint keepdims):
    """Reduce `x` over `axis`. `name` is "sum" or "mean"."""
    cdef Py_ssize_t reduced_size
    _, keepdims_shape, squeezed_shape, reduced_size = get_reduced_shapes(get_cached_shape(x), axis)
    cdef Op op = create_unary_op(name, x)
    backend = op.backend
    shape = keepdims_shape if keepdims else squeezed_shape
    source, = as_float_operands(backend, "x", op.arrays)
    cdef bint is_mean = name == "mean"
    cdef Py_ssize_t divisor = reduced_size if is_mean and reduced_size else 1
    if divisor == 1 or is_float32(get_dtype(source)):
        y = sum_to_new_array(backend, source, keepdims_shape, shape, 1.0 / divisor)
    else:  # scaling by 1/divisor is inexact in float64
        y = sum_to_new_array(backend, source, keepdims_shape, shape, 1.0)
        y = backend.divide(y, <double>divisor)
    if is_mean and not reduced_size:
        y.fill(NAN)
    return op.record_output(y, _reduce_backward, (keepdims_shape, divisor))


def _reduce_backward(BackwardContext ctx, dy, tuple keepdims_shape, Py_ssize_t divisor):
    if divisor > 1:
        dy = ctx.backend.divide(dy, <double>divisor)
    dy = reshape_view(dy, keepdims_shape)  # only axes of length 1 differ
    ctx.accumulate_grad(0, broadcast_to(ctx.backend, dy, ctx.get_input_shape(0)), False)
