"""Embedding lookup (a gather) and its gradient (a scatter-add)."""

include "shared/common.pxi"
include "shared/copying.pxi"

cdef enum:
    SEGMENT_LENGTH = 4096  # longer rows are split, so that a few rows can occupy every thread
    USES_PER_FLUSH = 32  # summands added in their own dtype before being added to doubles
    ID_BATCH_SIZE = 256
    HISTOGRAM_BINS = 512
    HISTOGRAM_SAMPLES = 4096  # about how many of the ids are counted
    USE_COUNT_PADDING = 16  # between the use counts of two chunks, to prevent false sharing

cdef struct LookupArgs:
    Matrix table, rows  # (table_rows, width) and (id_count, width)
    const int64_t* ids
    Py_ssize_t id_count, table_rows, width
    bint streaming

cdef struct ScatterArgs:
    LookupArgs lookup
    const int64_t* boundaries  # chunk i owns the table rows from boundaries[i] to boundaries[i + 1]
    # For every table row, the number of summands since its last flush, plus USES_PER_FLUSH times
    # the 1-based index of its accumulator.
    size_t* use_counts
    # Per-thread: double accumulators for frequent ids, and the table row that owns each.
    Scratch scratch
    Py_ssize_t max_accumulators, accumulators_offset, owners_offset


cdef LookupArgs make_lookup_args(cnp.ndarray table, cnp.ndarray ids, cnp.ndarray rows) noexcept:
    return LookupArgs(
        as_matrix(table), as_matrix(rows), <int64_t*>ids.data, ids.shape[0], table.shape[0],
        table.shape[1], exceeds_cache(rows, 1 + min(1, <double>table.shape[0] / ids.shape[0]))
    )


def embedding(cnp.ndarray table, cnp.ndarray ids, cnp.ndarray out):
    cdef LookupArgs args = make_lookup_args(table, ids, out)
    cdef Py_ssize_t item_count = args.id_count * ceil_div(args.width, SEGMENT_LENGTH)
    cdef Schedule schedule = make_schedule(item_count, estimate_memory_time(out, 2) + item_count)
    if args.width < MIN_STREAMED_LENGTH and (args.table.col_stride == 1 or args.width == 1):
        run_parallel(gather_short_rows[float], gather_short_rows[double], out, &args, schedule)
    else:
        run_parallel(gather_segments[float], gather_segments[double], out, &args, schedule)


