# Of the machine's first core, whichever core runs the process.
cdef Py_ssize_t l1_cache_bytes, l2_cache_bytes, l3_cache_bytes
cdef bint is_intel  # Intel's L1 hardware prefetcher is less aggressive than AMD's
