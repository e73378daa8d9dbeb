// The integer matmul for few tokens. Lanes run along the inputs of four rows, as in dots.h.
#include "integer.h"

// One vector of each row, unpacked once for all the tokens.
typedef struct {
    uvec codes[STREAMS][2];  // biased: an int8 block, or the low and the high nibbles
    vec scales[STREAMS];     // of each row for int8; else in the first alone, where lane 4b + r is row r's block b
} Weights;

#define INT8_VECTORS (BLOCK > BYTES ? BLOCK / BYTES : 1)
INLINE i64 blocks_per_step(Format format) { return max(1, BYTES / block_bytes(format)); }

INLINE vec gather_scales(Format format, const Row *rows, i64 block) {
    if (format == INT4) {
        const uint16_t *scales[STREAMS];
        UNROLLED for (int r = 0; r < STREAMS; r++) scales[r] = (const uint16_t *)rows[r].scales + block;
        return gather_f16(scales);
    }
    vec words = {0};
    UNROLLED for (int r = 0; r < STREAMS; r++) {
        uint32_t word = 0;
        memcpy(&word, rows[r].scales + block, LANES / 4);
        words = choose(lane_numbers() % 4 == r, (vec)splat_word(word), words);
    }
    return mxfp4_scales((uvec)words >> (uvec)(lane_numbers() / 4 * 8) & 255);
}

INLINE void unpack(Format format, const Row *rows, i64 block, Weights *w) {
    UNROLLED for (int r = 0; r < STREAMS; r++) {
        const char *data = rows[r].data + block * block_bytes(format);
        if (format == INT8) {
            UNROLLED for (int v = 0; v < INT8_VECTORS; v++) w->codes[r][v] = biased(INT8, (uvec)load(data + v * BYTES));
            w->scales[r] = spread_wide_f16((const uint16_t *)rows[r].scales + block);
        } else {
            w->codes[r][0] = biased(format, low_nibbles((uvec)load(data)));
            w->codes[r][1] = biased(format, high_nibbles((uvec)load(data)));
        }
    }
    if (format != INT8) w->scales[0] = gather_scales(format, rows, block);
}

INLINE void add_int8(const Weights *w, const Run *x, i64 block, vec *sums) {
    const int8_t *codes = x->codes[block];
    const vec scale = spread_wide(x->scales + block);
    const ivec excess = BYTE_BIAS ? dot_bytes((ivec){0}, in_each_byte(BYTE_BIAS), (uvec)load(codes)) : (ivec){0};
    UNROLLED for (int r = 0; r < STREAMS; r++) {
        ivec dots = -excess;
        UNROLLED for (int v = 0; v < INT8_VECTORS; v++) dots = dot_bytes(dots, w->codes[r][v], (uvec)load(codes + v * BYTES));
        sums[r] = madd(to_float(dots), w->scales[r] * scale, sums[r]);
    }
}

INLINE ivec dot_both_nibbles(uvec low, uvec high, uvec evens, uvec odds) {
    return widen_sum(dot_nibbles(dot_nibbles((ivec){0}, low, evens), high, odds));
}

// A vector of 4-bit weights spans LANES / 4 blocks. The four rows' sums meet in one vector before they are scaled.
INLINE void add_nibbles(Format format, const Weights *w, const Run *x, i64 block, vec *sum) {
    const uvec evens = (uvec)load(x->evens[block]);
    const uvec odds = (uvec)load(x->odds[block]);
    // MXFP4's bias goes at once, or add_pairs would overflow. int4's goes last, for all four rows together.
    const uvec bias = in_each_byte(code_bias(format));
    const ivec excess = format == MXFP4 ? dot_both_nibbles(bias, bias, evens, odds) : (ivec){0};
    ivec dots[STREAMS];
    UNROLLED for (int r = 0; r < STREAMS; r++) dots[r] = dot_both_nibbles(w->codes[r][0], w->codes[r][1], evens, odds) - excess;
    vec whole = to_float(add_pairs(add_pairs(dots[0], dots[1]), add_pairs(dots[2], dots[3])));
    if (format == INT4) whole += spread(x->offsets + block);
    *sum = madd(whole, w->scales[0] * spread(x->scales + block), *sum);
}

