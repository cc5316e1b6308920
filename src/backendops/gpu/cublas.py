"""GEMM through cuBLAS's classic API, for batches and for matrices of any size and layout.

cuBLAS is column-major, so it computes `out.T = b.T @ a.T`: b comes first in every call.
"""

import math
from typing import NamedTuple

import numpy as np

from ..backend import Array, Shape
from . import kernels, layout
from .dtypes import ARRAY_DTYPES, VECTOR_BYTES
from .layout import Geometry
from .operands import DeviceArrays

INT_MAX = 2**31 - 1  # the limit on sizes and leading dimensions
_MAX_BATCH = 65535  # the limit on gridDim.z, which some cuBLAS kernels use for the batch


class BlasLayout(NamedTuple):
    """The arguments with which cuBLAS reads a matrix in place."""

    transposed: int
    leading_dim: int


class BatchLayout(NamedTuple):
    matrix_count: int
    strides: tuple[int, ...] | None
    """The batch strides of a, b and out in elements, or None unless each has just one."""
    axes: bytes
    alignment: int
    """The greatest common divisor of all batch strides, in bytes."""


def run_gemm(
    backend: DeviceArrays, tf32: bool, a: Array, b: Array, alpha: float, beta: float, out: Array
) -> None:
    """Compute `out = alpha * a@b + beta * out`, where `out` has contiguous rows."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    if max(m, k, n) > INT_MAX:
        _run_split_gemm(backend, tf32, a, b, alpha, beta, out)
        return
    a, (a_transposed, lda) = as_blas_operand(backend, a)
    b, (b_transposed, ldb) = as_blas_operand(backend, b)
    dtype = ARRAY_DTYPES[out.dtype]
    sizes = b_transposed, a_transposed, n, m, k
    ldc = out.strides[-2] // dtype.itemsize if m > 1 else n
    a_ptr, b_ptr, out_ptr = a.data.ptr, b.data.ptr, out.data.ptr

    def call_cublas(suffix: str, tf32: bool, inputs: Shape, output: Shape) -> None:
        backend.cuda.call_gemm(suffix, dtype, tf32, sizes, alpha, inputs, beta, output)

    if out.size == m * n:
        call_cublas("", tf32, (b_ptr, ldb, a_ptr, lda), (out_ptr, ldc))
        return
    geometries = tuple((x.shape[:-2], x.strides[:-2]) for x in (a, b, out))
    batch = _get_batch_layout(dtype.itemsize, geometries)
    count = batch.matrix_count
    if batch.strides and count <= _MAX_BATCH:
        a_stride, b_stride, out_stride = batch.strides
        inputs = b_ptr, ldb, b_stride, a_ptr, lda, a_stride
        call_cublas("StridedBatched", tf32, inputs, (out_ptr, ldc, out_stride, count))
        return

    # Broadcast matrices, and heads split out of rows, are read in place through pointer arrays.
    pointers = backend.empty((3, count), np.int64)
    backend.launcher.launch_1d(
        kernels.FILL_BATCH_POINTERS, "", count, count, batch.axes, a_ptr, b_ptr, out_ptr, pointers
    )
    # cuBLAS cannot inspect these pointers, and its TF32 kernels assume that they are aligned.
    tf32 = tf32 and not (a_ptr | b_ptr | out_ptr | batch.alignment) % VECTOR_BYTES
    for first in range(0, count, _MAX_BATCH):
        a_ptrs, b_ptrs, out_ptrs = (pointers.data.ptr + 8 * (i * count + first) for i in range(3))
        output = out_ptrs, ldc, min(count - first, _MAX_BATCH)
        call_cublas("Batched", tf32, (b_ptrs, ldb, a_ptrs, lda), output)


def _run_split_gemm(
    backend: DeviceArrays, tf32: bool, a: Array, b: Array, alpha: float, beta: float, out: Array
) -> None:
    """Halve a GEMM that exceeds INT_MAX. M is split before N, because ldc has the same limit."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    if k > INT_MAX:
        first, second = _split_in_half(k)
        run_gemm(backend, tf32, a[..., first], b[..., first, :], alpha, beta, out)
        run_gemm(backend, tf32, a[..., second], b[..., second, :], alpha, 1.0, out)
    elif m > 1:
        for half in _split_in_half(m):
            run_gemm(backend, tf32, a[..., half, :], b, alpha, beta, out[..., half, :])
    else:
        for half in _split_in_half(n):
            run_gemm(backend, tf32, a, b[..., half], alpha, beta, out[..., half])


def as_blas_operand(backend: DeviceArrays, x: Array) -> tuple[Array, BlasLayout]:
    """Return `x` and its layout, or a contiguous copy if cuBLAS cannot read `x` in place."""
    blas_layout = get_blas_layout(x.shape[-2:], x.strides[-2:], x.itemsize)
    return (x, blas_layout) if blas_layout else (backend.copy(x), BlasLayout(0, x.shape[-1]))


def get_blas_layout(shape: Shape, strides: Shape, itemsize: int) -> BlasLayout | None:
    """Return None for a matrix that cuBLAS cannot read in place. `strides` are in bytes."""
    (rows, columns), (row_stride, column_stride) = shape, strides
    for transposed, outer_size, inner_size, outer_stride, inner_stride in (
        (0, rows, columns, row_stride, column_stride),
        (1, columns, rows, column_stride, row_stride),
    ):
        leading_dim = outer_stride // itemsize if outer_size > 1 else inner_size
        if (inner_stride == itemsize or inner_size == 1) and inner_size <= leading_dim <= INT_MAX:
            return BlasLayout(transposed, leading_dim)
    return None


def _split_in_half(size: int) -> tuple[slice, slice]:
    return slice(size // 2), slice(size // 2, size)


@layout.memoize
def _get_batch_layout(itemsize: int, operands: tuple[Geometry, ...]) -> BatchLayout:
    shape = operands[-1][0]
    axes = layout.merge_axes(shape, operands, 1)
    # The cuBLAS manual does not guarantee support for a zero or negative batch stride.
    is_uniform = len(axes) == 1 and min(axes[0][1]) > 0
    return BatchLayout(
        math.prod(shape),
        tuple(stride // itemsize for stride in axes[0][1]) if is_uniform else None,
        layout.pack_axes(axes, len(operands)),
        math.gcd(*(stride for _, strides in axes for stride in strides)),
    )
