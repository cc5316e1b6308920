cdef enum:
    ALL_OUTPUTS = 1 << 20  # as a limit on the number of an op's outputs

cdef get_current_backend()

cdef class Kernel:
    cdef object compute, run_upcast
    cdef run(self, backend, tuple args, bint accepts_half, Py_ssize_t max_outputs)
