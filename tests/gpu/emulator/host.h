// Enough of CUDA C++ to run the unmodified kernels on the host.
//
// Blocks run one at a time, and each thread is a fiber. A warp runs as far ahead as its barriers
// allow, so a missing one gives wrong values. Alternate launches run blocks and warps in reverse.

#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__ static
#define __device__
#define __shared__ static
#define __launch_bounds__(...)

#ifdef __x86_64__  // the compiler's builtins are several times faster
#define SAVE(buffer) __builtin_setjmp(reinterpret_cast<void**>(buffer))
#define RESTORE(buffer) __builtin_longjmp(reinterpret_cast<void**>(buffer), 1)
#else
#define SAVE(buffer) _setjmp(buffer)
#define RESTORE(buffer) _longjmp(buffer, 1)
#endif

// CuPy compiles with -ftz=true. The host's mode also affects float64, and is set only on x86-64.
struct FlushToZeroScope {
#ifdef __x86_64__
    const unsigned previous_mode = __builtin_ia32_stmxcsr();

    explicit FlushToZeroScope(bool enabled) {
        constexpr unsigned FTZ = 0x8000, DAZ = 0x40;
        if (enabled) __builtin_ia32_ldmxcsr(previous_mode | FTZ | DAZ);
    }

    ~FlushToZeroScope() { __builtin_ia32_ldmxcsr(previous_mode); }
#else
    explicit FlushToZeroScope(bool) {}
#endif
};

struct Dim3 { unsigned x, y, z; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) double2 { double x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
static Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace host {

enum State { FINISHED, AT_BARRIER, AT_COLLECTIVE };
constexpr unsigned STACK_BYTES = (64 << 10) + 192;  // odd, to spread the stacks over the cache

struct Fiber {
    jmp_buf resume;
    char* stack;
    bool started;
    State state;
    Dim3 index;
    void (*collective)(Fiber* lanes);  // the warp-wide instruction at which it is suspended
    void* operands;
};

// One thread's asynchronous copies that have not been waited for.
struct CopyQueue {
    static constexpr int CAPACITY = 128;
    struct { void* destination; const void* source; int group; } copies[CAPACITY];
    int size, group_count;
};

constexpr unsigned GUARD_BYTES = 4096;
alignas(128) static char dynamic_shared[(256 << 10) + GUARD_BYTES];
static unsigned shared_bytes;
static CopyQueue copy_queues[1024];

inline CopyQueue& get_copy_queue() {
    return copy_queues[threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)];
}

static Fiber fibers[1024], *running, *warp_start, *warp_end;
static jmp_buf scheduler, launcher;
static const char* error_message;
static void (*kernel)(const char*);
static const char* parameters;

[[noreturn]] static void fail(const char* message) {
    error_message = message;
    for (Fiber& fiber : fibers) fiber.started = false, fiber.state = FINISHED;
    _longjmp(launcher, 1);
}

static void fiber_main();

// A ucontext only starts each fiber, because switching with one costs a system call.
__attribute__((noinline, noreturn)) static void start(Fiber& fiber) {
    static ucontext_t context;
    fiber.started = true;
    if (!fiber.stack) fiber.stack = static_cast<char*>(malloc(STACK_BYTES));
    getcontext(&context);
    context.uc_stack.ss_sp = fiber.stack, context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fiber_main, 0);
    setcontext(&context);
    abort();
}

// Switches to `lane`, or to the scheduler after the warp's last lane.
__attribute__((noinline, noreturn)) static void resume(Fiber* lane) {
    if (lane == warp_end) RESTORE(scheduler);
    running = lane, threadIdx = lane->index;
    if (lane->started) RESTORE(lane->resume);
    start(*lane);
}

__attribute__((noinline)) static void suspend(State state) {
    if (!running) fail("some lanes missed a barrier or shuffle");
    running->state = state;
    if (!SAVE(running->resume)) resume(running + 1);
}

// Suspends until all 32 lanes arrive. The scheduler then calls `collective` once, for the warp.
inline void run_collective(void (*collective)(Fiber*), void* operands) {
    if (running) running->collective = collective, running->operands = operands;
    suspend(AT_COLLECTIVE);
}

struct ShuffleOperands { long long sent, received; int lane; bool is_xor; };

inline void run_shuffle(Fiber* lanes) {
    const auto get = [&](int lane) { return static_cast<ShuffleOperands*>(lanes[lane].operands); };
    for (int i = 0; i < 32; ++i) get(i)->received = get(get(i)->lane ^ get(i)->is_xor * i)->sent;
}

template <class T> T shuffle(unsigned mask, T value, int lane, bool is_xor) {
    if (mask != ~0u || unsigned(lane) >= 32) fail("only shuffles of a full warp are emulated");
    ShuffleOperands operands{0, 0, lane, is_xor};
    memcpy(&operands.sent, &value, sizeof value);
    run_collective(run_shuffle, &operands);
    memcpy(&value, &operands.received, sizeof value);
    return value;
}

inline void run_any(Fiber* lanes) {
    bool any = false;
    for (int i = 0; i < 32; ++i) any |= *static_cast<bool*>(lanes[i].operands);
    for (int i = 0; i < 32; ++i) *static_cast<bool*>(lanes[i].operands) = any;
}

static void fiber_main() {
    for (;;) {
        kernel(parameters);
        if (running == warp_start && running->state == FINISHED) {
            // The first lane never suspended, so no other may. They need no stacks of their own.
            for (Fiber* lane = running + 1; lane < warp_end; ++lane) {
                running = nullptr, threadIdx = lane->index;
                kernel(parameters);
            }
            running = warp_start, warp_end = warp_start + 1;
        }
        suspend(FINISHED);
    }
}

