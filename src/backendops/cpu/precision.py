"""The `cpu` hooks that compute in bfloat16 or int8."""

from operator import attrgetter
from typing import Any

import numpy as np

from ..backend import Array, Shape
from ..backend.prepared import SLICE_ALIGNMENT, RoundedWeights
from ..imports import import_lazily
from . import kernels
from .isa import select_gemm_build
from .matmul import MatmulHooks
from .prepared import index_panels


class LowPrecisionHooks(MatmulHooks):
    """Prepared GEMMs, on the kernel module that is named after `precision`."""

    precision: str

    def __init__(self, isa: str | None = None, *, matmul: str | None = None) -> None:
        super().__init__(isa, matmul=matmul)
        self.build = select_gemm_build(self.isa, self.precision)
        self._gemm_kernel = import_lazily(f"{kernels.__name__}.{self.build}.{self.precision}")

    def _pack(self, b: Array) -> Array:
        return self._gemm_kernel.pack_panels(b)

    def _pack_transposed(self, packed: Array, shape: Shape) -> Array:
        return self._gemm_kernel.transpose_panels(packed, *shape)

    def _index_packed(self, packed: Array, shape: Shape, rows: slice, columns: Any) -> Array:
        return index_panels(packed, self._gemm_kernel.count_lanes(SLICE_ALIGNMENT), rows, columns)

    # As with a KernelHook, no Python frame precedes the kernel.
    _packed_gemm: Any = property(attrgetter("_gemm_kernel.packed_gemm"))


class Int8Hooks(LowPrecisionHooks):
    precision = "int8"

    def _unpack(self, packed: Array, shape: Shape) -> RoundedWeights:
        k, n = shape
        group_size = self._gemm_kernel.GROUP_SIZE
        # A group is `group_size / 4` lanes of four quantized values each, then a float32 scale.
        groups = _get_lanes_by_column(packed, n).reshape(-1, group_size // 4 + 1, n)
        lanes, scales = groups[:, :-1], groups[:, -1]
        values = np.concatenate([(lanes >> 8 * byte).astype(np.uint8) for byte in range(4)], 1)
        values = (values ^ self._gemm_kernel.ZERO_POINT).view(np.int8).reshape(-1, n)
        return RoundedWeights(values[:k], scales.copy().view(np.float32), group_size)

    def _pack_low_precision(self, weights: RoundedWeights) -> Any:
        if (weights.format_name, weights.group_size) == ("int8", self._gemm_kernel.GROUP_SIZE):
            return self._gemm_kernel.pack_quantized(weights.values, weights.scales)
        return super()._pack_low_precision(weights)


class Bfloat16Hooks(LowPrecisionHooks):
    precision = "bfloat16"

    def __init__(self, isa: str | None = None, *, matmul: str | None = None) -> None:
        super().__init__(isa, matmul=matmul)
        # Without a bfloat16 instruction, only prepared weights are faster than in float32.
        has_instruction = self.build != self.isa
        self._casts_operands = has_instruction and self._blas.method != "blas"
        if has_instruction:
            self._bfloat16_gemm = self._gemm_kernel.gemm_interface

    def _gemm(
        self, a: Array, b: Array, c: Array | None, alpha: float, beta: float, out: Array
    ) -> None:
        if self._casts_operands and self._gemm_kernel.is_profitable(a, b, out):
            self._gemm_kernel.gemm(a, b, c, alpha, beta, None, out)
        else:
            super()._gemm(a, b, c, alpha, beta, out)

    _addmm_batch = _gemm

    def _gemm_activate(
        self,
        a: Array,
        b: Array,
        c: Array | None,
        alpha: float,
        beta: float,
        activation: str,
        out: Array,
    ) -> None:
        if self._casts_operands and self._gemm_kernel.is_profitable(a, b, out):
            self._gemm_kernel.gemm(a, b, c, alpha, beta, activation, out)
        else:
            super()._gemm_activate(a, b, c, alpha, beta, activation, out)

    def _unpack(self, packed: Array, shape: Shape) -> RoundedWeights:
        k, n = shape
        lanes = _get_lanes_by_column(packed, n)  # each holds two consecutive values of a column
        values = np.stack([lanes.astype(np.uint16), (lanes >> 16).astype(np.uint16)], axis=1)
        return RoundedWeights(values.reshape(-1, n)[:k])

    def _pack_low_precision(self, weights: RoundedWeights) -> Any:
        if weights.format_name == "bfloat16":
            return self._gemm_kernel.pack_bits(weights.values)
        return super()._pack_low_precision(weights)


def _get_lanes_by_column(packed: Array, column_count: int) -> Array:
    """Convert `(panels, lanes, NR)` micro-panels to a uint32 `(lanes, column_count)` matrix."""
    lanes = packed.view(np.uint32).transpose(1, 0, 2).reshape(packed.shape[1], -1)
    return lanes[:, :column_count]
