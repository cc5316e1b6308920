# The first include of every kernel module: strided matrices, scratch memory and parallel dispatch.
#
# A kernel is a `def` function and a task. The function fills an args struct, partitions its work
# items with `make_schedule`, and calls `run_parallel`. The task processes one chunk of the items
# without the GIL. Tasks are fused over float and double; the value of `type_tag` is always 0, and
# only its type is used, to select the specialization.
#
# A thread's stack may be as small as 64 KiB, so arrays of more than a few KiB belong in scratch.

cimport numpy as cnp
from cython cimport floating
from libc.math cimport INFINITY, sqrt
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint64_t
from libc.stdlib cimport labs
from libc.string cimport memcpy, memmove, memset

from backendops.cpu.kernels.shared.simd cimport *
from backendops.cpu.runtime cimport processor, threads
from backendops.cpu.runtime.memory cimport Buffer, new_array, new_buffer, new_scratch
from backendops.cpu.runtime.threads cimport (
    DoubleTask, FloatTask, Schedule, WorkChunk, make_schedule
)

cdef extern from *:
    """
    // Kernels are specialized by inlining them with constant arguments.
    #undef CYTHON_INLINE
    #define CYTHON_INLINE inline __attribute__((always_inline))
    """
    int count_trailing_zeros "__builtin_ctzl"(unsigned long) nogil
    bint unlikely(bint) nogil  # Cython's own macro

cnp.import_array()

cdef enum:
    MAX_LANES = 16
    CACHE_LINE = 64
    BYTES_PER_NANOSECOND = 64  # bandwidth of one core from its private caches
    PREFETCH_BYTES = 2048  # prefetch distance
    MIN_NS_TO_RELEASE_GIL = 2000
    # Cost estimates, in passes over the output. There are only two classes, so that ops on arrays
    # of one size, such as an op and its gradient, assign the same rows to each thread. Moving rows
    # between cores costs several times as much as processing them.
    LIGHT_PASSES = 3
    HEAVY_PASSES = 5
    SUM_BLOCK_LENGTH = 1024  # elements summed in their own dtype before being added to a double
    MAX_GROUP_ROWS = 16
    MAX_GROUP_BYTES = 8192


cdef struct Matrix:
    void* data  # NULL for an absent optional operand
    Py_ssize_t row_stride, col_stride  # in elements

cdef struct Scratch:
    char* start
    size_t stride  # bytes between the regions of consecutive threads


cdef inline Scratch as_scratch(Buffer buffer) noexcept:
    """`buffer` comes from `new_scratch`, and must outlive the tasks that use it."""
    return Scratch(buffer.data, buffer.stride)


cdef inline void* get_thread_scratch(Scratch scratch, const WorkChunk* chunk) noexcept nogil:
    return scratch.start + chunk.thread * scratch.stride


cdef inline Py_ssize_t reserve_scratch(double* size, double element_count) noexcept nogil:
    """Append an array to a scratch layout of `size[0]` elements, and return its aligned offset.

    Sizes are doubles so that they cannot overflow.
    """
    cdef Py_ssize_t offset = round_up(<Py_ssize_t>min(size[0], 1e18), MAX_LANES)
    size[0] = offset + element_count
    return offset


cdef inline bint is_float64(cnp.ndarray x) noexcept:
    return cnp.PyArray_TYPE(x) == cnp.NPY_FLOAT64


cdef inline Py_ssize_t get_axis_length(cnp.ndarray x, int from_end) noexcept:
    """Return `x.shape[-from_end]`, or 1 if `x` has fewer axes."""
    return x.shape[x.ndim - from_end] if from_end <= x.ndim else 1


cdef inline Py_ssize_t get_array_size(cnp.ndarray x) noexcept:
    cdef Py_ssize_t count = 1
    cdef int axis
    for axis in range(x.ndim):
        count *= x.shape[axis]
    return count


cdef inline Py_ssize_t get_axis_stride(cnp.ndarray x, int from_end) noexcept:
    """Return the stride of axis `-from_end` in elements, or 0 if the axis broadcasts."""
    if get_axis_length(x, from_end) == 1:
        return 0
    # Item sizes are powers of two, and a shift is much faster than a division.
    return x.strides[x.ndim - from_end] >> count_trailing_zeros(cnp.PyArray_ITEMSIZE(x))


cdef inline Matrix as_matrix(cnp.ndarray x) noexcept:
    """Return a view of the last two axes. None gives NULL data."""
    if x is None:
        return Matrix(NULL, 0, 0)
    return Matrix(x.data, get_axis_stride(x, 2), get_axis_stride(x, 1))


