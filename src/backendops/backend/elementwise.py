"""Sums and products of arrays, element by element."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.backendops.backend.arguments import (
    can_broadcast_to,
    require_broadcast,
    require_shape,
)
from cython.cimports.backendops.backend.arrays import (
    get_dtype,
    get_shape,
    get_size,
    has_shape,
    may_overlap,
    set_tuple_item,
)
from cython.cimports.backendops.backend.operands import as_float_operands, as_floats_or_host_scalars
from cython.cimports.backendops.backend.outputs import (
    copy_to_out,
    get_output_buffer,
    require_writable,
)
from cython.cimports.cpython.tuple import PyTuple_New
from cython.cimports.numpy import import_array

from .arguments import Array, broadcast_shapes
from .base import BackendBase
from .dtypes import ignore_float_errors
from .reduction import MAX_BROADCAST_GRAD_SIZE, sum_to_shape

if TYPE_CHECKING:
    from . import Backend

import_array()

_MIN_BLOCK_ROWS = 16  # so that a block's sum is much smaller than the block


@cython.annotation_typing(False)
class ElementwiseOps(BackendBase):
    def add(self, a: Array, b: Array, *, out: Array | None = None) -> Array:
        """`a + b`, broadcast. The result goes into `out` if that is given."""
        return _call_binary_hook(self, self._add, a, b, out)

    def accumulate(self, total: Array, x: Array) -> Array:
        """`total += x`, where `total` may be a strided view. Returns `total`."""
        conforming, x = as_float_operands(self, "total x", (total, x))
        shape = get_shape(conforming)
        require_writable(self, "total", total, shape, get_dtype(x))
        require_broadcast("x", x, shape)
        if conforming is not total or may_overlap(self, total, x):
            return self.add(conforming, x, out=total)
        if get_size(total):
            self._add(total, x, total)
        return total

    def mul(self, a: Array, b: Array, *, out: Array | None = None) -> Array:
        """`a * b`, broadcast. The result goes into `out` if that is given."""
        return _call_binary_hook(self, self._mul, a, b, out)

    def divide(self, a: Array, b: Array, *, out: Array | None = None) -> Array:
        """`a / b`, broadcast and correctly rounded. It goes into `out` if that is given."""
        return _call_binary_hook(self, self._divide, a, b, out)

    def mul_grad(self: Backend, dy: Array, a: Array, b: Array) -> tuple[Array, ...]:
        """Returns `(da, db)` in the operands' shapes, given the gradient `dy` of `mul(a, b)`."""
        return _call_grad_hook(self, self._mul_grad, "dy a b", (dy, a, b))

    def mul_mul_add(
        self, a: Array, b: Array, c: Array, d: Array, *, out: Array | None = None
    ) -> Array:
        """`a*b + c*d`, broadcast. The result goes into `out` if that is given."""
        a, b, c, d = operands = as_floats_or_host_scalars(self, "a b c d", (a, b, c, d))
        buffer = get_output_buffer(
            self, out, _get_result_shape("a b c d", operands), get_dtype(a), operands
        )
        if get_size(buffer):
            self._mul_mul_add(a, b, c, d, buffer)
        return copy_to_out(self, buffer, out)

    def mul_mul_add_grad(
        self: Backend, dy: Array, a: Array, b: Array, c: Array, d: Array
    ) -> tuple[Array, ...]:
        """Returns `(da, db, dc, dd)` in the operands' shapes, given the result's gradient `dy`."""
        return _call_grad_hook(self, self._mul_mul_add_grad, "dy a b c d", (dy, a, b, c, d))

    @abstractmethod
    def _mul(self, a: Array, b: Array, out: Array) -> None:
        """`out = a * b`. The inputs broadcast to `out`, and either may be `out`."""

    @abstractmethod
    def _mul_mul_add(self, a: Array, b: Array, c: Array, d: Array, out: Array) -> None:
        """`out = a*b + c*d`. The inputs broadcast to `out`, and any may be `out`."""

    @ignore_float_errors
    def _add(self, a: Array, b: Array, out: Array) -> None:
        """`out = a + b`, as `_mul`, but `out` has any strides."""
        self.xp.add(a, b, out=out)

    @ignore_float_errors
    def _divide(self, a: Array, b: Array, out: Array) -> None:
        """`out = a / b`, as `_mul`."""
        self.xp.divide(a, b, out=out)

    def _mul_grad(self, dy: Array, a: Array, b: Array, da: Array, db: Array) -> None:
        """Fill `da` and `db`, which have `dy`'s shape."""
        self._mul(dy, b, da)
        self._mul(dy, a, db)

    def _mul_mul_add_grad(
        self,
        dy: Array,
        a: Array,
        b: Array,
        c: Array,
        d: Array,
        da: Array,
        db: Array,
        dc: Array,
        dd: Array,
    ) -> None:
        """Fill `da` to `dd`, which have `dy`'s shape."""
        self._mul_grad(dy, a, b, da, db)
        self._mul_grad(dy, c, d, dc, dd)


