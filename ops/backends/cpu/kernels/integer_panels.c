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
            UNROLLED for (int r = 0; r < LANES; r++)
                square[r] = load_bytes(rows[r].data + first * block_bytes(format) + i, bytes - i);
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

// Adds words `from` to `to` of one block to each token's dots.
INLINE void dot_words(Format format, const int tokens, const Run *x, const PanelBlock *w, i64 block, const int from,
                      const int to, ivec (*dots)[PANEL_VECTORS]) {
    UNROLLED for (int word = from; word < to; word++) {
        UNROLLED for (int t = 0; t < tokens; t++) {
            uvec inputs = (uvec)load_splat(x[t].halves[word / 4][block] + word % 4 * 4);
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
        const i64 share = tokens * sizeof(Run) / RUN_BLOCKS;  // of the next tokens' runs
        UNROLLED for (int i = 0; i < share; i += 64) __builtin_prefetch((const char *)(x + tokens) + block * share + i);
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

INLINE void multiply_tile(Format format, i64 tokens, const Run *x, const PanelBlock *panel, i64 blocks,
                          vec (*sums)[PANEL_VECTORS], Prefetch *prefetch) {
    if (tokens == PANEL_TOKENS) multiply_panel(format, PANEL_TOKENS, x, panel, blocks, sums, prefetch);
    else if (tokens == 4) multiply_panel(format, 4, x, panel, blocks, sums, prefetch);
    else if (tokens == 2) multiply_panel(format, 2, x, panel, blocks, sums, prefetch);
    else multiply_panel(format, 1, x, panel, blocks, sums, prefetch);
}

// The most of these tokens that a loop is compiled for.
INLINE i64 tile_tokens(i64 left) {
    if (left >= PANEL_TOKENS) return PANEL_TOKENS;
    return left >= 4 ? 4 : min(left, 2);
}

INLINE void prefetch_outputs(const Matmul *m, Part tile) {
    for (i64 t = tile.token; t < tile.token + tile.tokens; t++)
        for (i64 i = 0; i < tile.outputs; i += 16) __builtin_prefetch(m->y + t * m->outputs + tile.output + i, 1);
}

INLINE void write_outputs(const Matmul *m, Part tile, vec (*sums)[PANEL_VECTORS]) {
    for (i64 t = 0; t < tile.tokens; t++) {
        float *y = m->y + (tile.token + t) * m->outputs + tile.output;
        EACH_VECTOR(i, tile.outputs) {
            vec initial = initial_outputs(m, tile.expert, tile.token + t, tile.output + i, tile.outputs - i);
            store_some(y + i, tile.outputs - i, madd(sums[t][i / LANES], splat(m->scale), initial));
        }
    }
}

// The packed panel, which holds `blocks` blocks from `first`, meets every token. After the last block y is written.
NOINLINE void multiply_tokens(const IntegerMatmul *a, Part part, i64 first, i64 blocks, PanelSpace *s,
                              Prefetch *prefetch) {
    const int is_last = (first + blocks) * BLOCK == a->m.inputs;
    Part tile = part;
    for (i64 done = 0; done < part.tokens; done += tile.tokens) {
        tile.token = part.token + done;
        tile.tokens = tile_tokens(part.tokens - done);
        vec(*sums)[PANEL_VECTORS] = s->sums + done;
        for (i64 t = 0; !first && t < tile.tokens; t++) CLEAR((sums + t), 1, PANEL_VECTORS);
        if (is_last) prefetch_outputs(&a->m, tile);
        const Run *x = run_of(a, tile.token, first);
        WITH_SPLIT_FORMAT(a->m.w.format, multiply_tile, tile.tokens, x, s->panel, blocks, sums, prefetch);
        if (is_last) write_outputs(&a->m, tile, sums);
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
        Part panel = part;
        panel.output = output;
        panel.outputs = min(PANEL_ROWS, stop - output);
        for (i64 first = 0; first < blocks; first += RUN_BLOCKS) {
            const i64 count = min(RUN_BLOCKS, blocks - first);
            prefetch_some(&scales);
            prefetch.lines = pack_lines;
            WITH_SPLIT_FORMAT(format, pack_panel, rows, first, count, s->panel, &prefetch);
            prefetch.lines = multiply_lines;
            multiply_tokens(a, panel, first, count, s, &prefetch);
        }
    }
}
