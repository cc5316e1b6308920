// Maps the threads of an elementwise kernel to elements.
//
// A kernel takes a layout (Contiguous, Vectorized or Strided) and passes `for_each_vector` a
// function of an indexer. The indexer loads and stores the thread's elements of an operand, which
// is identified by its position among the kernel's array arguments.

#pragma once

#include "axes.cuh"

// The element count of operands that are all contiguous, 16-byte aligned and of one shape.
using Contiguous = Index;

// Operands broadcast to (rows, width). `outer` maps a row index to each operand's offset.
template <int OPERANDS, bool VECTORIZED> struct RowLayout {
    Index rows, width, column_strides[OPERANDS];
    Axes<OPERANDS, VECTORIZED ? MAX_FAST_AXES : MAX_AXES> outer;
};

// Rows consist of full, aligned vectors, and each column stride is 0 or 1.
template <int OPERANDS> using Vectorized = RowLayout<OPERANDS, true>;

// Arbitrary strides.
template <int OPERANDS> using Strided = RowLayout<OPERANDS, false>;

template <class T, int N> struct ContiguousIndexer {
    static constexpr int SIZE = N, VEC = N;
    Index first;

    // The C-order linear index of the thread's element `i`.
    __device__ Index index(int i) const { return first + i; }

    __device__ Array<T, N> load(int, const T* x) const {
        Array<T, N> values;
        load_vector<N>(x + first, values.data);
        return values;
    }

    __device__ void store(int, T* x, const Array<T, N>& values) const {
        store_vector<N>(x + first, values.data);
    }
};

// Unless VECTORIZED, a thread's elements are `spacing` columns apart, so that accesses coalesce.
template <class T, int OPERANDS, bool VECTORIZED> struct StridedIndexer {
    static constexpr int SIZE = MAX_VEC<T>, VEC = VECTORIZED ? SIZE : 1;
    const RowLayout<OPERANDS, VECTORIZED>& layout;
    Index row, first_column, spacing;
    Array<Index, OPERANDS> row_offsets;

    __device__ Index column(int i) const { return first_column + i * spacing; }
    __device__ Index index(int i) const { return row * layout.width + column(i); }

    __device__ Array<T, SIZE> load(int operand, const T* x) const {
        Array<T, SIZE> values;
        const Index column_stride = layout.column_strides[operand];
        x += row_offsets[operand];
        if (!VECTORIZED) {
            FOR(i, SIZE) values[i] = column(i) < layout.width ? x[column(i) * column_stride] : 0;
        } else if (column_stride) {
            load_vector<SIZE>(x + first_column, values.data);
        } else {
            values = values.full(*x);
        }
        return values;
    }

    __device__ void store(int operand, T* x, const Array<T, SIZE>& values) const {
        x += row_offsets[operand];
        if (VECTORIZED) {
            store_vector<SIZE>(x + first_column, values.data);
        } else {
            FOR(i, SIZE) if (column(i) < layout.width) {
                x[column(i) * layout.column_strides[operand]] = values[i];
            }
        }
    }
};

// An array, or a scalar if `data` is null.
template <class T> struct Input {
    const T* data;
    T scalar;

    template <class Indexer> __device__ auto load(const Indexer& indexer, int operand) const {
        return data ? indexer.load(operand, data) : Array<T, Indexer::SIZE>::full(scalar);
    }
};

// One thread for each full vector, then one for each element of the remainder.
template <class T, class F> __device__ void for_each_vector(Contiguous size, F body) {
    constexpr int VEC = MAX_VEC<T>;
    const Index thread = global_thread_index(), vectors = size / VEC;
    if (thread < vectors) {
        body(ContiguousIndexer<T, VEC>{thread * VEC});
    } else if (thread - vectors < size % VEC) {
        body(ContiguousIndexer<T, 1>{vectors * VEC + (thread - vectors)});
    }
}

template <class T, int OPERANDS, bool VECTORIZED, class F>
__device__ void for_each_vector(const RowLayout<OPERANDS, VECTORIZED>& layout, F body) {
    constexpr int SIZE = MAX_VEC<T>;
    const Index threads_per_row = (layout.width + SIZE - 1) / SIZE;
    const Index row = global_thread_index() / threads_per_row;
    const Index thread_in_row = global_thread_index() - row * threads_per_row;
    if (row >= layout.rows) return;
    const Index first_column = VECTORIZED ? thread_in_row * SIZE : thread_in_row;
    const Index spacing = VECTORIZED ? 1 : threads_per_row;
    body(StridedIndexer<T, OPERANDS, VECTORIZED>{
        layout, row, first_column, spacing, layout.outer.offsets(row)});
}
