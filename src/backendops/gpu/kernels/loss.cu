// Cross-entropy on (rows, width) logits. Forward and backward each read them once, at any width.
//
// `targets` and `losses` have shape (rows,). `stats` has shape (rows, 2): each row's maximum, and
// the log of its sum of exp(logit - maximum).

#include "online_softmax.cuh"

template <class T, int VEC>
__global__ void ROW_LAUNCH_BOUNDS(IS_FLOAT32<T> ? 2 : 1) cross_entropy(
    Index rows, Index width, Matrix<const T> logits, const Index* targets, Index ignore_index,
    double label_smoothing, T* losses, T* stats
) {
    Row<T, VEC, false> row(rows, width);
    const Index target = targets[row.index];
    const bool is_leader = row.is_leader(), has_target = target != ignore_index;
    if (!has_target) row.width = 0;
    const T target_logit = has_target ? logits.row(row.index)[target] : 0;

    // Label smoothing needs the mean logit. Subtracting the shift first avoids cancellation.
    const T smoothing = label_smoothing, inverse_width = 1 / T(width);
    OnlineSoftmax<T> softmax;
    CompensatedSum<T> shifted_mean;
    int count = 0;  // of the logits that this thread has added to shifted_mean
    const auto reshift_mean = [&](T old_shift) {
        shifted_mean.add({count * inverse_width * (old_shift - softmax.shift())});
    };
    row.for_each_chunk([&](auto chunk) {
        const auto values = chunk.load(logits, -infinity<T>());
        const T old_shift = softmax.shift();
        softmax.update(values);
        if (smoothing == 0) return;
        reshift_mean(old_shift);
        shifted_mean.add({chunk.pad((values - softmax.shift()) * inverse_width, 0).sum()});
        FOR(i, chunk.SIZE) count += chunk.in_bounds(i);
    });
    const T old_shift = softmax.shift();
    const T log_sum = log(softmax.reduce_over_group());
    T loss = log_sum - (target_logit - softmax.row_max);
    if (smoothing != 0) {
        reshift_mean(old_shift);
        loss = (1 - smoothing) * loss + smoothing * (log_sum - group_sum(shifted_mean.result()[0]));
    }

    if (!is_leader) return;
    losses[row.index] = has_target ? loss : 0;
    stats[2 * row.index] = has_target ? softmax.row_max : 0;
    stats[2 * row.index + 1] = has_target ? log_sum : 0;
}

// The smoothed target distribution is `uniform` for each class, plus `confidence` for the target.
// `dloss_stride` is 0 for a reduced loss, and otherwise 1. `out` may alias `logits`.
template <class T, int VEC>
__global__ void ROW_LAUNCH_BOUNDS(IS_FLOAT32<T> ? 2 : 1) cross_entropy_grad(
    Index rows, Index width, Matrix<const T> logits, Matrix<T> out, const Index* targets,
    Index ignore_index, double uniform, double confidence, const T* stats, const T* dloss,
    Index dloss_stride, double scale
) {
    const Row<T, VEC, false> row(rows, width);
    const Index target = targets[row.index];
    const T row_max = stats[2 * row.index], log_sum = stats[2 * row.index + 1];
    const T row_scale = T(scale) * dloss[row.index * dloss_stride];
    row.for_each_chunk([&](auto chunk) {
        auto grad = RowFragment<T, VEC, false>::full(0);
        if (target != ignore_index) {
            const auto log_p = chunk.load(logits) - row_max - log_sum;
            grad = log_p.map([](T x) { return exp(x); }) - T(uniform);
            FOR(i, chunk.SIZE) if (chunk.column(i) == target) grad[i] -= T(confidence);
            grad = grad * row_scale;
        }
        chunk.store(out, grad);
    });
}
