from .node cimport GradSource


cdef class Tape:
    # Two entries per op: its BackwardContext, then the saved arguments of its backward function,
    # or None if that function will not run.
    cdef list entries
    cdef dict leaves  # maps each leaf's GradSource to a (tensor, node) pair
    cdef GradSource grad_source
    cdef object context_token  # None outside the `with` block

    cdef start_recording(self)
    cdef stop_recording(self)


cdef Tape get_active_tape()
cdef bint is_grad_disabled() except -1
cdef copy_context_without_tape()
cdef get_current_backend()
