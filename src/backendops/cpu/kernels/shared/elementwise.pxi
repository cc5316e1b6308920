# The driver of elementwise kernels, for operands of any layout.
#
# Axes are coalesced where every operand allows it, and the innermost two are tiled. A kernel
# receives one tile at a time. An operand whose rows are not contiguous is copied through scratch.
#
# Needs: common.pxi, axes.pxi, copying.pxi

cdef enum:
    TILE_BYTES = 8192
    NARROW_ROW_LENGTH = 48  # shorter rows are gathered, so that a tile becomes one row
    # The same, if only a broadcast row is gathered, once for all tiles.
    NARROW_BROADCAST_LENGTH = 256
    MAX_REALIGNED_LENGTH = 2048  # the same, if that allows non-temporal stores
    MIN_SPLAT_LENGTH = 48  # in shorter rows, a broadcast column is expanded
    MIN_TRANSPOSED_ROWS = 32
    SPLAT_VECTORS = 4  # a kernel may read up to this many vectors from `get_input_pointer`

cdef struct Tile:
    # The inputs, then the outputs. An input's `col_stride` is 0 if each of its rows repeats one
    # value, of which only SPLAT_VECTORS vectors are stored. Every other `col_stride` is 1.
    Matrix operands[MAX_OPERANDS]
    Py_ssize_t rows, cols
    Py_ssize_t flat_index, flat_row_stride  # the first element's index in C order, and its stride
    bint streaming  # use non-temporal stores: the outputs are aligned and exceed the cache
    const void* settings

ctypedef void (*FloatKernel)(const Tile* tile, float type_tag) noexcept nogil
ctypedef void (*DoubleKernel)(const Tile* tile, double type_tag) noexcept nogil

cdef struct LoopArgs:
    FloatKernel float_function
    DoubleKernel double_function
    const void* settings
    int input_count, operand_count
    void* data[MAX_OPERANDS]
    bint is_buffered[MAX_OPERANDS]  # whether each operand is copied through scratch
    bint is_splat[MAX_OPERANDS]  # whether its buffer holds only SPLAT_VECTORS for each row
    Py_ssize_t buffer_offsets[MAX_OPERANDS]  # in the scratch, in elements
    Scratch scratch
    bint flattens_tiles  # whether the kernel receives each tile as one row
    bint copies_directly  # whether each tile goes from the input to the output, with no kernel
    bint streaming
    Py_ssize_t tile_rows, tile_cols
    Axis cols, rows
    Axes tiles  # the column and row axes in units of tiles, then the other axes


cdef inline floating* get_input_pointer(
    const Tile* tile, int operand, Py_ssize_t col, floating type_tag
) noexcept nogil:
    return <floating*>tile.operands[operand].data + col * tile.operands[operand].col_stride


cdef inline void advance_row(Tile* tile, int operand_count, floating type_tag) noexcept nogil:
    """`tile` is the kernel's own copy, so the compiler knows that its stores cannot alias it."""
    cdef int i
    for i in range(operand_count):
        tile.operands[i].data = <floating*>tile.operands[i].data + tile.operands[i].row_stride


