// Writing new keys and values into a cache.
#include "attention.h"

#define FLOAT16_LIMIT 65520  // the least number that rounds to infinity

ARGUMENTS(Store,
    Heads k, v;            // float32 [tokens, kv_heads, 1, dim]. v may be NULL.
    Heads keys, values;    // of the cache
    const i64 *positions;  // [tokens], with -1 for padding
    Pages pages;
    i64 tokens, kv_heads, dim;
    i64 block;  // only the tokens that end a block of so many are stored
);

// What float16 cannot hold is stored as NaN, which reaches the logits. An infinite key could pass unseen.
INLINE void store_head(Format format, const float *from, i64 dim, char *to) {
    EACH_VECTOR(i, dim) {
        vec value = load_some(from + i, dim - i, 0);
        if (format == F16) value = choose(magnitude(value) < FLOAT16_LIMIT, value, splat(NAN));
        store_dense_some(format, to, i, dim - i, value);
    }
}

static void store_token(const Store *a, const Heads *source, const Heads *target, i64 token) {
    const char *slot;
    find_slots(&a->pages, target, token, 0, a->positions[token], 1, &slot);
    for (i64 head = 0; head < a->kv_heads; head++) {
        const float *from = head_at(source, token, head, 0);
        WITH_DENSE_FORMAT(target->format, store_head, from, a->dim, (char *)slot + head * target->head_stride);
    }
}

KERNEL(store, Store,
       if_known(is_dense(a->keys.format) && is_dense(a->values.format),
                row_tasks(a->tokens, a->kv_heads * a->dim))) {
    EACH_ROW(token, task, a->tokens, a->kv_heads * a->dim) {
        if (a->positions[token] < 0 || (a->positions[token] + 1) % a->block) continue;
        store_token(a, &a->k, &a->keys, token);
        if (a->v.data) store_token(a, &a->v, &a->values, token);
    }
}
