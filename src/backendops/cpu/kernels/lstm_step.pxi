# One time step of the LSTM, on a range of rows and of columns: its GEMM, and its cell.
#
# Needs: common.pxi, vector_math.pxi, layernorm.pxi, layernorm_grad.pxi, lstm_cell.pxi,
# micro_tile.pxi, blocking.pxi, gemv_dot.pxi, bfloat16_interface.pxi

cdef enum:
    FEW_ROWS_BLOCK_PANELS = 8  # per block of the weight, to amortize the block's setup
    GEMV_VECTORS = 8  # accumulators that hide the FMA latency

cdef struct LstmArgs:
    bint is_backward
    Py_ssize_t width, batch, length
    Py_ssize_t* token_offsets  # (length + 1,): each step's first token, then the token count
    Matrix gates, normed  # normed is gates, if there is no norm
    Matrix hiddens, cells  # in backward, hiddens holds their gradients
    Matrix dcell, dgates
    NormArgs norm  # its gamma is NULL if there is none
    NormGradArgs norm_grad
    Matrix weight  # the GEMM's b, unpacked
    Gemm gemm  # its b is the packed weight, if packing is profitable
    const Bfloat16Gemm* bfloat16_gemm  # NULL unless it is packed in bfloat16
    bint uses_dot_gemv
    BlockPlan plan
    Scratch scratch
    Py_ssize_t partition_count
    Py_ssize_t time  # the current step, when threads partition columns

cdef struct Step:
    # A range of rows at one time step. The last four are the index of its first row in the batch,
    # in the tokens, and in the states that it reads and writes.
    Py_ssize_t time, rows
    Py_ssize_t row, token, input_state, output_state


cdef inline Step get_step(
    const LstmArgs* args, Py_ssize_t time, Py_ssize_t row_start, Py_ssize_t row_stop
) noexcept nogil:
    """Return the rows in `row_start:row_stop` whose sequences have not ended at `time`."""
    cdef Py_ssize_t token = args.token_offsets[time] + row_start
    cdef Py_ssize_t rows = max(min(args.token_offsets[time + 1] - token, row_stop - row_start), 0)
    cdef Py_ssize_t input_state = (
        args.batch + args.token_offsets[time - 1] + row_start if time else row_start
    )
    return Step(time, rows, row_start, token, input_state, args.batch + token)


cdef inline Matrix slice_rows(Matrix x, Py_ssize_t row, floating type_tag) noexcept nogil:
    return Matrix(<floating*>x.data + row * x.row_stride, x.row_stride, 1)


cdef void run_step_gemm(
    const LstmArgs* args, Step step, Py_ssize_t start, Py_ssize_t stop, const WorkChunk* chunk,
    floating type_tag
) noexcept nogil:
    """Add columns `start:stop` of the step's GEMM to its gates, or in backward to dhiddens."""
    cdef floating* scratch = <floating*>get_thread_scratch(args.scratch, chunk)
    cdef Gemm gemm = args.gemm
    cdef BlockPlan plan = args.plan
    if not step.rows:
        return
    gemm.a = slice_rows(gemm.a, step.token if args.is_backward else step.input_state, type_tag)
    if args.is_backward:
        gemm.out = slice_rows(args.hiddens, step.input_state, type_tag)
    else:
        gemm.out = slice_rows(args.gates, step.token, type_tag)
    gemm.m = step.rows
    gemm.n = stop - start
    gemm.b = get_b_submatrix(&gemm, BlockOffset(0, start), type_tag)
    gemm.c = gemm.out = submatrix(gemm.out, 0, start, type_tag)
    if args.uses_dot_gemv:
        run_dot_gemv(&gemm, False, scratch, False)
        return
    if gemm.b_panel_stride and gemm.m == 1 and not args.bfloat16_gemm:
        run_packed_gemv(&gemm, step.time % 2, type_tag)
        if not gemm.n:
            return
    if gemm.b_panel_stride and gemm.m <= SMALL_MR and not args.bfloat16_gemm:
        plan.nc = FEW_ROWS_BLOCK_PANELS * NR_VECTORS * lanes(type_tag)
    # Reuse the panels that are still cached.
    plan.is_n_reversed = plan.is_k_innermost and step.time % 2
    if args.bfloat16_gemm:
        args.bfloat16_gemm.run_blocked_gemm(&gemm, &plan, <float*>scratch)
    else:
        run_blocked_gemm(&gemm, &plan, scratch)


