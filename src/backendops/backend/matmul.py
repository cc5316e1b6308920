"""Matrix products."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.backendops.backend.arguments import (
    check_choice,
    check_real,
    have_same_batch,
    require_broadcast,
    require_min_ndim,
)
from cython.cimports.backendops.backend.arrays import (
    are_conforming,
    count_rows,
    flatten,
    get_dtype,
    get_ndim,
    get_shape,
    get_size,
    is_float32,
    may_overlap,
    replace_last_dim,
    swap_axes,
)
from cython.cimports.backendops.backend.operands import (
    as_float_operands,
    as_matrix,
    as_rows,
    broadcast_to,
)
from cython.cimports.backendops.backend.outputs import (
    can_write_directly,
    copy_to_out,
    get_output_buffer,
)
from cython.cimports.numpy import import_array

from .activation import ACTIVATIONS
from .arguments import Array, broadcast_shapes
from .base import BackendBase
from .precision import PRECISIONS

if TYPE_CHECKING:
    from . import Backend

import_array()


@cython.annotation_typing(False)
class MatmulOps(BackendBase):
    least_rounded = 0
    """Minimum M*N*K for low precision. Smaller GEMM and attention calls run in float32."""

    def addmm_batch(
        self: Backend,
        a: Array,
        b: Array,
        c: Array | None = None,
        *,
        alpha: float = 1.0,
        beta: float = 1.0,
        precision: str = "float32",
        out: Array | None = None,
    ) -> Array:
        """`alpha * a@b + beta * c` over the last two axes. Batch axes and `c` broadcast.

        As in BLAS, `a` and `b` are not read if `alpha` is 0, nor `c` if `beta` is 0. `precision` is
        as in `use_precision`. The result goes into `out` if that is given, so `out=c` accumulates.
        """
        a, b, c = as_float_operands(self, "a b c", (a, b, c), 1)
        alpha, beta = check_real("alpha", alpha), check_real("beta", beta)
        require_min_ndim("a", a, 2)
        require_min_ndim("b", b, 2)
        a_shape, b_shape = get_shape(a), get_shape(b)
        shape = _get_result_shape(a_shape, b_shape)
        c = _check_addend(c, beta, shape)
        compute_backend = select_gemm_backend(self, precision, get_dtype(a), a_shape[-2], b_shape)
        buffer = get_output_buffer(self, out, shape, get_dtype(a), (c,), (a, b))
        if alpha and get_size(a) and get_size(b):
            compute_backend._addmm_batch(a, b, c, alpha, beta, buffer)
        else:
            _write_addend(self, c, beta, None, buffer)
        return copy_to_out(self, buffer, out)

    def gemm(
        self: Backend,
        a: Array,
        b: Array,
        c: Array | None = None,
        *,
        alpha: float = 1.0,
        beta: float = 1.0,
        trans_a: object = False,
        trans_b: object = False,
        activation: str | None = None,
        precision: str = "float32",
        out: Array | None = None,
    ) -> Array:
        """`activation(alpha * a@b + beta * c)`, for a matrix `b` and an `a` of one axis or more.

        `trans_a` and `trans_b` first swap an operand's last two axes. `c` broadcasts to the result.
        `activation` is None or a name that `activate` takes. As in BLAS, `a` and `b` are not read
        if `alpha` is 0, nor `c` if `beta` is 0. `precision` is as in `use_precision`. The result
        goes into `out` if that is given, so `out=c` accumulates.
        """
        a, b, c = as_float_operands(self, "a b c", (a, b, c), 1)
        alpha, beta = check_real("alpha", alpha), check_real("beta", beta)
        if activation is not None:
            check_choice("activation", activation, ACTIVATIONS)
        a, b = _check_left_operand(a, trans_a), check_right_operand(b, trans_b)
        b_shape = get_shape(b)
        shape = _get_result_shape(get_shape(a), b_shape)
        c = _check_addend(c, beta, shape)
        compute_backend = select_gemm_backend(
            self, precision, get_dtype(a), count_rows(shape), b_shape
        )
        out_matrix = buffer = get_output_buffer(self, out, shape, get_dtype(a), (c,), (a, b))
        if not (alpha and get_size(b) and get_size(buffer)):
            _write_addend(self, c, beta, activation, buffer)
            return copy_to_out(self, buffer, out)
        if len(shape) != 2:
            a, c, out_matrix = _merge_leading_axes(self, a, c, buffer)
        if activation is None:
            compute_backend._gemm(a, b, c, alpha, beta, out_matrix)
        else:
            compute_backend._gemm_activate(a, b, c, alpha, beta, activation, out_matrix)
        return copy_to_out(self, buffer, out)

    @abstractmethod
    def _addmm_batch(
        self, a: Array, b: Array, c: Array | None, alpha: float, beta: float, out: Array
    ) -> None:
        """`out = alpha * a@b + beta * c`.

        `a` and `b` have two or more axes, and batch axes that broadcast to `out`'s. `c` is None
        (always so when `beta` is 0), or `out`, or broadcasts to `out`. `alpha` is not 0.
        """

    @abstractmethod
    def _gemm(
        self, a: Array, b: Array, c: Array | None, alpha: float, beta: float, out: Array
    ) -> None:
        """As `_addmm_batch`, for matrices. A transpose arrives as a transposed view."""

    def _at_precision(self: Backend, precision: str) -> Backend:
        """Return a backend whose hooks may cast float32 GEMM operands to "bfloat16" or "int8".

        Low precision is allowed but never required, so `self` is always valid. Otherwise return
        another backend on the same arrays, and cache it, as each low-precision call asks for it. It
        runs that call's hooks, never on float64. "int8" comes only from `prepare_gemm`.
        """
        return self

    def _gemm_activate(
        self: Backend,
        a: Array,
        b: Array,
        c: Array | None,
        alpha: float,
        beta: float,
        activation: str,
        out: Array,
    ) -> None:
        """`_gemm`, then an activation."""
        self._gemm(a, b, c, alpha, beta, out)
        self._activate(out, activation, out)


def call_packed_gemm(
    backend: Backend, compute_backend: Backend, a: Array, state: tuple[Any, ...], out: Array
) -> Array:
    """Run a `PreparedGemm`. `b_prototype` stands in for `b` in the dtype and device checks."""
    packed, b_prototype, b_shape, c, alpha, beta, trans_a, activation = state
    _, a = as_float_operands(backend, "b a", (b_prototype, a))
    a = _check_left_operand(a, trans_a)
    shape = _get_result_shape(get_shape(a), b_shape)
    c = _check_addend(c, beta, shape)
    out_matrix = buffer = get_output_buffer(backend, out, shape, get_dtype(a), (), (a,))
    if alpha and get_size(a) and get_size(buffer):
        if len(shape) != 2:
            a, c, out_matrix = _merge_leading_axes(backend, a, c, buffer)
        compute_backend._packed_gemm(a, packed, c, alpha, beta, activation, out_matrix)
    else:
        _write_addend(backend, c, beta, activation, buffer)
    return copy_to_out(backend, buffer, out)


def check_packed_operand(
    backend: Backend, state: tuple[Any, ...], name: Any, x: Array, is_gradient: cython.bint
) -> Array:
    """Return `x`, the input of a `PreparedGemm` or its result's gradient, as a conforming array."""
    _, b_prototype, b_shape, _, _, _, trans_a, _ = state
    if not are_conforming(backend, (b_prototype, x), 0):
        _, x = as_float_operands(backend, f"layer {name}", (b_prototype, x))
    require_min_ndim(name, x, 1)
    axis = -2 if trans_a and not is_gradient and get_ndim(x) > 1 else -1
    length = b_shape[1 if is_gradient else 0]
    if get_shape(x)[axis] != length:
        raise ValueError(
            f"{name} must have length {length} on axis {axis}, because layer maps {b_shape[0]}"
            f" features to {b_shape[1]}; got shape {x.shape}"
        )
    return x


