"""Conversion of float operands to the dtype and layout that hooks may assume.

Each function starts with a fast path for conforming arrays, and falls through to the conversions
and error messages. They call only a backend's array methods and hooks, which are in `base.py`.
"""

cimport numpy as cnp
from cpython.tuple cimport PyTuple_New

from .arguments cimport require_broadcast
from .arrays cimport (
    MAX_AXES, are_conforming, count_rows, get_dtype, get_float_type_number, get_ndim, get_shape,
    get_stride_from_end, has_contiguous_rows, is_contiguous, is_host_backend, is_ndarray,
    replace_last_dim, set_tuple_item, swap_axes,
)
from .host_data cimport convert_python_data, get_cast_hint

import numpy as np

from .dtypes import FLOAT32, FLOAT64, FLOAT_DTYPES, PYTHON_DATA

cnp.import_array()

cdef tuple SCALAR_TYPES = (float, int, np.float64, np.float32)
cdef tuple NUMPY_SCALAR_TYPES = (np.floating, np.integer, np.bool_)


def as_float_arrays(backend, names, *operands, Py_ssize_t optional=0):
    """Return `operands` as conforming arrays of one float dtype.

    `names` has a word for each operand. The last `optional` operands may be None.
    """
    return as_float_operands(backend, names, operands, optional)


cdef tuple as_float_operands(backend, names, tuple operands, Py_ssize_t optional=0):
    """`as_float_arrays`, for compiled callers."""
    if are_conforming(backend, operands, optional):
        return operands
    cdef int type_number = get_float_type_number(operands[0])
    if type_number and is_host_backend(backend):  # fast path for arrays mixed with Python scalars
        arrays = PyTuple_New(len(operands))
        for index in range(len(operands)):
            x = operands[index]
            if is_exact_double(x):
                x = make_scalar_array(x, type_number)
            set_tuple_item(arrays, index, x)
        if are_conforming(backend, arrays, optional):
            return arrays
    return convert_operands(backend, names.split(), operands, optional)


cdef tuple as_floats_or_host_scalars(backend, names, tuple operands):
    """`as_float_operands`, but scalars stay on the host if `backend.takes_host_numbers`."""
    if are_conforming(backend, operands, 0):
        return operands
    if is_host_backend(backend) or not backend.takes_host_numbers:
        return as_float_operands(backend, names, operands)
    cdef tuple arrays = tuple([x for x in operands if type(x) not in SCALAR_TYPES])
    if not (arrays and are_conforming(backend, arrays, 0)):
        return as_float_operands(backend, names, operands)
    cdef int type_number = arrays[0].dtype.num
    return tuple([
        make_scalar_array(x, type_number) if type(x) in SCALAR_TYPES else x for x in operands
    ])


cpdef tuple as_float_sequence(backend, name, operands):
    """`as_float_operands`, for a non-empty sequence that is one argument."""
    cdef tuple items = tuple(operands)  # the caller's list could change after the checks
    if are_conforming(backend, items, 0):
        return items
    names = [f"{name}[{index}]" for index in range(len(items))]
    return convert_operands(backend, names, items, 0)


cdef inline bint is_exact_double(x) except -1:
    """Whether `x` is a number that a double holds exactly."""
    return isinstance(x, float) or (type(x) is int and abs(x) <= 2**53)


cdef make_scalar_array(double value, int type_number):
    cdef cnp.ndarray array = cnp.PyArray_EMPTY(0, NULL, type_number, False)
    if type_number == cnp.NPY_FLOAT32:
        (<float*>array.data)[0] = <float>value
    else:
        (<double*>array.data)[0] = value
    return array


cdef tuple convert_operands(backend, list names, tuple operands, Py_ssize_t optional):
    """Scalars and lists take the arrays' dtype, or else float32 unless one is an np.float64."""
    cdef list arrays = list(operands), untyped_indices = []
    dtype, dtype_source = FLOAT32, None
    for index, x in enumerate(operands):
        if type(x) in PYTHON_DATA or isinstance(x, NUMPY_SCALAR_TYPES):
            untyped_indices.append(index)
            if type(x) is np.float64 and not dtype_source:
                dtype = FLOAT64
        elif x is not None or index < len(operands) - optional:
            name = names[index]
            x = arrays[index] = as_backend_array(backend, name, x)
            if x.dtype not in FLOAT_DTYPES:
                hint = get_cast_hint(operands[index])
                raise TypeError(f"{name} must be float32 or float64, got {x.dtype}; {hint}")
            if dtype_source and x.dtype != dtype:
                hint = get_cast_hint(operands[index], dtype.name)
                raise TypeError(
                    f"{name} is {x.dtype} but {dtype_source} is {dtype}; {hint}, before creating"
                    " any Tensor from it"
                )
            dtype, dtype_source = x.dtype, dtype_source or name
    for index in untyped_indices:
        host_array = convert_python_data(names[index], operands[index], dtype)
        arrays[index] = backend._from_host(host_array)
    return tuple(arrays)


