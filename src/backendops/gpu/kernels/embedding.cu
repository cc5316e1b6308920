// Embedding lookup, its gradient without atomics, and index validation.

#include "matrix_indexer.cuh"
#include "rows.cuh"

// out[i] = table[ids[i]], where `out` is contiguous with shape (count, width). Each thread copies
// VEC elements. If VEC > 1, `column_stride` is 1.
template <class T, int VEC>
__global__ void embedding(
    Index count, Index width, const Index* ids, const T* table, Index row_stride,
    Index column_stride, T* out
) {
    const Index offset = global_thread_index() * VEC, row = offset / width;
    if (row >= count) return;
    T values[VEC];
    const T* const table_row = table + ids[row] * row_stride;
    load_vector<VEC>(table_row + (offset - row * width) * column_stride, values);
    store_vector<VEC>(out + offset, values);
}

// One pass of a stable merge sort, which merges every `fan_in` sorted runs of `run_length` ids. A
// thread computes its id's rank by counting the preceding ids in each of those runs. `order` holds
// each id's original position, and is null in the first pass.
__global__ void merge_runs(
    Index count, Index run_length, Index fan_in, const Index* ids, const Index* order,
    Index* merged_ids, Index* merged_order
) {
    const Index position = global_thread_index();
    if (position >= count) return;
    const Index id = ids[position];
    const Index merged_length = run_length * fan_in;
    const Index first = position - position % merged_length;
    const Index end = first + merged_length < count ? first + merged_length : count;
    const auto precedes = [&](Index other) { return ids[other] < id + (other < position); };
    Index rank = first;
    if (run_length == 1) {
        _Pragma("unroll 8") for (Index i = first; i < end; ++i) rank += precedes(i);
    } else {
        for (Index start = first; start < end; start += run_length) {
            Index low = start;
            for (Index high = start + run_length < end ? start + run_length : end; low < high;) {
                const Index middle = (low + high) / 2;
                if (precedes(middle)) low = middle + 1; else high = middle;
            }
            rank += low - start;
        }
    }
    merged_ids[rank] = id;
    merged_order[rank] = order ? order[position] : position;
}

// The rows of dy, of shape (count, width), sorted by id, so that equal ids form segments. The rows
// are also split into chunks of `chunk_size`, so that a frequent id is summed in parallel.
template <class T, int VEC> struct SortedRows {
    Index count, chunk_size;
    const Index *ids, *order;
    Matrix<const T> dy;

    __device__ bool continues_segment(Index position) const {
        return position > 0 && ids[position - 1] == ids[position];
    }

    // Sums the rows from `position` to the end of its segment or of its chunk, whichever is first.
    __device__ CompensatedSum<T, VEC> sum_from(
        Index position, MatrixIndexer<T, VEC> indexer
    ) const {
        CompensatedSum<T, VEC> sum;
        const Index chunk_end = (position / chunk_size + 1) * chunk_size;
        do {
            indexer.row = order[position];
            sum.add(indexer.load(dy));
        } while (++position < chunk_end && position < count && continues_segment(position));
        return sum;
    }
};

// For each chunk that starts inside a segment, writes its partial sum of that segment to its row
// of `partials`, which has shape (chunks, width).
template <class T, int VEC>
__global__ void sum_chunks(
    Index chunks, Index width, Matrix<T> partials, Matrix<const T> dy, Index count,
    Index chunk_size, const Index* ids, const Index* order
) {
    const SortedRows<T, VEC> sorted{count, chunk_size, ids, order, dy};
    const MatrixIndexer<T, VEC> indexer(width);
    if (indexer.row >= chunks || !sorted.continues_segment(indexer.row * chunk_size)) return;
    indexer.store(partials, sorted.sum_from(indexer.row * chunk_size, indexer).result());
}

// The threads at the start of each segment add its sum to dtable[id].
template <class T, int VEC>
__global__ void embedding_grad(
    Index count, Index width, Matrix<const T> dy, Matrix<const T> partials, Matrix<T> dtable,
    Index chunk_size, const Index* ids, const Index* order
) {
    const SortedRows<T, VEC> sorted{count, chunk_size, ids, order, dy};
    MatrixIndexer<T, VEC> indexer(width);
    if (indexer.row >= count || sorted.continues_segment(indexer.row)) return;
    const Index id = ids[indexer.row];
    auto sum = sorted.sum_from(indexer.row, indexer);
    indexer.row /= chunk_size;
    while (++indexer.row * chunk_size < count && ids[indexer.row * chunk_size] == id) {
        sum.add(indexer.load(partials));
    }
    indexer.row = id;
    sum.add(indexer.load(dtable));
    indexer.store(dtable, sum.result());
}

// `block_counts` has shape (gridDim.x, 2): how many of a block's indices are not `ignore_index`,
// and how many of those are outside [0, limit).
__global__ void count_indices(
    Index size, const Index* indices, Index limit, Index has_ignore_index, Index ignore_index,
    Index* block_counts
) {
    Array<Index, 2> counts{0, 0};
    for (Index i = global_thread_index(); i < size; i += Index(gridDim.x) * blockDim.x) {
        const Index index = indices[i];
        const bool is_counted = !has_ignore_index || index != ignore_index;
        counts[0] += is_counted;
        counts[1] += is_counted && (index < 0 || index >= limit);
    }
    counts = group_sums(counts);
    if (threadIdx.x == 0) FOR(i, 2) block_counts[2 * blockIdx.x + i] = counts[i];
}
