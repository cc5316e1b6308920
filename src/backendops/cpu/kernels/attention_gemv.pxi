# Reading a float16, bfloat16 or float32 KV cache in place, for a few queries.
#
# The cache comes from DRAM, and the arithmetic takes almost as long as reading it. To overlap them,
# the two GEMV kernels prefetch the operands that follow, at the rate at which those will be read.
# They prefetch both halves of an operand at once, as DRAM serves two streams faster than one.
#
# For other shapes, a chunk of a 16-bit cache is converted into the scratch for the float32 GEMM.
#
# Needs: common.pxi, prefetch.pxi, micro_tile.pxi, blocking.pxi, attention_blocks.pxi

from libc.stdint cimport int16_t

cdef extern from * nogil:
    """
    static inline __attribute__((always_inline)) Vec<float> load_cache(const uint16_t* p) {
    #if defined(__AVX512F__)
        return {_mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)p))};
    #elif defined(__AVX2__)  // every AVX2 processor has F16C
        Vec<float> x;
        asm("vcvtph2ps %1, %0" : "=x"(x.v) : "m"(*(const __m128i_u*)p));
        return x;
    #elif defined(__aarch64__)
        return {vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p)))};
    #else
        typedef Vec<uint32_t>::Native Bits;
        typedef Vec<float>::Native Floats;
        Bits bits = {p[0], p[1], p[2], p[3]}, magnitude = bits & 0x7FFF;
        Bits normal = (magnitude << 13) + (112u << 23);  // the exponent biases differ by 112
        Floats subnormal = __builtin_convertvector((Vec<float>::Bits)magnitude, Floats) * 0x1p-24f;
        Bits result = magnitude < 0x400 ? (Bits)subnormal : normal;
        result = magnitude < 0x7C00 ? result : result | 0x7F800000;
        return {(Floats)(result | (bits & 0x8000) << 16)};
    #endif
    }
    static inline __attribute__((always_inline)) Vec<float> load_cache(const int16_t* p) {
    #if defined(__AVX512F__)
        auto bits = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)p));
    #elif defined(__AVX2__)
        auto bits = _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)p));
    #else
        Vec<float>::Bits bits = {p[0], p[1], p[2], p[3]};
    #endif
        return {(Vec<float>::Native)((Vec<uint32_t>::Native)bits << 16)};
    }
    static inline __attribute__((always_inline)) Vec<float> load_cache(const float* p) {
        return load(p);
    }
    """
    Vec[float] load_cache(const uint16_t*)
    Vec[float] load_cache(const int16_t*)
    Vec[float] load_cache(const float*)

ctypedef fused cache_element:
    uint16_t  # the bits of a float16
    int16_t  # the bits of a bfloat16
    float

cdef struct CachePrefetch:
    const char* address  # of contiguous bytes, or NULL to prefetch the operand's own later rows
    Py_ssize_t pair_offset  # in bytes, between the two streams
    Py_ssize_t divisor  # bytes loaded for each byte that a stream prefetches

cdef struct StreamPair:
    const char* address
    Py_ssize_t pair_offset, step  # in bytes

cdef CachePrefetch NO_PREFETCH = CachePrefetch(NULL, 0, 1)


cdef void run_cache_gemv(
    const Gemm* gemm, BlockOffset b_offset, CachePrefetch stream, cache_element type_tag
) noexcept nogil:
    """out = alpha * a @ b, where b is k.T or v. Needs `can_use_cache_gemv`.

    With v, a non-NULL `c` means that the result is added to `out`.
    """
    cdef Gemm tile = gemm[0]
    cdef Py_ssize_t start = b_offset.k * gemm.b.row_stride + b_offset.n * gemm.b.col_stride, row = 0
    cdef bint is_dot_form = gemm.b.col_stride != 1 or gemm.n < lanes(<float>0)
    cdef Py_ssize_t dim = gemm.k if is_dot_form else gemm.n
    cdef StreamPair streams = StreamPair(stream.address, stream.pair_offset, 0)
    tile.b.data = <cache_element*>gemm.b.data + start
    if stream.address:  # the tiles of rows divide the prefetches
        streams.address += start * <Py_ssize_t>sizeof(cache_element) // stream.divisor
        streams.step = ceil_div(
            dim * sizeof(cache_element), stream.divisor * ceil_div(gemm.m, GEMV_MR)
        )
    while row < gemm.m:
        tile.m = choose_tile_rows(gemm.m - row, GEMV_MR)
        tile.a = submatrix(gemm.a, row, 0, <float>0)
        tile.out = submatrix(gemm.out, row, 0, <float>0)
        if tile.m == 1:  # each branch inlines the kernels with a constant row count
            compute_gemv_rows(tile, 1, is_dot_form, streams, type_tag)
        elif tile.m == 2:
            compute_gemv_rows(tile, 2, is_dot_form, streams, type_tag)
        elif tile.m == 3 or GEMV_MR == 3:
            compute_gemv_rows(tile, 3, is_dot_form, streams, type_tag)
        else:
            compute_gemv_rows(tile, 4, is_dot_form, streams, type_tag)
        streams.address += streams.step * (gemm.n if is_dot_form else gemm.k)
        row += tile.m


