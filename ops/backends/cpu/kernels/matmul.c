// Products in float32. Weights are widened as they are read, a panel at a time: no converted copy exists.
#include "matmul.h"

#define DEPTH 256          // inputs at a time: six rows of x stay in L1,
#define PANEL_OUTPUTS 256  // and this many outputs' weights in L2

typedef struct {
    Matmul m;
    const float *x;
    i64 x_row, x_step;
} FloatMatmul;

static void by_dots(const FloatMatmul *a, Part part) {
    Dots dots;
    for (Streams s = streams_of(&a->m, part); s.step < s.length; advance(&a->m, part, &s, dots))
        dot_rows(a->m.w.format, s.rows, a->x + part.token * a->x_row, a->x_row, part.tokens, a->m.inputs, dots);
}

static void prefetch_row(i64 format, Row row, i64 start, i64 count) {
    i64 bytes_of_32 = format < INT8 ? BLOCK * element_bytes(format) : block_bytes(format);
    for (i64 i = start / BLOCK * bytes_of_32; i < (start + count) / BLOCK * bytes_of_32 + 63; i += 64)
        __builtin_prefetch(row.data + i);
}

// panels[output / 16][input][output % 16], for the part's outputs and `depth` inputs from `input`.
static void pack_panels(const Matmul *m, Part part, i64 input, i64 depth, float *panels) {
    i64 padded = ceil_div(part.outputs, TILE_COLUMNS) * TILE_COLUMNS;
    if (m->transposed) {
        float row[PANEL_OUTPUTS] = {0};
        for (i64 k = 0; k < depth; k++) {
            if (k + 8 < depth) prefetch_row(m->w.format, row_of(&m->w, part.expert, input + k + 8), part.output, part.outputs);
            widen_row(m->w.format, row_of(&m->w, part.expert, input + k), part.output, part.outputs, row);
            for (i64 n = 0; n < padded; n += TILE_COLUMNS)
                memcpy(panels + n * depth + k * TILE_COLUMNS, row + n, TILE_COLUMNS * sizeof(float));
        }
        return;
    }
    float rows[LANES][DEPTH + LANES];
    for (i64 n = 0; n < padded; n += LANES) {
        for (i64 r = 0; r < LANES; r++) {
            i64 output = part.output + min(n + r, part.outputs - 1);
            if (output + LANES < m->outputs) prefetch_row(m->w.format, row_of(&m->w, part.expert, output + LANES), input, depth);
            widen_row(m->w.format, row_of(&m->w, part.expert, output), input, depth, rows[r]);
            store(rows[r] + depth, splat(0));
        }
        float *panel = panels + (n - n % TILE_COLUMNS) * depth + n % TILE_COLUMNS;
        EACH_VECTOR(k, depth) {
            vec square[LANES];
            UNROLLED for (int r = 0; r < LANES; r++) square[r] = load(rows[r] + k);
            transpose(square);
            UNROLLED for (int r = 0; r < LANES; r++)
                if (k + r < depth) store(panel + (k + r) * TILE_COLUMNS, square[r]);
        }
    }
}

// Rows of x are often 4 KiB apart, and would compete for the same few lines of L1: copy them side by side.
static void pack_strip(const FloatMatmul *a, i64 token, i64 tokens, i64 input, i64 depth, float (*strip)[DEPTH]) {
    const float *x = a->x + token * a->x_row + input * a->x_step;
    if (a->x_step == 1 && depth) {  // an empty x has no address to copy from
        for (i64 t = 0; t < tokens; t++) {
            memcpy(strip[t], x + t * a->x_row, depth * sizeof(float));
            for (i64 k = 0; k < depth; k += 16) __builtin_prefetch(x + (t + TILE_ROWS) * a->x_row + k, 0, 2);
        }
    } else {
        for (i64 k = 0; k < depth; k++) {
            for (i64 t = 0; t < tokens; t++) strip[t][k] = x[t * a->x_row + k * a->x_step];
            __builtin_prefetch(x + 2 * TILE_ROWS * a->x_row + k * a->x_step, 0, 2);
        }
    }
}

static void by_tiles(const FloatMatmul *a, Part part, float *panels) {
    const Matmul *m = &a->m;
    i64 ragged = part.outputs % TILE_COLUMNS, whole = part.outputs - ragged;
    int accumulate = start_with_bias(m, part);
    for (i64 input = 0; input < max(m->inputs, 1); input += DEPTH, accumulate = 1) {
        i64 depth = min(DEPTH, m->inputs - input);
        pack_panels(m, part, input, depth, panels);
        for (i64 token = part.token; token < part.token + part.tokens; token += TILE_ROWS) {
            float strip[TILE_ROWS][DEPTH], *y = m->y + token * m->outputs + part.output;
            i64 tokens = min(TILE_ROWS, part.token + part.tokens - token);
            pack_strip(a, token, tokens, input, depth, strip);
            Product p = {tokens, whole, depth, strip[0], DEPTH, 1, panels, TILE_COLUMNS, depth * TILE_COLUMNS,
                         y, m->outputs, m->scale, accumulate};
            multiply(&p);
            if (!ragged) continue;
            float edge[TILE_ROWS][TILE_COLUMNS] = {0};
            for (i64 t = 0; accumulate && t < tokens; t++) memcpy(edge[t], y + t * m->outputs + whole, ragged * sizeof(float));
            p.columns = p.c_row = TILE_COLUMNS, p.b += whole * depth, p.c = edge[0];
            multiply(&p);
            for (i64 t = 0; t < tokens; t++) memcpy(y + t * m->outputs + whole, edge[t], ragged * sizeof(float));
        }
    }
}

KERNEL(matmul, FloatMatmul, matmul_tasks(&a->m)) {
    Part part = part_of(&a->m, task);
    i64 few = a->m.w.format < INT8 ? MOST_DOT_TOKENS : 9;  // unpacking blocks again for every three tokens is dear
    if (part.expert_tokens <= few && !a->m.transposed && a->x_step == 1) return by_dots(a, part);
    for (i64 stop = part.output + part.outputs; part.output < stop; part.output += PANEL_OUTPUTS) {
        part.outputs = min(PANEL_OUTPUTS, stop - part.output);
        by_tiles(a, part, scratch);
    }
}
