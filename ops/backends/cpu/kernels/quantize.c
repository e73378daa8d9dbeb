// Packing weights as int8 or int4, by the method of portable/quantize.py. Ties and last digits may fall otherwise.
#include "formats.h"
#include "functions.h"

ARGUMENTS(Quantize,
    Dense values;  // [blocks, 32]
    i64 blocks;
    Format format;
    const float *scale_candidates;  // for int4: the codes that a block's extreme value is tried at
    i64 candidate_count;
    void *codes;
    int16_t *scales;  // the bits of float16
);

INLINE vec nearest_codes(vec values, float scale, float low, float high) {
    if (scale == 0) return splat(0);
    return rounded(smaller(larger(values / scale, splat(low)), splat(high)));
}

// Each candidate gives codes. The scale that fits those best is found by least squares, weighted by value^2.
static float best_int4_scale(const Quantize *a, const vec *values, float extreme) {
    float best_scale = extreme / -8;
    float best_fit = 0;
    for (i64 i = 0; i < a->candidate_count; i++) {
        float candidate = from_f16(to_f16(extreme / -a->scale_candidates[i]));
        vec overlaps = {0}, squares = {0};
        UNROLLED for (int j = 0; j < BLOCK_VECTORS; j++) {
            vec codes = nearest_codes(values[j], candidate, -8, 7);
            vec weighted = codes * values[j] * values[j];
            overlaps += weighted * values[j];
            squares += weighted * codes;
        }
        float sums[4];
        sum4(overlaps, squares, overlaps, squares, sums);
        float overlap = sums[0];
        float scale = overlap / (sums[1] > 1e-30f ? sums[1] : 1e-30f);
        int better = scale * overlap > best_fit;
        best_fit = better ? scale * overlap : best_fit;
        best_scale = better ? scale : best_scale;
    }
    return best_scale;
}

KERNEL(quantize, Quantize,
       if_known(is_dense(a->values.format) && (a->format == INT8 || a->format == INT4), row_tasks(a->blocks, BLOCK))) {
    const int int8 = a->format == INT8;
    EACH_ROW(block, task, a->blocks, BLOCK) {
        vec values[BLOCK_VECTORS];
        vec top = {0}, bottom = {0};
        vec poison = {0};  // NaN if any value is not finite
        for (int j = 0; j < BLOCK_VECTORS; j++) {
            values[j] = load_dense(a->values.format, a->values.data, block * BLOCK + j * LANES);
            top = larger(top, values[j]);
            bottom = larger(bottom, -values[j]);
            poison += values[j] * 0;
        }
        float extreme = largest(top) >= largest(bottom) ? largest(top) : -largest(bottom);
        a->scales[block] = to_f16((int8 ? fabsf(extreme) / 127 : best_int4_scale(a, values, extreme)) + sum(poison));
        float scale = from_f16(a->scales[block]);
        if (!isfinite(scale)) continue;  // the op refuses the matrix

        float codes[BLOCK];
        for (int j = 0; j < BLOCK_VECTORS; j++)
            store(codes + j * LANES, nearest_codes(values[j], scale, int8 ? -127 : -8, int8 ? 127 : 7));
        uint8_t *out = (uint8_t *)a->codes + block * block_bytes(a->format);
        if (int8) {
            for (int i = 0; i < BLOCK; i++) out[i] = (int)codes[i];
        } else {
            for (int i = 0; i < BLOCK / 2; i++) out[i] = (int)(codes[2 * i] + 16 * codes[2 * i + 1] + 0x88);
        }
    }
}
