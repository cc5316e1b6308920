"""Elementwise copies, addition, multiplication and division."""

include "shared/common.pxi"
include "shared/axes.pxi"
include "shared/copying.pxi"
include "shared/elementwise.pxi"

cdef enum Operation:
    CLEAR, COPY, ADD, MUL, DIVIDE, MUL_GRAD, MUL_MUL_ADD, MUL_MUL_ADD_GRAD


def clear(out):
    run_op(CLEAR, (out,), 1)


def copy(cnp.ndarray x, cnp.ndarray out):
    cdef Py_ssize_t rows = get_axis_length(out, 2), cols = get_axis_length(out, 1)
    if out.ndim > 2 or rows * cols * cnp.PyArray_ITEMSIZE(out) > 2 * TILE_BYTES:
        run_op(COPY, (x, out), LIGHT_PASSES)
    elif is_float64(out):  # planning tiles would take longer than the copy
        copy_any_layout(as_matrix(x), as_matrix(out), rows, cols, <double>0)
    else:
        copy_any_layout(as_matrix(x), as_matrix(out), rows, cols, <float>0)


def add(a, b, out):
    run_op(ADD, (a, b, out), LIGHT_PASSES)


def mul(a, b, out):
    run_op(MUL, (a, b, out), LIGHT_PASSES)


def divide(a, b, out):
    run_op(DIVIDE, (a, b, out), LIGHT_PASSES)


def mul_grad(dy, a, b, da, db):
    run_op(MUL_GRAD, (dy, a, b, da, db), LIGHT_PASSES)


def mul_mul_add(a, b, c, d, out):
    run_op(MUL_MUL_ADD, (a, b, c, d, out), HEAVY_PASSES)


def mul_mul_add_grad(dy, a, b, c, d, da, db, dc, dd):
    run_op(MUL_MUL_ADD_GRAD, (dy, a, b, c, d, da, db, dc, dd), HEAVY_PASSES)


cdef int run_op(Operation operation, tuple operands, double passes) except -1:
    return run_elementwise(
        dispatch_operation[float], dispatch_operation[double], operands,
        len(operands) - get_output_count(operation), &operation, passes, operation == COPY
    )


cdef void dispatch_operation(const Tile* tile, floating type_tag) noexcept nogil:
    """Each branch inlines a specialized loop."""
    cdef Operation operation = (<const Operation*>tile.settings)[0]
    cdef Py_ssize_t r
    if operation == CLEAR:
        for r in range(tile.rows):
            memset(
                element_pointer(tile.operands[0], r, 0, type_tag), 0, tile.cols * sizeof(floating)
            )
    elif operation == COPY:
        run_specialized(COPY, 2, tile[0], type_tag)
    elif operation == ADD:
        run_specialized(ADD, 3, tile[0], type_tag)
    elif operation == MUL:
        run_specialized(MUL, 3, tile[0], type_tag)
    elif operation == DIVIDE:
        run_specialized(DIVIDE, 3, tile[0], type_tag)
    elif operation == MUL_GRAD:
        run_specialized(MUL_GRAD, 5, tile[0], type_tag)
    elif operation == MUL_MUL_ADD:
        run_specialized(MUL_MUL_ADD, 5, tile[0], type_tag)
    else:
        run_specialized(MUL_MUL_ADD_GRAD, 9, tile[0], type_tag)


cdef inline void run_specialized(
    Operation operation, int operand_count, Tile tile, floating type_tag
) noexcept nogil:
    cdef Py_ssize_t lane_count = lanes(type_tag), j
    cdef Py_ssize_t unrolled_count = tile.cols - tile.cols % (SPLAT_VECTORS * lane_count)
    if not unrolled_count:
        for _ in range(tile.rows):
            compute_row_tail(operation, operand_count, &tile, 0, type_tag)
            advance_row(&tile, operand_count, type_tag)
        return
    for _ in range(tile.rows):
        for j in steps(0, unrolled_count, SPLAT_VECTORS * lane_count):
            if tile.streaming:
                compute_unrolled(operation, operand_count, &tile, j, True, type_tag)
            else:
                compute_unrolled(operation, operand_count, &tile, j, False, type_tag)
        compute_row_tail(operation, operand_count, &tile, unrolled_count, type_tag)
        advance_row(&tile, operand_count, type_tag)


cdef inline void compute_unrolled(
    Operation operation, int operand_count, const Tile* tile, Py_ssize_t col, bint streaming,
    floating type_tag
) noexcept nogil:
    cdef int vector_count = SPLAT_VECTORS // 2 if get_output_count(operation) > 2 else SPLAT_VECTORS
    cdef int i
    for i in range(SPLAT_VECTORS // vector_count):
        compute_vectors(
            operation, operand_count, tile, col, i * vector_count * lanes(type_tag), vector_count,
            lanes(type_tag), streaming, type_tag
        )


cdef inline void compute_row_tail(
    Operation operation, int operand_count, const Tile* tile, Py_ssize_t col, floating type_tag
) noexcept nogil:
    """Compute the fewer than SPLAT_VECTORS full vectors from `col` on, and the partial one."""
    cdef Py_ssize_t lane_count = lanes(type_tag), offset
    cdef Py_ssize_t remainder = (tile.cols - col) & (lane_count - 1)
    cdef Py_ssize_t stop = tile.cols - col - remainder
    for offset in steps(0, stop, lane_count):
        compute_vectors(operation, operand_count, tile, col, offset, 1, lane_count, False, type_tag)
    if remainder:
        compute_vectors(operation, operand_count, tile, col, stop, 1, remainder, False, type_tag)


cdef inline void compute_vectors(
    Operation operation, int operand_count, const Tile* tile, Py_ssize_t col, Py_ssize_t offset,
    int vector_count, Py_ssize_t count, bint streaming, floating type_tag
) noexcept nogil:
    """Compute `vector_count` vectors of `count` elements from column `col + offset` on.

    They must end within SPLAT_VECTORS vectors of `col`. Every load precedes every store, because a
    load waits for an earlier store to the same offset in another page (4K aliasing).
    """
    cdef int output_count = get_output_count(operation), i, v
    cdef int input_count = operand_count - output_count
    cdef Py_ssize_t lane_count = lanes(type_tag)
    cdef Vec[floating] x[5]
    cdef Vec[floating] y[4][SPLAT_VECTORS]
    for v in range(vector_count):
        for i in range(input_count):
            x[i] = load(get_input_pointer(tile, i, col, type_tag) + offset + v * lane_count, count)
        for i in range(output_count):
            y[i][v] = compute_output(operation, &x[0], i, type_tag)
    for i in range(output_count):
        for v in range(vector_count):
            store_or_stream(
                <floating*>tile.operands[input_count + i].data + col + offset + v * lane_count,
                y[i][v], count, streaming
            )


cdef inline int get_output_count(Operation operation) noexcept nogil:
    return 4 if operation == MUL_MUL_ADD_GRAD else 2 if operation == MUL_GRAD else 1


cdef inline Vec[floating] compute_output(
    Operation operation, Vec[floating]* x, int output_index, floating type_tag
) noexcept nogil:
    if operation == COPY:
        return x[0]
    if operation == ADD:
        return x[0] + x[1]
    if operation == MUL:
        return x[0] * x[1]
    if operation == DIVIDE:
        return x[0] / x[1]
    if operation == MUL_MUL_ADD:
        return mul_add(x[0], x[1], x[2] * x[3])
    return x[0] * x[1 + (output_index ^ 1)]  # dy times the other operand of the same product
