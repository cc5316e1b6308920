# The rule by which PyTorch's own op computes a small recorded call. Included by eager.pyx.
#
# An autograd node that is written in Python costs tens of microseconds more than PyTorch's, which
# no kernel can recover on small operands.

from libc.stdint cimport int64_t

from .dlpack cimport DL_FLOAT, DLTensor

import sys

cdef object cpu_backend_type = None


cdef class AtenEquivalent:
    """`function` computes an op as one ATen op, or returns None to leave it to the backend.

    It must give the backend's results up to rounding, also for NaN and infinity and under autocast,
    and must not accept arguments that the backend rejects. It is called if all of these hold:

    - The backend is the built-in `cpu`. A plugin or a subclass receives every call.
    - The operands have at most `max_elements` in total.
    - They are all float32 or all float64. With `has_indices`, that applies only to the first.

    An elementwise op has `max_contiguous_elements`, the limit if each operand is contiguous and has
    either one element or as many as the result. Its result must be within the same limit.
    """

    cdef object function
    cdef Py_ssize_t max_elements, max_contiguous_elements
    cdef bint has_indices

    def __init__(self, function, max_elements, max_contiguous_elements=0, has_indices=False):
        self.function, self.has_indices = function, has_indices
        self.max_elements, self.max_contiguous_elements = max_elements, max_contiguous_elements

    cdef run(self, backend, tuple args):
        """Return the result, or None if the backend must compute it or raise its own error."""
        if not (self.accepts_operands(args) and is_builtin_cpu(backend)):
            return None
        try:
            y = self.function(*args)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return None
        return None if y is None else y.contiguous()

    cdef bint accepts_operands(self, tuple args) except -1:
        cdef DLTensor source, previous
        cdef double element_count = 0, result_size = 0, size
        cdef Py_ssize_t limit = max(self.max_elements, self.max_contiguous_elements)
        cdef int bits = 0
        previous.ndim = 0
        for x in args:
            if not is_tensor(x):
                continue
            read_tensor(x, &source)
            size = count_elements(&source)
            element_count += size
            if self.max_contiguous_elements:
                result_size = count_broadcast_elements(&source, &previous)
                if (
                    not is_contiguous(&source) or 1 < size < result_size
                    or 1 < count_elements(&previous) < result_size
                ):
                    limit = self.max_elements
                previous = source
            if max(element_count, result_size) > limit or source.data == NULL:
                return False
            if bits and self.has_indices:
                continue
            bits = bits or source.bits
            if source.type_code != DL_FLOAT or source.bits != bits or bits < 32:
                return False
        return True


cdef bint is_builtin_cpu(backend) except -1:
    global cpu_backend_type
    if cpu_backend_type is None and type(backend).__module__ == "backendops.cpu.backend":
        cpu_backend_type = sys.modules["backendops.cpu.backend"].CpuBackend
    return type(backend) is cpu_backend_type


cdef bint is_contiguous(const DLTensor* x) noexcept:
    cdef int64_t stride = 1
    cdef int axis
    for axis in reversed(range(x.ndim)):
        if x.shape[axis] != 1 and x.strides[axis] != stride:
            return False
        stride *= x.shape[axis]
    return True


cdef double count_elements(const DLTensor* x) noexcept:
    cdef double count = 1
    cdef int axis
    for axis in range(x.ndim):
        count *= x.shape[axis]
    return count


cdef double count_broadcast_elements(const DLTensor* a, const DLTensor* b) noexcept:
    if a.ndim < b.ndim:
        a, b = b, a
    cdef double count = count_elements(a)
    cdef int axis
    for axis in range(b.ndim):
        if a.shape[a.ndim - b.ndim + axis] == 1:
            count *= b.shape[axis]
    return count
