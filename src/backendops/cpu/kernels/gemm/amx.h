// Intel AMX. It has eight tile registers, tmm0 to tmm7, each of 16 rows by 16 32-bit lanes.
//
// An AMX build defines AMX_DOT as the tile multiply instruction. These macros use inline assembly,
// because GCC's intrinsics do not declare the memory that they read or write.
#ifndef BACKENDOPS_AMX_H  // see simd.h
#define BACKENDOPS_AMX_H
#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef AMX_DOT
constexpr bool HAS_AMX = true;
#define AMX(...) asm volatile(__VA_ARGS__ : "memory")
#else
constexpr bool HAS_AMX = false;
#define AMX(...) (void)0
#endif

// `stride` is the row stride in 32-bit lanes. amx_stream_load has a non-temporal hint for L1.
#define AMX_ADDRESS(p, stride) : : "r"(p), "r"((ptrdiff_t)(stride) * 4)
#define amx_load(tmm, p, stride) AMX("tileloadd (%0,%1), %%tmm" #tmm AMX_ADDRESS(p, stride))
#define amx_stream_load(tmm, p, stride) \
    AMX("tileloaddt1 (%0,%1), %%tmm" #tmm AMX_ADDRESS(p, stride))
#define amx_store(tmm, p, stride) AMX("tilestored %%tmm" #tmm ", (%0,%1)" AMX_ADDRESS(p, stride))
#define amx_zero(tmm) AMX("tilezero %%tmm" #tmm : :)
#define amx_dot(acc, a, b) AMX(AMX_DOT " %%tmm" #b ", %%tmm" #a ", %%tmm" #acc : :)

// The tile configuration is per thread, and another library may have changed it. Reading it takes a
// tenth of the time of loading it.
static inline void amx_configure() {
    static const struct TileConfig {
        uint8_t palette[16];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } expected = {{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    TileConfig current = {};
    AMX("sttilecfg %0" : "=m"(current) :);
    if (std::memcmp(&current, &expected, sizeof expected)) AMX("ldtilecfg %0" : : "m"(expected));
}

#endif