cdef as_backend_array(backend, name, x):
    """Return an array of any dtype as the backend's. A NumPy scalar is valid on every device."""
    if isinstance(x, np.generic):
        return backend._from_host(np.asarray(x))
    return backend._adopt(name, x)


cpdef as_contiguous(backend, x):
    """Return `x`, or a copy if it is not C-contiguous."""
    return x if is_contiguous(x) else backend.copy(x)


cpdef broadcast_to(backend, x, tuple shape):
    """Return a read-only view of the backend's array `x`, broadcast to `shape`."""
    require_broadcast("x", x, shape)
    if not is_ndarray(x) or len(shape) > MAX_AXES:
        return backend.xp.broadcast_to(x, shape)
    cdef cnp.ndarray source = <cnp.ndarray>x
    cdef cnp.npy_intp[MAX_AXES] sizes, strides
    cdef int axis, extra = len(shape) - source.ndim
    for axis in range(len(shape)):
        sizes[axis], strides[axis] = shape[axis], 0
        if axis >= extra and source.shape[axis - extra] != 1:
            strides[axis] = source.strides[axis - extra]
    return make_view(source, len(shape), sizes, strides, False)


def upload_constant(backend, x):
    """Move a new host array to the device. Unlike `asarray`, a captured call may do this."""
    return backend._from_host(x)


def remove_broadcast(x):
    """Return a view of `x` with length 1 on each axis whose stride is 0."""
    return x[(*[slice(None if stride else 1) for stride in x.strides], ...)]


cpdef as_matrix(backend, x):
    """Return `x` with its leading axes merged into one."""
    cdef cnp.npy_intp[2] sizes
    cdef Py_ssize_t ndim = get_ndim(x)
    if ndim == 2:
        return x
    if not (is_ndarray(x) and is_contiguous(x) and ndim):
        shape = get_shape(x)
        return backend.reshape(x, (count_rows(shape), shape[-1]))
    cdef cnp.ndarray source = <cnp.ndarray>x
    sizes[0], sizes[1] = cnp.PyArray_MultiplyList(source.shape, ndim - 1), source.shape[ndim - 1]
    return make_view(source, 2, sizes, NULL, cnp.PyArray_ISWRITEABLE(source))


cpdef as_rows(backend, x):
    """`as_matrix`, with each row contiguous, at any row stride. None stays None."""
    if x is None:
        return None
    x = as_matrix(backend, x)
    return x if is_contiguous(x) or has_contiguous_rows(x) else backend.copy(x)


cdef bint has_split_heads(x) except -1:
    """Whether `(..., heads, length, dim)` is stored as `(..., length, heads, dim)`.

    A result then gets the same layout, so that merging its heads needs no copy.
    """
    if get_ndim(x) <= 2 or is_contiguous(x):
        return False
    return 0 < get_stride_from_end(x, 3) < get_stride_from_end(x, 2)


cpdef empty_like_heads(backend, x, last_dim=None):
    """Allocate an array with the shape and head layout of `x`, and optionally a new `last_dim`."""
    cdef bint split = has_split_heads(x)
    cdef tuple shape = get_shape(swap_axes(x, -2, -3) if split else x)
    if last_dim is not None:
        shape = replace_last_dim(shape, last_dim)
    result = backend.empty(shape, get_dtype(x))
    return swap_axes(result, -2, -3) if split else result


cdef make_view(
    cnp.ndarray x, int ndim, cnp.npy_intp* sizes, cnp.npy_intp* strides, bint writable
):
    """Return a view of a native-order `x`. NULL `strides` make it C-contiguous."""
    cdef cnp.ndarray view = cnp.PyArray_New(
        cnp.ndarray, ndim, sizes, cnp.PyArray_TYPE(x), strides, x.data, 0,
        cnp.NPY_ARRAY_WRITEABLE if writable else 0, None,
    )
    cnp.set_array_base(view, x)
    return view
