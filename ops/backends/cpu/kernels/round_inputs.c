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

INLINE void round_block(Format format, const float *x, Run *run, i64 block) {
    vec values[BLOCK_VECTORS];
    vec top = {0};
    vec poison = {0};  // NaN if any input is not finite
    UNROLLED for (int j = 0; j < BLOCK_VECTORS; j++) {
        values[j] = load(x + j * LANES);
        top = larger(top, magnitude(values[j]));
        poison += values[j] * 0;
    }
    const float scale = largest(top) / 127;
    const float inverse = scale > 1e-36f ? 1 / scale : 0;
    vec codes[BLOCK_VECTORS];  // in the low byte of each lane
    vec total = {0};
    UNROLLED for (int j = 0; j < BLOCK_VECTORS; j++) {
        codes[j] = values[j] * inverse + ROUNDER;
        total += codes[j] - ROUNDER;
    }

    if (format == INT8) {
        UNROLLED for (int j = 0; j < BLOCK_VECTORS; j++) store_low_bytes(run->codes[block] + j * LANES, (uvec)codes[j]);
    } else {
        UNROLLED for (int j = 0; j < BLOCK_VECTORS; j += 2) {
            store_low_bytes(run->evens[block] + j / 2 * LANES, (uvec)even_lanes(codes[j], codes[j + 1]));
            store_low_bytes(run->odds[block] + j / 2 * LANES, (uvec)odd_lanes(codes[j], codes[j + 1]));
        }
    }
    float sums[4];
    sum4(total, poison, total, poison, sums);
    run->scales[block] = (format == MXFP4 ? scale / 2 : scale) + sums[1];  // MXFP4's values are read doubled
    run->offsets[block] = -sums[0] * code_bias(format);
}

INLINE void round_token(Format format, const RoundToInt8 *a, i64 token) {
    static const float zeros[BLOCK];
    const i64 blocks = a->width / BLOCK;
    for (i64 block = 0; block < ceil_div(blocks, 4) * 4; block++) {
        Run *run = (Run *)a->runs + block / RUN_BLOCKS * a->tokens + token;
        round_block(format, block < blocks ? a->x + token * a->width + block * BLOCK : zeros, run, block % RUN_BLOCKS);
    }
}

KERNEL(round_to_int8, RoundToInt8, if_known(is_packed(a->format), row_tasks(a->tokens, a->width))) {
    EACH_ROW(token, task, a->tokens, a->width) WITH_PACKED_FORMAT(a->format, round_token, a, token);
}

ARGUMENTS(RoundToBf16,
    Matrix x;  // dense: [tokens, width], or for round_transposed_to_bf16 [width, tokens]
    i64 tokens, width;
    void *out;  // [tokens, width rounded up to whole pairs]
);

KERNEL(round_to_bf16, RoundToBf16, if_known(is_dense(a->x.format), row_tasks(a->tokens, a->width))) {
    const i64 words = words_of(a->width, 1);
    EACH_ROW(token, task, a->tokens, a->width) {
        const char *x = row_of(&a->x, 0, token).data;
        char *out = (char *)a->out + token * words * 4;
        memset(out + (words - 1) * 4, 0, 4);
        if (a->x.format == F32) {
            narrow_row(BF16, (const float *)x, a->width, out);
            continue;
        }
        EACH_VECTOR(i, a->width)
            store_dense_some(BF16, out, i, a->width - i, load_dense_some(a->x.format, x, i, a->width - i));
    }
}

#define TRANSPOSED_TOKENS (4 * LANES)  // in a task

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
