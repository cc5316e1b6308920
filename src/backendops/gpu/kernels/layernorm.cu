// Layer norm and RMS norm of s = dropout(x) + residual. A RESIDENT row reads each input once.
//
// `gamma` and `beta` have shape (width,), and the other matrices (rows, width). `stats` has shape
// (rows, 2): each row's mean and reciprocal standard deviation (rstd).

#include "philox.cuh"
#include "rows.cuh"

// Returns a power of two that scales `magnitude` to about 1, so squares stay in float32's range.
__device__ inline float get_unit_scale(float magnitude) {
    const int exponent = __float_as_int(magnitude) >> 23 & 0xFF;
    return __int_as_float((exponent < 253 ? 254 - exponent : 1) << 23);
}

__device__ inline double get_unit_scale(double) { return 1; }

// `residual` and `residual_sum` may be null. A null `beta` selects RMS norm, whose mean is 0.
template <class T, int VEC, bool RESIDENT>
__global__ void ROW_LAUNCH_BOUNDS(IS_FLOAT32<T> && VEC != 1 && RESIDENT ? 2 : 1) add_norm(
    Index rows, Index width, Matrix<const T> x, Matrix<const T> residual, Matrix<const T> gamma,
    Matrix<const T> beta, Matrix<T> residual_sum, Matrix<T> out, double sqrt_eps,
    const Dropout dropout, double* stats
) {
    // Without `residual_sum`, a non-resident row stores s in `out` between passes.
    const auto s_buffer = residual_sum || RESIDENT ? residual_sum : out;
    const Row<T, VEC, RESIDENT> row(rows, width);
    const T inverse_width = 1 / T(width), min_std = sqrt_eps;
    RowFragment<T, VEC, RESIDENT> s;
    CompensatedSum<T, 2> partial_means;  // of s and of |s|
    row.for_each_chunk([&](auto chunk) {
        s = chunk.load(x);
        const auto addend = chunk.load(residual);
        if (dropout.is_enabled()) s = chunk.pad(dropout.apply(s, chunk), 0);
        s = s + addend;
        if (s_buffer) chunk.store(s_buffer, s);
        const auto scaled = s * inverse_width;
        partial_means.add({scaled.sum(), scaled.map([](T value) { return fabs(value); }).sum()});
    });
    const auto means = group_sums(partial_means.result());

    // Corrected two-pass variance. The mean is mean_high + mean_low, where mean_low is the first
    // moment about mean_high.
    const T mean_high = beta ? means[0] : 0;
    const T scale = get_unit_scale(means[1] + min_std);
    CompensatedSum<T, 2> partial_moments;
    row.for_each_chunk([&](auto chunk) {
        if (!RESIDENT) s = chunk.load(s_buffer);
        const auto centered = chunk.pad((s - mean_high) * scale, 0);
        partial_moments.add({centered.sum(), (centered * centered).sum()});
    });
    const auto moments = group_sums(partial_moments.result());
    const T scaled_low = beta ? moments[0] / T(width) : 0;
    const T mean_low = scaled_low / scale;
    const T variance = moments[1] / T(width) - scaled_low * scaled_low;
    // For a large constant row, the variance is 0 and the scaled eps would underflow.
    const T rstd = variance <= 0
        ? 1 / min_std
        : scale / sqrt(variance + (min_std * scale) * (min_std * scale));
    if (row.is_leader()) {
        stats[2 * row.index] = double(mean_high) + mean_low;
        stats[2 * row.index + 1] = rstd;
    }

    row.for_each_chunk([&](auto chunk) {
        if (!RESIDENT) s = chunk.load(s_buffer);
        chunk.store(out, (s - mean_high - mean_low) * rstd * chunk.load(gamma) + chunk.load(beta));
    });
}