def embedding_grad(cnp.ndarray dy, cnp.ndarray ids, cnp.ndarray total):
    """Each thread owns some rows of the table, so each row is summed in the order of `ids`."""
    cdef ScatterArgs args
    cdef Py_ssize_t table_rows = total.shape[0], max_owned_rows = 0, i
    cdef Schedule schedule = make_schedule(table_rows, estimate_memory_time(dy, 3), INFINITY)
    cdef Buffer boundaries = partition_table(ids, table_rows, schedule.chunk_count)
    cdef Buffer use_counts = new_buffer(
        <double>sizeof(size_t) * (table_rows + USE_COUNT_PADDING * schedule.chunk_count)
    )
    cdef double size = 0
    args.lookup = make_lookup_args(total, ids, dy)
    args.boundaries, args.use_counts = <int64_t*>boundaries.data, <size_t*>use_counts.data
    for i in range(schedule.chunk_count):
        max_owned_rows = max(max_owned_rows, args.boundaries[i + 1] - args.boundaries[i])
    args.max_accumulators = min(max_owned_rows, ids.shape[0] // USES_PER_FLUSH)
    args.accumulators_offset = reserve_scratch(
        &size, <double>args.max_accumulators * round_up(total.shape[1], MAX_LANES)
    )
    args.owners_offset = reserve_scratch(&size, args.max_accumulators)
    cdef Buffer scratch = new_scratch(size * sizeof(double), schedule.thread_count)
    args.scratch = as_scratch(scratch)
    run_parallel(scatter_add[float], scatter_add[double], dy, &args, schedule)


cdef Buffer partition_table(cnp.ndarray ids, Py_ssize_t table_rows, Py_ssize_t chunk_count):
    """Return `chunk_count + 1` row boundaries, with about as many of `ids` between each pair.

    Equal ranges would be imbalanced, as a tokenizer gives low ids to frequent tokens.
    """
    cdef Buffer buffer = new_buffer(<double>sizeof(int64_t) * (chunk_count + 1))
    cdef int64_t* boundaries = <int64_t*>buffer.data
    cdef int[HISTOGRAM_BINS] counts
    cdef Py_ssize_t step = ids.shape[0] // HISTOGRAM_SAMPLES | 1, i
    cdef Py_ssize_t sample_count = ceil_div(ids.shape[0], step), bin_index = 0, preceding_count = 0
    cdef int shift = 0
    if chunk_count > 1:
        while (table_rows - 1) >> shift >= HISTOGRAM_BINS:
            shift += 1
        memset(counts, 0, sizeof(counts))
        for i in steps(0, ids.shape[0], step):
            counts[((<size_t*>ids.data)[i] >> shift) % HISTOGRAM_BINS] += 1
    for i in range(1, chunk_count):
        while (
            bin_index < HISTOGRAM_BINS - 1
            and preceding_count + counts[bin_index] // 2 < i * sample_count // chunk_count
        ):
            preceding_count += counts[bin_index]
            bin_index += 1
        boundaries[i] = min(bin_index << shift, table_rows)
    boundaries[0], boundaries[chunk_count] = 0, table_rows
    return buffer


cdef void gather_segments(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    cdef LookupArgs args = (<const LookupArgs*>raw_args)[0]
    cdef Py_ssize_t segment_count = ceil_div(args.width, SEGMENT_LENGTH)
    cdef Py_ssize_t i = chunk.start // segment_count
    cdef Py_ssize_t col = chunk.start % segment_count * SEGMENT_LENGTH, n
    cdef Matrix source, destination
    cdef int64_t table_row
    for _ in range(chunk.start, chunk.stop):
        table_row = args.ids[i]
        n = min(<Py_ssize_t>SEGMENT_LENGTH, args.width - col)
        # Another thread may have changed the ids since their check.
        if 0 <= table_row < args.table_rows:
            source = Matrix(
                <floating*>args.table.data + table_row * args.table.row_stride, 0,
                args.table.col_stride
            )
            destination = Matrix(<floating*>args.rows.data + i * args.rows.row_stride + col, 0, 1)
            copy_block(
                submatrix(source, 0, col, type_tag), destination, 1, n, args.streaming, type_tag
            )
        col += n
        if col == args.width:
            i, col = i + 1, 0
    fence_stream_stores()


cdef void gather_short_rows(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """For short contiguous rows, where the indexing of `gather_segments` would dominate."""
    cdef LookupArgs args = (<const LookupArgs*>raw_args)[0]
    if 2 <= args.width < 4:
        gather_rows(args, chunk.start, chunk.stop, 2, type_tag)
    elif 4 <= args.width <= 8:
        gather_rows(args, chunk.start, chunk.stop, 4, type_tag)
    else:
        gather_rows(args, chunk.start, chunk.stop, 0, type_tag)


cdef inline void gather_rows(
    LookupArgs args, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t end_length, floating type_tag
) noexcept nogil:
    """`end_length` is the constant for `copy_both_ends`, or 0 for rows of any width."""
    cdef Py_ssize_t i
    cdef size_t table_row
    cdef floating* x
    cdef floating* y
    for i in range(start, stop):
        table_row = args.ids[i]
        if unlikely(table_row >= <size_t>args.table_rows):
            continue
        x = <floating*>args.table.data + <Py_ssize_t>table_row * args.table.row_stride
        y = <floating*>args.rows.data + i * args.rows.row_stride
        if end_length:
            copy_both_ends(x, y, args.width, end_length)
        else:
            copy_contiguous(x, y, args.width)


cdef void scatter_add(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """Frequent ids accumulate in doubles, since a float32 sum would lose their low digits."""
    cdef const ScatterArgs* scatter_args = <const ScatterArgs*>raw_args
    cdef LookupArgs args = scatter_args.lookup
    cdef void* scratch = get_thread_scratch(scatter_args.scratch, chunk)
    cdef double* accumulators = <double*>scratch + scatter_args.accumulators_offset
    cdef int64_t* owners = <int64_t*>scratch + scatter_args.owners_offset
    cdef int64_t first_row = scatter_args.boundaries[chunk.index]
    cdef size_t* use_counts = scatter_args.use_counts + first_row + USE_COUNT_PADDING * chunk.index
    cdef size_t padded_width = round_up(args.width, MAX_LANES)
    cdef size_t owned_rows = scatter_args.boundaries[chunk.index + 1] - first_row
    cdef size_t table_row, accumulator_index, accumulator_count = 0
    cdef Py_ssize_t n = args.width, start, match_count, i
    cdef size_t[ID_BATCH_SIZE] table_rows, rows
    cdef floating* dy
    cdef floating* total
    args.table = submatrix(args.table, first_row, 0, type_tag)
    if owned_rows <= <size_t>(8 * args.id_count):
        memset(use_counts, 0, owned_rows * sizeof(size_t))
    else:
        for i in range(args.id_count):
            table_row = <size_t>args.ids[i] - first_row
            if table_row < owned_rows:
                use_counts[table_row] = 0
    for start in steps(0, args.id_count, ID_BATCH_SIZE):
        match_count = 0
        for i in range(start, min(args.id_count, start + ID_BATCH_SIZE)):  # branchless filter
            table_rows[match_count] = <size_t>args.ids[i] - first_row
            rows[match_count] = i
            match_count += table_rows[match_count] < owned_rows
        for i in range(match_count):
            table_row = table_rows[i]
            dy = <floating*>args.rows.data + <Py_ssize_t>rows[i] * args.rows.row_stride
            total = <floating*>args.table.data + <Py_ssize_t>table_row * args.table.row_stride
            add_contiguous(dy, total, n)
            use_counts[table_row] += 1
            if use_counts[table_row] % USES_PER_FLUSH:
                continue
            accumulator_index = use_counts[table_row] // USES_PER_FLUSH - 2
            if accumulator_index >= accumulator_count:
                # This is reached only if another thread has changed the ids during the call.
                if accumulator_count == <size_t>scatter_args.max_accumulators:
                    continue
                accumulator_index = accumulator_count
                accumulator_count += 1
                owners[accumulator_index] = table_row
                memset(
                    accumulators + accumulator_index * padded_width, 0,
                    padded_width * sizeof(double)
                )
            use_counts[table_row] = (accumulator_index + 1) * USES_PER_FLUSH
            flush_to_doubles(total, accumulators + accumulator_index * padded_width, n)
    for accumulator_index in range(accumulator_count):
        add_from_doubles(
            accumulators + accumulator_index * padded_width,
            element_pointer(args.table, owners[accumulator_index], 0, type_tag), n
        )


cdef inline void add_contiguous(const floating* x, floating* total, Py_ssize_t n) noexcept nogil:
    """The tail is scalar: a masked store would stall the loads of adjacent rows."""
    cdef Py_ssize_t aligned_count = n - n % lanes(<floating>0), j
    for j in steps(0, aligned_count, lanes(<floating>0)):
        store_all(total + j, load_all(total + j) + load_all(x + j))
    for j in range(aligned_count, n):
        total[j] += x[j]
