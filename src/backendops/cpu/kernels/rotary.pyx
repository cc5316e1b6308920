"""Rotary position embeddings (RoPE): each pair of elements in a row is rotated by its own angle."""

include "shared/common.pxi"
include "shared/axes.pxi"

cdef enum Operand:
    X, COS, SIN, OUT, OPERAND_COUNT

cdef struct Row:
    void* operands[<int>OPERAND_COUNT]

cdef struct RowBlock:
    Row first
    Py_ssize_t strides[<int>OPERAND_COUNT]  # in elements

cdef struct RotaryArgs:
    Axes rows
    Row data
    Py_ssize_t pair_count
    double direction  # 1, or -1 for the inverse rotation
    bint interleaved, streaming


def rotary(
    cnp.ndarray x, cnp.ndarray cos, cnp.ndarray sin, bint interleaved, bint inverse, cnp.ndarray out
):
    cdef RotaryArgs args
    merge_axes(&args.rows, (x, cos, sin, out), x, 0, x.ndim - 1)
    if not args.rows.ndim:
        memset(add_innermost_axis(&args.rows, 1).strides, 0, sizeof(args.rows.dims[0].strides))
    args.data.operands = [x.data, cos.data, sin.data, out.data]
    args.pair_count = get_axis_length(x, 1) // 2
    args.direction = -1 if inverse else 1
    args.interleaved = interleaved
    args.streaming = (
        exceeds_cache(x, 2)
        and x.data != out.data
        and <size_t>out.data % CACHE_LINE == 0
        and args.pair_count * cnp.PyArray_ITEMSIZE(x) % CACHE_LINE == 0
    )
    cdef Schedule schedule = make_schedule(
        args.rows.size, estimate_memory_time(x, LIGHT_PASSES) + args.rows.size
    )
    run_parallel(rotate_rows[float], rotate_rows[double], x, &args, schedule)


cdef void rotate_rows(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    cdef const RotaryArgs* args = <const RotaryArgs*>raw_args
    cdef Axis innermost = args.rows.dims[0]
    cdef Py_ssize_t row = chunk.start, pair_count = args.pair_count, count, merged_rows, r, i
    cdef floating direction = <floating>args.direction
    cdef bint interleaved = args.interleaved, streaming = args.streaming
    cdef RowBlock block
    cdef Cursor cursor
    seek(&cursor, &args.rows, row)
    while row < chunk.stop:
        count = min(chunk.stop - row, innermost.length - cursor.index[0])
        for i in range(OPERAND_COUNT):
            block.first.operands[i] = <floating*>args.data.operands[i] + cursor.offsets[i]
            block.strides[i] = innermost.strides[i]
        if interleaved:
            merged_rows = count if has_adjacent_rows(innermost, pair_count) else 1
            for r in steps(0, count, merged_rows):
                rotate_interleaved(
                    get_row(&block, r, type_tag), direction, merged_rows * pair_count, streaming
                )
        elif streaming:  # each branch inlines a specialized loop
            rotate_halves(&block, count, pair_count, lanes(type_tag), True, direction)
        elif pair_count >= lanes(type_tag):
            rotate_halves(&block, count, pair_count, lanes(type_tag), False, direction)
        elif HAS_MASKED_STORE:
            rotate_halves(&block, count, pair_count, pair_count, False, direction)
        elif pair_count >= 4:
            rotate_halves(&block, count, pair_count, 4, False, direction)
        elif pair_count >= 2:
            rotate_halves(&block, count, pair_count, 2, False, direction)
        else:
            rotate_halves(&block, count, pair_count, 1, False, direction)
        row += count
        advance_by(&cursor, &args.rows, count)
    fence_stream_stores()


cdef inline bint has_adjacent_rows(Axis axis, Py_ssize_t pair_count) noexcept nogil:
    """Whether each operand's rows follow one another along `axis`, with no gap."""
    return (
        axis.strides[0] == axis.strides[3] == 2 * pair_count
        and axis.strides[1] == axis.strides[2] == pair_count
    )


cdef inline Row get_row(const RowBlock* block, Py_ssize_t index, floating type_tag) noexcept nogil:
    cdef Row row
    cdef int i
    for i in range(OPERAND_COUNT):
        row.operands[i] = <floating*>block.first.operands[i] + index * block.strides[i]
    return row


cdef inline void rotate_halves(
    const RowBlock* block, Py_ssize_t row_count, Py_ssize_t n, Py_ssize_t step, bint streaming,
    floating direction
) noexcept nogil:
    """Rotate `step` pairs at a time, where `step <= n`. A row's last two steps may overlap."""
    cdef Vec[floating] last[2]
    cdef Vec[floating] rotated[2]
    cdef floating* out
    cdef Py_ssize_t r, j
    cdef Row row
    for r in range(row_count):
        row = get_row(block, r, direction)
        out = <floating*>row.operands[<int>OUT]
        rotate_pairs(row, n, n - step, step, streaming, direction, &last[0])  # `out` may be x
        for j in steps(0, n - step, step):
            rotate_pairs(row, n, j, step, streaming, direction, &rotated[0])
            store_or_stream(out + j, rotated[0], step, streaming)
            store_or_stream(out + n + j, rotated[1], step, streaming)
        store_or_stream(out + n - step, last[0], step, streaming)
        store_or_stream(out + 2 * n - step, last[1], step, streaming)


cdef inline void rotate_pairs(
    Row row, Py_ssize_t n, Py_ssize_t start, Py_ssize_t count, bint prefetches, floating direction,
    Vec[floating]* rotated
) noexcept nogil:
    cdef floating* x = <floating*>row.operands[<int>X] + start
    if prefetches:
        prefetch(<char*>x + PREFETCH_BYTES)
        prefetch(<char*>(x + n) + PREFETCH_BYTES)
    cdef Vec[floating] a = load(x, count), b = load(x + n, count)
    cdef Vec[floating] c = load(<floating*>row.operands[<int>COS] + start, count)
    cdef Vec[floating] s = load(<floating*>row.operands[<int>SIN] + start, count) * direction
    rotated[0], rotated[1] = mul_add(a, c, -(b * s)), mul_add(b, c, a * s)


cdef inline void rotate_interleaved(
    Row row, floating direction, Py_ssize_t n, bint streaming
) noexcept nogil:
    cdef floating* x = <floating*>row.operands[<int>X]
    cdef floating* cos = <floating*>row.operands[<int>COS]
    cdef floating* sin = <floating*>row.operands[<int>SIN]
    cdef floating* out = <floating*>row.operands[<int>OUT]
    cdef Vec[floating] x_pairs, c, s
    cdef Py_ssize_t j
    for j in steps(0, n, lanes(direction) // 2):
        x_pairs = load(x + 2 * j, 2 * (n - j))
        c, s = load(cos + j, n - j), load(sin + j, n - j) * direction
        x_pairs = mul_add(x_pairs, zip_lower(c, c), swap_pairs(x_pairs) * zip_lower(-s, s))
        store_or_stream(out + 2 * j, x_pairs, 2 * (n - j), streaming)
