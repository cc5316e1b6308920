"""A work-stealing thread pool.

The caller is thread 0. It distributes a task's chunks evenly, a contiguous range to each thread's
queue, and starts on its own. A thread whose queue is empty steals from the others, so the caller
never waits for a worker that has not claimed a chunk. An idle worker spins for SPIN_NS and sleeps.

An OpenMP region per call would end in a barrier, which stalls whenever a worker is preempted, and
would leave its workers spinning on the cores that a BLAS needs next. That is the better
choice only beside a library that opens such regions itself (openmp_team.pxi).
"""

from cpython.pythread cimport (
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)
from cython.parallel cimport parallel, threadid
from libc.limits cimport INT_MAX
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset
from libcpp.atomic cimport (
    atomic,
    memory_order,
    memory_order_relaxed,
    memory_order_release,
    memory_order_seq_cst,
)
from posix.signal cimport sigset_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from .float_mode cimport *
from .openmp cimport *
from .system cimport *

from ...backend.arguments import check_integer
from . import settings, sysfs

cdef extern from * nogil:
    "template <class T> struct alignas(128) CacheAligned : T {};"
    cdef cppclass CacheAligned[T]:  # prevents false sharing, also between adjacent cache lines
        pass
    PyThread_type_lock PyThread_allocate_lock()
    void atomic_thread_fence "std::atomic_thread_fence"(memory_order)

cdef enum:
    MAX_THREADS = 256
    MAX_CHUNKS_PER_THREAD = 8
    WAKE_FANOUT = 4  # the number of children of a thread in the wakeup tree
    MIN_NS_PER_THREAD = 2_500  # below this, dispatch costs more than the work
    MIN_NS_TO_WAKE = 40_000  # a shorter task ends before a sleeping worker wakes
    SPIN_NS = 300_000  # long enough to cover the interval between consecutive ops
    SPINS_PER_YIELD = 256  # a thread that is in that system call cannot react to a task

include "work_queue.pxi"
include "openmp_team.pxi"
include "thread_start.pxi"
include "thread_limit.pxi"
include "weight_prefetch.pxi"


cdef cppclass SleepState:
    atomic[int] is_asleep
    PyThread_type_lock semaphore  # the worker acquires it and its parent releases it


cdef AlignedQueue pool_queues[MAX_THREADS]
cdef SleepState sleep_states[MAX_THREADS]
# Set by the caller whose task is running. It guards the queues and the next two variables.
cdef CacheAligned[atomic[int]] pool_is_busy
cdef int pool_size = 1  # including the caller
cdef int64_t last_task_end_ns = 0
cdef CacheAligned[atomic[int]] caller_core  # where the latest task was submitted

cdef int64_t spin_ns = 0 if settings.is_wait_policy_passive() else SPIN_NS


def has_default_float_mode():
    """Return True if this thread rounds to nearest and does not flush subnormals to zero."""
    return get_float_mode() == DEFAULT_FLOAT_MODE


def has_memory_limit():
    """Return True if `ulimit -v` or `ulimit -d` applies to this process."""
    return is_memory_limited()


cdef Schedule make_schedule(
    Py_ssize_t item_count, double nanoseconds, double grain_ns=10_000
) noexcept nogil:
    """Divide `item_count` items, which take about `nanoseconds` on one core, into chunks.

    For load balance each thread gets several chunks, if each still lasts `grain_ns`. The result
    depends only on the arguments and the thread limit, so the summation order is reproducible.
    """
    cdef Schedule schedule = Schedule(item_count, 1, 1, nanoseconds)
    cdef double max_threads = min(<double>item_count, nanoseconds / MIN_NS_PER_THREAD)
    cdef double chunks_per_thread
    if max_threads >= 2:
        schedule.thread_count = <int>min(max_threads, <double>get_thread_limit())
    if schedule.thread_count > 1:
        chunks_per_thread = min(<double>item_count, nanoseconds / grain_ns) / schedule.thread_count
        chunks_per_thread = max(1.0, min(chunks_per_thread, <double>MAX_CHUNKS_PER_THREAD))
        schedule.chunk_count = schedule.thread_count * <Py_ssize_t>chunks_per_thread
    return schedule


cdef void run_task(const Task* task, const Schedule* schedule) noexcept nogil:
    """Run every chunk. If the pool is busy with another task, they run on the calling thread."""
    cdef Py_ssize_t index
    if schedule.thread_count == 1 or (<atomic[int]*>&pool_is_busy).exchange(1):
        for index in range(schedule.chunk_count):
            run_chunk(task, schedule.item_count, schedule.chunk_count, index, 0)
        return
    if has_openmp_team():
        run_on_openmp_team(task, schedule)
    else:
        run_on_pool(task, schedule)
    (<atomic[int]*>&pool_is_busy).store(0, memory_order_release)


