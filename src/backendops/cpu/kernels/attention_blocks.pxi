# Attention's arguments, and their partition into KV heads, query blocks and key ranges.
#
# A block of queries processes only the key ranges that are unmasked for at least one of them. The
# columns of its probabilities are those ranges, concatenated with no gaps.
#
# Needs: common.pxi, axes.pxi, philox.pxi, prefetch.pxi, micro_tile.pxi, blocking.pxi,
# bfloat16_interface.pxi

cdef extern from *:
    """
    constexpr int GEMV_MR = REGISTER_COUNT > 16 ? 4 : 3;
    """
    enum:
        GEMV_MR  # a tile of attention_gemv.pxi is GEMV_MR x 4 accumulators

cdef enum:
    MAX_GEMV_ROWS = 24  # queries per KV head; with more, packing k is faster
    MAX_BLOCK_ROWS = 96  # queries per block
    MAX_DECODE_ROWS = 32  # queries per KV head, up to which forward splits keys into small chunks
    MAX_SUM_KEYS = 128 * KC  # keys per accumulator, which bounds its rounding error
    # When more than two threads split a head, private copies of its buffers are faster than shared
    # ones but multiply the memory. They are used only up to this total.
    MAX_REPLICATED_BYTES = 16 << 20

cdef enum Operand:
    Q, K, V, MASK, BIAS, STATS, Y, DY, DQ, DK, DV, DBIAS  # STATS and backward's Y are optional

cdef enum CacheFormat:  # of the elements of K and V
    NO_CACHE_FORMAT, FULL_PRECISION, FLOAT16, BFLOAT16

cdef struct Attention:
    Matrix operands[MAX_OPERANDS]  # the last two axes, such as (query_count, head_dim) for Q
    Py_ssize_t itemsizes[MAX_OPERANDS]  # in bytes
    CacheFormat cache_format
    Py_ssize_t group_strides[MAX_OPERANDS]  # between the query heads of one KV head, in elements
    Py_ssize_t group_size, query_count, key_count, head_dim, value_dim
    Py_ssize_t visible_keys  # the causal mask excludes later keys for every query
    Py_ssize_t offset
    Py_ssize_t window  # keys that a causal query attends to, or 0 for no limit
    Py_ssize_t row_step  # positions between a block's rows: 1, or 0 after `swap_heads_and_queries`
    bint is_causal, has_mask_or_bias
    double scale
    DropoutState dropout
    # Flat indices of the scores: the first, and the strides of KV heads, query heads and queries.
    uint64_t dropout_start, dropout_head_stride, dropout_group_stride, dropout_row_stride
    const Bfloat16Gemm* bfloat16_gemm  # NULL unless GEMMs may run in bfloat16
    Py_ssize_t block_rows, blocks_per_head  # per query head
    Py_ssize_t split_count  # work items that take one KV head's query blocks round-robin
    Py_ssize_t probs_row_stride
    Scratch scratch
    Py_ssize_t probs_offset, ranges_offset  # in the scratch, in elements
    Axes heads  # the batch axes and KV heads. Last, as most of it is unused

cdef struct Head:
    # One KV head, or a chunk of its keys. Per-query operands point at its first query head.
    Matrix operands[MAX_OPERANDS]
    Py_ssize_t index, first_key, key_count

cdef struct KeyRange:
    Py_ssize_t key, count, col  # `count` keys from `key`, at column `col` of the probabilities

cdef struct Block:
    Matrix operands[MAX_OPERANDS]  # starting at the block's first query
    Py_ssize_t first_row  # the flat index of that query in (batch, heads, queries)
    uint64_t dropout_index  # of that query's score for the head's first key
    Py_ssize_t rows
    Py_ssize_t diagonal  # the last key that the causal mask allows for the first query
    KeyRange* ranges
    Py_ssize_t range_count, cols
    Matrix probs  # (rows, cols): the scores, and then the probabilities
    Py_ssize_t row_lengths[MAX_BLOCK_ROWS]  # after the causal mask, rounded up to vectors
    double row_max[MAX_BLOCK_ROWS]
    double row_sum[MAX_BLOCK_ROWS]  # of exp(score - row_max); 0 for a fully masked row
    double row_dots[MAX_BLOCK_ROWS]  # of dy and y, in backward with STATS


