"""The `cpu` hooks for the Adam update."""

from collections.abc import Sequence

from ..backend import AdamSettings, Array
from . import kernels
from .base import CpuBase
from .kernel_hook import KernelHook


class AdamHooks(CpuBase):
    _kernels = kernels  # for the stubs: mypy does not inherit a module alias

    _gradient_norm = KernelHook("adam.gradient_norm")

    def _adam_update(
        self,
        params: Sequence[Array],
        grads: Sequence[Array],
        means: Sequence[Array],
        squares: Sequence[Array],
        steps: Sequence[int],
        settings: Sequence[AdamSettings],
        max_grad_norm: float | None,
        skipped: Array | None,
    ) -> Array | None:
        if skipped is None:
            return self._kernels.adam.adam_update(
                params, grads, means, squares, steps, settings, max_grad_norm
            )
        return super()._adam_update(
            params, grads, means, squares, steps, settings, max_grad_norm, skipped
        )

    def _adam_step(
        self,
        param: Array,
        grad: Array,
        mean: Array,
        square: Array,
        step: int,
        settings: AdamSettings,
        clip: float | None,
    ) -> None:
        self._kernels.adam.adam_steps(
            [param], [grad], [mean], [square], [step], [settings], 1.0 if clip is None else clip
        )
