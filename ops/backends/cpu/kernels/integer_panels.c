// The integer matmul for many tokens. Lanes run along the outputs, so that a block's scales are applied once to whole
// vectors of sums. A panel of weights is turned that way one run at a time, and stays in L1 while every token passes.
#include "integer.h"

#define PANEL_VECTORS 2
#define PANEL_TOKENS (LANES == 16 ? 8 : 4)
#define PANEL_ROWS (PANEL_VECTORS * LANES)
#define WORDS (BLOCK / 4)

typedef struct {
    uvec codes[RUN_BLOCKS][WORDS][PANEL_VECTORS];  // each lane holds four inputs of one output
    vec scales[2][RUN_BLOCKS][PANEL_VECTORS];      // of each part of a block
    vec mins[2][RUN_BLOCKS][PANEL_VECTORS];
} Panel;

typedef struct {
    Panel panel;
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

INLINE void pack_codes(Format format, const Row *rows, i64 first, i64 blocks, int vector, Panel *panel,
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
            uvec(*codes)[PANEL_VECTORS] = panel->codes[(uint64_t)(i / 4 + j) / stored_words];
            const i64 word = (uint64_t)(i / 4 + j) % stored_words;
            const uvec stored = (uvec)square[j];
            if (stored_words == WORDS) {
                codes[word][vector] = biased(format, stored);
                continue;
            }
            const i64 evens = WORDS / 2 / parts_of(format);  // words of a part, which its odd inputs follow
            const i64 low = word + word / evens * evens;
            codes[low][vector] = biased(format, low_nibbles(stored));
            codes[low + evens][vector] = biased(format, high_nibbles(stored));
        }
    }
}

INLINE void pack_scales(Format format, const Row *rows, i64 first, i64 blocks, int vector, Panel *panel) {
    EACH_VECTOR(block, blocks) {
        vec square[LANES];
        UNROLLED for (int r = 0; r < LANES; r++) {
            const char *scales = rows[r].scales + (first + block) * scale_bytes(format);
            __builtin_prefetch(scales + 64);
            if (format == MXFP4) square[r] = mxfp4_scales(load_low_bytes_some(scales, blocks - block));
            else square[r] = load_dense_some(F16, scales, 0, blocks - block);
        }
        transpose(square);
        UNROLLED for (int j = 0; j < LANES; j++) panel->scales[0][block + j][vector] = square[j];
    }
}

// The scales of a step of four rows, as the dots read them, go to those rows' lanes.
INLINE void place_step(vec step, int row, i64 block, int vector, vec (*of_blocks)[PANEL_VECTORS]) {
    UNROLLED for (int b = 0; b < STEP_BLOCKS; b++)
        memcpy((float *)&of_blocks[block + b][vector] + row, (float *)&step + 4 * b, 4 * sizeof(float));
}

INLINE void pack_grouped_scales(Format format, const Row *rows, i64 first, i64 blocks, int vector, Panel *panel) {
    NOT_UNROLLED for (i64 block = 0; block < blocks; block += STEP_BLOCKS) {
        const i64 left = blocks - block;
        NOT_UNROLLED for (int r = 0; r < LANES; r += 4) {
            const Scales s = left >= STEP_BLOCKS ? grouped_scales(format, rows + r, first + block, STEP_BLOCKS)
                                                 : grouped_scales(format, rows + r, first + block, left);
            UNROLLED for (int part = 0; part < parts_of(format); part++)
                place_step(s.scales[part], r, block, vector, panel->scales[part]);
            if (is_affine(format)) place_step(s.mins[0], r, block, vector, panel->mins[0]);
        }
    }
}

// From each row's halves of a step of blocks.
NOINLINE void turn_step(uvec (*codes)[2], i64 block, int vector, Panel *panel) {
    NOT_UNROLLED for (int half = 0; half < 2; half++) {
        vec square[LANES];
        UNROLLED for (int r = 0; r < LANES; r++) square[r] = (vec)codes[r][half];
        transpose(square);
        UNROLLED for (int j = 0; j < LANES; j++)
            panel->codes[block + j / 4][4 * half + j % 4][vector] = (uvec)square[j];
    }
}

