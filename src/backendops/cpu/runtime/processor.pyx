"""Detects the processor's instruction sets and cache sizes."""

from . import sysfs

cdef extern from *:
    """
    #include <unistd.h>
    #ifdef __x86_64__
    #include <cpuid.h>
    #define HAS(feature) __builtin_cpu_supports(feature)
    #define IS_INTEL __builtin_cpu_is("intel")
    static bool has_avx_vnni() {  // older compilers have no name for it
        unsigned a, b, c, d;
        return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
    }
    static bool has_amx(int bit) {
        unsigned a, b, c, d;
        return __get_cpuid_count(7, 0, &a, &b, &c, &d) && d >> 24 & d >> bit & 1;
    }
    #else
    #define HAS(feature) 0
    #define IS_INTEL 0
    #define has_avx_vnni() 0
    #define has_amx(bit) 0
    #endif
    #if defined(__x86_64__) && defined(__linux__)
    #include <sys/syscall.h>
    #define request_amx() !syscall(SYS_arch_prctl, 0x1023, 18)  // ARCH_REQ_XCOMP_PERM, tile data
    #else
    #define request_amx() 0
    #endif
    #if defined(__aarch64__) && defined(__linux__)
    #include <sys/auxv.h>
    #define HAS_ARM_DOTPROD (getauxval(AT_HWCAP) >> 20 & 1)
    #define HAS_ARM_BF16 (getauxval(AT_HWCAP2) >> 14 & 1)
    #elif defined(__aarch64__) && defined(__APPLE__)
    #define HAS_ARM_DOTPROD 1
    #define HAS_ARM_BF16 0  // the M1 lacks it
    #else
    #define HAS_ARM_DOTPROD 0
    #define HAS_ARM_BF16 0
    #endif
    #define HAS_AVX_VNNI (HAS_AVX2 && has_avx_vnni())
    #define HAS_AVX512_VNNI HAS("avx512vnni")
    #define HAS_AMX_BF16 (has_amx(22) && HAS("avx512bf16"))
    #define HAS_AMX_INT8 (has_amx(25) && HAS_AVX512_VNNI)
    // On Intel, vdpbf16ps has half the throughput of a float32 FMA.
    #define HAS_FAST_AVX512_BF16 (HAS("avx512bf16") && !IS_INTEL)
    #define HAS_AVX2 (HAS("avx2") && HAS("fma"))
    #define HAS_AVX512 (HAS("avx512f") && HAS("avx512dq") && HAS("avx512bw") && HAS("avx512vl"))
    #if defined(__APPLE__)
    #include <sys/sysctl.h>
    static long read_sysctl_cache_bytes(int level) {
        // On a hybrid processor, perflevel0 describes the performance cores.
        const char* names[][2] = {
            {"hw.perflevel0.l1dcachesize", "hw.l1dcachesize"},
            {"hw.perflevel0.l2cachesize", "hw.l2cachesize"},
            {"hw.perflevel0.l3cachesize", "hw.l3cachesize"},
        };
        for (const char* name : names[level - 1]) {
            int64_t bytes = 0;  // some keys have 32-bit values
            size_t length = sizeof bytes;
            if (!sysctlbyname(name, &bytes, &length, NULL, 0)) return bytes;
        }
        return 0;
    }
    #else
    #define read_sysctl_cache_bytes(level) 0
    #endif
    """
    const bint IS_INTEL, HAS_AVX2, HAS_AVX512
    const bint HAS_AVX_VNNI, HAS_AVX512_VNNI, HAS_FAST_AVX512_BF16, HAS_ARM_DOTPROD, HAS_ARM_BF16
    const bint HAS_AMX_BF16, HAS_AMX_INT8
    bint request_amx()
    long read_sysctl_cache_bytes(int level)


cdef Py_ssize_t detect_cache_bytes(int level, Py_ssize_t default_bytes, Py_ssize_t max_bytes):
    """Return the size of the first core's cache, which determines the kernels' summation order.

    CPUID and sysconf() describe whichever core executes them, so on a hybrid processor they differ
    between runs. A virtual machine may report no cache, or the total of a socket.
    """
    cdef Py_ssize_t size = read_sysctl_cache_bytes(level) or sysfs.read_cache_bytes(level)
    return default_bytes if size < default_bytes // 4 else min(size, max_bytes)


l1_cache_bytes = detect_cache_bytes(1, 32 << 10, 128 << 10)
l2_cache_bytes = detect_cache_bytes(2, 512 << 10, 2 << 20)
l3_cache_bytes = detect_cache_bytes(3, 16 << 20, 32 << 20)
is_intel = IS_INTEL

has_avx2 = HAS_AVX2
has_avx512 = HAS_AVX2 and HAS_AVX512
dot_products = {
    "avx_vnni": HAS_AVX_VNNI,
    "avx512_vnni": HAS_AVX512_VNNI,
    "avx512_bf16": HAS_FAST_AVX512_BF16,
    "amx_bf16": HAS_AMX_BF16,
    "amx_int8": HAS_AMX_INT8,
    "arm_dotprod": HAS_ARM_DOTPROD,
    "arm_bf16": HAS_ARM_BF16,
}


def request_amx_permission():
    """Return True if the OS enables AMX. That enlarges every signal frame, so call it lazily."""
    return request_amx()