cdef inline void compute_gemv_rows(
    Gemm tile, int rows, bint is_dot_form, StreamPair streams, cache_element type_tag
) noexcept nogil:
    """Advance `streams` by its step for each key, or if its address is NULL prefetch later keys."""
    cdef const cache_element* b = <cache_element*>tile.b.data
    cdef Py_ssize_t lane_count = lanes(<float>0), itemsize = sizeof(cache_element), col, key
    cdef Py_ssize_t key_bytes = streams.step
    cdef bint prefetches_b = streams.address == NULL
    if is_dot_form:
        streams.step = 4 * key_bytes // (tile.k // lane_count)
        for col in steps(0, tile.n, 4):
            if prefetches_b:
                streams.address = <char*>tile.a.data
                for key in range(col + PREFETCH_DISTANCE_ROWS, col + PREFETCH_DISTANCE_ROWS + 4):
                    prefetch_range(b + key * tile.b.col_stride, tile.k * itemsize)
            compute_cache_dot_tile(&tile, rows, col, streams, type_tag)
            streams.address += 4 * key_bytes
        return
    b += 2 * PREFETCH_DISTANCE_ROWS * tile.b.row_stride
    cdef Py_ssize_t tile_cols = (8 if rows == 1 else 4) * lane_count
    streams.step = ceil_div(key_bytes, ceil_div(tile.n, tile_cols))
    for col in steps(0, tile.n, tile_cols):
        if prefetches_b:
            streams = StreamPair(
                <char*>(b + col), tile_cols // 2 * itemsize, tile.b.row_stride * itemsize
            )
        if rows == 1 and tile.n - col > 4 * lane_count:
            compute_cache_axpy_tile(&tile, rows, col, 8, streams, type_tag)
        elif tile.n - col > 2 * lane_count:
            compute_cache_axpy_tile(&tile, rows, col, 4, streams, type_tag)
        else:
            compute_cache_axpy_tile(&tile, rows, col, 2, streams, type_tag)
        streams.address += tile.k * streams.step


