# Attention's forward pass. With few queries, the keys are split into chunks whose outputs are
# merged.
#
# Needs: common.pxi, axes.pxi, softmax_rows.pxi, prefetch.pxi, attention_blocks.pxi,
# attention_gemv.pxi, attention_gemm.pxi, attention_probs.pxi

cdef enum:
    DECODE_CHUNK_KEYS = 256
    CHUNKS_PER_FLUSH = 32  # partial outputs summed in their own dtype before being added to doubles
    MAX_ACTIVE_ROWS = 3072  # queries whose probabilities are stored at once, over all threads

cdef struct ForwardArgs:
    Py_ssize_t chunk_keys, key_chunk_count
    OperandPlan k_transposed, v
    bint uses_cache_gemv
    bint converts_cache  # from 16 bits, into float32 copies of k and v
    Py_ssize_t converted_offsets[2]  # of those copies in the scratch
    # If threads share packed operands: (heads * key_chunk_count, 2), and their data. Else NULL.
    OperandB* shared_operands
    Scratch shared_data
    # If key_chunk_count > 1, for each query and key chunk: its output, and its row_max and row_sum.
    void* partial_outputs  # (all queries, key_chunk_count, value_dim)
    double* partial_stats  # (all queries, key_chunk_count, 2)
    Attention common


