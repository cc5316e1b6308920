# The entry points of a GEMM module, and the partitioning of a batched GEMM among threads.
#
# If the batch is large enough, each thread computes entire GEMMs. Otherwise each GEMM is
# partitioned along M, N or K (split-K), whichever a cost model finds to duplicate the least work.
# A partition is a thread's share, and its slices are the work items that other threads can steal.
# The including module defines `dispatch_gemm`, which plans and launches a call, and
# `compute_partition`, the single-threaded GEMM of one partition.
#
# Needs: common.pxi, axes.pxi, vector_math.pxi, micro_tile.pxi, blocking.pxi, slicing.pxi,
# a format such as format_float.pxi

cdef enum:
    # A partition's overheads, each stated as the extra extent of a dimension with the same cost.
    B_COST = 12  # extra rows, to read and pack B
    PREPACKED_B_COST = 4  # extra rows, to read a prepacked low-precision B
    A_COST = 6  # extra columns, to read A
    TRANSPOSED_A_COST = 16  # extra columns, to pack a column-major A
    SPLIT_K_COST = 96  # extra K, to store and reduce partial sums
    # Multiply-adds per row split along N: a core prefetches beyond its columns into another's.
    SPLIT_N_COST = 4000
    MAX_STREAMED_M = 8  # up to this M, reading prepacked weights from memory bounds the time
    MAX_A_COPIES = 2  # packing A more often than this costs more than sharing it between cores
    MAX_DIVISORS = 64  # of a partition count, which is far below the 7560 that has that many
    MAX_PARTITION_K = 128 * KC  # bounds the number of blocks that accumulate into one running sum

cdef struct GemmArgs:
    Gemm gemm  # the first of the batch, unpartitioned
    Axes batch  # with the strides of a, b, c and out
    Py_ssize_t partition_m, partition_n, partition_k
    Py_ssize_t m_splits, n_splits, k_splits
    Slices slices  # of each partition
    bint can_share_packed_a  # A may be packed once, for all the partitions
    int algorithm  # defined by the including module
    bint is_transposed  # each partition computes out.T in the scratch, at `transposed_out_offset`
    Py_ssize_t transposed_out_offset
    BlockPlan plan
    Py_ssize_t contiguous_b_size  # in elements; 0 unless b is C-contiguous
    bint can_overrun_rows  # c is absent, or is a separate array with the layout of out
    Scratch scratch
    void* partial_sums  # (k_splits - 1, batch, m, n). The first split writes to out

cdef struct PackArgs:
    Matrix source
    void* packed
    Py_ssize_t rows, cols


def gemm(a, b, c, double alpha, double beta, activation, out):
    """out = activation(alpha * a@b + beta * c)"""
    dispatch_gemm(a, b, c, alpha, beta, activation, out, False)


def packed_gemm(a, packed, c, double alpha, double beta, activation, out):
    """`gemm`, for a b from `pack_panels`."""
    dispatch_gemm(a, packed, c, alpha, beta, activation, out, True)


cdef inline void set_operands(
    GemmArgs* args, cnp.ndarray a, cnp.ndarray b, cnp.ndarray c, double alpha, double beta,
    Activation activation, cnp.ndarray out, bint is_packed
) noexcept:
    cdef Py_ssize_t panel_stride = 0
    args.can_share_packed_a = args.slices.are_columns = False
    args.slices.count = 1
    if is_packed:  # `b` may be a slice of each micro-panel's rows
        panel_stride = get_axis_stride(b, 3) or get_axis_length(b, 1) * get_axis_length(b, 2)
    args.gemm = Gemm(
        get_axis_length(out, 2), get_axis_length(out, 1), get_axis_length(a, 1), as_matrix(a),
        as_matrix(b), as_matrix(c), as_matrix(out), panel_stride, alpha, beta, activation
    )


cdef cnp.ndarray new_panels(Py_ssize_t k, Py_ssize_t n, floating type_tag):
    """Allocate the packed form of a (k, n) matrix: (panel count, packed length, panel width)."""
    cdef cnp.npy_intp shape[3]
    shape[2] = get_panel_width(n, type_tag)
    shape[1] = get_packed_b_length(k)
    shape[0] = ceil_div(n, shape[2])
    return new_array(3, shape, cnp.NPY_FLOAT32 if floating is float else cnp.NPY_FLOAT64)


