// Flash attention, forward and backward, for many queries.
//
// A task holds a block of queries across the lanes, and walks over tiles of keys. With scores laid out [key, query],
// the softmax needs no sum across lanes, and keys and values are only ever widened, never transposed.
#include "attention.h"

#define QUERIES 64
#define PITCH (QUERIES + 16)  // of a row across the queries; a power of two would crowd L1's sets
#define KEYS 96

const i64 most_channels = MOST_CHANNELS;

typedef struct {
    i64 batch, kv_head;
    i64 count, columns;  // queries, and that rounded up to whole tiles
    i64 head[QUERIES], query[QUERIES];
    Span spans[QUERIES];
    Span any, all;  // the keys that some query sees, and that every query sees
} Block;

INLINE i64 in_tiles(i64 count) { return ceil_div(count, TILE_COLUMNS) * TILE_COLUMNS; }

// Row r of `heads` heads from `head`, taken position by position, is query r / heads of head + r % heads.
static void find_block(const Attention *a, i64 batch, i64 head, i64 heads, i64 first_row, Block *b) {
    b->batch = batch, b->kv_head = head / (a->heads / a->kv_heads);
    b->count = min(QUERIES, a->length * heads - first_row), b->columns = in_tiles(b->count);
    b->any = (Span){INT64_MAX, -1}, b->all = (Span){0, INT64_MAX};
    for (i64 i = 0; i < b->columns; i++) {
        i64 row = first_row + min(i, b->count - 1);
        b->head[i] = head + row % heads, b->query[i] = row / heads;
        Span span = b->spans[i] = span_of(a, batch, b->query[i]);
        b->all = (Span){max(b->all.first, span.first), min(b->all.last, span.last)};
        if (span.first <= span.last) b->any = (Span){min(b->any.first, span.first), max(b->any.last, span.last)};
    }
    b->any.first = max(b->any.first, b->any.last + 1 - a->keys);
}

static void read_across(const Block *b, const Heads *source, i64 dim, float (*across)[PITCH]) {
    for (i64 i = 0; i < b->columns; i += LANES) {
        EACH_VECTOR(d, dim) {
            vec square[LANES];
            UNROLLED for (int r = 0; r < LANES; r++)
                square[r] = load_some((float *)head_at(source, b->batch, b->head[i + r], b->query[i + r]) + d, dim - d, 0);
            transpose(square);
            UNROLLED for (int r = 0; r < LANES; r++) store(across[d + r] + i, square[r]);
        }
    }
}

static void write_across(const Block *b, const Heads *target, i64 dim, float (*across)[PITCH]) {
    for (i64 i = 0; i < b->count; i += LANES) {
        EACH_VECTOR(d, dim) {
            vec square[LANES];
            UNROLLED for (int r = 0; r < LANES; r++) square[r] = load(across[d + r] + i);
            transpose(square);
            for (i64 r = 0; r < min(LANES, b->count - i); r++)
                store_some((float *)head_at(target, b->batch, b->head[i + r], b->query[i + r]) + d, dim - d, square[r]);
        }
    }
}

INLINE int is_padding(const Attention *a, i64 batch, i64 key) { return a->mask && !a->mask[batch * a->keys + key]; }

static void read_tile(const Attention *a, const Block *b, const Heads *source, i64 dim, i64 key, i64 keys, float *tile) {
    for (i64 j = 0, slot = key % a->keys; j < keys; j++, slot = slot + 1 == a->keys ? 0 : slot + 1) {
        const char *row = head_at(source, ring_row(a, b->batch), b->kv_head, slot);
        for (i64 i = 0; i < dim * element_bytes(source->format); i += 64) __builtin_prefetch(row + 8 * source->position_stride + i);
        if (is_padding(a, b->batch, slot)) memset(tile + j * dim, 0, dim * sizeof(float));
        else widen_row(source->format, (Row){row, NULL}, 0, dim, tile + j * dim);
    }
}

// out[key, query] = scale * tile[key, :] · across[:, query]
static void tile_times(const Block *b, const float *tile, i64 keys, i64 dim, float (*across)[PITCH], float scale,
                       float (*out)[PITCH]) {
    for (i64 i = 0; i < b->columns; i += WIDE_COLUMNS)
        multiply(&(Product){keys, min(WIDE_COLUMNS, b->columns - i), dim, tile, dim, 1, across[0] + i, PITCH, TILE_COLUMNS,
                            out[0] + i, PITCH, scale, 0});
}

