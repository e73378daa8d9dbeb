// AdamW for bfloat16 weights in one pass, and the squared norm of a gradient. portable/adamw.py explains the state.
#include "formats.h"

#define CHUNK (1 << 16)  // values in a task
EXPORT const i64 norm_chunk = CHUNK;

ARGUMENTS(AdamW,
    void *weight, *exp_avg, *exp_avg_sq;  // bfloat16
    int16_t *low;  // the lower 16 bits of each weight
    const void *grad;  // bfloat16
    i64 count;
    double grad_scale, beta1, beta2, eps;
    double shrink;            // 1 - lr * weight decay
    double step_size;         // lr / (1 - beta1^step)
    double sqrt_correction2;  // sqrt(1 - beta2^step)
    i64 threshold;            // added to exp_avg_sq's low half before that is dropped
);

INLINE void store_halves_some(void *to, i64 i, i64 count, uvec v) {
    if (count >= LANES) return store_halves((uint16_t *)to + i, v);
    for (i64 lane = 0; lane < count; lane++) ((uint16_t *)to)[i + lane] = v[lane];
}

KERNEL(adamw, AdamW, ceil_div(a->count, CHUNK)) {
    const AdamW s = *a;
    const float grad_scale = s.grad_scale, shrink = s.shrink, step_size = s.step_size;
    const float beta2 = s.beta2, gain1 = 1 - s.beta1, gain2 = 1 - s.beta2;
    const float eps = s.eps, correction = 1 / s.sqrt_correction2;
    const i64 stop = min((task + 1) * CHUNK, s.count);
    for (i64 i = task * CHUNK; i < stop; i += LANES) {
        const i64 left = stop - i;
        uvec low = (uvec)((ivec)load_dense_some(BF16, (char *)s.low, i, left) >> 16);
        vec weight = (vec)((uvec)load_dense_some(BF16, s.weight, i, left) + low);
        vec grad = load_dense_some(BF16, s.grad, i, left) * grad_scale;
        vec exp_avg = load_dense_some(BF16, s.exp_avg, i, left);
        vec exp_avg_sq = load_dense_some(BF16, s.exp_avg_sq, i, left);

        exp_avg += gain1 * (grad - exp_avg);
        exp_avg_sq = beta2 * exp_avg_sq + gain2 * grad * grad;
        weight = weight * shrink - step_size * exp_avg / (square_root(exp_avg_sq) * correction + eps);

        store_halves_some(s.low, i, left, (uvec)weight & 0xFFFF);
        store_halves_some(s.weight, i, left, ((uvec)weight + 0x8000) >> 16);  // since the low half is signed
        store_halves_some(s.exp_avg, i, left, nearest_bf16(exp_avg));
        store_halves_some(s.exp_avg_sq, i, left, ((uvec)exp_avg_sq + (uint32_t)s.threshold) >> 16);
    }
}

ARGUMENTS(SquaredNorm,
    Dense x;
    i64 count;
    float *parts;  // one for each task
);

INLINE void sum_squares(Format format, const char *x, i64 start, i64 stop, float *out) {
    vec total = {0};
    for (i64 i = start; i < stop; i += LANES) {
        vec value = load_dense_some(format, x, i, stop - i);
        total = madd(value, value, total);
    }
    *out = sum(total);
}

KERNEL(squared_norm, SquaredNorm, if_known(is_dense(a->x.format), ceil_div(a->count, CHUNK))) {
    i64 stop = min((task + 1) * CHUNK, a->count);
    WITH_DENSE_FORMAT(a->x.format, sum_squares, a->x.data, task * CHUNK, stop, a->parts + task);
}
