// Softmax over the rows of a (rows, width) matrix.

#include "online_softmax.cuh"

// `out` may alias `x`. A row that is all -inf gives NaN.
template <class T, int VEC, bool RESIDENT>
__global__ void ROW_LAUNCH_BOUNDS(IS_FLOAT32<T> && RESIDENT ? 2 : 1) softmax(
    Index rows, Index width, Matrix<const T> x, Matrix<T> out
) {
    row_softmax(
        Row<T, VEC, RESIDENT>(rows, width), infinity<T>() - infinity<T>(),
        [&](auto chunk) { return chunk.load(x, -infinity<T>()); },
        [&](auto chunk, const auto& probabilities) { chunk.store(out, probabilities); });
}

// out = y * (dy - dot(dy, y)), for each row.
template <class T, int VEC, bool RESIDENT>
__global__ void ROW_LAUNCH_BOUNDS(IS_FLOAT32<T> && RESIDENT ? 2 : 1) softmax_grad(
    Index rows, Index width, Matrix<const T> dy, Matrix<const T> y, Matrix<T> out
) {
    const Row<T, VEC, RESIDENT> row(rows, width);
    RowFragment<T, VEC, RESIDENT> grad, probabilities;
    const auto load = [&](auto chunk) { grad = chunk.load(dy), probabilities = chunk.load(y); };
    CompensatedSum<T> sum;
    row.for_each_chunk([&](auto chunk) {
        load(chunk);
        sum.add({(grad * probabilities).sum()});
    });
    const T dot = group_sum(sum.result()[0]);
    row.for_each_chunk([&](auto chunk) {
        if (!RESIDENT) load(chunk);
        chunk.store(out, probabilities * (grad - dot));
    });
}
