"""Validation of integer indices, such as token ids and class targets."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from .arrays cimport is_host_backend, is_ndarray
from .host_data cimport as_host_array, convert_python_data, is_on_host
from .operands cimport as_backend_array

import numpy as np

from .dtypes import PYTHON_DATA
from .recording import HostArgument, get_recording, reject_host_array

cnp.import_array()


cdef tuple check_indices(backend, name, x, limit, ignored=None):
    """Return `x` as the backend's C-contiguous int64 array, and the count that is not `ignored`.

    The other indices must be in [0, limit). Host indices are checked before they are moved, which
    avoids synchronizing with a device. While `capture` records, they are checked before each
    replay, and a count that depends on their values is a HostArgument.
    """
    if not is_host_backend(backend) and get_recording() is not None:
        if type(x) is HostArgument or not is_on_host(x):
            return record_check(backend, name, x, limit, ignored)
        if isinstance(x, cnp.ndarray):
            reject_host_array(name)
    cdef bint from_host = True
    if not (is_ndarray(x) and cnp.PyArray_TYPE(x) == cnp.NPY_INT64 and cnp.PyArray_ISCARRAY_RO(x)):
        from_host = is_host_backend(backend) or is_on_host(x)
        x = as_int64(backend, name, x, from_host)
    cdef Py_ssize_t count
    if from_host:
        count = count_host_indices(x, limit, ignored)
    else:
        count = backend._count_indices(x, limit, ignored) if x.size else 0
    if count < 0:
        raise_out_of_range(name, x if from_host else backend.to_numpy(x), limit, ignored)
    return backend._from_host(x) if from_host and not is_host_backend(backend) else x, count


cdef raise_out_of_range(name, indices, limit, ignored):
    values = indices.ravel()
    invalid = values[((values < 0) | (values >= limit)) & (values != ignored)][0]
    raise IndexError(f"{name} must be at least 0 and below {limit}, got {invalid}")


cdef tuple record_check(backend, name, x, limit, ignored):
    recording = get_recording()
    if type(x) is not HostArgument:
        array = backend._adopt(name, x)
        x = recording.read_indices(name, array)
        recording.require_unchanged(name, array, x)
    x = x.map(check_host_indices, name, limit, ignored)
    count = x.map(count_other_values, ignored) if x.size and ignored is not None else x.size
    return recording.upload(x), count


def check_host_indices(x, name, limit, ignored):
    """Return the NumPy array `x` as C-contiguous int64, if `check_indices` accepts it."""
    x = as_int64(None, name, x, True)
    if count_host_indices(x, limit, ignored) < 0:
        raise_out_of_range(name, x, limit, ignored)
    return x


def count_other_values(x, ignored):
    return np.count_nonzero(x != ignored)


cdef as_int64(backend, name, x, bint from_host):
    if type(x) in PYTHON_DATA:
        x = convert_python_data(name, x, None)
        if not x.size:  # NumPy takes an empty list for floats
            x = x.astype(np.int64)
    elif backend is not None and (is_host_backend(backend) or not from_host):
        x = as_backend_array(backend, name, x)
    else:
        x = as_host_array(name, x)
    if is_ndarray(x) and cnp.PyArray_ISSIGNED(x):
        return cnp.PyArray_FROM_OTF(x, cnp.NPY_INT64, cnp.NPY_ARRAY_CARRAY_RO)
    if x.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {x.dtype}")
    if x.dtype == np.uint64:  # so that a huge value cannot wrap around to ignore_index
        xp = np if from_host else backend.xp
        x = xp.asarray(xp.minimum(x, np.uint64(2**63 - 1)))
    return x.astype(np.int64, order="C", copy=False)


cdef Py_ssize_t count_host_indices(cnp.ndarray indices, int64_t limit, ignored) except? -1:
    """The host version of the hook `_count_indices`."""
    cdef const int64_t* values = <int64_t*>indices.data
    cdef bint has_ignored = ignored is not None, is_counted, out_of_range = False
    cdef int64_t ignored_value = ignored if has_ignored else 0
    cdef Py_ssize_t size = cnp.PyArray_SIZE(indices), i, count = 0
    cdef uint64_t sign_bits = 0
    if not has_ignored:  # no comparisons, so that it vectorizes on any processor
        for i in range(size):
            sign_bits |= <uint64_t>values[i] | (<uint64_t>limit - 1 - <uint64_t>values[i])
        return -1 if sign_bits >> 63 else size
    for i in range(size):
        is_counted = values[i] != ignored_value
        count += is_counted
        out_of_range |= is_counted & (<uint64_t>values[i] >= <uint64_t>limit)
    return -1 if out_of_range else count
