cimport cython

from .node cimport Node
from .storage cimport SavedArray


@cython.final
cdef class BackwardContext:
    cdef readonly str name
    cdef readonly object backend
    cdef readonly tuple inputs  # a Node or None for each operand
    cdef readonly bint owns_grad  # the backward function may overwrite dy, or pass it on as owned
    cdef readonly tuple extra_grads  # of the outputs after the first
    cdef Node output
    cdef tuple extra_outputs  # or None
    cdef SavedArray last_saved  # tail of a linked list
    cdef object backward_function

    cpdef bint needs_input_grad(self, Py_ssize_t index) except -1
    cpdef bint is_leaf_input(self, Py_ssize_t index) except -1
    cpdef tuple get_input_shape(self, Py_ssize_t index)
    cpdef unpack_saved(self, saved, dy)
    cpdef accumulate_grad(self, Py_ssize_t index, grad, bint owned=*)
    cpdef accumulate_grads(self, tuple grads)
    cpdef accumulate_matmul_grad(self, Py_ssize_t index, left, right, alpha, precision)
    cdef run_backward(self, tuple arguments)
    cdef void prefetch_saved_arrays(self) noexcept
    cdef release(self)
    cdef void release_saved_arrays(self) noexcept


cdef call_backward_function(BackwardContext ctx, dy, tuple arguments)
