// Rounding a matmul's input, once for all of its tasks: to int8 for packed weights, or to bfloat16.
#include "functions.h"
#include "integer.h"
#include "tiles.h"

EXPORT const i64 run_inputs = RUN_BLOCKS * BLOCK;
EXPORT const i64 run_bytes = sizeof(Run);

ARGUMENTS(RoundToInt8,
    const float *x;  // [tokens, width]
    i64 tokens, width;
    Format format;  // of the weights that it will meet
    void *runs;
);

INLINE void store_codes(Format format, const vec *codes, Run *run, i64 block) {
    const int alternates = !is_gguf(format) && block_bytes(format) < BLOCK;
    UNROLLED for (int j = 0; j < BLOCK_VECTORS / 2; j++) {
        vec first = alternates ? even_lanes(codes[2 * j], codes[2 * j + 1]) : codes[j];
        vec second = alternates ? odd_lanes(codes[2 * j], codes[2 * j + 1]) : codes[BLOCK_VECTORS / 2 + j];
        store_low_bytes(run->halves[0][block] + j * LANES, (uvec)first);
        store_low_bytes(run->halves[1][block] + j * LANES, (uvec)second);
    }
    if (format == NVFP4) {  // the back's even inputs change places with the front's odd ones
        int8_t evens[HALF / 2];
        memcpy(evens, run->halves[0][block] + HALF / 2, HALF / 2);
        memcpy(run->halves[0][block] + HALF / 2, run->halves[1][block], HALF / 2);
        memcpy(run->halves[1][block], evens, HALF / 2);
    }
}

// LANES blocks at once, so that each lane finds one's scale. They go to block `first` of the run and onwards.
INLINE void round_blocks(Format format, const int parts, const float *x, Run *run, i64 first) {
    vec tops[LANES];
    UNROLLED for (int b = 0; b < LANES; b++) {
        tops[b] = splat(0);
        UNROLLED for (int j = 0; j < BLOCK_VECTORS; j++)
            tops[b] = larger(tops[b], magnitude(load(x + b * BLOCK + j * LANES)));
    }
    const vec scales = fold(tops, 1) / 127;
    float inverses[LANES];
    store(inverses, choose(scales > 1e-36f, 1 / scales, splat(0)));

    vec totals[2][LANES];
    UNROLLED for (int b = 0; b < LANES; b++) {
        vec codes[BLOCK_VECTORS];  // in the low byte of each lane
        UNROLLED for (int part = 0; part < parts; part++) totals[part][b] = splat(0);
        UNROLLED for (int j = 0; j < BLOCK_VECTORS; j++) {
            codes[j] = load(x + b * BLOCK + j * LANES) * inverses[b] + ROUNDER;
            totals[j * parts / BLOCK_VECTORS][b] += codes[j] - ROUNDER;
        }
        store_codes(format, codes, run, first + b);
    }
    vec stored_scales = format == MXFP4 ? scales / 2 : scales;  // MXFP4's values are read doubled
    UNROLLED for (int part = 0; part < parts; part++) {
        const vec sums = fold(totals[part], 0);
        stored_scales += sums * 0;  // NaN if an input was not finite, which the scale then carries
        store(run->offsets[part] + first, sums * (TYPES[format].has_mins ? scales : splat(-(float)code_bias(format))));
    }
    store(run->scales + first, stored_scales);
}

INLINE void round_token(Format format, const int parts, const RoundToInt8 *a, i64 token) {
    float padded[LANES * BLOCK];
    EACH_VECTOR(block, a->width / BLOCK) {
        const float *x = a->x + token * a->width + block * BLOCK;
        const i64 left = a->width - block * BLOCK;
        if (left < LANES * BLOCK) x = memcpy(memset(padded, 0, sizeof padded), x, left * sizeof(float));
        round_blocks(format, parts, x, (Run *)a->runs + block / RUN_BLOCKS * a->tokens + token, block % RUN_BLOCKS);
    }
}

KERNEL(round_to_int8, RoundToInt8, if_known(has_integer_codes(a->format), row_tasks(a->tokens, a->width))) {
    const Format format = a->format;
    EACH_ROW(token, task, a->tokens, a->width) {
        if (is_blockwise(format)) WITH_FORMAT(EACH_BLOCKWISE, format, round_token, 1, a, token);
        else if (format == NVFP4) round_token(NVFP4, 2, a, token);
        else if (format == AFFINE4) round_token(AFFINE4, 1, a, token);
        else if (format == AFFINE8) round_token(AFFINE8, 1, a, token);
        else if (parts_of(format) == 1) round_token(format, 1, a, token);
        else round_token(format, 2, a, token);
    }
}

ARGUMENTS(ReorderInputs,
    const float *x;  // [tokens, width]
    i64 tokens, width;
    const void *order;  // int32 [experts, width]: the input of each stored column
    i64 expert_stride;
    const i64 *offsets;  // [experts + 1], or NULL
    i64 experts;
    float *out;
);

KERNEL(reorder_inputs, ReorderInputs, row_tasks(a->tokens, a->width)) {
    i64 expert = 0;
    EACH_ROW(token, task, a->tokens, a->width) {
        while (expert + 1 < a->experts && token >= a->offsets[expert + 1]) expert++;
        const uint32_t *order = (const uint32_t *)a->order + expert * a->expert_stride;
        const float *x = a->x + token * a->width;
        for (i64 i = 0; i < a->width; i++) a->out[token * a->width + i] = order[i] < a->width ? x[order[i]] : NAN;
    }
}

ARGUMENTS(RoundToBf16,
    Matrix x;  // dense: [tokens, width], or for round_transposed_to_bf16 [width, tokens]
    i64 tokens, width;
    void *out;  // [tokens, width rounded up to whole pairs]
);

KERNEL(round_to_bf16, RoundToBf16, if_known(is_dense(a->x.format), row_tasks(a->tokens, a->width))) {
    const i64 words = words_of(a->width, 1);
    EACH_ROW(token, task, a->tokens, a->width)
        read_words(a->x.format, row_of(&a->x, 0, token), 0, a->width, 1, (float *)a->out + token * words);
}

#define TRANSPOSED_TOKENS 256  // in a task

// Up to LANES tokens of one input, or zeros past the last input.
INLINE vec load_column(const RoundToBf16 *a, i64 token, i64 input) {
    if (input >= a->width) return splat(0);
    return load_dense_some(a->x.format, row_of(&a->x, 0, input).data, token, a->tokens - token);
}

KERNEL(round_transposed_to_bf16, RoundToBf16, if_known(is_dense(a->x.format), ceil_div(a->tokens, TRANSPOSED_TOKENS))) {
    const i64 words = words_of(a->width, 1);
    const i64 stop = min((task + 1) * TRANSPOSED_TOKENS, a->tokens);
    EACH_VECTOR(word, words) {
        for (i64 token = task * TRANSPOSED_TOKENS; token < stop; token += LANES) {
            vec square[LANES];
            for (int i = 0; i < LANES; i++)
                square[i] = pair_up(load_column(a, token, 2 * (word + i)), load_column(a, token, 2 * (word + i) + 1));
            transpose(square);
            for (i64 t = 0; t < min(LANES, stop - token); t++)
                store_some((float *)a->out + (token + t) * words + word, words - word, square[t]);
        }
    }
}
