# A single-threaded GEMM on Intel AMX.
#
# B is blocked as in blocking.pxi. Within a block, a micro-panel of AMX_MR rows of A stays in L1
# while B streams from L2. Prefetches and the previous tile's epilogue would take as long as the
# tile multiplies, so they are software-pipelined between those instructions.
#
# The format defines these, in addition to the interface in format_float.pxi:
#
#   AMX_SPEEDUP            over the vector micro-kernel, for the partitioning cost model
#   MIN_AMX_M              with a smaller M, the vector micro-kernel is faster
#   pack_amx_a             packs a micro-panel of A
#   run_amx_micro_kernel   fills an AmxTile's accumulators
#
# Needs: common.pxi, vector_math.pxi, micro_tile.pxi, packed_lanes.pxi, blocking.pxi,
# format_bfloat16.pxi or format_int8.pxi

cdef extern from "gemm/amx.h" nogil:
    void amx_configure()
    void amx_load(int tmm, const void* start, Py_ssize_t row_stride)
    void amx_stream_load(int tmm, const void* start, Py_ssize_t row_stride)
    void amx_store(int tmm, void* start, Py_ssize_t row_stride)
    void amx_zero(int tmm)
    void amx_dot(int acc, int a, int b)

cdef enum:
    TMM_SIZE = 16  # the rows of a tmm register, and the 32-bit lanes in each
    AMX_MR = 2 * TMM_SIZE
    AMX_KC = 768  # in packed lanes

cdef struct AmxTile:
    # A micro-tile in the accumulators tmm0 to tmm3: arranged 2 x 2, or 1 x 4 if rows <= TMM_SIZE.
    Py_ssize_t rows, cols
    Py_ssize_t stored_rows  # whose epilogue has run. `rows` excludes them
    Py_ssize_t acc_stride  # the row stride of `acc`, and the tile's maximum width
    float* acc
    Matrix c, out
    float alpha, beta
    Activation activation

cdef struct RowPrefetcher:
    const char* row
    Py_ssize_t remaining_rows
    Py_ssize_t row_bytes, row_stride, offset  # in bytes
    Py_ssize_t lines_per_step

cdef struct DeferredWork:
    # A step is one iteration of the micro-kernel, which covers TMM_SIZE lanes along K.
    RowPrefetcher a, b, out
    AmxTile tile  # the previous tile, whose epilogue is pending
    Py_ssize_t rows_per_step  # of that epilogue


cdef inline Py_ssize_t get_amx_a_stride(Py_ssize_t k) noexcept nogil:
    """Return the lanes per packed row of A: an odd number of cache lines, to avoid conflicts."""
    return round_up(get_packed_a_length(k), TMM_SIZE) | TMM_SIZE


cdef BlockPlan plan_amx_blocks(const Gemm* gemm, float type_tag) noexcept nogil:
    """The AMX counterpart of `plan_blocks`."""
    cdef BlockPlan plan
    cdef Py_ssize_t m = gemm.m, n = gemm.n, k = gemm.k, nr = NR_VECTORS * LANES
    cdef Py_ssize_t l2_size = processor.l2_cache_bytes // sizeof(float)
    memset(&plan, 0, sizeof(BlockPlan))
    plan.kc = round_up(get_balanced_step(k, AMX_KC * VALUES_PER_LANE), TMM_SIZE * VALUES_PER_LANE)
    cdef Py_ssize_t b_length = get_packed_b_length(plan.kc), a_stride = get_amx_a_stride(plan.kc)
    plan.packs_b = not gemm.b_panel_stride
    plan.prefetches = m * k + k * n + m * n > processor.l1_cache_bytes
    plan.is_a_resident = m * a_stride <= l2_size // 4 and m <= 2 * n
    plan.is_k_innermost = plan.is_a_resident and k <= plan.kc
    plan.nc = l2_size // (32 if plan.is_a_resident else 2) // b_length
    plan.nc = round_up(get_balanced_step(n, max(plan.nc - plan.nc % nr, nr)), nr)
    cdef Py_ssize_t a_rows = round_up(m, AMX_MR) if plan.is_a_resident else AMX_MR
    plan.b_offset = reserve_scratch(&plan.scratch_size, b_length * plan.nc if plan.packs_b else 0)
    plan.a_offset = reserve_scratch(&plan.scratch_size, a_rows * a_stride)
    return plan


