"""The `cpu` hooks for one LSTM step."""

from .base import CpuBase
from .kernel_hook import KernelHook


class LstmCellHooks(CpuBase):
    _lstm_cell = KernelHook("lstm_cell.lstm_cell")
    _lstm_cell_grad = KernelHook("lstm_cell.lstm_cell_grad")
