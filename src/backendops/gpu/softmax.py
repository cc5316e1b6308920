"""Softmax."""

from ..backend import Array
from . import kernels
from .operands import DeviceArrays


class Softmax(DeviceArrays):
    def _softmax(self, x: Array, out: Array) -> None:
        self.launcher.launch_rowwise(kernels.SOFTMAX, (x, out))

    def _softmax_grad(self, dy: Array, y: Array, out: Array) -> None:
        self.launcher.launch_rowwise(kernels.SOFTMAX_GRAD, (dy, y, out))
