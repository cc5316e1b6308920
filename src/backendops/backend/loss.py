"""Cross-entropy."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
import numpy as np
from cython.cimports.backendops.backend.arguments import (
    check_choice,
    check_integer,
    check_real,
    require_min_ndim,
    require_shape,
)
from cython.cimports.backendops.backend.arrays import (
    flatten,
    get_dtype,
    get_shape,
    get_size,
    replace_last_dim,
    reshape_view,
)
from cython.cimports.backendops.backend.indices import check_indices
from cython.cimports.backendops.backend.operands import as_contiguous, as_float_operands, as_rows
from cython.cimports.backendops.backend.outputs import copy_to_out, get_output_buffer
from cython.cimports.numpy import import_array

from .arguments import Array
from .base import BackendBase
from .dtypes import FLOAT64, ignore_float_errors
from .recording import HostArgument
from .reduction import sum_to_shape

if TYPE_CHECKING:
    from . import Backend

import_array()


@cython.annotation_typing(False)
class LossOps(BackendBase):
    def cross_entropy(
        self: Backend,
        logits: Array,
        targets: Array,
        *,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
    ) -> tuple[Array, Array]:
        """The loss of `logits`, classes last, against integer `targets`. Returns `(loss, stats)`.

        A row whose target is `ignore_index` does not count. `label_smoothing` is the fraction of
        each target that is spread evenly over all classes. `reduction` is "mean", "sum" or "none".
        Targets may be on the host whatever the backend's device, and then checking them needs no
        synchronization.

        `stats` is for `cross_entropy_grad`. It has each row's maximum and `log(sum(exp(row -
        maximum)))` along its last axis.
        """
        (logits,) = as_float_operands(self, "logits", (logits,))
        require_min_ndim("logits", logits, 1)
        targets, ignore_index, smoothing, scale = check_loss_arguments(
            self, get_shape(logits), targets, ignore_index, label_smoothing, reduction
        )
        shape, dtype = get_shape(targets), get_dtype(logits)
        if get_size(logits):
            losses, stats = self._cross_entropy(
                as_rows(self, logits), flatten(targets), ignore_index, smoothing
            )
        else:
            losses, stats = self.zeros(shape, dtype), self.zeros((*shape, 2), dtype)
        loss = reduce_losses(self, losses, shape, reduction, scale)
        return loss, stats if len(shape) == 1 else reshape_view(stats, (*shape, 2))

    def cross_entropy_grad(
        self,
        dloss: Array,
        logits: Array,
        targets: Array,
        stats: Array,
        *,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        out: Array | None = None,
    ) -> Array:
        """The gradient of the logits, given the loss's own, `dloss`, which is usually 1.

        The other arguments are those of `cross_entropy`, and the `stats` that it returned.
        `out=logits` overwrites the logits with their gradient, and saves the memory.
        """
        logits, dloss, stats = as_float_operands(self, "logits dloss stats", (logits, dloss, stats))
        require_min_ndim("logits", logits, 1)
        targets, ignore_index, smoothing, scale = check_loss_arguments(
            self, get_shape(logits), targets, ignore_index, label_smoothing, reduction
        )
        shape = get_shape(logits)
        require_shape("dloss", dloss, shape[:-1] if reduction == "none" else ())
        require_shape("stats", stats, replace_last_dim(shape, 2))
        buffer = get_output_buffer(
            self, out, shape, get_dtype(logits), (logits,), (dloss, stats, targets)
        )
        if get_size(buffer):
            if type(scale) is HostArgument:
                dloss, scale = scale_loss_grad(self, dloss, scale), 1.0
            self._cross_entropy_grad(
                flatten(as_contiguous(self, dloss)),
                scale,
                as_rows(self, logits),
                flatten(targets),
                as_rows(self, as_contiguous(self, stats)),
                ignore_index,
                smoothing,
                as_rows(self, buffer),
            )
        return copy_to_out(self, buffer, out)

    @ignore_float_errors
    def _cross_entropy(
        self, logits: Array, targets: Array, ignore_index: int, smoothing: float
    ) -> tuple[Array, Array]:
        """Return each row's loss and its `(rows, 2)` stats, both in the logits' dtype.

        `logits` has contiguous rows. `targets` is a contiguous int64 vector of valid classes or
        `ignore_index`. An ignored row's loss is 0 whatever it holds, and its stats are unused.
        """
        xp, counted = self.xp, targets != ignore_index
        row_max = logits.max(axis=1)
        shifted = logits - row_max[:, None]
        log_sum = xp.log(xp.exp(shifted).sum(axis=1, dtype=FLOAT64))
        losses = log_sum - shifted[xp.arange(len(targets)), xp.where(counted, targets, 0)]
        if smoothing:
            uniform = log_sum - shifted.mean(axis=1, dtype=FLOAT64)
            losses = (1 - smoothing) * losses + smoothing * uniform
        stats = xp.stack([row_max, log_sum.astype(logits.dtype)], axis=1)
        return xp.where(counted, losses, 0).astype(logits.dtype), stats

    @ignore_float_errors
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
        """`out = scale * dloss * (softmax - smoothed one-hot)`, with zeros in ignored rows.

        `dloss` is a contiguous vector of one value, or of one per row. `out` may be the same memory
        as `logits`.
        """
        xp, counted = self.xp, targets != ignore_index
        grad = xp.exp(logits - stats[:, :1] - stats[:, 1:]) - smoothing / logits.shape[1]
        grad[xp.arange(len(targets)), xp.where(counted, targets, 0)] -= 1 - smoothing
        out[...] = xp.where(counted[:, None], grad * (scale * dloss)[:, None], 0)


@cython.ccall
def reduce_losses(
    backend: Backend, losses: Array, shape: tuple[int, ...], reduction: Any, scale: Any
) -> Array:
    """Apply `reduction` to the contiguous `losses` of targets of shape `shape`."""
    if reduction == "none":
        return reshape_view(losses, shape)
    if type(scale) is HostArgument:
        return _sum_with_recorded_scale(backend, losses, scale)
    if scale:
        return sum_to_shape(backend, losses, (), scale)
    return backend.asarray(np.nan, get_dtype(losses))  # the mean of no rows


@cython.cfunc
def _sum_with_recorded_scale(backend: Backend, losses: Array, scale: Any) -> Array:
    """Round as the GPU's `_sum` does, which scales in float64 and can convert between dtypes."""
    total, loss = backend.empty((1, 1), FLOAT64), backend.empty((1, 1), get_dtype(losses))
    backend._sum(losses.reshape(1, -1, 1), 1.0, total)
    backend.mul(total, scale.map(_replace_zero_with_nan), out=total)
    backend._sum(total.reshape(1, 1, 1), 1.0, loss)
    return loss.reshape(())


def _replace_zero_with_nan(scale: Any) -> Any:
    return scale or np.nan


@cython.ccall
def _invert_count(target_count: Any) -> float:
    return 1 / int(target_count) if target_count else 0.0


def scale_loss_grad(backend: Any, dloss: Array, scale: Any) -> Array:
    """Return `dloss` times the weight of one row, which `check_loss_arguments` returned."""
    return backend.mul(dloss, scale.astype(dloss.dtype) if type(scale) is HostArgument else scale)


@cython.ccall
def check_loss_arguments(
    backend: BackendBase,
    logits_shape: tuple[int, ...],
    targets: Array,
    ignore_index: Any,
    smoothing: Any,
    reduction: Any,
) -> tuple[Any, ...]:
    """Return the validated `(targets, ignore_index, smoothing)`, and the weight of one row.

    While `capture` records, the weight may be a HostArgument, as it depends on the targets.
    """
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    ignore_index = check_integer("ignore_index", ignore_index)
    smoothing = check_real("label_smoothing", smoothing, 0.0, 1.0)
    class_count = logits_shape[-1]
    targets, target_count = check_indices(backend, "targets", targets, class_count, ignore_index)
    require_shape("targets", targets, logits_shape[:-1])
    if reduction != "mean":
        return targets, ignore_index, smoothing, 1.0
    if type(target_count) is HostArgument:
        return targets, ignore_index, smoothing, target_count.map(_invert_count)
    return targets, ignore_index, smoothing, _invert_count(target_count)
