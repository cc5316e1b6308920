# A kernel divides its items into chunks with `make_schedule`. `run_task` calls a task on each.

cdef struct Schedule:
    Py_ssize_t item_count, chunk_count
    int thread_count
    double nanoseconds  # the estimated time of all items on one core

cdef struct WorkChunk:
    Py_ssize_t start, stop  # the range of items
    Py_ssize_t index  # below Schedule.chunk_count; independent of the thread that runs the chunk
    int thread  # below Schedule.thread_count; distinct for chunks that run concurrently

# `type_tag` selects the specialization of a fused function. Its value is 0.
ctypedef void (*FloatTask)(const void* args, const WorkChunk* chunk, float type_tag) noexcept nogil
ctypedef void (*DoubleTask)(
    const void* args, const WorkChunk* chunk, double type_tag
) noexcept nogil

cdef struct Task:
    FloatTask float_function  # NULL selects double_function
    DoubleTask double_function
    const void* args  # the kernel's argument struct

cdef Schedule make_schedule(
    Py_ssize_t item_count, double nanoseconds, double grain_ns=*
) noexcept nogil
cdef void run_task(const Task* task, const Schedule* schedule) noexcept nogil
cdef void record_weight_access(const void* weights, size_t size, int thread_count) noexcept