cdef inline bint is_per_key(int operand) noexcept nogil:
    return operand in (K, V, DK, DV)


cdef inline bint is_backward(const Attention* args) noexcept nogil:
    return args.heads.operand_count > DY


cdef read_operands(Attention* args, tuple operands, settings, bint selects_row):
    """Fill `args` from `operands`, or with `selects_row` from index 0 of their first axis.

    `set_lengths` completes it.
    """
    cdef cnp.ndarray q = operands[<int>Q], v = operands[<int>V], x
    cdef bint has_heads = q.ndim - selects_row > 2
    cdef Py_ssize_t kv_heads = get_axis_length(v, 3) if has_heads else 1, head_stride
    cdef int i
    merge_axes(&args.heads, operands, q, selects_row, q.ndim - 3)
    cdef Axis* head_axis = add_innermost_axis(&args.heads, kv_heads)
    args.group_size = get_axis_length(q, 3) // kv_heads if has_heads else 1
    args.query_count, args.head_dim = get_axis_length(q, 2), get_axis_length(q, 1)
    args.key_count, args.value_dim = get_axis_length(v, 2), get_axis_length(v, 1)
    _, args.is_causal, args.scale, dropout = <tuple>settings
    args.has_mask_or_bias = operands[<int>MASK] is not None or operands[<int>BIAS] is not None
    args.dropout = read_dropout_state(dropout)
    args.dropout_start, args.dropout_row_stride = 0, args.key_count
    args.dropout_group_stride = args.query_count * args.dropout_row_stride
    args.dropout_head_stride = args.group_size * args.dropout_group_stride
    args.row_step = 1
    args.cache_format = get_cache_format(<cnp.ndarray>operands[<int>K])
    for i in range(len(operands)):
        x = <cnp.ndarray>operands[i]
        head_stride = 0 if x is None else get_axis_stride(x, 3)
        args.operands[i] = as_matrix(x)
        args.itemsizes[i] = 0 if x is None else cnp.PyArray_ITEMSIZE(x)
        args.group_strides[i] = 0 if is_per_key(i) else head_stride
        head_axis.strides[i] = head_stride if is_per_key(i) else head_stride * args.group_size


cdef inline CacheFormat get_cache_format(cnp.ndarray k) noexcept:
    if cnp.PyArray_TYPE(k) == cnp.NPY_UINT16:
        return BFLOAT16
    return FLOAT16 if cnp.PyArray_TYPE(k) == cnp.NPY_FLOAT16 else FULL_PRECISION


cdef inline void skip_queries(
    const Attention* args, Matrix* operands, Py_ssize_t count
) noexcept nogil:
    cdef int i
    for i in range(args.heads.operand_count):
        if not is_per_key(i):
            offset_operand(args, operands, i, count * operands[i].row_stride)


cdef inline void skip_keys(
    const Attention* args, Matrix* operands, Py_ssize_t count
) noexcept nogil:
    cdef int i
    for i in range(args.heads.operand_count):
        if is_per_key(i):
            offset_operand(args, operands, i, count * operands[i].row_stride)
        elif i in (MASK, BIAS, DBIAS):
            offset_operand(args, operands, i, count * operands[i].col_stride)


