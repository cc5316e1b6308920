"""The `cpu` hooks for an LSTM over entire sequences."""

from ..backend import Array
from ..backend.lstm import GateNorm
from . import kernels
from .base import CpuBase


class LstmHooks(CpuBase):
    _kernels = kernels  # for the stubs: mypy does not inherit a module alias

    def _lstm(
        self,
        gates: Array,
        weight: Array,
        sizes: list[int],
        norm: GateNorm | None,
        hiddens: Array,
        cells: Array,
    ) -> None:
        self._kernels.lstm.lstm(gates, weight, sizes, norm, hiddens, cells, self._bfloat16_gemm)

    def _lstm_grad(
        self,
        dhiddens: Array,
        dcell: Array,
        gates: Array,
        weight: Array,
        sizes: list[int],
        norm: GateNorm | None,
        cells: Array,
        dgates: Array,
    ) -> tuple[Array, Array] | None:
        return self._kernels.lstm.lstm_grad(
            dhiddens, dcell, gates, weight, sizes, norm, cells, dgates, self._bfloat16_gemm
        )
