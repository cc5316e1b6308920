"""Validation of attention's arguments, and their conversion to what its hooks take."""

cimport numpy as cnp
from libc.math cimport sqrt
from libc.stdint cimport int64_t

from .arguments cimport (
    check_integer, check_real, have_same_batch, require_broadcast, require_min_ndim, require_shape,
)
from .arrays cimport get_dtype, get_shape, is_float32, is_host_backend, is_ndarray, replace_last_dim
from .host_data cimport convert_python_data, is_on_host
from .operands cimport as_backend_array, as_contiguous, as_float_operands, broadcast_to

import numpy as np

from .arguments import as_host_integers, broadcast_shapes
from .attention_settings import AttentionPositions, AttentionSettings
from .dropout import require_dropout_mask
from .dtypes import BFLOAT16_BITS, FLOAT32, FLOAT64
from .operands import remove_broadcast

cnp.import_array()

cdef object NO_POSITIONS = AttentionPositions(0, None, None)
cdef object new_tuple = tuple.__new__  # it takes half the time of a NamedTuple's constructor


cdef inline bint is_host_float16(x) noexcept:
    """Whether `x` is a float16 NumPy array that needs no conversion."""
    return is_ndarray(x) and cnp.PyArray_TYPE(x) == cnp.NPY_FLOAT16 and cnp.PyArray_ISBEHAVED_RO(x)


cdef bint is_float16(backend, name, x) except -1:
    if is_ndarray(x):
        return cnp.PyArray_TYPE(x) == cnp.NPY_FLOAT16
    dtype = getattr(x, "dtype", FLOAT32)
    if dtype is FLOAT32 or dtype is FLOAT64:
        return False
    return as_backend_array(backend, name, x).dtype == np.float16


cdef inline bint is_host_bfloat16(x) except -1:
    return is_ndarray(x) and get_dtype(x) is BFLOAT16_BITS and cnp.PyArray_ISBEHAVED_RO(x)


cdef bint is_bfloat16_cache(backend, q, k, v) except -1:
    """Whether these are operands for `_attention_bfloat16`. Any other uint16 is a TypeError."""
    return (
        is_host_bfloat16(k) and is_host_bfloat16(v) and is_host_backend(backend)
        and is_ndarray(q) and is_float32(get_dtype(q))
    )


cdef tuple check_float16_cache(backend, q, k, v):
    """Return `k` and `v` as the backend's arrays."""
    if not (is_host_backend(backend) and is_host_float16(k) and is_host_float16(v)):
        k, v = as_backend_array(backend, "k", k), as_backend_array(backend, "v", v)
    if not (is_float32(get_dtype(q)) and (<cnp.dtype?>get_dtype(v)).type_num == cnp.NPY_FLOAT16):
        raise TypeError(
            "a float16 KV cache needs both k and v in float16, and q in float32, got"
            f" q in {q.dtype}, k in {k.dtype} and v in {v.dtype}"
        )
    return k, v


cdef tuple broadcast_batch(backend, q, k, v):
    """Validate the shapes and broadcast the batch axes, except for grouped KV heads."""
    require_min_ndim("q", q, 2)
    require_min_ndim("k", k, 2)
    require_min_ndim("v", v, 2)
    cdef tuple q_shape = get_shape(q), k_shape = get_shape(k), v_shape = get_shape(v)
    if q_shape[-1] != k_shape[-1] or not q_shape[-1]:
        raise ValueError(
            f"q and k must have the same last axis, of 1 or more, got {q_shape} and {k_shape}"
        )
    if k_shape[-2] != v_shape[-2]:
        raise ValueError(f"k and v must have the same length, got {k_shape} and {v_shape}")
    if have_same_batch(k_shape, v_shape) and (
        have_same_batch(q_shape, k_shape) or has_grouped_heads(q_shape, k_shape)
    ):
        return q, k, v

    q_batch, kv_batch = q_shape[:-2], k_shape[:-2]
    if not have_same_batch(k_shape, v_shape):
        kv_batch = broadcast_shapes("k v", kv_batch, v_shape[:-2], description="batch axes")
    q_heads = q_batch[-1] if q_batch else 1
    kv_heads = kv_batch[-1] if kv_batch else 1
    if q_heads > kv_heads > 0:
        if q_heads % kv_heads:
            raise ValueError(
                f"the heads of k and v, on axis -3, must divide those of q,"
                f" got {kv_heads} and {q_heads}"
            )
        if not have_same_batch(q_batch, kv_batch, 1):
            outer = broadcast_shapes(
                "q k", q_batch[:-1], kv_batch[:-1], description="axes before the heads"
            )
            q_batch, kv_batch = (*outer, q_heads), (*outer, kv_heads)
    else:
        q_batch = kv_batch = broadcast_shapes("q k", q_batch, kv_batch, description="batch axes")
    return (
        expand_batch(backend, q, q_shape, q_batch),
        expand_batch(backend, k, k_shape, kv_batch),
        expand_batch(backend, v, v_shape, kv_batch),
    )