// out[:, query] += the sum over keys of weights[key, query] * tile[key, :]
static void add_weighted(const Block *b, const float *tile, i64 keys, i64 dim, float (*weights)[PITCH], float (*out)[PITCH]) {
    for (i64 i = 0; i < b->columns; i += WIDE_COLUMNS)
        multiply(&(Product){dim, min(WIDE_COLUMNS, b->columns - i), keys, tile, 1, dim, weights[0] + i, PITCH, TILE_COLUMNS,
                            out[0] + i, PITCH, 1, 1});
}

// The scores, with -infinity where a query does not see the key.
static void score(const Attention *a, const Block *b, const float *tile, i64 key, i64 keys, float (*q)[PITCH],
                  float (*scores)[PITCH]) {
    tile_times(b, tile, keys, a->dim, q, a->scale, scores);
    if (!a->softcap && !a->mask && b->all.first <= key && key + keys - 1 <= b->all.last) return;
    EACH_VECTOR(i, b->columns) {
        ivec first = {0}, last = {0};
        for (int r = 0; r < LANES; r++) {
            first[r] = min(max(b->spans[i + r].first - key, 0), KEYS);
            last[r] = min(max(b->spans[i + r].last - key, -1), KEYS);
        }
        for (int j = 0; j < keys; j++) {
            ivec visible = (first <= j) & (j <= last) & -!is_padding(a, b->batch, key + j);
            store(scores[j] + i, choose(visible, capped(load(scores[j] + i), a->softcap), splat(-INFINITY)));
        }
    }
}

typedef struct {
    Attention attention;
    float *lse;  // [batch, heads, length], or NULL
} Forward;

typedef struct {
    float q[MOST_CHANNELS][PITCH], out[MOST_CHANNELS][PITCH], scores[KEYS][PITCH], tile[KEYS * MOST_CHANNELS];
    float peak[QUERIES], total[QUERIES];
} ForwardSpace;

INLINE i64 blocks_per_group(const Attention *a) { return ceil_div(a->length * (a->heads / a->kv_heads), QUERIES); }

// Turns scores into weights relative to the new peak, and brings what has been summed so far down to it.
static void soften(const Block *b, i64 keys, i64 value_dim, ForwardSpace *s) {
    EACH_VECTOR(i, b->columns) {
        vec old = load(s->peak + i), peak = old, total = {0};
        for (i64 j = 0; j < keys; j++) peak = larger(peak, load(s->scores[j] + i));
        store(s->peak + i, peak);
        peak = choose(peak == -INFINITY, splat(0), peak);
        for (i64 j = 0; j < keys; j++) {
            vec weight = exponential(load(s->scores[j] + i) - peak);
            store(s->scores[j] + i, weight), total += weight;
        }
        vec shrink = exponential(old - peak);
        store(s->total + i, madd(load(s->total + i), shrink, total));
        if (sum(shrink) == LANES && largest(-shrink) == -1) continue;
        for (i64 d = 0; d < value_dim; d++) store(s->out[d] + i, load(s->out[d] + i) * shrink);
    }
}

// The queries of a block come from all the heads of one group, so each key and value is read once for them all.
KERNEL(attention, Forward, a->attention.batch * a->attention.kv_heads * blocks_per_group(&a->attention)) {
    const Attention *at = &a->attention;
    ForwardSpace *s = scratch;
    i64 group = at->heads / at->kv_heads, blocks = blocks_per_group(at), unit = task / blocks;
    Block b;  // the last blocks see the most keys, and go first
    find_block(at, unit / at->kv_heads, unit % at->kv_heads * group, group, (blocks - 1 - task % blocks) * QUERIES, &b);
    read_across(&b, &at->q, at->dim, s->q);
    memset(s->out, 0, in_tiles(at->value_dim) * sizeof(s->out[0]));
    for (i64 i = 0; i < b.columns; i++) {  // a sink is a first key, with no value
        s->peak[i] = at->sinks.data ? element(at->sinks, b.head[i]) : -INFINITY;
        s->total[i] = s->peak[i] != -INFINITY;
    }
    for (i64 key = b.any.first; key <= b.any.last; key += KEYS) {
        i64 keys = min(KEYS, b.any.last + 1 - key);
        read_tile(at, &b, &at->k, at->dim, key, keys, s->tile);
        score(at, &b, s->tile, key, keys, s->q, s->scores);
        soften(&b, keys, at->value_dim, s);
        read_tile(at, &b, &at->v, at->value_dim, key, keys, s->tile);
        add_weighted(&b, s->tile, keys, at->value_dim, s->scores, s->out);
    }
    EACH_VECTOR(i, b.columns) {
        vec total = load(s->total + i), inverse = choose(total == 0, total, 1 / total);
        for (i64 d = 0; d < at->value_dim; d++) store(s->out[d] + i, load(s->out[d] + i) * inverse);
    }
    write_across(&b, &at->out, at->value_dim, s->out);
    for (i64 i = 0; a->lse && i < b.count; i++)
        a->lse[(b.batch * at->heads + b.head[i]) * at->length + b.query[i]] = s->total[i] ? s->peak[i] + logf(s->total[i]) : 0;
}

