"""The `cpu` hooks for dropout."""

from .base import CpuBase
from .kernel_hook import KernelHook


class DropoutHooks(CpuBase):
    _dropout = KernelHook("dropout.dropout")
