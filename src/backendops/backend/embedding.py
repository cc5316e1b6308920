"""Looking up rows of a table."""

from __future__ import annotations

import cython
from cython.cimports.backendops.backend.arguments import check_integer, require_min_ndim
from cython.cimports.backendops.backend.arrays import (
    flatten,
    get_dtype,
    get_ndim,
    get_shape,
    get_size,
    has_shape,
)
from cython.cimports.backendops.backend.indices import check_indices
from cython.cimports.backendops.backend.operands import as_float_operands, as_rows
from cython.cimports.backendops.backend.outputs import (
    copy_to_out,
    get_output_buffer,
    require_writable,
)
from cython.cimports.numpy import import_array

from .arguments import Array
from .base import BackendBase
from .dtypes import FLOAT64, ignore_float_errors

import_array()


@cython.annotation_typing(False)
class EmbeddingOps(BackendBase):
    def embedding(self, table: Array, ids: Array, *, out: Array | None = None) -> Array:
        """`table[ids]`, for a matrix and integers of any shape.

        An id that is negative or past the last row raises IndexError. Ids may be on the host
        whatever the backend's device, and then checking them needs no synchronization. The
        result goes into `out` if that is given.
        """
        (table,) = as_float_operands(self, "table", (table,))
        if get_ndim(table) != 2:
            raise ValueError(f"table must be a matrix, got shape {table.shape}")
        row_count, width = get_shape(table)
        ids, _ = check_indices(self, "ids", ids, row_count)
        shape = get_shape(ids) + (width,)  # noqa: RUF005 - unpacking would build a list
        buffer = get_output_buffer(self, out, shape, get_dtype(table), (), (table, ids))
        if get_size(buffer):
            if get_size(ids) > row_count:  # rows repeat, so one contiguous copy is cheaper
                table = as_rows(self, table)
            self._embedding(table, flatten(ids), as_rows(self, buffer))
        return copy_to_out(self, buffer, out)

    def embedding_grad(
        self, dy: Array, ids: Array, rows: int, *, add_to: Array | None = None
    ) -> Array:
        """The gradient of a table with `rows` rows, given the gradient `dy` of `table[ids]`.

        Returns a new array, or `add_to` with the gradient added to it.
        """
        (dy,) = as_float_operands(self, "dy", (dy,))
        rows = check_integer("rows", rows, 0)
        ids, _ = check_indices(self, "ids", ids, rows)
        require_min_ndim("dy", dy, 1)
        dy_shape, dtype = get_shape(dy), get_dtype(dy)
        if not has_shape(ids, dy_shape[:-1]):
            raise ValueError(f"dy must have the shape of ids, {ids.shape}, and one more axis")
        shape = rows, dy_shape[-1]
        if add_to is None:
            buffer = self.zeros(shape, dtype)
        else:
            require_writable(self, "add_to", add_to, shape, dtype)
            buffer = get_output_buffer(self, add_to, shape, dtype, (), (dy, ids))
            if buffer is not add_to:
                buffer[...] = add_to
        if get_size(dy):
            self._embedding_grad(as_rows(self, dy), flatten(ids), buffer)
        return copy_to_out(self, buffer, add_to)

    def _embedding(self, table: Array, ids: Array, out: Array) -> None:
        """`out = table[ids]`, for a contiguous int64 vector of valid rows."""
        out[...] = table[ids]

    @ignore_float_errors
    def _embedding_grad(self, dy: Array, ids: Array, total: Array) -> None:
        """Add each row of `dy` to its row of the C-contiguous `total`, in a fixed order.

        One id may repeat a million times, which is too many for a running sum in float32.
        """
        rows, inverse = self.xp.unique(ids, return_inverse=True)
        sums = total[rows].astype(FLOAT64)
        self.xp.add.at(sums, inverse, dy.astype(FLOAT64))
        total[rows] = sums
