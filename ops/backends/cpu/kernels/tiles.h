// The inner loop for many rows, which matmuls and attention share. A tile of the output stays in registers, and each
// word of A is broadcast against a row of B.
//
// A word is 32 bits: one float32, or a pair of bfloat16 that are neighbours along the sum.
#pragma once
#include "formats.h"

#define TILE_ROWS 6
#define TILE_COLUMNS 16
#define WIDE_COLUMNS (LANES == 16 ? 64 : TILE_COLUMNS)  // AVX-512 has registers for four tiles side by side

// C[rows, columns] = scale * A[rows, depth] @ B[depth, columns], plus C if `accumulate`. Strides are in words.
typedef struct {
    i64 rows, columns, depth;  // columns is a multiple of TILE_COLUMNS
    int pairs;                 // A and B hold pairs of bfloat16
    const float *a;
    i64 a_row, a_step;
    const float *b;
    i64 b_row, b_panel;  // b_panel: from one tile's columns to the next's
    float *c;
    i64 c_row;
    float scale;
    int accumulate;
} Product;

void multiply(const Product *p);

INLINE i64 in_tiles(i64 count) { return ceil_div(count, TILE_COLUMNS) * TILE_COLUMNS; }
INLINE i64 words_of(i64 count, int pairs) { return pairs ? ceil_div(count, 2) : count; }

// LANES pairs from element i of a dense row that has `left` more, and zeros past its end.
INLINE vec load_pairs(Format format, const char *row, i64 i, i64 left) {
    if (format == BF16) return load_bytes_some(row + 2 * i, 2 * left);
    vec second = left > LANES ? load_dense_some(format, row, i + LANES, left - LANES) : splat(0);
    return pair_neighbours(load_dense_some(format, row, i, left), second);
}

// row[start : start + count] as words. An odd count of bfloat16 is padded with a zero. In a packed format, `out` needs
// room for `count` floats.
void read_words(Format format, Row row, i64 start, i64 count, int pairs, float *out);

// Pairs of one element from each of two dense rows, where NULL is a row of zeros. Whole vectors are written, and each
// tile's columns `tile_stride` after the last's. `out` may be the first row.
void zip_rows(Format format, const void *first, const void *second, i64 count, float *out, i64 tile_stride);
