# The backward pass of layernorm.pxi. Each chunk of rows has its own partial sums of dgamma and
# dbeta, which are reduced at the end. Below, xhat = (x - mean) / std and g = dy * gamma.
#
# Needs: common.pxi, philox.pxi, layernorm.pxi

cdef enum:
    NORM_ROWS_PER_FLUSH = 16  # rows summed in their own dtype before being added to doubles

cdef struct NormGradArgs:
    Matrix dy, dsum, x, residual, dx, dresidual
    const void* gamma
    const double* stats
    Py_ssize_t width
    DropoutState dropout
    void* dgamma
    void* dbeta  # NULL for RMSNorm
    bint streaming  # prefetch in both passes, and use non-temporal stores
    # Set by plan_norm_grad. Partial sums outlive their task, so scratch is per chunk and not per
    # thread. Offsets and chunk_stride are in doubles.
    Py_ssize_t padded_width, group_size, chunk_count, chunk_stride
    double* scratch
    # Of [dgamma, dbeta] as doubles, of the same in the dtype of x, and of a group's xhat.
    Py_ssize_t sums_offset, partial_sums_offset, xhat_offset

cdef struct GradRow:  # pointers to one row of each operand, and to the scratch for it
    RowInputs inputs
    void* dy
    void* dsum
    void* dx
    void* dresidual
    const void* gamma
    void* xhat
    void* dgamma
    void* dbeta


cdef Buffer plan_norm_grad(NormGradArgs* args, Py_ssize_t chunk_count, Py_ssize_t itemsize):
    """Allocate and return the scratch, which the caller must keep alive."""
    cdef double size = 0
    args.padded_width = round_up(args.width, MAX_LANES)
    args.group_size = get_row_group_size(2 * args.padded_width * itemsize)
    args.sums_offset = reserve_scratch(&size, 2.0 * args.padded_width)
    args.partial_sums_offset = reserve_scratch(&size, 2.0 * args.padded_width)
    args.xhat_offset = reserve_scratch(&size, <double>args.group_size * args.padded_width)
    cdef Buffer scratch = new_buffer(size * sizeof(double) * chunk_count)
    args.chunk_count = chunk_count
    args.chunk_stride = <Py_ssize_t>size
    args.scratch = <double*>scratch.data
    return scratch


cdef inline void clear_parameter_grads(
    const NormGradArgs* args, Py_ssize_t chunk_index, floating type_tag
) noexcept nogil:
    cdef double* scratch = args.scratch + args.chunk_stride * chunk_index
    memset(scratch + args.sums_offset, 0, 2 * args.padded_width * sizeof(double))
    memset(scratch + args.partial_sums_offset, 0, 2 * args.padded_width * sizeof(floating))


cdef void compute_norm_grad_rows(
    NormGradArgs args, Py_ssize_t chunk_index, Py_ssize_t row_start, Py_ssize_t row_stop,
    floating type_tag
) noexcept nogil:
    """Without dropout, `dy` may alias `dresidual`."""
    cdef double* scratch = args.scratch + args.chunk_stride * chunk_index
    cdef floating* partial_sums = <floating*>(scratch + args.partial_sums_offset)
    cdef floating* xhats = <floating*>(scratch + args.xhat_offset)
    cdef floating* xhat
    cdef Py_ssize_t start, rows, r
    cdef Moments[MAX_GROUP_ROWS] means
    for start in steps(row_start, row_stop, args.group_size):
        rows = min(args.group_size, row_stop - start)
        for r in range(rows):  # each branch inlines a specialized loop
            xhat = xhats + r * args.padded_width
            if args.residual.data and args.dbeta:
                means[r] = accumulate_row_grads(&args, start + r, True, True, partial_sums, xhat)
            elif args.dbeta:
                means[r] = accumulate_row_grads(&args, start + r, False, True, partial_sums, xhat)
            elif args.residual.data:
                means[r] = accumulate_row_grads(&args, start + r, True, False, partial_sums, xhat)
            else:
                means[r] = accumulate_row_grads(&args, start + r, False, False, partial_sums, xhat)
        for r in range(rows):
            write_row_grad(&args, start + r, means[r], xhats + r * args.padded_width)
        if args.dropout.is_active:
            apply_dropout_to_rows(
                &args.dropout, start * args.width, args.width,
                submatrix(args.dresidual, start, 0, type_tag),
                submatrix(args.dx, start, 0, type_tag), rows, args.width, False, type_tag
            )
        if (start + rows - row_start) % NORM_ROWS_PER_FLUSH == 0 or start + rows == row_stop:
            flush_to_doubles(
                partial_sums, scratch + args.sums_offset,
                (2 if args.dbeta else 1) * args.padded_width
            )
    fence_stream_stores()


