"""A Graph's lifetime, and the backward pass over its tape."""

cimport cython
cimport numpy as cnp
from cpython.pythread cimport (
    NOWAIT_LOCK, WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_release_lock,
    PyThread_type_lock,
)

from ..backend.arrays cimport get_dtype, get_size, is_float32, reshape_view
from .backward_context cimport BackwardContext
from .node cimport Node
from .tape cimport Tape
from .tensor_core cimport TensorCore

import os

import numpy as np

from ..backend.graph_interface import upload_constant
from ..errors import GraphError

cnp.import_array()

cdef enum:
    MIN_PREFETCH_ENTRIES = 2000  # on a shorter tape, the saved arrays are still in the CPU cache

cdef tuple SCALAR_ONES = (np.array(1, np.float64), np.array(1, np.float32))

cdef PyThread_type_lock leaf_grad_lock  # graphs in several threads may share a leaf


def _reset_lock():
    global leaf_grad_lock
    leaf_grad_lock = PyThread_allocate_lock()
    if leaf_grad_lock == NULL:
        raise MemoryError("cannot allocate a lock")


_reset_lock()
os.register_at_fork(after_in_child=_reset_lock)


cdef class GraphCore(Tape):
    """The compiled base class of Graph."""

    cdef object __weakref__
    cdef bint has_started_backward  # `recompute` reactivates `grad_source` during a replay

    def __del__(self):
        if self.grad_source.is_active:
            self.release()

    def __enter__(self):
        if self.context_token is not None:
            raise GraphError("this graph is already recording")
        self.require_active()
        self.start_recording()
        return self

    def __exit__(self, error_type, error, traceback):
        self.stop_recording()
        if error_type is not None and self.grad_source.is_active:
            self.release()

    @cython.binding(True)  # so that help() shows its signature
    def backward(self, y, grad=None):
        """Add the gradient of `y`, a result that this graph recorded, to each leaf's `.grad`.

        `grad` is the gradient with respect to `y`, in its shape. It is optional if `y` has one
        element, and is never modified. A graph runs backward once; its results are then constants.
        """
        self.require_active()
        if not isinstance(y, TensorCore):
            raise TypeError(f"y must be a Tensor, got {type(y).__name__}")
        cdef TensorCore output = y
        cdef Node node = output.node
        if node is None or node.graph is not self.grad_source:
            raise GraphError(
                "y is not a result that this graph recorded; compute it inside the `with` block"
            )
        if not node.needs_grad:
            raise GraphError("y does not depend on any tensor with requires_grad=True")
        output.get_node(self)  # raises if y was modified through another view
        cdef bint owned = grad is None
        if grad is not None:
            grad = output.as_matching_array("grad", grad)
        elif get_size(output._array) == 1:
            one = SCALAR_ONES[is_float32(get_dtype(output._array))]
            grad = cnp.PyArray_NewCopy(one, cnp.NPY_CORDER)
            grad = reshape_view(grad, node.shape) if node.shape else grad
            grad = upload_constant(output.backend, grad)
        else:
            raise ValueError(f"grad is required, because y has shape {node.shape}, not one element")
        # The GIL is held across the next two statements, so only one thread passes them.
        self.require_active()
        self.has_started_backward, self.grad_source.is_active = True, False
        try:
            node.grad, node.owns_grad = grad, owned
            self.run_backward_functions()
            lock = leaf_grad_lock
            if not PyThread_acquire_lock(lock, NOWAIT_LOCK):
                with nogil:
                    PyThread_acquire_lock(lock, WAIT_LOCK)
            try:
                self.update_leaf_grads()
            finally:
                PyThread_release_lock(lock)
        finally:
            self.release()

    cdef run_backward_functions(self):
        cdef list entries = self.entries
        cdef Py_ssize_t index
        for index in range(len(entries) - 2, -1, -2):
            if index > MIN_PREFETCH_ENTRIES:
                (<BackwardContext>entries[index - 4]).prefetch_saved_arrays()
            if entries[index + 1] is not None:
                (<BackwardContext>entries[index]).run_backward(<tuple>entries[index + 1])
                entries[index + 1] = None

    cdef update_leaf_grads(self):
        """Compute every sum before assigning any, so that an error leaves each `.grad` intact."""
        cdef TensorCore leaf
        cdef Node node
        for leaf, node in self.leaves.values():
            node.grad = node.pop_grad(leaf.backend)
            if node.grad is None or not leaf.grad_source.is_active:  # frozen since forward
                node.grad = None
                continue
            if leaf._grad is not None:
                node.accumulate_grad(leaf.backend, leaf._grad.reshape(node.shape), False)
            node.get_grad_buffer(leaf.backend, None)
        for leaf, node in self.leaves.values():
            if node.grad is not None:
                leaf._grad = node.grad

    cdef release(self):
        """Deactivate the graph, and free what was saved for backward functions that did not run."""
        cdef Py_ssize_t index
        self.grad_source.is_active = False
        for index in range(0, len(self.entries), 2):
            if self.entries[index + 1] is not None:
                self.entries[index + 1] = None
                (<BackwardContext>self.entries[index]).release()
        for _, node in self.leaves.values():
            (<Node>node).release()
        self.leaves.clear()

    cdef require_active(self):
        if self.has_started_backward or not self.grad_source.is_active:
            raise GraphError(
                "this Graph was released by an earlier backward() call or by an exception in its"
                " `with` block; record a new Graph"
            )
