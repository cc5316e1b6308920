"""LayerNorm of `dropout(x) + residual`, or RMSNorm if `beta` is None."""

include "shared/common.pxi"
include "shared/philox.pxi"
include "shared/layernorm.pxi"
include "shared/layernorm_grad.pxi"

cdef enum:
    ROW_OVERHEAD_BYTES = 512  # the fixed cost of a row, as bytes of memory traffic
    STATS_ROWS = 256
    MIN_GRAD_ROWS_PER_THREAD = 8  # a chunk's partial sums are as large as several rows


def add_layernorm(x, residual, gamma, beta, eps, out):
    return add_norm(x, residual, gamma, beta, eps, None, None, out)


def add_rmsnorm(x, residual, gamma, eps, dropout, total, out):
    return add_norm(x, residual, gamma, None, eps, dropout, total, out)


def add_layernorm_sum_grad(dy, dsum, x, residual, gamma, stats, dropout, separate):
    return add_norm_grad(dy, dsum, x, residual, gamma, stats, dropout, separate, True)


def add_rmsnorm_grad(dy, dsum, x, residual, gamma, stats, dropout, separate):
    return add_norm_grad(dy, dsum, x, residual, gamma, stats, dropout, separate, False)[:3]


cpdef add_norm(
    cnp.ndarray x, cnp.ndarray residual, cnp.ndarray gamma, cnp.ndarray beta, double eps, dropout,
    cnp.ndarray total, cnp.ndarray out
):
    cdef cnp.ndarray stats = new_matrix(x.shape[0], 2, cnp.NPY_FLOAT64)
    cdef NormArgs args = NormArgs(
        as_matrix(x), as_matrix(residual), as_matrix(total), as_matrix(out), gamma.data,
        as_matrix(beta).data, <double*>stats.data, x.shape[1], eps, read_dropout_state(dropout),
        exceeds_cache(x, 3)
    )
    run_parallel(
        run_forward_chunk[float], run_forward_chunk[double], x, &args, schedule_rows(x, 10_000)
    )
    return stats


cdef tuple add_norm_grad(
    cnp.ndarray dy, cnp.ndarray dsum, cnp.ndarray x, cnp.ndarray residual, cnp.ndarray gamma,
    cnp.ndarray stats, dropout, bint separate, bint has_beta
):
    cdef int type_number = cnp.PyArray_TYPE(x)
    cdef Py_ssize_t width = x.shape[1]
    cdef cnp.ndarray dresidual = new_array(2, x.shape, type_number)
    cdef cnp.ndarray dx = new_array(2, x.shape, type_number) if separate else dresidual
    cdef cnp.ndarray dgamma = new_vector(width, type_number)
    cdef cnp.ndarray dbeta = new_vector(width, type_number) if has_beta else None
    cdef Schedule schedule = schedule_rows(x, 50_000 + 64.0 * width)
    cdef Py_ssize_t max_threads = max(x.shape[0] // MIN_GRAD_ROWS_PER_THREAD, 2)
    if schedule.thread_count > max_threads:
        schedule.chunk_count = schedule.thread_count = max_threads
    cdef NormGradArgs args
    args.dy = as_matrix(dy)
    args.dsum = as_matrix(dsum)
    args.x = as_matrix(x)
    args.residual = as_matrix(residual)
    args.dx = as_matrix(dx)
    args.dresidual = as_matrix(dresidual)
    args.streaming = exceeds_cache(x, 5)
    args.gamma = gamma.data
    args.dgamma = dgamma.data
    args.dbeta = as_matrix(dbeta).data
    args.stats, args.width = <double*>stats.data, width
    args.dropout = read_dropout_state(dropout)
    cdef Buffer _scratch = plan_norm_grad(&args, schedule.chunk_count, cnp.PyArray_ITEMSIZE(x))
    run_parallel(run_backward_chunk[float], run_backward_chunk[double], x, &args, schedule)
    reduce_parameter_grads(&args, x)
    return dx, dresidual, dgamma, dbeta


cdef inline Schedule schedule_rows(cnp.ndarray x, double grain) noexcept:
    cdef double overhead = x.shape[0] * <double>ROW_OVERHEAD_BYTES / <double>BYTES_PER_NANOSECOND
    return make_schedule(x.shape[0], estimate_memory_time(x, HEAVY_PASSES) + overhead, grain)


cdef void run_forward_chunk(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """Buffer the statistics locally, as another core may own each cache line of `stats`."""
    cdef NormArgs args = (<const NormArgs*>raw_args)[0]
    cdef double[2 * STATS_ROWS] local_stats
    cdef double* stats = args.stats
    cdef Py_ssize_t start, rows
    args.stats = local_stats
    for start in steps(chunk.start, chunk.stop, STATS_ROWS):
        rows = min(<Py_ssize_t>STATS_ROWS, chunk.stop - start)
        normalize_rows(args, start, start + rows, type_tag)
        memcpy(stats + 2 * start, local_stats, 2 * rows * sizeof(double))
    fence_stream_stores()


cdef void run_backward_chunk(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    clear_parameter_grads(<const NormGradArgs*>raw_args, chunk.index, type_tag)
    compute_norm_grad_rows(
        (<const NormGradArgs*>raw_args)[0], chunk.index, chunk.start, chunk.stop, type_tag
    )
