cimport cython

from .storage cimport Recomputation


cdef struct Span:  # a range along one axis, with the full extent of every other axis
    Py_ssize_t axis  # or FULL_ARRAY, or NOT_A_SPAN
    Py_ssize_t start
    Py_ssize_t stop


@cython.final
cdef class GradSource:
    cdef bint is_active


@cython.final
cdef class Node:
    cdef readonly tuple shape
    cdef readonly object name
    cdef readonly bint needs_grad
    cdef GradSource graph  # of the graph that recorded the value
    cdef bint is_leaf
    cdef Recomputation recomputation
    cdef object grad
    cdef bint owns_grad  # nothing else references `grad`, so it may be modified in place

    # This value is `base.transpose(axes)`, `base[key]`, or with neither `base.reshape(shape)`.
    cdef Node base  # or None
    cdef tuple axes, key
    cdef int view_depth  # the length of the chain of bases

    # Slice gradients not yet added to `grad`, as (start, stop, array) along `pending_axis`.
    cdef list pending_slices
    cdef Py_ssize_t pending_axis, pending_length

    cdef void set_base(self, Node base, tuple axes, tuple key) noexcept
    cdef accumulate_grad(self, backend, grad, bint owned)
    cdef get_grad_buffer(self, backend, dtype)
    cdef get_strided_grad_buffer(self, backend, dtype)
    cdef accumulate_slice_grad(self, backend, tuple key, grad, bint owned)
    cdef bint can_defer_slice(self, Span span, grad) except -1
    cdef flush_pending_slices(self, backend)
    cdef accumulate_concatenated(self, backend, list grads, Py_ssize_t axis)
    cdef pop_grad(self, backend)
    cdef void release(self) noexcept


cdef tuple invert_permutation(tuple axes)


cdef inline GradSource create_grad_source(bint is_active):
    cdef GradSource source = GradSource.__new__(GradSource)
    source.is_active = is_active
    return source


cdef inline bint awaits_grad(Node node) noexcept:
    return node is not None and node.needs_grad and node.graph.is_active
