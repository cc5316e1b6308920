"""The AdamW update, with gradient clipping and weight decay fused into one pass.

The blocks of all parameters form one range of work items, so that many small parameters cost no
more than one large one.
"""

from libc.float cimport DBL_MIN, FLT_MIN
from libc.math cimport isfinite, pow

from backendops.backend.adam import NORM_EPS

include "shared/common.pxi"

cdef struct Coefficients:
    double beta1, beta2, eps, min_exp_avg_sq, decay, step_size
    # 1 / (1 - beta1^step) and 1 / sqrt(1 - beta2^step).
    double inverse_correction1, inverse_sqrt_correction2
    double clip

cdef struct ParameterArgs:
    void* param
    void* grad
    void* exp_avg
    void* exp_avg_sq
    bint is_double
    Py_ssize_t size, first_block, end_block  # a block is MAX_LANES elements
    Coefficients coefficients

cdef struct SquareSumArgs:
    void* x
    double* partial_sums  # one per chunk


def adam_update(params, grads, means, squares, step_counts, settings, max_grad_norm):
    if max_grad_norm is None:
        adam_steps(params, grads, means, squares, step_counts, settings, 1.0)
        return None
    norm = gradient_norm(grads)
    cdef double value = norm
    if isfinite(value):
        clip = min(<double>max_grad_norm / (value + <double>NORM_EPS), 1.0)
        adam_steps(params, grads, means, squares, step_counts, settings, clip)
    return norm


cpdef adam_steps(params, grads, means, squares, step_counts, settings, double clip):
    cdef Py_ssize_t index, size, block_count = 0
    cdef Buffer buffer = new_buffer(len(params) * sizeof(ParameterArgs))
    cdef ParameterArgs* updates = <ParameterArgs*>buffer.data
    cdef cnp.ndarray param, grad, exp_avg, exp_avg_sq
    cdef Coefficients coefficients
    cdef double nanoseconds = 0
    cdef bint is_same_step = False
    for index in range(len(params)):
        param = params[index]
        grad = grads[index]
        exp_avg = means[index]
        exp_avg_sq = squares[index]
        if index:
            is_same_step = settings[index] is settings[index - 1]
            is_same_step = is_same_step and step_counts[index] == step_counts[index - 1]
        if not (is_same_step and is_float64(param) == updates[index - 1].is_double):
            coefficients = compute_coefficients(
                settings[index], step_counts[index], is_float64(param), clip
            )
        size = cnp.PyArray_SIZE(param)
        updates[index] = ParameterArgs(
            param.data, grad.data, exp_avg.data, exp_avg_sq.data, is_float64(param), size,
            block_count, block_count + ceil_div(size, MAX_LANES), coefficients
        )
        block_count = updates[index].end_block
        nanoseconds += estimate_memory_time(param, 8)
    run_parallel(
        update_blocks[float], update_blocks[double], param, updates,
        make_schedule(block_count, nanoseconds)
    )


cdef Coefficients compute_coefficients(settings, double step, bint is_double, double clip) except *:
    cdef double beta1, beta2, lr = settings.lr, weight_decay = settings.weight_decay
    beta1, beta2 = settings.betas
    eps, min_exp_avg_sq = settings.get_underflow_limits(DBL_MIN if is_double else FLT_MIN)
    cdef double bias_correction1 = 1 - pow(beta1, step)
    cdef double bias_correction2 = 1 - pow(beta2, step)
    return Coefficients(
        beta1, beta2, eps, min_exp_avg_sq, 1 - lr * weight_decay, lr / bias_correction1,
        1 / bias_correction1, 1 / sqrt(bias_correction2), clip
    )


