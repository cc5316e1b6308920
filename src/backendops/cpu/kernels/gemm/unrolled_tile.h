// The loop over K of a full AVX2 micro-tile, unrolled four times.
//
// On a core that is shared through SMT, a micro-kernel's time follows its instruction count, of
// which pointer updates and prefetches would be a quarter. This is assembly because GCC adds
// register copies and address computations when it unrolls the loop.
#ifndef BACKENDOPS_UNROLLED_TILE_H  // see simd.h
#define BACKENDOPS_UNROLLED_TILE_H
#include "shared/simd.h"

constexpr int K_UNROLL = 4;
constexpr bool HAS_UNROLLED_TILE = VECTOR_BYTES == 32;

// The address of row i of the operand x. The operand `x_stride3` is 3 times its row stride.
#define ROW_0(x) "(%[" x "])"
#define ROW_1(x) "(%[" x "],%[" x "_stride])"
#define ROW_2(x) "(%[" x "],%[" x "_stride],2)"
#define ROW_3(x) "(%[" x "],%[" x "_stride3])"
#define ROW_4(x) "(%[" x "],%[" x "_stride],4)"
#define ROW_5(x) "(%[" x "],%[" x "_stride5])"

#define ROW_OUTPUTS(r) [left##r] "=x"(acc[2 * r].v), [right##r] "=x"(acc[2 * r + 1].v)
#define ZERO_ROW(r) \
    "vxorps %[left" #r "], %[left" #r "], %[left" #r "]\n" \
    "vxorps %[right" #r "], %[right" #r "], %[right" #r "]\n"
// SUFFIX is "s" for float, or "d" for double.
#define UPDATE_ROW(SUFFIX, r, k) \
    ".if " #r " < %c[rows]\n" \
    "vbroadcasts" SUFFIX " " #k "*%c[constant_step]" ROW_##r("a") ", %%ymm15\n" \
    "vfmadd231p" SUFFIX " %%ymm13, %%ymm15, %[left" #r "]\n" \
    "vfmadd231p" SUFFIX " %%ymm14, %%ymm15, %[right" #r "]\n" \
    ".endif\n"
#define UPDATE_TILE(SUFFIX, k) \
    "vmovups " ROW_##k("b") ", %%ymm13\n" \
    "vmovups 32" ROW_##k("b") ", %%ymm14\n" \
    UPDATE_ROW(SUFFIX, 0, k) UPDATE_ROW(SUFFIX, 1, k) UPDATE_ROW(SUFFIX, 2, k) \
    UPDATE_ROW(SUFFIX, 3, k) UPDATE_ROW(SUFFIX, 4, k) UPDATE_ROW(SUFFIX, 5, k) \
    ".if %c[constant_step] == 0\n add %[a_step], %[a]\n .endif\n"
#define RUN_LOOP(SUFFIX) asm( \
    ZERO_ROW(0) ZERO_ROW(1) ZERO_ROW(2) ZERO_ROW(3) ZERO_ROW(4) ZERO_ROW(5) \
    "sub $4, %[k]\n jl 3f\n" \
    ".p2align 4\n" \
    "1: test %[prefetch_step], %[prefetch_step]\n jz 2f\n" \
    "prefetcht1 (%[address])\n prefetcht1 (%[address],%[pair_offset])\n" \
    "add %[prefetch_step], %[address]\n" \
    "2:" UPDATE_TILE(SUFFIX, 0) UPDATE_TILE(SUFFIX, 1) UPDATE_TILE(SUFFIX, 2) UPDATE_TILE(SUFFIX, 3) \
    ".if %c[constant_step]\n add $4*%c[constant_step], %[a]\n .endif\n" \
    "lea " ROW_4("b") ", %[b]\n" \
    "sub $4, %[k]\n jge 1b\n" \
    "3: add $4, %[k]\n jz 5f\n"  /* the remainder */ \
    "4:" UPDATE_TILE(SUFFIX, 0) \
    "add $%c[constant_step], %[a]\n add %[b_stride], %[b]\n" \
    "dec %[k]\n jnz 4b\n" \
    "5:" \
    : ROW_OUTPUTS(0), ROW_OUTPUTS(1), ROW_OUTPUTS(2), ROW_OUTPUTS(3), ROW_OUTPUTS(4), ROW_OUTPUTS(5), \
      [a] "+&r"(a), [b] "+&r"(b), [k] "+&r"(k), [address] "+&r"(address) \
    : [a_stride] "r"(a_stride), [a_stride3] "r"(3 * a_stride), [a_stride5] "r"(5 * a_stride), \
      [b_stride] "r"(b_stride), [b_stride3] "r"(3 * b_stride), [a_step] "g"(a_step), \
      [pair_offset] "r"(pair_offset), [prefetch_step] "r"(prefetch_step), \
      [rows] "n"(ROWS), [constant_step] "n"(HAS_CONTIGUOUS_ROWS ? sizeof(T) : 0) \
    : "xmm13", "xmm14", "xmm15", "cc", "memory")

// The strides are in bytes, and `a_step` is that of A's columns.
template <int ROWS, bool HAS_CONTIGUOUS_ROWS, class T> static inline __attribute__((always_inline))
void run_specialized_loop(
    Vec<T>* acc, const T* a, ptrdiff_t a_stride, ptrdiff_t a_step, const T* b, ptrdiff_t b_stride,
    ptrdiff_t k, const char* address, ptrdiff_t pair_offset, ptrdiff_t prefetch_step) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) RUN_LOOP("s");
    else RUN_LOOP("d");
#endif
}

// Set acc[2 * r + v] to row r of `a` times vector v of `b`, for 5 or 6 rows. Every K_UNROLL values
// along K, unless `prefetch_step` is 0, prefetch `address` and `address + pair_offset` and add
// `prefetch_step` to `address`. Requires HAS_UNROLLED_TILE.
SIMD void run_unrolled_loop(
    Vec<T>* acc, int rows, const T* a, ptrdiff_t a_row_stride, ptrdiff_t a_col_stride, const T* b,
    ptrdiff_t b_row_stride, ptrdiff_t k, const char* address, ptrdiff_t pair_offset,
    ptrdiff_t prefetch_step) {
    constexpr ptrdiff_t size = sizeof(T);
#define RUN(ROWS, a_step, HAS_CONTIGUOUS_ROWS) run_specialized_loop<ROWS, HAS_CONTIGUOUS_ROWS>( \
    acc, a, a_row_stride * size, a_step, b, b_row_stride * size, k, address, pair_offset, prefetch_step)
    if (a_col_stride == 1) rows == 6 ? RUN(6, 0, true) : RUN(5, 0, true);
    else rows == 6 ? RUN(6, a_col_stride * size, false) : RUN(5, a_col_stride * size, false);
#undef RUN
}

#endif
