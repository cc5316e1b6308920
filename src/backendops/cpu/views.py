"""The `cpu` hooks for reshaping and concatenation."""

from collections.abc import Sequence

from ..backend import Array, Shape
from . import kernels
from .base import CpuBase


class ViewHooks(CpuBase):
    _kernels = kernels  # for the stubs: mypy does not inherit a module alias

    def _reshape_strided(self, x: Array, shape: Shape) -> Array:
        try:
            return x.reshape(shape, copy=False)
        except ValueError:
            return self.copy(x).reshape(shape)

    def _concat(self, arrays: Sequence[Array], axis: int, out: Array) -> None:
        # The kernel returns the arrays whose layout it does not handle.
        for x, start in self._kernels.views.concat(arrays, axis, out):
            self._copy(x, out[(slice(None),) * axis + (slice(start, start + x.shape[axis]),)])
