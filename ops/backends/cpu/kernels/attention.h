// The arguments that the attention kernels share.
#pragma once
#include "formats.h"
#include "functions.h"

ARGUMENTS(Heads,  // [batch, heads, positions, channels]; strides are in bytes
    char *data;
    Format format;
    i64 batch_stride, head_stride, position_stride;
);

INLINE void *head_at(const Heads *h, i64 batch, i64 head, i64 position) {
    return h->data + batch * h->batch_stride + head * h->head_stride + position * h->position_stride;
}

ARGUMENTS(CacheRows,
    const i64 *rows;  // [batch]: the row of the cache that each entry uses; NULL for its own
    i64 count;        // of rows there. Ops check against it, but cannot while a step is replayed.
);

INLINE i64 cache_row(CacheRows c, i64 batch) { return c.rows ? min(max(c.rows[batch], 0), c.count - 1) : batch; }

// Keys and values are [pages, heads, size, channels]. With no table, a row has one page, and goes round it as a ring.
ARGUMENTS(Pages,
    CacheRows cache;
    const void *table;  // int32 [rows, width]: each row's pages in order; or NULL
    i64 width, size;
);

// Where `count` neighbouring positions of one entry are stored, for one head.
INLINE void find_slots(const Pages *p, const Heads *h, i64 batch, i64 head, i64 first, i64 count, const char **slots) {
    const i64 row = cache_row(p->cache, batch);
    for (i64 j = 0, index = first / p->size, slot = first % p->size; j < count; index++, slot = 0) {
        const i64 page = p->table ? ((const int32_t *)p->table)[row * p->width + min(index, p->width - 1)] : row;
        for (; slot < p->size && j < count; slot++, j++) slots[j] = head_at(h, page, head, slot);
    }
}

ARGUMENTS(Attention,
    Heads q, k, v, out;  // q and out are float32
    i64 batch, heads, kv_heads, length, dim, value_dim;
    i64 keys;               // how many there are, or the most that a cache's row or a list can hold
    double scale, softcap;  // 0: no cap
    i64 window;             // 0: none
    i64 pairs;              // round to bfloat16 for the matmuls
    Dense sinks;
    const i64 *positions;  // [batch, length], with -1 for padding; NULL if the queries are the last keys
    Pages pages;
    const i64 *starts;  // [batch, length]: the first key of each query's example, or NULL
    const char *mask;   // [batch, keys]: 0 for padding, or NULL
    // Sparse attention has one query for each entry. Its key j is then the one at position listed[entry, j].
    const void *listed;  // int32 [batch, keys], with -1 after the last; or NULL
);

INLINE const int32_t *list_of(const Attention *a, i64 batch) { return (const int32_t *)a->listed + batch * a->keys; }

INLINE i64 listed_count(const Attention *a, i64 batch) {
    i64 low = 0, high = a->keys;
    while (low < high) {
        const i64 middle = (low + high) / 2;
        if (list_of(a, batch)[middle] < 0) high = middle;
        else low = middle + 1;
    }
    return low;
}

// Where an entry's keys or values are stored, from its key `first` on.
INLINE void find_keys(const Attention *a, const Heads *h, i64 batch, i64 head, i64 first, i64 count,
                      const char **slots) {
    if (!a->listed) return find_slots(&a->pages, h, batch, head, first, count, slots);
    for (i64 j = 0; j < count; j++)
        find_slots(&a->pages, h, batch, head, max(list_of(a, batch)[first + j], 0), 1, slots + j);
}

INLINE i64 attention_tasks(const Attention *a, i64 tasks) {
    return if_known(is_dense(a->k.format) && is_dense(a->v.format) && is_dense(a->sinks.format), tasks);
}

typedef struct {
    i64 first, last;  // empty if first > last
} Span;

// The keys that a query sees, before the mask.
INLINE Span span_of(const Attention *a, i64 batch, i64 query) {
    if (a->listed) return (Span){0, listed_count(a, batch) - 1};
    i64 last = query + a->keys - a->length;
    if (a->positions) last = min(a->positions[batch * a->length + query], (i64)1 << 62);
    if (last < 0) return (Span){0, -1};
    i64 first = max(0, last + 1 - (a->window ? min(a->window, a->keys) : a->keys));
    if (a->starts) first = max(first, a->starts[batch * a->length + query]);
    return (Span){first, last};
}
