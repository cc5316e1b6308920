"""Concatenation."""

import math
import struct
from collections.abc import Sequence

from ..backend import Array
from ..backend.views import split_output
from . import kernels, layout
from .dtypes import ARRAY_DTYPES
from .launcher import choose_vector_width
from .operands import DeviceArrays

_MAX_SOURCES = 32
_SOURCE = struct.Struct("3q")  # one element of `Sources` in kernels/views.cu


class Views(DeviceArrays):
    def _concat(self, arrays: Sequence[Array], axis: int, out: Array) -> None:
        """Contiguous arrays share a launch. Every other array is copied separately."""
        rows, dtype = math.prod(out.shape[:axis]), ARRAY_DTYPES[out.dtype]
        width = out.size // rows
        sources = []
        start = max_columns = 0
        offset_bits = out.data.ptr | width * dtype.itemsize
        out_slices = None
        for index, x in enumerate(arrays):
            columns = x.size // rows
            if columns and x.flags.c_contiguous:
                sources.append(_SOURCE.pack(x.data.ptr, columns, start))
                offset_bits |= x.data.ptr | (columns | start) * dtype.itemsize
                max_columns = max(max_columns, columns)
            elif columns:
                out_slices = out_slices or split_output(arrays, axis, out)  # slicing is slow
                self._copy(x, out_slices[index])
            start += columns
        vector_width = choose_vector_width(offset_bits, dtype)
        block_count = layout.ceil_div(rows * max_columns // vector_width, layout.BLOCK_SIZE)
        for first in range(0, len(sources), _MAX_SOURCES):
            batch = sources[first : first + _MAX_SOURCES]
            self.launcher.launch(
                kernels.CONCAT,
                layout.format_template_args(dtype, vector_width),
                (block_count, len(batch)),
                (layout.BLOCK_SIZE,),
                *(rows, width, b"".join(batch).ljust(_MAX_SOURCES * _SOURCE.size), out),
            )