// Block `block` of the rows meets block `at` of each token's run.
INLINE void dot_step(Format format, const Row *rows, i64 block, const Run *x, i64 at, i64 tokens, vec (*sums)[STREAMS]) {
    Weights w;
    unpack(format, rows, block, &w);
    NOT_UNROLLED for (i64 t = 0; t < tokens; t++) {
        if (format == INT8) add_int8(&w, x + t, at, sums[t]);
        else add_nibbles(format, &w, x + t, at, sums[t]);
    }
}

// Part of a vector is left at the end of the rows: read a padded copy.
INLINE void last_dot_step(Format format, const Row *rows, i64 block, i64 left, const Run *x, i64 tokens,
                          vec (*sums)[STREAMS]) {
    vec data[STREAMS], scales[STREAMS];
    Row copies[STREAMS];
    UNROLLED for (int r = 0; r < STREAMS; r++) {
        data[r] = load_bytes(rows[r].data + block * block_bytes(format), left * block_bytes(format));
        scales[r] = load_bytes(rows[r].scales + block * scale_bytes(format), left * scale_bytes(format));
        copies[r] = (Row){(char *)&data[r], (char *)&scales[r]};
    }
    dot_step(format, copies, 0, x, block % RUN_BLOCKS, tokens, sums);
}

INLINE void sum_rows(Format format, const IntegerMatmul *a, i64 token, i64 tokens, const Row *rows, vec (*sums)[STREAMS],
                     Dots *out) {
    const i64 step = blocks_per_step(format);
    const i64 blocks = a->m.inputs / BLOCK;
    const i64 whole = blocks - blocks % step;
    const int sums_per_token = format == INT8 ? STREAMS : 1;
    for (i64 t = 0; t < tokens; t++) CLEAR((sums + t), 1, sums_per_token);
    for (i64 first = 0; first < whole; first += RUN_BLOCKS) {
        const Run *x = run_of(a, token, first);
        UNROLLED for (int r = 0; r < STREAMS; r++) __builtin_prefetch(rows[r].scales + first * scale_bytes(format) + 256);
        NOT_UNROLLED for (i64 block = first; block < min(first + RUN_BLOCKS, whole); block += step) {
            UNROLLED for (int r = 0; r < STREAMS; r++)
                __builtin_prefetch(rows[r].data + block * block_bytes(format) + PREFETCH_BYTES);
            dot_step(format, rows, block, x, block - first, tokens, sums);
        }
    }
    const i64 left = step == 2 ? 1 : blocks - whole;  // a constant, where it can be
    if (whole < blocks) last_dot_step(format, rows, whole, left, run_of(a, token, whole), tokens, sums);
    for (i64 t = 0; t < tokens; t++) {
        if (format == INT8) sum4(sums[t][0], sums[t][1], sums[t][2], sums[t][3], out[t]);
        else sum_quads(sums[t][0], out[t]);
    }
}

NOINLINE void dot_one_token(const IntegerMatmul *a, i64 token, const Row *rows, Dots *out) {
    vec sums[1][STREAMS];  // in registers
    WITH_PACKED_FORMAT(a->m.w.format, sum_rows, a, token, 1, rows, sums, out);
}

NOINLINE void dot_tokens(const IntegerMatmul *a, i64 token, i64 tokens, const Row *rows, Dots *out) {
    vec sums[MOST_DOT_TOKENS][STREAMS];
    WITH_PACKED_FORMAT(a->m.w.format, sum_rows, a, token, tokens, rows, sums, out);
}

void multiply_by_integer_dots(const IntegerMatmul *a, Part part) {
    Dots dots[MOST_DOT_TOKENS];
    for (Streams s = streams_of(&a->m, part); s.step < s.length; advance(&a->m, part, &s, dots)) {
        if (part.tokens == 1) dot_one_token(a, part.token, s.rows, dots);
        else dot_tokens(a, part.token, part.tokens, s.rows, dots);
    }
}

#ifndef INT_DOTS
#define INT_DOTS 12
#endif
KERNEL(integer_matmul, IntegerMatmul, if_known(is_packed(a->m.w.format), matmul_tasks(&a->m))) {
    Part part = part_of(&a->m, task);
    if (part.expert_tokens <= INT_DOTS) multiply_by_integer_dots(a, part);
    else multiply_by_integer_panels(a, part, scratch);
}
