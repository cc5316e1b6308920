cpdef check_real(name, value, double low=*, double high=*)
cpdef check_integer(name, value, low=*, high=*)
cpdef tuple check_integers(name, values, low=*)
cdef Py_ssize_t check_length(name, values) except -1
cpdef check_choice(name, value, tuple options)
cpdef Py_ssize_t normalize_axis(name, axis, Py_ssize_t ndim) except -1
cdef tuple normalize_axes(name, axes, Py_ssize_t ndim)
cpdef bint can_broadcast_to(tuple shape, tuple target) except -1
cdef bint have_same_batch(tuple first, tuple second, Py_ssize_t inner_ndim=*) except -1
cdef tuple get_halved_shape(name, x)
cpdef require_shape(name, x, tuple shape)
cdef require_broadcast(name, x, tuple shape)
cpdef require_min_ndim(name, x, Py_ssize_t min_ndim)