cdef inline Moments accumulate_row_grads(
    const NormGradArgs* args, Py_ssize_t row, bint has_residual, bint is_centered, floating* dgamma,
    floating* xhats
) noexcept nogil:
    """Add to dgamma and dbeta, and fill `xhats`. Returns the means of g and of g * xhat."""
    cdef floating type_tag = 0
    cdef GradRow pointers = get_grad_row(args, row, xhats, type_tag)
    cdef Vec[floating] coefficients[3]
    cdef Vec[floating] g_sums[2]
    cdef Vec[floating] g_xhat_sums[2]
    cdef Moments sums = Moments(0, 0)
    cdef double inverse_width = 1.0 / args.width
    cdef Py_ssize_t n = args.width, lane_count = lanes(type_tag), start, stop, paired_stop, j, i
    cdef Py_ssize_t prefetch_row = row + 2 * args.group_size
    cdef floating* prefetch_x = element_pointer(args.x, prefetch_row, 0, type_tag)
    cdef floating* prefetch_other = element_pointer(
        args.residual if has_residual else args.dsum, prefetch_row, 0, type_tag
    )
    cdef bint prefetches = args.streaming
    if not prefetch_other:
        prefetch_other = prefetch_x
    pointers.dgamma, pointers.dbeta = dgamma, dgamma + args.padded_width
    load_stats(args.stats + 2 * row, &coefficients[0], type_tag)
    for start in steps(0, n, SUM_BLOCK_LENGTH):
        g_sums[0] = g_sums[1] = g_xhat_sums[0] = g_xhat_sums[1] = splat(<floating>0)
        stop = min(n, start + SUM_BLOCK_LENGTH)
        paired_stop = stop - stop % (2 * lane_count)
        for j in steps(start, paired_stop, 2 * lane_count):
            if unlikely(prefetches):
                prefetch_pair(prefetch_x + j)
                prefetch_pair(prefetch_other + j)
            for i in range(2):
                accumulate_vector_grads(
                    &pointers, has_residual, is_centered, j + i * lane_count, lane_count,
                    &coefficients[0], &g_sums[i], &g_xhat_sums[i], type_tag
                )
        for j in steps(paired_stop, stop, lane_count):
            accumulate_vector_grads(
                &pointers, has_residual, is_centered, j, stop - j, &coefficients[0], &g_sums[0],
                &g_xhat_sums[0], type_tag
            )
        sums.first += lane_sum(g_sums[0] + g_sums[1]) if is_centered else 0
        sums.second += lane_sum(g_xhat_sums[0] + g_xhat_sums[1])
    return Moments(sums.first * inverse_width, sums.second * inverse_width)


cdef inline GradRow get_grad_row(
    const NormGradArgs* args, Py_ssize_t row, void* xhat, floating type_tag
) noexcept nogil:
    """The result is a local copy, so the compiler knows that no store can alias it."""
    cdef GradRow pointers
    pointers.inputs.x = element_pointer(args.x, row, 0, type_tag)
    pointers.inputs.residual = element_pointer(args.residual, row, 0, type_tag)
    pointers.dy = element_pointer(args.dy, row, 0, type_tag)
    pointers.dsum = element_pointer(args.dsum, row, 0, type_tag)
    pointers.dx = element_pointer(args.dx, row, 0, type_tag)
    pointers.dresidual = element_pointer(args.dresidual, row, 0, type_tag)
    pointers.gamma, pointers.xhat = args.gamma, xhat
    pointers.dgamma = pointers.dbeta = NULL
    return pointers


cdef inline void accumulate_vector_grads(
    const GradRow* row, bint has_residual, bint is_centered, Py_ssize_t j, Py_ssize_t count,
    Vec[floating]* coefficients, Vec[floating]* g_sum, Vec[floating]* g_xhat_sum, floating type_tag
) noexcept nogil:
    cdef floating* dgamma = <floating*>row.dgamma + j
    cdef floating* dbeta = <floating*>row.dbeta + j
    cdef Vec[floating] dy = load(<floating*>row.dy + j, count)
    cdef Vec[floating] g = dy * load(<floating*>row.gamma + j, count)
    cdef Vec[floating] x = load_sum(row.inputs, has_residual, j, count, type_tag)
    cdef Vec[floating] xhat = select_first(
        standardize(x, coefficients, is_centered, type_tag), count, splat(<floating>0)
    )
    cdef Vec[floating] new_dgamma = mul_add(dy, xhat, load_all(dgamma))
    g_xhat_sum[0] = mul_add(g, xhat, g_xhat_sum[0])
    if is_centered:
        g_sum[0] = g_sum[0] + g
        store_all(dbeta, dy + load_all(dbeta))
    store_all(dgamma, new_dgamma)
    store_all(<floating*>row.xhat + j, xhat)