cdef void set_lengths(
    Attention* args, Py_ssize_t query_count, Py_ssize_t key_count, Py_ssize_t offset
) noexcept:
    """Restrict `args` to its first queries and keys, and divide the queries into blocks."""
    cdef Py_ssize_t skipped_keys = max(offset + 1 - args.window, 0)
    if args.window and not is_backward(args):  # backward must write zeros for these keys
        skip_keys(args, args.operands, skipped_keys)
        args.dropout_start += skipped_keys
        key_count, offset = key_count - skipped_keys, offset - skipped_keys
    if offset + query_count <= args.window:
        args.window = 0
    args.query_count, args.key_count, args.offset = query_count, key_count, offset
    args.visible_keys = key_count
    if args.is_causal:
        args.visible_keys = max(min(key_count, offset + query_count), 0)
    if query_count == 1 and not args.window:
        args.is_causal = False
    if query_count == 1 or (not is_backward(args) and has_fewer_tiles_by_query(args)):
        swap_heads_and_queries(args)
    # Small blocks skip more of a mask and balance the threads; large ones make fewer passes over
    # the keys. The float GEMM skips the causal mask within a block too.
    cdef Py_ssize_t row_keys = args.window or args.visible_keys
    cdef bint skips_by_block = (
        has_masked_corner(args) or args.window or (args.is_causal and args.bfloat16_gemm)
    )
    if skips_by_block and row_keys <= 2048:
        set_block_rows(args, 32 if row_keys <= 256 else 48)
    elif args.is_causal and row_keys <= 256:
        set_block_rows(args, 48)
    else:
        set_block_rows(args, MAX_BLOCK_ROWS)


cdef inline bint has_masked_corner(const Attention* args) noexcept:
    """Whether the first head's mask or bias seems to be triangular or banded."""
    return args.has_mask_or_bias and args.visible_keys and (
        is_masked_by_query(args, 0, args.visible_keys - 1)
        or is_masked_by_query(args, args.query_count - 1, 0)
    )


cdef bint is_masked_by_query(const Attention* args, Py_ssize_t query, Py_ssize_t key) noexcept:
    """Whether a mask or a bias that varies with the query masks this score of the first head."""
    cdef Matrix mask = args.operands[<int>MASK], bias = args.operands[<int>BIAS]
    cdef Py_ssize_t mask_index = query * mask.row_stride + key * mask.col_stride
    if mask.row_stride and not (<const uint8_t*>mask.data)[mask_index]:
        return True
    if not bias.row_stride:
        return False
    if args.itemsizes[<int>BIAS] == sizeof(float):
        return element_pointer(bias, query, key, <float>0)[0] == -INFINITY
    return element_pointer(bias, query, key, 0.0)[0] == -INFINITY


cdef inline bint can_use_cache_gemv(const Attention* args) noexcept:
    """Whether forward runs the kernels of attention_gemv.pxi."""
    return (
        args.group_size * args.query_count <= MAX_GEMV_ROWS and args.query_count <= 2 * MR
        and args.itemsizes[<int>Q] == sizeof(float) and args.operands[<int>Q].col_stride == 1
        and args.operands[<int>K].col_stride == 1 and lanes(<float>0) <= args.head_dim <= KC
        and args.operands[<int>V].col_stride == 1 and lanes(<float>0) <= args.value_dim
    )


cdef inline bint has_fewer_tiles_by_query(const Attention* args) noexcept:
    """Whether a few queries fill the GEMV's tiles better with a block for each query."""
    cdef Py_ssize_t heads = args.group_size, queries = args.query_count
    return (
        can_use_cache_gemv(args)
        and queries * ceil_div(heads, GEMV_MR) < heads * ceil_div(queries, GEMV_MR)
    )


cdef inline void swap_heads_and_queries(Attention* args) noexcept:
    """Make the rows of a block the group's query heads, all at one position."""
    cdef int i
    for i in range(args.heads.operand_count):
        if not is_per_key(i):
            swap(args.operands[i].row_stride, args.group_strides[i])
    swap(args.query_count, args.group_size)
    swap(args.dropout_row_stride, args.dropout_group_stride)
    args.row_step = 0


cdef inline void set_block_rows(Attention* args, Py_ssize_t max_rows) noexcept:
    args.block_rows = min(max_rows, args.query_count)
    args.blocks_per_head = ceil_div(args.query_count, args.block_rows)


