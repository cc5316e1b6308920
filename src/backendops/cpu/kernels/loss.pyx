"""Cross-entropy. The probabilities are never stored, and subnormal results are flushed to 0."""

from libc.float cimport DBL_MIN, FLT_MIN
from libc.math cimport exp, log
from libc.stdint cimport uint32_t

include "shared/common.pxi"
include "shared/copying.pxi"
include "shared/vector_math.pxi"
include "shared/softmax_rows.pxi"
include "shared/softmax_columns.pxi"

# dlogit = exp(logit - ROW_MAX) * EXP_SCALE + SMOOTHING_TERM, or TARGET_GRAD at the target.
cdef enum RowCoefficient:
    ROW_MAX, EXP_SCALE, SMOOTHING_TERM, TARGET_GRAD

cdef struct LossArgs:
    Matrix logits, stats, out
    Matrix losses  # one per row; in backward, their gradients
    const int64_t* targets
    int64_t ignore_index
    Py_ssize_t classes
    double smoothing, scale
    bint streaming

# One row of an online softmax. `row_max` and `row_sum` exclude the target's logit.
cdef struct OnlineRowState:
    double row_max, row_sum, target_logit, logit_sum

cdef struct OnlineSoftmaxArgs:
    Matrix logits, accumulator
    OnlineRowState* states
    const int64_t* targets
    Py_ssize_t first_class, classes, accumulator_width
    bint sums_logits, flushes_small_values

cdef struct ScaleArgs:
    Matrix x, scales, out
    Py_ssize_t classes


def cross_entropy(cnp.ndarray logits, cnp.ndarray targets, int64_t ignore_index, double smoothing):
    """Return the losses, (rows,), and stats, (rows, 2): row_max and log(sum(exp(x - row_max)))."""
    cdef cnp.ndarray losses = new_vector(logits.shape[0], cnp.PyArray_TYPE(logits))
    cdef cnp.ndarray stats = new_matrix(logits.shape[0], 2, cnp.PyArray_TYPE(logits))
    cdef LossArgs args = LossArgs(
        as_matrix(logits), as_matrix(stats), as_matrix(None), as_matrix(losses),
        <int64_t*>targets.data, ignore_index, logits.shape[1], smoothing, 1,
        exceeds_cache(logits, 2)
    )
    run_parallel_ftz(
        run_forward_chunk[float], run_forward_chunk[double], logits, &args, schedule_rows(logits)
    )
    return losses, stats


def cross_entropy_grad(
    cnp.ndarray dloss, double scale, cnp.ndarray logits, cnp.ndarray targets, cnp.ndarray stats,
    int64_t ignore_index, double smoothing, cnp.ndarray out
):
    cdef LossArgs args = LossArgs(
        as_matrix(logits), as_matrix(stats), as_matrix(out), as_matrix(dloss),
        <int64_t*>targets.data, ignore_index, logits.shape[1], smoothing, scale,
        exceeds_cache(logits, 2)
    )
    run_parallel_ftz(
        run_backward_chunk[float], run_backward_chunk[double], logits, &args, schedule_rows(logits)
    )


def update_online_softmax(
    cnp.ndarray logits, Py_ssize_t first_class, cnp.ndarray targets, bint sums_logits,
    bint flushes_small_values, cnp.ndarray states, cnp.ndarray accumulator
):
    """Add the block of `logits` that starts at `first_class` to `states`, float64 (rows, 4).

    `logits` becomes exp(logits - row_max), with 0 at each target. Where row_max increases, that row
    of `accumulator`, which may be None, is rescaled like row_sum.
    """
    cdef OnlineSoftmaxArgs args = OnlineSoftmaxArgs(
        as_matrix(logits), as_matrix(accumulator), <OnlineRowState*>states.data,
        <int64_t*>targets.data, first_class, logits.shape[1],
        0 if accumulator is None else accumulator.shape[1], sums_logits, flushes_small_values
    )
    run_parallel_ftz(
        run_online_chunk[float], run_online_chunk[double], logits, &args, schedule_rows(logits)
    )


def scale_rows(cnp.ndarray x, cnp.ndarray scales, cnp.ndarray out):
    """out = x * scales[:, None]. Unlike `mul`, it flushes subnormals."""
    cdef ScaleArgs args = ScaleArgs(as_matrix(x), as_matrix(scales), as_matrix(out), x.shape[1])
    run_parallel_ftz(run_scale_chunk[float], run_scale_chunk[double], x, &args, schedule_rows(x))


