// Matmuls in float32, or in bfloat16 with float32 sums. Weights are converted as they are read, a panel at a time: no
// converted copy exists. Both kinds work on words, as tiles.h defines them.
#include "formats_gguf.h"
#include "matmul.h"
#include "tiles.h"

// A slab of the inputs at a time: a strip of x then stays in L1, and a panel of weights in L2. Processors that multiply
// pairs have the larger L2.
#define FLOAT_DEPTH 256
#define DEPTH 512  // in words
#define PANEL_OUTPUTS 256
#define STRIP_ROWS (2 * TILE_ROWS)

#define ROWS_AHEAD 16  // how far a transposed panel prefetches
#define STRIP_PITCH (DEPTH + 16)

EXPORT const i64 most_dot_tokens = MOST_DOT_TOKENS;

ARGUMENTS(FloatMatmul,
    Matmul m;
    const void *x;
    i64 pairs;          // x is bfloat16, from round_to_bf16, and the weights are rounded likewise
    i64 x_row, x_step;  // words from one token to the next, and from one input to the next
);

// The inputs that one panel covers.
typedef struct {
    i64 first, count;
    i64 words;
    int pairs;
} Slab;

// From one tile of a panel to the next. The spare line keeps them out of each other's sets in L1.
INLINE i64 tile_stride_of(Slab slab) { return (slab.words + 1) * TILE_COLUMNS; }

static void by_dots(const FloatMatmul *a, Part part) {
    const Matmul *m = &a->m;
    const float *x = (const float *)a->x + part.token * a->x_row;
    Dots dots[MOST_DOT_TOKENS];
    for (Streams s = streams_of(m, part); s.step < s.length; advance(m, part, &s, dots)) {
        if (a->pairs) dot_bf16_rows(s.rows, x, a->x_row, part.tokens, m->inputs, dots);
        else dot_rows(m->w.format, s.rows, x, a->x_row, part.tokens, m->inputs, dots);
    }
}

static void prefetch_row(Format format, Row row, i64 start, i64 count) {
    const i64 stop = stored_bytes(format, (start + count) / BLOCK) + 63;
    for (i64 i = stored_bytes(format, start / BLOCK); i < stop; i += 64) __builtin_prefetch(row.data + i);
}

// A panel is [output / 16][word][output % 16]. Here stored rows run along the inputs, so squares of words are turned.
static void pack_panel(const Matmul *m, Part part, Slab slab, float *panel) {
    float rows[LANES][2 * DEPTH + LANES] __attribute__((aligned(64)));
    for (i64 n = 0; n < in_tiles(part.outputs); n += LANES) {
        for (i64 r = 0; r < LANES; r++) {
            i64 output = part.output + min(n + r, part.outputs - 1);
            if (output + LANES < m->outputs)
                prefetch_row(m->w.format, row_of(&m->w, part.expert, output + LANES), slab.first, slab.count);
            read_words(m->w.format, row_of(&m->w, part.expert, output), slab.first, slab.count, slab.pairs, rows[r]);
            store(rows[r] + slab.words, splat(0));
        }
        float *column = panel + n / TILE_COLUMNS * tile_stride_of(slab) + n % TILE_COLUMNS;
        EACH_VECTOR(k, slab.words) {
            vec square[LANES];
            UNROLLED for (int r = 0; r < LANES; r++) square[r] = load(rows[r] + k);
            transpose(square);
            UNROLLED for (int r = 0; r < LANES; r++)
                if (k + r < slab.words) store(column + (k + r) * TILE_COLUMNS, square[r]);
        }
    }
}

// The part's outputs in stored row k of the slab, in a dense format. A packed one is widened into `space`.
static Dense transposed_row(const Matmul *m, Part part, Slab slab, i64 k, float *space) {
    const Format format = m->w.format;
    if (k + ROWS_AHEAD < slab.count)
        prefetch_row(format, row_of(&m->w, part.expert, slab.first + k + ROWS_AHEAD), part.output, part.outputs);
    const Row row = row_of(&m->w, part.expert, slab.first + k);
    if (slab.pairs && is_dense(format)) return (Dense){row.data + part.output * element_bytes(format), format};
    widen_row(format, row, part.output, part.outputs, space);
    return (Dense){(const char *)space, F32};
}

// The same panel from stored rows that run along the outputs, as in the backward pass.
static void pack_transposed_panel(const Matmul *m, Part part, Slab slab, float *panel) {
    const i64 tile_stride = tile_stride_of(slab);
    float space[2][PANEL_OUTPUTS] = {0};
    for (i64 word = 0; word < slab.words; word++) {
        float *out = panel + word * TILE_COLUMNS;
        if (slab.pairs) {
            const Dense first = transposed_row(m, part, slab, 2 * word, space[0]);
            const char *second = NULL;
            if (2 * word + 1 < slab.count) second = transposed_row(m, part, slab, 2 * word + 1, space[1]).data;
            zip_rows(first.format, first.data, second, part.outputs, out, tile_stride);
            continue;
        }
        transposed_row(m, part, slab, word, space[0]);
        for (i64 n = 0; n < part.outputs; n += TILE_COLUMNS)
            memcpy(out + n / TILE_COLUMNS * tile_stride, space[0] + n, TILE_COLUMNS * sizeof(float));
    }
}

