from .backward_context cimport BackwardContext


cdef list fingerprint_saved_values(BackwardContext ctx, tuple saved_values)
cdef list fingerprint_results(results)
