// Philox4x32-10 (Salmon et al., 2011) with one counter in each 32-bit lane.
//
// x86 multiplies the even and the odd lanes separately, and one shuffle merges the products' high
// halves if it may swap the middle two lanes of each four. So words 1 and 3 always have that
// swapped order, relative to words 0 and 2.
#ifndef BACKENDOPS_PHILOX_H  // see simd.h
#define BACKENDOPS_PHILOX_H
#include "shared/simd.h"

#if defined(INTRINSIC) && !defined(EMULATED_VECTORS)
#define FORCE_REGISTERS(a, b) asm volatile("" : "+v"(a), "+v"(b))
#else
#define FORCE_REGISTERS(a, b)
#endif

typedef Vec<uint32_t>::Native Words;
constexpr int PHILOX_ROUNDS = 10, WORD_LANES = Vec<uint32_t>::lanes;

// In each block of four lanes, lanes A0 and A1 of a, and then lanes B0 and B1 of b.
template <int A0, int A1, int B0, int B1, int... J> static inline __attribute__((always_inline))
Words select_lanes(Words a, Words b, std::integer_sequence<int, J...>) {
    typedef float T;  // x86 has this shuffle only for floats
    constexpr int index[] = {A0, A1, WORD_LANES + B0, WORD_LANES + B1};
    return (Words)SHUFFLE((Vec<T>::Native)a, (Vec<T>::Native)b, (J / 4 * 4 + index[J % 4])...);
}
#define SELECT_LANES(a, b, ...) select_lanes<__VA_ARGS__>(a, b, Vec<uint32_t>::Indices())

static inline __attribute__((always_inline)) Words multiply_high(Words x, Words multiplier) {
    typedef Vec<uint64_t>::Native Wide;
    const auto multiply_even_lanes = [=](Wide y) {
#ifdef INTRINSIC
        typedef long long Register __attribute__((vector_size(VECTOR_BYTES)));
        return (Words)INTRINSIC(mul_epu32)((Register)y, (Register)multiplier);
#else
        return (Words)((y & 0xFFFFFFFF) * ((Wide)multiplier >> 32));
#endif
    };
    return SELECT_LANES(multiply_even_lanes((Wide)x), multiply_even_lanes((Wide)x >> 32), 1, 3, 1, 3);
}

struct Philox {
    Words round_keys[PHILOX_ROUNDS][2], offset_words[2], multipliers[2];

    __attribute__((always_inline)) void initialize(uint64_t seed, uint64_t offset) {
        Words key0 = Words{} + uint32_t(seed), key1 = Words{} + uint32_t(seed >> 32);
        for (Words* keys : round_keys) {
            keys[0] = key0, keys[1] = key1;
            key0 += 0x9E3779B9, key1 += 0xBB67AE85;
        }
        offset_words[0] = Words{} + uint32_t(offset), offset_words[1] = Words{} + uint32_t(offset >> 32);
        multipliers[0] = Words{} + 0xD2511F53, multipliers[1] = Words{} + 0xCD9E8D57;
        // Otherwise GCC expands each multiplication by a constant into shifts.
        FORCE_REGISTERS(multipliers[0], multipliers[1]);
    }

    // Write the 16 bytes of each of `vector_count * WORD_LANES` counters. `vector_count` is 1 or 2.
    __attribute__((always_inline)) void generate(uint64_t first_counter, int vector_count, void* out) const {
        const Words lane = (Words)lane_numbers<0>(Vec<uint32_t>{}, Vec<uint32_t>::Indices());
        const Words increments = lane % 4 * (WORD_LANES / 4) + lane / 4;  // undone by the stores
        const uint32_t low = first_counter, high = first_counter >> 32;
        Words w0[2], w1[2], w2[2], w3[2];
        for (int i = 0; i < vector_count; i++) {
            w0[i] = low + (increments + uint32_t(i * WORD_LANES));
            w1[i] = high - (Words)(SELECT_LANES(w0[i], w0[i], 0, 2, 1, 3) < low);  // the carry
            w2[i] = offset_words[0], w3[i] = offset_words[1];
        }
        _Pragma("GCC unroll 10") for (int round = 0; round < PHILOX_ROUNDS; round++) {
            for (int i = 0; i < vector_count; i++) {
                const Words previous = w0[i];
                w0[i] = multiply_high(w2[i], multipliers[1]) ^ (w1[i] ^ round_keys[round][0]);
                w1[i] = w2[i] * multipliers[1];
                w2[i] = multiply_high(previous, multipliers[0]) ^ (w3[i] ^ round_keys[round][1]);
                w3[i] = previous * multipliers[0];
                FORCE_REGISTERS(w0[i], w2[i]);  // or GCC reorders the rounds, and spills their state
            }
        }
        for (int i = 0; i < vector_count; i++) {  // a 4x4 transposition in each block of lanes
            const Words a = SELECT_LANES(w0[i], w1[i], 0, 1, 0, 2), b = SELECT_LANES(w2[i], w3[i], 0, 1, 0, 2);
            const Words c = SELECT_LANES(w0[i], w1[i], 2, 3, 1, 3), d = SELECT_LANES(w2[i], w3[i], 2, 3, 1, 3);
            const Words rows[] = {
                SELECT_LANES(a, b, 0, 2, 0, 2), SELECT_LANES(a, b, 1, 3, 1, 3),
                SELECT_LANES(c, d, 0, 2, 0, 2), SELECT_LANES(c, d, 1, 3, 1, 3)};
            for (int r = 0; r < 4; r++) std::memcpy((char*)out + (4 * i + r) * VECTOR_BYTES, &rows[r], VECTOR_BYTES);
        }
    }
};

#endif
