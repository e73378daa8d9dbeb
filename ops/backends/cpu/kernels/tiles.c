#include "tiles.h"

#define TALL_ROWS (2 * TILE_ROWS)  // a tile of one vector needs more rows to hide the sums' latency

EXPORT const i64 tile_columns = TILE_COLUMNS;

INLINE void multiply_tile(const int pairs, const int rows, const int columns, const Product *p, i64 row, i64 column) {
    const int vectors = columns / LANES;
    const i64 a_row = p->a_row, a_step = p->a_step, b_row = p->b_row, b_panel = p->b_panel, c_row = p->c_row;
    const float *a = p->a + row * a_row;
    const float *b = p->b + column / TILE_COLUMNS * b_panel;
    float *c = p->c + row * c_row + column;
    UNROLLED for (int r = 0; r < rows; r++) {
        UNROLLED for (int n = 0; n < columns; n += 16) __builtin_prefetch(c + r * c_row + n, 1);
        __builtin_prefetch(c + r * c_row + columns - 1, 1);
    }

    vec sums[TALL_ROWS][WIDE_COLUMNS / LANES];
    CLEAR(sums, rows, vectors);
    _Pragma("GCC unroll 4") for (i64 k = p->depth; k > 0; k--) {
        vec across[WIDE_COLUMNS / LANES];
        UNROLLED for (int n = 0; n < columns; n += LANES)
            across[n / LANES] = load(b + n / TILE_COLUMNS * b_panel + n % TILE_COLUMNS);
        UNROLLED for (int r = 0; r < rows; r++) {
            vec word = load_splat(a + r * a_row);
            UNROLLED for (int j = 0; j < vectors; j++)
                sums[r][j] = pairs ? dot_pairs(sums[r][j], word, across[j]) : madd(word, across[j], sums[r][j]);
        }
        a += a_step;
        b += b_row;
    }

    const vec scale = splat(p->scale);
    const int accumulate = p->accumulate;
    UNROLLED for (int r = 0; r < rows; r++) {
        UNROLLED for (int j = 0; j < vectors; j++) {
            float *out = c + r * c_row + j * LANES;
            store(out, madd(sums[r][j], scale, accumulate ? load(out) : splat(0)));
        }
    }
}

// Up to TILE_ROWS rows from `row`, with their number as a constant.
INLINE void multiply_rows(const int pairs, const int columns, const Product *p, i64 row, i64 column) {
    switch (p->rows - row) {
        case 1: return multiply_tile(pairs, 1, columns, p, row, column);
        case 2: return multiply_tile(pairs, 2, columns, p, row, column);
        case 3: return multiply_tile(pairs, 3, columns, p, row, column);
        case 4: return multiply_tile(pairs, 4, columns, p, row, column);
        case 5: return multiply_tile(pairs, 5, columns, p, row, column);
        default: return multiply_tile(pairs, 6, columns, p, row, column);
    }
}

INLINE void multiply_words(const int pairs, const Product *p) {
    const i64 wide = p->columns - p->columns % WIDE_COLUMNS;
    for (i64 row = 0; row < p->rows; row += TILE_ROWS)
        for (i64 column = 0; column < wide; column += WIDE_COLUMNS) multiply_rows(pairs, WIDE_COLUMNS, p, row, column);
    if (WIDE_COLUMNS == TILE_COLUMNS) return;
    for (i64 column = wide; column < p->columns; column += TILE_COLUMNS) {
        i64 row = 0;
        for (; row + TALL_ROWS <= p->rows; row += TALL_ROWS)
            multiply_tile(pairs, TALL_ROWS, TILE_COLUMNS, p, row, column);
        for (; row < p->rows; row += TILE_ROWS) multiply_rows(pairs, TILE_COLUMNS, p, row, column);
    }
}

NOINLINE void multiply_floats(const Product *p) { multiply_words(0, p); }
NOINLINE void multiply_pairs(const Product *p) { multiply_words(1, p); }

void multiply(const Product *p) {
    if (p->pairs) multiply_pairs(p);
    else multiply_floats(p);
}

INLINE void read_pairs(Format format, const char *row, i64 start, i64 count, float *out) {
    i64 i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) store(out + i / 2, load_pairs(format, row, start + i, 2 * LANES));
    if (i < count) store_some(out + i / 2, words_of(count - i, 1), load_pairs(format, row, start + i, count - i));
}

void read_words(Format format, Row row, i64 start, i64 count, int pairs, float *out) {
    if (pairs && is_dense(format)) {
        WITH_DENSE_FORMAT(format, read_pairs, row.data, start, count, out);
        return;
    }
    widen_row(format, row, start, count, out);
    if (pairs) read_pairs(F32, (const char *)out, 0, count, out);  // in place: the writes stay behind the reads
}

INLINE void zip_dense(Format format, const char *first, const char *second, i64 count, float *out, i64 tile_stride) {
    EACH_VECTOR(i, count) {
        vec low = first ? load_dense_some(format, first, i, count - i) : splat(0);
        vec high = second ? load_dense_some(format, second, i, count - i) : splat(0);
        store(out + (uint64_t)i / TILE_COLUMNS * tile_stride + (uint64_t)i % TILE_COLUMNS, pair_up(low, high));
    }
}

void zip_rows(Format format, const void *first, const void *second, i64 count, float *out, i64 tile_stride) {
    WITH_DENSE_FORMAT(format, zip_dense, first, second, count, out, tile_stride);
}
