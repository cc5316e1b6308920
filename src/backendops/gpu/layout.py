"""Launch configurations for arrays of given shapes and strides.

They depend only on geometry, so they are memoized. The constants and the packed structs mirror
those in kernels/.
"""

import math
import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from ..backend import Shape
from .dtypes import DeviceDtype

BLOCK_SIZE = 256
MAX_GROUP_SIZE = 512
MAX_AXES, MAX_FAST_AXES = 40, 4
_WARP_SIZE = 32
_FRAGMENT_BYTES = 64  # of a resident, vectorized RowFragment
_SHORT_ROW_BLOCK_SIZE = 128

memoize = lru_cache(maxsize=4096)

Geometry = tuple[Shape, Shape]
"""An array's shape, and its strides in bytes."""

Axis = tuple[int, tuple[int, ...]]
"""A size, and each operand's stride."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


@cache
def format_template_args(dtype: DeviceDtype, vector_width: int) -> str:
    return f"{dtype.c_name}, {vector_width}"


def merge_axes(shape: Shape, operands: Sequence[Geometry], stride_unit: int) -> list[Axis]:
    """Return the fewest axes, innermost first, that traverse `operands` in C order.

    The operands broadcast to `shape`. The returned strides are in units of `stride_unit` bytes.
    """
    axes: list[Axis] = []
    for axis in range(-1, -len(shape) - 1, -1):
        size = shape[axis]
        if size == 1:
            continue
        strides = tuple(
            x_strides[axis] // stride_unit if -axis <= len(x_shape) and x_shape[axis] > 1 else 0
            for x_shape, x_strides in operands
        )
        if axes and strides == tuple(axes[-1][0] * stride for stride in axes[-1][1]):
            axes[-1] = axes[-1][0] * size, axes[-1][1]
        else:
            axes.append((size, strides))
    return axes


def pack_axes(
    axes: Sequence[Axis], operand_count: int, *leading_fields: int, capacity: int = MAX_AXES
) -> bytes:
    """Return a struct of 64-bit `leading_fields` and then an `Axes<operand_count, capacity>`."""
    fields = [*leading_fields, len(axes), *(n for size, strides in axes for n in (size, *strides))]
    padding_bytes = 8 * (capacity - len(axes)) * (1 + operand_count)
    return struct.pack(f"{len(fields)}q{padding_bytes}x", *fields)


class StridedPlan(NamedTuple):
    """The launch of an elementwise kernel on operands that are not all contiguous and aligned."""

    template_args: str
    thread_count: int
    row_layout: bytes


@memoize
def plan_strided(
    dtype: DeviceDtype, addresses_aligned: bool, operands: tuple[Geometry, ...]
) -> StridedPlan:
    """Plan an elementwise launch on `operands`, which broadcast to the last of them."""
    count, vector_width = len(operands), dtype.vector_width
    axes = merge_axes(operands[-1][0], operands, dtype.itemsize)
    (width, column_strides), *outer = axes or [(1, (1,) * count)]
    is_vectorized = (
        addresses_aligned
        and width % vector_width == 0
        and len(outer) <= MAX_FAST_AXES
        and set(column_strides) <= {0, 1}
        and not any(
            column_stride * stride % vector_width
            for _, strides in outer
            for column_stride, stride in zip(column_strides, strides, strict=True)
        )
    )
    name, capacity = ("Vectorized", MAX_FAST_AXES) if is_vectorized else ("Strided", MAX_AXES)
    rows = math.prod(size for size, _ in outer)
    return StridedPlan(
        f"{dtype.c_name}, {name}<{count}>",
        rows * ceil_div(width, vector_width),
        pack_axes(outer, count, rows, width, *column_strides, capacity=capacity),
    )


class RowGroupPlan(NamedTuple):
    """The launch of a row-wise kernel. See kernels/rows.cuh."""

    block: tuple[int, int]
    """Threads per row group, and row groups per block."""
    is_resident: bool
    template_args: str


@memoize
def plan_row_groups(
    width: int, dtype: DeviceDtype, vector_width: int, supports_resident_rows: bool
) -> RowGroupPlan:
    fragment_bytes = _FRAGMENT_BYTES if vector_width > 1 else _FRAGMENT_BYTES // 2
    thread_count = ceil_div(width * dtype.itemsize, fragment_bytes)
    if thread_count <= _WARP_SIZE:
        group_size = ceil_power_of_two(thread_count)
        block = group_size, _SHORT_ROW_BLOCK_SIZE // group_size
    else:
        block = min(ceil_div(thread_count, _WARP_SIZE) * _WARP_SIZE, MAX_GROUP_SIZE), 1
    is_resident = supports_resident_rows and thread_count <= MAX_GROUP_SIZE
    template_args = format_template_args(dtype, vector_width)
    if supports_resident_rows:
        template_args += ", true" if is_resident else ", false"
    return RowGroupPlan(block, is_resident, template_args)