__attribute__((noinline)) static void run_each_lane(Fiber* lanes, unsigned count) {
    warp_start = lanes, warp_end = lanes + count;
    if (!SAVE(scheduler)) resume(lanes);
}

static State run_warp(Fiber* lanes, unsigned count) {
    for (;;) {
        run_each_lane(lanes, count);
        for (unsigned i = 0; i < count; ++i) {
            if (lanes[i].state != lanes[0].state) fail("some lanes missed a barrier or shuffle");
        }
        if (lanes[0].state != AT_COLLECTIVE) return lanes[0].state;
        if (count < 32) fail("a shuffle names lanes that do not exist");
        for (unsigned i = 0; i < 32; ++i) {
            if (lanes[i].collective != lanes[0].collective) fail("a warp's lanes diverged");
        }
        lanes[0].collective(lanes);
    }
}

static void run_block(unsigned threads, bool reverse) {
    const unsigned warps = (threads + 31) / 32;
    if (shared_bytes) {
        memset(dynamic_shared, 0xFF, shared_bytes + GUARD_BYTES);
        for (unsigned i = 0; i < threads; ++i) copy_queues[i].size = 0;
    }
    for (unsigned waiting = warps; waiting;) {
        waiting = 0;
        for (unsigned n = 0; n < warps; ++n) {
            const unsigned first = 32 * (reverse ? warps - 1 - n : n);
            const unsigned count = threads - first < 32 ? threads - first : 32;
            waiting += run_warp(fibers + first, count) == AT_BARRIER;
        }
        if (waiting && waiting < warps) fail("part of a block missed a barrier");
    }
    const char* const guard = dynamic_shared + shared_bytes;
    if (shared_bytes && (*guard != char(0xFF) || memcmp(guard, guard + 1, GUARD_BYTES - 1))) {
        fail("an access is outside dynamic shared memory");
    }
}

static Dim3 unravel(unsigned long long number, Dim3 sizes) {
    const auto rest = number / sizes.x;
    return {unsigned(number % sizes.x), unsigned(rest % sizes.y), unsigned(rest / sizes.y)};
}

// Parameters are packed consecutively, with the sizes that `describe` reported.
template <class P> P read_parameter(const char*& bytes) {
    P value;
    memcpy(&value, bytes, sizeof value);
    bytes += sizeof value;
    return value;
}

template <class... P> struct Call {
    Call(void (*function)(P...), P... values) { function(values...); }
};

template <class... P> void call(void (*function)(P...), const char* bytes) {
    Call<P...>{function, read_parameter<P>(bytes)...};  // braces evaluate from left to right
}

template <class P> const char* type_name() { return __PRETTY_FUNCTION__; }

using Report = void (*)(const char* type, int size);

template <class... P> void describe(void (*)(P...), Report report) {
    (report(type_name<P>(), sizeof(P)), ...);
}

}  // namespace host

// Returns null, or an error message. Blocks before `first_block` are skipped.
extern "C" const char* launch(
    void (*kernel)(const char*), const unsigned* sizes, const char* parameters,
    unsigned long long first_block, int flushes_subnormals
) {
    const FlushToZeroScope float_mode(flushes_subnormals);
    static bool reverse;
    reverse = !reverse;
    gridDim = {sizes[0], sizes[1], sizes[2]}, blockDim = {sizes[3], sizes[4], sizes[5]};
    host::kernel = kernel, host::parameters = parameters, host::shared_bytes = sizes[6];
    if (_setjmp(host::launcher)) return host::error_message;
    const unsigned threads = blockDim.x * blockDim.y * blockDim.z;
    for (unsigned i = 0; i < threads; ++i) host::fibers[i].index = host::unravel(i, blockDim);
    const auto blocks = 1ull * gridDim.x * gridDim.y * gridDim.z;
    for (auto n = first_block; n < blocks; ++n) {
        const auto block = reverse ? blocks - 1 - (n - first_block) : n;
        blockIdx = host::unravel(block, gridDim);
        host::run_block(threads, reverse);
    }
    return nullptr;
}

// The compiler calls these, under -fsanitize=alignment,null,bounds -fno-sanitize-recover=all.
#pragma GCC visibility push(hidden)
extern "C" void __ubsan_handle_type_mismatch_v1_abort(void*, void*) {
    host::fail("an access is misaligned or null");
}
extern "C" void __ubsan_handle_out_of_bounds_abort(void*, void*) {
    host::fail("an index is outside its array");
}
#pragma GCC visibility pop

static void __syncthreads() { host::suspend(host::AT_BARRIER); }

static int __syncthreads_or(int predicate) {
    static bool any;
    any |= predicate;
    __syncthreads();
    const bool result = any;
    __syncthreads();
    any = false;
    __syncthreads();
    return result;
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
    return host::shuffle(mask, value, lane_mask, true);
}

template <class T> T __shfl_sync(unsigned mask, T value, int lane) {
    return host::shuffle(mask, value, lane, false);
}

inline bool __any_sync(unsigned mask, bool predicate) {
    if (mask != ~0u) host::fail("only votes of a full warp are emulated");
    host::run_collective(host::run_any, &predicate);
    return predicate;
}

inline void __stwb(float4* memory, float4 v) { *memory = v; }
inline void __stwb(double2* memory, double2 v) { *memory = v; }
inline void __stwb(uint4* memory, uint4 v) { *memory = v; }
inline void __stwb(float2* memory, float2 v) { *memory = v; }
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
// The product is exact in float64, and this is faster than a call to the library's function.
#define fmaf(a, b, c) float(double(a) * double(b) + double(c))
inline double rsqrt(double x) { return 1 / sqrt(x); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const auto bytes = static_cast<unsigned long long>(high) << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
    return result;
}

inline float __int_as_float(int bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

inline int __float_as_int(float value) {
    int bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}