def accumulate_matmul(
    backend: Backend, total: Array, a: Array, b: Array, alpha: Any, precision: Any = "float32"
) -> Array:
    """`total += alpha * a@b`, or a new array if `total` is None. No operand is converted.

    `total` must be C-contiguous, have the result's shape, and overlap neither `a` nor `b`.
    """
    if not are_conforming(backend, (a, b), 0):
        raise TypeError("a and b must be this backend's arrays, of one float dtype")
    a_shape, b_shape, dtype = get_shape(a), get_shape(b), get_dtype(a)
    batched: cython.bint = len(b_shape) > 2
    if len(b_shape) < 2 or len(a_shape) < 1 + batched:
        raise ValueError(f"cannot multiply arrays of shapes {a_shape} and {b_shape}")
    shape = _get_result_shape(a_shape, b_shape)
    if total is not None and (
        not can_write_directly(backend, total, shape, dtype)
        or may_overlap(backend, total, a)
        or may_overlap(backend, total, b)
    ):
        raise ValueError("total must be C-contiguous and must not overlap a or b")
    row_count = shape[-2] if batched else count_rows(shape)
    compute_backend = select_gemm_backend(backend, precision, dtype, row_count, b_shape)
    out = backend.empty(shape, dtype) if total is None else total
    if not (alpha and get_size(a) and get_size(b)):
        _write_addend(backend, total, 1.0, None, out)
    elif batched:
        compute_backend._addmm_batch(a, b, total, alpha, 1.0, out)
    else:
        out_matrix = as_matrix(backend, out)
        c = None if total is None else out_matrix
        compute_backend._gemm(as_matrix(backend, a), b, c, alpha, 1.0, out_matrix)
    return out


