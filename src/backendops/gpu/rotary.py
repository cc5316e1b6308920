"""Rotary position embeddings."""

import math

from ..backend import Array, Shape
from . import kernels, layout
from .dtypes import ARRAY_DTYPES
from .launcher import choose_vector_width
from .operands import DeviceArrays


class Rotary(DeviceArrays):
    def _rotary(
        self, x: Array, cos: Array, sin: Array, interleaved: bool, inverse: bool, out: Array
    ) -> None:
        dtype, pairs = ARRAY_DTYPES[x.dtype], cos.shape[-1]
        strides = x.strides[:-1], cos.strides[:-1], sin.strides[:-1]
        outer, alignment = _pack_outer_axes(x.shape[:-1], strides, dtype.itemsize)
        address_bits = x.data.ptr | cos.data.ptr | sin.data.ptr | out.data.ptr
        vector_width = choose_vector_width(address_bits | alignment | pairs * dtype.itemsize, dtype)
        self.launcher.launch_1d(
            kernels.ROTARY,
            layout.format_template_args(dtype, vector_width),
            cos.size // vector_width,
            *(cos.size // pairs, pairs, outer, x, cos, sin, out, int(interleaved), int(inverse)),
        )


@layout.memoize
def _pack_outer_axes(
    shape: Shape, operand_strides: tuple[Shape, ...], itemsize: int
) -> tuple[bytes, int]:
    """Return the `Axes` of the rows, and the greatest common divisor of their strides in bytes."""
    axes = layout.merge_axes(shape, [(shape, strides) for strides in operand_strides], itemsize)
    alignment = itemsize * math.gcd(*(stride for _, strides in axes for stride in strides))
    return layout.pack_axes(axes, len(operand_strides)), alignment
