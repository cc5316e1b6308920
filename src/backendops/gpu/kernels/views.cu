// Concatenation of many arrays in one launch.

#include "matrix_indexer.cuh"

constexpr int MAX_SOURCES = 32;

// Contiguous (rows, width) matrices, and the output column at which each one starts.
template <class T> struct Sources {
    struct {
        const T* data;
        Index width, start;
    } source[MAX_SOURCES];
};

// blockIdx.y selects the source. `out` is contiguous with shape (rows, width).
template <class T, int VEC>
__global__ void concat(Index rows, Index width, const Sources<T> sources, T* out) {
    const auto source = sources.source[blockIdx.y];
    const MatrixIndexer<T, VEC> indexer(source.width);
    if (indexer.row >= rows) return;
    const Matrix<T> destination{out + source.start, width};
    indexer.store(destination, indexer.load(Matrix<const T>{source.data, source.width}));
}
