// Element offsets into several operands that share a shape but not strides. See layout.py.

#pragma once

#include "common.cuh"

// Axes of size 1 are removed, so an array with more axes would have over 2^40 elements.
constexpr int MAX_AXES = 40;

// Large kernel parameters add launch overhead, so the common cases reserve only this many axes.
enum { MAX_FAST_AXES = 4 };

template <int OPERANDS, int CAPACITY = MAX_AXES> struct Axes {
    Index count;
    struct {
        Index size, strides[OPERANDS];
    } axis[CAPACITY];  // innermost first

    // Returns each operand's offset for the C-order linear index `index`.
    __device__ Array<Index, OPERANDS> offsets(Index index) const {
        auto result = Array<Index, OPERANDS>::full(0);
        _Pragma("unroll 1") for (int a = 0; a < count; ++a) {
            const Index quotient = a + 1 < count ? index / axis[a].size : 0;
            FOR(i, OPERANDS) result[i] += (index - quotient * axis[a].size) * axis[a].strides[i];
            index = quotient;
        }
        return result;
    }
};
