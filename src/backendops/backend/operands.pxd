cdef tuple as_float_operands(backend, names, tuple operands, Py_ssize_t optional=*)
cdef tuple as_floats_or_host_scalars(backend, names, tuple operands)
cpdef tuple as_float_sequence(backend, name, operands)
cdef as_backend_array(backend, name, x)
cpdef as_contiguous(backend, x)
cpdef broadcast_to(backend, x, tuple shape)
cpdef as_matrix(backend, x)
cpdef as_rows(backend, x)
cdef bint has_split_heads(x) except -1
