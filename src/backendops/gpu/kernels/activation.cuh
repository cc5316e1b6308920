// Activation functions and their derivatives. Every comparison here propagates NaN.

#pragma once

#include "common.cuh"

enum Activation { RELU, GELU, GELU_TANH, TANH, SIGMOID, SILU };  // in the order of ACTIVATIONS

// Both GELUs are saturated beyond this magnitude, and clamping x to it avoids inf * 0.
constexpr double GELU_LIMIT = 40;

template <class T> __device__ T clamp_min(T x, T low) { return x < low ? low : x; }
template <class T> __device__ T clamp_max(T x, T high) { return x > high ? high : x; }

template <class T> __device__ T sigmoid(T x) { return 1 / (1 + exp(-x)); }

template <class T> __device__ T silu(T x) { return x == -infinity<T>() ? 0 : x * sigmoid(x); }

// d/dx of x * sigmoid(z), given z and x * dz/dx.
template <class T> __device__ T sigmoid_gate_derivative(T z, T x_dz) {
    const T exponential = exp(-fabs(z));
    const T upper = 1 / (1 + exponential);  // sigmoid(|z|)
    const T lower = exponential * upper;  // 1 - upper, without cancellation
    return (z < 0 ? lower : upper) + (exponential == 0 ? 0 : x_dz * (lower * upper));
}

// erfc stays accurate in the lower tail, where 1 + erf cancels.
template <class T> __device__ T normal_cdf(T x) { return erfc(x * T(-0.7071067811865476)) / 2; }

// 2*sqrt(2/pi) * (1 + cubic_weight * 0.044715 * x^2). For the tanh GELU, x * sigmoid(z), this is
// z/x with cubic_weight 1, and dz/dx with cubic_weight 3.
template <class T> __device__ T gelu_polynomial(T x, T cubic_weight) {
    return T(1.5957691216057308) + T(0.07135481627260025) * cubic_weight * x * x;
}

template <class T, int N>
__device__ Array<T, N> apply_activation(Index activation, const Array<T, N>& input) {
    if (activation == RELU) return input.map([](T x) { return clamp_min(x, T(0)); });
    if (activation == TANH) return input.map([](T x) { return tanh(x); });
    if (activation == SIGMOID) return input.map([](T x) { return sigmoid(x); });
    if (activation == SILU) return input.map([](T x) { return silu(x); });
    const auto clamped = input.map([](T x) { return clamp_min(x, T(-GELU_LIMIT)); });
    if (activation == GELU) return clamped.map([](T x) { return x * normal_cdf(x); });
    return clamped.map([](T x) { return x * sigmoid(x * gelu_polynomial(x, T(1))); });
}

__device__ inline bool derivative_needs_input(Index activation) {
    return activation == GELU || activation == GELU_TANH || activation == SILU;
}

// Not for RELU. `saved` is the forward input if derivative_needs_input, and otherwise the output.
template <class T, int N>
__device__ Array<T, N> derivative(Index activation, const Array<T, N>& saved) {
    if (activation == TANH) return saved.map([](T y) { return (1 - y) * (1 + y); });
    if (activation == SIGMOID) return saved.map([](T y) { return y * (1 - y); });
    if (activation == SILU) return saved.map([](T x) { return sigmoid_gate_derivative(x, x); });
    const auto clamped = saved.map([](T x) {
        return clamp_max(clamp_min(x, T(-GELU_LIMIT)), T(GELU_LIMIT));
    });
    if (activation == GELU) {
        return clamped.map([](T x) {
            return normal_cdf(x) + x * T(0.3989422804014327) * exp(T(-0.5) * x * x);
        });
    }
    return clamped.map([](T x) {
        return sigmoid_gate_derivative(x * gelu_polynomial(x, T(1)), x * gelu_polynomial(x, T(3)));
    });
}

// Returns the gradient with respect to the activation's input.
template <class T, int N>
__device__ Array<T, N> backpropagate(Index activation, Array<T, N> dy, const Array<T, N>& saved) {
    if (activation != RELU) return dy * derivative(activation, saved);
    FOR(i, N) if (saved[i] <= 0) dy[i] = 0;
    return dy;
}
