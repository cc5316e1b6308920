"""Calls to the BLAS behind `scipy.linalg.cython_blas`. Importing this module loads it.

OpenBLAS stops its threads before a fork, and deadlocks if a call is using them, so a fork waits for
running calls. Its thread count is process-wide, so it is lowered to the caller's limit during a
call, and calls with different limits are serialized.
"""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetName, PyCapsule_GetPointer
from libc.limits cimport INT_MAX
from libcpp.atomic cimport atomic
from libcpp.mutex cimport mutex
from posix.dlfcn cimport RTLD_LAZY, dlopen, dlsym
from posix.unistd cimport usleep

from ..runtime.system cimport pthread_atfork

import os

from scipy.linalg import cython_blas

cnp.import_array()

cdef extern from *:
    """
    // Integers are passed by pointer, so in little-endian order int64_t suits LP64 and ILP64.
    #if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    typedef int64_t BlasInt;
    #else
    typedef int BlasInt;
    #endif
    """
    ctypedef long long BlasInt

ctypedef void (*GemmFunction)(
    const char* trans_a, const char* trans_b, BlasInt* m, BlasInt* n, BlasInt* k, void* alpha,
    void* a, BlasInt* lda, void* b, BlasInt* ldb, void* beta, void* c, BlasInt* ldc
) noexcept nogil
ctypedef int (*GetInt)() noexcept nogil
ctypedef void (*SetInt)(int) noexcept nogil
ctypedef const char* (*GetString)() noexcept nogil

cdef enum:
    OPENBLAS_OWN_THREADS = 1  # openblas_get_parallel() in a pthreads build

cdef struct Layout:
    char transpose  # "N" if rows are contiguous, "T" if columns are, or else 0
    BlasInt leading  # the leading dimension, in elements


cdef GemmFunction find_gemm(name) except NULL:
    capsule = cython_blas.__pyx_capi__[name]
    return <GemmFunction>PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule))


cdef void* find_openblas_symbol(bytes name):
    """Return NULL for another BLAS. SciPy's wheels prefix the symbols of their OpenBLAS."""
    cdef void* library = dlopen(os.fsencode(cython_blas.__file__), RTLD_LAZY)
    cdef void* symbol = dlsym(library, b"scipy_" + name)
    return symbol if symbol else dlsym(library, name)


cdef GemmFunction sgemm = find_gemm("sgemm"), dgemm = find_gemm("dgemm")
cdef GetInt get_parallel = <GetInt>find_openblas_symbol(b"openblas_get_parallel")
cdef GetInt get_threads = <GetInt>find_openblas_symbol(b"openblas_get_num_threads")
cdef SetInt set_threads = <SetInt>find_openblas_symbol(b"openblas_set_num_threads")
cdef GetString get_core = <GetString>find_openblas_symbol(b"openblas_get_corename")
cdef bint has_own_threads = get_parallel != NULL and get_parallel() == OPENBLAS_OWN_THREADS

openblas_core = get_core().decode().lower() if get_core else None

cdef mutex entry_lock  # held to start a call, or to block new calls
cdef mutex state_lock  # guards writes to the three variables below
cdef atomic[int] running_calls
cdef int running_limit = 0, saved_thread_count = 0


def get_thread_count():
    """Return OpenBLAS's configured thread count, or None if this module does not manage it."""
    cdef int count
    if not has_own_threads:
        return None
    with nogil:
        state_lock.lock()
        count = saved_thread_count if running_calls.load() else get_threads()
        state_lock.unlock()
    return count


def supports_strides(cnp.ndarray x):
    """Return True if BLAS supports the strides of the last two axes."""
    return get_layout(x).transpose != 0


