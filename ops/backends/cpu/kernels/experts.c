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

ARGUMENTS(SigmoidRoute,
    const float *logits;  // [tokens, experts]
    const float *bias;    // [experts]
    i64 tokens, experts, k, groups, kept_groups;
    i64 renormalize;
    double scale;
    float *weights;  // [tokens, k]
    i64 *chosen;     // [tokens, k]
);

#define MOST_SCORED_EXPERTS (SCRATCH_BYTES / 32)

EXPORT const i64 most_scored_experts = MOST_SCORED_EXPERTS;

typedef struct {
    float shares[MOST_SCORED_EXPERTS], scores[MOST_SCORED_EXPERTS];  // the sigmoids, and those with the bias
    float group_scores[MOST_SCORED_EXPERTS];
    i64 group_order[MOST_SCORED_EXPERTS];
} Scores;

// A group is as good as the sum of its best two.
static void drop_worse_groups(Scores *s, i64 groups, i64 size, i64 kept) {
    for (i64 group = 0; group < groups; group++) {
        const float *own = s->scores + group * size;
        i64 best[2];
        top_k(own, size, 2, best);
        s->group_scores[group] = own[best[0]] + own[best[1]];
    }
    top_k(s->group_scores, groups, groups, s->group_order);
    for (i64 rank = kept; rank < groups; rank++)
        for (i64 i = 0; i < size; i++) s->scores[s->group_order[rank] * size + i] = -INFINITY;
}

KERNEL(sigmoid_route, SigmoidRoute, row_tasks(a->tokens, a->experts)) {
    Scores *s = scratch;
    const i64 k = a->k;
    EACH_ROW(token, task, a->tokens, a->experts) {
        EACH_VECTOR(i, a->experts) {
            const i64 left = a->experts - i;
            const vec share = sigmoid(load_some(a->logits + token * a->experts + i, left, 0));
            store_some(s->shares + i, left, share);
            store_some(s->scores + i, left, share + load_some(a->bias + i, left, 0));
        }
        if (a->kept_groups < a->groups) drop_worse_groups(s, a->groups, a->experts / a->groups, a->kept_groups);
        i64 *chosen = a->chosen + token * k;
        top_k(s->scores, a->experts, k, chosen);
        double total = 1e-20;  // every sigmoid may have underflowed
        for (i64 i = 0; i < k; i++) total += s->shares[chosen[i]];
        const double factor = a->renormalize ? a->scale / total : a->scale;
        for (i64 i = 0; i < k; i++) a->weights[token * k + i] = s->shares[chosen[i]] * factor;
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