typedef struct {
    Attention attention;
    const float *lse;
    Heads grad, dq;
    float *dk, *dv;  // zeros [batch, heads, keys, channels in whole tiles]: one for each query head, to be added up
} Backward;

typedef struct {
    float q[MOST_CHANNELS][PITCH], grad[MOST_CHANNELS][PITCH], dq[MOST_CHANNELS][PITCH];
    float q_rows[QUERIES * (MOST_CHANNELS + 16)], grad_rows[QUERIES * (MOST_CHANNELS + 16)];
    float weights[KEYS][PITCH], dscores[KEYS][PITCH], tile[KEYS * MOST_CHANNELS];
    float lse[QUERIES], delta[QUERIES];
} BackwardSpace;
_Static_assert(sizeof(BackwardSpace) <= SCRATCH_BYTES && sizeof(ForwardSpace) <= SCRATCH_BYTES, "scratch is too small");

static void read_rows(const Block *b, const Heads *source, i64 dim, float *rows) {
    for (i64 i = 0; i < b->count; i++, rows += in_tiles(dim) + 16) {
        memset(rows, 0, in_tiles(dim) * sizeof(float));
        memcpy(rows, head_at(source, b->batch, b->head[i], b->query[i]), dim * sizeof(float));
    }
}

// out[key, :] += the sum over queries of weights[key, query] * rows[query, :]
static void add_to_keys(const Block *b, float (*weights)[PITCH], i64 keys, const float *rows, i64 dim, float *out) {
    i64 width = in_tiles(dim);
    multiply(&(Product){keys, width, b->count, weights[0], PITCH, 1, rows, width + 16, TILE_COLUMNS, out, width, 1, 1});
}

static void block_backward(const Backward *a, const Block *b, BackwardSpace *s) {
    const Attention *at = &a->attention;
    const i64 unit = b->batch * at->heads + b->head[0];
    const float scale = at->scale, cap = at->softcap;
    read_across(b, &at->q, at->dim, s->q), read_rows(b, &at->q, at->dim, s->q_rows);
    read_across(b, &a->grad, at->value_dim, s->grad), read_rows(b, &a->grad, at->value_dim, s->grad_rows);
    read_across(b, &at->out, at->value_dim, s->dq);
    EACH_VECTOR(i, b->columns) {
        vec delta = {0};
        for (i64 d = 0; d < at->value_dim; d++) delta = madd(load(s->grad[d] + i), load(s->dq[d] + i), delta);
        store(s->delta + i, delta);
    }
    for (i64 i = 0; i < b->columns; i++) s->lse[i] = a->lse[unit * at->length + b->query[i]];
    memset(s->dq, 0, in_tiles(at->dim) * sizeof(s->dq[0]));

    for (i64 key = b->any.first; key <= b->any.last; key += KEYS) {
        i64 keys = min(KEYS, b->any.last + 1 - key);
        read_tile(at, b, &at->v, at->value_dim, key, keys, s->tile);
        tile_times(b, s->tile, keys, at->value_dim, s->grad, 1, s->dscores);
        read_tile(at, b, &at->k, at->dim, key, keys, s->tile);
        score(at, b, s->tile, key, keys, s->q, s->weights);
        for (i64 j = 0; j < keys; j++) {
            EACH_VECTOR(i, b->columns) {
                vec scores = load(s->weights[j] + i), weights = exponential(scores - load(s->lse + i));
                vec dscores = weights * (load(s->dscores[j] + i) - load(s->delta + i)) * scale;
                if (cap) dscores *= 1 - (scores / cap) * (scores / cap);
                store(s->weights[j] + i, weights), store(s->dscores[j] + i, choose(scores == -INFINITY, splat(0), dscores));
            }
        }
        add_weighted(b, s->tile, keys, at->dim, s->dscores, s->dq);
        add_to_keys(b, s->dscores, keys, s->q_rows, at->dim, a->dk + (unit * at->keys + key) * in_tiles(at->dim));
        add_to_keys(b, s->weights, keys, s->grad_rows, at->value_dim, a->dv + (unit * at->keys + key) * in_tiles(at->value_dim));
    }
    write_across(b, &a->dq, at->dim, s->dq);
}

KERNEL(attention_backward, Backward, a->attention.batch * a->attention.heads) {
    for (i64 query = 0; query < a->attention.length; query += QUERIES) {
        Block b;
        find_block(&a->attention, task / a->attention.heads, task % a->attention.heads, 1, query, &b);
        block_backward(a, &b, scratch);
    }
}
