# The bfloat16 number format. format_float.pxi and amx.pxi state the interface.
#
# A packed lane holds two values that are adjacent along K. Without a dot-product instruction
# (BFLOAT16_STEPS == 2), A stays in float32 and B is widened as it is loaded. With many
# rows, the first micro-tile of each micro-panel widens it into scratch, for the others to reuse.
#
# Needs: common.pxi, copying.pxi, prefetch.pxi, micro_tile.pxi, packed_lanes.pxi, amx.pxi

cdef enum:
    WIDENS_B = BFLOAT16_STEPS - 1
    CAN_INTERLEAVE = WIDENS_B * (NR_VECTORS == 2)
    K_GROUP = 2
    VALUES_PER_LANE = 2
    A_CONVERSION_COST = 16
    AMX_SPEEDUP = 4
    MIN_AMX_M = 2
    MIN_WIDENED_ROWS = SMALL_MR + 1  # of a micro-tile for `run_widening_micro_kernel`


cdef inline Py_ssize_t get_packed_b_length(Py_ssize_t k) noexcept nogil:
    return (k + 1) // 2


cdef inline Py_ssize_t get_packed_a_length(Py_ssize_t k) noexcept nogil:
    return get_packed_b_length(k) * BFLOAT16_STEPS


cdef inline Py_ssize_t get_packed_a_stride(Py_ssize_t k) noexcept nogil:
    return get_amx_a_stride(k)


