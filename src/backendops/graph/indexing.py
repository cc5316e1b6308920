"""Advanced indexing, as in NumPy.

The indexed axes are moved to the front and treated as the rows of a table, so that the embedding
kernels sum the gradient, and host indices are validated without a GPU synchronization.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..backend import Array, Backend, Shape
from ..backend.graph_interface import as_float_arrays
from ..backend.recording import HostArgument, get_recording
from .backward_context import BackwardContext
from .embedding import embedding
from .op import Op
from .tensor_core import TensorCore
from .views_core import basic_index, freeze_slice

if TYPE_CHECKING:
    from .tensor import Tensor

_FULL_SLICE = slice(None)
_INDEX_ARRAY_TYPES: Any = np.ndarray, HostArgument


def gather(x: Tensor, key: object) -> Tensor:
    """Return `x[key]`, for a `key` that contains an array of integers or booleans."""
    items = [_normalize_item(x, item) for item in (key if isinstance(key, tuple) else (key,))]
    basic_key, indices = _split_key(items, x.shape)
    is_sliced = any(item not in (_FULL_SLICE, ...) for item in basic_key)
    shape = x._array[basic_key].shape if is_sliced else x.shape
    order = [*indices, *(axis for axis in range(len(shape)) if axis not in indices)]
    is_permuted = order != sorted(order)
    indexed_shape = tuple(shape[axis] for axis in indices)
    row_shape = tuple(shape[axis] for axis in order[len(indices) :])
    rows = _compute_rows(list(indices.values()), indexed_shape)
    table_shape = row_count, row_size = math.prod(indexed_shape), math.prod(row_shape)

    if shape == table_shape and not (is_sliced or is_permuted):
        y = embedding(x, rows)
    elif _is_sparse(rows.size, row_count, row_size):
        y = _gather_sparse(x, basic_key, order, indexed_shape, rows)
    else:
        x = basic_index(x, basic_key) if is_sliced else x
        x = x.transpose(order) if is_permuted else x
        y = embedding(x if x.shape == table_shape else x.reshape(table_shape), rows)
    if y.shape != rows.shape + row_shape:
        y = y.reshape(rows.shape + row_shape)

    # If the arrays are adjacent in the key, NumPy puts their axes at the first one's position.
    positions = [index for index, item in enumerate(items) if isinstance(item, _INDEX_ARRAY_TYPES)]
    if order[0] and positions[-1] - positions[0] == len(positions) - 1:
        end = rows.ndim + order[0]
        y = y.transpose(*range(rows.ndim, end), *range(rows.ndim), *range(end, y.ndim))
    return y


def _is_sparse(index_count: int, row_count: int, row_size: int) -> bool:
    """Return True if a sparse gather costs less than a pass over the entire table.

    Measured in elements, it costs twice its result, 16 to sort each index, and 2**15 per call.
    """
    return row_count * row_size > index_count * (2 * row_size + 16) + 2**15


def _gather_sparse(
    x: Tensor, key: tuple[Any, ...], order: list[int], indexed_shape: Shape, rows: NDArray[np.int64]
) -> Tensor:
    """Gather `rows` of `x[key].transpose(order)`, in time and memory proportional to the result.

    `rows` holds flat indices into `indexed_shape`, the leading axes of that view.
    """
    op = Op("gather", x)
    backend = op.backend
    (source,) = as_float_arrays(backend, "x", op.arrays[0])
    view, rows = source[key].transpose(order), rows.ravel()
    if view.flags.c_contiguous:
        y = backend.embedding(view.reshape(math.prod(indexed_shape), -1), rows)
    else:
        y = view[_unravel_rows(backend, rows, indexed_shape)]
    return op.record(y, _gather_sparse_backward, key, order, indexed_shape, rows)


def _gather_sparse_backward(
    ctx: BackwardContext,
    dy: Array,
    key: tuple[Any, ...],
    order: list[int],
    indexed_shape: Shape,
    rows: Any,
) -> None:
    backend = ctx.backend
    view = ctx.get_strided_grad_buffer(0, dy.dtype)[key].transpose(order)
    if not rows.size:
        return
    dy = backend.reshape(dy, (rows.size, -1))
    inverse: Any
    if isinstance(rows, HostArgument):  # the count of unique rows varies, so write each repeat
        inverse = rows.map(_rank_rows)
        row_grads = backend.embedding(backend.embedding_grad(dy, inverse, rows.size), inverse)
    else:
        rows, inverse = np.unique(rows, return_inverse=True)
        row_grads = backend.embedding_grad(dy, inverse, rows.size)
    indices = _unravel_rows(backend, rows, indexed_shape)
    current = view[indices]
    view[indices] = backend.accumulate(row_grads.reshape(current.shape), current)


def _rank_rows(rows: NDArray[np.int64]) -> NDArray[np.intp]:
    return np.unique(rows, return_inverse=True)[1]


def _unravel_rows(backend: Backend, rows: Any, shape: Shape) -> tuple[Array, ...]:
    """Convert flat indices into `shape` to one index array of `backend` for each axis."""
    is_recorded = isinstance(rows, HostArgument)
    indices = rows.map(np.unravel_index, shape) if is_recorded else np.unravel_index(rows, shape)
    return tuple(map(backend.asarray, indices))


def _normalize_item(x: Tensor, item: Any) -> Any:
    """Convert one item of a key to a NumPy array, unless it is a slice, None or `...`."""
    if item is None or item is ...:
        return item
    if isinstance(item, slice):
        return freeze_slice(item)
    if type(item) is HostArgument and item.dtype.kind in "iu":
        return item
    type_name = type(item).__name__
    if not isinstance(item, TensorCore):
        array = x.backend.to_numpy(item) if hasattr(item, "__dlpack__") else np.asarray(item)
        if not array.size and isinstance(item, list | tuple):
            return array.astype(np.int64)  # NumPy converts an empty list to float64
        if array.dtype.kind in "iu" or (array.dtype.kind == "b" and array.ndim):
            return array
        type_name += f" of {array.dtype}" if array.ndim else ""
    raise TypeError(
        "a Tensor's index must be made of integers, slices, None, ... and arrays of integers or"
        f" booleans, got {type_name}"
    )


def _split_key(items: list[Any], shape: Shape) -> tuple[tuple[Any, ...], dict[int, NDArray[Any]]]:
    """Return the key with `:` for each array, and the index arrays by axis of that key's view."""
    mask_flags = [isinstance(item, np.ndarray) and item.dtype.kind == "b" for item in items]
    axis_counts = [
        item.ndim if is_mask else int(item is not None and item is not ...)
        for item, is_mask in zip(items, mask_flags, strict=True)
    ]
    ellipsis_axes = len(shape) - sum(axis_counts)
    if ellipsis_axes < 0:
        raise IndexError(f"too many indices, {sum(axis_counts)}, for a Tensor of shape {shape}")
    if sum(item is ... for item in items) > 1:
        raise IndexError("an index can have only one ...")
    basic_key: list[Any] = []
    indices = {}
    axis = new_axes = 0
    for item, is_mask, axis_count in zip(items, mask_flags, axis_counts, strict=True):
        if not isinstance(item, _INDEX_ARRAY_TYPES):
            basic_key.append(item)
            axis += ellipsis_axes if item is ... else axis_count
            new_axes += item is None
            continue
        if is_mask and item.shape != shape[axis : axis + axis_count]:
            expected = shape[axis : axis + axis_count]
            raise IndexError(f"a boolean index must have shape {expected}, got {item.shape}")
        for index in item.nonzero() if is_mask else (item,):
            indices[axis + new_axes] = index
            basic_key.append(_FULL_SLICE)
            axis += 1
    return tuple(basic_key), indices


def _compute_rows(indices: list[Any], shape: Shape) -> Any:
    """Return `_ravel_indices`, which a captured call evaluates again before each replay."""
    recording = get_recording()
    if recording is None:
        return _ravel_indices(indices, shape)
    return recording.compute(
        lambda: _ravel_indices([getattr(index, "value", index) for index in indices], shape)
    )


def _ravel_indices(indices: list[NDArray[Any]], shape: Shape) -> NDArray[np.int64]:
    """Validate one index array for each axis of `shape`, and convert them to flat indices."""
    try:
        rows = np.zeros(np.broadcast(*indices).shape, np.int64)
    except ValueError:
        shapes = ", ".join(str(index.shape) for index in indices)
        raise IndexError(f"the index arrays must broadcast together, got {shapes}") from None
    for index, size in zip(indices, shape, strict=True):
        invalid = index[(index < -size) | (index >= size)]
        if invalid.size:
            raise IndexError(f"index {invalid[0]} is out of bounds for an axis of length {size}")
        rows *= size
        rows += index.astype(np.int64) % max(size, 1)
    return rows
