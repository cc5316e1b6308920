"""Sums over axis 1 of an (outer, count, inner) array.

Short ranges are summed in the array's dtype, and their sums are accumulated in doubles.
"""

include "shared/common.pxi"
include "shared/copying.pxi"

cdef enum:
    BLOCK_COLS = 1024  # columns per work item, so that their accumulators fit in L1
    UNROLLED_ROWS = 8
    VECTORS_PER_FLUSH = 32
    MAX_GROUPED_WIDTH = BLOCK_COLS // MAX_LANES
    MIN_GROUPED_ROWS = 256
    MAX_UNSLICED_ROWS = 64  # for so few, reducing the slices costs more than an imbalance does
    MAX_SEQUENTIAL_ROW_BYTES = 256  # a block of such rows is read in nearly sequential order
    GATHER_LENGTH = 4096  # elements that are gathered at a time from a strided operand

cdef struct SumArgs:
    Matrix x  # (count, inner)
    Py_ssize_t outer_stride, count, inner
    Py_ssize_t block_count, slice_count  # partitions of `inner` and of `count`
    double scale
    void* out
    double* partial_sums  # (slice_count, output_size), or NULL if slice_count is 1
    Py_ssize_t output_size
    Scratch scratch
    Py_ssize_t accumulators_offset, gather_offset  # in the scratch, counted in doubles


def sum(cnp.ndarray x, double scale, cnp.ndarray out):
    cdef Py_ssize_t outer = x.shape[0]
    cdef Py_ssize_t count = x.shape[1]
    cdef Py_ssize_t inner = x.shape[2]
    # A broadcast axis, here and below, arises in the gradient of a sum.
    if outer > 1 and not get_axis_stride(x, 3):
        sum(x[:1], scale, out[:1])
        out[1:] = out[:1]
        return
    if not get_axis_stride(x, 2):
        count, scale = 1, scale * count
    cdef SumArgs args = SumArgs(
        as_matrix(x), get_axis_stride(x, 3), count, inner, ceil_div(inner, BLOCK_COLS), 1, scale,
        out.data, NULL, outer * inner, Scratch(NULL, 0), 0, 0
    )
    cdef Py_ssize_t item_count = outer * args.block_count
    cdef double nanoseconds = (
        estimate_memory_time(out, 2 * count) + outer if inner == 1
        else estimate_memory_time(out, count) + 0.5 * outer * count
    )
    cdef bint has_short_rows = (
        inner == 1 and count * cnp.PyArray_ITEMSIZE(x) <= UNROLLED_ROWS * VECTOR_BYTES
    )
    cdef int thread_count = (
        1 if has_short_rows else make_schedule(item_count * count, nanoseconds).thread_count
    )
    cdef Buffer partial_sums
    cdef Py_ssize_t min_item_count = thread_count * (4 if count > MAX_UNSLICED_ROWS else 1)
    if item_count < min_item_count and thread_count > 1:
        args.slice_count = min(
            count, <Py_ssize_t>thread_count, ceil_div(4 * thread_count, item_count)
        )
        partial_sums = new_buffer(<double>sizeof(double) * args.slice_count * args.output_size)
        args.partial_sums = <double*>partial_sums.data
    cdef Schedule schedule = make_schedule(item_count * args.slice_count, nanoseconds)
    cdef double size = 0
    args.accumulators_offset = reserve_scratch(&size, BLOCK_COLS)
    args.gather_offset = reserve_scratch(&size, GATHER_LENGTH)
    cdef Buffer scratch = new_scratch(size * sizeof(double), schedule.thread_count)
    args.scratch = as_scratch(scratch)
    if has_short_rows:
        run_parallel(sum_short_rows[float], sum_short_rows[double], x, &args, schedule)
    else:
        run_parallel(sum_blocks[float], sum_blocks[double], x, &args, schedule)
    if args.partial_sums:
        schedule = make_schedule(args.output_size, 0.25 * args.slice_count * args.output_size)
        run_parallel(reduce_slices[float], reduce_slices[double], x, &args, schedule)


