"""Activation functions and gated linear units."""

from ..backend import ACTIVATIONS, Array
from . import kernels
from .operands import DeviceArrays


class Activation(DeviceArrays):
    def _activate(self, x: Array, activation: str, out: Array) -> None:
        self.launcher.launch_elementwise(kernels.ACTIVATE, (x, out), ACTIVATIONS.index(activation))

    def _activate_grad(self, dy: Array, saved: Array, activation: str, out: Array) -> None:
        self.launcher.launch_elementwise(
            kernels.ACTIVATE_GRAD, (dy, saved, out), ACTIVATIONS.index(activation)
        )

    def _glu(self, x: Array, activation: str, out: Array) -> None:
        self.launcher.launch_matrix(kernels.GLU, (out, x), ACTIVATIONS.index(activation))

    def _glu_grad(self, dy: Array, x: Array, activation: str, out: Array) -> None:
        self.launcher.launch_matrix(kernels.GLU_GRAD, (dy, x, out), ACTIVATIONS.index(activation))
