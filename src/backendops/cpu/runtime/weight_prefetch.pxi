# Prefetches a model's next weight matrices between GEMM calls. Included by threads.pyx.
#
# Decoding a token is bound by memory bandwidth, which is unused while the caller runs Python or a
# small op. A model reads its weights in the same order for each token, so an idle worker prefetches
# its partition of the matrices that followed last time. A prefetch cannot fault, so a misprediction
# is harmless.

from . cimport processor

cdef extern from * nogil:
    void __builtin_prefetch(const void*, int, int)

cdef enum:
    HISTORY_BITS = 12
    LINE_BYTES = 64
    MAX_GEMMS_AHEAD = 3
    # A processor drops prefetches that are issued faster than memory can serve them.
    PREFETCH_BYTES_PER_NS = 24
    MAX_BURST_BYTES = 1536

cdef cppclass WeightHistory:
    atomic[size_t] next_weights  # the address of the matrix that was read after this one
    atomic[size_t] next_partition_bytes  # each thread's bytes of that matrix
    atomic[int] next_thread_count  # the threads that read it
    size_t last_access  # `total_bytes_read` when this matrix was last read

cdef cppclass GemmProgress:
    atomic[size_t] gemm_count  # recorded so far
    atomic[size_t] weights  # the address of the latest GEMM's weights

cdef struct WeightPrefetcher:
    size_t gemm_number, weights  # the GEMM that is being prefetched for, as in GemmProgress
    size_t next_address, stop_address
    size_t budget_bytes  # that may be prefetched after `stop_address`
    int64_t last_prefetch_ns

cdef WeightHistory history_table[1 << HISTORY_BITS]
cdef CacheAligned[GemmProgress] gemm_progress
cdef size_t total_bytes_read = 0


cdef inline WeightHistory* get_history(size_t weights) noexcept nogil:
    """Index the table by the Fibonacci hash of an address. Collisions only cause mispredictions."""
    return &history_table[<uint64_t>weights * 0x9E3779B97F4A7C15ULL >> 64 - HISTORY_BITS]


cdef void record_weight_access(const void* weights, size_t size, int thread_count) noexcept:
    """Record that `thread_count` threads will read equal partitions of `size` bytes at `weights`.

    Weights whose reuse distance is short are still in L3, and are never prefetched.
    """
    global total_bytes_read
    cdef GemmProgress* progress = <GemmProgress*>&gemm_progress
    cdef WeightHistory* history = get_history(<size_t>weights)
    cdef size_t reuse_distance = total_bytes_read - history.last_access
    history.last_access = total_bytes_read
    total_bytes_read += size
    if reuse_distance < <size_t>processor.l3_cache_bytes // 2:
        return
    history = get_history(progress.weights.load())
    history.next_weights.store(<size_t>weights, memory_order_relaxed)
    history.next_partition_bytes.store(size // thread_count, memory_order_relaxed)
    history.next_thread_count.store(thread_count, memory_order_relaxed)
    progress.weights.store(<size_t>weights, memory_order_relaxed)
    progress.gemm_count.store(progress.gemm_count.load() + 1, memory_order_release)


cdef inline bint prefetch_weights(WeightPrefetcher* state, int thread) noexcept nogil:
    """Issue one burst of prefetches. Return False if nothing remains to be prefetched."""
    cdef GemmProgress* progress = <GemmProgress*>&gemm_progress
    cdef size_t gemm_count = progress.gemm_count.load(), partition_bytes, size
    cdef WeightHistory* history
    if gemm_count and state.gemm_number <= gemm_count:
        size = 2 * processor.l2_cache_bytes  # what L2 evicts is still in L3
        state[0] = WeightPrefetcher(gemm_count, progress.weights.load(), 0, 0, size, 0)
    if state.next_address >= state.stop_address:
        if not state.budget_bytes or state.gemm_number >= gemm_count + MAX_GEMMS_AHEAD:
            return False
        history = get_history(state.weights)
        state.gemm_number += 1
        state.weights = history.next_weights.load()
        partition_bytes = history.next_partition_bytes.load()
        if thread >= history.next_thread_count.load():  # this thread has no partition of it
            return True
        size = min(partition_bytes, state.budget_bytes)
        state.next_address = state.weights + thread * partition_bytes
        state.stop_address = state.next_address + size
        state.budget_bytes -= size
    cdef int64_t now_ns = read_clock_ns()
    cdef int64_t elapsed_ns = min(now_ns - state.last_prefetch_ns, <int64_t>MAX_BURST_BYTES)
    for _ in range(min(elapsed_ns * PREFETCH_BYTES_PER_NS, <int64_t>MAX_BURST_BYTES) // LINE_BYTES):
        __builtin_prefetch(<const char*>state.next_address, 0, 2)
        state.next_address += LINE_BYTES
        state.last_prefetch_ns = now_ns
    return True
