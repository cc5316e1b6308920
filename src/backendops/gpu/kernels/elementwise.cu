// Elementwise copy and arithmetic. All loads precede the stores, so an output may alias an input.

#include "elementwise_indexer.cuh"

template <class T, class Layout> __global__ void copy(const Layout layout, Input<T> x, T* out) {
    for_each_vector<T>(layout, [&](auto indexer) { indexer.store(1, out, x.load(indexer, 0)); });
}

template <class T, class Layout>
__global__ void add(const Layout layout, Input<T> a, Input<T> b, T* out) {
    for_each_vector<T>(layout, [&](auto indexer) {
        indexer.store(2, out, a.load(indexer, 0) + b.load(indexer, 1));
    });
}

template <class T, class Layout>
__global__ void mul(const Layout layout, Input<T> a, Input<T> b, T* out) {
    for_each_vector<T>(layout, [&](auto indexer) {
        indexer.store(2, out, a.load(indexer, 0) * b.load(indexer, 1));
    });
}

template <class T, class Layout>
__global__ void divide(const Layout layout, Input<T> a, Input<T> b, T* out) {
    for_each_vector<T>(layout, [&](auto indexer) {
        indexer.store(2, out, a.load(indexer, 0) / b.load(indexer, 1));
    });
}

template <class T, class Layout>
__global__ void mul_grad(const Layout layout, const T* dy, const T* a, const T* b, T* da, T* db) {
    for_each_vector<T>(layout, [&](auto indexer) {
        const auto grad = indexer.load(0, dy);
        const auto a_values = indexer.load(1, a), b_values = indexer.load(2, b);
        indexer.store(3, da, grad * b_values);
        indexer.store(4, db, grad * a_values);
    });
}

template <class T, class Layout>
__global__ void mul_mul_add(
    const Layout layout, Input<T> a, Input<T> b, Input<T> c, Input<T> d, T* out
) {
    for_each_vector<T>(layout, [&](auto indexer) {
        const auto a_values = a.load(indexer, 0), b_values = b.load(indexer, 1);
        const auto c_values = c.load(indexer, 2), d_values = d.load(indexer, 3);
        indexer.store(4, out, a_values * b_values + c_values * d_values);
    });
}

template <class T, class Layout>
__global__ void mul_mul_add_grad(
    const Layout layout, const T* dy, const T* a, const T* b, const T* c, const T* d,
    T* da, T* db, T* dc, T* dd
) {
    for_each_vector<T>(layout, [&](auto indexer) {
        const auto grad = indexer.load(0, dy);
        const auto a_values = indexer.load(1, a), b_values = indexer.load(2, b);
        const auto c_values = indexer.load(3, c), d_values = indexer.load(4, d);
        indexer.store(5, da, grad * b_values);
        indexer.store(6, db, grad * a_values);
        indexer.store(7, dc, grad * d_values);
        indexer.store(8, dd, grad * c_values);
    });
}
