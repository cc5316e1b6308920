"""Sums. A reduction with few outputs is split into partial sums, which a second launch adds."""

from typing import NamedTuple

from ..backend import Array, Shape
from . import kernels
from .dtypes import ARRAY_DTYPES, FLOAT64
from .layout import BLOCK_SIZE, ceil_div, ceil_power_of_two, memoize
from .operands import DeviceArrays

_UNROLL = 8  # as in kernels/reduction.cu
_MIN_ITERATIONS_PER_SPLIT = 8
_MIN_BLOCK_X = 8  # these threads still read a full 32-byte sector
_BLOCKS_PER_SM = 8
_MAX_BLOCK_Z = 64  # CUDA's limit on blockDim.z
_TEMPLATE_ARGS = {
    (x.storage, out.storage): f"{x.c_name}, {out.c_name}"
    for x in ARRAY_DTYPES.values()
    for out in ARRAY_DTYPES.values()
}


class ReductionPlan(NamedTuple):
    grid: tuple[int, int]
    """The number of output tiles, and of splits of the reduced axis."""
    block: tuple[int, int, int]
    """The threads along the inner, the reduced and the outer axis."""


class Reduction(DeviceArrays):
    def _sum(self, x: Array, scale: float, out: Array) -> None:
        outer, length, inner = shape = x.shape
        (outer_stride, stride, inner_stride), itemsize = x.strides, x.itemsize
        grid, block = _plan_reduction(shape, self.launcher.get_sm_count())
        is_split = grid[1] > 1
        sums = self.empty((outer, grid[1], inner), FLOAT64.storage) if is_split else out
        self.launcher.launch(
            kernels.SUM,
            _TEMPLATE_ARGS[x.dtype, sums.dtype],
            grid,
            block,
            *(x, outer, length, inner),
            *(outer_stride // itemsize, stride // itemsize, inner_stride // itemsize),
            *(1.0 if is_split else scale, sums),
        )
        if is_split:
            Reduction._sum(self, sums, scale, out)


@memoize
def _plan_reduction(shape: Shape, sm_count: int) -> ReductionPlan:
    outer, length, inner = shape
    max_block_y = ceil_power_of_two(ceil_div(length, _UNROLL))
    block_x = min(ceil_power_of_two(inner), max(32, BLOCK_SIZE // max_block_y))
    # Narrower tiles spread a few columns over more blocks, without the second launch of a split.
    is_short = length < 2 * _MIN_ITERATIONS_PER_SPLIT * _UNROLL * BLOCK_SIZE // _MIN_BLOCK_X
    while is_short and block_x > _MIN_BLOCK_X and BLOCK_SIZE // block_x < max_block_y:
        if ceil_div(inner, block_x) * outer >= 2 * sm_count:
            break
        block_x //= 2
    block_y = min(max_block_y, BLOCK_SIZE // block_x)
    block_z = min(ceil_power_of_two(outer), BLOCK_SIZE // (block_x * block_y), _MAX_BLOCK_Z)
    tiles = ceil_div(inner, block_x) * ceil_div(outer, block_z)
    iterations = length // (block_y * _UNROLL)
    splits = min(_BLOCKS_PER_SM * sm_count // tiles, iterations // _MIN_ITERATIONS_PER_SPLIT)
    return ReductionPlan((tiles, max(splits, 1)), (block_x, block_y, block_z))