cdef void sum_short_rows(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """For inner == 1. Four rows at a time share one horizontal sum."""
    cdef SumArgs args = (<const SumArgs*>raw_args)[0]
    cdef Matrix x_rows = Matrix(args.x.data, args.outer_stride, args.x.row_stride), block
    cdef double* scratch = <double*>get_thread_scratch(args.scratch, chunk)
    cdef floating* gather_buffer = <floating*>(scratch + args.gather_offset)
    cdef floating* accumulators = <floating*>(scratch + args.accumulators_offset)
    cdef Vec[floating] sums[4]
    cdef floating* x
    cdef Py_ssize_t n = args.count, start, rows, row, r, j
    cdef Py_ssize_t block_rows = min(GATHER_LENGTH // n // 4 * 4, <Py_ssize_t>BLOCK_COLS)
    for start in steps(chunk.start, chunk.stop, block_rows):
        rows = min(block_rows, chunk.stop - start)
        block = with_contiguous_rows(submatrix(x_rows, start, 0, type_tag), rows, n, gather_buffer)
        for row in steps(0, rows, 4):
            for r in range(4):
                x = <floating*>block.data + min(row + r, rows - 1) * block.row_stride
                sums[r] = load(x, n)
                for j in steps(lanes(type_tag), n, lanes(type_tag)):
                    sums[r] = sums[r] + load(x + j, n - j)
            store_lane_sums(accumulators + row, &sums[0])
        for row in range(rows):
            (<floating*>args.out)[start + row] = <floating>(args.scale * accumulators[row])


cdef void sum_blocks(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    cdef SumArgs args = (<const SumArgs*>raw_args)[0]
    cdef double* scratch = <double*>get_thread_scratch(args.scratch, chunk)
    cdef double* accumulators = scratch + args.accumulators_offset
    cdef Py_ssize_t outer_count = args.output_size // args.inner
    cdef Py_ssize_t block_index = chunk.start % args.block_count
    cdef Py_ssize_t outer = chunk.start // args.block_count % outer_count
    cdef Py_ssize_t slice_index = chunk.start // args.block_count // outer_count
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t stop = args.count
    cdef Py_ssize_t width, output_index, j, n
    cdef floating* gather_buffer = <floating*>(scratch + args.gather_offset)
    cdef Matrix block
    cdef floating* x
    for _ in range(chunk.start, chunk.stop):
        if args.partial_sums:
            start = args.count * slice_index // args.slice_count
            stop = args.count * (slice_index + 1) // args.slice_count
        x = (
            element_pointer(args.x, start, block_index * BLOCK_COLS, type_tag)
            + outer * args.outer_stride
        )
        width = min(<Py_ssize_t>BLOCK_COLS, args.inner - block_index * BLOCK_COLS)
        if args.inner == 1:
            accumulators[0] = 0
            for j in steps(0, stop - start, GATHER_LENGTH):
                n = min(<Py_ssize_t>GATHER_LENGTH, stop - start - j)
                block = with_contiguous_rows(
                    Matrix(x + j * args.x.row_stride, 0, args.x.row_stride), 1, n, gather_buffer
                )
                accumulators[0] += sum_contiguous(<floating*>block.data, n)
        else:
            block = Matrix(x, args.x.row_stride, args.x.col_stride)
            sum_rows(block, stop - start, width, accumulators, gather_buffer)
        output_index = outer * args.inner + block_index * BLOCK_COLS
        if args.partial_sums:
            memcpy(
                args.partial_sums + slice_index * args.output_size + output_index, accumulators,
                width * sizeof(double)
            )
        else:
            for j in range(width):
                (<floating*>args.out)[output_index + j] = <floating>(args.scale * accumulators[j])
        block_index += 1
        if block_index == args.block_count:
            block_index, outer = 0, outer + 1
            if outer == outer_count:
                outer, slice_index = 0, slice_index + 1


cdef inline double sum_contiguous(const floating* x, Py_ssize_t n) noexcept nogil:
    cdef floating type_tag = 0
    cdef Py_ssize_t width = lanes(type_tag), start, stop, j
    cdef Vec[floating] sums[4]
    cdef double total = 0
    cdef int i
    for start in steps(0, n, VECTORS_PER_FLUSH * width):
        j, stop = start, min(n, start + VECTORS_PER_FLUSH * width)
        sums[0] = sums[1] = sums[2] = sums[3] = splat(<floating>0)
        while stop - j >= 4 * width:
            for i in range(4):
                sums[i] = sums[i] + load_all(x + j + i * width)
            j += 4 * width
        for j in steps(j, stop, width):
            sums[0] = sums[0] + load(x + j, stop - j)
        total += lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]))
    return total


