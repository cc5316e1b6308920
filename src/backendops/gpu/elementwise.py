"""Elementwise copy and arithmetic."""

from ..backend import Array
from . import kernels
from .operands import DeviceArrays


class Elementwise(DeviceArrays):
    takes_host_numbers = True

    def _clear(self, out: Array) -> None:
        self.launcher.launch_elementwise(kernels.COPY, (0.0, out))

    def _copy(self, x: Array, out: Array) -> None:
        self.launcher.launch_elementwise(kernels.COPY, (x, out))

    def _add(self, a: Array, b: Array, out: Array) -> None:
        self.launcher.launch_elementwise(kernels.ADD, (a, b, out))

    def _mul(self, a: Array, b: Array, out: Array) -> None:
        self.launcher.launch_elementwise(kernels.MUL, (a, b, out))

    def _divide(self, a: Array, b: Array, out: Array) -> None:
        self.launcher.launch_elementwise(kernels.DIVIDE, (a, b, out))

    def _mul_grad(self, dy: Array, a: Array, b: Array, da: Array, db: Array) -> None:
        self.launcher.launch_elementwise(kernels.MUL_GRAD, (dy, a, b, da, db))

    def _mul_mul_add(self, a: Array, b: Array, c: Array, d: Array, out: Array) -> None:
        self.launcher.launch_elementwise(kernels.MUL_MUL_ADD, (a, b, c, d, out))

    def _mul_mul_add_grad(
        self,
        dy: Array,
        a: Array,
        b: Array,
        c: Array,
        d: Array,
        da: Array,
        db: Array,
        dc: Array,
        dd: Array,
    ) -> None:
        self.launcher.launch_elementwise(kernels.MUL_MUL_ADD_GRAD, (dy, a, b, c, d, da, db, dc, dd))
