"""The backward half of an op: its saved arrays, and the accumulation of its input gradients."""

cimport cython
cimport numpy as cnp
from cpython.tuple cimport PyTuple_New

from ..backend.arrays cimport has_shape, is_contiguous, is_ndarray, reverse_axes, set_tuple_item
from ..backend.graph_interface import accumulate_matmul, sum_to_shape
from .node cimport Node
from .storage cimport Recomputation, SavedArray, is_unchanged

import numpy as np

from ..errors import GraphError

cdef extern from *:
    void __builtin_prefetch(const void*)

cnp.import_array()

cdef enum:
    CACHE_LINE_BYTES = 64
    PREFETCH_LINES = 16  # the hardware prefetcher continues from there


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class BackwardContext:
    """A recorded op. Backward calls `backward_function(ctx, dy, *saved)` with it as `ctx`."""

    @property
    def outputs(self):
        """The Node of each output."""
        return (self.output, *(self.extra_outputs or ()))

    cpdef bint needs_input_grad(self, Py_ssize_t index) except -1:
        """Return True if operand `index` needs a gradient."""
        cdef Node node = <Node>self.inputs[index]
        return node is not None and node.needs_grad

    cpdef bint is_leaf_input(self, Py_ssize_t index) except -1:
        """Return True if the gradient of operand `index` will be stored in its `grad`."""
        return self.needs_input_grad(index) and (<Node>self.inputs[index]).is_leaf

    cpdef tuple get_input_shape(self, Py_ssize_t index):
        """Return the shape of operand `index`."""
        return (<Node>self.inputs[index]).shape

    cpdef unpack_saved(self, saved, dy):
        """Convert a saved array, list, number or Recomputation to an array of `dy`'s dtype."""
        if is_ndarray(saved):
            return saved
        cdef Recomputation call
        if type(saved) is Recomputation:
            call = <Recomputation>saved
            require_unchanged(call.last_saved, self.name)
            return call.function(*substitute_copies(call.arguments, call.last_saved))
        if isinstance(saved, (list, tuple, float, int, np.generic)):
            return self.backend.asarray(saved, dy.dtype)
        return saved

    def owns_first_saved_array(self):
        """Return True if no tensor, other op or caller references the first saved array."""
        cdef SavedArray saved = self.last_saved
        while saved is not None and saved.previous is not None:
            saved = saved.previous
        return saved is not None and saved.is_only_reference()

    cpdef accumulate_grad(self, Py_ssize_t index, grad, bint owned=True):
        """Add `grad`, summed over broadcast axes, to the gradient of operand `index`, if needed.

        `owned` transfers ownership of `grad`: the caller must not use it afterwards.
        """
        if not self.needs_input_grad(index):
            return
        cdef Node node = <Node>self.inputs[index]
        if not has_shape(grad, node.shape):
            grad, owned = sum_to_shape(self.backend, grad, node.shape), True
        node.accumulate_grad(self.backend, grad, owned)

    cpdef accumulate_grads(self, tuple grads):
        """Accumulate `grads`, which holds one owned array for each operand."""
        cdef Py_ssize_t index
        for index in range(len(grads)):
            self.accumulate_grad(index, grads[index], True)

    cpdef accumulate_matmul_grad(self, Py_ssize_t index, left, right, alpha, precision):
        """Add `alpha * left @ right`, which has the shape of operand `index`, to its gradient."""
        cdef Node node = <Node>self.inputs[index]
        if node.axes is not None and node.axes == (1, 0):  # so `x @ w.T` costs what trans_b does
            node, left, right = node.base, reverse_axes(right), reverse_axes(left)
        if node.grad is not None and node.owns_grad and is_contiguous(node.grad):
            accumulate_matmul(self.backend, node.grad, left, right, alpha, precision)
        else:
            grad = accumulate_matmul(self.backend, None, left, right, alpha, precision)
            node.accumulate_grad(self.backend, grad, True)

    def get_owned_grad(self, Py_ssize_t index):
        """Return operand `index`'s gradient so far if it is owned and C-contiguous, else None."""
        cdef Node node = <Node>self.inputs[index]
        if node.grad is not None and node.owns_grad and is_contiguous(node.grad):
            return node.grad
        return None

    def get_grad_buffer(self, Py_ssize_t index, dtype):
        """Return the C-contiguous gradient of operand `index`, for accumulation in place."""
        return (<Node>self.inputs[index]).get_grad_buffer(self.backend, dtype)

    def get_strided_grad_buffer(self, Py_ssize_t index, dtype):
        """`get_grad_buffer` with any strides, which needs no allocation for a view operand."""
        return (<Node>self.inputs[index]).get_strided_grad_buffer(self.backend, dtype)

    cdef run_backward(self, tuple arguments):
        dy = self.output.pop_grad(self.backend)
        self.owns_grad = self.output.owns_grad
        cdef bint has_grad = dy is not None
        cdef Node node
        if self.extra_outputs is not None:
            self.extra_grads = tuple([node.pop_grad(self.backend) for node in self.extra_outputs])
            for grad in self.extra_grads:
                has_grad |= grad is not None
        if has_grad:
            call_backward_function(self, dy, arguments)
        self.extra_grads = None
        self.release_saved_arrays()

    cdef void prefetch_saved_arrays(self) noexcept:
        cdef SavedArray saved = self.last_saved
        cdef Py_ssize_t line
        cdef char* data
        while saved is not None:
            if is_ndarray(saved.array):
                __builtin_prefetch(cnp.PyArray_DIMS(<cnp.ndarray>saved.array))
                data = cnp.PyArray_BYTES(<cnp.ndarray>saved.array)
                for line in range(PREFETCH_LINES):
                    __builtin_prefetch(data + CACHE_LINE_BYTES * line)
            saved = saved.previous

    cdef release(self):
        self.extra_grads = None
        self.release_saved_arrays()
        self.output.release()
        for node in self.extra_outputs or ():
            (<Node>node).release()

    cdef void release_saved_arrays(self) noexcept:
        while self.last_saved is not None:  # iteratively: a long list would overflow the C stack
            self.last_saved = self.last_saved.previous


cdef call_backward_function(BackwardContext ctx, dy, tuple arguments):
    require_unchanged(ctx.last_saved, ctx.name)
    backward_function = ctx.backward_function  # a checkpointed op's replaces itself as it runs
    arguments = substitute_copies(arguments, ctx.last_saved)
    cdef tuple all_arguments = PyTuple_New(2 + len(arguments))
    set_tuple_item(all_arguments, 0, ctx)
    set_tuple_item(all_arguments, 1, dy)
    cdef Py_ssize_t index
    for index in range(len(arguments)):
        set_tuple_item(all_arguments, 2 + index, arguments[index])
    backward_function(*all_arguments)


cdef require_unchanged(SavedArray last_saved, op_name):
    if not is_unchanged(last_saved):
        raise GraphError(
            f"a tensor that the gradient of {op_name} needs was overwritten after the forward pass,"
            " by an in-place dropout or a parameter update; run backward first"
        )


cdef tuple substitute_copies(tuple arguments, SavedArray saved):
    """Return `arguments`, with each saved array that has since been copied replaced by its copy."""
    while saved is not None:
        if saved.copy is not None:
            arguments = tuple([saved.copy if x is saved.array else x for x in arguments])
        saved = saved.previous
    return arguments
