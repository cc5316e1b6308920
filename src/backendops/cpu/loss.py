"""The `cpu` hooks for cross-entropy."""

from .base import CpuBase
from .kernel_hook import KernelHook


class LossHooks(CpuBase):
    _cross_entropy = KernelHook("loss.cross_entropy")
    _cross_entropy_grad = KernelHook("loss.cross_entropy_grad")
