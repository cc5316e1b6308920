"""The `cpu` hooks for GEMMs with prepacked float32 or float64 weights."""

from typing import Any

import numpy as np

from ..backend import Array, Shape
from ..backend.prepared import SLICE_ALIGNMENT, PreparedGemmOps
from ..backend.signatures import restore_default_hook
from . import kernels
from .base import CpuBase
from .kernel_hook import KernelHook


class PreparedHooks(CpuBase):
    _kernels = kernels  # for the stubs: mypy does not inherit a module alias

    def __init_subclass__(cls, **options: Any) -> None:
        """Give a subclass with its own `_pack` the defaults of the hooks that read micro-panels."""
        super().__init_subclass__(**options)
        for name in "_pack_transposed", "_index_packed":
            restore_default_hook(cls, PreparedGemmOps, name, "_pack")

    def _pack(self, b: Array) -> Array:
        return self._kernels.matmul.pack_panels(b)

    def _unpack(self, packed: Array, shape: Shape) -> Array:
        return packed.transpose(1, 0, 2).reshape(shape[0], -1)[:, : shape[1]]

    def _pack_transposed(self, packed: Array, shape: Shape) -> Array:
        return self._kernels.matmul.transpose_panels(packed, *shape)

    def _index_packed(self, packed: Array, shape: Shape, rows: slice, columns: Any) -> Array:
        return index_panels(packed, SLICE_ALIGNMENT, rows, columns)

    _packed_gemm = KernelHook("matmul.packed_gemm")


def index_panels(panels: Array, aligned_lanes: int, rows: slice, columns: Any) -> Array:
    """`_index_packed` on `(panel count, lanes, NR)` micro-panels.

    SLICE_ALIGNMENT rows of the matrix take `aligned_lanes` lanes.
    """
    start, stop = (-(-x // SLICE_ALIGNMENT) * aligned_lanes for x in (rows.start, rows.stop))
    panels, width = panels[:, start:stop], panels.shape[2]
    if isinstance(columns, slice):
        return panels[columns.start // width : -(-columns.stop // width)]
    panel_indices, offsets = np.divmod(
        np.resize(columns, (-(-len(columns) // width), width)), width
    )
    return panels[panel_indices, :, offsets].transpose(0, 2, 1).copy()
