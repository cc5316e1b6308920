// Vec<T>: one register of T, as wide as the instruction set that this build targets.
// Loads and stores take the number of elements that remain, so one loop covers a row and its tail.
// Cython copies headers into the build directory, and #pragma once would admit both copies.
#ifndef BACKENDOPS_SIMD_H
#define BACKENDOPS_SIMD_H
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// X86(sqrt, v) expands to the intrinsic for T and the vector width, such as _mm256_sqrt_ps(v).
#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64, REGISTER_COUNT = 32;
#define INTRINSIC(name) _mm512_##name
#elif defined(__AVX2__)
constexpr int VECTOR_BYTES = 32, REGISTER_COUNT = 16;
#define INTRINSIC(name) _mm256_##name
#elif defined(__x86_64__)
constexpr int VECTOR_BYTES = 16, REGISTER_COUNT = 16;
#define INTRINSIC(name) _mm_##name
#else
constexpr int VECTOR_BYTES = 16, REGISTER_COUNT = 32;
#endif
// Whether one fast instruction stores a partial vector.
constexpr bool HAS_MASKED_STORE = VECTOR_BYTES == 64;
#define X86(name, ...) \
    if constexpr (sizeof(T) == 4) return {INTRINSIC(name##_ps)(__VA_ARGS__)}; \
    else return {INTRINSIC(name##_pd)(__VA_ARGS__)}

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, typename Vec<T>::Bits{__VA_ARGS__})
#endif
#define FOR_EACH_LANE(i) _Pragma("GCC unroll 16") for (int i = 0; i < L; i++)
#define SIMD template <class T> static inline __attribute__((always_inline))
#define SIMD_STEP template <int H, class T, int... J> static inline __attribute__((always_inline))

// range() with a positive step. Cython's own makes a C loop only if the step is a literal.
struct Steps {
    struct iterator {
        ptrdiff_t index, step;
        ptrdiff_t operator*() const { return index; }
        iterator& operator++() { index += step; return *this; }
        bool operator!=(iterator end) const { return index < end.index; }
    };
    ptrdiff_t start, stop, step;
    iterator begin() const { return {start, step}; }
    iterator end() const { return {stop, step}; }
};
static inline Steps steps(ptrdiff_t start, ptrdiff_t stop, ptrdiff_t step) { return {start, stop, step}; }

template <class T> struct Vec {
    static constexpr int lanes = VECTOR_BYTES / sizeof(T);
    typedef std::conditional_t<sizeof(T) == 4, int32_t, int64_t> Int;
    typedef T Native __attribute__((vector_size(VECTOR_BYTES)));
    typedef T Unaligned __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T))));
    typedef Int Bits __attribute__((vector_size(VECTOR_BYTES)));
    typedef std::make_integer_sequence<int, lanes> Indices;
    Native v;
};

#define OPERATOR(op) \
    SIMD Vec<T> operator op(Vec<T> a, Vec<T> b) { return {a.v op b.v}; } \
    SIMD Vec<T> operator op(Vec<T> a, std::common_type_t<T> b) { return {a.v op b}; }
OPERATOR(+) OPERATOR(-) OPERATOR(*) OPERATOR(/) OPERATOR(^)
SIMD Vec<T> operator-(Vec<T> a) { return {-a.v}; }

SIMD constexpr ptrdiff_t lanes(T) { return Vec<T>::lanes; }
SIMD Vec<T> splat(T x) { return {x - typename Vec<T>::Native{}}; }
SIMD Vec<T> select_less(Vec<T> a, Vec<T> b, Vec<T> if_true, Vec<T> if_false) { return {a.v < b.v ? if_true.v : if_false.v}; }

