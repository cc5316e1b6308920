// Rotary position embeddings. Each thread rotates VEC pairs.

#include "axes.cuh"
#include "matrix_indexer.cuh"

// x and out have shape (rows, 2 * pairs), and cos and sin (rows, pairs). `outer` gives the offsets
// of a row in x, cos and sin, whose rows are contiguous. `out` is contiguous, and may alias `x`.
template <class T, int VEC>
__global__ void rotary(
    Index rows, Index pairs, const Axes<3> outer, const T* x, const T* cos, const T* sin, T* out,
    Index interleaved, Index inverse
) {
    const MatrixIndexer<T, VEC> indexer(pairs);
    if (indexer.row >= rows) return;
    const auto offsets = outer.offsets(indexer.row);
    const Index first = interleaved ? 2 * indexer.column : indexer.column;
    const Index second = first + (interleaved ? VEC : pairs);
    T inputs[2 * VEC], rotated[2 * VEC], cosines[VEC], sines[VEC];
    load_vector<VEC>(x + offsets[0] + first, inputs);
    load_vector<VEC>(x + offsets[0] + second, inputs + VEC);
    load_vector<VEC>(cos + offsets[1] + indexer.column, cosines);
    load_vector<VEC>(sin + offsets[2] + indexer.column, sines);
    const auto rotate = [&](int pair, int a, int b) {
        const T sine = inverse ? -sines[pair] : sines[pair];
        rotated[a] = inputs[a] * cosines[pair] - inputs[b] * sine;
        rotated[b] = inputs[b] * cosines[pair] + inputs[a] * sine;
    };
    if (interleaved) {
        FOR(i, VEC) rotate(i, 2 * i, 2 * i + 1);
    } else {
        FOR(i, VEC) rotate(i, i, VEC + i);
    }
    store_vector<VEC>(out + indexer.row * 2 * pairs + first, rotated);
    store_vector<VEC>(out + indexer.row * 2 * pairs + second, rotated + VEC);
}
