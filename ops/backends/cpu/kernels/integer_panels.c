// The integer matmul for many tokens. Lanes run along the outputs, so that a block's scales are applied once to whole
// vectors of sums. A panel of weights is turned that way one run at a time, and stays in L1 while every token passes.
#include "integer.h"

#define PANEL_VECTORS 2
#define PANEL_TOKENS (LANES == 16 ? 8 : 4)
#define PANEL_ROWS (PANEL_VECTORS * LANES)
#define WORDS (BLOCK / 4)

typedef struct {
    uvec codes[WORDS][PANEL_VECTORS];  // each lane holds four inputs of one output
    vec scales[PANEL_VECTORS];
} PanelBlock;

typedef struct {
    PanelBlock panel[RUN_BLOCKS];
    vec sums[][PANEL_VECTORS];  // of each token
} PanelSpace;

// The next panel's weights are asked for a few lines at a time, so that memory works while this panel is multiplied.
typedef struct {
    const char *next, *stop;
    i64 lines;  // at a time
} Prefetch;

INLINE void prefetch_some(Prefetch *p) {
    const char *stop = p->next + 64 * p->lines < p->stop ? p->next + 64 * p->lines : p->stop;
    NOT_UNROLLED for (; p->next < stop; p->next += 64) __builtin_prefetch(p->next);
}

INLINE void pack_codes(Format format, const Row *rows, i64 first, i64 blocks, int vector, PanelBlock *panel,
                       Prefetch *prefetch) {
    const i64 bytes = blocks * block_bytes(format);
    const i64 stored_words = block_bytes(format) / 4;  // of a block
    for (i64 i = 0; i < bytes; i += BYTES) {
        prefetch_some(prefetch);
        vec square[LANES];
        if (bytes - i >= BYTES) {
            UNROLLED for (int r = 0; r < LANES; r++) square[r] = load(rows[r].data + first * block_bytes(format) + i);
        } else {
            UNROLLED for (int r = 0; r < LANES; r++) square[r] = load_bytes(rows[r].data + first * block_bytes(format) + i, bytes - i);
        }
        transpose(square);
        UNROLLED for (int j = 0; j < LANES; j++) {
            PanelBlock *block = panel + (uint64_t)(i / 4 + j) / stored_words;
            const i64 word = (uint64_t)(i / 4 + j) % stored_words;
            const uvec stored = (uvec)square[j];
            block->codes[word][vector] = biased(format, format == INT8 ? stored : low_nibbles(stored));
            if (format != INT8) block->codes[word + WORDS / 2][vector] = biased(format, high_nibbles(stored));
        }
    }
}

INLINE void pack_scales(Format format, const Row *rows, i64 first, i64 blocks, int vector, PanelBlock *panel) {
    EACH_VECTOR(block, blocks) {
        vec square[LANES];
        UNROLLED for (int r = 0; r < LANES; r++) {
            const char *scales = rows[r].scales + (first + block) * scale_bytes(format);
            __builtin_prefetch(scales + 64);
            if (format == MXFP4) square[r] = mxfp4_scales(load_low_bytes_some(scales, blocks - block));
            else square[r] = load_dense_some(F16, scales, 0, blocks - block);
        }
        transpose(square);
        UNROLLED for (int j = 0; j < LANES; j++) panel[block + j].scales[vector] = square[j];
    }
}

INLINE void pack_panel(Format format, const Row *rows, i64 first, i64 blocks, PanelBlock *panel, Prefetch *prefetch) {
    NOT_UNROLLED for (int vector = 0; vector < PANEL_VECTORS; vector++) {
        pack_codes(format, rows + vector * LANES, first, blocks, vector, panel, prefetch);
        pack_scales(format, rows + vector * LANES, first, blocks, vector, panel);
    }
}

// The four inputs that meet one word of a panel's block.
INLINE const int8_t *word_of(Format format, const Run *x, i64 block, int word) {
    if (format == INT8) return x->codes[block] + 4 * word;
    return word < WORDS / 2 ? x->evens[block] + 4 * word : x->odds[block] + 4 * (word - WORDS / 2);
}

// Adds words `from` to `to` of one block to each token's dots.
INLINE void dot_words(Format format, const int tokens, const Run *x, const PanelBlock *w, i64 block, const int from,
                      const int to, ivec (*dots)[PANEL_VECTORS]) {
    UNROLLED for (int word = from; word < to; word++) {
        UNROLLED for (int t = 0; t < tokens; t++) {
            uvec inputs = (uvec)load_splat(word_of(format, x + t, block, word));
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                if (format == INT8) dots[t][v] = dot_bytes(dots[t][v], w->codes[word][v], inputs);
                else dots[t][v] = dot_nibbles(dots[t][v], w->codes[word][v], inputs);
                IN_ORDER(dots[t][v]);
            }
        }
    }
}

