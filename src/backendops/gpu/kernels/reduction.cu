// Deterministic sums, with about the accuracy of float64 accumulation.

#include "common.cuh"

constexpr int MAX_BLOCK_SIZE = 256;
enum { UNROLL = 8 };  // loads in flight per thread

// Calls `add` on this thread's elements of x[0], x[stride], ..., x[(length - 1) * stride].
template <class T, class F>
__device__ void for_each_summand(const T* x, Index length, Index stride, F add) {
    const Index span = UNROLL * blockDim.y, start = blockIdx.y * span + threadIdx.y;
    for (Index first = start; first < length; first += gridDim.y * span) {
        Array<T, UNROLL> summands;
        FOR(i, UNROLL) {
            const Index position = first + i * blockDim.y;
            summands[i] = position < length ? x[position * stride] : 0;
        }
        FOR(i, UNROLL) add(summands[i]);
    }
}

template <class T> __device__ double thread_sum(const T* x, Index length, Index stride) {
    if constexpr (IS_FLOAT32<T>) {
        CompensatedSum<T> sum;
        for_each_summand(x, length, stride, [&](T summand) { sum.add({summand}); });
        if (is_finite(sum.low[0])) return double(sum.high[0]) + sum.low[0];
    }
    double sum = 0;  // also the fallback for a float32 sum with an intermediate overflow
    for_each_summand(x, length, stride, [&](T summand) { sum += summand; });
    return sum;
}

// Reduces the middle axis of x, of shape (outer, length, inner), to gridDim.y partial sums: `out`
// is contiguous with shape (outer, gridDim.y, inner). threadIdx.x indexes inner, threadIdx.y length
// and threadIdx.z outer. blockDim.y is a power of two.
template <class In, class Out>
__global__ void __launch_bounds__(MAX_BLOCK_SIZE) sum(
    const In* x, Index outer, Index length, Index inner,
    Index outer_stride, Index stride, Index inner_stride, double scale, Out* out
) {
    const unsigned inner_tiles = (inner + blockDim.x - 1) / blockDim.x;
    const Index column = Index(blockIdx.x % inner_tiles) * blockDim.x + threadIdx.x;
    const Index matrix = Index(blockIdx.x / inner_tiles) * blockDim.z + threadIdx.z;
    const bool in_bounds = column < inner && matrix < outer;
    double accumulator = 0;
    if (in_bounds) {
        accumulator = thread_sum(x + matrix * outer_stride + column * inner_stride, length, stride);
    }

    __shared__ double partials[MAX_BLOCK_SIZE];
    const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    for (unsigned half = blockDim.y / 2; half; half /= 2) {
        if (threadIdx.y >= half && threadIdx.y < 2 * half) partials[thread] = accumulator;
        __syncthreads();
        if (threadIdx.y < half) accumulator += partials[thread + half * blockDim.x];
    }
    if (in_bounds && threadIdx.y == 0) {
        out[(matrix * gridDim.y + blockIdx.y) * inner + column] = accumulator * scale;
    }
}
