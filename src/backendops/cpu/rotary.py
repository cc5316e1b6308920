"""The `cpu` hooks for rotary position embeddings."""

from .base import CpuBase
from .kernel_hook import KernelHook


class RotaryHooks(CpuBase):
    _rotary = KernelHook("rotary.rotary")