cdef run_forward(ForwardArgs* args, cnp.ndarray y, floating type_tag):
    cdef Attention* common = &args.common
    cdef Py_ssize_t rows = common.group_size * common.query_count
    cdef double size = plan_key_chunks(args, type_tag)
    cdef Py_ssize_t keys = args.chunk_keys
    cdef Py_ssize_t item_count = common.heads.size * args.key_chunk_count
    cdef double nanoseconds = estimate_forward_time(common, type_tag)
    cdef int max_threads = make_schedule(1 << 30, nanoseconds).thread_count
    common.split_count = min(get_split_count(item_count, max_threads), count_blocks(common))
    # Chunks of a KV cache come from DRAM, so they take several times as long as the estimate.
    cdef double grain = 2_500 if args.key_chunk_count > 1 else 10_000
    cdef Schedule schedule = make_schedule(item_count * common.split_count, nanoseconds, grain)

    cdef double thread_bytes = (size + <double>common.block_rows * keys) * sizeof(floating)
    cdef Buffer shared_operands, _shared_data
    if (
        schedule.thread_count > 2 * item_count and args.k_transposed.packs and args.v.packs
        and thread_bytes * schedule.thread_count > MAX_REPLICATED_BYTES
    ):
        shared_operands = new_buffer(2.0 * sizeof(OperandB) * item_count)
        args.shared_operands = <OperandB*>shared_operands.data
        _shared_data = new_regions(&args.shared_data, size * sizeof(floating), item_count)
        schedule = make_schedule(2 * item_count, 0.1 * size * item_count)
        run_parallel(pack_shared_kv[float], pack_shared_kv[double], y, args, schedule)
        size = BFLOAT16_A_SIZE if common.bfloat16_gemm else 0
        set_block_rows(
            common, min(common.block_rows, max(MAX_ACTIVE_ROWS // MR // max_threads, 1) * MR)
        )
        common.split_count = min(get_split_count(item_count, max_threads), count_blocks(common))
        schedule = make_schedule(item_count * common.split_count, nanoseconds, grain)
    plan_probs(common, keys, keys, &size, type_tag)
    cdef Buffer scratch = new_scratch(size * sizeof(floating), schedule.thread_count)
    common.scratch = as_scratch(scratch)
    if args.key_chunk_count == 1:
        run_parallel(run_forward_chunk[float], run_forward_chunk[double], y, args, schedule)
        return

    _partials = allocate_partials(args, type_tag)
    run_parallel(run_forward_chunk[float], run_forward_chunk[double], y, args, schedule)
    nanoseconds = (20 + 0.1 * common.value_dim) * item_count * rows
    schedule = make_schedule(common.heads.size * rows, nanoseconds)
    run_parallel(merge_key_chunks[float], merge_key_chunks[double], y, args, schedule)


cdef inline double plan_key_chunks(ForwardArgs* args, floating type_tag) noexcept:
    """Divide the keys into chunks, and return the scratch elements for one chunk's k and v."""
    cdef Attention* common = &args.common
    cdef Py_ssize_t keys = MAX_SUM_KEYS
    cdef double size = 0
    if common.group_size * common.query_count <= MAX_DECODE_ROWS:
        keys = DECODE_CHUNK_KEYS
    keys = round_up(get_balanced_step(max(common.visible_keys, 1), keys), MAX_LANES)
    args.chunk_keys = keys
    args.key_chunk_count = max(ceil_div(common.visible_keys, keys), 1)
    cdef Matrix k = common.operands[<int>K], v = common.operands[<int>V]
    args.shared_operands = NULL
    args.uses_cache_gemv = can_use_cache_gemv(common)
    args.converts_cache = common.cache_format != FULL_PRECISION and not args.uses_cache_gemv
    if args.uses_cache_gemv:
        args.k_transposed = args.v = OperandPlan(False, 0, NULL)
        return 0
    if args.converts_cache:
        k = get_converted_layout(k, keys, common.head_dim, NULL)
        v = get_converted_layout(v, keys, common.value_dim, NULL)
        args.converted_offsets[0] = reserve_scratch(&size, <double>keys * common.head_dim)
        args.converted_offsets[1] = reserve_scratch(&size, <double>keys * common.value_dim)
    args.k_transposed = plan_operand(common, transposed(k), common.head_dim, keys, &size, type_tag)
    args.v = plan_operand(common, v, keys, common.value_dim, &size, type_tag)
    return size


cdef tuple allocate_partials(ForwardArgs* args, floating type_tag):
    """Allocate `partial_outputs` and `partial_stats`. The caller keeps the result alive."""
    cdef const Attention* common = &args.common
    cdef double row_count = <double>common.heads.size * common.group_size * common.query_count
    row_count *= args.key_chunk_count
    cdef Buffer outputs = new_buffer(row_count * common.value_dim * sizeof(floating))
    cdef Buffer stats = new_buffer(row_count * 2 * sizeof(double))
    args.partial_outputs = outputs.data
    args.partial_stats = <double*>stats.data
    return outputs, stats


cdef inline void select_key_chunk(
    const ForwardArgs* args, Py_ssize_t index, Head* head
) noexcept nogil:
    """`index` is a flat index in (KV heads, key_chunk_count)."""
    cdef const Attention* common = &args.common
    cdef Py_ssize_t start = index % args.key_chunk_count * args.chunk_keys
    select_head(common, index // args.key_chunk_count, head)
    head.first_key = start
    head.key_count = min(args.chunk_keys, head.key_count - start)
    if start:
        skip_keys(common, head.operands, start)


cdef inline OperandB prepare_kv(
    const ForwardArgs* args, const Head* head, Operand operand, floating* scratch
) noexcept nogil:
    """Return k.T or v, as `operand` is K or V."""
    cdef Matrix x = head.operands[<int>operand]
    cdef Py_ssize_t dim = args.common.value_dim if operand == V else args.common.head_dim
    cdef float* converted
    if args.converts_cache:
        converted = <float*>scratch + args.converted_offsets[operand == V]
        x = get_converted_layout(x, args.chunk_keys, dim, converted)
        if args.common.cache_format == FLOAT16:
            convert_cache[uint16_t](head.operands[<int>operand], x, head.key_count, dim, 0)
        else:
            convert_cache[int16_t](head.operands[<int>operand], x, head.key_count, dim, 0)
    if operand == K:
        x = transposed(x)
    if args.uses_cache_gemv:
        return OperandB(x, 0, NULL, NULL, x, args.common.cache_format, NO_PREFETCH)
    if operand == V:
        return prepare_operand(args.v, x, head.key_count, dim, scratch)
    return prepare_operand(args.k_transposed, x, dim, head.key_count, scratch)


cdef void pack_shared_kv(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    cdef const ForwardArgs* args = <const ForwardArgs*>raw_args
    cdef floating* data
    cdef Py_ssize_t item
    cdef Head head
    for item in range(chunk.start, chunk.stop):
        select_key_chunk(args, item // 2, &head)
        data = <floating*>get_region(args.shared_data, item // 2)
        args.shared_operands[item] = prepare_kv(args, &head, V if item % 2 else K, data)


cdef void run_forward_chunk(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """Work items are (KV heads, key_chunk_count, split_count)."""
    cdef const ForwardArgs* args = <const ForwardArgs*>raw_args
    cdef const Attention* common = &args.common
    prefetch_args(args, common)
    cdef floating* scratch = <floating*>get_thread_scratch(common.scratch, chunk)
    cdef Py_ssize_t item, kv_index, block_index
    cdef OperandB k_transposed, v
    cdef Head head
    cdef Block block
    for item in range(chunk.start, chunk.stop):
        kv_index = item // common.split_count
        select_key_chunk(args, kv_index, &head)
        if args.k_transposed.packs:
            prefetch_queries(common, head.operands[<int>Q], type_tag)
        if args.shared_operands:
            k_transposed = with_scratch(args.shared_operands[2 * kv_index], scratch)
            v = with_scratch(args.shared_operands[2 * kv_index + 1], scratch)
        else:
            k_transposed = prepare_kv(args, &head, K, scratch)
            v = prepare_kv(args, &head, V, scratch)
        for block_index in steps(
            item % common.split_count, count_blocks(common), common.split_count
        ):
            select_block(common, &head, block_index, &block, scratch)
            if args.uses_cache_gemv and has_contiguous_cache(common):
                plan_cache_prefetch(args, &head, kv_index, block_index, &k_transposed, &v)
            compute_masked_scores(common, &block, k_transposed, type_tag)
            exponentiate_scores(&block, type_tag)
            apply_block_dropout(common, &block, block.probs, type_tag)
            if args.key_chunk_count == 1:
                compute_output(common, &block, v, type_tag)
            else:
                compute_partial_output(args, &block, v, kv_index % args.key_chunk_count, type_tag)


cdef inline void prefetch_queries(
    const Attention* args, Matrix q, floating type_tag
) noexcept nogil:
    """With interleaved heads the rows of `q` are far apart, and each would miss the cache."""
    cdef Py_ssize_t r
    if q.col_stride == 1 and q.row_stride > args.head_dim:
        for r in range(min(args.query_count, <Py_ssize_t>MAX_BLOCK_ROWS)):
            prefetch_range(element_pointer(q, r, 0, type_tag), args.head_dim * sizeof(floating))


cdef inline bint has_contiguous_cache(const Attention* args) noexcept nogil:
    return (
        args.operands[<int>K].row_stride == args.operands[<int>V].row_stride == args.head_dim
        and args.head_dim == args.value_dim
    )


cdef inline void plan_cache_prefetch(
    const ForwardArgs* args, const Head* head, Py_ssize_t kv_index, Py_ssize_t block_index,
    OperandB* k_transposed, OperandB* v
) noexcept nogil:
    """A single block prefetches v and then the next chunk's k. Several divide the next chunk."""
    cdef const Attention* common = &args.common
    cdef Py_ssize_t block_count = count_blocks(common)
    cdef Py_ssize_t half_size = head.key_count * common.head_dim * common.itemsizes[<int>K] // 2
    cdef Py_ssize_t start = half_size * block_index // block_count
    cdef Py_ssize_t last_index = common.heads.size * args.key_chunk_count - 1
    cdef Head next_head
    select_key_chunk(args, min(kv_index + 1, last_index), &next_head)
    cdef const char* next_k = <char*>next_head.operands[<int>K].data + start
    cdef const char* next_v = <char*>next_head.operands[<int>V].data + start
    k_transposed.prefetch = CachePrefetch(next_k, half_size, 2 * block_count)
    v.prefetch = CachePrefetch(next_v, half_size, 2 * block_count)
    if block_count == 1:
        k_transposed.prefetch.address, v.prefetch.address = <char*>v.x.data, next_k


cdef inline void compute_output(
    const Attention* args, const Block* block, OperandB v, floating type_tag
) noexcept nogil:
    """Write the block's y and stats. Normalizing y takes less time than normalizing the probs."""
    cdef Matrix y = block.operands[<int>Y], stats = block.operands[<int>STATS]
    cdef floating* row
    cdef Py_ssize_t r
    sum_over_keys(args, block, block.probs, v, y, args.value_dim, 1, type_tag)
    for r in range(block.rows):
        row = element_pointer(y, r, 0, type_tag)
        scale_row(row, <floating>invert_sum(block.row_sum[r]), args.value_dim)
        store_stats(element_pointer(stats, r, 0, type_tag), block.row_max[r], block.row_sum[r])


cdef inline void store_stats(floating* stats, double row_max, double row_sum) noexcept nogil:
    if stats:
        stats[0], stats[1] = <floating>get_shift(row_max), <floating>row_sum


cdef inline void compute_partial_output(
    const ForwardArgs* args, const Block* block, OperandB v, Py_ssize_t key_chunk, floating type_tag
) noexcept nogil:
    """Write the block's rows of `partial_outputs`, not normalized, and of `partial_stats`."""
    cdef Py_ssize_t index = block.first_row * args.key_chunk_count + key_chunk
    cdef Py_ssize_t n = args.common.value_dim, r
    cdef Matrix y = Matrix(<floating*>args.partial_outputs + index * n, args.key_chunk_count * n, 1)
    cdef double* stats
    for r in range(block.rows):
        stats = args.partial_stats + 2 * (index + r * args.key_chunk_count)
        stats[0], stats[1] = block.row_max[r], block.row_sum[r]
    sum_over_keys(&args.common, block, block.probs, v, y, n, 1, type_tag)


cdef void merge_key_chunks(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """Work items are (KV heads, group_size, query_count)."""
    cdef const ForwardArgs* args = <const ForwardArgs*>raw_args
    cdef const Attention* common = &args.common
    cdef Py_ssize_t rows = common.group_size * common.query_count, item, row, index
    cdef Head head
    for item in range(chunk.start, chunk.stop):
        row = item % rows
        if row == 0 or item == chunk.start:
            select_head(common, item // rows, &head)
        index = (head.index * rows + row) * args.key_chunk_count
        merge_row(
            args, <floating*>args.partial_outputs + index * common.value_dim,
            args.partial_stats + 2 * index, get_query_row(common, &head, Y, row, type_tag),
            get_query_row(common, &head, STATS, row, type_tag)
        )


cdef inline floating* get_query_row(
    const Attention* args, const Head* head, int operand, Py_ssize_t row, floating type_tag
) noexcept nogil:
    """`row` is a flat index in (group_size, query_count). Return NULL for an absent operand."""
    cdef Matrix x = offset_matrix(
        head.operands[operand], row // args.query_count * args.group_strides[operand], type_tag
    )
    return element_pointer(x, row % args.query_count, 0, type_tag)


cdef inline void merge_row(
    const ForwardArgs* args, const floating* outputs, double* partial_stats, floating* y,
    floating* stats
) noexcept nogil:
    """Normalize and sum one query's partial outputs. Each chunk's row_max becomes its weight."""
    cdef Py_ssize_t chunk_count = args.key_chunk_count, n = args.common.value_dim, start, i, j
    cdef double row_max = -INFINITY, row_sum = 0
    cdef double[MAX_LANES] accumulators
    cdef Vec[floating] weight, block_sum
    for i in range(chunk_count):
        row_max = max(row_max, partial_stats[2 * i])
    for i in range(chunk_count):
        partial_stats[2 * i] = exp(partial_stats[2 * i] - get_shift(row_max))
        row_sum += partial_stats[2 * i] * partial_stats[2 * i + 1]
    store_stats(stats, row_max, row_sum)
    cdef double inverse_sum = invert_sum(row_sum)
    for j in steps(0, n, lanes(<floating>0)):
        memset(accumulators, 0, sizeof(accumulators))
        for start in steps(0, chunk_count, CHUNKS_PER_FLUSH):
            block_sum = splat(<floating>0)
            for i in range(start, min(start + CHUNKS_PER_FLUSH, chunk_count)):
                weight = splat(<floating>partial_stats[2 * i])
                block_sum = mul_add(load(outputs + i * n + j, n - j), weight, block_sum)
            if chunk_count > CHUNKS_PER_FLUSH:
                add_to_doubles(accumulators, block_sum)
        store(y + j, block_sum * <floating>inverse_sum, n - j)
        for i in range(min(lanes(<floating>0), n - j) if chunk_count > CHUNKS_PER_FLUSH else 0):
            y[j + i] = <floating>(accumulators[i] * inverse_sum)
