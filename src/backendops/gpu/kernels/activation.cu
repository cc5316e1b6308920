// Activations, gated linear units, and their gradients.

#include "activation.cuh"
#include "elementwise_indexer.cuh"
#include "matrix_indexer.cuh"

template <class T, class Layout>
__global__ void activate(const Layout layout, const T* x, T* out, Index activation) {
    for_each_vector<T>(layout, [&](auto indexer) {
        indexer.store(1, out, apply_activation(activation, indexer.load(0, x)));
    });
}

// The GEMM epilogue: out = activation(out + beta * c).
template <class T, class Layout>
__global__ void add_activate(
    const Layout layout, const T* c, T* out, double beta, Index activation
) {
    for_each_vector<T>(layout, [&](auto indexer) {
        const auto addend = indexer.load(0, c), sum = indexer.load(1, out);
        indexer.store(1, out, apply_activation(activation, sum + addend * T(beta)));
    });
}

template <class T, class Layout>
__global__ void activate_grad(
    const Layout layout, const T* dy, const T* saved, T* out, Index activation
) {
    for_each_vector<T>(layout, [&](auto indexer) {
        const auto dx = backpropagate(activation, indexer.load(0, dy), indexer.load(1, saved));
        indexer.store(2, out, dx);
    });
}

// out = activation(x[:, :width]) * x[:, width:], for x of shape (rows, 2 * width).
template <class T, int VEC>
__global__ void glu(Index rows, Index width, Matrix<T> out, Matrix<const T> x, Index activation) {
    const MatrixIndexer<T, VEC> indexer(width);
    if (indexer.row >= rows) return;
    const auto gate = indexer.load(x, 0), value = indexer.load(x, 1);
    indexer.store(out, apply_activation(activation, gate) * value);
}

// dy has shape (rows, width). x and out have shape (rows, 2 * width).
template <class T, int VEC>
__global__ void glu_grad(
    Index rows, Index width, Matrix<const T> dy, Matrix<const T> x, Matrix<T> out, Index activation
) {
    const MatrixIndexer<T, VEC> indexer(width);
    if (indexer.row >= rows) return;
    const auto grad = indexer.load(dy);
    const auto gate = indexer.load(x, 0), value = indexer.load(x, 1);
    const auto activated = apply_activation(activation, gate);
    const auto saved = derivative_needs_input(activation) ? gate : activated;
    indexer.store(out, backpropagate(activation, grad * value, saved), 0);
    indexer.store(out, grad * activated, 1);
}
