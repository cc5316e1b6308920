"""One step of an LSTM, from its gates."""

from __future__ import annotations

from typing import TYPE_CHECKING

import cython
from cython.cimports.backendops.backend.arguments import require_min_ndim, require_shape
from cython.cimports.backendops.backend.arrays import (
    get_dtype,
    get_shape,
    get_size,
    has_shape,
    replace_last_dim,
)
from cython.cimports.backendops.backend.operands import as_float_operands, as_rows
from cython.cimports.numpy import import_array

from .arguments import Array
from .base import BackendBase
from .dtypes import ignore_float_errors

if TYPE_CHECKING:
    from . import Backend

import_array()


@cython.annotation_typing(False)
class LstmCellOps(BackendBase):
    def lstm_cell(self: Backend, gates: Array, cell: Array) -> tuple[Array, Array]:
        """Returns the next `(hidden, cell)`, from a `cell` of shape `(batch, width)`.

        `gates` is `(batch, 4 * width)`, before activation, in PyTorch's order i, f, g, o.
        """
        gates, cell = as_float_operands(self, "gates cell", (gates, cell))
        shape, dtype = _check_state_shape(gates, cell), get_dtype(cell)
        hidden, new_cell = self.empty(shape, dtype), self.empty(shape, dtype)
        if get_size(cell):
            gates, cell = as_rows(self, gates), as_rows(self, cell)
            self._lstm_cell(gates, cell, as_rows(self, hidden), as_rows(self, new_cell))
        return hidden, new_cell

    def lstm_cell_grad(
        self: Backend, dhidden: Array | None, dcell: Array | None, gates: Array, cell: Array
    ) -> tuple[Array, Array]:
        """Returns the gradients of `gates` and `cell`, given those of `lstm_cell`'s results.

        Either of those may be None, for zeros.
        """
        gates, cell, dhidden, dcell = as_float_operands(
            self, "gates cell dhidden dcell", (gates, cell, dhidden, dcell), 2
        )
        shape, dtype = _check_state_shape(gates, cell), get_dtype(cell)
        if dhidden is not None:
            require_shape("dhidden", dhidden, shape)
        if dcell is not None:
            require_shape("dcell", dcell, shape)
        if not get_size(cell) or (dhidden is None and dcell is None):
            return self.zeros(gates.shape, dtype), self.zeros(shape, dtype)
        dgates, dprevious_cell = self.empty(get_shape(gates), dtype), self.empty(shape, dtype)
        self._lstm_cell_grad(
            as_rows(self, dhidden),
            as_rows(self, dcell),
            as_rows(self, gates),
            as_rows(self, cell),
            as_rows(self, dgates),
            as_rows(self, dprevious_cell),
        )
        return dgates, dprevious_cell

    @ignore_float_errors
    def _lstm_cell(
        self: Backend, gates: Array, cell: Array, new_hidden: Array, new_cell: Array
    ) -> None:
        """`new_cell = f*cell + i*g` and `new_hidden = o * tanh(new_cell)`, on activated gates.

        All four are matrices with contiguous rows, at any row stride.
        """
        i, f, g, o = _activate_gates(self, gates)
        new_cell[...] = f * cell + i * g
        new_hidden[...] = o * self.xp.tanh(new_cell)

    @ignore_float_errors
    def _lstm_cell_grad(
        self: Backend,
        dhidden: Array | None,
        dcell: Array | None,
        gates: Array,
        cell: Array,
        dgates: Array,
        dprevious_cell: Array,
    ) -> None:
        """Fill the last two, which are the gradients of `gates` and `cell`.

        Layouts are as in `_lstm_cell`. One of `dhidden` and `dcell` may be None, for zeros.
        `dcell` may be `dprevious_cell`.
        """
        i, f, g, o = _activate_gates(self, gates)
        di, df, dg, do = _split_gates(dgates)
        tanh_cell = self.xp.tanh(f * cell + i * g)
        dh = 0 if dhidden is None else dhidden
        dc = dh * o * ((1 - tanh_cell) * (1 + tanh_cell)) + (0 if dcell is None else dcell)
        di[...] = dc * g * (i * (1 - i))
        df[...] = dc * cell * (f * (1 - f))
        dg[...] = dc * i * ((1 - g) * (1 + g))
        do[...] = dh * tanh_cell * (o * (1 - o))
        dprevious_cell[...] = dc * f


def _split_gates(gates: Array) -> list[Array]:
    width = gates.shape[1] // 4
    return [gates[:, n * width : (n + 1) * width] for n in range(4)]


def _activate_gates(backend: Backend, gates: Array) -> list[Array]:
    activated = [backend.empty(x.shape, x.dtype) for x in _split_gates(gates)]
    for n, x in enumerate(_split_gates(gates)):
        backend._activate(x, "tanh" if n == 2 else "sigmoid", activated[n])
    return activated


@cython.cfunc
def _check_state_shape(gates: Array, cell: Array) -> tuple[int, ...]:
    require_min_ndim("cell", cell, 1)
    shape: tuple[int, ...] = get_shape(cell)
    if not has_shape(gates, replace_last_dim(shape, 4 * shape[-1])):
        raise ValueError(
            f"gates must have four columns for each of cell's, got {gates.shape} and {shape}"
        )
    return shape