cdef inline Matrix transposed(Matrix x) noexcept nogil:
    return Matrix(x.data, x.col_stride, x.row_stride)


cdef inline floating* element_pointer(
    Matrix x, Py_ssize_t row, Py_ssize_t col, floating type_tag
) noexcept nogil:
    return <floating*>x.data + (row * x.row_stride + col * x.col_stride) if x.data else NULL


cdef inline Matrix submatrix(
    Matrix x, Py_ssize_t row, Py_ssize_t col, floating type_tag
) noexcept nogil:
    """Return the view `x[row:, col:]`."""
    return Matrix(element_pointer(x, row, col, type_tag), x.row_stride, x.col_stride)


cdef inline cnp.ndarray new_matrix(Py_ssize_t rows, Py_ssize_t cols, int type_number):
    cdef cnp.npy_intp shape[2]
    shape[0], shape[1] = rows, cols
    return new_array(2, shape, type_number)


cdef inline cnp.ndarray new_vector(cnp.npy_intp size, int type_number):
    return new_array(1, &size, type_number)


cdef inline Py_ssize_t ceil_div(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline Py_ssize_t round_up(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return ceil_div(a, b) * b


cdef inline Py_ssize_t get_balanced_step(Py_ssize_t total, Py_ssize_t max_step) noexcept nogil:
    """Return the smallest step that covers `total` in as few steps as `max_step` does."""
    return total if total <= max_step else ceil_div(total, ceil_div(total, max_step))


cdef inline Py_ssize_t get_row_group_size(Py_ssize_t row_bytes) noexcept nogil:
    """Return how many rows to process pass by pass, so that their dependency chains overlap."""
    cdef Py_ssize_t rows = MAX_GROUP_ROWS
    while rows > 1 and rows * row_bytes > MAX_GROUP_BYTES:
        rows //= 2
    return rows


cdef inline double estimate_memory_time(cnp.ndarray x, double passes) noexcept:
    """Return the nanoseconds that one core takes to read `x` `passes` times."""
    return cnp.PyArray_ITEMSIZE(x) * passes / <double>BYTES_PER_NANOSECOND * get_array_size(x)


cdef inline bint exceeds_cache(cnp.ndarray x, double passes) noexcept:
    """Return True if `passes` times the size of `x` exceeds L3, which favors streaming stores."""
    return estimate_memory_time(x, passes * BYTES_PER_NANOSECOND) >= processor.l3_cache_bytes


cdef inline void store_or_stream(
    floating* y, Vec[floating] value, Py_ssize_t count, bint streaming
) noexcept nogil:
    if streaming and count >= lanes(<floating>0):
        stream_store(y, value)
    else:
        store(y, value, count)


cdef inline void flush_to_doubles(
    floating* partial_sums, double* accumulators, Py_ssize_t n
) noexcept nogil:
    """Add `partial_sums` to `accumulators` and zero them, which bounds the rounding error."""
    cdef Py_ssize_t aligned_count = n - n % lanes(<floating>0), j
    for j in steps(0, aligned_count, lanes(<floating>0)):
        add_to_doubles(accumulators + j, load_all(partial_sums + j))
        store_all(partial_sums + j, splat(<floating>0))
    for j in range(aligned_count, n):
        accumulators[j] = accumulators[j] + partial_sums[j]
        partial_sums[j] = 0


cdef inline void add_from_doubles(
    const double* accumulators, floating* y, Py_ssize_t n
) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(n):
        y[j] = <floating>(accumulators[j] + y[j])


cdef inline void reduce_partial_sums(
    double* sums, Py_ssize_t partial_count, Py_ssize_t partial_stride, double scale, floating* y,
    Py_ssize_t n
) noexcept nogil:
    """y = scale * the sum of `partial_count` vectors of length `n`. The first is overwritten."""
    cdef Py_ssize_t index, j
    for index in range(1, partial_count):
        for j in range(n):
            sums[j] += sums[index * partial_stride + j]
    for j in range(n):
        y[j] = <floating>(scale * sums[j])


cdef void run_parallel(
    FloatTask float_function, DoubleTask double_function, cnp.ndarray dtype_source,
    const void* args, Schedule schedule
) noexcept:
    """Run the task for the dtype of `dtype_source`, releasing the GIL unless it is very short."""
    cdef threads.Task task = threads.Task(float_function, double_function, args)
    if is_float64(dtype_source):
        task.float_function = NULL
    if schedule.nanoseconds < MIN_NS_TO_RELEASE_GIL:
        threads.run_task(&task, &schedule)
        return
    with nogil:
        threads.run_task(&task, &schedule)
