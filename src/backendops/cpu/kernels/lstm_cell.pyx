"""One step of an LSTM, from its gates."""

include "shared/common.pxi"
include "shared/copying.pxi"
include "shared/vector_math.pxi"
include "shared/lstm_cell.pxi"

cdef enum:
    NARROW_BLOCK_UNITS = 128


def lstm_cell(cnp.ndarray gates, cnp.ndarray cell, cnp.ndarray new_hidden, cnp.ndarray new_cell):
    cdef CellArgs args = CellArgs(
        cell.shape[1], as_matrix(gates), as_matrix(cell), as_matrix(new_hidden),
        as_matrix(new_cell), as_matrix(None), as_matrix(None)
    )
    run_parallel_ftz(
        run_cell_chunk[float], run_cell_chunk[double], cell, &args, schedule_cells(cell)
    )


def lstm_cell_grad(
    cnp.ndarray dhidden, cnp.ndarray dcell, cnp.ndarray gates, cnp.ndarray cell, cnp.ndarray dgates,
    cnp.ndarray dprevious_cell
):
    cdef CellArgs args = CellArgs(
        cell.shape[1], as_matrix(gates), as_matrix(cell), as_matrix(dhidden), as_matrix(dcell),
        as_matrix(dgates), as_matrix(dprevious_cell)
    )
    run_parallel_ftz(
        run_cell_chunk[float], run_cell_chunk[double], cell, &args, schedule_cells(cell)
    )


cdef Schedule schedule_cells(cnp.ndarray cell) noexcept:
    """Work items are (rows, vectors of hidden units), so that a few wide rows use every thread."""
    cdef Py_ssize_t vector_count = cell.shape[0] * ceil_div(
        cell.shape[1] * cnp.PyArray_ITEMSIZE(cell), VECTOR_BYTES
    )
    return make_schedule(vector_count, vector_count * <double>CELL_NANOSECONDS)


cdef void run_cell_chunk(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """A chunk is up to three rectangles: the end of a row, entire rows, and the start of a row."""
    cdef const CellArgs* args = <const CellArgs*>raw_args
    cdef Py_ssize_t row_vectors = ceil_div(args.width, lanes(type_tag)), item = chunk.start
    cdef Py_ssize_t row, first_vector, vector_count, row_count, unit_start, unit_stop
    while item < chunk.stop:
        row, first_vector = item // row_vectors, item % row_vectors
        vector_count = min(row_vectors - first_vector, chunk.stop - item)
        row_count = (chunk.stop - item) // row_vectors if vector_count == row_vectors else 1
        unit_start = first_vector * lanes(type_tag)
        unit_stop = min(unit_start + vector_count * lanes(type_tag), args.width)
        if row_count > 1 and has_narrow_rows(args, type_tag):
            run_narrow_rows(args, row, row + row_count, type_tag)
        else:
            run_rectangle(args, row, row + row_count, unit_start, unit_stop, type_tag)
        item += row_count * vector_count


cdef inline void run_rectangle(
    const CellArgs* args, Py_ssize_t row_start, Py_ssize_t row_stop, Py_ssize_t unit_start,
    Py_ssize_t unit_stop, floating type_tag
) noexcept nogil:
    if args.dgates.data:
        run_cell_grad(args[0], row_start, row_stop, unit_start, unit_stop, type_tag)
    else:
        run_cell(args[0], row_start, row_stop, unit_start, unit_stop, type_tag)


cdef void run_narrow_rows(
    const CellArgs* args, Py_ssize_t row_start, Py_ssize_t row_stop, floating type_tag
) noexcept nogil:
    """Process each block of rows as one long row, which fills its vectors."""
    cdef floating[4 * NARROW_BLOCK_UNITS] gates, dgates
    cdef Py_ssize_t n = args.width, block_rows = NARROW_BLOCK_UNITS // n, row, rows, gate
    cdef CellArgs block = args[0]
    block.width, block.gates.data = NARROW_BLOCK_UNITS, &gates[0]
    if args.dgates.data:
        block.dgates.data = &dgates[0]
    for row in steps(row_start, row_stop, block_rows):
        rows = min(block_rows, row_stop - row)
        block.previous_cell = submatrix(args.previous_cell, row, 0, type_tag)
        block.hidden = submatrix(args.hidden, row, 0, type_tag)
        block.cell = submatrix(args.cell, row, 0, type_tag)
        block.dprevious_cell = submatrix(args.dprevious_cell, row, 0, type_tag)
        for gate in range(4):
            copy_block(
                submatrix(args.gates, row, gate * n, type_tag),
                Matrix(&gates[gate * NARROW_BLOCK_UNITS], n, 1), rows, n, False, type_tag
            )
        run_rectangle(&block, 0, 1, 0, rows * n, type_tag)
        for gate in range(4 if args.dgates.data else 0):
            copy_block(
                Matrix(&dgates[gate * NARROW_BLOCK_UNITS], n, 1),
                submatrix(args.dgates, row, gate * n, type_tag), rows, n, False, type_tag
            )


cdef inline bint has_narrow_rows(const CellArgs* args, floating type_tag) noexcept nogil:
    """Whether rows end within their first few vectors, and each state's rows are adjacent."""
    return (
        args.width < 3 * lanes(type_tag) and args.width % lanes(type_tag) != 0
        and has_adjacent_rows(args.previous_cell, args.width)
        and has_adjacent_rows(args.dprevious_cell, args.width)
        and has_adjacent_rows(args.hidden, args.width) and has_adjacent_rows(args.cell, args.width)
    )


cdef inline bint has_adjacent_rows(Matrix x, Py_ssize_t width) noexcept nogil:
    return not x.data or x.row_stride == width
