from ..backend.arrays cimport get_shape
from .node cimport GradSource, Node
from .storage cimport Storage
from .tape cimport Tape


cdef class TensorCore:
    cdef readonly object _array  # never exported to users, who could change its shape
    cdef readonly object backend
    """The Backend whose array holds the values."""
    cdef readonly bint _is_parameter  # it is trainable, or was before it was frozen
    cdef bint _is_leaf
    cdef bint is_view  # created on another tensor's memory by a view op or by detach()
    cdef bint is_copy_on_write  # a logical copy: augmented assignment must not write to `storage`
    cdef object _grad, _name
    cdef tuple _shape  # cached on first use
    cdef Storage storage
    cdef Py_ssize_t version  # the storage's version that `node` describes
    cdef GradSource grad_source
    cdef Node node  # if a graph recorded it
    cdef Node constant_node  # represents it in graphs where it is a constant input

    cdef reset_to_leaf(self)
    cdef set_trainable(self, bint trainable)
    cdef Node get_node(self, Tape tape)
    cdef as_matching_array(self, str name, value)


cdef TensorCore create_tensor(backend, array, Storage storage)


cdef inline bint carries_gradient(TensorCore tensor) noexcept:
    return tensor.grad_source is not None and tensor.grad_source.is_active


cdef inline tuple get_cached_shape(TensorCore tensor):
    if tensor._shape is None:
        tensor._shape = get_shape(tensor._array)
    return tensor._shape
