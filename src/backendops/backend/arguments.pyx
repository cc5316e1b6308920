"""Validation of shapes and of arguments that are not arrays. `name` is for error messages."""

cimport numpy as cnp
from libc.math cimport INFINITY

from .arrays cimport get_ndim, get_shape, get_size, has_shape, replace_last_dim
from .host_data cimport as_host_array, convert_python_data

import operator
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np

cnp.import_array()

Array = Any
Shape = tuple[int, ...]

cdef object MIN_INTEGER = -(2**63), MAX_INTEGER = 2**63 - 1


cpdef check_real(name, value, double low=-INFINITY, double high=INFINITY):
    """Return `value` as a float in [low, high]."""
    if type(value) is not float:
        if type(value) is not int and not isinstance(value, Real):
            raise TypeError(f"{name} must be a real number, got {type(value).__name__}")
        try:
            value = float(value)
        except OverflowError:
            raise ValueError(f"{name} is too large for a float") from None
    if not low <= <double>value <= high:
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}, got {value}")
    return value


cpdef check_integer(name, value, low=MIN_INTEGER, high=MAX_INTEGER):
    """Return `value` as an int in [low, high]."""
    number = value
    if type(value) is not int:
        try:
            number = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} must be an integer, got {type(value).__name__}") from None
    if not low <= number <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, got {number}")
    return number


cpdef tuple check_integers(name, values, low=MIN_INTEGER):
    """Return one integer, or an iterable of them, as a tuple of ints of at least `low`."""
    if type(values) is not tuple and (
        type(values) is int or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0
    ):
        values = (values,)
    return tuple([check_integer(name, value, low) for value in values])


def as_host_integers(name, values):
    """Return a number, a sequence or a host array as a NumPy array, which must hold integers."""
    if isinstance(values, (list, tuple, range, int, float)):
        values = convert_python_data(name, values, None)
    else:
        values = as_host_array(name, values)
    if get_size(values) and not cnp.PyArray_ISINTEGER(values):
        raise TypeError(f"{name} must hold integers, got {values.dtype}")
    return values


cdef Py_ssize_t check_length(name, values) except -1:
    """Return `len(values)`, or raise a TypeError that names the argument."""
    if type(values) is list:
        return len(<list>values)
    try:
        return len(values)
    except TypeError:
        raise TypeError(f"{name} must be a list or a tuple, got {type(values).__name__}") from None


cpdef check_choice(name, value, tuple options):
    """Return `value` if it is one of the strings in `options`."""
    for option in options:
        if value is option:
            return value
    if not isinstance(value, str) or value not in options:
        actual = repr(value) if value is None or isinstance(value, str) else type(value).__name__
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {actual}")
    return value


cpdef Py_ssize_t normalize_axis(name, axis, Py_ssize_t ndim) except -1:
    """Return `axis` as an index in [0, ndim)."""
    cdef Py_ssize_t index = check_integer(name, axis)
    if not -ndim <= index < ndim:
        raise ValueError(f"{name} is {index}, but the operand has {ndim} axes")
    return index + ndim if index < 0 else index


cdef tuple normalize_axes(name, axes, Py_ssize_t ndim):
    if type(axes) is int:
        return (normalize_axis(name, axes, ndim),)
    if type(axes) is tuple and not axes:
        return ()
    cdef list indices = []
    for axis in check_integers(name, axes):
        axis = normalize_axis(name, axis, ndim)
        if axis in indices:
            raise ValueError(f"{name} names an axis twice: {axes}")
        indices.append(axis)
    return tuple(indices)


cpdef bint can_broadcast_to(tuple shape, tuple target) except -1:
    cdef Py_ssize_t axis, extra = len(target) - len(shape)
    if extra < 0:
        return False
    for axis in range(len(shape)):
        if <Py_ssize_t>shape[axis] not in (1, <Py_ssize_t>target[extra + axis]):
            return False
    return True


def broadcast_shapes(names, *shapes, description="shapes"):
    """Return the shape that `shapes` broadcast to. `names` has one word for each."""
    cdef tuple largest = ()
    for shape in shapes:
        if can_broadcast_to(largest, shape):
            largest = shape
        elif not can_broadcast_to(shape, largest):
            break
    else:
        return largest
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        actual = ", ".join([f"{n} has {s}" for n, s in zip(names.split(), shapes)])
        raise ValueError(f"the {description} must broadcast together: {actual}") from None


cdef bint have_same_batch(tuple first, tuple second, Py_ssize_t inner_ndim=2) except -1:
    """Whether two shapes are equal except for their last `inner_ndim` dimensions."""
    cdef Py_ssize_t axis
    if len(first) != len(second):
        return False
    for axis in range(len(first) - inner_ndim):
        if <Py_ssize_t>first[axis] != <Py_ssize_t>second[axis]:
            return False
    return True


cdef tuple get_halved_shape(name, x):
    """Return the shape of `x` with its last dimension, which must be even, halved."""
    require_min_ndim(name, x, 1)
    cdef tuple shape = get_shape(x)
    cdef Py_ssize_t width = shape[-1]
    if width % 2:
        raise ValueError(f"{name} must have a last axis of even length, got shape {shape}")
    return replace_last_dim(shape, width // 2)


cpdef require_shape(name, x, tuple shape):
    if not has_shape(x, shape):
        raise ValueError(f"{name} must have shape {shape}, got {x.shape}")


cdef require_broadcast(name, x, tuple shape):
    if not can_broadcast_to(get_shape(x), shape):
        raise ValueError(f"{name} must broadcast to shape {shape}, got {x.shape}")


cpdef require_min_ndim(name, x, Py_ssize_t min_ndim):
    if get_ndim(x) < min_ndim:
        raise ValueError(f"{name} must have {min_ndim} or more axes, got shape {x.shape}")
