"""The LSTM cell. A sequence runs through the default `_lstm` loop."""

from ..backend import Array
from . import kernels
from .operands import DeviceArrays


class LstmCell(DeviceArrays):
    def _lstm_cell(self, gates: Array, cell: Array, new_hidden: Array, new_cell: Array) -> None:
        self.launcher.launch_matrix(kernels.LSTM_CELL, (cell, gates, new_hidden, new_cell))

    def _lstm_cell_grad(
        self,
        dhidden: Array | None,
        dcell: Array | None,
        gates: Array,
        cell: Array,
        dgates: Array,
        dprevious_cell: Array,
    ) -> None:
        matrices = cell, gates, dhidden, dcell, dgates, dprevious_cell
        self.launcher.launch_matrix(kernels.LSTM_CELL_GRAD, matrices)
