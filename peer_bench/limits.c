/* Prints this machine's arithmetic peaks and its read and copy bandwidths, as JSON. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#define CHAINS 24
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#define CHAINS 12
#else
#define VECTOR_BYTES 16
#define CHAINS 12
#endif
#define MAX_BYTES (512L << 20)
#define HUGE_PAGE (2L << 20)

typedef float vector __attribute__((vector_size(VECTOR_BYTES)));
static volatile vector source, sink; /* prevent constant folding and dead-code elimination */

/* Defines a function that returns the FLOP/s of CHAINS independent dependency chains of one
   instruction, enough to hide its latency. Each lane does `macs` multiply-adds. */
#define DEFINE_PEAK(name, macs, multiply_add)                                          \
    static double name(void) {                                                         \
        const long steps = 500000;                                                     \
        double start = omp_get_wtime();                                                \
        _Pragma("omp parallel") {                                                      \
            vector scale = source + 0.5f, sums[CHAINS];                                \
            _Pragma("GCC unroll 24")                                                   \
            for (int i = 0; i < CHAINS; i++) sums[i] = scale * (float)i;               \
            for (long step = 0; step < steps; step++) {                                \
                _Pragma("GCC unroll 24")                                               \
                for (int i = 0; i < CHAINS; i++) multiply_add(sums[i], scale);         \
            }                                                                          \
            _Pragma("GCC unroll 24")                                                   \
            for (int i = 0; i < CHAINS; i++) sink = sums[i];                           \
        }                                                                              \
        double step_flops = 2.0 * macs * CHAINS * VECTOR_BYTES / sizeof(float);        \
        return step_flops * steps * omp_get_max_threads() / (omp_get_wtime() - start); \
    }

#define FMA(sum, x) sum = sum * x + x
DEFINE_PEAK(measure_float32_peak, 1, FMA)
/* In assembly, because GCC spills accumulators that are cast between vector types. */
#ifdef __AVX512BF16__
#define BFLOAT16_DOT(sum, x) __asm__("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(x))
DEFINE_PEAK(measure_bfloat16_peak, 2, BFLOAT16_DOT)
#endif
#if defined(__AVX512VNNI__)
#define INT8_DOT(sum, x) __asm__("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(x))
#elif defined(__AVXVNNI__)
#define INT8_DOT(sum, x) __asm__("%{vex%} vpdpbusd %1, %1, %0" : "+x"(sum) : "x"(x))
#endif
#ifdef INT8_DOT
DEFINE_PEAK(measure_int8_peak, 4, INT8_DOT)
#endif

/* Returns bytes per second. Several streams per thread keep more loads in flight. */
static double measure_read_bandwidth(const char *memory, int streams) {
    int threads = omp_get_max_threads();
    long length = (MAX_BYTES / threads / streams / 4096 - 1) * 4096 + 256;
    double start = omp_get_wtime();
#pragma omp parallel
    {
        const char *partition = memory + length * streams * omp_get_thread_num();
        for (long line = 0; line < length; line += 256)
            for (long offset = line; offset < streams * length; offset += length)
#pragma GCC unroll 16
                for (int i = 0; i < 256 / VECTOR_BYTES; i++)
                    (void)((const volatile vector *)(partition + offset))[i];
    }
    return (double)length * streams * threads / (omp_get_wtime() - start);
}

typedef void copy_function(char *dst, const char *src, long bytes);

static void copy_vectors(char *dst, const char *src, long bytes) {
    for (long i = 0; i < bytes / VECTOR_BYTES; i++)
        ((volatile vector *)dst)[i] = ((const vector *)src)[i];
}

static void copy_with_libc(char *dst, const char *src, long bytes) { memcpy(dst, src, bytes); }

#ifdef __SSE2__
/* Non-temporal stores skip the read for ownership. Two streams keep more loads in flight. */
static void copy_streaming(char *dst, const char *src, long bytes) {
    const long streams = 2, stream_bytes = bytes / streams / 64 * 64;
    for (long line = 0; line < stream_bytes; line += 64)
        for (long offset = line; offset < streams * stream_bytes; offset += stream_bytes)
            for (long i = offset; i < offset + 64; i += 16)
                _mm_stream_ps((float *)(dst + i), _mm_load_ps((const float *)(src + i)));
    _mm_sfence();
}
static copy_function *const copy_functions[] = {copy_vectors, copy_with_libc, copy_streaming};
#else
static copy_function *const copy_functions[] = {copy_vectors, copy_with_libc};
#endif

/* Returns bytes read plus written per second. Each thread copies within its own partition. */
static double measure_copy_bandwidth(char *memory, long working_set, copy_function *copy) {
    int threads = omp_get_max_threads();
    long half = working_set / threads / 2 / 256 * 256, repeats = 1 + (128L << 20) / working_set;
    double start = omp_get_wtime();
#pragma omp parallel
    {
        char *src = memory + 2 * half * omp_get_thread_num(), *dst = src + half;
        for (long repeat = 0; repeat < repeats; repeat++) {
            copy(dst, src, half);
            __asm__ volatile("" ::: "memory");
        }
    }
    return 2.0 * half * threads * repeats / (omp_get_wtime() - start);
}

static double max_double(double a, double b) { return a > b ? a : b; }

static void print_peak(const char *name, double peak(void)) {
    double best = 0;
    for (int round = 0; round < 40; round++) best = max_double(best, peak());
    printf("\"%s\": %.0f, ", name, best);
}

int main(void) {
    char *memory = aligned_alloc(HUGE_PAGE, MAX_BYTES);
    if (!memory) return 1;
    madvise(memory, MAX_BYTES, MADV_HUGEPAGE); /* as NumPy and our own large arrays do */
#pragma omp parallel for
    for (long page = 0; page < MAX_BYTES; page += 4096) memset(memory + page, 1, 4096);
    printf("{");
    print_peak("flops", measure_float32_peak);
#ifdef BFLOAT16_DOT
    print_peak("bfloat16", measure_bfloat16_peak);
#endif
#ifdef INT8_DOT
    print_peak("int8", measure_int8_peak);
#endif
    double best = 0;
    for (int round = 0; round < 16; round++)
        best = max_double(best, measure_read_bandwidth(memory, 1 << round % 4));
    printf("\"read\": %.0f, \"copy\": {", best);
    for (long size = 32L << 10; size <= MAX_BYTES; size *= 2) {
        best = 0;
        for (int round = 0; round < 4; round++)
            for (size_t kind = 0; kind < sizeof copy_functions / sizeof *copy_functions; kind++)
                best = max_double(best, measure_copy_bandwidth(memory, size, copy_functions[kind]));
        printf("\"%ld\": %.0f%s", size, best, size < MAX_BYTES ? ", " : "}}\n");
    }
    free(memory);
    return 0;
}
