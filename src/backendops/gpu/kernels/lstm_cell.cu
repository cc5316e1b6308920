// One LSTM time step, from the pre-activation gates. Backward recomputes the forward step.
//
// `gates` and `dgates` have shape (rows, 4 * width), in the order input, forget, candidate, output.
// The other matrices have shape (rows, width).

#include "activation.cuh"
#include "matrix_indexer.cuh"

template <class T, int VEC> struct LstmStep {
    Array<T, VEC> input, forget, candidate, output, previous_cell, new_cell, tanh_cell;

    __device__ LstmStep(
        const MatrixIndexer<T, VEC>& indexer, Matrix<const T> gates, Matrix<const T> cell
    ) {
        input = indexer.load(gates, 0);
        forget = indexer.load(gates, 1);
        candidate = indexer.load(gates, 2);
        output = indexer.load(gates, 3);
        previous_cell = indexer.load(cell);
        input = apply_activation(SIGMOID, input);
        forget = apply_activation(SIGMOID, forget);
        candidate = apply_activation(TANH, candidate);
        output = apply_activation(SIGMOID, output);
        new_cell = forget * previous_cell + input * candidate;
        tanh_cell = apply_activation(TANH, new_cell);
    }
};

template <class T, int VEC>
__global__ void lstm_cell(
    Index rows, Index width, Matrix<const T> cell, Matrix<const T> gates,
    Matrix<T> new_hidden, Matrix<T> new_cell
) {
    const MatrixIndexer<T, VEC> indexer(width);
    if (indexer.row >= rows) return;
    const LstmStep<T, VEC> step(indexer, gates, cell);
    indexer.store(new_hidden, step.output * step.tanh_cell);
    indexer.store(new_cell, step.new_cell);
}

// `dhidden` or `dcell` may be null, and `dprevious_cell` may alias `dcell`.
template <class T, int VEC>
__global__ void lstm_cell_grad(
    Index rows, Index width, Matrix<const T> cell, Matrix<const T> gates,
    Matrix<const T> dhidden, Matrix<const T> dcell, Matrix<T> dgates, Matrix<T> dprevious_cell
) {
    const MatrixIndexer<T, VEC> indexer(width);
    if (indexer.row >= rows) return;
    const auto dh = indexer.load(dhidden), upstream_dc = indexer.load(dcell);
    const LstmStep<T, VEC> step(indexer, gates, cell);
    const auto dc = upstream_dc + dh * step.output * derivative(TANH, step.tanh_cell);
    indexer.store(dgates, dc * step.candidate * derivative(SIGMOID, step.input), 0);
    indexer.store(dgates, dc * step.previous_cell * derivative(SIGMOID, step.forget), 1);
    indexer.store(dgates, dc * step.input * derivative(TANH, step.candidate), 2);
    indexer.store(dgates, dh * step.tanh_cell * derivative(SIGMOID, step.output), 3);
    indexer.store(dprevious_cell, dc * step.forget);
}
