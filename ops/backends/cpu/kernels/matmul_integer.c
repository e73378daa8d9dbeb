// Products of int8 or int4 weights with inputs rounded to int8, block by block, on the integer dot-product instructions.
#include "functions.h"
#include "matmul.h"

// x as blocks. A row is padded with blocks of zeros to a multiple of four. To meet int4's nibbles, a
// block's even inputs come first and its odd ones after.
typedef struct {
    int8_t *codes;   // [tokens, blocks, 32]
    float *scales;   // [tokens, blocks]
    float *offsets;  // [tokens, blocks]: the sum of the codes, times what the weights' codes lack: -8, or -BYTE_BIAS
    i64 blocks;
} Inputs;

typedef struct {
    const float *x;
    i64 tokens, width, format;
    Inputs out;
} RoundInputs;

KERNEL(round_inputs, RoundInputs, row_tasks(a->tokens, a->width)) {
    EACH_ROW(token, a->tokens, a->width) {
        for (i64 block = 0; block < a->out.blocks; block++) {
            vec values[BLOCK_VECTORS], top = {0}, poison = {0}, total = {0};
            UNROLLED for (int j = 0; j < BLOCK_VECTORS; j++) {
                values[j] = block * BLOCK < a->width ? load(a->x + token * a->width + block * BLOCK + j * LANES) : splat(0);
                top = larger(top, magnitude(values[j])), poison += values[j] * 0;
            }
            float scale = largest(top) / 127, inverse = scale > 1e-36f ? 1 / scale : 0, sums[4];
            int32_t codes[BLOCK];
            UNROLLED for (int j = 0; j < BLOCK_VECTORS; j++) {
                vec shifted = values[j] * inverse + ROUNDER;  // its low byte is the code
                store(codes + j * LANES, shifted);
                total += shifted - ROUNDER;
            }
            sum4(total, poison, total, poison, sums);
            i64 at = token * a->out.blocks + block;
            int8_t *restrict out = a->out.codes + at * BLOCK;
            if (a->format == INT8)
                for (int i = 0; i < BLOCK; i++) out[i] = codes[i];
            else
                for (int i = 0; i < BLOCK / 2; i++) out[i] = codes[2 * i], out[BLOCK / 2 + i] = codes[2 * i + 1];
            a->out.scales[at] = scale + sums[1];  // NaN if any input was not finite
            a->out.offsets[at] = -sums[0] * (a->format == INT8 ? BYTE_BIAS : 8);
        }
    }
}

typedef struct {
    Matmul m;
    Inputs x;
} IntegerMatmul;

// Few tokens, one at a time: lanes run along the inputs.

#define BIASES (BYTE_BIAS * 0x01010101u + (uvec){0})
INLINE i64 blocks_per_step(i64 format) { return max(1, BYTES / block_bytes(format)); }

INLINE void int8_step(const Inputs *x, i64 at, const Row *rows, i64 block, vec *sums) {
    const int8_t *codes = x->codes + at * BLOCK;
    const ivec excess = BYTE_BIAS ? dot_bytes((ivec){0}, BIASES, (uvec)load(codes)) : (ivec){0};
    UNROLLED for (int r = 0; r < STREAMS; r++) {
        const char *data = rows[r].data + block * BLOCK;
        ivec dots = -excess;
        for (int j = 0; j < BLOCK; j += BYTES) dots = dot_bytes(dots, (uvec)load(data + j) ^ BIASES, (uvec)load(codes + j));
        vec scale = spread_wide_f16((const uint16_t *)rows[r].scales + block) * spread_wide(x->scales + at);
        sums[r] = madd(to_float(dots), scale, sums[r]);
    }
}

// A vector of int4 weights spans LANES / 4 blocks. The four rows' sums meet in one vector before they are scaled:
// lane 4b + r is row r's block b.
INLINE void int4_step(const Inputs *x, i64 at, const Row *rows, i64 block, vec *sums) {
    const int8_t *codes = x->codes + at * BLOCK;
    const uvec evens = load_halves(codes), odds = load_halves(codes + BLOCK / 2);
    const uint16_t *scales[STREAMS];
    ivec dots[STREAMS];
    UNROLLED for (int r = 0; r < STREAMS; r++) {
        uvec w = (uvec)load(rows[r].data + block * (BLOCK / 2));
        dots[r] = widen_sum(dot_nibbles(dot_nibbles((ivec){0}, low_nibbles(w), evens), high_nibbles(w), odds));
        scales[r] = (const uint16_t *)rows[r].scales + block;
    }
    vec whole = to_float(add_pairs(add_pairs(dots[0], dots[1]), add_pairs(dots[2], dots[3]))) + spread(x->offsets + at);
    *sums = madd(whole, gather_f16(scales) * spread(x->scales + at), *sums);
}

