"""Sums, which also undo broadcasting in gradients."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.backendops.backend.arguments import (
    can_broadcast_to,
    check_integers,
    check_real,
    normalize_axes,
)
from cython.cimports.backendops.backend.arrays import (
    get_dtype,
    get_ndim,
    get_shape,
    get_size,
    get_stride_from_end,
    has_shape,
    is_contiguous,
    is_ndarray,
    make_shape,
    reshape_view,
    reverse_axes,
)
from cython.cimports.backendops.backend.operands import as_float_operands
from cython.cimports.numpy import import_array, npy_intp

from .arguments import Array, Shape
from .base import BackendBase
from .dtypes import FLOAT64, ignore_float_errors
from .operands import remove_broadcast

if TYPE_CHECKING:
    from . import Backend

import_array()

MAX_BROADCAST_GRAD_SIZE = 2**22
"""About how many elements of a broadcast operand's gradient may exist before they are summed."""

_MIN_WIDE_ROW = 1024
_MAX_SMALL_SIZE = cython.declare(cython.Py_ssize_t, 1024)


@cython.annotation_typing(False)
class ReductionOps(BackendBase):
    def sum(
        self: Backend,
        x: Array,
        axis: int | Iterable[int] | None = None,
        *,
        keepdims: bool = False,
        scale: float = 1.0,
    ) -> Array:
        """`scale` times the sum of `x` over one `axis`, several, or by default all.

        `keepdims` leaves the summed axes in the result, with length 1.
        """
        (x,) = as_float_operands(self, "x", (x,))
        _, kept_shape, squeezed_shape, _ = get_reduced_shapes(get_shape(x), axis)
        shape = kept_shape if keepdims else squeezed_shape
        return sum_to_new_array(self, x, kept_shape, shape, check_real("scale", scale))

    def sum_to(self: Backend, x: Array, shape: Shape, *, scale: float = 1.0) -> Array:
        """`scale` times `x`, summed to a `shape` that broadcasts to it. May return `x` itself."""
        (x,) = as_float_operands(self, "x", (x,))
        shape = check_integers("shape", shape, 0)
        if not can_broadcast_to(shape, x.shape):
            raise ValueError(f"shape must broadcast to x's shape {x.shape}, got {shape}")
        return sum_to_shape(self, x, shape, check_real("scale", scale))

    @ignore_float_errors
    def _sum(self, x: Array, scale: float, out: Array) -> None:
        """`out = scale * x.sum(axis=1)` for a 3-D `x`."""
        out[...] = x.sum(axis=1, dtype=FLOAT64) * scale


@cython.ccall
def sum_to_new_array(
    backend: Backend, x: Array, kept_shape: Shape, shape: Shape, scale: float
) -> Array:
    """`sum_to_shape(backend, x, kept_shape, scale)`, reshaped to `shape` and never `x` itself."""
    result = _reduce(backend, x, kept_shape, scale)
    return reshape_view(backend.copy(x) if result is x else result, shape)


@cython.ccall
def sum_to_shape(backend: Backend, x: Array, shape: Shape, scale: float = 1.0) -> Array:
    """`Backend.sum_to`, for a conforming `x` and a tuple `shape`."""
    result = _reduce(backend, x, shape, scale)
    return result if has_shape(result, shape) else reshape_view(result, shape)


@cython.ccall
def get_reduced_shapes(shape: tuple[int, ...], axis: Any) -> tuple[Any, ...]:
    """Describe a reduction of an array of `shape` over `axis`.

    Returns the normalized axes (None for all), the result's shape with and without `keepdims`, and
    the number of elements that each result reduces.
    """
    axes = None if axis is None else normalize_axes("axis", axis, len(shape))
    kept_dims, squeezed_dims = cython.declare(npy_intp[64]), cython.declare(npy_intp[64])
    squeezed_ndim: cython.int = 0
    reduced_count: cython.Py_ssize_t = 1
    index: cython.Py_ssize_t
    if len(shape) > 64:
        raise ValueError(f"an array can have at most 64 axes, got {len(shape)}")
    for index in range(len(shape)):
        kept_dims[index] = squeezed_dims[squeezed_ndim] = _get_dim(shape, index)
        if axes is None or index in axes:
            reduced_count *= kept_dims[index]
            kept_dims[index] = 1
        else:
            squeezed_ndim += 1
    kept_shape = make_shape(kept_dims, len(shape))
    return axes, kept_shape, make_shape(squeezed_dims, squeezed_ndim), reduced_count