cdef inline void run_packed_gemv(Gemm* gemm, bint is_reversed, floating type_tag) noexcept nogil:
    """out += a @ b for one row, in groups of micro-panels. `gemm` becomes the other columns."""
    cdef Py_ssize_t lane_count = lanes(type_tag), group_cols = GEMV_VECTORS * lane_count
    cdef Py_ssize_t cols = gemm.n - gemm.n % group_cols, panel_stride = gemm.b_panel_stride
    cdef Py_ssize_t start, col, k_start, k, v, offset
    cdef const floating* a = <floating*>gemm.a.data
    cdef const floating* b
    cdef floating* out
    cdef Vec[floating] acc[GEMV_VECTORS]
    for start in steps(0, cols, group_cols):
        col = cols - group_cols - start if is_reversed else start
        b = <floating*>get_b_submatrix(gemm, BlockOffset(0, col), type_tag).data
        out = <floating*>gemm.out.data + col
        for k_start in steps(0, gemm.k, KC):
            for v in range(GEMV_VECTORS):
                acc[v] = splat(<floating>0)
            for k in range(k_start, min(k_start + KC, gemm.k)):
                for v in range(GEMV_VECTORS):
                    offset = v // NR_VECTORS * panel_stride + v % NR_VECTORS * lane_count
                    acc[v] = mul_add(splat(<floating>a[k]), load_all(b + offset), acc[v])
                b += NR_VECTORS * lane_count
            for v in range(GEMV_VECTORS):
                store_all(out + v * lane_count, load_all(out + v * lane_count) + acc[v])
    gemm.b = get_b_submatrix(gemm, BlockOffset(0, cols), type_tag)
    gemm.c = gemm.out = submatrix(gemm.out, 0, cols, type_tag)
    gemm.n -= cols


cdef void run_step_cell(
    const LstmArgs* args, Step step, Py_ssize_t start, Py_ssize_t stop, const WorkChunk* chunk,
    floating type_tag
) noexcept nogil:
    """Run the cell for units `start:stop`. With a norm, that range must be all the units."""
    if not step.rows:
        return
    cdef Matrix gates = slice_rows(args.gates, step.token, type_tag)
    cdef CellArgs cell
    cell.width = args.width
    cell.gates = slice_rows(args.normed, step.token, type_tag)
    cell.previous_cell = slice_rows(args.cells, step.input_state, type_tag)
    cell.hidden = slice_rows(args.hiddens, step.output_state, type_tag)
    cdef NormArgs norm
    cdef NormGradArgs grad
    if not args.is_backward:
        if args.norm.gamma:
            norm = args.norm
            norm.x, norm.out = gates, cell.gates
            norm.stats += 2 * step.token
            normalize_rows(norm, 0, step.rows, type_tag)
        cell.cell = slice_rows(args.cells, step.output_state, type_tag)
        run_cell(cell, 0, step.rows, start, stop, type_tag)
        return
    cell.cell = cell.dprevious_cell = slice_rows(args.dcell, step.row, type_tag)
    cell.dgates = slice_rows(args.dgates, step.token, type_tag)
    run_cell_grad(cell, 0, step.rows, start, stop, type_tag)
    if args.norm.gamma:
        grad = args.norm_grad
        grad.x = gates
        grad.dy = cell.dgates
        grad.dx = cell.dgates
        grad.dresidual = cell.dgates
        grad.stats = args.norm.stats + 2 * step.token
        compute_norm_grad_rows(grad, chunk.index, 0, step.rows, type_tag)