SIMD_STEP typename Vec<T>::Bits lane_numbers(Vec<T>, std::integer_sequence<int, J...>) {
    return typename Vec<T>::Bits{J...};
}
SIMD typename Vec<T>::Bits make_prefix_mask(Vec<T> x, ptrdiff_t n) {
    return lane_numbers<0>(x, typename Vec<T>::Indices()) < typename Vec<T>::Int(n);
}
// The first n lanes of x, and the rest of `other`.
SIMD Vec<T> select_first(Vec<T> x, ptrdiff_t n, Vec<T> other) {
    if (__builtin_expect(n >= Vec<T>::lanes, 1)) return x;
    return {make_prefix_mask(x, n) ? x.v : other.v};
}

SIMD Vec<T> load(const T* p) { return {*(const typename Vec<T>::Unaligned*)p}; }
SIMD void store(T* p, Vec<T> x) { *(typename Vec<T>::Unaligned*)p = x.v; }

// Lanes from n up are zero, and their memory is not touched.
SIMD Vec<T> load(const T* p, ptrdiff_t n) {
    if (__builtin_expect(n >= Vec<T>::lanes, 1)) return load(p);
#if defined(__AVX512F__)
    X86(maskz_loadu, (1u << n) - 1, p);
#elif defined(__AVX2__)
    X86(maskload, p, (__m256i)make_prefix_mask(Vec<T>{}, n));
#else
    Vec<T> x{};
    for (int i = 0; i < Vec<T>::lanes - 1; i++) if (i < n) x.v[i] = p[i];
    return x;
#endif
}

SIMD void store(T* p, Vec<T> x, ptrdiff_t n) {
    if (__builtin_expect(n >= Vec<T>::lanes, 1)) return store(p, x);
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(p, (1u << n) - 1, x.v);
    else _mm512_mask_storeu_pd(p, (1u << n) - 1, x.v);
#elif defined(__AVX2__)  // its masked store is slower on AMD than one store for each bit of n
    __m128i rest = _mm256_castsi256_si128((__m256i)x.v);
    if (n * sizeof(T) & 16) {
        _mm_storeu_si128((__m128i*)p, rest);
        p += 16 / sizeof(T), rest = _mm256_extracti128_si256((__m256i)x.v, 1);
    }
    if (n * sizeof(T) & 8) {
        _mm_storel_epi64((__m128i*)p, rest);
        p += 8 / sizeof(T), rest = _mm_unpackhi_epi64(rest, rest);
    }
    if (n * sizeof(T) & 4) _mm_store_ss((float*)p, (__m128)rest);
#else
    for (int i = 0; i < Vec<T>::lanes - 1; i++) if (i < n) p[i] = x.v[i];
#endif
}

// if_true in the lanes whose flag byte is nonzero. Bytes from n up are not read, and count as 0.
SIMD Vec<T> select_by_flag(const uint8_t* flags, ptrdiff_t n, Vec<T> if_true, Vec<T> if_false) {
    constexpr ptrdiff_t L = Vec<T>::lanes;
#if defined(__AVX512F__)
    __m128i bytes = _mm_maskz_loadu_epi8((1u << std::min(n, L)) - 1, flags);
    X86(mask_blend, _mm_test_epi8_mask(bytes, bytes), if_false.v, if_true.v);
#else
    typename Vec<T>::Bits wide{};
#if defined(__AVX2__)
    if (n >= L && sizeof(T) == 4) {
        wide = (decltype(wide))_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)flags));
        return {wide != 0 ? if_true.v : if_false.v};
    }
#endif
    FOR_EACH_LANE(i) wide[i] = i < n ? flags[i] : 0;
    return {wide != 0 ? if_true.v : if_false.v};
#endif
}

// A non-temporal store. p must be aligned, and fence_stream_stores() must follow.
SIMD void stream_store(T* p, Vec<T> x) {
#ifdef INTRINSIC
    if constexpr (sizeof(T) == 4) INTRINSIC(stream_ps)(p, x.v);
    else INTRINSIC(stream_pd)(p, x.v);
#else
    store(p, x);
#endif
}
static inline void fence_stream_stores() {
#ifdef INTRINSIC
    _mm_sfence();
#endif
}
#define prefetch(p) __builtin_prefetch(p, 0, 2)