cdef cnp.ndarray pack_matrix(cnp.ndarray b, floating type_tag):
    cdef Py_ssize_t k = b.shape[0], n = b.shape[1]
    cdef cnp.ndarray panels = new_panels(k, n, type_tag)
    cdef PackArgs args = PackArgs(as_matrix(b), panels.data, k, n)
    cdef Schedule schedule = make_schedule(max(n // panels.shape[2], 1), 0.2 * k * n)
    if floating is float:
        run_parallel(pack_b_chunk[float], NULL, panels, &args, schedule)
    else:
        run_parallel(NULL, pack_b_chunk[double], panels, &args, schedule)
    return panels


cdef void pack_b_chunk(
    const void* context, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """An item is one micro-panel. A partial one joins the last item, so that it keeps its width."""
    cdef const PackArgs* args = <const PackArgs*>context
    cdef Py_ssize_t width = get_panel_width(args.cols, type_tag), start = chunk.start * width
    cdef Py_ssize_t stop = args.cols if (chunk.stop + 1) * width > args.cols else chunk.stop * width
    cdef floating* packed = <floating*>args.packed + start * get_packed_b_length(args.rows)
    pack_b(submatrix(args.source, 0, start, type_tag), packed, args.rows, stop - start)


cdef Schedule partition_gemm(GemmArgs* args, double speedup, floating type_tag) noexcept:
    """Set the partitions' shape and counts. `speedup` is of the arithmetic, over vector FMAs."""
    cdef Gemm* gemm = &args.gemm
    cdef Py_ssize_t batch_size = args.batch.size, nr = NR_VECTORS * lanes(type_tag)
    cdef double fma_count = (gemm.m / speedup + 4) * ceil_div(gemm.n, lanes(type_tag))
    fma_count *= get_packed_a_length(gemm.k) + 8.0
    cdef double nanoseconds = (fma_count / <double>FMAS_PER_NANOSECOND + 15) * batch_size
    cdef Schedule schedule = make_schedule(1 << 30, nanoseconds)
    cdef Py_ssize_t count = get_split_count(batch_size, schedule.thread_count)
    cdef Py_ssize_t panel_count = ceil_div(gemm.n, nr)
    args.partition_m, args.partition_n, args.partition_k = gemm.m, gemm.n, gemm.k
    cdef bint is_streamed = gemm.b_panel_stride and gemm.m <= MAX_STREAMED_M
    is_streamed &= count > 1 and panel_count >= min(2 * count, 8)
    if is_streamed:  # along N only, so that results do not depend on `count`
        count = min(count, panel_count)
        args.partition_n = ceil_div(panel_count, count) * nr
        threads.record_weight_access(
            gemm.b.data, panel_count * gemm.b_panel_stride * sizeof(floating), count
        )
    elif count > 1:
        choose_partition_shape(args, count, speedup, type_tag)
    if count > 1 and count * batch_size <= 2 * schedule.thread_count:
        args.slices = choose_slices(
            args, is_streamed, nanoseconds / (count * batch_size), speedup, type_tag
        )
    if args.partition_k > MAX_PARTITION_K:
        args.partition_k = align_k(get_balanced_step(args.partition_k, MAX_PARTITION_K))
    args.m_splits = ceil_div(gemm.m, args.partition_m)
    args.n_splits = ceil_div(gemm.n, args.partition_n)
    args.k_splits = ceil_div(gemm.k, args.partition_k)
    count = batch_size * args.m_splits * args.n_splits * args.k_splits
    if count == batch_size:
        return make_schedule(batch_size, nanoseconds)
    cdef Py_ssize_t item_count = count * args.slices.count
    return Schedule(item_count, item_count, min(schedule.thread_count, count), nanoseconds)


cdef inline Gemm get_largest_partition(const GemmArgs* args) noexcept:
    cdef Gemm gemm = args.gemm
    gemm.m, gemm.n, gemm.k = args.partition_m, args.partition_n, args.partition_k
    return gemm


cdef inline Py_ssize_t align_k(Py_ssize_t k) noexcept:
    return round_up(k, max(<Py_ssize_t>MAX_LANES, <Py_ssize_t>K_GROUP))


cdef int list_divisors(int x, Py_ssize_t* divisors) noexcept:
    """Write the divisors of `x` in increasing order, and return their count."""
    cdef int count = 0, candidate = 1, index
    while candidate * candidate <= x:
        if x % candidate == 0:
            divisors[count] = candidate
            count += 1
        candidate += 1
    for index in reversed(range(count)):
        if divisors[index] * divisors[index] != x:
            divisors[count] = x // divisors[index]
            count += 1
    return count


cdef void choose_partition_shape(
    GemmArgs* args, Py_ssize_t count, double speedup, floating type_tag
) noexcept:
    """Select the cheapest shape of `count` partitions."""
    cdef Gemm* gemm = &args.gemm
    cdef Py_ssize_t m_splits, n_splits, k_splits, m, n, k
    cdef Py_ssize_t padded_n = round_up(gemm.n, lanes(type_tag))
    cdef Py_ssize_t n_alignment = (NR_VECTORS if gemm.b_panel_stride else 1) * lanes(type_tag)
    cdef double a_cost = get_a_cost(gemm), conversion_cost, min_cost = INFINITY
    cdef double b_cost = B_COST * VALUES_PER_LANE, cost
    if gemm.b_panel_stride and A_CONVERSION_COST:
        b_cost = PREPACKED_B_COST
    cdef bint splits_b_rows = streams_b_rows(gemm, type_tag)
    cdef Py_ssize_t[MAX_DIVISORS] divisors
    cdef int divisor_count = list_divisors(count, divisors)
    for k_splits in divisors[:divisor_count]:
        k = min(gemm.k, align_k(ceil_div(gemm.k, k_splits)))
        for n_splits in divisors[:divisor_count]:
            if count // k_splits % n_splits:
                continue
            m_splits = count // k_splits // n_splits
            m = ceil_div(gemm.m, m_splits)
            n = min(round_up(ceil_div(gemm.n, n_splits), n_alignment), padded_n)
            conversion_cost = <double>A_CONVERSION_COST
            if args.can_share_packed_a and n_splits > MAX_A_COPIES:
                conversion_cost *= <double>MAX_A_COPIES / n_splits
            cost = count * (m + speedup * b_cost) * (n + speedup * (a_cost + conversion_cost))
            cost *= k + speedup * <double>SPLIT_K_COST * 2 * (k_splits - 1) / k_splits
            if n_splits > 1:
                cost += speedup * count * <double>SPLIT_N_COST * (m + (k if splits_b_rows else 0))
            if cost < min_cost:
                min_cost = cost
                args.partition_m, args.partition_n, args.partition_k = m, min(n, gemm.n), k


cdef inline double get_a_cost(const Gemm* gemm) noexcept:
    return TRANSPOSED_A_COST if gemm.a.row_stride == 1 else A_COST


cdef inline bint streams_b_rows(const Gemm* gemm, floating type_tag) noexcept:
    """Return True if B is row-major and larger than L2, so that splitting N shortens its reads."""
    cdef bint exceeds_l2 = <double>gemm.k * gemm.n * sizeof(floating) > processor.l2_cache_bytes
    return gemm.b.col_stride == 1 and not gemm.b_panel_stride and exceeds_l2


cdef launch_gemm(
    FloatTask float_task, DoubleTask double_task, GemmArgs* args, cnp.ndarray out, Schedule schedule
):
    """Allocate the scratch, run the task that matches `out`, and reduce split-K partial sums."""
    cdef double itemsize = cnp.PyArray_ITEMSIZE(out)
    cdef Buffer scratch = new_scratch(itemsize * args.plan.scratch_size, schedule.thread_count)
    cdef Buffer partial_sums
    args.scratch = as_scratch(scratch)
    args.plan.prefetches_next_slice = args.slices.are_columns
    if args.k_splits > 1:
        partial_sums = new_buffer(itemsize * cnp.PyArray_SIZE(out) * (args.k_splits - 1))
        args.partial_sums = partial_sums.data
    run_parallel(float_task, double_task, out, args, schedule)
    if args.k_splits > 1:
        nanoseconds = estimate_memory_time(out, 2 * args.k_splits)
        schedule = make_schedule(cnp.PyArray_SIZE(out), nanoseconds)
        run_parallel(reduce_split_k[float], reduce_split_k[double], out, args, schedule)


cdef inline void select_batch_item(
    Gemm* gemm, const Gemm* first, const Cursor* cursor, floating type_tag
) noexcept nogil:
    gemm.a = offset_matrix(first.a, cursor.offsets[0], type_tag)
    gemm.b = offset_matrix(first.b, cursor.offsets[1], type_tag)
    gemm.c = offset_matrix(first.c, cursor.offsets[2], type_tag)
    gemm.out = offset_matrix(first.out, cursor.offsets[3], type_tag)


cdef void compute_partitions(
    const void* context, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """An item is one partition of one GEMM of the batch."""
    cdef const GemmArgs* args = <const GemmArgs*>context
    cdef floating* scratch = <floating*>get_thread_scratch(args.scratch, chunk)
    cdef Py_ssize_t split_count = args.m_splits * args.n_splits * args.k_splits, item
    split_count *= args.slices.count
    cdef Gemm gemm
    cdef Cursor cursor
    seek(&cursor, &args.batch, chunk.start // split_count)
    for item in range(chunk.start, chunk.stop):
        gemm = args.gemm
        select_batch_item(&gemm, &args.gemm, &cursor, type_tag)
        if split_count > 1:
            select_partition(args, &gemm, item // split_count, item % split_count, type_tag)
        if gemm.m > 0 and gemm.n > 0:  # the last partitions may be too short for every slice
            compute_partition(args, &gemm, scratch)
        if split_count == 1 or (item + 1) % split_count == 0:
            advance(&cursor, &args.batch)


cdef void select_partition(
    const GemmArgs* args, Gemm* gemm, Py_ssize_t batch_index, Py_ssize_t index, floating type_tag
) noexcept nogil:
    """Restrict `gemm` to the flat `index` in (k_splits, m_splits, n_splits, slices.count)."""
    cdef const Py_ssize_t* bounds = &args.slices.bounds[index % args.slices.count]
    cdef Py_ssize_t m = args.partition_m, n = args.partition_n
    index //= args.slices.count
    cdef Py_ssize_t col = index % args.n_splits * args.partition_n
    cdef Py_ssize_t row = index // args.n_splits % args.m_splits * args.partition_m
    cdef Py_ssize_t k_index = index // args.n_splits // args.m_splits
    cdef Py_ssize_t k_start = k_index * args.partition_k
    if args.slices.are_columns:
        col, n = col + bounds[0], bounds[1] - bounds[0]
    elif args.slices.count > 1:
        row, m = row + bounds[0], bounds[1] - bounds[0]
    if k_index:
        gemm.c.data = NULL
        gemm.out.data = get_partial_sums(args, k_index, type_tag) + batch_index * gemm.m * gemm.n
    if args.k_splits > 1:
        gemm.activation = IDENTITY
    gemm.m = min(m, gemm.m - row)
    gemm.n = min(n, gemm.n - col)
    gemm.k = min(args.partition_k, gemm.k - k_start)
    gemm.a = submatrix(gemm.a, row, get_a_offset(&args.plan, k_start), type_tag)
    gemm.b = get_b_submatrix(gemm, BlockOffset(k_start, col), type_tag)
    gemm.c = submatrix(gemm.c, row, col, type_tag)
    gemm.out = submatrix(gemm.out, row, col, type_tag)


cdef inline floating* get_partial_sums(
    const GemmArgs* args, Py_ssize_t k_index, floating type_tag
) noexcept nogil:
    """Return the (batch, m, n) output of one split of K."""
    if not k_index:
        return <floating*>args.gemm.out.data
    cdef Py_ssize_t out_size = args.batch.size * args.gemm.m * args.gemm.n
    return <floating*>args.partial_sums + (k_index - 1) * out_size


cdef void reduce_split_k(
    const void* context, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """Sum pairwise, so that the error is O(log k_splits), and apply the activation."""
    cdef const GemmArgs* args = <const GemmArgs*>context
    cdef Py_ssize_t n = chunk.stop - chunk.start, distance = 1, k_index, j
    cdef floating* left
    cdef floating* right
    while distance < args.k_splits:
        for k_index in steps(0, args.k_splits - distance, 2 * distance):
            left = get_partial_sums(args, k_index, type_tag) + chunk.start
            right = get_partial_sums(args, k_index + distance, type_tag) + chunk.start
            for j in steps(0, n, lanes(type_tag)):
                store(left + j, load(left + j, n - j) + load(right + j, n - j), n - j)
        distance *= 2
    cdef Matrix out = Matrix(get_partial_sums(args, 0, type_tag) + chunk.start, 0, 1)
    activate_block(args.gemm.activation, out, out, 1, n, type_tag)