cdef inline void prefetch_streams(
    StreamPair* streams, int vector_count, cache_element type_tag
) noexcept nogil:
    """Prefetch as many bytes as `vector_count` vectors of the cache have, and advance `streams`."""
    cdef Py_ssize_t offset
    for offset in steps(0, vector_count // 2 * lanes(<float>0) * sizeof(cache_element), CACHE_LINE):
        prefetch(streams.address + offset)
        prefetch(streams.address + streams.pair_offset + offset)
    streams.address += streams.step


cdef inline Vec[float] load_for_rows(const cache_element* b, int rows) noexcept nogil:
    """A load that only one row uses is folded into its multiply-add."""
    return force_register(load_cache(b)) if rows > 1 else load_cache(b)


cdef inline void compute_cache_dot_tile(
    const Gemm* tile, int rows, Py_ssize_t start, StreamPair streams, cache_element type_tag
) noexcept nogil:
    """Compute up to four columns of scores, from column `start` of a column-major b."""
    cdef Vec[float] acc[4 * 4]
    cdef Vec[float] a_vectors[4]
    cdef Vec[float] b_vector
    cdef float[4] dots
    cdef const cache_element* b_cols[4]
    cdef float alpha = <float>tile.alpha
    cdef Py_ssize_t first_count = tile.k % lanes(<float>0), j
    cdef int r, col
    b_cols[0] = <cache_element*>tile.b.data + start * tile.b.col_stride
    for col in range(1, 4):  # columns beyond n repeat the last one
        b_cols[col] = b_cols[col - 1] + (tile.b.col_stride if start + col < tile.n else 0)
    for col in range(4):
        for r in range(rows):
            acc[4 * r + col] = splat(<float>0)
    if first_count:  # the loop below starts inside this vector, so zero the lanes that it covers
        for r in range(rows):
            a_vectors[r] = load(<float*>tile.a.data + r * tile.a.row_stride, first_count)
        for col in range(4):
            b_vector = select_first(load_cache(b_cols[col]), first_count, splat(<float>0))
            for r in range(rows):
                acc[4 * r + col] = a_vectors[r] * b_vector
    for j in steps(first_count, tile.k, lanes(<float>0)):
        prefetch_streams(&streams, 4, type_tag)
        for r in range(rows):
            a_vectors[r] = load_all(<float*>tile.a.data + r * tile.a.row_stride + j)
        for col in range(4):
            b_vector = load_for_rows(b_cols[col] + j, rows)
            for r in range(rows):
                acc[4 * r + col] = mul_add(a_vectors[r], b_vector, acc[4 * r + col])
    for r in range(rows):  # rows of scores are padded, so all four columns can be stored
        store_lane_sums(&dots[0], &acc[4 * r])
        for col in range(4):
            dots[col] *= alpha
        memcpy(<float*>tile.out.data + r * tile.out.row_stride + start, dots, sizeof(dots))


cdef inline void compute_cache_axpy_tile(
    const Gemm* tile, int rows, Py_ssize_t start, int vectors, StreamPair streams,
    cache_element type_tag
) noexcept nogil:
    """Compute `vectors` vectors of the output's columns, from column `start` of a row-major b."""
    cdef Vec[float] acc[4 * 4]
    cdef Vec[float] a_vectors[4]
    cdef Vec[float] b_vector, previous
    cdef Py_ssize_t[8] cols
    cdef const cache_element* b_row = <cache_element*>tile.b.data
    cdef float* out
    cdef Py_ssize_t lane_count = lanes(<float>0), row_stride = tile.b.row_stride, j
    cdef int r, v
    for v in range(vectors):  # one that would pass column n ends there, and overlaps another
        cols[v] = min(start + v * lane_count, tile.n - lane_count)
        for r in range(rows):
            acc[4 * r + v] = splat(<float>0)
    for j in range(tile.k):
        prefetch_streams(&streams, max(vectors, 4), type_tag)
        for r in range(rows):
            a_vectors[r] = splat((<float*>tile.a.data)[r * tile.a.row_stride + j])
        for v in range(vectors):
            b_vector = load_for_rows(b_row + cols[v], rows)
            for r in range(rows):
                acc[4 * r + v] = mul_add(a_vectors[r], b_vector, acc[4 * r + v])
        b_row += row_stride
    for r in range(rows):
        out = <float*>tile.out.data + r * tile.out.row_stride
        for v in range(vectors):
            acc[4 * r + v] = acc[4 * r + v] * <float>tile.alpha
            if tile.c.data:  # columns before `start` already have this sum
                previous = load_all(out + cols[v])
                acc[4 * r + v] = select_first(previous, start - cols[v], previous + acc[4 * r + v])
        for v in range(vectors):
            store_all(out + cols[v], acc[4 * r + v])


cdef inline Matrix get_converted_layout(
    Matrix x, Py_ssize_t max_keys, Py_ssize_t dim, float* data
) noexcept nogil:
    """Return the float32 copy of a chunk of `x`, which is column-major if `x` is."""
    return Matrix(data, 1, max_keys) if x.row_stride == 1 else Matrix(data, dim, 1)


cdef void convert_cache(
    Matrix x, Matrix out, Py_ssize_t rows, Py_ssize_t n, cache_element type_tag
) noexcept nogil:
    """Convert `x`, (rows, n) at any strides, to `out`, which is from `get_converted_layout`."""
    if out.col_stride != 1:
        x, out, rows, n = transposed(x), transposed(out), n, rows
    cdef Py_ssize_t lane_count = lanes(<float>0), r, j, lane
    cdef Py_ssize_t aligned_count = n - n % lane_count if x.col_stride == 1 else 0
    cdef cache_element[MAX_LANES] gathered
    cdef const cache_element* row
    cdef float* out_row
    memset(gathered, 0, sizeof(gathered))
    for r in range(rows):
        row = <const cache_element*>x.data + r * x.row_stride
        out_row = <float*>out.data + r * out.row_stride
        prefetch_range(
            row + PREFETCH_DISTANCE_ROWS * x.row_stride, aligned_count * sizeof(cache_element)
        )
        for j in steps(0, aligned_count, lane_count):
            store_all(out_row + j, load_cache(row + j))
        for j in steps(aligned_count, n, lane_count):
            for lane in range(min(lane_count, n - j)):
                gathered[lane] = row[(j + lane) * x.col_stride]
            store(out_row + j, load_cache(&gathered[0]), n - j)
