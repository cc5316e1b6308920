// The masks, bias and dropout of a warp's scores on the tensor cores, for one step at a time.

#pragma once

#include "attention_mma.cuh"

// `start` is the step's first column. A bitmask has bit THREAD_COLUMNS * r + c for the thread's
// element (r, c). Unless T::IS_GENERAL, there is no mask array, bias or dropout.
template <class T, bool TRANSPOSED> struct ScoreMasks {
    using Scores = typename T::Scores;
    using Uint64 = Dropout::Uint64;
    static constexpr int THREAD_ROWS = Scores::THREAD_ROWS, THREAD_COLUMNS = Scores::THREAD_COLUMNS;
    static_assert(THREAD_ROWS * THREAD_COLUMNS <= 64 && THREAD_COLUMNS < 32);
    using Bits = typename Conditional<(THREAD_ROWS * THREAD_COLUMNS > 32), Uint64, unsigned>::Type;
    const Head& head;
    Span rows;
    Span used_columns{}, dense_columns{};  // those that any row attends to, and that every row does
    Bits unmasked = 0;  // in the current step, if there is a mask array

    __device__ ScoreMasks(const Head& query_head, Span warp_rows)
        : head(query_head), rows(warp_rows) {
        if (rows.is_empty()) return;
        used_columns = get_columns(rows);
        if (has(MASK) || has(BIAS)) return;
        const Span first = get_columns({rows.start, rows.start + 1});
        dense_columns = first.intersect(get_columns({rows.stop - 1, rows.stop}));
    }

    __device__ bool has(int id) const { return T::IS_GENERAL && head.has(id); }

    __device__ Span get_columns(Span span) const {
        return TRANSPOSED ? head.get_queries(span) : head.get_keys(span);
    }

    __device__ static bool is_set(Bits bits, int r, int c) {
        return bits >> (THREAD_COLUMNS * r + c) & 1;
    }

    // Returns true if the step needs no mask or bias.
    __device__ bool is_dense(int start) const {
        return dense_columns.start <= start && start + T::STEP <= dense_columns.stop;
    }

    // Moves to the step at `start`. Returns false if all of the warp's scores are masked.
    __device__ bool begin_step(int start) {
        if (used_columns.intersect({start, start + T::STEP}).is_empty()) return false;
        if (!has(MASK)) return true;
        unmasked = find_unmasked(start);
        return __any_sync(~0u, unmasked != 0);
    }

    // Sets masked scores to -inf, and adds the bias to the others.
    __device__ void apply(Scores& scores, int start) const {
        const Bits bits = has(MASK) ? unmasked : find_unmasked(start);
        FOR_ELEMENTS(r, c, scores) if (!is_set(bits, r, c)) scores(r, c) = -infinity<float>();
        if (!has(BIAS)) return;
        FOR(r, THREAD_ROWS) {
            visit_row<float>(BIAS, r, start, [&](int c, const float* address) {
                scores(r, c) = add_bias(scores(r, c), is_set(bits, r, c) ? *address : 0);
            });
        }
    }

    // Returns the bitmask of the elements that dropout keeps. Philox generates bits for consecutive
    // keys, so each lane generates a run of them for one query, and the lanes exchange their runs.
    __device__ Bits find_kept(int start) const {
        if (!T::IS_GENERAL || !head.args.dropout.is_enabled()) return ~Bits(0);
        constexpr int QUERIES = TRANSPOSED ? T::STEP : T::WARP_ROWS;
        constexpr int KEYS = TRANSPOSED ? T::WARP_ROWS : T::STEP;
        constexpr int RUNS = QUERIES < WARP_SIZE ? WARP_SIZE / QUERIES : 1, RUN_KEYS = KEYS / RUNS;
        static_assert(!T::IS_GENERAL || (QUERIES <= WARP_SIZE && RUN_KEYS % 8 == 0));
        using Run = typename Conditional<(KEYS > 32), Uint64, unsigned>::Type;
        const Index first = head.get_score_index(
            (TRANSPOSED ? start : rows.start) + get_lane() / RUNS,
            (TRANSPOSED ? rows.start : start) + get_lane() % RUNS * RUN_KEYS);
        const Dropout dropout = head.args.dropout.load_state();
        Run run = 0;
        _Pragma("unroll 1") for (int bit = -int(first & 7); bit < RUN_KEYS; bit += 8) {
            const auto words = dropout.generate_words(Uint64(first + bit) / 8);
            Run group = 0;
            FOR(i, 8) {
                const int random = words[i / 2] >> 16 * (i % 2) & 0xFFFF;
                group |= Run(random >= int(dropout.threshold)) << i;
            }
            run |= bit < 0 ? group >> -bit : group << bit;
        }
        run &= ~Run(0) >> (8 * sizeof(Run) - RUN_KEYS);
        Bits kept = 0;
        FOR(i, TRANSPOSED ? THREAD_COLUMNS : THREAD_ROWS) {
            const int query = TRANSPOSED ? get_fragment_column(i) : get_fragment_row(i);
            Run keys = 0;
            FOR(n, RUNS) keys |= __shfl_sync(~0u, run, query * RUNS + n) << n * RUN_KEYS;
            keys >>= TRANSPOSED ? get_fragment_row(0) : get_fragment_column(0);
            FOR(n, KEYS / 8) {
                kept |= TRANSPOSED ? Bits(keys >> 8 * n & 1) << (THREAD_COLUMNS * n + i)
                                   : Bits(keys >> 8 * n & 3) << (THREAD_COLUMNS * i + 2 * n);
            }
        }
        return kept;
    }

    // Returns the bitmask of the elements that neither the positions nor the mask array mask.
    __device__ Bits find_unmasked(int start) const {
        Bits result = 0;
        _Pragma("unroll 1") for (int r = 0; r < THREAD_ROWS; ++r) {
            const int row = rows.start + get_fragment_row(r);
            const Span span = row < rows.stop ? get_columns({row, row + 1}) : Span{};
            const unsigned in_span =
                get_bits_below(span.stop - start) & ~get_bits_below(span.start - start);
            unsigned bits = has(MASK) ? 0 : in_span;
            if (has(MASK)) {
                visit_row<unsigned char>(MASK, r, start, [&](int c, const unsigned char* address) {
                    bits |= unsigned((in_span >> c & 1 ? *address : 0) != 0) << c;
                });
            }
            result |= Bits(bits) << THREAD_COLUMNS * r;
        }
        return result;
    }

    // Returns the bitmask of the thread's columns below `limit`, in one row.
    __device__ static unsigned get_bits_below(int limit) {
        limit = min(max(limit, 0), +T::STEP);
        return (1u << (limit / 8 * 2 + min(max(limit % 8 - get_fragment_column(0), 0), 2))) - 1;
    }

    // Calls body(c, address) for each element (r, c) of the mask or the bias.
    template <class E, class F> __device__ void visit_row(int id, int r, int start, F body) const {
        const int row = rows.start + get_fragment_row(r), column = start + get_fragment_column(0);
        const Index stride = head.shape.strides[id][TRANSPOSED ? 0 : 1];
        auto address = TRANSPOSED ? head.get_address<E>(id, column, row)
                                  : head.get_address<E>(id, row, column);
        FOR(c, THREAD_COLUMNS) {
            body(c, address);
            address += c % 2 ? 7 * stride : stride;
        }
    }
};
