# Converts the micro-panels of a matrix to those of its transpose, one small block at a time.
#
# The including module defines `unpack_row`, which converts one row of a micro-panel to floats.
#
# Needs: common.pxi, micro_tile.pxi, partition.pxi, a format such as format_float.pxi

cdef enum:
    UNPACKED_COLS = 64  # of a block: a multiple of K_GROUP and of NR

cdef struct TransposeArgs:
    Py_ssize_t k, n  # the shape of the source matrix
    const void* source
    void* destination
    Scratch scratch


cdef cnp.ndarray transpose_packed_matrix(
    cnp.ndarray panels, Py_ssize_t k, Py_ssize_t n, floating type_tag
):
    """Return the micro-panels of b.T, given the `panels` of b (k, n)."""
    cdef cnp.ndarray result = new_panels(n, k, type_tag)
    cdef Schedule schedule = make_schedule(result.shape[0], 0.5 * k * n)
    cdef double block_bytes = result.shape[2] * <Py_ssize_t>UNPACKED_COLS * sizeof(floating)
    cdef Buffer scratch = new_scratch(block_bytes, schedule.thread_count)
    cdef TransposeArgs args = TransposeArgs(k, n, panels.data, result.data, as_scratch(scratch))
    if floating is float:
        run_parallel(transpose_blocks[float], NULL, result, &args, schedule)
    else:
        run_parallel(NULL, transpose_blocks[double], result, &args, schedule)
    return result


cdef void transpose_blocks(
    const void* context, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """An item is one micro-panel of the result, which holds `height` rows of the source."""
    cdef const TransposeArgs* args = <const TransposeArgs*>context
    cdef floating* block = <floating*>get_thread_scratch(args.scratch, chunk)
    cdef Py_ssize_t width = get_panel_width(args.n, type_tag)
    cdef Py_ssize_t height = get_panel_width(args.k, type_tag)
    cdef Py_ssize_t first_row, rows, first_col, cols, row, col
    cdef const floating* panel
    cdef floating* destination
    for first_row in steps(chunk.start * height, chunk.stop * height, height):
        rows = min(height, args.k - first_row)
        memset(block, 0, height * <Py_ssize_t>UNPACKED_COLS * sizeof(floating))
        destination = <floating*>args.destination + first_row * get_packed_b_length(args.n)
        for first_col in steps(0, args.n, UNPACKED_COLS):
            cols = min(args.n - first_col, <Py_ssize_t>UNPACKED_COLS)
            for col in steps(0, cols, width):
                panel = <const floating*>args.source
                panel += (first_col + col) * get_packed_b_length(args.k)
                for row in range(rows):
                    unpack_row(
                        panel, width, first_row + row, min(width, cols - col),
                        block + row * <Py_ssize_t>UNPACKED_COLS + col
                    )
            pack_b(Matrix(block, 1, UNPACKED_COLS), destination, cols, height)
            destination += get_packed_b_length(UNPACKED_COLS) * height
