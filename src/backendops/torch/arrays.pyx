"""Zero-copy conversion between CPU tensors and NumPy arrays.

Both directions use DLPack's C exchange API, which bypasses PyTorch's dispatcher. `Tensor.numpy`
would also make the tensor's storage permanently non-resizable.
"""

cimport numpy as cnp
from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc

from .dlpack cimport *

import torch

from ..backend.dtypes import BFLOAT16_BITS

cnp.import_array()

cdef enum:
    MAX_AXES = 64

cdef object Tensor = torch.Tensor, is_negated = Tensor.is_neg
cdef const DLPackExchangeAPI* exchange_api = <DLPackExchangeAPI*>PyCapsule_GetPointer(
    Tensor.__dlpack_c_exchange_api__, "dlpack_exchange_api"
)


def as_array(tensor):
    """Return a NumPy view of a CPU tensor, without its gradient history.

    The view is valid until the tensor's storage is resized. NumPy has no bfloat16.
    """
    require_tensor(tensor)
    if not tensor.is_cpu:
        reject_device(tensor)
    return view_tensor(tensor, tensor.untyped_storage(), True)


cpdef as_tensor(array):
    """Return a tensor that shares the memory of a NumPy array of floats or BFLOAT16_BITS."""
    cdef cnp.ndarray source = <cnp.ndarray?>array
    cdef int axis, ndim = cnp.PyArray_NDIM(source), item_size = cnp.PyArray_ITEMSIZE(source)
    cdef int type_code = DL_FLOAT
    if cnp.PyArray_TYPE(source) not in (cnp.NPY_FLOAT16, cnp.NPY_FLOAT32, cnp.NPY_FLOAT64):
        if array.dtype is not BFLOAT16_BITS:
            raise TypeError(f"array must have a float dtype of up to 64 bits, got {array.dtype}")
        type_code = DL_BFLOAT
    cdef DLManagedTensorVersioned* managed = <DLManagedTensorVersioned*>malloc(
        sizeof(DLManagedTensorVersioned) + 2 * ndim * sizeof(int64_t)
    )
    if managed == NULL:
        raise MemoryError
    cdef int64_t* shape = <int64_t*>(managed + 1)
    cdef int64_t* strides = shape + ndim
    for axis in range(ndim):
        shape[axis] = cnp.PyArray_DIM(source, axis)
        strides[axis] = cnp.PyArray_STRIDE(source, axis) // item_size
    managed[0] = DLManagedTensorVersioned(
        exchange_api.major, exchange_api.minor, <void*>source, release_array, 0,
        DLTensor(
            cnp.PyArray_DATA(source), DL_CPU, 0, ndim, type_code, 8 * item_size, 1, shape, strides,
            0
        ),
    )
    Py_INCREF(source)
    cdef void* result
    exchange_api.managed_tensor_to_py_object_no_sync(managed, &result)
    tensor = <object>result
    Py_DECREF(tensor)  # the reference that PyTorch returned
    return tensor


def describe_view(tensor):
    """Return bytes that are equal for tensors with one address, dtype, shape and strides."""
    cdef DLTensor source
    require_tensor(tensor)
    read_tensor(tensor, &source)
    cdef int64_t[3] header = [
        <int64_t>source.data + source.byte_offset, source.type_code, source.bits
    ]
    cdef Py_ssize_t size = source.ndim * sizeof(int64_t)
    return (
        (<char*>header)[:sizeof(header)] + (<char*>source.shape)[:size]
        + (<char*>source.strides)[:size]
    )


cdef void release_array(DLManagedTensorVersioned* managed) noexcept nogil:
    with gil:
        Py_DECREF(<object>managed.manager_ctx)
    free(managed)


cdef bint is_tensor(x) noexcept:
    # Tensor has a metaclass, so the first test spares most objects a search of their bases.
    return type(type(x)) is not type and PyObject_TypeCheck(x, <PyTypeObject*>Tensor)


cdef require_tensor(tensor):
    if not is_tensor(tensor):
        raise TypeError(f"tensor must be a torch.Tensor, got {type(tensor).__name__}")


cdef int read_tensor(tensor, DLTensor* result) except -1:
    """Describe a CPU tensor. `result` points into it, so it is valid until the tensor changes."""
    exchange_api.dltensor_from_py_object_no_sync(<void*>tensor, result)
    if result.device_type != DL_CPU:
        reject_device(tensor)
    return 0


cdef reject_device(tensor):
    raise TypeError(f"backendops.torch takes CPU tensors, got one on {tensor.device}")


cdef view_tensor(tensor, owner, bint accepts_half):
    """Return a NumPy view of `tensor` that holds a reference to `owner`.

    For a bfloat16 or float16 tensor, return None unless `accepts_half`.
    """
    cdef DLTensor source
    cdef cnp.npy_intp[MAX_AXES] shape, strides
    cdef bint is_empty = False
    cdef int axis
    if is_negated(tensor):  # a lazy negation, which DLPack cannot describe
        tensor = owner = tensor.resolve_neg()
    read_tensor(tensor, &source)
    if not accepts_half and source.bits == 16 and source.type_code in (DL_FLOAT, DL_BFLOAT):
        return None
    cdef int type_number = get_type_number(source.type_code, source.bits)
    if type_number == cnp.NPY_NOTYPE:
        raise TypeError(f"a tensor of dtype {tensor.dtype} is not supported; convert it first")
    if source.ndim > MAX_AXES:
        raise ValueError(f"a tensor may have at most {MAX_AXES} axes, got {source.ndim}")
    for axis in range(source.ndim):
        shape[axis], strides[axis] = source.shape[axis], source.strides[axis] * (source.bits // 8)
        is_empty |= shape[axis] == 0
    if is_empty:
        return cnp.PyArray_EMPTY(source.ndim, shape, type_number, False)
    if source.data == NULL:
        raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has no storage allocated")
    cdef cnp.ndarray array = cnp.PyArray_New(
        cnp.ndarray, source.ndim, shape, type_number, strides,
        <char*>source.data + source.byte_offset, 0, cnp.NPY_ARRAY_WRITEABLE, None,
    )
    cnp.set_array_base(array, owner)
    return array


cdef int get_type_number(int code, int bits) noexcept:
    """Return NumPy's number for a DLPack dtype, or NPY_NOTYPE."""
    if code == DL_FLOAT:
        return select_by_bits(
            bits, cnp.NPY_NOTYPE, cnp.NPY_FLOAT16, cnp.NPY_FLOAT32, cnp.NPY_FLOAT64
        )
    if code == DL_INT:
        return select_by_bits(bits, cnp.NPY_INT8, cnp.NPY_INT16, cnp.NPY_INT32, cnp.NPY_INT64)
    if code == DL_UINT:
        return select_by_bits(bits, cnp.NPY_UINT8, cnp.NPY_UINT16, cnp.NPY_UINT32, cnp.NPY_UINT64)
    return cnp.NPY_BOOL if code == DL_BOOL else cnp.NPY_NOTYPE


cdef inline int select_by_bits(int bits, int type8, int type16, int type32, int type64) noexcept:
    if bits == 32:
        return type32
    if bits == 64:
        return type64
    return type16 if bits == 16 else type8 if bits == 8 else cnp.NPY_NOTYPE
