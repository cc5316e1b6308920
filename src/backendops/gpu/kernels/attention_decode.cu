// Float32 attention for a few queries on a long KV cache, split over keys as in Flash-Decoding.
//
// The queries of the heads that share a KV head are stacked as rows. A block takes DECODE_ROWS of
// them and split blockIdx.y of their keys. A row group of blockDim.x threads holds VEC columns
// each, and has its own online softmax over its part of the split. There is no dropout or
// `cu_seqlens`.

#include "attention.cuh"
#include "rows.cuh"

constexpr int DECODE_THREADS = 128, DECODE_ROWS = 4, STEP_KEYS = 4, VEC = 8;
constexpr int MIN_GROUP_SIZE = 4;

using Vector = Array<float, VEC>;

// The result of attention over part of the keys, before it is divided by `sum`, for one column.
struct PartialResult {
    float row_max, sum, value;
};

// Merges `count` partial results in a fixed order.
template <class F> __device__ PartialResult merge_partials(int count, F get_partial) {
    PartialResult total{-infinity<float>(), 0, 0};
    _Pragma("unroll 8") for (int i = 0; i < count; ++i) {
        total.row_max = fmax(total.row_max, get_partial(i).row_max);
    }
    _Pragma("unroll 8") for (int i = 0; i < count; ++i) {
        const PartialResult partial = get_partial(i);
        const float weight = exp_approx(partial.row_max - get_shift(total.row_max));
        total.sum += weight * partial.sum;
        if (weight != 0) total.value += weight * partial.value;
    }
    return total;
}

// `row` is the linear index in (total_heads, queries). `stats` may be null.
__device__ inline void store_result(
    const Geometry& shape, unsigned row, int column, PartialResult result, float* y,
    SoftmaxStats* stats
) {
    const SoftmaxStats row_stats{get_shift(result.row_max), result.sum};
    const OutputMatrix out(shape, Y, y, row / unsigned(shape.queries));
    out.row(row % unsigned(shape.queries))[column] = result.value * row_stats.get_inverse_sum();
    if (stats && column == 0) stats[row] = row_stats;
}

// What the loop over keys needs about one query. A row past the last one has no keys.
struct DecodeRow {
    Span keys;
    const bool* mask;
    const float* bias;
    const char* q;
};