cdef void update_blocks(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """Dispatch on each parameter's own dtype. `type_tag` is unused."""
    cdef const ParameterArgs* args = <const ParameterArgs*>raw_args
    cdef Py_ssize_t start, stop, block = chunk.start
    while block < chunk.stop:
        while args.end_block <= block:
            args += 1
        start = (block - args.first_block) * MAX_LANES
        stop = min(args.size, (chunk.stop - args.first_block) * MAX_LANES)
        if args.is_double:
            update_range[double](args, start, stop, 0)
        else:
            update_range[float](args, start, stop, 0)
        block = args.end_block


cdef void update_range(
    const ParameterArgs* args, Py_ssize_t start, Py_ssize_t stop, floating type_tag
) noexcept nogil:
    cdef Coefficients coefficients = args.coefficients  # a local copy cannot alias the stores below
    cdef floating* grad = <floating*>args.grad
    cdef floating* param = <floating*>args.param
    cdef floating* exp_avg = <floating*>args.exp_avg
    cdef floating* exp_avg_sq = <floating*>args.exp_avg_sq
    cdef double min_normal = FLT_MIN if floating is float else DBL_MIN
    cdef Vec[floating] tiny = splat(<floating>min_normal)
    cdef Vec[floating] eps = splat(<floating>coefficients.eps)
    cdef Vec[floating] min_v = splat(<floating>coefficients.min_exp_avg_sq)
    # Hoisted by hand, as the compiler would leave these two in the loop.
    cdef Vec[floating] one_minus_beta1 = splat(<floating>(1 - coefficients.beta1))
    cdef Vec[floating] one_minus_beta2 = splat(<floating>(1 - coefficients.beta2))
    cdef Vec[floating] g, m, v, p, denominator, delta, decay
    cdef bint eps_is_tiny = coefficients.min_exp_avg_sq < min_normal
    cdef Py_ssize_t j
    for j in steps(start, stop, lanes(type_tag)):
        g = load(grad + j, stop - j) * <floating>coefficients.clip
        m = mul_add(
            load(exp_avg + j, stop - j), splat(<floating>coefficients.beta1), g * one_minus_beta1
        )
        v = mul_add(
            g * one_minus_beta2, g, load(exp_avg_sq + j, stop - j) * <floating>coefficients.beta2
        )
        p = load(param + j, stop - j)  # after the stores, 4K aliasing would delay it
        # Flush subnormal moments to zero, or they would slow every later step.
        m = select_less(absolute(m), tiny, splat(<floating>0), m)
        v = select_less(v, min_v, splat(<floating>0), v)
        store(exp_avg + j, m, stop - j)
        store(exp_avg_sq + j, v, stop - j)
        denominator = mul_add(
            square_root(v), splat(<floating>coefficients.inverse_sqrt_correction2), eps
        )
        if eps_is_tiny:  # |m| replaces sqrt(v) where v underflowed
            denominator = select_less(
                splat(<floating>0), v, denominator,
                absolute(m) * <floating>coefficients.inverse_correction1 + eps
            )
        delta = m / denominator * <floating>-coefficients.step_size
        decay = splat(<floating>coefficients.decay)
        store(param + j, mul_add(p, decay, delta), stop - j)


cpdef gradient_norm(grads):
    cdef double total = 0
    for grad in grads:
        total += compute_square_sum(grad)
    cdef cnp.ndarray norm = cnp.PyArray_EMPTY(0, NULL, cnp.NPY_FLOAT64, False)
    (<double*>norm.data)[0] = sqrt(total)
    return norm


cdef double compute_square_sum(cnp.ndarray x) except? -1:
    cdef Schedule schedule = make_schedule(cnp.PyArray_SIZE(x), estimate_memory_time(x, 2))
    cdef Buffer partial_sums = new_buffer(schedule.chunk_count * sizeof(double))
    cdef SquareSumArgs args = SquareSumArgs(x.data, <double*>partial_sums.data)
    run_parallel(sum_chunk_squares[float], sum_chunk_squares[double], x, &args, schedule)
    cdef double total = 0
    cdef Py_ssize_t index
    for index in range(schedule.chunk_count):
        total += args.partial_sums[index]
    return total


cdef void sum_chunk_squares(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """Accumulate in doubles, so that the squares of large float32 gradients do not overflow."""
    cdef const SquareSumArgs* args = <const SquareSumArgs*>raw_args
    cdef const floating* x = <floating*>args.x
    cdef Vec[double] partial_sums[4]
    cdef double[MAX_LANES] as_doubles
    cdef Py_ssize_t lane_count = lanes(0.0)
    cdef Py_ssize_t aligned_count = chunk.stop - (chunk.stop - chunk.start) % (4 * lane_count)
    cdef Py_ssize_t j, i, lane
    for i in range(4):
        partial_sums[i] = splat(0.0)
    for j in steps(chunk.start, aligned_count, 4 * (VECTOR_BYTES // 8)):
        for i in range(4):
            for lane in range(lane_count):
                as_doubles[lane] = x[j + i * lane_count + lane]
            partial_sums[i] = mul_add(
                load_all(&as_doubles[0]), load_all(&as_doubles[0]), partial_sums[i]
            )
    cdef double total = lane_sum(
        (partial_sums[0] + partial_sums[1]) + (partial_sums[2] + partial_sums[3])
    )
    for j in range(aligned_count, chunk.stop):
        total += <double>x[j] * x[j]
    args.partial_sums[chunk.index] = total
