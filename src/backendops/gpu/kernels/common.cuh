// Register arrays, and vectorized loads and stores. NVRTC has no standard headers.
//
// In all the kernels, VEC is the number of elements in one memory access: 1 or MAX_VEC<T>.
// Strides are in elements unless a comment says bytes.

#pragma once

#define FOR(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

using Index = long long;

// The number of elements in one 128-bit access.
template <class T> constexpr int MAX_VEC = 16 / sizeof(T);

template <class T> constexpr bool IS_FLOAT32 = false;
template <> constexpr bool IS_FLOAT32<float> = true;

template <bool CONDITION, class A, class B> struct Conditional { using Type = A; };
template <class A, class B> struct Conditional<false, A, B> { using Type = B; };

template <class T> __device__ T infinity() { return __int_as_float(0x7f800000); }

template <class T> __device__ bool is_finite(T x) { return fabs(x) < infinity<T>(); }

// A matrix with contiguous rows. A broadcast vector has row_stride 0, and None has null `data`.
template <class T> struct Matrix {
    T* data;
    Index row_stride;

    __device__ explicit operator bool() const { return data; }
    __device__ T* row(Index index) const { return data + index * row_stride; }
};

__device__ inline Index global_thread_index() {
    return Index(blockIdx.x) * blockDim.x + threadIdx.x;
}

// N values in registers, with elementwise arithmetic.
template <class T, int N> struct Array {
    static constexpr int SIZE = N;
    T data[N];

    __device__ T& operator[](int i) { return data[i]; }
    __device__ T operator[](int i) const { return data[i]; }

    __device__ static Array full(T x) {
        Array result;
        FOR(i, N) result[i] = x;
        return result;
    }

    template <class F> __device__ Array map(F f) const {
        Array result;
        FOR(i, N) result[i] = f(data[i]);
        return result;
    }

    // Pairwise summation has less rounding error and a shorter dependency chain than a loop.
    __device__ T sum() const {
        if constexpr (N == 1) {
            return data[0];
        } else {
            Array<T, N / 2> pairs;
            FOR(i, N / 2) pairs[i] = data[i] + data[i + N / 2];
            return pairs.sum();
        }
    }

#define ARITHMETIC(op)                                          \
    __device__ Array operator op(const Array& other) const {    \
        Array result;                                           \
        FOR(i, N) result[i] = data[i] op other[i];              \
        return result;                                          \
    }                                                           \
    __device__ Array operator op(T other) const { return *this op full(other); }
    ARITHMETIC(+)
    ARITHMETIC(-)
    ARITHMETIC(*)
    ARITHMETIC(/)
#undef ARITHMETIC
};

// N compensated (TwoSum) accumulators, whose error does not grow with the number of summands.
// Most GPUs are slow at float64, so `low` accumulates the rounding error of each addition instead.
template <class T, int N = 1> struct CompensatedSum {
    Array<T, N> high = Array<T, N>::full(0), low = high;

    __device__ void add(const Array<T, N>& summands) {
        const auto sum = high + summands;
        const auto added = sum - high;
        low = low + ((high - (sum - added)) + (summands - added));
        high = sum;
    }

    __device__ void scale(T multiplier) { high = high * multiplier, low = low * multiplier; }

    // Where `high` is infinite, `low` is NaN and is ignored.
    __device__ Array<T, N> result() const {
        auto sums = high;
        FOR(i, N) if (is_finite(high[i])) sums[i] += low[i];
        return sums;
    }
};

// Only CUDA's built-in vector types are guaranteed to compile to one 128-bit access.
template <int VEC, class T> __device__ void load_vector(const T* source, T* values) {
    if constexpr (VEC == 1) {
        *values = *source;
    } else if constexpr (IS_FLOAT32<T>) {
        const float4 vector = *reinterpret_cast<const float4*>(source);
        values[0] = vector.x, values[1] = vector.y, values[2] = vector.z, values[3] = vector.w;
    } else {
        const double2 vector = *reinterpret_cast<const double2*>(source);
        values[0] = vector.x, values[1] = vector.y;
    }
}

// __stwb stores with the default cache policy. NVRTC scalarizes some ordinary vector assignments.
template <int VEC, class T> __device__ void store_vector(T* out, const T* values) {
    if constexpr (VEC == 1) {
        *out = *values;
    } else if constexpr (IS_FLOAT32<T>) {
        __stwb(reinterpret_cast<float4*>(out), {values[0], values[1], values[2], values[3]});
    } else {
        __stwb(reinterpret_cast<double2*>(out), {values[0], values[1]});
    }
}
