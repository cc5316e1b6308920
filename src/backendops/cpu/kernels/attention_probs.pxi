# The arithmetic on one query block that forward and backward share: its attention probabilities,
# and the GEMMs over its key ranges.
#
# Needs: common.pxi, softmax_rows.pxi, philox.pxi, micro_tile.pxi, blocking.pxi,
# attention_blocks.pxi, attention_gemm.pxi


cdef inline void compute_scores(
    const Attention* args, const Block* block, Matrix a, OperandB b, Matrix out, Py_ssize_t k,
    double alpha, floating type_tag
) noexcept nogil:
    """out = alpha * a @ b, for `b` of shape (k, keys). `out` has the layout of `block.probs`.

    Columns that the causal mask excludes may be left unwritten.
    """
    cdef KeyRange keys
    cdef Py_ssize_t n
    for keys in block.ranges[:block.range_count]:
        # Full vectors are faster to store, and both `out` and a packed `b` are padded to them.
        n = round_up(keys.count, lanes(type_tag)) if b.panel_stride else keys.count
        run_gemm(
            a, b, BlockOffset(0, keys.key), submatrix(out, 0, keys.col, type_tag), block.rows, n, k,
            alpha, False, get_causal_bound(args, block, keys, N_STOP), type_tag
        )


cdef void compute_masked_scores(
    const Attention* args, Block* block, OperandB k_transposed, floating type_tag
) noexcept nogil:
    """block.probs = scale * q @ k.T + bias, or -inf where masked, up to `block.row_lengths`."""
    cdef Matrix q = block.operands[<int>Q]
    cdef floating* row
    cdef Py_ssize_t n, r, j
    compute_scores(args, block, q, k_transposed, block.probs, args.head_dim, args.scale, type_tag)
    if args.has_mask_or_bias:
        for j in range(block.range_count):
            add_bias(block, block.ranges[j], type_tag)
            apply_mask(block, block.ranges[j], type_tag)
    if args.window:
        apply_window(args, block, type_tag)
    for r in range(block.rows):
        row = <floating*>block.probs.data + r * block.probs.row_stride
        n = block.cols
        if args.is_causal:
            n = count_cols_before(block, get_key_stop(args, block, r))
        block.row_lengths[r] = round_up(n, lanes(type_tag))
        j = n - n % lanes(type_tag)
        if j < n:
            store_all(row + j, select_first(load_all(row + j), n - j, splat(<floating>-INFINITY)))


cdef void exponentiate_scores(Block* block, floating type_tag) noexcept nogil:
    """Set `row_max` and `row_sum`, and convert the masked scores to exp(score - row_max)."""
    cdef floating* probs = <floating*>block.probs.data
    cdef floating* row
    cdef floating shift
    cdef Py_ssize_t r
    # Each pass covers all rows, so that the dependency chains of short rows overlap.
    for r in range(block.rows):
        block.row_max[r] = find_row_max(probs + r * block.probs.row_stride, block.row_lengths[r])
    for r in range(block.rows):
        row = probs + r * block.probs.row_stride
        shift = <floating>get_shift(block.row_max[r])
        block.row_sum[r] = sum_row_exp(row, shift, row, True, block.row_lengths[r])
        clear_columns(row, block.row_lengths[r], block.cols)


cdef inline double get_shift(double row_max) noexcept nogil:
    return 0 if row_max == -INFINITY else row_max


cdef inline double invert_sum(double row_sum) noexcept nogil:
    """A fully masked row has a sum of 0, and probabilities of 0."""
    return 1 / row_sum if row_sum else 0


