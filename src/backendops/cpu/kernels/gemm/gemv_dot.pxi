# Dot-form GEMV, for a small M and a column-major B, which is read without packing.
#
# The micro-kernel computes DOT_MR x DOT_NR dot products, each vectorized along K. Hardware
# prefetchers follow one stream in each page, so in a large B with short columns a micro-tile takes
# columns that are far apart: one from each quarter of B.
#
# Needs: common.pxi, copying.pxi, vector_math.pxi, prefetch.pxi, micro_tile.pxi, blocking.pxi

cdef extern from *:
    """
    // Without FMA instructions, each multiplication needs a temporary register.
    constexpr int DOT_MR = REGISTER_COUNT > 16 ? 6 : VECTOR_BYTES > 16 ? 3 : 2, DOT_NR = 4;
    """
    enum:
        DOT_MR, DOT_NR

cdef enum:
    DOT_KC = 4096
    MIN_SPACED_K_VECTORS = 16  # amortizes the scalar stores of columns that are not adjacent

cdef struct DotTiles:
    # A micro-tile has the columns `start + i * spacing`, for each `start` below `stop`. If the
    # spacing is 1, only every DOT_NR-th `start` has one.
    Py_ssize_t stop, spacing
    Py_ssize_t prefetch_offset  # in elements ahead of the loads of B; 0 for no prefetches


cdef inline Py_ssize_t get_dot_gemv_scratch_size(Py_ssize_t m, Py_ssize_t k) noexcept nogil:
    """Return the elements in an aligned copy of one block of A (m, k)."""
    return round_up(min(k, <Py_ssize_t>DOT_KC), MAX_LANES) * m


cdef void run_dot_gemv(
    const Gemm* original, bint is_transposed, floating* scratch, bint streams_b
) noexcept nogil:
    """With `is_transposed`, N is small and A is row-major. `streams_b` is as in BlockPlan."""
    cdef floating type_tag = 0
    cdef Gemm gemm = transpose_gemm(original[0]) if is_transposed else original[0]
    cdef Gemm block = gemm
    cdef DotTiles tiles = DotTiles(0, 1, 0)
    if streams_b:
        tiles.prefetch_offset = PREFETCH_DISTANCE_ROWS * gemm.b.col_stride
    elif should_space_columns(&gemm, type_tag):
        tiles.spacing = ceil_div(gemm.n, DOT_NR)
    cdef Py_ssize_t col_stop = gemm.n if tiles.spacing == 1 else tiles.spacing
    cdef Py_ssize_t k_start, row, col, nc
    cdef Matrix a, packed_a
    for k_start in steps(0, gemm.k, DOT_KC):
        block.k = min(<Py_ssize_t>DOT_KC, gemm.k - k_start)
        a = submatrix(gemm.a, 0, k_start, type_tag)
        if a.col_stride != 1 or (gemm.n >= 16 * DOT_NR and <size_t>a.data % VECTOR_BYTES):
            packed_a = Matrix(scratch, round_up(block.k, MAX_LANES), 1)
            copy_block(a, packed_a, gemm.m, block.k, False, type_tag)
            a = packed_a
        nc = gemm.n
        if gemm.m > DOT_MR:  # nc columns of B stay in L1 for all rows of A
            nc = processor.l1_cache_bytes // (4 * block.k * sizeof(floating))
            nc = round_up(nc + 1, DOT_NR) // (1 if tiles.spacing == 1 else DOT_NR)
        for col in steps(0, col_stop, nc):
            block.b = submatrix(gemm.b, k_start, col, type_tag)
            block.n, tiles.stop = gemm.n - col, min(nc, col_stop - col)
            row = 0
            while row < gemm.m:
                block.m = choose_tile_rows(gemm.m - row, DOT_MR)
                block.a = submatrix(a, row, 0, type_tag)
                block.c = submatrix(gemm.c, row, col, type_tag)
                block.out = submatrix(gemm.out, row, col, type_tag)
                dispatch_dot_rows(&block, tiles, type_tag)
                row += block.m
        gemm.c = gemm.out
        block.beta = 1
    activate_block(gemm.activation, original.out, original.out, original.m, original.n, type_tag)


cdef inline bint should_space_columns(const Gemm* gemm, floating type_tag) noexcept nogil:
    return (
        gemm.k >= MIN_SPACED_K_VECTORS * lanes(type_tag) and gemm.n >= 4 * DOT_NR
        and gemm.n * gemm.k * sizeof(floating) > processor.l1_cache_bytes
    )


cdef void dispatch_dot_rows(const Gemm* block, DotTiles tiles, floating type_tag) noexcept nogil:
    """Each branch inlines the micro-kernel with a constant row count, up to DOT_MR."""
    if block.m == 1:
        compute_dot_tiles(block[0], 1, tiles, type_tag)
    elif block.m == 2 or DOT_MR == 2:
        compute_dot_tiles(block[0], 2, tiles, type_tag)
    elif block.m == 3 or DOT_MR == 3:
        compute_dot_tiles(block[0], 3, tiles, type_tag)
    elif block.m == 4:
        compute_dot_tiles(block[0], 4, tiles, type_tag)
    elif block.m == 5:
        compute_dot_tiles(block[0], 5, tiles, type_tag)
    else:
        compute_dot_tiles(block[0], 6, tiles, type_tag)


