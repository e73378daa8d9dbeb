// Choosing experts, sorting the choices by expert, and adding the experts' outputs up.
#include "functions.h"
#include "kernel.h"

ARGUMENTS(Route,
    const float *logits;  // [tokens, experts]
    i64 tokens, experts, k;
    i64 renormalize;  // the softmax is over the chosen alone
    float *weights;   // [tokens, k]
    i64 *chosen;      // [tokens, k]
);

INLINE int beats(float a, float b) { return a > b || (isnan(a) && !isnan(b)); }  // as in a descending sort

// An insertion sort that passes only smaller values, so a tie goes to the lower index.
static void top_k(const float *logits, i64 experts, i64 k, i64 *chosen) {
    for (i64 expert = 0; expert < experts; expert++) {
        i64 place = min(expert, k);
        for (; place > 0 && beats(logits[expert], logits[chosen[place - 1]]); place--)
            if (place < k) chosen[place] = chosen[place - 1];
        if (place < k) chosen[place] = expert;
    }
}

KERNEL(route, Route, row_tasks(a->tokens, a->experts)) {
    const i64 k = a->k;
    EACH_ROW(token, task, a->tokens, a->experts) {
        const float *logits = a->logits + token * a->experts;
        i64 *chosen = a->chosen + token * k;
        top_k(logits, a->experts, k, chosen);
        float peak = logits[chosen[0]];
        double total = 0;
        if (a->renormalize) {
            for (i64 i = 0; i < k; i++) total += expf(logits[chosen[i]] - peak);
        } else {
            for (i64 expert = 0; expert < a->experts; expert++) total += expf(logits[expert] - peak);
        }
        for (i64 i = 0; i < k; i++) a->weights[token * k + i] = expf(logits[chosen[i]] - peak) / total;
    }
}

ARGUMENTS(Group,
    const i64 *chosen;  // [choices]: k for each token
    i64 choices, k, experts;
    i64 *tokens;   // [choices]: the token of each sorted row
    i64 *slots;    // [choices]: the sorted row of each choice
    i64 *offsets;  // [experts + 1]: where each expert's rows start
);

// An unchecked id that is out of range goes to the nearest expert, and not out of bounds.
INLINE i64 expert_of(const Group *a, i64 choice) { return min(max(a->chosen[choice], 0), a->experts - 1); }

// A counting sort, in one task.
KERNEL(group, Group, a->experts > 0) {
    (void)task;
    i64 *offsets = a->offsets;
    memset(offsets, 0, (a->experts + 1) * sizeof(i64));
    for (i64 i = 0; i < a->choices; i++) offsets[expert_of(a, i)]++;
    for (i64 expert = 1; expert <= a->experts; expert++) offsets[expert] += offsets[expert - 1];
    for (i64 i = a->choices - 1; i >= 0; i--) {  // each offset walks from its group's end back to its start
        a->slots[i] = --offsets[expert_of(a, i)];
        a->tokens[a->slots[i]] = i / a->k;
    }
}

ARGUMENTS(Combine,
    const float *rows;     // [tokens * k, width], sorted by expert
    const i64 *slots;      // [tokens, k]
    const float *weights;  // [tokens, k]
    i64 tokens, k, width;
    float *out;  // [tokens, width]
);

KERNEL(combine, Combine, row_tasks(a->tokens, a->width)) {
    EACH_ROW(token, task, a->tokens, a->width) {
        EACH_VECTOR(i, a->width) {
            vec total = {0};
            for (i64 j = token * a->k; j < (token + 1) * a->k; j++)
                total += a->weights[j] * load_some(a->rows + a->slots[j] * a->width + i, a->width - i, 0);
            store_some(a->out + token * a->width + i, a->width - i, total);
        }
    }
}
