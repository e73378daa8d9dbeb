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

// row[start : start + count] as words. An odd count of bfloat16 is padded with a zero. `out` has room for count floats.
void read_words(Format format, Row row, i64 start, i64 count, int pairs, float *out);
