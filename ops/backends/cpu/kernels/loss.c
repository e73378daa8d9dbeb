// The cross-entropy of each row of logits, which are overwritten with its gradient: softmax less the label's one-hot.
#include "functions.h"
#include "kernel.h"

#define TERMS_PER_SUM 1024  // one float32 sum over a vocabulary would drop its small terms

ARGUMENTS(CrossEntropy,
    float *logits;      // [rows, width]
    const i64 *labels;  // [rows]
    i64 rows, width;
    double cap;     // 0 for none
    float *losses;  // [rows]
);

// Caps the logits in place, and returns the largest.
static float cap_and_find_peak(float *logits, i64 width, float cap) {
    vec peaks = splat(-INFINITY);
    EACH_VECTOR(i, width) {
        if (cap) store_some(logits + i, width - i, capped(load_some(logits + i, width - i, 0), cap));
        peaks = larger(peaks, load_some(logits + i, width - i, -INFINITY));
    }
    return largest(peaks);
}

static double sum_of_exponentials(const float *logits, i64 width, float peak) {
    double total = 0;
    for (i64 start = 0; start < width; start += TERMS_PER_SUM) {
        vec part = {0};
        for (i64 i = start; i < min(start + TERMS_PER_SUM, width); i += LANES)
            part += exponential(load_some(logits + i, width - i, -INFINITY) - peak);
        total += sum(part);
    }
    return total;
}

KERNEL(cross_entropy, CrossEntropy, row_tasks(a->rows, a->width)) {
    const i64 width = a->width;
    const float cap = a->cap;
    EACH_ROW(row, task, a->rows, width) {
        float *logits = a->logits + row * width;
        const float peak = cap_and_find_peak(logits, width, cap);
        const float chosen = logits[a->labels[row]];
        const double total = sum_of_exponentials(logits, width, peak);
        a->losses[row] = log(total) - (chosen - peak);
        EACH_VECTOR(i, width) {
            vec logit = load_some(logits + i, width - i, 0);
            vec probability = exponential(logit - peak) * (float)(1 / total);
            store_some(logits + i, width - i, cap ? probability * cap_slope(logit, cap) : probability);
        }
        logits[a->labels[row]] -= cap ? cap_slope(splat(chosen), cap)[0] : 1;
    }
}