INLINE void pack_gguf_codes(Format format, const Row *rows, i64 first, i64 blocks, int vector, Panel *panel,
                            Prefetch *prefetch) {
    NOT_UNROLLED for (i64 block = 0; block < blocks; block += STEP_BLOCKS) {
        prefetch_some(prefetch);
        const i64 at = stored_bytes(format, first + block);
        const i64 within = (uint64_t)block % TYPES[format].blocks;
        uvec codes[LANES][2];
        NOT_UNROLLED for (int r = 0; r < LANES; r++)
            load_codes(format, rows[r].data + at, within, blocks - block, codes[r]);
        turn_step(codes, block, vector, panel);
    }
}

// words[k] is word k of the 16 bytes at `at` in each lane's row.
NOINLINE void gather_words(const Row *rows, i64 at, uvec *words) {
    UNROLLED for (int j = 0; j < 4; j++) {
        const char *each[STEP_BLOCKS];
        UNROLLED for (int i = 0; i < STEP_BLOCKS; i++) each[i] = rows[4 * i + j].data + at;
        words[j] = (uvec)load_pieces(each);
    }
    transpose_pieces((vec *)words);
}

INLINE void pack_gguf_scales(Format format, const Row *rows, i64 first, i64 blocks, int vector, Panel *panel) {
    NOT_UNROLLED for (i64 block = 0; block < blocks; block += TYPES[format].blocks) {
        const i64 at = stored_bytes(format, first + block);
        uvec words[4], last[4];
        gather_words(rows, at + header_at(format), words);
        if (TYPES[format].has_halves) gather_words(rows, at + TYPES[format].bytes - 16, last);
        const Header header = header_of(format, words, last);
        NOT_UNROLLED for (int b = 0; b < TYPES[format].blocks; b++) {
            const Scales s = scales_of(format, &header, b, splat_word(0), 0);
            UNROLLED for (int part = 0; part < parts_of(format); part++) {
                panel->scales[part][block + b][vector] = s.scales[part];
                if (TYPES[format].has_mins) panel->mins[part][block + b][vector] = s.mins[part];
            }
        }
    }
}

NOINLINE void pack_panel(Format format, const Row *rows, i64 first, i64 blocks, Panel *panel, Prefetch *prefetch) {
    NOT_UNROLLED for (int vector = 0; vector < PANEL_VECTORS; vector++, rows += LANES) {
        if (is_gguf(format)) {
            WITH_GGUF_FORMAT(format, pack_gguf_codes, rows, first, blocks, vector, panel, prefetch);
            WITH_GGUF_FORMAT(format, pack_gguf_scales, rows, first, blocks, vector, panel);
        } else {
            WITH_SPLIT_FORMAT(format, pack_codes, rows, first, blocks, vector, panel, prefetch);
            if (is_blockwise(format))
                WITH_FORMAT(EACH_BLOCKWISE, format, pack_scales, rows, first, blocks, vector, panel);
            else
                WITH_FORMAT(EACH_GROUPED, format, pack_grouped_scales, rows, first, blocks, vector, panel);
        }
    }
}

// NARROW_SUMS have 16 bits, and gain two products from each word. A sum takes a block's words, or half of them if that
// many would overflow or halves have their own scales. If even half would overflow, every word is widened.
INLINE int may_overflow(Format format, int words) {
    return NARROW_SUMS && !has_byte_codes(format) && !fit_short(format, 2 * words);
}

INLINE int words_per_sum(Format format) {
    return parts_of(format) == 2 || may_overflow(format, WORDS) ? WORDS / 2 : WORDS;
}

INLINE int widens_each_word(Format format) { return may_overflow(format, WORDS / 2); }

// Adds words `from` to `to` of one block to each token's dots.
INLINE void dot_words(Format format, const int tokens, const Run *x, const Panel *panel, i64 block, const int from,
                      const int to, ivec (*dots)[PANEL_VECTORS]) {
    UNROLLED for (int word = from; word < to; word++) {
        UNROLLED for (int t = 0; t < tokens; t++) {
            uvec inputs = (uvec)load_splat(x[t].halves[word / 4][block] + word % 4 * 4);
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                const uvec codes = panel->codes[block][word][v];
                if (widens_each_word(format)) dots[t][v] += widen_sum(dot_nibbles((ivec){0}, codes, inputs));
                else dots[t][v] = dot_codes(format, dots[t][v], codes, inputs);
                IN_ORDER(dots[t][v]);
            }
        }
    }
}