// Rows of x are often 4 KiB apart, and would compete for the same few lines of L1: copy them side by side.
static void pack_strip(const FloatMatmul *a, i64 token, i64 tokens, Slab slab, float (*strip)[STRIP_PITCH]) {
    if (!slab.words) return;  // an empty x has no address
    const float *x = (const float *)a->x + token * a->x_row + words_of(slab.first, slab.pairs) * a->x_step;
    if (a->x_step == 1) {
        for (i64 t = 0; t < tokens; t++) {
            memcpy(strip[t], x + t * a->x_row, slab.words * sizeof(float));
            for (i64 k = 0; k < slab.words; k += 16) __builtin_prefetch(x + (t + STRIP_ROWS) * a->x_row + k, 0, 2);
        }
    } else {
        for (i64 k = 0; k < slab.words; k++) {
            for (i64 t = 0; t < tokens; t++) strip[t][k] = x[t * a->x_row + k * a->x_step];
            __builtin_prefetch(x + 2 * STRIP_ROWS * a->x_row + k * a->x_step, 0, 2);
        }
    }
}

// The last few columns, which fill no tile, go through a copy.
static void multiply_ragged(Product p, i64 columns) {
    float edge[STRIP_ROWS][TILE_COLUMNS] = {0};
    float *y = p.c + p.columns;
    const i64 y_row = p.c_row;
    for (i64 t = 0; p.accumulate && t < p.rows; t++) memcpy(edge[t], y + t * y_row, columns * sizeof(float));
    p.b += p.columns / TILE_COLUMNS * p.b_panel;
    p.columns = TILE_COLUMNS;
    p.c = edge[0];
    p.c_row = TILE_COLUMNS;
    multiply(&p);
    for (i64 t = 0; t < p.rows; t++) memcpy(y + t * y_row, edge[t], columns * sizeof(float));
}

static void start_with_bias(const Matmul *m, Part part) {
    for (i64 token = part.token; token < part.token + part.tokens; token++) {
        EACH_VECTOR(i, part.outputs) {
            vec initial = initial_outputs(m, part.expert, token, part.output + i, part.outputs - i);
            store_some(m->y + token * m->outputs + part.output + i, part.outputs - i, initial);
        }
    }
}

static void by_tiles(const FloatMatmul *a, Part part, float *panel) {
    const Matmul *m = &a->m;
    const i64 ragged = part.outputs % TILE_COLUMNS;
    const i64 slab_inputs = a->pairs ? 2 * DEPTH : FLOAT_DEPTH;
    if (m->bias.data) start_with_bias(m, part);
    for (i64 input = 0; input < max(m->inputs, 1); input += slab_inputs) {
        Slab slab = {.first = input, .count = min(slab_inputs, m->inputs - input), .pairs = a->pairs};
        slab.words = words_of(slab.count, slab.pairs);
        if (m->transposed) pack_transposed_panel(m, part, slab, panel);
        else pack_panel(m, part, slab, panel);
        for (i64 token = part.token; token < part.token + part.tokens; token += STRIP_ROWS) {
            float strip[STRIP_ROWS][STRIP_PITCH] __attribute__((aligned(64)));
            Product p = {
                .rows = min(STRIP_ROWS, part.token + part.tokens - token),
                .columns = part.outputs - ragged,
                .depth = slab.words,
                .pairs = slab.pairs,
                .a = strip[0], .a_row = STRIP_PITCH, .a_step = 1,
                .b = panel, .b_row = TILE_COLUMNS, .b_panel = tile_stride_of(slab),
                .c = m->y + token * m->outputs + part.output, .c_row = m->outputs,
                .scale = m->scale,
                .accumulate = input > 0 || m->accumulate || m->bias.data,
            };
            pack_strip(a, token, p.rows, slab, strip);
            multiply(&p);
            if (ragged) multiply_ragged(p, ragged);
        }
    }
}

static int suits_dots(const FloatMatmul *a, i64 tokens) {
    if (a->m.transposed || a->x_step != 1 || (a->pairs && a->m.w.format != BF16)) return 0;
    return tokens <= (is_dense(a->m.w.format) ? MOST_DOT_TOKENS : 9);  // unpacking again for every three tokens is dear
}

KERNEL(float_matmul, FloatMatmul, matmul_tasks(&a->m)) {
    Part part = part_of(&a->m, task);
    if (suits_dots(a, part.expert_tokens)) return by_dots(a, part);
    for (i64 stop = part.output + part.outputs; part.output < stop; part.output += PANEL_OUTPUTS) {
        part.outputs = min(PANEL_OUTPUTS, stop - part.output);
        by_tiles(a, part, scratch);
    }
}
