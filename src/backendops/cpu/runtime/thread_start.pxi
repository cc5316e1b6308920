# Starts the worker threads. Included by threads.pyx.
#
# With OpenMP the workers are the team of a parallel region that never ends, so OMP_PLACES and
# OMP_PROC_BIND apply to them. A dedicated leader thread opens the region, so that the caller can
# return. Without OpenMP the workers are POSIX threads.

cdef enum:
    STACK_BYTES = 1 << 20  # of the POSIX threads that are created here
    MIN_STACK_BYTES = 256 << 10  # with a smaller OMP_STACKSIZE, the workers are POSIX threads
    RESERVED_THREADS = 2  # left to the application when a resource limit caps the thread count

cdef cppclass Team:
    int first_index, count  # of its workers
    atomic[int] has_started

cdef size_t openmp_stack_bytes = settings.read_stack_bytes() or 0  # 0: the system's default


cdef void start_workers(int first_index, int count) noexcept nogil:
    """Start up to `count` workers. Other threads steal the chunks of any that fails to start."""
    cdef pthread_t thread
    cdef Team team
    cdef int index
    if can_use_openmp():
        team.first_index = first_index
        team.count = count
        team.has_started.store(0)
        # Wait, or this thread could allocate the memory that the leader has probed for stacks.
        if start_thread(&thread, run_team_leader, &team, STACK_BYTES):
            wait_for_flag(&team.has_started)
    else:
        for index in range(first_index, first_index + count_startable_threads(count, STACK_BYTES)):
            start_thread(&thread, run_posix_worker, <void*><size_t>index, STACK_BYTES)


cdef bint can_use_openmp() noexcept nogil:
    """Under a memory limit OpenMP may abort, so there it is used only for thread binding."""
    if not HAS_OPENMP or 0 < openmp_stack_bytes < MIN_STACK_BYTES:
        return False
    return openmp_binds_threads or not is_memory_limited()


cdef void* run_posix_worker(void* index) noexcept nogil:
    run_worker_loop(<size_t>index)
    return NULL


cdef void* run_team_leader(void* argument) noexcept nogil:
    cdef Team* team = <Team*>argument
    omp_set_dynamic(False)  # otherwise the current load would set the team's size permanently
    if not omp_get_max_active_levels():
        omp_set_max_active_levels(1)
    cdef int first_index = team.first_index
    # OpenMP aborts the process if it cannot create a thread.
    cdef int count = count_startable_threads(team.count, openmp_stack_bytes)
    with parallel(num_threads=count + 1):
        if threadid() > 0:
            run_worker_loop(first_index + threadid() - 1)
        team.has_started.store(1)
        while True:  # the leader only occupies the caller's entry of OMP_PLACES
            pause()
    return NULL


cdef int count_startable_threads(int max_count, size_t stack_bytes) noexcept nogil:
    """Return how many threads the resource limits allow, by creating and joining probe threads."""
    cdef pthread_t probes[MAX_THREADS + RESERVED_THREADS]
    cdef atomic[int] should_exit
    cdef int count = 0, index
    should_exit.store(0)
    while count < max_count + RESERVED_THREADS:
        if not start_thread(&probes[count], wait_for_flag, &should_exit, stack_bytes):
            break
        count += 1
    should_exit.store(1)
    for index in range(count):
        pthread_join(probes[index], NULL)
    return max(count - <int>RESERVED_THREADS, 0)


cdef void* wait_for_flag(void* flag) noexcept nogil:
    while not (<atomic[int]*>flag).load():
        sched_yield()
    return NULL


cdef bint start_thread(
    pthread_t* thread, void* (*main)(void*) noexcept nogil, void* argument, size_t stack_bytes
) noexcept nogil:
    """The thread and its children block signals, so that the application's threads get them."""
    cdef pthread_attr_t attributes
    cdef sigset_t previous_mask
    pthread_attr_init(&attributes)
    if stack_bytes:
        pthread_attr_setstacksize(&attributes, stack_bytes)
    block_signals(&previous_mask)
    cdef int error = pthread_create(thread, &attributes, main, argument)
    restore_signals(&previous_mask)
    pthread_attr_destroy(&attributes)
    return not error
