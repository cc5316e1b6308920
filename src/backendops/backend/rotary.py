"""Rotary position embeddings."""

from __future__ import annotations

from typing import TYPE_CHECKING

import cython
from cython.cimports.backendops.backend.arguments import can_broadcast_to, get_halved_shape
from cython.cimports.backendops.backend.arrays import (
    get_dtype,
    get_shape,
    get_size,
    has_contiguous_rows,
    swap_axes,
)
from cython.cimports.backendops.backend.operands import (
    as_float_operands,
    broadcast_to,
    has_split_heads,
)
from cython.cimports.backendops.backend.outputs import copy_to_out, get_output_buffer
from cython.cimports.numpy import import_array

from .arguments import Array
from .base import BackendBase
from .dtypes import ignore_float_errors

if TYPE_CHECKING:
    from . import Backend

import_array()


@cython.annotation_typing(False)
class RotaryOps(BackendBase):
    def rotary(
        self: Backend,
        x: Array,
        cos: Array,
        sin: Array,
        *,
        interleaved: bool = False,
        out: Array | None = None,
    ) -> Array:
        """Rotate each pair `(a, b)` of the last axis into `(a*cos - b*sin, b*cos + a*sin)`.

        A pair is `(i, i + dim/2)`, or `(2i, 2i + 1)` if `interleaved`. `cos` and `sin` broadcast to
        `(..., dim/2)`. Without `out`, the result may have any layout.
        """
        return _rotate(self, x, cos, sin, interleaved, False, out)

    def rotary_grad(
        self: Backend,
        dy: Array,
        cos: Array,
        sin: Array,
        *,
        interleaved: bool = False,
        out: Array | None = None,
    ) -> Array:
        """The gradient of `rotary` for `x`, which is `dy` rotated by the opposite angle.

        The other arguments are those of `rotary`.
        """
        return _rotate(self, dy, cos, sin, interleaved, True, out)

    @ignore_float_errors
    def _rotary(
        self, x: Array, cos: Array, sin: Array, interleaved: bool, inverse: bool, out: Array
    ) -> None:
        """`out = rotary(x)`, with `sin` negated if `inverse`. `x` may be `out`.

        `cos` and `sin` are views in the shape `(..., dim/2)`. All three inputs have a contiguous
        last axis, and any other strides.
        """
        half = x.shape[-1] // 2
        first = ..., slice(0, None, 2) if interleaved else slice(half)
        second = ..., slice(1, None, 2) if interleaved else slice(half, None)
        if inverse:  # exchanging the members of a pair reverses the rotation
            first, second = second, first
        a, b = x[first], x[second]
        out[first], out[second] = a * cos - b * sin, b * cos + a * sin


@cython.cfunc
def _rotate(
    backend: Backend,
    x: Array,
    cos: Array,
    sin: Array,
    interleaved: cython.bint,
    inverse: cython.bint,
    out: Array,
) -> Array:
    x, cos, sin = as_float_operands(
        backend, "dy cos sin" if inverse else "x cos sin", (x, cos, sin)
    )
    angle_shape = get_halved_shape("dy" if inverse else "x", x)
    cos = _broadcast_angles(backend, "cos", cos, angle_shape)
    sin = _broadcast_angles(backend, "sin", sin, angle_shape)
    split_heads: cython.bint = out is None and has_split_heads(x)
    if split_heads:
        x, cos, sin = swap_axes(x, -2, -3), swap_axes(cos, -2, -3), swap_axes(sin, -2, -3)
    buffer = get_output_buffer(backend, out, get_shape(x), get_dtype(x), (x,), (cos, sin))
    if get_size(buffer):
        rows = x if has_contiguous_rows(x) else backend.copy(x)
        backend._rotary(rows, cos, sin, interleaved, inverse, buffer)
    return swap_axes(buffer, -2, -3) if split_heads else copy_to_out(backend, buffer, out)


@cython.cfunc
def _broadcast_angles(backend: Backend, name: str, x: Array, angle_shape: tuple[int, ...]) -> Array:
    """Return `cos` or `sin` as a view of `angle_shape` whose last axis is contiguous."""
    shape = get_shape(x)
    if not can_broadcast_to(shape, angle_shape):
        raise ValueError(
            f"{name} must broadcast to {angle_shape}, with one angle for each pair,"
            f" got shape {shape}"
        )
    if angle_shape[-1] > 1 and not (shape and shape[-1] != 1 and has_contiguous_rows(x)):
        x = backend.copy(broadcast_to(backend, x, shape[:-1] + angle_shape[-1:]))
    return broadcast_to(backend, x, angle_shape)
