// Flash attention's forward pass, for many queries.
#include "flash.h"

ARGUMENTS(AttentionForward,
    Attention attention;
    float *lse;  // [batch, heads, length], or NULL
);

typedef struct {
    Across q[MOST_CHANNELS], out[MOST_CHANNELS], scores[KEYS];
    float tile[KEYS * MOST_CHANNELS];
    float peak[QUERIES], total[QUERIES];  // of each query's scores so far, and of e^(score - peak)
} Space;
_Static_assert(sizeof(Space) <= SCRATCH_BYTES, "scratch is too small");

INLINE i64 blocks_per_group(const Attention *a) { return ceil_div(a->length * (a->heads / a->kv_heads), QUERIES); }
INLINE i64 all_blocks(const Attention *a) { return a->batch * a->kv_heads * blocks_per_group(a); }

// Turns scores into weights relative to the new peak, and brings what has been summed so far down to it.
static void online_softmax(const Block *b, i64 keys, Space *s) {
    EACH_VECTOR(i, b->columns) {
        const vec old_peak = load(s->peak + i);
        vec peak = old_peak;
        for (i64 j = 0; j < keys; j++) peak = larger(peak, load(s->scores[j] + i));
        store(s->peak + i, peak);
        peak = choose(peak == -INFINITY, splat(0), peak);

        vec total = {0};
        for (i64 j = 0; j < keys; j++) {
            vec weight = exponential(load(s->scores[j] + i) - peak);
            store(s->scores[j] + i, weight);
            total += weight;
        }
        vec shrink = exponential(old_peak - peak);
        store(s->total + i, madd(load(s->total + i), shrink, total));
        const int no_peak_moved = sum(shrink) == LANES && largest(-shrink) == -1;
        if (no_peak_moved) continue;
        for (i64 d = 0; d < b->a->value_dim; d++) store(s->out[d] + i, load(s->out[d] + i) * shrink);
    }
}

// The queries of a block come from all the heads of one group, so each key and value is read once for them all.
KERNEL(attention, AttentionForward, attention_tasks(&a->attention, all_blocks(&a->attention))) {
    const Attention *at = &a->attention;
    Space *s = scratch;
    const i64 group = at->heads / at->kv_heads;
    const i64 blocks = blocks_per_group(at);
    const i64 batch = task / blocks / at->kv_heads;
    const i64 kv_head = task / blocks % at->kv_heads;
    const i64 block = blocks - 1 - task % blocks;  // the last see the most keys, and go first
    Block b;
    find_block(at, batch, kv_head * group, group, block * QUERIES, &b);

    read_across(&b, &at->q, at->dim, at->pairs, s->q);
    memset(s->out, 0, in_tiles(at->value_dim) * sizeof(Across));
    for (i64 i = 0; i < b.columns; i++) {  // a sink is a first key, with no value
        s->peak[i] = at->sinks.data ? element(at->sinks, b.head[i]) : -INFINITY;
        s->total[i] = s->peak[i] != -INFINITY;
    }
    for (i64 key = b.any.first; key <= b.any.last; key += KEYS) {
        const Keys keys = keys_from(&b, key);
        find_scores(&b, keys, s->q, s->tile, s->scores);
        online_softmax(&b, keys.count, s);
        add_weighted(&b, &at->v, at->value_dim, keys, s->scores, s->tile, s->out);
    }

    EACH_VECTOR(i, b.columns) {
        vec total = load(s->total + i);
        vec inverse = choose(total == 0, total, 1 / total);
        for (i64 d = 0; d < at->value_dim; d++) store(s->out[d] + i, load(s->out[d] + i) * inverse);
    }
    write_across(&b, &at->out, at->value_dim, s->out);
    for (i64 i = 0; a->lse && i < b.count; i++) {
        float *lse = a->lse + (batch * at->heads + b.head[i]) * at->length + b.query[i];
        *lse = s->total[i] ? s->peak[i] + logf(s->total[i]) : 0;
    }
}
