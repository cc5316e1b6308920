"""Softmax over rows, and over columns."""

include "shared/common.pxi"
include "shared/copying.pxi"
include "shared/vector_math.pxi"
include "shared/softmax_rows.pxi"
include "shared/softmax_columns.pxi"

cdef struct ColumnArgs:
    void* x
    void* y  # NULL in forward. In backward, x is dy
    void* out
    Py_ssize_t rows, cols, block_cols

cdef struct RowArgs:
    Matrix x, y, out
    Py_ssize_t width
    bint prefetches
    Scratch scratch  # for narrow rows: a transposed block of x and one of y
    Py_ssize_t x_block_offset, y_block_offset


def softmax(cnp.ndarray x, cnp.ndarray out):
    run_rows(run_forward_chunk[float], run_forward_chunk[double], x, None, out)


def softmax_grad(cnp.ndarray dy, cnp.ndarray y, cnp.ndarray out):
    run_rows(run_backward_chunk[float], run_backward_chunk[double], dy, y, out)


cdef run_rows(
    FloatTask float_function, DoubleTask double_function, cnp.ndarray x, cnp.ndarray y,
    cnp.ndarray out
):
    cdef Schedule schedule = make_schedule(
        x.shape[0], estimate_memory_time(x, HEAVY_PASSES) + 8.0 * x.shape[0]
    )
    cdef RowArgs args
    cdef double size = 0
    args.x = as_matrix(x)
    args.y = as_matrix(y)
    args.out = as_matrix(out)
    args.width = x.shape[1]
    args.prefetches = exceeds_cache(x, 2)
    args.x_block_offset = reserve_scratch(&size, TRANSPOSED_VECTORS * MAX_LANES)
    args.y_block_offset = reserve_scratch(&size, TRANSPOSED_VECTORS * MAX_LANES)
    cdef Buffer scratch = new_scratch(size * cnp.PyArray_ITEMSIZE(x), schedule.thread_count)
    args.scratch = as_scratch(scratch)
    run_parallel_ftz(float_function, double_function, x, &args, schedule)