SIMD Vec<T> mul_add(Vec<T> a, Vec<T> b, Vec<T> c) {
#if defined(__FMA__)
    X86(fmadd, a.v, b.v, c.v);
#elif defined(__aarch64__)
    if constexpr (sizeof(T) == 4) return {vfmaq_f32(c.v, a.v, b.v)};
    else return {vfmaq_f64(c.v, a.v, b.v)};
#else
    return a * b + c;
#endif
}

// Both give b if either is NaN.
#ifdef INTRINSIC
SIMD Vec<T> maximum(Vec<T> a, Vec<T> b) { X86(max, a.v, b.v); }
SIMD Vec<T> minimum(Vec<T> a, Vec<T> b) { X86(min, a.v, b.v); }
SIMD Vec<T> square_root(Vec<T> x) { X86(sqrt, x.v); }
#else
SIMD Vec<T> maximum(Vec<T> a, Vec<T> b) { return select_less(b, a, a, b); }
SIMD Vec<T> minimum(Vec<T> a, Vec<T> b) { return select_less(a, b, a, b); }
SIMD Vec<T> square_root(Vec<T> x) {
    for (int i = 0; i < x.lanes; i++) x.v[i] = std::sqrt(x.v[i]);
    return x;
}
#endif

SIMD Vec<T> copy_sign(Vec<T> magnitude, Vec<T> sign) {
    typedef typename Vec<T>::Bits Bits;
    Bits bit = (Bits)splat(T(-0.0)).v;
    return {(typename Vec<T>::Native)(((Bits)magnitude.v & ~bit) | ((Bits)sign.v & bit))};
}
// x, negated in the lanes where the sign bit of `sign` is set.
SIMD Vec<T> multiply_by_sign(Vec<T> x, Vec<T> sign) {
    typedef typename Vec<T>::Bits Bits;
    return {(typename Vec<T>::Native)((Bits)x.v ^ (Bits)copy_sign(Vec<T>{}, sign).v)};
}
SIMD Vec<T> absolute(Vec<T> x) { return copy_sign(x, Vec<T>{}); }

// The low bits of x, moved into the exponent field.
SIMD Vec<T> shift_into_exponent(Vec<T> x) {
    typedef typename Vec<std::make_unsigned_t<typename Vec<T>::Int>>::Native Unsigned;
    return {(typename Vec<T>::Native)((Unsigned)x.v << (sizeof(T) == 4 ? 23 : 52))};
}

// Defined only if HAS_TABLE_LOOKUP. lookup_table indexes 16 entries by the low 2 exponent bits and
// the high 2 mantissa bits of `key`, for 2 <= key < 32.
#if defined(__AVX512F__)
constexpr bool HAS_TABLE_LOOKUP = true;
static inline Vec<float> lookup_table(const float* table, Vec<float> key) {
    return {_mm512_permutexvar_ps(__m512i(Vec<float>::Bits(key.v) >> 21), load(table).v)};
}
static inline Vec<float> round_to_integer(Vec<float> x) { return {_mm512_roundscale_ps(x.v, 8)}; }
static inline Vec<float> scale_by_power_of_two(Vec<float> x, Vec<float> n) { return {_mm512_scalef_ps(x.v, n.v)}; }
#else
constexpr bool HAS_TABLE_LOOKUP = false;
Vec<float> lookup_table(const float*, Vec<float>), round_to_integer(Vec<float>);
Vec<float> scale_by_power_of_two(Vec<float>, Vec<float>);
#endif