cdef inline void write_row_grad(
    const NormGradArgs* args, Py_ssize_t row, Moments means, floating* xhats
) noexcept nogil:
    cdef floating type_tag = 0
    cdef floating* ds = element_pointer(args.dresidual, row, 0, type_tag)
    cdef floating* dx = element_pointer(args.dx, row, 0, type_tag)
    cdef bint writes_dx = dx != ds and not args.dropout.is_active
    if args.streaming and not args.dropout.is_active:
        write_row_grad_specialized(args, row, means, xhats, writes_dx, True)
    elif writes_dx:
        write_row_grad_specialized(args, row, means, xhats, True, False)
    else:
        write_row_grad_specialized(args, row, means, xhats, False, False)


cdef inline void write_row_grad_specialized(
    const NormGradArgs* args, Py_ssize_t row, Moments means, floating* xhats, bint writes_dx,
    bint streaming
) noexcept nogil:
    cdef floating type_tag = 0
    cdef GradRow pointers = get_grad_row(args, row, xhats, type_tag)
    cdef floating* prefetch_dy = element_pointer(args.dy, row + 2 * args.group_size, 0, type_tag)
    cdef Py_ssize_t n = args.width, lane_count = lanes(type_tag), j, i
    cdef Py_ssize_t paired_count = n - n % (2 * lane_count)
    cdef Py_ssize_t streamed_count = (
        get_streamable_length(<floating*>pointers.dresidual, n) if streaming else 0
    )
    cdef bint prefetches = args.streaming
    cdef Vec[floating] coefficients[3]
    coefficients[0] = splat(<floating>-means.first)
    coefficients[1] = splat(<floating>-means.second)
    coefficients[2] = splat(<floating>args.stats[2 * row + 1])
    for j in steps(0, paired_count, 2 * lane_count):
        if streaming or unlikely(prefetches):
            prefetch_pair(prefetch_dy + j)
        for i in range(2):
            write_vector_grad(
                &pointers, j + i * lane_count, lane_count, &coefficients[0], writes_dx,
                streaming and j < streamed_count, type_tag
            )
    for j in steps(paired_count, n, lane_count):
        write_vector_grad(
            &pointers, j, n - j, &coefficients[0], writes_dx, streaming and j < streamed_count,
            type_tag
        )


cdef inline void write_vector_grad(
    const GradRow* row, Py_ssize_t j, Py_ssize_t count, Vec[floating]* coefficients, bint writes_dx,
    bint streaming, floating type_tag
) noexcept nogil:
    """`coefficients` holds -mean(g), -mean(g * xhat) and 1/std."""
    cdef Vec[floating] dy = load(<floating*>row.dy + j, count)
    cdef Vec[floating] g = dy * load(<floating*>row.gamma + j, count)
    cdef Vec[floating] xhat = load_all(<floating*>row.xhat + j)
    cdef Vec[floating] grad = mul_add(xhat, coefficients[1], g + coefficients[0]) * coefficients[2]
    if row.dsum:
        grad = grad + load(<floating*>row.dsum + j, count)
    store_or_stream(<floating*>row.dresidual + j, grad, count, streaming)
    if writes_dx:
        store_or_stream(<floating*>row.dx + j, grad, count, streaming)


cdef void reduce_parameter_grads(const NormGradArgs* args, cnp.ndarray dtype_source) noexcept:
    """Write dgamma and dbeta from the chunks' partial sums."""
    cdef Schedule schedule = make_schedule(args.width, 0.25 * args.width * args.chunk_count)
    run_parallel(
        reduce_parameter_columns[float], reduce_parameter_columns[double], dtype_source, args,
        schedule
    )


cdef void reduce_parameter_columns(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    cdef NormGradArgs args = (<const NormGradArgs*>raw_args)[0]
    cdef double* sums
    cdef floating* result
    cdef Py_ssize_t parameter, start = chunk.start
    for parameter in range(2 if args.dbeta else 1):
        sums = args.scratch + args.sums_offset + parameter * args.padded_width
        result = <floating*>(args.dbeta if parameter else args.dgamma)
        reduce_partial_sums(
            sums + start, args.chunk_count, args.chunk_stride, 1, result + start, chunk.stop - start
        )
