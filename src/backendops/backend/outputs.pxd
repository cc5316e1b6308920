cdef get_output_buffer(backend, out, tuple shape, dtype, tuple may_alias=*, tuple disjoint=*)
cdef bint can_write_directly(backend, out, tuple shape, dtype) except -1
cdef copy_to_out(backend, buffer, out)
cpdef require_writable(backend, name, x, tuple shape, dtype)