SIMD_STEP Vec<T> swap_blocks(Vec<T> x, std::integer_sequence<int, J...>) {
    return {SHUFFLE(x.v, x.v, (J ^ H)...)};
}
// One butterfly step: swap a's upper blocks of H lanes with b's lower blocks.
SIMD_STEP void exchange(Vec<T>& a, Vec<T>& b, std::integer_sequence<int, J...>) {
    constexpr int L = Vec<T>::lanes;
    Vec<T> low{SHUFFLE(a.v, b.v, (J & H ? L + J - H : J)...)};
    b = {SHUFFLE(a.v, b.v, (J & H ? L + J : J + H)...)};
    a = low;
}
// Interleave a and b within each block of H lanes: a gets the lower halves, and b the upper.
SIMD_STEP void interleave(Vec<T>& a, Vec<T>& b, std::integer_sequence<int, J...>) {
    constexpr int L = Vec<T>::lanes;
    Vec<T> low{SHUFFLE(a.v, b.v, (J / H * H + J % H / 2 + J % 2 * L)...)};
    b = {SHUFFLE(a.v, b.v, (J / H * H + (H + J % H) / 2 + J % 2 * L)...)};
    a = low;
}
// a gets the even blocks of H lanes from both, and b the odd ones.
SIMD_STEP void deinterleave(Vec<T>& a, Vec<T>& b, std::integer_sequence<int, J...>) {
    Vec<T> even{SHUFFLE(a.v, b.v, (J / H * 2 * H + J % H)...)};
    b = {SHUFFLE(a.v, b.v, (J / H * 2 * H + J % H + H)...)};
    a = even;
}
// p[0], p[2], p[4] and so on. Nothing after the last of those is read.
SIMD_STEP Vec<T> load_even(const T* p, std::integer_sequence<int, J...>) {
    constexpr int L = Vec<T>::lanes;
    return {SHUFFLE(load(p).v, load(p + L - 1).v, (2 * J + (2 * J >= L))...)};
}
SIMD Vec<T> load_even(const T* p) { return load_even<0>(p, typename Vec<T>::Indices()); }
// Transpose `cols` contiguous columns, padded with zeros, into `rows` rows of `width` elements.
// Not inlined, or the compiler would precompute every pointer and spill them.
template <bool IS_FULL, class T> static __attribute__((noinline)) void transpose(
    const T* x, ptrdiff_t x_col_stride, T* y, ptrdiff_t y_row_stride, int rows, int cols, int width) {
    constexpr int L = Vec<T>::lanes, H = 16 / sizeof(T);  // shuffles within 16 bytes are cheapest
    constexpr typename Vec<T>::Indices indices{};
    Vec<T> v[L];
    FOR_EACH_LANE(i) v[i] = IS_FULL || i < cols ? load(x + i * x_col_stride, IS_FULL ? L : rows) : Vec<T>{};
    if constexpr (H > 2) FOR_EACH_LANE(i) if (!(i & 2)) interleave<H>(v[i], v[i + 2], indices);
    FOR_EACH_LANE(i) if (!(i & 1)) interleave<H>(v[i], v[i + 1], indices);
    if constexpr (L > H) FOR_EACH_LANE(i) if (!(i & H)) deinterleave<H>(v[i], v[i + H], indices);
    if constexpr (L > 2 * H) FOR_EACH_LANE(i) if (!(i & 2 * H)) deinterleave<H>(v[i], v[i + 2 * H], indices);
    FOR_EACH_LANE(i) if (IS_FULL || i < rows) store(y + i * y_row_stride, v[i], IS_FULL ? L : width);
}
SIMD void transpose_square(
    const T* x, ptrdiff_t x_col_stride, T* y, ptrdiff_t y_row_stride, ptrdiff_t rows, ptrdiff_t cols, bool zero_pads) {
    constexpr ptrdiff_t L = Vec<T>::lanes;
    if (rows >= L && cols >= L) return transpose<true>(x, x_col_stride, y, y_row_stride, L, L, L);
    cols = std::min(cols, L);
    transpose<false>(x, x_col_stride, y, y_row_stride, std::min(rows, L), cols, zero_pads ? L : cols);
}
#define LANE_REDUCTION(name, combine) \
    template <class T, int H = Vec<T>::lanes / 2> \
    static inline __attribute__((always_inline)) T name(Vec<T> a) { \
        Vec<T> b = swap_blocks<H>(a, typename Vec<T>::Indices()); \
        if constexpr (H > 1) return name<T, H / 2>(combine); \
        else return (combine).v[0]; \
    }