cdef inline bint has_grouped_heads(tuple q_shape, tuple k_shape) except -1:
    """Whether the batch axes differ only in that the heads of k divide those of q."""
    if min(len(q_shape), len(k_shape)) < 3 or not have_same_batch(q_shape, k_shape, 3):
        return False
    cdef Py_ssize_t q_heads = q_shape[-3], kv_heads = k_shape[-3]
    return q_heads > kv_heads > 0 and q_heads % kv_heads == 0


cdef inline expand_batch(backend, x, tuple shape, tuple batch):
    return x if shape[:-2] == batch else broadcast_to(backend, x, batch + shape[-2:])


cdef tuple check_positions(
    backend, tuple q_shape, tuple k_shape, causal, offset, window, cu_seqlens
):
    """Return `(causal, positions)`, without a causal mask or a window that masks no key."""
    cdef Py_ssize_t query_count = q_shape[-2], key_count = k_shape[-2]
    if type(causal) is not bool and getattr(causal, "ndim", False):
        raise TypeError("causal must be True or False, got an array; pass that as mask")
    if window is not None:
        window = check_integer("window", window, 1)
        if not causal:
            raise ValueError("window limits the causal mask, so it needs causal=True")
        if window >= max(query_count, key_count):
            window = None
    if cu_seqlens is not None:
        if offset is not None:
            raise ValueError(
                "offset must be None with cu_seqlens: each sequence starts at its key 0"
            )
        cu_seqlens = check_cu_seqlens(backend, cu_seqlens, query_count, key_count)
        return causal, new_tuple(AttentionPositions, (0, window, cu_seqlens))
    if causal and not (offset is None or type(offset) is int):
        offset = check_array_offset(backend, offset, q_shape, key_count)
    else:
        offset = check_offset(offset, causal, query_count, key_count)
    if window is None and type(offset) is int:
        if offset >= key_count - 1:  # the first query already attends to every key
            return False, NO_POSITIONS
        if offset == 0:
            return causal, NO_POSITIONS
    return causal, new_tuple(AttentionPositions, (offset, window, None))


cdef check_offset(offset, bint causal, Py_ssize_t query_count, Py_ssize_t key_count):
    """Return the position of the first query among the keys, clipped below at -query_count."""
    if offset is None:
        if causal and query_count != key_count:
            raise ValueError(
                f"causal attention of {query_count} queries on {key_count} keys needs an offset:"
                f" offset={key_count - query_count} if the queries are the last positions, as with"
                " a KV cache, or offset=0 if they are the first"
            )
        return 0
    if not causal:
        raise ValueError("offset positions the causal mask, so it needs causal=True")
    offset = check_integer("offset", offset)
    if offset > 0 and offset + query_count > key_count:
        raise ValueError(
            f"offset + queries must not exceed the number of keys, got offset={offset} with"
            f" {query_count} queries and {key_count} keys; if k and v are a KV cache, it is too"
            " short to hold these positions"
        )
    return max(offset, -query_count)


cdef check_array_offset(backend, offset, tuple q_shape, Py_ssize_t key_count):
    """Return an int or an int64 array.

    For a device, an array stays one, so that a call and its replay select the same kernel.
    """
    cdef Py_ssize_t query_count = q_shape[-2]
    if is_device_array(backend, offset):
        if not hasattr(offset, "astype"):  # else convert first: `capture` does that on the host
            offset = as_backend_array(backend, "offset", offset)
        if offset.dtype.kind == "i" and offset.size and offset.shape in ((), q_shape[:-2][:1]):
            offset = offset.astype(np.int64, order="C", copy=False)
            offset = as_backend_array(backend, "offset", offset)
            if backend._count_indices(offset, max(key_count - query_count, 0) + 1, None) >= 0:
                return offset
        offset = backend.to_numpy(offset)  # a value is negative or invalid
    if is_ndarray(offset) and not (is_host_backend(backend) or offset.ndim):
        offset = check_offset(as_host_integers("offset", offset), True, query_count, key_count)
        return offset if offset < 0 else backend._from_host(np.array(offset, np.int64))
    if not (isinstance(offset, (list, tuple, range)) or getattr(offset, "ndim", 0)):
        return check_offset(offset, True, query_count, key_count)
    cdef list offsets = [
        check_offset(x, True, query_count, key_count) for x in list_integers("offset", offset)
    ]
    if len(q_shape) < 3 or len(offsets) != q_shape[0]:
        raise ValueError(
            "offset must be an integer, or one for each index of the first batch axis, got"
            f" {len(offsets)} for batch axes {q_shape[:-2]}"
        )
    if is_host_backend(backend) and offsets and offsets.count(offsets[0]) == len(offsets):
        return offsets[0]
    return create_int64_vector(offsets)


