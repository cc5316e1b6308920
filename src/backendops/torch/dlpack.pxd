# The structs of DLPack 1.3 (https://dmlc.github.io/dlpack), up to the last field that is used.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef enum:  # device types
    DL_CPU = 1

cdef enum:  # type codes
    DL_INT = 0
    DL_UINT = 1
    DL_FLOAT = 2
    DL_BFLOAT = 4
    DL_BOOL = 6

cdef struct DLTensor:
    void* data
    int32_t device_type, device_id
    int32_t ndim
    uint8_t type_code, bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides  # in elements
    uint64_t byte_offset

cdef struct DLManagedTensorVersioned:
    uint32_t major, minor
    void* manager_ctx
    void (*deleter)(DLManagedTensorVersioned* tensor) noexcept nogil
    uint64_t flags
    DLTensor dl_tensor

cdef struct DLPackExchangeAPI:
    uint32_t major, minor
    void* prev_api
    void* managed_tensor_allocator
    void* managed_tensor_from_py_object_no_sync
    int (*managed_tensor_to_py_object_no_sync)(DLManagedTensorVersioned*, void**) except -1
    int (*dltensor_from_py_object_no_sync)(void*, DLTensor*) except -1
