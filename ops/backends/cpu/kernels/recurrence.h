// What the delta rule, the causal convolution and n-grams share: which tokens count, and where states are kept.
#pragma once
#include "attention.h"

ARGUMENTS(Sequences,
    i64 batch, length;
    const i64 *starts;  // [batch, length]: where each token's example begins, or NULL
    const char *mask;   // [batch, length]: 0 for padding, or NULL

    // With a cache, and otherwise NULL. The state after position p is in slot p % slots.
    float *ring;           // [rows, slots, one state]
    const i64 *positions;  // [batch, length], with -1 for padding
    CacheRows cache;
    i64 slots;
);

INLINE int is_real(const Sequences *s, i64 entry, i64 token) {
    const i64 index = entry * s->length + token;
    return s->positions ? s->positions[index] >= 0 : !s->mask || s->mask[index];
}

INLINE int begins_example(const Sequences *s, i64 entry, i64 token) {
    return s->starts && s->starts[entry * s->length + token] == token;
}

// Entries that share a row of the ring depend on one another, so the first one's task does them all, in order.
INLINE i64 next_in_row(const Sequences *s, i64 entry) {
    if (!s->cache.rows) return s->batch;
    i64 next = entry + 1;
    while (next < s->batch && cache_row(s->cache, next) != cache_row(s->cache, entry)) next++;
    return next;
}

INLINE int is_first_in_row(const Sequences *s, i64 entry) {
    for (i64 earlier = 0; s->cache.rows && earlier < entry; earlier++)
        if (cache_row(s->cache, earlier) == cache_row(s->cache, entry)) return 0;
    return 1;
}

#define EACH_ENTRY_IN_ROW(entry, s, first) \
    for (i64 entry = is_first_in_row(s, first) ? (first) : (s)->batch; entry < (s)->batch; \
         entry = next_in_row(s, entry))

typedef struct {
    const float *before;  // NULL for zeros
    float *after;         // NULL if there is nothing to store
} Slots;

// Where an entry's states lie: `offset` floats into slots of `size`.
INLINE Slots slots_of(const Sequences *s, i64 entry, i64 size, i64 offset) {
    Slots slots = {NULL, NULL};
    if (!s->ring) return slots;
    float *row = s->ring + cache_row(s->cache, entry) * s->slots * size + offset;
    for (i64 token = 0; token < s->length; token++) {
        const i64 position = s->positions[entry * s->length + token];
        if (position < 0) continue;
        if (!slots.after && position > 0) slots.before = row + (position - 1) % s->slots * size;
        slots.after = row + position % s->slots * size;
    }
    return slots;
}
