from libc.stdint cimport uint8_t, uint16_t

cdef extern from "shared/simd.h" nogil:
    enum:
        VECTOR_BYTES
        REGISTER_COUNT
        HAS_MASKED_STORE
        HAS_TABLE_LOOKUP

    cdef cppclass Steps:
        cppclass iterator:
            Py_ssize_t operator*()
            iterator& operator++()
            bint operator!=(iterator)

        iterator begin()
        iterator end()

    Steps steps(Py_ssize_t start, Py_ssize_t stop, Py_ssize_t step)

    cdef cppclass Vec[T]:
        Vec[T] operator+(Vec[T])
        Vec[T] operator-(Vec[T])
        Vec[T] operator*(Vec[T])
        Vec[T] operator/(Vec[T])
        Vec[T] operator+(T)
        Vec[T] operator-(T)
        Vec[T] operator*(T)
        Vec[T] operator/(T)
        Vec[T] operator-()

    Py_ssize_t lanes[T](T)
    Vec[T] splat[T](T)
    Vec[T] select_less[T](Vec[T] a, Vec[T] b, Vec[T] if_true, Vec[T] if_false)
    Vec[T] select_by_flag[T](const uint8_t* flags, Py_ssize_t n, Vec[T] if_true, Vec[T] if_false)
    Vec[T] zero_below_threshold[T](const uint16_t* random_bits, uint16_t threshold, Vec[T] x)
    Vec[T] select_first[T](Vec[T] x, Py_ssize_t n, Vec[T] other)
    Vec[T] load[T](const T*, Py_ssize_t n)
    Vec[T] load_all "load"[T](const T*)
    Vec[T] load_even[T](const T*)
    void store[T](T*, Vec[T], Py_ssize_t n)
    void store_all "store"[T](T*, Vec[T])
    void stream_store[T](T*, Vec[T])
    void fence_stream_stores()
    void prefetch(const void*)
    Vec[T] mul_add[T](Vec[T], Vec[T], Vec[T])
    Vec[T] maximum[T](Vec[T], Vec[T])
    Vec[T] minimum[T](Vec[T], Vec[T])
    Vec[T] square_root[T](Vec[T])
    Vec[T] copy_sign[T](Vec[T] magnitude, Vec[T] sign)
    Vec[T] multiply_by_sign[T](Vec[T] x, Vec[T] sign)
    Vec[T] absolute[T](Vec[T])
    Vec[T] shift_into_exponent[T](Vec[T])
    Vec[float] lookup_table(const float* table, Vec[float] key)
    Vec[float] round_to_integer(Vec[float])
    Vec[float] scale_by_power_of_two(Vec[float], Vec[float] exponent)
    Vec[T] reverse_lanes[T](Vec[T])
    Vec[T] swap_pairs[T](Vec[T])
    Vec[T] zip_lower[T](Vec[T], Vec[T])
    void transpose_square[T](
        const T* x, Py_ssize_t x_col_stride, T* y, Py_ssize_t y_row_stride, Py_ssize_t rows,
        Py_ssize_t cols, bint zero_pads
    )
    T lane_sum[T](Vec[T])
    T lane_max[T](Vec[T])
    void store_lane_sums[T](T*, Vec[T]* four_vectors)
    void add_to_doubles[T](double*, Vec[T])
