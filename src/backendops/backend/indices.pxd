cdef tuple check_indices(backend, name, x, limit, ignored=*)
