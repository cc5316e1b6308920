"""Joining arrays."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.backendops.backend.arguments import check_length, normalize_axis
from cython.cimports.backendops.backend.arrays import (
    get_dtype,
    get_ndim,
    get_shape,
    get_size,
    has_shape,
    reshape_view,
)
from cython.cimports.backendops.backend.operands import as_float_sequence
from cython.cimports.numpy import import_array

from .arguments import Array
from .base import BackendBase

if TYPE_CHECKING:
    from . import Backend

import_array()


@cython.annotation_typing(False)
class ViewOps(BackendBase):
    def concat(self, arrays: Sequence[Array], axis: int = 0) -> Array:
        """Concatenate a list of arrays along an existing `axis`, into a new array."""
        if not check_length("arrays", arrays):
            raise ValueError("arrays must hold at least one array")
        operands = as_float_sequence(self, "arrays", arrays)
        return _concatenate(self, operands, normalize_axis("axis", axis, get_ndim(operands[0])))

    def _concat(self, arrays: Sequence[Array], axis: int, out: Array) -> None:
        """Fill `out` with the arrays, of which some may be empty. `axis` is not negative."""
        for x, view in zip(arrays, split_output(arrays, axis, out), strict=True):
            if x.size:
                self._copy(x, view)


def split_output(arrays: Sequence[Array], axis: Any, out: Array) -> list[Array]:
    """Return the view of `out` that each of `arrays` fills when they are concatenated."""
    leading = (slice(None),) * axis
    ends = itertools.accumulate([x.shape[axis] for x in arrays])
    return [out[(*leading, slice(*bounds))] for bounds in itertools.pairwise((0, *ends))]


def stack_arrays(backend: Backend, tensors: tuple[Array, ...], axis: Any) -> tuple[Array, Any]:
    """Stack arrays of one shape along a new `axis`. Return the result and the normalized axis."""
    if not tensors:
        raise ValueError("tensors must hold at least one tensor")
    arrays = as_float_sequence(backend, "tensors", tensors)
    shape = get_shape(arrays[0])
    index: cython.Py_ssize_t
    for index in range(1, len(arrays)):
        if not has_shape(x := arrays[index], shape):
            raise ValueError(f"tensors[{index}] must have shape {shape}, got {x.shape}")
    axis = normalize_axis("axis", axis, len(shape) + 1)
    if axis == len(shape):
        return _concatenate(backend, tuple([x[..., None] for x in arrays]), axis), axis
    stacked_shape = list(shape)
    stacked_shape.insert(axis, len(arrays))
    return reshape_view(_concatenate(backend, arrays, axis), tuple(stacked_shape)), axis


@cython.cfunc
def _concatenate(backend: ViewOps, arrays: tuple[Array, ...], axis: cython.Py_ssize_t) -> Array:
    """`concat`, for conforming arrays and a normalized `axis`."""
    first_shape = get_shape(arrays[0])
    length = first_shape[axis] * len(arrays)
    index: cython.Py_ssize_t
    for index in range(1, len(arrays)):
        if has_shape(arrays[index], first_shape):
            continue
        shape = get_shape(arrays[index])
        if not _differ_only_on_axis(shape, first_shape, axis):
            raise ValueError(
                f"arrays[{index}] must have the shape of arrays[0], {first_shape}, on every"
                f" axis but {axis}, got {shape}"
            )
        length += shape[axis] - first_shape[axis]
    result_shape = list(first_shape)
    result_shape[axis] = length
    result = backend.empty(tuple(result_shape), get_dtype(arrays[0]))
    if get_size(result):
        backend._concat(arrays, axis, result)
    return result


@cython.cfunc
def _differ_only_on_axis(
    first: tuple[int, ...], second: tuple[int, ...], axis: cython.Py_ssize_t
) -> cython.bint:
    if len(first) != len(second):
        return False
    index: cython.Py_ssize_t
    for index in range(len(first)):  # noqa: SIM110 - a generator would not compile to a C loop
        if index != axis and first[index] != second[index]:
            return False
    return True
