"""Softmax."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import cython
from cython.cimports.backendops.backend.arguments import normalize_axis, require_shape
from cython.cimports.backendops.backend.arrays import get_dtype, get_ndim, get_shape, get_size
from cython.cimports.backendops.backend.operands import as_float_operands, as_rows
from cython.cimports.backendops.backend.outputs import copy_to_out, get_output_buffer
from cython.cimports.numpy import import_array

from .arguments import Array
from .base import BackendBase
from .dtypes import FLOAT64, ignore_float_errors

import_array()


@cython.annotation_typing(False)
class SoftmaxOps(BackendBase):
    def softmax(self, x: Array, axis: int = -1, *, out: Array | None = None) -> Array:
        """`exp(x)`, scaled to sum to 1 along `axis`. It goes into `out` if that is given."""
        (x,) = operands = as_float_operands(self, "x", (x,))
        axis_index = normalize_axis("axis", axis, get_ndim(x))
        buffer = get_output_buffer(self, out, get_shape(x), get_dtype(x), (), operands)
        if get_size(x) and axis_index == get_ndim(x) - 1:
            self._softmax(as_rows(self, x), as_rows(self, buffer))
        elif get_size(x):
            self._softmax_along(x, axis_index, buffer)
        return copy_to_out(self, buffer, out)

    def softmax_grad(
        self, dy: Array, y: Array, axis: int = -1, *, out: Array | None = None
    ) -> Array:
        """The gradient of `softmax` along `axis`, given its result `y` and that result's gradient.

        The result goes into `out` if that is given.
        """
        dy, y = operands = as_float_operands(self, "dy y", (dy, y))
        shape = get_shape(y)
        require_shape("dy", dy, shape)
        axis_index = normalize_axis("axis", axis, len(shape))
        buffer = get_output_buffer(self, out, shape, get_dtype(y), (), operands)
        if get_size(y) and axis_index == len(shape) - 1:
            self._softmax_grad(as_rows(self, dy), as_rows(self, y), as_rows(self, buffer))
        elif get_size(y):
            self._softmax_grad_along(dy, y, axis_index, buffer)
        return copy_to_out(self, buffer, out)

    def _softmax_along(self, x: Array, axis: int, out: Array) -> None:
        """Softmax along an axis that is not the last."""
        _apply_along_axis(self, self._softmax, (x,), axis, out)

    def _softmax_grad_along(self, dy: Array, y: Array, axis: int, out: Array) -> None:
        """The gradient of `_softmax_along`."""
        _apply_along_axis(self, self._softmax_grad, (dy, y), axis, out)

    @ignore_float_errors
    def _softmax(self, x: Array, out: Array) -> None:
        """Softmax of each row of a matrix whose rows are contiguous."""
        exponentials = self.xp.exp(x - x.max(axis=1, keepdims=True))
        out[...] = exponentials / exponentials.sum(axis=1, keepdims=True, dtype=FLOAT64)

    @ignore_float_errors
    def _softmax_grad(self, dy: Array, y: Array, out: Array) -> None:
        """`out = y * (dy - sum(dy * y))` on each row."""
        out[...] = y * (dy - (dy * y).sum(axis=1, keepdims=True, dtype=FLOAT64))


def _apply_along_axis(
    backend: BackendBase,
    hook: Callable[..., None],
    operands: Sequence[Array],
    axis: cython.Py_ssize_t,
    out: Array,
) -> None:
    """Apply a row-wise `hook` along `axis`, through transposed copies."""
    result = backend.empty(out.swapaxes(axis, -1).shape, out.dtype)
    hook(*[as_rows(backend, x.swapaxes(axis, -1)) for x in operands], as_rows(backend, result))
    backend._copy(result.swapaxes(axis, -1), out)
