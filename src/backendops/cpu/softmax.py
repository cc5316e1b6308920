"""The `cpu` hooks for softmax."""

from ..backend import Array
from ..backend.operands import as_contiguous
from . import kernels
from .base import CpuBase
from .kernel_hook import KernelHook


class SoftmaxHooks(CpuBase):
    _kernels = kernels  # for the stubs: mypy does not inherit a module alias

    _softmax = KernelHook("softmax.softmax")
    _softmax_grad = KernelHook("softmax.softmax_grad")

    def _softmax_along(self, x: Array, axis: int, out: Array) -> None:
        if _is_faster_by_columns(x, axis, out):
            self._kernels.softmax.along_columns(as_contiguous(self, x), None, axis, out)
        else:
            super()._softmax_along(x, axis, out)

    def _softmax_grad_along(self, dy: Array, y: Array, axis: int, out: Array) -> None:
        if _is_faster_by_columns(y, axis, out):
            dy, y = as_contiguous(self, dy), as_contiguous(self, y)
            self._kernels.softmax.along_columns(dy, y, axis, out)
        else:
            super()._softmax_grad_along(dy, y, axis, out)


def _is_faster_by_columns(x: Array, axis: int, out: Array) -> bool:
    """Whether `axis` is strided in `x`, and the later axes are wide enough for SIMD and threads."""
    min_width = 8 if x.shape[axis] <= 1024 else 256
    return bool(x.strides[axis] != x.itemsize and out.strides[axis] >= min_width * out.itemsize)
