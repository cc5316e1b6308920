cdef bint is_float16(backend, name, x) except -1
cdef bint is_bfloat16_cache(backend, q, k, v) except -1
cdef tuple check_float16_cache(backend, q, k, v)
cdef tuple broadcast_batch(backend, q, k, v)
cdef tuple check_positions(
    backend, tuple q_shape, tuple k_shape, causal, offset, window, cu_seqlens
)
cdef tuple check_settings(backend, tuple q_shape, tuple k_shape, mask, causal, scale, dropout, bias)
cdef tuple check_saved(backend, dy, y, stats)
