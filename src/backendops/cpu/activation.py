"""The `cpu` hooks for activation functions."""

from .base import CpuBase
from .kernel_hook import KernelHook


class ActivationHooks(CpuBase):
    _activate = KernelHook("activation.activate")
    _activate_grad = KernelHook("activation.activate_grad")
    _glu = KernelHook("activation.glu")
    _glu_grad = KernelHook("activation.glu_grad")
