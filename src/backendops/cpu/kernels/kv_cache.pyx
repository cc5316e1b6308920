"""Copies each head's new keys or values into a KV cache, which may be float16."""

include "shared/common.pxi"
include "shared/copying.pxi"

from libc.stdint cimport uint32_t

cdef extern from * nogil:
    """
    // Returns false, and writes nothing, if `n` is below 8 or there is no conversion instruction.
    static inline bool try_convert_vectors(const float* x, uint16_t* out, Py_ssize_t n) {
    #ifdef __AVX2__  // every AVX2 processor has F16C
        const auto convert = [=](Py_ssize_t j) {
            __m128i values;  // on Zen 3, converting directly to memory is slower
            asm("vcvtps2ph $0, %1, %0" : "=x"(values) : "x"(_mm256_loadu_ps(x + j)));
            _mm_storeu_si128((__m128i*)(out + j), values);
        };
        if (n < 8) return false;
        _Pragma("GCC unroll 4") for (Py_ssize_t j = 0; j < n - 8; j += 8) convert(j);
        convert(n - 8);
        return true;
    #else
        return false;
    #endif
    }
    """
    bint try_convert_vectors(const float*, uint16_t*, Py_ssize_t)

cdef enum:
    BLOCK_TOKENS = 32  # per work item

cdef struct HeadMatrices:
    Matrix first  # (tokens, dim) of the first head in the first row of the batch
    Py_ssize_t batch_stride, head_stride  # in bytes

cdef struct WriteArgs:
    HeadMatrices cache, x
    const int64_t* offsets
    Py_ssize_t offset_stride, max_offset, head_count, length, dim
    bint is_float16
    Scratch scratch  # for a block of x, if its rows are not contiguous and the cache is float16


def try_write(cnp.ndarray cache, cnp.ndarray x, cnp.ndarray offsets):
    """Return False, and write nothing, unless `cache` has aligned, contiguous rows."""
    if not cnp.PyArray_ISBEHAVED(cache) or get_axis_stride(cache, 1) != 1:
        return False
    cdef WriteArgs args = WriteArgs(
        as_head_matrices(cache), as_head_matrices(x), <int64_t*>offsets.data, offsets.ndim,
        cache.shape[2] - x.shape[2], x.shape[1], x.shape[2], x.shape[3],
        cnp.PyArray_ITEMSIZE(cache) == sizeof(uint16_t), Scratch(NULL, 0)
    )
    cdef Schedule schedule = make_schedule(
        x.shape[0] * args.head_count * ceil_div(args.length, BLOCK_TOKENS),
        estimate_memory_time(x, LIGHT_PASSES)
    )
    cdef Buffer scratch
    if args.is_float16 and args.x.first.col_stride != 1:
        scratch = new_scratch(args.dim * BLOCK_TOKENS * sizeof(float), schedule.thread_count)
        args.scratch = as_scratch(scratch)
    run_parallel(write_blocks[float], write_blocks[double], x, &args, schedule)
    return True


cdef inline HeadMatrices as_head_matrices(cnp.ndarray x) noexcept:
    return HeadMatrices(as_matrix(x), x.strides[0], x.strides[1])


cdef inline Matrix select_head(HeadMatrices x, Py_ssize_t row, Py_ssize_t head) noexcept nogil:
    x.first.data = <char*>x.first.data + row * x.batch_stride + head * x.head_stride
    return x.first


cdef void write_blocks(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """Work items are (batch, heads, blocks of tokens)."""
    cdef WriteArgs args = (<const WriteArgs*>raw_args)[0]
    cdef Py_ssize_t block_count = ceil_div(args.length, BLOCK_TOKENS), item = chunk.start
    cdef Py_ssize_t row = item // block_count // args.head_count
    cdef Py_ssize_t head = item // block_count % args.head_count
    cdef Py_ssize_t token = item % block_count * BLOCK_TOKENS, count
    cdef floating* scratch = <floating*>get_thread_scratch(args.scratch, chunk)
    while item < chunk.stop:
        count = min((chunk.stop - item) * BLOCK_TOKENS, args.length - token)
        write_tokens(&args, row, head, token, count, scratch)
        item += ceil_div(count, BLOCK_TOKENS)
        token, head = 0, head + 1
        if head == args.head_count:
            row, head = row + 1, 0


cdef inline void write_tokens(
    const WriteArgs* args, Py_ssize_t row, Py_ssize_t head, Py_ssize_t token, Py_ssize_t count,
    floating* scratch
) noexcept nogil:
    cdef floating type_tag = 0
    cdef Py_ssize_t offset = args.offsets[row * args.offset_stride], n = args.dim
    if not 0 <= offset <= args.max_offset:  # another thread changed it after its check
        return
    cdef Matrix x = submatrix(select_head(args.x, row, head), token, 0, type_tag)
    cdef Matrix cache = select_head(args.cache, row, head)
    if x.col_stride == 1 and x.row_stride == cache.row_stride == n:
        count, n = 1, count * n
    if args.is_float16:
        cache.data = <uint16_t*>cache.data + (offset + token) * cache.row_stride
        convert_rows(x, cache, count, n, <float*>scratch)
    else:
        copy_block(x, submatrix(cache, offset + token, 0, type_tag), count, n, False, type_tag)


cdef void convert_rows(
    Matrix x, Matrix out, Py_ssize_t rows, Py_ssize_t n, float* scratch
) noexcept nogil:
    """Convert float32 `x`, (rows, n) at any strides, to float16 `out`, with contiguous rows."""
    cdef Py_ssize_t start, count, r
    cdef Matrix block
    for start in steps(0, rows, BLOCK_TOKENS):
        count = min(rows - start, <Py_ssize_t>BLOCK_TOKENS)
        block = with_contiguous_rows(submatrix(x, start, 0, <float>0), count, n, scratch)
        for r in range(count):
            convert_row(
                <float*>block.data + r * block.row_stride,
                <uint16_t*>out.data + (start + r) * out.row_stride, n
            )


cdef inline void convert_row(const float* x, uint16_t* out, Py_ssize_t n) noexcept nogil:
    """Round float32 values to the nearest float16, with ties to even."""
    cdef uint32_t bits, magnitude, subnormal, result
    cdef float shifted
    cdef Py_ssize_t j
    if try_convert_vectors(x, out, n):
        return
    for j in range(n):
        memcpy(&bits, x + j, sizeof(float))
        magnitude = bits & 0x7FFFFFFFU
        memcpy(&shifted, &magnitude, sizeof(float))
        shifted += <float>0.5  # its ulp is 2**-24, as a float16 subnormal's is
        memcpy(&subnormal, &shifted, sizeof(float))
        # The exponent biases differ by 112, and 13 bits of the significand are dropped.
        result = (magnitude - (112U << 23) + 0xFFFU + (magnitude >> 13 & 1U)) >> 13
        result = subnormal & 0x7FFU if magnitude < 113U << 23 else min(result, 0x7C00U)
        out[j] = (0x7E00U if magnitude > 0x7F800000U else result) | (bits >> 16 & 0x8000U)
