"""Validation of `out` arguments, and the choice of the buffer that a hook writes to."""

cimport numpy as cnp

from .arguments cimport require_shape
from .arrays cimport are_conforming, is_contiguous, is_direct_output, is_host_backend, may_overlap
from .host_data cimport is_masked

cnp.import_array()


cdef get_output_buffer(backend, out, tuple shape, dtype, tuple may_alias=(), tuple disjoint=()):
    """Return the array for a hook to write: `out` if the contract allows it, else a new array.

    `out` may be identical to an input in `may_alias`, but must not otherwise overlap one of those
    or one in `disjoint`.
    """
    if out is None or not can_write_directly(backend, out, shape, dtype):
        return backend.empty(shape, dtype)
    for x in may_alias:
        if x is not None and x is not out and may_overlap(backend, x, out):
            return backend.empty(shape, dtype)
    for x in disjoint:
        if x is not None and may_overlap(backend, x, out):
            return backend.empty(shape, dtype)
    return out


cdef bint can_write_directly(backend, out, tuple shape, dtype) except -1:
    if is_direct_output(backend, out, shape, dtype):
        return True
    require_writable(backend, "out", out, shape, dtype)
    return is_contiguous(out) and are_conforming(backend, (out,), 0)


cdef copy_to_out(backend, buffer, out):
    """Return the result of a call whose hook wrote to `buffer`, copied to `out` if need be."""
    if out is None or out is buffer:
        return buffer
    if out.size and are_conforming(backend, (out,), 0):
        backend._copy(buffer, out)
    else:
        out[...] = buffer
    return out


cpdef require_writable(backend, name, x, tuple shape, dtype):
    """Raise unless `x` is a writable array of the backend with this `shape` and `dtype`."""
    if is_direct_output(backend, x, shape, dtype):
        return
    array_type = backend.array_type
    if not isinstance(x, array_type) or is_masked(x):
        raise TypeError(
            f"{name} must be a {array_type.__module__}.{array_type.__name__},"
            f" got {type(x).__module__}.{type(x).__name__}"
        )
    if x.dtype != dtype and x.dtype.newbyteorder("=") != dtype:
        raise TypeError(f"{name} must be {dtype} like the operands, got {x.dtype}")
    require_shape(name, x, shape)
    if not getattr(x.flags, "writeable", True):
        raise ValueError(f"{name} is read-only")
    if not is_contiguous(x):
        for stride, size in zip(x.strides, shape):
            if stride == 0 and size > 1:
                raise ValueError(f"{name} is a broadcast view, whose elements share memory")
    if not is_host_backend(backend):
        backend._writable(name, x, shape, dtype)
