"""Memory layouts for test operands. Each is a view of a larger buffer, padded with NaN."""

import math
import mmap
import sys
from collections.abc import Callable
from typing import Any
from unittest import SkipTest

import numpy as np

from ..backend import Array, Backend, Shape
from .expected import HostArray, require

View = Callable[[Array], Array]
Layout = Callable[[Shape], tuple[Shape, View]]
"""Maps an array shape to the buffer's shape and a function that takes the view of the buffer."""


def _make_contiguous_layout(shape: Shape) -> tuple[Shape, View]:
    return _make_flat_layout(shape, 16)


def _make_offset_layout(shape: Shape) -> tuple[Shape, View]:
    """Contiguous, but not aligned to any SIMD vector width."""
    return _make_flat_layout(shape, 1)


def _make_flat_layout(shape: Shape, start: int) -> tuple[Shape, View]:
    size = math.prod(shape)
    return (start + size + 16,), lambda buffer: buffer[start : start + size].reshape(shape)


def _make_fortran_layout(shape: Shape) -> tuple[Shape, View]:
    return shape[::-1], lambda buffer: buffer.T


def _make_swapped_layout(first: int, second: int) -> Layout:
    def layout(shape: Shape) -> tuple[Shape, View]:
        order = list(range(len(shape)))
        if len(shape) > 1:
            order[first], order[second] = order[second], order[first]
        return tuple(shape[axis] for axis in order), lambda buffer: buffer.transpose(order)

    return layout


def _make_sliced_layout(step: int, last_step: int, padding: int = 0) -> Layout:
    """Slice the last axis by `last_step`, and the other axes by `step`."""

    def layout(shape: Shape) -> tuple[Shape, View]:
        steps = [*[step] * (len(shape) - 1), last_step]
        sizes = tuple(
            size * abs(axis_step) + padding for size, axis_step in zip(shape, steps, strict=False)
        )
        strided = tuple(slice(None, None, axis_step) for axis_step in steps[: len(shape)])
        cropped = tuple(slice(size) for size in shape)
        return sizes, lambda buffer: buffer[(*strided, ...)][(*cropped, ...)]

    return layout


LAYOUTS: dict[str, Layout] = {
    "contiguous": _make_contiguous_layout,
    "offset": _make_offset_layout,
    "fortran": _make_fortran_layout,
    "transposed": _make_swapped_layout(-1, -2),
    "interleaved": _make_swapped_layout(0, 1),
    "padded": _make_sliced_layout(1, 1, padding=3),
    "strided": _make_sliced_layout(2, 3),
    "reversed": _make_sliced_layout(-1, -1),
    "reversed rows": _make_sliced_layout(-1, 1),
}

_HOST_LAYOUTS = ("byte-swapped", "unaligned", "read-only")
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # in the mmap module from Python 3.13


def get_layout_names(backend: Backend, *, writable: bool = False) -> list[str]:
    """Return the names of the layouts that `backend`'s arrays support."""
    host = _HOST_LAYOUTS if backend.array_type is np.ndarray else ()
    return [*LAYOUTS, *(name for name in host if not (writable and name == "read-only"))]


def copy_with_huge_stride(
    backend: Backend, values: HostArray, axis: int, stride: int = 2**31
) -> HostArray:
    """Copy `values` with `stride` elements per step on `axis`. Only touched pages use memory."""
    if backend.array_type is not np.ndarray:
        raise SkipTest("a device would allocate the gaps between rows")
    slices = np.ascontiguousarray(np.moveaxis(values, axis, 0))
    step = stride * values.itemsize
    try:
        memory = mmap.mmap(-1, len(slices) * step, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    except OSError as error:
        raise SkipTest(f"this process cannot reserve the address space: {error}") from None
    view = np.ndarray(slices.shape, values.dtype, memory, strides=(step, *slices.strides[1:]))
    view[...] = slices
    return np.moveaxis(view, 0, axis)


class PaddedArray:
    """A backend copy of host values in a named layout, with padding to detect invalid writes."""

    def __init__(self, backend: Backend, values: HostArray, layout: str = "contiguous") -> None:
        shape, self._view = LAYOUTS.get(layout, _make_contiguous_layout)(values.shape)
        self._backend = backend
        host = np.full(shape, np.nan if values.dtype.kind == "f" else 1, values.dtype)
        self._view(host)[...] = values
        self._original_bytes = bytearray(host.data)  # compares with a buffer without copying it
        self._buffer: Any = backend.asarray(host)
        if layout == "byte-swapped":
            self._buffer = self._buffer.astype(values.dtype.newbyteorder())
        elif layout == "unaligned":
            self._buffer = np.frombuffer(bytearray(1) + self._original_bytes, values.dtype, -1, 1)
        elif layout == "read-only":
            self._buffer.flags.writeable = False
        self.array: Array = self._view(self._buffer)

    def require_unchanged(self, message: str) -> None:
        current = np.ascontiguousarray(self._backend.to_numpy(self._buffer))
        require(self._original_bytes == current.data, message)

    def require_padding_unchanged(self, message: str) -> None:
        current = self._backend.to_numpy(self._buffer).copy()
        original = np.frombuffer(self._original_bytes, current.dtype).reshape(current.shape)
        self._view(current)[...] = self._view(original)
        require(self._original_bytes == current.data, message)
