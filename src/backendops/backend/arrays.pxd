# Inline accessors for the shape, strides, dtype and memory range of any backend's array.
#
# A NumPy array is read through its C struct, which creates no Python objects, and a device array
# through its attributes and its backend's hooks. A module that cimports these must call NumPy's
# `import_array()`. An array is "conforming" if hooks can read it without conversion.

cimport numpy as cnp
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_New, PyTuple_SET_ITEM


cdef enum:
    MAX_AXES = 64  # NumPy's limit

# Each module has its own copy of these caches, which the GIL guards. They own their references.
cdef extern from *:
    """
    CYTHON_UNUSED static PyObject* last_host_backend;
    CYTHON_UNUSED static PyObject* cached_shapes[64];
    """
    PyObject* last_host_backend
    PyObject* cached_shapes[64]

cdef struct Extent:  # the half-open range of addresses that an array spans
    size_t start
    size_t stop


cdef inline bint is_ndarray(x) noexcept:
    return cnp.PyArray_CheckExact(x)


cdef inline void replace_reference(PyObject** slot, value) noexcept:
    cdef PyObject* previous = slot[0]
    Py_INCREF(value)
    slot[0] = <PyObject*>value
    Py_XDECREF(previous)


cdef inline bint is_host_backend(backend) except -1:
    if <PyObject*>backend == last_host_backend:
        return True
    if backend.array_type is not cnp.ndarray:
        return False
    replace_reference(&last_host_backend, backend)
    return True


cdef inline int get_float_type_number(x) noexcept:
    """Return the NumPy type number of a conforming host array, or 0 for anything else."""
    if not (is_ndarray(x) and cnp.PyArray_ISBEHAVED_RO(x)):
        return 0
    cdef int type_number = cnp.PyArray_TYPE(x)
    return type_number if type_number in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64) else 0


cdef inline bint are_conforming(backend, tuple operands, Py_ssize_t optional) except -1:
    """Whether all `operands` are conforming and share a dtype. The last `optional` may be None."""
    if not is_host_backend(backend):
        return backend._are_ready(operands, optional)
    cdef int type_number, first_type_number = 0
    cdef Py_ssize_t index
    for index in range(len(operands)):
        x = operands[index]
        if x is None and index >= len(operands) - optional:
            continue
        type_number = get_float_type_number(x)
        first_type_number = first_type_number or type_number
        if not type_number or type_number != first_type_number:
            return False
    return first_type_number


cdef inline Extent get_extent(cnp.ndarray x) noexcept:
    cdef Extent memory = Extent(<size_t>x.data, <size_t>x.data + cnp.PyArray_ITEMSIZE(x))
    cdef int axis
    for axis in range(x.ndim):
        if not x.shape[axis]:
            return Extent(0, 0)
        if x.strides[axis] < 0:
            memory.start += (x.shape[axis] - 1) * x.strides[axis]
        else:
            memory.stop += (x.shape[axis] - 1) * x.strides[axis]
    return memory


cdef inline bint may_overlap(backend, a, b) except -1:
    if not (is_ndarray(a) and is_ndarray(b)):
        return not (is_ndarray(a) or is_ndarray(b)) and backend._overlap(a, b)
    cdef Extent first = get_extent(a), second = get_extent(b)
    return first.start < second.stop and second.start < first.stop


cdef inline Py_ssize_t get_ndim(x) except -1:
    if is_ndarray(x):
        return cnp.PyArray_NDIM(<cnp.ndarray>x)
    return x.ndim


cdef inline Py_ssize_t get_size(x) except -1:
    if is_ndarray(x):
        return cnp.PyArray_SIZE(<cnp.ndarray>x)
    return x.size


cdef inline get_dtype(x):
    return (<cnp.ndarray>x).descr if is_ndarray(x) else x.dtype


cdef inline bint is_float32(dtype) except -1:
    return (<cnp.dtype?>dtype).type_num == cnp.NPY_FLOAT32


cdef inline void set_tuple_item(tuple new, Py_ssize_t index, item) noexcept:
    """Initialize an item of a tuple from `PyTuple_New`, which is faster than converting a list."""
    Py_INCREF(item)
    PyTuple_SET_ITEM(new, index, item)


cdef inline tuple get_shape(x):
    if not is_ndarray(x):
        return x.shape
    return make_shape(cnp.PyArray_DIMS(<cnp.ndarray>x), cnp.PyArray_NDIM(<cnp.ndarray>x))


cdef inline tuple make_shape(const cnp.npy_intp* dims, int ndim):
    """Return `dims` as a tuple. Reusing a recent one is several times faster than allocating."""
    cdef unsigned long long key = 0
    cdef int axis
    for axis in range(ndim):
        key = (key + dims[axis] + 1) * 0x9E3779B97F4A7C15ULL
    cdef PyObject** slot = &cached_shapes[key >> 58]
    if slot[0] != NULL and has_dims(slot[0], dims, ndim):
        return <tuple>slot[0]
    cdef tuple shape = PyTuple_New(ndim)
    for axis in range(ndim):
        set_tuple_item(shape, axis, dims[axis])
    replace_reference(slot, shape)
    return shape