cdef inline Py_ssize_t count_blocks(const Attention* args) noexcept nogil:
    """Return the number of query blocks that read one KV head."""
    return args.group_size * args.blocks_per_head


cdef inline Py_ssize_t get_max_block_keys(const Attention* args, floating type_tag) noexcept:
    """Return an upper bound on `Block.cols`."""
    if not args.window:
        return args.visible_keys
    return min(args.visible_keys, args.window + args.block_rows + NR_VECTORS * lanes(type_tag))


cdef inline double estimate_forward_time(const Attention* args, floating type_tag) noexcept:
    """Return nanoseconds on one core."""
    cdef Py_ssize_t keys = get_max_block_keys(args, type_tag)
    cdef double row_fmas = keys * (args.head_dim + args.value_dim + 40.0)
    cdef double row_time = row_fmas / lanes(type_tag) / <double>FMAS_PER_NANOSECOND + 10
    cdef double rows = args.group_size * args.query_count
    return args.heads.size * ((rows + min(rows, 4.0)) * row_time + 100.0 * count_blocks(args))


cdef inline void plan_probs(
    Attention* args, Py_ssize_t max_keys, Py_ssize_t max_cols, double* size, floating type_tag
) noexcept:
    """Reserve scratch for the key ranges of one block, and `max_cols` of its probabilities."""
    if args.window:
        max_keys = min(max_keys, get_max_block_keys(args, type_tag))
    cdef double max_ranges = max_keys // (NR_VECTORS * lanes(type_tag)) // 2 + 1
    # An odd multiple of MAX_LANES spreads the rows over the cache sets.
    args.probs_row_stride = round_up(min(max_keys, max_cols), 2 * MAX_LANES) + MAX_LANES
    args.probs_offset = reserve_scratch(size, <double>args.block_rows * args.probs_row_stride)
    args.ranges_offset = reserve_scratch(size, max_ranges * sizeof(KeyRange) / sizeof(floating))


cdef inline void prefetch_args(const void* args, const Attention* common) noexcept nogil:
    """Another core wrote `args`, and a small call would miss on each cache line in sequence."""
    prefetch_range(args, <const char*>&common.heads.dims[2] - <const char*>args)


cdef inline void offset_operand(
    const Attention* args, Matrix* operands, int operand, Py_ssize_t element_count
) noexcept nogil:
    cdef Matrix* x = &operands[operand]
    if x.data:
        x.data = <char*>x.data + element_count * args.itemsizes[operand]


cdef inline void select_head(const Attention* args, Py_ssize_t index, Head* head) noexcept nogil:
    cdef Cursor cursor
    cdef int i
    seek(&cursor, &args.heads, index)
    head.index = get_flat_index(&cursor, &args.heads)
    head.first_key, head.key_count = 0, args.visible_keys
    for i in range(args.heads.operand_count):
        head.operands[i] = args.operands[i]
        offset_operand(args, head.operands, i, cursor.offsets[i])


cdef inline Py_ssize_t get_key_stop(
    const Attention* args, const Block* block, Py_ssize_t row
) noexcept nogil:
    """Return the first key that the causal mask excludes for `row` of the block."""
    return block.diagonal + row * args.row_step + 1


