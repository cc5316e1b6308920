# The OpenMP calls that the pool makes, with stubs for a compiler without OpenMP.

cdef extern from * nogil:
    """
    #ifdef _OPENMP
    #include <omp.h>
    #define HAS_OPENMP 1
    #else
    #define HAS_OPENMP 0
    #define omp_get_thread_limit() INT_MAX
    #define omp_get_num_procs() 1
    #define omp_get_proc_bind() 0
    #define omp_set_dynamic(is_enabled)
    #define omp_set_max_active_levels(levels)
    #define omp_get_max_active_levels() 1
    #endif
    """
    const bint HAS_OPENMP
    int omp_get_thread_limit()
    int omp_get_num_procs()
    int omp_get_proc_bind()
    void omp_set_dynamic(bint is_enabled)
    int omp_get_max_active_levels()
    void omp_set_max_active_levels(int levels)
