// Indexing and reductions for row-wise kernels.
//
// A row group of blockDim.x threads processes one row, and a block has blockDim.y row groups. The
// group size is a power of two up to a warp, or else a multiple of a warp. Each thread holds one
// RowFragment, so a group covers one chunk of its row at a time. A RESIDENT row is a single chunk,
// which stays in registers between passes. A longer row is reloaded in each pass, with one row
// group per block.

#pragma once

#include "common.cuh"

constexpr int WARP_SIZE = 32;
constexpr int MAX_GROUP_SIZE = 512;

// `min_blocks` of MAX_GROUP_SIZE threads must fit on an SM. 1 allows 128 registers per thread.
// 2 allows 64, which hides more latency if the kernel does not spill.
#define ROW_LAUNCH_BOUNDS(min_blocks) __launch_bounds__(MAX_GROUP_SIZE, min_blocks)

// A thread's part of a chunk: 16, 32 or 64 bytes. Scalar accesses need an address per element, and
// non-resident rows need 64-bit column indices. Both leave fewer registers for values.
template <class T, int VEC, bool RESIDENT>
using RowFragment =
    Array<T, (VEC == 1 ? 16 << RESIDENT : IS_FLOAT32<T> ? 64 : 32 << RESIDENT) / sizeof(T)>;

template <class T, int VECTOR_WIDTH, bool RESIDENT> struct RowChunk {
    using Fragment = RowFragment<T, VECTOR_WIDTH, RESIDENT>;
    static constexpr int SIZE = Fragment::SIZE, VEC = VECTOR_WIDTH;
    using Column = typename Conditional<RESIDENT, int, Index>::Type;
    Index row;
    Column start, width;

    __device__ Column column(int i) const {
        return start + int((i / VEC * blockDim.x + threadIdx.x) * VEC + i % VEC);
    }

    // The linear index of the thread's element `i` in a contiguous (rows, width) matrix.
    __device__ Index index(int i) const { return row * width + column(i); }

    // `width` is a multiple of VEC, so only the first element of each vector needs the check.
    __device__ bool in_bounds(int i) const { return column(i / VEC * VEC) < width; }

    __device__ Fragment pad(Fragment values, T padding) const {
        FOR(i, SIZE) if (!in_bounds(i)) values[i] = padding;
        return values;
    }

    // Returns `padding` past the end of the row, and for a null matrix.
    template <class U> __device__ Fragment load(Matrix<U> matrix, T padding = 0) const {
        auto values = Fragment::full(padding);
        FOR(vector, SIZE / VEC) {
            const int i = vector * VEC;
            if (matrix && in_bounds(i)) load_vector<VEC>(matrix.row(row) + column(i), &values[i]);
        }
        return values;
    }

    __device__ void store(Matrix<T> matrix, const Fragment& values) const {
        FOR(vector, SIZE / VEC) {
            const int i = vector * VEC;
            if (in_bounds(i)) store_vector<VEC>(matrix.row(row) + column(i), values.data + i);
        }
    }
};

template <class T, int VEC, bool RESIDENT> struct Row {
    using Column = typename RowChunk<T, VEC, RESIDENT>::Column;
    Index index;
    Column width;

    // The row of this thread's group in block `block`. A group past the last row gets that row with
    // a width of 0, because it must still take part in its warp's shuffles.
    __device__ Row(Index rows, Index columns, Index block = blockIdx.x) {
        const Index row = block * blockDim.y + threadIdx.y;
        index = row < rows ? row : rows - 1;
        width = row < rows ? columns : 0;
    }

    // True for the one thread that writes the row's reduced values.
    __device__ bool is_leader() const { return width && threadIdx.x == 0; }

    template <class F> __device__ void for_each_chunk(F body) const {
        Column start = 0;
        do {
            body(RowChunk<T, VEC, RESIDENT>{index, start, width});
        } while (!RESIDENT && (start += blockDim.x * RowFragment<T, VEC, RESIDENT>::SIZE) < width);
    }
};

// All-reduces each of `values` over the row group in a fixed order, so all threads get equal bits.
template <class T, int N, class F>
__device__ Array<T, N> group_reduce(Array<T, N> values, F combine) {
    FOR(step, 5) {
        if (1u << step >= blockDim.x) break;
        FOR(i, N) values[i] = combine(values[i], __shfl_xor_sync(~0u, values[i], 1 << step));
    }
    if (blockDim.x <= WARP_SIZE) return values;
    __shared__ Array<T, N> block_partials[MAX_GROUP_SIZE / WARP_SIZE];  // one per warp
    const auto partials = block_partials + threadIdx.y * (blockDim.x / WARP_SIZE);
    if (threadIdx.x % WARP_SIZE == 0) partials[threadIdx.x / WARP_SIZE] = values;
    __syncthreads();
    values = partials[0];
    _Pragma("unroll 1") for (unsigned warp = 1; warp < blockDim.x / WARP_SIZE; ++warp) {
        FOR(i, N) values[i] = combine(values[i], partials[warp][i]);
    }
    __syncthreads();  // before the next call overwrites block_partials
    return values;
}

template <class T, int N> __device__ Array<T, N> group_sums(const Array<T, N>& values) {
    return group_reduce(values, [](T a, T b) { return a + b; });
}

template <class T> __device__ T group_sum(T value) { return group_sums(Array<T, 1>{value})[0]; }

template <class T, int N> __device__ Array<T, N> group_maxima(const Array<T, N>& values) {
    return group_reduce(values, [](T a, T b) { return fmax(a, b); });
}