INLINE void multiply_panel(Format format, const int tokens, const Run *restrict x, const Panel *restrict panel,
                           i64 blocks, vec (*restrict sums)[PANEL_VECTORS], Prefetch *shared) {
    Prefetch prefetch = *shared;
    NOT_UNROLLED for (i64 block = 0; block < blocks; block++) {
        prefetch_some(&prefetch);
        const i64 share = tokens * sizeof(Run) / RUN_BLOCKS;  // of the next tokens' runs
        UNROLLED for (int i = 0; i < share; i += 64) __builtin_prefetch((const char *)(x + tokens) + block * share + i);
        UNROLLED for (int word = 0; word < WORDS; word += words_per_sum(format)) {
            ivec dots[PANEL_TOKENS][PANEL_VECTORS];
            CLEAR(dots, tokens, PANEL_VECTORS);
            dot_words(format, tokens, x, panel, block, word, word + words_per_sum(format), dots);
            const int part = word * parts_of(format) / WORDS;
            const int begins_part = word * parts_of(format) % WORDS == 0;
            UNROLLED for (int t = 0; t < tokens; t++) {
                UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                    const vec offset = splat(x[t].offsets[part][block]);
                    vec whole = to_float(widens_each_word(format) ? dots[t][v] : whole_sum(format, dots[t][v]));
                    vec sum = sums[t][v];
                    if (begins_part && code_bias(format)) whole += offset;
                    if (begins_part && TYPES[format].has_mins) sum = madd(panel->mins[part][block][v], offset, sum);
                    sums[t][v] = madd(whole, panel->scales[part][block][v] * x[t].scales[block], sum);
                }
            }
        }
        IN_MEMORY(sums);
    }
    *shared = prefetch;
}

// Once they are in a panel, formats differ only in their arithmetic. One of each kind stands for the rest.
#define EACH_KIND(X, ...)                                                               \
    X(INT8, __VA_ARGS__) X(INT4, __VA_ARGS__) X(Q5_0, __VA_ARGS__) X(Q2_K, __VA_ARGS__) \
    X(Q4_K, __VA_ARGS__) X(Q5_K, __VA_ARGS__) X(Q6_K, __VA_ARGS__) X(AFFINE8, __VA_ARGS__)

INLINE Format kind_of(Format format) {
    if (format == AFFINE8) return BYTE_BIAS ? Q4_K : AFFINE8;  // with a bias, bytes and nibbles share an instruction
    if (has_byte_codes(format)) return BYTE_BIAS ? INT4 : INT8;
    if (parts_of(format) == 2) return TYPES[format].has_mins ? Q2_K : Q6_K;
    if (TYPES[format].has_mins) return may_overflow(format, WORDS) ? Q5_K : Q4_K;
    return may_overflow(format, WORDS) ? Q5_0 : INT4;
}

INLINE void multiply_tile(Format format, i64 tokens, const Run *x, const Panel *panel, i64 blocks,
                          vec (*sums)[PANEL_VECTORS], Prefetch *prefetch) {
    if (kind_of(format) != format) __builtin_trap();  // which spares compiling a kind that this build does not need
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
    const Format kind = kind_of(a->m.w.format);
    Part tile = part;
    for (i64 done = 0; done < part.tokens; done += tile.tokens) {
        tile.token = part.token + done;
        tile.tokens = tile_tokens(part.tokens - done);
        vec(*sums)[PANEL_VECTORS] = s->sums + done;
        for (i64 t = 0; !first && t < tile.tokens; t++) CLEAR((sums + t), 1, PANEL_VECTORS);
        if (is_last) prefetch_outputs(&a->m, tile);
        const Run *x = run_of(a, tile.token, first);
        WITH_FORMAT(EACH_KIND, kind, multiply_tile, tile.tokens, x, &s->panel, blocks, sums, prefetch);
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
    const i64 bytes_a_block = stored_bytes(format, RUN_BLOCKS) / RUN_BLOCKS;
    const i64 multiply_lines = ceil_div(PANEL_ROWS * bytes_a_block, 2 * 64 * ceil_div(part.tokens, PANEL_TOKENS));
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
            if (m->w.scales) prefetch_some(&scales);
            prefetch.lines = pack_lines;
            pack_panel(format, rows, first, count, &s->panel, &prefetch);
            prefetch.lines = multiply_lines;
            multiply_tokens(a, panel, first, count, s, &prefetch);
        }
    }
}