cdef void run_scale_chunk(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    cdef ScaleArgs args = (<const ScaleArgs*>raw_args)[0]
    cdef floating* out
    cdef Py_ssize_t row
    for row in range(chunk.start, chunk.stop):
        out = element_pointer(args.out, row, 0, type_tag)
        memcpy(out, element_pointer(args.x, row, 0, type_tag), args.classes * sizeof(floating))
        scale_row(out, element_pointer(args.scales, 0, row, type_tag)[0], args.classes)


cdef Schedule schedule_rows(cnp.ndarray logits) noexcept:
    return make_schedule(
        logits.shape[0], estimate_memory_time(logits, HEAVY_PASSES) + 10.0 * logits.shape[0]
    )


cdef inline bint is_valid_target(const LossArgs* args, int64_t target) noexcept nogil:
    # The range is checked again because another thread may have changed the targets.
    return target != args.ignore_index and 0 <= target < args.classes


cdef void run_forward_chunk(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    cdef LossArgs args = (<const LossArgs*>raw_args)[0]
    cdef Py_ssize_t n = args.classes, start, rows, r
    cdef bint narrow = is_narrow(n, chunk.stop - chunk.start, type_tag)
    cdef Py_ssize_t group_size = (
        TRANSPOSED_ROWS if narrow else get_row_group_size(n * sizeof(floating))
    )
    cdef floating* x
    cdef floating* stats
    cdef floating row_max
    cdef double log_sum, loss
    cdef int64_t target
    cdef Vec[floating] vectors[TRANSPOSED_VECTORS]
    cdef floating* block = <floating*>&vectors[0]
    cdef floating[TRANSPOSED_ROWS] row_maxima
    cdef double[TRANSPOSED_ROWS] row_sums
    cdef ColumnBlock shape
    for start in steps(chunk.start, chunk.stop, group_size):
        rows = min(group_size, chunk.stop - start)
        if narrow:
            shape = load_transposed(args.logits, start, chunk.stop, n, block)
            compute_column_max(block, shape, &row_maxima[0])
            compute_column_sums(block, &row_maxima[0], block, True, shape, row_sums)
        else:
            for r in range(rows):
                x = element_pointer(args.logits, start + r, 0, type_tag)
                target = args.targets[start + r]
                row_maxima[r] = find_row_max(x, n) if is_valid_target(&args, target) else 0
            for r in range(rows):
                x = element_pointer(args.logits, start + r, 0, type_tag)
                target = args.targets[start + r]
                if not is_valid_target(&args, target):
                    row_sums[r] = 1
                elif args.streaming:
                    row_sums[r] = sum_row_exp(
                        x, row_maxima[r], x, False, n, group_size * args.logits.row_stride
                    )
                else:
                    row_sums[r] = sum_row_exp(x, row_maxima[r], x, False, n)
        # A separate loop, because a call to log spills the vector registers.
        for r in range(rows if floating is double else 0):
            row_sums[r] = log(row_sums[r])
        for r in range(rows if floating is float else 0):
            row_sums[r] = compute_short_log(row_sums[r])
        for r in range(rows):
            x = <floating*>args.logits.data + (start + r) * args.logits.row_stride
            stats = <floating*>args.stats.data + 2 * (start + r)
            target = args.targets[start + r]
            row_max = 0
            log_sum = 0
            loss = 0
            if is_valid_target(&args, target):
                row_max, log_sum = row_maxima[r], row_sums[r]
                loss = log_sum + (<double>row_max - x[target])
                if args.smoothing:
                    loss *= 1 - args.smoothing
                    loss += args.smoothing * (log_sum - sum_shifted_logits(x, row_max, n) / n)
            stats[0], stats[1] = row_max, <floating>log_sum
            (<floating*>args.losses.data)[start + r] = <floating>loss


cdef inline double compute_short_log(double x) noexcept nogil:
    """log(x) to a relative error of 1e-10, for 1 <= x < 1e38 or NaN, in vectorizable form."""
    cdef float rounded = <float>x, power
    cdef uint32_t bits = 0
    memcpy(&bits, &rounded, sizeof(float))
    bits = (bits + 0x4AFB0DU) & 0x7F800000U  # the power of two that is nearest in ratio
    memcpy(&power, &bits, sizeof(float))
    cdef double z = (x - power) / (x + power), square = z * z  # log(x / power) = 2 * atanh(z)
    cdef double series = 2 / 7.0 + square * (2 / 9.0 + square * (2 / 11.0))
    series = 2 + square * (2 / 3.0 + square * (2 / 5.0 + square * series))
    return (<int>(bits >> 23) - 127) * 0.6931471805599453 + z * series


cdef double sum_shifted_logits(const floating* x, floating row_max, Py_ssize_t n) noexcept nogil:
    cdef floating type_tag = 0
    cdef Vec[floating] block_sum, shifted
    cdef double row_sum = 0
    cdef Py_ssize_t start, j
    for start in steps(0, n, SUM_BLOCK_LENGTH):
        block_sum = splat(<floating>0)
        for j in steps(start, min(n, start + SUM_BLOCK_LENGTH), lanes(type_tag)):
            shifted = load(x + j, n - j) - row_max
            block_sum = block_sum + select_first(shifted, n - j, splat(<floating>0))
        row_sum += lane_sum(block_sum)
    return row_sum


cdef void run_online_chunk(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    cdef OnlineSoftmaxArgs args = (<const OnlineSoftmaxArgs*>raw_args)[0]
    cdef Py_ssize_t n = args.classes, row, target
    cdef OnlineRowState* state
    cdef floating* x
    cdef floating block_max
    cdef double rescale
    for row in range(chunk.start, chunk.stop):
        x = element_pointer(args.logits, row, 0, type_tag)
        state = args.states + row
        if args.sums_logits:
            state.logit_sum += sum_shifted_logits(x, <floating>0, n)
        target = args.targets[row] - args.first_class
        if 0 <= target < n:
            state.target_logit = x[target]
            x[target] = -INFINITY
        block_max = find_row_max(x, n)
        if block_max > state.row_max:
            rescale = exp(state.row_max - block_max)
            state.row_max = block_max
            state.row_sum *= rescale
            if args.accumulator_width:
                scale_row(
                    element_pointer(args.accumulator, row, 0, type_tag), <floating>rescale,
                    args.accumulator_width
                )
        state.row_sum += sum_row_exp(x, <floating>state.row_max, x, True, n)
        if args.flushes_small_values:
            flush_small_values(x, n)


cdef inline void flush_small_values(floating* x, Py_ssize_t n) noexcept nogil:
    """Zero the non-negative values whose products in a GEMM could be subnormal."""
    cdef Vec[floating] limit = splat(<floating>sqrt(FLT_MIN if floating is float else DBL_MIN))
    cdef Vec[floating] value
    cdef Py_ssize_t j
    for j in steps(0, n, lanes(<floating>0)):
        value = load(x + j, n - j)
        store(x + j, select_less(value, limit, splat(<floating>0), value), n - j)


cdef void run_backward_chunk(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    cdef LossArgs args = (<const LossArgs*>raw_args)[0]
    cdef Py_ssize_t n = args.classes, start, rows, r, j
    cdef bint narrow = is_narrow(2 * n, chunk.stop - chunk.start, type_tag)
    cdef int64_t[TRANSPOSED_ROWS] targets
    cdef floating[4][TRANSPOSED_ROWS] coefficients
    cdef Vec[floating] vectors[TRANSPOSED_VECTORS]
    cdef floating* block = <floating*>&vectors[0]
    cdef floating* x
    cdef floating* dx
    cdef ColumnBlock shape
    for start in steps(chunk.start, chunk.stop, TRANSPOSED_ROWS):
        rows = min(<Py_ssize_t>TRANSPOSED_ROWS, chunk.stop - start)
        compute_row_coefficients(&args, start, rows, targets, &coefficients[0][0])
        if narrow:
            shape = load_transposed(args.logits, start, chunk.stop, n, block)
            for j in steps(0, rows, lanes(type_tag)):
                for r in steps(j, n * shape.row_stride, shape.row_stride):
                    store_all(
                        &block[r],
                        compute_logit_grad(
                            load(&block[r], rows - j), load_all(&coefficients[<int>ROW_MAX][j]),
                            load_all(&coefficients[<int>EXP_SCALE][j]),
                            load_all(&coefficients[<int>SMOOTHING_TERM][j]), type_tag
                        )
                    )
            store_transposed(block, shape, args.out, start)
        for r in range(rows):
            x = <floating*>args.logits.data + (start + r) * args.logits.row_stride
            dx = <floating*>args.out.data + (start + r) * args.out.row_stride
            if not is_valid_target(&args, targets[r]):
                memset(dx, 0, n * sizeof(floating))
                continue
            if not narrow:
                write_row_grad(x, dx, n, &coefficients[0][r], args.streaming)
            dx[targets[r]] = coefficients[<int>TARGET_GRAD][r]
    fence_stream_stores()


cdef inline void write_row_grad(
    const floating* x, floating* dx, Py_ssize_t n, const floating* coefficients, bint prefetches
) noexcept nogil:
    cdef Vec[floating] row_max = splat(coefficients[<int>ROW_MAX * TRANSPOSED_ROWS]), value
    cdef Vec[floating] exp_scale = splat(coefficients[<int>EXP_SCALE * TRANSPOSED_ROWS])
    cdef Vec[floating] smoothing_term = splat(coefficients[<int>SMOOTHING_TERM * TRANSPOSED_ROWS])
    cdef bint streaming = prefetches and x != dx and n >= 4 * MIN_STREAMED_LENGTH
    cdef Py_ssize_t peeled_count = 0, j
    if streaming:  # peel up to an aligned dx, as the class count is often odd
        peeled_count = min(n, <Py_ssize_t>(-<size_t>dx % VECTOR_BYTES // sizeof(floating)))
        value = load(x, peeled_count)
        value = compute_logit_grad(value, row_max, exp_scale, smoothing_term, <floating>0)
        store(dx, value, peeled_count)
    for j in steps(peeled_count, n, lanes(<floating>0)):
        if prefetches:
            prefetch(<char*>(x + j) + PREFETCH_BYTES)
        value = compute_logit_grad(
            load(x + j, n - j), row_max, exp_scale, smoothing_term, <floating>0
        )
        store_or_stream(dx + j, value, n - j, streaming)


cdef inline Vec[floating] compute_logit_grad(
    Vec[floating] x, Vec[floating] row_max, Vec[floating] exp_scale, Vec[floating] smoothing_term,
    floating type_tag
) noexcept nogil:
    return mul_add(exp_nonpositive(x - row_max, type_tag), exp_scale, smoothing_term)


cdef inline void compute_row_coefficients(
    const LossArgs* args, Py_ssize_t start, Py_ssize_t rows, int64_t* targets,
    floating* coefficients
) noexcept nogil:
    """Fill `coefficients`, of shape (4, TRANSPOSED_ROWS), whose rows are indexed by RowCoefficient.

    The first loop stages each row's inputs there, and the second transforms them in place.
    """
    cdef floating type_tag = 0
    cdef floating* row_maxima = coefficients + <int>ROW_MAX * TRANSPOSED_ROWS
    cdef floating* dlosses = coefficients + <int>SMOOTHING_TERM * TRANSPOSED_ROWS
    cdef floating* log_sums = coefficients + <int>EXP_SCALE * TRANSPOSED_ROWS
    cdef floating* log_probs = coefficients + <int>TARGET_GRAD * TRANSPOSED_ROWS
    cdef const floating* stats = element_pointer(args.stats, start, 0, type_tag)
    cdef const floating* logits = element_pointer(args.logits, start, 0, type_tag)
    cdef const floating* row_dlosses = element_pointer(args.losses, 0, start, type_tag)
    cdef floating row_max, log_sum, target_logit
    cdef Vec[floating] dloss, power, series, target_grad, prob_minus_uniform
    cdef Py_ssize_t r, j
    for r in range(rows):
        targets[r] = args.targets[start + r]
        row_max = log_sum = target_logit = 0
        if is_valid_target(args, targets[r]):
            row_max, log_sum, target_logit = stats[0], stats[1], logits[targets[r]]
        row_maxima[r], log_sums[r] = row_max, log_sum
        log_probs[r] = target_logit - row_max - log_sum
        dlosses[r] = <floating>(args.scale * row_dlosses[r * args.losses.col_stride])
        stats += args.stats.row_stride
        logits += args.logits.row_stride
    for j in steps(0, rows, lanes(type_tag)):
        dloss = load(dlosses + j, rows - j)
        # p[target] - 1, computed without cancellation.
        series = decompose_exp(
            clamp_exp_argument(load(log_probs + j, rows - j), False, type_tag), &power, type_tag
        )
        target_grad = mul_add(power, series, power - <floating>1)
        if args.smoothing:
            prob_minus_uniform = mul_add(power, series, power) - <floating>(1.0 / args.classes)
            target_grad = (
                target_grad * <floating>(1 - args.smoothing)
                + prob_minus_uniform * <floating>args.smoothing
            )
        store_all(log_probs + j, dloss * target_grad)
        store_all(log_sums + j, dloss * exp_nonpositive(-load(log_sums + j, rows - j), type_tag))
        store_all(dlosses + j, dloss * <floating>(-args.smoothing / args.classes))
        store_all(row_maxima + j, load(row_maxima + j, rows - j))