cdef inline void compute_dot_tiles(
    Gemm block, int rows, DotTiles tiles, floating type_tag
) noexcept nogil:
    """c and out have any strides."""
    cdef Vec[floating] acc[6 * 4]
    cdef floating[6][4] dots
    cdef const floating* a = <floating*>block.a.data
    cdef const floating* b_cols[4]
    cdef floating result
    cdef Py_ssize_t lane_count = lanes(type_tag), aligned_k = block.k - block.k % lane_count
    cdef Py_ssize_t spacing = tiles.spacing, prefetch_offset = tiles.prefetch_offset
    cdef bint is_contiguous = spacing == 1 and (
        block.out.col_stride == 1 and (block.c.col_stride == 1 or not block.c.data)
    )
    # A contiguous B is prefetched sequentially, which also triggers the hardware prefetcher.
    cdef bint is_b_contiguous = block.b.col_stride == block.k
    cdef Py_ssize_t prefetch_stride = lane_count if is_b_contiguous else block.b.col_stride
    cdef Py_ssize_t prefetch_step = lane_count * (DOT_NR if is_b_contiguous else 1)
    cdef const floating* prefetch_address
    cdef Py_ssize_t start, j
    cdef int r, col
    for start in steps(0, tiles.stop, DOT_NR if spacing == 1 else 1):
        b_cols[0] = <floating*>block.b.data + start * block.b.col_stride
        for col in range(1, DOT_NR):  # columns beyond n repeat the last one
            b_cols[col] = b_cols[col - 1]
            if start + col * spacing < block.n:
                b_cols[col] += spacing * block.b.col_stride
        for col in range(DOT_NR):  # in memory order, GCC would replace these loops with memset
            for r in range(rows):
                acc[4 * r + col] = splat(<floating>0)
        prefetch_address = b_cols[0] + prefetch_offset
        # Only one of these two loops runs: they are unswitched on `prefetch_offset`.
        for j in steps(0, 0 if prefetch_offset else aligned_k, lane_count):
            accumulate_dots(&acc[0], a, block.a.row_stride, b_cols, rows, j, lane_count)
        for j in steps(0, aligned_k if prefetch_offset else 0, lane_count):
            for col in range(DOT_NR):
                prefetch_l1(prefetch_address + col * prefetch_stride)
            prefetch_address += prefetch_step
            accumulate_dots(&acc[0], a, block.a.row_stride, b_cols, rows, j, lane_count)
        if aligned_k < block.k:
            accumulate_dots(
                &acc[0], a, block.a.row_stride, b_cols, rows, aligned_k, block.k - aligned_k
            )
        for r in range(rows):
            store_lane_sums(&dots[r][0], &acc[4 * r])
        if is_contiguous and block.n - start >= DOT_NR:
            for r in range(rows):
                run_dot_epilogue(&block, r, start, &dots[r][0])
            continue
        for col in range(DOT_NR):
            j = start + col * spacing
            for r in range(rows if j < block.n else 0):
                result = <floating>block.alpha * dots[r][col]
                if block.c.data:
                    result += <floating>block.beta * element_pointer(block.c, r, j, type_tag)[0]
                element_pointer(block.out, r, j, type_tag)[0] = result


cdef inline void run_dot_epilogue(
    const Gemm* block, int row, Py_ssize_t start, floating* dots
) noexcept nogil:
    """Store DOT_NR contiguous results. The compiler vectorizes each loop into one instruction."""
    cdef floating* out = <floating*>block.out.data + row * block.out.row_stride + start
    cdef Py_ssize_t c_offset = row * block.c.row_stride + start
    cdef int col
    for col in range(DOT_NR):
        dots[col] *= <floating>block.alpha
    for col in range(DOT_NR if block.c.data else 0):
        dots[col] += <floating>block.beta * (<floating*>block.c.data)[c_offset + col]
    memcpy(out, dots, DOT_NR * sizeof(floating))


cdef inline void accumulate_dots(
    Vec[floating]* acc, const floating* a, Py_ssize_t a_row_stride, const floating** b_cols,
    int rows, Py_ssize_t k_index, Py_ssize_t valid_lanes
) noexcept nogil:
    cdef Vec[floating] a_vectors[6]
    cdef Vec[floating] b_vector
    cdef int r, col
    for r in range(rows):
        a_vectors[r] = load(a + r * a_row_stride + k_index, valid_lanes)
    for col in range(DOT_NR):
        b_vector = load(b_cols[col] + k_index, valid_lanes)
        if rows < DOT_MR:  # at DOT_MR no register is free, so this would cause a spill
            b_vector = force_register(b_vector)
        for r in range(rows):
            acc[4 * r + col] = mul_add(a_vectors[r], b_vector, acc[4 * r + col])
