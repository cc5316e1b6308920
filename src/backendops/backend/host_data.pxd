cpdef bint is_on_host(x) except -1
cpdef as_host_array(name, x)
cpdef str get_cast_hint(x, dtype_name=*)
cpdef convert_python_data(name, x, dtype)
cdef bint is_masked(x) except -1
