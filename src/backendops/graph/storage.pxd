cimport cython
from cpython.object cimport PyObject

cdef extern from "Python.h":
    Py_ssize_t Py_REFCNT(PyObject*)


@cython.final
cdef class Storage:
    cdef PyObject* last_saved  # tail of a doubly linked list; a SavedArray unlinks itself if freed
    cdef list exports  # an (array, alias) pair for each alias returned to a caller
    cdef Py_ssize_t prune_threshold  # len(exports) above which unreferenced aliases are dropped
    cdef Py_ssize_t version  # counts in-place ops, which invalidate the nodes of the other views
    cdef bint is_modified  # the memory may differ from what its op wrote
    cdef bint is_external  # a caller's non-Tensor array, which may be overwritten at any time
    cdef bint is_shared  # a caller's array under copy=False, constant from an op to its backward
    cdef bint is_parameter

    cdef void mark_overwritten(self) noexcept
    cdef copy_saved_arrays(self, backend)
    cdef export_alias(self, array)
    cdef bint has_live_exports(self) except -1
    cdef Py_ssize_t count_tensors(self) noexcept
    cdef SavedArray save_array(self, array, SavedArray previous)


@cython.final
cdef class SavedArray:
    cdef Storage storage
    cdef object array
    cdef object copy  # if not None, the backward function reads it instead of `array`
    cdef bint is_overwritten
    cdef SavedArray previous  # the array that the same op saved before this one
    cdef PyObject* older  # `older` and `newer` are the links of the storage's list
    cdef PyObject* newer

    cdef make_copy(self, backend)
    cdef bint is_only_reference(self) except -1


@cython.final
cdef class Recomputation:
    cdef object function
    cdef tuple arguments
    cdef SavedArray last_saved


cdef copy_to_backend(backend, x)
cdef to_device(backend, value)


cdef inline bint is_unchanged(SavedArray saved) noexcept:
    """Return True if neither `saved` nor an earlier array of the same op was overwritten."""
    while saved is not None and not saved.is_overwritten:
        saved = saved.previous
    return saved is None
