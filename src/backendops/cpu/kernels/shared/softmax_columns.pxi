# Softmax passes along the columns of a block, vectorized across up to MAX_BLOCK_COLS columns.
#
# Rows that are too narrow to fill vectors also use them, one transposed block at a time.
#
# Needs: common.pxi, copying.pxi, vector_math.pxi

cdef enum:
    MAX_BLOCK_COLS = 512
    ROWS_PER_FLUSH = 16  # rows summed in their own dtype before being added to doubles
    TRANSPOSED_ROWS = 64  # rows of the input per transposed block
    TRANSPOSED_VECTORS = TRANSPOSED_ROWS * 2  # a narrow row is shorter than two vectors

cdef struct ColumnBlock:
    Py_ssize_t rows, row_stride, cols  # row_stride is in elements


cdef inline bint is_narrow(Py_ssize_t n, Py_ssize_t rows, floating type_tag) noexcept nogil:
    return n < 2 * lanes(type_tag) and rows >= lanes(type_tag)


cdef inline ColumnBlock load_transposed(
    Matrix x, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t n, floating* block
) noexcept nogil:
    """Copy up to TRANSPOSED_ROWS rows of `x[start:stop, :n]` into the columns of `block`."""
    cdef ColumnBlock shape = ColumnBlock(
        n, TRANSPOSED_ROWS, min(stop - start, <Py_ssize_t>TRANSPOSED_ROWS)
    )
    x = transposed(submatrix(x, start, 0, <floating>0))
    copy_block(x, Matrix(block, shape.row_stride, 1), n, shape.cols, False, <floating>0)
    return shape


cdef inline void store_transposed(
    floating* block, ColumnBlock shape, Matrix out, Py_ssize_t start
) noexcept nogil:
    out = submatrix(out, start, 0, <floating>0)
    copy_block(Matrix(block, 1, shape.row_stride), out, shape.cols, shape.rows, False, <floating>0)


cdef inline void compute_column_max(
    const floating* x, ColumnBlock shape, floating* maxima
) noexcept nogil:
    cdef Vec[floating] column_max
    cdef Py_ssize_t n = shape.cols, start, stop, offset, j
    for j in steps(0, n, lanes(<floating>0)):
        store_all(maxima + j, splat(<floating>-INFINITY))
    for start in steps(0, shape.rows, ROWS_PER_FLUSH):
        stop = min(shape.rows, start + ROWS_PER_FLUSH)
        for j in steps(0, n, lanes(<floating>0)):
            column_max = load_all(maxima + j)
            for offset in steps(
                start * shape.row_stride + j, stop * shape.row_stride, shape.row_stride
            ):
                column_max = maximum(load(x + offset, n - j), column_max)
            store_all(maxima + j, column_max)


cdef inline void compute_column_sums(
    const floating* x, const floating* maxima, floating* y, bint exponentiates, ColumnBlock shape,
    double* sums
) noexcept nogil:
    """If `exponentiates`, set y = exp(x - maxima) and sum its columns. Else sum those of x * y."""
    cdef floating type_tag = 0
    cdef Vec[floating] value, partial_sum
    cdef Py_ssize_t n = shape.cols, start, stop, offset, j
    memset(sums, 0, round_up(n, lanes(type_tag)) * sizeof(double))
    for start in steps(0, shape.rows, ROWS_PER_FLUSH):
        stop = min(shape.rows, start + ROWS_PER_FLUSH)
        for j in steps(0, n, lanes(type_tag)):
            partial_sum = splat(<floating>0)
            for offset in steps(
                start * shape.row_stride + j, stop * shape.row_stride, shape.row_stride
            ):
                value = load(x + offset, n - j)
                if exponentiates:
                    value = exp_nonpositive(value - load_all(maxima + j), type_tag)
                    store(y + offset, value, n - j)
                else:
                    value = value * load(y + offset, n - j)
                partial_sum = partial_sum + value
            add_to_doubles(sums + j, partial_sum)