INLINE void dot_integers(i64 format, const Inputs *x, i64 at, i64 blocks, const Row *rows, float *out) {
    const i64 step = blocks_per_step(format), bytes = block_bytes(format);
    vec sums[STREAMS] = {splat(0), splat(0), splat(0), splat(0)};
    i64 block = 0;
    for (; block + step <= blocks; block += step) {
        UNROLLED for (int r = 0; r < STREAMS; r++) __builtin_prefetch(rows[r].data + block * bytes + PREFETCH_BYTES);
        (format == INT8 ? int8_step : int4_step)(x, at + block, rows, block, sums);
    }
    if (step > 1 && block < blocks) {  // part of a vector is left: read a padded copy
        vec data[STREAMS], scales[STREAMS];
        Row copies[STREAMS];
        UNROLLED for (int r = 0; r < STREAMS; r++) {
            const i64 left = step == 2 ? 1 : blocks - block;
            data[r] = load_bytes(rows[r].data + block * bytes, left * bytes);
            scales[r] = load_bytes(rows[r].scales + block * 2, left * 2);
            copies[r] = (Row){(char *)&data[r], (char *)&scales[r]};
        }
        (format == INT8 ? int8_step : int4_step)(x, at + block, copies, 0, sums);
    }
    if (format == INT8) return sum4(sums[0], sums[1], sums[2], sums[3], out);
    UNROLLED for (int r = 0; r < STREAMS; r++) out[r] = sums[0][r];
    UNROLLED for (int i = STREAMS; i < LANES; i++) out[i % STREAMS] += sums[0][i];
}

APART void dot_int8(const Inputs *x, i64 at, i64 blocks, const Row *rows, float *out) { dot_integers(INT8, x, at, blocks, rows, out); }
APART void dot_int4(const Inputs *x, i64 at, i64 blocks, const Row *rows, float *out) { dot_integers(INT4, x, at, blocks, rows, out); }

INLINE void by_dots(i64 format, const IntegerMatmul *a, Part part) {
    const Inputs x = a->x;
    Dots dots;
    for (Streams s = streams_of(&a->m, part); s.step < s.length; advance(&a->m, part, &s, dots)) {
        UNROLLED for (int r = 0; r < STREAMS; r++) __builtin_prefetch(s.rows[r].scales + 128);
        for (i64 t = 0; t < part.tokens; t++) {
            i64 at = (part.token + t) * x.blocks, blocks = a->m.inputs / BLOCK;
            format == INT8 ? dot_int8(&x, at, blocks, s.rows, dots[t]) : dot_int4(&x, at, blocks, s.rows, dots[t]);
        }
    }
}

// Many tokens. Lanes run along the outputs, so that a block's scales are applied once to whole vectors of sums.

#define PANEL_ROWS (2 * LANES)
#define PANEL_BLOCKS 96
#define PANEL_TOKENS 4

typedef struct {
    uvec codes[BLOCK / 4][2];  // each lane holds four inputs of one output
    vec scales[2];
} PanelBlock;

INLINE void pack_panel(i64 format, const Matmul *m, Part part, i64 output, i64 first, i64 blocks, PanelBlock *panel) {
    const i64 bytes = blocks * block_bytes(format), words = block_bytes(format) / 4;
    for (int half = 0; half < 2; half++) {
        Row rows[LANES];
        for (int r = 0; r < LANES; r++) rows[r] = row_of(&m->w, part.expert, min(output + half * LANES + r, m->outputs - 1));
        for (i64 i = 0; i < bytes; i += BYTES) {
            vec square[LANES];
            UNROLLED for (int r = 0; r < LANES; r++) {
                const char *data = rows[r].data + first * block_bytes(format) + i;
                __builtin_prefetch(data + PANEL_ROWS * m->w.row_stride, 0, 2);
                square[r] = load_dense_some(F32, data, 0, (bytes - i) / 4);
            }
            transpose(square);
            UNROLLED for (int j = 0; j < LANES; j++) {  // may spill into blocks past the last, which have room
                uvec(*codes)[2] = panel[(i / 4 + j) / words].codes + (i / 4 + j) % words;
                codes[0][half] = format == INT8 ? (uvec)square[j] ^ BIASES : low_nibbles((uvec)square[j]);
                if (format == INT4) codes[4][half] = high_nibbles((uvec)square[j]);
            }
        }
        EACH_VECTOR(block, blocks) {
            vec square[LANES];
            UNROLLED for (int r = 0; r < LANES; r++) square[r] = load_dense_some(F16, rows[r].scales, first + block, blocks - block);
            transpose(square);
            UNROLLED for (int j = 0; j < LANES; j++) panel[block + j].scales[half] = square[j];
        }
    }
}