cdef check_cu_seqlens(backend, cu_seqlens, Py_ssize_t query_count, Py_ssize_t key_count):
    """Return a copy of `cu_seqlens` as a host int64 array."""
    if is_device_array(backend, cu_seqlens):
        cu_seqlens = backend.to_numpy(as_backend_array(backend, "cu_seqlens", cu_seqlens))
    cdef list bounds = list_integers("cu_seqlens", cu_seqlens)
    if query_count != key_count:
        raise ValueError(
            f"cu_seqlens needs as many queries as keys, got {query_count} and {key_count}"
        )
    if not bounds or bounds[0] != 0 or bounds[-1] != query_count:
        actual = f"{bounds[0]} and {bounds[-1]}" if bounds else "no values"
        raise ValueError(
            f"cu_seqlens must start at 0 and end at the token count, {query_count}, got {actual};"
            " it is [0, *cumsum(lengths)]"
        )
    for start, stop in zip(bounds, bounds[1:]):
        if stop < start:
            raise ValueError(f"cu_seqlens must not decrease, got {start} followed by {stop}")
    return create_int64_vector(bounds)


cdef inline bint is_device_array(backend, x) except -1:
    return not (is_host_backend(backend) or is_on_host(x))


cdef list list_integers(name, values):
    """Return a one-dimensional host sequence or array of integers as a list."""
    values = as_host_integers(name, values)
    if cnp.PyArray_NDIM(values) != 1:
        raise ValueError(f"{name} must be one-dimensional, got shape {values.shape}")
    return cnp.PyArray_ToList(values)


cdef create_int64_vector(list values):
    cdef cnp.npy_intp index, length = len(values)
    cdef cnp.ndarray vector = cnp.PyArray_EMPTY(1, &length, cnp.NPY_INT64, False)
    for index in range(length):
        (<int64_t*>vector.data)[index] = values[index]
    return vector


cdef tuple check_settings(
    backend, tuple q_shape, tuple k_shape, mask, causal, scale, dropout, bias
):
    """Return `(settings, bias)` as the hooks take them."""
    key_count = k_shape[-2]
    if mask is not None:
        if isinstance(mask, (list, tuple, int)):
            mask = as_boolean_mask(backend, convert_python_data("mask", mask, None))
            mask = backend._from_host(mask)
        mask = as_boolean_mask(backend, as_backend_array(backend, "mask", mask))
        mask = broadcast_to_scores(backend, "mask", mask, replace_last_dim(q_shape, key_count))
    if bias is not None:
        bias = broadcast_to_scores(backend, "bias", bias, replace_last_dim(q_shape, key_count))
    if dropout is not None:
        require_dropout_mask("dropout", dropout)
    scale = 1 / sqrt(q_shape[-1]) if scale is None else check_real("scale", scale)
    return new_tuple(AttentionSettings, (mask, bool(causal), scale, dropout)), bias


cdef inline broadcast_to_scores(backend, name, x, tuple shape):
    require_broadcast(name, x, shape)
    return broadcast_to(backend, x, shape)


cdef tuple check_saved(backend, dy, y, stats):
    """Return forward's `(y, stats)`, or two Nones if `stats` is None. `dy` is already valid."""
    if stats is None:
        return None, None
    if y is None:
        raise ValueError("stats needs y: pass both results of attention(..., return_stats=True)")
    dy, y, stats = as_float_operands(backend, "dy y stats", (dy, y, stats))
    require_shape("y", y, get_shape(dy))
    require_shape("stats", stats, replace_last_dim(get_shape(dy), 2))
    return y, as_contiguous(backend, stats)


def as_boolean_mask(backend, mask):
    """Return a boolean mask, given one of booleans or of integers that are 0 or 1."""
    if mask.dtype.kind == "b":
        return mask
    if mask.dtype.kind not in "iu":
        raise TypeError(
            f"mask must hold booleans or 0 and 1 as integers, True where to attend, got"
            f" {mask.dtype}; pass floats that are to be added to the scores as bias"
        )
    compact = remove_broadcast(mask)
    # Reading a device's values would synchronize, so there any nonzero integer counts as True.
    if isinstance(compact, np.ndarray) and ((compact < 0) | (compact > 1)).any():
        raise ValueError(
            "mask must hold only 0 and 1; pass numbers that are to be added to the scores as bias"
        )
    return broadcast_to(backend, compact.astype(bool, order="C"), mask.shape)