cdef inline void clear_columns(floating* row, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """Zero the vectors that cover `row[start:stop]`."""
    cdef Py_ssize_t j
    for j in steps(start, stop, lanes(<floating>0)):  # a call to memset would be slower
        store_all(row + j, force_register(splat(<floating>0)))


cdef inline Py_ssize_t count_cols_before(const Block* block, Py_ssize_t key) noexcept nogil:
    cdef Py_ssize_t cols = 0
    cdef KeyRange keys
    if block.range_count == 1:
        return max(min(key - block.ranges[0].key, block.cols), 0)
    for keys in block.ranges[:block.range_count]:
        if keys.key < key:
            cols = keys.col + min(key - keys.key, keys.count)
    return cols


cdef void apply_window(const Attention* args, const Block* block, floating type_tag) noexcept nogil:
    """Mask the scores before each row's last `window` keys."""
    cdef Vec[floating] masked = splat(<floating>-INFINITY)
    cdef floating* row
    cdef Py_ssize_t n, r, j
    for r in range(block.rows):
        row = element_pointer(block.probs, r, 0, type_tag)
        n = count_cols_before(block, get_key_stop(args, block, r) - args.window)
        for j in steps(0, n, lanes(type_tag)):
            store_all(row + j, select_first(masked, n - j, load_all(row + j)))


cdef void add_bias(const Block* block, KeyRange keys, floating type_tag) noexcept nogil:
    """A bias of -inf replaces the score instead of being added, as a masked score may be NaN."""
    cdef Matrix bias = block.operands[<int>BIAS], scores = block.probs
    cdef Vec[floating] masked = splat(<floating>-INFINITY), addend
    cdef const floating* bias_row
    cdef floating* row
    cdef floating value
    cdef Py_ssize_t n = keys.count, r, j
    for r in range(block.rows if bias.data else 0):
        row = element_pointer(scores, r, keys.col, type_tag)
        bias_row = element_pointer(bias, r, keys.key, type_tag)
        if bias.col_stride == 1:
            for j in steps(0, n, lanes(type_tag)):
                addend = load(bias_row + j, n - j)
                store_all(row + j, select_less(masked, addend, load_all(row + j) + addend, addend))
        else:
            for j in range(n):
                value = bias_row[j * bias.col_stride]
                row[j] = value + (row[j] if value > -INFINITY else <floating>0)


cdef void apply_mask(const Block* block, KeyRange keys, floating type_tag) noexcept nogil:
    cdef Matrix mask = block.operands[<int>MASK], scores = block.probs
    cdef Vec[floating] masked = splat(<floating>-INFINITY)
    cdef const uint8_t* flags = <uint8_t*>mask.data
    cdef floating* row
    cdef Py_ssize_t n = keys.count, start = 0, r, j
    cdef Py_ssize_t aligned_count = n - n % lanes(type_tag)
    if not flags:
        return
    if not mask.row_stride and block.rows >= lanes(type_tag):  # skip a padding mask's True prefix
        while start < aligned_count and flags[(keys.key + start) * mask.col_stride]:
            start += 1
        start -= start % lanes(type_tag)
    for r in range(block.rows):
        row = <floating*>scores.data + r * scores.row_stride + keys.col
        flags = <uint8_t*>mask.data + r * mask.row_stride + keys.key * mask.col_stride
        if mask.col_stride != 1:
            for j in range(start, n):
                row[j] = row[j] if flags[j * mask.col_stride] else <floating>-INFINITY
            continue
        for j in steps(start, aligned_count, lanes(type_tag)):
            store_all(
                row + j, select_by_flag(flags + j, lanes(type_tag), load_all(row + j), masked)
            )
        if aligned_count < n:
            j = aligned_count
            store_all(row + j, select_by_flag(flags + j, n - j, load_all(row + j), masked))


cdef void apply_block_dropout(
    const Attention* args, const Block* block, Matrix x, floating type_tag
) noexcept nogil:
    """Apply dropout in place to `x`, which has the layout of `block.probs`."""
    cdef Py_ssize_t r
    for r in range(block.rows if args.dropout.is_active else 0):
        apply_row_dropout(args, block, r, element_pointer(x, r, 0, type_tag))


cdef inline void apply_row_dropout(
    const Attention* args, const Block* block, Py_ssize_t r, floating* row
) noexcept nogil:
    cdef uint64_t row_index = block.dropout_index + r * args.dropout_row_stride
    cdef KeyRange keys
    cdef floating* x
    for keys in block.ranges[:block.range_count]:
        x, keys.count = row + keys.col, min(keys.count, block.row_lengths[r] - keys.col)
        if keys.count > 0:
            apply_dropout(args.dropout, row_index + keys.key, x, x, keys.count, False)


cdef void sum_over_keys(
    const Attention* args, const Block* block, Matrix a, OperandB b, Matrix out, Py_ssize_t n,
    double alpha, floating type_tag
) noexcept nogil:
    """out = alpha * a @ b, for `b` of shape (keys, n). `a` has the layout of `block.probs`.

    The row of `b` for a masked key may hold NaN, which must not reach `out`.
    """
    cdef bint may_be_masked = args.has_mask_or_bias or args.is_causal
    cdef floating* out_row = element_pointer(out, block.rows - 1, 0, type_tag)
    cdef Py_ssize_t r
    cdef KeyRange keys
    for keys in block.ranges[:block.range_count]:
        run_gemm(
            submatrix(a, 0, keys.col, type_tag), b, BlockOffset(keys.key, 0), out, block.rows, n,
            keys.count, alpha, keys.col > 0, get_causal_bound(args, block, keys, K_STOP), type_tag
        )
    # A non-finite element of b propagates to the last row if it does to any, so check only that.
    if block.range_count and (not may_be_masked or is_row_finite(out_row, n)):
        return
    for r in range(block.rows):
        out_row = element_pointer(out, r, 0, type_tag)
        memset(out_row, 0, n * sizeof(floating))
        for keys in block.ranges[:block.range_count]:
            add_unmasked_keys(element_pointer(a, r, keys.col, type_tag), b, keys, out_row, n, alpha)


cdef inline bint is_row_finite(floating* row, Py_ssize_t n) noexcept nogil:
    cdef Vec[floating] row_sum = splat(<floating>0)
    cdef Py_ssize_t j
    for j in steps(0, n, lanes(<floating>0)):
        row_sum = row_sum + load(row + j, n - j)
    return lane_sum(row_sum) * 0 == 0


cdef void add_unmasked_keys(
    floating* a, OperandB b, KeyRange keys, floating* out, Py_ssize_t n, double alpha
) noexcept nogil:
    """out += alpha * a @ b for one row `a`, without reading the rows of `b` where `a` is 0."""
    cdef Py_ssize_t start = 0, stop, j
    cdef floating scale
    if b.bfloat16_gemm:  # it packs keys in pairs, so it cannot skip a single key
        for start in range(keys.count):
            scale = <floating>alpha * a[start]
            for j in range(n if scale else 0):
                out[j] += scale * element_pointer(b.source, keys.key + start, j, <floating>0)[0]
        return
    for stop in range(keys.count + 1):
        if stop < keys.count and a[stop] != 0:
            continue
        if start < stop:
            run_gemm(
                Matrix(a + start, 0, 1), b, BlockOffset(keys.key + start, 0), Matrix(out, n, 1), 1,
                n, stop - start, alpha, True, CausalBound(UNBOUNDED, 0), <floating>0
            )
        start = stop + 1
