// The search of `nearest_grid` in portable/quantize.py. Each lane has a group of weights to itself.
#include "functions.h"
#include "kernel.h"

#define LARGEST_GROUP 32

ARGUMENTS(NearestGrid,
    const float *values, *costs;  // [group, count]
    const float *feedback;        // [group, group], or null
    const float *scales;          // [scale_tries, count]
    const float *offsets;         // [offset_tries, count]
    i64 group, count, scale_tries, offset_tries;
    double low, high;
    float *codes;                       // [group, count]
    float *best_scales, *best_offsets;  // [count]
);

typedef struct {
    vec values[LARGEST_GROUP], costs[LARGEST_GROUP], codes[LARGEST_GROUP];
} Groups;

// Fills in the codes, and returns their cost.
INLINE vec try_grid(const NearestGrid *a, Groups *restrict groups, vec scale, vec offset, const int feeds_back) {
    vec inverse = choose(scale == 0, splat(0), 1 / scale);
    vec low = splat(a->low), high = splat(a->high);
    vec errors[LARGEST_GROUP];
    vec total = {0};
    for (i64 j = 0; j < a->group; j++) {
        vec value = groups->values[j] - offset;
        vec wanted = value;
        for (i64 i = 0; feeds_back && i < j; i++) wanted += errors[i] * a->feedback[j * a->group + i];
        vec code = rounded(smaller(larger(wanted * inverse, low), high));
        vec missed = wanted - code * scale;
        errors[j] = value - code * scale;
        total += groups->costs[j] * missed * missed;
        groups->codes[j] = code;
    }
    return total;
}

INLINE void search(const NearestGrid *a, i64 first, const int feeds_back) {
    i64 left = a->count - first;
    Groups groups;
    for (i64 j = 0; j < a->group; j++) {
        groups.values[j] = load_some(a->values + j * a->count + first, left, 0);
        groups.costs[j] = load_some(a->costs + j * a->count + first, left, 0);
    }
    vec least = splat(INFINITY);
    vec best_scale = load_some(a->scales + first, left, 0);
    vec best_offset = load_some(a->offsets + first, left, 0);
    for (i64 s = 0; s < a->scale_tries; s++) {
        vec scale = load_some(a->scales + s * a->count + first, left, 0);
        for (i64 o = 0; o < a->offset_tries; o++) {
            vec offset = load_some(a->offsets + o * a->count + first, left, 0);
            vec cost = try_grid(a, &groups, scale, offset, feeds_back);
            ivec better = cost < least;
            least = choose(better, cost, least);
            best_scale = choose(better, scale, best_scale);
            best_offset = choose(better, offset, best_offset);
        }
    }
    try_grid(a, &groups, best_scale, best_offset, feeds_back);
    for (i64 j = 0; j < a->group; j++) store_some(a->codes + j * a->count + first, left, groups.codes[j]);
    store_some(a->best_scales + first, left, best_scale);
    store_some(a->best_offsets + first, left, best_offset);
}

KERNEL(nearest_grid, NearestGrid, a->group <= LARGEST_GROUP ? ceil_div(a->count, LANES) : UNKNOWN_FORMAT) {
    if (a->feedback) {
        search(a, task * LANES, 1);
    } else {
        search(a, task * LANES, 0);
    }
}