cdef inline void run_on_pool(const Task* task, const Schedule* schedule) noexcept nogil:
    global last_task_end_ns
    cdef int thread, spin_count = 0, core = get_current_core()
    if (<atomic[int]*>&caller_core).load() != core:  # a store would evict the workers' copies
        (<atomic[int]*>&caller_core).store(core)
    if pool_size < schedule.thread_count:
        grow_pool(max(schedule.thread_count, get_thread_limit()))
    enqueue_chunks(pool_queues, task, schedule)
    if schedule.nanoseconds >= MIN_NS_TO_WAKE:
        atomic_thread_fence(memory_order_seq_cst)  # prevents a lost wakeup
        wake_children(0, schedule.thread_count)
    elif read_clock_ns() - last_task_end_ns < spin_ns // 4:  # more tasks are likely to follow
        wake_children(0, schedule.thread_count)
    run_caller_chunks(pool_queues, task, schedule)
    for thread in range(schedule.thread_count):
        while get_queue(pool_queues, thread).pending_count.load():
            spin_once(&spin_count)
    last_task_end_ns = read_clock_ns()


cdef inline void wake_children(int parent, int thread_count) noexcept nogil:
    """Each wakeup is a system call, so workers wake each other in a tree of logarithmic depth."""
    cdef int first_child = parent * WAKE_FANOUT + 1, thread
    for thread in range(first_child, min(first_child + <int>WAKE_FANOUT, thread_count)):
        if sleep_states[thread].is_asleep.load() and sleep_states[thread].is_asleep.exchange(0):
            PyThread_release_lock(sleep_states[thread].semaphore)


cdef void run_worker_loop(int thread) noexcept nogil:
    cdef WorkQueue* queue = get_queue(pool_queues, thread)
    cdef Affinity affinity
    cdef WeightPrefetcher prefetcher = WeightPrefetcher(0, 0, 0, 0, 0, 0)
    cdef int64_t idle_since, affinity_expiry = 0, next_migration_ns = 0
    cdef int spin_count
    memset(&affinity, 0, sizeof(affinity))
    while True:
        wake_children(thread, get_queue_count(queue.state.load()))
        run_worker_chunks(pool_queues, thread)
        idle_since = read_clock_ns()
        spin_count = 0
        if idle_since > affinity_expiry and not openmp_binds_threads:
            sync_affinity_mask(&affinity)
            affinity_expiry = idle_since + AFFINITY_CHECK_NS
        if idle_since > next_migration_ns and leave_caller_core():
            next_migration_ns = idle_since + AFFINITY_CHECK_NS
        while not can_claim_chunk(queue.state.load(), thread):
            if spin_ns and prefetch_weights(&prefetcher, thread):
                continue
            if not spin_count and read_clock_ns() >= idle_since + spin_ns:
                sleep_until_woken(&sleep_states[thread], queue, thread)
                break
            spin_once(&spin_count)


cdef inline bint leave_caller_core() noexcept nogil:
    """If this worker is on the caller's core, try to migrate it, and return True.

    Linux may start or wake a worker there while another core is idle. The worker then mostly yields
    to the caller, and its load is so low that the scheduler can take a second to separate them.
    """
    cdef int core = get_current_core()
    if core != (<atomic[int]*>&caller_core).load():
        return False
    migrate_from_core(core)
    return True


cdef inline void sleep_until_woken(SleepState* sleep, WorkQueue* queue, int thread) noexcept nogil:
    sleep.is_asleep.store(1)
    # Chunks may have been enqueued before that store. If the parent cleared the flag, it also
    # releases the semaphore, which must be acquired so that the next sleep does not return early.
    if not can_claim_chunk(queue.state.load(), thread) or not sleep.is_asleep.exchange(0):
        PyThread_acquire_lock(sleep.semaphore, WAIT_LOCK)


cdef void grow_pool(int size) noexcept nogil:
    global pool_size
    cdef int first_index = pool_size
    while pool_size < size:
        sleep_states[pool_size].semaphore = PyThread_allocate_lock()
        if sleep_states[pool_size].semaphore == NULL:
            break
        PyThread_acquire_lock(sleep_states[pool_size].semaphore, WAIT_LOCK)
        pool_size += 1
    start_workers(first_index, pool_size - first_index)


cdef void reset_pool_after_fork() noexcept nogil:
    """A forked child has none of its parent's workers, and starts new ones on demand."""
    global pool_size, is_forked_child
    cdef int thread
    is_forked_child = True
    for thread in range(pool_size):
        sleep_states[thread].is_asleep.store(0)
        get_queue(pool_queues, thread).state.store(0)
    pool_size = 1
    (<atomic[int]*>&pool_is_busy).store(0)
    usable_cores_expiry.store(0)


cdef inline void spin_once(int* spin_count) noexcept nogil:
    """One iteration of a spin-wait. Every SPINS_PER_YIELD iterations, it yields the core."""
    spin_count[0] += 1
    if spin_count[0] < SPINS_PER_YIELD:
        spin_hint()
    else:
        spin_count[0] = 0
        sched_yield()


cdef inline int64_t read_clock_ns() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return <int64_t>time.tv_sec * 1_000_000_000 + time.tv_nsec


pthread_atfork(NULL, NULL, reset_pool_after_fork)
