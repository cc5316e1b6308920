# LayerNorm and RMSNorm of a range of rows. Memory is read once; the second pass hits the cache.
#
# RMSNorm is LayerNorm with no beta and with a mean of 0.
#
# Needs: common.pxi, philox.pxi

cdef struct RowInputs:
    void* x
    void* residual  # NULL if there is nothing to add to x

cdef struct NormArgs:
    Matrix x, residual, residual_sum, out  # (rows, width), with contiguous rows
    const void* gamma
    const void* beta  # NULL for RMSNorm
    double* stats  # (rows, 2): mean and 1/std, starting at `row_start`
    Py_ssize_t width
    double eps
    DropoutState dropout
    bint streaming  # prefetch and use non-temporal stores; fence_stream_stores must follow

cdef struct Moments:
    double first, second  # sums or means of x and of x^2; in backward, of g and of g * xhat


cdef inline Vec[floating] load_sum(
    RowInputs inputs, bint has_residual, Py_ssize_t j, Py_ssize_t count, floating type_tag
) noexcept nogil:
    cdef Vec[floating] x = load(<floating*>inputs.x + j, count)
    return x + load(<floating*>inputs.residual + j, count) if has_residual else x


cdef void normalize_rows(
    NormArgs args, Py_ssize_t row_start, Py_ssize_t row_stop, floating type_tag
) noexcept nogil:
    cdef Py_ssize_t group_size = get_row_group_size(args.width * sizeof(floating) * 2 // 3)
    cdef Py_ssize_t start, rows, r
    cdef RowInputs[MAX_GROUP_ROWS] inputs
    cdef Moments[MAX_GROUP_ROWS] sums
    cdef Moments means
    cdef double* stats
    cdef double inverse_width = 1.0 / args.width, mean_scale = inverse_width if args.beta else 0
    for start in steps(row_start, row_stop, group_size):
        rows = min(group_size, row_stop - start)
        stats = args.stats + 2 * (start - row_start)
        if args.dropout.is_active:
            apply_dropout_to_rows(
                &args.dropout, start * args.width, args.width,
                submatrix(args.x, start, 0, type_tag),
                submatrix(args.residual_sum, start, 0, type_tag), rows, args.width, False, type_tag
            )
        for r in range(rows):
            sums[r] = compute_row_moments(&args, start + r, &inputs[r], type_tag)
        for r in range(rows):
            means = Moments(sums[r].first * mean_scale, sums[r].second * inverse_width)
            compute_stats(&args, inputs[r], means, stats + 2 * r, type_tag)
        for r in range(rows):  # each branch inlines a specialized loop
            if inputs[r].residual and args.beta:
                normalize_row(
                    &args, start + r, inputs[r], stats + 2 * r, True, True, group_size, type_tag
                )
            elif args.beta:
                normalize_row(
                    &args, start + r, inputs[r], stats + 2 * r, False, True, group_size, type_tag
                )
            elif inputs[r].residual:
                normalize_row(
                    &args, start + r, inputs[r], stats + 2 * r, True, False, group_size, type_tag
                )
            else:
                normalize_row(
                    &args, start + r, inputs[r], stats + 2 * r, False, False, group_size, type_tag
                )


cdef inline Moments compute_row_moments(
    const NormArgs* args, Py_ssize_t row, RowInputs* second_pass_inputs, floating type_tag
) noexcept nogil:
    """Return the moments of dropout(x) + residual, and set where the second pass reads it."""
    cdef RowInputs inputs = RowInputs(
        element_pointer(args.x, row, 0, type_tag), element_pointer(args.residual, row, 0, type_tag)
    )
    cdef floating* residual_sum = element_pointer(args.residual_sum, row, 0, type_tag)
    cdef Py_ssize_t n = args.width
    if not residual_sum:
        second_pass_inputs[0] = inputs
        if inputs.residual:
            return compute_moments(inputs, True, residual_sum, False, <floating>0, n)
        return compute_moments(inputs, False, residual_sum, False, <floating>0, n)
    second_pass_inputs[0] = RowInputs(residual_sum, NULL)
    if args.dropout.is_active:  # the caller has written dropout(x) there
        inputs.x = residual_sum
    if inputs.residual:
        return compute_moments(inputs, True, residual_sum, True, <floating>0, n)
    return compute_moments(inputs, False, residual_sum, True, <floating>0, n)


cdef inline Moments compute_moments(
    RowInputs inputs, bint has_residual, floating* residual_sum, bint stores_sum, floating shift,
    Py_ssize_t n
) noexcept nogil:
    """Return the sums of `s - shift` and of its square, where s = x + residual.

    If `stores_sum`, s is written to `residual_sum`.
    """
    cdef floating type_tag = 0
    cdef Moments sums = Moments(0, 0)
    cdef Vec[floating] sums_x[2]
    cdef Vec[floating] sums_xx[2]
    cdef Py_ssize_t lane_count = lanes(type_tag), start, stop, j
    cdef int i
    for start in steps(0, n, SUM_BLOCK_LENGTH):
        sums_x[0] = sums_x[1] = sums_xx[0] = sums_xx[1] = splat(<floating>0)
        j, stop = start, min(n, start + SUM_BLOCK_LENGTH)
        while stop - j >= 2 * lane_count:
            for i in range(2):
                accumulate_moments(
                    inputs, has_residual, residual_sum, stores_sum, shift, j, lane_count,
                    &sums_x[i], &sums_xx[i]
                )
                j += lane_count
        for j in steps(j, stop, lane_count):
            accumulate_moments(
                inputs, has_residual, residual_sum, stores_sum, shift, j, stop - j, &sums_x[0],
                &sums_xx[0]
            )
        sums.first += lane_sum(sums_x[0] + sums_x[1])
        sums.second += lane_sum(sums_xx[0] + sums_xx[1])
    return sums


cdef inline void accumulate_moments(
    RowInputs inputs, bint has_residual, floating* residual_sum, bint stores_sum, floating shift,
    Py_ssize_t j, Py_ssize_t count, Vec[floating]* sums_x, Vec[floating]* sums_xx
) noexcept nogil:
    cdef Vec[floating] value = load_sum(inputs, has_residual, j, count, shift)
    if stores_sum:
        store(residual_sum + j, value, count)
    if shift:
        value = select_first(value - shift, count, splat(<floating>0))
    sums_x[0] = sums_x[0] + value
    sums_xx[0] = mul_add(value, value, sums_xx[0])


cdef inline void compute_stats(
    const NormArgs* args, RowInputs inputs, Moments means, double* stats, floating type_tag
) noexcept nogil:
    cdef double mean = means.first, variance = means.second - mean * mean
    # E[x^2] - mean^2 suffers cancellation unless the mean is small, as it usually is.
    if not (4 * mean * mean <= variance and is_in_range(variance + args.eps)):
        variance = compute_shifted_variance(
            inputs, args.beta != NULL, args.width, args.eps, &mean, type_tag
        )
    stats[0], stats[1] = mean, 1 / sqrt(variance + args.eps)


cdef inline bint is_in_range(double variance) noexcept nogil:
    """Return True if squares of this magnitude neither overflow nor underflow in float32."""
    return 1e-30 < variance < INFINITY


cdef double compute_shifted_variance(
    RowInputs inputs, bint is_centered, Py_ssize_t n, double eps, double* mean, floating type_tag
) noexcept nogil:
    """Recompute the variance about the approximate `mean[0]`, and refine that mean."""
    cdef floating shift
    cdef Moments sums
    cdef double deviation, variance
    cdef Py_ssize_t j
    for _ in range(2 if is_centered else 0):
        shift = <floating>mean[0]
        sums = compute_moments(inputs, inputs.residual != NULL, <floating*>NULL, False, shift, n)
        deviation = sums.first / n
        mean[0] = shift + deviation
        variance = sums.second / n - deviation * deviation
        if 4 * deviation * deviation <= variance and is_in_range(variance + eps):
            return variance
    mean[0] = variance = 0
    for j in range(n if is_centered else 0):
        mean[0] += lane_sum(load_sum(inputs, inputs.residual != NULL, j, 1, type_tag))
    mean[0] /= n
    for j in range(n):
        deviation = lane_sum(load_sum(inputs, inputs.residual != NULL, j, 1, type_tag)) - mean[0]
        variance += deviation * deviation
    return variance / n


cdef inline void normalize_row(
    const NormArgs* args, Py_ssize_t row, RowInputs inputs, const double* stats, bint has_residual,
    bint is_centered, Py_ssize_t prefetch_rows, floating type_tag
) noexcept nogil:
    cdef const floating* gamma = <const floating*>args.gamma
    cdef const floating* beta = <const floating*>args.beta
    cdef floating* y = element_pointer(args.out, row, 0, type_tag)
    cdef floating* next_x = element_pointer(args.x, row + prefetch_rows, 0, type_tag)
    cdef floating* next_residual = element_pointer(args.residual, row + prefetch_rows, 0, type_tag)
    cdef floating* next_y = y + prefetch_rows * args.out.row_stride
    cdef Py_ssize_t n = args.width, lane_count = lanes(type_tag), j, i
    cdef Py_ssize_t paired_count = n - n % (2 * lane_count)
    cdef bint streaming = args.streaming
    cdef Py_ssize_t streamed_count = get_streamable_length(y, n) if streaming else 0
    cdef Vec[floating] coefficients[3]
    cdef Vec[floating] value
    load_stats(stats, &coefficients[0], type_tag)
    for j in steps(0, paired_count, 2 * lane_count):
        if unlikely(streaming):
            prefetch_pair(next_x + j)
            prefetch_pair((next_residual if next_residual else next_x) + j)
            if j >= streamed_count:
                prefetch_pair(next_y + j)
        for i in range(2):
            value = load_sum(inputs, has_residual, j + i * lane_count, lane_count, type_tag)
            value = standardize(value, &coefficients[0], is_centered, type_tag)
            value = apply_affine(value, gamma, beta, is_centered, j + i * lane_count, lane_count)
            store_or_stream(
                y + j + i * lane_count, value, lane_count,
                unlikely(streaming) and j < streamed_count
            )
    for j in steps(paired_count, n, lane_count):
        value = load_sum(inputs, has_residual, j, n - j, type_tag)
        value = standardize(value, &coefficients[0], is_centered, type_tag)
        value = apply_affine(value, gamma, beta, is_centered, j, n - j)
        store_or_stream(y + j, value, n - j, j < streamed_count)


cdef inline void prefetch_pair(const floating* x) noexcept nogil:
    """Prefetch two vectors. The row loops take two at a time, to halve their branches."""
    cdef Py_ssize_t offset
    for offset in steps(0, 2 * VECTOR_BYTES, CACHE_LINE):
        prefetch(<const char*>x + offset)


cdef inline Py_ssize_t get_streamable_length(const floating* y, Py_ssize_t n) noexcept nogil:
    """Return how many elements of `y` fill whole cache lines, or 0 if `y` is misaligned."""
    return 0 if <size_t>y % CACHE_LINE else n - n % (CACHE_LINE // sizeof(floating))


cdef inline Vec[floating] apply_affine(
    Vec[floating] xhat, const floating* gamma, const floating* beta, bint has_beta, Py_ssize_t j,
    Py_ssize_t count
) noexcept nogil:
    if has_beta:
        return mul_add(xhat, load(gamma + j, count), load(beta + j, count))
    return xhat * load(gamma + j, count)


cdef inline void load_stats(
    const double* stats, Vec[floating]* coefficients, floating type_tag
) noexcept nogil:
    """Set `coefficients` to the mean, 1/std, and a correction for the mean's rounding error."""
    cdef floating rounded_mean = <floating>stats[0]
    coefficients[0], coefficients[1] = splat(rounded_mean), splat(<floating>stats[1])
    coefficients[2] = splat(<floating>((rounded_mean - stats[0]) * stats[1]))


cdef inline Vec[floating] standardize(
    Vec[floating] x, Vec[floating]* coefficients, bint is_centered, floating type_tag
) noexcept nogil:
    if is_centered:
        return mul_add(x - coefficients[0], coefficients[1], coefficients[2])
    return x * coefficients[1]
