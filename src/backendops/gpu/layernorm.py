"""Layer and RMS normalization of a residual sum. Both use the same kernels."""

import math
from typing import NamedTuple

from ..backend import Array, DropoutMask
from . import kernels, layout
from .dropout import pack_dropout
from .dtypes import ARRAY_DTYPES, FLOAT64, DeviceDtype
from .layout import ceil_div
from .operands import DeviceArrays

_MIN_ROWS_PER_GROUP = 4  # so that the row groups' partial sums stay smaller than the input


class LayerNorm(DeviceArrays):
    def _add_layernorm(
        self, x: Array, residual: Array | None, gamma: Array, beta: Array, eps: float, out: Array
    ) -> Array:
        return LayerNorm._add_layernorm_sum(self, x, residual, gamma, beta, eps, None, None, out)

    def _add_rmsnorm(
        self,
        x: Array,
        residual: Array | None,
        gamma: Array,
        eps: float,
        dropout: DropoutMask | None,
        total: Array | None,
        out: Array,
    ) -> Array:
        return LayerNorm._add_layernorm_sum(
            self, x, residual, gamma, None, eps, dropout, total, out
        )

    def _add_layernorm_sum(
        self,
        x: Array,
        residual: Array | None,
        gamma: Array,
        beta: Array | None,
        eps: float,
        dropout: DropoutMask | None,
        total: Array | None,
        out: Array,
    ) -> Array:
        """`beta=None` selects RMS norm."""
        stats = self.empty((len(x), 2), FLOAT64.storage)
        matrices = x, residual, gamma, beta, total, out
        self.launcher.launch_rowwise(
            kernels.ADD_NORM, matrices, math.sqrt(eps), pack_dropout(dropout), stats
        )
        return stats

    def _add_layernorm_grad(
        self, dy: Array, x: Array, residual: Array | None, gamma: Array, stats: Array
    ) -> tuple[Array, Array, Array]:
        return _compute_gradients(self, dy, None, x, residual, gamma, stats, None, False, True)[1:]

    def _add_layernorm_sum_grad(
        self,
        dy: Array,
        dsum: Array | None,
        x: Array,
        residual: Array | None,
        gamma: Array,
        stats: Array,
        dropout: DropoutMask | None,
        separate: bool,
    ) -> tuple[Array, Array, Array, Array]:
        return _compute_gradients(
            self, dy, dsum, x, residual, gamma, stats, dropout, separate, True
        )

    def _add_rmsnorm_grad(
        self,
        dy: Array,
        dsum: Array | None,
        x: Array,
        residual: Array | None,
        gamma: Array,
        stats: Array,
        dropout: DropoutMask | None,
        separate: bool,
    ) -> tuple[Array, Array, Array]:
        return _compute_gradients(
            self, dy, dsum, x, residual, gamma, stats, dropout, separate, False
        )[:3]


def _compute_gradients(
    backend: DeviceArrays,
    dy: Array,
    dsum: Array | None,
    x: Array,
    residual: Array | None,
    gamma: Array,
    stats: Array,
    dropout: DropoutMask | None,
    separate: bool,
    subtract_mean: bool,
) -> tuple[Array, Array, Array, Array]:
    """Return dx, dresidual, dgamma and dbeta."""
    shape, dtype, launcher = x.shape, x.dtype, backend.launcher
    inputs = dy, dsum, x, residual, gamma
    config, group_count, is_resident = _plan_backward(
        *shape, ARRAY_DTYPES[dtype], launcher.get_vector_width(inputs), launcher.get_sm_count()
    )
    is_single_block = config[1] == 1
    partials = (backend.empty if is_resident else backend.zeros)((2, group_count, shape[1]), dtype)
    parameter_grads = backend.empty((2, shape[1]), dtype)
    dresidual = backend.empty(shape, dtype)
    dx = backend.empty(shape, dtype) if separate else None
    launcher.launch_rowwise(
        kernels.ADD_NORM_GRAD,
        (*inputs, dx, dresidual),
        *(stats, int(subtract_mean), pack_dropout(dropout), partials),
        parameter_grads if is_single_block else None,
        config=config,
    )
    if not is_single_block:
        backend._sum(partials, 1.0, parameter_grads)
    return dx if separate else dresidual, dresidual, parameter_grads[0], parameter_grads[1]


class BackwardPlan(NamedTuple):
    config: tuple[str, int, tuple[int, int]]
    """As `Launcher.launch_rowwise` takes it."""
    group_count: int
    is_resident: bool


@layout.memoize
def _plan_backward(
    rows: int, width: int, dtype: DeviceDtype, vector_width: int, sm_count: int
) -> BackwardPlan:
    """Cover the rows with one wave of blocks, or with one large block, which saves a launch.

    The kernel's register use limits an SM to MAX_GROUP_SIZE concurrent threads.
    """
    plan = layout.plan_row_groups(width, dtype, vector_width, True)
    group_size, groups_per_block = plan.block
    groups_per_sm = layout.MAX_GROUP_SIZE // group_size
    max_groups = ceil_div(rows, _MIN_ROWS_PER_GROUP)
    if max_groups <= groups_per_sm:
        block_count = 1
        groups_per_block = min(groups_per_sm, ceil_div(rows, groups_per_block) * groups_per_block)
    else:
        blocks_per_wave = groups_per_sm // groups_per_block * sm_count
        block_count = min(ceil_div(max_groups, groups_per_block), blocks_per_wave)
    config = plan.template_args, block_count, (group_size, groups_per_block)
    return BackwardPlan(config, block_count * groups_per_block, plan.is_resident)
