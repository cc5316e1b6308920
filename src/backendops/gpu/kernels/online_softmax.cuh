// Online softmax: a row's maximum and its sum of exponentials, computed in one pass.

#pragma once

#include "rows.cuh"

template <class T> struct OnlineSoftmax {
    T row_max = -infinity<T>();
    CompensatedSum<T> row_sum;  // of exp(x - shift())

    // While row_max is -inf, subtracting it would give inf - inf.
    __device__ T shift() const { return row_max == -infinity<T>() ? 0 : row_max; }

    // fmax ignores NaN, which propagates through row_sum instead.
    template <int N> __device__ void update(const Array<T, N>& values) {
        T new_max = row_max;
        FOR(i, N) new_max = fmax(new_max, values[i]);
        rescale(new_max);
        row_sum.add({exponentiate(values).sum()});
    }

    // Reduces row_max over the row group, and returns the sum over the entire row.
    __device__ T reduce_over_group() {
        rescale(group_maxima(Array<T, 1>{row_max})[0]);
        return group_sum(row_sum.result()[0]);
    }

    template <int N> __device__ Array<T, N> exponentiate(const Array<T, N>& values) const {
        return (values - shift()).map([](T x) { return exp(x); });
    }

    __device__ void rescale(T new_max) {
        if (new_max > row_max) row_sum.scale(exp(row_max - new_max));
        row_max = new_max;
    }
};

// Calls `store(chunk, probabilities)` with the softmax of `load(chunk)`, which must return -inf
// past the end of the row. A row that is all -inf is filled with `masked_row_value`.
template <class T, int VEC, bool RESIDENT, class Load, class Store>
__device__ void row_softmax(
    const Row<T, VEC, RESIDENT>& row, T masked_row_value, Load load, Store store
) {
    RowFragment<T, VEC, RESIDENT> scores;
    OnlineSoftmax<T> state;
    row.for_each_chunk([&](auto chunk) {
        scores = load(chunk);
        state.update(scores);
    });
    const T sum = state.reduce_over_group();
    const T scale = 1 / sum;
    row.for_each_chunk([&](auto chunk) {
        if (!RESIDENT) scores = load(chunk);
        store(chunk, sum == 0 ? scores.full(masked_row_value) : state.exponentiate(scores) * scale);
    });
}
