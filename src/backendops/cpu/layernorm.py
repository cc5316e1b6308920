"""The `cpu` hooks for layer and RMS normalization."""

from ..backend import Array
from .base import CpuBase
from .kernel_hook import KernelHook


class LayerNormHooks(CpuBase):
    _add_layernorm = KernelHook("layernorm.add_layernorm")
    _add_layernorm_sum = KernelHook("layernorm.add_norm")
    _add_layernorm_sum_grad = KernelHook("layernorm.add_layernorm_sum_grad")
    _add_rmsnorm = KernelHook("layernorm.add_rmsnorm")
    _add_rmsnorm_grad = KernelHook("layernorm.add_rmsnorm_grad")

    def _add_layernorm_grad(
        self, dy: Array, x: Array, residual: Array | None, gamma: Array, stats: Array
    ) -> tuple[Array, Array, Array]:
        grads = self._add_layernorm_sum_grad(dy, None, x, residual, gamma, stats, None, False)
        return grads[1], grads[2], grads[3]
