cimport cython

from .node cimport GradSource, Node
from .storage cimport Recomputation, SavedArray, Storage
from .tape cimport Tape
from .tensor_core cimport TensorCore


@cython.final
cdef class Op:
    cdef readonly str name
    cdef readonly object backend
    cdef readonly tuple arrays
    cdef readonly bint needs_grad
    cdef Tape tape  # None outside a graph
    cdef GradSource grad_source  # of the outputs
    cdef tuple operands
    cdef tuple inputs  # a Node or None for each operand, inside a graph
    cdef tuple extra_outputs  # the Nodes of the outputs after the first, or None
    cdef Py_ssize_t index_operand
    cdef SavedArray last_saved  # tail of a linked list
    cdef Recomputation recomputation  # of the first output

    cdef initialize(self, str name, tuple operands, Py_ssize_t index_operand)
    cdef merge_nested_grad_sources(self, items, int max_depth)
    cpdef bint needs_input_grad(self, Py_ssize_t index) except -1
    cpdef save_for_backward(self, Py_ssize_t index, Py_ssize_t needed_by=*)
    cpdef save_or_recompute(self, Py_ssize_t index, Py_ssize_t needed_by)
    cpdef bint should_recompute(self, array) except -1
    cpdef save_output(self, array)
    cdef TensorCore record_output(self, array, backward_function, tuple saved)
    cdef TensorCore record_view(self, array, backward_function, tuple saved)
    cdef Storage get_input_storage(self)
    cdef TensorCore create_output(self, array)
    cdef Node attach_node(self, TensorCore tensor)
    cdef TensorCore record_tensor(self, TensorCore tensor, backward_function, tuple saved)


cpdef Op create_op(str name, tuple operands, Py_ssize_t index_operand=*)
cpdef Op create_arithmetic_op(str name, a, b)


cdef inline Op create_unary_op(str name, x):
    return create_op(name, (x,))
