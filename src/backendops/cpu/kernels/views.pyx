"""Concatenation. Reshaped to matrices at `axis`, the inputs are column ranges of the output."""

include "shared/common.pxi"
include "shared/axes.pxi"
include "shared/copying.pxi"

cdef enum:
    BLOCK_BYTES = 16384  # of output rows, which stay cached while each input is copied into them

cdef struct ConcatInput:
    Matrix x
    Py_ssize_t start, stop  # its column range in the output

cdef struct ConcatArgs:
    ConcatInput* inputs
    Py_ssize_t input_count, rows, cols
    Py_ssize_t block_rows  # 0 if the work items are column ranges
    void* out
    bint streaming


def concat(arrays, int axis, cnp.ndarray out):
    """Skip an array whose strides do not form a matrix. Return each such array and its offset."""
    cdef Buffer inputs = new_buffer(<double>sizeof(ConcatInput) * len(arrays))
    cdef Py_ssize_t rows = cnp.PyArray_MultiplyList(out.shape, axis)
    cdef Py_ssize_t start = 0, axis_offset = 0, cols
    cdef ConcatArgs args = ConcatArgs(
        <ConcatInput*>inputs.data, 0, rows, cnp.PyArray_SIZE(out) // rows, 0, out.data,
        exceeds_cache(out, 2)
    )
    cdef list skipped = []
    cdef Matrix source
    cdef cnp.ndarray x
    for x in arrays:
        cols = get_array_size(x) // rows
        source = Matrix(x.data, cols, 1)
        if cnp.PyArray_IS_C_CONTIGUOUS(x) or (
            coalesce_axes(x, 0, axis, &source.row_stride)
            and coalesce_axes(x, axis, x.ndim, &source.col_stride)
        ):
            args.inputs[args.input_count] = ConcatInput(source, start, start + cols)
            args.input_count += cols > 0
        elif cols:
            skipped.append((x, axis_offset))
        start += cols
        axis_offset += x.shape[axis]
    cdef double nanoseconds = estimate_memory_time(out, 2) + <double>rows * args.input_count
    cdef Schedule schedule = make_schedule(rows, nanoseconds)
    args.block_rows = ceil_div(BLOCK_BYTES, args.cols * cnp.PyArray_ITEMSIZE(out))
    if args.block_rows == 1 and rows < 8 * make_schedule(args.cols, nanoseconds).thread_count:
        schedule = make_schedule(ceil_div(args.cols, MAX_LANES), nanoseconds)
        args.block_rows = 0
    run_parallel(run_concat_chunk[float], run_concat_chunk[double], out, &args, schedule)
    return skipped


cdef bint coalesce_axes(cnp.ndarray x, int start, int stop, Py_ssize_t* stride) except -1:
    """Return True if axes `start:stop` of `x` coalesce into one, and set its `stride`."""
    cdef Axes axes
    merge_axes(&axes, (x,), x, start, stop)
    stride[0] = axes.dims[0].strides[0] if axes.ndim else 1
    return axes.ndim <= 1


cdef void run_concat_chunk(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    cdef const ConcatArgs* args = <const ConcatArgs*>raw_args
    cdef Py_ssize_t row
    if args.block_rows:
        for row in steps(chunk.start, chunk.stop, args.block_rows):
            copy_concat_block(
                args, row, min(args.block_rows, chunk.stop - row), 0, args.cols, type_tag
            )
    else:
        copy_concat_block(
            args, 0, args.rows, chunk.start * MAX_LANES, chunk.stop * MAX_LANES, type_tag
        )
    fence_stream_stores()


cdef void copy_concat_block(
    const ConcatArgs* args, Py_ssize_t row, Py_ssize_t rows, Py_ssize_t start, Py_ssize_t stop,
    floating type_tag
) noexcept nogil:
    cdef Matrix out = Matrix(args.out, args.cols, 1), source
    cdef Py_ssize_t index, col, cols
    for index in range(args.input_count):
        col = max(start, args.inputs[index].start)
        cols = min(stop, args.inputs[index].stop) - col
        if cols <= 0:
            continue
        source = submatrix(args.inputs[index].x, row, col - args.inputs[index].start, type_tag)
        copy_block(source, submatrix(out, row, col, type_tag), rows, cols, args.streaming, type_tag)
