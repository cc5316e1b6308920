"""The `cpu` hooks for sums."""

from .base import CpuBase
from .kernel_hook import KernelHook


class ReductionHooks(CpuBase):
    _sum = KernelHook("reduction.sum")