INLINE void multiply_panel(i64 format, const int tokens, const Inputs *inputs, i64 at, const PanelBlock *panel, i64 blocks,
                           vec (*sums)[2]) {
    const Inputs copy = *inputs, *x = &copy;  // which the stores to `sums` cannot change
    for (const PanelBlock *end = panel + blocks; panel < end; panel++, at++) {
        ivec dots[PANEL_TOKENS][2];
        CLEAR(dots, tokens, 2);
        UNROLLED for (int word = 0; word < BLOCK / 4; word++) {
            UNROLLED for (int t = 0; t < tokens; t++) {
                uint32_t four;
                memcpy(&four, x->codes + (at + t * x->blocks) * BLOCK + 4 * word, 4);
                UNROLLED for (int half = 0; half < 2; half++) {
                    uvec w = panel->codes[word][half], all = four + (uvec){0};
                    dots[t][half] = format == INT8 ? dot_bytes(dots[t][half], w, all) : dot_nibbles(dots[t][half], w, all);
                    IN_ORDER(dots[t][half]);
                }
            }
        }
        UNROLLED for (int t = 0; t < tokens; t++) {
            i64 i = at + t * x->blocks;
            UNROLLED for (int half = 0; half < 2; half++) {
                vec whole = to_float(format == INT8 ? dots[t][half] : widen_sum(dots[t][half]));
                if (format == INT4 || BYTE_BIAS) whole += x->offsets[i];
                sums[t][half] = madd(whole, panel->scales[half] * x->scales[i], sums[t][half]);
            }
        }
    }
}

APART void multiply_int8(const Inputs *x, i64 at, const PanelBlock *panel, i64 blocks, vec (*sums)[2]) {
    multiply_panel(INT8, PANEL_TOKENS, x, at, panel, blocks, sums);
}

APART void multiply_int4(const Inputs *x, i64 at, const PanelBlock *panel, i64 blocks, vec (*sums)[2]) {
    multiply_panel(INT4, PANEL_TOKENS, x, at, panel, blocks, sums);
}

INLINE void by_panels(i64 format, const IntegerMatmul *a, Part part, PanelBlock *panel) {
    const Matmul *m = &a->m;
    const Inputs x = a->x;
    int accumulate = start_with_bias(m, part);
    for (i64 first = 0; first < m->inputs / BLOCK; first += PANEL_BLOCKS, accumulate = 1) {
        i64 blocks = min(PANEL_BLOCKS, m->inputs / BLOCK - first), last_output = part.output + part.outputs;
        for (i64 output = part.output; output < last_output; output += PANEL_ROWS) {
            pack_panel(format, m, part, output, first, blocks, panel);
            for (i64 token = part.token, tokens; token < part.token + part.tokens; token += tokens) {
                vec sums[PANEL_TOKENS][2];
                CLEAR(sums, PANEL_TOKENS, 2);
                tokens = part.token + part.tokens - token >= PANEL_TOKENS ? PANEL_TOKENS : 1;
                for (i64 t = 0; t < tokens; t++) __builtin_prefetch(m->y + (token + t) * m->outputs + output, 1);
                if (tokens == 1) multiply_panel(format, 1, &x, token * x.blocks + first, panel, blocks, sums);
                else (format == INT8 ? multiply_int8 : multiply_int4)(&x, token * x.blocks + first, panel, blocks, sums);
                for (i64 t = 0; t < tokens; t++) {
                    for (i64 half = 0, n = output; half < 2 && n < last_output; half++, n += LANES) {
                        float *y = m->y + (token + t) * m->outputs + n;
                        vec before = accumulate ? load_some(y, last_output - n, 0) : splat(0);
                        store_some(y, last_output - n, madd(sums[t][half], splat(m->scale), before));
                    }
                }
            }
        }
    }
}

KERNEL(integer_matmul, IntegerMatmul, matmul_tasks(&a->m)) {
    Part part = part_of(&a->m, task);
    if (part.expert_tokens < PANEL_TOKENS) a->m.w.format == INT8 ? by_dots(INT8, a, part) : by_dots(INT4, a, part);
    else a->m.w.format == INT8 ? by_panels(INT8, a, part, scratch) : by_panels(INT4, a, part, scratch);
}
