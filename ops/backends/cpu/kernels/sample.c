// Choosing a token from each row of logits, as ops/sample.py defines it. No row is ever sorted.
#include "functions.h"
#include "kernel.h"

#define BLOCK 128  // as in ops/core/draws.py, like the next three

typedef struct {
    uint64_t key;
    float temperature, top_p, min_p;
    int32_t top_k;
} Draw;

INLINE uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
}

INLINE float noise(uint64_t key, uint32_t number) {
    const uint32_t bits = mix(mix(number + (uint32_t)key) ^ (uint32_t)(key >> 32));
    return -logf(((bits >> 9) + 0.5f) * 0x1p-23f);
}

ARGUMENTS(Sample,
    const float *x;  // the logits
    i64 rows, width, row_stride;
    const void *draws;
    float *space;  // [rows, 2, width], or NULL if every row is greedy
    i64 *out;      // [2, rows]
);

static float peak_of(const float *x, i64 count) {
    vec peaks = splat(-INFINITY);
    EACH_VECTOR(i, count) peaks = larger(peaks, load_some(x + i, count - i, -INFINITY));
    return largest(peaks);
}

// The place of the first largest logit, or -1 if that is not finite or some logit is NaN.
static i64 likeliest(const float *logits, i64 count) {
    vec has_nan = {0};
    float peak = -INFINITY;
    i64 best = 0;
    for (i64 first = 0; first < count; first += BLOCK) {
        const i64 size = min(BLOCK, count - first);
        EACH_VECTOR(i, size) {
            const vec values = load_some(logits + first + i, size - i, 0);
            has_nan = choose(values != values, splat(1), has_nan);
        }
        const float block_peak = peak_of(logits + first, size);
        if (block_peak > peak) peak = block_peak, best = first;
    }
    if (sum(has_nan) || !isfinite(peak)) return -1;
    while (logits[best] != peak) best++;
    return best;
}

// The largest value such that those at or above it number `wanted`, or with `by_size` add up to it. This is
// quickselect, and it reorders the values.
static float threshold(float *values, i64 count, double wanted, int by_size) {
    float pivot = -INFINITY;
    for (uint32_t round = 0; count > 0; round++) {
        pivot = values[mix(round + count) % count];
        i64 above = 0;
        double above_total = 0, equal_total = 0;
        for (i64 i = 0; i < count; i++) {  // those above the pivot move to the front
            const float value = values[i];
            const float share = by_size ? value : 1;
            values[i] = values[above];
            values[above] = value;
            above += value > pivot;
            above_total += value > pivot ? share : 0;
            equal_total += value == pivot ? share : 0;
        }
        if (above && above_total >= wanted) {
            count = above;
            continue;
        }
        wanted -= above_total + equal_total;
        if (wanted <= 0) break;
        i64 below = 0;
        for (i64 i = above; i < count; i++) {
            values[below] = values[i];
            below += values[i] < pivot;
        }
        count = below;
    }
    return pivot;
}

// Copies the values of at least `least`, and returns how many they are. Most blocks have none.
static i64 gather_from(const float *x, i64 count, float least, float *out) {
    i64 found = 0;
    for (i64 first = 0; first < count; first += BLOCK) {
        const i64 size = min(BLOCK, count - first);
        if (peak_of(x + first, size) < least) continue;
        for (i64 i = first; i < first + size; i++) {
            out[found] = x[i];
            found += x[i] >= least;
        }
    }
    return found;
}

// The k-th largest logit is at least the k-th largest of the blocks' peaks.
static float kth_largest(const float *logits, i64 count, i64 k, float *space) {
    const i64 blocks = ceil_div(count, BLOCK);
    for (i64 b = 0; b < blocks; b++) space[b] = peak_of(logits + b * BLOCK, min(BLOCK, count - b * BLOCK));
    const float bound = k <= blocks ? threshold(space, blocks, k, 0) : -INFINITY;
    return threshold(space, gather_from(logits, count, bound, space), k, 0);
}

static float total_from(const float *weights, i64 count, float least) {
    vec totals = {0};
    EACH_VECTOR(i, count) {
        const vec values = load_some(weights + i, count - i, 0);
        totals += choose(values < least, splat(0), values);
    }
    return sum(totals);
}

// The least weight in the nucleus. Tokens that weigh less than their even share of the rest cannot be in it.
static float lightest_in_nucleus(const float *weights, i64 count, float top_p, float *space) {
    double total = 0;
    for (i64 first = 0; first < count; first += BLOCK) total += total_from(weights + first, min(BLOCK, count - first), 0);
    const float negligible = fminf((1 - top_p) * total / count, 1);
    return threshold(space, gather_from(weights, count, negligible, space), top_p * total, 1);
}

static i64 race(const float *weights, i64 count, float least, uint64_t key) {
    i64 start = 0, winner = 0;
    float best = 0;
    for (i64 first = 0; first < count; first += BLOCK) {
        const float mass = total_from(weights + first, min(BLOCK, count - first), least);
        const float speed = mass ? mass / noise(key, BLOCK + first / BLOCK) : 0;
        if (speed > best) best = speed, start = first;
    }
    best = 0;
    for (i64 i = start; i < min(start + BLOCK, count); i++) {
        const float speed = weights[i] >= least ? weights[i] / noise(key, i - start) : 0;
        if (speed > best) best = speed, winner = i;
    }
    return winner;
}

static i64 draw_token(const float *logits, i64 count, float peak, Draw draw, float *weights, float *space) {
    const int has_top_k = draw.top_k > 0 && draw.top_k < count;
    const float lowest = has_top_k ? kth_largest(logits, count, draw.top_k, space) : -INFINITY;
    EACH_VECTOR(i, count) {
        const vec values = load_some(logits + i, count - i, 0);
        const vec weight = choose(values == peak, splat(1), exponential((values - peak) / draw.temperature));
        store_some(weights + i, count - i, choose(values < lowest, splat(0), weight));
    }
    const float lightest = draw.top_p < 1 ? lightest_in_nucleus(weights, count, draw.top_p, space) : 0;
    return race(weights, count, fmaxf(lightest, draw.min_p), draw.key);
}

KERNEL(sample, Sample, a->rows) {
    const float *logits = a->x + task * a->row_stride;
    Draw draw;
    memcpy(&draw, (const char *)a->draws + task * sizeof draw, sizeof draw);
    i64 token = likeliest(logits, a->width);
    a->out[a->rows + task] = token >= 0;
    if (token >= 0 && draw.temperature > 0) {
        float *weights = a->space + task * 2 * a->width;
        token = draw_token(logits, a->width, logits[token], draw, weights, weights + a->width);
    }
    a->out[task] = max(token, 0);
}