cdef void pack_b(Matrix b, floating* packed, Py_ssize_t k, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t width = get_panel_width(n, <float>0), length = get_packed_b_length(k)
    cdef Py_ssize_t row, col, cols
    cdef float* destination = <float*>packed
    cdef float* source
    if b.col_stride != 1:
        for col in steps(0, n, width):
            pack_transposed(
                transposed(submatrix(b, 0, col, <float>0)), min(width, n - col), k, False,
                Matrix(destination + col * length, width, 1)
            )
        return
    for row in steps(0, k, 2):
        source = <float*>b.data + row * b.row_stride
        for col in steps(0, n, width):
            cols = min(width, n - col)
            pack_row_pair(source + col, b.row_stride, k - row, cols, destination + col * length)
        destination += width


cdef Matrix pack_a(Matrix a, floating* packed, Py_ssize_t m, Py_ssize_t k) noexcept nogil:
    cdef Py_ssize_t r
    cdef Matrix result = Matrix(packed, get_packed_a_stride(k), 1)
    if BFLOAT16_STEPS == 2:
        copy_block(a, result, m, k, False, <float>0)
        for r in range(m if k % 2 else 0):
            element_pointer(result, r, k, <float>0)[0] = 0
    elif a.col_stride != 1:
        pack_transposed(transposed(a), k, m, True, result)
    else:
        for r in range(m):
            prefetch_range(<float*>a.data + (r + 2) * a.row_stride, k * sizeof(float))
            pack_row(<float*>a.data + r * a.row_stride, k, <float*>packed + r * result.row_stride)
    return result


cdef inline void pack_row(const float* x, Py_ssize_t n, float* packed) noexcept nogil:
    """packed[j] = (x[2j], x[2j + 1]), with the last vector zero-padded."""
    cdef Py_ssize_t aligned_n = n - n % (2 * LANES), j
    cdef Vec[float] low, high
    for j in steps(0, aligned_n, 2 * LANES):
        low = load_all(x + j)
        high = load_all(x + j + <int>LANES)
        store_all(packed + j // 2, pack_adjacent_bfloat16(low, high))
    if aligned_n < n:
        low = load(x + aligned_n, n - aligned_n)
        high = load(x + aligned_n + <int>LANES, max(n - aligned_n - LANES, 0))
        store_all(packed + aligned_n // 2, pack_adjacent_bfloat16(low, high))


cdef inline void pack_row_pair(
    const float* x, Py_ssize_t row_stride, Py_ssize_t remaining_rows, Py_ssize_t n, float* packed
) noexcept nogil:
    """packed[j] = (x[0, j], x[1, j]), with a missing row and the last vector zero-padded."""
    cdef Vec[float] second = splat(<float>0)
    cdef Py_ssize_t j
    for j in steps(0, n, LANES):
        prefetch(x + 8 * row_stride + j)
        prefetch(x + 9 * row_stride + j)
        if remaining_rows > 1:
            second = load(x + row_stride + j, n - j)
        store_all(packed + j, pack_bfloat16(load(x + j, n - j), second))


cdef void pack_transposed(
    Matrix x, Py_ssize_t rows, Py_ssize_t cols, bint pairs_rows, Matrix out
) noexcept nogil:
    """Pack adjacent rows or columns of `x`, and transpose in LANES x LANES squares into `out`."""
    cdef float[2 * MAX_LANES * MAX_LANES] scratch
    cdef float[MAX_LANES * MAX_LANES] square
    cdef Py_ssize_t height = LANES << pairs_rows, width = 2 * LANES >> pairs_rows, row, col, m, n, r
    cdef Matrix block
    cdef float* source
    cdef float* destination
    for row in steps(0, rows, height):
        for col in steps(0, cols, width):
            m = min(height, rows - row)
            n = min(width, cols - col)
            block = with_contiguous_rows(submatrix(x, row, col, <float>0), m, n, &scratch[0])
            if pairs_rows:
                for r in steps(0, m, 2):
                    source = element_pointer(block, r, 0, <float>0)
                    pack_row_pair(source, block.row_stride, m - r, n, &square[r // 2 * LANES])
                m = get_packed_b_length(m)
            else:
                for r in range(m):
                    pack_row(element_pointer(block, r, 0, <float>0), n, &square[r * LANES])
                n = get_packed_b_length(n)
            destination = element_pointer(out, col >> (1 - pairs_rows), row >> pairs_rows, <float>0)
            transpose_square(&square[0], LANES, destination, out.row_stride, n, m, True)


cdef inline void run_micro_kernel(
    Vec[floating]* acc, TileRow* tile, const floating* b, Py_ssize_t b_row_stride, int rows,
    int vectors
) noexcept nogil:
    if floating is float:
        if WIDENS_B and rows >= MIN_WIDENED_ROWS and vectors == NR_VECTORS:
            run_widening_micro_kernel(acc, tile, b, rows)
        else:
            run_k_loop(acc, tile, b, b_row_stride, rows, vectors)
    if vectors == NR_VECTORS:
        advance_prefetcher(&tile.prefetcher)


cdef inline void run_k_loop(
    Vec[float]* acc, const TileRow* tile, const float* b, Py_ssize_t b_row_stride, int rows,
    int vectors
) noexcept nogil:
    cdef const float* a = <const float*>tile.a.data
    cdef Py_ssize_t a_row_stride = tile.a.row_stride
    cdef Prefetcher prefetcher = tile.prefetcher
    cdef Ints b_vectors[4]
    cdef Ints a_value
    cdef Vec[float]* result
    # A small tile has a set of accumulators for each step, to hide the FMA latency.
    cdef int set_offset = NR_VECTORS * rows if BFLOAT16_STEPS == 2 and rows <= 2 else 0, r, v, step
    for r in range(2 * rows if set_offset else rows):
        for v in range(vectors):
            acc[NR_VECTORS * r + v] = splat(<float>0)
    for _ in range(get_packed_b_length(tile.k)):
        if vectors == NR_VECTORS:
            step_prefetcher(&prefetcher, rows, vectors)
        for step in range(BFLOAT16_STEPS):
            for v in range(vectors):
                b_vectors[v] = select_bfloat16_step(load_packed(b + v * LANES), step)
            for r in range(rows):
                a_value = splat_packed(a + r * a_row_stride + step)
                for v in range(vectors):
                    result = &acc[step * set_offset + NR_VECTORS * r + v]
                    result[0] = dot_bfloat16(result[0], b_vectors[v], a_value)
        a += <int>BFLOAT16_STEPS
        b += b_row_stride
    for r in range(rows if set_offset else 0):
        for v in range(vectors):
            result = &acc[NR_VECTORS * r + v]
            result[0] = result[0] + result[set_offset]


cdef void widen_panel(const float* panel, Py_ssize_t length, float* widened) noexcept nogil:
    cdef Ints packed
    cdef int step, v
    for _ in range(length):
        for step in range(2):
            for v in range(NR_VECTORS):
                packed = load_packed(panel + v * LANES)
                store_all(widened, as_floats(select_bfloat16_step(packed, step)))
                widened += <int>LANES
        panel += NR_VECTORS * LANES


cdef inline void run_widening_micro_kernel(
    Vec[float]* acc, TileRow* tile, const float* b, int rows
) noexcept nogil:
    """Each loop takes one value along K per iteration, because GCC spills registers with two."""
    cdef const float* a = <const float*>tile.a.data
    cdef float* widened_b = <float*>tile.widened_b
    cdef Py_ssize_t length = get_packed_b_length(tile.k), a_row_stride = tile.a.row_stride
    cdef Prefetcher prefetcher = tile.prefetcher
    cdef int i
    for i in range(rows * NR_VECTORS):
        acc[i] = splat(<float>0)
    if not widened_b:
        accumulate_in_float32(acc, a, a_row_stride, b, length, rows, 0, prefetcher)
        prefetcher.address += prefetcher.pair_offset
        accumulate_in_float32(acc, a + 1, a_row_stride, b, length, rows, 1, prefetcher)
        return
    if not tile.is_b_widened:
        widen_panel(b, length, widened_b)
    if HAS_UNROLLED_TILE:  # the prefetcher's step is for a packed lane, which is two values
        run_unrolled_loop(
            acc, rows, a, a_row_stride, 1, <const float*>widened_b, NR_VECTORS * LANES, 2 * length,
            prefetcher.address, prefetcher.pair_offset, K_UNROLL // 2 * prefetcher.step
        )
    else:  # with twice the iterations, the first prefetch address runs on into the second's range
        accumulate_in_float32(acc, a, a_row_stride, widened_b, 2 * length, rows, -1, prefetcher)
    tile.widened_b = widened_b + 2 * length * NR_VECTORS * LANES


cdef inline void accumulate_in_float32(
    Vec[float]* acc, const float* a, Py_ssize_t a_row_stride, const float* b, Py_ssize_t length,
    int rows, int half, Prefetcher prefetcher
) noexcept nogil:
    """Add the products with one `half` of each lane of `b`, or with all of it if `half` is -1."""
    cdef const float* stop = b + length * NR_VECTORS * LANES
    cdef Vec[float] b_vectors[4]
    cdef Vec[float] a_value
    cdef Ints packed
    cdef int r, v
    while b < stop:
        prefetch(prefetcher.address)
        prefetcher.address += prefetcher.step
        for v in range(NR_VECTORS):
            packed = load_packed(b + v * LANES)
            packed = packed if half < 0 else select_bfloat16_step(packed, half)
            b_vectors[v] = force_register(as_floats(packed))
        for r in range(rows):
            a_value = splat(<float>a[r * a_row_stride])
            for v in range(NR_VECTORS):
                acc[NR_VECTORS * r + v] = mul_add(a_value, b_vectors[v], acc[NR_VECTORS * r + v])
        a += 1 if half < 0 else 2
        b += NR_VECTORS * LANES


cdef inline void run_interleaved_micro_kernel(
    Vec[floating]* acc, TileRow* tile, const floating* b, Py_ssize_t stream_stride, int rows
) noexcept nogil:
    if floating is float:
        run_interleaved_k_loop(acc, tile, b, stream_stride, rows)


cdef inline void run_interleaved_k_loop(
    Vec[float]* acc, TileRow* tile, const float* b, Py_ssize_t stream_stride, int rows
) noexcept nogil:
    cdef const float* a = <const float*>tile.a.data
    cdef Py_ssize_t a_row_stride = tile.a.row_stride
    cdef Prefetcher prefetcher = tile.prefetcher
    cdef Ints b_vector
    cdef int step, r, i
    for i in range(2 * rows * NR_VECTORS):
        acc[i] = splat(<float>0)
    for _ in range(get_packed_b_length(tile.k)):
        step_prefetcher(&prefetcher, rows, NR_VECTORS)
        for step in range(BFLOAT16_STEPS):
            for i in range(2 * rows * NR_VECTORS):
                r = i // NR_VECTORS
                b_vector = load_packed(b + r // rows * stream_stride + i % NR_VECTORS * LANES)
                acc[i] = dot_bfloat16(
                    acc[i], select_bfloat16_step(b_vector, step),
                    splat_packed(a + r % rows * a_row_stride + step)
                )
        a += <int>BFLOAT16_STEPS
        b += NR_VECTORS * LANES


cdef inline void pack_amx_a(Matrix a, float* packed, Py_ssize_t m, Py_ssize_t k) noexcept nogil:
    pack_a(a, packed, m, k)


cdef inline void run_amx_micro_kernel(
    const AmxTile* tile, const float* a, Matrix panel, Py_ssize_t k, DeferredWork* deferred
) noexcept nogil:
    cdef Vec[float] padded_b[TMM_SIZE * 4]
    cdef const float* b = <float*>panel.data
    cdef Py_ssize_t length = get_packed_b_length(k), lane
    cdef Py_ssize_t a_stride = get_amx_a_stride(k), b_stride = panel.row_stride
    cdef int tmm
    for lane in steps(0, length, TMM_SIZE):
        if length - lane < TMM_SIZE:
            pad_b_rows(b, b_stride, length - lane, tile.cols, <float*>&padded_b[0])
            b = <float*>&padded_b[0]
            b_stride = 4 * TMM_SIZE
        for tmm in range(4):
            multiply_tmm(tile, tmm, not lane, a + lane, a_stride, TMM_SIZE * a_stride, b, b_stride)
        run_deferred_work(deferred)
        b += TMM_SIZE * b_stride
    for tmm in range(4):
        store_tmm(tmm, get_tmm_acc(tile, tmm), tile.acc_stride)


cdef inline void pad_b_rows(
    const float* b, Py_ssize_t b_row_stride, Py_ssize_t rows, Py_ssize_t cols, float* padded
) noexcept nogil:
    """Zero-pad `b` to TMM_SIZE rows: the memory after it may hold NaN, or be unmapped."""
    cdef Py_ssize_t row, j
    for row in range(TMM_SIZE):
        for j in steps(0, cols, LANES):
            store_all(
                padded + row * 4 * TMM_SIZE + j,
                load_all(b + row * b_row_stride + j) if row < rows else splat(<float>0)
            )
