// The two inner loops that products and attention share.
#pragma once
#include "formats.h"

// Many rows: a tile of the output stays in registers, and each element of A is broadcast against a row of B.
#define TILE_ROWS 6
#define TILE_COLUMNS 16
#define WIDE_COLUMNS (LANES == 16 ? 64 : TILE_COLUMNS)  // AVX-512 has registers for four tiles side by side

// C[rows, columns] = scale * A[rows, depth] @ B[depth, columns], plus C if `accumulate`. Strides are in floats.
typedef struct {
    i64 rows, columns, depth;  // columns is a multiple of TILE_COLUMNS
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

// Few rows of x, where memory is the limit: dot products with four stored rows at once. Callers take the four from
// far apart, because one thread reads four streams faster than one.
#define STREAMS 4
#define DOT_TOKENS 3
#define PREFETCH_BYTES 512

// out[t][r] = x[t] · rows[r], for each of `tokens` rows of x.
void dot_rows(i64 format, const Row *rows, const float *x, i64 x_row, i64 tokens, i64 width, float (*out)[STREAMS]);