@cython.cfunc
def _call_binary_hook(backend: BackendBase, hook: Any, a: Array, b: Array, out: Array) -> Array:
    """Validate the operands of `hook(a, b, out)`, which broadcast, and call it."""
    a, b = operands = as_floats_or_host_scalars(backend, "a b", (a, b))
    buffer = get_output_buffer(
        backend, out, _get_result_shape("a b", operands), get_dtype(a), operands
    )
    if get_size(buffer):
        hook(a, b, buffer)
    return copy_to_out(backend, buffer, out)


@cython.cfunc
def _call_grad_hook(
    backend: Backend, hook: Any, names: str, arrays: tuple[Array, ...]
) -> tuple[Array, ...]:
    """Call `hook(dy, *operands, *grads)`, and sum each gradient to its operand's shape."""
    arrays = as_float_operands(backend, names, arrays)
    dy = arrays[0]
    shape, dtype = get_shape(dy), get_dtype(dy)
    same_shapes: cython.bint = True
    for x in arrays:
        same_shapes &= has_shape(x, shape)
    if not same_shapes:
        require_shape("dy", dy, _get_result_shape(names.removeprefix("dy "), arrays[1:]))
        if get_size(dy) > MAX_BROADCAST_GRAD_SIZE:
            return _call_grad_hook_in_blocks(backend, hook, dy, arrays[1:])
    operand_count: cython.Py_ssize_t = len(arrays) - 1
    grads: tuple[Array, ...] = PyTuple_New(operand_count)
    allocate = backend.empty
    for index in range(operand_count):
        set_tuple_item(grads, index, allocate(shape, dtype))
    if get_size(dy):
        hook(*(arrays + grads))
    if same_shapes:
        return grads
    return tuple(
        [sum_to_shape(backend, grads[i], get_shape(arrays[i + 1])) for i in range(operand_count)]
    )


def _call_grad_hook_in_blocks(
    backend: Backend, hook: Any, dy: Array, operands: tuple[Array, ...]
) -> tuple[Array, ...]:
    """Work on blocks of rows, so that a broadcast operand's gradient is never fully expanded."""
    axis = [size > 1 for size in dy.shape].index(True)
    block_rows = max(_MIN_BLOCK_ROWS, MAX_BROADCAST_GRAD_SIZE * dy.shape[axis] // dy.size)
    arrays = [x[(None,) * (dy.ndim - x.ndim) + (...,)] for x in operands]  # with dy.ndim axes
    full_grads = [
        backend.empty(dy.shape, dy.dtype) if x.size == dy.size else None for x in operands
    ]
    partial_sums: list[list[Array]] = [[] for _ in operands]
    for start in range(0, dy.shape[axis], block_rows):
        block = (slice(None),) * axis + (slice(start, start + block_rows),)
        inputs = [x[block] if x.shape[axis] > 1 else x for x in arrays]
        grads = [
            backend.empty(dy[block].shape, dy.dtype) if x is None else x[block] for x in full_grads
        ]
        hook(dy[block], *inputs, *grads)
        for index, x in enumerate(inputs):
            if full_grads[index] is None:
                partial_sums[index].append(sum_to_shape(backend, grads[index], x.shape))
        grads.clear()  # free this block before allocating the next
    return tuple(
        [
            sum_to_shape(backend, backend.concat(sums, axis) if sums else grad, x.shape)
            for x, grad, sums in zip(operands, full_grads, partial_sums, strict=True)
        ]
    )


@cython.cfunc
def _get_result_shape(names: str, operands: tuple[Array, ...]) -> tuple[int, ...]:
    shape: tuple[int, ...] = get_shape(operands[0])
    index: cython.Py_ssize_t
    for index in range(1, len(operands)):
        x = operands[index]
        if not (has_shape(x, shape) or can_broadcast_to(get_shape(x), shape)):
            return broadcast_shapes(names, *[operand.shape for operand in operands])
    return shape