@cython.ccall
def select_backend(
    backend: Backend, precision: Any, dtype: Any, options: tuple[str, ...]
) -> Backend:
    """Return the backend whose hooks compute at `precision`, which must be one of `options`."""
    if check_choice("precision", precision, options) == "float32" or not is_float32(dtype):
        return backend
    return backend._at_precision(precision)


@cython.ccall
def select_gemm_backend(
    backend: Backend,
    precision: Any,
    dtype: Any,
    row_count: cython.Py_ssize_t,
    b_shape: tuple[int, ...],
) -> Backend:
    """`select_backend`, but a GEMM whose M*N*K is below `least_rounded` stays in float32."""
    if check_choice("precision", precision, PRECISIONS) == "float32":
        return backend
    if row_count * b_shape[-2] * b_shape[-1] < backend.least_rounded:
        return backend
    return select_backend(backend, precision, dtype, PRECISIONS)


@cython.cfunc
def _check_left_operand(a: Array, transposed: cython.bint) -> Array:
    require_min_ndim("a", a, 1)
    return swap_axes(a, -1, -2) if transposed and get_ndim(a) > 1 else a


@cython.ccall
def check_right_operand(b: Array, transposed: Any) -> Array:
    if get_ndim(b) != 2:
        raise ValueError(f"b must be a matrix, got shape {b.shape}; addmm_batch takes batches")
    return swap_axes(b, 0, 1) if transposed else b


@cython.cfunc
def _get_result_shape(a_shape: tuple[int, ...], b_shape: tuple[int, ...]) -> tuple[int, ...]:
    if a_shape[-1] != b_shape[-2]:
        raise ValueError(
            f"a must have as many columns as b has rows; after any transposes, a has shape"
            f" {a_shape} and b has shape {b_shape}"
        )
    if len(b_shape) == 2 or have_same_batch(a_shape, b_shape):
        return replace_last_dim(a_shape, b_shape[-1])
    batch = broadcast_shapes("a b", a_shape[:-2], b_shape[:-2], description="batch axes")
    return (*batch, a_shape[-2], b_shape[-1])


@cython.cfunc
def _check_addend(c: Array, beta: float, shape: tuple[int, ...]) -> Array:
    """Return `c` if the GEMM reads it, else None."""
    if c is None:
        return None
    require_broadcast("c", c, shape)
    return c if beta else None


@cython.cfunc
def _merge_leading_axes(backend: Backend, a: Array, c: Array, out: Array) -> tuple[Array, ...]:
    """Return `(a, c, out)` as matrices."""
    out_matrix = as_rows(backend, out)
    if c is out:
        c = out_matrix
    elif c is not None and get_ndim(c) > 1:
        if c.size == c.shape[-1]:
            c = flatten(c)
        else:
            c = backend.reshape(broadcast_to(backend, c, out.shape), out_matrix.shape)
    return as_matrix(backend, a), c, out_matrix


@cython.cfunc
def _write_addend(backend: Backend, c: Array, beta: Any, activation: Any, out: Array) -> None:
    """`out = activation(beta * c)`: the result of a GEMM whose `alpha * a@b` is zero."""
    if not out.size:
        return
    if c is None:
        out.fill(0)
    else:
        backend._mul(c, backend.asarray(beta, out.dtype), out)
    if activation is not None:
        backend._activate(out, activation, out)
