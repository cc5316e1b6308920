from .dlpack cimport DLTensor

cdef bint is_tensor(x) noexcept
cdef int read_tensor(tensor, DLTensor* result) except -1
cdef view_tensor(tensor, owner, bint accepts_half)
cpdef as_tensor(array)