cdef void run_forward_chunk(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    cdef RowArgs args = (<const RowArgs*>raw_args)[0]
    cdef Py_ssize_t n = args.width
    cdef Py_ssize_t group_size = get_row_group_size(n * sizeof(floating))
    cdef Py_ssize_t start, rows, r
    cdef floating[MAX_GROUP_ROWS] row_maxima
    cdef double[MAX_GROUP_ROWS] row_sums
    cdef Py_ssize_t prefetch_offset = group_size * args.x.row_stride if args.prefetches else 0
    cdef floating* y
    if is_narrow(n, chunk.stop - chunk.start, type_tag):
        run_narrow_rows(&args, chunk, type_tag)
        return
    for start in steps(chunk.start, chunk.stop, group_size):
        rows = min(group_size, chunk.stop - start)
        for r in range(rows):
            row_maxima[r] = find_row_max(element_pointer(args.x, start + r, 0, type_tag), n)
        for r in range(rows):
            y = element_pointer(args.out, start + r, 0, type_tag)
            row_sums[r] = sum_row_exp(
                element_pointer(args.x, start + r, 0, type_tag), row_maxima[r], y, True, n,
                prefetch_offset
            )
        for r in range(rows):
            scale_row(
                element_pointer(args.out, start + r, 0, type_tag), <floating>(1 / row_sums[r]), n
            )


cdef void run_backward_chunk(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    cdef RowArgs args = (<const RowArgs*>raw_args)[0]
    cdef Py_ssize_t row
    if is_narrow(2 * args.width, chunk.stop - chunk.start, type_tag):
        run_narrow_rows(&args, chunk, type_tag)
        return
    for row in range(chunk.start, chunk.stop):
        compute_row_softmax_grad(
            element_pointer(args.x, row, 0, type_tag), element_pointer(args.y, row, 0, type_tag),
            element_pointer(args.out, row, 0, type_tag), args.width
        )


cdef void run_narrow_rows(
    const RowArgs* args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    cdef floating* x = <floating*>get_thread_scratch(args.scratch, chunk) + args.x_block_offset
    cdef floating* y = <floating*>get_thread_scratch(args.scratch, chunk) + args.y_block_offset
    cdef ColumnBlock shape
    cdef Py_ssize_t start
    for start in steps(chunk.start, chunk.stop, TRANSPOSED_ROWS):
        shape = load_transposed(args.x, start, chunk.stop, args.width, x)
        if args.y.data:
            load_transposed(args.y, start, chunk.stop, args.width, y)
            compute_column_softmax(x, y, x, shape, True)
        else:
            compute_column_softmax(x, x, x, shape, False)
        store_transposed(x, shape, args.out, start)


def along_columns(cnp.ndarray x, cnp.ndarray y, int axis, cnp.ndarray out):
    """Softmax of `x` along `axis`; or, if `y` is given, its gradient, with `x` as dy.

    All arrays are C-contiguous.
    """
    cdef Py_ssize_t outer = cnp.PyArray_MultiplyList(x.shape, axis)
    cdef Py_ssize_t rows = x.shape[axis]
    cdef Py_ssize_t cols = cnp.PyArray_SIZE(x) // (outer * rows)
    cdef double nanoseconds = estimate_memory_time(x, HEAVY_PASSES)
    cdef Schedule schedule = make_schedule(1 << 30, nanoseconds)
    cdef Py_ssize_t block_cols = ceil_div(cols, ceil_div(schedule.thread_count, outer))
    block_cols = round_up(
        get_balanced_step(cols, min(block_cols, <Py_ssize_t>MAX_BLOCK_COLS)),
        CACHE_LINE // cnp.PyArray_ITEMSIZE(x)
    )
    cdef ColumnArgs args = ColumnArgs(x.data, as_matrix(y).data, out.data, rows, cols, block_cols)
    schedule = make_schedule(outer * ceil_div(cols, block_cols), nanoseconds)
    run_parallel_ftz(run_column_chunk[float], run_column_chunk[double], x, &args, schedule)


cdef void run_column_chunk(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    cdef ColumnArgs args = (<const ColumnArgs*>raw_args)[0]
    cdef Py_ssize_t block_count = ceil_div(args.cols, args.block_cols), item, col, start
    cdef ColumnBlock shape
    cdef floating* x
    cdef floating* out
    for item in range(chunk.start, chunk.stop):
        col = item % block_count * args.block_cols
        start = item // block_count * args.rows * args.cols + col
        shape = ColumnBlock(args.rows, args.cols, min(args.block_cols, args.cols - col))
        x, out = <floating*>args.x + start, <floating*>args.out + start
        if args.y:
            compute_column_softmax(x, <floating*>args.y + start, out, shape, True)
        else:
            compute_column_softmax(x, out, out, shape, False)


cdef inline void compute_column_softmax(
    const floating* x, floating* y, floating* out, ColumnBlock shape, bint backward
) noexcept nogil:
    """In forward, `y` is `out`. In backward, `x` is dy."""
    cdef floating type_tag = 0
    # Each column's maximum; then 1/sum, or in backward sum(dy * y).
    cdef floating[MAX_BLOCK_COLS] column_factors
    cdef double[MAX_BLOCK_COLS] sums
    cdef Vec[floating] value
    cdef Py_ssize_t n = shape.cols, offset, j
    if not backward:
        compute_column_max(x, shape, &column_factors[0])
    compute_column_sums(x, &column_factors[0], y, not backward, shape, sums)
    for j in range(round_up(n, lanes(type_tag))):
        column_factors[j] = <floating>(sums[j] if backward else 1 / sums[j])
    for offset in steps(0, shape.rows * shape.row_stride, shape.row_stride):
        for j in steps(0, n, lanes(type_tag)):
            value = load_all(&column_factors[j])
            if backward:
                value = load(x + offset + j, n - j) - value
            store(out + offset + j, load(y + offset + j, n - j) * value, n - j)