cdef inline void sum_rows(
    Matrix x, Py_ssize_t rows, Py_ssize_t width, double* accumulators, floating* gather_buffer
) noexcept nogil:
    """Set `accumulators` to the sum of the rows of `x`."""
    cdef floating type_tag = 0
    cdef bint is_gathered = x.col_stride != 1
    cdef Py_ssize_t block_rows = GATHER_LENGTH // width if is_gathered else rows
    cdef Py_ssize_t group_rows = 1, start, n, grouped_count, r, j
    cdef Matrix block
    # Adjacent narrow rows are summed in groups, each of which is one row of full vectors.
    if (
        (is_gathered or x.row_stride == width) and width <= MAX_GROUPED_WIDTH
        and rows >= MIN_GROUPED_ROWS
    ):
        group_rows = lanes(type_tag)
    memset(accumulators, 0, round_up(group_rows * width, lanes(type_tag)) * sizeof(double))
    for start in steps(0, rows, block_rows):
        n = min(block_rows, rows - start)
        block = with_contiguous_rows(submatrix(x, start, 0, type_tag), n, width, gather_buffer)
        grouped_count = n // group_rows
        add_rows(
            <floating*>block.data, group_rows * block.row_stride, grouped_count, group_rows * width,
            accumulators
        )
        if n % group_rows:
            add_rows(
                element_pointer(block, n - n % group_rows, 0, type_tag), 0, 1,
                n % group_rows * width, accumulators
            )
    for r in range(1, group_rows):
        for j in range(width):
            accumulators[j] += accumulators[r * width + j]


cdef void add_rows(
    const floating* x, Py_ssize_t row_stride, Py_ssize_t rows, Py_ssize_t n, double* accumulators
) noexcept nogil:
    """Each branch inlines a specialized loop."""
    cdef Py_ssize_t unrolled_count = rows - rows % UNROLLED_ROWS, start
    cdef bint prefetches = (
        n * sizeof(floating) > MAX_SEQUENTIAL_ROW_BYTES and rows * n > processor.l2_cache_bytes // 2
    )
    for start in steps(0, unrolled_count, UNROLLED_ROWS):
        if prefetches:
            add_row_block(x + start * row_stride, row_stride, UNROLLED_ROWS, n, accumulators, True)
        else:
            add_row_block(x + start * row_stride, row_stride, UNROLLED_ROWS, n, accumulators, False)
    if unrolled_count < rows:
        add_row_block(
            x + unrolled_count * row_stride, row_stride, rows - unrolled_count, n, accumulators,
            False
        )


cdef inline void add_row_block(
    const floating* x, Py_ssize_t row_stride, Py_ssize_t rows, Py_ssize_t n, double* accumulators,
    bint prefetches
) noexcept nogil:
    cdef floating type_tag = 0
    cdef Vec[floating] v[UNROLLED_ROWS]
    cdef Py_ssize_t r, j
    for j in steps(0, n, lanes(type_tag)):
        # The hardware prefetcher follows only one stream per page.
        if prefetches and j * sizeof(floating) % CACHE_LINE == 0:
            for r in range(UNROLLED_ROWS):
                prefetch(x + (r + 2 * UNROLLED_ROWS) * row_stride + j)
        for r in range(UNROLLED_ROWS):
            v[r] = splat(<floating>0)
            if r < rows:
                v[r] = load(x + r * row_stride + j, n - j)
        add_to_doubles(
            accumulators + j, ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]))
        )


cdef void reduce_slices(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    cdef SumArgs args = (<const SumArgs*>raw_args)[0]
    cdef floating* out = <floating*>args.out + chunk.start
    cdef Py_ssize_t n = chunk.stop - chunk.start
    reduce_partial_sums(
        args.partial_sums + chunk.start, args.slice_count, args.output_size, args.scale, out, n
    )