cdef inline bint has_dims(PyObject* shape, const cnp.npy_intp* dims, int ndim) except -1:
    """Whether the tuple `shape` equals `dims`."""
    cdef int axis
    if len(<tuple>shape) != ndim:
        return False
    for axis in range(ndim):
        if dims[axis] != <Py_ssize_t><object>PyTuple_GET_ITEM(<tuple>shape, axis):
            return False
    return True


cdef inline tuple replace_last_dim(tuple shape, last):
    """Return `(*shape[:-1], last)`. `shape` must not be empty."""
    cdef Py_ssize_t axis, ndim = len(shape)
    cdef tuple result = PyTuple_New(ndim)
    for axis in range(ndim):
        set_tuple_item(result, axis, shape[axis] if axis < ndim - 1 else last)
    return result


cdef inline Py_ssize_t count_rows(tuple shape) except -1:
    """Return the product of all dimensions but the last."""
    cdef Py_ssize_t axis, rows = 1
    for axis in range(len(shape) - 1):
        rows *= <Py_ssize_t>shape[axis]
    return rows


cdef inline Py_ssize_t get_stride_from_end(x, int from_end) except? -1:
    """Return `x.strides[-from_end]`, in bytes. The axis must exist."""
    if is_ndarray(x):
        return cnp.PyArray_STRIDE(<cnp.ndarray>x, cnp.PyArray_NDIM(<cnp.ndarray>x) - from_end)
    return x.strides[-from_end]


cdef inline bint has_contiguous_rows(x) except -1:
    if is_ndarray(x):
        return get_stride_from_end(x, 1) == cnp.PyArray_ITEMSIZE(<cnp.ndarray>x)
    return x.strides[-1] == x.itemsize


cdef inline swap_axes(x, int first, int second):
    if is_ndarray(x):
        return cnp.PyArray_SwapAxes(<cnp.ndarray>x, first, second)
    return x.swapaxes(first, second)


cdef inline reverse_axes(x):
    return cnp.PyArray_Transpose(<cnp.ndarray>x, NULL) if is_ndarray(x) else x.T


cdef inline reshape_view(x, tuple shape):
    """Reshape without validation: `shape` must hold integers, and `x` must need no copy."""
    if not is_ndarray(x) or len(shape) > MAX_AXES:
        return x.reshape(shape)
    cdef cnp.npy_intp[MAX_AXES] sizes
    cdef cnp.PyArray_Dims dims = as_dims(shape, sizes)
    return cnp.PyArray_Newshape(<cnp.ndarray>x, &dims, cnp.NPY_CORDER)


cdef inline permute_axes(x, tuple axes):
    """Return `x.transpose(axes)`. `axes` must have `x.ndim` items."""
    if not is_ndarray(x):
        return x.transpose(axes)
    cdef cnp.npy_intp[MAX_AXES] order
    cdef cnp.PyArray_Dims dims = as_dims(axes, order)
    return cnp.PyArray_Transpose(<cnp.ndarray>x, &dims)


cdef inline cnp.PyArray_Dims as_dims(tuple numbers, cnp.npy_intp* storage) except *:
    cdef cnp.PyArray_Dims dims
    dims.ptr, dims.len = storage, len(numbers)
    cdef int axis
    for axis in range(dims.len):
        storage[axis] = <Py_ssize_t>numbers[axis]
    return dims


cdef inline flatten(x):
    return x if get_ndim(x) == 1 else reshape_view(x, (-1,))


cdef inline bint is_contiguous(x) except -1:
    if is_ndarray(x):
        return cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>x)
    return x.flags.c_contiguous


cdef inline bint has_shape(x, tuple shape) except -1:
    if not is_ndarray(x):
        return x.shape == shape
    return has_dims(
        <PyObject*>shape, cnp.PyArray_DIMS(<cnp.ndarray>x), cnp.PyArray_NDIM(<cnp.ndarray>x)
    )


cdef inline bint is_direct_output(backend, x, tuple shape, dtype) except -1:
    """Whether `x` is conforming, C-contiguous and writable, with this `shape` and `dtype`.

    This is a fast path: after False, the caller runs the full checks, which raise the errors.
    """
    if not is_host_backend(backend):
        return backend._are_ready((x,), 0) and is_direct_device_output(x, shape, dtype)
    return (
        get_float_type_number(x) and cnp.PyArray_ISCARRAY(x) and (<cnp.ndarray>x).descr is dtype
        and has_shape(x, shape)
    )


cdef inline bint is_direct_device_output(x, tuple shape, dtype) except -1:
    """`is_direct_output`, for a device array that is known to be conforming."""
    flags = x.flags
    return (
        x.dtype is dtype and x.shape == shape and flags.c_contiguous
        and getattr(flags, "writeable", True)
    )