@cython.cfunc
def _reduce(backend: Backend, x: Array, shape: tuple[int, ...], scale: float) -> Array:
    """Return the elements of `sum_to_shape`, in any shape. Each pass sums adjacent axes."""
    if scale == 1 and has_shape(x, shape):
        return x
    if not get_size(x):
        return backend.zeros(shape, get_dtype(x))
    axis: cython.Py_ssize_t
    result_size: cython.Py_ssize_t = 1
    for axis in range(len(shape)):
        result_size *= _get_dim(shape, axis)
    # NumPy can copy a small view in less time than it takes to analyze its strides.
    is_small: cython.bint = is_ndarray(x) and get_size(x) <= _MAX_SMALL_SIZE
    if result_size == 1 and not is_contiguous(x):
        if is_contiguous(transposed := reverse_axes(x)):
            x = transposed
        elif not is_small:
            distinct = remove_broadcast(x) if 0 in x.strides else x
            scale *= get_size(x) // get_size(distinct)
            x = _prepare_full_reduction(backend, distinct)
    x_shape = get_shape(x)
    if not can_broadcast_to(shape, x_shape):
        raise ValueError(f"an array of shape {x_shape} cannot be summed to shape {shape}")
    axis = len(x_shape)  # the axes from here on have been summed, and hold `inner` elements
    inner: cython.Py_ssize_t = 1
    is_last: cython.bint = False
    while not is_last:
        reduced: cython.Py_ssize_t = 1
        while axis and _get_dim(x_shape, axis - 1) == _get_dim(shape, axis - 1, len(x_shape)):
            axis -= 1
            inner *= _get_dim(x_shape, axis)
        while axis and _get_dim(shape, axis - 1, len(x_shape)) == 1:
            axis -= 1
            reduced *= _get_dim(x_shape, axis)
        is_last = get_size(x) == reduced * result_size
        x = _sum_middle_axis(backend, x, reduced, inner, scale if is_last else 1.0, is_small)
    return x


@cython.cfunc
def _sum_middle_axis(
    backend: Backend,
    x: Array,
    reduced: cython.Py_ssize_t,
    inner: cython.Py_ssize_t,
    scale: float,
    is_small: cython.bint,
) -> Array:
    """Return `scale * x.reshape(-1, reduced, inner).sum(1)`, or its transpose if it is a vector."""
    dims = cython.declare(npy_intp[3])
    outer: cython.Py_ssize_t = get_size(x) // (reduced * inner)
    dims[0], dims[1], dims[2] = outer, reduced, inner
    if is_small or is_contiguous(x) or (get_ndim(x) == 2 and reduced in get_shape(x)):
        x = reshape_view(x, make_shape(dims, 3))
    else:
        x = backend.reshape(x, make_shape(dims, 3))
    # If the sum is a vector, so is that of `x.T`. Prefer the smaller inner stride.
    if not is_contiguous(x) and (outer == 1 < inner or inner == 1 < outer):
        reduced_stride = abs(get_stride_from_end(x, 2))
        kept_stride = abs(get_stride_from_end(x, 1 if outer == 1 else 3))
        if reduced_stride and kept_stride and (reduced_stride < kept_stride) == (outer == 1):
            x, outer, inner = reverse_axes(x), inner, outer
    dims[0], dims[1] = outer, inner
    result = backend.empty(make_shape(dims, 2), get_dtype(x))
    backend._sum(x, scale, result)
    return result


@cython.cfunc
@cython.inline
def _get_dim(
    shape: tuple[int, ...], axis: cython.Py_ssize_t, ndim: cython.Py_ssize_t = 0
) -> cython.Py_ssize_t:
    """Return `shape[axis]`, after padding `shape` to `ndim` axes with leading 1s."""
    axis -= max(ndim - len(shape), 0)
    return shape[axis] if axis >= 0 else 1


@cython.cfunc
def _prepare_full_reduction(backend: Backend, x: Array) -> Array:
    """Return an array with the same sum, whose axes are more likely to merge without a copy."""
    if get_ndim(x) != 2:
        sort_keys = [-abs(stride) for stride in x.strides]
        return x.transpose(sorted(range(x.ndim), key=sort_keys.__getitem__))
    if abs(get_stride_from_end(x, 2)) < abs(get_stride_from_end(x, 1)):
        x = reverse_axes(x)
    row_count, column_count = get_shape(x)
    if is_contiguous(x) or row_count == 1 or column_count == 1:
        return x
    if get_size(x) <= 8 * _MAX_SMALL_SIZE:  # a copy costs less than a second pass
        return backend.copy(x)
    if column_count > _MIN_WIDE_ROW:
        return _sum_middle_axis(backend, x, column_count, 1, 1.0, False)
    return _sum_middle_axis(backend, x, row_count, column_count, 1.0, False)