INLINE void multiply_panel(Format format, const int tokens, const Run *restrict x, const PanelBlock *restrict panel,
                           i64 blocks, vec (*restrict sums)[PANEL_VECTORS], Prefetch *shared) {
    const int words_per_sum = format == MXFP4 && NARROW_SUMS ? WORDS / 2 : WORDS;  // as many as cannot overflow
    Prefetch prefetch = *shared;
    NOT_UNROLLED for (i64 block = 0; block < blocks; block++) {
        prefetch_some(&prefetch);
        UNROLLED for (int word = 0; word < WORDS; word += words_per_sum) {
            ivec dots[PANEL_TOKENS][PANEL_VECTORS];
            CLEAR(dots, tokens, PANEL_VECTORS);
            dot_words(format, tokens, x, panel + block, block, word, word + words_per_sum, dots);
            UNROLLED for (int t = 0; t < tokens; t++) {
                UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                    vec whole = to_float(format == INT8 ? dots[t][v] : widen_sum(dots[t][v]));
                    if (word == 0 && code_bias(format)) whole += x[t].offsets[block];
                    sums[t][v] = madd(whole, panel[block].scales[v] * x[t].scales[block], sums[t][v]);
                }
            }
        }
        IN_MEMORY(sums);
    }
    *shared = prefetch;
}

// Takes the most tokens that a compiled loop is for, and returns how many.
INLINE void multiply_some(Format format, i64 *tokens, const Run *x, const PanelBlock *panel, i64 blocks,
                          vec (*sums)[PANEL_VECTORS], Prefetch *prefetch) {
    if (*tokens >= PANEL_TOKENS) multiply_panel(format, *tokens = PANEL_TOKENS, x, panel, blocks, sums, prefetch);
    else if (*tokens >= 4) multiply_panel(format, *tokens = 4, x, panel, blocks, sums, prefetch);
    else if (*tokens >= 2) multiply_panel(format, *tokens = 2, x, panel, blocks, sums, prefetch);
    else multiply_panel(format, 1, x, panel, blocks, sums, prefetch);
}

NOINLINE void multiply_tokens(Format format, i64 tokens, const Run *x, PanelSpace *s, i64 blocks, Prefetch *prefetch) {
    for (i64 token = 0, taken; token < tokens; token += taken) {
        taken = tokens - token;
        WITH_PACKED_FORMAT(format, multiply_some, &taken, x + token, s->panel, blocks, s->sums + token, prefetch);
    }
}

static void write_panel(const Matmul *m, Part part, i64 output, vec (*sums)[PANEL_VECTORS]) {
    const i64 outputs = min(PANEL_ROWS, part.output + part.outputs - output);
    for (i64 t = 0; t < part.tokens; t++) {
        float *y = m->y + (part.token + t) * m->outputs + output;
        EACH_VECTOR(i, outputs) {
            __builtin_prefetch(y + 8 * m->outputs + i, 1);
            vec initial = initial_outputs(m, part.expert, part.token + t, output + i, outputs - i);
            store_some(y + i, outputs - i, madd(sums[t][i / LANES], splat(m->scale), initial));
        }
    }
}

void multiply_by_integer_panels(const IntegerMatmul *a, Part part, void *scratch) {
    PanelSpace *s = scratch;
    const Matmul *m = &a->m;
    const Format format = m->w.format;
    const i64 blocks = m->inputs / BLOCK;
    const i64 stop = part.output + part.outputs;
    // Packing and multiplying each prefetch half as much as the panel holds.
    const i64 pack_lines = ceil_div(LANES * BYTES, 2 * 64);
    const i64 multiply_lines = ceil_div(PANEL_ROWS * block_bytes(format), 2 * 64 * ceil_div(part.tokens, PANEL_TOKENS));
    for (i64 output = part.output; output < stop; output += PANEL_ROWS) {
        Row rows[PANEL_ROWS];
        for (int r = 0; r < PANEL_ROWS; r++) rows[r] = row_of(&m->w, part.expert, min(output + r, stop - 1));
        Prefetch prefetch = {
            .next = row_of(&m->w, part.expert, min(output + PANEL_ROWS, stop)).data,
            .stop = row_of(&m->w, part.expert, min(output + 2 * PANEL_ROWS, stop)).data,
        };
        Prefetch scales = {
            .next = row_of(&m->w, part.expert, min(output + PANEL_ROWS, stop)).scales,
            .stop = row_of(&m->w, part.expert, min(output + 2 * PANEL_ROWS, stop)).scales,
            .lines = PANEL_ROWS * RUN_BLOCKS * scale_bytes(format) / 64,
        };
        memset(s->sums, 0, part.tokens * sizeof s->sums[0]);
        for (i64 first = 0; first < blocks; first += RUN_BLOCKS) {
            const i64 count = min(RUN_BLOCKS, blocks - first);
            prefetch_some(&scales);
            prefetch.lines = pack_lines;
            WITH_PACKED_FORMAT(format, pack_panel, rows, first, count, s->panel, &prefetch);
            prefetch.lines = multiply_lines;
            multiply_tokens(format, part.tokens, run_of(a, part.token, first), s, count, &prefetch);
        }
        write_panel(m, part, output, s->sums);
    }
}
