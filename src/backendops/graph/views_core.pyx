"""Reshape, transpose and basic indexing. They launch no kernel, so this code is their full cost."""

cimport numpy as cnp

from ..backend.arguments cimport normalize_axes
from ..backend.arrays cimport MAX_AXES, get_ndim, is_contiguous, permute_axes
from ..backend.graph_interface cimport as_float_operands
from .backward_context cimport BackwardContext
from .node cimport Node, invert_permutation
from .op cimport Op, create_unary_op
from .tape cimport is_grad_disabled
from .tensor_core cimport TensorCore, create_tensor

import operator

import numpy as np

cnp.import_array()

cdef tuple REVERSED_AXES = tuple(range(MAX_AXES))[::-1]


def reshape(TensorCore x, tuple shape):
    """Return `x` in another shape, as a view if its strides allow."""
    cdef Op op = create_unary_op("reshape", x)
    source = x._array
    y = op.backend.reshape(source, unpack_varargs(shape))
    if is_contiguous(source) or op.backend.xp.may_share_memory(source, y):
        return set_base(op, op.record_view(y, _reshape_backward, ()), None, None)
    return set_base(op, op.record_output(y, _reshape_backward, ()), None, None)


cdef inline TensorCore set_base(Op op, TensorCore y, tuple axes, tuple key):
    """Call `Node.set_base` for `y`, the output of `op`, and return `y`."""
    if op.needs_grad:
        y.node.set_base(<Node>op.inputs[0], axes, key)
    return y


def _reshape_backward(BackwardContext ctx, dy):
    ctx.accumulate_grad(0, ctx.backend.reshape(dy, ctx.get_input_shape(0)), ctx.owns_grad)


def transpose(TensorCore x, tuple axes):
    """Return a view of `x` with its axes in the order `axes`, or reversed if that is empty."""
    cdef Op op = create_unary_op("transpose", x)
    cdef Py_ssize_t ndim = get_ndim(x._array)
    axes = unpack_varargs(axes)
    if axes and len(axes) != ndim:
        raise ValueError(f"axes must list all {ndim} axes in their new order, got {axes}")
    axes = normalize_axes("axes", axes, ndim) if axes else REVERSED_AXES[MAX_AXES - ndim:]
    cdef TensorCore y = op.record_view(permute_axes(x._array, axes), _transpose_backward, (axes,))
    return set_base(op, y, axes, None)


def _transpose_backward(BackwardContext ctx, dy, tuple axes):
    ctx.accumulate_grad(0, permute_axes(dy, invert_permutation(axes)), ctx.owns_grad)


cdef tuple unpack_varargs(tuple arguments):
    """Return integers that were passed as separate arguments or as one sequence."""
    if len(arguments) == 1 and isinstance(arguments[0], (tuple, list)):
        return tuple(arguments[0])
    return arguments


def basic_index(x, key):
    """Return the view `x[key]`, or None unless `key` has only integers, slices, None and `...`."""
    cdef list items = []
    cdef bint has_ellipsis = False
    for item in <tuple>key if isinstance(key, tuple) else (key,):
        if type(item) is slice:
            item = freeze_slice(item)
        elif item is Ellipsis:
            has_ellipsis = True
        elif item is not None and type(item) is not int:
            if isinstance(item, bool) or not isinstance(item, (int, np.integer)):
                return None
        items.append(item)
    if not has_ellipsis:
        items.append(...)  # so that a single element is a 0-d view, not a scalar
    key = tuple(items)
    cdef Op op = create_unary_op("slice", x)
    source, = as_float_operands(op.backend, "x", op.arrays)
    return set_base(op, op.record_view(source[key], _slice_backward, (key,)), None, key)


cpdef freeze_slice(slice item):
    """Convert the bounds to int: `start += 1` would change a 0-d array bound before backward."""
    bounds = item.start, item.stop, item.step
    for bound in bounds:
        if bound is not None and type(bound) is not int:
            return slice(*[None if x is None else operator.index(x) for x in bounds])
    return item


def _slice_backward(BackwardContext ctx, dy, tuple key):
    (<Node>ctx.inputs[0]).accumulate_slice_grad(ctx.backend, key, dy, ctx.owns_grad)


def create_lazy_copy(x):
    """Return `x` as a Tensor that shares its memory until it is the target of `+=` or the like."""
    cdef TensorCore source = x if isinstance(x, TensorCore) else None, copy
    if source is None or source._is_parameter or is_grad_disabled():
        copy = basic_index(x, ...)
    else:  # the same node serves both, so no op is recorded
        copy = create_tensor(source.backend, source._array, source.storage)
        copy.node, copy.grad_source, copy.version = source.node, source.grad_source, source.version
    copy.is_copy_on_write = True
    return copy


def concat_backward(BackwardContext ctx, dy, Py_ssize_t axis, bint is_new_axis):
    """Accumulate a slice of `dy` for each operand of `concat`, or of `stack` if `is_new_axis`."""
    cdef list key = [slice(None)] * axis + [None, ...]
    cdef Py_ssize_t index, start, stop = 0
    for index in range(len(ctx.inputs)):
        start = stop
        stop += 1 if is_new_axis else <Py_ssize_t>ctx.get_input_shape(index)[axis]
        if ctx.needs_input_grad(index):
            key[axis] = index if is_new_axis else slice(start, stop)
            ctx.accumulate_grad(index, dy[tuple(key)], False)