def gemm(
    cnp.ndarray a, cnp.ndarray b, double alpha, double beta, cnp.ndarray out, int max_threads
):
    """Compute `out = alpha * a@b + beta * out`.

    `a` and `b` have supported strides, and `out` is C-contiguous.
    Batch axes broadcast. `out` is not read if `beta` is 0.
    """
    cdef Layout a_layout = get_layout(a), b_layout = get_layout(b)
    cdef BlasInt m = out.shape[out.ndim - 2], n = out.shape[out.ndim - 1], k = a.shape[a.ndim - 1]
    cdef Py_ssize_t index, count = cnp.PyArray_SIZE(out) // (m * n)
    cdef Py_ssize_t out_bytes = m * n * cnp.PyArray_ITEMSIZE(out)
    cdef float[2] floats = [<float>alpha, <float>beta]
    cdef double[2] doubles = [alpha, beta]
    cdef bint is_double = cnp.PyArray_TYPE(out) == cnp.NPY_FLOAT64
    cdef GemmFunction blas_gemm = dgemm if is_double else sgemm
    cdef void* alpha_pointer = <void*>&doubles[0] if is_double else <void*>&floats[0]
    cdef void* beta_pointer = <void*>&doubles[1] if is_double else <void*>&floats[1]
    with nogil:
        begin_call(max_threads)
        for index in range(count):
            # BLAS is column-major, so it computes out.T = b.T @ a.T.
            blas_gemm(
                &b_layout.transpose, &a_layout.transpose, &n, &m, &k, alpha_pointer,
                get_batch_item(b, out, index), &b_layout.leading,
                get_batch_item(a, out, index), &a_layout.leading,
                beta_pointer, out.data + index * out_bytes, &n
            )
        end_call()


cdef Layout get_layout(cnp.ndarray x) noexcept:
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(x), leading
    cdef int inner, outer  # axes
    cdef bint is_contiguous
    for inner in range(x.ndim - 1, x.ndim - 3, -1):
        outer = 2 * x.ndim - 3 - inner
        leading = x.strides[outer] // size if x.shape[outer] > 1 else x.shape[inner]
        is_contiguous = x.shape[inner] == 1 or x.strides[inner] == size
        if is_contiguous and x.shape[inner] <= leading <= INT_MAX:
            return Layout(c"N" if inner > outer else c"T", leading)
    return Layout(0, 0)


cdef inline char* get_batch_item(cnp.ndarray x, cnp.ndarray out, Py_ssize_t index) noexcept nogil:
    """Return the matrix of `x` that broadcasts to the flat batch index `index` of `out`."""
    cdef char* start = x.data
    cdef int axis
    cdef Py_ssize_t length
    for axis in range(x.ndim - 3, -1, -1):
        length = out.shape[axis + out.ndim - x.ndim]
        if x.shape[axis] > 1:
            start += index % length * x.strides[axis]
        index //= length
    return start


cdef void begin_call(int limit) noexcept nogil:
    global running_limit, saved_thread_count
    entry_lock.lock()
    if limit != running_limit:
        wait_for_running_calls()
    state_lock.lock()
    if not running_calls.fetch_add(1):
        running_limit = limit
        saved_thread_count = get_threads() if has_own_threads else 0
        if limit < saved_thread_count:
            set_threads(limit)
    state_lock.unlock()
    entry_lock.unlock()


cdef void end_call() noexcept nogil:
    state_lock.lock()
    if running_calls.fetch_sub(1) == 1 and running_limit < saved_thread_count:
        set_threads(saved_thread_count)
    state_lock.unlock()


cdef void wait_for_running_calls() noexcept nogil:
    while running_calls.load():
        usleep(50)


cdef void lock_before_fork() noexcept nogil:
    entry_lock.lock()
    wait_for_running_calls()  # they finish without the GIL, which this thread may hold
    state_lock.lock()


cdef void unlock_after_fork() noexcept nogil:
    state_lock.unlock()
    entry_lock.unlock()


# Prepare handlers run in reverse order of registration, so this one precedes OpenBLAS's.
pthread_atfork(lock_before_fork, unlock_after_fork, unlock_after_fork)
