"""Writing keys and values into a KV cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import cython
import numpy as np
from cython.cimports.backendops.backend.arguments import have_same_batch
from cython.cimports.backendops.backend.arrays import (
    get_dtype,
    get_shape,
    get_size,
    has_shape,
    is_float32,
    is_host_backend,
    is_ndarray,
    may_overlap,
)
from cython.cimports.backendops.backend.indices import check_indices
from cython.cimports.backendops.backend.operands import as_float_operands
from cython.cimports.backendops.backend.outputs import require_writable
from cython.cimports.numpy import (
    NPY_FLOAT16,
    NPY_INT64,
    PyArray_EMPTY,
    PyArray_FillWithScalar,
    PyArray_ISCARRAY,
    PyArray_TYPE,
    import_array,
)

from .arguments import Array
from .base import BackendBase
from .dtypes import ignore_float_errors

if TYPE_CHECKING:
    from . import Backend

import_array()

_FLOAT16 = np.dtype(np.float16)


@cython.annotation_typing(False)
class KVCacheOps(BackendBase):
    def write_kv_cache(
        self: Backend,
        keys: Array,
        values: Array,
        k: Array,
        v: Array,
        *,
        offset: int | Sequence[int] | Array = 0,
    ) -> None:
        """Store `k` in `keys` and `v` in `values`, from position `offset` on.

        `k` and `v` are `(batch, heads, length, dim)`, and the caches have a capacity in place of
        the length. `offset` is an integer, or one for each row of the batch. The caches may both be
        float16 if `k` and `v` are float32. A position outside them raises ValueError.
        """
        k, v = as_float_operands(self, "k v", (k, v))
        k_shape, v_shape = get_shape(k), get_shape(v)
        if len(k_shape) != 4 or len(v_shape) != 4 or not have_same_batch(k_shape, v_shape, 1):
            raise ValueError(
                "k and v must have the shape (batch, heads, length, dim), and may differ only in"
                f" dim, got {k_shape} and {v_shape}"
            )
        keys_shape = get_shape(keys) if is_ndarray(keys) else getattr(keys, "shape", ())
        dtype = get_dtype(k)
        capacity = keys_shape[2] if len(keys_shape) == 4 else k_shape[2]
        if is_float32(dtype) and _is_float16(keys):
            dtype = _FLOAT16
        _require_cache(self, "keys", keys, (k_shape[0], k_shape[1], capacity, k_shape[3]), dtype)
        _require_cache(
            self, "values", values, (k_shape[0], k_shape[1], capacity, v_shape[3]), dtype
        )
        offsets = _check_offsets(self, offset, k_shape[0], k_shape[2], capacity)
        if may_overlap(self, k, keys):
            k = self.copy(k)
        if may_overlap(self, v, keys) or may_overlap(self, v, values):
            v = self.copy(v)
        if get_size(k):
            self._write_kv_cache(keys, k, offsets)
        if get_size(v):
            self._write_kv_cache(values, v, offsets)

    @ignore_float_errors
    def _write_kv_cache(self, cache: Array, x: Array, offsets: Array) -> None:
        """`cache[i, :, offsets[i] : offsets[i] + length] = x[i]`, for 4-D arrays.

        `offsets` is contiguous int64, in range, and of shape `(batch,)`, or `()` for every row.
        `cache` has any strides, may be float16, and on the host may be misaligned or byte-swapped.
        """
        starts = np.broadcast_to(self.to_numpy(offsets), x.shape[:1]).tolist()
        for row, start in enumerate(starts):
            cache[row, :, start : start + x.shape[2]] = x[row]


@cython.cfunc
def _is_float16(cache: Any) -> cython.bint:
    if is_ndarray(cache):
        return bool(PyArray_TYPE(cache) == NPY_FLOAT16)
    return getattr(getattr(cache, "dtype", None), "type", None) is np.float16


@cython.cfunc
def _require_cache(
    backend: Backend, name: str, cache: Array, shape: tuple[int, ...], dtype: Any
) -> None:
    """`require_writable`, whose own fast path excludes float16."""
    if not (
        is_ndarray(cache)
        and is_host_backend(backend)
        and PyArray_ISCARRAY(cache)
        and get_dtype(cache) is dtype
        and has_shape(cache, shape)
    ):
        require_writable(backend, name, cache, shape, dtype)


@cython.cfunc
def _check_offsets(
    backend: Backend, offset: Any, row_count: Any, length: Any, capacity: Any
) -> Array:
    """Return `offset` as the hook takes it."""
    if type(offset) is int and 0 <= offset <= capacity - length and is_host_backend(backend):
        offsets = PyArray_EMPTY(0, cython.NULL, NPY_INT64, False)
        PyArray_FillWithScalar(offsets, offset)
        return offsets
    try:
        offsets, _ = check_indices(backend, "offset", offset, max(capacity - length + 1, 0))
    except IndexError as error:
        raise ValueError(
            f"{error}: offset + {length} tokens must fit in the KV cache's capacity, {capacity}"
        ) from None
    shape = get_shape(offsets)
    if shape and shape != (row_count,):
        raise ValueError(
            f"offset must be an integer, or one for each of {row_count} rows, got shape {shape}"
        )
    return offsets
