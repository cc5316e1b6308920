"""Cross-entropy."""

from ..backend import Array
from . import kernels
from .operands import DeviceArrays


class Loss(DeviceArrays):
    def _cross_entropy(
        self, logits: Array, targets: Array, ignore_index: int, smoothing: float
    ) -> tuple[Array, Array]:
        rows, dtype = len(logits), logits.dtype
        losses, stats = self.empty((rows,), dtype), self.empty((rows, 2), dtype)
        self.launcher.launch_rowwise(
            kernels.CROSS_ENTROPY, (logits,), targets, ignore_index, smoothing, losses, stats
        )
        return losses, stats

    def _cross_entropy_grad(
        self,
        dloss: Array,
        scale: float,
        logits: Array,
        targets: Array,
        stats: Array,
        ignore_index: int,
        smoothing: float,
        out: Array,
    ) -> None:
        self.launcher.launch_rowwise(
            kernels.CROSS_ENTROPY_GRAD,
            (logits, out),
            *(targets, ignore_index, smoothing / logits.shape[1], 1 - smoothing),
            *(stats, dloss, int(dloss.size > 1), scale),
        )
