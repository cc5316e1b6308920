# A portability layer over operating systems and processor architectures.

from posix.signal cimport sigset_t

cdef extern from * nogil:
    """
    #include <pthread.h>
    #include <sched.h>
    #include <signal.h>
    #include <sys/resource.h>
    #include <unistd.h>

    #if defined(__x86_64__)
    static inline void spin_hint() { __builtin_ia32_pause(); }
    #elif defined(__aarch64__)
    static inline void spin_hint() { __asm__ volatile("yield"); }
    #else
    static inline void spin_hint() {}
    #endif

    static inline void block_signals(sigset_t* previous_mask) {
        sigset_t blocked;
        sigfillset(&blocked);
        // Synchronous signals must still reach their handlers, such as faulthandler's.
        const int synchronous[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
        for (int number : synchronous) sigdelset(&blocked, number);
        pthread_sigmask(SIG_SETMASK, &blocked, previous_mask);
    }
    static inline void restore_signals(const sigset_t* previous_mask) {
        pthread_sigmask(SIG_SETMASK, previous_mask, NULL);
    }

    static inline bool is_memory_limited() {
        rlimit address_space, data;
        getrlimit(RLIMIT_AS, &address_space);
        getrlimit(RLIMIT_DATA, &data);
        return address_space.rlim_cur != RLIM_INFINITY || data.rlim_cur != RLIM_INFINITY;
    }

    // The process's mask is that of its main thread, as for taskset.
    #ifdef __linux__
    struct Affinity { cpu_set_t cores[8]; };  // enough for the 8192 cores that Linux allows
    static inline int count_affinity_cores() {
        Affinity mask;
        if (sched_getaffinity(getpid(), sizeof mask, mask.cores)) return INT_MAX;
        return CPU_COUNT_S(sizeof mask, mask.cores);
    }
    static inline void sync_affinity_mask(Affinity* last_mask) {
        Affinity mask;
        if (sched_getaffinity(getpid(), sizeof mask, mask.cores)) return;
        if (memcmp(&mask, last_mask, sizeof mask)) sched_setaffinity(0, sizeof mask, mask.cores);
        *last_mask = mask;
    }
    static inline int get_current_core() { return sched_getcpu(); }
    static inline void migrate_from_core(int core) {
        Affinity mask;
        if (sched_getaffinity(0, sizeof mask, mask.cores)) return;
        Affinity others = mask;
        CPU_CLR_S(core, sizeof others, others.cores);
        if (!sched_setaffinity(0, sizeof others, others.cores))  // fails if `others` is empty
            sched_setaffinity(0, sizeof mask, mask.cores);
    }
    #else
    struct Affinity { char unused; };
    static inline int count_affinity_cores() { return sysconf(_SC_NPROCESSORS_ONLN); }
    static inline void sync_affinity_mask(Affinity*) {}
    static inline int get_current_core() { return -1; }
    static inline void migrate_from_core(int) {}
    #endif
    """
    void spin_hint()

    # A new thread inherits the signal mask of the thread that creates it.
    void block_signals(sigset_t* previous_mask)
    void restore_signals(const sigset_t* previous_mask)

    bint is_memory_limited()  # by ulimit -v or -d

    ctypedef struct Affinity:
        pass
    int count_affinity_cores()
    void sync_affinity_mask(Affinity* last_mask)  # applies a changed process mask to this thread
    int get_current_core()  # -1 if it is unknown
    void migrate_from_core(int core)  # moves this thread to another core of its mask, if any

    ctypedef struct pthread_t:
        pass
    ctypedef struct pthread_attr_t:
        pass
    int pthread_attr_init(pthread_attr_t*)
    int pthread_attr_setstacksize(pthread_attr_t*, size_t)
    int pthread_attr_destroy(pthread_attr_t*)
    int pthread_create(pthread_t*, const pthread_attr_t*, void* (*)(void*) noexcept nogil, void*)
    int pthread_join(pthread_t, void**)
    int pthread_atfork(
        void (*prepare)() noexcept nogil,
        void (*in_parent)() noexcept nogil,
        void (*in_child)() noexcept nogil,
    )
    int pause()
    int sched_yield()