// With one split it writes `y` and `stats`. With more it writes `partials`, of shape
// (total_heads * queries, splits, value_dim + 2), where each row ends with row_max and sum.
__global__ void __launch_bounds__(DECODE_THREADS, 3) decode_attention(
    const Geometry shape, const Arguments args, float* partials, float* y, SoftmaxStats* stats
) {
    __shared__ DecodeRow rows[DECODE_ROWS];
    __shared__ Vector group_values[DECODE_ROWS][DECODE_THREADS];
    __shared__ float2 group_stats[DECODE_ROWS][DECODE_THREADS / MIN_GROUP_SIZE];
    const unsigned stacked_rows = shape.group_size * shape.queries, query_count = shape.queries;
    const unsigned blocks_per_head = (stacked_rows + DECODE_ROWS - 1) / DECODE_ROWS;
    const unsigned first_stacked_row = blockIdx.x % blocks_per_head * DECODE_ROWS;
    const unsigned first_row = blockIdx.x / blocks_per_head * stacked_rows + first_stacked_row;
    const int row_count = min(int(stacked_rows - first_stacked_row), DECODE_ROWS);
    const int thread = threadIdx.y * blockDim.x + threadIdx.x, column = VEC * threadIdx.x;

    // All rows have the same k and v, so each thread can take those from any row's head.
    const unsigned own_row = first_row + min(thread, row_count - 1);
    const Head head(shape, args, own_row / query_count, get_full_sequence(shape));
    if (thread < DECODE_ROWS) {
        const int query = own_row % query_count;
        rows[thread] = {
            thread < row_count ? head.get_keys({query, query + 1}) : Span{},
            head.get_address<bool>(MASK, query, 0),
            head.get_address<float>(BIAS, query, 0),
            reinterpret_cast<const char*>(head.get_address<float>(Q, query, 0))};
    }
    __syncthreads();
    Span keys{};
    Vector q[DECODE_ROWS], y_sums[DECODE_ROWS] = {};
    FOR(r, DECODE_ROWS) {
        keys = keys.unite(rows[r].keys);
        StridedMatrix query = head.get_matrix(Q);
        query.data = rows[r].q;
        q[r] = query.load<VEC>(0, column);
    }
    const int block_step = STEP_KEYS * blockDim.y, splits = gridDim.y;
    const int steps = (max(keys.stop - keys.start, 0) + block_step - 1) / block_step;
    const int split_keys = (steps + splits - 1) / splits * block_step;
    keys.start += blockIdx.y * split_keys;
    StridedMatrix k = head.get_matrix(K), v = head.get_matrix(V);
    k.rows = v.rows = keys.stop = min(keys.start + split_keys, keys.stop);

    const float scale = args.scale;
    auto row_max = Array<float, DECODE_ROWS>::full(-infinity<float>());
    auto row_sum = Array<float, DECODE_ROWS>::full(0);
    for (int start = keys.start; start < keys.stop; start += block_step) {
        const int first_key = start + STEP_KEYS * threadIdx.y;
        Vector k_rows[STEP_KEYS], v_rows[STEP_KEYS];
        k.load_packed(k_rows, first_key, 1, column);
        v.load_packed(v_rows, first_key, 1, column);
        auto dots = Array<float, DECODE_ROWS * STEP_KEYS>::full(0);
        FOR(j, STEP_KEYS) {
            const Vector key = k.unpack(k_rows[j]);
            FOR(r, DECODE_ROWS) FOR(i, VEC) dots[STEP_KEYS * r + j] += q[r][i] * key[i];
        }
        dots = group_sums(dots);
        FOR(j, STEP_KEYS) v_rows[j] = v.unpack(v_rows[j]);
        FOR(r, DECODE_ROWS) {
            if (r >= row_count) break;
            const Span row_keys = rows[r].keys;
            Array<float, STEP_KEYS> scores;
            FOR(j, STEP_KEYS) {
                const bool in_span = row_keys.contains(first_key + j);
                scores[j] = in_span ? dots[STEP_KEYS * r + j] * scale : -infinity<float>();
            }
            if (head.has(MASK) || head.has(BIAS)) {
                FOR(j, STEP_KEYS) {
                    const int key = first_key + j;
                    if (!row_keys.contains(key)) continue;
                    if (head.has(BIAS)) {
                        scores[j] = add_bias(scores[j], rows[r].bias[key * shape.strides[BIAS][1]]);
                    }
                    if (head.has(MASK) && !rows[r].mask[key * shape.strides[MASK][1]]) {
                        scores[j] = -infinity<float>();
                    }
                }
            }
            const float old_max = row_max[r];
            FOR(j, STEP_KEYS) row_max[r] = fmax(row_max[r], scores[j]);
            const float shift = get_shift(row_max[r]), rescale = exp_approx(old_max - shift);
            const auto p = scores.map([&](float x) { return exp_approx(x - shift); });
            row_sum[r] = row_sum[r] * rescale + p.sum();
            y_sums[r] = y_sums[r] * rescale;
            // A masked key's value may be NaN.
            FOR(j, STEP_KEYS) if (p[j] != 0) y_sums[r] = y_sums[r] + v_rows[j] * p[j];
        }
    }

    FOR(r, DECODE_ROWS) {
        group_values[r][thread] = y_sums[r];
        if (threadIdx.x == 0) group_stats[r][threadIdx.y] = {row_max[r], row_sum[r]};
    }
    __syncthreads();
    const int value_dim = shape.value_dim;
    for (int element = thread; element < row_count * value_dim; element += DECODE_THREADS) {
        const int r = element / value_dim, c = element % value_dim;
        const PartialResult result = merge_partials(blockDim.y, [&](int group) {
            const float value = group_values[r][group * blockDim.x + c / VEC][c % VEC];
            return PartialResult{group_stats[r][group].x, group_stats[r][group].y, value};
        });
        if (splits == 1) {
            store_result(shape, first_row + r, c, result, y, stats);
            continue;
        }
        const Index partial = Index(first_row + r) * splits + blockIdx.y;
        float* const out = partials + partial * (value_dim + 2);
        out[c] = result.value;
        if (c == 0) out[value_dim] = result.row_max, out[value_dim + 1] = result.sum;
    }
}

// Merges the splits of `decode_attention`, with a thread for each element of `y`.
__global__ void merge_attention_splits(
    const Geometry shape, Index splits, const float* partials, float* y, SoftmaxStats* stats
) {
    const Index value_dim = shape.value_dim, row = global_thread_index() / value_dim;
    const int column = global_thread_index() - row * value_dim;
    if (row >= shape.total_heads * shape.queries) return;
    const PartialResult result = merge_partials(splits, [&](int split) {
        const float* const partial = partials + (row * splits + split) * (value_dim + 2);
        return PartialResult{partial[value_dim], partial[value_dim + 1], partial[column]};
    });
    store_result(shape, row, column, result, y, stats);
}