cdef int run_elementwise(
    FloatKernel float_function, DoubleKernel double_function, tuple operands, int input_count,
    const void* settings, double passes, bint is_copy=False
) except -1:
    """Run a kernel on `operands`: the inputs, then the outputs. `settings` is passed through."""
    cdef cnp.ndarray out = <cnp.ndarray>operands[input_count]
    cdef LoopArgs loop
    cdef int i
    loop.float_function = float_function
    loop.double_function = double_function
    loop.settings = settings
    loop.input_count, loop.operand_count = input_count, len(operands)
    cdef Py_ssize_t element_count = get_array_size(out), operand_size
    cdef double total_size = 0
    cdef bint is_flat = True  # every operand is one contiguous vector, or a scalar
    cdef cnp.ndarray x
    for i in range(loop.operand_count):
        x = <cnp.ndarray>operands[i]
        loop.data[i], operand_size = x.data, get_array_size(x)
        total_size += operand_size
        loop.is_splat[i] = operand_size != element_count
        is_flat &= operand_size in (1, element_count) and cnp.PyArray_IS_C_CONTIGUOUS(x)
    loop.streaming = total_size * cnp.PyArray_ITEMSIZE(out) >= processor.l3_cache_bytes
    for i in range(input_count):
        loop.streaming &= loop.data[i] != out.data  # an in-place output is already cached
    cdef double nanoseconds = estimate_memory_time(out, passes)
    if is_flat:
        loop.tiles.size = element_count
        memset(loop.is_buffered, 0, sizeof(loop.is_buffered))
        run_parallel(
            run_flat_chunk[float], run_flat_chunk[double], out, &loop,
            make_schedule(ceil_div(loop.tiles.size, MAX_LANES), nanoseconds)
        )
        return 0
    merge_axes(&loop.tiles, operands, out, 0, out.ndim)
    cdef bint any_transposed = choose_tiles(&loop, TILE_BYTES // cnp.PyArray_ITEMSIZE(out))
    # A copy gains from scratch only if its tile is reused, or for non-temporal stores, or because a
    # transposition writes many rows at once, which conflict in the cache unless they are adjacent.
    loop.copies_directly = (
        is_copy and (loop.is_buffered[0] or loop.is_buffered[1]) and loop.rows.strides[0] != 0
        and not (loop.streaming if loop.flattens_tiles else any_transposed)
    )
    cdef double size = 0
    cdef Py_ssize_t buffer_cols
    for i in range(loop.operand_count):
        if loop.is_buffered[i]:
            buffer_cols = SPLAT_VECTORS * MAX_LANES if loop.is_splat[i] else loop.tile_cols
            loop.buffer_offsets[i] = reserve_scratch(&size, loop.tile_rows * buffer_cols)
    cdef Schedule schedule = make_schedule(loop.tiles.size, nanoseconds)
    cdef Buffer scratch
    if size:
        scratch = new_scratch(size * cnp.PyArray_ITEMSIZE(out), schedule.thread_count)
        loop.scratch = as_scratch(scratch)
    run_parallel(run_tiled_chunk[float], run_tiled_chunk[double], out, &loop, schedule)
    return 0


cdef bint choose_tiles(LoopArgs* loop, Py_ssize_t tile_size) noexcept:
    """Set the tile shape and the buffered operands. Return True if an operand is transposed."""
    cdef Axes* axes = &loop.tiles
    while axes.ndim < 2:
        memset(&axes.dims[axes.ndim], 0, sizeof(Axis))
        axes.dims[axes.ndim].length = 1
        axes.ndim += 1
    cdef Axis* cols = &axes.dims[0]
    cdef Axis* rows = &axes.dims[1]
    cdef bint any_buffered = False
    cdef bint any_transposed = False
    cdef bint only_row_broadcasts = True
    cdef bint rows_are_adjacent = True
    # Non-temporal stores need whole cache lines, which MAX_LANES flattened rows of any length fill.
    cdef bint needs_realignment = (
        loop.streaming and cols.length % MAX_LANES != 0 and cols.length < MAX_REALIGNED_LENGTH
    )
    cdef int i, other
    for i in range(loop.operand_count):
        loop.is_buffered[i] = cols.strides[i] != 1
        loop.is_splat[i] = cols.strides[i] == 0 and cols.length >= MIN_SPLAT_LENGTH
        any_buffered |= loop.is_buffered[i]
        rows_are_adjacent &= loop.is_buffered[i] or rows.strides[i] == cols.length
        rows_are_adjacent &= needs_realignment or not loop.is_splat[i]
        only_row_broadcasts &= cols.strides[i] == 1 and rows.strides[i] in (0, cols.length)
        if cols.strides[i] in (-1, 0, 1, 2) or any_transposed:
            continue
        for other in range(1, axes.ndim):  # make the operand's contiguous axis the tiles' rows
            if axes.dims[other].strides[i] == 1:
                axes.dims[1], axes.dims[other] = axes.dims[other], axes.dims[1]
                any_transposed = True
                break
    cdef Py_ssize_t narrow_limit = NARROW_ROW_LENGTH if any_buffered else MAX_LANES
    if needs_realignment and (only_row_broadcasts or rows_are_adjacent) and not any_transposed:
        narrow_limit, tile_size = MAX_REALIGNED_LENGTH, max(tile_size, MAX_LANES * cols.length)
    elif only_row_broadcasts and rows.length * cols.length >= 4 * tile_size:
        narrow_limit = NARROW_BROADCAST_LENGTH
    elif rows_are_adjacent and not any_transposed:  # flattening then needs no extra copies
        narrow_limit = tile_size
    loop.flattens_tiles = cols.length < narrow_limit and rows.flat_stride == cols.length
    if loop.flattens_tiles:
        for i in range(loop.operand_count):
            loop.is_buffered[i] |= rows.strides[i] != cols.length
            loop.is_splat[i] = False
    cdef Py_ssize_t min_rows = (
        MIN_TRANSPOSED_ROWS if any_transposed and not loop.flattens_tiles else 1
    )
    if any_transposed and loop.streaming:  # longer contiguous runs, for the hardware prefetcher
        tile_size, min_rows = 8 * tile_size, 2 * min_rows
    min_rows = min(min_rows, rows.length)
    loop.tile_cols = min(cols.length, tile_size // min_rows // MAX_LANES * MAX_LANES)
    loop.tile_rows = min(rows.length, tile_size // loop.tile_cols)
    if loop.tile_rows > MAX_LANES and loop.tile_rows < rows.length:
        loop.tile_rows -= loop.tile_rows % MAX_LANES
    loop.cols, loop.rows = cols[0], rows[0]
    convert_axis_to_tiles(axes, cols, loop.tile_cols)
    convert_axis_to_tiles(axes, rows, loop.tile_rows)
    return any_transposed


cdef inline void convert_axis_to_tiles(Axes* axes, Axis* axis, Py_ssize_t step) noexcept:
    cdef Py_ssize_t tiles = ceil_div(axis.length, step), i
    axes.size = axes.size // axis.length * tiles
    axis.length, axis.flat_stride = tiles, axis.flat_stride * step
    for i in range(axes.operand_count):
        axis.strides[i] *= step


cdef void run_flat_chunk(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """Each work item is MAX_LANES elements, and the chunk is one tile of one row."""
    cdef const LoopArgs* loop = <const LoopArgs*>raw_args
    cdef Vec[floating] splats[MAX_OPERANDS][SPLAT_VECTORS]
    cdef Tile tile
    cdef int i, v
    tile.flat_index, tile.flat_row_stride = chunk.start * MAX_LANES, 0
    tile.rows, tile.cols = 1, min(chunk.stop * MAX_LANES, loop.tiles.size) - tile.flat_index
    for i in range(loop.operand_count):
        if not loop.is_splat[i]:
            tile.operands[i] = Matrix(<floating*>loop.data[i] + tile.flat_index, 0, 1)
            continue
        for v in range(SPLAT_VECTORS):
            splats[i][v] = splat((<floating*>loop.data[i])[0])
        tile.operands[i] = Matrix(&splats[i][0], 0, 0)
    run_kernel(loop, &tile, type_tag)
    fence_stream_stores()


cdef void run_tiled_chunk(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    cdef const LoopArgs* loop = <const LoopArgs*>raw_args
    cdef Matrix[MAX_OPERANDS] originals
    cdef void* buffered_data[MAX_OPERANDS]
    cdef floating* buffer
    cdef Py_ssize_t rows, cols, buffer_cols, previous_rows = 0, previous_cols = 0
    cdef bint is_same_shape
    cdef Cursor cursor
    cdef Tile tile
    cdef int i
    tile.flat_row_stride = loop.rows.flat_stride
    seek(&cursor, &loop.tiles, chunk.start)
    for _ in range(chunk.start, chunk.stop):
        cols = min(loop.tile_cols, loop.cols.length - cursor.index[0] * loop.tile_cols)
        rows = min(loop.tile_rows, loop.rows.length - cursor.index[1] * loop.tile_rows)
        is_same_shape = rows == previous_rows and cols == previous_cols
        previous_rows, previous_cols = rows, cols
        tile.flat_index = get_flat_index(&cursor, &loop.tiles)
        for i in range(loop.operand_count):
            tile.operands[i] = originals[i] = Matrix(
                <floating*>loop.data[i] + cursor.offsets[i], loop.rows.strides[i],
                loop.cols.strides[i]
            )
        advance(&cursor, &loop.tiles)
        if loop.copies_directly:
            copy_block(originals[0], originals[1], rows, cols, False, type_tag)
            continue
        for i in range(loop.operand_count):
            if not loop.is_buffered[i]:
                continue
            buffer = <floating*>get_thread_scratch(loop.scratch, chunk) + loop.buffer_offsets[i]
            buffer_cols = SPLAT_VECTORS * lanes(type_tag) if loop.is_splat[i] else cols
            tile.operands[i] = Matrix(buffer, buffer_cols, not loop.is_splat[i])
            # A broadcast input often repeats its previous tile.
            if i >= loop.input_count or (is_same_shape and buffered_data[i] == originals[i].data):
                continue
            buffered_data[i] = originals[i].data
            if loop.is_splat[i]:
                splat_rows(originals[i], buffer, rows)
            else:
                copy_block(originals[i], tile.operands[i], rows, cols, False, type_tag)
        tile.rows = 1 if loop.flattens_tiles else rows
        tile.cols = rows * cols if loop.flattens_tiles else cols
        run_kernel(loop, &tile, type_tag)
        for i in range(loop.input_count, loop.operand_count):
            if loop.is_buffered[i]:
                copy_block(tile.operands[i], originals[i], rows, cols, False, type_tag)
    fence_stream_stores()


cdef inline void splat_rows(Matrix column, floating* buffer, Py_ssize_t rows) noexcept nogil:
    """Store SPLAT_VECTORS vectors of each row's value."""
    cdef Py_ssize_t lane_count = lanes(<floating>0), r, v
    cdef Vec[floating] value
    for r in range(rows):
        value = splat(element_pointer(column, r, 0, <floating>0)[0])
        for v in range(SPLAT_VECTORS):
            store_all(buffer + (r * SPLAT_VECTORS + v) * lane_count, value)


cdef inline void run_kernel(const LoopArgs* loop, Tile* tile, floating type_tag) noexcept nogil:
    cdef size_t address_bits
    cdef int i
    # Non-temporal stores are slow on a partial cache line.
    cdef bint fills_lines = tile.cols * sizeof(floating) % CACHE_LINE == 0
    tile.settings = loop.settings
    tile.streaming = loop.streaming and (fills_lines or tile.cols >= 4 * MIN_STREAMED_LENGTH)
    if tile.streaming:
        for i in range(loop.input_count, loop.operand_count):
            address_bits = <size_t>tile.operands[i].data
            if tile.rows > 1:
                address_bits |= tile.operands[i].row_stride * sizeof(floating)
            tile.streaming &= address_bits % CACHE_LINE == 0 and not loop.is_buffered[i]
    if floating is float:
        loop.float_function(tile, type_tag)
    else:
        loop.double_function(tile, type_tag)
