// Lets the kernels take their AVX-512 branches with only AVX2 underneath, through SIMDe.
#include <Python.h>  // must come before any system header
#include <immintrin.h>
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#define __AVX512F__ 1

// What SIMDe lacks, or does in a way that hides faults. Each follows Intel's definition.
namespace emulated {
template <class T> struct Register { typedef T Type __attribute__((vector_size(64))); };
template <class T> using Lanes = typename Register<T>::Type;

// Memory under a clear mask bit is not touched.
template <class T> inline Lanes<T> masked_load(unsigned mask, const T* p) {
    Lanes<T> x{};
    for (unsigned i = 0; i < 64 / sizeof(T); i++) if (mask >> i & 1) x[i] = p[i];
    return x;
}
template <class T> inline void masked_store(T* p, unsigned mask, Lanes<T> x) {
    for (unsigned i = 0; i < 64 / sizeof(T); i++) if (mask >> i & 1) p[i] = x[i];
}
// The instruction faults on an address that is not a multiple of 64.
template <class T> inline void stream(T* p, Lanes<T> x) {
    if ((uintptr_t)p % 64) __builtin_trap();
    __builtin_memcpy(p, &x, 64);
}
template <class From, class To, class Vector> inline Lanes<To> convert(Vector x) {
    typedef From Source __attribute__((vector_size(sizeof(Vector))));
    return __builtin_convertvector((Source)x, Lanes<To>);
}
// For a vector of 16 integers.
template <class Vector, class T> inline Vector masked_load_integers(unsigned mask, const T* p) {
    T values[16] = {};
    for (unsigned i = 0; i < 16; i++) if (mask >> i & 1) values[i] = p[i];
    Vector x;
    __builtin_memcpy(&x, values, sizeof x);
    return x;
}
inline unsigned test_bytes(__m128i a, __m128i b) {
    return ~_mm_movemask_epi8(_mm_cmpeq_epi8(a & b, __m128i{})) & 0xFFFF;
}
inline unsigned compare_greater_equal(__m256i a, __m256i b) {
    unsigned mask = 0;
    for (int i = 0; i < 16; i++) mask |= (((__v16hu)a)[i] >= ((__v16hu)b)[i]) << i;
    return mask;
}
inline Lanes<float> convert_float16(__m256i x) {
    __m256 halves[2];
    for (int i = 0; i < 2; i++) asm("vcvtph2ps %1, %0" : "=x"(halves[i]) : "x"(__m128i{x[2 * i], x[2 * i + 1]}));
    Lanes<float> result;
    __builtin_memcpy(&result, halves, sizeof result);
    return result;
}
}  // namespace emulated

#define _mm512_maskz_loadu_ps emulated::masked_load<float>
#define _mm512_maskz_loadu_pd emulated::masked_load<double>
#define _mm512_mask_storeu_ps emulated::masked_store<float>
#define _mm512_mask_storeu_pd emulated::masked_store<double>
#define _mm512_stream_ps emulated::stream<float>
#define _mm512_stream_pd emulated::stream<double>
#define _mm512_cvtepu16_epi32 emulated::convert<uint16_t, int32_t>
#define _mm512_cvtepi32_ps emulated::convert<int32_t, float>
#undef _mm512_madd_epi16  // SIMDe's alias for it has the wrong arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm_maskz_loadu_epi8
#undef _mm256_maskz_loadu_epi16
#undef _mm_test_epi8_mask
#undef _mm256_cmpge_epu16_mask
#undef _mm512_cvtph_ps
#define _mm_maskz_loadu_epi8 emulated::masked_load_integers<__m128i, uint8_t>
#define _mm256_maskz_loadu_epi16 emulated::masked_load_integers<__m256i, uint16_t>
#define _mm_test_epi8_mask emulated::test_bytes
#define _mm256_cmpge_epu16_mask emulated::compare_greater_equal
#define _mm512_cvtph_ps emulated::convert_float16

// No register holds an emulated vector, so the kernels' register constraints cannot be met.
#define EMULATED_VECTORS
#include "shared/simd.h"
SIMD Vec<T> force_register(Vec<T>);
template <> inline Vec<float> force_register(Vec<float> x) { return x; }
template <> inline Vec<double> force_register(Vec<double> x) { return x; }