cdef void run_amx_gemm(const Gemm* gemm, const BlockPlan* plan, float* scratch) noexcept nogil:
    cdef float type_tag = 0
    cdef Vec[float] acc[2 * 4 * TMM_SIZE]  # double-buffered: this tile and the previous one
    cdef Matrix c = make_c_contiguous(gemm, type_tag)
    cdef BlockOffset start = get_first_offset(gemm, plan), next_offset = start, offset
    cdef Gemm block, next_block
    cdef bint packs_a
    cdef DeferredWork deferred
    memset(&deferred, 0, sizeof(DeferredWork))
    cdef uint64_t previous_mode = get_float_mode()
    if gemm.activation not in (IDENTITY, RELU):  # once, because the epilogue runs at every step
        enable_ftz()
    amx_configure()
    while is_in_bounds(next_offset, gemm):
        offset = next_offset
        next_offset = get_next_offset(gemm, plan, offset)
        block = get_block(gemm, plan, offset, c, type_tag)
        if plan.packs_b:
            pack_b_block(&block, scratch + plan.b_offset)
        if plan.prefetches and plan.is_a_resident and is_in_bounds(next_offset, gemm):
            next_block = get_block(gemm, plan, next_offset, c, type_tag)
            deferred.b = make_amx_b_prefetcher(next_block, count_steps(&block, gemm.m))
        packs_a = not plan.is_a_resident or offset.n == start.n
        run_amx_macro_kernel(
            &block, plan, packs_a, scratch + plan.a_offset, &deferred, <float*>&acc[0]
        )
    run_amx_epilogue(&deferred.tile, deferred.tile.rows)
    set_float_mode(previous_mode)


cdef inline void run_amx_macro_kernel(
    const Gemm* block, const BlockPlan* plan, bint packs_a, float* packed_a, DeferredWork* deferred,
    float* acc
) noexcept nogil:
    cdef float type_tag = 0
    cdef Py_ssize_t row, col, next_rows, step_count = count_steps(block, 1)
    cdef Py_ssize_t nr = 4 * TMM_SIZE
    cdef Matrix b = block.b, next_panel
    cdef AmxTile tile
    tile.alpha, tile.beta = block.alpha, block.beta
    tile.activation = block.activation
    tile.stored_rows = 0
    for row in steps(0, block.m, AMX_MR):
        tile.rows = min(block.m - row, <Py_ssize_t>AMX_MR)
        tile.acc_stride = 2 * TMM_SIZE if tile.rows > TMM_SIZE else 4 * TMM_SIZE
        next_rows = min(block.m - row - tile.rows, <Py_ssize_t>AMX_MR)
        if packs_a:
            pack_amx_a(submatrix(block.a, row, 0, type_tag), packed_a, tile.rows, block.k)
        if packs_a and plan.prefetches:
            next_panel = submatrix(block.a, row + AMX_MR, 0, type_tag)
            deferred.a = make_amx_prefetcher(next_panel, next_rows, block.k, step_count)
        if plan.prefetches:
            next_panel = submatrix(block.out, row + AMX_MR, 0, type_tag)
            deferred.out = make_amx_prefetcher(next_panel, next_rows, block.n, step_count)
        for col in steps(0, block.n, tile.acc_stride):
            tile.cols = min(block.n - col, tile.acc_stride)
            tile.c = submatrix(block.c, row, col, type_tag)
            tile.out = submatrix(block.out, row, col, type_tag)
            tile.acc = acc + (4 * TMM_SIZE * TMM_SIZE if deferred.tile.acc == acc else 0)
            b.data = <float*>block.b.data + col // nr * block.b_panel_stride + col % nr
            run_amx_micro_kernel(&tile, packed_a, b, block.k, deferred)
            run_amx_epilogue(&deferred.tile, deferred.tile.rows)
            deferred.tile = tile
            deferred.rows_per_step = ceil_div(tile.rows * TMM_SIZE, get_packed_b_length(block.k))
        if plan.is_a_resident:
            packed_a += AMX_MR * get_amx_a_stride(block.k)


cdef inline Py_ssize_t count_steps(const Gemm* block, Py_ssize_t rows) noexcept nogil:
    cdef Py_ssize_t col_tiles = ceil_div(block.n, (2 if block.m > TMM_SIZE else 4) * TMM_SIZE)
    return ceil_div(rows, AMX_MR) * col_tiles * ceil_div(block.k, TMM_SIZE * VALUES_PER_LANE)


cdef inline Py_ssize_t get_tmm_col(const AmxTile* tile, int tmm) noexcept nogil:
    """An accumulator beyond B's last column repeats column 0, and its results are discarded."""
    cdef Py_ssize_t col = TMM_SIZE * (tmm % 2 if tile.rows > TMM_SIZE else tmm)
    return col if col < tile.cols else 0


cdef inline float* get_tmm_acc(const AmxTile* tile, int tmm) noexcept nogil:
    if tile.rows > TMM_SIZE:
        return tile.acc + tmm // 2 * TMM_SIZE * 2 * TMM_SIZE + tmm % 2 * TMM_SIZE
    return tile.acc + tmm * TMM_SIZE


