"""Graph nodes, and the accumulation of their gradients."""

cimport cython
cimport numpy as cnp
from cpython.slice cimport PySlice_GetIndicesEx

from ..backend.arrays cimport has_shape, is_contiguous, permute_axes, reshape_view

from operator import itemgetter

cnp.import_array()

cdef enum:
    # Pending slice gradients double the memory of the gradient, so their size is limited, unless
    # at most MAX_LARGE_SLICES of them cover the value.
    MAX_PENDING_BYTES = 1 << 26
    MAX_LARGE_SLICES = 4
    MAX_VIEW_DEPTH = 4  # bounds the recursion through `Node.base`

cdef enum:  # special values of Span.axis
    FULL_ARRAY = -1
    NOT_A_SPAN = -2

cdef object get_slice_start = itemgetter(0)


@cython.final
@cython.freelist(8)
cdef class GradSource:
    """The leaf or graph that a value's gradient must be propagated to.

    A leaf's source is active while it is trainable, and a graph's until the graph is released.
    A value with no active source is a constant.
    """


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Node:
    """A value in a graph, and its accumulated gradient."""

    cdef void set_base(self, Node base, tuple axes, tuple key) noexcept:
        """Declare this value a view of `base`, which may then receive its gradient directly."""
        if base.view_depth < MAX_VIEW_DEPTH:
            self.base, self.axes, self.key, self.view_depth = base, axes, key, base.view_depth + 1

    cdef accumulate_grad(self, backend, grad, bint owned):
        if self.grad is None:
            self.grad, self.owns_grad = grad, owned
        elif self.owns_grad:
            backend.accumulate(self.grad, grad)
        else:
            self.grad = (backend.accumulate if owned else backend.add)(grad, self.grad)
            self.owns_grad = True

    cdef get_grad_buffer(self, backend, dtype):
        """Return the accumulated gradient as an owned, C-contiguous array."""
        if self.grad is None:
            self.grad = backend.zeros(self.shape, dtype)
        elif not (self.owns_grad and is_contiguous(self.grad)):
            self.grad = backend.copy(self.grad)
        self.owns_grad = True
        return self.grad

    cdef get_strided_grad_buffer(self, backend, dtype):
        """`get_grad_buffer`, but a view that has no gradient yet returns a view of its base's.

        A loop over `x.T[i]` thus allocates one gradient, not one for each `x.T`.
        """
        if self.base is None or self.grad is not None:
            return self.get_grad_buffer(backend, dtype)
        if self.axes is not None:
            return permute_axes(self.base.get_strided_grad_buffer(backend, dtype), self.axes)
        if self.key is not None:
            return self.base.get_strided_grad_buffer(backend, dtype)[self.key]
        return reshape_view(self.base.get_grad_buffer(backend, dtype), self.shape)

    cdef accumulate_slice_grad(self, backend, tuple key, grad, bint owned):
        """Accumulate the gradient of `value[key]`.

        Slices that partition the value along one axis, such as q, k and v or an LSTM's gates, are
        deferred until all have arrived. One concat then replaces an add for each.
        """
        cdef Span span = get_span(key, self.shape)
        if span.axis == FULL_ARRAY:
            return self.accumulate_grad(backend, backend.reshape(grad, self.shape), owned)
        if not self.can_defer_slice(span, grad):
            return backend.accumulate(self.get_strided_grad_buffer(backend, grad.dtype)[key], grad)
        if not owned and getattr(getattr(grad, "base", None), "nbytes", 0) > 2 * grad.nbytes:
            grad = backend.copy(grad)  # a view would keep a much larger array alive
        cdef Py_ssize_t axis = span.axis, length = span.stop - span.start
        shape = (*self.shape[:axis], length, *self.shape[axis + 1:])
        if not has_shape(grad, shape):
            grad = grad.reshape(shape)  # only axes of length 1 differ
        if self.pending_slices is None:
            self.pending_slices, self.pending_axis, self.pending_length = [], axis, 0
        self.pending_slices.append((span.start, span.stop, grad))
        self.pending_length += length
        if self.pending_length >= <Py_ssize_t>self.shape[axis]:
            self.flush_pending_slices(backend)

    cdef bint can_defer_slice(self, Span span, grad) except -1:
        if span.axis == NOT_A_SPAN:
            return False
        if self.pending_slices is not None:
            return span.axis == self.pending_axis
        cdef double slice_count = <double>self.shape[span.axis] / (span.stop - span.start)
        return self.grad is None and (
            slice_count <= MAX_LARGE_SLICES
            or slice_count * <double>grad.nbytes <= MAX_PENDING_BYTES
        )

    cdef flush_pending_slices(self, backend):
        cdef list slices = self.pending_slices
        cdef Py_ssize_t start, stop, covered_length = 0, axis = self.pending_axis
        self.pending_slices = None
        slices.sort(key=get_slice_start)
        for start, stop, _ in slices:
            covered_length = stop if start == covered_length else -1
        if covered_length == <Py_ssize_t>self.shape[axis]:
            return self.accumulate_concatenated(backend, [entry[2] for entry in slices], axis)
        leading_axes = (slice(None),) * axis
        for start, stop, grad in slices:
            buffer = self.get_strided_grad_buffer(backend, grad.dtype)
            backend.accumulate(buffer[(*leading_axes, slice(start, stop))], grad)

    cdef accumulate_concatenated(self, backend, list grads, Py_ssize_t axis):
        """Accumulate `concat(grads, axis)`, in the base's axis order if rows stay contiguous."""
        if self.axes is None or self.axes[-1] != len(self.axes) - 1:
            return self.accumulate_grad(backend, backend.concat(grads, axis), True)
        cdef tuple inverse = invert_permutation(self.axes)
        grads = [permute_axes(grad, inverse) for grad in grads]
        self.base.accumulate_concatenated(backend, grads, self.axes[axis])

    cdef pop_grad(self, backend):
        """Return the complete gradient, or None, and release the node's backward state."""
        if self.pending_slices is not None:
            self.flush_pending_slices(backend)
        grad = self.grad
        self.release()
        return grad

    cdef void release(self) noexcept:
        self.grad = self.pending_slices = self.recomputation = None
        self.base = self.axes = self.key = None


cdef tuple invert_permutation(tuple axes):
    cdef list inverse = list(axes)
    cdef Py_ssize_t index
    for index in range(len(axes)):
        inverse[axes[index]] = index
    return tuple(inverse)


cdef Span get_span(tuple key, tuple shape) except *:
    """Return the Span that `key`, a valid basic index with one `...`, selects from `shape`."""
    cdef Span span = Span(FULL_ARRAY, 0, 0)
    cdef Py_ssize_t axis = 0, size, start, stop, step, length
    for item in key:
        if item is Ellipsis:
            axis += len(shape) - (len(key) - 1 - key.count(None))
        elif item is not None:
            size, step, length = shape[axis], 1, 1
            if type(item) is slice:
                PySlice_GetIndicesEx(item, size, &start, &stop, &step, &length)
            else:
                start = <Py_ssize_t>item % size
            if not length or (step != 1 and length > 1):
                return Span(NOT_A_SPAN, 0, 0)
            if length != size:
                if span.axis != FULL_ARRAY:
                    return Span(NOT_A_SPAN, 0, 0)
                span = Span(axis, start, start + length)
            axis += 1
    return span
