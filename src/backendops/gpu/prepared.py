"""Prepared GEMMs, with the weights stored in bfloat16 or int8.

A few rows, or a small GEMM, take the GEMV of kernels/prepared.cu, which reads the weights in their
stored format. The rest, and gradients, take cuBLASLt. Both multiply the same bfloat16 values.
"""

from typing import Any, NamedTuple

import numpy as np

from ..backend import ACTIVATIONS, Array, Shape
from ..backend.prepared import RoundedWeights
from ..backend.recording import get_recording
from . import kernels
from .cublas import INT_MAX
from .dtypes import BFLOAT16, FLOAT32, VECTOR_BYTES
from .launcher import choose_vector_width
from .layout import ceil_div
from .matmul import Matmul, run_gemm, to_bfloat16

# These mirror kernels/prepared.cu.
_GROUP_SIZE = 64
_TILE_ROWS, _TILE_COLUMNS = 8, 16
_MAX_WARPS = 12
_VECTORS_PER_ITERATION = 8  # of one weight row, in one warp

_WARPS_PER_SM = 24  # as many as fit, which keeps 48 KiB of loads in flight
_MIN_WARPS = 4

# Up to this M*N*K, as in an LSTM's step, the GEMV takes any number of rows: its reads from L2 cost
# less than the launch that converts them for cuBLASLt.
_MAX_LAUNCH_BOUND_MULTIPLY_ADDS = 1 << 25


class _WeightFormat(NamedTuple):
    vector_type: str
    """Its struct in kernels/prepared.cu."""
    k_alignment: int
    max_gemv_rows: int
    """The GEMV reads the weights from L2 again for every _TILE_ROWS rows. The limit is higher for
    int8, as cuBLASLt needs a dequantized copy."""


_FORMATS = {
    "bfloat16": _WeightFormat("Bfloat16Vector", BFLOAT16.vector_width, 16),
    "int8": _WeightFormat("Int8Vector", _GROUP_SIZE, 32),
}


class PackedWeights(NamedTuple):
    """A `(K, N)` matrix on the device, in the layout that kernels/prepared.cu describes."""

    format_name: str
    values: Array
    scales: Array | None = None
    is_transposed: bool = False
    """Whether it stands for the transpose of that matrix."""


class Prepared(Matmul):
    weight_format: str | None = None
    """The format in which `_pack` stores float32 weights, or None to keep their dtype."""

    def _pack(self, b: Array) -> Any:
        if self.weight_format is None or b.dtype != FLOAT32.storage:
            return super()._pack(b)
        if self.weight_format == "int8":
            return _quantize(self, b)
        rows = b.T if b.T._c_contiguous else self.copy(b.T)
        return PackedWeights("bfloat16", to_bfloat16(self, rows))

    def _unpack(self, packed: Any, shape: Shape) -> Array:
        if type(packed) is not PackedWeights:
            return super()._unpack(packed, shape)
        values = self.to_numpy(packed.values)[:, : shape[0]].T
        if packed.scales is None:
            return RoundedWeights(values)
        return RoundedWeights(values, self.to_numpy(packed.scales), _GROUP_SIZE)

    def _pack_low_precision(self, weights: RoundedWeights) -> Any:
        name, (values, scales, group_size) = weights.format_name, weights
        if name != self.weight_format or (scales is not None and group_size != _GROUP_SIZE):
            return super()._pack_low_precision(weights)
        padding = (0, 0), (0, -len(values) % _FORMATS[name].k_alignment)
        values = self._from_host(np.ascontiguousarray(np.pad(values.T, padding)))
        if scales is not None:
            scales = self._from_host(np.ascontiguousarray(scales))
        return PackedWeights(name, values, scales)

    def _pack_transposed(self, packed: Any, shape: Shape) -> Any:
        """A transpose is a flag in cuBLASLt, so this shares the memory of `packed`."""
        if type(packed) is PackedWeights:
            return packed._replace(is_transposed=True)
        if type(self)._pack is Prepared._pack:  # a subclass may have its own layout
            return packed.T
        return super()._pack_transposed(packed, shape)

    def _packed_gemm(
        self,
        a: Array,
        packed: Any,
        c: Array | None,
        alpha: float,
        beta: float,
        activation: str | None,
        out: Array,
    ) -> None:
        is_low_precision = type(packed) is PackedWeights
        if recording := get_recording():
            recording.retain(*((packed.values, packed.scales) if is_low_precision else (packed,)))
        if not is_low_precision:
            super()._packed_gemm(a, packed, c, alpha, beta, activation, out)
        elif _is_gemv_faster(packed, *a.shape):
            _launch_gemv(self, a, packed, c, alpha, beta, activation, out)
        else:
            b = _dequantize(self, packed)
            b = b[:, : out.shape[1]] if packed.is_transposed else b[:, : a.shape[1]].T
            run_gemm(self, to_bfloat16(self, a), b, c, alpha, beta, activation, out)