cdef inline void multiply_tmm(
    const AmxTile* tile, int tmm, bint overwrites, const float* a, Py_ssize_t a_row_stride,
    Py_ssize_t lower_offset, const float* b, Py_ssize_t b_row_stride
) noexcept nogil:
    """One step for accumulator `tmm`. Row TMM_SIZE of A is at `a + lower_offset`.

    Call it for tmm 0 to 3 in order: they share the loads of A (tmm4, tmm5) and B (tmm6, tmm7).
    """
    b += get_tmm_col(tile, tmm)
    if tmm == 0:
        amx_load(4, a, a_row_stride)
        amx_stream_load(6, b, b_row_stride)
        if overwrites:
            amx_zero(0)
        amx_dot(0, 4, 6)
    elif tmm == 1:
        amx_stream_load(7, b, b_row_stride)
        if overwrites:
            amx_zero(1)
        amx_dot(1, 4, 7)
    elif tmm == 2:
        if overwrites:
            amx_zero(2)
        if tile.rows > TMM_SIZE:
            amx_load(5, a + lower_offset, a_row_stride)
            amx_dot(2, 5, 6)
        else:
            amx_stream_load(6, b, b_row_stride)
            amx_dot(2, 4, 6)
    else:
        if overwrites:
            amx_zero(3)
        if tile.rows > TMM_SIZE:
            amx_dot(3, 5, 7)
        else:
            amx_stream_load(7, b, b_row_stride)
            amx_dot(3, 4, 7)


cdef inline void store_tmm(int tmm, float* acc, Py_ssize_t row_stride) noexcept nogil:
    if tmm == 0:
        amx_store(0, acc, row_stride)
    elif tmm == 1:
        amx_store(1, acc, row_stride)
    elif tmm == 2:
        amx_store(2, acc, row_stride)
    else:
        amx_store(3, acc, row_stride)


cdef inline void run_deferred_work(DeferredWork* deferred) noexcept nogil:
    """The micro-kernel calls this once per step."""
    prefetch_rows(&deferred.a)
    prefetch_rows(&deferred.b)
    prefetch_rows(&deferred.out)
    run_amx_epilogue(&deferred.tile, min(deferred.rows_per_step, deferred.tile.rows))


cdef inline void run_amx_epilogue(AmxTile* pending, Py_ssize_t rows) noexcept nogil:
    """Store activation(alpha * acc + beta * c) for the next `rows` rows of `pending`."""
    cdef AmxTile tile = pending[0]
    cdef const float* c = <float*>tile.c.data
    cdef float* out = <float*>tile.out.data
    cdef Vec[float] result, addend
    cdef Py_ssize_t r, j
    for r in range(tile.stored_rows, tile.stored_rows + rows):
        for j in steps(0, tile.cols, LANES):
            result = load_all(tile.acc + r * tile.acc_stride + j) * tile.alpha
            if c:
                addend = load(c + r * tile.c.row_stride + j, tile.cols - j)
                result = mul_add(addend, splat(tile.beta), result)
            if tile.activation != IDENTITY:
                result = activate_vector(tile.activation, result, <float>0)
            store(out + r * tile.out.row_stride + j, result, tile.cols - j)
    pending.stored_rows = tile.stored_rows + rows
    pending.rows = tile.rows - rows


cdef inline RowPrefetcher make_amx_prefetcher(
    Matrix x, Py_ssize_t rows, Py_ssize_t cols, Py_ssize_t step_count
) noexcept nogil:
    """Prefetch `x` (rows, cols) over `step_count` steps, if one of its axes is contiguous."""
    if x.col_stride != 1:
        x = transposed(x)
        rows, cols = cols, rows
    if x.row_stride == cols:
        rows, cols = 1, rows * cols
    cdef Py_ssize_t itemsize = sizeof(float)
    cdef Py_ssize_t row_bytes = cols * itemsize, row_stride = x.row_stride * itemsize
    if (<size_t>x.data | row_stride) % CACHE_LINE:
        row_bytes += CACHE_LINE - itemsize
    cdef Py_ssize_t lines_per_step = ceil_div(rows * ceil_div(row_bytes, CACHE_LINE), step_count)
    cdef Py_ssize_t row_count = rows if x.col_stride == 1 and cols else 0
    return RowPrefetcher(<char*>x.data, row_count, row_bytes, row_stride, 0, lines_per_step)


cdef inline RowPrefetcher make_amx_b_prefetcher(Gemm block, Py_ssize_t step_count) noexcept nogil:
    if not block.b_panel_stride:
        return make_amx_prefetcher(block.b, block.k, block.n, step_count)
    cdef Matrix panels = Matrix(block.b.data, block.b_panel_stride, 1)
    cdef Py_ssize_t panel_size = get_packed_b_length(block.k) * block.b.row_stride
    return make_amx_prefetcher(panels, ceil_div(block.n, 4 * TMM_SIZE), panel_size, step_count)


cdef inline void prefetch_rows(RowPrefetcher* state) noexcept nogil:
    cdef Py_ssize_t budget_bytes = state.lines_per_step * CACHE_LINE, stop, offset
    while state.remaining_rows and budget_bytes > 0:
        stop = min(state.offset + budget_bytes, state.row_bytes)
        for offset in steps(state.offset, stop, CACHE_LINE):
            prefetch(state.row + offset)
        budget_bytes -= stop - state.offset
        state.offset = round_up(stop, CACHE_LINE)
        if stop == state.row_bytes:
            state.row += state.row_stride
            state.remaining_rows -= 1
            state.offset = 0
