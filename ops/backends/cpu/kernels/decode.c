// Attention for one query per batch entry, which is bound by memory.
//
// The keys are cut into splits, so that a few key/value heads can occupy many threads. A task reads one split once for
// all the query heads of its group, and a second kernel merges the splits.
#include "attention.h"
#include "dots.h"

#define SPLIT 128
#define HEADS_AT_ONCE 8
#define VALUE_VECTORS 4

EXPORT const i64 split_keys = SPLIT;

ARGUMENTS(Decode,
    Attention attention;
    float *partials;  // [batch, heads, most_splits, 2 + value_dim]
    i64 most_splits;
    float *lse;  // [batch, heads], or NULL
);

// One split's share of one head's softmax.
typedef struct {
    float peak, total;  // of the scores, and of e^(score - peak)
    float values[];     // weighted likewise
} Partial;

// The keys and values of one split.
typedef struct {
    i64 count;
    const char *keys[SPLIT], *values[SPLIT];
} Split;

INLINE i64 splits_of(const Attention *a, i64 batch) {
    Span span = span_of(a, batch, 0);
    return ceil_div(span.last + 1 - span.first, SPLIT);
}

static i64 longest_splits(const Attention *a) {
    i64 splits = 0;
    for (i64 batch = 0; batch < a->batch; batch++) splits = max(splits, splits_of(a, batch));
    return splits;
}

INLINE Partial *partial_of(const Decode *a, i64 batch, i64 head, i64 split) {
    i64 index = (batch * a->attention.heads + head) * a->most_splits + split;
    return (Partial *)(a->partials + index * (2 + a->attention.value_dim));
}

static void find_split(const Attention *a, i64 batch, i64 kv_head, i64 index, Split *split) {
    const Span span = span_of(a, batch, 0);
    const i64 first = span.first + index * SPLIT;
    split->count = min(SPLIT, span.last + 1 - first);
    find_keys(a, &a->k, batch, kv_head, first, split->count, split->keys);
    find_keys(a, &a->v, batch, kv_head, first, split->count, split->values);
}

// scores[head][key], for `heads` heads whose queries start at q. The values are prefetched meanwhile.
static void score_split(const Attention *a, const Split *split, const float *q, i64 heads, float (*scores)[SPLIT]) {
    const i64 quarter = ceil_div(split->count, STREAMS);
    const i64 value_bytes = a->value_dim * element_bytes(a->v.format);
    const float scale = a->scale;
    for (i64 i = 0; i < quarter; i++) {
        Row rows[STREAMS];
        UNROLLED for (int r = 0; r < STREAMS; r++) {
            i64 j = min(i + r * quarter, split->count - 1);
            rows[r] = (Row){.data = split->keys[j]};
            for (i64 line = 0; line < value_bytes; line += 64) __builtin_prefetch(split->values[j] + line, 0, 2);
        }
        Dots dots[HEADS_AT_ONCE];
        dot_rows(a->k.format, rows, q, a->q.head_stride / sizeof(float), heads, a->dim, dots);
        for (i64 h = 0; h < heads; h++)
            UNROLLED for (int r = 0; r < STREAMS; r++) scores[h][i + r * quarter] = dots[h][r] * scale;
    }
}

// Turns scores into weights relative to their peak.
static void exponentiate(float *scores, i64 keys, float cap, Partial *out) {
    vec peaks = splat(-INFINITY);
    EACH_VECTOR(j, keys) {
        if (cap) store(scores + j, capped(load_some(scores + j, keys - j, 0), cap));
        peaks = larger(peaks, load_some(scores + j, keys - j, -INFINITY));
    }
    const float peak = largest(peaks);
    vec total = {0};
    EACH_VECTOR(j, keys) {
        vec weights = exponential(load_some(scores + j, keys - j, -INFINITY) - peak);
        store(scores + j, weights);
        total += weights;
    }
    out->peak = peak;
    out->total = sum(total);
}

