// Writing new keys and values into the cache's rings.
#include "attention.h"

#define FLOAT16_LIMIT 65520  // the least number that rounds to infinity

ARGUMENTS(Store,
    Heads k, v;            // float32
    Heads keys, values;    // the rings
    const i64 *positions;  // [batch, length], with -1 for padding
    CacheRows cache;
    i64 batch, kv_heads, length, capacity, dim;
);

// What float16 cannot hold is stored as NaN, which reaches the logits. An infinite key could pass unseen.
INLINE void store_head(Format format, const float *from, i64 dim, char *to) {
    EACH_VECTOR(i, dim) {
        vec value = load_some(from + i, dim - i, 0);
        if (format == F16) value = choose(magnitude(value) < FLOAT16_LIMIT, value, splat(NAN));
        store_dense_some(format, to, i, dim - i, value);
    }
}

static void store_token(const Store *a, const Heads *source, const Heads *ring, i64 token) {
    const i64 batch = token / a->length;
    const i64 slot = a->positions[token] % a->capacity;
    for (i64 head = 0; head < a->kv_heads; head++) {
        const float *from = head_at(source, batch, head, token % a->length);
        WITH_DENSE_FORMAT(ring->format, store_head, from, a->dim,
                          head_at(ring, cache_row(a->cache, batch), head, slot));
    }
}

KERNEL(store, Store,
       if_known(is_dense(a->keys.format) && is_dense(a->values.format),
                row_tasks(a->batch * a->length, a->kv_heads * a->dim))) {
    EACH_ROW(token, task, a->batch * a->length, a->kv_heads * a->dim) {
        if (a->positions[token] < 0) continue;
        store_token(a, &a->k, &a->keys, token);
        store_token(a, &a->v, &a->values, token);
    }
}
