cimport numpy as cnp


cdef class Buffer:
    cdef size_t capacity  # in bytes
    cdef char* data  # aligned to a cache line
    cdef size_t stride  # in bytes, between the threads' regions of a `new_scratch` buffer


cdef Buffer new_buffer(double size)
cdef Buffer new_scratch(double size, int thread_count)
cdef cnp.ndarray new_array(int ndim, cnp.npy_intp* shape, int type_number)
