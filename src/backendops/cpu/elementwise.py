"""The `cpu` hooks for elementwise arithmetic."""

from .base import CpuBase
from .kernel_hook import KernelHook


class ElementwiseHooks(CpuBase):
    _clear = KernelHook("elementwise.clear")
    _copy = KernelHook("elementwise.copy")
    _add = KernelHook("elementwise.add")
    _mul = KernelHook("elementwise.mul")
    _divide = KernelHook("elementwise.divide")
    _mul_grad = KernelHook("elementwise.mul_grad")
    _mul_mul_add = KernelHook("elementwise.mul_mul_add")
    _mul_mul_add_grad = KernelHook("elementwise.mul_mul_add_grad")
