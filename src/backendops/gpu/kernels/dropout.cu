// Dropout. The mask is generated from the RNG state where it is used, and is never stored.

#include "elementwise_indexer.cuh"
#include "philox.cuh"

template <class T, class Layout>
__global__ void dropout(const Layout layout, const T* x, T* out, const Dropout rng) {
    for_each_vector<T>(layout, [&](auto indexer) {
        indexer.store(1, out, rng.apply(indexer.load(0, x), indexer));
    });
}
