#include "tiles.h"

INLINE void multiply_tile(const int rows, const int columns, const Product *p, const float *a, const float *b, float *c) {
    const int vectors = columns / LANES;
    vec sums[TILE_ROWS][WIDE_COLUMNS / LANES];
    CLEAR(sums, rows, vectors);
    const i64 a_row = p->a_row, a_step = p->a_step, b_row = p->b_row, b_panel = p->b_panel, c_row = p->c_row;
    UNROLLED for (int r = 0; r < rows; r++) {
        UNROLLED for (int n = 0; n < columns; n += 16) __builtin_prefetch(c + r * c_row + n, 1);
        __builtin_prefetch(c + r * c_row + columns - 1, 1);
    }
    _Pragma("GCC unroll 4") for (i64 k = p->depth; k > 0; k--, a += a_step, b += b_row) {
        vec across[WIDE_COLUMNS / LANES];
        UNROLLED for (int n = 0; n < columns; n += LANES) across[n / LANES] = load(b + n / TILE_COLUMNS * b_panel + n % TILE_COLUMNS);
        UNROLLED for (int r = 0; r < rows; r++) {
            vec element = splat(a[r * a_row]);
            UNROLLED for (int j = 0; j < vectors; j++) sums[r][j] = madd(element, across[j], sums[r][j]);
        }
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

INLINE void multiply_at(const int columns, const Product *p, i64 row, i64 column) {
    const float *a = p->a + row * p->a_row, *b = p->b + column / TILE_COLUMNS * p->b_panel;
    float *c = p->c + row * p->c_row + column;
    switch (p->rows - row) {
        case 1: return multiply_tile(1, columns, p, a, b, c);
        case 2: return multiply_tile(2, columns, p, a, b, c);
        case 3: return multiply_tile(3, columns, p, a, b, c);
        case 4: return multiply_tile(4, columns, p, a, b, c);
        case 5: return multiply_tile(5, columns, p, a, b, c);
        default: return multiply_tile(6, columns, p, a, b, c);
    }
}

void multiply(const Product *p) {
    for (i64 row = 0; row < p->rows; row += TILE_ROWS) {
        i64 column = 0;
        for (; column + WIDE_COLUMNS <= p->columns; column += WIDE_COLUMNS) multiply_at(WIDE_COLUMNS, p, row, column);
        for (; WIDE_COLUMNS > TILE_COLUMNS && column < p->columns; column += TILE_COLUMNS) multiply_at(TILE_COLUMNS, p, row, column);
    }
}

INLINE void dot_dense_step(i64 format, const int tokens, const Row *rows, const float *x, i64 x_row, i64 i, i64 count,
                           vec (*sums)[STREAMS]) {
    vec inputs[DOT_TOKENS];
    UNROLLED for (int t = 0; t < tokens; t++) inputs[t] = load_some(x + t * x_row + i, count, 0);
    UNROLLED for (int r = 0; r < STREAMS; r++) {
        vec weights = load_dense_some(format, rows[r].data, i, count);
        UNROLLED for (int t = 0; t < tokens; t++) sums[t][r] = madd(weights, inputs[t], sums[t][r]);
    }
}

INLINE void dot_dense(i64 format, const int tokens, const Row *rows, const float *x, i64 x_row, i64 width,
                      float (*out)[STREAMS]) {
    vec sums[DOT_TOKENS][STREAMS];
    CLEAR(sums, tokens, STREAMS);
    const i64 line = 64 / element_bytes(format);
    i64 i = 0;
    for (; i + line <= width; i += line) {
        UNROLLED for (int r = 0; r < STREAMS; r++) __builtin_prefetch(rows[r].data + i * element_bytes(format) + PREFETCH_BYTES);
        UNROLLED for (int j = 0; j < line; j += LANES) dot_dense_step(format, tokens, rows, x, x_row, i + j, LANES, sums);
    }
    for (; i + LANES <= width; i += LANES) dot_dense_step(format, tokens, rows, x, x_row, i, LANES, sums);
    UNROLLED for (int t = 0; t < tokens; t++) sum4(sums[t][0], sums[t][1], sums[t][2], sums[t][3], out[t]);
    for (; i < width; i++)
        for (int t = 0; t < tokens; t++)
            for (int r = 0; r < STREAMS; r++) out[t][r] += x[t * x_row + i] * element((Dense){rows[r].data, format}, i);
}

INLINE void dot_blocks(i64 format, const int tokens, const Row *rows, const float *x, i64 x_row, i64 width,
                       float (*out)[STREAMS]) {
    vec sums[DOT_TOKENS][STREAMS];
    CLEAR(sums, tokens, STREAMS);
    for (i64 block = 0; block < width / BLOCK; block++, x += BLOCK) {
        UNROLLED for (int r = 0; r < STREAMS; r++) {
            __builtin_prefetch(rows[r].data + block * block_bytes(format) + PREFETCH_BYTES);
            vec codes[BLOCK_VECTORS], scale = load_block(format, rows[r], block, codes);
            UNROLLED for (int t = 0; t < tokens; t++) {
                vec partial = codes[0] * load(x + t * x_row);
                UNROLLED for (int j = 1; j < BLOCK_VECTORS; j++) partial = madd(codes[j], load(x + t * x_row + j * LANES), partial);
                sums[t][r] = madd(partial, scale, sums[t][r]);
            }
        }
    }
    UNROLLED for (int t = 0; t < tokens; t++) {
        sum4(sums[t][0], sums[t][1], sums[t][2], sums[t][3], out[t]);
        UNROLLED for (int r = 0; r < STREAMS; r++) out[t][r] *= block_unit(format);
    }
}

INLINE void dot_tokens(const int tokens, i64 format, const Row *rows, const float *x, i64 x_row, i64 width,
                       float (*out)[STREAMS]) {
    if (format < INT8) WITH_DENSE_FORMAT(format, dot_dense, tokens, rows, x, x_row, width, out);
    else WITH_BLOCK_FORMAT(format, dot_blocks, tokens, rows, x, x_row, width, out);
}

void dot_rows(i64 format, const Row *rows, const float *x, i64 x_row, i64 tokens, i64 width, float (*out)[STREAMS]) {
    for (; tokens >= 3 && tokens != 4; tokens -= 3, x += 3 * x_row, out += 3) dot_tokens(3, format, rows, x, x_row, width, out);
    for (; tokens >= 2; tokens -= 2, x += 2 * x_row, out += 2) dot_tokens(2, format, rows, x, x_row, width, out);
    if (tokens) dot_tokens(1, format, rows, x, x_row, width, out);
}