// For each head, `vectors` vectors of channels from `from`: the sum over keys of weights[head][key] * values[key].
INLINE void weigh_channels(Format format, const int heads, const int vectors, const Split *split, i64 from, i64 dim,
                           float (*weights)[SPLIT], Partial **out) {
    vec sums[2][VALUE_VECTORS];
    CLEAR(sums, heads, vectors);
    for (i64 j = 0; j < split->count; j++) {
        UNROLLED for (int i = 0; i < vectors; i++) {
            vec value = load_dense_some(format, split->values[j], from + i * LANES, vectors > 1 ? LANES : dim - from);
            UNROLLED for (int h = 0; h < heads; h++) sums[h][i] = madd(splat(weights[h][j]), value, sums[h][i]);
        }
    }
    UNROLLED for (int h = 0; h < heads; h++)
        UNROLLED for (int i = 0; i < vectors; i++)
            store_some(out[h]->values + from + i * LANES, dim - from, sums[h][i]);
}

INLINE void weigh_values(Format format, const int heads, const Split *split, i64 dim, float (*weights)[SPLIT],
                         Partial **out) {
    i64 from = 0;
    for (; from + VALUE_VECTORS * LANES <= dim; from += VALUE_VECTORS * LANES)
        weigh_channels(format, heads, VALUE_VECTORS, split, from, dim, weights, out);
    for (; from < dim; from += LANES) weigh_channels(format, heads, 1, split, from, dim, weights, out);
}

static void attend_split(const Decode *a, const Split *split, i64 batch, i64 head, i64 heads, i64 index) {
    const Attention *at = &a->attention;
    float weights[HEADS_AT_ONCE][SPLIT];
    Partial *out[HEADS_AT_ONCE];
    score_split(at, split, head_at(&at->q, batch, head, 0), heads, weights);
    for (i64 h = 0; h < heads; h++) {
        out[h] = partial_of(a, batch, head + h, index);
        exponentiate(weights[h], split->count, at->softcap, out[h]);
    }
    i64 h = 0;
    for (; h + 2 <= heads; h += 2)
        WITH_DENSE_FORMAT(at->v.format, weigh_values, 2, split, at->value_dim, weights + h, out + h);
    if (h < heads) WITH_DENSE_FORMAT(at->v.format, weigh_values, 1, split, at->value_dim, weights + h, out + h);
}

INLINE i64 all_splits(const Attention *a) { return a->batch * a->kv_heads * longest_splits(a); }

// Batch entries vary fastest, so that those which share a row of the cache find its keys still at hand.
KERNEL(attend_splits, Decode, attention_tasks(&a->attention, all_splits(&a->attention))) {
    const Attention *at = &a->attention;
    const i64 batch = task % at->batch;
    const i64 kv_head = task / at->batch % at->kv_heads;
    const i64 index = task / at->batch / at->kv_heads;
    const i64 group = at->heads / at->kv_heads;
    if (index >= splits_of(at, batch)) return;
    Split split;
    find_split(at, batch, kv_head, index, &split);
    for (i64 h = 0; h < group; h += HEADS_AT_ONCE)
        attend_split(a, &split, batch, kv_head * group + h, min(HEADS_AT_ONCE, group - h), index);
}

static void merge_head(const Decode *a, i64 batch, i64 head) {
    const Attention *at = &a->attention;
    const i64 splits = splits_of(at, batch);
    const i64 dim = at->value_dim;
    const float sink = at->sinks.data ? element(at->sinks, head) : -INFINITY;
    float peak = sink;
    for (i64 split = 0; split < splits; split++) peak = fmaxf(peak, partial_of(a, batch, head, split)->peak);

    float *restrict out = memset(head_at(&at->out, batch, head, 0), 0, dim * sizeof(float));
    float total = expf(sink - peak);
    for (i64 split = 0; split < splits; split++) {
        const Partial *partial = partial_of(a, batch, head, split);
        const float share = expf(partial->peak - peak);
        total += share * partial->total;
        for (i64 d = 0; d < dim; d++) out[d] += share * partial->values[d];
    }
    if (a->lse) a->lse[batch * at->heads + head] = peak == -INFINITY ? 0 : peak + logf(total);
    if (!splits) return;  // padding
    for (i64 d = 0; d < dim; d++) out[d] /= total;
}

INLINE i64 merge_work(const Attention *a) { return a->value_dim * longest_splits(a) + 1; }  // for each head

KERNEL(merge_splits, Decode, row_tasks(a->attention.batch * a->attention.heads, merge_work(&a->attention))) {
    const Attention *at = &a->attention;
    EACH_ROW(unit, task, at->batch * at->heads, merge_work(at)) merge_head(a, unit / at->heads, unit % at->heads);
}