LANE_REDUCTION(lane_sum, a + b)
LANE_REDUCTION(lane_max, maximum(a, b))
// The lane sums of four vectors, which share their shuffles.
template <int H, class T> static inline __attribute__((always_inline)) Vec<T> exchange_and_add(Vec<T> a, Vec<T> b) {
    exchange<H>(a, b, typename Vec<T>::Indices());
    return a + b;
}
SIMD void store_lane_sums(T* p, const Vec<T>* x) {
    constexpr int L = Vec<T>::lanes;
    if constexpr (L < 4) {
        for (int i = 0; i < 4; i++) p[i] = lane_sum(x[i]);
    } else {
        Vec<T> a = x[0], b = x[1], c = x[2], d = x[3];
        interleave<16 / sizeof(T)>(a, b, typename Vec<T>::Indices());  // one instruction for each result
        interleave<16 / sizeof(T)>(c, d, typename Vec<T>::Indices());
        a = exchange_and_add<2>(a + b, c + d);
        if constexpr (L > 8) a = a + swap_blocks<8>(a, typename Vec<T>::Indices());
        if constexpr (L > 4) a = a + swap_blocks<4>(a, typename Vec<T>::Indices());
        std::memcpy(p, &a, 4 * sizeof(T));
    }
}
SIMD Vec<T> reverse_lanes(Vec<T> x) { return swap_blocks<x.lanes - 1>(x, typename Vec<T>::Indices()); }
SIMD Vec<T> swap_pairs(Vec<T> x) { return swap_blocks<1>(x, typename Vec<T>::Indices()); }

// p[i] += x[i] for each lane i, in double precision.
SIMD void add_to_doubles(double* p, Vec<T> x) {
    if constexpr (sizeof(T) == 8) {
        store(p, load(p) + x);
    } else {
        typedef double Wide __attribute__((vector_size(2 * VECTOR_BYTES)));
        Wide wide = __builtin_convertvector(x.v, Wide);
        Vec<double> halves[2];
        std::memcpy(halves, &wide, sizeof wide);
        add_to_doubles(p, halves[0]);
        add_to_doubles(p + x.lanes / 2, halves[1]);
    }
}

SIMD_STEP Vec<T> zip_lanes(Vec<T> a, Vec<T> b, std::integer_sequence<int, J...>) {
    return {SHUFFLE(a.v, b.v, (J / 2 + J % 2 * Vec<T>::lanes)...)};
}
// Interleave the lower halves of a and b.
SIMD Vec<T> zip_lower(Vec<T> a, Vec<T> b) { return zip_lanes<0>(a, b, typename Vec<T>::Indices()); }
// x in the lanes where random_bits >= threshold, and 0 in the others.
SIMD Vec<T> zero_below_threshold(const uint16_t* random_bits, uint16_t threshold, Vec<T> x) {
#if defined(__AVX512F__)
    __m256i narrow = _mm256_maskz_loadu_epi16((1u << x.lanes) - 1, random_bits);
    X86(maskz_mov, _mm256_cmpge_epu16_mask(narrow, _mm256_set1_epi16(threshold)), x.v);
#else
    typedef typename Vec<T>::Bits Bits;
    Bits wide;
#if defined(__AVX2__)
    if constexpr (sizeof(T) == 4) wide = (Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)random_bits));
    else wide = (Bits)_mm256_cvtepu16_epi64(_mm_loadl_epi64((const __m128i*)random_bits));
#else
    for (int i = 0; i < x.lanes; i++) wide[i] = random_bits[i];
#endif
    return {(typename Vec<T>::Native)((wide > threshold - 1) & (Bits)x.v)};
#endif
}

#endif