def _is_gemv_faster(packed: PackedWeights, m: int, k: int) -> bool:
    if packed.is_transposed or k > INT_MAX:
        return False
    is_launch_bound = m * packed.values.size <= _MAX_LAUNCH_BOUND_MULTIPLY_ADDS
    return is_launch_bound or m <= _FORMATS[packed.format_name].max_gemv_rows


def _count_vectors_per_row(values: Array) -> int:
    return ceil_div(values.shape[1] * values.itemsize, VECTOR_BYTES)


def _quantize(backend: Matmul, b: Array) -> PackedWeights:
    k, n = b.shape
    group_count = ceil_div(k, _GROUP_SIZE)
    values = backend.empty((n, group_count * _GROUP_SIZE), np.int8)
    scales = backend.empty((group_count, n), FLOAT32.storage)
    backend.launcher.launch_1d(
        kernels.QUANTIZE_INT8,
        "",
        scales.size,
        *(k, n, b, *(stride // FLOAT32.itemsize for stride in b.strides)),
        *(values, _count_vectors_per_row(values), scales),
    )
    return PackedWeights("int8", values, scales)


def _dequantize(backend: Matmul, packed: PackedWeights) -> Array:
    """Return `packed.values` in bfloat16."""
    _, values, scales, _ = packed
    if scales is None:
        return values
    out = backend.empty(values.shape, BFLOAT16.storage)
    backend.launcher.launch_1d(
        kernels.DEQUANTIZE_INT8,
        "",
        values.size // VECTOR_BYTES,
        *(len(values), values, _count_vectors_per_row(values), scales, out),
    )
    return out


def _launch_gemv(
    backend: Matmul,
    a: Array,
    packed: PackedWeights,
    c: Array | None,
    alpha: float,
    beta: float,
    activation: str | None,
    out: Array,
) -> None:
    (m, n), k, itemsize = out.shape, a.shape[1], FLOAT32.itemsize
    if a.strides[1] != itemsize:
        a = backend.copy(a)
    row_stride = a.strides[0] if m > 1 else 0
    vector_width = choose_vector_width(a.data.ptr | row_stride | k * itemsize, FLOAT32)
    c_strides = [0, 0]
    if c is not None:
        for axis in range(-c.ndim, 0):
            c_strides[axis] = c.strides[axis] // itemsize if c.shape[axis] > 1 else 0
    column_tiles = ceil_div(n, _TILE_COLUMNS)
    vectors_per_row = _count_vectors_per_row(packed.values)
    # The warp count fixes the order of the sums. It does not depend on `m`, so neither does a row.
    warp_count = min(
        max(_WARPS_PER_SM * backend.launcher.get_sm_count() // column_tiles, _MIN_WARPS),
        ceil_div(vectors_per_row, _VECTORS_PER_ITERATION),
        _MAX_WARPS,
    )
    backend.launcher.launch(
        kernels.GEMV,
        f"{_FORMATS[packed.format_name].vector_type}, {vector_width}",
        (column_tiles * ceil_div(m, _TILE_ROWS),),
        (32, warp_count),
        *(m, n, k, a, row_stride // itemsize, packed.values, vectors_per_row, packed.scales),
        *(c, *c_strides, alpha, beta, ACTIVATIONS.index(activation) if activation else -1, out),
    )