cdef inline void select_block(
    const Attention* args, const Head* head, Py_ssize_t index, Block* block, floating* scratch
) noexcept nogil:
    """Set `block` to query block `index` of `head`, where `index < count_blocks(args)`."""
    cdef Py_ssize_t query_head = index // args.blocks_per_head
    cdef Py_ssize_t query = index % args.blocks_per_head * args.block_rows
    cdef Py_ssize_t offset, key_start = 0, key_stop = head.key_count
    cdef int i
    for i in range(args.heads.operand_count):
        block.operands[i] = head.operands[i]
        if index and not is_per_key(i):
            offset = query_head * args.group_strides[i] + query * args.operands[i].row_stride
            offset_operand(args, block.operands, i, offset)
    block.first_row = (head.index * args.group_size + query_head) * args.query_count + query
    block.dropout_index = (
        args.dropout_start + head.index * args.dropout_head_stride + head.first_key
        + query_head * args.dropout_group_stride + query * args.dropout_row_stride
    )
    block.rows = min(args.block_rows, args.query_count - query)
    block.diagonal = args.offset + (query if args.row_step else query_head) - head.first_key
    block.probs = Matrix(scratch + args.probs_offset, args.probs_row_stride, 1)
    block.ranges = <KeyRange*>(scratch + args.ranges_offset)
    if args.is_causal:
        key_stop = min(key_stop, get_key_stop(args, block, block.rows - 1))
    if args.window:  # a range starts at a panel of packed keys
        key_start = max(block.diagonal + 1 - args.window, 0)
        key_start -= key_start % (NR_VECTORS * lanes(<floating>0))
    block.ranges[0] = KeyRange(key_start, key_stop - key_start, 0)
    block.range_count = key_stop > key_start
    block.cols = max(key_stop - key_start, 0)
    if args.has_mask_or_bias:
        skip_masked_keys(block, key_start, key_stop, <floating>0)


cdef void skip_masked_keys(
    Block* block, Py_ssize_t key_start, Py_ssize_t key_stop, floating type_tag
) noexcept nogil:
    """Build `block.ranges`. Each starts at a panel of packed keys; the last ends at any vector."""
    cdef Py_ssize_t panel_width = NR_VECTORS * lanes(type_tag), key, count
    cdef KeyRange* last = NULL
    block.range_count = block.cols = 0
    for key in steps(key_start, key_stop, panel_width):
        count = min(panel_width, key_stop - key)
        if are_keys_masked(block, key, count, type_tag):
            continue
        if not last or last.key + last.count < key:
            last = &block.ranges[block.range_count]
            last[0] = KeyRange(key, 0, block.cols)
            block.range_count += 1
        last.count += count
        block.cols += count
    while last and last.count > lanes(type_tag):
        count = (last.count - 1) % lanes(type_tag) + 1
        if not are_keys_masked(block, last.key + last.count - count, count, type_tag):
            break
        last.count -= count
        block.cols -= count


cdef bint are_keys_masked(
    const Block* block, Py_ssize_t key, Py_ssize_t count, floating type_tag
) noexcept nogil:
    """Return True if the mask alone, or the bias alone, masks these keys for the whole block."""
    cdef Matrix mask = block.operands[<int>MASK], bias = block.operands[<int>BIAS]
    cdef const uint8_t* mask_row
    cdef const floating* bias_row
    cdef uint8_t mask_allows = mask.data == NULL
    cdef int bias_allows = bias.data == NULL
    cdef Py_ssize_t r, j
    for r in range(block.rows if mask.row_stride else 1):
        if mask_allows:
            break
        mask_row = <uint8_t*>mask.data + r * mask.row_stride + key * mask.col_stride
        for j in range(count):
            mask_allows |= mask_row[j * mask.col_stride]
    for r in range(block.rows if bias.row_stride else 1):
        if bias_allows or not mask_allows:
            break
        bias_row = element_pointer(bias, r, key, type_tag)
        for j in range(count):
            bias_allows |= bias_row[j * bias.col_stride] != <floating>-INFINITY
    return not (mask_allows and bias_allows)


cdef Buffer new_regions(Scratch* regions, double region_bytes, Py_ssize_t region_count):
    """Allocate equal regions, aligned to cache lines. The caller keeps the result alive."""
    cdef Buffer buffer = new_buffer((region_bytes + <double>CACHE_LINE) * region_count)
    regions[0] = Scratch(buffer.data, round_up(<Py_ssize_t>region_bytes, CACHE_LINE))
    return buffer


cdef inline void* get_region(Scratch regions, Py_ssize_t index) noexcept nogil:
    return regions.start + index * regions.stride