// `dsum`, `residual` and `dx` may be null, and `subtract_mean` is 0 for RMS norm.
//
// Each row group accumulates dgamma and dbeta over its rows into `partials`, of shape
// (2, groups, width), which must be zeroed unless RESIDENT. A single-block grid may also be passed
// `parameter_grads`, of shape (2, width), and then reduces `partials` into it.
template <class T, int VEC, bool RESIDENT>
__global__ void ROW_LAUNCH_BOUNDS(1) add_norm_grad(
    Index rows, Index width, Matrix<const T> dy, Matrix<const T> dsum, Matrix<const T> x,
    Matrix<const T> residual, Matrix<const T> gamma, Matrix<T> dx, Matrix<T> dresidual,
    const double* stats, Index subtract_mean, const Dropout dropout, T* partials, T* parameter_grads
) {
    using Column = typename Row<T, VEC, RESIDENT>::Column;
    const Index group = Index(blockIdx.x) * blockDim.y + threadIdx.y;
    const Matrix<T> group_dgamma{partials + group * width, 0};
    const Matrix<T> group_dbeta{group_dgamma.data + Index(gridDim.x) * blockDim.y * width, 0};
    auto dgamma = RowFragment<T, VEC, RESIDENT>::full(0), dbeta = dgamma;

    for (Index block = blockIdx.x; block * blockDim.y < rows; block += gridDim.x) {
        const Row<T, VEC, RESIDENT> row(rows, width, block);
        T rstd;
        RowFragment<T, VEC, RESIDENT> grad, xhat, sum_grad;
        const auto load = [&](auto chunk) {
            grad = chunk.load(dy);
            const auto s = chunk.load(x), addend = chunk.load(residual);
            // `stats` is loaded last, so that its latency does not stall the loads above.
            const double mean = stats[2 * row.index];
            const T mean_high = mean, mean_low = mean - mean_high;
            rstd = stats[2 * row.index + 1];
            xhat = chunk.pad((s + addend - mean_high - mean_low) * rstd, 0);
        };

        CompensatedSum<T, 2> partial_sums;
        row.for_each_chunk([&](auto chunk) {
            load(chunk);
            if (!RESIDENT) dgamma = chunk.load(group_dgamma), dbeta = chunk.load(group_dbeta);
            dgamma = dgamma + grad * xhat;
            dbeta = dbeta + grad;
            if (!RESIDENT) chunk.store(group_dgamma, dgamma), chunk.store(group_dbeta, dbeta);
            grad = grad * chunk.load(gamma);
            partial_sums.add({grad.sum(), (grad * xhat).sum()});
            if (RESIDENT) sum_grad = chunk.load(dsum);  // its latency overlaps the reduction
        });
        const auto row_sums = group_sums(partial_sums.result());
        const T grad_mean = subtract_mean ? row_sums[0] / T(width) : 0;
        const T projection = row_sums[1] / T(width);

        row.for_each_chunk([&](auto chunk) {
            if (!RESIDENT) {
                load(chunk);
                grad = grad * chunk.load(gamma);
                sum_grad = chunk.load(dsum);
            }
            const auto ds = (grad - grad_mean - xhat * projection) * rstd + sum_grad;
            chunk.store(dresidual, ds);
            if (dx) chunk.store(dx, dropout.is_enabled() ? dropout.apply(ds, chunk) : ds);
        });
    }

    if (RESIDENT) {
        const RowChunk<T, VEC, RESIDENT> chunk{0, 0, Column(width)};
        chunk.store(group_dgamma, dgamma);
        chunk.store(group_dbeta, dbeta);
    }
    if (!parameter_grads) return;
    __syncthreads();
    const int threads = blockDim.x * blockDim.y;
    for (Index i = threadIdx.y * blockDim.x + threadIdx.x; i < 2 * width; i += threads) {
        const T* const column = partials + (i < width ? i : i + (blockDim.y - 1) * width);
        CompensatedSum<T> sum;
        _Pragma("unroll 8") for (unsigned n = 0; n < blockDim.y; ++n) sum.add({column[n * width]});
        parameter_grads[i] = sum.result()[0];
    }
}
