// Choosing experts, sorting the choices by expert, and adding the experts' outputs up.
#include "functions.h"
#include "kernel.h"

typedef struct {
    const float *logits;
    i64 tokens, experts, k, renormalize;
    float *weights;
    i64 *chosen;
} Route;

INLINE int beats(float a, float b) { return a > b || (isnan(a) && !isnan(b)); }  // as in a descending sort

KERNEL(route, Route, row_tasks(a->tokens, a->experts)) {
    const i64 k = a->k;
    EACH_ROW(token, a->tokens, a->experts) {
        const float *logits = a->logits + token * a->experts;
        i64 *chosen = a->chosen + token * k;
        for (i64 expert = 0; expert < a->experts; expert++) {  // an insertion that passes only smaller values
            i64 place = min(expert, k);
            for (; place > 0 && beats(logits[expert], logits[chosen[place - 1]]); place--)
                if (place < k) chosen[place] = chosen[place - 1];
            if (place < k) chosen[place] = expert;
        }
        float peak = logits[chosen[0]];
        double total = 0;
        for (i64 i = 0; i < (a->renormalize ? k : a->experts); i++) total += expf(logits[a->renormalize ? chosen[i] : i] - peak);
        for (i64 i = 0; i < k; i++) a->weights[token * k + i] = expf(logits[chosen[i]] - peak) / total;
    }
}

typedef struct {
    const i64 *chosen;
    i64 choices, k, experts;
    i64 *tokens, *slots, *offsets;
} Group;

// A counting sort. An unchecked id that is out of range goes to the nearest expert, and not out of bounds.
KERNEL(group, Group, a->experts > 0) {
    (void)task;
    i64 *offsets = a->offsets;
    memset(offsets, 0, (a->experts + 1) * sizeof(i64));
    for (i64 i = 0; i < a->choices; i++) offsets[min(max(a->chosen[i], 0), a->experts - 1)]++;
    for (i64 expert = 1; expert <= a->experts; expert++) offsets[expert] += offsets[expert - 1];
    for (i64 i = a->choices - 1; i >= 0; i--) {  // each offset walks from its group's end back to its start
        a->slots[i] = --offsets[min(max(a->chosen[i], 0), a->experts - 1)];
        a->tokens[a->slots[i]] = i / a->k;
    }
}

typedef struct {
    const float *rows;
    const i64 *slots;
    const float *weights;
    i64 tokens, k, width;
    float *out;
} Combine;

KERNEL(combine, Combine, row_tasks(a->tokens, a->width)) {
    EACH_ROW(token, a->tokens, a->width) {
        EACH_VECTOR(i, a->width) {
            vec total = {0};
            for (i64 j = token * a->k; j < (token + 1) * a->k; j++)
                total += a->weights[j] * load_some(a->rows + a->slots[j] * a->width + i, a->width - i, 0);
            store_some(a->out + token * a->width + i, a->width - i, total);
        }
    }
}
