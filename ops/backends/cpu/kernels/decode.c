// The cache's kernels: storing keys and values, and attention for one query per row.
//
// That attention is bound by memory. The keys are cut into splits, so that a few key/value heads can occupy many
// threads. A task reads one split once for all the query heads of its group, and a second kernel merges the splits.
#include "attention.h"

#define SPLIT 128
#define HEADS_AT_ONCE 8
#define VALUE_VECTORS 4

EXPORT const i64 split_keys = SPLIT;

typedef struct {
    Heads k, v, keys, values;
    const i64 *positions, *rows;
    i64 ring_rows, batch, kv_heads, length, capacity, dim;
} Store;

static void narrow(const float *from, i64 dim, i64 format, char *to) {
    if (format == F32) return (void)memcpy(to, from, dim * sizeof(float));
    for (i64 i = 0; format == BF16 && i < dim; i++) {
        uint32_t bits;
        memcpy(&bits, from + i, 4);
        ((uint16_t *)to)[i] = isnan(from[i]) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
    if (format == BF16) return;
    i64 i = 0;
    for (; i + LANES <= dim; i += LANES) store_f16(to + 2 * i, load(from + i));
    for (; i < dim; i++) ((uint16_t *)to)[i] = to_f16(from[i]);
}

KERNEL(store, Store, row_tasks(a->batch * a->length, a->kv_heads * a->dim)) {
    EACH_ROW(token, a->batch * a->length, a->kv_heads * a->dim) {
        i64 batch = token / a->length, i = token % a->length, slot = a->positions[token] % a->capacity;
        i64 row = a->rows ? min(max(a->rows[batch], 0), a->ring_rows - 1) : batch;
        for (i64 head = 0; a->positions[token] >= 0 && head < a->kv_heads; head++) {
            narrow(head_at(&a->k, batch, head, i), a->dim, a->keys.format, head_at(&a->keys, row, head, slot));
            narrow(head_at(&a->v, batch, head, i), a->dim, a->values.format, head_at(&a->values, row, head, slot));
        }
    }
}

typedef struct {
    Attention attention;
    float *partials;  // [batch, heads, most_splits, dim + 2]: the weighted values, the peak and the total weight
    i64 most_splits;
} Decode;

INLINE i64 splits_of(const Attention *a, i64 batch) {
    Span span = span_of(a, batch, 0);
    return ceil_div(span.last + 1 - span.first, SPLIT);
}

static i64 longest_splits(const Attention *a) {
    i64 splits = 0;
    for (i64 batch = 0; batch < a->batch; batch++) splits = max(splits, splits_of(a, batch));
    return splits;
}

INLINE float *partial_of(const Decode *a, i64 batch, i64 head, i64 split) {
    return a->partials + ((batch * a->attention.heads + head) * a->most_splits + split) * (a->attention.dim + 2);
}

// out[head][from : from + vectors * LANES] = the sum over keys of weights[head][key] * values[key]
INLINE void weigh_values(i64 format, const int heads, const int vectors, const char **values, i64 keys, i64 from,
                         i64 dim, float (*weights)[SPLIT], float *out, i64 out_stride) {
    vec sums[2][VALUE_VECTORS];
    CLEAR(sums, heads, vectors);
    for (i64 j = 0; j < keys; j++) {
        UNROLLED for (int i = 0; i < vectors; i++) {
            vec value = load_dense_some(format, values[j], from + i * LANES, vectors > 1 ? LANES : dim - from);
            UNROLLED for (int h = 0; h < heads; h++) sums[h][i] = madd(splat(weights[h][j]), value, sums[h][i]);
        }
    }
    UNROLLED for (int h = 0; h < heads; h++)
        UNROLLED for (int i = 0; i < vectors; i++) store_some(out + h * out_stride + from + i * LANES, dim - from, sums[h][i]);
}

INLINE void weigh_heads(i64 format, const int heads, const char **values, i64 keys, i64 dim, float (*weights)[SPLIT],
                        float *out, i64 out_stride) {
    i64 from = 0;
    for (; from + VALUE_VECTORS * LANES <= dim; from += VALUE_VECTORS * LANES)
        weigh_values(format, heads, VALUE_VECTORS, values, keys, from, dim, weights, out, out_stride);
    for (; from < dim; from += LANES) weigh_values(format, heads, 1, values, keys, from, dim, weights, out, out_stride);
}

static void attend_split(const Decode *a, i64 batch, i64 head, i64 heads, i64 split) {
    const Attention *at = &a->attention;
    const Span span = span_of(at, batch, 0);
    const i64 first = span.first + split * SPLIT, keys = min(SPLIT, span.last + 1 - first), dim = at->dim;
    const i64 kv_head = head / (at->heads / at->kv_heads), format = at->k.format, quarter = ceil_div(keys, STREAMS);
    const char *key_rows[SPLIT], *value_rows[SPLIT];
    for (i64 j = 0, slot = first % at->keys; j < keys; j++, slot = slot + 1 == at->keys ? 0 : slot + 1)
        key_rows[j] = head_at(&at->k, ring_row(at, batch), kv_head, slot), value_rows[j] = head_at(&at->v, ring_row(at, batch), kv_head, slot);

    float weights[HEADS_AT_ONCE][SPLIT], dots[HEADS_AT_ONCE][STREAMS];
    for (i64 i = 0; i < quarter; i++) {
        Row rows[STREAMS];
        UNROLLED for (int r = 0; r < STREAMS; r++) {
            i64 j = min(i + r * quarter, keys - 1);
            rows[r] = (Row){key_rows[j], NULL};
            for (i64 line = 0; line < dim * element_bytes(format); line += 64) __builtin_prefetch(value_rows[j] + line, 0, 2);
        }
        dot_rows(format, rows, head_at(&at->q, batch, head, 0), at->q.head_stride / 4, heads, dim, dots);
        for (i64 h = 0; h < heads; h++)
            UNROLLED for (int r = 0; r < STREAMS; r++) weights[h][i + r * quarter] = dots[h][r] * (float)at->scale;
    }

    float *out = partial_of(a, batch, head, split);
    const i64 out_stride = a->most_splits * (dim + 2);
    for (i64 h = 0; h < heads; h++) {
        vec peaks = splat(-INFINITY), total = {0};
        EACH_VECTOR(j, keys) {
            if (at->softcap) store(weights[h] + j, capped(load_some(weights[h] + j, keys - j, 0), at->softcap));
            peaks = larger(peaks, load_some(weights[h] + j, keys - j, -INFINITY));
        }
        float peak = largest(peaks);
        EACH_VECTOR(j, keys) {
            vec weight = exponential(load_some(weights[h] + j, keys - j, -INFINITY) - peak);
            store(weights[h] + j, weight), total += weight;
        }
        out[h * out_stride + dim] = peak, out[h * out_stride + dim + 1] = sum(total);
    }
    i64 h = 0;
    for (; h + 2 <= heads; h += 2)
        WITH_DENSE_FORMAT(format, weigh_heads, 2, value_rows, keys, dim, weights + h, out + h * out_stride, out_stride);
    if (h < heads) WITH_DENSE_FORMAT(format, weigh_heads, 1, value_rows, keys, dim, weights + h, out + h * out_stride, out_stride);
}

KERNEL(attend_splits, Decode, a->attention.batch * a->attention.kv_heads * longest_splits(&a->attention)) {
    const Attention *at = &a->attention;
    i64 group = at->heads / at->kv_heads, units = at->batch * at->kv_heads;
    i64 split = task / units, batch = task % units / at->kv_heads, head = task % at->kv_heads * group;
    for (i64 h = 0; split < splits_of(at, batch) && h < group; h += HEADS_AT_ONCE)
        attend_split(a, batch, head + h, min(HEADS_AT_ONCE, group - h), split);
}

KERNEL(merge_splits, Decode, row_tasks(a->attention.batch * a->attention.heads, a->attention.dim * longest_splits(&a->attention) + 1)) {
    const Attention *at = &a->attention;
    const i64 dim = at->dim, work = dim * longest_splits(at) + 1;
    EACH_ROW(unit, at->batch * at->heads, work) {
        i64 batch = unit / at->heads, head = unit % at->heads, splits = splits_of(at, batch);
        float sink = at->sinks.data ? element(at->sinks, head) : -INFINITY, peak = sink;
        for (i64 split = 0; split < splits; split++) peak = fmaxf(peak, partial_of(a, batch, head, split)[dim]);
        float *restrict out = head_at(&at->out, batch, head, 0), total = expf(sink - peak);
        memset(out, 0, dim * sizeof(float));
        for (i64 split = 0; split < splits; split++) {
            const float *partial = partial_of(a, batch, head, split), share = expf(partial[dim] - peak);
            total += share * partial[dim + 1];
            for (i64 d = 0; d < dim; d++) out[d] += share * partial[d];
        }
        for (i64 d = 0; splits && d < dim; d++) out[d] /= total;
    }
}
