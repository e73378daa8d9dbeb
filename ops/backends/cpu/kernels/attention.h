// The arguments that the attention kernels share.
#pragma once
#include "functions.h"
#include "kernel.h"
#include "tiles.h"

#define MOST_CHANNELS 512  // what the scratch space holds
EXPORT extern const i64 most_channels;

typedef struct {  // [batch, heads, positions, channels]; strides are in bytes
    char *data;
    i64 format, batch_stride, head_stride, position_stride;
} Heads;

INLINE void *head_at(const Heads *h, i64 batch, i64 head, i64 position) {
    return h->data + batch * h->batch_stride + head * h->head_stride + position * h->position_stride;
}

typedef struct {
    Heads q, k, v, out;
    i64 batch, heads, kv_heads, length, keys, dim, value_dim;  // key j is in slot j % keys
    double scale, softcap;                                     // 0: no cap
    i64 window;                                                // 0: none
    Dense sinks;
    const i64 *positions;  // [batch, length], with -1 for padding; NULL if the queries are the last keys
    const i64 *starts;     // [batch, length], or NULL
    const uint8_t *mask;   // [batch, keys], or NULL
    const i64 *rows;
    i64 ring_rows;
} Attention;

INLINE i64 ring_row(const Attention *a, i64 batch) { return a->rows ? min(max(a->rows[batch], 0), a->ring_rows - 1) : batch; }

typedef struct {
    i64 first, last;  // empty if first > last
} Span;

// The keys that a query sees, before the mask.
INLINE Span span_of(const Attention *a, i64 batch, i64 query) {
    i64 last = a->positions ? min(a->positions[batch * a->length + query], (i64)1 << 62) : query + a->keys - a->length;
    if (last < 0) return (Span){0, -1};
    i64 first = max(0, last + 1 - (a->window ? min(a->window, a->keys) : a->keys));
    return (Span){a->starts ? max(first, a->starts[batch * a->length + query]) : first, last};
}

INLINE vec capped(vec scores, float cap) { return cap ? cap * hyperbolic_tangent(scores / cap) : scores; }
