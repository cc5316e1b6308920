// Indexing for kernels in which each thread handles VEC columns of one row of several matrices.

#pragma once

#include "common.cuh"

template <class T, int VEC> struct MatrixIndexer {
    using Vector = Array<T, VEC>;
    Index row, column, width;

    __device__ explicit MatrixIndexer(Index row_width) : width(row_width) {
        row = global_thread_index() / (width / VEC);
        column = global_thread_index() * VEC - row * width;
    }

    // `matrix` has shape (rows, sections * width), as LSTM gates do. A null one loads zeros.
    template <class U> __device__ Vector load(Matrix<U> matrix, int section = 0) const {
        auto values = Vector::full(0);
        if (matrix) load_vector<VEC>(matrix.row(row) + section * width + column, values.data);
        return values;
    }

    __device__ void store(Matrix<T> matrix, const Vector& values, int section = 0) const {
        store_vector<VEC>(matrix.row(row) + section * width + column, values.data);
    }
};
